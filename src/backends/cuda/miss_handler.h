// Keeps a step of one row in a CUDA graph although its experts are streamed from host memory.
//
// The step starts with a table of the experts that are on the device. Before each layer's products,
// a kernel looks the route up there and posts it to a mailbox in pinned memory. If all are hits it
// goes straight on. Otherwise it waits for the host's orders, and itself copies the misses that the
// CPU is not to compute (cpu_experts.h).
//
// The bus would be idle from there to the next layer's route. So that layer's router is run early
// (program/early_route.h), and a kernel on another stream copies its likeliest misses meanwhile.
//
// On the host a thread reads the routes in turn and asks the feed where each expert goes. It never
// calls CUDA, so a call that waits for the GPU, in any thread, cannot keep it from answering.
#ifndef QUERN_BACKENDS_CUDA_MISS_HANDLER_H
#define QUERN_BACKENDS_CUDA_MISS_HANDLER_H

#include "backends/cuda/record.h"

struct miss_handler;

// Leaves `*handler` NULL where all steps must take their experts in waves (feeding.h).
enum status miss_handler_open(const struct plan *plan, struct miss_handler **handler,
                              struct error *error);
void miss_handler_close(struct miss_handler *handler);

// Whether the plan has a handler, and it serves steps of this shape. The rest is only for those.
bool miss_handler_serves(const struct plan *plan, const struct step_shape *shape);

// Whether the next step should prefetch. That pays only where most layers have several misses.
bool miss_handler_guesses(const struct miss_handler *handler);

// Call these before and after launching a step, even if the launch fails. The second sleeps until
// the GPU needs nothing more from the host.
void miss_handler_start(struct miss_handler *handler, const struct step_shape *shape);
void miss_handler_finish(struct miss_handler *handler);

// Before an op's products: gives `first`, the gates' and ups', its input and its experts.
void miss_handler_record_fetch(struct recorder *recorder, const struct op *op,
                               struct gemv_job *first);
// After them: brings in the CPU's rows of `results` [used][width].
void miss_handler_record_receive(struct recorder *recorder, const struct op *op, float *results,
                                 int width);

#endif

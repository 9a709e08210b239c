// Computes some of a row's experts on the CPU, from pinned memory, while the GPU computes the
// others and the bus copies to it. The result has the bits that the GPU alone would give:
//
// 1. The GPU rounds the input as usual, and sends it to the host.
// 2. The CPU multiplies the gates and the ups as the tensor cores would (host_product.h).
// 3. The GPU applies the biases and the activation, since no CPU has its approximations of exp2 and
//    of division. Meanwhile the CPU goes on with other experts.
// 4. The CPU multiplies the downs, and the GPU adds all experts' results in ascending id.
//
// None of this is used until a probe has shown that the CPU's products match this GPU's.
#ifndef QUERN_BACKENDS_CUDA_CPU_EXPERTS_H
#define QUERN_BACKENDS_CUDA_CPU_EXPERTS_H

#include "backends/cuda/kernels/fetch.h"
#include "backends/cuda/plan.h"

#include <stdatomic.h>

// The back end's `probe_cpu`.
enum status cpu_experts_probe(struct backend *backend, const struct expert_set *set,
                              const void *slot, struct error *error);

// What an expert has lately taken. Call it once for each layer that is run.
double cpu_experts_seconds(struct cuda_backend *cuda, const struct expert_set *set);

// Spins until the GPU has sent a word. Returns false if its step has ended without that.
bool mailbox_await(const uint32_t *word, const atomic_bool *ended);

// The CPU's experts in one layer.
struct cpu_work {
    struct cuda_backend *cuda;
    const struct expert_set *set;
    struct mailbox *mailbox;
    const struct cpu_buffers *buffers;
    const atomic_bool *ended;
    int count;
    struct cpu_expert {
        const void *slot;
        int choice;            // its place in the route
        atomic_int tasks_done; // starts as 0
    } experts[CHOICE_LIMIT];
};

// The input has reached the host.
void cpu_experts_compute(struct cpu_work *work);

#endif

// A program's memory on the GPU, and the CUDA graphs of its recent steps.
#ifndef QUERN_BACKENDS_CUDA_PLAN_H
#define QUERN_BACKENDS_CUDA_PLAN_H

#include "backends/cuda/device.h"
#include "backends/gpu/shape_cache.h"
#include "backends/gpu/staging.h"

struct step_shape {
    struct gpu_shape base;
    int context;     // a bucket; no row sees a position at or above it
    int guesses;     // experts are prefetched (miss_handler.h)
    int draws;       // whether any output row wants one
    int repeatable;  // every row gets the bits that it would get alone
    int decode_only; // so it does, and no sequence has more than one row
};

// Up to this many rows, Hopper's products give a row the same bits in any batch.
enum { NARROW_ROWS = 256 };

// A value is kept as floats, as the bf16 operand of products, or as both.
struct value_use {
    int float_reader, operand_reader; // the last op to need each, or NONE
    bool makes_operand;               // its writer can; otherwise readers convert the floats
};

struct step_graph {
    cudaGraphExec_t graph; // NULL until its shape has come a few times
    int launches;
};

enum { GRAPH_LIMIT = 128 };

// What CUDA adds to the two buffers of `struct gpu_layout`.
struct plan_offsets {
    size_t stamps, rotations[ROPE_LIMIT], temporaries;
    size_t patch_counter; // of the wide kernel
    size_t scores;        // of one row's router, until its experts are chosen
    size_t tickets;       // as in mixer_job
    size_t candidates;    // used if the host buffer is not pinned
    size_t host_stamps, host_groups, host_draws;
};

struct plan {
    struct gpu_plan base;
    struct cuda_backend *cuda;
    struct feeding *feeding;     // NULL unless experts come from a feed
    struct miss_handler *misses; // NULL unless some of those steps can be graphs
    struct value_use *values;
    struct plan_offsets offsets;
    uint8_t *device;
    bool pinned; // so kernels read and write the host buffer themselves; otherwise it is copied
    cudaStream_t stream;
    struct step_shape last_shape;
    struct shape_cache shapes;
    struct step_graph graphs[GRAPH_LIMIT]; // by entry of `shapes`
};

// memory + offset, also in a plan that is only measured, where `memory` is NULL.
static inline void *cuda_address(const void *memory, size_t offset) {
    return (void *)((uintptr_t)memory + offset); // NOLINT(performance-no-int-to-ptr)
}

// Where a value's floats or operand are in a step of this shape; NULL if it has none.
float *cuda_floats(const struct plan *plan, const struct step_shape *shape, int value);
uint16_t *cuda_operand(const struct plan *plan, const struct step_shape *shape, int value);
size_t cuda_operand_size(int rows, int width);

// Whether an op is a norm that can be fused into a chain.
bool cuda_chains(const struct program *program, const struct op *op);

enum status cuda_supports(const struct backend *backend, const struct program *program,
                          const struct op *op, struct error *error);
size_t cuda_plan_size(const struct backend *backend, const struct program *program,
                      const struct plan_limits *limits);
enum status cuda_plan(struct backend *backend, const struct program *program,
                      const struct plan_limits *limits, const struct bindings *bindings,
                      struct plan **plan, struct error *error);
void cuda_free_plan(struct plan *plan);

enum status cuda_run(struct plan *plan, const struct batch *batch, struct candidate *candidates,
                     struct error *error);
enum status cuda_fetch(struct plan *plan, int value, int first, int count, float *rows,
                       struct error *error);

#endif

// In a step of few rows the memory bus idles between kernels, and through the small ones. So each
// GEMV asks for some weights of a later one to be brought into the L2 cache.
#include "backends/cuda/record.h"

#include "backends/cuda/pack.h"
#include "base/numbers.h"

// More than this at once would still be arriving when the next kernel reads its input.
enum { BURST_BYTES = 2 << 20, PDL_BURST_BYTES = 3 << 20 };
// A smaller product is bound by latency.
enum { LARGE_BYTES = 8 << 20 };
enum { OPS_AHEAD = 24 };

static size_t matrix_size(const struct recorder *recorder, int index) {
    const struct matrix *matrix = &recorder->program->matrices[index];
    return cuda_packed_size(&recorder->plan->cuda->backend, matrix->encoding, matrix->source.rows,
                            matrix->source.columns);
}

static bool is_large(const struct recorder *recorder, const struct op *op) {
    return op->kind == OP_LINEAR && matrix_size(recorder, op->linear.matrix) >= LARGE_BYTES;
}

// With PDL, the next kernels load their own weights early, but only as many as fit their shared
// memory. So it is the next large product that waits for its weights, and of a gate and an up it is
// enough to bring one. Without PDL, it is the very next product.
static int choose_matrix(const struct recorder *recorder, const struct op *op) {
    const struct op *end = recorder->program->ops + recorder->program->op_count;
    bool overlaps = recorder->launcher->gpu->overlaps;
    for (int i = 0; i < OPS_AHEAD && op < end && op->kind != OP_EXPERTS; i++, op++) {
        if (overlaps ? is_large(recorder, op) : op->kind == OP_LINEAR)
            return overlaps && op->linear.up != NONE ? op->linear.up : op->linear.matrix;
    }
    return NONE;
}

struct prefetch recorder_prefetch(struct recorder *recorder, const struct op *next) {
    void *const *matrices = recorder->plan->base.bindings.matrices;
    int matrix = choose_matrix(recorder, next);
    if (matrix == NONE || !matrices)
        return (struct prefetch){0};
    if (matrix != recorder->prefetched_matrix)
        recorder->prefetched_bytes = 0;
    recorder->prefetched_matrix = matrix;
    size_t limit =
        MIN(matrix_size(recorder, matrix), (size_t)recorder->launcher->gpu->l2_bytes / 2);
    size_t first = recorder->prefetched_bytes;
    size_t burst = recorder->launcher->gpu->overlaps ? PDL_BURST_BYTES : BURST_BYTES;
    recorder->prefetched_bytes = MIN(first + burst, limit / 256 * 256);
    return (struct prefetch){cuda_address(matrices[matrix], first),
                             (int)(recorder->prefetched_bytes - first)};
}

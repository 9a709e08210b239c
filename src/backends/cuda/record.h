// Turns a program into the launches of one step, fusing what the step's shape allows.
#ifndef QUERN_BACKENDS_CUDA_RECORD_H
#define QUERN_BACKENDS_CUDA_RECORD_H

#include "backends/cuda/plan.h"

bool cuda_has_kernel(enum op_kind kind);

// No step has more launches. A profile has a timestamp for each.
static inline int cuda_launch_limit(const struct program *program) {
    return 12 * (program->op_count + 1);
}

// Launches a step, or adds it to the graph that the stream is capturing. `supplied` is the batch if
// it has embeddings of its own, and otherwise NULL. Returns the bytes of temporaries that it needs.
size_t cuda_record(const struct plan *plan, const struct step_shape *shape,
                   const struct batch *supplied, struct launcher *launcher);

// If the host buffer is not pinned, this copies the batch before each step, outside any graph.
cudaError_t cuda_send_batch(const struct plan *plan, const struct step_shape *shape);

// Copies from the host buffer to the device: in the job's kernel if it can, or else at once.
void cuda_add_copy(const struct plan *plan, struct launcher *launcher, struct begin_job *job,
                   void *to, const void *from, size_t size);

// The rest is for the record_*.c files.

// The parts of the staged batch, on the device.
struct device_batch {
    uint8_t **pages;
    struct row *rows[ROW_SET_COUNT];
    struct row_span *spans[ROW_SET_COUNT];
    struct sequence_span *sequences;
};

struct recorder {
    const struct plan *plan;
    const struct program *program;
    const struct step_shape *shape;
    const struct batch *supplied;
    struct launcher *launcher;
    struct device_batch batch;
    int op, rows; // the current op, and the size of its row set
    struct gpu_temporaries temporaries;
    // A chain of norms or a merge is deferred, in case it can be fused into the next product.
    int chain_first, chain_count;
    struct merge_job merge; // if its rows are not 0
    // Likewise one row's choice of experts, and a row gate whose result the experts add to.
    struct choose_job choose;
    struct row_gate_job gate;
    int route_launch; // how many launches there were after the last route
    bool prefetching; // experts, on another stream
    int prefetched_matrix;
    size_t prefetched_bytes; // of that
};

float *recorder_floats(const struct recorder *recorder, int value);
uint16_t *recorder_operand(const struct recorder *recorder, int value);
// NULL for NONE.
const float *recorder_vector(const struct recorder *recorder, int constant);
// Device memory that lasts for the current op.
void *recorder_reserve(struct recorder *recorder, size_t size);
// Whether operands of this many rows are for the kernels on wgmma.
bool recorder_tiled(const struct recorder *recorder, int rows);

// Whether the op's rows must get the bits that each would get alone.
static inline bool recorder_repeats(const struct recorder *recorder) {
    return recorder->rows <= FEW_ROWS || recorder->shape->repeatable;
}

// Launches the deferred work.
void recorder_flush(struct recorder *recorder);
// Fuses it into the product for the ops up to `last` instead, if its result is their input.
bool recorder_fuse(struct recorder *recorder, int last, struct gemv_job *job);
// Launches it, and returns the op's input as an operand of the wide kernel; perhaps a split one.
const uint16_t *recorder_wide_input(struct recorder *recorder, bool split);

// One row's scores in a router, after a norm of the value `in`.
void cuda_record_scores(struct recorder *recorder, const struct op_route *route, int in,
                        const struct op_norm *norm, float *scores);
// What the GEMV that comes before the op `next` should prefetch.
struct prefetch recorder_prefetch(struct recorder *recorder, const struct op *next);

// Each of these returns how many ops it recorded: more than 1 if it fused them.
int cuda_record_linear(struct recorder *recorder, const struct op *op);
int cuda_record_head_linear(struct recorder *recorder, const struct op *op);
int cuda_record_route(struct recorder *recorder, const struct op *op);
int cuda_record_experts(struct recorder *recorder, const struct op *op);
int cuda_record_store(struct recorder *recorder, const struct op *op);
int cuda_record_attend(struct recorder *recorder, const struct op *op);
int cuda_record_permute(struct recorder *recorder, const struct op *op);
int cuda_record_map(struct recorder *recorder, const struct op *op);
int cuda_record_layer_norm(struct recorder *recorder, const struct op *op);
int cuda_record_convolve(struct recorder *recorder, const struct op *op);
int cuda_record_filter(struct recorder *recorder, const struct op *op);
int cuda_record_band(struct recorder *recorder, const struct op *op);
int cuda_record_causal_conv(struct recorder *recorder, const struct op *op);
int cuda_record_scan(struct recorder *recorder, const struct op *op);
int cuda_record_gated_norm(struct recorder *recorder, const struct op *op);
int cuda_record_row_gate(struct recorder *recorder, const struct op *op);
int cuda_record_join(struct recorder *recorder, const struct op *op);
int cuda_record_streams(struct recorder *recorder, const struct op *op);
int cuda_record_index(struct recorder *recorder, const struct op *op);
int cuda_record_sparse_attend(struct recorder *recorder, const struct op *op);

#endif

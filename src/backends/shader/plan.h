// A program with its memory laid out, and the command buffers of its recent steps.
#ifndef QUERN_BACKENDS_SHADER_PLAN_H
#define QUERN_BACKENDS_SHADER_PLAN_H

#include "backends/gpu/feed.h"
#include "backends/gpu/shape_cache.h"
#include "backends/gpu/staging.h"
#include "backends/shader/glsl/jobs.h"
#include "backends/shader/pipelines.h"
#include "backends/shader/shader.h"

struct step_shape {
    struct gpu_shape base;
    int splits;             // of a row's context in split-KV attention, at most
    int passes[POOL_LIMIT]; // dispatches of attention for many rows: at least 1
    int within_budget;      // 1 if there are many rows, and sparse attention hides nothing from any
};

// Kinds of temporaries, which last one op. A router has its own, so that it can run beside other
// ops, and the rounded input of a product is kept for the next product.
enum area { AREA_WORK, AREA_NARROWED, AREA_ROUTER, AREA_COUNT };

// In steps of few rows, a value outlives its last reader by this many ops.
enum { FEW_ROWS_SLACK = 12 };

// What this back end adds to the two buffers of `struct gpu_layout`.
struct plan_offsets {
    size_t areas[AREA_COUNT];
    size_t codebooks;               // a copy of codebook_entries
    size_t arrivals, arrival_bytes; // the counts of struct split_job, which are zero between ops
    size_t host_embeddings;
    size_t host_wave; // the table of experts that a wave reads, while the feed fills the next
};

// What a command buffer holds.
struct recording {
    bool whole; // all of a step, so it can be submitted again
    struct work work;
};

// The last command buffer is for steps that stop for a feed.
enum { RECORDING_LIMIT = COMMAND_BUFFER_LIMIT - 1 };

struct plan {
    struct gpu_plan base;
    struct shader_backend *owner;
    struct plan_offsets offsets;
    int embedding_width;                // 0 if the program embeds nothing
    struct device_buffer scratch, host; // the device buffer and the host buffer

    struct schedule *schedule;
    struct stream *stream;
    struct shape_cache shapes;
    struct recording
        recordings[RECORDING_LIMIT];   // by entry of `shapes`, as the command buffers are
    const struct recording *scheduled; // the one that `schedule` still describes, or NULL

    struct step_shape last_shape;
    struct context_lengths lengths; // of the last batch
    struct gpu_feed feed;
};

// A step uses one class of values throughout, so the two classes share their memory.
static inline size_t shader_value_offset(const struct plan *plan, const struct step_shape *shape,
                                         int value) {
    return plan->base.layout.values[gpu_size_class(shape->base.rows[ROWS_ALL])][value];
}

static inline int shader_split_limit(const struct plan *plan) {
    return MIN(DIVIDE_UP(plan->base.limits.context, PAGE_POSITIONS), SPLIT_LIMIT);
}

enum status shader_supports(const struct backend *backend, const struct program *program,
                            const struct op *op, struct error *error);
size_t shader_plan_size(const struct backend *backend, const struct program *program,
                        const struct plan_limits *limits);
enum status shader_plan(struct backend *backend, const struct program *program,
                        const struct plan_limits *limits, const struct bindings *bindings,
                        struct plan **plan, struct error *error);
void shader_free_plan(struct plan *plan);

enum status shader_run(struct plan *plan, const struct batch *batch, struct candidate *candidates,
                       struct error *error);
enum status shader_fetch(struct plan *plan, int value, int first, int count, float *rows,
                         struct error *error);

#endif

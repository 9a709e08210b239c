// What the plans for one device (memory_plan.c) and for several (split_plan.c) have in common.
#ifndef QUERN_ENGINE_MEMORY_NEEDS_H
#define QUERN_ENGINE_MEMORY_NEEDS_H

#include "engine/memory_plan.h"

enum {
    // For the program itself, a tokenizer, thread stacks and the buffers that loading reads into.
    HOST_RESERVE = 64 << 20,
    // The part of HOST_RESERVE that requests may use before they take from the KV cache.
    REQUEST_RESERVE = 16 << 20,
    // Code and graphs that a GPU's driver loads on first use, on the GPU and on the host alike.
    DEVICE_RESERVE = 256 << 20,
    // A desktop's GPU also drives the screen, whose windows come and go. The default budget leaves
    // them one part in SCREEN_SHARE of the free memory, up to SCREEN_RESERVE.
    SCREEN_SHARE = 16,
    SCREEN_RESERVE = 1 << 30,
    DEFAULT_PARALLEL = 64,
    // Each step of a prompt reads nearly every expert, so streaming wants few, long steps.
    STREAMING_ROWS = 2048,
    // On a GPU, scratch competes with expert slots. So above this many rows, the memory left over
    // must be at least SPARE_PER_SCRATCH times the scratch.
    UPLOADING_ROWS = 1024,
    SPARE_PER_SCRATCH = 2,
    // When memory is short, the batch shrinks down to FEWEST_ROWS. A model is refused if a context
    // of SHORTEST_CONTEXT still does not fit, unless the caller asked for less.
    FEWEST_ROWS = 32,
    SHORTEST_CONTEXT = 2048,
    // A split fills the GPU with layers, so its context cannot grow later. It plans for this much
    // by default.
    SPLIT_CONTEXT = 8192,
};

// The least memory that one placement of the model takes.
struct memory_needs {
    int context;
    uint64_t reserve, kv_bytes, slot_bytes, total;
};

// Whether the device's memory comes out of the host's.
static inline bool memory_uses_host(const struct backend *backend) {
    return backend->host_memory || backend->shared_memory;
}

// The context that a plan aims for if layers will take all the memory that it leaves.
static inline int memory_split_context(const struct memory_options *options) {
    return options->context ? options->context : MIN(options->model_context, SPLIT_CONTEXT);
}

uint64_t memory_host_budget(const struct memory_options *options);
void memory_set_batch(struct plan_limits *limits, const struct memory_options *options, int rows);
// Adds the drafter's scratch, and sets aside a cache for it that is enough for most conversations.
void memory_fit_drafter(struct backend *backend, const struct memory_options *options,
                        struct memory_plan *plan);
uint64_t memory_drafter_weights(const struct backend *backend,
                                const struct memory_options *options);
// Whether the back end can be fed the program's experts, and that would save memory.
bool memory_may_stream(const struct backend *backend, const struct program *program);
// Gives the KV cache `kv_limit` bytes, and derives the context and the prefix cache's limit.
void memory_size_kv_cache(struct backend *backend, const struct program *program,
                          const struct memory_needs *needs, uint64_t kv_limit,
                          struct memory_plan *plan);
// Fails with the figures.
enum status memory_refuse(const struct backend *backend, const struct memory_plan *plan,
                          const struct memory_needs *needs, struct error *error);

#endif

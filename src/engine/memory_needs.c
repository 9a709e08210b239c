#include "engine/memory_needs.h"

#include "base/system.h"
#include "program/weights.h"
#include "runtime/experts/expert_reader.h"
#include "runtime/state/pages.h"

#include <inttypes.h>

uint64_t memory_host_budget(const struct memory_options *options) {
    return options->memory ? options->memory : system_free_memory();
}

void memory_set_batch(struct plan_limits *limits, const struct memory_options *options, int rows) {
    int parallel = options->parallel ? options->parallel : DEFAULT_PARALLEL;
    limits->rows[ROWS_ALL] = MIN(rows, limits->context);
    limits->rows[ROWS_OUTPUT] =
        MIN(options->outputs ? options->outputs : MAX(parallel, 16), limits->rows[ROWS_ALL]);
    // Every running sequence has a row in each step that decodes.
    limits->sequences = MIN(parallel, limits->rows[ROWS_OUTPUT]);
}

// Binary search for the longest sequence whose pages fit the KV limit.
static int longest_context(const struct pages *pages, const struct memory_plan *plan) {
    int low = 0, high = plan->limits.context;
    while (low < high) {
        int middle = high - (high - low) / 2;
        if (pages_sequence_bytes(pages, middle, plan->limits.rows[ROWS_ALL]) <= plan->kv_limit)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

void memory_fit_drafter(struct backend *backend, const struct memory_options *options,
                        struct memory_plan *plan) {
    struct plan_limits *limits = &plan->drafter_limits;
    *limits = plan->limits;
    limits->rows[ROWS_OUTPUT] = limits->sequences;
    limits->rows[ROWS_ALL] =
        options->assistant ? limits->sequences : MAX(limits->rows[ROWS_ALL], 2 * limits->sequences);
    plan->scratch_bytes += backend->functions->plan_size(backend, options->drafter, limits);
    if (options->assistant)
        return;
    limits->context = MIN(limits->context, options->drafter_context);
    struct pages pages = pages_for(backend, options->drafter);
    uint64_t longest = pages_sequence_bytes(&pages, limits->context, limits->rows[ROWS_ALL]);
    plan->drafter_kv_limit = MIN(2 * longest * (uint64_t)limits->sequences, plan->budget / 16);
}

uint64_t memory_drafter_weights(const struct backend *backend,
                                const struct memory_options *options) {
    if (!options->drafter)
        return 0;
    const struct assistant *assistant = options->assistant;
    bool has_table = assistant && assistant->centroids_used && backend->host_memory;
    return weights_core_size(backend, options->drafter) +
           weights_expert_size(backend, options->drafter) +
           (has_table ? tensor_bytes(&assistant->table, assistant->table.rows) : 0);
}

bool memory_may_stream(const struct backend *backend, const struct program *program) {
    if (!program->expert_set_count || !(backend->host_memory || backend->functions->pin))
        return false;
    // Streaming saves nothing if the experts are smaller than the slots and buffers that it needs.
    uint64_t spare = expert_slots_bytes(backend, program, EXPERT_SPARE_SLOTS);
    return weights_expert_size(backend, program) >
           (!backend->functions->upload ? expert_reader_size(program)
            : backend->shared_memory    ? expert_reader_size(program) + 2 * spare
                                        : spare);
}

enum status memory_refuse(const struct backend *backend, const struct memory_plan *plan,
                          const struct memory_needs *needs, struct error *error) {
    bool separate = !memory_uses_host(backend);
    const char *experts =
        separate ? " with experts left in host memory" : " with experts read from disk";
    return FAIL(error, STATUS_MEMORY,
                "the model needs %" PRIu64 " MiB of %s (%" PRIu64 " for weights%s, %" PRIu64
                " for a context of %d tokens, %" PRIu64 " to work in), but has %" PRIu64
                " MiB; %s, a smaller `context` or a model with fewer bits would fit better",
                mebibytes(needs->total),
                separate                 ? "GPU memory"
                : backend->shared_memory ? "memory shared with the GPU"
                                         : "memory",
                mebibytes(plan->weight_bytes + needs->slot_bytes), needs->slot_bytes ? experts : "",
                mebibytes(needs->kv_bytes), needs->context,
                mebibytes(needs->reserve + plan->scratch_bytes + plan->drafter_kv_limit),
                plan->budget >> 20, backend->host_memory ? "more `memory`" : "`device=cpu`");
}

void memory_size_kv_cache(struct backend *backend, const struct program *program,
                          const struct memory_needs *needs, uint64_t kv_limit,
                          struct memory_plan *plan) {
    struct pages pages = pages_for(backend, program);
    int rows = plan->limits.rows[ROWS_ALL];
    plan->kv_limit = kv_limit;
    plan->limits.context = longest_context(&pages, plan);
    // The prefix cache may keep a quarter of the KV cache, or two of the longest sequences. When
    // experts stream, each cached page displaces expert slots, so it keeps less: one sequence of
    // the shortest context, with a few pages to rewind by.
    uint64_t cached =
        MAX(plan->kv_limit / 4, 2 * pages_sequence_bytes(&pages, plan->limits.context, rows));
    if (needs->slot_bytes) {
        cached = MAX(plan->kv_limit / 4,
                     pages_sequence_bytes(&pages, needs->context, 4 * PAGE_POSITIONS));
    }
    plan->prefix_cache_limit = MIN(cached, plan->kv_limit);
}

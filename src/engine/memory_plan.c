#include "engine/memory_plan.h"

#include "base/numbers.h"
#include "base/system.h"
#include "engine/memory_needs.h"
#include "engine/split_plan.h"
#include "program/layer_stream.h"
#include "runtime/experts/expert_reader.h"
#include "runtime/state/pages.h"

#include <inttypes.h>

uint64_t memory_plan_budget(const struct backend *backend, const struct memory_options *options) {
    if (backend->host_memory)
        return memory_host_budget(options);
    uint64_t all = backend->free_memory + backend->own_memory;
    bool bounded = backend->shared_memory && options->memory;
    if (bounded)
        all = MIN(all, options->memory);
    if (options->gpu_memory)
        return MIN(options->gpu_memory, all);
    return bounded ? all : all - MIN(backend->free_memory / SCREEN_SHARE, SCREEN_RESERVE);
}

uint64_t memory_plan_reserve(const struct backend *backend) {
    if (backend->host_memory)
        return HOST_RESERVE;
    return backend->own_memory + DEVICE_RESERVE + (backend->shared_memory ? HOST_RESERVE : 0);
}

uint64_t memory_plan_host_overhead(const struct backend *backend) {
    return memory_uses_host(backend) ? 0 : HOST_RESERVE + DEVICE_RESERVE;
}

// Sets the largest batch that fits, or else the smallest. Returns whether it fits.
static bool fit_batch(struct backend *backend, const struct program *program,
                      const struct memory_options *options, struct memory_plan *plan,
                      struct memory_needs *needs) {
    struct pages pages = pages_for(backend, program);
    bool streams = needs->slot_bytes;
    int rows = streams ? MAX(backend->preferred_rows, STREAMING_ROWS) : backend->preferred_rows;
    for (rows = options->rows ? options->rows : rows;; rows /= 2) {
        memory_set_batch(&plan->limits, options, rows);
        plan->scratch_bytes = backend->functions->plan_size(backend, program, &plan->limits);
        if (options->drafter)
            memory_fit_drafter(backend, options, plan);
        needs->kv_bytes = pages_sequence_bytes(&pages, needs->context, plan->limits.rows[ROWS_ALL]);
        needs->total = needs->reserve + plan->weight_bytes + plan->scratch_bytes + needs->kv_bytes +
                       needs->slot_bytes + plan->drafter_kv_limit;
        bool fits = needs->total <= plan->budget;
        bool starves_slots =
            fits && streams && backend->functions->upload && rows > UPLOADING_ROWS &&
            plan->scratch_bytes > (plan->budget - needs->total) / SPARE_PER_SCRATCH;
        if ((fits && !starves_slots) || options->rows || rows <= FEWEST_ROWS)
            return fits;
    }
}

static enum status plan_pinned_slots(const struct backend *backend, const struct program *program,
                                     const struct memory_options *options, struct memory_plan *plan,
                                     struct error *error) {
    // Pinned memory cannot be swapped out, so unless the budget was given, others keep a margin.
    plan->host_budget = memory_host_budget(options);
    plan->host_budget -= options->memory ? 0 : plan->host_budget / 8;
    uint64_t reserve = HOST_RESERVE + DEVICE_RESERVE + expert_reader_size(program);
    uint64_t least = reserve + expert_slots_bytes(backend, program, EXPERT_SPARE_SLOTS);
    if (least > plan->host_budget)
        return FAIL(error, STATUS_MEMORY,
                    "feeding experts to the GPU needs %" PRIu64 " MiB of memory, but has %" PRIu64
                    " MiB; more `memory` or `gpu_memory` would fit better",
                    mebibytes(least), plan->host_budget >> 20);
    // Pinned slots are never freed to serve a request, so some memory is set aside for requests.
    uint64_t for_requests = MIN(plan->host_budget - least, plan->host_budget / 16);
    plan->experts.pinned_slots =
        expert_slots_within(backend, program, plan->host_budget - reserve - for_requests);
    plan->host_weight_bytes = expert_slots_bytes(backend, program, plan->experts.pinned_slots);
    return STATUS_OK;
}

static enum status plan_to_stream(struct backend *backend, const struct program *program,
                                  const struct memory_options *options, struct memory_plan *plan,
                                  struct memory_needs *needs, struct error *error) {
    uint64_t experts = weights_expert_size(backend, program);
    bool separate = !memory_uses_host(backend);
    // Where the GPU's memory is the host's, a second pool would only hold copies of the first.
    bool stages = backend->shared_memory && backend->functions->upload;
    plan->experts.pinned_slots = stages ? EXPERT_SPARE_SLOTS : 0;
    if (separate)
        TRY(plan_pinned_slots(backend, program, options, plan, error));
    else
        needs->reserve += expert_reader_size(program) +
                          expert_slots_bytes(backend, program, plan->experts.pinned_slots);
    // The system's page cache is of use only if it has room for all of the experts.
    uint64_t on_host = separate ? plan->host_weight_bytes : plan->budget;
    plan->experts.uncached = system_free_memory() < on_host + experts;
    // Slots grow to fill the budget, so other programs keep a margin, unless the budget was given
    // or already leaves one for the screen.
    bool given = (!separate && plan->budget == options->memory) ||
                 (!backend->host_memory && plan->budget == options->gpu_memory);
    if (!given &&
        (backend->host_memory || plan->budget == backend->free_memory + backend->own_memory))
        plan->budget -= plan->budget / 32;
    plan->weight_bytes -= experts;
    needs->slot_bytes = expert_slots_bytes(backend, program, EXPERT_SPARE_SLOTS);
    return STATUS_OK;
}

// Leaves as few layers on disk as make room for `context` and a batch of `rows`. Returns whether
// that is possible, and otherwise changes nothing.
static bool try_disk_layers(struct backend *backend, const struct program *program,
                            struct memory_options options, int context, int rows,
                            struct memory_plan *plan, struct memory_needs *needs) {
    struct memory_plan tried = *plan;
    struct memory_needs wanted = *needs;
    // Weights would fill the budget, so other programs keep a margin, unless it was given.
    tried.budget -= options.memory ? 0 : tried.budget / 32;
    options.rows = options.rows ? options.rows : rows;
    wanted.context = context;
    fit_batch(backend, program, &options, &tried, &wanted);
    uint64_t saved;
    tried.disk_layers =
        layer_stream_count(backend, program, 0, wanted.total - tried.budget, &saved);
    if (!tried.disk_layers)
        return false;
    tried.weight_bytes -= saved;
    wanted.total -= saved;
    *plan = tried;
    *needs = wanted;
    return true;
}

static bool plan_disk_layers(struct backend *backend, const struct program *program,
                             const struct memory_options *options, struct memory_plan *plan,
                             struct memory_needs *needs) {
    bool fits = try_disk_layers(backend, program, *options, memory_split_context(options),
                                backend->preferred_rows, plan, needs);
    for (int rows = backend->preferred_rows; !fits && rows >= FEWEST_ROWS; rows /= 2)
        fits = try_disk_layers(backend, program, *options, needs->context, rows, plan, needs);
    return fits;
}

static void size_request_memory(const struct backend *backend, const struct program *program,
                                const struct memory_options *options, struct memory_plan *plan) {
    plan->request_bytes = REQUEST_RESERVE;
    if (memory_uses_host(backend)) {
        plan->request_kv_bytes = plan->kv_limit;
        return;
    }
    uint64_t budget = memory_host_budget(options);
    uint64_t taken = HOST_RESERVE + DEVICE_RESERVE + plan->host_weight_bytes +
                     (plan->expert_bytes ? expert_reader_size(program) : 0);
    plan->request_bytes += budget - MIN(taken, budget);
}

enum status memory_plan_make(struct backend *backend, const struct program *program,
                             const struct memory_options *options, struct memory_plan *plan,
                             struct error *error) {
    if (options->context > options->model_context)
        return FAIL(error, STATUS_ARGUMENT,
                    "a context of %d tokens was asked for, but the model's own is %d",
                    options->context, options->model_context);
    *plan = (struct memory_plan){
        .limits.context = options->context ? options->context : options->model_context,
        .budget = memory_plan_budget(backend, options),
        .media_kv_share = 1,
        .host_overhead = memory_plan_host_overhead(backend),
        .weight_bytes = weights_core_size(backend, program) +
                        weights_expert_size(backend, program) +
                        memory_drafter_weights(backend, options),
    };
    struct memory_needs needs = {.context = options->context
                                                ? options->context
                                                : MIN(options->model_context, SHORTEST_CONTEXT),
                                 .reserve = memory_plan_reserve(backend)};
    if (options->gpu_count > 1)
        return split_plan_make(options->gpus, options->gpu_count, program, options, needs.context,
                               plan, error);
    bool fits = fit_batch(backend, program, options, plan, &needs);
    if (!fits && memory_may_stream(backend, program)) {
        TRY(plan_to_stream(backend, program, options, plan, &needs, error));
        fits = fit_batch(backend, program, options, plan, &needs);
    }
    if (!fits && backend->host_memory && !program->expert_set_count)
        fits = plan_disk_layers(backend, program, options, plan, &needs);
    if (!fits) {
        enum status status = memory_refuse(backend, plan, &needs, error);
        return options->cpu
                   ? split_plan_make(&backend, 1, program, options, needs.context, plan, error)
                   : status;
    }
    memory_size_kv_cache(backend, program, &needs, plan->budget - needs.total + needs.kv_bytes,
                         plan);
    plan->expert_bytes = needs.slot_bytes ? plan->kv_limit + needs.slot_bytes : 0;
    size_request_memory(backend, program, options, plan);
    return STATUS_OK;
}

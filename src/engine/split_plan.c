#include "engine/split_plan.h"

#include "base/system.h"
#include "engine/memory_needs.h"
#include "engine/split.h"
#include "engine/split_balance.h"
#include "program/layer_stream.h"
#include "program/slice.h"
#include "runtime/experts/expert_reader.h"
#include "runtime/state/pages.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    // The shortest chunks of a prompt that keep a GPU busy. A mixture spreads its rows over
    // experts.
    DENSE_CHUNK_ROWS = 512,
    MIXTURE_CHUNK_ROWS = 1024,
    // Where host memory cannot hold all experts, the KV cache gets one part in this many.
    HOST_KV_SHARE = 4,
};

// One placement that is being tried.
struct trial {
    struct backend *const *gpus;
    int gpu_count;
    const struct program *program;
    const struct memory_options *options;
    struct layer_group *groups;
    int group_count;
    int context, rows;
    int gpu_groups; // the CPU has the rest
    bool streams;   // whether GPUs stream their experts
    bool uses_disk; // whether the CPU may read layers from disk

    struct pipeline split;
    struct memory_needs needs;
    bool fits; // on the GPUs; otherwise `refusal` has the figures
    struct error refusal;
};

static const struct program *weights_of(const struct trial *trial,
                                        const struct device_plan *device) {
    return &pipeline_find_device(&trial->split, device->backend)->matrices;
}

static int count_gpus(const struct memory_plan *plan) {
    return plan->device_count - (plan->gpu_caches > 0);
}

static uint64_t spare_slot_bytes(const struct trial *trial, const struct device_plan *device) {
    return expert_slots_bytes(device->backend, weights_of(trial, device), EXPERT_SPARE_SLOTS);
}

static uint64_t kv_part(const struct device_plan *device, uint64_t kv_bytes) {
    return (uint64_t)ceil((double)kv_bytes * device->kv_share);
}

// What the drafter takes on a device, in a plan that has its budget and limits.
static uint64_t fit_drafter(const struct trial *trial, struct device_plan *device,
                            struct memory_plan *plan) {
    if (!trial->options->drafter)
        return 0;
    struct memory_plan own = {.limits = plan->limits, .budget = device->budget};
    memory_fit_drafter(device->backend, trial->options, &own);
    plan->drafter_limits = own.drafter_limits;
    plan->drafter_kv_limit = own.drafter_kv_limit;
    uint64_t weights = memory_drafter_weights(device->backend, trial->options);
    device->weight_bytes += weights;
    device->scratch_bytes += own.scratch_bytes;
    return weights + own.scratch_bytes + own.drafter_kv_limit;
}

static void choose_layers(const struct trial *trial, struct memory_plan *plan) {
    bool with_cpu = trial->gpu_groups < trial->group_count;
    int count = MIN(trial->gpu_count, trial->gpu_groups);
    double room[CARD_LIMIT];
    for (int d = 0; d < count; d++) {
        struct backend *gpu = trial->gpus[d];
        struct device_plan *device = &plan->devices[d];
        *device =
            (struct device_plan){.backend = gpu, .budget = memory_plan_budget(gpu, trial->options)};
        uint64_t taken = memory_plan_reserve(gpu) +
                         gpu->functions->plan_size(gpu, trial->program, &plan->limits);
        if (d == count - 1 && !with_cpu)
            taken += fit_drafter(trial, device, plan);
        room[d] = MAX((double)device->budget - (double)taken, 1);
    }
    split_balance(trial->groups, trial->gpu_groups, room, trial->streams, plan->devices, count);
    plan->gpu_caches = with_cpu ? trial->groups[trial->gpu_groups].first_cache : 0;
    plan->device_count = count + with_cpu;
    if (with_cpu)
        plan->devices[count] =
            (struct device_plan){.backend = trial->options->cpu, .first_cache = plan->gpu_caches};
    // Each chunk would copy most experts again, so steps that stream them stay whole.
    if (count > 1 && !trial->streams)
        plan->chunk_rows = trial->program->expert_set_count ? MIXTURE_CHUNK_ROWS : DENSE_CHUNK_ROWS;
}

// Adds the device's layers to what it holds. Until the KV cache has its limit, `expert_bytes` is
// only the spare slots of a device that streams.
static void measure_device(struct trial *trial, struct device_plan *device, bool streams,
                           const struct memory_plan *plan) {
    const struct backend *backend = device->backend;
    device->weight_bytes += pipeline_weight_bytes(&trial->split, backend);
    device->scratch_bytes += pipeline_scratch_bytes(&trial->split, backend, &plan->limits);
    device->kv_share = pipeline_page_share(&trial->split, backend);
    if (streams && memory_may_stream(backend, weights_of(trial, device)))
        device->expert_bytes = spare_slot_bytes(trial, device);
    else
        device->weight_bytes += weights_expert_size(backend, weights_of(trial, device));
}

static void refuse_gpus(struct trial *trial, const struct device_plan *devices, int count,
                        uint64_t budget, uint64_t drafter_kv_limit) {
    struct memory_plan sum = {.budget = budget, .drafter_kv_limit = drafter_kv_limit};
    struct memory_needs needs = {.context = trial->context};
    for (const struct device_plan *device = devices; device < devices + count; device++) {
        sum.weight_bytes += device->weight_bytes;
        sum.scratch_bytes += device->scratch_bytes;
        needs.reserve += memory_plan_reserve(device->backend);
        needs.slot_bytes += device->expert_bytes;
        needs.kv_bytes += kv_part(device, trial->needs.kv_bytes);
    }
    needs.total = needs.reserve + sum.weight_bytes + sum.scratch_bytes + needs.kv_bytes +
                  needs.slot_bytes + drafter_kv_limit;
    memory_refuse(devices->backend, &sum, &needs, &trial->refusal);
    if (count < trial->gpu_count)
        error_prefix(&trial->refusal, "for the layers on %s:%d", devices->backend->name,
                     devices->backend->card);
    trial->fits = false;
}

// The budget of all GPUs together.
static uint64_t gpu_budget(const struct trial *trial, const struct memory_plan *plan) {
    const struct memory_options *options = trial->options;
    uint64_t sum = 0;
    bool shared = true;
    for (int d = 0; d < count_gpus(plan); d++) {
        sum += plan->devices[d].budget;
        shared &= plan->devices[d].backend->shared_memory;
    }
    sum = options->gpu_memory ? MIN(sum, options->gpu_memory) : sum;
    return shared && options->memory ? MIN(sum, options->memory) : sum;
}

// Sets the largest KV limit that the GPUs allow, and what each has `spare` for its share of that
// and for more slots. Each GPU's share must fit whichever pool fills the cache.
static void fit_gpus(struct trial *trial, struct memory_plan *plan, uint64_t *spare) {
    int count = count_gpus(plan);
    uint64_t all_taken = 0, all_kv_bytes = 0;
    double kv_limit = INFINITY, shares = 0;
    plan->budget = gpu_budget(trial, plan);
    trial->fits = true;
    for (int d = 0; d < count; d++) {
        struct device_plan *device = &plan->devices[d];
        measure_device(trial, device, trial->streams, plan);
        uint64_t drafter_kv_limit = d == plan->device_count - 1 ? plan->drafter_kv_limit : 0;
        uint64_t taken = memory_plan_reserve(device->backend) + device->weight_bytes +
                         device->scratch_bytes + device->expert_bytes + drafter_kv_limit;
        uint64_t kv_bytes = kv_part(device, trial->needs.kv_bytes);
        if (taken + kv_bytes > device->budget)
            refuse_gpus(trial, device, 1, device->budget, drafter_kv_limit);
        spare[d] = device->budget - MIN(taken, device->budget);
        if (device->kv_share > 0)
            kv_limit = MIN(kv_limit, (double)spare[d] / device->kv_share);
        shares += device->kv_share;
        all_taken += taken;
        all_kv_bytes += kv_bytes;
        plan->weight_bytes += device->weight_bytes;
        plan->scratch_bytes += device->scratch_bytes;
        trial->needs.slot_bytes += device->expert_bytes;
    }
    if (all_taken + all_kv_bytes > plan->budget)
        refuse_gpus(trial, plan->devices, count, plan->budget, plan->drafter_kv_limit);
    if (!trial->fits)
        return;
    uint64_t all_spare = plan->budget - all_taken;
    plan->kv_limit =
        MAX((uint64_t)MIN(kv_limit, (double)all_spare / shares), trial->needs.kv_bytes);
    // If the GPUs together may use less than they have, each gives up the same part of its excess.
    double excess = 0, allowed = (double)all_spare - shares * (double)plan->kv_limit;
    for (int d = 0; d < count; d++)
        excess += (double)spare[d] - plan->devices[d].kv_share * (double)plan->kv_limit;
    for (int d = 0; d < count; d++) {
        uint64_t kv = kv_part(&plan->devices[d], plan->kv_limit);
        double kept = allowed < excess ? MAX(allowed, 0) / MAX(excess, 1) : 1;
        spare[d] = kv + (uint64_t)(kept * (double)(spare[d] - MIN(kv, spare[d])));
    }
}

// The host memory that would hold all of a streaming device's experts, beyond its spare slots.
static uint64_t wanted_slot_bytes(const struct trial *trial, const struct device_plan *device) {
    const struct program *weights = weights_of(trial, device);
    return device->expert_bytes
               ? expert_slots_bytes(device->backend, weights, expert_slots_for_all(weights)) -
                     spare_slot_bytes(trial, device)
               : 0;
}

// Divides up to `bytes` of host memory among the devices that stream, and returns what they take.
static uint64_t give_host_slots(const struct trial *trial, uint64_t bytes,
                                struct memory_plan *plan) {
    uint64_t wanted = 0;
    for (int d = 0; d < plan->device_count; d++)
        wanted += wanted_slot_bytes(trial, &plan->devices[d]);
    double part = bytes < wanted ? (double)bytes / (double)wanted : 1;
    // The system's page cache is of use only if it has room for all of the experts.
    bool uncached =
        wanted && system_free_memory() < plan->host_weight_bytes + MIN(bytes, wanted) + wanted;
    for (struct device_plan *device = plan->devices; device < plan->devices + plan->device_count;
         device++) {
        if (!device->expert_bytes)
            continue;
        const struct program *weights = weights_of(trial, device);
        uint64_t own = spare_slot_bytes(trial, device) +
                       (uint64_t)(part * (double)wanted_slot_bytes(trial, device));
        device->experts.uncached = uncached;
        if (!device->backend->host_memory) {
            device->experts.pinned_slots = expert_slots_within(device->backend, weights, own);
            own = expert_slots_bytes(device->backend, weights, device->experts.pinned_slots);
        } else if (part < 1) {
            device->expert_bytes = own;
        } else { // they all fit, so they are resident
            own = weights_expert_size(device->backend, weights);
            device->weight_bytes += own;
            device->expert_bytes = 0;
        }
        plan->host_weight_bytes += own;
    }
    return MIN(bytes, wanted);
}

// What the host needs whatever the KV cache and the slots get.
static struct memory_needs measure_host(struct trial *trial, struct memory_plan *plan) {
    struct memory_needs needs = {.context = trial->context};
    for (int d = 0; d < count_gpus(plan); d++)
        if (!memory_uses_host(plan->devices[d].backend))
            needs.reserve += DEVICE_RESERVE;
    if (needs.reserve)
        needs.reserve += HOST_RESERVE + pipeline_chunk_bytes(&trial->split, &plan->limits);
    plan->host_overhead = needs.reserve;
    if (plan->gpu_caches) {
        struct device_plan *cpu = &plan->devices[plan->device_count - 1];
        cpu->budget = plan->host_budget;
        fit_drafter(trial, cpu, plan);
        measure_device(trial, cpu, true, plan);
        plan->host_weight_bytes = cpu->weight_bytes;
        needs.total = cpu->weight_bytes + cpu->scratch_bytes + plan->drafter_kv_limit;
        needs.kv_bytes = trial->needs.kv_bytes; // all of it, since a tower may take all of it
    }
    for (const struct device_plan *device = plan->devices;
         device < plan->devices + plan->device_count; device++) {
        needs.reserve += device->expert_bytes ? expert_reader_size(weights_of(trial, device)) : 0;
        needs.slot_bytes += device->expert_bytes;
    }
    needs.total += needs.reserve + needs.slot_bytes + needs.kv_bytes;
    return needs;
}

static enum status refuse_host(const struct memory_plan *plan, const struct memory_needs *needs,
                               struct error *error) {
    if (!plan->gpu_caches)
        return FAIL(error, STATUS_MEMORY,
                    "feeding experts to the GPUs needs %" PRIu64 " MiB of memory, but has %" PRIu64
                    " MiB; more `memory` or `gpu_memory` would fit better",
                    mebibytes(needs->total), plan->host_budget >> 20);
    const struct device_plan *cpu = &plan->devices[plan->device_count - 1];
    struct memory_plan host = {.budget = plan->host_budget,
                               .weight_bytes = cpu->weight_bytes,
                               .scratch_bytes = cpu->scratch_bytes,
                               .drafter_kv_limit = plan->drafter_kv_limit};
    memory_refuse(cpu->backend, &host, needs, error);
    error_prefix(error, "with as many layers on the GPU as fit there");
    return STATUS_MEMORY;
}

// Leaves as few of the CPU's layers on disk as bring its needs within the budget, if any number
// does.
static void leave_layers_on_disk(const struct trial *trial, struct memory_plan *plan,
                                 struct memory_needs *needs) {
    struct device_plan *cpu = &plan->devices[plan->device_count - 1];
    int first = trial->program->ops[trial->groups[trial->gpu_groups].first_op].layer;
    uint64_t saved = 0;
    if (first != NONE)
        plan->disk_layers = layer_stream_count(cpu->backend, trial->program, first,
                                               needs->total - plan->host_budget, &saved);
    if (!plan->disk_layers)
        return;
    plan->host_weight_bytes = cpu->weight_bytes -= saved;
    needs->total -= saved;
}

// Fits the CPU's layers and the host's slots, which may lower the KV limit.
static enum status fit_host(struct trial *trial, struct memory_plan *plan, struct error *error) {
    plan->host_budget = memory_host_budget(trial->options);
    // Pinned memory cannot be swapped out, so unless the budget was given, others keep a margin.
    if (trial->needs.slot_bytes && !trial->options->memory)
        plan->host_budget -= plan->host_budget / 8;
    if (trial->uses_disk && !trial->options->memory)
        plan->host_budget -= plan->host_budget / 32;
    struct memory_needs needs = measure_host(trial, plan);
    if (trial->uses_disk && needs.total > plan->host_budget)
        leave_layers_on_disk(trial, plan, &needs);
    bool holds_weights = plan->gpu_caches || needs.slot_bytes;
    if (holds_weights && needs.total > plan->host_budget)
        return refuse_host(plan, &needs, error);
    uint64_t left = plan->host_budget - MIN(needs.total, plan->host_budget);
    if (plan->gpu_caches) {
        plan->kv_limit =
            MIN(plan->kv_limit, needs.kv_bytes + left / (needs.slot_bytes ? HOST_KV_SHARE : 1));
        left -= plan->kv_limit - needs.kv_bytes;
    }
    // Pinned slots are never freed to serve a request, so some memory is set aside for requests.
    left -= give_host_slots(trial, left - MIN(left, plan->host_budget / 16), plan);
    plan->media_allowance = plan->gpu_caches ? left - left / 8 : 0;
    plan->request_bytes =
        REQUEST_RESERVE + (plan->host_overhead ? left - plan->media_allowance : 0);
    plan->request_kv_bytes = plan->gpu_caches || !plan->host_overhead ? plan->kv_limit : 0;
    plan->host_budget = holds_weights ? plan->host_budget : 0;
    return STATUS_OK;
}

// Slots get what is spare, and towers get it where there are none.
static void share_spare(const uint64_t *spare, struct memory_plan *plan) {
    struct device_plan *last = &plan->devices[plan->device_count - 1];
    if (plan->gpu_caches) {
        last->kv_share = 1;
    } else {
        uint64_t unused = spare[plan->device_count - 1] - kv_part(last, plan->kv_limit);
        plan->media_allowance = last->expert_bytes ? 0 : unused;
        // With no pages on it, so little is gained there that a tower must fit the allowance.
        plan->media_kv_share = MAX(last->kv_share, 1e-6);
    }
    for (int d = 0; d < plan->device_count; d++) {
        struct device_plan *device = &plan->devices[d];
        if (device->expert_bytes)
            device->expert_bytes += d < count_gpus(plan) ? spare[d] : plan->kv_limit;
        plan->expert_bytes += device->expert_bytes;
    }
}

static enum status fit(struct trial *trial, struct memory_plan *plan, struct error *error) {
    TRY(split_model(&trial->split, trial->program, plan, error));
    struct pages pages = pages_for(&trial->split.backend, trial->program);
    trial->needs = (struct memory_needs){
        .context = trial->context,
        .kv_bytes = pages_sequence_bytes(&pages, trial->context, plan->limits.rows[ROWS_ALL])};
    uint64_t spare[CARD_LIMIT] = {0};
    fit_gpus(trial, plan, spare);
    if (!trial->fits)
        return STATUS_OK;
    TRY(fit_host(trial, plan, error));
    share_spare(spare, plan);
    memory_size_kv_cache(&trial->split.backend, trial->program, &trial->needs, plan->kv_limit,
                         plan);
    return STATUS_OK;
}

// Fails if the GPUs have room and the host does not. Otherwise it sets `trial->fits`.
static enum status try_placement(struct trial *trial, struct memory_plan *plan,
                                 struct error *error) {
    const struct memory_options *options = trial->options;
    *plan = (struct memory_plan){.limits.context =
                                     options->context ? options->context : options->model_context,
                                 .media_kv_share = 1};
    memory_set_batch(&plan->limits, options, options->rows ? options->rows : trial->rows);
    choose_layers(trial, plan);
    enum status status = fit(trial, plan, error);
    pipeline_free(&trial->split);
    return status;
}

static void list_groups(struct trial *trial, bool with_cpu) {
    const struct memory_options *options = trial->options;
    // The caches that an assistant reads must be on the last device, where it runs.
    int last_cache =
        options->assistant ? slice_first_cache(options->drafter) : trial->program->cache_count;
    trial->gpu_groups = trial->group_count =
        split_list_groups(trial->gpus[0], trial->program, split_first_op(trial->program, with_cpu),
                          last_cache, trial->context, trial->groups);
}

// Halves the batch until the model fits.
static enum status try_gpus_alone(struct trial *trial, int rows, struct memory_plan *plan,
                                  struct error *error) {
    list_groups(trial, false);
    for (trial->rows = rows;; trial->rows /= 2) {
        TRY(try_placement(trial, plan, error));
        if (trial->fits || trial->options->rows || trial->rows <= FEWEST_ROWS)
            return STATUS_OK;
    }
}

// Gives the GPUs as many layers as fit beside `context`.
static enum status try_with_cpu(struct trial *trial, int context, struct memory_plan *plan,
                                struct error *error) {
    trial->context = context;
    trial->rows = trial->options->cpu->preferred_rows;
    trial->fits = false;
    list_groups(trial, true);
    int fewest = MAX(MIN(trial->gpu_count, trial->group_count - 1), 1); // a group for each GPU
    while (!trial->fits && --trial->gpu_groups >= fewest)
        TRY(try_placement(trial, plan, error));
    return STATUS_OK;
}

static enum status try_all(struct trial *trial, struct memory_plan *plan, struct error *error) {
    const struct memory_options *options = trial->options;
    int least = trial->context;
    if (trial->gpu_count > 1)
        TRY(try_gpus_alone(trial, trial->gpus[0]->preferred_rows, plan, error));
    trial->streams = options->cpu && trial->program->expert_set_count;
    if (trial->gpu_count > 1 && !trial->fits && trial->streams)
        TRY(try_gpus_alone(trial, UPLOADING_ROWS, plan, error));
    if (trial->fits)
        return STATUS_OK;
    struct error refusal = trial->gpu_count > 1 ? trial->refusal : *error;
    enum status status = STATUS_OK;
    int generous = memory_split_context(options);
    // Only a dense model whose host has too little memory gets to the second round.
    for (int round = 0; options->cpu && round < 2; round++) {
        trial->uses_disk = round;
        status = try_with_cpu(trial, generous, plan, error);
        if ((status != STATUS_OK || !trial->fits) && generous > least)
            status = try_with_cpu(trial, least, plan, error);
        if (status != STATUS_MEMORY || trial->streams)
            break;
    }
    if (status != STATUS_OK || trial->fits)
        return status;
    *error = refusal;
    return error->status;
}

enum status split_plan_make(struct backend *const *gpus, int gpu_count,
                            const struct program *program, const struct memory_options *options,
                            int context, struct memory_plan *plan, struct error *error) {
    struct trial trial = {.gpus = gpus,
                          .gpu_count = gpu_count,
                          .program = program,
                          .options = options,
                          .context = context};
    trial.groups = calloc((size_t)program->cache_count + 2, sizeof *trial.groups);
    enum status status = trial.groups ? try_all(&trial, plan, error) : FAIL_MEMORY(error);
    free(trial.groups);
    return status;
}

#include "engine/engine.h"

#include "backends/cpu/cpu.h"
#include "engine/devices.h"
#include "engine/split.h"
#include "formats/catalog.h"
#include "models/models.h"
#include "program/kv_quant.h"
#include "program/slice.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct backend *engine_model_backend(const quern_engine *engine) {
    return engine->memory.device_count ? (struct backend *)&engine->split.backend : engine->backend;
}

static enum status watch_files(struct file_watch *watch, const struct catalog *catalog,
                               struct error *error) {
    const struct file *const *files = (const struct file *const *)catalog->file_list.data;
    for (size_t i = 0; i < catalog->file_list.length / sizeof *files; i++)
        TRY(file_watch_add(watch, files[i], error));
    return STATUS_OK;
}

enum status engine_open_checkpoint(quern_engine *engine, const char *path,
                                   struct checkpoint **checkpoint, struct error *error) {
    TRY(checkpoint_open(path, checkpoint, error));
    TRY(watch_files(&engine->files, checkpoint_catalog(*checkpoint), error));
    return watch_files(&engine->files, checkpoint_tower_catalog(*checkpoint), error);
}

static enum status open_adapters(quern_engine *engine, const quern_engine_options *options,
                                 struct error *error) {
    for (size_t i = 0; i < options->adapter_count; i++)
        TRY(adapters_add(&engine->adapters, engine->checkpoint, options->adapters[i].name,
                         options->adapters[i].path, error));
    return STATUS_OK;
}

static void plan_for_drafter(const quern_engine *engine, struct memory_options *memory) {
    memory->drafter = &engine->draft.program;
    memory->assistant = engine->draft.assistant;
}

static enum status build(quern_engine *engine, const quern_engine_options *options,
                         struct memory_options *memory, struct error *error) {
    TRY(model_build_adapted(engine->checkpoint, &engine->adapters, options->bits, &engine->program,
                            error));
    if (options->draft_model) {
        TRY(engine_prepare_drafter(engine, options->draft_model, options->bits, error));
        plan_for_drafter(engine, memory);
        memory->drafter_context = checkpoint_config(engine->draft.checkpoint)->context;
    }
    struct program *assistant = engine->draft.assistant ? &engine->draft.program : NULL;
    TRY(kv_quant_apply(&engine->program, assistant, options->kv_bits, error));
    if (!assistant)
        TRY(kv_quant_apply(&engine->draft.program, NULL, options->kv_bits, error));
    return STATUS_OK;
}

// A model drafts with its own MTP head if all its weights then still fit the device. Where they do
// not, the head's memory is better spent on layers or experts, and the engine stays unbuilt.
static enum status build_with_mtp(quern_engine *engine, const quern_engine_options *options,
                                  struct memory_options *memory, struct error *error) {
    struct engine_drafter *draft = &engine->draft;
    checkpoint_use_mtp(engine->checkpoint, true);
    TRY(model_build_adapted(engine->checkpoint, &engine->adapters, options->bits, &engine->program,
                            error));
    TRY(model_build_mtp(engine->checkpoint, options->bits, &engine->program, &draft->program,
                        &draft->links, error));
    draft->assistant = &draft->links;
    TRY(kv_quant_apply(&engine->program, &draft->program, options->kv_bits, error));
    struct memory_options with_head = *memory;
    plan_for_drafter(engine, &with_head);
    with_head.cpu = NULL;
    struct memory_plan trial;
    struct error ignored; // the plan without the head reports what is wrong
    if (memory_plan_make(engine->backend, &engine->program, &with_head, &trial, &ignored) ==
            STATUS_OK &&
        memory_plan_is_resident(&trial)) {
        plan_for_drafter(engine, memory);
        return STATUS_OK;
    }
    checkpoint_use_mtp(engine->checkpoint, false);
    draft->assistant = NULL;
    program_free(&draft->program);
    program_free(&engine->program);
    return STATUS_OK;
}

// Builds the programs if it must, and plans memory on the cards that are open.
static enum status plan_on_cards(quern_engine *engine, const quern_engine_options *options,
                                 struct memory_options *memory, struct error *error) {
    memory->gpu_count = engine->cards.count;
    if (checkpoint_config(engine->checkpoint)->has_mtp && !options->draft_model &&
        !options->no_mtp) {
        engine->built = false;
        program_free(&engine->program); // with one more GPU, the head may fit
        TRY(build_with_mtp(engine, options, memory, error));
    }
    if (!engine->program.op_count)
        TRY(build(engine, options, memory, error));
    engine->built = true;
    for (int i = 0; i < engine->cards.count; i++)
        TRY(backend_check_program(engine->cards.backends[i], &engine->program, error));
    return memory_plan_make(engine->backend, &engine->program, memory, &engine->memory, error);
}

// Adds GPUs, where it may, for as long as those that are open cannot hold the whole model.
static enum status plan_memory(quern_engine *engine, const quern_engine_options *options,
                               struct memory_options *memory, struct error *error) {
    if (cards_have_own_memory(&engine->cards))
        TRY(cpu_open(&(struct backend_options){.pool = engine->pool}, &engine->cpu, error));
    memory->cpu = engine->cpu;
    memory->gpus = engine->cards.backends;
    enum status status = plan_on_cards(engine, options, memory, error);
    while ((status == STATUS_OK ? !memory_plan_is_resident(&engine->memory)
                                : status == STATUS_MEMORY && engine->built) &&
           cards_add(&engine->cards, engine->pool, memory)) {
        bool ran = status == STATUS_OK;
        status = plan_on_cards(engine, options, memory, error);
        if (ran && status == STATUS_MEMORY) { // the new one has no room for a layer
            cards_keep(&engine->cards, engine->cards.count - 1);
            status = plan_on_cards(engine, options, memory, error);
        }
    }
    return status;
}

// Where the layers are split, the drafter and the towers run on the last device.
static enum status place_layers(quern_engine *engine, struct error *error) {
    const struct memory_plan *plan = &engine->memory;
    if (plan->disk_layers)
        layer_stream_mark(&engine->program, plan->disk_layers);
    if (!plan->device_count)
        return STATUS_OK;
    const struct device_plan *last = &plan->devices[plan->device_count - 1];
    engine->backend = last->backend;
    if (engine->draft.assistant)
        slice_drop_caches(&engine->draft.program, last->first_cache);
    return split_model(&engine->split, &engine->program, plan, error);
}

// Builds the programs and plans memory. Reads no weights.
static enum status prepare(quern_engine *engine, const char *path,
                           const quern_engine_options *options, struct error *error) {
    TRY(engine_open_checkpoint(engine, path, &engine->checkpoint, error));
    int model_context = checkpoint_choose_context(engine->checkpoint, options->context);
    TRY(open_adapters(engine, options, error));
    struct memory_options memory = {.memory = options->memory,
                                    .gpu_memory = options->gpu_memory,
                                    .model_context = model_context,
                                    .context = options->context,
                                    .rows = options->batch_rows,
                                    .outputs = options->batch_outputs,
                                    .parallel = options->parallel};
    TRY(plan_memory(engine, options, &memory, error));
    TRY(place_layers(engine, error));
    return engine_media_open(engine->checkpoint, engine->backend, engine->pool,
                             engine->memory.kv_limit + engine->memory.media_allowance,
                             &engine->media, error);
}

static enum status open_store(quern_engine *engine, const quern_engine_options *options,
                              struct error *error) {
    static const uint64_t default_limit = 8ull << 30;
    struct prefix_files files;
    TRY(prefix_files_open(&files, options->cache_dir,
                          options->cache_dir_limit ? options->cache_dir_limit : default_limit,
                          error));
    engine->store = calloc(1, sizeof *engine->store);
    if (!engine->store) {
        prefix_files_close(&files);
        return FAIL_MEMORY(error);
    }
    engine->store->files = files;
    return engine_digest(engine, options, &engine->store->files, &engine->store->model, error);
}

static bool reads_tables(const struct program *program) {
    for (int i = 0; i < program->lookup_count; i++)
        if (program->lookups[i].columns)
            return true;
    return false;
}

// Whether anything is read from the model's files after loading: weights, towers or lookup tables.
static bool reads_files(const quern_engine *engine) {
    return engine_reads_weights(engine) || engine->description.info.media ||
           reads_tables(&engine->program) || reads_tables(&engine->draft.program);
}

// An adapter's digest names its KV pages, so it must be that of the weights that were loaded. The
// file may be written over afterwards, as further training does.
static enum status load_with_adapters(quern_engine *engine, const quern_engine_options *options,
                                      struct error *error) {
    struct file_watch watch = {0};
    enum status status = STATUS_OK;
    for (int i = 0; status == STATUS_OK && i < engine->adapters.count; i++)
        status = watch_files(&watch, &engine->adapters.items[i].file.catalog, error);
    if (status == STATUS_OK)
        status = adapters_hash(&engine->adapters, error);
    if (status == STATUS_OK)
        status = engine_load_weights(engine, options, error);
    if (status == STATUS_OK)
        status = file_watch_check(&watch, error);
    file_watch_free(&watch);
    return status;
}

// Loads the weights and starts the scheduler's thread.
static enum status start(quern_engine *engine, const quern_engine_options *options,
                         struct error *error) {
    if (options->cache_dir)
        TRY(open_store(engine, options, error));
    TRY(load_with_adapters(engine, options, error));
    TRY(executor_init(&engine->executor, engine_model_backend(engine), engine->pool,
                      &engine->program, &engine->memory.limits, &engine->weights.bindings,
                      options->profile, error));
    if (engine->draft.program.op_count)
        TRY(engine_start_drafter(engine, error));
    TRY(file_watch_check(&engine->files, error));
    if (!reads_files(engine))
        file_watch_free(&engine->files);
    struct scheduler_parts parts = {
        &engine->executor,       engine->experts.count ? &engine->experts : NULL,
        engine->store,           engine->draft.drafter,
        &engine->media->encoder, &engine->files};
    const struct memory_plan *plan = &engine->memory;
    struct scheduler_memory memory = {.kv_limit = plan->kv_limit,
                                      .prefix_cache_limit = plan->prefix_cache_limit,
                                      .narrows_plan = !plan->device_count,
                                      .media_allowance = plan->media_allowance,
                                      .media_kv_share = plan->media_kv_share,
                                      .request_bytes = plan->request_bytes,
                                      .request_kv_bytes = plan->request_kv_bytes};
    return scheduler_open(&parts, &memory, &engine->scheduler, error);
}

// Undoes any part of prepare and start, and leaves the engine zeroed.
static void stop(quern_engine *engine) {
    scheduler_close(engine->scheduler);
    if (engine->store)
        prefix_files_close(&engine->store->files);
    free(engine->store);
    engine_media_close(engine->media);
    engine_stop_drafter(engine);
    executor_free(&engine->executor);
    engine_free_weights(engine);
    cards_keep(&engine->cards, 0);
    if (engine->cpu)
        engine->cpu->functions->close(engine->cpu);
    pool_close(engine->pool);
    program_free(&engine->program);
    file_watch_free(&engine->files);
    adapters_free(&engine->adapters);
    checkpoint_close(engine->checkpoint);
    *engine = (quern_engine){0};
}

// Opens a choice's back ends and sets the engine up on them. `*name` is the first one's name, or
// NULL if they did not open. Unless it `loads`, the engine is only planned.
static enum status try_device(quern_engine *engine, const char *path,
                              const quern_engine_options *options,
                              const struct device_choice *choice, bool loads, const char **name,
                              struct error *error) {
    *name = NULL;
    TRY(pool_open(options->threads, &engine->pool, error));
    TRY(cards_open(&engine->cards, choice, engine->pool, error));
    engine->backend = engine->cards.backends[0];
    *name = engine->backend->name;
    for (int i = 0; !loads && i < choice->count; i++)
        engine->cards.backends[i]->free_memory +=
            options->gpu_memory_to_free / (uint64_t)choice->count;
    TRY(prepare(engine, path, options, error));
    engine_describe(engine, &engine->description);
    return loads ? start(engine, options, error) : STATUS_OK;
}

// `skipped_name` is that of a GPU that could not run the model, or NULL.
static void write_warning(quern_engine *engine, const char *skipped_name,
                          const struct error *skipped) {
    quern_engine_info *info = &engine->description.info;
    char *text = engine->description.warning;
    size_t size = sizeof engine->description.warning;
    bool cpu_differs = false;
    for (int d = 0; d < engine->experts.count; d++)
        cpu_differs |= expert_cache_cpu_differs(engine->experts.devices[d].cache);
    if (info->disk_layers)
        snprintf(text, size,
                 "%d of %d layers do not fit in memory and are read from disk in every step, which "
                 "is slow",
                 info->disk_layers, info->layers);
    else if (cpu_differs)
        snprintf(text, size,
                 "the CPU does not reproduce this GPU's rounding, so it computes no experts, and "
                 "all are copied to the GPU");
    size_t used = strlen(text);
    if (engine->cards.refusal.status != STATUS_OK)
        snprintf(text + used, size - used, "%s%.400s", used ? "; " : "",
                 engine->cards.refusal.message);
    used = strlen(text);
    if (skipped_name)
        snprintf(text + used, size - used,
                 "%srunning on %s, since %s cannot run this model: %.800s", used ? "; " : "",
                 info->device, skipped_name, skipped->message);
    info->warning = *text ? text : NULL;
}

// Uses the first device that can run the model. If one was skipped, the warning says why.
static enum status set_up(quern_engine *engine, const char *path,
                          const quern_engine_options *options, backend_opener *mock, bool loads,
                          struct error *error) {
    struct device_choice choices[DEVICE_CHOICE_LIMIT];
    int count;
    TRY(device_choose(options->device, mock, choices, &count, error));
    struct error skipped = {STATUS_OK, ""};
    const char *skipped_name = NULL;
    for (int i = 0;; i++) {
        const char *name;
        enum status status = try_device(engine, path, options, &choices[i], loads, &name, error);
        if (status == STATUS_OK)
            break;
        bool failed_check = !name && status == STATUS_NUMERIC;
        if (failed_check)
            status = error->status = STATUS_DEVICE;
        // If the model failed to build, it would fail on any device, so trying the next is no use.
        bool device_at_fault =
            (!name || engine->built) &&
            (status == STATUS_DEVICE || status == STATUS_UNSUPPORTED || status == STATUS_MEMORY);
        if (i + 1 == count && skipped_name)
            error_prefix(error, "on %s: %.400s; on %s", skipped_name, skipped.message,
                         name ? name : "cpu");
        if (i + 1 == count || !device_at_fault)
            return status;
        if (!skipped_name &&
            (name || failed_check || choices[i].present || status != STATUS_DEVICE)) {
            skipped = *error;
            skipped_name = name ? name : "the GPU";
        }
        stop(engine);
    }
    write_warning(engine, skipped_name, &skipped);
    return STATUS_OK;
}

enum status engine_open(const char *path, const quern_engine_options *options, backend_opener *mock,
                        quern_engine **opened, struct error *error) {
    *opened = calloc(1, sizeof **opened);
    if (!*opened)
        return FAIL_MEMORY(error);
    enum status status = set_up(*opened, path, options, mock, true, error);
    if (status != STATUS_OK) {
        engine_close(*opened);
        *opened = NULL;
    }
    return status;
}

void engine_close(quern_engine *engine) {
    if (engine)
        stop(engine);
    free(engine);
}

static uint64_t tower_bytes(const quern_engine *engine, enum medium medium) {
    struct error ignored; // a request with that medium will report it
    if (engine_media_build(engine->media, medium, &ignored) != STATUS_OK)
        return 0;
    return weights_core_size(engine->backend, &engine->media->encoder.towers[medium].program);
}

static enum status plan(quern_engine *engine, const char *path, const quern_engine_options *options,
                        quern_engine_info **info, struct error *error) {
    TRY(set_up(engine, path, options, NULL, false, error));
    struct engine_description *description = malloc(sizeof *description);
    if (!description)
        return FAIL_MEMORY(error);
    engine_describe(engine, description);
    if (engine->description.info.warning)
        description->info.warning =
            memcpy(description->warning, engine->description.warning, sizeof description->warning);
    description->info.image_tower_bytes = tower_bytes(engine, MEDIUM_IMAGE);
    description->info.audio_tower_bytes = tower_bytes(engine, MEDIUM_AUDIO);
    *info = &description->info;
    return STATUS_OK;
}

enum status engine_plan(const char *path, const quern_engine_options *options,
                        quern_engine_info **info, struct error *error) {
    quern_engine engine = {0};
    enum status status = plan(&engine, path, options, info, error);
    stop(&engine);
    return status;
}

void engine_flush(quern_engine *engine) {
    scheduler_flush(engine->scheduler);
}

enum status engine_check(quern_engine *engine, struct error *error) {
    TRY(scheduler_check(engine->scheduler, error));
    return file_watch_check(&engine->files, error);
}

enum status engine_reserve(quern_engine *engine, uint64_t bytes, int timeout_ms,
                           struct error *error) {
    return scheduler_reserve_bytes(engine->scheduler, bytes, timeout_ms, error);
}

void engine_release(quern_engine *engine, uint64_t bytes) {
    budget_release(&engine->scheduler->budget, bytes);
}

quern_engine_stats engine_read_stats(const quern_engine *engine) {
    struct scheduler_stats now = scheduler_read_stats(engine->scheduler);
    const struct tier_counts *host = &now.experts.tiers[TIER_HOST];
    const struct tier_counts *gpu = &now.experts.tiers[TIER_DEVICE];
    return (quern_engine_stats){.size = sizeof(quern_engine_stats),
                                .steps = now.steps,
                                .prompt_tokens = now.prompt_tokens,
                                .cached_tokens = now.cached_tokens,
                                .generated_tokens = now.generated_tokens,
                                .kv_bytes_active = now.active_bytes,
                                .kv_bytes_cached = now.cached_bytes,
                                .running = now.running,
                                .waiting = now.waiting,
                                .expert_hits = host->hits,
                                .expert_misses = host->misses,
                                .expert_bytes_read = host->bytes,
                                .expert_wait_seconds = host->wait_seconds,
                                .gpu_expert_hits = gpu->hits,
                                .gpu_expert_misses = gpu->misses,
                                .gpu_expert_bytes_copied = gpu->bytes,
                                .gpu_expert_wait_seconds = gpu->wait_seconds,
                                .cache_dir_errors = now.store_errors,
                                .preemptions = now.preemptions};
}

void engine_profile(quern_engine *engine,
                    void (*report)(void *context, const quern_profile_entry *entry),
                    void *context) {
    for (int op = 0; engine->executor.profile && op < engine->program.op_count; op++) {
        double seconds;
        struct work work;
        if (profile_take(engine->executor.profile, op, &seconds, &work))
            report(context, &(quern_profile_entry){engine->program.ops[op].label, seconds,
                                                   work.bytes, work.multiply_adds});
    }
}

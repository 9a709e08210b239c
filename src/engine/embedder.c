#include "engine/embedder.h"

#include "base/numbers.h"
#include "engine/devices.h"
#include "engine/passages.h"
#include "models/models.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// When memory is short, the context and the batch shrink to no less than these.
enum { SHORTEST_CONTEXT = 2048, FEWEST_ROWS = 64 };

_Static_assert((int)TASK_EMBED == (int)QUERN_TASK_EMBED &&
                   (int)TASK_RERANK == (int)QUERN_TASK_RERANK,
               "tasks must match");

// ---- Opening

enum status embedder_find_task(const char *path, quern_task *kind, struct error *error) {
    struct checkpoint *checkpoint;
    TRY(checkpoint_open(path, &checkpoint, error));
    struct task task;
    enum status status = task_read(checkpoint, &task, error);
    *kind = (quern_task)task.kind;
    task_free(&task);
    checkpoint_close(checkpoint);
    return status;
}

static enum status find_verdicts(quern_embedder *embedder, struct error *error) {
    struct task *task = &embedder->task;
    for (int i = 0; task->judging && i < 2; i++) {
        const char *word = task->judging->verdicts[i];
        struct buffer ids = {0};
        enum status status =
            tokenizer_encode(embedder->tokenizer->tokenizer, word, strlen(word), NULL, &ids, error);
        task->verdicts[i] = ids.length == sizeof(int32_t) ? *(int32_t *)ids.data : INT32_MAX;
        buffer_free(&ids);
        TRY(status);
        if (task->verdicts[i] >= checkpoint_config(embedder->checkpoint)->vocabulary)
            return FAIL(error, STATUS_FORMAT, "the reranker has no token for the verdict '%s'",
                        word);
    }
    return STATUS_OK;
}

// All that does not depend on the device.
static enum status read_model(quern_embedder *embedder, const char *path,
                              const quern_engine_options *options, bool loads,
                              struct error *error) {
    TRY(checkpoint_open(path, &embedder->checkpoint, error));
    TRY(task_read(embedder->checkpoint, &embedder->task, error));
    const struct model_config *config = checkpoint_config(embedder->checkpoint);
    if (embedder->task.kind == TASK_GENERATE)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s generates text, and is not a model for embeddings or reranking", path);
    if (options->adapter_count)
        return FAIL(error, STATUS_UNSUPPORTED, "`adapters` is for models that generate text");
    if (options->context > config->context)
        return FAIL(error, STATUS_ARGUMENT, "`context` is %d, but the model has only %d positions",
                    options->context, config->context);
    if (loads) {
        TRY(model_tokenizer_open(path, NULL, &embedder->tokenizer, error));
        TRY(find_verdicts(embedder, error));
    }
    return model_build_embedder(embedder->checkpoint, &embedder->task, options->bits,
                                &embedder->program, &embedder->embedding, error);
}

// What lies beside the program's weights is in host memory: the tables of positions and the head.
static void measure(quern_embedder *embedder) {
    const struct batcher_setup *setup = &embedder->setup;
    quern_engine_info *info = &embedder->description.info;
    uint64_t tables = embedder->program.arena.total, states = batcher_host_size(setup);
    uint64_t overhead = memory_plan_host_overhead(setup->backend);
    info->weight_bytes =
        weights_core_size(setup->backend, setup->program) + (overhead ? 0 : tables);
    info->scratch_bytes =
        memory_plan_reserve(setup->backend) + batcher_device_size(setup) + (overhead ? 0 : states);
    info->host_overhead_bytes = overhead ? overhead + tables + states : 0;
}

// A text is computed in one step, so the context decides the size of the scratch memory.
static enum status fit(quern_embedder *embedder, const quern_engine_options *options,
                       struct error *error) {
    struct batcher_setup *setup = &embedder->setup;
    const struct backend *backend = setup->backend;
    quern_engine_info *info = &embedder->description.info;
    struct memory_options memory = {.memory = options->memory, .gpu_memory = options->gpu_memory};
    info->memory_budget = memory_plan_budget(backend, &memory);
    setup->context = options->context ? options->context : embedder->task.length;
    setup->rows = options->batch_rows ? options->batch_rows : backend->preferred_rows;
    for (;;) {
        measure(embedder);
        uint64_t needed = info->weight_bytes + info->scratch_bytes;
        if (needed <= info->memory_budget)
            return STATUS_OK;
        if (!options->context && setup->context > SHORTEST_CONTEXT)
            setup->context = MAX(setup->context / 2, SHORTEST_CONTEXT);
        else if (!options->batch_rows && setup->rows > FEWEST_ROWS)
            setup->rows /= 2;
        else
            return FAIL(error, STATUS_MEMORY,
                        "the model needs %" PRIu64 " MiB for texts of %d tokens, and the budget is "
                        "%" PRIu64 " MiB; lower `context`, or use `bits=8`",
                        mebibytes(needed), setup->context, info->memory_budget >> 20);
    }
}

static void describe(const quern_embedder *embedder, struct engine_description *description) {
    const struct model_config *config = checkpoint_config(embedder->checkpoint);
    const struct batcher_setup *setup = &embedder->setup;
    quern_engine_info *info = &description->info;
    engine_describe_model(config, &embedder->program, setup->backend, description);
    info->task = (quern_task)embedder->task.kind;
    info->dimensions = embedder->embedding.dimensions;
    info->context = setup->context;
    info->threads = pool_threads(setup->pool);
    info->batch_rows = setup->rows;
    info->image_token = info->audio_token = -1;
    info->warning = *description->warning ? description->warning : NULL;
}

static enum status try_device(quern_embedder *embedder, const quern_engine_options *options,
                              struct card card, bool loads, struct error *error) {
    struct batcher_setup *setup = &embedder->setup;
    TRY(device_open_card(card, setup->pool, &setup->backend, error));
    if (!loads)
        setup->backend->free_memory += options->gpu_memory_to_free;
    TRY(backend_check_program(setup->backend, &embedder->program, error));
    TRY(fit(embedder, options, error));
    if (!loads)
        return STATUS_OK;
    TRY(weights_load_observed(
        &embedder->weights, setup->backend, setup->pool, &embedder->program, NULL,
        (struct load_observer){options->progress, options->progress_context}, error));
    return batcher_open(setup, &embedder->weights.bindings, &embedder->batcher, error);
}

static void leave_device(quern_embedder *embedder) {
    struct backend *backend = embedder->setup.backend;
    batcher_close(embedder->batcher);
    weights_free(&embedder->weights);
    if (backend)
        backend->functions->close(backend);
    embedder->batcher = NULL;
    embedder->setup.backend = NULL;
}

// Uses the first device that can run the model. If one was skipped, the warning says why.
static enum status set_up(quern_embedder *embedder, const char *path,
                          const quern_engine_options *options, bool loads, struct error *error) {
    struct device_choice choices[DEVICE_CHOICE_LIMIT];
    int count;
    TRY(device_choose(options->device, NULL, choices, &count, error));
    TRY(read_model(embedder, path, options, loads, error));
    struct batcher_setup *setup = &embedder->setup;
    struct engine_description *description = &embedder->description;
    setup->program = &embedder->program;
    setup->embedding = &embedder->embedding;
    TRY(pool_open(options->threads, &setup->pool, error));
    for (int i = 0;; i++) {
        enum status status = try_device(embedder, options, choices[i].cards[0], loads, error);
        if (status == STATUS_OK)
            break;
        bool absent = !setup->backend && status == STATUS_DEVICE && !choices[i].present;
        if (!setup->backend && status == STATUS_NUMERIC) // it failed its check
            status = error->status = STATUS_DEVICE;
        if (i + 1 == count ||
            (status != STATUS_DEVICE && status != STATUS_UNSUPPORTED && status != STATUS_MEMORY))
            return status;
        if (!absent && !*description->warning)
            snprintf(description->warning, sizeof description->warning,
                     "%s cannot run this model: %.900s",
                     setup->backend ? setup->backend->name : "the GPU", error->message);
        leave_device(embedder);
    }
    describe(embedder, description);
    return STATUS_OK;
}

static enum status create(const char *path, const quern_engine_options *options, bool loads,
                          quern_embedder **embedder, struct error *error) {
    if (!(*embedder = calloc(1, sizeof **embedder)))
        return FAIL_MEMORY(error);
    enum status status = set_up(*embedder, path, options, loads, error);
    if (status != STATUS_OK) {
        embedder_close(*embedder);
        *embedder = NULL;
    }
    return status;
}

enum status embedder_open(const char *path, const quern_engine_options *options,
                          quern_embedder **embedder, struct error *error) {
    return create(path, options, true, embedder, error);
}

enum status embedder_plan(const char *path, const quern_engine_options *options,
                          quern_engine_info **info, struct error *error) {
    quern_embedder *embedder;
    TRY(create(path, options, false, &embedder, error));
    struct engine_description *description = malloc(sizeof *description);
    if (description) {
        *description = embedder->description;
        describe(embedder, description); // its strings must be its own
        *info = &description->info;
    }
    embedder_close(embedder);
    return description ? STATUS_OK : FAIL_MEMORY(error);
}

void embedder_close(quern_embedder *embedder) {
    if (!embedder)
        return;
    leave_device(embedder);
    pool_close(embedder->setup.pool);
    program_free(&embedder->program);
    model_tokenizer_close(embedder->tokenizer);
    task_free(&embedder->task);
    checkpoint_close(embedder->checkpoint);
    free(embedder);
}

// ---- Requests

// Fills `results` [text_count][the model's dimensions].
static enum status run(quern_embedder *embedder, const quern_embed_request *request, float *results,
                       quern_embed_usage *usage, struct error *error) {
    struct passages passages = {0};
    enum status status = passages_make(&passages, embedder, request, usage, error);
    struct batcher_job job = {passages.items, request->text_count, results, request->cancelled,
                              request->context};
    if (status == STATUS_OK)
        status = batcher_run(embedder->batcher, &job, error);
    passages_free(&passages);
    size_t dimensions = (size_t)embedder->embedding.dimensions;
    for (size_t i = 0; status == STATUS_OK && i < job.count * dimensions; i++)
        if (!isfinite(results[i])) {
            usage->failed_text = i / dimensions;
            status = FAIL(error, STATUS_NUMERIC, "the model gave a value that is not finite");
        }
    return status;
}

static void copy_vector(const float *whole, size_t count, bool normalise, float *vector) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)whole[i] * whole[i];
    double factor = normalise && squares > 0 ? 1 / sqrt(squares) : 1;
    for (size_t i = 0; i < count; i++)
        vector[i] = (float)(whole[i] * factor);
}

enum status embedder_embed(quern_embedder *embedder, const quern_embed_request *request,
                           float *vectors, quern_embed_usage *usage, struct error *error) {
    if (embedder->task.kind != TASK_EMBED)
        return FAIL(error, STATUS_UNSUPPORTED, "this model reranks, and gives no embeddings");
    size_t whole = (size_t)embedder->embedding.dimensions;
    size_t kept = request->dimensions ? (size_t)request->dimensions : whole;
    if (kept > whole)
        return FAIL(error, STATUS_ARGUMENT, "dimensions is %zu, but the model gives only %zu", kept,
                    whole);
    float *results =
        kept == whole ? vectors : calloc(request->text_count + 1, whole * sizeof *results);
    if (!results) // with no texts, the caller needs no room for vectors
        return request->text_count ? FAIL_MEMORY(error)
                                   : run(embedder, request, NULL, usage, error);
    enum status status = run(embedder, request, results, usage, error);
    for (size_t i = 0; status == STATUS_OK && i < request->text_count; i++)
        copy_vector(results + i * whole, kept, !request->unnormalized, vectors + i * kept);
    if (results != vectors)
        free(results);
    return status;
}

enum status embedder_rerank(quern_embedder *embedder, const quern_embed_request *request,
                            float *scores, quern_embed_usage *usage, struct error *error) {
    if (embedder->task.kind != TASK_RERANK)
        return FAIL(error, STATUS_UNSUPPORTED, "this model gives embeddings, and does not rerank");
    return run(embedder, request, scores, usage, error);
}

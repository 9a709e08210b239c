#include "engine/engine.h"
#include "program/slice.h"

#include "base/numbers.h"

#include <stdio.h>
#include <string.h>

enum { TYPE_LIMIT = 32 };

struct census {
    uint64_t parameters;
    int type_count;
    struct weight_type {
        const char *name;
        uint64_t bytes;
    } types[TYPE_LIMIT];
};

// Keeps the types in order of falling size.
static void count_matrix(struct census *census, const struct matrix *matrix, int copies) {
    struct tensor packed = matrix->source;
    packed.encoding = matrix->encoding;
    census->parameters += (uint64_t)copies * (uint64_t)packed.rows * (uint64_t)packed.columns;
    struct weight_type type = {encoding_name(packed.encoding),
                               (uint64_t)copies * tensor_bytes(&packed, packed.rows)};
    int at = 0;
    while (at < census->type_count && strcmp(census->types[at].name, type.name) != 0)
        at++;
    if (at == TYPE_LIMIT)
        return;
    census->type_count += at == census->type_count;
    type.bytes += census->types[at].bytes;
    for (; at > 0 && census->types[at - 1].bytes < type.bytes; at--)
        census->types[at] = census->types[at - 1];
    census->types[at] = type;
}

static struct census take_census(const struct program *program) {
    struct census census = {0};
    for (int i = 0; i < program->matrix_count; i++)
        count_matrix(&census, &program->matrices[i], 1);
    for (int i = 0; i < program->expert_set_count; i++)
        for (int part = 0; part < EXPERT_PART_COUNT; part++)
            count_matrix(&census, &program->expert_sets[i].experts[0][part],
                         program->expert_sets[i].count);
    for (int i = 0; i < program->lookup_count; i++) {
        const struct ngram_table *ngrams = program->lookups[i].ngrams;
        census.parameters += (uint64_t)program->lookups[i].table.rows *
                             (uint64_t)program->values[program->lookups[i].value].width;
        if (ngrams)
            census.parameters += (uint64_t)ngrams->shard_ends[ngrams->shard_count - 1] *
                                 (uint64_t)ngrams->shards[0].columns;
    }
    return census;
}

static int32_t count_experts(const struct program *program) {
    int32_t count = 0;
    for (int i = 0; i < program->expert_set_count; i++)
        count += program->expert_sets[i].count;
    return count;
}

// The layers before a device of a split. With `device` = device_count, all of them.
static int layers_before(const struct quern_engine *engine, int device) {
    const struct memory_plan *memory = &engine->memory;
    if (!device || device == memory->device_count)
        return device ? engine->program.layer_count : 0;
    int layer =
        engine->program.ops[slice_cut(&engine->program, memory->devices[device].first_cache)].layer;
    return layer == NONE ? engine->program.layer_count : layer;
}

// Adds a device's experts to the counts of slots, and returns how many of them the device holds.
static int count_slots(const struct device_plan *device, const struct program *program,
                       quern_engine_info *info) {
    int experts = count_experts(program), slots = experts, on_host = experts;
    bool uploads = device->backend->functions->upload;
    if (device->expert_bytes) {
        slots = MIN(expert_slots_within(device->backend, program, device->expert_bytes), experts);
        on_host = uploads ? MIN(device->experts.pinned_slots, experts) : slots;
    }
    info->expert_slots += on_host;
    info->gpu_expert_slots +=
        uploads || (!device->backend->host_memory && !device->expert_bytes) ? slots : 0;
    return slots;
}

static void describe_split(const struct quern_engine *engine,
                           struct engine_description *description) {
    const struct memory_plan *memory = &engine->memory;
    quern_engine_info *info = &description->info;
    for (int d = 0; d < memory->device_count; d++) {
        const struct device_plan *device = &memory->devices[d];
        const struct program *weights =
            &pipeline_find_device(&engine->split, device->backend)->matrices;
        struct device_description *own = &description->devices[d];
        snprintf(own->name, sizeof own->name, "%s", device->backend->description);
        own->info = (quern_device_info){
            .device = device->backend->name,
            .device_name = own->name,
            .card = device->backend->card,
            .layers = layers_before(engine, d + 1) - layers_before(engine, d),
            .memory_budget = device->budget,
            .weight_bytes = device->weight_bytes,
            .scratch_bytes = device->scratch_bytes,
            .kv_bytes_limit = (uint64_t)((double)memory->kv_limit *
                                         pipeline_page_share(&engine->split, device->backend)),
            .experts = count_experts(weights),
            .expert_slots = count_slots(device, weights, info)};
        description->split[d] = &own->info;
    }
    info->split = description->split;
    info->split_count = memory->device_count;
    info->gpu_layers = memory->gpu_caches ? layers_before(engine, memory->device_count - 1) : 0;
    if (!memory->expert_bytes)
        info->expert_slots = info->gpu_expert_slots = 0;
}

static void describe_offload(const struct quern_engine *engine,
                             struct engine_description *description) {
    const struct memory_plan *memory = &engine->memory;
    quern_engine_info *info = &description->info;
    info->host_memory_budget = memory->host_budget;
    info->host_weight_bytes = memory->host_weight_bytes;
    info->disk_layers = memory->disk_layers;
    if (memory->device_count) {
        describe_split(engine, description);
    } else if (memory->expert_bytes) {
        uint64_t idle = executor_idle_scratch(engine->backend, &engine->program, &memory->limits,
                                              NARROWEST_ROWS);
        count_slots(&(struct device_plan){engine->backend,
                                          .expert_bytes = memory->expert_bytes + idle,
                                          .experts = memory->experts},
                    &engine->program, info);
    }
}

static int32_t placeholder_of(const struct medium_config *medium) {
    return medium->tower ? medium->placeholder : -1;
}

void engine_describe_model(const struct model_config *config, const struct program *program,
                           const struct backend *backend, struct engine_description *description) {
    struct census census = take_census(program);
    quern_engine_info *info = &description->info;
    info->architecture = description->architecture;
    info->device = backend->name;
    info->device_name = description->device_name;
    info->weight_types = description->weight_types;
    info->parameters = census.parameters;
    info->vocabulary = config->vocabulary;
    info->layers = config->layer_count;
    info->width = config->width;
    *description->weight_types = '\0';
    snprintf(description->architecture, sizeof description->architecture, "%s", config->name);
    snprintf(description->device_name, sizeof description->device_name, "%s", backend->description);
    for (int i = 0; i < census.type_count; i++) {
        size_t used = strlen(description->weight_types);
        snprintf(description->weight_types + used, sizeof description->weight_types - used, "%s%s",
                 i ? ", " : "", census.types[i].name);
    }
}

void engine_describe(const struct quern_engine *engine, struct engine_description *description) {
    const struct model_config *config = checkpoint_config(engine->checkpoint);
    const struct memory_plan *memory = &engine->memory;
    struct backend *backend = engine_model_backend(engine);
    struct pages pages = pages_for(backend, &engine->program);
    *description = (struct engine_description){
        .info = {
            .weight_bytes = memory->weight_bytes,
            .step_bytes = profile_step_bytes(backend, &engine->program),
            .scratch_bytes = memory->scratch_bytes,
            .kv_bytes_per_token = pages_position_bytes(&pages),
            .kv_bytes_limit = memory->kv_limit,
            .memory_budget = memory->budget,
            .context = memory->limits.context,
            .threads = pool_threads(engine->pool),
            .batch_rows = memory->limits.rows[ROWS_ALL],
            .parallel = memory->limits.sequences,
            .media = (config->media[MEDIUM_IMAGE].tower ? QUERN_MEDIA_IMAGE : 0) |
                     (config->media[MEDIUM_AUDIO].tower ? QUERN_MEDIA_AUDIO : 0),
            .image_token = placeholder_of(&config->media[MEDIUM_IMAGE]),
            .audio_token = placeholder_of(&config->media[MEDIUM_AUDIO]),
            .experts = count_experts(&engine->program),
            .reserve_limit = memory->request_bytes + memory->request_kv_bytes,
            .sequence_bytes =
                pages_sequence_bytes(&pages, memory->limits.context, memory->limits.rows[ROWS_ALL]),
            .host_overhead_bytes = memory->host_overhead,
        }};
    engine_describe_model(config, &engine->program, backend, description);
    describe_offload(engine, description);
}

#include "engine/engine.h"

static enum status open_experts(quern_engine *engine, const quern_engine_options *options,
                                const struct device_plan *device, const struct program *program,
                                const struct expert_feed **feed, struct error *error) {
    *feed = NULL;
    if (!device->expert_bytes)
        return STATUS_OK;
    struct expert_cache_options cache = device->experts;
    cache.bus_rate = (double)options->bus_rate;
    struct offload_device *added = &engine->expert_devices[engine->experts.count];
    *added = (struct offload_device){.bytes = device->expert_bytes, .kv_share = device->kv_share};
    TRY(expert_cache_open(device->backend, program, cache, &added->cache, error));
    engine->experts = (struct expert_offload){engine->expert_devices, engine->experts.count + 1};
    *feed = expert_cache_feed(added->cache);
    return STATUS_OK;
}

static enum status load_resident(quern_engine *engine, const quern_engine_options *options,
                                 struct error *error) {
    const struct memory_plan *plan = &engine->memory;
    struct load_observer observer = {options->progress, options->progress_context};
    for (int d = 0; d < plan->device_count; d++) {
        struct pipeline_device *device =
            pipeline_find_device(&engine->split, plan->devices[d].backend);
        TRY(open_experts(engine, options, &plan->devices[d], &device->matrices, &device->feed,
                         error));
    }
    if (plan->device_count)
        return pipeline_load(&engine->split, engine->pool, observer, error);
    const struct expert_feed *feed;
    struct device_plan whole = {engine->backend, .kv_share = 1, .expert_bytes = plan->expert_bytes,
                                .experts = plan->experts};
    TRY(open_experts(engine, options, &whole, &engine->program, &feed, error));
    return weights_load_observed(&engine->weights, engine->backend, engine->pool, &engine->program,
                                 feed, observer, error);
}

enum status engine_load_weights(quern_engine *engine, const quern_engine_options *options,
                                struct error *error) {
    // Beside a GPU with memory of its own, what is left for requests is all the host's spare
    // memory.
    if (engine->memory.host_overhead)
        table_warmer_start(&engine->warmer, &engine->program, engine->memory.request_bytes / 2);
    TRY(load_resident(engine, options, error));
    if (!engine->memory.disk_layers)
        return STATUS_OK;
    return layer_stream_open(&engine->program, engine_last_weights(engine), &engine->layers, error);
}

void engine_free_weights(quern_engine *engine) {
    table_warmer_stop(&engine->warmer);
    weights_free(&engine->weights);
    layer_stream_close(engine->layers);
    for (int d = 0; d < engine->experts.count; d++)
        expert_cache_close(engine->experts.devices[d].cache);
    pipeline_free(&engine->split);
}

struct weights *engine_last_weights(quern_engine *engine) {
    return engine->memory.device_count
               ? &pipeline_find_device(&engine->split, engine->backend)->weights
               : &engine->weights;
}

bool engine_reads_weights(const quern_engine *engine) {
    bool reads = engine->layers;
    for (int d = 0; d < engine->experts.count; d++)
        reads |= expert_cache_reads_files(engine->experts.devices[d].cache);
    return reads;
}

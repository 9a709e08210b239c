// Storing keys and values, and attention: split-KV for few rows, and flash attention for many.
#include "backends/cuda/record.h"

#include "base/numbers.h"

#include <math.h>

static struct cache_view view_cache(const struct recorder *recorder, enum row_set set, int index) {
    const struct program *program = recorder->program;
    const struct cache *cache = &program->caches[index];
    return (struct cache_view){
        .batch = recorder->batch.rows[set],
        .pages = recorder->batch.pages,
        .offset = backend_cache_offset(&recorder->plan->cuda->backend, program, index),
        .pool = cache->pool,
        .heads = cache->heads,
        .size = cache->head_size,
        .value_size = cache_value_size(cache),
        .bits = cache->bits,
        .latent = cache->latent_size != 0,
        .ahead = state_reach_ahead(program_pool_of(program, cache)),
        .window =
            MIN(program_pool_of(program, cache)->window, recorder->plan->base.limits.context)};
}

static struct heads view_heads(const struct recorder *recorder, int value, int size,
                               const struct head_transform *transform) {
    const struct plan *plan = recorder->plan;
    struct heads heads = {.in = recorder_floats(recorder, value),
                          .count = recorder->program->values[value].width / size,
                          .size = size,
                          .epsilon = transform->epsilon,
                          .normalise = transform->normalise};
    if (transform->normalise)
        heads.weight = recorder_vector(recorder, transform->weight);
    if (transform->rope != NONE) {
        heads.rotations = cuda_address(plan->device, plan->offsets.rotations[transform->rope]);
        heads.pairs = recorder->program->ropes[transform->rope].pairs;
    }
    return heads;
}

static struct attention_output view_output(const struct recorder *recorder, const struct op *op) {
    return (struct attention_output){recorder_floats(recorder, op->out),
                                     recorder_operand(recorder, op->out),
                                     recorder_tiled(recorder, recorder->rows)};
}

static struct attend_job describe_attention(const struct recorder *recorder, const struct op *op) {
    struct cache_view cache = view_cache(recorder, op->set, op->attend.cache);
    return (struct attend_job){.cache = cache,
                               .query = view_heads(recorder, op->in, cache.size, &op->attend.query),
                               .sinks = recorder_vector(recorder, op->attend.sinks),
                               .rows = recorder->rows,
                               .scale = op->attend.scale * (float)M_LOG2E,
                               .decode_only = recorder->shape->decode_only};
}

// Split-KV attention, with just enough splits for one row to fill the GPU. The merge is deferred.
static void attend_in_splits(struct recorder *recorder, const struct op *op,
                             struct attend_job *job) {
    const struct gpu *gpu = recorder->launcher->gpu;
    const struct cache_view *cache = &job->cache;
    struct splits *splits = &job->splits;
    int blocks = cache->heads * DIVIDE_UP(op->attend.heads / cache->heads, HEADS_PER_BLOCK);
    splits->heads = op->attend.heads;
    splits->tile_shift = cuda_attend_tile_shift(gpu, cache);
    splits->limit = MIN(MAX(2 * gpu->sm_count / blocks, 1), SPLIT_LIMIT);
    if (!recorder_repeats(recorder)) // so many rows fill it anyway
        splits->limit = 1;
    // Besides its window, a row may see the later rows of its batch.
    int visible = cache->window + (job->decode_only ? 0 : recorder->shape->base.rows[ROWS_ALL] - 1);
    int tiles = ((recorder->shape->context - 1) >> splits->tile_shift) + 1;
    if (cache->window)
        tiles = MIN(tiles, ((visible - 1) >> splits->tile_shift) + 2);
    if (splits->budget) // and the unfinished block
        tiles = MIN(tiles, (splits->budget >> splits->tile_shift) + 2);
    splits->capacity = MIN(tiles, splits->limit);

    // A dry run sizes for the most splits: output rows in a large batch may see past their window.
    size_t results =
        (size_t)job->rows * splits->heads *
        (recorder->launcher->dry_run && cache->window ? splits->limit : splits->capacity);
    splits->means = recorder_reserve(recorder, sizeof *splits->means * results * cache->value_size);
    splits->log_sums = recorder_reserve(recorder, sizeof *splits->log_sums * results);
    cuda_launch_attend(recorder->launcher, job);
    recorder->merge = (struct merge_job){*cache, *splits, view_output(recorder, op), job->rows};
}

static void attend_in_spans(struct recorder *recorder, const struct op *op, struct attend_job job) {
    // A rotation fills the whole of a block.
    int size = job.cache.bits ? ROUND_UP(job.cache.size, KV_BLOCK) : job.cache.size;
    uint16_t *queries =
        recorder_reserve(recorder, sizeof *queries * job.rows * job.query.count * size);
    cuda_launch_store(recorder->launcher,
                      &(struct store_job){job.cache, {job.query}, queries, job.rows, 1, size});
    cuda_launch_flash(recorder->launcher,
                      &(struct flash_job){job.cache, queries, recorder->batch.spans[op->set],
                                          view_output(recorder, op),
                                          recorder->shape->base.spans[op->set], op->attend.heads,
                                          job.scale, size, job.sinks});
}

int cuda_record_attend(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct attend_job job = describe_attention(recorder, op);
    if (recorder_repeats(recorder))
        attend_in_splits(recorder, op, &job);
    else
        attend_in_spans(recorder, op, job);
    return 1;
}

// Each row has its own blocks, so rows share no tile, unless all are within the budget. A dry run
// must meet the kernels and temporaries of both ways.
int cuda_record_sparse_attend(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct attend_job job = describe_attention(recorder, op);
    int budget = gpu_sparse_budget(recorder->program, &op->sparse);
    bool dense = !recorder_repeats(recorder) && recorder->shape->context <= budget;
    if (dense || (!recorder_repeats(recorder) && recorder->launcher->dry_run))
        attend_in_spans(recorder, op, job);
    if (dense)
        return 1;
    job.decode_only = false; // nothing can be loaded before the list is known
    job.blocks = recorder_floats(recorder, op->sparse.blocks);
    job.splits.budget = budget;
    job.splits.block_shift = __builtin_ctz((unsigned)op->sparse.block_size);
    attend_in_splits(recorder, op, &job);
    return 1;
}

// The scores of a long prompt would be large, so its rows are searched in a few groups.
int cuda_record_index(struct recorder *recorder, const struct op *op) {
    enum { GROUP_LIMIT = 5 };
    const struct op_index *index = &op->index;
    int size = recorder->program->values[index->keys].width, rows = recorder->rows;
    struct head_transform query = {true, index->epsilon, index->query_weight, index->rope};
    struct head_transform key = {true, index->epsilon, index->key_weight, index->rope};
    recorder_flush(recorder);
    struct index_job job = {.cache = view_cache(recorder, op->set, index->cache),
                            .query = view_heads(recorder, op->in, size, &query),
                            .key = view_heads(recorder, index->keys, size, &key),
                            .out = recorder_floats(recorder, op->out),
                            .rows = rows,
                            .score_stride = recorder->shape->context / index->block_size,
                            .block_size = index->block_size,
                            .chosen = index->chosen,
                            .page_rotations =
                                program_index_page(recorder->program, index).rotations};
    int group = MIN(rows, MAX(FEW_ROWS, DIVIDE_UP(rows, GROUP_LIMIT)));
    job.queries = recorder_reserve(recorder, sizeof(float) * rows * job.query.count * size);
    job.scores = recorder_reserve(recorder, sizeof(float) * group * job.score_stride);
    cuda_launch_index_heads(recorder->launcher, &job);
    for (; job.first_row < rows; job.first_row += group) {
        job.rows = MIN(group, rows - job.first_row);
        cuda_launch_index_search(recorder->launcher, &job);
    }
    return 1;
}

int cuda_record_store(struct recorder *recorder, const struct op *op) {
    struct cache_view cache = view_cache(recorder, op->set, op->store.cache);
    struct store_job store = {.cache = cache,
                              .heads = {view_heads(recorder, op->in, cache.size, &op->store.key)},
                              .rows = recorder->rows,
                              .planes = cache.latent ? 1 : 2};
    if (!cache.latent)
        store.heads[1] = view_heads(recorder, op->store.values, cache.size, &op->store.value);
    recorder_flush(recorder);
    // When only decoding, no other row needs this row's key and value, so the store is fused into
    // the attention that follows.
    const struct op *next = op + 1;
    if (!recorder->shape->decode_only || recorder->op + 1 == recorder->program->op_count ||
        next->kind != OP_ATTEND || next->attend.cache != op->store.cache || next->set != op->set) {
        cuda_launch_store(recorder->launcher, &store);
        return 1;
    }
    struct attend_job job = describe_attention(recorder, next);
    job.stores = true;
    job.stored[0] = store.heads[0];
    job.stored[1] = store.heads[1];
    recorder->launcher->op++;
    attend_in_splits(recorder, next, &job);
    return 2;
}

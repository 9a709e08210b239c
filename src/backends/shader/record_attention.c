// Storing keys and values, and attention: split-KV for few rows, and flash attention for many.
#include "backends/shader/record.h"
#include "base/numbers.h"
#include "tensor/half.h"

#include <string.h>

// KV pages lie outside the scratch buffer. To track dependencies, one byte far past its end stands
// for a cache's keys, and the next for its values.
static struct region cache_half(int cache, uint32_t half) {
    return (struct region){(1ull << 40) + 2 * (size_t)cache + half, 1};
}

static struct cache_view view_cache(struct recorder *recorder, int index) {
    const struct plan *plan = recorder->plan;
    const struct cache *cache = &plan->base.program->caches[index];
    return (struct cache_view){
        .rows = recorder_reads_rows(recorder, recorder_op(recorder)->set),
        .pages = (place)(plan->base.layout.batch + gpu_batch_layout(&recorder->shape.base).pages),
        .pool = cache->pool,
        .offset = (uint32_t)backend_cache_offset(&plan->owner->backend, plan->base.program, index),
        .heads = (uint32_t)cache->heads,
        .ahead = state_reach_ahead(program_pool_of(plan->base.program, cache)),
        .window = (uint32_t)program_pool_of(plan->base.program, cache)->window};
}

static const struct cache *cache_at(const struct recorder *recorder, int index) {
    return &recorder->plan->base.program->caches[index];
}

// The constants of cache.glsl, after which come the shader's own.
enum { OWN_CONSTANTS = 3 };

static struct kernel cache_kernel(enum shader shader, const struct cache *cache) {
    return (struct kernel){
        shader, {(uint32_t)cache->head_size, (uint32_t)cache->latent_size, (uint32_t)cache->bits}};
}

// A quantised cache pads heads to whole blocks.
static int padded(const struct cache *cache, int size) {
    return cache->bits ? ROUND_UP(size, KV_BLOCK) : size;
}

// `index` may be NONE. The rarer parts of the rope become the constants of transform.glsl.
static struct rope_view view_rope(const struct recorder *recorder, int index,
                                  struct kernel *kernel) {
    enum { ROPE_CONSTANTS = 8 };
    if (index == NONE)
        return (struct rope_view){0};
    const struct rope *rope = &recorder->plan->base.program->ropes[index];
    const uint32_t rare[] = {rope->planar,
                             rope->multimodal,
                             (uint32_t)rope->sections[0],
                             (uint32_t)rope->sections[1],
                             (uint32_t)rope->shift,
                             (uint32_t)rope->growth_period,
                             float_to_bits(rope->growth)};
    memcpy(&kernel->constants[ROPE_CONSTANTS], rare, sizeof rare);
    return (struct rope_view){recorder_constant(recorder, rope->frequencies), (uint32_t)rope->pairs,
                              rope->magnitude};
}

static struct head_source read_heads(struct recorder *recorder, int value,
                                     const struct head_transform *how) {
    return (struct head_source){recorder_in(recorder, value),
                                recorder_constant(recorder, how->weight),
                                how->normalise ? how->epsilon : -1};
}

// Norm and RoPE for the heads of a value. The caller has set the target, the result and the scale.
static void record_heads(struct recorder *recorder, struct heads_job job, int cache, int value,
                         const struct head_transform *how) {
    struct kernel kernel = cache_kernel(SHADER_HEADS, cache_at(recorder, cache));
    job.cache = view_cache(recorder, cache);
    job.rope = view_rope(recorder, how->rope, &kernel);
    job.source = read_heads(recorder, value, how);
    DISPATCH(recorder, kernel, job,
             recorder_width(recorder, value) / cache_at(recorder, cache)->head_size,
             recorder_rows(recorder), 1);
}

// How many query heads share a workgroup of split-KV attention, and so one reading of the cache. A
// lone row with a page or two in each split leaves most of a GPU idle, so there each has its own.
static int heads_together(const struct recorder *recorder, const struct op_attend *attend) {
    const struct cache *cache = cache_at(recorder, attend->cache);
    int window = program_pool_of(recorder->plan->base.program, cache)->window;
    bool is_short =
        recorder->shape.splits < SPLIT_LIMIT || (window && window <= SPLIT_LIMIT * PAGE_POSITIONS);
    if (recorder->shape.base.rows[ROWS_ALL] == 1 && is_short)
        return 1;
    return gpu_bucket(attend->heads / cache->heads, 1, SPLIT_HEADS);
}

// Whether op `index` is a store that the attention after it does for itself. With one row, no other
// row waits for that key and value.
static bool is_fused_store(const struct recorder *recorder, int index) {
    const struct program *program = recorder->plan->base.program;
    if (index < 0 || index + 1 >= program->op_count || recorder->shape.base.rows[ROWS_ALL] > 1)
        return false;
    const struct op *op = &program->ops[index], *next = op + 1;
    if (op->kind != OP_STORE || next->kind != OP_ATTEND)
        return false;
    const struct cache *cache = cache_at(recorder, op->store.cache);
    return next->set == op->set && next->attend.cache == op->store.cache && !cache->bits &&
           !cache->latent_size && next->attend.query.rope == op->store.key.rope &&
           op->store.value.rope == NONE && heads_together(recorder, &next->attend) <= STORING_HEADS;
}

void record_store(struct recorder *recorder, const struct op *op) {
    const struct op_store *store = &op->store;
    if (is_fused_store(recorder, recorder->op))
        return;
    recorder_writes(recorder, cache_half(store->cache, HEADS_TO_KEYS));
    record_heads(recorder, (struct heads_job){.target = HEADS_TO_KEYS, .scale = 1}, store->cache,
                 op->in, &store->key);
    if (cache_at(recorder, store->cache)->latent_size)
        return;
    recorder_writes(recorder, cache_half(store->cache, HEADS_TO_VALUES));
    record_heads(recorder, (struct heads_job){.target = HEADS_TO_VALUES, .scale = 1}, store->cache,
                 store->values, &store->value);
}

// Estimates the work of a workgroup whose queries each read this fraction of their context.
static void estimate_attention(struct recorder *recorder, const struct cache *cache, double queries,
                               double share) {
    recorder->work.per_position[cache->pool] =
        WORK_OF_ATTENTION * queries * share * (cache->head_size + cache_value_size(cache));
}

static void record_splits(struct recorder *recorder, const struct op *op) {
    const struct op_attend *attend = &op->attend;
    const struct cache *cache = cache_at(recorder, attend->cache);
    int rows = recorder_rows(recorder);
    int splits = rows > FEW_ROWS ? 1 : recorder->shape.splits; // many rows fill the GPU anyway
    int together = heads_together(recorder, attend);
    int groups = cache->heads * DIVIDE_UP(attend->heads / cache->heads, together);
    bool merges = recorder->plan->owner->device.coherent_groups;
    struct region partial = recorder_temporary(recorder, AREA_WORK,
                                               sizeof(float) * rows * attend->heads * splits *
                                                   (padded(cache, cache_value_size(cache)) + 4));
    struct kernel kernel = cache_kernel(SHADER_ATTEND_SPLIT, cache);
    struct split_job job = {.cache = view_cache(recorder, attend->cache),
                            .rope = view_rope(recorder, attend->query.rope, &kernel),
                            .queries = read_heads(recorder, op->in, &attend->query),
                            .scale = attend->scale,
                            .partial = recorder_writes(recorder, partial),
                            .arrivals = (place)recorder->plan->offsets.arrivals,
                            .result = recorder_out(recorder, op->out),
                            .sinks = recorder_constant(recorder, attend->sinks),
                            .heads = (uint32_t)attend->heads,
                            .splits = (uint32_t)splits};
    bool stores = is_fused_store(recorder, recorder->op - 1);
    for (uint32_t half = HEADS_TO_KEYS; half <= HEADS_TO_VALUES; half++)
        (stores ? recorder_writes : recorder_reads)(recorder, cache_half(attend->cache, half));
    if (stores) {
        job.keys = read_heads(recorder, op[-1].in, &op[-1].store.key);
        job.values = read_heads(recorder, op[-1].store.values, &op[-1].store.value);
    }
    struct {
        uint32_t most_splits, block_size, chosen, stages, heads;
    } own = {rows > FEW_ROWS ? 1 : SPLIT_LIMIT, 1, 0, merges ? SPLITS_BOTH : SPLITS_ATTEND,
             (uint32_t)together};
    estimate_attention(recorder, cache, together, 1.0 / splits);
    if (op->kind == OP_SPARSE_ATTEND) {
        own.block_size = (uint32_t)op->sparse.block_size;
        own.chosen = (uint32_t)recorder_width(recorder, op->sparse.blocks) - 1;
        job.blocks = recorder_in(recorder, op->sparse.blocks);
        double *per_position = &recorder->work.per_position[cache->pool];
        recorder->work.fixed.most += *per_position * own.block_size * (own.chosen + 1);
        *per_position = 0;
    }
    memcpy(&kernel.constants[OWN_CONSTANTS], &own, sizeof own);
    struct accesses accesses = recorder->pending;
    DISPATCH(recorder, kernel, job, splits, groups, rows);
    if (merges)
        return;
    own.stages = SPLITS_MERGE;
    memcpy(&kernel.constants[OWN_CONSTANTS], &own, sizeof own);
    recorder->pending = accesses;
    DISPATCH(recorder, kernel, job, 1, groups, rows);
}

// How many queries a workgroup of attend_matrices.comp takes; 0 if the device's matrices do not
// divide its tiles among the subgroups.
static uint32_t matrix_queries(const struct shader_device *device, const struct cache *cache,
                               int heads) {
    enum { THREADS = 256, PANEL_COLUMNS = 64 };
    enum { WIDE_SHARED_BYTES = 34 << 10, WIDE_HEAD_LIMIT = 256 }; // for twice the queries
    if (device->products != PRODUCT_MATRICES)
        return 0;
    uint32_t subgroups = THREADS / device->subgroup;
    bool wide = device->shared_bytes >= WIDE_SHARED_BYTES && heads > cache->heads &&
                cache->head_size <= WIDE_HEAD_LIMIT;
    for (uint32_t queries = wide ? 2 * SPAN_ROWS : SPAN_ROWS; queries >= SPAN_ROWS; queries /= 2) {
        uint32_t parts = subgroups / (queries / device->matrix_shape[0]);
        if (parts && parts * device->matrix_shape[1] <= PANEL_COLUMNS)
            return queries;
    }
    return 0;
}

// Flash attention into `result`. `on_matrices` comes from matrix_queries.
static void record_spans(struct recorder *recorder, const struct op *op, struct attend_job job,
                         uint32_t on_matrices, struct region result) {
    const struct shader_device *device = &recorder->plan->owner->device;
    const struct cache *cache = cache_at(recorder, op->attend.cache);
    int passes = recorder->shape.passes[cache->pool], spans = recorder->shape.base.spans[op->set];
    int queries = on_matrices ? (int)on_matrices : SPAN_ROWS;
    struct kernel kernel =
        cache_kernel(on_matrices ? SHADER_ATTEND_MATRICES : SHADER_ATTEND_FLOATS, cache);
    const uint32_t own[] = {(uint32_t)queries,       passes > 1,
                            device->subgroup,        device->matrix_shape[0],
                            device->matrix_shape[1], device->matrix_shape[2]};
    memcpy(&kernel.constants[OWN_CONSTANTS], own, sizeof own);
    size_t kept =
        passes > 1 ? sizeof(float) * PASS_FLOATS * job.heads * recorder_rows(recorder) : 0;
    job.spans = (place)(recorder->plan->base.layout.batch +
                        gpu_batch_layout(&recorder->shape.base).spans[op->set]);
    job.splits = (uint32_t)passes;
    job.span_count = (uint32_t)spans;
    job.partial = recorder_writes(recorder, recorder_temporary(recorder, AREA_WORK, kept));
    job.result = recorder_writes(recorder, result);
    struct accesses accesses = recorder->pending;
    for (; job.pass < job.splits; job.pass++) {
        recorder->pending = accesses;
        estimate_attention(recorder, cache, queries * (on_matrices ? WORK_OF_MATRICES : 1),
                           1.0 / passes);
        DISPATCH(recorder, kernel, job,
                 cache->heads * DIVIDE_UP(op->attend.heads / cache->heads * SPAN_ROWS, queries),
                 spans, 1);
    }
}

static void record_flash(struct recorder *recorder, const struct op *op) {
    const struct op_attend *attend = &op->attend;
    const struct cache *cache = cache_at(recorder, attend->cache);
    int rows = recorder_rows(recorder);
    size_t column = sizeof(float) * rows * attend->heads; // bytes, in all heads
    uint32_t on_matrices = matrix_queries(&recorder->plan->owner->device, cache, attend->heads);
    struct region queries = recorder_temporary(
        recorder, AREA_WORK, column * padded(cache, cache->head_size) / (on_matrices ? 2 : 1));
    struct heads_job heads = {.target = on_matrices ? HEADS_TO_HALF_QUERIES : HEADS_TO_QUERIES,
                              .result = recorder_writes(recorder, queries),
                              .scale = attend->scale};
    record_heads(recorder, heads, attend->cache, op->in, &attend->query);
    recorder_reads(recorder, cache_half(attend->cache, HEADS_TO_KEYS));
    recorder_reads(recorder, cache_half(attend->cache, HEADS_TO_VALUES));
    struct attend_job job = {.cache = view_cache(recorder, attend->cache),
                             .queries = recorder_reads(recorder, queries),
                             .sinks = recorder_constant(recorder, attend->sinks),
                             .heads = (uint32_t)attend->heads};
    if (!cache->bits) {
        record_spans(recorder, op, job, on_matrices, recorder_value(recorder, op->out));
    } else {
        struct region turned = recorder_temporary(recorder, AREA_WORK,
                                                  column * padded(cache, cache_value_size(cache)));
        record_spans(recorder, op, job, on_matrices, turned);
        job.partial = recorder_reads(recorder, turned);
        job.result = recorder_out(recorder, op->out);
        DISPATCH(recorder, cache_kernel(SHADER_ATTEND_TURN, cache), job, attend->heads, rows, 1);
    }
}

void record_attend(struct recorder *recorder, const struct op *op) {
    (recorder_rows(recorder) <= FEW_ROWS ? record_splits : record_flash)(recorder, op);
}

// Each row has its own blocks, so rows share no tile, unless all are within the budget. A dry run
// must meet the pipelines and temporaries of both ways.
void record_sparse_attend(struct recorder *recorder, const struct op *op) {
    if (!recorder->schedule) {
        record_attend(recorder, op);
        recorder_begin_op(recorder, recorder->op);
    }
    (recorder->shape.within_budget ? record_flash : record_splits)(recorder, op);
}

// The scores of a long prompt would be large, so its rows are searched a group at a time.
static void record_search(struct recorder *recorder, const struct op *op, struct index_job job,
                          struct region queries) {
    enum { FILLING_GROUPS = 128 };
    int rows = recorder_rows(recorder), group = MIN(rows, FEW_ROWS);
    job.score_groups = (uint32_t)DIVIDE_UP(FILLING_GROUPS, group);
    struct region scores =
        recorder_temporary(recorder, AREA_WORK, sizeof(float) * group * job.score_stride);
    for (int first = 0; first < rows; first += group) {
        job.first_row = (uint32_t)first;
        recorder_reads_rows(recorder, op->set);
        recorder_reads(recorder, queries);
        recorder_reads(recorder, cache_half(op->index.cache, HEADS_TO_KEYS));
        job.scores = recorder_writes(recorder, scores);
        recorder->work.per_position[job.cache.pool] =
            WORK_OF_ATTENTION * job.heads * job.size / job.block_size / job.score_groups;
        struct kernel kernel = {SHADER_INDEX, {INDEX_SCORES}};
        DISPATCH(recorder, kernel, job, (int)job.score_groups, MIN(group, rows - first), 1);

        recorder_reads_rows(recorder, op->set);
        recorder_reads(recorder, scores);
        job.result = recorder_out(recorder, op->out);
        kernel.constants[0] = INDEX_LIST;
        DISPATCH(recorder, kernel, job, 1, MIN(group, rows - first), 1);
    }
}

void record_index(struct recorder *recorder, const struct op *op) {
    const struct op_index *index = &op->index;
    int rows = recorder_rows(recorder), size = recorder_width(recorder, index->keys);
    struct kernel rotate = cache_kernel(SHADER_HEADS, &(struct cache){.head_size = size});
    struct heads_job heads = {.cache = view_cache(recorder, index->cache),
                              .rope = view_rope(recorder, index->rope, &rotate),
                              .target = HEADS_TO_ROTATIONS};
    struct region rotations =
        recorder_temporary(recorder, AREA_WORK, 2 * sizeof(float) * rows * heads.rope.pairs);
    heads.result = recorder_writes(recorder, rotations);
    DISPATCH(recorder, rotate, heads, 1, rows, 1);

    struct region queries =
        recorder_temporary(recorder, AREA_WORK, recorder_value(recorder, op->in).size);
    struct index_job job = {.cache = view_cache(recorder, index->cache),
                            .source = recorder_in(recorder, op->in),
                            .keys = recorder_in(recorder, index->keys),
                            .query_weight = recorder_constant(recorder, index->query_weight),
                            .key_weight = recorder_constant(recorder, index->key_weight),
                            .rotations = recorder_reads(recorder, rotations),
                            .queries = recorder_writes(recorder, queries),
                            .heads = (uint32_t)(recorder_width(recorder, op->in) / size),
                            .size = (uint32_t)size,
                            .pairs = heads.rope.pairs,
                            .block_size = (uint32_t)index->block_size,
                            .chosen = (uint32_t)index->chosen,
                            .score_stride =
                                (uint32_t)(recorder->plan->base.limits.context / index->block_size),
                            .epsilon = index->epsilon};
    recorder_writes(recorder, cache_half(index->cache, HEADS_TO_KEYS));
    struct kernel kernel = {SHADER_INDEX, {INDEX_HEADS}};
    DISPATCH(recorder, kernel, job, (int)job.heads + 1, rows, 1);
    record_search(recorder, op, job, queries);
}

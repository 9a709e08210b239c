// Attention over the paged KV cache, with an online softmax as in FlashAttention.
//
// Keys and values are read as float panels, so Q.K and P.V both use the float product kernel: a
// lane holds one position of the keys, or one element of the values. With GQA, the query heads that
// share a KV head form one small matrix, so the cache is read once for all of them.
//
// Positions are cut into segments at fixed multiples of SEGMENT. Each segment gets a softmax of its
// own, and these are merged in order, so the bits do not depend on which thread computed which.
// With few rows, the threads share out the segments too (split-KV).
//
// A row of sparse attention counts only the positions that it sees. Once it leaves any out, each
// segment of its blocks is first copied to pages of the thread's own.
#include "backends/cpu/attention.h"

#include "backends/cpu/kv_page.h"
#include "base/numbers.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum {
    TILE_QUERIES = 48,    // queries that share one pass over the cache; at least a row
    PAGED_QUERIES = 128,  // and the most that do with matrix instructions, which outrun memory
    TILES_PER_THREAD = 4, // with fewer, split-KV is used
};

// Adjacent rows of one sequence, and the positions that any of them sees.
struct tile {
    int first_row, rows;
    int first, end;
    const float *blocks; // if its one row sees only these; otherwise NULL
};

// One query's attention over one segment.
struct partial {
    struct softmax softmax;
    _Alignas(64) float values[];
};

struct workspace {
    float *queries; // [queries][query_stride]
    float *scores;  // [queries][SEGMENT]
    const float **query_rows, **score_rows;
    uint8_t *partials; // [queries]
    float *expanded;   // [KV_SCRATCH_FLOATS]
    uint8_t *gathered; // one head of a segment's pages
};

struct attention {
    float *cos_sin; // [rows][ropes][cos_sin_stride]
    size_t cos_sin_stride;
    size_t *cache_offsets;
    struct tile *tiles;
    struct softmax *merged; // [rows][heads]
    uint8_t *partials;      // for split-KV
    size_t partial_capacity;
    struct workspace *workspaces; // [threads]
};

size_t attention_cache_size(const struct backend *backend, const struct cache *cache) {
    (void)backend;
    return ROUND_UP(cache->heads * kv_head_describe(cache).bytes, 256);
}

static size_t partial_size(int columns) {
    return sizeof(struct partial) + ROUND_UP(columns, BLOCK) * sizeof(float);
}

// One more cache line keeps the rows of a matrix tile out of each other's sets in the L1 cache.
static size_t query_stride(int columns) {
    return (size_t)ROUND_UP(columns, BLOCK) + PANEL;
}

static struct workspace lay_out_workspace(struct bump *bump, size_t queries, int head_size,
                                          size_t gathered_bytes) {
    struct workspace space;
    space.queries = bump_take(bump, queries * query_stride(head_size), sizeof(float));
    space.scores = bump_take(bump, queries * SEGMENT, sizeof(float));
    space.query_rows = bump_take(bump, queries, sizeof(float *));
    space.score_rows = bump_take(bump, queries, sizeof(float *));
    space.partials = bump_take(bump, queries, partial_size(head_size));
    space.expanded = bump_take(bump, KV_SCRATCH_FLOATS, sizeof(float));
    space.gathered = bump_take(bump, SEGMENT / PAGE_POSITIONS, gathered_bytes);
    for (size_t q = 0; bump->base && q < queries; q++)
        space.score_rows[q] = space.scores + q * SEGMENT;
    return space;
}

// The queries of a tile for matrix instructions. One grows only while every thread still gets two.
static int paged_queries(const struct plan *plan, int queries) {
    int runs = queries / (2 * plan->threads) / (2 * PANEL);
    return MIN(MAX(runs, 1) * 2 * PANEL, PAGED_QUERIES);
}

struct attention *attention_lay_out(const struct plan *plan, struct bump *bump) {
    const struct program *program = plan->program;
    size_t rows = (size_t)plan->limits.rows[ROWS_ALL];
    int heads = 0, head_size = 0;
    struct attention *attention = bump_take(bump, 1, sizeof *attention), layout = {0};
    size_t gathered_bytes = 0;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op_attends(op))
            heads = MAX(heads, op->attend.heads);
        if (op->kind == OP_SPARSE_ATTEND)
            gathered_bytes =
                MAX(gathered_bytes, kv_head_describe(&program->caches[op->attend.cache]).bytes);
    }
    for (int i = 0; i < program->rope_count; i++)
        layout.cos_sin_stride = MAX(layout.cos_sin_stride, 2 * (size_t)program->ropes[i].pairs);
    layout.cache_offsets = bump_take(bump, program->cache_count, sizeof(size_t));
    for (int i = 0; i < program->cache_count; i++) {
        head_size = MAX(head_size, kv_head_describe(&program->caches[i]).key_columns);
        if (bump->base)
            layout.cache_offsets[i] = backend_cache_offset(&plan->cpu->backend, program, i);
    }
    size_t queries = (size_t)MAX(heads, TILE_QUERIES), most_queries = queries;
    if (plan->kernels->paged) {
        queries = (size_t)paged_rows((int)queries);
        most_queries = MAX(queries, (size_t)paged_queries(plan, (int)rows * heads));
    }
    layout.cos_sin =
        bump_take(bump, rows * program->rope_count * layout.cos_sin_stride, sizeof(float));
    layout.tiles = bump_take(bump, rows, sizeof *layout.tiles);
    layout.merged = bump_take(bump, rows * heads, sizeof *layout.merged);
    layout.partial_capacity = queries * plan->threads * TILES_PER_THREAD * partial_size(head_size);
    layout.partials = bump_take(bump, layout.partial_capacity, 1);
    layout.workspaces = bump_take(bump, plan->threads, sizeof *layout.workspaces);
    for (int thread = 0; thread < plan->threads; thread++) {
        struct workspace space = lay_out_workspace(bump, most_queries, head_size, gathered_bytes);
        if (bump->base)
            layout.workspaces[thread] = space;
    }
    if (attention)
        *attention = layout;
    return attention;
}

float *attention_cos_sin(const struct plan *plan, int row, int rope) {
    size_t index = (size_t)row * plan->program->rope_count + rope;
    return plan->attention->cos_sin + index * plan->attention->cos_sin_stride;
}

static void fill_cos_sin(const struct plan *plan, const void *context, int row, int thread) {
    (void)context, (void)thread;
    for (int r = 0; r < plan->program->rope_count; r++) {
        const struct rope *rope = &plan->program->ropes[r];
        const float *frequencies = plan_constant(plan, rope->frequencies);
        float magnitude = batch_rope_magnitude(plan->batch, rope, row);
        float *cos_sin = attention_cos_sin(plan, row, r);
        for (int i = 0; i < rope->pairs; i++) {
            float angle = batch_rope_position(plan->batch, rope, row, i) * frequencies[i];
            cos_sin[i] = magnitude * cosf(angle);
            cos_sin[rope->pairs + i] = magnitude * sinf(angle);
        }
    }
}

void attention_begin_step(const struct plan *plan) {
    size_t cost = 16 * plan->attention->cos_sin_stride * plan->program->rope_count;
    plan_each(plan, plan->batch->rows[ROWS_ALL], cost, fill_cos_sin, NULL);
}

// RoPE on adjacent pairs, as a latent head has them.
static void rope_adjacent(float *tail, const float *cos_sin, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float a = tail[2 * i], b = tail[2 * i + 1], cosine = cos_sin[i], sine = cos_sin[pairs + i];
        tail[2 * i] = a * cosine - b * sine;
        tail[2 * i + 1] = b * cosine + a * sine;
    }
}

// Norm and RoPE, then the padding and, for a quantised cache, the rotation.
static void transform_head(const struct plan *plan, const struct head_transform *transform, int row,
                           const float *in, const struct kv_head *head, float *out) {
    int normed = transform->normalise ? head->value_size : 0;
    if (normed)
        plan->kernels->rms_norm(in, normed, transform->epsilon,
                                plan_constant(plan, transform->weight), NULL, 1, out);
    memcpy(out + normed, in + normed, (head->size - normed) * sizeof *out);
    memset(out + head->size, 0, (head->key_columns - head->size) * sizeof *out);
    if (transform->rope != NONE) {
        const float *cos_sin = attention_cos_sin(plan, row, transform->rope);
        int pairs = plan->program->ropes[transform->rope].pairs;
        if (head->latent)
            rope_adjacent(out + head->value_size, cos_sin, pairs);
        else
            plan->kernels->rope(out, head->size, cos_sin, pairs);
    }
    if (head->bits)
        plan->kernels->hadamard(out, head->key_columns / KV_BLOCK);
}

// A store or attend op under way.
struct pass {
    const struct op *op;
    const struct cache *cache;
    size_t cache_offset;
    struct kv_head head;
    const struct paged_kernels *paged; // NULL to use the float product
    int group;                         // GQA: query heads for each KV head
    int tile_queries;                  // of the largest tile
    int sweeps;                        // tiles times KV heads
    size_t partial_bytes;
    // For split-KV: the segments of this round, counted from each tile's first.
    int first_segment, segments;
    int partial_rows; // of each of them
};

static struct pass begin_pass(const struct plan *plan, const struct op *op, int cache) {
    struct pass pass = {.op = op, .cache = &plan->program->caches[cache]};
    pass.cache_offset = plan->attention->cache_offsets[cache];
    pass.head = kv_head_describe(pass.cache);
    pass.partial_bytes = partial_size(pass.head.value_columns);
    return pass;
}

// Looks a position up in the page table of the batch row's sequence.
static uint8_t *head_in_page(const struct plan *plan, const struct pass *pass, int row,
                             int position, int head) {
    const struct batch_sequence *sequence =
        &plan->batch->sequences[plan->batch->row_sequences[row]];
    uint8_t *page = sequence->pages[pass->cache->pool][position / PAGE_POSITIONS];
    return page + pass->cache_offset + head * pass->head.bytes;
}

static void store_head(const struct plan *plan, const struct pass *pass, int index, int h,
                       float *transformed) {
    const struct op *op = pass->op;
    const struct kv_head *head = &pass->head;
    int row = batch_row(plan->batch, op->set, index), position = plan->batch->positions[row];
    uint8_t *page = head_in_page(plan, pass, row, position, h);
    const float *key = plan_row(plan, op->in, index) + h * head->size;
    transform_head(plan, &op->store.key, row, key, head, transformed);
    kv_write_key(plan->kernels, head, transformed, position % PAGE_POSITIONS, page);
    if (head->latent)
        return;
    const float *value = plan_row(plan, op->store.values, index) + h * head->size;
    transform_head(plan, &op->store.value, row, value, head, transformed);
    kv_write_value(plan->kernels, head, transformed, position % PAGE_POSITIONS, page);
}

// An item is one head of PANEL rows, since adjacent positions share their keys' cache lines.
static void store_rows(const struct plan *plan, const void *context, int item, int thread) {
    const struct pass *pass = context;
    int heads = pass->cache->heads, first = item / heads * PANEL;
    for (int index = first; index < MIN(first + PANEL, plan->batch->rows[pass->op->set]); index++)
        store_head(plan, pass, index, item % heads, plan->attention->workspaces[thread].queries);
}

void attention_store(const struct plan *plan, const struct op *op) {
    struct pass pass = begin_pass(plan, op, op->store.cache);
    int rows = plan->batch->rows[op->set];
    plan_each(plan, DIVIDE_UP(rows, PANEL) * pass.cache->heads,
              (size_t)MIN(rows, PANEL) * pass.head.size * 32, store_rows, &pass);
}

// The tile of one row of the op's set.
static struct tile tile_of(const struct plan *plan, const struct pass *pass, int index) {
    const struct state_pool *pool = program_pool_of(plan->program, pass->cache);
    int row = batch_row(plan->batch, pass->op->set, index);
    int position = plan->batch->positions[row];
    if (pass->op->kind == OP_SPARSE_ATTEND) {
        int seen = program_sparse_seen(plan->program, &pass->op->sparse, position);
        return (struct tile){index, 1, 0, seen,
                             seen > position ? NULL
                                             : plan_row(plan, pass->op->sparse.blocks, index)};
    }
    return (struct tile){index, 1, state_first_seen(pool, position),
                         batch_last_seen(plan->batch, pool, row) + 1, NULL};
}

static int count_segments(const struct tile *tile) {
    return DIVIDE_UP(tile->end, SEGMENT) - tile->first / SEGMENT;
}

// Groups adjacent rows of a sequence into tiles. Returns how many there are.
static int cut_tiles(const struct plan *plan, struct pass *pass, int most_queries) {
    const struct batch *batch = plan->batch;
    struct tile *tiles = plan->attention->tiles;
    int count = 0;
    for (int index = 0, previous = 0; index < batch->rows[pass->op->set]; index++) {
        int row = batch_row(batch, pass->op->set, index);
        struct tile single = tile_of(plan, pass, index);
        if (count && row == previous + 1 && !single.blocks &&
            batch->row_sequences[row] == batch->row_sequences[previous] &&
            (tiles[count - 1].rows + 1) * pass->group <= most_queries) {
            tiles[count - 1].rows++;
            tiles[count - 1].end = MAX(tiles[count - 1].end, single.end);
        } else {
            tiles[count++] = single;
        }
        pass->tile_queries = MAX(pass->tile_queries, tiles[count - 1].rows * pass->group);
        previous = row;
    }
    return count;
}

// A sweep runs one tile's queries over one KV head. They lie row by row in a thread's workspace.
struct sweep {
    const struct pass *pass;
    const struct tile *tile;
    int head, queries;
    const struct workspace *space;
};

// Sweeps are numbered by head, then by tile, so that one head's keys and values stay cached.
static struct sweep find_sweep(const struct plan *plan, const struct pass *pass, int index,
                               int thread) {
    int tiles = pass->sweeps / pass->cache->heads;
    const struct tile *tile = &plan->attention->tiles[index % tiles];
    return (struct sweep){pass, tile, index / tiles, tile->rows * pass->group,
                          &plan->attention->workspaces[thread]};
}

static void load_queries(const struct plan *plan, const struct sweep *sweep) {
    const struct op *op = sweep->pass->op;
    int group = sweep->pass->group, size = sweep->pass->head.size;
    for (int q = 0; q < sweep->queries; q++) {
        int index = sweep->tile->first_row + q / group, head = sweep->head * group + q % group;
        float *query = sweep->space->queries + q * query_stride(sweep->pass->head.key_columns);
        transform_head(plan, &op->attend.query, batch_row(plan->batch, op->set, index),
                       plan_row(plan, op->in, index) + head * size, &sweep->pass->head, query);
        sweep->space->query_rows[q] = query;
        if (sweep->pass->paged) {
            memset(query + size, 0, (ROUND_UP(size, BLOCK) - size) * sizeof *query);
            sweep->pass->paged->prepare_query(query, size);
        }
    }
}

static void score_keys(const struct plan *plan, const struct sweep *sweep, struct kv_run run,
                       int position) {
    const struct workspace *space = sweep->space;
    struct float_product product = {.tokens = sweep->queries,
                                    .inputs = space->query_rows,
                                    .sums = space->scores + position % SEGMENT / PANEL * PANEL,
                                    .token_stride = SEGMENT};
    kv_score_keys(plan->kernels, &sweep->pass->head, run, product, space->expanded);
}

static void weigh_values(const struct plan *plan, const struct sweep *sweep, struct kv_run run,
                         int position, uint8_t *partials) {
    struct float_product product = {.tokens = sweep->queries,
                                    .column = position % SEGMENT,
                                    .inputs = sweep->space->score_rows,
                                    .sums = ((struct partial *)partials)->values,
                                    .token_stride = sweep->pass->partial_bytes / sizeof(float),
                                    .overwrite =
                                        position % SEGMENT == 0 || position == sweep->tile->first};
    kv_weigh_values(plan->kernels, &sweep->pass->head, run, product, sweep->space->expanded);
}

// The page with the `count` positions that a tile sees from its `first` on.
static const uint8_t *seen_page(const struct plan *plan, const struct sweep *sweep, int row,
                                int first, int count) {
    const struct pass *pass = sweep->pass;
    if (!sweep->tile->blocks)
        return head_in_page(plan, pass, row, first, sweep->head);
    int size = pass->op->sparse.block_size;
    uint8_t *page = sweep->space->gathered + first % SEGMENT / PAGE_POSITIONS * pass->head.bytes;
    for (int slot = 0; slot < count; slot += size) {
        int position = (int)sweep->tile->blocks[(first + slot) / size] * size;
        kv_copy_positions(&pass->head, head_in_page(plan, pass, row, position, sweep->head),
                          position % PAGE_POSITIONS, size, page, slot);
    }
    return page;
}

// A position that a query does not see gets weight zero, which leaves its sums as they are.
static void weigh_scores(const struct plan *plan, const struct sweep *sweep, int start,
                         uint8_t *partials) {
    const struct pass *pass = sweep->pass;
    for (int r = 0, q = 0; r < sweep->tile->rows; r++) {
        struct tile seen = tile_of(plan, pass, sweep->tile->first_row + r);
        int from = MAX(seen.first - start, 0), to = MIN(seen.end - start, SEGMENT);
        for (; q < (r + 1) * pass->group && from < to; q++)
            ((struct partial *)(partials + q * pass->partial_bytes))->softmax =
                plan->kernels->exponentiate(sweep->space->scores + q * SEGMENT, SEGMENT, from, to,
                                            pass->op->attend.scale);
        q = (r + 1) * pass->group;
    }
}

static void attend_paged(const struct plan *plan, const struct sweep *sweep,
                         const struct kv_run *runs, int count, int first, int end,
                         uint8_t *partials) {
    const struct pass *pass = sweep->pass;
    int start = first / SEGMENT * SEGMENT;
    struct paged_product product = {
        .values = pass->head.values,
        .first = first - start,
        .end = end - start,
        .size = pass->head.size,
        .count = sweep->queries,
        .queries = {sweep->space->queries, query_stride(pass->head.size)},
        .scores = {sweep->space->scores, SEGMENT},
        .sums = {((struct partial *)partials)->values, pass->partial_bytes / sizeof(float)}};
    for (int i = 0; i < count; i++)
        product.pages[product.first / PAGE_POSITIONS + i] = runs[i].page;
    pass->paged->score(&product);
    weigh_scores(plan, sweep, start, partials);
    pass->paged->weigh(&product);
}

static void attend_segment(const struct plan *plan, const struct sweep *sweep, int segment,
                           uint8_t *partials) {
    const struct pass *pass = sweep->pass;
    int start = segment * SEGMENT;
    int first = MAX(sweep->tile->first, start), end = MIN(sweep->tile->end, start + SEGMENT);
    int row = batch_row(plan->batch, pass->op->set, sweep->tile->first_row);
    struct kv_run runs[SEGMENT / PAGE_POSITIONS];
    int count = 0;
    for (int at = first; at < end; at += runs[count++].count) {
        int length = MIN(PAGE_POSITIONS - at % PAGE_POSITIONS, end - at);
        runs[count] = (struct kv_run){seen_page(plan, sweep, row, at, length), at % PAGE_POSITIONS,
                                      length, NULL};
    }
    if (pass->paged) {
        attend_paged(plan, sweep, runs, count, first, end, partials);
        return;
    }
    for (int i = 0, at = first; i < count; at += runs[i++].count) {
        runs[i].next = i + 1 < count ? runs[i + 1].page : runs[0].page + pass->head.values;
        score_keys(plan, sweep, runs[i], at);
    }
    weigh_scores(plan, sweep, start, partials);
    for (int i = 0, at = first; i < count; at += runs[i++].count) {
        runs[i].next = runs[MIN(i + 1, count - 1)].page + pass->head.values;
        weigh_values(plan, sweep, runs[i], at, partials);
    }
    for (int q = 0; pass->head.bits && q < sweep->queries; q++)
        plan->kernels->hadamard(((struct partial *)(partials + q * pass->partial_bytes))->values,
                                pass->head.value_columns / KV_BLOCK);
}

// The op's output holds the running sum, which the query's last segment divides by the total.
static void merge_segment(const struct plan *plan, const struct sweep *sweep, int query,
                          int segment, const uint8_t *partials) {
    const struct pass *pass = sweep->pass;
    int index = sweep->tile->first_row + query / pass->group, size = pass->head.value_size;
    int head = sweep->head * pass->group + query % pass->group;
    struct tile seen = tile_of(plan, pass, index);
    int first = seen.first / SEGMENT, last = (seen.end - 1) / SEGMENT;
    if (segment < first || segment > last)
        return;
    const struct partial *partial = (const void *)(partials + query * pass->partial_bytes);
    struct softmax *merged = &plan->attention->merged[index * pass->op->attend.heads + head];
    float *out = plan_row(plan, pass->op->out, index) + head * size;
    float keep = 1, weight = 1;
    if (segment == first) {
        memset(out, 0, size * sizeof *out);
        // A sink is one more score, whose value is zero.
        const float *sinks = plan_constant(plan, pass->op->attend.sinks);
        *merged =
            sinks ? (struct softmax){sinks[head], 1} : (struct softmax){partial->softmax.peak, 0};
    }
    if (partial->softmax.peak > merged->peak) {
        keep = expf(merged->peak - partial->softmax.peak);
        merged->peak = partial->softmax.peak;
    } else {
        weight = expf(partial->softmax.peak - merged->peak);
    }
    merged->total = keep * merged->total + weight * partial->softmax.total;
    float divisor = segment == last ? merged->total : 1;
    plan->kernels->blend(out, keep / divisor, partial->values, weight / divisor, size);
}

// Later rows see more positions, so they go first, and short sweeps balance the load at the end.
static void attend_whole(const struct plan *plan, const void *context, int item, int thread) {
    const struct pass *pass = context;
    struct sweep sweep = find_sweep(plan, pass, pass->sweeps - 1 - item, thread);
    load_queries(plan, &sweep);
    for (int segment = sweep.tile->first / SEGMENT; segment * SEGMENT < sweep.tile->end;
         segment++) {
        attend_segment(plan, &sweep, segment, sweep.space->partials);
        for (int q = 0; q < sweep.queries; q++)
            merge_segment(plan, &sweep, q, segment, sweep.space->partials);
    }
}

static uint8_t *split_partials(const struct plan *plan, const struct pass *pass, int sweep,
                               int segment) {
    size_t index = (size_t)sweep * pass->segments + segment;
    return plan->attention->partials + index * pass->partial_rows * pass->partial_bytes;
}

static void attend_split(const struct plan *plan, const void *context, int item, int thread) {
    const struct pass *pass = context;
    int index = item / pass->segments, nth = item % pass->segments;
    struct sweep sweep = find_sweep(plan, pass, index, thread);
    if (pass->first_segment + nth >= count_segments(sweep.tile))
        return;
    load_queries(plan, &sweep);
    attend_segment(plan, &sweep, sweep.tile->first / SEGMENT + pass->first_segment + nth,
                   split_partials(plan, pass, index, nth));
}

static void merge_splits(const struct plan *plan, const void *context, int item, int thread) {
    const struct pass *pass = context;
    int index = item / pass->tile_queries, query = item % pass->tile_queries;
    struct sweep sweep = find_sweep(plan, pass, index, thread);
    int first = sweep.tile->first / SEGMENT + pass->first_segment;
    for (int nth = 0; nth < pass->segments && query < sweep.queries; nth++)
        merge_segment(plan, &sweep, query, first + nth, split_partials(plan, pass, index, nth));
}

void attention_attend(const struct plan *plan, const struct op *op) {
    struct pass pass = begin_pass(plan, op, op->attend.cache);
    assert(op->attend.heads % pass.cache->heads == 0);
    pass.group = op->attend.heads / pass.cache->heads;
    // Matrix instructions slow a lone row down, which only a cache without a window makes up for.
    bool plain = !pass.head.bits && !pass.head.latent;
    if (plain && !program_pool_of(plan->program, pass.cache)->window)
        pass.paged = plan->kernels->paged;
    int most_queries = pass.paged
                           ? paged_queries(plan, plan->batch->rows[op->set] * op->attend.heads)
                           : TILE_QUERIES;
    int tiles = cut_tiles(plan, &pass, most_queries), segments = 0;
    int sweeps = pass.sweeps = tiles * pass.cache->heads;
    for (int i = 0; i < tiles; i++)
        segments = MAX(segments, count_segments(&plan->attention->tiles[i]));
    size_t segment_cost = (size_t)pass.tile_queries * pass.head.size * SEGMENT;
    if (segments == 1 || plan->threads == 1 || sweeps >= plan->threads * TILES_PER_THREAD ||
        most_queries > TILE_QUERIES) {
        plan_each(plan, sweeps, segment_cost * segments, attend_whole, &pass);
        return;
    }
    pass.partial_rows = pass.paged ? paged_rows(pass.tile_queries) : pass.tile_queries;
    size_t capacity =
        plan->attention->partial_capacity / pass.partial_bytes / MAX(pass.partial_rows, 1);
    assert(capacity >= (size_t)sweeps);
    for (; pass.first_segment < segments; pass.first_segment += pass.segments) {
        pass.segments = MIN((int)capacity / sweeps, segments - pass.first_segment);
        plan_each(plan, sweeps * pass.segments, segment_cost, attend_split, &pass);
        plan_each(plan, sweeps * pass.tile_queries, (size_t)pass.segments * pass.head.size,
                  merge_splits, &pass);
    }
}

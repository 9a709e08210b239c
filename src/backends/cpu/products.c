#include "backends/cpu/products.h"

#include "backends/cpu/mixture.h"
#include "base/numbers.h"
#include "base/pool_prefetch.h"
#include "tensor/half.h"

#include <assert.h>
#include <stdatomic.h>
#include <string.h>

enum {
    CHUNK = 256,             // tokens that share one unpacking of quantised weights
    FLOAT_CHUNK = 64,        // and of float ones, whose sums stay in the L1 cache
    SUM_PANELS = 8192,       // panels times tokens that a thread sums at a time
    FEW_SUM_PANELS = 512,    // the same for float weights or few tokens
    SMALL_BYTES = 100 << 10, // of a thread's weights, in a small product
    IDLE_BYTES = 128 << 10,  // of weights, that a waiting thread fetches to its L2 cache
    ROUNDED_COLUMNS = 2048,  // of a panel of tokens, that one task rounds
    FLOAT_DEPTH = 256,       // columns of float panels that stay in the L1 cache
    FP8_TOKENS = 2,          // with more, decoding the weights once is faster
    ROWS_AHEAD = 4,          // of the output, prefetched before they are written
};

// Up to CHUNK rows of an input.
struct chunk {
    int tokens, columns;
    struct blocks blocks; // zeroed to use the rows as they are
    uint32_t *pairs;      // or instead, [tokens][columns / 2] in bfloat16
    const float *rows[CHUNK];
};

// One product of one chunk. The queue's panels are numbered through all its jobs.
struct job {
    struct product product;
    const struct chunk *chunk;
    int first_token;
    int first_panel, end_panel;
};

// A panel of tokens.
struct rounding {
    const struct chunk *chunk;
    int first;
};

// The run of the queue in which a first share was last taken, in a cache line of its own.
struct claim {
    _Alignas(128) _Atomic uint64_t run;
};

struct products {
    struct chunk *chunks;
    struct job *jobs;
    struct rounding *roundings;
    uint8_t *blocks;
    float *sums; // [threads][2][sum_panels][PANEL]
    int sum_panels;
    int chunk_count, job_count, rounding_count, panel_count;
    size_t block_count;
    atomic_int *next_panel; // in a cache line of its own
    int first_share;        // panels that each task starts with
    int tasks;
    uint64_t run;
    struct claim *claims; // [threads]
    // While decoding, a thread reads the same weights first at each step, so it can fetch those of
    // the next linear op while it waits.
    struct pool_prefetch *first_reads; // [threads][ops]
    int op, next_op;                   // NONE unless decoding
};

struct products *products_lay_out(const struct plan *plan, struct bump *bump) {
    const struct program *program = plan->program;
    int columns = 0, experts = 0;
    for (int i = 0; i < program->matrix_count; i++)
        columns = MAX(columns, program->matrices[i].source.columns);
    for (int i = 0; i < program->expert_set_count; i++) {
        const struct expert_set *set = &program->expert_sets[i];
        experts = MAX(experts, set->count);
        for (int part = 0; part < EXPERT_PART_COUNT; part++)
            columns = MAX(columns, set->experts[0][part].source.columns);
    }
    for (int i = 0; i < program->op_count; i++)
        if (program->ops[i].kind == OP_HEAD_LINEAR)
            experts = MAX(experts, program->ops[i].head_linear.heads);
    size_t rows = (size_t)mixture_capacity(plan), chunks = DIVIDE_UP(rows, FLOAT_CHUNK) + experts;
    struct products *products = bump_take(bump, 1, sizeof *products), layout = {0};
    layout.chunks = bump_take(bump, chunks, sizeof *layout.chunks);
    layout.jobs = bump_take(bump, chunks * FUSED, sizeof *layout.jobs);
    layout.roundings = bump_take(bump, rows, sizeof *layout.roundings);
    layout.blocks = bump_take(bump, rows * DIVIDE_UP(columns, BLOCK) + PANEL, BLOCK_BYTES);
    // A narrow model has few panels too, but a share is at least STREAMS of them.
    size_t tokens = MIN(rows, CHUNK), least = MAX(FEW_SUM_PANELS, tokens * STREAMS);
    layout.sum_panels = (int)MAX(least, MIN(tokens * SUM_PANELS / CHUNK, 4 * (size_t)columns));
    layout.sums =
        bump_take(bump, (size_t)plan->threads * 2 * layout.sum_panels * PANEL, sizeof(float));
    layout.next_panel = bump_take(bump, 1, sizeof *layout.next_panel);
    layout.claims = bump_take(bump, plan->threads, sizeof *layout.claims);
    layout.first_reads =
        bump_take(bump, (size_t)plan->threads * program->op_count, sizeof *layout.first_reads);
    layout.op = layout.next_op = NONE;
    if (products)
        *products = layout;
    return products;
}

struct packing products_packing(const struct matrix *matrix) {
    return packing_describe(matrix->encoding, matrix->source.rows, matrix->source.columns);
}

struct packed products_matrix(const struct plan *plan, int matrix) {
    return (struct packed){&plan->packings[matrix], plan->bindings.matrices[matrix]};
}

static enum element element_of(enum float_type type) {
    return type == FLOAT_F32 ? ELEMENT_F32 : type == FLOAT_F16 ? ELEMENT_F16 : ELEMENT_BF16;
}

static float row_scale(const struct packing *packing, const uint8_t *panel, int lane) {
    float scale = 1;
    if (packing->layout.row_scale)
        memcpy(&scale, packing_row_scales(packing, panel) + lane * sizeof scale, sizeof scale);
    return scale;
}

void products_read_row(const struct plan *plan, struct packed matrix, int row, float scale,
                       float *out) {
    const struct packing *packing = matrix.packing;
    const uint8_t *panel = matrix.panels + row / PANEL * packing->panel_bytes;
    const uint16_t *halves = (const uint16_t *)panel;
    float weights[BLOCK][PANEL];
    scale *= row_scale(packing, panel, row % PANEL);
    for (int column = 0; column < packing->columns; column++) {
        size_t at = (size_t)column * PANEL + row % PANEL;
        if (packing->layout.bits) {
            if (column % BLOCK == 0)
                plan->kernels->decode(packing, panel, column / BLOCK, weights);
            out[column] = scale * weights[column % BLOCK][row % PANEL];
        } else if (packing->layout.float_type == FLOAT_F32) {
            out[column] = scale * ((const float *)panel)[at];
        } else {
            bool f16 = packing->layout.float_type == FLOAT_F16;
            out[column] = scale * (f16 ? f16_to_float(halves[at]) : bf16_to_float(halves[at]));
        }
    }
}

static bool has_integers(struct packed matrix) {
    return matrix.packing && matrix.packing->layout.bits && !matrix.packing->layout.fp8;
}

// Codes that are looked up are bound by instructions, which overlap better in several streams.
static int stream_count(const struct kernels *kernels, struct packed matrix) {
    bool plain = has_integers(matrix) && !matrix.packing->layout.codebook;
    return plain && kernels->one_stream ? 1 : STREAMS;
}

// Whether the bfloat16 pair kernel can take this matrix; true if there is none.
static bool allows_pairs(struct packed matrix) {
    const struct packing *packing = matrix.packing;
    return !packing || (!packing->layout.bits && packing->layout.float_type == FLOAT_BF16 &&
                        packing->columns % 2 == 0);
}

// How a product reads its input: as float32, as 8-bit blocks, or as pairs of bfloat16.
enum precision { PRECISION_FULL, PRECISION_BLOCKS, PRECISION_PAIRS };

static enum precision choose_precision(const struct plan *plan, const struct product *products,
                                       int count) {
    bool pairs = plan->program->rounds_inputs && plan->kernels->multiply_pairs;
    for (int i = 0; i < count; i++) {
        if (has_integers(products[i].matrix) || has_integers(products[i].up))
            return PRECISION_BLOCKS;
        pairs &= allows_pairs(products[i].matrix) && allows_pairs(products[i].up);
    }
    return pairs ? PRECISION_PAIRS : PRECISION_FULL;
}

static const struct chunk *queue_chunk(struct products *queue, struct product_input input,
                                       int first, int tokens, int columns,
                                       enum precision precision) {
    struct chunk *chunk = &queue->chunks[queue->chunk_count++];
    chunk->tokens = tokens;
    chunk->columns = columns;
    bool rounded = precision != PRECISION_FULL;
    void *space = queue->blocks + queue->block_count * BLOCK_BYTES;
    size_t count = rounded ? (size_t)tokens * DIVIDE_UP(columns, BLOCK) : 0;
    chunk->blocks = precision == PRECISION_BLOCKS ? blocks_place(space, count) : (struct blocks){0};
    chunk->pairs = precision == PRECISION_PAIRS ? space : NULL;
    queue->block_count += count;
    for (int t = 0; t < chunk->tokens; t++) {
        size_t row = (size_t)(input.order ? input.order[first + t] : first + t);
        chunk->rows[t] = input.rows + row * (input.stride ? input.stride : (size_t)columns);
        if (rounded && t % PANEL == 0)
            queue->roundings[queue->rounding_count++] = (struct rounding){chunk, t};
    }
    return chunk;
}

void products_queue(const struct plan *plan, struct product_input input,
                    const struct product *products, int count) {
    assert(count >= 1 && count <= FUSED);
    struct products *queue = plan->products;
    enum precision precision =
        input.unrounded ? PRECISION_FULL : choose_precision(plan, products, count);
    int most = precision == PRECISION_BLOCKS ? CHUNK : FLOAT_CHUNK;
    for (int first = 0, tokens; first < input.count; first += tokens) {
        int left = input.count - first, even = DIVIDE_UP(left, DIVIDE_UP(left, most));
        tokens = MIN(ROUND_UP(even, PANEL), left);
        const struct chunk *chunk =
            queue_chunk(queue, input, first, tokens, products->matrix.packing->columns, precision);
        for (int i = 0; i < count; i++) {
            int start = queue->panel_count;
            queue->panel_count += DIVIDE_UP(products[i].matrix.packing->rows, PANEL);
            queue->jobs[queue->job_count++] =
                (struct job){products[i], chunk, first, start, queue->panel_count};
        }
    }
}

// An item is one of the `*context` parts of a panel of tokens.
static void round_part(const struct plan *plan, const void *context, int item, int thread) {
    (void)thread;
    int parts = *(const int *)context, part = item % parts;
    const struct chunk *chunk = plan->products->roundings[item / parts].chunk;
    int first = plan->products->roundings[item / parts].first;
    int tokens = MIN(PANEL, chunk->tokens - first), column = part * ROUNDED_COLUMNS;
    for (int t = first + part; chunk->pairs && t < first + tokens; t += parts)
        plan->kernels->round_pairs(chunk->rows[t], chunk->columns,
                                   chunk->pairs + t * chunk->columns / 2);
    if (!chunk->pairs)
        plan->kernels->quantize_rows(
            chunk->rows + first, tokens, column, MIN(ROUNDED_COLUMNS, chunk->columns - column),
            &chunk->blocks, blocks_index(chunk->tokens, chunk->columns, first, column / BLOCK));
}

static void round_inputs(const struct plan *plan) {
    const struct products *queue = plan->products;
    int columns = queue->chunks->columns, tokens = 0;
    for (int i = 0; i < queue->chunk_count; i++) {
        columns = MAX(columns, queue->chunks[i].columns);
        tokens = MAX(tokens, MIN(PANEL, queue->chunks[i].tokens));
    }
    int parts = MAX(DIVIDE_UP(columns, ROUNDED_COLUMNS), 1);
    plan_each(plan, queue->rounding_count * parts, (size_t)tokens * columns / parts, round_part,
              &parts);
}

// Quantised weights with unrounded inputs: each block becomes floats first.
static void multiply_decoded(const struct kernels *kernels, const struct packing *packing,
                             const struct float_product *whole) {
    _Alignas(64) float weights[STREAMS][BLOCK][PANEL];
    struct float_product part = *whole;
    part.element = ELEMENT_F32;
    part.panels = part.next = (const uint8_t *)weights;
    part.panel_bytes = sizeof *weights;
    part.depth = BLOCK;
    for (int first = 0; first < whole->panel_count; first += STREAMS) {
        part.panel_count = MIN(STREAMS, whole->panel_count - first);
        part.sums = whole->sums + first * whole->panel_stride;
        for (part.column = 0; part.column < packing->columns; part.column += BLOCK) {
            for (int p = 0; p < part.panel_count; p++)
                kernels->decode(packing, whole->panels + (first + p) * whole->panel_bytes,
                                part.column / BLOCK, weights[p]);
            kernels->multiply_floats(&part);
        }
    }
}

// Fills `sums` [count][tokens][PANEL] from panels `first` on.
static void multiply(const struct kernels *kernels, struct packed matrix, const struct chunk *chunk,
                     int first, int count, float *sums) {
    const struct packing *packing = matrix.packing;
    const uint8_t *panels = matrix.panels + first * packing->panel_bytes;
    size_t panel_stride = (size_t)chunk->tokens * PANEL;
    if (chunk->pairs) {
        kernels->multiply_pairs(&(struct pair_product){panels, packing->panel_bytes, count,
                                                       packing->columns / 2, chunk->tokens,
                                                       chunk->pairs, sums});
        return;
    }
    memset(sums, 0, ROUND_UP(count, STREAMS) * panel_stride * sizeof *sums);
    if (has_integers(matrix) && chunk->blocks.levels) {
        kernels->multiply_codes(&(struct code_product){packing, panels, count, chunk->tokens,
                                                       chunk->blocks, sums,
                                                       stream_count(kernels, matrix)});
        return;
    }
    struct float_product product = {.element = element_of(packing->layout.float_type),
                                    .panels = panels,
                                    .next = panels,
                                    .panel_bytes = packing->panel_bytes,
                                    .panel_count = count,
                                    .tokens = chunk->tokens,
                                    .inputs = chunk->rows,
                                    .sums = sums,
                                    .token_stride = PANEL,
                                    .panel_stride = panel_stride};
    if (packing->layout.fp8 && chunk->tokens <= FP8_TOKENS) {
        kernels->multiply_fp8(packing, &product);
        return;
    }
    if (packing->layout.bits) {
        multiply_decoded(kernels, packing, &product);
        return;
    }
    int depth = chunk->tokens > 4 ? FLOAT_DEPTH : packing->columns;
    for (; product.column < packing->columns; product.column += depth) {
        product.depth = MIN(depth, packing->columns - product.column);
        product.panels = product.next;
        product.next += (size_t)product.depth * PANEL * element_size(product.element);
        kernels->multiply_floats(&product);
    }
}

static void apply_row_scales(struct packed matrix, int tokens, int first, int count, float *sums) {
    const struct packing *packing = matrix.packing;
    for (int p = first; packing->layout.row_scale && p < first + count; p++) {
        float scales[PANEL];
        memcpy(scales, packing_row_scales(packing, matrix.panels + p * packing->panel_bytes),
               sizeof scales);
        for (int t = 0; t < tokens; t++, sums += PANEL)
            for (int lane = 0; lane < PANEL; lane++)
                sums[lane] *= scales[lane];
    }
}

static const float *advance(const float *values, size_t count) {
    return values ? values + count : NULL;
}

static void run_panels(const struct plan *plan, const struct job *job, int first, int count,
                       int thread) {
    const struct product *product = &job->product;
    int width = product->matrix.packing->rows;
    int column = first * PANEL, columns = MIN(count * PANEL, width - column);
    size_t stride = product->out_stride ? product->out_stride : (size_t)width;
    float *sums = plan->products->sums + (size_t)thread * 2 * plan->products->sum_panels * PANEL;
    float *up = product->up.packing
                    ? sums + (size_t)ROUND_UP(count, STREAMS) * job->chunk->tokens * PANEL
                    : NULL;
    multiply(plan->kernels, product->matrix, job->chunk, first, count, sums);
    apply_row_scales(product->matrix, job->chunk->tokens, first, count, sums);
    if (up) {
        multiply(plan->kernels, product->up, job->chunk, first, count, up);
        apply_row_scales(product->up, job->chunk->tokens, first, count, up);
    }
    for (int t = 0; t < job->chunk->tokens; t++) {
        size_t row = (size_t)job->first_token + t;
        // These rows are too short and far apart for the hardware prefetcher.
        for (int i = 0; t + ROWS_AHEAD < job->chunk->tokens && i < columns; i += PANEL)
            __builtin_prefetch(product->out + (row + ROWS_AHEAD) * stride + column + i, 1);
        plan->kernels->epilogue(&(struct epilogue){
            .sums = sums + t * PANEL,
            .up = advance(up, (size_t)t * PANEL),
            .panel_stride = (size_t)job->chunk->tokens * PANEL,
            .count = columns,
            .activation = product->activation,
            .bias = advance(product->bias, column),
            .up_bias = advance(product->up_bias, column),
            .multiplier = advance(product->multiplier, row * product->multiplier_stride + column),
            .addend = advance(product->addend, row * stride + column),
            .out = product->out + row * stride + column});
    }
}

// Each share reads all its chunk's blocks, so more tokens need more panels to make up for that.
static int most_panels(const struct products *queue, const struct job *job) {
    int tokens = job->chunk->tokens;
    bool patches = job->chunk->blocks.levels && tokens >= STREAMS;
    int sums = patches ? MIN(queue->sum_panels, FEW_SUM_PANELS + tokens * (SUM_PANELS / CHUNK))
                       : FEW_SUM_PANELS;
    return MAX(sums / tokens / STREAMS, 1) * STREAMS;
}

// Guided scheduling: a thread's share shrinks as the work runs out. Large shares read memory in
// long streams, and small ones let all threads finish together.
static int share_from(const struct plan *plan, const struct job *job, int first) {
    int share = DIVIDE_UP(plan->products->panel_count - first, 2 * plan->threads);
    return MIN(ROUND_UP(share, STREAMS), most_panels(plan->products, job));
}

// A thread takes the first share that has its number, unless another already has.
static int claim_first_share(struct products *queue, int thread) {
    int share = thread % queue->tasks;
    while (atomic_exchange_explicit(&queue->claims[share].run, queue->run, memory_order_relaxed) ==
           queue->run)
        share = (share + queue->tasks - 1) % queue->tasks;
    return share;
}

// The streams in which kernels read `count` panels.
static struct pool_prefetch describe_reads(const struct kernels *kernels, struct packed matrix,
                                           int first, int count) {
    size_t bytes = matrix.packing->panel_bytes;
    size_t spacing = (size_t)DIVIDE_UP(count, stream_count(kernels, matrix));
    int runs = DIVIDE_UP(count, (int)spacing);
    return (struct pool_prefetch){matrix.panels + first * bytes, spacing * bytes,
                                  MIN(spacing * bytes, (size_t)IDLE_BYTES / runs), runs};
}

// Each task runs a first share, and then claims more from `next_panel` until none are left.
static void work(void *context, int task, int thread) {
    (void)task;
    const struct plan *plan = context;
    struct products *queue = plan->products;
    const struct job *job = queue->jobs;
    struct pool_prefetch *reads = queue->first_reads + (size_t)thread * plan->program->op_count;
    int total = queue->panel_count, share = queue->first_share;
    int first = claim_first_share(queue, thread) * share;
    int own = queue->op == NONE ? NONE : thread * share;
    pool_prefetch_when_idle(plan->cpu->pool, thread,
                            queue->next_op == NONE ? (struct pool_prefetch){0}
                                                   : reads[queue->next_op]);
    while (first < total) {
        for (int end = MIN(first + share, total), count; first < end; first += count) {
            while (first >= job->end_panel)
                job++;
            count = MIN(MIN(end, job->end_panel) - first, most_panels(queue, job));
            if (first == own)
                reads[queue->op] = describe_reads(plan->kernels, job->product.matrix,
                                                  first - job->first_panel, count);
            run_panels(plan, job, first - job->first_panel, count, thread);
        }
        first = atomic_load_explicit(queue->next_panel, memory_order_relaxed);
        if (first >= total)
            break;
        share = share_from(plan, job, first);
        first = atomic_fetch_add(queue->next_panel, share);
    }
}

void products_run(const struct plan *plan) {
    struct products *queue = plan->products;
    if (!queue->job_count)
        return;
    assert(queue->rounding_count <= mixture_capacity(plan));
    if (queue->rounding_count)
        round_inputs(plan);
    // A small product of one token is divided evenly up front, since the atomic counter would cost
    // more than it saves.
    int even = DIVIDE_UP(queue->panel_count, plan->threads);
    bool small = queue->chunks->tokens == 1 &&
                 (even < STREAMS ||
                  (even <= 3 * STREAMS &&
                   even * queue->jobs->product.matrix.packing->panel_bytes <= SMALL_BYTES));
    queue->first_share = small ? even : share_from(plan, queue->jobs, 0);
    queue->run++;
    int tasks = queue->tasks =
        MIN(plan->threads, DIVIDE_UP(queue->panel_count, queue->first_share));
    atomic_store_explicit(queue->next_panel, tasks * queue->first_share, memory_order_relaxed);
    pool_run(plan->cpu->pool, tasks, work, (void *)plan);
    queue->chunk_count = queue->job_count = queue->rounding_count = queue->panel_count = 0;
    queue->block_count = 0;
    queue->op = queue->next_op = NONE;
}

// Whether `op` reads the same input as `first`, and no output of the ops between them.
static bool can_fuse(const struct op *first, const struct op *op) {
    if (op->kind != OP_LINEAR || op->in != first->in)
        return false;
    for (const struct op *earlier = first; earlier < op; earlier++)
        if (op->linear.multiplier == earlier->out || op->linear.addend == earlier->out)
            return false;
    return true;
}

static struct product describe_linear(const struct plan *plan, const struct op *op) {
    const struct op_linear *linear = &op->linear;
    struct product product = {.matrix = products_matrix(plan, linear->matrix),
                              .activation = linear->activation,
                              .bias = plan_constant(plan, linear->bias),
                              .up_bias = plan_constant(plan, linear->up_bias),
                              .addend = plan_row(plan, linear->addend, 0),
                              .out = plan_row(plan, op->out, 0)};
    if (linear->up != NONE)
        product.up = products_matrix(plan, linear->up);
    if (linear->multiplier != NONE) {
        product.multiplier = plan_row(plan, linear->multiplier, 0) + linear->multiplier_column;
        product.multiplier_stride = (size_t)plan_width(plan, linear->multiplier);
    }
    return product;
}

int products_run_linears(const struct plan *plan, const struct op *first) {
    const struct op *end = plan->program->ops + plan->program->op_count;
    struct product products[FUSED];
    products[0] = describe_linear(plan, first);
    int count = 1;
    for (; count < FUSED && first + count < end && can_fuse(first, first + count); count++)
        products[count] = describe_linear(plan, first + count);
    struct product_input input = {.rows = plan_row(plan, first->in, 0),
                                  .count = plan->batch->rows[first->set]};
    const struct op *next = first + count;
    while (next < end && next->kind != OP_LINEAR)
        next++;
    if (input.count < STREAMS) {
        plan->products->op = (int)(first - plan->program->ops);
        plan->products->next_op = next < end ? (int)(next - plan->program->ops) : NONE;
    }
    products_queue(plan, input, products, count);
    products_run(plan);
    return count;
}

void products_run_heads(const struct plan *plan, const struct op *op) {
    const struct op_head_linear *linear = &op->head_linear;
    assert(op->in != NONE && op->out != NONE);
    struct packed whole = products_matrix(plan, linear->matrix);
    struct packing packing = *whole.packing;
    packing.rows /= linear->heads;
    int rows = plan->batch->rows[op->set], at_once = mixture_capacity(plan) / rows;
    size_t head_bytes = (size_t)(packing.rows / PANEL) * packing.panel_bytes;
    for (int head = 0; head < linear->heads; head++) {
        struct product_input input = {.rows = plan_row(plan, op->in, 0) +
                                              head * (packing.columns + linear->passed),
                                      .count = rows,
                                      .stride = (size_t)plan_width(plan, op->in)};
        struct product product = {.matrix = {&packing, whole.panels + head * head_bytes},
                                  .out = plan_row(plan, op->out, 0) +
                                         head * (packing.rows + linear->passed),
                                  .out_stride = (size_t)plan_width(plan, op->out)};
        for (int row = 0; row < rows; row++)
            memcpy(product.out + row * product.out_stride + packing.rows,
                   input.rows + row * input.stride + packing.columns,
                   linear->passed * sizeof(float));
        products_queue(plan, input, &product, 1);
        if ((head + 1) % at_once == 0 || head + 1 == linear->heads)
            products_run(plan);
    }
}

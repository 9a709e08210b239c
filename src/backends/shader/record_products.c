// The ops that read matrices: embedding, linear layers, the router and the experts.
#include "backends/shader/pack.h"
#include "backends/shader/record.h"
#include "base/numbers.h"

#include <string.h>

enum {
    PRODUCT_THREADS = 256,
    BLOCK_THREADS = 32,            // in the shaders that give each block a thread
    ROWS_TOGETHER = 4,             // that share one reading of the weights, in a product of few
    ENOUGH_GROUPS = 256,           // to fill the largest GPUs
    REPEATED_NORM_COLUMNS = 6144,  // fit in shared memory
    REPEATED_NORM_OUTPUTS = 32768, // with more, repeating a norm costs more than waiting for it
};

// A product by one matrix or by experts. dispatch_product fills in the job from the other fields.
struct product {
    struct product_job job;
    struct encoding encoding;
    struct operand source;
    struct region result, multiplier, addend, choices, tiles, slots, norm_addend;
    int tile_count, norm_count;
};

static int blocks_of(const struct matrix *matrix) {
    return DIVIDE_UP(matrix->source.columns, BLOCK_COLUMNS);
}

// The first constant of weights.glsl.
enum { WEIGHT_CONSTANTS = 8 };

static struct kernel matrix_kernel(const struct recorder *recorder, enum shader shader,
                                   struct encoding encoding) {
    const struct plan *plan = recorder->plan;
    const struct codebook *codebook = encoding_native_layout(encoding).codebook;
    struct packing packing = shader_packing(encoding);
    if (codebook)
        packing.codebook = (place)(plan->offsets.codebooks + sizeof(uint16_t) * codebook->first);
    packing.slow_conversions = plan->owner->device.slow_conversions;
    struct kernel kernel = {.shader = shader};
    _Static_assert(WEIGHT_CONSTANTS + sizeof packing / 4 <= CONSTANT_LIMIT, "they must fit");
    memcpy(&kernel.constants[WEIGHT_CONSTANTS], &packing, sizeof packing);
    return kernel;
}

// Rows of a matrix that lie in one buffer.
struct matrix_part {
    uint64_t address;
    int rows;
};

static struct matrix_part find_part(struct recorder *recorder, int index, int first) {
    const struct plan *plan = recorder->plan;
    const struct matrix *matrix = &plan->base.program->matrices[index];
    struct matrix_part part = {.rows = matrix->source.rows - first};
    if (!recorder->compiles)
        return part;
    size_t band = shader_band_size(matrix->encoding, matrix->source.columns);
    struct extent extent =
        shader_locate(&plan->owner->memory, (const char *)plan->base.bindings.matrices[index] +
                                                (size_t)(first / BAND_ROWS) * band);
    if (extent.size >= band)
        return (struct matrix_part){extent_address(extent),
                                    (int)MIN((size_t)part.rows, extent.size / band * BAND_ROWS)};
    recorder_check(recorder, FAIL(recorder->error, STATUS_UNSUPPORTED,
                                  "rows of %d columns are too long for this GPU's buffers; use "
                                  "`device=cpu`",
                                  matrix->source.columns));
    return part;
}

void record_embed(struct recorder *recorder, const struct op *op) {
    const struct matrix *matrix = &recorder->plan->base.program->matrices[op->embed.matrix];
    for (int first = 0; first < matrix->source.rows;) {
        struct matrix_part part = find_part(recorder, op->embed.matrix, first);
        struct embed_job job = {
            .matrix = part.address,
            .supplied = recorder_host_address(recorder, recorder->plan->offsets.host_embeddings),
            .rows = recorder_reads_rows(recorder, ROWS_ALL),
            .result = recorder_out(recorder, op->out),
            .first_token = (uint32_t)first,
            .tokens = (uint32_t)part.rows,
            .width = (uint32_t)matrix->source.columns,
            .scale = op->embed.scale};
        DISPATCH(recorder, matrix_kernel(recorder, SHADER_EMBED, matrix->encoding), job,
                 DIVIDE_UP(blocks_of(matrix), BLOCK_THREADS), recorder_rows(recorder), 1);
        first += part.rows;
    }
}

static bool has_few_rows(const struct recorder *recorder) {
    return recorder_rows(recorder) <= FEW_ROWS;
}

static enum product_kind kind_for(const struct recorder *recorder, const struct matrix *matrix) {
    enum product_kind kind = recorder->plan->owner->device.products;
    bool has_codes = encoding_layout(matrix->encoding).bits;
    return has_few_rows(recorder) || (kind == PRODUCT_DOTS && !has_codes) ? PRODUCT_FLOATS : kind;
}

// A temporary copy, with rows cut short or padded with zeros.
static struct region fit_rows(struct recorder *recorder, enum area area, struct region data,
                              int rows, int from_width, int to_width) {
    struct region copy = recorder_temporary(recorder, area, sizeof(float) * rows * to_width);
    record_copy(
        recorder,
        (struct copy_job){.from = recorder_address(recorder, recorder_reads(recorder, data)),
                          .to = recorder_address(recorder, recorder_writes(recorder, copy)),
                          .from_width = (uint32_t)from_width,
                          .to_width = (uint32_t)to_width},
        rows);
    return copy;
}

// Pads rows to whole blocks, and rounds them as the kind of product wants.
static struct operand prepare(struct recorder *recorder, enum area area, struct region data,
                              int rows, int columns, enum product_kind kind) {
    int blocks = DIVIDE_UP(columns, BLOCK_COLUMNS);
    size_t all_blocks = (size_t)rows * (size_t)blocks;
    if (columns % BLOCK_COLUMNS)
        data = fit_rows(recorder, area, data, rows, columns, blocks * BLOCK_COLUMNS);
    struct operand operand = {.data = data, .rows = rows, .kind = kind};
    if (kind == PRODUCT_FLOATS)
        return operand;
    bool bytes = kind == PRODUCT_DOTS;
    operand.data = recorder_temporary(recorder, area, (bytes ? 1 : 2) * BLOCK_COLUMNS * all_blocks);
    operand.scales =
        recorder_temporary(recorder, area, sizeof(float) * (bytes ? 4 * all_blocks : (size_t)rows));
    struct narrow_job job = {.source = recorder_reads(recorder, data),
                             .result = recorder_writes(recorder, operand.data),
                             .scales = recorder_writes(recorder, operand.scales),
                             .blocks = (uint32_t)blocks};
    if (bytes)
        DISPATCH(recorder, plain_kernel(SHADER_NARROW_BYTES), job, DIVIDE_UP(blocks, BLOCK_THREADS),
                 rows, 1);
    else
        DISPATCH(recorder, plain_kernel(SHADER_NARROW_HALVES), job, rows, 1, 1);
    return operand;
}

// The split-K factor: larger for long rows and for small matrices. It must not depend on the batch,
// or a row's bits would.
static int choose_slices(int blocks, int pairs) {
    // With the most, a workgroup takes half a band on each side.
    enum { MOST = 2 * PRODUCT_THREADS / BAND_ROWS, FEWEST = 2 * ROWS_TOGETHER };
    int slices = MOST;
    while (slices > FEWEST && slices / 2 >= blocks)
        slices /= 2;
    while (slices > FEWEST && pairs * slices / MOST >= ENOUGH_GROUPS)
        slices /= 2;
    return slices;
}

// Estimates the work of a workgroup that makes `outputs` outputs. With experts it may have nothing
// to do: its tile can be unused, or its expert not in this wave.
static void estimate_product(struct recorder *recorder, const struct product_job *job, int outputs,
                             double work_of_weight, double share_used) {
    double work = work_of_weight * outputs * job->blocks * BLOCK_COLUMNS;
    bool fed = job->slots && recorder->plan->base.bindings.feed;
    recorder->work.fixed = (struct bounds){fed ? 0 : work * share_used, work};
}

static void dispatch_rows(struct recorder *recorder, struct product_job job,
                          struct encoding encoding, int norms) {
    int pairs = DIVIDE_UP((int)job.outputs, job.up ? BAND_ROWS : 2 * BAND_ROWS);
    int together = job.slots || job.rows == 1 ? 1 : ROWS_TOGETHER;
    // A router of many rows has enough workgroups as it is.
    int slices = has_few_rows(recorder)
                     ? choose_slices((int)job.blocks, pairs * (int)MAX(job.used, 1))
                     : 2 * ROWS_TOGETHER;
    struct kernel kernel = matrix_kernel(recorder, SHADER_PRODUCT_ROWS, encoding);
    int groups = DIVIDE_UP(pairs * slices * BAND_ROWS, PRODUCT_THREADS);
    bool subnormals = recorder->plan->owner->device.slow_conversions &&
                      shader_packing(encoding).codes == CODES_INTEGER;
    const uint32_t own[] = {(uint32_t)together, (uint32_t)slices, subnormals, (uint32_t)norms,
                            BLOCK_COLUMNS * (norms ? job.blocks : 1)};
    memcpy(kernel.constants, own, sizeof own);
    estimate_product(recorder, &job, 2 * PRODUCT_THREADS / slices, WORK_OF_BYTE, 1);
    DISPATCH(recorder, kernel, job, DIVIDE_UP((int)job.rows, together), groups, 1);
}

static void dispatch_product(struct recorder *recorder, const struct product *product, int first) {
    static const enum shader shaders[] = {[PRODUCT_FLOATS] = SHADER_PRODUCT_FLOATS,
                                          [PRODUCT_DOTS] = SHADER_PRODUCT_DOTS,
                                          [PRODUCT_MATRICES] = SHADER_PRODUCT_MATRICES};
    static const double costs[] = {
        [PRODUCT_FLOATS] = 1, [PRODUCT_DOTS] = WORK_OF_DOTS, [PRODUCT_MATRICES] = WORK_OF_MATRICES};
    struct product_job job = product->job;
    job.source = recorder_reads(recorder, product->source.data);
    job.source_scales = recorder_reads(recorder, product->source.scales);
    job.result = recorder_writes(recorder, product->result);
    job.multiplier += recorder_reads(recorder, product->multiplier);
    job.addend = recorder_reads(recorder, product->addend);
    job.slots = recorder_reads(recorder, product->slots);
    job.choices = recorder_reads(recorder, product->choices);
    job.norm_addend = recorder_reads(recorder, product->norm_addend);
    place *by_column[] = {&job.result, &job.bias, &job.up_bias, &job.multiplier, &job.addend};
    for (size_t i = 0; i < COUNT_OF(by_column); i++)
        *by_column[i] += *by_column[i] ? sizeof(float) * first : 0;
    // A router has too few outputs to fill a GPU with tiles.
    if (has_few_rows(recorder) || recorder_op(recorder)->kind == OP_ROUTE) {
        dispatch_rows(recorder, job, product->encoding, product->norm_count);
        return;
    }
    const struct shader_device *device = &recorder->plan->owner->device;
    struct kernel kernel =
        matrix_kernel(recorder, shaders[product->source.kind], product->encoding);
    int across = DIVIDE_UP((int)job.outputs, job.up ? TILE_OUTPUTS / 2 : TILE_OUTPUTS);
    if (product->source.kind == PRODUCT_MATRICES) {
        kernel.constants[0] = device->subgroup;
        memcpy(&kernel.constants[1], device->matrix_shape, sizeof device->matrix_shape);
    }
    if (product->tile_count)
        job.choices = recorder_reads(recorder, product->tiles);
    int fewest_tiles = DIVIDE_UP((int)job.rows, TILE_ROWS);
    int tiles = product->tile_count ? product->tile_count : fewest_tiles;
    estimate_product(recorder, &job, TILE_OUTPUTS, TILE_ROWS * costs[product->source.kind],
                     (double)fewest_tiles / tiles);
    DISPATCH(recorder, kernel, job, tiles, across, 1);
}

// `up` is NONE, or has the same encoding. Takes a dispatch for each buffer that they lie in.
static void multiply(struct recorder *recorder, struct product product, int index, int up) {
    const struct matrix *matrix = &recorder->plan->base.program->matrices[index];
    product.encoding = matrix->encoding;
    product.job.rows = (uint32_t)product.source.rows;
    product.job.rows_per_source = 1;
    product.job.blocks = (uint32_t)blocks_of(matrix);
    product.job.result_width = (uint32_t)matrix->source.rows;
    for (int first = 0; first < matrix->source.rows; first += (int)product.job.outputs) {
        struct matrix_part part = find_part(recorder, index, first);
        struct matrix_part up_part =
            up == NONE ? (struct matrix_part){0, part.rows} : find_part(recorder, up, first);
        product.job.matrix = part.address;
        product.job.up = up_part.address;
        product.job.outputs = (uint32_t)MIN(part.rows, up_part.rows);
        dispatch_product(recorder, &product, first);
    }
}

// Consecutive products of one value, such as Q, K and V, share its rounded copy.
static struct operand prepare_value(struct recorder *recorder, int value, int index) {
    const struct matrix *matrix = &recorder->plan->base.program->matrices[index];
    enum product_kind kind = kind_for(recorder, matrix);
    if (recorder->narrowed_value != value || recorder->narrowed.kind != kind) {
        recorder->narrowed_value = value;
        recorder->narrowed = prepare(recorder, AREA_NARROWED, recorder_value(recorder, value),
                                     recorder_rows(recorder), matrix->source.columns, kind);
    }
    return recorder->narrowed;
}

// The norm of whole rows that wrote `value`, if what it read is still there; otherwise NULL.
static const struct op *recent_norm(const struct recorder *recorder, int value) {
    const struct program *program = recorder->plan->base.program;
    for (int i = recorder->op - 1; i >= 0 && recorder->op - i < FEW_ROWS_SLACK; i--) {
        const struct op *op = &program->ops[i];
        if (op->out == value)
            return op->kind == OP_NORM && op->norm.span == recorder_width(recorder, value) ? op
                                                                                           : NULL;
    }
    return NULL;
}

// In a step of one row, lets a product repeat the one or two norms that lead to its input, so that
// it runs beside their dispatch and not after it. False if it must read the input itself.
static bool repeat_norms(struct recorder *recorder, struct product *product, int value, int index) {
    const struct tensor *matrix = &recorder->plan->base.program->matrices[index].source;
    const struct op *first = recent_norm(recorder, value), *second = NULL;
    if (!first || recorder->shape.base.rows[ROWS_ALL] > 1 || matrix->columns % BLOCK_COLUMNS ||
        matrix->columns > REPEATED_NORM_COLUMNS || matrix->rows > REPEATED_NORM_OUTPUTS)
        return false;
    const struct op *earlier = recent_norm(recorder, first->in);
    if (earlier && first->norm.addend == NONE) {
        second = first;
        first = earlier;
    }
    // The product would still wait for the dispatch of a longer chain.
    if (first > recorder->plan->base.program->ops && first - 1 == recent_norm(recorder, first->in))
        return false;
    product->job.norms[product->norm_count++] = recorder_norm_factors(recorder, first);
    if (second)
        product->job.norms[product->norm_count++] = recorder_norm_factors(recorder, second);
    product->norm_addend = recorder_value(recorder, first->norm.addend);
    product->source = (struct operand){.data = recorder_value(recorder, first->in), .rows = 1};
    return true;
}

void record_linear(struct recorder *recorder, const struct op *op) {
    const struct op_linear *linear = &op->linear;
    const struct matrix *matrices = recorder->plan->base.program->matrices;
    struct product product = {.job = {.bias = recorder_constant(recorder, linear->bias),
                                      .up_bias = recorder_constant(recorder, linear->up_bias),
                                      .activation = linear->activation},
                              .result = recorder_value(recorder, op->out),
                              .addend = recorder_value(recorder, linear->addend)};
    int up = linear->up;
    if (up != NONE && !encoding_equal(matrices[up].encoding, matrices[linear->matrix].encoding)) {
        product.multiplier = recorder_temporary(recorder, AREA_WORK, product.result.size);
        product.job.multiplier_width = (uint32_t)recorder_width(recorder, op->out);
        multiply(recorder,
                 (struct product){.job.bias = product.job.up_bias,
                                  .source = prepare_value(recorder, op->in, up),
                                  .result = product.multiplier},
                 up, NONE);
        up = NONE;
    } else if (linear->multiplier != NONE) {
        product.multiplier = recorder_value(recorder, linear->multiplier);
        product.job.multiplier = sizeof(float) * linear->multiplier_column;
        product.job.multiplier_width = (uint32_t)recorder_width(recorder, linear->multiplier);
    }
    if (!repeat_norms(recorder, &product, op->in, linear->matrix))
        product.source = prepare_value(recorder, op->in, linear->matrix);
    multiply(recorder, product, linear->matrix, up);
}

void record_route(struct recorder *recorder, const struct op *op) {
    const struct op_route *route = &op->route;
    const struct tensor *router = &recorder->plan->base.program->matrices[route->matrix].source;
    int rows = recorder_rows(recorder);
    struct product product = {0};
    if (!repeat_norms(recorder, &product, op->in, route->matrix))
        product.source = prepare(recorder, AREA_ROUTER, recorder_value(recorder, op->in), rows,
                                 router->columns, PRODUCT_FLOATS);
    product.result = recorder_temporary(recorder, AREA_ROUTER, sizeof(float) * rows * router->rows);
    product.job.bias = recorder_constant(recorder, route->bias);
    multiply(recorder, product, route->matrix, NONE);
    struct choose_job job = {.scores = recorder_reads(recorder, product.result),
                             .result = recorder_out(recorder, op->out),
                             .expert_scales = recorder_constant(recorder, route->expert_scales),
                             .used = (uint32_t)route->used,
                             .normalise = route->normalise,
                             .choice_bias = recorder_constant(recorder, route->choice_bias),
                             .groups_used = (uint32_t)route->groups_used};
    struct kernel kernel = {
        SHADER_CHOOSE,
        {(uint32_t)router->rows, (uint32_t)route->groups, route->scoring == SCORING_SIGMOID}};
    DISPATCH(recorder, kernel, job, rows, 1, 1);
    if (!recorder->plan->base.bindings.feed)
        return;
    record_copy(recorder,
                (struct copy_job){
                    .from = recorder_address(recorder, recorder_in(recorder, op->out)),
                    .to = recorder_host_address(recorder, recorder->plan->base.layout.host_route),
                    .from_width = 2 * job.used,
                    .to_width = 2 * job.used},
                rows);
}

static const struct expert_set *set_of(const struct recorder *recorder) {
    return &recorder->plan->base.program->expert_sets[recorder_op(recorder)->experts.set];
}

static int used_by(const struct recorder *recorder) {
    return recorder_width(recorder, recorder_op(recorder)->experts.route) / 2;
}

static struct region slot_table(const struct recorder *recorder) {
    const struct gpu_plan *plan = &recorder->plan->base;
    return (struct region){gpu_slot_table(plan, recorder_op(recorder)->experts.set),
                           gpu_slot_table_size(plan)};
}

// For many rows: sorts the choices by expert, into the tiles of a grouped GEMM. They are a
// route before, and a list after.
static void sort_choices(struct recorder *recorder, struct moe *moe, int used, int experts) {
    int rows = recorder_rows(recorder);
    struct region route = moe->choices;
    moe->tile_count = rows * used / TILE_ROWS + MIN(experts, rows * used);
    moe->tiles =
        recorder_temporary(recorder, AREA_WORK, sizeof(struct expert_tile) * moe->tile_count);
    moe->choices = recorder_temporary(recorder, AREA_WORK, sizeof(uint32_t) * rows * used);
    struct sort_job job = {.route = recorder_reads(recorder, route),
                           .tiles = recorder_writes(recorder, moe->tiles),
                           .choices = recorder_writes(recorder, moe->choices),
                           .rows = (uint32_t)rows,
                           .used = (uint32_t)used,
                           .experts = (uint32_t)experts,
                           .tile_count = (uint32_t)moe->tile_count};
    DISPATCH(recorder, plain_kernel(SHADER_SORT), job, 1, 1, 1);
}

// A grouped GEMM, as for experts: each head of each row is a row, and chooses its head's matrix.
void record_head_linear(struct recorder *recorder, const struct op *op) {
    const struct op_head_linear *linear = &op->head_linear;
    const struct matrix *matrix = &recorder->plan->base.program->matrices[linear->matrix];
    int heads = linear->heads, choices = recorder_rows(recorder) * heads;
    int columns = matrix->source.columns, outputs = matrix->source.rows / heads;
    struct matrix_part part = find_part(recorder, linear->matrix, 0);
    if (part.rows < matrix->source.rows)
        recorder_check(
            recorder,
            FAIL(recorder->error, STATUS_UNSUPPORTED,
                 "the matrix of '%s' is too large for this GPU's buffers; use `device=cpu`",
                 op->label));
    struct moe moe = {.choices =
                          recorder_temporary(recorder, AREA_WORK, 2 * sizeof(float) * choices)};
    struct product product = {
        .job = {.result_width = (uint32_t)(outputs + linear->passed),
                .rows = (uint32_t)choices,
                .outputs = (uint32_t)outputs,
                .blocks = (uint32_t)blocks_of(matrix),
                .used = (uint32_t)heads,
                .rows_per_source = 1},
        .encoding = matrix->encoding,
        .result = recorder_value(recorder, op->out),
        .slots = recorder_temporary(recorder, AREA_WORK, sizeof(uint64_t) * heads)};
    struct route_heads_job job = {
        .matrix = part.address,
        .source = recorder_in(recorder, op->in),
        .result = recorder_out(recorder, op->out),
        .route = recorder_writes(recorder, moe.choices),
        .slots = recorder_writes(recorder, product.slots),
        .heads = (uint32_t)heads,
        .head_bytes =
            (uint32_t)(shader_band_size(matrix->encoding, columns) * (size_t)(outputs / BAND_ROWS)),
        .columns = (uint32_t)columns,
        .outputs = (uint32_t)outputs,
        .passed = (uint32_t)linear->passed};
    DISPATCH(recorder, plain_kernel(SHADER_ROUTE_HEADS), job, recorder_rows(recorder), 1, 1);
    if (!has_few_rows(recorder))
        sort_choices(recorder, &moe, heads, heads);
    product.choices = moe.choices;
    product.tiles = moe.tiles;
    product.tile_count = moe.tile_count;
    struct region source = recorder_value(recorder, op->in);
    if (linear->passed)
        source = fit_rows(recorder, AREA_WORK, source, choices, columns + linear->passed, columns);
    product.source =
        prepare(recorder, AREA_WORK, source, choices, columns, kind_for(recorder, matrix));
    dispatch_product(recorder, &product, 0);
}

struct moe record_moe_start(struct recorder *recorder, int index) {
    recorder_begin_op(recorder, index);
    const struct op *op = recorder_op(recorder);
    const struct matrix *parts = set_of(recorder)->experts[0];
    const struct tensor *gate = &parts[EXPERT_GATE].source;
    size_t choices = (size_t)recorder_rows(recorder) * (size_t)used_by(recorder);
    struct moe moe = {.choices = recorder_value(recorder, op->experts.route)};
    if (!has_few_rows(recorder))
        sort_choices(recorder, &moe, used_by(recorder), set_of(recorder)->count);
    enum product_kind kind =
        MIN(kind_for(recorder, &parts[EXPERT_GATE]), kind_for(recorder, &parts[EXPERT_UP]));
    moe.source = prepare(recorder, AREA_WORK, recorder_value(recorder, op->in),
                         recorder_rows(recorder), gate->columns, kind);
    moe.inner = recorder_temporary(recorder, AREA_WORK, sizeof(float) * choices * gate->rows);
    moe.expert_outputs =
        recorder_temporary(recorder, AREA_WORK, sizeof(float) * choices * gate->columns);
    moe.work_used = recorder->areas[AREA_WORK].used;
    return moe;
}

// `product` has its source and its result.
static void multiply_experts(struct recorder *recorder, const struct moe *moe,
                             struct product product, enum expert_part part) {
    const struct plan *plan = recorder->plan;
    const struct expert_set *set = set_of(recorder);
    const struct matrix *matrix = &set->experts[0][part];
    product.encoding = matrix->encoding;
    product.slots = slot_table(recorder);
    product.choices = moe->choices;
    product.tiles = moe->tiles;
    product.tile_count = moe->tile_count;
    product.job.matrix = backend_expert_offset(&plan->owner->backend, set, part);
    const struct op_experts *experts = &recorder_op(recorder)->experts;
    const int biases[] = {experts->gate_bias, experts->up_bias, experts->down_bias};
    product.job.bias = recorder_constant(recorder, biases[part]);
    product.job.up_bias = product.job.up ? recorder_constant(recorder, experts->up_bias) : 0;
    product.job.used = (uint32_t)used_by(recorder);
    product.job.rows = (uint32_t)recorder_rows(recorder) * product.job.used;
    product.job.rows_per_source = part == EXPERT_DOWN ? 1 : product.job.used;
    product.job.blocks = (uint32_t)blocks_of(matrix);
    product.job.outputs = product.job.result_width = (uint32_t)matrix->source.rows;
    dispatch_product(recorder, &product, 0);
}

void record_moe_wave(struct recorder *recorder, const struct moe *moe) {
    const struct expert_set *set = set_of(recorder);
    const struct matrix *parts = set->experts[0];
    int inner = parts[EXPERT_GATE].source.rows;
    recorder->areas[AREA_WORK].used = moe->work_used;
    if (recorder->plan->base.bindings.feed)
        record_copy_from_host(recorder, recorder->plan->offsets.host_wave, slot_table(recorder), 1);
    struct product gate = {.job.activation = recorder_op(recorder)->experts.activation,
                           .source = moe->source,
                           .result = moe->inner};
    if (encoding_equal(parts[EXPERT_GATE].encoding, parts[EXPERT_UP].encoding)) {
        if (expert_set_is_gated(set))
            gate.job.up = backend_expert_offset(&recorder->plan->owner->backend, set, EXPERT_UP);
    } else {
        gate.multiplier = recorder_temporary(recorder, AREA_WORK, moe->inner.size);
        gate.job.multiplier_width = (uint32_t)inner;
        multiply_experts(recorder, moe,
                         (struct product){.source = moe->source, .result = gate.multiplier},
                         EXPERT_UP);
    }
    multiply_experts(recorder, moe, gate, EXPERT_GATE);
    struct product down = {.source = prepare(recorder, AREA_WORK, moe->inner,
                                             recorder_rows(recorder) * used_by(recorder), inner,
                                             kind_for(recorder, &parts[EXPERT_DOWN])),
                           .result = moe->expert_outputs};
    multiply_experts(recorder, moe, down, EXPERT_DOWN);
}

void record_moe_end(struct recorder *recorder, const struct moe *moe) {
    const struct op *op = recorder_op(recorder);
    struct mix_job job = {.route = recorder_in(recorder, op->experts.route),
                          .expert_outputs = recorder_reads(recorder, moe->expert_outputs),
                          .addend = recorder_in(recorder, op->experts.addend),
                          .result = recorder_out(recorder, op->out),
                          .used = (uint32_t)used_by(recorder),
                          .width = (uint32_t)recorder_width(recorder, op->out)};
    DISPATCH(recorder, plain_kernel(SHADER_MIX), job, DIVIDE_UP((int)job.width, COLUMN_THREADS),
             recorder_rows(recorder), 1);
}

// The ops that multiply by matrices: linear layers, the router and the experts.
#include "backends/cuda/record.h"

#include "backends/cuda/feeding.h"
#include "backends/cuda/kernels/product_integer.h"
#include "backends/cuda/miss_handler.h"
#include "backends/cuda/pack.h"
#include "base/numbers.h"

#include <assert.h>
#include <string.h>

enum kernel { KERNEL_GEMV, KERNEL_BATCH, KERNEL_NARROW, KERNEL_WIDE, KERNEL_INT8, KERNEL_INTEGER };

// A product that is being put together. Only the GEMV uses more than `job.product`.
struct product {
    enum kernel kernel;
    struct gemv_job job;
    struct format up_format;
    const float *floats; // the input of the int8 kernel, if there is no operand
    int columns;
    int skipped_rows; // of a tiled operand
};

static bool reads_tiled(enum kernel kernel) {
    return kernel == KERNEL_NARROW || kernel == KERNEL_WIDE;
}

static bool is_quantised(const struct matrix *matrix) {
    return encoding_layout(matrix->encoding).bits;
}

// `rounds` is whether the input may be rounded to int8, which also needs quantised weights. In a
// `grouped` product, rows have different matrices.
static enum kernel choose_kernel(const struct recorder *recorder, int columns, bool rounds,
                                 bool grouped) {
    if (recorder->rows == 1 &&
        cuda_gemv_fits(recorder->launcher->gpu, cuda_padded(columns) / TILE_COLUMNS))
        return KERNEL_GEMV;
    if (recorder->rows > 1 && recorder->rows <= GEMV_ROWS && !grouped)
        return KERNEL_GEMV;
    if (recorder_tiled(recorder, recorder->rows))
        return recorder->rows <= NARROW_ROWS ? KERNEL_NARROW : KERNEL_WIDE;
    return rounds && recorder->rows > FEW_ROWS ? KERNEL_INT8 : KERNEL_BATCH;
}

// Of the narrow kernel's patches.
static int patch_rows(int rows) {
    return gpu_bucket(rows, 8, 64);
}

static bool same_format(struct format a, struct format b) {
    // It has no padding, and equal floats in it have equal bits.
    return memcmp(&a, &b, sizeof a) == 0; // NOLINT(bugprone-suspicious-memory-comparison)
}

static struct product start_product(const struct recorder *recorder, enum kernel kernel,
                                    const struct matrix *matrix, int rows) {
    struct format format = cuda_format(recorder->launcher->gpu, matrix->encoding);
    return (struct product){
        .kernel = kernel,
        .job.product = {.format = format,
                        .rows = rows,
                        .tiles = cuda_padded(matrix->source.columns) / TILE_COLUMNS},
        .job.rows = recorder->rows,
        .up_format = format,
        .columns = matrix->source.columns};
}

static struct product_part *add_part(struct product *product, const struct matrix *matrix,
                                     uintptr_t weights) {
    struct product_part *part = product->job.product.parts;
    while (part->strips)
        part++;
    assert(part < product->job.product.parts + PART_LIMIT);
    *part = (struct product_part){.weights = weights,
                                  .width = matrix->source.rows,
                                  .strips = cuda_padded(matrix->source.rows) / TILE_ROWS};
    product->job.product.strips += part->strips;
    return part;
}

static struct product_part *add_up(const struct recorder *recorder, struct product *product,
                                   const struct matrix *matrix, uintptr_t weights) {
    product->job.product.gated = true;
    product->up_format = cuda_format(recorder->launcher->gpu, matrix->encoding);
    return add_part(product, matrix, weights);
}

static uintptr_t matrix_address(const struct recorder *recorder, int matrix) {
    void *const *matrices = recorder->plan->base.bindings.matrices;
    return matrices ? (uintptr_t)matrices[matrix] : 0;
}

// Sends a part's result to temporary memory, in rows of whole tiles.
static float *temporary_sums(struct recorder *recorder, struct product_part *part, int rows) {
    part->width = part->strips * TILE_ROWS;
    part->out = recorder_reserve(recorder, sizeof(float) * rows * part->width);
    return part->out;
}

static void launch_int8(struct recorder *recorder, const struct product *product, int slices) {
    const struct product_job *job = &product->job.product;
    struct quantise_job input = {
        .operand = job->in,
        .floats = product->floats,
        .sources = job->sources,
        .out = recorder_reserve(recorder, cuda_int8_size(job->rows, job->tiles)),
        .rows = job->rows,
        .width = product->columns,
        .group_shift = cuda_int8_group_shift(&job->format),
        .sums = job->format.has_offsets};
    cuda_launch_quantise(recorder->launcher, &input);
    cuda_launch_int8(recorder->launcher, &(struct int8_job){*job, input.out, slices});
}

static void launch_kernel(struct recorder *recorder, struct product product, int slices) {
    struct product_job *job = &product.job.product;
    job->strip_stride = job->format.terms * strip_bytes(&job->format, job->tiles);
    // A step's dense products share one kernel, since another would be cold in the instruction
    // cache.
    if (product.kernel == KERNEL_NARROW && !job->slots)
        job->group_rows = patch_rows(recorder->rows);
    if (product.kernel == KERNEL_GEMV)
        cuda_launch_gemv(recorder->launcher, &product.job);
    else if (product.kernel == KERNEL_BATCH)
        cuda_launch_batch(recorder->launcher, job);
    else if (product.kernel == KERNEL_INTEGER)
        cuda_launch_integer(recorder->launcher, &product.job);
    else if (product.kernel == KERNEL_NARROW)
        cuda_launch_narrow(recorder->launcher, job, product.skipped_rows);
    else if (product.kernel == KERNEL_WIDE)
        cuda_launch_wide(
            recorder->launcher, job,
            cuda_address(recorder->plan->device, recorder->plan->offsets.patch_counter));
    else
        launch_int8(recorder, &product, slices);
}

// Whether the kernel can write the result itself, with no finish kernel.
static bool has_epilogue(enum kernel kernel, const struct product_job *job) {
    const struct product_part *part = job->parts;
    if (kernel == KERNEL_GEMV || kernel == KERNEL_NARROW)
        return kernel == KERNEL_GEMV || part->width % 2 == 0;
    if (job->gated)
        return !part->out && !job->addend;
    return !part->operand && part->width % 2 == 0 && job->activation == ACTIVATE_NONE &&
           !job->multiplier;
}

// Multiplies `count` parts from `first` on into plain sums, and leaves the epilogue to `finish`.
static void launch_sums(struct recorder *recorder, struct product plain, int first, int count,
                        struct finish_job *finish) {
    struct product_job *job = &plain.job.product;
    job->format = first ? plain.up_format : job->format;
    job->multiplier = job->addend = NULL;
    job->activation = ACTIVATE_NONE;
    job->gated = false;
    job->sliced = finish->slices > 1;
    job->strips = 0;
    memset(job->parts, 0, sizeof job->parts);
    for (int i = 0; i < count; i++) {
        job->parts[i].weights = finish->product.parts[first + i].weights;
        job->strips += job->parts[i].strips = finish->product.parts[first + i].strips;
        finish->sums[first + i] =
            temporary_sums(recorder, &job->parts[i], finish->slices * job->rows);
    }
    launch_kernel(recorder, plain, finish->slices);
}

// One kernel if it can do everything. Otherwise plain sums and then a finish kernel: for split-K
// without clusters, a gate and an up in different formats, or an uncommon epilogue.
static void launch_product(struct recorder *recorder, const struct product *product) {
    const struct product_job *job = &product->job.product;
    bool mixed = !same_format(job->format, product->up_format);
    struct finish_job finish = {.product = *job,
                                .route = product->job.route,
                                .slices = 1,
                                .tiled = reads_tiled(product->kernel)};
    if (product->kernel == KERNEL_BATCH && recorder->rows <= FEW_ROWS)
        finish.slices = cuda_batch_slices(recorder->launcher->gpu, job);
    if (product->kernel == KERNEL_INT8) {
        finish.slices = cuda_int8_slices(recorder->launcher->gpu, job);
        // A step with fewer rows than a dry run may be sliced where that one is not.
        if (recorder->launcher->dry_run && !job->groups && job->tiles >= 16)
            recorder_reserve(recorder, cuda_int8_sums_limit(recorder->launcher->gpu));
    }
    if (product->kernel == KERNEL_BATCH && !mixed && finish.slices > 1 &&
        job->parts->width % 2 == 0 && cuda_batch_clusters(recorder->launcher->gpu, job)) {
        finish.product.sliced = finish.product.clustered = true;
        launch_kernel(recorder, (struct product){KERNEL_BATCH, .job.product = finish.product}, 1);
        return;
    }
    if (!mixed && finish.slices == 1 && has_epilogue(product->kernel, job)) {
        launch_kernel(recorder, *product, 1);
        return;
    }
    launch_sums(recorder, *product, 0, mixed ? 1 : PART_LIMIT, &finish);
    if (mixed)
        launch_sums(recorder, *product, 1, 1, &finish);
    cuda_launch_finish(recorder->launcher, &finish);
}

// Rounds the op's input to a temporary operand, unless the kernel rounds floats itself. `job` has
// its rows, and how to find them.
static const uint16_t *convert_input(struct recorder *recorder, const struct op *op,
                                     struct product *product, struct convert_job job) {
    job.in = product->floats = recorder_floats(recorder, op->in);
    if (product->kernel == KERNEL_INT8)
        return NULL;
    job.width = recorder->program->values[op->in].width;
    job.operand = recorder_reserve(recorder, cuda_operand_size(job.rows, job.width));
    job.tiled = reads_tiled(product->kernel);
    cuda_launch_convert(recorder->launcher, &job);
    return job.operand;
}

// Returns whether the deferred work was fused into the product. If not, it is launched.
static bool fuse_or_flush(struct recorder *recorder, struct product *product, int ops) {
    if (product->kernel == KERNEL_GEMV && recorder->rows == 1 &&
        recorder_fuse(recorder, recorder->op + ops - 1, &product->job))
        return true;
    recorder_flush(recorder);
    return false;
}

// Whether `op` can share a launch with `first`, as the products for Q, K and V do.
static bool can_share_launch(const struct recorder *recorder, const struct op *first,
                             const struct op *op) {
    const struct program *program = recorder->program;
    const struct op_linear *linear = &op->linear;
    return op < program->ops + program->op_count && op->kind == OP_LINEAR && op->in == first->in &&
           linear->activation == ACTIVATION_NONE && linear->up == NONE &&
           linear->multiplier == NONE && linear->addend == NONE &&
           !recorder_operand(recorder, op->out) && program->values[op->out].width % 2 == 0 &&
           same_format(
               cuda_format(recorder->launcher->gpu, program->matrices[linear->matrix].encoding),
               cuda_format(recorder->launcher->gpu,
                           program->matrices[first->linear.matrix].encoding));
}

int cuda_record_linear(struct recorder *recorder, const struct op *op) {
    const struct op_linear *linear = &op->linear;
    const struct matrix *matrices = recorder->program->matrices,
                        *matrix = &matrices[linear->matrix];
    bool rounds =
        is_quantised(matrix) && (linear->up == NONE || is_quantised(&matrices[linear->up]));
    struct product product =
        start_product(recorder, choose_kernel(recorder, matrix->source.columns, rounds, false),
                      matrix, recorder->rows);
    struct product_job *job = &product.job.product;
    int count = 1;
    while (count < PART_LIMIT && can_share_launch(recorder, op, op) &&
           can_share_launch(recorder, op, op + count))
        count++;
    for (int i = 0; i < count; i++) {
        int index = op[i].linear.matrix;
        struct product_part *part =
            add_part(&product, &matrices[index], matrix_address(recorder, index));
        part->bias = recorder_vector(recorder, op[i].linear.bias);
        part->out = recorder_floats(recorder, op[i].out);
        part->operand = recorder_operand(recorder, op[i].out);
    }
    if (linear->up != NONE)
        add_up(recorder, &product, &matrices[linear->up], matrix_address(recorder, linear->up))
            ->bias = recorder_vector(recorder, linear->up_bias);
    job->activation = linear->activation;
    job->addend = recorder_floats(recorder, linear->addend);
    if (linear->multiplier != NONE) {
        job->multiplier = recorder_floats(recorder, linear->multiplier) + linear->multiplier_column;
        job->multiplier_stride = recorder->program->values[linear->multiplier].width;
    }
    if (!fuse_or_flush(recorder, &product, count)) {
        job->in = recorder_operand(recorder, op->in);
        if (!job->in)
            job->in =
                convert_input(recorder, op, &product, (struct convert_job){.rows = job->rows});
    }
    if (product.kernel == KERNEL_GEMV)
        product.job.prefetch = recorder_prefetch(recorder, op + count);
    launch_product(recorder, &product);
    return count;
}

// Whether experts come in waves.
static bool is_fed(const struct recorder *recorder) {
    return recorder->plan->feeding && !recorder->launcher->dry_run &&
           !miss_handler_serves(recorder->plan, recorder->shape);
}

// With this fence after one row's router, kernels after the next may read what it wrote, and
// prefetch their experts before their PDL wait.
static void end_route(struct recorder *recorder) {
    recorder->launcher->fence = recorder->rows == 1;
    recorder->route_launch = recorder->launcher->count;
}

static void launch_choice(struct recorder *recorder) {
    cuda_launch_choose(recorder->launcher, &recorder->choose);
    recorder->choose = (struct choose_job){0};
    end_route(recorder);
}

// Whether the next op to route or to run experts runs those of this route.
static bool experts_follow(const struct recorder *recorder, const struct op *route) {
    const struct op *op = route + 1, *end = recorder->program->ops + recorder->program->op_count;
    while (op < end && op->kind != OP_ROUTE && op->kind != OP_EXPERTS)
        op++;
    return op < end && op->kind == OP_EXPERTS && op->experts.route == route->out;
}

// Routing is sensitive to rounding, so each row is multiplied as two bf16 terms: its rounded value,
// and the rounding error.
int cuda_record_route(struct recorder *recorder, const struct op *op) {
    const struct matrix *matrix = &recorder->program->matrices[op->route.matrix];
    int rows = 2 * recorder->rows;
    struct product product = start_product(
        recorder, choose_kernel(recorder, matrix->source.columns, false, false), matrix, rows);
    struct product_part *part =
        add_part(&product, matrix, matrix_address(recorder, op->route.matrix));
    // The two terms of float32 weights are multiplied too, as further rows of the matrix.
    int terms = product.up_format.terms;
    product.job.product.strips = part->strips *= terms;
    product.job.product.format.terms = product.up_format.terms = 1;
    product.job.split = true;
    if (reads_tiled(product.kernel))
        product.job.product.in = recorder_wide_input(recorder, true);
    else if (!fuse_or_flush(recorder, &product, 1))
        product.job.product.in = convert_input(recorder, op, &product,
                                               (struct convert_job){.rows = rows, .split = true});
    struct choose_job choose = {.scores = temporary_sums(recorder, part, rows),
                                .expert_scales = recorder_vector(recorder, op->route.expert_scales),
                                .bias = recorder_vector(recorder, op->route.bias),
                                .choice_bias = recorder_vector(recorder, op->route.choice_bias),
                                .route = recorder_floats(recorder, op->out),
                                .rows = recorder->rows,
                                .stride = part->strips * TILE_ROWS,
                                .terms = terms,
                                .experts = matrix->source.rows,
                                .used = op->route.used,
                                .groups = op->route.groups,
                                .groups_used = op->route.groups_used,
                                .normalise = op->route.normalise,
                                .sigmoid = op->route.scoring == SCORING_SIGMOID};
    // One row's choice is deferred, to be made in each of its experts' kernels.
    bool defers = recorder->rows == 1 && cuda_warp_chooses(&choose) && !is_fed(recorder) &&
                  experts_follow(recorder, op);
    if (defers)
        choose.scores = part->out =
            cuda_address(recorder->plan->device, recorder->plan->offsets.scores);
    launch_product(recorder, &product);
    recorder->choose = choose;
    if (defers)
        end_route(recorder);
    else
        launch_choice(recorder);
    if (is_fed(recorder))
        feeding_send_route(recorder, op);
    return 1;
}

void cuda_record_scores(struct recorder *recorder, const struct op_route *route, int in,
                        const struct op_norm *norm, float *scores) {
    const struct matrix *matrix = &recorder->program->matrices[route->matrix];
    struct product product = start_product(recorder, KERNEL_GEMV, matrix, 1);
    struct product_part *part = add_part(&product, matrix, matrix_address(recorder, route->matrix));
    part->bias = recorder_vector(recorder, route->bias);
    part->out = scores;
    product.job.chain =
        (struct chain_job){.steps = {{.in = recorder_floats(recorder, in),
                                      .weight = recorder_vector(recorder, norm->weight),
                                      .epsilon = norm->epsilon,
                                      .scale = norm->scale}},
                           .count = 1,
                           .rows = 1,
                           .width = norm->span};
    launch_product(recorder, &product);
}

// `usual` is how many rows a matrix has, but for the few that have far more than the mean.
static int choose_group_rows(const struct recorder *recorder, enum kernel kernel, int usual) {
    if (kernel == KERNEL_NARROW)
        return patch_rows(usual);
    if (kernel == KERNEL_BATCH)
        return recorder_repeats(recorder) ? 8 : 32;
    return kernel == KERNEL_GEMV ? 1 : WIDE_ROWS;
}

int cuda_record_head_linear(struct recorder *recorder, const struct op *op) {
    struct matrix head = recorder->program->matrices[op->head_linear.matrix];
    int heads = op->head_linear.heads, columns = head.source.columns;
    head.source.rows /= heads;
    enum kernel kernel = choose_kernel(recorder, columns, false, true);
    int group_rows = choose_group_rows(recorder, kernel, recorder->rows);
    int head_rows = ROUND_UP(recorder->rows, group_rows), rows = heads * head_rows;
    struct product product = start_product(recorder, kernel, &head, rows);
    struct product_job *job = &product.job.product;
    struct product_part *part = add_part(&product, &head, 0);
    void *const *matrices = recorder->plan->base.bindings.matrices; // NULL in a dry run
    recorder_flush(recorder);
    struct heads_job sort = {.in = recorder_floats(recorder, op->in),
                             .out = recorder_floats(recorder, op->out),
                             .weights = matrices ? matrices[op->head_linear.matrix] : NULL,
                             .head_bytes = (size_t)part->strips * job->format.terms *
                                           strip_bytes(&job->format, job->tiles),
                             .rows = recorder->rows,
                             .heads = heads,
                             .head_rows = head_rows,
                             .group_rows = group_rows,
                             .columns = columns,
                             .outputs = head.source.rows,
                             .passed = op->head_linear.passed,
                             .tiled = reads_tiled(kernel)};
    sort.results = temporary_sums(recorder, part, rows);
    job->in = sort.operand = recorder_reserve(recorder, cuda_operand_size(rows, columns));
    job->slots = sort.slots = recorder_reserve(recorder, sizeof *sort.slots * heads);
    sort.groups = recorder_reserve(recorder, sizeof *sort.groups * (1 + rows / group_rows));
    product.job.route = sort.route = recorder_reserve(recorder, sizeof *sort.route * heads);
    job->groups = kernel == KERNEL_GEMV ? NULL : sort.groups;
    job->group_rows = group_rows;
    cuda_launch_spread(recorder->launcher, &sort);
    launch_product(recorder, &product);
    cuda_launch_collect(recorder->launcher, &sort);
    return 1;
}

// Sorts the choices by expert for a grouped GEMM, padding each group. Returns the row of each.
static const int32_t *group_choices(struct recorder *recorder, const struct op *op, int used,
                                    struct product *product) {
    struct product_job *job = &product->job.product;
    int experts = recorder->program->expert_sets[op->experts.set].count;
    int choices = recorder->rows * used;
    job->group_rows =
        choose_group_rows(recorder, product->kernel, MIN(2 * choices / experts, recorder->rows));
    int groups = MIN(choices, experts + choices / job->group_rows);
    job->rows = groups * job->group_rows;
    struct group_job sort = {.route = recorder_floats(recorder, op->experts.route),
                             .rows = recorder->rows,
                             .used = used,
                             .experts = experts,
                             .group_rows = job->group_rows,
                             .capacity = job->rows};
    job->groups = sort.groups = recorder_reserve(recorder, sizeof(int32_t) * (1 + groups));
    job->sources = sort.sources = recorder_reserve(recorder, sizeof(int32_t) * job->rows);
    sort.places = recorder_reserve(recorder, sizeof(int32_t) * choices);
    cuda_launch_group(recorder->launcher, &sort);
    if (!job->gathers)
        job->in = convert_input(recorder, op, product,
                                (struct convert_job){.rows = job->rows, .sources = sort.sources});
    return sort.places;
}

// Runs the gate and up, and then the down, of a wave's experts. Waves reuse the rows in between.
static void launch_wave(struct recorder *recorder, const struct product products[2],
                        struct wave wave) {
    for (int i = 0; i < 2; i++) {
        struct product product = products[i];
        struct product_job *job = &product.job.product;
        job->rows = wave.rows;
        if (i == 1)
            job->parts[0].out += (size_t)wave.first_row * job->parts[0].width >> job->rounds_out;
        else if (product.kernel == KERNEL_NARROW)
            product.skipped_rows = wave.first_row;
        else if (job->groups && job->in && !job->gathers)
            job->in += (size_t)wave.first_row * job->tiles * TILE_COLUMNS;
        if (job->sources)
            job->sources += wave.first_row;
        product.job.route += job->groups ? 0 : wave.first_row;
        product.job.route_ready = recorder->launcher->count > recorder->route_launch;
        // With this fence, the second product may prefetch its experts before its PDL wait.
        if (product.kernel == KERNEL_BATCH || product.kernel == KERNEL_NARROW) {
            recorder->launcher->fence |= i == 0;
            job->groups_ready = i == 1;
        }
        launch_product(recorder, &product);
    }
}

static void launch_fed_waves(struct recorder *recorder, const struct op *op,
                             const struct product products[2]) {
    const struct product_job *job = &products[0].job.product;
    struct launcher *launcher = recorder->launcher;
    size_t temporary = recorder->temporaries.used;
    feeding_request(recorder, op);
    // Each wave reuses the temporaries and the timestamps of the previous one.
    int first_launch = launcher->count, end_launch = first_launch;
    for (struct wave wave = {0}; feeding_next(recorder, op, job->groups, job->group_rows, &wave);) {
        launch_wave(recorder, products, wave);
        recorder->temporaries.used = temporary;
        end_launch = launcher->count;
        launcher->count = first_launch;
    }
    launcher->count = end_launch;
}

int cuda_record_experts(struct recorder *recorder, const struct op *op) {
    const struct backend *backend = &recorder->plan->cuda->backend;
    const struct expert_set *set = &recorder->program->expert_sets[op->experts.set];
    const struct matrix *parts = set->experts[0];
    int used = recorder->program->values[op->experts.route].width / 2;
    int width = parts[EXPERT_DOWN].source.rows, inner = parts[EXPERT_GATE].source.rows;
    bool rounds = true;
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        rounds &= is_quantised(&parts[part]);
    enum kernel kernel =
        choose_kernel(recorder, MAX(parts[EXPERT_GATE].source.columns, inner), rounds, true);
    // Experts in integers must stay so in every step that decodes, and their rows are not tiled.
    bool in_integers = cuda_has_integer_experts(recorder->plan->cuda, set);
    if (in_integers && kernel == KERNEL_NARROW && recorder_repeats(recorder))
        kernel = KERNEL_BATCH;

    struct product first = start_product(recorder, kernel, &parts[EXPERT_GATE], used);
    struct product_job *job = &first.job.product;
    struct product_part *gate = add_part(&first, &parts[EXPERT_GATE], 0);
    gate->bias = recorder_vector(recorder, op->experts.gate_bias);
    if (expert_set_is_gated(set))
        add_up(recorder, &first, &parts[EXPERT_UP], backend_expert_offset(backend, set, EXPERT_UP))
            ->bias = recorder_vector(recorder, op->experts.up_bias);
    job->activation = op->experts.activation;
    first.job.shares_input = true;
    bool integer = (kernel == KERNEL_GEMV || kernel == KERNEL_BATCH) && in_integers;
    bool fetches = miss_handler_serves(recorder->plan, recorder->shape);
    if (recorder->choose.rows &&
        (fetches || integer || kernel != KERNEL_GEMV || !same_format(job->format, first.up_format)))
        launch_choice(recorder);
    const int32_t *places = NULL;
    first.job.route = recorder_floats(recorder, op->experts.route);
    job->slots = cuda_address(recorder->plan->device,
                              gpu_slot_table(&recorder->plan->base, op->experts.set));
    if (integer)
        recorder_flush(recorder);
    if (fetches) {
        miss_handler_record_fetch(recorder, op, &first.job);
    } else if (kernel == KERNEL_WIDE) {
        job->in = recorder_wide_input(recorder, false);
        job->gathers = true;
        places = group_choices(recorder, op, used, &first);
    } else if (!fuse_or_flush(recorder, &first, 1)) {
        if (kernel != KERNEL_GEMV)
            places = group_choices(recorder, op, used, &first);
        else if (!(job->in = recorder_operand(recorder, op->in)))
            job->in = convert_input(recorder, op, &first, (struct convert_job){.rows = 1});
    }
    gate->operand = recorder_reserve(recorder, cuda_operand_size(job->rows, inner));

    struct product second = start_product(recorder, kernel, &parts[EXPERT_DOWN], job->rows);
    struct product_part *down =
        add_part(&second, &parts[EXPERT_DOWN], backend_expert_offset(backend, set, EXPERT_DOWN));
    second.job.product.in = gate->operand;
    second.job.route = first.job.route;
    second.job.product.slots = job->slots;
    second.job.product.groups = job->groups;
    second.job.product.sources = job->sources;
    second.job.product.group_rows = job->group_rows;
    // Written and read once for each choice, these are most of a large step's bytes.
    bool rounded = second.job.product.rounds_out = kernel == KERNEL_WIDE;
    float *results = temporary_sums(recorder, down, job->rows >> rounded);
    first.job.choose = second.job.choose = recorder->choose;
    if (integer) // it reads its rows as the kernel that it replaces would
        first.kernel = second.kernel = KERNEL_INTEGER;
    const struct product products[2] = {first, second};
    if (is_fed(recorder))
        launch_fed_waves(recorder, op, products);
    else
        launch_wave(recorder, products, (struct wave){0, job->rows});
    if (fetches)
        miss_handler_record_receive(recorder, op, results, down->width);

    cuda_launch_combine(
        recorder->launcher,
        &(struct combine_job){.route = recorder_floats(recorder, op->experts.route),
                              .results = results,
                              .addend = recorder->gate.rows
                                            ? recorder->gate.addend
                                            : recorder_floats(recorder, op->experts.addend),
                              .biases = recorder_vector(recorder, op->experts.down_bias),
                              .places = places,
                              .out = recorder_floats(recorder, op->out),
                              .rows = recorder->rows,
                              .used = used,
                              .width = width,
                              .stride = down->width,
                              .rounded = rounded,
                              .gate = recorder->gate,
                              .choose = recorder->choose});
    recorder->gate.rows = recorder->choose.rows = 0;
    return 1;
}

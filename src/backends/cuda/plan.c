#include "backends/cuda/plan.h"

#include "backends/cuda/feeding.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/miss_handler.h"
#include "backends/cuda/pack.h"
#include "base/numbers.h"

#include <stdlib.h>

static const struct gpu_traits traits = {.span_rows = SPAN_ROWS};

// How many ops apart the first and the last op of one kernel can be. With few rows a kernel can
// fuse a chain of norms and the products after it; with many, only one of the two.
static const int fused_ops[CLASS_COUNT] = {
    [CLASS_FEW_ROWS] = CHAIN_LIMIT + PART_LIMIT, [CLASS_MANY_ROWS] = CHAIN_LIMIT - 1};

enum {
    SCORES_SIZE = sizeof(float) * 2 * 2 * WARP_EXPERT_LIMIT, // two terms of input and of weights
    TICKETS_SIZE = sizeof(int32_t) * NARROW_ROWS * MIXER_KEY_HEAD_LIMIT
};

enum status cuda_supports(const struct backend *backend, const struct program *program,
                          const struct op *op, struct error *error) {
    // A step's first kernel fills a table for each RoPE of the program, whichever ops use it.
    if (program->rope_count > ROPE_LIMIT)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "cuda handles %d kinds of RoPE in a model, not %d; use `device=cpu`",
                    ROPE_LIMIT, program->rope_count);
    if (op->kind == OP_HEAD_LINEAR)
        TRY(backend_check_head_rows(backend, program, op, TILE_COLUMNS, error));
    return gpu_supports(backend, program, op, cuda_has_kernel(op->kind), error);
}

// Values

bool cuda_chains(const struct program *program, const struct op *op) {
    return op->kind == OP_NORM && op->norm.span == program->values[op->out].width &&
           op->norm.span % TILE_COLUMNS == 0 && op->norm.span <= CHAIN_WIDTH_LIMIT;
}

static void find_uses(struct plan *plan) {
    const struct program *program = plan->base.program;
    for (int v = 0; v < program->value_count; v++)
        plan->values[v] = (struct value_use){
            .float_reader = program->values[v].exported ? program->op_count : NONE,
            .operand_reader = NONE};
    for (int i = 0; i < program->op_count; i++) {
        const struct op *op = &program->ops[i];
        int inputs[OPERAND_LIMIT], count = op_inputs(op, inputs);
        for (int k = 0; k < count; k++) {
            struct value_use *use = &plan->values[inputs[k]];
            if (op->kind == OP_LINEAR && k == 0 && use->makes_operand)
                use->operand_reader = i;
            else
                use->float_reader = MAX(use->float_reader, i);
            // One row's experts take the operand of a norm that went into their router's product.
            if (op->kind == OP_EXPERTS && k == 0 && use->makes_operand && op[-1].out != op->in)
                use->operand_reader = i;
        }
        if (op->out != NONE)
            plan->values[op->out].makes_operand =
                op->kind == OP_LINEAR || cuda_chains(program, op) ||
                ((op->kind == OP_ATTEND || op->kind == OP_GATED_NORM || op->kind == OP_FOLD) &&
                 program->values[op->out].width % TILE_COLUMNS == 0);
    }
}

// A value that nothing reads still needs somewhere to be written.
static bool has_floats(const struct value_use *use) {
    return use->float_reader != NONE || use->operand_reader == NONE;
}

size_t cuda_operand_size(int rows, int width) {
    return sizeof(uint16_t) * (rows > 1 ? ROUND_UP(rows, WIDE_ROWS) : rows) * cuda_padded(width);
}

// 0 if the value's set never has that many.
static int most_rows(const struct plan *plan, int value, enum size_class size_class) {
    int limit = plan->base.limits.rows[plan->base.program->values[value].set];
    return size_class == CLASS_FEW_ROWS ? MIN(limit, FEW_ROWS) : limit > FEW_ROWS ? limit : 0;
}

// A value's memory holds its floats, and then its operand.
static size_t operand_start(const struct plan *plan, int value, enum size_class size_class) {
    size_t size = sizeof(float) * most_rows(plan, value, size_class) *
                  plan->base.program->values[value].width;
    return has_floats(&plan->values[value]) ? ROUND_UP(size, 256) : 0;
}

static size_t value_size(const struct gpu_plan *base, int value, enum size_class size_class) {
    const struct plan *plan = (const struct plan *)base;
    size_t size = operand_start(plan, value, size_class);
    if (plan->values[value].operand_reader != NONE)
        size += cuda_operand_size(most_rows(plan, value, size_class),
                                  base->program->values[value].width);
    return size;
}

static enum size_class class_of(const struct plan *plan, const struct step_shape *shape,
                                int value) {
    return gpu_size_class(shape->base.rows[plan->base.program->values[value].set]);
}

float *cuda_floats(const struct plan *plan, const struct step_shape *shape, int value) {
    if (value == NONE || !has_floats(&plan->values[value]))
        return NULL;
    return cuda_address(plan->device,
                        plan->base.layout.values[class_of(plan, shape, value)][value]);
}

uint16_t *cuda_operand(const struct plan *plan, const struct step_shape *shape, int value) {
    if (plan->values[value].operand_reader == NONE)
        return NULL;
    enum size_class size_class = class_of(plan, shape, value);
    return cuda_address(plan->device, plan->base.layout.values[size_class][value] +
                                          operand_start(plan, value, size_class));
}

// A step with many rows may have few output rows, so the two classes do not share memory.
static enum status place_values(struct plan *plan, struct error *error) {
    struct gpu_plan *base = &plan->base;
    plan->values =
        arena_alloc(&base->arena, (size_t)base->program->value_count, sizeof *plan->values);
    if (!plan->values)
        return FAIL_MEMORY(error);
    find_uses(plan);
    for (int size_class = 0; size_class < CLASS_COUNT; size_class++) {
        size_t size;
        TRY(gpu_place_values(base, size_class, value_size, fused_ops[size_class], &size, error));
        gpu_reserve(&base->layout.device_size, size);
    }
    return STATUS_OK;
}

// Dry runs, which walk the largest step of each kind and launch nothing

// The rows at which kernels change. The last kind is the largest step that decodes, and those
// before it are prompts. Temporaries grow with the rows, so only some kinds need measuring.
enum { KIND_COUNT = 9, FIRST_MEASURED = 3 };

static struct step_shape largest_shape(const struct plan *plan, int kind) {
    const int *limits = plan->base.limits.rows, repeatable = plan->cuda->backend.repeatable_rows;
    const int rows[KIND_COUNT] = {8,
                                  16,
                                  32,
                                  1,
                                  GEMV_ROWS,
                                  FEW_ROWS,
                                  repeatable,
                                  limits[ROWS_ALL],
                                  MIN(limits[ROWS_OUTPUT], repeatable)};
    return (struct step_shape){.base = gpu_largest_shape(&plan->base, rows[kind]),
                               .context = plan->base.limits.context,
                               .draws = true,
                               .guesses = true,
                               .repeatable = kind == KIND_COUNT - 1};
}

static size_t measure_temporaries(const struct plan *plan) {
    size_t size = 0;
    for (int kind = FIRST_MEASURED; kind < KIND_COUNT; kind++) {
        struct step_shape shape = largest_shape(plan, kind);
        struct launcher launcher = {.gpu = &plan->cuda->gpu, .dry_run = true};
        size_t needed = cuda_record(plan, &shape, NULL, &launcher);
        size = MAX(size, needed);
    }
    return size;
}

// The driver would load each kernel at its first launch, which stalls a reply. These steps also
// have the largest launch of each kernel, so any that does not fit the GPU is refused here.
static enum status preload_kernels(const struct plan *plan, struct error *error) {
    struct launcher launcher = {.gpu = &plan->cuda->gpu, .dry_run = true, .preloads = true};
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        struct step_shape shape = largest_shape(plan, kind);
        cuda_record(plan, &shape, NULL, &launcher);
        if (launcher.exceeded) {
            const struct op *op = &plan->base.program->ops[launcher.exceeding_op];
            return FAIL(error, STATUS_UNSUPPORTED, "'%s' on %d rows needs more %s than the %s has",
                        op->label, shape.base.rows[op->set], launcher.exceeded,
                        plan->cuda->backend.description);
        }
    }
    return cuda_check(launcher.error, "load its kernels", error);
}

// The plan

// All of planning that needs no memory on the device. `bindings` is NULL to only measure.
static enum status lay_out(struct plan *plan, const struct program *program,
                           const struct plan_limits *limits, const struct bindings *bindings,
                           struct error *error) {
    struct gpu_plan *base = &plan->base;
    TRY(gpu_plan_open(base, &plan->cuda->backend, &traits, program, limits, bindings, error));
    TRY(place_values(plan, error));

    struct plan_offsets *offsets = &plan->offsets;
    size_t *device = &base->layout.device_size, *host = &base->layout.host_size;
    struct gpu_shape largest = gpu_largest_shape(base, limits->rows[ROWS_ALL]);
    size_t stamps = sizeof(struct stamp) * cuda_launch_limit(program);
    offsets->stamps = gpu_reserve(device, stamps);
    for (int i = 0; i < program->rope_count; i++)
        offsets->rotations[i] = gpu_reserve(device, 2 * sizeof(float) * limits->rows[ROWS_ALL] *
                                                        program->ropes[i].pairs);
    offsets->scores = gpu_reserve(device, SCORES_SIZE);
    offsets->tickets = gpu_reserve(device, TICKETS_SIZE);
    offsets->patch_counter = gpu_reserve(device, sizeof(uint32_t));
    offsets->temporaries = *device; // set first, so that the dry runs see no address of 0
    gpu_reserve(device, measure_temporaries(plan));
    offsets->candidates = gpu_reserve(device, gpu_candidates_size(&largest));

    offsets->host_stamps = gpu_reserve(host, stamps);
    offsets->host_draws = gpu_reserve(host, sizeof(struct draw) * limits->rows[ROWS_OUTPUT]);
    if (base->bindings.feed)
        offsets->host_groups = gpu_reserve(host, feeding_groups_size(base));
    return STATUS_OK;
}

size_t cuda_plan_size(const struct backend *backend, const struct program *program,
                      const struct plan_limits *limits) {
    struct cuda_backend cuda = *(const struct cuda_backend *)backend;
    struct plan plan = {.cuda = &cuda};
    struct error ignored; // cuda_plan meets it again and reports it
    enum status status = lay_out(&plan, program, limits, NULL, &ignored);
    gpu_plan_close(&plan.base);
    return status == STATUS_OK ? plan.base.layout.device_size : 0;
}

static enum status allocate(struct plan *plan, struct error *error) {
    struct gpu_plan *base = &plan->base;
    struct backend *backend = &plan->cuda->backend;
    TRY(shape_cache_open(&plan->shapes, &base->arena, GRAPH_LIMIT, sizeof(struct step_shape),
                         error));
    TRY(backend->functions->alloc(backend, base->layout.device_size, (void **)&plan->device,
                                  error));
    TRY(cuda_host_alloc(base->layout.host_size, (void **)&base->host, error));
    plan->pinned = cuda_is_pinned(base->host);
    TRY(cuda_check(cudaStreamCreateWithFlags(&plan->stream, cudaStreamNonBlocking), "make a stream",
                   error));
    if (!base->bindings.feed || !base->program->expert_set_count)
        return STATUS_OK;
    TRY(feeding_open(&plan->feeding, error));
    return miss_handler_open(plan, &plan->misses, error);
}

static enum status write_tables(struct plan *plan, struct error *error) {
    const struct gpu_plan *base = &plan->base;
    const struct program *program = base->program;
    struct backend *backend = &plan->cuda->backend;
    if (base->recurrent_pool != NONE)
        TRY(backend->functions->write(backend, plan->device + plan->offsets.tickets,
                                      (const uint8_t[TICKETS_SIZE]){0}, TICKETS_SIZE, error));
    TRY(backend->functions->write(backend, plan->device + plan->offsets.patch_counter,
                                  &(uint32_t){0}, sizeof(uint32_t), error));
    if (program->constant_count)
        TRY(backend->functions->write(backend, plan->device + base->layout.constants,
                                      program->constants, sizeof(float) * program->constant_count,
                                      error));
    for (int set = 0; !base->bindings.feed && set < program->expert_set_count; set++) {
        TRY(gpu_stage_resident_experts(base, set, error));
        TRY(backend->functions->write(backend, plan->device + gpu_slot_table(base, set),
                                      gpu_host_slots(base),
                                      sizeof(uint64_t) * program->expert_sets[set].count, error));
    }
    return STATUS_OK;
}

enum status cuda_plan(struct backend *backend, const struct program *program,
                      const struct plan_limits *limits, const struct bindings *bindings,
                      struct plan **result, struct error *error) {
    TRY(cuda_enter(backend, error));
    struct plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_MEMORY(error);
    plan->cuda = (struct cuda_backend *)backend;
    enum status status = lay_out(plan, program, limits, bindings, error);
    if (status == STATUS_OK)
        status = allocate(plan, error);
    if (status == STATUS_OK)
        status = write_tables(plan, error);
    if (status == STATUS_OK)
        status = preload_kernels(plan, error);
    if (status == STATUS_OK)
        *result = plan;
    else
        cuda_free_plan(plan);
    return status;
}

void cuda_free_plan(struct plan *plan) {
    if (!plan)
        return;
    cudaSetDevice(plan->cuda->backend.card);
    for (int i = 0; i < GRAPH_LIMIT; i++)
        if (plan->graphs[i].graph)
            cudaGraphExecDestroy(plan->graphs[i].graph);
    if (plan->stream)
        cudaStreamDestroy(plan->stream);
    feeding_close(plan->feeding);
    miss_handler_close(plan->misses);
    cuda_host_free(plan->base.host, plan->base.layout.host_size);
    cudaFree(plan->device);
    gpu_plan_close(&plan->base);
    free(plan);
}

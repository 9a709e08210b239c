#include "backends/shader/plan.h"

#include "backends/shader/record.h"
#include "base/numbers.h"

#include <stdlib.h>

// Values are kept apart for this many ops more than they live. A fused chain of norms needs that.
// With few rows, keeping them apart for longer lets more independent ops share a level.
static const int slack[CLASS_COUNT] = {
    [CLASS_FEW_ROWS] = FEW_ROWS_SLACK, [CLASS_MANY_ROWS] = CHAIN_LIMIT - 1};

static enum status device_address(const struct backend *backend, const void *address, size_t size,
                                  const char *what, uint64_t *result, struct error *error) {
    const struct shader_memory *memory = &((const struct shader_backend *)backend)->memory;
    return shader_whole_address(memory, address, size, what, result, error);
}

static uint64_t pinned_address(const struct backend *backend, const void *memory) {
    return shader_pinned_address(&((struct shader_backend *)backend)->memory, memory);
}

static const struct gpu_traits uploading = {SPAN_ROWS, device_address, NULL};
static const struct gpu_traits in_place = {SPAN_ROWS, device_address, pinned_address};

enum status shader_supports(const struct backend *backend, const struct program *program,
                            const struct op *op, struct error *error) {
    if (op->kind == OP_HEAD_LINEAR)
        TRY(backend_check_head_rows(backend, program, op, BAND_ROWS, error));
    return gpu_supports(backend, program, op, shader_runs_op(op->kind), error);
}

// `context` decides the passes alone.
static struct step_shape largest_shape(const struct plan *plan, int rows, int context) {
    const struct program *program = plan->base.program;
    struct step_shape shape = {.base = gpu_largest_shape(&plan->base, rows),
                               .splits = shader_split_limit(plan)};
    for (int pool = 0; pool < program->pool_count; pool++) {
        int pages = DIVIDE_UP(context, PAGE_POSITIONS), window = program->pools[pool].window;
        if (window) // it may start and end in the middle of a page
            pages = MIN(pages, (MIN(window, context) + rows) / PAGE_POSITIONS + 2);
        shape.passes[pool] = pace_passes(&plan->owner->pace, pages);
    }
    return shape;
}

// Walks the largest step for each choice of kernels, and keeps the most that any takes of each
// area. A real step mixes them, and so has no more dispatches than all of them together. With
// `compiles`, this also lists the pipelines.
static enum status dry_run(const struct plan *plan, bool compiles, size_t areas[AREA_COUNT],
                           int *dispatches, struct error *error) {
    int rows = plan->base.limits.rows[ROWS_ALL], context = plan->base.limits.context;
    struct step_shape first_token = largest_shape(plan, 1, context);
    first_token.splits = 1;
    const struct step_shape shapes[] = {
        first_token, largest_shape(plan, 1, context), largest_shape(plan, FEW_ROWS, context),
        largest_shape(plan, rows, PAGE_POSITIONS), largest_shape(plan, rows, context)};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct recorder recorder = shader_recorder(plan, &shapes[i], compiles, NULL, error);
        record_step(&recorder);
        TRY(recorder.status);
        for (int area = 0; area < AREA_COUNT; area++)
            areas[area] = MAX(areas[area], recorder.areas[area].peak);
        *dispatches += recorder.dispatch_count;
    }
    return STATUS_OK;
}

static int most_heads(const struct program *program) {
    int most = 1;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++)
        if (op_attends(op))
            most = MAX(most, op->attend.heads);
    return most;
}

// All of planning that needs no memory on the device. `bindings` is NULL to only measure.
static enum status lay_out(struct plan *plan, const struct program *program,
                           const struct plan_limits *limits, const struct bindings *bindings,
                           struct error *error) {
    struct gpu_plan *base = &plan->base;
    const struct gpu_traits *traits = plan->owner->functions.upload ? &uploading : &in_place;
    TRY(gpu_plan_open(base, &plan->owner->backend, traits, program, limits, bindings, error));
    plan->offsets.codebooks = gpu_reserve(&base->layout.device_size, sizeof codebook_entries);
    plan->offsets.arrival_bytes = sizeof(uint32_t) * FEW_ROWS * most_heads(program);
    plan->offsets.arrivals = gpu_reserve(&base->layout.device_size, plan->offsets.arrival_bytes);
    size_t values[CLASS_COUNT], areas[AREA_COUNT] = {0};
    for (int i = 0; i < CLASS_COUNT; i++)
        TRY(gpu_place_values(base, i, gpu_float_size, slack[i], &values[i], error));
    gpu_reserve(&base->layout.device_size, MAX(values[CLASS_FEW_ROWS], values[CLASS_MANY_ROWS]));

    plan->embedding_width = program_width(program, VALUE_EMBEDDINGS);
    plan->offsets.host_embeddings = gpu_reserve(
        &base->layout.host_size, sizeof(float) * plan->embedding_width * limits->rows[ROWS_ALL]);

    plan->offsets.host_wave = gpu_reserve(&base->layout.host_size, gpu_slot_table_size(base));

    TRY(dry_run(plan, false, areas, &(int){0}, error));
    for (int area = 0; area < AREA_COUNT; area++)
        plan->offsets.areas[area] = gpu_reserve(&base->layout.device_size, areas[area]);
    return STATUS_OK;
}

size_t shader_plan_size(const struct backend *backend, const struct program *program,
                        const struct plan_limits *limits) {
    struct plan plan = {.owner = (struct shader_backend *)backend};
    struct error ignored; // shader_plan meets it again and reports it
    lay_out(&plan, program, limits, NULL, &ignored);
    gpu_plan_close(&plan.base);
    const struct gpu_layout *layout = &plan.base.layout;
    return layout->device_size + (plan.owner->device.shared_memory ? layout->host_size : 0);
}

static enum status open_buffers(struct plan *plan, struct error *error) {
    const struct gpu_layout *layout = &plan->base.layout;
    struct shader_backend *owner = plan->owner;
    size_t size = MAX(layout->device_size, layout->host_size);
    size_t limit = MIN(plan->owner->device.largest_buffer, UINT32_MAX); // a `place` has 32 bits
    if (size > limit)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "batches of %d rows need a buffer of %zu MiB, and this GPU's limit is %zu MiB; "
                    "use smaller batches, or `device=cpu`",
                    plan->base.limits.rows[ROWS_ALL], DIVIDE_UP(size, 1 << 20), limit >> 20);
    TRY(owner->driver->open_buffer(owner, MEMORY_DEVICE, layout->device_size, &plan->scratch,
                                   error));
    TRY(owner->driver->open_buffer(owner, MEMORY_HOST, layout->host_size, &plan->host, error));
    plan->base.host = (uint8_t *)plan->host.mapped;
    return STATUS_OK;
}

static enum status write_tables(struct plan *plan, struct error *error) {
    const struct gpu_plan *base = &plan->base;
    const struct program *program = base->program;
    struct shader_backend *owner = plan->owner;
    struct extent to = {&plan->scratch, base->layout.constants,
                        sizeof(float) * program->constant_count};
    if (to.size)
        TRY(owner->driver->write(owner, to, program->constants, error));
    to = (struct extent){&plan->scratch, plan->offsets.codebooks, sizeof codebook_entries};
    TRY(owner->driver->write(owner, to, codebook_entries, error));
    to = (struct extent){&plan->scratch, plan->offsets.arrivals, plan->offsets.arrival_bytes};
    const void *zeros = arena_alloc(&plan->base.arena, to.size, 1);
    TRY(zeros ? owner->driver->write(owner, to, zeros, error) : FAIL_MEMORY(error));
    for (int set = 0; !base->bindings.feed && set < program->expert_set_count; set++) {
        TRY(gpu_stage_resident_experts(base, set, error));
        to.offset = gpu_slot_table(base, set);
        to.size = sizeof(uint64_t) * program->expert_sets[set].count;
        TRY(owner->driver->write(owner, to, gpu_host_slots(base), error));
    }
    return STATUS_OK;
}

static enum status prepare(struct plan *plan, struct error *error) {
    struct arena *arena = &plan->base.arena;
    TRY(open_buffers(plan, error));
    TRY(write_tables(plan, error));
    int dispatches = 0;
    TRY(dry_run(plan, true, (size_t[AREA_COUNT]){0}, &dispatches, error));
    TRY(shader_compile_wanted(plan->owner, error));
    plan->schedule = schedule_new(arena, dispatches);
    if (!plan->schedule)
        return FAIL_MEMORY(error);
    TRY(shape_cache_open(&plan->shapes, arena, RECORDING_LIMIT, sizeof(struct step_shape), error));
    return plan->owner->driver->open_stream(plan->owner, dispatches + 1, &plan->stream, error);
}

enum status shader_plan(struct backend *backend, const struct program *program,
                        const struct plan_limits *limits, const struct bindings *bindings,
                        struct plan **made, struct error *error) {
    struct plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_MEMORY(error);
    plan->owner = (struct shader_backend *)backend;
    enum status status = lay_out(plan, program, limits, bindings, error);
    if (status == STATUS_OK)
        status = prepare(plan, error);
    if (status == STATUS_OK)
        *made = plan;
    else
        shader_free_plan(plan);
    return status;
}

void shader_free_plan(struct plan *plan) {
    const struct shader_driver *driver = plan->owner->driver;
    if (plan->stream)
        driver->close_stream(plan->stream);
    driver->close_buffer(plan->owner, &plan->scratch);
    driver->close_buffer(plan->owner, &plan->host);
    gpu_plan_close(&plan->base);
    free(plan);
}

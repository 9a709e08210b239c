#include "backends/gpu/plan.h"

#include "backends/gpu/feed.h"
#include "backends/gpu/staging.h"
#include "base/numbers.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

size_t gpu_reserve(size_t *size, size_t bytes) {
    size_t offset = *size;
    *size += ROUND_UP(bytes, 256);
    return offset;
}

size_t gpu_temporary(struct gpu_temporaries *temporaries, size_t bytes) {
    size_t offset = gpu_reserve(&temporaries->used, bytes);
    temporaries->peak = MAX(temporaries->peak, temporaries->used);
    return offset;
}

static void find_limits(struct gpu_plan *plan) {
    const struct program *program = plan->program;
    plan->recurrent_pool = NONE;
    for (int pool = 0; pool < program->pool_count; pool++) {
        plan->page_sizes[pool] = backend_page_size(plan->backend, program, pool);
        if (program->pools[pool].kind == STATE_RECURRENT && plan->page_sizes[pool])
            plan->recurrent_pool = pool;
    }
    plan->page_limit = plan->limits.sequences * backend_sequence_pages(program, &plan->limits);
    for (int set = 0; set < program->expert_set_count; set++)
        plan->most_experts = MAX(plan->most_experts, program->expert_sets[set].count);
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++)
        if (op->kind == OP_ROUTE)
            plan->most_choices =
                MAX(plan->most_choices, (size_t)plan->limits.rows[op->set] * op->route.used);
}

static void reserve_common_parts(struct gpu_plan *plan) {
    const struct program *program = plan->program;
    struct gpu_layout *layout = &plan->layout;
    size_t *device = &layout->device_size, *host = &layout->host_size;
    struct gpu_shape largest = gpu_largest_shape(plan, plan->limits.rows[ROWS_ALL]);
    size_t batch = gpu_batch_layout(&largest).size, table = gpu_slot_table_size(plan);

    gpu_reserve(device, 1); // offset 0 means "absent"
    layout->constants = gpu_reserve(device, sizeof(float) * program->constant_count);
    layout->slots = gpu_reserve(device, table * program->expert_set_count);
    layout->batch = gpu_reserve(device, batch);

    layout->host_batch = gpu_reserve(host, batch);
    layout->host_candidates = gpu_reserve(host, gpu_candidates_size(&largest));
    layout->host_route = gpu_reserve(host, 2 * sizeof(float) * plan->most_choices);
    layout->host_slots = gpu_reserve(host, table);
    for (int i = 0; i < program->lookup_count; i++) {
        int value = program->lookups[i].value;
        layout->host_inputs[value] =
            gpu_reserve(host, gpu_float_size(plan, value, CLASS_MANY_ROWS));
    }
}

enum status gpu_plan_open(struct gpu_plan *plan, const struct backend *backend,
                          const struct gpu_traits *traits, const struct program *program,
                          const struct plan_limits *limits, const struct bindings *bindings,
                          struct error *error) {
    *plan = (struct gpu_plan){
        .backend = backend, .traits = traits, .program = program, .limits = *limits};
    if (bindings)
        plan->bindings = *bindings;
    TRY(backend_check_program(backend, program, error));
    struct gpu_layout *layout = &plan->layout;
    size_t count = (size_t)program->value_count;
    size_t *offsets = arena_alloc(&plan->arena, (1 + CLASS_COUNT) * count, sizeof *offsets);
    if (!offsets)
        return FAIL_MEMORY(error);
    layout->host_inputs = offsets;
    for (size_t i = 0; i < CLASS_COUNT; i++)
        layout->values[i] = offsets + (1 + i) * count;
    find_limits(plan);
    reserve_common_parts(plan);
    return STATUS_OK;
}

void gpu_plan_close(struct gpu_plan *plan) {
    arena_free(&plan->arena);
}

size_t gpu_float_size(const struct gpu_plan *plan, int value, enum size_class size_class) {
    const struct value *placed = &plan->program->values[value];
    int rows = plan->limits.rows[placed->set];
    return sizeof(float) * placed->width *
           (size_class == CLASS_FEW_ROWS ? MIN(rows, FEW_ROWS) : rows);
}

enum status gpu_place_values(struct gpu_plan *plan, enum size_class size_class,
                             gpu_value_size *size_of, int slack, size_t *size,
                             struct error *error) {
    const struct program *program = plan->program;
    size_t *offsets = plan->layout.values[size_class];
    size_t *sizes = calloc((size_t)program->value_count + 1, sizeof *sizes);
    if (!sizes)
        return FAIL_MEMORY(error);
    for (int v = 0; v < program->value_count; v++)
        sizes[v] = size_of(plan, v, size_class);
    *size = program_place_values(program, sizes, slack, offsets);
    for (int v = 0; v < program->value_count; v++)
        offsets[v] += plan->layout.device_size;
    free(sizes);
    return STATUS_OK;
}

enum status gpu_device_addresses(const struct gpu_plan *plan, void *const *addresses, int count,
                                 size_t size, const char *what, uint64_t *results,
                                 struct error *error) {
    _Static_assert(sizeof *addresses == sizeof *results, "a pointer is a device address");
    if (!plan->traits->device_address) {
        memcpy(results, addresses, sizeof *results * count);
        return STATUS_OK;
    }
    for (int i = 0; i < count; i++) {
        results[i] = 0;
        if (addresses[i])
            TRY(plan->traits->device_address(plan->backend, addresses[i], size, what, &results[i],
                                             error));
    }
    return STATUS_OK;
}

float *gpu_input(struct plan *plan, int value) {
    const struct gpu_plan *base = (const struct gpu_plan *)plan;
    assert(base->layout.host_inputs[value]); // the batch comes first, so no input is at 0
    return (float *)(base->host + base->layout.host_inputs[value]);
}

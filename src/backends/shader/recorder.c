// The bookkeeping that recording any op needs.
#include "backends/shader/record.h"
#include "base/numbers.h"

#include <assert.h>
#include <string.h>

struct recorder shader_recorder(const struct plan *plan, const struct step_shape *shape,
                                bool compiles, struct schedule *schedule, struct error *error) {
    return (struct recorder){.plan = plan,
                             .shape = *shape,
                             .compiles = compiles,
                             .schedule = schedule,
                             .error = error,
                             .narrowed_value = NONE};
}

void recorder_begin_op(struct recorder *recorder, int index) {
    recorder->op = index;
    for (int area = 0; area < AREA_COUNT; area++)
        recorder->areas[area].used = 0;
}

void recorder_check(struct recorder *recorder, enum status status) {
    if (recorder->status == STATUS_OK)
        recorder->status = status;
}

struct region recorder_value(const struct recorder *recorder, int index) {
    if (index == NONE)
        return (struct region){0};
    const struct value *value = &recorder->plan->base.program->values[index];
    return (struct region){shader_value_offset(recorder->plan, &recorder->shape, index),
                           sizeof(float) * value->width * recorder->shape.base.rows[value->set]};
}

place recorder_constant(const struct recorder *recorder, int constant) {
    return constant == NONE
               ? 0
               : (place)(recorder->plan->base.layout.constants + sizeof(float) * constant);
}

struct region recorder_temporary(struct recorder *recorder, enum area area, size_t size) {
    const struct plan *plan = recorder->plan;
    size_t start = plan->offsets.areas[area] + gpu_temporary(&recorder->areas[area], size);
    assert(!recorder->schedule ||
           start + size <=
               (area + 1 < AREA_COUNT ? plan->offsets.areas[area + 1] : plan->scratch.size));
    return (struct region){start, size};
}

uint64_t recorder_address(const struct recorder *recorder, size_t offset) {
    return recorder->plan->scratch.address + offset;
}

uint64_t recorder_host_address(const struct recorder *recorder, size_t offset) {
    return recorder->plan->host.address + offset;
}

static place note(struct recorder *recorder, struct region region, bool written) {
    struct accesses *pending = &recorder->pending;
    if (!region.size)
        return 0;
    assert(pending->count < ACCESS_LIMIT);
    pending->regions[pending->count] = region;
    pending->writes[pending->count++] = written;
    return (place)region.start;
}

place recorder_reads(struct recorder *recorder, struct region region) {
    return note(recorder, region, false);
}

place recorder_writes(struct recorder *recorder, struct region region) {
    return note(recorder, region, true);
}

place recorder_in(struct recorder *recorder, int value) {
    return recorder_reads(recorder, recorder_value(recorder, value));
}

place recorder_out(struct recorder *recorder, int value) {
    return recorder_writes(recorder, recorder_value(recorder, value));
}

// One dispatch writes the whole batch, so this read also covers its spans and its page table.
place recorder_reads_rows(struct recorder *recorder, enum row_set set) {
    size_t start =
        recorder->plan->base.layout.batch + gpu_batch_layout(&recorder->shape.base).rows[set];
    return recorder_reads(recorder, (struct region){start, sizeof(struct row)});
}

static enum status add_dispatch(struct recorder *recorder, struct kernel kernel,
                                struct dispatch *dispatch) {
    const uint32_t *limits = recorder->plan->owner->device.grid_limits;
    for (int axis = 0; axis < 3; axis++)
        if (dispatch->grid[axis] > MIN(limits[axis], axis ? GRID_SIDE_LIMIT : UINT32_MAX))
            return FAIL(recorder->error, STATUS_UNSUPPORTED,
                        "'%s' on %d rows needs more workgroups than this GPU allows; use smaller "
                        "batches, or `device=cpu`",
                        recorder_op(recorder)->label, recorder_rows(recorder));
    if (!recorder->schedule)
        return shader_want_pipeline(recorder->plan->owner, kernel, recorder->error);
    TRY(shader_pipeline(recorder->plan->owner, kernel, &dispatch->pipeline, recorder->error));
    schedule_add(recorder->schedule, dispatch);
    return STATUS_OK;
}

// A dispatch may touch less than it notes, so its bytes count towards the upper bound alone.
static struct work take_work(struct recorder *recorder, struct grid grid) {
    struct work work = recorder->work;
    double workgroups = MAX((double)grid.x * grid.y * grid.z, 1);
    for (int i = 0; i < recorder->pending.count; i++)
        work.fixed.most += WORK_OF_BYTE * (double)recorder->pending.regions[i].size / workgroups;
    recorder->work = (struct work){0};
    return work;
}

void recorder_dispatch(struct recorder *recorder, struct kernel kernel, const void *job,
                       size_t size, struct grid grid) {
    struct dispatch dispatch = {.grid = {(uint32_t)grid.x, (uint32_t)grid.y, (uint32_t)grid.z},
                                .work = take_work(recorder, grid),
                                .divides = shader_divides(kernel.shader),
                                .op = recorder->op,
                                .accesses = recorder->pending};
    memcpy(dispatch.job, job, size);
    dispatch.job[0] = recorder->plan->scratch.address;
    recorder->pending.count = 0;
    recorder->dispatch_count++;
    if (recorder->compiles && recorder->status == STATUS_OK)
        recorder->status = add_dispatch(recorder, kernel, &dispatch);
}

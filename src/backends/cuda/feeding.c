#include "backends/cuda/feeding.h"

#include "base/numbers.h"

#include <assert.h>
#include <stdlib.h>

// A kernel copies tables in pieces of 16 bytes.
enum { TABLE_STEP = 16 / sizeof(int32_t) };

enum status feeding_open(struct feeding **opened, struct error *error) {
    struct feeding *feeding = *opened = calloc(1, sizeof *feeding);
    if (!feeding)
        return FAIL_MEMORY(error);
    cudaEvent_t *events[] = {&feeding->routed, &feeding->copied, feeding->ended,
                             feeding->ended + 1};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        TRY(cuda_check(cudaEventCreateWithFlags(events[i], cudaEventDisableTiming), "make an event",
                       error));
    return STATUS_OK;
}

void feeding_close(struct feeding *feeding) {
    if (!feeding)
        return;
    cudaEvent_t events[] = {feeding->routed, feeding->copied, feeding->ended[0], feeding->ended[1]};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            cudaEventDestroy(events[i]);
    free(feeding);
}

// A group holds at least one choice, and a wave at least one expert.
size_t feeding_groups_size(const struct gpu_plan *plan) {
    return sizeof(int32_t) * (plan->most_choices + TABLE_STEP * (size_t)plan->most_experts);
}

static void record_event(struct launcher *launcher, cudaEvent_t event, cudaStream_t stream) {
    if (!launcher->error)
        launcher->error = cudaEventRecord(event, stream);
    launcher->may_overlap = false;
}

static void await_event(struct launcher *launcher, cudaStream_t stream, cudaEvent_t event) {
    if (!launcher->error)
        launcher->error = cudaStreamWaitEvent(stream, event, 0);
    launcher->may_overlap = false;
}

void feeding_send_route(struct recorder *recorder, const struct op *route) {
    const struct plan *plan = recorder->plan;
    struct launcher *launcher = recorder->launcher;
    if (!launcher->error)
        launcher->error = cudaMemcpyAsync(plan->base.host + plan->base.layout.host_route,
                                          recorder_floats(recorder, route->out),
                                          2 * sizeof(float) * recorder->rows * route->route.used,
                                          cudaMemcpyDeviceToHost, launcher->stream);
    record_event(launcher, plan->feeding->routed, launcher->stream);
}

void feeding_request(struct recorder *recorder, const struct op *op) {
    const struct plan *plan = recorder->plan;
    struct feeding *feeding = plan->feeding;
    struct launcher *launcher = recorder->launcher;
    feeding->feed.left = feeding->waves = 0;
    feeding->groups = cuda_address(plan->base.host, plan->offsets.host_groups);
    if (!launcher->error)
        launcher->error = cudaEventSynchronize(feeding->routed);
    if (launcher->error)
        return;
    // In order, since a wave must be adjacent rows of the grouped GEMM.
    gpu_feed_request(&plan->feeding->feed, &plan->base, op->experts.set, recorder->rows,
                     recorder->program->values[op->experts.route].width / 2, true);
}

// Returns false after a failure.
static bool take_wave(const struct plan *plan, struct launcher *launcher) {
    struct feeding *feeding = plan->feeding;
    if (feeding->waves > 0)
        record_event(launcher, feeding->ended[(feeding->waves - 1) % 2], launcher->stream);
    // This wave's copies may overwrite the slots of the wave two before it.
    if (feeding->waves > 1)
        await_event(launcher, plan->cuda->uploads, feeding->ended[feeding->waves % 2]);
    if (!launcher->error &&
        gpu_feed_next(&feeding->feed, &plan->base, &feeding->failure) != STATUS_OK)
        launcher->error = cudaErrorUnknown;
    record_event(launcher, feeding->copied, plan->cuda->uploads);
    feeding->waves++;
    return !launcher->error;
}

bool feeding_next(struct recorder *recorder, const struct op *op, int32_t *groups, int group_rows,
                  struct wave *wave) {
    const struct plan *plan = recorder->plan;
    struct feeding *feeding = plan->feeding;
    const struct gpu_feed *feed = &feeding->feed;
    struct launcher *launcher = recorder->launcher;
    if (!feed->left || !take_wave(plan, launcher))
        return false;
    int32_t *listed = feeding->groups, total = 0;
    for (int i = 0; i < feed->count; i++)
        for (int row = 0; row < feed->choices[feed->experts[i]]; row += MAX(group_rows, 1))
            listed[++total] = feed->experts[i];
    listed[0] = total;
    feeding->groups += ROUND_UP(1 + total, TABLE_STEP);
    assert((uint8_t *)feeding->groups <= plan->base.host + plan->base.layout.host_size);
    *wave = (struct wave){wave->first_row + wave->rows, total * MAX(group_rows, 1)};

    int set = op->experts.set;
    struct begin_job job = {0};
    cuda_add_copy(plan, launcher, &job, plan->device + gpu_slot_table(&plan->base, set),
                  gpu_host_slots(&plan->base),
                  sizeof(uint64_t) * recorder->program->expert_sets[set].count);
    if (groups)
        cuda_add_copy(plan, launcher, &job, groups, listed,
                      sizeof *listed * (size_t)(feeding->groups - listed));
    if (job.copy_count)
        cuda_launch_begin(launcher, &job);
    await_event(launcher, launcher->stream, feeding->copied);
    return true;
}

#include "backends/pipeline/plan.h"

#include "backends/pipeline/view.h"
#include "base/numbers.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

struct stage_plan {
    struct plan *plan;
    struct bindings bindings;
    struct pipeline_view view;
};

struct pipeline_plan {
    const struct pipeline *pipeline;
    struct stage_plan *stages;
    // Each chunk overwrites a stage's values. So in a step with chunks, inputs and exported values
    // are kept here, with all their rows. NULL in a plan whose steps are too short for chunks.
    float **kept;      // [values]
    int *chunk_starts; // [chunk_count + 1] rows
    int chunk_count;   // of the last step
    struct arena arena;
};

static bool has_chunks(const struct pipeline *pipeline, const struct plan_limits *limits) {
    return pipeline->chunk_rows && limits->rows[ROWS_ALL] > pipeline->chunk_rows;
}

// The floats of a value that are kept between chunks.
static size_t kept_floats(const struct pipeline *pipeline, const struct plan_limits *limits,
                          int value) {
    const struct value *own =
        &pipeline->stages[pipeline->value_stages[value]].program.values[value];
    bool is_kept = own->exported;
    for (int i = 0; i < pipeline->whole->lookup_count; i++)
        is_kept |= pipeline->whole->lookups[i].value == value;
    return is_kept ? (size_t)limits->rows[own->set] * (size_t)own->width : 0;
}

size_t pipeline_chunk_bytes(const struct pipeline *pipeline, const struct plan_limits *limits) {
    size_t size = 0;
    for (int v = 0; has_chunks(pipeline, limits) && v < pipeline->whole->value_count; v++)
        size += sizeof(float) * kept_floats(pipeline, limits, v);
    return size;
}

size_t pipeline_scratch_bytes(const struct pipeline *pipeline, const struct backend *backend,
                              const struct plan_limits *limits) {
    size_t size = 0;
    for (int s = 0; s < pipeline->stage_count; s++)
        if (pipeline->stages[s].backend == backend)
            size += backend->functions->plan_size(backend, &pipeline->stages[s].program, limits);
    return size;
}

// Scratch is paid for by shrinking the KV cache, which has one limit for all devices. So this gives
// the bytes of KV cache that free enough on each. A GPU regains only its share of those; the host's
// budget covers the whole limit, and so regains them all.
size_t pipeline_plan_size(const struct backend *backend, const struct program *program,
                          const struct plan_limits *limits) {
    (void)program;
    const struct pipeline *pipeline = (const struct pipeline *)backend;
    size_t most = 0;
    for (int d = 0; d < pipeline->device_count; d++) {
        const struct backend *device = pipeline->devices[d].backend;
        size_t size = pipeline_scratch_bytes(pipeline, device, limits);
        double share = pipeline_page_share(pipeline, device);
        if (!device->host_memory && share > 0)
            size = (size_t)((double)size / share) + 1;
        most = MAX(most, size);
    }
    return most;
}

void pipeline_free_plan(struct plan *handle) {
    struct pipeline_plan *plan = (struct pipeline_plan *)handle;
    for (int s = 0; plan->stages && s < plan->pipeline->stage_count; s++)
        if (plan->stages[s].plan)
            plan->pipeline->stages[s].backend->functions->free_plan(plan->stages[s].plan);
    arena_free(&plan->arena);
    free(plan);
}

static enum status plan_chunks(struct pipeline_plan *plan, const struct plan_limits *limits,
                               struct error *error) {
    const struct pipeline *pipeline = plan->pipeline;
    size_t most = (size_t)DIVIDE_UP(limits->rows[ROWS_ALL], pipeline->chunk_rows);
    plan->chunk_starts = arena_alloc(&plan->arena, most + 1, sizeof(int));
    plan->kept = arena_alloc(&plan->arena, (size_t)pipeline->whole->value_count, sizeof(float *));
    if (!plan->chunk_starts || !plan->kept)
        return FAIL_MEMORY(error);
    for (int v = 0; v < pipeline->whole->value_count; v++) {
        size_t floats = kept_floats(pipeline, limits, v);
        if (floats && !(plan->kept[v] = arena_alloc(&plan->arena, floats, sizeof(float))))
            return FAIL_MEMORY(error);
    }
    return STATUS_OK;
}

// Stages are planned for whole steps, since an image that is longer than a chunk cannot be cut.
static enum status plan_stages(struct pipeline_plan *plan, const struct plan_limits *limits,
                               struct error *error) {
    const struct pipeline *pipeline = plan->pipeline;
    plan->stages = arena_alloc(&plan->arena, (size_t)pipeline->stage_count, sizeof *plan->stages);
    if (!plan->stages)
        return FAIL_MEMORY(error);
    for (int s = 0; s < pipeline->stage_count; s++) {
        const struct pipeline_stage *stage = &pipeline->stages[s];
        struct stage_plan *own = &plan->stages[s];
        own->bindings = stage->device->weights.bindings;
        assert(!own->bindings.feed || !stage->first_set || !stage->program.expert_set_count);
        if (own->bindings.expert_slots)
            own->bindings.expert_slots += stage->first_set;
        TRY(pipeline_view_init(&own->view, pipeline, s, limits, &plan->arena, error));
        TRY(stage->backend->functions->plan(stage->backend, &stage->program, limits, &own->bindings,
                                            &own->plan, error));
    }
    return has_chunks(pipeline, limits) ? plan_chunks(plan, limits, error) : STATUS_OK;
}

enum status pipeline_plan(struct backend *backend, const struct program *program,
                          const struct plan_limits *limits, const struct bindings *bindings,
                          struct plan **handle, struct error *error) {
    (void)program, (void)bindings;
    struct pipeline_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_MEMORY(error);
    plan->pipeline = (const struct pipeline *)backend;
    assert(program == plan->pipeline->whole);
    enum status status = plan_stages(plan, limits, error);
    if (status == STATUS_OK)
        *handle = (struct plan *)plan;
    else
        pipeline_free_plan((struct plan *)plan);
    return status;
}

static float *stage_input(const struct pipeline_plan *plan, int s, int value) {
    return plan->pipeline->stages[s].backend->functions->input(plan->stages[s].plan, value);
}

static enum status stage_fetch(const struct pipeline_plan *plan, int value, int first, int count,
                               float *rows, struct error *error) {
    int s = plan->pipeline->value_stages[value];
    return plan->pipeline->stages[s].backend->functions->fetch(plan->stages[s].plan, value, first,
                                                               count, rows, error);
}

static size_t row_floats(const struct pipeline_plan *plan, int value, int rows) {
    return (size_t)rows * (size_t)plan->pipeline->whole->values[value].width;
}

float *pipeline_input(struct plan *handle, int value) {
    struct pipeline_plan *plan = (struct pipeline_plan *)handle;
    return stage_input(plan, plan->pipeline->value_stages[value], value);
}

enum status pipeline_fetch(struct plan *handle, int value, int first, int count, float *rows,
                           struct error *error) {
    struct pipeline_plan *plan = (struct pipeline_plan *)handle;
    if (plan->chunk_count == 1)
        return stage_fetch(plan, value, first, count, rows, error);
    memcpy(rows, plan->kept[value] + row_floats(plan, value, first),
           sizeof *rows * row_floats(plan, value, count));
    return STATUS_OK;
}

// Fills the inputs of stage `s` for the rows of its view, unless the runtime has done so.
static enum status copy_inputs(struct pipeline_plan *plan, int s, struct error *error) {
    const struct program *program = &plan->pipeline->stages[s].program;
    const struct pipeline_view *view = &plan->stages[s].view;
    for (int i = 0; i < program->lookup_count; i++) {
        int value = program->lookups[i].value;
        enum row_set set = program->values[value].set;
        assert(plan->pipeline->value_stages[value] <= s);
        if (view->batch.rows[set] &&
            (plan->chunk_count > 1 || plan->pipeline->value_stages[value] != s))
            TRY(pipeline_fetch((struct plan *)plan, value, view->first[set], view->batch.rows[set],
                               stage_input(plan, s, value), error));
    }
    return STATUS_OK;
}

static enum status keep_outputs(struct pipeline_plan *plan, int s, struct error *error) {
    const struct program *program = &plan->pipeline->stages[s].program;
    const struct pipeline_view *view = &plan->stages[s].view;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->out == NONE || !plan->kept[op->out])
            continue;
        enum row_set set = program->values[op->out].set;
        if (view->batch.rows[set])
            TRY(stage_fetch(plan, op->out, 0, view->batch.rows[set],
                            plan->kept[op->out] + row_floats(plan, op->out, view->first[set]),
                            error));
    }
    return STATUS_OK;
}

struct step {
    struct pipeline_plan *plan;
    const struct batch *batch;
    struct candidate *candidates;
    int round; // in which stage s runs chunk `round` - s
};

static enum status run_stage(const struct step *step, int s, int first, int end,
                             struct error *error) {
    struct pipeline_plan *plan = step->plan;
    const struct pipeline_stage *stage = &plan->pipeline->stages[s];
    struct pipeline_view *view = &plan->stages[s].view;
    struct batch *batch = &view->batch;
    pipeline_view_fill(view, step->batch, first, end);
    batch->candidates = s == plan->pipeline->stage_count - 1 ? batch->candidates : 0;
    batch->draws = batch->draws && s == plan->pipeline->stage_count - 1
                       ? batch->draws + view->first[ROWS_OUTPUT]
                       : NULL;
    batch->op_seconds = batch->op_seconds ? batch->op_seconds + stage->first_op : NULL;
    int picked = batch->candidates * view->first[ROWS_OUTPUT];
    TRY(copy_inputs(plan, s, error));
    TRY(stage->backend->functions->run(
        plan->stages[s].plan, batch, picked ? step->candidates + picked : step->candidates, error));
    return plan->chunk_count > 1 ? keep_outputs(plan, s, error) : STATUS_OK;
}

// One thread runs all of a device's stages, since a back end takes one caller at a time.
static enum status run_device(void *context, int device, int thread, struct error *error) {
    (void)thread;
    const struct step *step = context;
    const struct pipeline_plan *plan = step->plan;
    for (int s = 0; s < plan->pipeline->stage_count; s++) {
        int chunk = step->round - s;
        if (plan->pipeline->stages[s].device == &plan->pipeline->devices[device] && chunk >= 0 &&
            chunk < plan->chunk_count)
            TRY(run_stage(step, s, plan->chunk_starts[chunk], plan->chunk_starts[chunk + 1],
                          error));
    }
    return STATUS_OK;
}

// A chunk never ends in a row that sees later ones, as those of an image may.
static int cut_chunks(struct pipeline_plan *plan, const struct batch *batch) {
    int count = 0, rows = batch->rows[ROWS_ALL];
    for (int end = 0; end < rows;) {
        end = MIN(end + plan->pipeline->chunk_rows, rows);
        while (end < rows && batch->last_visible[end - 1] > batch->positions[end - 1])
            end++;
        plan->chunk_starts[++count] = end;
    }
    return count;
}

static enum status run_chunks(struct step *step, struct error *error) {
    struct pipeline_plan *plan = step->plan;
    const struct pipeline *pipeline = plan->pipeline;
    for (int i = 0; i < pipeline->whole->lookup_count; i++) {
        int value = pipeline->whole->lookups[i].value;
        int rows = step->batch->rows[pipeline->whole->values[value].set];
        memcpy(plan->kept[value], pipeline_input((struct plan *)plan, value),
               sizeof(float) * row_floats(plan, value, rows));
    }
    for (; step->round < plan->chunk_count + pipeline->stage_count - 1; step->round++)
        TRY(pool_try(pipeline->pool, pipeline->device_count, run_device, step, error));
    return STATUS_OK;
}

enum status pipeline_run(struct plan *handle, const struct batch *batch,
                         struct candidate *candidates, struct error *error) {
    struct pipeline_plan *plan = (struct pipeline_plan *)handle;
    struct step step = {plan, batch, candidates, 0};
    plan->chunk_count = plan->kept && !batch->pause ? cut_chunks(plan, batch) : 1;
    if (plan->chunk_count > 1)
        return run_chunks(&step, error);
    for (int s = 0; s < plan->pipeline->stage_count; s++)
        TRY(run_stage(&step, s, 0, batch->rows[ROWS_ALL], error));
    return STATUS_OK;
}

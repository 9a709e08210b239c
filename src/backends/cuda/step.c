// Running a step: the batch is staged, and a CUDA graph or plain launches do the rest.
#include "backends/cuda/feeding.h"
#include "backends/cuda/miss_handler.h"
#include "base/numbers.h"

#include <assert.h>
#include <string.h>

enum { LEAST_CONTEXT = 256 };
// A graph costs about what it saves in three steps. Plain decoding is sure to repeat its shape, but
// a draft or the end of a prompt may not.
enum { DECODE_USES_WITHOUT_GRAPH = 1, USES_WITHOUT_GRAPH = 3 };

static struct step_shape find_shape(const struct plan *plan, const struct batch *batch) {
    struct step_shape shape = {.base = gpu_find_shape(&plan->base, batch),
                               .draws = batch->draws && plan->pinned};
    int context = 0, longest = 0;
    for (int row = 0; row < batch->rows[ROWS_ALL]; row++)
        context = MAX(context, batch->last_visible[row] + 1);
    shape.context = gpu_bucket(context, LEAST_CONTEXT, plan->base.limits.context);
    for (int s = 0; s < batch->sequence_count; s++)
        longest = MAX(longest, batch->sequences[s].row_count);
    // Many rows are worth the slower kernels only if they decode, and then all are outputs.
    int rows = batch->rows[ROWS_ALL];
    shape.repeatable =
        rows <= FEW_ROWS || (rows <= plan->cuda->backend.repeatable_rows &&
                             rows == batch->rows[ROWS_OUTPUT] && longest <= FEW_ROWS);
    shape.decode_only = shape.repeatable && longest <= 1;
    shape.guesses = miss_handler_serves(plan, &shape) && miss_handler_guesses(plan->misses);
    return shape;
}

static struct launcher record_step(const struct plan *plan, const struct step_shape *shape,
                                   const struct batch *supplied) {
    struct launcher launcher = {.gpu = &plan->cuda->gpu, .stream = plan->stream};
    if (shape->base.timed)
        launcher.stamps = cuda_address(plan->device, plan->offsets.stamps);
    size_t temporaries = cuda_record(plan, shape, supplied, &launcher);
    assert(plan->offsets.temporaries + temporaries <= plan->offsets.candidates);
    assert(launcher.count <= cuda_launch_limit(plan->base.program));
    (void)temporaries;
    return launcher;
}

static cudaError_t capture(const struct plan *plan, const struct step_shape *shape,
                           struct step_graph *entry) {
    cudaError_t result = cudaStreamBeginCapture(plan->stream, cudaStreamCaptureModeRelaxed);
    if (result != cudaSuccess)
        return result;
    struct launcher launcher = record_step(plan, shape, NULL);
    cudaGraph_t graph = NULL;
    result = cudaStreamEndCapture(plan->stream, &graph);
    if (launcher.error != cudaSuccess)
        result = launcher.error;
    if (result == cudaSuccess)
        result = cudaGraphInstantiateWithFlags(&entry->graph, graph, 0);
    if (graph)
        cudaGraphDestroy(graph);
    entry->launches = launcher.count;
    return result;
}

// Returns NULL for a shape that is not yet worth a graph.
static struct step_graph *find_graph(struct plan *plan, const struct step_shape *shape) {
    uint64_t uses;
    struct step_graph *entry = &plan->graphs[shape_cache_find(&plan->shapes, shape, &uses)];
    if (!uses && entry->graph) { // that of the evicted shape
        cudaGraphExecDestroy(entry->graph);
        entry->graph = NULL;
    }
    uint64_t needed = shape->decode_only ? DECODE_USES_WITHOUT_GRAPH : USES_WITHOUT_GRAPH;
    return uses >= needed ? entry : NULL;
}

// Only steps of few rows gain from a graph: with many, a kernel takes far longer than its launch. A
// step with supplied embeddings or waves of experts needs the host on its way, and cannot be a
// graph.
static cudaError_t start_step(struct plan *plan, const struct batch *batch,
                              const struct step_shape *shape, int *launches) {
    bool supplied = false;
    for (int row = 0; row < batch->rows[ROWS_ALL]; row++)
        supplied |= batch->tokens[row] == TOKEN_SUPPLIED;
    bool in_waves = plan->feeding && !miss_handler_serves(plan, shape);
    struct step_graph *entry =
        supplied || in_waves || batch->rows[ROWS_ALL] > FEW_ROWS ? NULL : find_graph(plan, shape);
    cudaError_t result = !entry || entry->graph ? cudaSuccess : capture(plan, shape, entry);
    // A graph takes device memory, which another program may have. The step can do without.
    if (result == cudaErrorMemoryAllocation)
        cudaGetLastError();
    if (!entry || result == cudaErrorMemoryAllocation) {
        struct launcher launcher = record_step(plan, shape, supplied ? batch : NULL);
        *launches = launcher.count;
        return launcher.error;
    }
    *launches = entry->launches;
    return result == cudaSuccess ? cudaGraphLaunch(entry->graph, plan->stream) : result;
}

// A kernel is charged from when its input was ready to when the next one's was.
static enum status add_times(struct plan *plan, int launches, double *op_seconds,
                             struct error *error) {
    struct backend *backend = &plan->cuda->backend;
    struct stamp *stamps = cuda_address(plan->base.host, plan->offsets.host_stamps);
    TRY(backend->functions->read(backend, stamps, plan->device + plan->offsets.stamps,
                                 sizeof *stamps * launches, error));
    for (int i = 0; i + 1 < launches; i++)
        op_seconds[stamps[i].op] +=
            (double)(int64_t)(stamps[i + 1].nanoseconds - stamps[i].nanoseconds) * 1e-9;
    return STATUS_OK;
}

// Waits for any copies that a failed step left running, and reports the feed's error.
static enum status end_feeding(struct plan *plan, struct error *error) {
    struct error *failure = &plan->feeding->failure;
    cudaError_t copied = cudaStreamSynchronize(plan->cuda->uploads);
    if (failure->status == STATUS_OK)
        return cuda_check(copied, "copy experts", error);
    *error = *failure;
    failure->status = STATUS_OK;
    return error->status;
}

enum status cuda_run(struct plan *plan, const struct batch *batch, struct candidate *candidates,
                     struct error *error) {
    TRY(cuda_enter(&plan->cuda->backend, error));
    const struct step_shape *shape = &plan->last_shape;
    plan->last_shape = find_shape(plan, batch);
    TRY(gpu_stage_batch(&plan->base, batch, &shape->base, error));
    void *draws = plan->base.host + plan->offsets.host_draws;
    if (shape->draws)
        memcpy(draws, batch->draws, sizeof *batch->draws * batch->rows[ROWS_OUTPUT]);
    int launches = 0;
    size_t picked = gpu_candidates_size(&shape->base);
    cudaError_t started = plan->pinned ? cudaSuccess : cuda_send_batch(plan, shape);
    if (miss_handler_serves(plan, shape))
        miss_handler_start(plan->misses, shape);
    if (started == cudaSuccess)
        started = start_step(plan, batch, shape, &launches);
    if (miss_handler_serves(plan, shape))
        miss_handler_finish(plan->misses);
    if (started == cudaSuccess && picked && !plan->pinned)
        started = cudaMemcpyAsync(plan->base.host + plan->base.layout.host_candidates,
                                  plan->device + plan->offsets.candidates, picked,
                                  cudaMemcpyDeviceToHost, plan->stream);
    cudaError_t ended = cudaStreamSynchronize(plan->stream);
    if (plan->feeding)
        TRY(end_feeding(plan, error));
    TRY(cuda_check(started, "start a step", error));
    TRY(cuda_check(ended, "run a step", error));
    gpu_read_candidates(&plan->base, &shape->base, candidates);
    if (shape->draws)
        memcpy(batch->draws, draws, sizeof *batch->draws * batch->rows[ROWS_OUTPUT]);
    return batch->op_seconds ? add_times(plan, launches, batch->op_seconds, error) : STATUS_OK;
}

enum status cuda_fetch(struct plan *plan, int value, int first, int count, float *rows,
                       struct error *error) {
    struct backend *backend = &plan->cuda->backend;
    size_t width = (size_t)plan->base.program->values[value].width;
    return backend->functions->read(backend, rows,
                                    cuda_floats(plan, &plan->last_shape, value) + first * width,
                                    sizeof *rows * count * width, error);
}

#include "backends/cuda/record.h"

#include "backends/cuda/pack.h"
#include "base/numbers.h"

#include <assert.h>

float *recorder_floats(const struct recorder *recorder, int value) {
    return cuda_floats(recorder->plan, recorder->shape, value);
}

uint16_t *recorder_operand(const struct recorder *recorder, int value) {
    return cuda_operand(recorder->plan, recorder->shape, value);
}

const float *recorder_vector(const struct recorder *recorder, int constant) {
    const struct plan *plan = recorder->plan;
    return constant == NONE
               ? NULL
               : cuda_address(plan->device, plan->base.layout.constants + sizeof(float) * constant);
}

void *recorder_reserve(struct recorder *recorder, size_t size) {
    const struct plan *plan = recorder->plan;
    return cuda_address(plan->device,
                        plan->offsets.temporaries + gpu_temporary(&recorder->temporaries, size));
}

bool recorder_tiled(const struct recorder *recorder, int rows) {
    return rows > GEMV_ROWS && recorder->launcher->gpu->warpgroups;
}

// Chains of norms

// Whether the deferred chain writes a value, not counting its last `but_last` steps.
static bool chain_writes(const struct recorder *recorder, int value, int but_last) {
    for (int i = 0; i < recorder->chain_count - but_last; i++)
        if (recorder->program->ops[recorder->chain_first + i].out == value)
            return true;
    return false;
}

static struct norm_step norm_step(const struct recorder *recorder, const struct op *op) {
    return (struct norm_step){.in = recorder_floats(recorder, op->in),
                              .weight = recorder_vector(recorder, op->norm.weight),
                              .addend = recorder_floats(recorder, op->norm.addend),
                              .out = recorder_floats(recorder, op->out),
                              .epsilon = op->norm.epsilon,
                              .scale = op->norm.scale};
}

// Builds the deferred chain's job. Its kernel also does the ops up to `last`, so it stores only the
// values that ops after those read.
static struct chain_job take_chain(struct recorder *recorder, int last) {
    const struct op *ops = recorder->program->ops + recorder->chain_first;
    int rows = recorder->shape->base.rows[ops->set];
    struct chain_job chain = {.count = recorder->chain_count,
                              .rows = rows,
                              .width = ops->norm.span,
                              .tiled = recorder_tiled(recorder, rows)};
    for (int i = 0; i < chain.count; i++) {
        const struct value_use *use = &recorder->plan->values[ops[i].out];
        struct norm_step *step = &chain.steps[i];
        *step = norm_step(recorder, &ops[i]);
        step->adds_previous = i > 0 && ops[i].norm.addend == ops[i - 1].out;
        if (step->adds_previous)
            step->addend = NULL;
        if (i > 0 && ops[i].in == ops[i - 1].out)
            step->in = NULL;
        if (use->float_reader <= last)
            step->out = NULL;
        if (use->operand_reader > last)
            step->operand = recorder_operand(recorder, ops[i].out);
    }
    recorder->chain_count = 0;
    return chain;
}

void recorder_flush(struct recorder *recorder) {
    struct launcher *launcher = recorder->launcher;
    launcher->op = recorder->op - 1;
    if (recorder->chain_count) {
        struct chain_job chain = take_chain(recorder, recorder->op - 1);
        // The next product must not start while the previous one runs, or its blocks would be
        // spread unevenly over the SMs.
        launcher->fence |=
            chain.rows > GEMV_ROWS && chain.rows <= recorder->plan->cuda->backend.repeatable_rows;
        cuda_launch_chain(launcher, &chain);
    }
    if (recorder->merge.rows)
        cuda_launch_merge(launcher, &recorder->merge);
    recorder->merge.rows = 0;
    recorder->temporaries.used = 0;
    launcher->op = recorder->op;
}

// In a fused merge every block of the product reads all the splits, so they must be few.
static bool merge_is_small(const struct merge_job *merge) {
    int width = merge->splits.heads * merge->cache.value_size;
    return width <= 4096 && merge->splits.capacity * width <= 40 * 1024;
}

// Whether the deferred chain's result is the op's first input, and it writes none of the others.
static bool chain_feeds(const struct recorder *recorder, const struct op *op) {
    int inputs[OPERAND_LIMIT], count = op_inputs(op, inputs);
    for (int i = 1; i < count; i++)
        if (chain_writes(recorder, inputs[i], 0))
            return false;
    return recorder->chain_count && op[-1].out == op->in;
}

bool recorder_fuse(struct recorder *recorder, int last, struct gemv_job *job) {
    const struct op *op = &recorder->program->ops[recorder->op];
    if ((!recorder->chain_count && !recorder->merge.rows) || op[-1].out != op->in)
        return false;
    if (recorder->merge.rows) {
        const struct value_use *use = &recorder->plan->values[op->in];
        if (use->float_reader != NONE || use->operand_reader > last ||
            !merge_is_small(&recorder->merge))
            return false;
        job->merge = recorder->merge;
        recorder->merge.rows = 0;
        return true;
    }
    if (!chain_feeds(recorder, op))
        return false;
    job->chain = take_chain(recorder, last);
    return true;
}

const uint16_t *recorder_wide_input(struct recorder *recorder, bool split) {
    const struct op *op = &recorder->program->ops[recorder->op];
    const uint16_t *own = split ? NULL : recorder_operand(recorder, op->in);
    bool fused = !own && chain_feeds(recorder, op);
    if (!fused)
        recorder_flush(recorder);
    if (own)
        return own;
    struct convert_job job = {.in = recorder_floats(recorder, op->in),
                              .rows = split ? 2 * recorder->rows : recorder->rows,
                              .width = recorder->program->values[op->in].width,
                              .tiled = true,
                              .split = split};
    job.operand = recorder_reserve(recorder, cuda_operand_size(job.rows, job.width));
    if (fused) {
        struct chain_job chain = take_chain(recorder, recorder->op);
        chain.converted = job.operand, chain.split = split;
        recorder->launcher->op--;
        cuda_launch_chain(recorder->launcher, &chain);
        recorder->launcher->op++;
    } else {
        cuda_launch_convert(recorder->launcher, &job);
    }
    return job.operand;
}

static int record_norm(struct recorder *recorder, const struct op *op) {
    if (!cuda_chains(recorder->program, op)) {
        recorder_flush(recorder);
        cuda_launch_norm(recorder->launcher,
                         &(struct norm_job){norm_step(recorder, op), recorder->rows,
                                            recorder->program->values[op->out].width,
                                            op->norm.span});
        return 1;
    }
    // Start a new chain unless this norm fits the current one. Of a chain's results it can read
    // only the latest, which is still in registers.
    if (!recorder->chain_count || recorder->chain_count == CHAIN_LIMIT || op[-1].set != op->set ||
        op[-1].norm.span != op->norm.span || chain_writes(recorder, op->in, 1) ||
        chain_writes(recorder, op->norm.addend, 1)) {
        recorder_flush(recorder);
        recorder->chain_first = recorder->op;
    }
    recorder->chain_count++;
    return 1;
}

// The other ops that work row by row

static void upload(struct launcher *launcher, void *to, const void *from, size_t size) {
    if (!launcher->dry_run && !launcher->error)
        launcher->error = cudaMemcpyAsync(to, from, size, cudaMemcpyHostToDevice, launcher->stream);
    launcher->may_overlap = false;
}

static int record_embed(struct recorder *recorder, const struct op *op) {
    const struct plan *plan = recorder->plan;
    const struct batch *batch = recorder->supplied;
    struct embed_job job = {
        .format = cuda_format(recorder->launcher->gpu,
                              recorder->program->matrices[op->embed.matrix].encoding),
        .weights =
            plan->base.bindings.matrices ? plan->base.bindings.matrices[op->embed.matrix] : NULL,
        .batch = recorder->batch.rows[op->set],
        .out = recorder_floats(recorder, op->out),
        .rows = recorder->rows,
        .width = recorder->program->values[op->out].width,
        .scale = op->embed.scale};
    recorder_flush(recorder);
    // Upload each run of supplied embeddings. The kernel leaves those rows alone.
    for (int first = 0, count = 0; batch && first < job.rows; first += MAX(count, 1)) {
        int row = batch_row(batch, op->set, first);
        for (count = 0; first + count < job.rows; count++)
            if (batch_row(batch, op->set, first + count) != row + count ||
                batch->tokens[row + count] != TOKEN_SUPPLIED)
                break;
        if (count)
            upload(recorder->launcher, job.out + (size_t)first * job.width,
                   batch->embeddings + (size_t)row * job.width, sizeof(float) * count * job.width);
    }
    cuda_launch_embed(recorder->launcher, &job);
    return 1;
}

static int record_gather(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    cuda_launch_gather(recorder->launcher,
                       &(struct gather_job){recorder_floats(recorder, op->in),
                                            recorder->batch.rows[op->set],
                                            recorder_floats(recorder, op->out), recorder->rows,
                                            recorder->program->values[op->out].width});
    return 1;
}

static int record_pick(struct recorder *recorder, const struct op *op) {
    const struct plan *plan = recorder->plan;
    recorder_flush(recorder);
    struct pick_job job = {
        .logits = recorder_floats(recorder, op->in),
        .maxima = recorder_reserve(recorder, sizeof(uint64_t) * PICK_SEGMENTS * recorder->rows),
        .candidates = plan->pinned
                          ? cuda_address(plan->base.host, plan->base.layout.host_candidates)
                          : cuda_address(plan->device, plan->offsets.candidates),
        .rows = recorder->rows,
        .width = recorder->program->values[op->in].width,
        .wanted = recorder->shape->base.candidates};
    if (job.wanted)
        cuda_launch_pick(recorder->launcher, &job);
    if (recorder->shape->draws)
        cuda_launch_draw(
            recorder->launcher,
            &(struct draw_job){
                job.logits,
                recorder_reserve(recorder, sizeof(struct draw_part) * DRAW_PARTS * job.rows),
                cuda_address(plan->base.host, plan->offsets.host_draws), job.rows, job.width});
    return 1;
}

// Small copies are faster in a kernel that reads pinned memory, and large ones on the copy engine.
void cuda_add_copy(const struct plan *plan, struct launcher *launcher, struct begin_job *job,
                   void *to, const void *from, size_t size) {
    if (!size)
        return;
    if (!plan->pinned || size > 4 << 20 || job->copy_count == COPY_LIMIT) {
        upload(launcher, to, from, size);
    } else {
        assert((uintptr_t)to % 16 == 0 && (uintptr_t)from % 16 == 0);
        job->copies[job->copy_count].from = from;
        job->copies[job->copy_count].to = to;
        job->copies[job->copy_count++].size = ROUND_UP(size, 16);
    }
}

static void add_batch_copies(const struct plan *plan, const struct step_shape *shape,
                             struct launcher *launcher, struct begin_job *job) {
    const struct program *program = plan->base.program;
    cuda_add_copy(plan, launcher, job, cuda_address(plan->device, plan->base.layout.batch),
                  cuda_address(plan->base.host, plan->base.layout.host_batch),
                  gpu_batch_layout(&shape->base).size);
    for (int i = 0; i < program->lookup_count; i++) {
        int input = program->lookups[i].value;
        const struct value *value = &program->values[input];
        cuda_add_copy(plan, launcher, job, cuda_floats(plan, shape, input),
                      cuda_address(plan->base.host, plan->base.layout.host_inputs[input]),
                      sizeof(float) * shape->base.rows[value->set] * value->width);
    }
}

cudaError_t cuda_send_batch(const struct plan *plan, const struct step_shape *shape) {
    struct launcher launcher = {.gpu = &plan->cuda->gpu, .stream = plan->stream};
    add_batch_copies(plan, shape, &launcher, &(struct begin_job){0});
    return launcher.error;
}

static struct device_batch locate_batch(const void *block, const struct step_shape *shape) {
    struct gpu_batch_layout layout = gpu_batch_layout(&shape->base);
    struct device_batch batch = {.pages = cuda_address(block, layout.pages),
                                 .sequences = cuda_address(block, layout.sequences)};
    for (int set = 0; set < ROW_SET_COUNT; set++) {
        batch.rows[set] = cuda_address(block, layout.rows[set]);
        batch.spans[set] = cuda_address(block, layout.spans[set]);
    }
    return batch;
}

static void record_begin(struct recorder *recorder) {
    const struct plan *plan = recorder->plan;
    const struct program *program = recorder->program;
    struct begin_job job = {.rope_count = program->rope_count,
                            .rows = recorder->shape->base.rows[ROWS_ALL],
                            .host_rows = recorder->batch.rows[ROWS_ALL]};
    if (plan->pinned) {
        void *host_batch = cuda_address(plan->base.host, plan->base.layout.host_batch);
        job.host_rows = locate_batch(host_batch, recorder->shape).rows[ROWS_ALL];
        add_batch_copies(plan, recorder->shape, recorder->launcher, &job);
    }
    for (int i = 0; i < program->rope_count; i++) {
        job.ropes[i].frequencies = recorder_vector(recorder, program->ropes[i].frequencies);
        job.ropes[i].rotations = cuda_address(plan->device, plan->offsets.rotations[i]);
        job.ropes[i].pairs = program->ropes[i].pairs;
        job.ropes[i].shift = program->ropes[i].shift;
        job.ropes[i].magnitude = program->ropes[i].magnitude;
        job.ropes[i].growth = program->ropes[i].growth;
        job.ropes[i].growth_period = program->ropes[i].growth_period;
        job.ropes[i].planar = program->ropes[i].planar;
        job.ropes[i].multimodal = program->ropes[i].multimodal;
        job.ropes[i].sections[0] = program->ropes[i].sections[0];
        job.ropes[i].sections[1] = program->ropes[i].sections[1];
    }
    if (job.copy_count + job.rope_count)
        cuda_launch_begin(recorder->launcher, &job);
}

typedef int op_recorder(struct recorder *recorder, const struct op *op);

static op_recorder *const op_recorders[] = {
    [OP_EMBED] = record_embed,
    [OP_NORM] = record_norm,
    [OP_LINEAR] = cuda_record_linear,
    [OP_HEAD_LINEAR] = cuda_record_head_linear,
    [OP_STORE] = cuda_record_store,
    [OP_ATTEND] = cuda_record_attend,
    [OP_ROUTE] = cuda_record_route,
    [OP_EXPERTS] = cuda_record_experts,
    [OP_GATHER] = record_gather,
    [OP_PICK] = record_pick,
    [OP_PERMUTE] = cuda_record_permute,
    [OP_MAP] = cuda_record_map,
    [OP_LAYER_NORM] = cuda_record_layer_norm,
    [OP_CONVOLVE] = cuda_record_convolve,
    [OP_FILTER] = cuda_record_filter,
    [OP_BAND] = cuda_record_band,
    [OP_CAUSAL_CONV] = cuda_record_causal_conv,
    [OP_SCAN] = cuda_record_scan,
    [OP_GATED_NORM] = cuda_record_gated_norm,
    [OP_ROW_GATE] = cuda_record_row_gate,
    [OP_JOIN] = cuda_record_join,
    [OP_FOLD] = cuda_record_streams,
    [OP_SPREAD] = cuda_record_streams,
    [OP_MATCH] = cuda_record_streams,
    [OP_INDEX] = cuda_record_index,
    [OP_SPARSE_ATTEND] = cuda_record_sparse_attend,
};

bool cuda_has_kernel(enum op_kind kind) {
    return kind < COUNT_OF(op_recorders) && op_recorders[kind];
}

size_t cuda_record(const struct plan *plan, const struct step_shape *shape,
                   const struct batch *supplied, struct launcher *launcher) {
    struct recorder recorder = {
        .plan = plan,
        .program = plan->base.program,
        .shape = shape,
        .supplied = supplied,
        .launcher = launcher,
        .batch = locate_batch(cuda_address(plan->device, plan->base.layout.batch), shape)};
    record_begin(&recorder);
    while (recorder.op < plan->base.program->op_count) {
        const struct op *op = &plan->base.program->ops[recorder.op];
        recorder.rows = shape->base.rows[op->set];
        launcher->op = recorder.op;
        if (!recorder.merge.rows) // a deferred merge still needs the splits
            recorder.temporaries.used = 0;
        if (!recorder.rows)
            recorder_flush(&recorder);
        int taken = recorder.rows ? op_recorders[op->kind](&recorder, op) : 1;
        recorder.op += taken;
    }
    recorder_flush(&recorder);
    if (shape->base.timed)
        cuda_launch_end(launcher);
    return recorder.temporaries.peak;
}

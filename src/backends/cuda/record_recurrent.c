// The ops of recurrent layers, and the gates that come with them.
#include "backends/cuda/record.h"

static int width_of(const struct recorder *recorder, int value) {
    return value == NONE ? 0 : recorder->program->values[value].width;
}

// A column of a value's first row; NULL for NONE.
static const float *column_of(const struct recorder *recorder, int value, int column) {
    return value == NONE ? NULL
                         : cuda_address(recorder_floats(recorder, value), sizeof(float) * column);
}

static struct state_view view_state(const struct recorder *recorder, int cache) {
    return (struct state_view){
        recorder->batch.sequences, recorder->batch.pages,
        backend_cache_offset(&recorder->plan->cuda->backend, recorder->program, cache),
        recorder->shape->base.sequences};
}

static struct causal_conv_job describe_conv(const struct recorder *recorder, const struct op *op) {
    const struct op_causal_conv *conv = &op->causal_conv;
    return (struct causal_conv_job){.state = view_state(recorder, conv->cache),
                                    .in = column_of(recorder, op->in, conv->first_column),
                                    .weights = recorder_vector(recorder, conv->weights),
                                    .bias = recorder_vector(recorder, conv->bias),
                                    .out = recorder_floats(recorder, op->out),
                                    .rows = recorder->rows,
                                    .in_stride = width_of(recorder, op->in),
                                    .channels = conv->channels,
                                    .taps = conv->taps,
                                    .activation = conv->activation};
}

static struct scan_job describe_scan(const struct recorder *recorder, const struct op *op) {
    const struct op_scan *scan = &op->scan;
    return (struct scan_job){.state = view_state(recorder, scan->cache),
                             .q = column_of(recorder, op->in, scan->query_column),
                             .k = column_of(recorder, op->in, scan->key_column),
                             .v = column_of(recorder, op->in, scan->value_column),
                             .steps = column_of(recorder, scan->steps, scan->step_column),
                             .strengths =
                                 column_of(recorder, scan->strengths, scan->strength_column),
                             .step_bias = recorder_vector(recorder, scan->step_bias),
                             .decay_rates = recorder_vector(recorder, scan->decay_rates),
                             .skips = recorder_vector(recorder, scan->skips),
                             .out = recorder_floats(recorder, op->out),
                             .in_stride = width_of(recorder, op->in),
                             .step_stride = width_of(recorder, scan->steps),
                             .strength_stride = width_of(recorder, scan->strengths),
                             .heads = scan->heads,
                             .key_heads = scan->key_heads,
                             .key_size = scan->key_size,
                             .value_size = scan->value_size,
                             .tiled_heads = scan->tiled};
}

static struct gated_norm_job describe_norm(const struct recorder *recorder, const struct op *op) {
    const struct op_gated_norm *norm = &op->gated_norm;
    return (struct gated_norm_job){.in = recorder_floats(recorder, op->in),
                                   .gate = column_of(recorder, norm->gate, norm->gate_column),
                                   .weight = recorder_vector(recorder, norm->weight),
                                   .out = recorder_floats(recorder, op->out),
                                   .operand = recorder_operand(recorder, op->out),
                                   .rows = recorder->rows,
                                   .width = width_of(recorder, op->in),
                                   .span = norm->span,
                                   .gate_stride = width_of(recorder, norm->gate),
                                   .activation = norm->activation,
                                   .epsilon = norm->epsilon,
                                   .gate_first = norm->gate_first,
                                   .tiled = recorder_tiled(recorder, recorder->rows)};
}

// Whether the next op is of this kind, and is the only one to read the op's result.
static bool only_feeds(const struct recorder *recorder, const struct op *op, enum op_kind kind) {
    int next = (int)(op - recorder->program->ops) + 1;
    return next < recorder->program->op_count && op[1].kind == kind &&
           recorder->plan->values[op->out].float_reader == next;
}

// Whether a convolution and the two ops after it are what `struct mixer_job` describes.
static bool starts_mixer(const struct recorder *recorder, const struct op *op) {
    if (!only_feeds(recorder, op, OP_SCAN) || !only_feeds(recorder, op + 1, OP_GATED_NORM))
        return false;
    const struct op_scan *scan = &op[1].scan;
    const struct op_gated_norm *norm = &op[2].gated_norm;
    int keys = scan->key_heads * scan->key_size;
    bool in_order = scan->query_column == 0 && scan->key_column == keys &&
                    scan->value_column == 2 * keys &&
                    op->causal_conv.channels == 2 * keys + scan->heads * scan->value_size;
    bool delta = op[1].in == op->out && scan->steps != op->out && scan->strengths != op->out &&
                 scan->strengths != NONE && scan->skips == NONE;
    bool norms_heads = op[2].in == op[1].out && norm->span == scan->value_size &&
                       norm->gate != NONE && norm->gate != op[1].out && !norm->gate_first;
    return in_order && delta && norms_heads && scan->value_size <= MIXER_VALUE_LIMIT &&
           scan->key_heads <= MIXER_KEY_HEAD_LIMIT;
}

int cuda_record_causal_conv(struct recorder *recorder, const struct op *op) {
    const struct plan *plan = recorder->plan;
    recorder_flush(recorder);
    struct causal_conv_job job = describe_conv(recorder, op);
    if (!recorder_repeats(recorder) || !starts_mixer(recorder, op)) {
        cuda_launch_causal_conv(recorder->launcher, &job);
        return 1;
    }
    recorder->launcher->op++;
    cuda_launch_mixer(recorder->launcher,
                      &(struct mixer_job){job, describe_scan(recorder, op + 1),
                                          describe_norm(recorder, op + 2),
                                          cuda_address(plan->device, plan->offsets.tickets)});
    return 3;
}

int cuda_record_scan(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct chunked_scan_job job = {describe_scan(recorder, op), .rows = recorder->rows};
    if (recorder_repeats(recorder) || !recorder->launcher->gpu->bf16 || op->scan.value_column % 4) {
        cuda_launch_scan(recorder->launcher, &job.scan);
        return 1;
    }
    job.chunks = recorder_reserve(recorder, cuda_scan_chunks_size(&job));
    cuda_launch_chunked_scan(recorder->launcher, &job);
    return 1;
}

int cuda_record_gated_norm(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct gated_norm_job job = describe_norm(recorder, op);
    cuda_launch_gated_norm(recorder->launcher, &job);
    return 1;
}

// Whether the result is only the addend of experts, and the gate is their router's input.
static bool gates_shared_expert(const struct recorder *recorder, const struct op *op) {
    if (!only_feeds(recorder, op, OP_EXPERTS) || op[1].experts.addend != op->out ||
        op[1].in == op->out)
        return false;
    const struct op *route = program_writer(recorder->program, op[1].experts.route);
    return route && route->in == op->row_gate.gate;
}

int cuda_record_row_gate(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct row_gate_job job = {.in = recorder_floats(recorder, op->in),
                               .gate = recorder_floats(recorder, op->row_gate.gate),
                               .weights = recorder_vector(recorder, op->row_gate.weights),
                               .addend = recorder_floats(recorder, op->row_gate.addend),
                               .out = recorder_floats(recorder, op->out),
                               .rows = recorder->rows,
                               .width = width_of(recorder, op->in),
                               .gate_width = width_of(recorder, op->row_gate.gate)};
    if (recorder_repeats(recorder) && gates_shared_expert(recorder, op))
        recorder->gate = job;
    else
        cuda_launch_row_gate(recorder->launcher, &job);
    return 1;
}

int cuda_record_join(struct recorder *recorder, const struct op *op) {
    recorder_flush(recorder);
    struct join_job job = {.head = recorder_floats(recorder, op->in),
                           .tail = recorder_floats(recorder, op->join.tail),
                           .out = recorder_floats(recorder, op->out),
                           .rows = recorder->rows,
                           .head_width = width_of(recorder, op->in),
                           .tail_width = width_of(recorder, op->join.tail)};
    cuda_launch_join(recorder->launcher, &job);
    return 1;
}

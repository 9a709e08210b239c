// The gates and joins that come with recurrent layers.
#include "backends/cuda/kernels/chain.cuh"
#include "backends/cuda/kernels/row_gate.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / 32, HEAD_LIMIT = 128;

// A team takes one span: a warp if that is a head, or else the block. Each thread keeps its first
// HELD elements in registers, which are all unless the span is very long.
template <int TEAM, int HELD>
__global__ void __launch_bounds__(THREADS)
    gated_norm_kernel(PARAMETER gated_norm_job job, PARAMETER pdl_link link) {
    __shared__ block_sum sum;
    link.start();
    if (TEAM > 32)
        sum.open(THREADS);
    int spans = job.width / job.span, index = (blockIdx.x * THREADS + threadIdx.x) / TEAM;
    int row = index / spans, start = index % spans * job.span, own = threadIdx.x % TEAM;
    float weights[HELD], held[HELD], gates[HELD], squares = 0;
#pragma unroll
    for (int k = 0; k < HELD; k++)
        weights[k] = job.weight[start + MIN(own + TEAM * k, job.span - 1)];
    link.wait();
    if (row >= job.rows)
        return;
    const float *in = job.in + (size_t)row * job.width + start;
    auto gate_at = [&](int i) {
        return job.gate ? job.gate[(size_t)row * job.gate_stride + start + i] : 0;
    };
    auto factor = [&](float gate) { return job.gate ? activate(job.activation, gate) : 1; };
    auto measure = [&](float x, float by) {
        float measured = job.gate_first ? x * by : x;
        squares = fmaf(measured, measured, squares);
    };
    auto write = [&](int i, float x) {
        if (job.out)
            job.out[(size_t)row * job.width + start + i] = x;
        if (job.operand)
            job.operand[operand_index(row, start + i, job.width, job.tiled)] =
                (uint16_t)pack_bf16(x, 0);
    };
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        int i = MIN(own + TEAM * k, job.span - 1);
        held[k] = in[i], gates[k] = gate_at(i);
    }
#pragma unroll
    for (int k = 0; k < HELD; k++)
        measure(own + TEAM * k < job.span ? held[k] : 0, gates[k] = factor(gates[k]));
    for (int i = own + TEAM * HELD; i < job.span; i += TEAM)
        measure(in[i], factor(gate_at(i)));
    squares = TEAM == 32 ? warp_sum(squares) : sum.add(squares);
    float inverse = rsqrtf(squares / (float)job.span + job.epsilon);
#pragma unroll
    for (int k = 0; k < HELD; k++)
        if (own + TEAM * k < job.span)
            write(own + TEAM * k, held[k] * gates[k] * inverse * weights[k]);
    for (int i = own + TEAM * HELD; i < job.span; i += TEAM)
        write(i, in[i] * factor(gate_at(i)) * inverse * job.weight[start + i]);
}

constexpr int ROW_THREADS = ROW_GATE_THREADS, ROW_EACH = 8;

// A block takes one row.
__global__ void row_gate_kernel(PARAMETER row_gate_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    size_t start = (size_t)blockIdx.x * job.width;
    float in[ROW_EACH], addends[ROW_EACH];
    auto load = [&](int first) {
#pragma unroll
        for (int k = 0; k < ROW_EACH; k++) {
            int i = MIN(first + k * ROW_THREADS, job.width - 1);
            in[k] = job.in[start + i];
            addends[k] = job.addend ? job.addend[start + i] : 0;
        }
    };
    load(threadIdx.x);
    float factor = row_gate_factor<ROW_THREADS>(job, blockIdx.x);
    for (int first = threadIdx.x; first < job.width; first += ROW_EACH * ROW_THREADS) {
        if (first >= ROW_THREADS)
            load(first);
#pragma unroll
        for (int k = 0; k < ROW_EACH; k++)
            if (first + k * ROW_THREADS < job.width)
                job.out[start + first + k * ROW_THREADS] = fmaf(in[k], factor, addends[k]);
    }
}

__global__ void join_kernel(PARAMETER join_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    int column = blockIdx.y * ROW_THREADS + threadIdx.x, width = job.head_width + job.tail_width;
    size_t row = blockIdx.x;
    if (column < width)
        job.out[row * width + column] =
            column < job.head_width ? job.head[row * job.head_width + column]
                                    : job.tail[row * job.tail_width + column - job.head_width];
}

} // namespace

void cuda_launch_gated_norm(launcher *launcher, const gated_norm_job *job) {
    int spans = job->rows * (job->width / job->span);
    if (job->span <= HEAD_LIMIT)
        launch(launcher, gated_norm_kernel<32, HEAD_LIMIT / 32>, DIVIDE_UP(spans, WARPS), THREADS,
               0, *job);
    else
        launch(launcher, gated_norm_kernel<THREADS, 10>, spans, THREADS, 0, *job);
}

void cuda_launch_row_gate(launcher *launcher, const row_gate_job *job) {
    launch(launcher, row_gate_kernel, job->rows, ROW_THREADS, 0, *job);
}

void cuda_launch_join(launcher *launcher, const join_job *job) {
    dim3 grid(job->rows, DIVIDE_UP(job->head_width + job->tail_width, ROW_THREADS));
    launch(launcher, join_kernel, grid, ROW_THREADS, 0, *job);
}

// The factor of an OP_ROW_GATE, which has a kernel of its own or is fused into the experts' sum.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_ROW_GATE_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_ROW_GATE_CUH

#include "backends/cuda/kernels/product.cuh"

constexpr int ROW_GATE_THREADS = 256;

// A smaller block adds in the order in which ROW_GATE_THREADS would, and so gets the same bits.
template <int THREADS> DEVICE float row_gate_factor(const row_gate_job &job, int row) {
    constexpr int EACH = ROW_GATE_THREADS / THREADS;
    __shared__ float warp_sums[ROW_GATE_THREADS / 32];
    const float *gate = job.gate + (size_t)row * job.gate_width;
    float sums[EACH] = {}, sum = 0;
#pragma unroll 4
    for (int first = threadIdx.x; first < job.gate_width; first += ROW_GATE_THREADS) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int at = first + i * THREADS, read = min(at, job.gate_width - 1);
            float next = fmaf(job.weights[read], __ldcg(gate + read), sums[i]);
            sums[i] = at == read ? next : sums[i];
        }
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        sums[i] = warp_sum(sums[i]);
        if (threadIdx.x % 32 == 0)
            warp_sums[(i * THREADS + threadIdx.x) / 32] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (float part : warp_sums)
        sum += part;
    return activate(ACTIVATE_SIGMOID, sum);
}

#endif

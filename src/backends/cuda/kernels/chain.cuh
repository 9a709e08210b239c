// Consecutive RMS norms of one row, fused. Both the chain kernel and the GEMV use this code with
// the same warps, so that both give the same bits.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_CHAIN_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_CHAIN_CUH

#include "backends/cuda/kernels/common.cuh"

// A quad is four adjacent columns. A warp takes two or three runs of a quad for each lane.
constexpr int CHAIN_WARP_LIMIT = 16, QUAD_RUN = 4 * 32;

template <int QUADS> SHARED_CODE int chain_threads(int width) {
    return 32 * DIVIDE_UP(width, QUADS * QUAD_RUN);
}

// Calls `use` with how many quads a thread has, as a constant.
#pragma nv_exec_check_disable
template <class Use> SHARED_CODE void with_quads(int width, Use use) {
    static_assert(3 * CHAIN_WARP_LIMIT * QUAD_RUN == CHAIN_WIDTH_LIMIT);
    if (width <= 2 * CHAIN_WARP_LIMIT * QUAD_RUN)
        use(constant<2>());
    else
        use(constant<3>());
}

// One sum over the block's first `threads`, in shared memory. Any other warps must `pass` it, since
// racecheck reports false hazards after a barrier that they skip.
struct alignas(16) block_sum {
    float warps[CHAIN_WARP_LIMIT];

    // May run before the PDL wait.
    __device__ __forceinline__ void open(int threads) {
        if (threadIdx.x < CHAIN_WARP_LIMIT && 32 * (int)threadIdx.x >= threads)
            warps[threadIdx.x] = 0;
    }

    static __device__ __forceinline__ void pass() {
        sync_threads(1, blockDim.x);
    }

    __device__ __forceinline__ float add(float value) {
        value = warp_sum(value);
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = value;
        pass();
        float4 four = ((const float4 *)warps)[threadIdx.x % (CHAIN_WARP_LIMIT / 4)];
        return warp_sum<CHAIN_WARP_LIMIT / 4>((four.x + four.y) + (four.z + four.w));
    }
};

// A thread's part of a row.
template <int QUADS> struct row_fragment {
    float4 quads[QUADS];

    // Quads past the row's end, or all without a row, are `otherwise`.
    __device__ __forceinline__ void load(const float *row, size_t first, int left,
                                         float otherwise) {
#pragma unroll
        for (int q = 0; q < QUADS; q++)
            quads[q] = row && q * QUAD_RUN < left
                           ? *(const float4 *)(row + first + q * QUAD_RUN)
                           : make_float4(otherwise, otherwise, otherwise, otherwise);
    }

    // Calls `use(columns from the first, quad)` for the quads that are within the row.
    template <class Use> __device__ __forceinline__ void each(int left, Use use) const {
#pragma unroll
        for (int q = 0; q < QUADS; q++)
            if (q * QUAD_RUN < left)
                use(q * QUAD_RUN, quads[q]);
    }
};

// Does the PDL wait and runs the chain, on the block's first `chain_threads`. Then calls
// `use(column, quad)` for this thread's part of the final result.
template <int QUADS, bool TILED, class Use>
DEVICE void chain_steps(const chain_job &chain, const pdl_link &link, int row, bool stores,
                        Use use) {
    // As far as registers allow, weights are loaded this many steps before they are needed.
    constexpr int AHEAD = QUADS == 2 ? 2 : 1;
    __shared__ block_sum sums[CHAIN_LIMIT];
    int threads = chain_threads<QUADS>(chain.width);
    unsigned column = threadIdx.x / 32 * QUADS * QUAD_RUN + threadIdx.x % 32 * 4;
    int left = chain.width - column;
    size_t first = (size_t)row * chain.width + column;
    float inverse_width = kept(__fdividef(1, (float)chain.width));
    row_fragment<QUADS> x = {}, weights[AHEAD], addends;
#pragma unroll
    for (int s = 0; s < CHAIN_LIMIT; s++) {
        const float *weight = s < chain.count ? chain.steps[s].weight : nullptr;
        if (s < AHEAD)
            weights[s].load(weight, column, left, 1);
        else if (weight && 32 * (int)threadIdx.x < chain.width)
            prefetch_line(weight + 32 * threadIdx.x);
        sums[s].open(threads);
    }
    link.wait();
    // Unrolled, a step's parameters are operands and need no loads.
#pragma unroll
    for (int s = 0; s < CHAIN_LIMIT; s++) {
        if (s && s == chain.count)
            break;
        const norm_step &step = chain.steps[s];
        if (s && step.adds_previous)
            addends = x;
        if (!s || step.in)
            x.load(step.in, first, left, 0);
        if (!s || !step.adds_previous)
            addends.load(step.addend, first, left, 0);
        __syncwarp(); // or the compiler would put some of these loads after the wait for others
        float squares = 0;
#pragma unroll
        for (const float4 &v : x.quads)
            squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
        float inverse = rsqrtf(fmaf(sums[s].add(squares), inverse_width, step.epsilon));
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            float4 &v = x.quads[q], &w = weights[s % AHEAD].quads[q], &a = addends.quads[q];
            v = make_float4(step.scale * fmaf(w.x, v.x * inverse, a.x),
                            step.scale * fmaf(w.y, v.y * inverse, a.y),
                            step.scale * fmaf(w.z, v.z * inverse, a.z),
                            step.scale * fmaf(w.w, v.w * inverse, a.w));
        }
        if (s + AHEAD < CHAIN_LIMIT && s + AHEAD < chain.count)
            weights[s % AHEAD].load(chain.steps[(s + AHEAD) % CHAIN_LIMIT].weight, column, left, 1);
        if (stores && step.out)
            x.each(left, [&](int at, float4 quad) { *(float4 *)(step.out + first + at) = quad; });
        if (stores && step.operand)
            x.each(left, [&](int at, float4 quad) {
                store_operand_quad(step.operand, row, column + at, chain.width,
                                   TILED && chain.tiled, quad);
            });
    }
    x.each(left, [&](int at, float4 quad) { use(column + at, quad); });
}

#endif

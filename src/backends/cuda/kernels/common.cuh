// What all kernels share: launching, programmatic dependent launch (PDL), warp reductions and the
// layout of operands.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_COMMON_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_COMMON_CUH

#include "backends/cuda/kernels/jobs.h"
#include "backends/cuda/kernels/ptx.cuh"
#include "base/numbers.h"

#include <math.h>

#define PARAMETER const __grid_constant__

constexpr unsigned ALL_LANES = 0xffffffffu;
// Registers a thread, such that two kernels fit an SM together: a block of 12 warps beside one of
// 16, or without PDL beside another of 12.
constexpr int SHARING_REGISTERS = HAS_OVERLAP ? 72 : 80;

// Passes a number to a generic lambda as a compile-time constant.
template <int VALUE> struct constant {
    __host__ __device__ constexpr int operator()() const {
        return VALUE;
    }
};

// Prefetches a kernel's parameters into the constant cache, which is cold at each launch. The test
// of `sum` only keeps the compiler from dropping the reads.
template <class Job> DEVICE void prefetch_parameters(const Job &job) {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < (int)sizeof job / 4; i += 16)
        sum |= ((const int *)&job)[i];
    if (sum == 0)
        __nanosleep(0);
}

// With PDL a kernel starts while earlier ones still run. `start` lets the next kernel begin, and
// `wait` blocks until the previous one has ended. Before `wait` returns, a kernel writes nothing to
// device memory, and reads only weights, the batch and what earlier steps stored.
struct pdl_link {
    stamp *stamp_at;
    int op;
    bool fence;

    __device__ void start() const {
        if (!fence)
            start_next_kernel();
    }

    // The branch comes first, since the compiler moves a wait ahead of all else between branches.
    __device__ void wait() const {
        if (stamp_at && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
            wait_for_previous_kernel();
            *stamp_at = {device_nanoseconds(), op};
        }
        wait_for_previous_kernel();
        if (fence)
            start_next_kernel();
    }

    __device__ void start_and_wait() const {
        start();
        wait();
    }
};

template <class Job>
static void launch(launcher *to, void (*kernel)(Job, pdl_link), dim3 grid, int threads,
                   int shared_bytes, const Job &job, unsigned cluster_height = 1) {
    pdl_link link = {to->stamps ? to->stamps + to->count : nullptr, to->op, to->fence};
    cudaLaunchAttribute options[2] = {};
    cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)shared_bytes, to->stream, options};
    if (to->may_overlap && to->gpu->overlaps) {
        options[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        options[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_height > 1) {
        options[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        options[config.numAttrs++].val.clusterDim = {1, cluster_height, 1};
    }
    to->count++;
    to->may_overlap = true;
    to->fence = false;
    if (to->preloads && !to->error)
        cuda_preload(to, (const void *)kernel, &config);
    if (to->dry_run || to->error)
        return;
    // Two kernels share an SM only if they ask for the same split of L1 and shared memory.
    if (to->gpu->overlaps)
        to->error = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                         cudaSharedmemCarveoutMaxShared);
    // Always the same limit, since graphs and other threads rely on it.
    if (!to->error && to->gpu->profile_threads)
        to->error = cuda_limit_occupancy(to->gpu, (const void *)kernel, &config);
    else if (!to->error && shared_bytes > 32 * 1024)
        to->error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         cuda_dynamic_shared_limit(to->gpu));
    if (!to->error)
        to->error = cudaLaunchKernelEx(&config, kernel, job, link);
}

// The same value, but one that the compiler must keep in a register. It would rather work it out
// again after the PDL wait, or in each turn of a loop. A whole warp calls it.
template <class Type> DEVICE Type kept(Type value) {
    return __shfl_sync(ALL_LANES, value, threadIdx.x % 32);
}

// Over each run of LANES lanes.
template <int LANES = 32> DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = 32> DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// A sort key: larger for the larger value, and among equals for the lower index. NaN is largest.
DEVICE uint64_t rank_key(float value, int index) {
    uint32_t bits = __float_as_uint(value + 0.0f);
    uint32_t order = value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
    return (uint64_t)order << 32 | ~(uint32_t)index;
}

// A tiled operand is [rows / 128][tiles][128][64] with the 128-byte swizzle, as wgmma reads it from
// shared memory. Columns are permuted to match the order of the weights in a tile.
DEVICE size_t operand_index(int row, int column, int width, bool tiled) {
    int tiles = DIVIDE_UP(width, TILE_COLUMNS);
    if (!tiled)
        return (size_t)row * tiles * TILE_COLUMNS + column;
    int piece = (column >> 1 ^ row) & 7, within = (column >> 4 & 3) * 2 + (column & 1);
    size_t block = (size_t)(row / WIDE_ROWS) * tiles + column / TILE_COLUMNS;
    return (block * WIDE_ROWS + row % WIDE_ROWS) * TILE_COLUMNS + piece * 8 + within;
}

DEVICE void store_operand_pair(uint16_t *operand, int row, int column, int width, bool tiled,
                               float first, float second) {
    *(uint32_t *)(operand + operand_index(row, column, width, tiled)) = pack_bf16(first, second);
}

// Whole tiles are written by 16 adjacent lanes each, four columns to a lane.
DEVICE void store_operand_quad(uint16_t *operand, int row, int column, int width, bool tiled,
                               float4 values) {
    uint2 pairs = make_uint2(pack_bf16(values.x, values.y), pack_bf16(values.z, values.w));
    if (tiled) {
        // Lanes 16 columns apart trade a pair, so that a warp fills whole sectors in one store.
        bool second = column & 16;
        unsigned lanes = ROUND_UP(width, TILE_COLUMNS) - (column & ~127) < 128 ? 0xffff : ALL_LANES;
        uint32_t traded = __shfl_xor_sync(lanes, second ? pairs.x : pairs.y, 4);
        pairs = second ? make_uint2(traded, pairs.y) : make_uint2(pairs.x, traded);
        column = second ? column - 14 : column;
    }
    *(uint2 *)(operand + operand_index(row, column, width, tiled)) = pairs;
}

DEVICE float4 load_bf16_quad(const uint16_t *from) {
    uint2 pairs = *(const uint2 *)from;
    float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
    return make_float4(low.x, low.y, high.x, high.y);
}

// The error of rounding to bf16.
DEVICE float4 bf16_remainder(float4 v) {
    float2 low = unpack_bf16(pack_bf16(v.x, v.y)), high = unpack_bf16(pack_bf16(v.z, v.w));
    return make_float4(v.x - low.x, v.y - low.y, v.z - high.x, v.w - high.y);
}

#endif

// Draws a token from the softmax of a row by the Gumbel-max trick: it is the one whose scaled logit
// is the largest after Gumbel noise has been added to each. The same pass sums the weights.
#include "backends/cuda/kernels/common.cuh"
#include "program/draw.h"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / 32, AT_ONCE = 16, RUN = THREADS * AT_ONCE;
constexpr float NO_LOGIT = -3e38f; // finite, so that a difference of two is a number

DEVICE uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Winners have small values of `unit`, which keep all 32 bits of the hash.
DEVICE float gumbel_noise(uint64_t seed, int token) {
    uint32_t bits = scramble(scramble(token + (uint32_t)seed) ^ (uint32_t)(seed >> 32));
    float unit = fminf(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return -__logf(-log1pf(-unit));
}

DEVICE draw_part merge(draw_part a, draw_part b) {
    float largest = fmaxf(a.largest, b.largest);
    return {MAX(a.winner, b.winner), largest,
            a.total * __expf(a.largest - largest) + b.total * __expf(b.largest - largest)};
}

DEVICE draw_part merge_lanes(draw_part part) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        part = merge(part, {__shfl_xor_sync(ALL_LANES, part.winner, distance),
                            __shfl_xor_sync(ALL_LANES, part.largest, distance),
                            __shfl_xor_sync(ALL_LANES, part.total, distance)});
    return part;
}

SHARED_CODE int count_parts(int width) {
    return MIN(DIVIDE_UP(width, RUN), DRAW_PARTS);
}

__global__ void __launch_bounds__(THREADS)
    draw_parts_kernel(PARAMETER draw_job job, PARAMETER pdl_link link) {
    __shared__ draw wanted;
    __shared__ draw_part parts[WARPS];
    link.start();
    if (threadIdx.x == 0) // one read across the bus for the block
        wanted = job.draws[blockIdx.y];
    __syncthreads();
    link.wait();
    if (wanted.temperature == 0)
        return;
    const float *logits = job.logits + (size_t)blockIdx.y * job.width;
    // A smaller temperature would overflow, and would draw the same.
    float scale = 1 / fmaxf(wanted.temperature, 1e-20f);
    draw_part part = {0, NO_LOGIT, 0};
    for (int first = blockIdx.x * RUN + threadIdx.x; first < job.width; first += gridDim.x * RUN) {
        float x[AT_ONCE];
        draw_part run = {0, NO_LOGIT, 0};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            x[i] = logits[min(first + i * THREADS, job.width - 1)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            x[i] = scale * (wanted.cap == 0 ? x[i] : wanted.cap * tanhf(x[i] / wanted.cap));
            x[i] = first + i * THREADS < job.width ? x[i] : -INFINITY;
            run.largest = fmaxf(run.largest, x[i]);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int token = first + i * THREADS;
            uint64_t key = rank_key(x[i] + gumbel_noise(wanted.seed, token), token);
            run.winner = MAX(run.winner, key);
            run.total += __expf(x[i] - run.largest);
        }
        part = merge(part, run);
    }
    part = merge_lanes(part);
    if (threadIdx.x % 32 == 0)
        parts[threadIdx.x / 32] = part;
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    part = merge_lanes(threadIdx.x < WARPS ? parts[threadIdx.x] : draw_part{0, NO_LOGIT, 0});
    if (threadIdx.x == 0)
        job.parts[blockIdx.y * DRAW_PARTS + blockIdx.x] = part;
}

// A warp takes a row.
__global__ void draw_kernel(PARAMETER draw_job job, PARAMETER pdl_link link) {
    link.start();
    draw &result = job.draws[blockIdx.x];
    bool wanted = result.temperature != 0;
    link.wait();
    if (!wanted)
        return;
    draw_part part = {0, NO_LOGIT, 0};
    for (int i = threadIdx.x; i < count_parts(job.width); i += 32)
        part = merge(part, job.parts[blockIdx.x * DRAW_PARTS + i]);
    part = merge_lanes(part);
    if (threadIdx.x != 0)
        return;
    int token = (int)~(uint32_t)part.winner;
    result.total = part.total;
    result.token = token;
    result.logit = job.logits[(size_t)blockIdx.x * job.width + token];
}

} // namespace

void cuda_launch_draw(launcher *launcher, const draw_job *job) {
    launch(launcher, draw_parts_kernel, dim3(count_parts(job->width), job->rows), THREADS, 0, *job);
    launch(launcher, draw_kernel, job->rows, 32, 0, *job);
}

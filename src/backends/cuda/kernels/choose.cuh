// A softmax router's top-k within one warp. It is short enough to run inside other kernels, which
// saves a step of one row a kernel in each layer.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_CHOOSE_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_CHOOSE_CUH

#include "backends/cuda/kernels/common.cuh"

// May run before the PDL wait, if the router's product is known to have ended.
DEVICE float router_score(const choose_job &job, int row, int expert) {
    const float *terms = job.scores + (size_t)row * 2 * job.stride +
                         expert / TILE_ROWS * job.terms * TILE_ROWS + expert % TILE_ROWS;
    float weights_remainder = job.terms == 2 ? __ldcg(terms + TILE_ROWS) : 0;
    return __ldcg(terms) + (__ldcg(terms + job.stride) + weights_remainder) +
           (job.bias ? job.bias[expert] : 0);
}

DEVICE uint32_t warp_largest(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
    for (int distance = 16; distance; distance /= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
#endif
}

// Lane r has the r-th best expert, if that is chosen.
struct warp_choice {
    static constexpr int EACH = WARP_EXPERT_LIMIT / 32;
    uint32_t orders[EACH]; // the upper half of the rank_key of each of the lane's unchosen experts
    uint32_t order;
    int expert, place; // among the chosen, by id

    __device__ __forceinline__ warp_choice(const choose_job &job, int row) : order(), expert() {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int own = 32 * i + lane;
            float score = router_score(job, row, min(own, job.experts - 1));
            orders[i] = own < job.experts ? rank_key(score, 0) >> 32 : 0;
        }
#pragma unroll 1
        for (int rank = 0; rank < job.used; rank++) {
            uint32_t best = 0, first = 0; // the lowest id has the largest complement
#pragma unroll
            for (uint32_t own : orders)
                best = max(best, own);
            best = warp_largest(best);
#pragma unroll
            for (int i = EACH - 1; i >= 0; i--)
                first = orders[i] == best ? ~(32 * i + lane) : first;
            int chosen = ~warp_largest(first);
#pragma unroll
            for (int i = 0; i < EACH; i++)
                orders[i] = 32 * i + lane == chosen ? 0 : orders[i];
            int lower = __popc(__ballot_sync(ALL_LANES, lane < rank && expert < chosen));
            if (lane == rank)
                order = best, expert = chosen, place = lower;
            else if (lane < rank)
                place += chosen < expert;
            else
                place = -1;
        }
    }

    __device__ __forceinline__ int expert_at(int wanted) const {
        return (int)warp_largest(place == wanted ? expert : 0);
    }

    static __device__ __forceinline__ float score_of(uint32_t order) {
        return __uint_as_float(order >> 31 ? order & 0x7fffffffu : ~order);
    }

    __device__ __forceinline__ void write(const choose_job &job, float *route) const {
        float top = score_of(__shfl_sync(ALL_LANES, order, 0));
        float scale = job.expert_scales ? job.expert_scales[expert] : 1;
        float weight = place < 0 ? 0 : __expf(score_of(order) - top), total = weight;
#pragma unroll
        for (uint32_t own : orders)
            total += own && !job.normalise ? __expf(score_of(own) - top) : 0;
        total = warp_sum(total);
        if (place >= 0) {
            route[place] = (float)expert;
            route[job.used + place] = weight / total * scale;
        }
    }
};

#endif

// What the two forms of the scan share: row by row in recurrent.cu, and chunked in scan_chunks.cu.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_SCAN_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_SCAN_CUH

#include "backends/cuda/kernels/product.cuh"

// TILE_THREADS threads hold one tile of a head's state, and each pair of its columns is spread over
// KEY_LANES of them. They read SCAN_ROWS rows at a time, likewise with KEY_LANES lanes to a row.
constexpr int KEY_LANES = 8, TILE_THREADS = KEY_LANES * STATE_TILE / 2;
constexpr int SCAN_ROWS = TILE_THREADS / KEY_LANES;

// The op's state after `rows` rows of a sequence, or NULL if that has no slot.
DEVICE float *state_after(const state_view &state, const sequence_span &sequence, int rows) {
    uint8_t *slot = state.pages[sequence.slots + rows];
    return slot ? (float *)(slot + state.offset) : nullptr;
}

// Where an element is in the state. A tile is the float4 registers of its threads in turn.
DEVICE int state_index(const scan_job &job, int head, int key, int column) {
    int tile = head * DIVIDE_UP(job.value_size, STATE_TILE) + column / STATE_TILE;
    int pair = column % STATE_TILE / 2,
        quad = (2 * tile + column % 2) * job.key_size / 32 + key / 32;
    int thread = pair / 4 * 32 + key / 4 % KEY_LANES * 4 + pair % 4;
    return 4 * (quad * TILE_THREADS + thread) + key % 4;
}

DEVICE int key_head_of(const scan_job &job, int head) {
    return job.tiled_heads ? head % job.key_heads : head / (job.heads / job.key_heads);
}

// One head's gates in one row. Its two constants may be loaded before the PDL wait.
struct head_gates {
    float step_bias, decay_rate, step, strength;

    __device__ __forceinline__ void load(const scan_job &job, int head, size_t row) {
        step = job.steps[row * job.step_stride + head];
        strength = job.strengths ? job.strengths[row * job.strength_stride + head] : 0;
    }

    // The logarithm of the decay, and what multiplies the value that is written.
    __device__ __forceinline__ float2 apply(const scan_job &job) const {
        float x = step + step_bias, softplus = x > 20 ? x : log1pf(expf(x));
        return make_float2(softplus * decay_rate,
                           job.strengths ? activate(ACTIVATE_SIGMOID, strength) : softplus);
    }
};

DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

template <int FIRST, int LAST> DEVICE float sum_lanes(float value) {
#pragma unroll
    for (int distance = FIRST; distance <= LAST; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The delta rule divides queries and keys by their lengths, and queries also by sqrt(their size).
DEVICE float key_scale(float squares, int divisor) {
    return rsqrtf((squares + 1e-6f) * (float)divisor);
}

// A lane's part of a query or a key, which is 32 * QUADS long.
template <int QUADS> struct key_part {
    float4 quads[QUADS];

    __device__ __forceinline__ void load(const void *key) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = ((const float4 *)key)[i * KEY_LANES + threadIdx.x % KEY_LANES];
    }

    // The dot product of the whole vectors.
    __device__ __forceinline__ float times(const key_part &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            sum = dot(quads[i], other.quads[i], sum);
        return sum_lanes<1, KEY_LANES / 2>(sum);
    }

    // What the rule multiplies it by.
    __device__ __forceinline__ float scale(const scan_job &job, int divisor) const {
        float squares = times(*this);
        return job.strengths ? key_scale(squares, divisor) : 1;
    }
};

// Calls `use` with the key size over 32, as a constant.
template <class Use> static void with_key_quads(const scan_job &job, Use use) {
    if (job.key_size == 128)
        use(constant<4>());
    else if (job.key_size == 64)
        use(constant<2>());
    else
        use(constant<1>());
}

#endif

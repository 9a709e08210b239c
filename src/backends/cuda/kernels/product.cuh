// What the product kernels share: the order of strips, the order of sums, and the epilogue.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_PRODUCT_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_PRODUCT_CUH

#include "backends/cuda/kernels/weights.cuh"

struct strip_place {
    int part, strip;
};

// A job's strips are those of its parts in turn, or of the gate and the up alternately.
DEVICE strip_place place_strip(const product_job &job, int strip) {
    if (job.gated)
        return {strip & 1, strip >> 1};
    int first = job.parts[0].strips, second = first + job.parts[1].strips;
    int third = second + job.parts[2].strips;
    return strip < first    ? strip_place{0, strip}
           : strip < second ? strip_place{1, strip - first}
           : strip < third  ? strip_place{2, strip - second}
                            : strip_place{3, strip - third};
}

DEVICE const uint8_t *strip_address(const product_job &job, const uint8_t *slot, int strip) {
    strip_place place = place_strip(job, strip);
    return (const uint8_t *)((uintptr_t)slot + job.parts[place.part].weights) +
           (size_t)place.strip * job.strip_stride;
}

// A tile in shared memory, with its header right behind it.
SHARED_CODE int staged_tile_bytes(const format &format) {
    return format.tile_bytes + format.header_bytes;
}

// Half a warp copies a strip's tiles to shared memory, one at a time, with cp.async.
struct tile_copier {
    tile_run run; // at this thread's first piece

    __device__ __forceinline__ tile_copier(const product_job &job, const uint8_t *slot, int strip,
                                           int first)
        : run(strip_run(job.format, strip_address(job, slot, strip) + threadIdx.x % 16 * 16,
                        job.tiles, first)) {
    }

    // A tile has at least LEAST bytes, and at most MOST.
    template <int LEAST, int MOST, bool HEADERS>
    __device__ __forceinline__ void request(const format &format, bool wanted, uint8_t *to) {
        int own = threadIdx.x % 16 * 16;
#pragma unroll
        for (int at = 0; at < MOST; at += 256)
            copy_async_if(wanted && (at + 256 <= LEAST || at + own < format.tile_bytes),
                          to + own + at, run.tiles + at);
        run.tiles += format.tile_bytes;
        if constexpr (HEADERS) {
            copy_async_if(wanted && own < format.header_bytes, to + own + format.tile_bytes,
                          run.header(format, 0));
            run.first++;
        }
    }
};

// Patches of the result are ordered in bands of BAND groups of rows, so that blocks which run
// together share rows and weights in the L2 cache. Returns the patch's column and group.
template <int BAND> DEVICE int2 place_patch(int index, int columns, int groups) {
    int first = index / (BAND * columns) * BAND, height = min(BAND, groups - first);
    int within = index - first * columns;
    return make_int2(within / height, first + within % height);
}

constexpr float SILU_SLOPE = -1.442695f, GELU_SLOPE = -2.3022082f, GELU_BEND = -0.10294324f;

// SiLU and the tanh form of GELU are both x times a sigmoid. So is the exact GELU, to within 4e-6,
// with a minimax fit of the normal distribution's logit.
DEVICE float activate(int activation, float x) {
    if (activation == ACTIVATE_SQUARED_RELU)
        return x < 0 ? 0 : x * x;
    float slope = activation == ACTIVATE_GELU ? fmaf(x * x, GELU_BEND, GELU_SLOPE) : SILU_SLOPE;
    if (activation == ACTIVATE_EXACT_GELU) {
        float s = x * x, high = fmaf(fmaf(s, -3.22898841e-6f, 8.82381278e-5f), s, 3.60274552e-4f);
        slope = fmaf(fmaf(high, s, -0.105226688f), s, -2.30204539f);
    }
    float numerator = activation == ACTIVATE_SIGMOID ? 1 : x;
    return activation == ACTIVATE_NONE ? x : __fdividef(numerator, 1 + fast_exp2(slope * x));
}

DEVICE float clamped_swiglu(float gate, float up) {
    gate = gate > CLAMPED_LIMIT ? CLAMPED_LIMIT : gate;
    up = fabsf(up) > CLAMPED_LIMIT ? copysignf(CLAMPED_LIMIT, up) : up;
    return __fdividef(gate, 1 + fast_exp2(-1.442695f * CLAMPED_SLOPE * gate)) * (up + 1);
}

DEVICE bool has_expert_biases(const product_job &job) {
    return job.slots && job.parts[0].bias;
}

// Whose biases a row takes: 0 unless it is in a group of an expert that has some.
DEVICE int biased_expert(const product_job &job, int row) {
    if (!has_expert_biases(job))
        return 0;
    int group = row / job.group_rows, expert = __ldcg(job.groups + 1 + group);
    return group < __ldcg(job.groups) ? expert : 0;
}

// The epilogue for COUNT adjacent elements of a result. It has three stages (construct, load,
// write) so that a kernel can hide the latency of each. The width is a multiple of COUNT.
template <int COUNT> struct epilogue {
    float *out;
    uint16_t *operand;
    const float *multiplier_at, *addend_at;
    float biases[COUNT], up_biases[COUNT], multipliers[COUNT], addends[COUNT];

    epilogue() = default;

    // May run before the PDL wait. A column of padding comes out as zero.
    __device__ __forceinline__ epilogue(const product_job &job, int part, int row, int column,
                                        bool tiled, int expert = 0)
        : out(), operand(), multiplier_at(), addend_at(), biases(), up_biases() {
        const product_part &to = job.parts[part];
        size_t at = (size_t)row * to.width + column;
        if (to.operand)
            operand = to.operand + operand_index(row, column, to.width, tiled);
        if (column >= to.width)
            return;
        out = to.out ? to.out + at : nullptr;
        addend_at = job.addend ? job.addend + at : nullptr;
        if (job.multiplier)
            multiplier_at = job.multiplier + (size_t)row * job.multiplier_stride + column;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int bias = expert * to.width + column + i;
            biases[i] = to.bias ? to.bias[bias] : 0;
            up_biases[i] = job.gated && job.parts[1].bias ? job.parts[1].bias[bias] : 0;
        }
    }

    __device__ __forceinline__ void load() {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            multipliers[i] = multiplier_at ? multiplier_at[i] : 1;
            addends[i] = addend_at ? addend_at[i] : 0;
        }
    }

    __device__ __forceinline__ void write(const product_job &job, const float (&sums)[COUNT],
                                          const float (&up_sums)[COUNT]) const {
        float values[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float factor = job.gated ? up_sums[i] + up_biases[i] : multipliers[i];
            if (job.activation == ACTIVATE_CLAMPED_SWIGLU)
                values[i] = clamped_swiglu(sums[i] + biases[i], factor);
            else
                values[i] = addends[i] + activate(job.activation, sums[i] + biases[i]) * factor;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (out)
                out[i] = values[i];
            if (operand)
                operand[i] = (uint16_t)pack_bf16(values[i], 0);
        }
    }
};

// The two common epilogues, straight from the tensor cores' registers. In lane 4g + t, sums[4n + e]
// is row 8n + 2t + e % 2 from `first_row` on, and column 2g + e / 2 of the strip.

template <int COUNT>
DEVICE void write_floats(const product_job &job, int slice, int first_row, int strip,
                         float (&sums)[COUNT], float sum_scale) {
    strip_place place = place_strip(job, strip);
    const product_part &part = job.parts[place.part];
    int lane = opaque_thread_index() % 32, column = place.strip * TILE_ROWS + lane / 4 * 2;
    int rows = job.rows - first_row - lane % 4 * 2;
    if (column >= part.width)
        return;
    size_t first = ((size_t)(slice + 1) * job.rows - rows) * part.width + column;
    float2 bias = part.bias ? *(const float2 *)(part.bias + column) : make_float2(0, 0);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i] = fmaf(sums[i], sum_scale, i & 2 ? bias.y : bias.x);
    if (job.addend) {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
            float2 addend = row < rows ? *(const float2 *)(job.addend + first + row * part.width)
                                       : make_float2(0, 0);
            sums[at] += addend.x, sums[at + 2] += addend.y;
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
        int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
        if (row < rows)
            *(float2 *)(part.out + first + row * part.width) = make_float2(sums[at], sums[at + 2]);
    }
}

// Of a lane's two columns, in the gate and in the up.
struct gated_biases {
    float values[2][2];

    // `strip` counts the gate's and the up's alternately.
    __device__ __forceinline__ gated_biases(const product_job &job, int first_row, int strip)
        : values() {
        if (!job.parts[0].bias && !job.parts[1].bias)
            return;
        int width = job.parts[0].width, column = strip / 2 * TILE_ROWS + threadIdx.x % 32 / 4 * 2;
        int first = biased_expert(job, first_row) * width + column;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (job.parts[i / 2].bias && column + i % 2 < width)
                values[i / 2][i % 2] = job.parts[i / 2].bias[first + i % 2];
    }
};

// Calls `use` with a function of a gate and an up. Those of the common activations have no
// branches, so that the work on many values can be interleaved.
template <class Use> DEVICE void with_gate(int activation, Use use) {
    bool gelu = activation == ACTIVATE_GELU;
    float bend = gelu ? GELU_BEND : 0, slope = gelu ? GELU_SLOPE : SILU_SLOPE;
    if (gelu || activation == ACTIVATE_SILU)
        use([=](float x, float up) {
            return __fdividef(x, 1 + fast_exp2(fmaf(x * x, bend, slope) * x)) * up;
        });
    else if (activation == ACTIVATE_CLAMPED_SWIGLU)
        use([](float x, float up) { return clamped_swiglu(x, up); });
    else
        use([=](float x, float up) { return activate(activation, x) * up; });
}

// Writes the rows below `rows`. With a RUN, a multiple of 8, it writes whole runs of that many.
template <int RUN = 0, int COUNT>
DEVICE void write_gated(int activation, const float (&sums)[2][COUNT], float sum_scale,
                        const gated_biases &biases, uint16_t *operand, int first_row, int rows,
                        int first_column, int width, bool tiled) {
    int lane = opaque_thread_index() % 32;
    with_gate(activation, [&](auto gate) {
        auto gated = [&](int at) {
            return gate(fmaf(sums[0][at], sum_scale, biases.values[0][at / 2 % 2]),
                        fmaf(sums[1][at], sum_scale, biases.values[1][at / 2 % 2]));
        };
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
            if (RUN && 4 * i % MAX(RUN, 1) == 0 && first_row + 4 * i >= rows)
                break;
            if (RUN || row < rows)
                store_operand_pair(operand, row, first_column + lane / 4 * 2, width, tiled,
                                   gated(at), gated(at + 2));
        }
    });
}

#endif

// The product of quantised weights and many rows on GPUs without wgmma. A GeForce multiplies int8
// four times as fast as bf16, so the input is rounded to int8, with a scale for every 32 values,
// and the weights' codes are multiplied as they are. A block takes 128 rows, and each warp two
// strips.
//
// What bounds it is the float work on each integer sum, which is two multiply-adds here. Weights'
// offsets would take a third, so they are multiplied by the sums of the input's groups instead, in
// a float16 product of 1/32 of the size.
#include "backends/cuda/kernels/product.cuh"

#include <initializer_list>
#include <string.h>

namespace {

constexpr int ROWS = WIDE_ROWS, BAND = 8, WARPS = 4, THREADS = 32 * WARPS, BLOCKS_IN_SM = 2;

// The input is blocks of [rows / 128][tiles]. Each is the bytes [128][lane % 4][4][4] as lanes take
// them, their scales [128][2], and in the last tile of a span the sums [128][lane % 4][2] in
// float16.
constexpr int SCALES_AT = ROWS * TILE_COLUMNS, SUMS_AT = SCALES_AT + ROWS * 2 * sizeof(float);
constexpr int SUMS_BYTES = ROWS * 8 * 2, BLOCK_BYTES = SUMS_AT + SUMS_BYTES;

// Trained activations can overflow float16, so this factor moves from their sums to the offsets.
constexpr float SUM_SHIFT = 64;

// An integer sum that starts from these bits reads as the float ORIGIN + sum, with no conversion.
constexpr int ORIGIN_BITS = 0x4b400000;
constexpr float ORIGIN = 12582912;

// A tile is four steps of 16 columns, in which each lane has four. With NARROW groups of 16, a step
// is a group. Otherwise two steps are a group of 32.
template <bool NARROW> struct tile_order {
    // A span is the tiles of eight groups, whose offsets are multiplied together.
    static constexpr int GROUPS = NARROW ? 4 : 2, SPAN = 8 / GROUPS;

    // A lane's first column in a step is the sum of these.
    static __device__ __forceinline__ int lane_column() {
        return threadIdx.x % 4 * (NARROW ? 4 : 8);
    }

    static __device__ __forceinline__ int step_column(int step) {
        return NARROW ? 16 * step : step / 2 * 32 + step % 2 * 4;
    }

    // Of a span's offsets and sums, a lane has those of one group in two tiles.
    static __device__ __forceinline__ int own_group() {
        return threadIdx.x % 4 * GROUPS / 4;
    }

    static __device__ __forceinline__ bool owns(int tile) {
        return NARROW || (tile >> 1 & 1) == threadIdx.x % 2;
    }
};

constexpr int QUANTISE_THREADS = 128, QUANTISE_TILES = 4;

DEVICE float4 load_quad(const quantise_job &job, int row, int column) {
    if (job.operand)
        return load_bf16_quad(job.operand + operand_index(row, column, job.width, false));
    return column < job.width ? *(const float4 *)(job.floats + (size_t)row * job.width + column)
                              : make_float4(0, 0, 0, 0);
}

// As bits, so that a NaN is the largest and reaches the result.
DEVICE uint32_t largest_magnitude(float4 a, float4 b) {
    uint32_t largest = 0;
    for (float value : {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w})
        largest = max(largest, __float_as_uint(value) & 0x7fffffffu);
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    return max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
}

// In the order of tile_fragment::spread.
DEVICE uint32_t round_to_bytes(float4 x, float factor) {
    auto round = [&](float value) { return __float_as_uint(fmaf(value, factor, ORIGIN)); };
    return __byte_perm(__byte_perm(round(x.x), round(x.z), 0x40),
                       __byte_perm(round(x.y), round(x.w), 0x40), 0x5410);
}

template <bool NARROW> DEVICE float own_group_sum(const float4 (&x)[4]) {
    using order = tile_order<NARROW>;
    float own = 0;
#pragma unroll
    for (int group = 0; group < order::GROUPS; group++) {
        float sum = 0;
#pragma unroll
        for (int i = 4 * group / order::GROUPS; i < 4 * (group + 1) / order::GROUPS; i++)
            sum += (x[i].x + x[i].y) + (x[i].z + x[i].w);
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        own = group == order::own_group() ? sum : own;
    }
    return own;
}

// Four lanes take QUANTISE_TILES tiles of a row.
template <bool NARROW>
__global__ void __launch_bounds__(QUANTISE_THREADS)
    quantise_kernel(PARAMETER quantise_job job, PARAMETER pdl_link link) {
    using order = tile_order<NARROW>;
    link.start_and_wait();
    int tiles = DIVIDE_UP(job.width, TILE_COLUMNS), runs = DIVIDE_UP(tiles, QUANTISE_TILES);
    int first = blockIdx.x % runs * QUANTISE_TILES, t = threadIdx.x % 4;
    int row = (blockIdx.x / runs * QUANTISE_THREADS + threadIdx.x) / 4;
    int from = row >= job.rows ? -1 : job.sources ? job.sources[row] : row;
    if (!__any_sync(ALL_LANES, from >= 0))
        return;
    float4 x[QUANTISE_TILES][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * QUANTISE_TILES; i++)
        if (from >= 0 && first + i / 4 < tiles)
            x[i / 4][i % 4] = load_quad(job, job.operand ? row : from,
                                        (first + i / 4) * TILE_COLUMNS + order::lane_column() +
                                            order::step_column(i % 4));
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < QUANTISE_TILES && first + i < tiles; i++) {
        uint8_t *block = job.out + ((size_t)(row / ROWS) * tiles + first + i) * BLOCK_BYTES;
        float scales[2], factors[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float largest = __uint_as_float(largest_magnitude(x[i][2 * h], x[i][2 * h + 1]));
            scales[h] = largest * (1.0f / 127),
            factors[h] = __fdividef(127, fmaxf(largest, 1e-30f));
        }
        ((uint4 *)block)[row % ROWS * 4 + t] =
            make_uint4(round_to_bytes(x[i][0], factors[0]), round_to_bytes(x[i][1], factors[0]),
                       round_to_bytes(x[i][2], factors[1]), round_to_bytes(x[i][3], factors[1]));
        if (t == 0)
            ((float2 *)(block + SCALES_AT))[row % ROWS] = make_float2(scales[0], scales[1]);
        if (!job.sums)
            continue;
        float sum = own_group_sum<NARROW>(x[i]);
        sums[i % 2] = order::owns(i) ? sum : sums[i % 2];
        if ((i + 1) % order::SPAN == 0 || first + i + 1 == tiles) {
            ((uint32_t *)(block + SUMS_AT))[row % ROWS * 4 + t] =
                pack_f16(sums[0] / SUM_SHIFT, sums[1] / SUM_SHIFT);
            sums[0] = sums[1] = 0;
        }
    }
}

// A lane's part of a tile: for each step, four bytes of its two rows; and each group's two scales.
template <bool NARROW> struct byte_fragment {
    using order = tile_order<NARROW>;
    uint2 bytes[4];
    float2 scales[order::GROUPS];
    uint32_t offsets[2]; // of its two rows, in its two tiles of the span

    // `expanded` has the scales that lane `source` of each four worked out, and those of each next
    // group are 4 / GROUPS lanes on.
    template <int CODE>
    __device__ __forceinline__ void load(const format &format, const uint8_t *tile,
                                         const tile_fragment<CODE> &expanded, int source) {
#pragma unroll
        for (int step = 0; step < 4; step++)
            bytes[step] =
                expanded.load_bytes(format, tile, order::lane_column(), order::step_column(step));
#pragma unroll
        for (int group = 0; group < order::GROUPS; group++)
            scales[group] = unpack_bf16(__shfl_sync(ALL_LANES, expanded.byte_scales(),
                                                    source + 4 * group / order::GROUPS, 4));
    }

    // Likewise for the two float16 offsets that this lane worked out, in tile number `index`.
    __device__ __forceinline__ void keep_offsets(uint32_t offset, int index, int source) {
        if constexpr (!NARROW)
            offset = __shfl_sync(ALL_LANES, offset, source + (threadIdx.x & 2), 4);
        offsets[0] = order::owns(index) && (index & 1) == 0 ? offset : offsets[0];
        offsets[1] = order::owns(index) && (index & 1) == 1 ? offset : offsets[1];
    }

    // Adds the product of half of the tile and 8 rows, of which this lane's two have `x_scales`.
    __device__ __forceinline__ void multiply(int half, uint32_t x0, uint32_t x1, float2 x_scales,
                                             float *sums) const {
        uint2 a = bytes[2 * half], b = bytes[2 * half + 1];
        int first[4] = {ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS};
        int second[4] = {ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS};
        if constexpr (NARROW) {
            mma_int8_k16(first, a.x, a.y, x0);
            mma_int8_k16(second, b.x, b.y, x1);
        } else {
            mma_int8(first, a.x, a.y, b.x, b.y, x0, x1);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            auto scale = [&](int group) { return i / 2 ? scales[group].y : scales[group].x; };
            float product;
            if constexpr (NARROW) {
                float s = scale(2 * half), next = scale(2 * half + 1);
                product = fmaf(__int_as_float(second[i]), next,
                               fmaf(__int_as_float(first[i]), s, -ORIGIN * (s + next)));
            } else {
                product = fmaf(__int_as_float(first[i]), scale(half), -ORIGIN * scale(half));
            }
            sums[i] = fmaf(product, i % 2 ? x_scales.y : x_scales.x, sums[i]);
        }
    }
};

// Q6_K's groups of 16 would take half as much float work again. But its bytes have two bits to
// spare, so two groups share the larger of their scales, and the other's bytes shrink to suit it.
// That rounds them to a quarter of the larger group's step.
constexpr int JOINED_CODE = CODE_COMPACT + 6;

// Multiplies signed bytes by `ratio` / 256, two at a time. The ratio is from -255 to 256.
DEVICE uint32_t shrink_bytes(uint32_t bytes, int ratio) {
    uint32_t biased = bytes ^ 0x80808080, bias = (0x807f - 128 * ratio) * 0x10001u;
    return __byte_perm((biased & 0x00ff00ff) * ratio + bias,
                       __byte_perm(biased, 0, 0x4341) * ratio + bias, 0x7351) ^
           0x80808080;
}

DEVICE void load_joined(byte_fragment<false> &weights, const format &format, const uint8_t *tile) {
    using order = tile_order<false>;
    tile_fragment<JOINED_CODE> expanded;
    expanded.load_scales(format, tile, tile + format.tile_bytes, threadIdx.x % 32);
    float2 own = unpack_bf16(expanded.byte_scales());
    float2 other = unpack_bf16(__shfl_xor_sync(ALL_LANES, expanded.byte_scales(), 1));
    // Of two scales that differ only in sign, both lanes take the same.
    auto larger = [](float a, float b) {
        float high = fmaxf(a, b), low = fminf(a, b);
        return high >= -low ? high : low;
    };
    auto ratio = [](float scale, float joint) {
        return __float_as_uint(fmaf(fmaxf(__fdividef(scale, joint), -255.0f / 256), 256, ORIGIN));
    };
    float2 joint = make_float2(larger(own.x, other.x), larger(own.y, other.y));
    uint32_t scales = pack_bf16(joint.x, joint.y);
    uint32_t ratios = __byte_perm(ratio(own.x, joint.x), ratio(own.y, joint.y), 0x5410);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        weights.scales[half] = unpack_bf16(__shfl_sync(ALL_LANES, scales, 2 * half, 4));
        int both = __shfl_sync(ALL_LANES, ratios, 2 * half + threadIdx.x % 4 / 2, 4);
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; step++) {
            uint2 bytes =
                expanded.load_bytes(format, tile, order::lane_column(), order::step_column(step));
            weights.bytes[step] = {shrink_bytes(bytes.x, (int16_t)both),
                                   shrink_bytes(bytes.y, both >> 16)};
        }
    }
}

// With groups of 32, two lanes would work out the same scales, so each takes another strip's.
template <int CODE, bool NARROW>
DEVICE void load_strips(byte_fragment<NARROW> (&weights)[2], const format &format,
                        const uint8_t *tiles, int index) {
    int lane = threadIdx.x % 32, size = staged_tile_bytes(format);
    tile_fragment<CODE> expanded[2];
#pragma unroll
    for (int s = 0; s < 2; s++) {
        const uint8_t *own = tiles + (NARROW ? s : lane % 2) * size;
        if (NARROW || s == 0)
            expanded[s].load_scales(format, own, own + format.tile_bytes, lane);
        weights[s].load(format, tiles + s * size, expanded[NARROW ? s : 0], NARROW ? 0 : s);
    }
#pragma unroll
    for (int s = 0; format.has_offsets && s < 2; s++) {
        float2 both = expanded[NARROW ? s : 0].byte_offsets();
        weights[s].keep_offsets(pack_f16(both.x * SUM_SHIFT, both.y * SUM_SHIFT), index, s);
    }
}

// For the 64 rows from 8 * FIRST on.
template <int FIRST, bool NARROW>
DEVICE void multiply_rows(const byte_fragment<NARROW> (&weights)[2], const uint8_t *input,
                          int skipped_rows, float (&sums)[2][ROWS / 2]) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = FIRST; n < FIRST + 8; n++) {
        uint4 x = ((const uint4 *)input)[4 * skipped_rows + 32 * n + lane];
        float4 scales = ((const float4 *)(input + SCALES_AT))[skipped_rows / 2 + 4 * n + lane % 4];
#pragma unroll
        for (int s = 0; s < 2; s++)
            weights[s].multiply(0, x.x, x.y, make_float2(scales.x, scales.z), sums[s] + 4 * n);
#pragma unroll
        for (int s = 0; s < 2; s++)
            weights[s].multiply(1, x.z, x.w, make_float2(scales.y, scales.w), sums[s] + 4 * n);
    }
}

template <bool NARROW>
DEVICE void add_offsets(const byte_fragment<NARROW> (&weights)[2], const uint32_t *x_sums,
                        int skipped_rows, float (&sums)[2][ROWS / 2]) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < ROWS / 8; n++) {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const uint32_t *offsets = weights[s].offsets;
            float *at = sums[s] + 4 * n, four[4] = {at[0], at[1], at[2], at[3]};
            mma_f16_k8(four, __byte_perm(offsets[0], offsets[1], 0x5410),
                       __byte_perm(offsets[0], offsets[1], 0x7632),
                       x_sums[(32 * n + lane) ^ 4 * skipped_rows]);
            at[0] = four[0], at[1] = four[1], at[2] = four[2], at[3] = four[3];
        }
    }
}

template <int BYTES> DEVICE void copy_block(uint8_t *to, const uint8_t *from) {
#pragma unroll
    for (int at = 0; at < BYTES; at += 16 * THREADS)
        copy_async_if(at + 16 * THREADS <= BYTES || at + 16 * threadIdx.x < BYTES,
                      to + at + 16 * threadIdx.x, from + at + 16 * threadIdx.x);
}

// Shared memory has two stages, each a block of the input and a tile of each strip, and then the
// sums of one span.
SHARED_CODE int stage_size(const format &format) {
    return SUMS_AT + 2 * WARPS * staged_tile_bytes(format);
}

// A block takes a patch of the result. If the last round of blocks would leave half of the GPU
// idle, its patches are halved.
struct int8_launch {
    int8_job job;
    int whole_patches;
};

// Choosing the decoder in each tile takes time, so the commonest formats have kernels
// of their own.
constexpr int ANY_CODE = 0;

// A format, with the sizes of Q4_K or of Q6_K as constants.
template <int CODE> SHARED_CODE format k_quant(format known) {
    constexpr bool Q6_K = CODE == JOINED_CODE;
    known.has_offsets = known.group_shift = !Q6_K;
    known.header_shift = 2, known.header_bytes = Q6_K ? 32 : 64;
    known.compact.entry_bits = Q6_K ? 16 : 24, known.tile_bytes = Q6_K ? 832 : 560;
    return known;
}

template <int CODE> bool is_k_quant(const format &given) {
    format known = k_quant<CODE>(given);
    return given.code == CODE && !memcmp(&known, &given, sizeof known);
}

template <int CODE, bool NARROW, bool K_QUANT = false>
__global__ void __launch_bounds__(THREADS, BLOCKS_IN_SM)
    int8_kernel(PARAMETER int8_launch launch, PARAMETER pdl_link link) {
    constexpr int SPAN = tile_order<NARROW>::SPAN, CODE_BYTES = 128 * (CODE % CODE_COMPACT);
    const product_job &job = launch.job.product;
    const format known = k_quant<CODE>(job.format), &format = K_QUANT ? known : job.format;
    link.start_and_wait();
    int columns = DIVIDE_UP(job.strips, 2 * WARPS);
    int groups = job.slots ? job.groups[0] : DIVIDE_UP(job.rows, ROWS);
    int halved = (int)blockIdx.x - launch.whole_patches;
    int index = halved < 0 ? blockIdx.x : launch.whole_patches + halved / 2;
    if (index >= columns * groups)
        return;
    int2 patch = place_patch<BAND>(index, columns, groups);
    const uint8_t *slot = job.slots ? job.slots[job.groups[1 + patch.y]] : nullptr;
    int skipped_rows = halved < 0 ? 0 : halved % 2 * ROWS / 2;
    int first_row = patch.y * ROWS + skipped_rows, copied = patch.x * 2 * WARPS + threadIdx.x / 16;
    bool both_halves = halved < 0 && (job.sources ? job.sources[first_row + ROWS / 2] >= 0
                                                  : first_row + ROWS / 2 < job.rows);
    int runs = DIVIDE_UP(job.tiles, QUANTISE_TILES);
    int first = blockIdx.y * runs / gridDim.y * QUANTISE_TILES;
    int end = min((int)((blockIdx.y + 1) * runs / gridDim.y) * QUANTISE_TILES, job.tiles);

    tile_copier copier(job, slot, copied, first);
    const uint8_t *block = launch.job.in + ((size_t)patch.y * job.tiles + first) * BLOCK_BYTES;
    int tile_bytes = staged_tile_bytes(format), stage_bytes = stage_size(format);
    uint8_t *x_sums = shared_memory() + 2 * stage_bytes;
    auto ends_span = [&](int tile) {
        return format.has_offsets && ((tile + 1) % SPAN == 0 || tile + 1 == end);
    };
    auto request = [&](int tile) {
        uint8_t *stage = shared_memory() + (tile & 1) * stage_bytes;
        copy_block<SUMS_AT>(stage, block);
        copier
            .request<CODE_BYTES, (CODE ? CODE_BYTES : 1024) + 256, !CODE || (CODE & CODE_COMPACT)>(
                format, copied < job.strips, stage + SUMS_AT + threadIdx.x / 16 * tile_bytes);
        // A span of one tile could overwrite sums in use, so it has a place of its own.
        if (ends_span(tile))
            copy_block<SUMS_BYTES>(x_sums + (tile % SPAN ? 0 : SUMS_BYTES), block + SUMS_AT);
        copy_commit();
        block += BLOCK_BYTES;
    };

    float sums[2][ROWS / 2] = {};
    byte_fragment<NARROW> weights[2] = {};
    request(first);
#pragma unroll 1
    for (int tile = first; tile < end; tile++) {
        const uint8_t *stage = shared_memory() + (tile & 1) * stage_bytes;
        copy_wait<0>();
        __syncthreads();
        if (tile + 1 < end)
            request(tile + 1);
        const uint8_t *tiles = stage + SUMS_AT + threadIdx.x / 32 * 2 * tile_bytes;
        auto load = [&](auto code) { load_strips<code()>(weights, format, tiles, tile); };
        if constexpr (CODE == ANY_CODE) {
            with_quantised_code(format.code, load);
        } else if constexpr (CODE == JOINED_CODE) {
            load_joined(weights[0], format, tiles);
            load_joined(weights[1], format, tiles + tile_bytes);
        } else {
            load(constant<CODE>());
        }
        multiply_rows<0>(weights, stage, skipped_rows, sums);
        if (both_halves)
            multiply_rows<8>(weights, stage, 0, sums);
        if (ends_span(tile))
            add_offsets(weights, (const uint32_t *)(x_sums + (tile % SPAN ? 0 : SUMS_BYTES)),
                        skipped_rows, sums);
    }

    int strip = copied & ~1;
    if (strip >= job.strips)
        return;
    int rows = both_halves ? job.rows : min(job.rows, first_row + ROWS / 2);
    if (job.gated) {
        write_gated<ROWS / 2>(job.activation, sums, 1, {job, first_row, strip},
                              job.parts[0].operand, first_row, rows, strip / 2 * TILE_ROWS,
                              job.parts[0].width, false);
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (i < 2 || both_halves)
                write_floats(job, blockIdx.y, first_row + i / 2 * ROWS / 2, strip + i % 2,
                             (float(&)[ROWS / 4]) sums[i % 2][i / 2 * ROWS / 4], 1);
    }
}

int count_blocks(const product_job &job) {
    return DIVIDE_UP(job.rows, ROWS) * DIVIDE_UP(job.strips, 2 * WARPS);
}

} // namespace

size_t cuda_int8_size(int rows, int tiles) {
    return (size_t)DIVIDE_UP(rows, ROWS) * tiles * BLOCK_BYTES;
}

int cuda_int8_group_shift(const format *format) {
    return is_k_quant<JOINED_CODE>(*format) ? 1 : format->group_shift;
}

void cuda_launch_quantise(launcher *launcher, const quantise_job *job) {
    int blocks = DIVIDE_UP(4 * job->rows, QUANTISE_THREADS) *
                 DIVIDE_UP(job->width, QUANTISE_TILES * TILE_COLUMNS);
    launch(launcher, job->group_shift ? quantise_kernel<false> : quantise_kernel<true>, blocks,
           QUANTISE_THREADS, 0, *job);
}

int cuda_int8_slices(const gpu *gpu, const product_job *job) {
    int fitting = BLOCKS_IN_SM * gpu->sm_count / count_blocks(*job);
    int slices = MIN(MIN(fitting, job->tiles / (2 * QUANTISE_TILES)), SLICE_LIMIT);
    return slices > 2 && !job->slots ? slices : 1;
}

size_t cuda_int8_sums_limit(const gpu *gpu) {
    return sizeof(float) * BLOCKS_IN_SM * gpu->sm_count * ROWS * 2 * WARPS * TILE_ROWS;
}

void cuda_launch_int8(launcher *launcher, const int8_job *job) {
    const format &format = job->product.format;
    int sums = (format.has_offsets ? 1 + (job->product.tiles % 2) : 0) * SUMS_BYTES;
    constexpr int COMPACT_4 = CODE_COMPACT + 4;
    auto kernel = is_k_quant<JOINED_CODE>(format) ? int8_kernel<JOINED_CODE, false, true>
                  : is_k_quant<COMPACT_4>(format) ? int8_kernel<COMPACT_4, false, true>
                  : !format.group_shift           ? int8_kernel<ANY_CODE, true>
                  : format.code == 4              ? int8_kernel<4, false>
                  : format.code == COMPACT_4      ? int8_kernel<COMPACT_4, false>
                                                  : int8_kernel<ANY_CODE, false>;
    int patches = count_blocks(job->product), round = BLOCKS_IN_SM * launcher->gpu->sm_count;
    int halved = !job->product.slots && job->slices == 1 && 2 * (patches % round) <= round
                     ? patches % round
                     : 0;
    launch(launcher, kernel, dim3(patches + halved, job->slices), THREADS,
           2 * stage_size(format) + sums, int8_launch{*job, patches - halved});
}

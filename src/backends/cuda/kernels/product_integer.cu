// A block multiplies one row by a strip, or by a gate's and an up's. A thread has the same word of
// every tile.
#include "backends/cuda/kernels/product.cuh"
#include "backends/cuda/kernels/product_integer.h"

namespace {

constexpr int STRIP_THREADS = ROW_SUMS * TILE_ROWS / 2, AT_ONCE = 6;

struct integer_job {
    product_job product;
    const float *route;
    bool shares_input;
};

// Four columns of the input, in the order of a word's bytes.
struct __align__(16) rounded_quad {
    uint32_t bytes;
    int sum;
    float scale, offset; // what multiplies the weights'
};

// Of unsigned and signed bytes.
DEVICE int dot_bytes(uint32_t codes, uint32_t values, int sum) {
#ifdef __CUDA_ARCH__
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(values));
#else
    for (int i = 0; i < 4; i++)
        sum += (uint8_t)(codes >> 8 * i) * (int8_t)(values >> 8 * i);
#endif
    return sum;
}

DEVICE void round_input(const uint16_t *in, int quads, rounded_quad *rounded) {
    for (int quad = threadIdx.x; quad < ROUND_UP(quads, 32); quad += blockDim.x) {
        uint2 pairs = quad < quads ? ((const uint2 *)in)[quad] : uint2{};
        float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
        const float values[] = {low.x, high.x, low.y, high.y};
        uint32_t most = 0; // compared as bits, so that a NaN is kept
        for (float value : values)
            most = max(most, __float_as_uint(value) & 0x7fffffffu);
        for (int distance = 1; distance < INTEGER_GROUP / 4; distance *= 2)
            most = max(most, __shfl_xor_sync(ALL_LANES, most, distance));
        float gain = integer_gain(__uint_as_float(most)),
              step = integer_step(__uint_as_float(most));
        uint32_t bytes = 0;
        for (int i = 0; i < 4; i++)
            bytes |= (gain ? __float2int_rn(values[i] * gain) & 255u : 0) << 8 * i;
        int sum = dot_bytes(0x01010101, bytes, 0);
        if (quad < quads)
            rounded[quad] = {bytes, sum, step * INTEGER_SCALE_FACTOR,
                             step * INTEGER_OFFSET_FACTOR * (float)sum};
    }
}

// The thread's sums of an even row and an odd one.
template <int CODE>
DEVICE float2 add_words(const product_job &product, const uint8_t *strip,
                        const rounded_quad *input) {
    using fragment = tile_fragment<CODE>;
    const format &format = product.format;
    int word = threadIdx.x % STRIP_THREADS;
    int zeros = format.has_offsets ? 0 : format.offset_factor & 0x7fff7fff;
    float2 sums = {};
#pragma unroll 1
    for (int first = 0; first < product.tiles; first += AT_ONCE) {
        fragment tiles[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            tile_run run =
                strip_run(format, strip, product.tiles, min(first + i, product.tiles - 1));
            tiles[i].words[0] = ((const uint32_t *)run.tiles)[word];
            tiles[i].load_scales(format, run.tiles, run.headers, word / 4);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i < product.tiles; i++) {
            const rounded_quad x = input[(first + i) * ROW_SUMS + word % ROW_SUMS];
            uint32_t codes = tiles[i].words[0], even = codes & 0x0f0f0f0f, odd = codes & 0xf0f0f0f0;
            if constexpr (fragment::LEVELS) {
                uint32_t low = fragment::look_up(format, codes);
                uint32_t high = fragment::look_up(format, codes >> 16);
                even = __byte_perm(low, high, 0x6420), odd = __byte_perm(low, high, 0x7531);
            }
            float2 scales = unpack_bf16(tiles[i].scales), offsets = unpack_bf16(tiles[i].offsets);
            sums.x = fmaf((float)dot_bytes(even, x.bytes, -(zeros & 0xffff) * x.sum),
                          scales.x * x.scale, sums.x);
            sums.y = fmaf((float)dot_bytes(odd, x.bytes, -(zeros >> 16) * x.sum),
                          scales.y * x.scale, sums.y);
            if (format.has_offsets)
                sums = {fmaf(offsets.x, x.offset, sums.x), fmaf(offsets.y, x.offset, sums.y)};
        }
    }
    return sums;
}

__global__ void __launch_bounds__(2 * STRIP_THREADS)
    integer_kernel(PARAMETER integer_job job, PARAMETER pdl_link link) {
    __shared__ float2 totals[2][TILE_ROWS / 2];
    const product_job &product = job.product;
    link.start_and_wait();
    int row = blockIdx.y, expert = 0, quads = product.tiles * TILE_COLUMNS / 4;
    if (product.groups) {
        if (row / product.group_rows >= product.groups[0] || product.sources[row] < 0)
            return;
        expert = product.groups[1 + row / product.group_rows];
    } else if (job.route) {
        expert = (int)job.route[row];
    }
    const uint8_t *slot = product.slots ? product.slots[expert] : nullptr;
    int half = threadIdx.x / STRIP_THREADS, strip = 2 * blockIdx.x + half;
    const uint8_t *weights = strip_address(product, slot, strip);
    for (int at = threadIdx.x % STRIP_THREADS * 128; at < product.strip_stride;
         at += STRIP_THREADS * 128)
        prefetch_line(weights + at);
    rounded_quad *input = (rounded_quad *)shared_memory();
    bool shared = job.shares_input && !product.groups;
    round_input(product.in + (shared ? 0 : (size_t)row * 4 * quads), quads, input);
    __syncthreads();
    int code = product.format.code;
    float2 sums = code == 4            ? add_words<4>(product, weights, input)
                  : code == CODE_TABLE ? add_words<CODE_TABLE>(product, weights, input)
                  : code == CODE_COMPACT + 4
                      ? add_words<CODE_COMPACT + 4>(product, weights, input)
                      : add_words<CODE_COMPACT + CODE_TABLE>(product, weights, input);
    for (int distance = ROW_SUMS / 2; distance; distance /= 2) {
        sums.x += __shfl_xor_sync(ALL_LANES, sums.x, distance);
        sums.y += __shfl_xor_sync(ALL_LANES, sums.y, distance);
    }
    if (threadIdx.x % ROW_SUMS == 0)
        totals[half][threadIdx.x % STRIP_THREADS / ROW_SUMS] = {sums.x * INTEGER_SUM_FACTOR,
                                                                sums.y * INTEGER_SUM_FACTOR};
    __syncthreads();
    int within = threadIdx.x % STRIP_THREADS;
    if (within >= TILE_ROWS || (half && product.gated))
        return;
    strip_place place = place_strip(product, strip);
    epilogue<1> result(product, place.part, row, place.strip * TILE_ROWS + within, false, expert);
    result.load();
    result.write(product, {(&totals[half]->x)[within]}, {(&totals[1]->x)[within]});
}

} // namespace

void cuda_launch_integer(launcher *launcher, const gemv_job *job) {
    const product_job &product = job->product;
    launch(launcher, integer_kernel, dim3(product.strips / 2, product.rows), 2 * STRIP_THREADS,
           product.tiles * ROW_SUMS * (int)sizeof(rounded_quad),
           integer_job{product, job->route, job->shares_input});
}

// The product of host_product.h for the commonest experts, in under half the instructions. A lane
// is a row, and the even rows come first.
//
// A weight is a level times its group's scale, rounded to bf16, and an input is a significand times
// a power of two. Looking a code up in the levels times that power gives all that a block's largest
// exponent depends on but the scale. The block's gain is a power of two too, so it joins the scale.
#include "backends/cuda/host_product.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define INLINE static inline TARGET __attribute__((always_inline))

enum { COLUMN_LIMIT = 8192, EXPONENTS = 256, CODE_BYTES = 512, STEPS = 4, GROUPS = 2 };
enum { EXPONENT_MASK = 0x7f800000, EXPONENT_ONE = 1 << 23, PREFETCH_BYTES = 4096 };

struct input {
    __m512 levels[EXPONENTS]; // times the power of two of each biased exponent
    float significands[COLUMN_LIMIT];
    uint32_t levels_at[COLUMN_LIMIT]; // in bytes
    bool finite;
};

INLINE __m512i every(uint32_t bits) {
    return _mm512_set1_epi32((int)bits);
}

INLINE __m512 larger_magnitude(__m512 a, __m512 b) {
    return _mm512_range_ps(a, b, 0xb);
}

INLINE void split_input(const struct host_product *product, struct input *input) {
    const struct format *format = product->format;
    __m512i codes = (format->code & ~CODE_COMPACT) == CODE_TABLE
                        ? _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)format->table))
                        : _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512 levels = _mm512_cvtepi32_ps(_mm512_sub_epi32(codes, every(format->offset_factor & 255)));
    __m512i power = every(0), most = every(0);
    for (int e = 0; e < EXPONENTS; e++, power = _mm512_add_epi32(power, every(EXPONENT_ONE)))
        input->levels[e] = levels * (__m512)power;
    for (int column = 0; column < product->tiles * TILE_COLUMNS; column += 16) {
        __m256i halves = _mm256_loadu_si256((const __m256i *)(product->in + column));
        __m512i bits = _mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
        __m512i exponents = bits & every(EXPONENT_MASK);
        most = _mm512_max_epu32(most, exponents);
        _mm512_store_si512(input->significands + column,
                           (bits ^ exponents) | every(127 * EXPONENT_ONE));
        _mm512_store_si512(input->levels_at + column, _mm512_srli_epi32(exponents, 23 - 6));
    }
    input->finite = _mm512_reduce_max_epu32(most) != EXPONENT_MASK;
}

// A tile has [PAIRS][RUNS][STEPS] words of codes. This leaves [RUNS][2] vectors, each with the
// pairs of an even step and then those of an odd one.
INLINE void transpose(const uint8_t *tile, __m512i words[RUNS][2]) {
    const __m512i order =
        _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29);
    const __m128i *quads = (const __m128i *)tile;
#pragma GCC unroll 4
    for (int run = 0; run < RUNS; run++) {
        __m512i halves[2];
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const __m128i *first = quads + 4 * RUNS * half + run;
            __m512i four = _mm512_broadcast_i32x4(_mm_loadu_si128(first));
            four = _mm512_inserti32x4(four, _mm_loadu_si128(first + RUNS), 1);
            four = _mm512_inserti32x4(four, _mm_loadu_si128(first + 2 * RUNS), 2);
            halves[half] = _mm512_inserti32x4(four, _mm_loadu_si128(first + 3 * RUNS), 3);
        }
        words[run][0] = _mm512_permutex2var_epi32(halves[0], order, halves[1]);
        words[run][1] = _mm512_permutex2var_epi32(halves[0], order | every(2), halves[1]);
    }
}

// Each group's scale, as it multiplies a level.
INLINE void read_scales(const struct host_product *product, const uint8_t *strip, int tile,
                        struct tile_scales *compact, __m512 scales[GROUPS]) {
    const struct format *format = product->format;
    if (format->code & CODE_COMPACT) {
        host_product_scales(format, strip, product->tiles, tile, compact);
        for (int group = 0; group < GROUPS; group++)
            scales[group] = _mm512_loadu_ps(compact->units[2 * group]);
        return;
    }
    _Static_assert(CODE_SHIFT == 133, "the exponents");
    const __m512i pairs = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7);
    __m512 shifts = _mm512_mask_blend_ps(0xff00, _mm512_set1_ps(-133),
                                         _mm512_set1_ps(format->code == 4 ? -129 : -133));
    bool both = format->group_shift == 1;
    __m512i words = _mm512_maskz_loadu_epi32(both ? 0xffff : 0xff,
                                             strip + tile * format->tile_bytes + CODE_BYTES);
    for (int group = 0; group < GROUPS; group++) {
        __m512i at = both ? _mm512_add_epi32(_mm512_add_epi32(pairs, pairs), every(group)) : pairs;
        __m512i two = _mm512_permutexvar_epi32(at, words);
        two = _mm512_mask_slli_epi32(two & every(0xffff0000), 0xff, two, 16);
        scales[group] = _mm512_scalef_ps((__m512)two, shifts);
    }
}

// A group's scale times three factors. With t the product of a level and `up`, adding the level
// times `down` to t gives the weight: t has lost just the bits that bf16 has no room for. A level
// times `ceiling` has the weight's exponent, also where the rounding carries.
struct factors {
    __m512 up, down, ceiling;
};

// One block of an mma, as in host_product.c: `each` adjacent columns of every run.
INLINE __m512 add_block(const __m512i codes[RUNS], const struct factors factors[GROUPS],
                        const struct input *input, int first, int within, int each,
                        uint32_t fraction_bits, __m512 sums) {
    const __m512i odd_shifts = _mm512_maskz_mov_epi32(0xff00, every(4));
    __m512 levels[RUNS][4], top = sums;
#pragma GCC unroll 2
    for (int group = 0; group < GROUPS; group++) {
        __m512 most = _mm512_setzero_ps();
#pragma GCC unroll 8
        for (int k = 0; k < 2 * each; k++) {
            int run = 2 * group + k / each, i = within + k % each;
            __m512i shifts = odd_shifts | every((uint32_t)(i % 2 * 16 + i / 2 * 8));
            const char *table =
                (const char *)input->levels + input->levels_at[first + run * RUN_COLUMNS + i];
            levels[run][i] = _mm512_permutexvar_ps(_mm512_srlv_epi32(codes[run], shifts),
                                                   *(const __m512 *)table);
            most = k ? larger_magnitude(most, levels[run][i]) : levels[run][i];
        }
        top = larger_magnitude(top, most * factors[group].ceiling);
    }
    __m512i exponent = _mm512_max_epi32((__m512i)top & every(EXPONENT_MASK),
                                        every(27 * EXPONENT_ONE)); // keeps the gain finite
    __m512 gain = (__m512)_mm512_sub_epi32(every((254 + fraction_bits) * EXPONENT_ONE), exponent);
    __m512i total = _mm512_cvttps_epi32(sums * gain);
#pragma GCC unroll 2
    for (int group = 0; group < GROUPS; group++) {
        __m512 up = factors[group].up * gain, down = factors[group].down * gain;
#pragma GCC unroll 8
        for (int k = 0; k < 2 * each; k++) {
            int run = 2 * group + k / each, i = within + k % each;
            __m512 weights = _mm512_fmadd_ps(levels[run][i], down, levels[run][i] * up);
            __m512 products = weights * input->significands[first + run * RUN_COLUMNS + i];
            total = _mm512_add_epi32(total, _mm512_cvttps_epi32(products));
        }
    }
    return _mm512_cvt_roundepi32_ps(total, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC) *
           (__m512)_mm512_sub_epi32(exponent, every(fraction_bits * EXPONENT_ONE));
}

INLINE __m512 multiply_tile(const uint8_t *tile, const __m512 scales[GROUPS],
                            const struct input *input, int first, int each,
                            uint32_t fraction_bits) {
    __m512i words[RUNS][2];
    transpose(tile, words);
    struct factors factors[GROUPS];
    for (int group = 0; group < GROUPS; group++)
        factors[group] = (struct factors){scales[group] * 65537.0f, scales[group] * -65536.0f,
                                          scales[group] * 0x1.00808p0f};
    __m512 sums = _mm512_setzero_ps();
#pragma GCC unroll 1
    for (int step = 0; step < STEPS; step++) {
        __m512i codes[RUNS];
#pragma GCC unroll 4
        for (int run = 0; run < RUNS; run++)
            codes[run] =
                _mm512_broadcast_i64x4(_mm256_load_si256((const __m256i *)words[run] + step));
#pragma GCC unroll 2
        for (int within = 0; within < 4; within += each)
            sums = add_block(codes, factors, input, first + 4 * step, within, each, fraction_bits,
                             sums);
    }
    // A scale that is not finite must stay noticeable.
    return _mm512_fmadd_ps(scales[0] + scales[1], _mm512_setzero_ps(), sums);
}

INLINE void multiply_strip(const struct host_product *product, const struct input *input,
                           const uint8_t *strip, int each, float *out) {
    const __m512i rows = _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    struct tile_scales compact;
    int tiles = product->tiles;
    __m512 totals = _mm512_setzero_ps();
    for (int s = 0; s < 1 << slice_shift(tiles); s++) {
        __m512 slice = _mm512_setzero_ps();
        for (int tile = slice_start(tiles, s); tile < slice_start(tiles, s + 1); tile++) {
            const uint8_t *codes = strip + tile * product->format->tile_bytes;
#pragma GCC unroll 9
            for (int at = 0; at <= CODE_BYTES; at += 64)
                __builtin_prefetch(codes + PREFETCH_BYTES + at);
            __m512 scales[GROUPS];
            read_scales(product, strip, tile, &compact, scales);
            slice += multiply_tile(codes, scales, input, tile * TILE_COLUMNS, each,
                                   (uint32_t)product->accumulator.fraction_bits);
        }
        totals += slice * (float)(1ull << WEIGHT_SHIFT);
    }
    _mm512_storeu_ps(out, _mm512_permutexvar_ps(rows, totals));
}

TARGET static bool multiply(const struct host_product *product) {
    for (int at = 0; at < PREFETCH_BYTES; at += 64)
        __builtin_prefetch(product->weights + at);
    struct input input;
    split_input(product, &input);
    size_t stride = (size_t)strip_bytes(product->format, product->tiles);
    for (int i = 0; input.finite && i < product->strips; i++) {
        const uint8_t *strip = product->weights + stride * (size_t)i;
        if (product->accumulator.products == 8)
            multiply_strip(product, &input, strip, 2, product->out + i * TILE_ROWS);
        else
            multiply_strip(product, &input, strip, 4, product->out + i * TILE_ROWS);
    }
    return input.finite;
}

bool host_product_avx512(const struct host_product *product) {
    const struct format *format = product->format;
    int code = format->code & ~CODE_COMPACT;
    return (code == 4 || code == CODE_TABLE) && !format->has_offsets && format->group_shift > 0 &&
           product->tiles * TILE_COLUMNS <= COLUMN_LIMIT && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && multiply(product);
}
#else
bool host_product_avx512(const struct host_product *product) {
    (void)product;
    return false;
}
#endif

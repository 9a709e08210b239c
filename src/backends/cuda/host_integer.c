// The product of kernels/product_integer.h on the CPU, in plain C, in AVX2 and in AVX-512.
#include "backends/cuda/host_product.h"

#include "backends/cuda/kernels/product_integer.h"
#include "base/clones.h"
#include "base/numbers.h"
#include "tensor/half.h"

#include <math.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

// A tile is two groups wide, and a group is eight quads of columns.
enum { GROUPS = 2, QUADS = INTEGER_GROUP / 4, CODE_BYTES = 512, PREFETCH_BYTES = 4096 };

// A tile's width of the input.
struct rounded_tile {
    _Alignas(64) int8_t bytes[GROUPS][INTEGER_GROUP]; // in the order of a word's
    int32_t sums[GROUPS][QUADS];
    float steps[GROUPS];
};

// A walk along a strip. A tile's scales and offsets are pairs of bf16, at (GROUPS * pair + group)
// >> shift.
struct walk {
    const struct host_product *product;
    const uint8_t *strip, *codes;
    const uint32_t *scales, *offsets;
    int shift;
    struct tile_scales wide;
    uint32_t words[2][GROUPS * PAIRS];
};

typedef float row_sums[PAIRS][2][GROUPS][QUADS];

INLINE bool has_table(const struct format *format) {
    return (format->code & ~CODE_COMPACT) == CODE_TABLE;
}

INLINE int zero_point(const struct format *format) {
    return format->has_offsets ? 0 : (int)(format->offset_factor & 255);
}

// What a code's value is multiplied by, since the scales of odd rows undo that.
INLINE int row_factor(bool table, int odd) {
    return odd && !table ? 16 : 1;
}

// Compact scales become the pairs of bf16 that a plain tile has.
WIDE_CLONES static void narrow_scales(struct walk *walk, int tile) {
    _Static_assert(CODE_SHIFT == 133, "the two factors");
    const struct format *format = walk->product->format;
    host_product_scales(format, walk->strip, walk->product->tiles, tile, &walk->wide);
    float odd_factor = 0x1p33f / (float)row_factor(has_table(format), 1);
    for (int pair = 0; pair < PAIRS; pair++) {
        for (int group = 0; group < GROUPS; group++) {
            const float *units = walk->wide.units[2 * group],
                        *offsets = walk->wide.offsets[2 * group];
            walk->words[0][GROUPS * pair + group] =
                float_to_bits(units[pair] * 0x1p100f * 0x1p33f) >> 16 |
                float_to_bits(units[PAIRS + pair] * 0x1p100f * odd_factor);
            walk->words[1][GROUPS * pair + group] =
                float_to_bits(offsets[pair]) >> 16 | float_to_bits(offsets[PAIRS + pair]);
        }
    }
}

INLINE void reach_tile(struct walk *walk, int tile) {
    const struct format *format = walk->product->format;
    walk->codes = walk->strip + tile * format->tile_bytes;
#pragma GCC unroll 10
    for (int at = 0; at < CODE_BYTES + 128; at += 64)
        __builtin_prefetch(walk->codes + PREFETCH_BYTES + at, 0, 2);
    bool compact = format->code & CODE_COMPACT;
    if (compact)
        narrow_scales(walk, tile);
    walk->scales = compact ? walk->words[0] : (const uint32_t *)(walk->codes + CODE_BYTES);
    walk->offsets = compact ? walk->words[1] : (const uint32_t *)(walk->codes + format->offsets_at);
    walk->shift = compact ? 0 : format->group_shift - 1;
}

// Plain C

static void round_group(const uint16_t *in, int group, struct rounded_tile *rounded) {
    int most = 0;
    for (int i = 0; i < INTEGER_GROUP; i++)
        most = MAX(most, in[i] & 0x7fff);
    float gain = integer_gain(bf16_to_float((uint16_t)most));
    rounded->steps[group] = integer_step(bf16_to_float((uint16_t)most));
    for (int quad = 0; quad < QUADS; quad++) {
        rounded->sums[group][quad] = 0;
        for (int i = 0; i < 4; i++) {
            float value = bf16_to_float(in[4 * quad + i % 2 * 2 + i / 2]);
            int8_t byte = gain > 0 ? (int8_t)lrintf(value * gain) : 0;
            rounded->sums[group][quad] += rounded->bytes[group][4 * quad + i] = byte;
        }
    }
}

static void add_word(const struct walk *walk, const struct rounded_tile *input, int word, int odd,
                     float *sum) {
    const struct format *format = walk->product->format;
    int group = word / QUADS % GROUPS, quad = word % QUADS, at = word / QUADS >> walk->shift,
        dot = 0;
    for (int i = 0; i < 4; i++) {
        int code = walk->codes[4 * word + i] >> 4 * odd & 15;
        code = has_table(format) ? ((const uint8_t *)format->table)[code] : code;
        dot += (code - zero_point(format)) * input->bytes[group][4 * quad + i];
    }
    float step = input->steps[group],
          scale = bf16_to_float((uint16_t)(walk->scales[at] >> 16 * odd));
    *sum = fmaf((float)(dot * row_factor(has_table(format), odd)),
                scale * (step * INTEGER_SCALE_FACTOR), *sum);
    if (format->has_offsets)
        *sum = fmaf(bf16_to_float((uint16_t)(walk->offsets[at] >> 16 * odd)),
                    step * INTEGER_OFFSET_FACTOR * (float)input->sums[group][quad], *sum);
}

static void add_strip(struct walk *walk, const struct rounded_tile *input, row_sums sums) {
    for (int tile = 0; tile < walk->product->tiles; tile++) {
        reach_tile(walk, tile);
        for (int word = 0; word < PAIRS * ROW_SUMS; word++)
            for (int odd = 0; odd < 2; odd++)
                add_word(walk, input + tile, word, odd,
                         &sums[word / ROW_SUMS][odd][word / QUADS % GROUPS][word % QUADS]);
    }
}

#if defined(__x86_64__)
// Calls a kernel with constants for `table` and `offsets`. Tables have no offsets of their own.
#define WITH_FORMAT(kernel, walk, ...)                                                             \
    (has_table((walk)->product->format)     ? kernel(true, false, walk, __VA_ARGS__)               \
     : (walk)->product->format->has_offsets ? kernel(false, true, walk, __VA_ARGS__)               \
                                            : kernel(false, false, walk, __VA_ARGS__))

#define AVX2 __attribute__((target("avx2,fma")))

AVX2 static void round_group_avx2(const uint16_t *in, int group, struct rounded_tile *rounded) {
    __m256i halves[] = {_mm256_loadu_si256((const __m256i *)in),
                        _mm256_loadu_si256((const __m256i *)in + 1)};
    __m256i both = _mm256_max_epu16(halves[0] & _mm256_set1_epi16(0x7fff),
                                    halves[1] & _mm256_set1_epi16(0x7fff));
    __m128i eight = _mm_max_epu16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    float most = bf16_to_float((uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~eight)));
    float gain = integer_gain(most);
    rounded->steps[group] = integer_step(most);
    for (int i = 0; i < 2; i++) {
        __m256i low = _mm256_unpacklo_epi16(_mm256_setzero_si256(), halves[i]);
        __m256i high = _mm256_unpackhi_epi16(_mm256_setzero_si256(), halves[i]);
        halves[i] = _mm256_packs_epi32(_mm256_cvtps_epi32((__m256)low * gain),
                                       _mm256_cvtps_epi32((__m256)high * gain));
    }
    __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(halves[0], halves[1]), 0xd8);
    const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    _mm256_store_si256((__m256i *)rounded->bytes[group],
                       _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order)));
    _mm256_store_si256(
        (__m256i *)rounded->sums[group],
        _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), _mm256_set1_epi16(1)));
}

AVX2 INLINE __m256 broadcast_half(uint32_t word, int odd) {
    __m256i both = _mm256_set1_epi32((int)word);
    return (__m256)(odd ? _mm256_and_si256(both, _mm256_set1_epi32(-0x10000))
                        : _mm256_slli_epi32(both, 16));
}

// A level's sign moves to the input, or two products would overflow 16 bits.
AVX2 INLINE void add_group_avx2(bool table, bool offsets, const struct walk *walk,
                                const struct rounded_tile *input, int group, row_sums sums) {
    const struct format *format = walk->product->format;
    __m256i levels = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)format->table)) ^
                     _mm256_set1_epi8(-128);
    __m256i x = _mm256_load_si256((const __m256i *)input->bytes[group]);
    __m256i x_sums = _mm256_load_si256((const __m256i *)input->sums[group]);
    __m256i zeros = _mm256_mullo_epi32(x_sums, _mm256_set1_epi32(zero_point(format)));
    float scale = input->steps[group] * INTEGER_SCALE_FACTOR;
    __m256 offset = input->steps[group] * INTEGER_OFFSET_FACTOR * _mm256_cvtepi32_ps(x_sums);
#pragma GCC unroll 16
    for (int row = 0; row < TILE_ROWS; row++) {
        int odd = row % 2, index = GROUPS * (row / 2) + group, at = index >> walk->shift;
        __m256i codes = _mm256_loadu_si256((const __m256i *)walk->codes + index);
        codes = (odd ? _mm256_srli_epi16(codes, 4) : codes) & _mm256_set1_epi8(15);
        codes = table ? _mm256_shuffle_epi8(levels, codes) : codes;
        __m256i dots =
            table ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                  : _mm256_maddubs_epi16(codes, x);
        dots = _mm256_madd_epi16(dots, _mm256_set1_epi16((short)row_factor(table, odd)));
        if (!table && !offsets)
            dots = _mm256_sub_epi32(dots, odd ? _mm256_slli_epi32(zeros, 4) : zeros);
        __m256 *sum = (__m256 *)sums[row / 2][odd][group];
        __m256 total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots),
                                       broadcast_half(walk->scales[at], odd) * scale, *sum);
        *sum = offsets ? _mm256_fmadd_ps(broadcast_half(walk->offsets[at], odd), offset, total)
                       : total;
    }
}

AVX2 static void add_strip_avx2(struct walk *walk, const struct rounded_tile *input,
                                row_sums sums) {
    for (int tile = 0; tile < walk->product->tiles; tile++) {
        reach_tile(walk, tile);
        for (int group = 0; group < GROUPS; group++)
            WITH_FORMAT(add_group_avx2, walk, input + tile, group, sums);
    }
}

#define AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))

// A tile's scales or offsets of the even or the odd rows, as [PAIRS][GROUPS].
AVX512 INLINE __m512 widen_halves(const uint32_t *words, int shift, int odd) {
    __m512i at = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512i both = shift ? _mm512_permutexvar_epi32(_mm512_srli_epi32(at, 1),
                                                    _mm512_maskz_loadu_epi32(0xff, words))
                         : _mm512_loadu_si512(words);
    return (__m512)(odd ? _mm512_and_si512(both, _mm512_set1_epi32(-0x10000))
                        : _mm512_slli_epi32(both, 16));
}

AVX512 INLINE void add_tiles_avx512(bool table, bool offsets, struct walk *walk,
                                    const struct rounded_tile *input, row_sums sums) {
    const struct format *format = walk->product->format;
    const __m512i levels = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)format->table));
    const __m512i groups = _mm512_maskz_set1_epi32(0xff00, 1);
    __m512 totals[TILE_ROWS] = {0};
    for (int tile = 0; tile < walk->product->tiles; tile++, input++) {
        reach_tile(walk, tile);
        __m512i x = _mm512_load_si512(input->bytes), x_sums = _mm512_load_si512(input->sums);
        __m512 steps =
            _mm512_setr4_ps(input->steps[0], input->steps[1], input->steps[0], input->steps[1]);
        __m512 offset = _mm512_permutexvar_ps(groups, steps) * INTEGER_OFFSET_FACTOR *
                        _mm512_cvtepi32_ps(x_sums);
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; odd++) {
            __m512i zeros = _mm512_mullo_epi32(
                x_sums, _mm512_set1_epi32(-zero_point(format) * row_factor(table, odd)));
            __m512 scales =
                widen_halves(walk->scales, walk->shift, odd) * (steps * INTEGER_SCALE_FACTOR);
            __m512 own = offsets ? widen_halves(walk->offsets, walk->shift, odd) : scales;
#pragma GCC unroll 8
            for (int pair = 0; pair < PAIRS; pair++) {
                __m512i codes = _mm512_loadu_si512(walk->codes + 64 * pair);
                __m512i at = _mm512_add_epi32(groups, _mm512_set1_epi32(GROUPS * pair));
                codes = table && odd ? _mm512_srli_epi16(codes, 4) : codes;
                codes &= _mm512_set1_epi8((char)(15 * row_factor(table, odd)));
                codes = table ? _mm512_shuffle_epi8(levels, codes) : codes;
                __m512 *total = &totals[2 * pair + odd];
                *total = _mm512_fmadd_ps(_mm512_cvtepi32_ps(_mm512_dpbusd_epi32(zeros, codes, x)),
                                         _mm512_permutexvar_ps(at, scales), *total);
                if (offsets)
                    *total = _mm512_fmadd_ps(_mm512_permutexvar_ps(at, own), offset, *total);
            }
        }
    }
#pragma GCC unroll 16
    for (int row = 0; row < TILE_ROWS; row++)
        _mm512_store_ps(sums[row / 2][row % 2], totals[row]);
}

AVX512 static void add_strip_avx512(struct walk *walk, const struct rounded_tile *input,
                                    row_sums sums) {
    WITH_FORMAT(add_tiles_avx512, walk, input, sums);
}
#endif

WIDE_CLONES static void add_sums(row_sums sums, float *out) {
    for (int row = 0; row < TILE_ROWS; row++) {
        float(*own)[QUADS] = sums[row / 2][row % 2], four[QUADS / 2];
#pragma GCC unroll 1
        for (int i = 0; i < QUADS / 2; i++)
            four[i] = (own[0][i] + own[1][i]) + (own[0][QUADS / 2 + i] + own[1][QUADS / 2 + i]);
        out[row] = ((four[0] + four[2]) + (four[1] + four[3])) * INTEGER_SUM_FACTOR;
    }
}

void host_product_integer(const struct host_product *product, int vector_bits) {
    __typeof__(round_group) *round = round_group;
    __typeof__(add_strip) *add = add_strip;
#if defined(__x86_64__)
    if (vector_bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        round = round_group_avx2, add = add_strip_avx2;
    if (vector_bits >= 512 && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
        add = add_strip_avx512;
#else
    (void)vector_bits;
#endif
    for (int at = 0; at < PREFETCH_BYTES; at += 64)
        __builtin_prefetch(product->weights + at, 0, 2);
    struct rounded_tile input[INTEGER_COLUMN_LIMIT / TILE_COLUMNS];
    for (int group = 0; group < GROUPS * product->tiles; group++)
        round(product->in + group * INTEGER_GROUP, group % GROUPS, input + group / GROUPS);
    struct walk walk = {.product = product, .strip = product->weights};
    for (int i = 0; i < product->strips; i++) {
        _Alignas(64) row_sums sums = {0};
        add(&walk, input, sums);
        add_sums(sums, product->out + i * TILE_ROWS);
        walk.strip += strip_bytes(product->format, product->tiles);
    }
}

// It decodes as kernels/weights.cuh does. Each inner loop runs over a tile's rows, so that the
// compiler vectorises it. Arrays hold the even rows and then the odd ones.
#include "backends/cuda/host_product.h"

#include "backends/cuda/pack.h"
#include "base/clones.h"
#include "base/numbers.h"
#include "tensor/half.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// A short loop that is to be vectorised. GCC would first unroll it, and then often fail to.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define EACH(index, count) _Pragma("GCC unroll 1") for (int index = 0; index < (count); index++)

enum { PLANE_WORDS = 32, EXPONENT_MASK = 0x7f800000, EXPONENT_ONE = 1 << 23 };

bool host_product_takes(const struct format *format) {
    return (format->code & ~CODE_COMPACT) <= 8;
}

INLINE int bits_of(int code) {
    return code == CODE_TABLE ? 4 : code;
}

INLINE uint32_t word_at(const uint8_t *bytes, int index) {
    uint32_t word;
    memcpy(&word, bytes + sizeof word * (size_t)index, sizeof word);
    return word;
}

INLINE float round_to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return float_from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// Times 2^-CODE_SHIFT, which as one factor would be subnormal, and slow.
INLINE float per_code(float scale) {
    _Static_assert(CODE_SHIFT == 133, "the two factors");
    return scale * 0x1p-100f * 0x1p-33f;
}

INLINE float sub_scale(const struct compact_scales *compact, uint32_t entry, int field) {
    int by = compact->rotations[field];
    uint32_t bits = (entry >> by | entry << (-by & 31)) & compact->mask;
    return float_from_bits(bits | compact->exponent) * compact->factors[field] +
           compact->biases[field];
}

// These two give the bf16 scales of one run of columns, and any offsets of their own.
INLINE void read_scales(const struct format *format, int bits, const uint8_t *tile, int run,
                        float *scales, float *offsets) {
    EACH(pair, PAIRS) {
        int at = (RUNS * pair + run) >> format->group_shift;
        uint32_t scale = word_at(tile, PLANE_WORDS * bits + at),
                 offset = word_at(tile + format->offsets_at, at);
        scales[pair] = float_from_bits(scale << 16);
        scales[PAIRS + pair] = float_from_bits(scale & 0xffff0000);
        offsets[pair] = float_from_bits(offset << 16);
        offsets[PAIRS + pair] = float_from_bits(offset & 0xffff0000);
    }
}

// `supers` is the header: [scales, offsets][TILE_ROWS].
INLINE void expand_scales(const struct format *format, int bits, const uint8_t *tile,
                          const float *supers, int run, float *scales, float *offsets) {
    const struct compact_scales *compact = &format->compact;
    uint32_t entries[PAIRS] = {0};
    for (int pair = 0; compact->entry_bits && pair < PAIRS; pair++) {
        int bit = ((RUNS * pair + run) >> format->group_shift) * compact->entry_bits;
        uint64_t low = word_at(tile, PLANE_WORDS * bits + bit / 32);
        uint64_t high = word_at(tile, PLANE_WORDS * bits + (bit + compact->entry_bits - 1) / 32);
        entries[pair] = (uint32_t)((high << 32 | low) >> bit % 32);
    }
    for (int odd = 0; odd < 2; odd++) {
        float middle = (float)((1 << bits) - 1) / 2 * (odd && bits == 4 ? 16 : 1);
        EACH(pair, PAIRS) {
            int row = PAIRS * odd + pair;
            float scale = sub_scale(compact, entries[pair], odd) * supers[row];
            float offset = sub_scale(compact, entries[pair], 2 + odd) * supers[TILE_ROWS + row];
            scales[row] = round_to_bf16(scale);
            offsets[row] = round_to_bf16(per_code(scale - scales[row]) * middle + offset);
        }
    }
}

INLINE void read_header(const struct format *format, const uint8_t *header, float *supers) {
    float gain = format->code == CODE_COMPACT + CODE_TABLE ? format->compact.table_gain : 1;
    for (int i = 0; i < 2 * TILE_ROWS; i++) {
        int word = i / TILE_ROWS * PAIRS + i % PAIRS;
        if (4 * word < format->header_bytes)
            supers[i] =
                gain * f16_to_float((uint16_t)(word_at(header, word) >> i / PAIRS % 2 * 16));
        else
            supers[i] = i < TILE_ROWS ? 0x1p101f : 0; // CODE_SHIFT - WEIGHT_SHIFT
    }
}

WIDE_CLONES static bool find_scales(const struct format *format, const uint8_t *tile,
                                    struct tile_scales *found) {
    int bits = bits_of(format->code & ~CODE_COMPACT), inexact = 0;
    for (int run = 0; run < RUNS; run++) {
        float *units = found->units[run], *offsets = found->offsets[run];
        if (run & ((1 << format->group_shift) - 1)) {
            memcpy(units, found->units[run - 1], sizeof found->units[run]);
            memcpy(offsets, found->offsets[run - 1], sizeof found->offsets[run]);
            continue;
        }
        if (format->code & CODE_COMPACT)
            expand_scales(format, bits, tile, found->supers, run, units, offsets);
        else
            read_scales(format, bits, tile, run, units, offsets);
        for (int odd = 0; odd < 2; odd++) {
            float zero = (float)(format->offset_factor >> 16 * odd & 0x7fff);
            float factor = odd && (format->code & ~CODE_COMPACT) == 4 ? 16 : 1;
            uint32_t own = format->has_offsets ? ~0u : 0;
            EACH(pair, PAIRS) {
                int row = PAIRS * odd + pair;
                float unit = per_code(units[row]);
                offsets[row] = float_from_bits((float_to_bits(offsets[row]) & own) |
                                               (float_to_bits(round_to_bf16(-zero * unit)) & ~own));
                units[row] = unit * factor;
                float large = fabsf(offsets[row]), small = fabsf(units[row]);
                inexact |=
                    (large > 0) & (small > 0) &
                    ((large > small * 0x1p13f) | (large * (float)(1 << (13 - bits)) < small));
            }
        }
    }
    return !inexact;
}

bool host_product_scales(const struct format *format, const uint8_t *strip, int tiles, int tile,
                         struct tile_scales *scales) {
    const uint8_t *headers = strip + tiles * format->tile_bytes;
    if (format->code & CODE_COMPACT &&
        (!tile || (format->header_bytes && tile % (1 << format->header_shift) == 0)))
        read_header(format, headers + (tile >> format->header_shift) * format->header_bytes,
                    scales->supers);
    return find_scales(format, strip + tile * format->tile_bytes, scales);
}

// Rounds to odd, after which rounding to bf16 gives what a fused multiply-add would.
INLINE float add_with_sticky_bit(float a, float b) {
    float sum = a + b, from_b = sum - a, lost = (a - (sum - from_b)) + (b - from_b);
    uint32_t bits = float_to_bits(sum), sticky = lost != 0;
    return float_from_bits((bits - (sticky & (bits ^ float_to_bits(lost)) >> 31)) | sticky);
}

INLINE uint32_t look_up(const struct format *format, uint32_t code) {
    uint32_t words[] = {format->table[0], format->table[1], format->table[2], format->table[3]};
    uint32_t low = code & 4 ? words[1] : words[0], high = code & 4 ? words[3] : words[2];
    return (code & 8 ? high : low) >> 8 * (code & 3) & 255;
}

// `words` is a run's codes: [bits][TILE_ROWS], with the words of the low plane first.
INLINE void decode_run(const struct format *format, int code, bool exact,
                       uint32_t (*restrict words)[TILE_ROWS], const float *units,
                       const float *offsets, float (*restrict weights)[TILE_ROWS]) {
    int high = cuda_high_bits(code), low = bits_of(code) - high;
#pragma GCC unroll 16
    for (int column = 0; column < RUN_COLUMNS; column++) {
        int field = column / 2 * 2, half = column % 2 * 16;
        const uint32_t *lows = words[field * low / 16],
                       *highs = high ? words[low + field * high / 16] : lows;
        EACH(row, TILE_ROWS) {
            uint32_t value = lows[row] >> (field * low % 16 + half) & ((1u << low) - 1);
            value |= (highs[row] >> (field * high % 16 + half) & ((1u << high) - 1)) << low;
            value = code == CODE_TABLE ? look_up(format, value) : value;
            float scaled = (float)(int32_t)value * units[row];
            weights[column][row] = round_to_bf16(exact ? scaled + offsets[row]
                                                       : add_with_sticky_bit(scaled, offsets[row]));
        }
    }
}

// An odd row's fields follow those of the even one, in the same words.
INLINE void decode_tile(const struct format *format, int code, bool exact, const uint8_t *tile,
                        const struct tile_scales *scales, float (*weights)[TILE_ROWS]) {
    int high = cuda_high_bits(code), low = bits_of(code) - high;
    assert(low + high >= 2 && low + high <= 8);
    _Alignas(64) uint32_t words[RUNS][8][TILE_ROWS];
    for (int k = 0; k < low + high; k++) {
        int first = k < low ? k / 4 * 4 * PLANE_WORDS + k % 4 : low * PLANE_WORDS + k - low;
        int stride = k < low ? MIN(low, 4) : high;
#pragma GCC unroll 32
        for (int lane = 0; lane < RUNS * PAIRS; lane++)
            words[lane % RUNS][k][lane / RUNS] = word_at(tile, first + lane * stride);
        for (int run = 0; run < RUNS; run++)
            EACH(pair, PAIRS)
        words[run][k][PAIRS + pair] = words[run][k][pair] >> (k < low ? low : high);
    }
#pragma GCC unroll 1
    for (int run = 0; run < RUNS; run++)
        decode_run(format, code, exact, words[run], scales->units[run], scales->offsets[run],
                   weights + run * RUN_COLUMNS);
}

// The commonest codes are constants, so that their shifts and masks are too. Tables have no
// offsets of their own, so they are always exact.
WIDEST_CLONES static void decode(const struct format *format, const uint8_t *tile,
                                 const struct tile_scales *scales, bool exact,
                                 float (*weights)[TILE_ROWS]) {
    int code = format->code & ~CODE_COMPACT;
    if (code == CODE_TABLE)
        decode_tile(format, CODE_TABLE, true, tile, scales, weights);
    else if (!exact)
        decode_tile(format, code, false, tile, scales, weights);
    else if (code == 4)
        decode_tile(format, 4, true, tile, scales, weights);
    else
        decode_tile(format, code, true, tile, scales, weights);
}

INLINE float power_of(float value) {
    return float_from_bits(float_to_bits(value) & EXPONENT_MASK);
}

// One block of an mma: `each` adjacent columns of every run, from `first` on. A product's exponent
// is the sum of its factors', so its significand is below 4. Only if nearly all of 16 were that
// large would `totals` overflow.
INLINE void add_block(float (*restrict weights)[TILE_ROWS], const float *in, const float *powers,
                      int first, int each, uint32_t fraction_bits, float *restrict sums) {
    int32_t tops[TILE_ROWS], totals[TILE_ROWS];
    float gains[TILE_ROWS];
    EACH(row, TILE_ROWS) // the floor keeps the gains finite
    tops[row] = MAX((int32_t)float_to_bits(power_of(sums[row])), 27 * EXPONENT_ONE);
#pragma GCC unroll 16
    for (int k = 0; k < RUNS * each; k++) {
        int column = first + k / each * RUN_COLUMNS + k % each;
        float power = powers[column];
        EACH(row, TILE_ROWS)
        tops[row] = MAX(tops[row], (int32_t)float_to_bits(power_of(weights[column][row]) * power));
    }
    EACH(row, TILE_ROWS) {
        gains[row] = float_from_bits((254 + fraction_bits) * EXPONENT_ONE - (uint32_t)tops[row]);
        totals[row] = (int32_t)(sums[row] * gains[row]);
    }
#pragma GCC unroll 16
    for (int k = 0; k < RUNS * each; k++) {
        int column = first + k / each * RUN_COLUMNS + k % each;
        float x = in[column];
        EACH(row, TILE_ROWS)
        totals[row] = (int32_t)((uint32_t)totals[row] +
                                (uint32_t)(int32_t)(weights[column][row] * x * gains[row]));
    }
    EACH(row, TILE_ROWS) {
        float nearest = (float)totals[row];
        int32_t back = (int32_t)nearest;
        uint32_t away = totals[row] > 0 ? back > totals[row] : back < totals[row];
        float unit = float_from_bits((uint32_t)tops[row] - fraction_bits * EXPONENT_ONE);
        // An exponent of all ones is an infinity or a NaN, which must stay noticeable.
        uint32_t invalid = tops[row] >= EXPONENT_MASK ? 0x7fc00000 : 0;
        sums[row] = float_from_bits(
            float_to_bits(float_from_bits(float_to_bits(nearest) - away) * unit) | invalid);
    }
}

// A tile's four mma start from zero, and their result is then added as usual.
WIDEST_CLONES static void multiply(float (*weights)[TILE_ROWS], const uint16_t *in,
                                   struct accumulator accumulator, float *slice) {
    float sums[TILE_ROWS] = {0}, floats[TILE_COLUMNS], powers[TILE_COLUMNS];
    EACH(column, TILE_COLUMNS) {
        floats[column] = bf16_to_float(in[column]);
        powers[column] = power_of(floats[column]);
    }
    for (int first = 0; first < RUN_COLUMNS; first += accumulator.products / RUNS) {
        if (accumulator.products == 8)
            add_block(weights, floats, powers, first, 2, (uint32_t)accumulator.fraction_bits, sums);
        else
            add_block(weights, floats, powers, first, 4, (uint32_t)accumulator.fraction_bits, sums);
    }
    EACH(row, TILE_ROWS)
    slice[row] += sums[row];
}

static void multiply_strip(const struct host_product *product, const uint8_t *strip, float *out) {
    const struct format *format = product->format;
    _Alignas(64) float weights[TILE_COLUMNS][TILE_ROWS];
    struct tile_scales scales = {0};
    float totals[TILE_ROWS] = {0};
    int tiles = product->tiles;
    for (int s = 0; s < 1 << slice_shift(tiles); s++) {
        float slice[TILE_ROWS] = {0};
        for (int tile = slice_start(tiles, s); tile < slice_start(tiles, s + 1); tile++) {
            bool exact = host_product_scales(format, strip, tiles, tile, &scales);
            decode(format, strip + tile * format->tile_bytes, &scales, exact, weights);
            multiply(weights, product->in + tile * TILE_COLUMNS, product->accumulator, slice);
        }
        EACH(row, TILE_ROWS)
        totals[row] += slice[row] * (float)(1ull << WEIGHT_SHIFT);
    }
    EACH(row, TILE_ROWS)
    out[row] = totals[row % 2 * PAIRS + row / 2];
}

void host_product_portable(const struct host_product *product) {
    size_t stride = (size_t)strip_bytes(product->format, product->tiles);
    for (int i = 0; i < product->strips; i++)
        multiply_strip(product, product->weights + stride * (size_t)i,
                       product->out + i * TILE_ROWS);
}

void host_product_run(const struct host_product *product) {
    if (product->integer)
        host_product_integer(product, 512);
    else if (!host_product_avx512(product))
        host_product_portable(product);
}

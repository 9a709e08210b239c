// Rounding activations to blocks. LANES blocks are done at once, so that each lane ends with one
// block's peak or sum.
#ifndef QUERN_BACKENDS_CPU_KERNELS_ROUNDING_H
#define QUERN_BACKENDS_CPU_KERNELS_ROUNDING_H

#include "backends/cpu/kernels/vector.h"

enum { BLOCK_VECTORS = BLOCK / LANES };

INLINE ints lanes_with_bit(int bit) {
    ints lanes;
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane & bit ? -1 : 0;
    return lanes;
}

INLINE words choose_words(ints mask, words chosen, words otherwise) {
    return (words)choose(mask, (floats)chosen, (floats)otherwise);
}

INLINE words exchange_lanes(words lanes, int distance) {
    return distance == 1   ? EXCHANGE(lanes, 1)
           : distance == 2 ? EXCHANGE(lanes, 2)
           : distance == 4 ? EXCHANGE(lanes, 4 % LANES)
                           : EXCHANGE(lanes, 8 % LANES);
}

INLINE words combine(words a, words b, bool largest) {
    return largest ? choose_words((ints)a > (ints)b, a, b) : a + b;
}

// Lane i of `low` has the sum or largest of the lanes of vector i that are the first two columns of
// a step, and `high` of the last two. Those are the pairs that a 16-bit dot product adds.
struct by_pair {
    words low, high;
};

INLINE struct by_pair reduce_each(words vectors[LANES], bool largest) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES) - 1; round++) {
        int distance = round ? 2 << round : 1;
        ints upper = lanes_with_bit(distance);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            if (i & (2 * distance - 1) & ~2)
                continue;
            words a = vectors[i], b = vectors[i + distance];
            vectors[i] = combine(choose_words(upper, b, a),
                                 exchange_lanes(choose_words(upper, a, b), distance), largest);
        }
    }
    ints upper = lanes_with_bit(2);
    return (struct by_pair){choose_words(upper, EXCHANGE(vectors[2], 2), vectors[0]),
                            choose_words(upper, vectors[2], EXCHANGE(vectors[0], 2))};
}

// As integers, magnitudes keep their order, and a NaN is the largest.
INLINE floats find_peaks(floats values[LANES][BLOCK_VECTORS]) {
    words peaks[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        peaks[i] = (words)magnitude(values[i][0]);
        UNROLL
        for (int v = 1; v < BLOCK_VECTORS; v++)
            peaks[i] = combine(peaks[i], (words)magnitude(values[i][v]), true);
    }
    struct by_pair both = reduce_each(peaks, true);
    return (floats)combine(both.low, both.high, true);
}

// A lane has the sum over a block's first half, plus 65,536 times that over its second.
INLINE words sum_of_part(words halves_of_block, int part) {
    ints first = (ints)(halves_of_block << 16) >> 16;
    ints second = (ints)(halves_of_block - (words)first) >> 16;
    return (words)(part == 0 ? first + second : part == 1 ? first : second);
}

// For vector codes a 16-bit sum takes eight products: two columns of each of four steps. That can
// overflow only if nearly all of those levels are large, which is rare.
INLINE words find_flat(words magnitudes[LANES]) {
    enum { LIMIT = INT16_MAX / CODEBOOK_LEVEL_LIMIT };
    struct by_pair sums = reduce_each(magnitudes, false);
    return (words)(((shorts)sums.low > LIMIT) | ((shorts)sums.high > LIMIT));
}

INLINE void store_words(uint32_t *out, int count, words vector) {
    store_some((float *)out, count, (floats)vector);
}

// Writes the first `count` of the blocks, from index `at` on.
INLINE void round_blocks(floats values[LANES][BLOCK_VECTORS], const struct blocks *blocks,
                         size_t at, int count) {
    floats peaks = find_peaks(values), scales = peaks * (1.0f / 127);
    float inverses[LANES];
    store(inverses, 127 / choose(peaks > 1e-30f, peaks, splat(1e-30f)));
    words totals[LANES], magnitudes[LANES];
    for (int i = 0; i < LANES; i++) {
        words levels[BLOCK_VECTORS], total = {0}, magnitude = {0};
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            levels[v] =
                (words)multiply_add(values[i][v], splat(inverses[i]), splat(rounding_bias)) -
                float_to_bits(rounding_bias);
            words negative = (words)((ints)levels[v] >> 31);
            total += levels[v] << 2 * v / BLOCK_VECTORS * 16;
            magnitude += ((levels[v] ^ negative) - negative) << 2 * v / BLOCK_VECTORS * 16;
        }
        totals[i] = total, magnitudes[i] = magnitude;
        store_levels(blocks->levels[at + MIN(i, count - 1)], levels);
    }
    store_some(blocks->scales + at, count, scales);
    struct by_pair sums = reduce_each(totals, false);
    UNROLL
    for (int part = 0; part < 3; part++) {
        words low = sum_of_part(sums.low, part), high = sum_of_part(sums.high, part);
        store_some(blocks->sums[part] + at, count, scales * to_floats((ints)(low + high)));
        store_words(blocks->starts[part] + at, count,
                    DOT_BITS == 16 ? (-(low << 3) & 0xffff) | -(high << 19) : -((low + high) << 3));
    }
    if (DOT_BITS == 16)
        store_words(blocks->flat + at, count, find_flat(magnitudes));
}

static void quantize_rows(const float *const *rows, int tokens, int column, int columns,
                          const struct blocks *blocks, size_t at) {
    const struct blocks out = *blocks;
    for (int left = columns / BLOCK * tokens, t = 0; left > 0; at += LANES) {
        floats values[LANES][BLOCK_VECTORS];
        int count = MIN(LANES, left);
        for (int i = 0; i < LANES; i++) { // past the end, the last again
            const float *in = rows[t] + column;
            UNROLL
            for (int v = 0; v < BLOCK_VECTORS; v++) {
                if (v % PARTS == 0)
                    prefetch(in + v * LANES, PREFETCH_BYTES / 2);
                values[i][v] = load(in + v * LANES);
            }
            if (--left > 0 && ++t == tokens)
                t = 0, column += BLOCK;
        }
        round_blocks(values, &out, at, count);
    }
}

#endif

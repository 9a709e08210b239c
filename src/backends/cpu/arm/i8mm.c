// SMMLA forms the integer sums of two tokens by two rows over eight columns: twice a dot product.
#include "backends/cpu/arm/neon.h"

#define HAS_MATRIX_TILES
#include "backends/cpu/kernels/patches.h"

enum { OCTETS = BLOCK / 8, ROW_PAIRS = TILE_STRIPS * LANES / 2 };

// The first (0) or the second (1) halves of both vectors.
INLINE int64x2_t join_halves(int64x2_t a, int64x2_t b, int which) {
    return which ? vzip2q_s64(a, b) : vzip1q_s64(a, b);
}

INLINE void multiply_token_pair(struct scheme scheme, int8x16_t weights[OCTETS][ROW_PAIRS],
                                const struct scaling *scalings, const struct blocks *blocks,
                                size_t at, int group, float *sums, size_t strip_stride) {
    int32x4_t dots[ROW_PAIRS] = {{0}}; // each [token][row]
    int octets = OCTETS / scheme.groups;
    UNROLL
    for (int i = 0; i < octets; i++) {
        int octet = group * octets + i;
        int64x2_t levels =
            join_halves((int64x2_t)vld1q_s8(blocks->levels[at] + octet / 2 * 16),
                        (int64x2_t)vld1q_s8(blocks->levels[at + 1] + octet / 2 * 16), octet % 2);
        UNROLL
        for (int pair = 0; pair < ROW_PAIRS; pair++)
            dots[pair] = vmmlaq_s32(dots[pair], (int8x16_t)levels, weights[octet][pair]);
    }
    UNROLL
    for (int t = 0; t < 2; t++) {
        ints by_strip[TILE_STRIPS] = {(ints)join_halves((int64x2_t)dots[0], (int64x2_t)dots[1], t),
                                      (ints)join_halves((int64x2_t)dots[2], (int64x2_t)dots[3], t)};
        add_group(scheme, scalings, TILE_STRIPS, blocks, at + t, group, by_strip, sums + t * PANEL,
                  strip_stride);
    }
}

INLINE int multiply_matrix_tiles(struct scheme scheme, const struct strip *const *strips,
                                 const struct blocks *blocks, size_t at, int tokens, float *sums,
                                 size_t strip_stride) {
    int8x16_t weights[OCTETS][ROW_PAIRS];
    UNROLL
    for (int i = 0; i < OCTETS * TILE_STRIPS; i++) {
        int octet = i / TILE_STRIPS, s = i % TILE_STRIPS;
        int32x4_t first = (int32x4_t)strip_levels(scheme, strips[s], 2 * octet);
        int32x4_t second = (int32x4_t)strip_levels(scheme, strips[s], 2 * octet + 1);
        weights[octet][2 * s] = (int8x16_t)vzip1q_s32(first, second);
        weights[octet][2 * s + 1] = (int8x16_t)vzip2q_s32(first, second);
    }
    UNROLL
    for (int group = 0; group < scheme.groups; group++) {
        struct scaling scalings[] = {strips[0]->scalings[group], strips[1]->scalings[group]};
        for (int t = 0; t + 2 <= tokens; t += 2)
            multiply_token_pair(scheme, weights, scalings, blocks, at + t, group, sums + t * PANEL,
                                strip_stride);
    }
    return tokens / 2 * 2;
}

void kernels_multiply_i8mm(const struct code_product *product) {
    if (product->tokens < TILE_TOKENS) {
        kernels_neon.multiply_codes(product);
        return;
    }
    multiply_many_tokens(product);
}

// Products of codes and too few tokens for a tile, as in decoding. Memory is the limit, so a strip
// goes to registers and is used at once.
#ifndef QUERN_BACKENDS_CPU_KERNELS_FEW_TOKENS_H
#define QUERN_BACKENDS_CPU_KERNELS_FEW_TOKENS_H

#include "backends/cpu/kernels/codes.h"

INLINE void prefetch_block(struct scheme scheme, const uint8_t *block, size_t ahead) {
    int bits = scheme.bits ? scheme.bits : 3;
    UNROLL
    for (int line = 0; line <= bits; line++)
        prefetch(block, ahead + line * CACHE_LINE);
}

// Fewer streams look further ahead, which keeps as many reads in flight.
INLINE size_t bytes_ahead(const struct code_product *product, int spacing) {
    return (size_t)(STREAMS * PREFETCH_BYTES / DIVIDE_UP(product->panel_count, spacing));
}

// Asks for the first bytes of each stream. Returns how many panels apart they are.
static int start_streams(const struct code_product *product) {
    int spacing = DIVIDE_UP(product->panel_count, product->streams);
    size_t ahead = bytes_ahead(product, spacing);
    for (size_t at = 0; at < ahead; at += CACHE_LINE)
        for (int p = 0; p < product->panel_count; p += spacing)
            prefetch(product->panels + p * product->packing->panel_bytes, at);
    return spacing;
}

// Multiplies a strip of block `b` of panel `p`, which starts at `row`.
INLINE void multiply_each_token(struct scheme scheme, const struct strip *strip,
                                const struct code_product *product, int tokens, int b, int p,
                                int row) {
    float *sums = product->sums + (size_t)p * tokens * PANEL + row;
    size_t at = (size_t)b * tokens, end = at + tokens;
    do {
        if (scheme_folds(scheme)) // no slower than testing for a flat block
            multiply_by_steps(*strip, &product->blocks, at, sums);
        else
            multiply_tile(scheme, &strip, 1, &product->blocks, at, 1, sums, 0);
        sums += PANEL;
    } while (++at < end);
}

// Reads the panels first, first + spacing and so on together.
INLINE void stream_few_tokens(struct scheme scheme, const struct code_product *product, int tokens,
                              int first, int spacing) {
    const struct packing packing = *product->packing;
    size_t ahead = bytes_ahead(product, spacing);
    for (int b = 0; b < packing.columns / BLOCK; b++) {
        struct place place = place_of(&packing, b);
        for (int p = first; p < product->panel_count; p += spacing) {
            const uint8_t *panel = product->panels + p * packing.panel_bytes;
            prefetch_block(scheme, panel + place.block, ahead);
            UNROLL
            for (int row = 0; row < PANEL; row += LANES) {
                struct strip strip;
                read_strip(scheme, &packing, panel, place, row, &strip);
                multiply_each_token(scheme, &strip, product, tokens, b, p, row);
            }
        }
    }
}

INLINE void multiply_few_tokens(struct scheme scheme, struct code_product product) {
    int spacing = start_streams(&product);
    for (int first = 0; first < spacing; first++) {
        // The commonest case is compiled on its own, without the loop over tokens.
        if (scheme.bits == 4 && product.tokens == 1)
            stream_few_tokens(scheme, &product, 1, first, spacing);
        else
            stream_few_tokens(scheme, &product, product.tokens, first, spacing);
    }
}

// As stream_few_tokens. An index of over 8 bits is put together in a register, and a lookup must
// wait for it to pass through memory. So those of all streams are worked out first.
INLINE void stream_few_vectors(struct codebook book, int groups, const struct code_product *product,
                               int first, int spacing) {
    const struct scheme scheme = {0, DOT_BITS == 16 ? 2 : groups, .table = true};
    const struct packing packing = *product->packing;
    size_t ahead = bytes_ahead(product, spacing);
    bool early = book.index_bits > 8 && LANES < PANEL;
    for (int b = 0; b < packing.columns / BLOCK; b++) {
        struct place place = place_of(&packing, b);
        struct vector_codes all[STREAMS * PARTS], *next = all;
        for (int p = first; early && p < product->panel_count; p += spacing) {
            UNROLL_TWICE
            for (int row = 0; row < PANEL; row += LANES)
                read_codes(book, groups, product->panels + p * packing.panel_bytes + place.block,
                           row, next++);
        }
        next = all;
        for (int p = first; p < product->panel_count; p += spacing) {
            const uint8_t *panel = product->panels + p * packing.panel_bytes;
            prefetch_block(scheme, panel + place.block, ahead);
            UNROLL_TWICE
            for (int row = 0; row < PANEL; row += LANES) {
                struct vector_codes own;
                struct strip strip;
                if (!early)
                    read_codes(book, groups, panel + place.block, row, &own);
                read_vectors(book, groups, &packing, panel, place, row, early ? next++ : &own,
                             &strip);
                multiply_each_token(scheme, &strip, product, product->tokens, b, p, row);
            }
        }
    }
}

INLINE void multiply_few_vectors(struct codebook book, int groups, struct code_product product) {
    int spacing = start_streams(&product);
    for (int first = 0; first < spacing; first++)
        stream_few_vectors(book, groups, &product, first, spacing);
}

#endif

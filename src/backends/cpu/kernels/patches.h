// Products of codes and many tokens. A patch of the weights is unpacked once, and stays in the L1
// cache while every token meets it.
#ifndef QUERN_BACKENDS_CPU_KERNELS_PATCHES_H
#define QUERN_BACKENDS_CPU_KERNELS_PATCHES_H

#include "backends/cpu/kernels/codes.h"

enum {
    PATCH_PANELS = PARTS == 1 ? STREAMS : 2,
    PATCH_BLOCKS = 8,
#ifdef HAS_PATCH_KERNEL
    TILE_PANELS = PATCH_PANELS,
#else
    TILE_PANELS = DIVIDE_UP(TILE_STRIPS, PARTS),
#endif
    SPAN_BLOCKS = 4096, // of activations, which stay in the L2 cache while every panel meets them
};

// Where a patch starts, and its size.
struct extent {
    int panel, panels, block, blocks;
};

struct patch {
    struct strip strips[PATCH_PANELS * PARTS * PATCH_BLOCKS]; // [panels][PARTS][blocks]
    struct extent extent;
    // To prefetch: the next patch's part of each panel, in shares of this size.
    const uint8_t *next[PATCH_PANELS];
    size_t share_bytes;
};

INLINE void read_patch(struct scheme scheme, const struct code_product *product,
                       struct patch *patch) {
    const struct packing packing = *product->packing;
    const struct extent extent = patch->extent;
    for (int p = 0; p < ROUND_UP(extent.panels, TILE_PANELS); p++) { // past the end, the last again
        const uint8_t *panel =
            product->panels + (extent.panel + MIN(p, extent.panels - 1)) * packing.panel_bytes;
        for (int b = 0; b < extent.blocks; b++) {
            struct place place = place_of(&packing, extent.block + b);
            for (int part = 0; part < PARTS; part++) {
                struct strip *strip = &patch->strips[(p * PARTS + part) * PATCH_BLOCKS + b];
                read_strip(scheme, &packing, panel, place, part * LANES, strip);
#ifdef HAS_PATCH_KERNEL
                UNROLL
                for (int step = 0; step < STEPS; step++)
                    strip->weights[step] = strip_levels(scheme, strip, step);
#endif
            }
        }
    }
}

// The next patch is fetched evenly, a share for each block that meets a panel of tokens. This is
// run `turn` of `shares` of them.
INLINE void prefetch_next(const struct patch *patch, int p, int turn, int shares) {
    size_t size = shares * patch->share_bytes, at = 0;
    do
        prefetch_far(patch->next[p], turn * size + at);
    while ((at += CACHE_LINE) < size);
}

#ifdef HAS_PATCH_KERNEL
// An instruction set may define this itself. Its strips then hold signed levels.
static void multiply_patch(const struct code_product *product, const struct patch *patch);
#else
// One with matrix instructions may instead define this, to take as many of the first tokens as suit
// them. It returns how many.
#ifdef HAS_MATRIX_TILES
INLINE int multiply_matrix_tiles(struct scheme scheme, const struct strip *const *strips,
                                 const struct blocks *blocks, size_t at, int tokens, float *sums,
                                 size_t strip_stride);
#endif

INLINE void multiply_strips(struct scheme scheme, const struct strip *const *strips,
                            const struct blocks *blocks, size_t at, int tokens, float *sums,
                            size_t strip_stride) {
    int t = 0;
#ifdef HAS_MATRIX_TILES
    t = multiply_matrix_tiles(scheme, strips, blocks, at, tokens, sums, strip_stride);
#endif
    for (; t + TILE_TOKENS <= tokens; t += TILE_TOKENS)
        multiply_tile(scheme, strips, TILE_STRIPS, blocks, at + t, TILE_TOKENS, sums + t * PANEL,
                      strip_stride);
    for (; t < tokens; t++)
        multiply_tile(scheme, strips, TILE_STRIPS, blocks, at + t, 1, sums + t * PANEL,
                      strip_stride);
}

INLINE void multiply_patch_as(struct scheme scheme, struct code_product product,
                              const struct patch *patch) {
    const struct extent extent = patch->extent;
    size_t panel_stride = (size_t)product.tokens * PANEL;
    for (int first = 0; first < product.tokens; first += PANEL) {
        int tokens = MIN(PANEL, product.tokens - first);
        size_t at = blocks_index(product.tokens, product.packing->columns, first, extent.block);
        for (int s = 0; s < extent.panels * PARTS; s += TILE_STRIPS) {
            float *sums = product.sums + (extent.panel + s / PARTS) * panel_stride + first * PANEL +
                          s % PARTS * LANES;
            for (int b = 0; b < extent.blocks; b++) {
                for (int i = 0; s % PARTS == 0 && i < TILE_PANELS; i++)
                    prefetch_next(patch, s / PARTS + i, first / PANEL * extent.blocks + b, 1);
                const struct strip *strips[] = {&patch->strips[s * PATCH_BLOCKS + b],
                                                &patch->strips[(s + 1) * PATCH_BLOCKS + b]};
                multiply_strips(scheme, strips, &product.blocks, at + (size_t)b * tokens, tokens,
                                sums, PARTS > 1 ? LANES : panel_stride);
            }
        }
    }
}

static __attribute__((noinline)) void multiply_patch(const struct code_product *product,
                                                     const struct patch *patch) {
    WITH_FIELDS(product->packing->layout, multiply_patch_as, *product, patch)
}
#endif

// Patches go along a span of columns, then down the panels, and then on to the next span. After the
// last comes one without blocks.
static struct extent next_extent(const struct code_product *product, struct extent extent) {
    int blocks = product->packing->columns / BLOCK;
    int span = ROUND_UP(DIVIDE_UP(SPAN_BLOCKS, product->tokens), PATCH_BLOCKS);
    int start = extent.block / span * span;
    extent.block += extent.blocks;
    if (extent.block == MIN(start + span, blocks)) {
        extent.panel += PATCH_PANELS;
        if (extent.panel < product->panel_count)
            extent.block = start;
        else
            extent.panel = 0;
    }
    extent.panels = MIN(PATCH_PANELS, product->panel_count - extent.panel);
    extent.blocks = MIN(PATCH_BLOCKS, blocks - extent.block);
    return extent;
}

static void multiply_many_tokens(const struct code_product *product) {
    const struct packing *packing = product->packing;
    struct patch patch;
    int block_bytes = packing->block_bytes + packing->header_bytes / packing->unit_blocks;
    int token_panels = DIVIDE_UP(product->tokens, PANEL);
    for (struct extent next = next_extent(product, (struct extent){0}); next.blocks;) {
        patch.extent = next;
        next = next_extent(product, next);
        struct extent fetched = next.blocks ? next : patch.extent;
        patch.share_bytes =
            (size_t)DIVIDE_UP(fetched.blocks * block_bytes, patch.extent.blocks * token_panels);
        for (int p = 0; p < PATCH_PANELS; p++)
            patch.next[p] = product->panels + place_of(packing, fetched.block).header +
                            (fetched.panel + MIN(p, fetched.panels - 1)) * packing->panel_bytes;
        WITH_SCHEME(packing, read_patch, product, &patch)
        multiply_patch(product, &patch);
    }
}

#endif

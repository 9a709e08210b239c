// AMX forms the integer sums of a panel of tokens by a strip, one group of columns at a time, and
// AVX-512 scales them. A strip is already the right-hand tile, and blocks are the left-hand one.
//
// Scaling is the limit, since a core starts only one float instruction a cycle while AMX works. So
// a sum becomes a float by an integer addition, of the bits of `rounding_bias`, which the
// multiplication by its scale takes away again. A tile takes long to reach the vector registers, so
// the products run ahead of the scaling.
#include "backends/cpu/x86/avx512.h"
#include "backends/cpu/x86/tiles.h"

#define HAS_PATCH_KERNEL
#include "backends/cpu/kernels/patches.h"

enum {
    FEWEST_TOKENS = 8,
    ROUND_PRODUCTS = 2 * PATCH_PANELS, // a round is two groups of every panel of the patch
    LEAD = 6,                          // products that are started before their round is scaled
};

struct dots {
    words products[ROUND_PRODUCTS][PANEL];
};

// Where a round's operands start. Its second group is the next block's, or the second half of the
// same block.
struct round {
    const int8_t *levels;
    const struct strip *strips;
    size_t tokens; // of its panel of tokens
};

// Hides a pointer from GCC, which would keep every address that derives from it, and spill them.
#define HIDE(pointer) __asm__ volatile("" : "+r"(pointer))

// Products go in an order that frees each tile of activations well before it is loaded again.
INLINE int product_number(int p, int half) {
    return p / 2 * 4 + half * 2 + p % 2;
}

// Tiles 0 to 3 hold sums, 4 and 5 activations, 6 and 7 weights.
#define START_PRODUCT(sums, left, right, finished)                                                 \
    if (p == 0)                                                                                    \
        TILE_LOAD(left, levels, BLOCK);                                                            \
    TILE_LOAD(right, weights, STEP_BYTES);                                                         \
    TILE_ZERO(sums);                                                                               \
    TILE_DOT_BYTES(sums, left, right);                                                             \
    TILE_STORE(finished, dots->products[(number + ROUND_PRODUCTS - 2) % ROUND_PRODUCTS],           \
               sizeof(words))

// Starts a product of a round, and stores the one that was started two before it.
INLINE void start_product(int groups, struct round round, int number, struct dots *dots) {
    int p = number / 4 * 2 + number % 2, half = number / 2 % 2;
    HIDE(dots);
    HIDE(round.strips);
    const int8_t *levels = round.levels + half * (groups == 1 ? round.tokens * BLOCK : BLOCK / 2);
    const words *weights =
        round.strips[p * PATCH_BLOCKS + half / groups].weights + half % groups * STEPS / 2;
    if (number % 4 == 0) {
        START_PRODUCT(0, 4, 6, 2);
    } else if (number % 4 == 1) {
        START_PRODUCT(1, 4, 7, 3);
    } else if (number % 4 == 2) {
        START_PRODUCT(2, 5, 6, 0);
    } else {
        START_PRODUCT(3, 5, 7, 1);
    }
}

// Each panel of the patch fetches its share of the same round of the next panel of tokens.
INLINE void prefetch_blocks(struct scheme scheme, const struct blocks *blocks, size_t at, int p) {
    int lines = 2 / scheme.groups * PANEL * BLOCK / CACHE_LINE / PATCH_PANELS;
    UNROLL
    for (int line = 0; line < lines; line++)
        prefetch(blocks->levels, at * BLOCK + (size_t)(p * lines + line) * CACHE_LINE);
    at += (size_t)(p % 2 / scheme.groups * PANEL);
    if (p < 2)
        prefetch(blocks->scales, at * sizeof(float));
    else if (scheme.offsets)
        prefetch(blocks->sums[scheme.groups > 1 ? p - 1 : 0], at * sizeof(float));
}

// Scales panel `p` of a round, whose blocks start at index `at`. Between its rows, two more
// products are started: the rest of this round's, and then the next one's.
INLINE void scale_panel(struct scheme scheme, const struct blocks *blocks, size_t at,
                        struct round round, struct round next, int p, struct dots *dots,
                        float *sums) {
    struct scaling scalings[2];
    floats shifts[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
        scalings[half] =
            round.strips[p * PATCH_BLOCKS + half / scheme.groups].scalings[half % scheme.groups];
        shifts[half] = scalings[half].scale * -rounding_bias; // exact: see read_header
    }
    UNROLL
    for (int t = 0; t < PANEL; t++) {
        int number = LEAD + 2 * p + t / (PANEL / 2);
        if (t % (PANEL / 2) == 0)
            start_product(scheme.groups, number < ROUND_PRODUCTS ? round : next,
                          number % ROUND_PRODUCTS, dots);
        if ((size_t)t >= round.tokens)
            continue;
        floats sum = load(sums + t * PANEL);
        UNROLL
        for (int half = 0; half < 2; half++) {
            words biased =
                dots->products[product_number(p, half)][t] + float_to_bits(rounding_bias);
            floats scaled = multiply_add((floats)biased, scalings[half].scale, shifts[half]);
            sum = add_scaled(scheme, sum, scaled, scalings[half].offset, blocks,
                             at + half / scheme.groups * round.tokens + t, half % scheme.groups);
        }
        store(sums + t * PANEL, sum);
    }
}

INLINE struct round first_round(const struct code_product *product, const struct patch *patch,
                                int first) {
    size_t at =
        blocks_index(product->tokens, product->packing->columns, first, patch->extent.block);
    return (struct round){product->blocks.levels[at], patch->strips,
                          (size_t)MIN(PANEL, product->tokens - first)};
}

// Every round of the panel of `tokens` tokens from `first` on.
INLINE void multiply_token_panel(struct scheme scheme, const struct code_product *product,
                                 const struct patch *patch, int first, size_t tokens,
                                 struct dots *dots) {
    const struct blocks blocks = product->blocks;
    int step = 2 / scheme.groups, rounds = patch->extent.blocks / step;
    size_t at =
        blocks_index(product->tokens, product->packing->columns, first, patch->extent.block);
    size_t ahead = (size_t)product->packing->columns / BLOCK * PANEL;
    size_t panel_stride = (size_t)product->tokens * PANEL;
    float *corner = product->sums + patch->extent.panel * panel_stride + first * PANEL;
    struct round round = {blocks.levels[at], patch->strips, tokens};
    struct round after =
        first_round(product, patch, first + PANEL < product->tokens ? first + PANEL : first);
    for (int r = 0; r < rounds; r++, at += step * tokens) {
        struct round own = round;
        round.levels += step * tokens * BLOCK;
        round.strips += step;
        struct round next = r + 1 < rounds ? round : after;
        float *sums = corner;
        UNROLL
        for (int p = 0; p < PATCH_PANELS; p++, sums += panel_stride) {
            HIDE(sums);
            prefetch_blocks(scheme, &blocks, at + ahead, p);
            prefetch_next(patch, p, first / PANEL * rounds + r, step);
            scale_panel(scheme, &blocks, at, own, next, p, dots, sums);
        }
    }
}

INLINE void multiply_patch_as(struct scheme scheme, const struct code_product *product,
                              const struct patch *patch) {
    struct dots dots;
    UNROLL
    for (int number = 0; number < LEAD; number++)
        start_product(scheme.groups, first_round(product, patch, 0), number, &dots);
    int first = 0;
    for (; first + PANEL <= product->tokens; first += PANEL)
        multiply_token_panel(scheme, product, patch, first, PANEL, &dots);
    if (first < product->tokens)
        multiply_token_panel(scheme, product, patch, first, (size_t)(product->tokens - first),
                             &dots);
}

static void multiply_patch(const struct code_product *product, const struct patch *patch) {
    bool offsets = product->packing->layout.has_offsets;
    bool halved = scheme_groups(&product->packing->layout) > 1;
    if (!halved && !offsets)
        multiply_patch_as((struct scheme){.groups = 1}, product, patch);
    else if (!halved)
        multiply_patch_as((struct scheme){.groups = 1, .offsets = true}, product, patch);
    else if (!offsets)
        multiply_patch_as((struct scheme){.groups = 2}, product, patch);
    else
        multiply_patch_as((struct scheme){.groups = 2, .offsets = true}, product, patch);
}

#define SHAPES(columns)                                                                            \
    {                                                                                              \
        .palette = 1, .row_bytes = {64, 64, 64, 64, columns, columns, 64, 64},                     \
        .rows = {PANEL, PANEL, PANEL, PANEL, PANEL, PANEL, (columns) / 4, (columns) / 4},          \
    }

void kernels_multiply_amx(const struct code_product *product) {
    static const struct tile_shapes shapes[] = {SHAPES(BLOCK), SHAPES(BLOCK / 2)};
    if (product->tokens < FEWEST_TOKENS || product->packing->columns % (2 * BLOCK)) {
        kernels_avx512.multiply_codes(product);
        return;
    }
    TILES_OPEN(shapes[scheme_groups(&product->packing->layout) - 1]);
    multiply_many_tokens(product);
    TILES_CLOSE();
}

// Attention's two products on AMX, which multiplies only bfloat16. Each number is split into a high
// and a low bfloat16, which for a float16 is exact, and a product is the three largest of the four
// terms. One query goes the same way as many, so it gets the same bits.
#include "backends/cpu/x86/avx512.h"
#include "backends/cpu/x86/tiles.h"

_Static_assert((int)PAGE_POSITIONS == (int)BLOCK, "a page is one tile deep, and two wide");

enum {
    SQUARES = SEGMENT / BLOCK, // that are split at once, and stay in the L1 cache
    COLUMN_BYTES = PANEL * sizeof(uint16_t),
    SQUARE_PANEL_BYTES = BLOCK * COLUMN_BYTES,
};

// BLOCK rows of two float16 panels. Only rows from `first` to before `end` are read.
struct square {
    const uint8_t *panels[2];
    int first, end;
};

// Successive squares along the depth of a product.
struct stack {
    struct square squares[SQUARES];
    int count;
};

// A word pairs elements i and i + PANEL of BLOCK.
struct split {
    words high, low;
};

INLINE words pair_tops(words first, words second) {
    const words places = (words){0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * 0x0404 + 0x0302;
    return (words)_mm512_mask_shuffle_epi8((__m512i)second, 0x3333333333333333, (__m512i)first,
                                           (__m512i)places);
}

// `half` is added before each cut: 0x8000 to round, or 0 where nothing is lost.
INLINE struct split split_pair(floats first, floats second, uint32_t half) {
    words highs[] = {((words)first + half) & 0xffff0000, ((words)second + half) & 0xffff0000};
    return (struct split){pair_tops(highs[0], highs[1]),
                          pair_tops((words)(first - (floats)highs[0]) + half,
                                    (words)(second - (floats)highs[1]) + half)};
}

static void split_row(float *row, int columns) {
    for (float *end = row + columns; row < end; row += BLOCK) {
        struct split split = split_pair(load(row), load(row + PANEL), 0x8000);
        store(row, (floats)split.high);
        store(row + PANEL, (floats)split.low);
    }
}

INLINE floats read_row(const struct square *square, int p, int row, bool whole) {
    if (!whole && (row < square->first || row >= square->end))
        return splat(0);
    return load_f16(square->panels[p] + row * COLUMN_BYTES);
}

INLINE void split_square_as(struct square square, struct square fetched, bool whole,
                            struct split tiles[2][PANEL]) {
    for (int p = 0; p < 2; p++) {
        UNROLL
        for (int row = 0; row < PANEL; row++) {
            prefetch_far(fetched.panels[p], (size_t)row * CACHE_LINE);
            tiles[p][row] = split_pair(read_row(&square, p, row, whole),
                                       read_row(&square, p, row + PANEL, whole), 0);
        }
    }
}

// Gives the high and the low tile of each panel of square `s`, and prefetches the next stack's.
static void split_square(const struct stack *stack, const struct stack *next, int s,
                         struct split tiles[2][PANEL]) {
    struct square square = stack->squares[s], fetched = s < next->count ? next->squares[s] : square;
    if (square.first <= 0 && square.end >= BLOCK)
        split_square_as(square, fetched, true, tiles);
    else
        split_square_as(square, fetched, false, tiles);
}

// Tiles 0 to 3 hold the sums of two runs of queries by two panels, 4 and 5 the queries, and 6 and 7
// the panels. Up to PANEL queries make one run.
static int open_tiles(int queries) {
    uint8_t rows = (uint8_t)(queries <= PANEL ? queries : MIN(DIVIDE_UP(queries, 2), PANEL));
    struct tile_shapes shapes = {.palette = 1,
                                 .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                 .rows = {rows, rows, rows, rows, rows, rows, PANEL, PANEL}};
    TILES_OPEN(shapes);
    return rows;
}

// Low inputs by high weights, high by high, and high by low. A tile is loaded as soon as its last
// use has started.
INLINE void multiply_square(const float *inputs, size_t stride, bool both, int rows,
                            struct split tiles[2][PANEL]) {
    const float *others = both ? inputs + rows * stride : NULL;
    stride *= sizeof *inputs;
    TILE_LOAD(4, inputs + PANEL, stride);
    TILE_LOAD(6, &tiles[0]->high, sizeof **tiles);
    TILE_DOT_PAIRS(0, 4, 6);
    TILE_LOAD(7, &tiles[1]->high, sizeof **tiles);
    TILE_DOT_PAIRS(1, 4, 7);
    if (both) {
        TILE_LOAD(5, others + PANEL, stride);
        TILE_DOT_PAIRS(2, 5, 6);
        TILE_DOT_PAIRS(3, 5, 7);
    }
    TILE_LOAD(4, inputs, stride);
    TILE_DOT_PAIRS(0, 4, 6);
    TILE_DOT_PAIRS(1, 4, 7);
    if (both) {
        TILE_LOAD(5, others, stride);
        TILE_DOT_PAIRS(2, 5, 6);
        TILE_DOT_PAIRS(3, 5, 7);
    }
    TILE_LOAD(6, &tiles[0]->low, sizeof **tiles);
    TILE_DOT_PAIRS(0, 4, 6);
    TILE_LOAD(7, &tiles[1]->low, sizeof **tiles);
    if (both)
        TILE_DOT_PAIRS(2, 5, 6);
    TILE_DOT_PAIRS(1, 4, 7);
    if (both)
        TILE_DOT_PAIRS(3, 5, 7);
}

INLINE void start_sums(const float *sums, size_t stride, bool both, int rows, bool overwrite) {
    if (overwrite) {
        TILE_ZERO(0);
        TILE_ZERO(1);
        TILE_ZERO(2);
        TILE_ZERO(3);
        return;
    }
    TILE_LOAD(0, sums, stride * sizeof *sums);
    TILE_LOAD(1, sums + PANEL, stride * sizeof *sums);
    if (both) {
        TILE_LOAD(2, sums + rows * stride, stride * sizeof *sums);
        TILE_LOAD(3, sums + rows * stride + PANEL, stride * sizeof *sums);
    }
}

INLINE void store_sums(float *sums, size_t stride, bool both, int rows) {
    TILE_STORE(0, sums, stride * sizeof *sums);
    TILE_STORE(1, sums + PANEL, stride * sizeof *sums);
    if (both) {
        TILE_STORE(2, sums + rows * stride, stride * sizeof *sums);
        TILE_STORE(3, sums + rows * stride + PANEL, stride * sizeof *sums);
    }
}

// Every query meets the stack. Each square is split while the one before it is multiplied.
static void multiply_stack(const struct stack *stack, const struct stack *next, int rows,
                           struct paged_side inputs, struct paged_side sums, int queries,
                           bool overwrite) {
    struct split tiles[SQUARES][2][PANEL];
    bool both = queries > PANEL;
    split_square(stack, next, 0, tiles[0]);
    for (int first = 0; first < queries; first += 2 * rows) {
        float *corner = sums.rows + first * sums.stride;
        start_sums(corner, sums.stride, both, rows, overwrite);
        for (int s = 0; s < stack->count; s++) {
            if (first == 0 && s + 1 < stack->count)
                split_square(stack, next, s + 1, tiles[s + 1]);
            multiply_square(inputs.rows + first * inputs.stride + s * BLOCK, inputs.stride, both,
                            rows, tiles[s]);
        }
        store_sums(corner, sums.stride, both, rows);
    }
}

// The keys of a page, from one of the head's columns on.
static struct stack stack_keys(const struct paged_product *product, int page, int column) {
    struct stack stack = {.count = 0};
    for (; stack.count < SQUARES && column < product->size; column += BLOCK) {
        const uint8_t *keys = product->pages[page] + column * COLUMN_BYTES;
        stack.squares[stack.count++] =
            (struct square){{keys, keys + product->size * COLUMN_BYTES}, 0, product->size - column};
    }
    return stack;
}

// Two panels of the values of every page. Past the last panel, that one again.
static struct stack stack_values(const struct paged_product *product, int column) {
    struct stack stack = {.count = 0};
    for (int at = product->first / BLOCK * BLOCK; column < product->size && at < product->end;
         at += BLOCK) {
        const uint8_t *values =
            product->pages[at / BLOCK] + product->values + column / PANEL * SQUARE_PANEL_BYTES;
        stack.squares[stack.count++] = (struct square){
            {values, values + (column + PANEL < product->size) * SQUARE_PANEL_BYTES},
            product->first - at,
            product->end - at};
    }
    return stack;
}

static struct paged_side from_column(struct paged_side side, int column) {
    return (struct paged_side){side.rows + column, side.stride};
}

static void score_pages(const struct paged_product *product) {
    int rows = open_tiles(product->count), page = product->first / BLOCK;
    struct stack stack = stack_keys(product, page, 0), next;
    for (; page * BLOCK < product->end; page++) {
        for (int column = 0; column < product->size; column += SEGMENT, stack = next) {
            next = column + SEGMENT < product->size    ? stack_keys(product, page, column + SEGMENT)
                   : (page + 1) * BLOCK < product->end ? stack_keys(product, page + 1, 0)
                                                       : stack_values(product, 0);
            multiply_stack(&stack, &next, rows, from_column(product->queries, column),
                           from_column(product->scores, page * BLOCK), product->count, column == 0);
        }
    }
    TILES_CLOSE();
}

static void weigh_pages(const struct paged_product *product) {
    int rows = open_tiles(product->count), first = product->first / BLOCK * BLOCK;
    struct paged_side weights = from_column(product->scores, first);
    for (int q = 0; q < product->count; q++)
        split_row(weights.rows + q * weights.stride, product->end - first);
    struct stack stack = stack_values(product, 0), next;
    for (int column = 0; column < product->size; column += BLOCK, stack = next) {
        next = stack_values(product, column + BLOCK);
        multiply_stack(&stack, &next, rows, weights, from_column(product->sums, column),
                       product->count, true);
    }
    TILES_CLOSE();
}

const struct paged_kernels kernels_attend_amx = {split_row, score_pages, weigh_pages};

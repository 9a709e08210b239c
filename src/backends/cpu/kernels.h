// What each instruction set provides. Kernels neither allocate nor start threads, and a token's
// results never depend on how many tokens or panels a call covers.
#ifndef QUERN_BACKENDS_CPU_KERNELS_H
#define QUERN_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/blocks.h"
#include "program/program.h"

// Panels that a product reads at once: most cores read several sequential streams faster than one.
enum { STREAMS = 4 };

// A product of quantised weights (codes) and quantised activations (blocks).
struct code_product {
    const struct packing *packing;
    const uint8_t *panels;
    int panel_count, tokens;
    struct blocks blocks;
    float *sums; // [panel_count, rounded up to STREAMS][tokens][PANEL], added to; aligned to 64
    int streams; // in which to read the panels for a few tokens, from 1 to STREAMS
};

typedef void code_kernel(const struct code_product *product);

enum element { ELEMENT_F32, ELEMENT_F16, ELEMENT_BF16, ELEMENT_I8 };

static inline size_t element_size(enum element element) {
    return element == ELEMENT_F32 ? 4 : element == ELEMENT_I8 ? 1 : 2;
}

// sums[t * token_stride + p * panel_stride + lane] += panel p [k][lane] * inputs[t][column + k]
struct float_product {
    enum element element;
    const uint8_t *panels;
    const uint8_t *next; // to prefetch: the next product's panels, or `panels` again
    size_t panel_bytes;
    int panel_count, depth, tokens, column;
    const float *const *inputs;
    float *sums;
    size_t token_stride, panel_stride;
    bool overwrite; // start the sums from zero instead of adding to them
};

// A product of bfloat16 panels and inputs that have been rounded likewise, two columns to a word.
struct pair_product {
    const uint8_t *panels;
    size_t panel_bytes;
    int panel_count, pairs, tokens;
    const uint32_t *inputs; // [tokens][pairs]
    float *sums;            // as in a code product, but overwritten
};

typedef void pair_rounder(const float *row, int columns, uint32_t *pairs);
typedef void pair_kernel(const struct pair_product *product);

// Positions that attention takes at a time.
enum { SEGMENT = 128 };

// A row for each query, padded to a multiple of BLOCK columns and to paged_rows.
struct paged_side {
    float *rows;
    size_t stride;
};

static inline int paged_rows(int queries) {
    return ROUND_UP(queries, queries <= PANEL ? 1 : queries <= 2 * PANEL ? 2 : 2 * PANEL);
}

// Attention's products for one segment of a float16 cache, whose form kv_page.h gives.
struct paged_product {
    const uint8_t *pages[SEGMENT / PAGE_POSITIONS]; // one head's part of them
    size_t values;                                  // where those start in it
    int first, end;                                 // positions within the segment
    int size, count;                                // of the head, and of the queries
    struct paged_side queries, scores, sums;
};

// For matrix instructions, which take the place of multiply_floats there.
struct paged_kernels {
    void (*prepare_query)(float *query, int columns);
    // scores = queries * keys, for whole pages
    void (*score)(const struct paged_product *product);
    // sums = scores * values, which spoils the scores
    void (*weigh)(const struct paged_product *product);
};

// What follows a product, for one token. With SiLU and `up` this is SwiGLU, and with GELU GeGLU:
//   out = addend + activation(sums + bias) * (up + up_bias) * multiplier
// All but `sums` and `out` may be NULL.
struct epilogue {
    const float *sums, *up; // a PANEL at every `panel_stride`
    size_t panel_stride;
    int count;
    enum activation activation;
    const float *bias, *up_bias, *multiplier, *addend;
    float *out;
};

// The state of an online softmax: the largest score so far, and the sum of exp(score - peak).
struct softmax {
    float peak, total;
};

// Some channels of one row of an OP_CAUSAL_CONV.
struct tap_sum {
    const float *inputs[CAUSAL_TAP_LIMIT]; // oldest first
    const float *weights, *bias; // a tap's weights at every `stride`; the bias may be NULL
    int taps, stride, count;
    enum activation activation;
    float *out;
};

// Both rules of OP_SCAN, with the norms of q and k folded in, come to:
//   S = decay * S + k (write * v - erase * S^T k)^T;  out = read * S^T q + skip * v
struct scan_factors {
    float decay, write, erase, read;
};

// Consecutive rows of an OP_SCAN, for one tile of a head's state: [key_size][SCAN_TILE].
struct scan_run {
    const float *from; // may be `to`
    float *to;
    const float *q, *k, *v; // of the first row
    float *out;
    size_t in_stride, out_stride;
    const struct scan_factors *factors; // [rows]
    int rows, key_size;
    int columns; // of the tile that the head has; the others stay zero
    float skip;
    bool erases;
};

struct kernels {
    bool one_stream; // this core reads plain codes fastest in a single stream
    // Quantises some columns of a panel of tokens, to the blocks from index `at` on.
    void (*quantize_rows)(const float *const *rows, int tokens, int column, int columns,
                          const struct blocks *blocks, size_t at);
    code_kernel *multiply_codes;
    // Dequantises one block of a panel.
    void (*decode)(const struct packing *packing, const uint8_t *panel, int block,
                   float weights[BLOCK][PANEL]);
    void (*multiply_floats)(const struct float_product *product);
    // For a few tokens and all columns. Adds to sums that have room for panel_count rounded up to
    // STREAMS.
    void (*multiply_fp8)(const struct packing *packing, const struct float_product *product);
    // Both are NULL unless the processor has fast bfloat16 dot products.
    pair_rounder *round_pairs;
    pair_kernel *multiply_pairs;
    const struct paged_kernels *paged; // NULL unless it has matrix instructions for floats
    void (*epilogue)(const struct epilogue *epilogue);
    // out = scale * (addend + weight * in / sqrt(mean(in^2) + epsilon)); both may be NULL.
    void (*rms_norm)(const float *in, int count, float epsilon, const float *weight,
                     const float *addend, float scale, float *out);
    // One span of an OP_LAYER_NORM; `bias` and `addend` may be NULL.
    void (*layer_norm)(const struct op_layer_norm *norm, const float *in, const float *weight,
                       const float *bias, const float *addend, float *out);
    // Part of a row of an OP_MAP; `multiplier` and `addend` may be NULL.
    void (*map)(const struct op_map *map, const float *in, const float *multiplier,
                const float *addend, int count, float *out);
    // sums += a * b
    void (*add_products)(float *sums, const float *a, const float *b, int count);
    // (weight * query) . (key + relative)
    float (*score)(const float *weight, const float *query, const float *key, const float *relative,
                   int count);
    // Rotates one head. `cos_sin` holds `pairs` cosines and then as many sines.
    void (*rope)(float *head, int size, const float *cos_sin, int pairs);
    // Scores from `first` to before `end` become exp(scale * score - peak), and the rest of the
    // `count`, a multiple of PANEL, zero.
    struct softmax (*exponentiate)(float *scores, int count, int first, int end, float scale);
    // out = keep * out + weight * in
    void (*blend)(float *out, float keep, const float *in, float weight, int count);
    // Converts part of a key or value to float16.
    void (*narrow_head)(const float *values, int count, uint16_t *out);
    // For a quantised KV cache: rotates blocks in place, and rounds one, returning its scale.
    void (*hadamard)(float *values, int blocks);
    uint16_t (*quantize_block)(const float *values, int bits, int8_t codes[KV_BLOCK]);
    // A stored block is its codes and then its float16 scales. At 4 bits, byte i of a position has
    // columns i and i + KV_BLOCK / 2. Keys are [bytes][PANEL positions], and become a float32
    // panel; values are [PAGE_POSITIONS][bytes], and become two. Both prefetch `ahead` bytes on.
    void (*expand_keys)(int bits, const uint8_t *first, int blocks, size_t ahead, float *out);
    void (*expand_values)(int bits, const uint8_t *first, int blocks, size_t ahead, float *out);
    // Transposes float16 or float32 keys [panels * PANEL][PANEL] into the first PANEL positions of
    // values [panels][PAGE_POSITIONS][PANEL].
    void (*keys_to_values)(enum element element, const void *keys, int panels, float *values);
    // The first index from `first` on whose value is NaN or above `threshold`, or `count`.
    int (*find_above)(const float *values, int first, int count, float threshold);
    float (*dot)(const float *a, const float *b, int count);
    // For each of `count` keys of `size`, the sum over the heads of max(query . key, 0).
    void (*score_blocks)(const float *queries, int heads, int size, const float *keys, int count,
                         float *scores);
    void (*sum_taps)(const struct tap_sum *sum);
    void (*scan)(const struct scan_run *run);
    // One span of an OP_GATED_NORM; `gate` may be NULL.
    void (*gated_norm)(const struct op_gated_norm *norm, const float *in, const float *gate,
                       const float *weight, float *out);
};

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_neon;
// AMX and i8mm replace only these; the rest comes from AVX-512 and NEON.
extern const struct paged_kernels kernels_attend_amx;
code_kernel kernels_multiply_amx, kernels_multiply_i8mm;
pair_rounder kernels_round_pairs;
pair_kernel kernels_multiply_pairs;

#endif

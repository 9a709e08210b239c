// Every kernel, for the instruction set whose primitives have been defined.
#ifndef QUERN_BACKENDS_CPU_KERNELS_TABLE_H
#define QUERN_BACKENDS_CPU_KERNELS_TABLE_H

#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/few_tokens.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/index.h"
#include "backends/cpu/kernels/patches.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rounding.h"
#include "backends/cpu/kernels/rows.h"

static void multiply_codes(const struct code_product *product) {
    if (product->tokens >= TILE_TOKENS) {
        multiply_many_tokens(product);
    } else if (product->packing->layout.codebook) {
        WITH_CODEBOOK(&product->packing->layout, multiply_few_vectors, *product)
    } else {
        WITH_SCHEME(product->packing, multiply_few_tokens, *product)
    }
}

#define KERNEL_TABLE                                                                               \
    {                                                                                              \
        .quantize_rows = quantize_rows, .multiply_codes = multiply_codes, .decode = decode,        \
        .multiply_floats = multiply_floats, .multiply_fp8 = multiply_fp8,                          \
        .epilogue = epilogue_row, .rms_norm = rms_norm, .rope = rope,                              \
        .exponentiate = exponentiate, .blend = blend, .hadamard = hadamard,                        \
        .quantize_block = quantize_block, .expand_keys = expand_keys,                              \
        .expand_values = expand_values, .keys_to_values = keys_to_values,                          \
        .layer_norm = layer_norm, .map = map_row, .add_products = add_products,                    \
        .score = score_relative, .narrow_head = narrow_head, .find_above = find_above,             \
        .dot = dot_floats, .sum_taps = sum_taps, .scan = scan, .gated_norm = gated_norm,           \
        .score_blocks = score_blocks,                                                              \
    }

#endif

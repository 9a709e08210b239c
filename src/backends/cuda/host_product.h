// The product of packed weights and one row, on the CPU, with the bits of product_gemv.cu.
//
// Tensor cores do not add as IEEE 754 says. They take a block of products and the running sum,
// align all of them to the largest exponent, cut off the bits below a fixed width, add what is left
// exactly, and round the total towards zero. NVIDIA does not document the block or the width, so a
// caller must check its choice against the GPU (cpu_experts.h).
#ifndef QUERN_BACKENDS_CUDA_HOST_PRODUCT_H
#define QUERN_BACKENDS_CUDA_HOST_PRODUCT_H

#include "backends/cuda/kernels/jobs.h"

struct accumulator {
    int products;      // in a block: 8 or 16
    int fraction_bits; // that are kept below the largest exponent
};

// False for floats, FP8 and vector codes.
bool host_product_takes(const struct format *format);

// Adjacent strips of a matrix, and their input.
struct host_product {
    const struct format *format;
    struct accumulator accumulator;
    const uint8_t *weights;
    int strips, tiles;
    const uint16_t *in; // bf16 [tiles * TILE_COLUMNS]
    float *out;         // [strips * TILE_ROWS]
    bool integer;       // as kernels/product_integer.h says, and not as tensor cores add
};

// Runs the fastest kernel that can take the product.
void host_product_run(const struct host_product *product);
// Uses the widest vectors that the processor has, up to `vector_bits`. All give the same bits.
void host_product_integer(const struct host_product *product, int vector_bits);
// These two give the same bits.
void host_product_portable(const struct host_product *product);
// Takes codes of 4 bits that have no offsets of their own. Otherwise, or on a processor without
// AVX-512, it returns false.
bool host_product_avx512(const struct host_product *product);

// A tile's lanes are PAIRS of rows by RUNS of columns.
enum { PAIRS = TILE_ROWS / 2, RUNS = 4, RUN_COLUMNS = TILE_COLUMNS / RUNS };

// A weight is its code times `units`, plus `offsets`. The even rows come before the odd ones.
struct tile_scales {
    float units[RUNS][TILE_ROWS], offsets[RUNS][TILE_ROWS];
    float supers[2 * TILE_ROWS]; // of the header, which is kept from tile to tile
};

// Call it for a strip's tiles in order. Returns whether a float holds every weight exactly before
// it is rounded to bf16.
bool host_product_scales(const struct format *format, const uint8_t *strip, int tiles, int tile,
                         struct tile_scales *scales);

#endif

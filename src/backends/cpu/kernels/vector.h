// The kernels in this folder are written once, over vectors of LANES lanes. An instruction set's
// file defines the constants below, includes this header, defines the primitives that it declares,
// and includes table.h.
//
//   LANES         4, 8 or 16
//   REGISTERS     how many vectors the processor holds
//   DOT_BITS      16 if dot_narrow keeps two 16-bit sums in each lane, or 32
//   WIDE_CENTER   128 if dot_wide takes unsigned weights, or 0 if signed
#ifndef QUERN_BACKENDS_CPU_KERNELS_VECTOR_H
#define QUERN_BACKENDS_CPU_KERNELS_VECTOR_H

#include "backends/cpu/kernels.h"
#include "base/numbers.h"
#include "tensor/half.h"

#include <math.h>
#include <string.h>

// Shapes are passed as constants, so that loops unroll and arrays become registers. Sanitizers gain
// nothing from that, and would take minutes to compile it.
#if defined(__OPTIMIZE__) && !defined(QUERN_SANITIZED)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2") // for bodies that take long to compile
#else
#define INLINE static inline
#define UNROLL
#define UNROLL_TWICE
#endif

// PARTS vectors make up one column of a panel.
enum { PARTS = PANEL / LANES, PREFETCH_BYTES = 1024, CACHE_LINE = 64 };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

INLINE floats multiply_add(floats a, floats b, floats addend);
INLINE floats larger(floats a, floats b);
INLINE bool any(ints mask);
// Each of these widens LANES elements.
INLINE floats load_f16(const void *elements);
INLINE floats load_bf16(const void *elements);
INLINE ints load_i8(const void *elements);
// An E4M3 is moved into the bits of an F16, which makes it E4M3_FACTOR times too small.
enum { E4M3_FACTOR = 256 };
INLINE floats load_e4m3(const void *elements);
// Narrows BLOCK lanes that each fit a byte.
INLINE void store_levels(int8_t *levels, const words *lanes);
// Each byte, which is below 16, becomes that entry of the table.
INLINE words look_up(const int8_t *table, words indices);
// Adds to each lane the product of its four weights and the four levels of a step. Narrow weights
// are below 64, and their sums may wrap as long as the final ones fit 16 bits.
INLINE words dot_narrow(words sums, words weights, const int8_t *levels, int step);
INLINE ints widen_narrow(words sums);
INLINE words dot_wide(words sums, words weights, const int8_t *levels, int step);
// As widen_narrow, but times a small factor, which a lane holds once for each sum that it keeps.
#if DOT_BITS == 16
INLINE ints widen_scaled(words sums, words factors);
#else
INLINE ints widen_scaled(words sums, words factors) {
    return (ints)(sums * factors);
}
#endif

// Holds a sum in its register. Otherwise GCC turns chains of sums into trees, or moves them about,
// and they spill.
#if defined(__x86_64__)
#define PIN(sum) __asm__("" : "+v"(sum))
#else
#define PIN(sum) (void)(sum)
#endif

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE words splat_word(uint32_t word) {
    return word + (words){0};
}

INLINE words splat_step(const int8_t *levels, int step) {
    uint32_t word;
    memcpy(&word, levels + 4 * step, sizeof word);
    return splat_word(word);
}

INLINE words load_words(const void *address) {
    words vector;
    memcpy(&vector, address, sizeof vector);
    return vector;
}

INLINE floats load(const float *values) {
    floats vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

INLINE void store(float *values, floats vector) {
    memcpy(values, &vector, sizeof vector);
}

// For the ends of rows: `count` is at most LANES, and the other lanes are zero.
INLINE floats load_some(const float *values, int count) {
    if (count == LANES)
        return load(values);
    float padded[LANES] = {0};
    memcpy(padded, values, count * sizeof(float));
    return load(padded);
}

INLINE void store_some(float *values, int count, floats vector) {
    if (count == LANES) {
        store(values, vector);
        return;
    }
    float padded[LANES];
    store(padded, vector);
    memcpy(values, padded, count * sizeof(float));
}

INLINE floats to_floats(ints integers) {
    return __builtin_convertvector(integers, floats);
}

INLINE floats magnitude(floats x) {
    return (floats)((words)x & 0x7fffffffu);
}

INLINE floats load_elements(enum element element, const void *elements) {
    if (element == ELEMENT_F16)
        return load_f16(elements);
    if (element == ELEMENT_BF16)
        return load_bf16(elements);
    return element == ELEMENT_I8 ? to_floats(load_i8(elements)) : (floats)load_words(elements);
}

INLINE floats choose(ints mask, floats chosen, floats otherwise) {
    return (floats)((mask & (ints)chosen) | (~mask & (ints)otherwise));
}

// Lane i becomes lane i ^ d.
#if LANES == 4
#define EXCHANGE(v, d) __builtin_shufflevector(v, v, 0 ^ (d), 1 ^ (d), 2 ^ (d), 3 ^ (d))
#elif LANES == 8
#define EXCHANGE(v, d)                                                                             \
    __builtin_shufflevector(v, v, 0 ^ (d), 1 ^ (d), 2 ^ (d), 3 ^ (d), 4 ^ (d), 5 ^ (d), 6 ^ (d),   \
                            7 ^ (d))
#else
#define EXCHANGE(v, d)                                                                             \
    __builtin_shufflevector(v, v, 0 ^ (d), 1 ^ (d), 2 ^ (d), 3 ^ (d), 4 ^ (d), 5 ^ (d), 6 ^ (d),   \
                            7 ^ (d), 8 ^ (d), 9 ^ (d), 10 ^ (d), 11 ^ (d), 12 ^ (d), 13 ^ (d),     \
                            14 ^ (d), 15 ^ (d))
#endif

INLINE float sum_lanes(floats vector) {
    if (LANES > 8)
        vector += EXCHANGE(vector, 8 % LANES);
    if (LANES > 4)
        vector += EXCHANGE(vector, 4 % LANES);
    vector += EXCHANGE(vector, 2);
    return vector[0] + vector[1];
}

INLINE float largest_lane(floats vector) {
    if (LANES > 8)
        vector = larger(vector, EXCHANGE(vector, 8 % LANES));
    if (LANES > 4)
        vector = larger(vector, EXCHANGE(vector, 4 % LANES));
    vector = larger(vector, EXCHANGE(vector, 2));
    return larger(vector, EXCHANGE(vector, 1))[0];
}

// 1.5 * 2^23: adding it leaves a float's nearest integer in the low bits of the sum.
static const float rounding_bias = 12582912.0f;

// For x up to 88. Results too small to matter are zero, which keeps slow denormals out of sums.
INLINE floats exponential(floats x) {
    floats rounded = multiply_add(x, splat(1.44269504f), splat(rounding_bias)),
           n = rounded - rounding_bias;
    floats r = multiply_add(n, splat(-0.693359375f), x); // ln 2, in two parts
    r = multiply_add(n, splat(2.12194440e-4f), r);
    floats series = multiply_add(splat(1.0f / 720), r, splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(0.5f));
    series = multiply_add(series, r, splat(1));
    series = multiply_add(series, r, splat(1));
    floats power = (floats)(((words)rounded << 23) + float_to_bits(1));
    return choose(x < -60.0f, splat(0), series * power);
}

// Past the end of an allocation this is harmless, but pointer arithmetic would be undefined.
INLINE void prefetch(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead)); // NOLINT(*-no-int-to-ptr)
}

// The same, to the L2 cache.
INLINE void prefetch_far(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead), 0, 2); // NOLINT(*-no-int-to-ptr)
}

#endif

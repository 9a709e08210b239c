// Products of quantised weights and rounded activations.
//
// A group's integer sum is exact, and is scaled and added to a row's float sum in the order of
// the columns. So the shape of a tile, and the instructions that form the integers, change no bit.
#ifndef QUERN_BACKENDS_CPU_KERNELS_CODES_H
#define QUERN_BACKENDS_CPU_KERNELS_CODES_H

#include "backends/cpu/kernels/strip.h"

// A tile is this many strips by up to this many tokens.
enum { TILE_STRIPS = 2, TILE_TOKENS = 4 };

// Weights are stored as level + center, to make them unsigned. Starting the dot product at -center
// * the sum of the activations cancels that.
INLINE words dot_start(struct scheme scheme, const struct blocks *blocks, size_t at, int group) {
    int center = scheme_center(scheme);
    if (!center)
        return (words){0};
    words start = splat_word(blocks->starts[scheme.groups - 1 + group][at]);
    int shift = __builtin_ctz((unsigned)center) - 3;
    if (DOT_BITS == 16)
        return shift < 0 ? (words)((shorts)start >> -shift) : (words)((halves)start << shift);
    return shift < 0 ? (words)((ints)start >> -shift) : start << shift;
}

// Adds a group to one token's float sum. `scaled` is its integer sum times the weights' scale.
INLINE floats add_scaled(struct scheme scheme, floats sum, floats scaled, floats offset,
                         const struct blocks *blocks, size_t at, int group) {
    sum = multiply_add(scaled, splat(blocks->scales[at]), sum);
    if (!scheme.offsets)
        return sum;
    return multiply_add(offset, splat(blocks->sums[scheme.groups - 1 + group][at]), sum);
}

// The same for the strips of a tile, whose sums are in memory.
INLINE void add_group(struct scheme scheme, const struct scaling *scalings, int strip_count,
                      const struct blocks *blocks, size_t at, int group, const ints *dots,
                      float *sums, size_t strip_stride) {
    floats added[TILE_STRIPS];
    UNROLL
    for (int s = 0; s < strip_count; s++)
        added[s] = add_scaled(scheme, load(sums + s * strip_stride),
                              to_floats(dots[s]) * scalings[s].scale, scalings[s].offset, blocks,
                              at, group);
    UNROLL
    for (int s = 0; s < strip_count; s++)
        store(sums + s * strip_stride, added[s]);
}

// One token of a scheme that folds, with each step widened alone. It gives multiply_tile's
// integers.
INLINE void multiply_by_steps(struct strip strip, const struct blocks *blocks, size_t at,
                              float *sums) {
    ints total = {0};
    UNROLL
    for (int group = 0; group < 2; group++) {
        words factors = strip.sub_scales[group];
        total +=
            widen_scaled(splat_word(blocks->starts[1 + group][at]), factors) * (VECTOR_CENTER / 8);
        UNROLL
        for (int step = group * STEPS / 2; step < (group + 1) * STEPS / 2; step++)
            total += widen_scaled(
                dot_narrow((words){0}, strip.weights[step], blocks->levels[at], step), factors);
    }
    store(sums, multiply_add(to_floats(total) * strip.scalings[1].scale, splat(blocks->scales[at]),
                             load(sums)));
}

static __attribute__((noinline, cold, unused)) void
multiply_flat(const struct strip *strip, struct blocks blocks, size_t at, float *sums) {
    multiply_by_steps(*strip, &blocks, at, sums);
}

// Token t has block at + t. Its product with strip s is summed at sums + s * strip_stride + t *
// PANEL.
INLINE void multiply_tile(struct scheme scheme, const struct strip *const *strips, int strip_count,
                          const struct blocks *blocks, size_t at, int tokens, float *sums,
                          size_t strip_stride) {
    bool wide = scheme_is_wide(scheme);
    uint32_t flat = 0;
    UNROLL
    for (int t = 0; t < tokens; t++)
        flat |= scheme_folds(scheme) ? blocks->flat[at + t] : 0;
    if (flat) {
        for (int t = 0; t < tokens; t++)
            for (int s = 0; s < strip_count; s++)
                multiply_flat(strips[s], *blocks, at + t, sums + s * strip_stride + t * PANEL);
        return;
    }
    int steps = STEPS / scheme.groups;
    ints totals[TILE_TOKENS][TILE_STRIPS];
    UNROLL
    for (int group = 0; group < scheme.groups; group++) {
        words dots[TILE_TOKENS][TILE_STRIPS];
        UNROLL
        for (int t = 0; t < tokens; t++)
            dots[t][0] = dots[t][1] = dot_start(scheme, blocks, at + t, group);
        UNROLL
        for (int i = 0; i < steps; i++) {
            int step = group * steps + i;
            UNROLL
            for (int t = 0; t < tokens; t++) {
                UNROLL
                for (int s = 0; s < strip_count; s++) {
                    words weights = strips[s]->weights[step];
                    dots[t][s] =
                        wide ? dot_wide(dots[t][s], weights, blocks->levels[at + t], step)
                             : dot_narrow(dots[t][s], weights, blocks->levels[at + t], step);
                }
            }
        }
        struct scaling scalings[] = {strips[0]->scalings[group],
                                     strips[strip_count - 1]->scalings[group]};
        UNROLL
        for (int i = 0; i < tokens * strip_count; i++) {
            int t = i / strip_count, s = i % strip_count;
            if (scheme_folds(scheme))
                totals[t][s] = (group ? totals[t][s] : (ints){0}) +
                               widen_scaled(dots[t][s], strips[s]->sub_scales[group]);
            else
                totals[t][s] = wide ? (ints)dots[t][s] : widen_narrow(dots[t][s]);
        }
        if (scheme_folds(scheme) && group == 0)
            continue;
        UNROLL
        for (int t = 0; t < tokens; t++)
            add_group(scheme, scalings, strip_count, blocks, at + t, group, totals[t],
                      sums + t * PANEL, strip_stride);
    }
}

#endif

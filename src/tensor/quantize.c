#include "tensor/quantize.h"

#include "base/numbers.h"
#include "tensor/encode.h"
#include "tensor/floats.h"
#include "tensor/half.h"

#include <assert.h>
#include <math.h>

enum { PIECE = 1024, LARGEST_GROUP = 128, LANES = 8 };

struct encoding quantize_target(struct encoding source, int columns, int bits) {
    int group = columns % 64 ? 32 : 64;
    if (!encoding_is_float(source) || columns % group || !encoding_affine_is_valid(bits, group))
        return source;
    // Codes are chosen against the rounded scales, so BF16 costs under 1% of a step, and unlike F16
    // it holds the scale of any weight.
    return (struct encoding){ENCODING_MLX_AFFINE, bits, group, .scale_type = FLOAT_BF16};
}

// The levels of one group: scale * code + bias, for codes from 0 to `top`.
struct grid {
    float scale, bias, top;
};

static float round_to(enum float_type type, float value) {
    if (type == FLOAT_F16)
        return f16_to_float(f16_from_float(value));
    return type == FLOAT_BF16 ? bf16_to_float(bf16_from_float(value)) : value;
}

static inline float inverse_scale(struct grid grid) {
    return grid.scale != 0 ? 1 / grid.scale : 0;
}

static inline int nearest_code(float value, float bias, float inverse, float top) {
    float code = (value - bias) * inverse + 0.5f;
    code = code > 0 ? code : 0;
    return (int)(code < top ? code : top);
}

// `edge` is the group's weight of largest magnitude; `edge + range` is its other extreme.
struct span {
    float edge, range;
};

// A NaN among the weights makes the span NaN too, so that a damaged weight shows in the output.
static struct span find_span(const float *values, int count, enum float_type type) {
    float lows[LANES], highs[LANES], nan_probe[LANES] = {0};
    memcpy(lows, values, sizeof lows);
    memcpy(highs, values, sizeof highs);
    for (int i = 0; i < count; i += LANES)
#pragma GCC unroll 1 // or the lanes become scalars before the vectoriser sees them
        for (int lane = 0; lane < LANES; lane++) {
            lows[lane] = MIN(lows[lane], values[i + lane]);
            highs[lane] = MAX(highs[lane], values[i + lane]);
            nan_probe[lane] += values[i + lane] * 0;
        }
    for (int lane = 1; lane < LANES; lane++) {
        lows[0] = MIN(lows[0], lows[lane]);
        highs[0] = MAX(highs[0], highs[lane]);
        nan_probe[0] += nan_probe[lane];
    }
    bool max_is_edge = highs[0] > -lows[0];
    float edge = round_to(type, (max_is_edge ? highs[0] : lows[0]) + nan_probe[0]);
    return (struct span){edge, (max_is_edge ? lows[0] : highs[0]) - edge};
}

// Zero is always a level: that of code `steps`. Code 0 lies `inset` steps inside the edge, so a
// positive inset clips the largest weight. Unconstrained least-squares grids have less squared
// error, yet make trained models predict worse.
static struct grid make_grid(struct span span, float top, float steps, float inset,
                             enum float_type type) {
    float scale = -span.edge / (steps + inset);
    return (struct grid){round_to(type, scale), round_to(type, span.edge + inset * scale), top};
}

// Sums of floats vectorise only when their order is spelled out.
typedef float floats4 __attribute__((vector_size(16)));

// Residuals are taken times `unit`, so that their squares neither overflow nor vanish.
static float grid_error(const float *values, const float *weights, int count, struct grid grid,
                        float unit) {
    float inverse = inverse_scale(grid), errors[LARGEST_GROUP];
    for (int i = 0; i < count; i++) {
        float code = (float)nearest_code(values[i], grid.bias, inverse, grid.top);
        float residual = (values[i] - (grid.scale * code + grid.bias)) * unit;
        errors[i] = weights[i] * residual * residual;
    }
    floats4 sums = {0}, four;
    for (int i = 0; i < count; i += 4) {
        memcpy(&four, errors + i, sizeof four);
        sums += four;
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

static struct grid choose_grid(const float *values, int count, struct encoding target,
                               enum quantize_effort effort) {
    static const float insets[] = {-0.3f, -0.15f, 0, 0.15f, 0.3f, 0.45f};
    float top = (float)((1 << target.bits) - 1);
    struct span span = find_span(values, count, target.scale_type);
    if (span.range == 0)
        return (struct grid){0, span.edge, top};
    float steps = -span.edge / span.range * top;
    struct grid best = make_grid(span, top, floorf(steps + 0.5f), 0, target.scale_type);
    if (effort == QUANTIZE_ROUND)
        return best;
    // Errors in large weights hurt a model most, so they are weighted more. With few bits the
    // emphasis is lower, or too few levels would be left for the small weights.
    float weights[LARGEST_GROUP], unit = 1 / span.range, emphasis = MIN(100, (top * top - 9) / 2);
    for (int i = 0; i < count; i++)
        weights[i] = 1 + emphasis * (values[i] * unit) * (values[i] * unit);
    float least = INFINITY;
    for (int more = 0; more <= 1; more++)
        for (size_t i = 0; i < COUNT_OF(insets); i++) {
            struct grid grid =
                make_grid(span, top, floorf(steps) + (float)more, insets[i], target.scale_type);
            float error = grid_error(values, weights, count, grid, unit);
            if (error < least) {
                least = error;
                best = grid;
            }
        }
    return best;
}

static void choose_codes(const float *restrict values, int count, struct grid grid,
                         uint8_t *restrict codes) {
    float inverse = inverse_scale(grid);
    for (int i = 0; i < count; i++)
        codes[i] = (uint8_t)nearest_code(values[i], grid.bias, inverse, grid.top);
}

static void encode_affine(const float *values, int count, enum quantize_effort effort,
                          const struct slab *slab, int row, int first) {
    struct encoding target = slab->encoding;
    uint8_t codes[PIECE] = {0};
    float scales[PIECE / 32], biases[PIECE / 32];
    int groups = count / target.group;
    for (int g = 0; g < groups; g++, values += target.group) {
        struct grid grid = choose_grid(values, target.group, target, effort);
        choose_codes(values, target.group, grid, codes + g * target.group);
        scales[g] = grid.scale;
        biases[g] = grid.bias;
    }
    float narrow_scales[PIECE / 32], narrow_biases[PIECE / 32];
    floats_narrow(target.scale_type, scales, groups, narrow_scales);
    floats_narrow(target.scale_type, biases, groups, narrow_biases);
    struct unpacked_row unpacked = {codes, narrow_scales, .offsets = narrow_biases};
    slab_encode_row(slab, row, first, count, &unpacked);
}

void quantize_slab(const struct slab *source, struct encoding target, enum quantize_effort effort,
                   void *storage, struct slab *result) {
    assert(encoding_is_float(target) || target.kind == ENCODING_MLX_AFFINE);
    assert(source->columns % encoding_block(target) == 0);
    struct slab slab = {.encoding = target, .rows = source->rows, .columns = source->columns};
    slab_place(&slab, storage);
    for (int row = 0; row < slab.rows; row++)
        for (int first = 0; first < slab.columns; first += PIECE) {
            float values[PIECE];
            int count = MIN(PIECE, slab.columns - first);
            slab_decode_columns(source, row, first, count, values);
            if (encoding_is_float(target))
                floats_narrow(encoding_layout(target).float_type, values, count,
                              (uint8_t *)slab_locate(&slab, PLANE_DATA, row, first));
            else
                encode_affine(values, count, effort, &slab, row, first);
        }
    *result = slab;
}

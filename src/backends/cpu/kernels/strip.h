// Reading panels of codes. A strip is LANES rows of one block.
#ifndef QUERN_BACKENDS_CPU_KERNELS_STRIP_H
#define QUERN_BACKENDS_CPU_KERNELS_STRIP_H

#include "backends/cpu/kernels/codebooks.h"
#include "backends/cpu/kernels/fp8.h"

// The part of a layout that kernels are specialised for.
struct scheme {
    int bits;   // 0 for vector codes
    int groups; // in a block: 1 or 2
    bool table, offsets, trits;
};

// Whether sub-scales multiply the integer sums, so that a block has one float sum. Widening 16-bit
// sums does that for free. Such a scheme always has two groups.
INLINE bool scheme_folds(struct scheme scheme) {
    return !scheme.bits && DOT_BITS == 16;
}

// Whether a group's products could overflow a 16-bit sum.
INLINE bool scheme_is_wide(struct scheme scheme) {
    if (scheme_folds(scheme))
        return false;
    return scheme.table || scheme.bits == 8 || (scheme.bits == 6 && scheme.groups == 1);
}

// The zero point: level = code - zero. Codes with offsets need none, but at 5 and 8 bits one keeps
// the sums small, and read_strip adds it back to the offset.
INLINE int scheme_zero(struct scheme scheme) {
    if (scheme.table || (scheme.offsets && scheme.bits != 5 && scheme.bits != 8))
        return 0;
    return 1 << (scheme.bits - 1);
}

// What a strip's bytes have added to their levels, for dot products that take unsigned weights.
INLINE int scheme_center(struct scheme scheme) {
    if (!scheme.bits)
        return VECTOR_CENTER;
    return scheme.table || scheme.bits == 8 ? WIDE_CENTER : scheme_zero(scheme);
}

INLINE words read_field(const uint8_t *codes, int width, int step, int to_bit) {
    words field = load_words(codes + step % width * STEP_BYTES);
    int shift = step / width * width - to_bit;
    field = shift >= 0 ? field >> shift : field << -shift;
    return field & (((1u << width) - 1) << to_bit) * 0x01010101u;
}

INLINE words read_weights(struct scheme scheme, const struct packing *packing, const uint8_t *codes,
                          int step) {
    int low = packing_low_bits(scheme.bits);
    words weights = read_field(codes, low, step, scheme.bits == 1);
    if (scheme.bits > low)
        weights |= read_field(codes + low * STEP_BYTES, scheme.bits - low, step, low);
    if (scheme.table)
        return look_up(packing->tables[WIDE_CENTER / 64], weights);
    return scheme.bits == 8 && WIDE_CENTER == 0 ? weights ^ 0x80808080u : weights;
}

// The code of each byte's first digit.
INLINE words first_trit(bytes fractions) {
    return (words)(1 - ((signed_bytes)fractions > 85 - 128) -
                   ((signed_bytes)fractions > 170 - 128));
}

// Tripling a fraction drops its first digit.
INLINE void read_trits(const struct packing *packing, const uint8_t *panel, struct place place,
                       int row, words weights[STEPS]) {
    static const uint16_t powers[BYTE_TRITS] = {1, 3, 9, 27, 81};
    bytes own = (bytes)load_words(panel + place.block + 4 * row);
    UNROLL
    for (int step = 0; step < BYTE_TRITS; step++) {
        weights[step] = first_trit(own);
        bytes doubled = own + own;
        PIN(doubled); // or GCC multiplies, for which x86 has no instruction
        own += doubled;
    }
    unsigned block = (unsigned)(place.block - place.header - packing->header_bytes) / STEP_BYTES;
    const uint8_t *shared = panel + place.header + packing->scale_bytes + 4 * row;
    UNROLL
    for (unsigned i = 0; i < HEADER_STEPS; i++) {
        unsigned step = block * HEADER_STEPS + i;
        halves pairs = (halves)load_words(shared + step / BYTE_TRITS * STEP_BYTES);
        uint16_t power = powers[step % BYTE_TRITS];
        weights[BYTE_TRITS + i] =
            first_trit((bytes)((pairs * power & 0xff) | (pairs & 0xff00) * power));
    }
}

INLINE void read_strip(struct scheme scheme, const struct packing *packing, const uint8_t *panel,
                       struct place place, int row, struct strip *strip) {
    if (!scheme.bits) {
        read_any_vectors(packing, panel, place, row, strip);
        return;
    }
    const struct layout *layout = &packing->layout;
    const uint8_t *header = panel + place.header, *block = panel + place.block;
    UNROLL
    for (int group = 0; group < scheme.groups; group++) {
        int index = layout->two_level ? row : group * PANEL + row;
        floats scale = scheme.table ? read_scales(layout, header, index)
                                    : read_header(layout->float_type, header, index),
               offset = {0};
        if (scheme.offsets && scheme.groups == 1 && layout->zero_points)
            offset =
                scale * (-128 - load_elements(ELEMENT_I8, header + packing->scale_bytes + row));
        else if (scheme.offsets)
            offset = read_header(layout->float_type, header + packing->scale_bytes, index);
        if (layout->two_level) {
            const uint8_t *factors = block + scheme.bits * STEP_BYTES + group * PANEL + row;
            bool shared = scheme.offsets && scheme.groups > 1;
            scale *= to_floats(shared ? load_i8(factors) & 15 : load_i8(factors));
            if (shared)
                offset *= to_floats(load_i8(factors) >> 4 & 15);
            else if (scheme.offsets)
                offset *= load_elements(ELEMENT_I8, factors + PANEL);
        }
        if (scheme.offsets && scheme_zero(scheme))
            offset = multiply_add(scale, splat((float)scheme_zero(scheme)), offset);
        strip->scalings[group].scale = scale;
        if (scheme.offsets)
            strip->scalings[group].offset = offset;
    }
    if (scheme.trits) {
        read_trits(packing, panel, place, row, strip->weights);
        return;
    }
    UNROLL
    for (int step = 0; step < STEPS; step++)
        strip->weights[step] = read_weights(scheme, packing, block + 4 * row, step);
}

// The signed bytes of a step, with no center.
INLINE words strip_levels(struct scheme scheme, const struct strip *strip, int step) {
    return (words)((bytes)strip->weights[step] - (uint8_t)scheme_center(scheme));
}

INLINE int scheme_groups(const struct layout *layout) {
    return layout->group < BLOCK || (layout->codebook && DOT_BITS == 16) ? 2 : 1;
}

// Calls `function` with a constant scheme and the other arguments.
#define SCHEME_KEY(bits, groups, table, offsets)                                                   \
    ((bits)*8 + ((groups)-1) * 4 + (table)*2 + (offsets))
#define SCHEME_CASE(bits, groups, table, offsets, function, ...)                                   \
    case SCHEME_KEY(bits, groups, table, offsets):                                                 \
        function((struct scheme){bits, groups, table, offsets, false}, __VA_ARGS__);               \
        break;
#define WITH_SCHEME(packing, function, ...)                                                        \
    if ((packing)->trits)                                                                          \
        function((struct scheme){2, 1, .trits = true}, __VA_ARGS__);                               \
    else                                                                                           \
        WITH_FIELDS((packing)->layout, function, __VA_ARGS__)
#define WITH_FIELDS(layout, ...)                                                                   \
    switch (SCHEME_KEY((layout).codebook ? 0 : (layout).bits, scheme_groups(&(layout)),            \
                       (layout).table != NULL, (layout).has_offsets)) {                            \
        SCHEME_CASE(0, 1, 1, 0, __VA_ARGS__) /* IQ1_S, IQ2_XXS, IQ3_XXS, IQ3_S */                  \
        SCHEME_CASE(0, 2, 1, 0, __VA_ARGS__) /* IQ1_M, IQ2_XS, IQ2_S */                            \
        SCHEME_CASE(1, 1, 0, 0, __VA_ARGS__) /* Q1_0 */                                            \
        SCHEME_CASE(2, 1, 0, 0, __VA_ARGS__) /* TQ2_0, Q2_0 */                                     \
        SCHEME_CASE(2, 1, 0, 1, __VA_ARGS__) /* MLX */                                             \
        SCHEME_CASE(2, 2, 0, 1, __VA_ARGS__) /* Q2_K */                                            \
        SCHEME_CASE(3, 1, 0, 1, __VA_ARGS__) /* MLX */                                             \
        SCHEME_CASE(3, 2, 0, 0, __VA_ARGS__) /* Q3_K */                                            \
        SCHEME_CASE(4, 1, 0, 0, __VA_ARGS__) /* Q4_0 */                                            \
        SCHEME_CASE(4, 1, 0, 1, __VA_ARGS__) /* Q4_1, Q4_K, MLX */                                 \
        SCHEME_CASE(4, 1, 1, 0, __VA_ARGS__) /* IQ4_NL, IQ4_XS, MXFP4 */                           \
        SCHEME_CASE(4, 2, 1, 0, __VA_ARGS__) /* NVFP4 */                                           \
        SCHEME_CASE(5, 1, 0, 0, __VA_ARGS__) /* Q5_0 */                                            \
        SCHEME_CASE(5, 1, 0, 1, __VA_ARGS__) /* Q5_1, Q5_K, MLX */                                 \
        SCHEME_CASE(6, 1, 0, 1, __VA_ARGS__) /* MLX */                                             \
        SCHEME_CASE(6, 2, 0, 0, __VA_ARGS__) /* Q6_K */                                            \
        SCHEME_CASE(8, 1, 0, 0, __VA_ARGS__) /* Q8_0 */                                            \
        SCHEME_CASE(8, 1, 0, 1, __VA_ARGS__) /* MLX */                                             \
    default:                                                                                       \
        __builtin_trap();                                                                          \
    }

INLINE void decode_as(struct scheme scheme, const struct packing *packing, const uint8_t *panel,
                      int block, float weights[BLOCK][PANEL]) {
    for (int row = 0; row < PANEL; row += LANES) {
        struct strip strip;
        read_strip(scheme, packing, panel, place_of(packing, block), row, &strip);
        for (int step = 0; step < STEPS; step++) {
            int group = step * scheme.groups / STEPS;
            struct scaling scaling = strip.scalings[group];
            if (scheme_folds(scheme))
                scaling.scale *= to_floats((ints)(strip.sub_scales[group] >> 16));
            words levels = strip_levels(scheme, &strip, step);
            UNROLL
            for (int byte = 0; byte < 4; byte++) {
                floats weight = to_floats((ints)(levels << (24 - 8 * byte)) >> 24) * scaling.scale;
                store(&weights[4 * step + byte][row],
                      scheme.offsets ? weight + scaling.offset : weight);
            }
        }
    }
}

static inline void decode(const struct packing *packing, const uint8_t *panel, int block,
                          float weights[BLOCK][PANEL]) {
    if (packing->layout.fp8) {
        decode_fp8(packing, panel, block, weights);
    } else {
        WITH_SCHEME(packing, decode_as, packing, panel, block, weights)
    }
}

#endif

// From a native layout to floats, and to the plain layout that every back end reads.
#include "base/clones.h"
#include "base/numbers.h"
#include "tensor/encoding.h"
#include "tensor/floats.h"
#include "tensor/half.h"

enum { PIECE = 4 * SUPERBLOCK, PIECE_GROUPS = PIECE / 16 };

// Some columns of a row, with a code for each weight and floats for each group.
struct piece {
    uint8_t codes[PIECE], zeros[PIECE_GROUPS];
    float scales[PIECE_GROUPS], offsets[PIECE_GROUPS];
};

// One float for each group, from one level of scales or from two.
static void widen_groups(const struct layout *layout, const void *stored, const int8_t *sub,
                         int count, float *values) {
    if (!layout->two_level) {
        floats_widen(layout->float_type, stored, count / layout->group, values);
        return;
    }
    float upper[PIECE / SUPERBLOCK];
    floats_widen(layout->float_type, stored, count / SUPERBLOCK, upper);
    for (int g = 0; g < count / layout->group; g++)
        values[g] = upper[g * layout->group / SUPERBLOCK] * (float)sub[g];
}

static void read_piece(const struct slab *slab, const struct layout *layout, int row, int first,
                       int count, struct piece *piece) {
    float scales[PIECE_GROUPS], offsets[PIECE_GROUPS];
    float factor = layout->row_scale ? slab_row_scale(slab, row) : 1;
    int8_t sub_scales[PIECE_GROUPS] = {0}, sub_offsets[PIECE_GROUPS] = {0};
    uint16_t indices[PIECE / 4];
    uint8_t signs[PIECE / 8];
    slab_unpack_native(
        slab, row, first, count,
        &(struct unpacked_row){piece->codes, scales, offsets, sub_scales, sub_offsets},
        &(struct unpacked_vectors){indices, signs});
    if (layout->codebook) {
        codebook_expand(layout->codebook, indices, signs, count, piece->codes);
        factor = layout->codebook->unit;
    }
    widen_groups(layout, scales, sub_scales, count, piece->scales);
    for (int g = 0; g < count / layout->group; g++) {
        piece->scales[g] *= factor;
        piece->zeros[g] = (uint8_t)(layout->zero_points ? sub_offsets[g] : layout->zero);
        piece->offsets[g] = layout->zero_points ? -piece->scales[g] * (float)piece->zeros[g] : 0;
    }
    if (layout->has_offsets && !layout->zero_points)
        widen_groups(layout, offsets, sub_offsets, count, piece->offsets);
    for (int i = 0; layout->bits == 1 && i < count; i++)
        piece->codes[i] *= 2;
}

// With its size known, a group is a few vector instructions and no loop.
static inline __attribute__((always_inline)) void decode_groups(const struct layout *layout,
                                                                const struct piece *piece, int size,
                                                                int count, float *values) {
    for (int g = 0; g < count / size; g++) {
        const uint8_t *restrict codes = piece->codes + g * size;
        float *restrict out = values + g * size, scale = piece->scales[g];
        if (layout->table)
            for (int i = 0; i < size; i++)
                out[i] = scale * (float)layout->table[codes[i]];
        else if (layout->fp8)
            for (int i = 0; i < size; i++)
                out[i] = scale * e4m3_to_float(codes[i]);
        else if (layout->zero_points || !layout->has_offsets)
            for (int i = 0, zero = piece->zeros[g]; i < size; i++)
                out[i] = scale * (float)(codes[i] - zero);
        else
            for (int i = 0; i < size; i++)
                out[i] = scale * (float)codes[i] + piece->offsets[g];
    }
}

WIDE_CLONES static void decode_piece(const struct layout *layout,
                                     const struct piece *restrict piece, int count,
                                     float *restrict values) {
    if (layout->group == 16)
        decode_groups(layout, piece, 16, count, values);
    else if (layout->group == 32)
        decode_groups(layout, piece, 32, count, values);
    else
        decode_groups(layout, piece, layout->group, count, values);
}

void slab_decode_columns(const struct slab *slab, int row, int first, int count, float *values) {
    struct layout layout = encoding_native_layout(slab->encoding);
    if (encoding_is_float(slab->encoding)) {
        size_t start = (size_t)row * (size_t)slab->columns + (size_t)first;
        floats_widen(layout.float_type,
                     slab->planes[PLANE_DATA] + start * float_size(layout.float_type), count,
                     values);
        return;
    }
    struct piece piece;
    for (int done = 0; done < count; done += PIECE) {
        int length = MIN(PIECE, count - done);
        read_piece(slab, &layout, row, first + done, length, &piece);
        decode_piece(&layout, &piece, length, values + done);
    }
}

void slab_decode_row(const struct slab *slab, int row, float *values) {
    slab_decode_columns(slab, row, 0, slab->columns, values);
}

// Writes a piece as columns `at` on of the plain layout.
static void put_plain(const struct layout *native, const struct layout *plain,
                      const struct piece *piece, int at, int count, struct unpacked_row to) {
    size_t size = float_size(plain->float_type);
    if (native->fp8) {
        float values[PIECE];
        decode_piece(native, piece, count, values);
        floats_narrow(plain->float_type, values, count, to.codes + size * (size_t)at);
        return;
    }
    for (int i = 0, added = native->bits == 1; i < count; i++)
        to.codes[at + i] = (uint8_t)(piece->codes[i] + added);
    float scales[PIECE_GROUPS];
    int groups = count / plain->group;
    for (int g = 0, shift = native->group > plain->group; g < groups; g++)
        scales[g] = piece->scales[g >> shift];
    size_t start = size * (size_t)(at / plain->group);
    floats_narrow(plain->float_type, scales, groups, (char *)to.scales + start);
    if (plain->has_offsets)
        floats_narrow(plain->float_type, piece->offsets, groups, (char *)to.offsets + start);
}

void slab_unpack_row(const struct slab *slab, int row, int first, int count,
                     const struct unpacked_row *unpacked) {
    struct layout native = encoding_native_layout(slab->encoding);
    if (layout_is_plain(&native)) {
        slab_unpack_native(slab, row, first, count, unpacked, NULL);
        return;
    }
    struct layout plain = encoding_layout(slab->encoding);
    struct piece piece;
    for (int done = 0; done < count; done += PIECE) {
        int length = MIN(PIECE, count - done);
        read_piece(slab, &native, row, first + done, length, &piece);
        put_plain(&native, &plain, &piece, done, length, *unpacked);
    }
}

#include "backends/cpu/packing.h"

#include "base/numbers.h"
#include "tensor/half.h"

#include <assert.h>
#include <string.h>

// PIECE columns are unpacked at a time: whole units, of which a panel fits the L1 cache.
enum { PIECE = 1024, SMALLEST_GROUP = 16 };

// Every processor has vectors of this size, so packing needs no kernel of its own.
typedef uint32_t quad __attribute__((vector_size(16)));
typedef uint8_t sixteen __attribute__((vector_size(16)));
typedef uint16_t octet __attribute__((vector_size(16)));

struct piece {
    _Alignas(64) uint8_t codes[PANEL][PIECE];
    uint8_t scales[PANEL][PIECE / SMALLEST_GROUP * sizeof(float)];
    uint8_t offsets[PANEL][PIECE / SMALLEST_GROUP * sizeof(float)];
    int8_t sub_scales[PANEL][PIECE / SMALLEST_GROUP];
    int8_t sub_offsets[PANEL][PIECE / SMALLEST_GROUP];
};

// Whether a sub-scale and a sub-offset take one byte together.
static bool shares_factors(const struct layout *layout) {
    return layout->has_offsets && layout->group < BLOCK;
}

struct packing packing_describe(struct encoding encoding, int rows, int columns) {
    struct layout layout = encoding_native_layout(encoding);
    struct packing packing = {.layout = layout, .rows = rows, .columns = columns};
    int float_bytes = PANEL * (int)float_size(layout.float_type);
    if (!layout.bits) {
        packing.panel_bytes = (size_t)columns * float_bytes;
        return packing;
    }
    int groups = DIVIDE_UP(BLOCK, layout.group), kinds = layout.has_offsets ? 2 : 1;
    packing.unit_blocks = DIVIDE_UP(layout.two_level ? SUPERBLOCK : layout.group, BLOCK);
    assert((packing.unit_blocks & (packing.unit_blocks - 1)) == 0);
    packing.scale_bytes =
        (layout.two_level ? 1 : groups) * (layout.byte_scale ? PANEL : float_bytes);
    packing.header_bytes =
        layout.zero_points ? packing.scale_bytes + PANEL : kinds * packing.scale_bytes;
    packing.block_bytes =
        layout.codebook
            ? packing_vector_block(*layout.codebook, groups).end
            : layout.bits * STEP_BYTES +
                  layout.two_level * (shares_factors(&layout) ? 1 : kinds) * groups * PANEL;
    packing.trits = encoding.kind == ENCODING_TQ1_0;
    if (packing.trits) {
        packing.header_bytes += HEADER_VECTORS * STEP_BYTES;
        packing.block_bytes = STEP_BYTES;
    }
    for (int i = 0; layout.table && i < 16; i++) {
        for (int k = 0; k < 3; k++)
            packing.tables[k][i] = (int8_t)(layout.table[i] + 64 * k);
    }
    size_t blocks = (size_t)columns / BLOCK;
    packing.panel_bytes = blocks / packing.unit_blocks * packing.header_bytes +
                          blocks * packing.block_bytes +
                          (layout.row_scale ? PANEL * sizeof(float) : 0);
    return packing;
}

size_t packing_size(const struct packing *packing) {
    return ROUND_UP(DIVIDE_UP((size_t)packing->rows, PANEL) * packing->panel_bytes, 256);
}

static inline quad load_quad(const uint8_t *bytes) {
    quad words;
    memcpy(&words, bytes, sizeof words);
    return words;
}

// Word j of rows[i] becomes word i at out + j * stride, for j below `count`.
static inline void store_transposed(const quad rows[4], int count, uint8_t *out, size_t stride) {
    quad low01 = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
    quad low23 = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
    quad high01 = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
    quad high23 = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
    quad columns[4] = {__builtin_shufflevector(low01, low23, 0, 1, 4, 5),
                       __builtin_shufflevector(low01, low23, 2, 3, 6, 7),
                       __builtin_shufflevector(high01, high23, 0, 1, 4, 5),
                       __builtin_shufflevector(high01, high23, 2, 3, 6, 7)};
    for (int j = 0; j < count; j++)
        memcpy(out + j * stride, &columns[j], sizeof(quad));
}

// One row's block of a field of at most 4 bits, in the first `width` words.
static inline quad fold_field(const uint8_t *codes, int from_bit, int width) {
    uint32_t mask = ((1u << width) - 1) * 0x01010101u;
    quad words = (load_quad(codes) >> from_bit & mask) |
                 (load_quad(codes + BLOCK / 2) >> from_bit & mask) << 4;
    if (width <= 2)
        words |= __builtin_shufflevector(words, words, 2, 3, 2, 3) << 2;
    if (width == 1)
        words |= __builtin_shufflevector(words, words, 1, 1, 1, 1) << 1;
    return words;
}

static inline __attribute__((always_inline)) void write_fields(const struct piece *piece,
                                                               int column, int bits, uint8_t *out) {
    int low = packing_low_bits(bits), high = bits - low;
    for (int row = 0; row < PANEL; row += 4, out += sizeof(quad)) {
        quad first[4], second[4];
        for (int i = 0; i < 4; i++) {
            const uint8_t *codes = &piece->codes[row + i][column];
            first[i] = bits == 8 ? load_quad(codes) : fold_field(codes, 0, low);
            second[i] = bits == 8 ? load_quad(codes + BLOCK / 2) : fold_field(codes, low, high);
        }
        int first_count = MIN(low, 4);
        store_transposed(first, first_count, out, STEP_BYTES);
        store_transposed(second, bits - first_count, out + first_count * STEP_BYTES, STEP_BYTES);
    }
}

static void write_codes(const struct piece *piece, int column, int bits, uint8_t *out) {
    switch (bits) {
    case 1:
        write_fields(piece, column, 1, out);
        break;
    case 2:
        write_fields(piece, column, 2, out);
        break;
    case 3:
        write_fields(piece, column, 3, out);
        break;
    case 4:
        write_fields(piece, column, 4, out);
        break;
    case 5:
        write_fields(piece, column, 5, out);
        break;
    case 6:
        write_fields(piece, column, 6, out);
        break;
    default:
        write_fields(piece, column, 8, out);
    }
}

// Elements first to first + count - 1 of PANEL rows become [count][PANEL]. Returns their end.
static inline uint8_t *write_across(const void *rows, size_t stride, size_t size, int first,
                                    int count, uint8_t *out) {
    for (int i = first; i < first + count; i++) {
        const uint8_t *in = (const uint8_t *)rows + i * size;
#pragma GCC unroll 16
        for (int row = 0; row < PANEL; row++, out += size)
            memcpy(out, in + row * stride, size);
    }
    return out;
}

static uint8_t *write_floats_across(const void *rows, size_t stride, enum float_type type,
                                    int first, int count, uint8_t *out) {
    return type == FLOAT_F32 ? write_across(rows, stride, 4, first, count, out)
                             : write_across(rows, stride, 2, first, count, out);
}

// Pairs of rows are interleaved, which leaves a transposition of words.
static uint8_t *write_halves(const struct piece *piece, int columns, uint8_t *out) {
    enum { COLUMN_BYTES = PANEL * 2 };
    int whole = columns / 8 * 8;
    for (int column = 0; column < whole; column += 8, out += 8 * COLUMN_BYTES) {
        for (int row = 0; row < PANEL; row += 8) {
            quad first[4], second[4];
            for (int i = 0; i < 4; i++) {
                octet a = (octet)load_quad(&piece->codes[row + 2 * i][2 * column]);
                octet b = (octet)load_quad(&piece->codes[row + 2 * i + 1][2 * column]);
                first[i] = (quad)__builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
                second[i] = (quad)__builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
            }
            store_transposed(first, 4, out + 2 * row, COLUMN_BYTES);
            store_transposed(second, 4, out + 2 * row + 4 * COLUMN_BYTES, COLUMN_BYTES);
        }
    }
    return write_across(piece->codes, PIECE, 2, whole, columns - whole, out);
}

// 16 rows by 16 columns of bytes, by four rounds of interleaving.
static void write_bytes_across(const struct piece *piece, int column, uint8_t *out) {
    sixteen rows[PANEL], mixed[PANEL];
    for (int row = 0; row < PANEL; row++)
        rows[row] = (sixteen)load_quad(&piece->codes[row][column]);
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < PANEL / 2; i++) {
            sixteen a = rows[i], b = rows[i + PANEL / 2];
            mixed[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21,
                                                   6, 22, 7, 23);
            mixed[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                                                       13, 29, 14, 30, 15, 31);
        }
        memcpy(rows, mixed, sizeof rows);
    }
    memcpy(out, rows, sizeof rows);
}

// An E8M0 scale keeps the exponent of its BF16. An E4M3 one, which the layout halves, is restored.
static uint8_t *write_byte_scales(const struct piece *piece, enum byte_scale kind, int first,
                                  int count, uint8_t *out) {
    for (int i = first; i < first + count; i++)
        for (int row = 0; row < PANEL; row++) {
            uint16_t half;
            memcpy(&half, &piece->scales[row][2 * i], sizeof half);
            *out++ = kind == BYTE_SCALE_E8M0 ? (uint8_t)(half >> 7) : e4m3_from_halved(half);
        }
    return out;
}

static uint8_t *write_header(const struct layout *layout, const struct piece *piece, int first,
                             int count, uint8_t *out) {
    enum float_type type = layout->float_type;
    if (layout->byte_scale)
        return write_byte_scales(piece, layout->byte_scale, first, count, out);
    out = write_floats_across(piece->scales, sizeof *piece->scales, type, first, count, out);
    for (int row = 0; layout->zero_points && row < PANEL; row++)
        *out++ = (uint8_t)piece->sub_offsets[row][first] ^ 0x80;
    if (layout->has_offsets && !layout->zero_points)
        out = write_floats_across(piece->offsets, sizeof *piece->offsets, type, first, count, out);
    return out;
}

// One vector of five steps, which start at these columns.
static uint8_t *write_trit_vector(const struct piece *piece, const int columns[BYTE_TRITS],
                                  uint8_t *out) {
    uint8_t numbers[PANEL][4] = {{0}};
    for (int i = 0; i < BYTE_TRITS; i++)
        for (int row = 0; row < PANEL; row++) {
            uint32_t codes, number;
            memcpy(&codes, &piece->codes[row][columns[i]], sizeof codes);
            memcpy(&number, numbers[row], sizeof number);
            number = 3 * number + codes - 0x01010101; // rows of padding come out as anything
            memcpy(numbers[row], &number, sizeof number);
        }
    for (int i = 0; i < STEP_BYTES; i++)
        out[i] = (uint8_t)(DIVIDE_UP(numbers[i / 4][i % 4] * 256u, 243) ^ 0x80);
    return out + STEP_BYTES;
}

static uint8_t *write_trit_unit(const struct piece *piece, int column, uint8_t *out) {
    int columns[BYTE_TRITS];
    out = write_floats_across(piece->scales, sizeof *piece->scales, FLOAT_F16, column / SUPERBLOCK,
                              1, out);
    for (int first = 0; first < HEADER_VECTORS * BYTE_TRITS; first += BYTE_TRITS) {
        for (int i = 0, step = first; i < BYTE_TRITS; i++, step++) // one digit is spare
            columns[i] = column + step / HEADER_STEPS * BLOCK % SUPERBLOCK +
                         4 * (BYTE_TRITS + step % HEADER_STEPS);
        out = write_trit_vector(piece, columns, out);
    }
    for (int end = column + SUPERBLOCK; column < end; column += BLOCK) {
        for (int i = 0; i < BYTE_TRITS; i++)
            columns[i] = column + 4 * i;
        out = write_trit_vector(piece, columns, out);
    }
    return out;
}

static uint8_t *write_factors(const struct layout *layout, const struct piece *piece, int first,
                              int count, uint8_t *out) {
    uint8_t *offsets =
        write_across(piece->sub_scales, sizeof *piece->sub_scales, 1, first, count, out);
    if (!layout->has_offsets)
        return offsets;
    if (!shares_factors(layout))
        return write_across(piece->sub_offsets, sizeof *piece->sub_offsets, 1, first, count,
                            offsets);
    for (int i = 0; i < count * PANEL; i++)
        out[i] |= (uint8_t)(piece->sub_offsets[i % PANEL][first + i / PANEL] << 4);
    return offsets;
}

static uint8_t *write_piece(const struct packing *packing, const struct piece *piece, int columns,
                            uint8_t *out) {
    const struct layout *layout = &packing->layout;
    enum float_type type = layout->float_type;
    if (!layout->bits)
        return type == FLOAT_F32 ? write_across(piece->codes, PIECE, 4, 0, columns, out)
                                 : write_halves(piece, columns, out);
    if (packing->trits) {
        for (int column = 0; column < columns; column += SUPERBLOCK)
            out = write_trit_unit(piece, column, out);
        return out;
    }
    int groups = DIVIDE_UP(BLOCK, layout->group), scales = layout->two_level ? 1 : groups;
    for (int block = 0, scale = 0; block < columns / BLOCK; scale += scales) {
        out = write_header(layout, piece, scale, scales, out);
        for (int i = 0; i < packing->unit_blocks; i++, block++) {
            for (int column = 0; layout->fp8 && column < BLOCK; column += PANEL)
                write_bytes_across(piece, block * BLOCK + column, out + column * PANEL);
            if (!layout->fp8)
                write_codes(piece, block * BLOCK, layout->bits, out);
            out += layout->bits * STEP_BYTES;
            if (layout->two_level)
                out = write_factors(layout, piece, block * groups, groups, out);
        }
    }
    return out;
}

static void write_any_panel(const struct packing *packing, const struct slab *slab, int first,
                            uint8_t *out) {
    int width = packing->layout.bits ? PIECE : PIECE / (int)float_size(packing->layout.float_type);
    int rows = MIN(PANEL, slab->rows - first);
    struct piece piece;
    if (rows < PANEL)
        memset(&piece, 0, sizeof piece);
    for (int column = 0; column < slab->columns; column += width) {
        int columns = MIN(width, slab->columns - column);
        for (int i = 0; i < rows; i++) {
            struct unpacked_row row = {piece.codes[i], piece.scales[i], piece.offsets[i],
                                       piece.sub_scales[i], piece.sub_offsets[i]};
            slab_unpack_native(slab, first + i, column, columns, &row, NULL);
        }
        out = write_piece(packing, &piece, columns, out);
    }
    for (int i = 0; packing->layout.row_scale && i < PANEL; i++)
        memcpy(out + i * sizeof(float), &(float){i < rows ? slab_row_scale(slab, first + i) : 0},
               sizeof(float));
}

// MLX pairs adjacent codes in a byte, where a field pairs those half a block apart.
static inline quad pair_halves(quad stream) {
    octet pairs = (octet)__builtin_shufflevector(
        (sixteen)stream, (sixteen)__builtin_shufflevector(stream, stream, 2, 3, 2, 3), 0, 16, 1, 17,
        2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    octet exchanged = (pairs ^ pairs >> 4) & 0x00f0;
    return (quad)(pairs ^ exchanged ^ exchanged << 4);
}

static inline uint8_t *write_nibbles(const uint8_t *nibbles, size_t stride, bool adjacent,
                                     uint8_t *out) {
    for (int row = 0; row < PANEL; row += 4) {
        quad rows[4];
        for (int i = 0; i < 4; i++) {
            rows[i] = load_quad(nibbles + (row + i) * stride);
            rows[i] = adjacent ? pair_halves(rows[i]) : rows[i];
        }
        store_transposed(rows, 4, out + 4 * row, STEP_BYTES);
    }
    return out + 4 * STEP_BYTES;
}

// Fast paths for the two encodings that streamed experts mostly have, since those are packed during
// a step: whole panels skip the unpacking. A Q4_0 block is a float16 scale and then nibbles that
// already form a field.
static void write_q4_0_panel(const struct slab *slab, int first, uint8_t *out) {
    size_t stride = encoding_row_bytes(slab->encoding, PLANE_DATA, slab->columns);
    const uint8_t *block = slab->planes[PLANE_DATA] + first * stride;
    for (const uint8_t *end = block + stride; block < end; block += 2 + BLOCK / 2)
        out = write_nibbles(block + 2, stride, false, write_across(block, stride, 2, 0, 1, out));
}

static void write_mlx_4_panel(const struct slab *slab, int first, uint8_t *out) {
    struct encoding encoding = slab->encoding;
    size_t stride = (size_t)slab->columns / 2;
    size_t scale_stride = encoding_row_bytes(encoding, PLANE_SCALES, slab->columns);
    const uint8_t *nibbles = slab->planes[PLANE_DATA] + first * stride;
    for (int group = 0; group < slab->columns / encoding.group; group++) {
        for (int plane = PLANE_SCALES; plane <= PLANE_BIASES; plane++)
            out = write_floats_across(slab->planes[plane] + first * scale_stride, scale_stride,
                                      encoding.scale_type, group, 1, out);
        for (int i = 0; i < encoding.group; i += BLOCK, nibbles += BLOCK / 2)
            out = write_nibbles(nibbles, stride, true, out);
    }
}

void packing_write(const struct slab *slab, void *packed) {
    struct encoding encoding = slab->encoding;
    struct packing packing = packing_describe(encoding, slab->rows, slab->columns);
    uint8_t *out = packed;
    for (int first = 0; first < slab->rows; first += PANEL, out += packing.panel_bytes) {
        bool whole = first + PANEL <= slab->rows;
        if (whole && encoding.kind == ENCODING_Q4_0)
            write_q4_0_panel(slab, first, out);
        else if (whole && encoding.kind == ENCODING_MLX_AFFINE && encoding.bits == 4)
            write_mlx_4_panel(slab, first, out);
        else if (packing.layout.codebook)
            packing_write_vectors(&packing, slab, first, out);
        else
            write_any_panel(&packing, slab, first, out);
    }
    memset(out, 0, packing_size(&packing) - (size_t)(out - (uint8_t *)packed));
}

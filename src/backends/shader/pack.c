// A matrix is a run of bands of 8 rows, whose columns are padded to blocks of 32. It takes as many
// bits as in its file. A band holds the planes below, where it has them, each with its 8 rows
// innermost so that adjacent threads read adjacent bytes. Fields are packed with no gaps.
//
//   vectors    [block][1 to 8][row] of 16 bytes: floats, bytes, or the low nibbles of codes. Each
//              32 bits of nibbles hold 8 columns, the first four in the low halves of the bytes.
//   crumbs     [block][row] of 8 bytes: the next 2 bits of codes of 2, 3 or 6. Each 32 bits hold 16
//              columns, column i in byte i % 4.
//   tops       [block][row] of 4 bytes: the top bit of codes of 1, 3 or 5, column i in byte i % 4.
//   runs       [8 columns][row] of fields: indices into a codebook and then signs, or eight ternary
//              digits as a binary fraction.
//   scales     [group][row] of fields: a scale, perhaps followed by an offset. Where the file has
//              one scale for all 8 rows, so does the band.
//   row scales [row] of float32.
//   subs       [sub-group][row] of fields: a sub-scale, perhaps followed by a sub-offset or by the
//              group's sign; or a zero point.
#include "backends/shader/pack.h"

#include "base/numbers.h"
#include "tensor/half.h"

#include <string.h>

enum { CHUNK_COLUMNS = 1024, LEAST_GROUP = 16, VECTOR_BYTES = 16, CRUMB_BYTES = 8, TOP_BYTES = 4 };
enum { RUN_COLUMNS = 8, TERNARY_RUNS = 6561, TERNARY_BITS = 13 }; // 3^8 is below 2^13

static uint32_t run_bits(const struct codebook *codebook) {
    static const int sign_bits[] = {
        [SIGNS_FREE] = 8, [SIGNS_EVEN] = 7, [SIGNS_BY_ENTRY] = 1, [SIGNS_BY_GROUP] = 0};
    return (uint32_t)(RUN_COLUMNS / codebook->width * codebook->index_bits +
                      sign_bits[codebook->signs]);
}

static void describe_codes(struct packing *packing, struct encoding encoding,
                           const struct layout *layout) {
    packing->codes = layout->fp8 ? CODES_FP8 : layout->table ? CODES_TABLE : CODES_INTEGER;
    packing->bits = (uint32_t)layout->bits;
    packing->zero = (uint32_t)layout->zero;
    if (layout->table)
        memcpy(packing->table, layout->table, sizeof packing->table);
    if (encoding.kind == ENCODING_TQ1_0) {
        packing->codes = CODES_TERNARY;
        packing->bits = TERNARY_BITS;
    } else if (layout->codebook) {
        packing->codes = CODES_CODEBOOK;
        packing->bits = run_bits(layout->codebook);
        packing->entry_width = (uint32_t)layout->codebook->width;
        packing->index_bits = (uint32_t)layout->codebook->index_bits;
        packing->unit = layout->codebook->unit;
    }
}

// The columns for which a slab has one scale.
static size_t slab_group(const struct layout *layout) {
    return (size_t)(layout->two_level ? SUPERBLOCK : layout->group);
}

static void describe_scales(struct packing *packing, struct encoding encoding,
                            const struct layout *layout) {
    static const uint32_t types[] = {
        [FLOAT_F16] = SCALES_F16, [FLOAT_BF16] = SCALES_BF16, [FLOAT_F32] = SCALES_F32};
    packing->scales = layout->byte_scale == BYTE_SCALE_E8M0   ? SCALES_E8M0
                      : layout->byte_scale == BYTE_SCALE_E4M3 ? SCALES_E4M3
                                                              : types[layout->float_type];
    packing->group = (uint32_t)MAX(slab_group(layout), (size_t)encoding.sharing_columns);
    if (encoding.sharing_rows == BAND_ROWS && !layout->zero_points)
        packing->scale_lanes = 1;
    packing->has_offsets = layout->has_offsets && !layout->zero_points;
    packing->has_row_scale = layout->row_scale;
    packing->sub_group = (uint32_t)MAX(layout->group, encoding.sharing_columns);
    packing->sub_bits = (uint32_t)layout->sub_bits;
    if (layout->zero_points) {
        packing->subs = SUBS_ZERO_POINT;
        packing->sub_bits = (uint32_t)layout->bits;
    } else if (layout->codebook) {
        packing->subs = layout->codebook->signs == SIGNS_BY_GROUP ? SUBS_ODD_AND_SIGN : SUBS_ODD;
    } else if (layout->two_level) {
        packing->subs = layout->has_offsets ? SUBS_PAIR : SUBS_SIGNED;
    }
}

struct packing shader_packing(struct encoding encoding) {
    static const uint32_t floats[] = {
        [FLOAT_F16] = CODES_F16, [FLOAT_BF16] = CODES_BF16, [FLOAT_F32] = CODES_F32};
    struct layout layout = encoding_native_layout(encoding);
    struct packing packing = {.codes = floats[layout.float_type],
                              .bits = 8 * (uint32_t)float_size(layout.float_type),
                              .group = BLOCK_COLUMNS,
                              .sub_group = BLOCK_COLUMNS,
                              .scale_lanes = BAND_ROWS};
    if (layout.bits) {
        describe_codes(&packing, encoding, &layout);
        describe_scales(&packing, encoding, &layout);
    }
    return packing;
}

struct band {
    struct layout layout;
    struct packing packing;
    bool in_runs;
    size_t vectors;                                            // of one row of a block
    size_t scale_width, sub_width;                             // bits of a field
    size_t crumbs, tops, runs, scales, row_scales, subs, size; // where planes start, and the end
};

// With 8 rows, a plane has as many bytes as one row has bits.
static struct band band_of(struct encoding encoding, int columns) {
    struct band band = {encoding_native_layout(encoding), shader_packing(encoding),
                        .in_runs = false};
    const struct packing *packing = &band.packing;
    band.in_runs = packing->codes == CODES_CODEBOOK || packing->codes == CODES_TERNARY;
    size_t padded = ROUND_UP((size_t)columns, BLOCK_COLUMNS),
           bits = band.in_runs ? 0 : packing->bits;
    band.vectors = bits / 4;
    if (band.layout.bits)
        band.scale_width = (size_t)SCALE_BITS(packing->scales) << packing->has_offsets;
    band.sub_width = SUB_WIDTH(packing->subs, packing->sub_bits);
    band.crumbs = padded * 4 * band.vectors;
    band.tops = band.crumbs + padded * (bits & 2);
    band.runs = band.tops + padded * (bits & 1);
    band.scales = band.runs + (band.in_runs ? padded / RUN_COLUMNS * packing->bits : 0);
    band.row_scales = band.scales + DIVIDE_UP(padded, packing->group) * band.scale_width *
                                        packing->scale_lanes / 8;
    band.subs = band.row_scales + (packing->has_row_scale ? BAND_ROWS * sizeof(float) : 0);
    band.size =
        ROUND_UP(band.subs + DIVIDE_UP(padded, packing->sub_group) * band.sub_width, VECTOR_BYTES);
    return band;
}

size_t shader_band_size(struct encoding encoding, int columns) {
    return band_of(encoding, columns).size;
}

size_t shader_packed_size(const struct backend *backend, struct encoding encoding, int rows,
                          int columns) {
    (void)backend;
    return ROUND_UP((size_t)DIVIDE_UP(rows, BAND_ROWS) * shader_band_size(encoding, columns), 256);
}

// Some columns of one row, unpacked, and where they go.
struct chunk {
    uint8_t *start; // of the band
    size_t lane, first, count;
    _Alignas(64) uint8_t codes[CHUNK_COLUMNS * sizeof(float)];
    float scales[CHUNK_COLUMNS / LEAST_GROUP], offsets[CHUNK_COLUMNS / LEAST_GROUP];
    int8_t sub_scales[CHUNK_COLUMNS / LEAST_GROUP], sub_offsets[CHUNK_COLUMNS / LEAST_GROUP];
    uint16_t indices[CHUNK_COLUMNS / 4];
    uint8_t signs[CHUNK_COLUMNS / RUN_COLUMNS];
};

// Writes from bit `bit` of a plane on, where there are zeros or the same bits.
static void put_bits(const struct chunk *chunk, size_t plane, size_t bit, uint64_t field) {
    uint8_t *to = chunk->start + plane + bit / 8;
    for (field <<= bit % 8; field; field >>= 8)
        *to++ |= (uint8_t)field;
}

// Writes field `index` of the chunk's row.
static void put_field(const struct chunk *chunk, size_t plane, size_t index, size_t width,
                      uint64_t field) {
    put_bits(chunk, plane, (index * BAND_ROWS + chunk->lane) * width, field);
}

// `codes` holds one block of the row.
static void put_block(const struct band *band, const struct chunk *chunk, size_t block,
                      const uint8_t *codes) {
    uint32_t bits = band->packing.bits, quads[8], nibbles[4], crumbs[2] = {0}, tops = 0;
    size_t at = block * BAND_ROWS + chunk->lane;
    uint8_t *vectors =
        chunk->start + (block * band->vectors * BAND_ROWS + chunk->lane) * VECTOR_BYTES;
    if (bits >= 8) {
        for (size_t v = 0; v < band->vectors; v++)
            memcpy(vectors + v * BAND_ROWS * VECTOR_BYTES, codes + v * VECTOR_BYTES, VECTOR_BYTES);
        return;
    }
    memcpy(quads, codes, sizeof quads);
    if (bits & 4) {
        for (int i = 0; i < 4; i++)
            nibbles[i] = (quads[2 * i] & 0x0f0f0f0f) | (quads[2 * i + 1] & 0x0f0f0f0f) << 4;
        memcpy(vectors, nibbles, sizeof nibbles);
    }
    if (bits & 2) {
        for (int i = 0; i < 8; i++)
            crumbs[i / 4] |= (quads[i] >> (bits & 4) & 0x03030303) << 2 * (i % 4);
        memcpy(chunk->start + band->crumbs + at * CRUMB_BYTES, crumbs, sizeof crumbs);
    }
    if (bits & 1) {
        for (int i = 0; i < 8; i++)
            tops |= (quads[i] >> (bits - 1) & 0x01010101) << i;
        memcpy(chunk->start + band->tops + at * TOP_BYTES, &tops, sizeof tops);
    }
}

// Rounded up, so that each multiplication by 3 brings out the next digit. Codes are 1 to 3.
static uint32_t ternary_run(const uint8_t *codes) {
    uint32_t number = 0;
    for (int i = 0; i < RUN_COLUMNS; i++)
        number = 3 * number + codes[i] - 1;
    return DIVIDE_UP(number << TERNARY_BITS, TERNARY_RUNS);
}

static uint32_t codebook_run(const struct packing *packing, const struct chunk *chunk, size_t run) {
    uint32_t field = chunk->signs[run];
    for (size_t entries = RUN_COLUMNS / packing->entry_width, i = entries; i-- > 0;)
        field = field << packing->index_bits | chunk->indices[run * entries + i];
    return (uint32_t)(field & ((1ull << packing->bits) - 1)); // drops the signs that are implied
}

static void put_codes(const struct band *band, struct chunk *chunk) {
    const struct packing *packing = &band->packing;
    if (band->in_runs) {
        for (size_t run = 0; run < chunk->count / RUN_COLUMNS; run++)
            put_field(chunk, band->runs, chunk->first / RUN_COLUMNS + run, packing->bits,
                      packing->codes == CODES_TERNARY
                          ? ternary_run(chunk->codes + RUN_COLUMNS * run)
                          : codebook_run(packing, chunk, run));
        return;
    }
    size_t each = DIVIDE_UP(packing->bits, 8), count = chunk->count;
    memset(chunk->codes + each * count, 0, each * (ROUND_UP(count, BLOCK_COLUMNS) - count));
    for (size_t column = 0; column < count; column += BLOCK_COLUMNS)
        put_block(band, chunk, (chunk->first + column) / BLOCK_COLUMNS,
                  chunk->codes + each * column);
}

// The layout has widened 8-bit scales exactly, and this undoes it.
static uint64_t scale_field(uint32_t type, const void *stored, size_t index) {
    uint32_t bits = 0;
    size_t size = type == SCALES_F32 ? 4 : 2;
    memcpy(&bits, (const char *)stored + size * index, size);
    if (type == SCALES_E8M0)
        return bits >> 7 & 0xff;
    if (type == SCALES_E4M3) // half of an E4M3 is 128 times the float16 with the same bits
        return (bits >> 8 & 0x80) |
               (f16_from_float(f16_to_float((uint16_t)bits) / 128) >> 7 & 0x7f);
    return bits;
}

static uint32_t sub_field(const struct packing *packing, const struct chunk *chunk, size_t index) {
    uint32_t scale = (uint32_t)chunk->sub_scales[index], bits = packing->sub_bits;
    switch (packing->subs) {
    case SUBS_SIGNED:
        return scale & ((1u << bits) - 1);
    case SUBS_PAIR:
        return scale | (uint32_t)chunk->sub_offsets[index] << bits;
    case SUBS_ODD:
        return scale / 2;
    case SUBS_ODD_AND_SIGN:
        return scale / 2 | (chunk->signs[index * packing->sub_group / RUN_COLUMNS] & 1u) << bits;
    default:
        return (uint8_t)chunk->sub_offsets[index];
    }
}

static void put_scales(const struct band *band, const struct chunk *chunk) {
    const struct packing *packing = &band->packing;
    size_t group = slab_group(&band->layout), sub_group = (size_t)band->layout.group;
    size_t lanes = packing->scale_lanes, lane = chunk->lane % lanes;
    // Packing is part of each read of a streamed expert, so the usual case does not divide.
    size_t repeats = packing->group / group, first = chunk->first / group;
    for (size_t i = 0; i < chunk->count / group; i++) {
        uint64_t field = scale_field(packing->scales, chunk->scales, i);
        if (packing->has_offsets)
            field |= scale_field(packing->scales, chunk->offsets, i) << band->scale_width / 2;
        size_t index = repeats > 1 ? (first + i) / repeats : first + i;
        put_bits(chunk, band->scales, (index * lanes + lane) * band->scale_width, field);
    }
    first = chunk->first / sub_group;
    for (size_t i = 0; packing->subs && i < chunk->count / sub_group; i++)
        put_field(chunk, band->subs, repeats > 1 ? (first + i) / repeats : first + i,
                  band->sub_width, sub_field(packing, chunk, i));
}

void shader_pack(const struct backend *backend, const struct slab *slab, void *packed) {
    struct band band = band_of(slab->encoding, slab->columns);
    struct chunk chunk = {0};
    struct unpacked_row row = {chunk.codes, chunk.scales, chunk.offsets, chunk.sub_scales,
                               chunk.sub_offsets};
    struct unpacked_vectors vectors = {chunk.indices, chunk.signs};
    memset(packed, 0, shader_packed_size(backend, slab->encoding, slab->rows, slab->columns));
    for (int r = 0; r < slab->rows; r++) {
        chunk.start = (uint8_t *)packed + (size_t)(r / BAND_ROWS) * band.size;
        chunk.lane = (size_t)r % BAND_ROWS;
        if (band.packing.has_row_scale)
            put_field(&chunk, band.row_scales, 0, 32, float_to_bits(slab_row_scale(slab, r)));
        for (int first = 0; first < slab->columns; first += CHUNK_COLUMNS) {
            int count = MIN(CHUNK_COLUMNS, slab->columns - first);
            chunk.first = (size_t)first;
            chunk.count = (size_t)count;
            slab_unpack_native(slab, r, first, count, &row, &vectors);
            put_codes(&band, &chunk);
            if (band.layout.bits)
                put_scales(&band, &chunk);
        }
    }
}

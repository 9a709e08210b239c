#include "backends/cuda/pack.h"

#include "base/numbers.h"
#include "tensor/floats.h"
#include "tensor/half.h"

#include <assert.h>
#include <math.h>

enum {
    PIECE = 1024, // columns unpacked at once
    LEAST_GROUP = 16,
    PLANE_BYTES = 128, // of one bit of every weight of a tile
    TABLE_BIAS = 128,
};

// The kernels do not shift the 4-bit codes of odd rows down, so those are 16 times too large.
static int odd_row_factor(int code) {
    return code == 4 ? 16 : 1;
}

// The float 2^23, whose lowest bits count whole numbers.
enum { WHOLE_EXPONENT = 0x4b000000 };

// Headers are float16. Times this, a bf16 from 2^-27 to 2^5 is exact as one.
enum { BF16_HEADER_GAIN = 1024 };

// How many bits each field of an entry has.
static int field_bits(const struct layout *layout) {
    return layout->byte_scale ? 8 : layout->codebook ? 4 : layout->sub_bits;
}

// What is added to a signed sub-scale to store it.
static int sub_bias(const struct layout *layout) {
    return layout->two_level && !layout->has_offsets && !layout->codebook
               ? 1 << (layout->sub_bits - 1)
               : 0;
}

// Where an 8-bit float's bits lie in those of a float32, and what then gives it the layout's value.
static int byte_scale_shift(enum byte_scale kind) {
    return kind == BYTE_SCALE_E8M0 ? 23 : 20;
}

static float byte_scale_factor(enum byte_scale kind) {
    return kind == BYTE_SCALE_E8M0 ? 0.5f : 0x1p119f;
}

// Whether a bf16 for each group of a tile would take more room than the file's scales do.
static bool is_compact(const struct layout *layout) {
    return layout->two_level || layout->byte_scale ||
           (layout->group > TILE_COLUMNS && layout->float_type != FLOAT_F32);
}

// The native layout, where there are kernels for it and it saves room.
static struct layout choose_layout(const struct gpu *gpu, struct encoding encoding) {
    struct layout native = encoding_native_layout(encoding);
    bool compact = !gpu->expands_scales && is_compact(&native);
    return native.codebook || native.fp8 || native.bits == 1 ||
                   (compact && (native.row_scale || native.zero_points))
               ? native
               : encoding_layout(encoding);
}

static int code_of(const struct layout *layout) {
    if (layout->codebook)
        return layout->codebook->width == 8 ? CODE_OCTETS : CODE_QUARTETS;
    if (layout->bits == 1)
        return CODE_SIGNS;
    return layout->fp8 ? CODE_FP8 : layout->table ? CODE_TABLE : layout->bits;
}

// The columns that share a header. Each of NVFP4's repeats the scales of the rows.
static int header_columns(const struct layout *layout) {
    return layout->two_level || layout->row_scale ? SUPERBLOCK : layout->group;
}

static struct compact_scales describe_compact(const struct layout *layout, int code) {
    int bits = field_bits(layout),
        shift = layout->byte_scale ? byte_scale_shift(layout->byte_scale) : 0;
    struct compact_scales compact = {
        .entry_bits = bits * (layout->has_offsets ? 4 : 2),
        .mask = ((1u << bits) - 1) << shift,
        .exponent = layout->two_level ? WHOLE_EXPONENT : 0,
        .table_gain =
            layout->row_scale ? ldexpf(1, CODE_SHIFT - WEIGHT_SHIFT) / BF16_HEADER_GAIN : 1};
    for (int i = 0; i < 4; i++) {
        float factor =
            i >= 2 ? ldexpf(1, -WEIGHT_SHIFT)
                   : ldexpf(1, CODE_SHIFT - WEIGHT_SHIFT) / (float)(i ? odd_row_factor(code) : 1);
        if (!layout->two_level && layout->float_type == FLOAT_BF16)
            factor /= BF16_HEADER_GAIN;
        if (layout->codebook) // a field is half of the sub-scale, rounded down
            factor *= 2 * layout->codebook->unit;
        compact.rotations[i] = (i * bits - shift) & 31;
        compact.factors[i] = layout->byte_scale ? byte_scale_factor(layout->byte_scale) : factor;
        if (layout->codebook)
            compact.biases[i] = -factor * (0x1p23f - 0.5f);
        else if (layout->two_level)
            compact.biases[i] = -factor * (float)((1 << 23) + sub_bias(layout));
        else if (!layout->byte_scale)
            compact.biases[i] = factor; // no fields: the header has the whole scale
    }
    return compact;
}

struct format cuda_format(const struct gpu *gpu, struct encoding encoding) {
    struct layout layout = choose_layout(gpu, encoding);
    if (!layout.bits)
        return (struct format){.code = CODE_BF16,
                               .tile_bytes = CODE_BF16 * PLANE_BYTES,
                               .terms = layout.float_type == FLOAT_F32 ? 2 : 1};
    struct format format = {.code = code_of(&layout),
                            .terms = 1,
                            .group_shift = MIN(layout.group, TILE_COLUMNS) / 32,
                            .has_offsets = layout.has_offsets};
    uint32_t zero = layout.table || layout.bits == 1 ? TABLE_BIAS : (uint32_t)layout.zero;
    format.offset_factor = layout.has_offsets
                               ? 0x3f803f80 // 1.0 twice; else minus the zero point, as a code
                               : 0x80008000 | zero | zero * odd_row_factor(format.code) << 16;
    for (int i = 0; layout.table && i < 16; i++)
        format.table[i / 4] |= (uint32_t)(layout.table[i] + TABLE_BIAS) << i % 4 * 8;
    int scales_at = layout.bits * PLANE_BYTES, entries = 32 >> format.group_shift;
    if (layout.codebook) {
        format.offsets_at = scales_at = cuda_describe_vectors(layout.codebook, &format.vectors);
    } else if (layout.fp8 || (gpu->expands_scales && layout.bits > 1) || !is_compact(&layout)) {
        format.offsets_at = scales_at + (layout.has_offsets ? 4 * entries : 0);
        format.tile_bytes = format.offsets_at + 4 * entries;
        return format;
    }
    format.compact = describe_compact(&layout, format.code);
    format.code += CODE_COMPACT;
    format.tile_bytes = scales_at + ROUND_UP(entries * format.compact.entry_bits / 8, 16);
    if (!layout.byte_scale || layout.row_scale) {
        format.header_bytes = TILE_ROWS * (layout.has_offsets ? 4 : 2);
        format.header_shift = __builtin_ctz(header_columns(&layout) / TILE_COLUMNS);
    }
    return format;
}

int cuda_padded(int count) {
    return ROUND_UP(count, TILE_COLUMNS);
}

static size_t strip_size(const struct format *format, int columns) {
    return (size_t)strip_bytes(format, cuda_padded(columns) / TILE_COLUMNS);
}

size_t cuda_packed_size(const struct backend *backend, struct encoding encoding, int rows,
                        int columns) {
    struct format format = cuda_format(&((const struct cuda_backend *)backend)->gpu, encoding);
    return ROUND_UP(strip_size(&format, columns) * format.terms * (cuda_padded(rows) / TILE_ROWS),
                    256);
}

// Some columns of a row, with its scales and offsets as they are stored.
struct piece {
    union {
        uint8_t codes[PIECE];
        uint16_t weights[PIECE];
        struct {
            uint16_t indices[PIECE / 4];
            uint8_t signs[PIECE / 8];
        };
    };
    uint16_t scales[PIECE / LEAST_GROUP], offsets[PIECE / LEAST_GROUP]; // or those of headers
    int8_t subs[2][PIECE / LEAST_GROUP]; // compact sub-scales and sub-offsets
};

static void read_floats(const struct slab *slab, int row, int first, int count, int term,
                        struct piece *piece) {
    float values[PIECE];
    slab_decode_columns(slab, row, first, count, values);
    for (int i = 0; term && i < count; i++)
        values[i] -= bf16_to_float(bf16_from_float(values[i]));
    floats_narrow(FLOAT_BF16, values, count, piece->weights);
}

// Back to the file's bytes. The table is symmetric, so the codes can take the sign of an E4M3.
static void narrow_byte_scales(const struct layout *layout, int count, struct piece *piece) {
    float scales[PIECE / LEAST_GROUP];
    floats_widen(layout->float_type, piece->scales, count / layout->group, scales);
    for (int g = 0; g < count / layout->group; g++) {
        float stored = fabsf(scales[g]) / byte_scale_factor(layout->byte_scale);
        piece->subs[0][g] = (int8_t)(float_to_bits(stored) >> byte_scale_shift(layout->byte_scale));
        for (int i = 0; scales[g] < 0 && i < layout->group; i++)
            piece->codes[g * layout->group + i] ^= 8;
    }
}

// Unpacks to the layout that choose_layout gave.
static void unpack(const struct slab *slab, const struct layout *layout, int row, int first,
                   int count, struct piece *piece, void *scales, void *offsets) {
    struct unpacked_row to = {piece->codes, scales, offsets, piece->subs[0], piece->subs[1]};
    if (layout_is_plain(layout))
        slab_unpack_row(slab, row, first, count, &to);
    else
        slab_unpack_native(slab, row, first, count, &to,
                           &(struct unpacked_vectors){piece->indices, piece->signs});
}

static void read_compact(const struct slab *slab, const struct layout *layout, int row, int first,
                         int count, struct piece *piece) {
    int groups = count / layout->group;
    unpack(slab, layout, row, first, count, piece, piece->scales, piece->offsets);
    if (layout->byte_scale)
        narrow_byte_scales(layout, count, piece);
    else if (layout->float_type == FLOAT_BF16)
        for (int g = 0; g < groups; g++) {
            piece->scales[g] = f16_from_float(BF16_HEADER_GAIN * bf16_to_float(piece->scales[g]));
            piece->offsets[g] = f16_from_float(BF16_HEADER_GAIN * bf16_to_float(piece->offsets[g]));
        }
    for (int g = 0; layout->zero_points && g < groups; g++)
        piece->offsets[g] =
            f16_from_float(-f16_to_float(piece->scales[g]) * (float)(uint8_t)piece->subs[1][g]);
    for (int g = 0; layout->codebook && g < groups; g++)
        piece->subs[0][g] /= 2;
    for (int i = 0; layout->row_scale && i < DIVIDE_UP(count, header_columns(layout)); i++)
        piece->scales[i] = f16_from_float(BF16_HEADER_GAIN * slab_row_scale(slab, row));
}

static void read_codes(const struct slab *slab, const struct layout *layout, int row, int first,
                       int count, int row_factor, struct piece *piece) {
    enum { GROUPS = PIECE / LEAST_GROUP };
    float stored[2][GROUPS], scales[GROUPS], offsets[GROUPS] = {0};
    unpack(slab, layout, row, first, count, piece, stored[0], stored[1]);
    int span = layout->two_level ? SUPERBLOCK : layout->group, groups = count / layout->group;
    floats_widen(layout->float_type, stored[0], count / span, scales);
    if (layout->has_offsets)
        floats_widen(layout->float_type, stored[1], count / span, offsets);
    // Backwards, so that a superblock's entry is read before it is overwritten.
    for (int g = groups - 1, each = span / layout->group; layout->two_level && g >= 0; g--) {
        scales[g] = scales[g / each] * (float)piece->subs[0][g];
        offsets[g] = layout->has_offsets ? offsets[g / each] * (float)piece->subs[1][g] : 0;
    }

    float scale_factor =
        ldexpf(1, (layout->fp8 ? FP8_SHIFT : CODE_SHIFT) - WEIGHT_SHIFT) / (float)row_factor;
    float offset_factor = ldexpf(1, -WEIGHT_SHIFT), middle = (float)((1 << layout->bits) - 1) / 2;
    for (int g = 0; g < groups; g++)
        piece->scales[g] = bf16_from_float(scales[g] * scale_factor);
    // The offset absorbs the error that rounding the scale causes at the middle code.
    for (int g = 0; layout->has_offsets && g < groups; g++) {
        float lost = scales[g] - bf16_to_float(piece->scales[g]) / scale_factor;
        piece->offsets[g] = bf16_from_float((offsets[g] + lost * middle) * offset_factor);
    }
}

// Writes `width` bits from bit `shift` of a lane's codes: 16 of each of two rows. Register r takes
// a field from both halves of a word. Inlined with constants, this is a few vector instructions.
static inline __attribute__((always_inline)) void
write_plane(const uint8_t *even, const uint8_t *odd, int width, int shift, uint32_t *words) {
    int per_word = 16 / width;
    uint32_t mask = ((1u << width) - 1) * 0x10001;
    memset(words, 0, sizeof *words * (size_t)width);
#pragma GCC unroll 16
    for (int r = 0; r < 16; r++) {
        const uint8_t *two = (r % 2 ? odd : even) + r / 2 * 2;
        uint32_t codes = two[0] | (uint32_t)two[1] << 16;
        words[r / per_word] |= (codes >> shift & mask) << r % per_word * width;
    }
}

// A plane keeps each lane's words together, at most four at a time.
static inline __attribute__((always_inline)) void store_plane(const uint32_t *words, int width,
                                                              int lane, uint8_t *plane) {
    int run = MIN(width, 4);
    for (int i = 0; i < width; i += run)
        memcpy(plane + i * PLANE_BYTES + lane * run * 4, words + i, sizeof *words * (size_t)run);
}

static inline __attribute__((always_inline)) void
write_codes(const struct piece rows[2], int column, int bits, int pair, uint8_t *tile) {
    int high = cuda_high_bits(bits), low = bits - high;
    for (int t = 0; t < 4; t++) {
        const uint8_t *even = rows[0].codes + column + 16 * t,
                      *odd = rows[1].codes + column + 16 * t;
        uint32_t words[8];
        write_plane(even, odd, low, 0, words);
        store_plane(words, low, 4 * pair + t, tile);
        if (high) {
            write_plane(even, odd, high, low, words);
            store_plane(words, high, 4 * pair + t, tile + low * PLANE_BYTES);
        }
    }
}

// As write_codes, for the width that most weights have: here a word is just 4 columns.
static void write_nibbles(const struct piece rows[2], int column, int pair, uint8_t *tile) {
    uint32_t even[16], odd[16];
    memcpy(even, rows[0].codes + column, sizeof even);
    memcpy(odd, rows[1].codes + column, sizeof odd);
    for (int i = 0; i < 16; i++) {
        uint32_t both = even[i] | odd[i] << 4;
        even[i] = (both & 0xff0000ff) | (both >> 8 & 0xff00) | (both << 8 & 0xff0000);
    }
    memcpy(tile + pair * sizeof even, even, sizeof even);
}

static void write_floats(const struct piece rows[2], int column, int pair, uint8_t *tile) {
    for (int t = 0; t < 4; t++) {
        uint32_t words[16];
        for (int r = 0; r < 16; r++)
            memcpy(words + r, rows[r % 2].weights + column + 16 * t + r / 2 * 2, sizeof *words);
        store_plane(words, 16, 4 * pair + t, tile);
    }
}

static void write_tile(const struct piece rows[2], int column, int bits, int pair, uint8_t *tile) {
    switch (bits) {
    case 0:
        write_floats(rows, column, pair, tile);
        break;
    case 1:
        write_codes(rows, column, 1, pair, tile);
        break;
    case 2:
        write_codes(rows, column, 2, pair, tile);
        break;
    case 3:
        write_codes(rows, column, 3, pair, tile);
        break;
    case 4:
        write_nibbles(rows, column, pair, tile);
        break;
    case 5:
        write_codes(rows, column, 5, pair, tile);
        break;
    case 6:
        write_codes(rows, column, 6, pair, tile);
        break;
    default:
        write_codes(rows, column, 8, pair, tile);
    }
}

static void write_pair(uint8_t *to, uint16_t first, uint16_t second) {
    memcpy(to, (uint16_t[]){first, second}, 4);
}

// Scales and offsets are [pairs of rows][groups][2].
static void write_scales(const struct piece rows[2], int first_group, const struct format *format,
                         int pair, uint8_t *tile, uint8_t *scales) {
    int groups = 4 >> format->group_shift;
    for (int i = 0; i < groups; i++) {
        int g = first_group + i, at = 4 * (pair * groups + i);
        write_pair(scales + at, rows[0].scales[g], rows[1].scales[g]);
        if (format->has_offsets)
            write_pair(tile + format->offsets_at + at, rows[0].offsets[g], rows[1].offsets[g]);
    }
}

// Entries are [pairs of rows][groups], as a stream of bits. Those of a pair are whole bytes.
static void write_entries(const struct piece rows[2], int first_group, const struct layout *layout,
                          int pair, uint8_t *entries) {
    int bits = field_bits(layout), fields = layout->has_offsets ? 4 : 2, bias = sub_bias(layout);
    int groups = TILE_COLUMNS / layout->group, bytes = groups * fields * bits / 8;
    uint64_t stream = 0;
    assert(bytes <= (int)sizeof stream);
    for (int g = first_group + groups - 1; g >= first_group; g--)
        for (int i = fields - 1; i >= 0; i--)
            stream = stream << bits | ((rows[i % 2].subs[i / 2][g] + bias) & ((1 << bits) - 1));
    memcpy(entries + pair * bytes, &stream, (size_t)bytes);
}

static void write_headers(const struct piece rows[2], int count, const struct format *format,
                          int pair, uint8_t *header) {
    for (int i = 0; i < count; i++, header += format->header_bytes) {
        write_pair(header + 4 * pair, rows[0].scales[i], rows[1].scales[i]);
        if (format->has_offsets)
            write_pair(header + 2 * TILE_ROWS + 4 * pair, rows[0].offsets[i], rows[1].offsets[i]);
    }
}

// Writes one bf16 term of rows `row` and `row` + 1 into their strip.
static void pack_pair(const struct slab *slab, struct layout layout, const struct format *format,
                      int row, int term, uint8_t *tile) {
    int pair = row % TILE_ROWS / 2, span = TILE_COLUMNS << format->header_shift;
    bool compact = format->code & CODE_COMPACT;
    uint8_t *headers = tile + cuda_padded(slab->columns) / TILE_COLUMNS * format->tile_bytes;
    for (int first = 0; first < slab->columns; first += PIECE) {
        struct piece rows[2];
        int count = MIN(PIECE, slab->columns - first);
        if (count % TILE_COLUMNS || row + 1 == slab->rows)
            memset(rows, 0, sizeof rows);
        for (int i = 0; i < 2 && row + i < slab->rows; i++) {
            if (compact)
                read_compact(slab, &layout, row + i, first, count, &rows[i]);
            else if (layout.bits)
                read_codes(slab, &layout, row + i, first, count,
                           i ? odd_row_factor(format->code) : 1, &rows[i]);
            else
                read_floats(slab, row + i, first, count, term, &rows[i]);
        }
        for (int column = 0; column < count; column += TILE_COLUMNS, tile += format->tile_bytes) {
            if (layout.codebook)
                cuda_write_vectors(layout.codebook, &format->vectors,
                                   (struct unpacked_vectors[]){{rows[0].indices, rows[0].signs},
                                                               {rows[1].indices, rows[1].signs}},
                                   column, pair, tile);
            else
                write_tile(rows, column, layout.bits, pair, tile);
            uint8_t *scales =
                tile + (layout.codebook ? format->offsets_at : layout.bits * PLANE_BYTES);
            if (compact)
                write_entries(rows, column / layout.group, &layout, pair, scales);
            else if (layout.bits)
                write_scales(rows, column / layout.group, format, pair, tile, scales);
        }
        if (format->header_bytes)
            write_headers(rows, DIVIDE_UP(count, span), format, pair,
                          headers + first / span * format->header_bytes);
    }
}

void cuda_pack(const struct backend *backend, const struct slab *slab, void *packed) {
    const struct gpu *gpu = &((const struct cuda_backend *)backend)->gpu;
    struct format format = cuda_format(gpu, slab->encoding);
    struct layout layout = choose_layout(gpu, slab->encoding);
    uint8_t *strips = packed;
    size_t strip = strip_size(&format, slab->columns);
    size_t whole = strip * format.terms * (slab->rows / TILE_ROWS);
    memset(strips + whole, 0,
           cuda_packed_size(backend, slab->encoding, slab->rows, slab->columns) - whole);
    for (int row = 0; row < slab->rows; row += 2)
        for (int term = 0; term < format.terms; term++)
            pack_pair(slab, layout, &format, row, term,
                      strips + strip * (row / TILE_ROWS * format.terms + term));
}

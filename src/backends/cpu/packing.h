// The one form in which every instruction set reads weights.
//
// A matrix is a run of panels of PANEL rows, the last padded with zeros. Each vector lane owns a
// row, so no product ever sums across lanes. A panel of floats is [columns][PANEL]. A panel of
// codes is a run of units, each a header and then the blocks of BLOCK columns that share it:
//
//   header   scales [groups][PANEL], then offsets likewise, in the file's float type or byte.
//            Zero points, less 128, take the place of offsets as a byte each
//   block    codes [bits][PANEL][4], then sub-scales [groups][PANEL] and sub-offsets likewise
//
// A step is four adjacent columns: one byte each, in the four bytes of a row's lane. Codes are cut
// into a low field of 1, 2, 4 or 8 bits and a high field of the rest. A field of w bits takes w
// vectors, and keeps step k in vector k % w from bit k / w * w of each byte. FP8 codes are
// [BLOCK][PANEL] instead. A panel with row scales ends with them.
//
// Q2_K's sub-offsets are the high nibbles of its sub-scales. TQ1_0 keeps five steps in a vector:
// each byte, plus 128, is a fraction of 256 whose digits in base 3 are the codes less one. A block
// is one such vector, and the other three steps of every block, in order, follow the header's
// scales.
//
// A block of vector codes has these parts, in this order, and is as small as in the file:
//
//   indices  their low bytes, as vectors whose lanes hold entries 0, 2, 1 and 3
//   signs    a field of one bit; not for IQ1, whose entries have one sign
//   tops     planes of [PANEL] bytes with the indices' other bits, for even entries in the low
//            nibble and odd ones in the high. IQ1 has two, with a nibble for each entry
//   scales   such a plane with a nibble for each group: half of its sub-scale, rounded down
//
// Most also have four spare bits. In IQ1 they top the nibbles. Where signs have even parity, bit
// 2 e of a lane's first byte is flipped so that the parity of the signs of columns 8 e on is spare
// bit e. They hold the sub-scale if the block has one group, with IQ1_S's sign as its fourth bit.
// Otherwise they are IQ2_XS's tops, or IQ1_M's signs.
#ifndef QUERN_BACKENDS_CPU_PACKING_H
#define QUERN_BACKENDS_CPU_PACKING_H

#include "tensor/encoding.h"

enum { PANEL = 16, BLOCK = 32, STEPS = BLOCK / 4, STEP_BYTES = PANEL * 4 };

enum {
    BYTE_TRITS = 5,
    HEADER_STEPS = STEPS - BYTE_TRITS, // of each block
    HEADER_VECTORS = (SUPERBLOCK / BLOCK * HEADER_STEPS + BYTE_TRITS - 1) / BYTE_TRITS,
};

struct packing {
    struct layout layout; // native
    int8_t tables[3][16]; // its table plus 0, 64 and 128
    bool trits;
    int rows, columns;
    int unit_blocks; // blocks that share a header: a power of two
    int scale_bytes; // of one header's scales; its offsets follow
    int header_bytes, block_bytes;
    size_t panel_bytes;
};

static inline int packing_low_bits(int bits) {
    return bits == 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1;
}

// Where the parts of a block of vector codes start. One that is absent is empty.
struct vector_block {
    int signs, tops, scales, end;
};

static inline __attribute__((always_inline)) struct vector_block
packing_vector_block(struct codebook book, int groups) {
    bool has_field = book.signs == SIGNS_FREE || book.signs == SIGNS_EVEN;
    struct vector_block at = {.signs = BLOCK / book.width * PANEL};
    at.tops = at.signs + (has_field ? STEP_BYTES : 0);
    at.scales = at.tops + (!has_field ? 2 : book.signs == SIGNS_FREE) * PANEL;
    at.end = at.scales + (groups > 1 || book.signs == SIGNS_FREE ? PANEL : 0);
    return at;
}

// Calls `function` with a layout's codebook and its groups in a block as constants, and the other
// arguments.
// clang-format off
#define CODEBOOK_CASE(layout, book, groups, function, ...) \
    if ((layout)->codebook->first == (book).first && (layout)->group == BLOCK / (groups)) \
        function(book, groups, __VA_ARGS__);
#define WITH_CODEBOOK(layout, ...) \
    CODEBOOK_CASE(layout, codebook_iq1_s, 1, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq1_m, 2, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq2_xxs, 1, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq2_xs, 2, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq2_s, 2, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq3_xxs, 1, __VA_ARGS__) \
    else CODEBOOK_CASE(layout, codebook_iq3_s, 1, __VA_ARGS__) \
    else __builtin_trap();
// clang-format on

struct packing packing_describe(struct encoding encoding, int rows, int columns);
size_t packing_size(const struct packing *packing);
void packing_write(const struct slab *slab, void *packed);
// The part of it that writes one panel of vector codes, from row `first` on.
void packing_write_vectors(const struct packing *packing, const struct slab *slab, int first,
                           uint8_t *out);

static inline const uint8_t *packing_row_scales(const struct packing *packing,
                                                const uint8_t *panel) {
    return panel + packing->panel_bytes - PANEL * sizeof(float);
}

#endif

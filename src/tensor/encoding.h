// src/tensor reads weight matrices and converts between their number formats. It knows no file
// format and no device.
//
// A `struct tensor` (tensor.h) says where a matrix lies in a file. tensor_read loads some of its
// rows into a `struct slab`, still in the file's encoding: Q4_K, MLX 4-bit, BF16 and so on. From a
// slab:
//   slab_unpack_row   gives integer codes and scales in one common `struct layout` (unpack.c), so
//                     a back end supports a few layouts rather than every encoding
//   slab_unpack_native  the same without widening, for encodings that a plain layout would enlarge
//   slab_decode_row   dequantises to floats
//   quantize_slab     quantises to MLX's affine encoding (quantize.h)
//   rounder         searches for the scales of MLX's or GGUF's encodings; encode.h packs them
// half.h and floats.h convert between F32, F16 and BF16.
#ifndef QUERN_TENSOR_ENCODING_H
#define QUERN_TENSOR_ENCODING_H

#include "tensor/codebook.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum float_type { FLOAT_F32, FLOAT_F16, FLOAT_BF16 };

static inline size_t float_size(enum float_type type) {
    return type == FLOAT_F32 ? 4 : 2;
}

enum encoding_kind {
    ENCODING_F32,
    ENCODING_F16,
    ENCODING_BF16,
    // GGUF: blocks that hold their own scales.
    ENCODING_Q4_0,
    ENCODING_Q4_1,
    ENCODING_Q5_0,
    ENCODING_Q5_1,
    ENCODING_Q8_0,
    ENCODING_Q2_K,
    ENCODING_Q3_K,
    ENCODING_Q4_K,
    ENCODING_Q5_K,
    ENCODING_Q6_K,
    ENCODING_IQ4_NL,
    ENCODING_IQ4_XS,
    ENCODING_MXFP4,
    ENCODING_IQ1_S,
    ENCODING_IQ1_M,
    ENCODING_IQ2_XXS,
    ENCODING_IQ2_XS,
    ENCODING_IQ2_S,
    ENCODING_IQ3_XXS,
    ENCODING_IQ3_S,
    ENCODING_TQ1_0,
    ENCODING_TQ2_0,
    ENCODING_Q1_0,
    ENCODING_Q2_0,
    ENCODING_NVFP4, // with a plane of row scales
    // MLX: a bit stream of codes, with scales and biases in planes of their own.
    ENCODING_MLX_AFFINE,
    ENCODING_MLX_MXFP4,
    ENCODING_MLX_NVFP4,
    ENCODING_MLX_MXFP8,
    // The same planes, as gather.h makes them from other tools' safetensors.
    ENCODING_SCALED_NVFP4, // MLX's nvfp4 with a plane of row scales
    ENCODING_FP8,          // scale * E4M3
    ENCODING_SYMMETRIC,    // scale * (code - half of the range), at 4 or 8 bits
    ENCODING_ZERO_POINT,   // scale * (code - zero point), with a byte for each zero point
    ENCODING_KIND_COUNT,
};

struct encoding {
    enum encoding_kind kind;
    // For MLX_AFFINE, FP8, SYMMETRIC and ZERO_POINT; otherwise zero.
    int bits;  // 2, 3, 4, 5, 6 or 8
    int group; // 32, 64 or 128
    enum float_type scale_type;
    // Nonzero where a slab only repeats a file's scales and zero points, so that a back end may
    // keep fewer: they are equal in each run of this many columns or rows.
    int sharing_columns, sharing_rows;
};

enum { WHOLE_ROW = 1 << 30, SHARING_ROWS = 8 }; // the most of each

// The separate arrays that hold a matrix.
enum plane {
    PLANE_DATA,
    PLANE_SCALES,
    PLANE_BIASES,
    PLANE_COUNT,
    // No encoding has more than one of these and biases.
    PLANE_ZERO_POINTS = PLANE_BIASES,
    PLANE_ROW_SCALES = PLANE_BIASES, // a float32 for each row
};

// Such as "Q4_K" or "MLX 4-bit".
const char *encoding_name(struct encoding encoding);
// Rows must hold a multiple of this many weights: 1 for floats, and otherwise at least 32.
int encoding_block(struct encoding encoding);
// Bytes of one row in one plane; 0 for a plane that the encoding lacks.
size_t encoding_row_bytes(struct encoding encoding, enum plane plane, int columns);
bool encoding_is_float(struct encoding encoding);
bool encoding_equal(struct encoding a, struct encoding b);
// Whether MLX defines an affine encoding with this width and group size.
bool encoding_affine_is_valid(int bits, int group);

// Consecutive rows of a matrix in memory, encoded as in the file. The planes need not be aligned.
struct slab {
    struct encoding encoding;
    int rows, columns;
    const uint8_t *planes[PLANE_COUNT];
};

// Points the slab's planes at consecutive parts of `storage`, and returns their total size. Set the
// encoding and shape first. With NULL, it only computes the size.
size_t slab_place(struct slab *slab, const void *storage);

void slab_decode_row(const struct slab *slab, int row, float *values);
// `first` and `count` are multiples of encoding_block.
void slab_decode_columns(const struct slab *slab, int row, int first, int count, float *values);

enum { SUPERBLOCK = 256 };

// A file's scales may be 8-bit floats. A layout with a table has half of each, since the table is
// doubled.
enum byte_scale { BYTE_SCALE_NONE, BYTE_SCALE_E8M0, BYTE_SCALE_E4M3 };

// Every encoding maps onto a plain layout. With `bits` 0 a weight is a float of `float_type`.
// Otherwise, for weight i in group g = i / group and superblock s = i / SUPERBLOCK:
//
//   level  = table ? table[code[i]] : code[i] - zero
//   weight = scales[g] * level + offsets[g]                                     or, if two_level,
//   weight = scales[s] * sub_scales[g] * level + offsets[s] * sub_offsets[g]
//
//                  bits     group  zero    offsets  two_level  float_type
//   Q4_0 Q5_0 Q8_0 4 5 8    32     half    no       no         F16
//   Q4_1 Q5_1      4 5      32     0       yes      no         F16
//   Q2_K           2        16     0       yes      yes        F16
//   Q3_K Q6_K      3 6      16     half    no       yes        F16
//   Q4_K Q5_K      4 5      32     0       yes      yes        F16
//   IQ4_NL         4        32     table   no       no         F16
//   IQ4_XS         4        32     table   no       yes        F16
//   both MXFP4     4        32     table   no       no         BF16
//   MLX NVFP4      4        16     table   no       no         F16
//   MLX affine     2-6, 8   32-128 0       yes      no         any
//   Q2_0           2        64     half    no       no         F16
//   SYMMETRIC      4 8      32-128 half    no       no         any
//
// Other encodings fit a plain layout only by growing. A back end may take their native layout
// instead, one kind at a time, to keep them as small as the file does:
//
//                  native                                      plain
//   IQ1 to IQ3     codebook, two_level, group 16 or 32, F16    4 bits with a table, F32
//   NVFP4          row_scale, otherwise as MLX NVFP4           4 bits with a table, F32
//   ZERO_POINT     zero_points                                 offsets, F32
//   FP8, MXFP8     fp8, 8 bits, group 32-128, any type         BF16 weights, rounded
//   Q1_0           1 bit, level = 2 * code - 1, group 128, F16 2 bits
//   TQ1_0, TQ2_0   2 bits, group 256, F16                      group 128
struct layout {
    int bits;
    int group;
    int zero;            // 0, or half of the range: 1 << (bits - 1)
    const int8_t *table; // NULL, or 16 levels with static lifetime
    bool has_offsets;
    bool two_level;
    enum float_type float_type; // of scales and offsets, or of the weights themselves
    // For a back end that packs weights as tightly as the file does. A sub-scale or sub-offset fits
    // in `sub_bits`; it is signed unless there are offsets.
    int sub_bits;
    enum byte_scale byte_scale;
    // Only in native layouts.
    const struct codebook *codebook; // codes come as indices and signs; sub-scales are odd, and
                                     // `sub_bits` counts the bits above the lowest
    bool row_scale;                  // a float32 multiplies all the scales of a row
    bool zero_points;                // offsets[g] = -scales[g] * (uint8_t)sub_offsets[g]
    bool fp8;                        // a level is its code as an E4M3 float
};

struct layout encoding_layout(struct encoding encoding);
struct layout encoding_native_layout(struct encoding encoding);
bool layout_is_plain(const struct layout *layout);

// The caller's buffers for one unpacked row. Members that the layout lacks are not touched.
struct unpacked_row {
    uint8_t *codes;      // [columns], a byte each; or with `bits` 0, [columns] of float_type
    void *scales;        // float_type [columns / group], or [columns / SUPERBLOCK] if two_level
    void *offsets;       // likewise
    int8_t *sub_scales;  // [columns / group]
    int8_t *sub_offsets; // likewise, never negative
};

// With a codebook, these take the place of `codes`.
struct unpacked_vectors {
    uint16_t *indices; // [columns / codebook->width]
    uint8_t *signs;    // [columns / 8], column i in bit i % 8
};

// Unpacks `count` columns from `first` on, so that a caller can work in a fixed buffer. Both are
// multiples of encoding_block.
void slab_unpack_row(const struct slab *slab, int row, int first, int count,
                     const struct unpacked_row *unpacked);
// The same for the native layout. `vectors` may be NULL unless that has a codebook.
void slab_unpack_native(const struct slab *slab, int row, int first, int count,
                        const struct unpacked_row *unpacked,
                        const struct unpacked_vectors *vectors);
// For a native layout with `row_scale`.
float slab_row_scale(const struct slab *slab, int row);

#endif

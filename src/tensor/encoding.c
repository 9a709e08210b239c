#include "tensor/encoding.h"

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
// Twice the E2M1 values, so that they are integers; unpacking halves the scales.
static const int8_t e2m1_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// A codebook's levels, and from 8 on those with the sign set. IQ1's are 8 times -1, 0 or 1, and its
// sign is that of the 1 which is added to them. IQ3_XXS's are half those of its grid, so
// that more of their products fit a 16-bit sum.
static const int8_t iq1_levels[16] = {-7, 1, 9, [8] = -9, -1, 7};
static const int8_t iq2_levels[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t iq3_xxs_levels[16] = {2,  6,  10,  14,  18,  22,  26,  31,
                                          -2, -6, -10, -14, -18, -22, -26, -31};
static const int8_t iq3_s_levels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};

#define VECTOR_LAYOUT(book, levels, group, sub_bits)                                               \
    { 4, group, 0, levels, false, true, .float_type = FLOAT_F16, sub_bits, .codebook = &(book) }
#define NVFP4_LAYOUT(scaled)                                                                       \
    {                                                                                              \
        4, 16, 0, e2m1_levels, false, false, .float_type = FLOAT_F16, 0, BYTE_SCALE_E4M3,          \
                                             .row_scale = (scaled)                                 \
    }

struct description {
    const char *name;
    int block;
    int block_bytes[PLANE_COUNT];
    struct layout layout; // native
};

// The layout's columns: bits, group, zero, table, has_offsets, two_level, float_type, sub_bits,
// byte_scale.
static const struct description descriptions[ENCODING_KIND_COUNT] = {
    [ENCODING_F32] = {"F32", 1, {4}, {.float_type = FLOAT_F32}},
    [ENCODING_F16] = {"F16", 1, {2}, {.float_type = FLOAT_F16}},
    [ENCODING_BF16] = {"BF16", 1, {2}, {.float_type = FLOAT_BF16}},
    [ENCODING_Q4_0] = {"Q4_0", 32, {18}, {4, 32, 8, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_Q4_1] = {"Q4_1", 32, {20}, {4, 32, 0, NULL, true, false, .float_type = FLOAT_F16}},
    [ENCODING_Q5_0] = {"Q5_0", 32, {22}, {5, 32, 16, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_Q5_1] = {"Q5_1", 32, {24}, {5, 32, 0, NULL, true, false, .float_type = FLOAT_F16}},
    [ENCODING_Q8_0] = {"Q8_0", 32, {34}, {8, 32, 128, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_Q2_K] = {"Q2_K", 256, {84}, {2, 16, 0, NULL, true, true, .float_type = FLOAT_F16, 4}},
    [ENCODING_Q3_K] = {"Q3_K",
                       256,
                       {110},
                       {3, 16, 4, NULL, false, true, .float_type = FLOAT_F16, 6}},
    [ENCODING_Q4_K] = {"Q4_K",
                       256,
                       {144},
                       {4, 32, 0, NULL, true, true, .float_type = FLOAT_F16, 6}},
    [ENCODING_Q5_K] = {"Q5_K",
                       256,
                       {176},
                       {5, 32, 0, NULL, true, true, .float_type = FLOAT_F16, 6}},
    [ENCODING_Q6_K] = {"Q6_K",
                       256,
                       {210},
                       {6, 16, 32, NULL, false, true, .float_type = FLOAT_F16, 8}},
    [ENCODING_IQ4_NL] = {"IQ4_NL",
                         32,
                         {18},
                         {4, 32, 0, iq4_levels, false, false, .float_type = FLOAT_F16}},
    [ENCODING_IQ4_XS] = {"IQ4_XS",
                         256,
                         {136},
                         {4, 32, 0, iq4_levels, false, true, .float_type = FLOAT_F16, 6}},
    [ENCODING_MXFP4] = {"MXFP4",
                        32,
                        {17},
                        {4, 32, 0, e2m1_levels, false, false, .float_type = FLOAT_BF16, 0,
                         BYTE_SCALE_E8M0}},
    [ENCODING_MLX_MXFP4] = {"MLX mxfp4",
                            32,
                            {16, 1},
                            {4, 32, 0, e2m1_levels, false, false, .float_type = FLOAT_BF16, 0,
                             BYTE_SCALE_E8M0}},
    [ENCODING_MLX_NVFP4] = {"MLX nvfp4", 32, {16, 2}, NVFP4_LAYOUT(false)},
    [ENCODING_MLX_MXFP8] = {"MLX mxfp8",
                            32,
                            {32, 1},
                            {8, 32, .float_type = FLOAT_BF16, .byte_scale = BYTE_SCALE_E8M0,
                             .fp8 = true}},
    [ENCODING_IQ1_S] = {"IQ1_S", 256, {50}, VECTOR_LAYOUT(codebook_iq1_s, iq1_levels, 32, 3)},
    [ENCODING_IQ1_M] = {"IQ1_M", 256, {56}, VECTOR_LAYOUT(codebook_iq1_m, iq1_levels, 16, 3)},
    [ENCODING_IQ2_XXS] = {"IQ2_XXS", 256, {66}, VECTOR_LAYOUT(codebook_iq2_xxs, iq2_levels, 32, 4)},
    [ENCODING_IQ2_XS] = {"IQ2_XS", 256, {74}, VECTOR_LAYOUT(codebook_iq2_xs, iq2_levels, 16, 4)},
    [ENCODING_IQ2_S] = {"IQ2_S", 256, {82}, VECTOR_LAYOUT(codebook_iq2_s, iq2_levels, 16, 4)},
    [ENCODING_IQ3_XXS] = {"IQ3_XXS",
                          256,
                          {98},
                          VECTOR_LAYOUT(codebook_iq3_xxs, iq3_xxs_levels, 32, 4)},
    [ENCODING_IQ3_S] = {"IQ3_S", 256, {110}, VECTOR_LAYOUT(codebook_iq3_s, iq3_s_levels, 32, 4)},
    [ENCODING_TQ1_0] = {"TQ1_0",
                        256,
                        {54},
                        {2, 256, 2, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_TQ2_0] = {"TQ2_0",
                        256,
                        {66},
                        {2, 256, 2, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_Q1_0] = {"Q1_0", 128, {18}, {1, 128, 1, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_Q2_0] = {"Q2_0", 64, {18}, {2, 64, 2, NULL, false, false, .float_type = FLOAT_F16}},
    [ENCODING_NVFP4] = {"NVFP4", 64, {36}, NVFP4_LAYOUT(true)},
    [ENCODING_SCALED_NVFP4] = {"nvfp4", 32, {16, 2}, NVFP4_LAYOUT(true)},
};

// An encoding whose width, group and type of scales vary.
static struct description describe_grouped(struct encoding encoding) {
    static const char *const affine_names[] = {
        [2] = "MLX 2-bit", [3] = "MLX 3-bit", [4] = "MLX 4-bit",
        [5] = "MLX 5-bit", [6] = "MLX 6-bit", [8] = "MLX 8-bit"};
    static const char *const integer_names[] = {
        [2] = "INT2", [3] = "INT3", [4] = "INT4", [5] = "INT5", [6] = "INT6", [8] = "INT8"};
    bool affine = encoding.kind == ENCODING_MLX_AFFINE, fp8 = encoding.kind == ENCODING_FP8;
    bool zero_points = encoding.kind == ENCODING_ZERO_POINT;
    int scale_bytes = (int)float_size(encoding.scale_type);
    return (struct description){
        fp8 ? "FP8" : (affine ? affine_names : integer_names)[encoding.bits],
        encoding.group,
        {encoding.group * encoding.bits / 8, scale_bytes, affine ? scale_bytes : zero_points},
        {encoding.bits, encoding.group,
         .zero = encoding.kind == ENCODING_SYMMETRIC ? (1 << encoding.bits) / 2 : 0,
         .has_offsets = affine || zero_points, .float_type = encoding.scale_type,
         .zero_points = zero_points, .fp8 = fp8}};
}

static inline struct description describe(struct encoding encoding) {
    return descriptions[encoding.kind].name ? descriptions[encoding.kind]
                                            : describe_grouped(encoding);
}

const char *encoding_name(struct encoding encoding) {
    return describe(encoding).name;
}

int encoding_block(struct encoding encoding) {
    return describe(encoding).block;
}

size_t encoding_row_bytes(struct encoding encoding, enum plane plane, int columns) {
    struct description description = describe(encoding);
    if (plane == PLANE_ROW_SCALES && description.layout.row_scale)
        return sizeof(float);
    return (size_t)(columns / description.block) * (size_t)description.block_bytes[plane];
}

struct layout encoding_native_layout(struct encoding encoding) {
    return describe(encoding).layout;
}

enum { PLAIN_GROUP_LIMIT = 128 };

bool layout_is_plain(const struct layout *layout) {
    return !layout->codebook && !layout->row_scale && !layout->zero_points && !layout->fp8 &&
           layout->bits != 1 && layout->group <= PLAIN_GROUP_LIMIT;
}

struct layout encoding_layout(struct encoding encoding) {
    struct layout native = describe(encoding).layout;
    if (layout_is_plain(&native))
        return native;
    if (native.fp8)
        return (struct layout){.float_type = FLOAT_BF16};
    if (native.table || native.zero_points)
        return (struct layout){native.bits, native.group, .table = native.table,
                               .has_offsets = native.has_offsets, .float_type = FLOAT_F32};
    return (struct layout){2, PLAIN_GROUP_LIMIT, 2, .float_type = native.float_type};
}

bool encoding_is_float(struct encoding encoding) {
    return encoding.kind <= ENCODING_BF16;
}

bool encoding_equal(struct encoding a, struct encoding b) {
    return a.kind == b.kind && a.bits == b.bits && a.group == b.group &&
           a.scale_type == b.scale_type && a.sharing_columns == b.sharing_columns &&
           a.sharing_rows == b.sharing_rows;
}

bool encoding_affine_is_valid(int bits, int group) {
    return bits >= 2 && bits <= 8 && bits != 7 && (group == 32 || group == 64 || group == 128);
}

size_t slab_place(struct slab *slab, const void *storage) {
    size_t total = 0;
    for (int plane = 0; plane < PLANE_COUNT; plane++) {
        size_t bytes = encoding_row_bytes(slab->encoding, plane, slab->columns);
        slab->planes[plane] = bytes && storage ? (const uint8_t *)storage + total : NULL;
        total += bytes * (size_t)slab->rows;
    }
    return total;
}

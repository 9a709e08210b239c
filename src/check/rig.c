#include "check/rig.h"

#include "base/numbers.h"
#include "tensor/floats.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

const struct encoding rig_encodings[] = {
    {.kind = ENCODING_F32},
    {.kind = ENCODING_F16},
    {.kind = ENCODING_BF16},
    {.kind = ENCODING_Q4_0},
    {.kind = ENCODING_Q4_1},
    {.kind = ENCODING_Q5_0},
    {.kind = ENCODING_Q5_1},
    {.kind = ENCODING_Q8_0},
    {.kind = ENCODING_Q2_K},
    {.kind = ENCODING_Q3_K},
    {.kind = ENCODING_Q4_K},
    {.kind = ENCODING_Q5_K},
    {.kind = ENCODING_Q6_K},
    {.kind = ENCODING_IQ4_NL},
    {.kind = ENCODING_IQ4_XS},
    {.kind = ENCODING_MXFP4},
    {ENCODING_MLX_AFFINE, 2, 32, .scale_type = FLOAT_F16},
    {ENCODING_MLX_AFFINE, 3, 64, .scale_type = FLOAT_BF16},
    {ENCODING_MLX_AFFINE, 4, 32, .scale_type = FLOAT_F32},
    {ENCODING_MLX_AFFINE, 4, 64, .scale_type = FLOAT_BF16},
    {ENCODING_MLX_AFFINE, 4, 128, .scale_type = FLOAT_F16},
    {ENCODING_MLX_AFFINE, 5, 128, .scale_type = FLOAT_F32},
    {ENCODING_MLX_AFFINE, 6, 32, .scale_type = FLOAT_BF16},
    {ENCODING_MLX_AFFINE, 8, 64, .scale_type = FLOAT_BF16},
    {ENCODING_MLX_AFFINE, 8, 128, .scale_type = FLOAT_BF16},
    {.kind = ENCODING_MLX_MXFP4},
    {.kind = ENCODING_MLX_NVFP4},
    {.kind = ENCODING_MLX_MXFP8},
    {.kind = ENCODING_IQ1_S},
    {.kind = ENCODING_IQ1_M},
    {.kind = ENCODING_IQ2_XXS},
    {.kind = ENCODING_IQ2_XS},
    {.kind = ENCODING_IQ2_S},
    {.kind = ENCODING_IQ3_XXS},
    {.kind = ENCODING_IQ3_S},
    {.kind = ENCODING_TQ1_0},
    {.kind = ENCODING_TQ2_0},
    {.kind = ENCODING_Q1_0},
    {.kind = ENCODING_Q2_0},
    {.kind = ENCODING_NVFP4},
    {ENCODING_FP8, 8, 128, .scale_type = FLOAT_F32},
    {ENCODING_SYMMETRIC, 4, 128, .scale_type = FLOAT_BF16},
    {ENCODING_ZERO_POINT, 4, 128, .scale_type = FLOAT_F16},
    {ENCODING_ZERO_POINT, 8, 32, .scale_type = FLOAT_BF16},
    {.kind = ENCODING_SCALED_NVFP4},
};
const int rig_encoding_count = COUNT_OF(rig_encodings);

// Where a GGUF block keeps its float16 scale and, if not 0, its offset; and how large its values
// are with a scale of 1.
static const struct {
    int scale_at, offset_at;
    float typical;
} gguf_blocks[ENCODING_KIND_COUNT] = {
    [ENCODING_Q4_0] = {0, 0, 5},      [ENCODING_Q4_1] = {0, 2, 9},
    [ENCODING_Q5_0] = {0, 0, 9},      [ENCODING_Q5_1] = {0, 2, 18},
    [ENCODING_Q8_0] = {0, 0, 74},     [ENCODING_Q2_K] = {80, 82, 20},
    [ENCODING_Q3_K] = {108, 0, 43},   [ENCODING_Q4_K] = {0, 2, 320},
    [ENCODING_Q5_K] = {0, 2, 660},    [ENCODING_Q6_K] = {208, 0, 1370},
    [ENCODING_IQ4_NL] = {0, 0, 68},   [ENCODING_IQ4_XS] = {0, 0, 1250},
    [ENCODING_IQ1_S] = {0, 0, 7},     [ENCODING_IQ2_XXS] = {0, 0, 50},
    [ENCODING_IQ2_XS] = {0, 0, 50},   [ENCODING_IQ2_S] = {0, 0, 50},
    [ENCODING_IQ3_XXS] = {0, 0, 150}, [ENCODING_IQ3_S] = {0, 0, 140},
    [ENCODING_TQ1_0] = {52, 0, 1},    [ENCODING_TQ2_0] = {64, 0, 1},
    [ENCODING_Q1_0] = {0, 0, 1},      [ENCODING_Q2_0] = {0, 0, 1},
};

void rig_open(struct rig *rig, uint64_t seed) {
    *rig = (struct rig){.file = {.descriptor = -1, .memory = &rig->bytes},
                        .builder = {.program = &rig->program, .error = &rig->error},
                        .seed = seed};
}

void rig_free(struct rig *rig) {
    program_free(&rig->program);
    file_close(&rig->file);
    buffer_free(&rig->bytes);
}

static float uniform(struct rig *rig, float centre, float spread) {
    return centre + spread * (float)(2 * random_unit(&rig->seed) - 1);
}

// Every `stride` bytes, a float of either sign that is about `size` large.
static void put_floats(struct rig *rig, uint8_t *bytes, size_t length, size_t stride,
                       enum float_type type, float size) {
    for (size_t at = 0; at < length; at += stride) {
        float value = uniform(rig, size, size * 0.9f) * (random_next(&rig->seed) & 1 ? 1.f : -1.f);
        floats_narrow(type, &value, 1, bytes + at);
    }
}

static void put_exponents(struct rig *rig, uint8_t *bytes, size_t length, size_t stride,
                          float size) {
    for (size_t at = 0; at < length; at += stride)
        bytes[at] = (uint8_t)(127 + ilogbf(size) + (int)(random_next(&rig->seed) % 2));
}

// Turns random bytes into a plane whose weights are finite and about `size` large.
static void tame(struct rig *rig, struct encoding encoding, enum plane plane, uint8_t *bytes,
                 size_t length, float size) {
    enum float_type type = encoding_native_layout(encoding).float_type;
    size_t block = encoding_row_bytes(encoding, PLANE_DATA, encoding_block(encoding));
    if (encoding_is_float(encoding)) {
        put_floats(rig, bytes, length, block, type, size);
    } else if (gguf_blocks[encoding.kind].typical) {
        size /= gguf_blocks[encoding.kind].typical;
        put_floats(rig, bytes + gguf_blocks[encoding.kind].scale_at, length, block, type, size);
        if (gguf_blocks[encoding.kind].offset_at)
            put_floats(rig, bytes + gguf_blocks[encoding.kind].offset_at, length, block, type,
                       2 * size);
    } else if (encoding.kind == ENCODING_MXFP4) {
        put_exponents(rig, bytes, length, block, size / 3);
    } else if (encoding.kind == ENCODING_IQ1_M) { // the scale's top nibble ends the block
        for (size_t at = block - 1; at < length; at += block)
            bytes[at] = (bytes[at] & 0x8f) | 0x10;
    } else if (encoding.kind == ENCODING_NVFP4 && plane == PLANE_ROW_SCALES) {
        put_floats(rig, bytes, length, sizeof(float), FLOAT_F32, size / 256);
    } else if (encoding.kind == ENCODING_SCALED_NVFP4 && plane == PLANE_ROW_SCALES) {
        put_floats(rig, bytes, length, sizeof(float), FLOAT_F32, 4 * size);
    } else if (plane == PLANE_DATA) {
        for (size_t i = 0; encoding_native_layout(encoding).fp8 && i < length; i++)
            bytes[i] &= encoding.kind == ENCODING_FP8 ? 0xfe : 0xbf;
    } else if (encoding.kind == ENCODING_ZERO_POINT && plane == PLANE_ZERO_POINTS) {
        for (size_t i = 0; i < length; i++)
            bytes[i] &= (1 << encoding.bits) - 1;
    } else if (encoding.bits) {
        put_floats(rig, bytes, length, float_size(type), type,
                   plane == PLANE_SCALES ? size / (float)(1 << encoding.bits) : size / 2);
    } else if (encoding.kind == ENCODING_MLX_NVFP4 || encoding.kind == ENCODING_SCALED_NVFP4) {
        for (size_t i = 0; i < length; i++)
            bytes[i] &= 0x1f;
    } else {
        put_exponents(rig, bytes, length, 1, encoding.kind == ENCODING_MLX_MXFP4 ? size / 3 : size);
    }
}

struct tensor rig_tensor(struct rig *rig, struct encoding encoding, int rows, int columns) {
    struct tensor tensor = {
        .name = "random", .encoding = encoding, .rows = rows, .columns = columns};
    for (int plane = 0; plane < PLANE_COUNT; plane++) {
        size_t length = (size_t)rows * encoding_row_bytes(encoding, plane, columns);
        if (!length)
            continue;
        tensor.planes[plane] = (struct stored_array){&rig->file, rig->bytes.length};
        uint8_t *bytes = buffer_extend(&rig->bytes, length);
        if (!bytes) {
            builder_check(&rig->builder, FAIL_MEMORY(&rig->error));
            break;
        }
        for (size_t i = 0; i < length; i++)
            bytes[i] = (uint8_t)random_next(&rig->seed);
        tame(rig, encoding, plane, bytes, length, 1 / sqrtf((float)columns));
    }
    return tensor;
}

int rig_matrix(struct rig *rig, struct encoding encoding, int rows, int columns) {
    struct tensor tensor = rig_tensor(rig, encoding, rows, columns);
    return builder_matrix(&rig->builder, &tensor);
}

int rig_experts(struct rig *rig, struct encoding inner_encoding, struct encoding down_encoding,
                int count, int width, int inner) {
    int set = builder_expert_set(&rig->builder, count);
    for (int expert = 0; expert < count; expert++) {
        for (int part = 0; part < EXPERT_PART_COUNT; part++) {
            struct tensor tensor = part == EXPERT_DOWN
                                       ? rig_tensor(rig, down_encoding, width, inner)
                                       : rig_tensor(rig, inner_encoding, inner, width);
            builder_expert(&rig->builder, set, expert, part, &tensor);
        }
    }
    return set;
}

int rig_vector(struct rig *rig, int length, float centre, float spread) {
    float *values = malloc((size_t)length * sizeof *values);
    if (!values) {
        builder_check(&rig->builder, FAIL_MEMORY(&rig->error));
        return NONE;
    }
    for (int i = 0; i < length; i++)
        values[i] = uniform(rig, centre, spread);
    int constant = builder_constant(&rig->builder, values, length);
    free(values);
    return constant;
}

int rig_rope(struct rig *rig, int pairs, float magnitude) {
    float frequencies[256];
    assert(pairs <= (int)COUNT_OF(frequencies));
    for (int i = 0; i < pairs; i++)
        frequencies[i] = powf(10000, -(float)i / (float)pairs);
    return builder_rope(&rig->builder, (struct rope){.pairs = pairs, .magnitude = magnitude},
                        frequencies);
}

int rig_input(struct rig *rig, enum row_set set, int width) {
    return builder_lookup(&rig->builder, set, &(struct tensor){0}, 0, width, 1);
}

int rig_op(struct rig *rig, struct op op) {
    return builder_op(&rig->builder, op);
}

int rig_export(struct rig *rig, int value) {
    return builder_export(&rig->builder, value);
}

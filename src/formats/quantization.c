#include "formats/quantization.h"

#include "base/numbers.h"
#include "tensor/gather.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum role {
    ROLE_SCALES,
    ROLE_BIASES,
    ROLE_ZERO_POINTS,
    ROLE_GLOBAL_SCALE,
    ROLE_COLUMN_GROUPS,
    // The matrix's shape again, or scales for rounding activations, which Quern keeps more exact.
    ROLE_SPARE,
    ROLE_COUNT,
};

// The companion of "X.weight" is "X" and an ending. A stack of experts "X" may lack the ".weight",
// and then so do its companions' endings.
static const struct companion {
    const char *ending;
    enum role role;
    enum row_scale row_scale;
} companions[] = {
    {".scales", .role = ROLE_SCALES},
    {".weight_scale", .role = ROLE_SCALES},
    {".weight_scale_inv", .role = ROLE_SCALES}, // a factor too, in spite of its name
    {".biases", .role = ROLE_BIASES},
    {".qzeros", .role = ROLE_ZERO_POINTS},
    {".weight_zero_point", .role = ROLE_ZERO_POINTS},
    {".scale", ROLE_GLOBAL_SCALE, ROW_SCALE_FACTOR},                // GGUF
    {".weight_scale_2", ROLE_GLOBAL_SCALE, ROW_SCALE_FACTOR},       // ModelOpt
    {".weight_global_scale", ROLE_GLOBAL_SCALE, ROW_SCALE_DIVISOR}, // compressed-tensors
    {".global_scale", ROLE_GLOBAL_SCALE, ROW_SCALE_PEAK},           // MLX
    {".g_idx", .role = ROLE_COLUMN_GROUPS},
    {".weight_g_idx", .role = ROLE_COLUMN_GROUPS},
    {".weight_shape", .role = ROLE_SPARE},
    {".input_scale", .role = ROLE_SPARE},
    {".input_scale_ub", .role = ROLE_SPARE},
    {".input_zero_point", .role = ROLE_SPARE},
    {".input_global_scale", .role = ROLE_SPARE},
    {".activation_scale", .role = ROLE_SPARE},
    {".output_scale", .role = ROLE_SPARE},
    {"_activation_scale", .role = ROLE_SPARE},
};

enum { KEY_LIMIT = 256 };

static const char *stack_ending(const char *ending) {
    const char *rest = name_after(ending, ".weight");
    return rest ? rest : ending;
}

static const struct entry *find_joined(const struct catalog *catalog, const char *key, size_t stem,
                                       const char *ending) {
    char joined[KEY_LIMIT];
    int length = snprintf(joined, sizeof joined, "%.*s%s", (int)stem, key, ending);
    return length < KEY_LIMIT ? catalog_find(catalog, joined) : NULL;
}

static const struct entry *find_companion(const struct catalog *catalog, const struct entry *codes,
                                          const char *ending) {
    size_t stem = name_stem(codes->key, ".weight");
    return stem ? find_joined(catalog, codes->key, stem, ending)
                : find_joined(catalog, codes->key, strlen(codes->key), stack_ending(ending));
}

static bool is_type(const struct entry *entry, const char *type) {
    return !strcmp(entry->type, type);
}

bool quantization_applies(const struct catalog *catalog, const struct entry *codes) {
    if (codes->decodable)
        return codes->kind == ENCODING_NVFP4;
    for (size_t i = 0; companions[i].role == ROLE_SCALES; i++)
        if (find_companion(catalog, codes, companions[i].ending))
            return true;
    return is_type(codes, "F8_E4M3");
}

const struct entry *quantization_owner(const struct catalog *catalog, const struct entry *entry) {
    for (size_t i = 0; entry->key && i < 2 * COUNT_OF(companions); i++) {
        const char *ending = companions[i / 2].ending;
        size_t stem = name_stem(entry->key, i % 2 ? stack_ending(ending) : ending);
        const struct entry *codes =
            stem ? find_joined(catalog, entry->key, stem, i % 2 ? "" : ".weight") : NULL;
        if (codes && find_companion(catalog, codes, ending) == entry &&
            (companions[i / 2].role == ROLE_SPARE || quantization_applies(catalog, codes)))
            return codes;
    }
    return entry;
}

struct parts {
    const struct quantization *config;
    bool is_gguf;
    const struct entry *codes;
    const struct entry *roles[ROLE_COUNT]; // each is taken out once it is used
    struct tensor *tensor;
    struct error *error;
};

static enum status refuse_shape(const struct parts *parts, const struct entry *entry) {
    return entry_refuse_shape(entry, parts->tensor->rows, parts->tensor->columns, parts->error);
}

static enum status refuse_type(const struct parts *parts, const struct entry *entry) {
    return FAIL(parts->error, STATUS_UNSUPPORTED,
                "%s: tensor %.200s has type %.40s, which is not supported in a quantised matrix of "
                "this kind",
                entry->file->path, entry->name, entry->type);
}

static struct stored_array array_of(const struct entry *entry) {
    return (struct stored_array){entry->file, entry->offset};
}

// Checks a companion's type, if one is given, and its shape, and makes it a plane.
static enum status take(struct parts *parts, enum role role, enum plane plane, const char *type,
                        uint64_t rows, uint64_t columns) {
    const struct entry *entry = parts->roles[role];
    if (type && !is_type(entry, type))
        return refuse_type(parts, entry);
    uint64_t count;
    bool is_list = columns == 1 && entry_elements(entry, &count) && count == rows;
    if (!is_list && !entry_has_shape(entry, rows, columns))
        return refuse_shape(parts, entry);
    parts->tensor->planes[plane] = array_of(entry);
    parts->roles[role] = NULL;
    return STATUS_OK;
}

static bool holds_floats(const struct entry *entry) {
    return entry->decodable && encoding_is_float((struct encoding){.kind = entry->kind});
}

static enum float_type float_type_of(const struct entry *entry) {
    return encoding_layout((struct encoding){.kind = entry->kind}).float_type;
}

static bool holds_exponents(const struct entry *entry) {
    return is_type(entry, "U8") || is_type(entry, "F8_E8M0");
}

static uint64_t matrix_count(const struct tensor *tensor) {
    return (uint64_t)(tensor->rows / tensor->gathering.matrix_rows);
}

// ---- MLX's affine codes, and 4-bit and 8-bit floats with a byte for each scale

static enum status take_global_scale(struct parts *parts) {
    struct gathering *gathering = &parts->tensor->gathering;
    const struct entry *scale = parts->roles[ROLE_GLOBAL_SCALE];
    gathering->arrangement = ARRANGEMENT_ROWS;
    if (!scale)
        return STATUS_OK;
    if (!holds_floats(scale))
        return refuse_type(parts, scale);
    gathering->row_scale_type = float_type_of(scale);
    if (scale->bytes == float_size(gathering->row_scale_type))
        gathering->matrix_rows = parts->tensor->rows;
    return take(parts, ROLE_GLOBAL_SCALE, PLANE_ROW_SCALES, NULL, matrix_count(parts->tensor), 1);
}

static bool infer_encoding(const struct parts *parts, uint64_t bits, uint64_t group,
                           struct encoding *encoding) {
    const struct entry *scales = parts->roles[ROLE_SCALES], *biases = parts->roles[ROLE_BIASES];
    if (biases) {
        *encoding = (struct encoding){ENCODING_MLX_AFFINE, (int)MIN(bits, 64), (int)group,
                                      .scale_type = float_type_of(scales)};
        return holds_floats(scales) && is_type(biases, scales->type) &&
               encoding_affine_is_valid(encoding->bits, encoding->group);
    }
    if (bits == 4 && group == 16) {
        encoding->kind =
            parts->roles[ROLE_GLOBAL_SCALE] ? ENCODING_SCALED_NVFP4 : ENCODING_MLX_NVFP4;
        return is_type(scales, "U8") || is_type(scales, "F8_E4M3");
    }
    encoding->kind = bits == 8 ? ENCODING_MLX_MXFP8 : ENCODING_MLX_MXFP4;
    return holds_exponents(scales) && group == 32 &&
           (bits == 4 || (bits == 8 && !is_type(parts->codes, "U8")));
}

static enum status describe_planes(struct parts *parts) {
    struct tensor *tensor = parts->tensor;
    const struct entry *codes = parts->codes, *scales = parts->roles[ROLE_SCALES];
    const struct entry *biases = parts->roles[ROLE_BIASES];
    uint64_t rows = (uint64_t)tensor->rows, columns = (uint64_t)tensor->columns;
    uint64_t groups = entry_columns(scales), bytes = codes->bytes / rows;
    if (!entry_has_shape(codes, rows, entry_columns(codes)) || columns % 32 ||
        bytes % (columns / 8))
        return refuse_shape(parts, codes);
    if (!groups || columns % groups)
        return refuse_shape(parts, scales);
    uint64_t bits = bytes / (columns / 8), group = columns / groups;
    if (!infer_encoding(parts, bits, group, &tensor->encoding))
        return FAIL(parts->error, STATUS_UNSUPPORTED,
                    "%s: tensor %.200s has %" PRIu64 "-bit codes in %s, groups of %" PRIu64
                    ", %.40s scales and %.40s biases, which is none of MLX's affine, mxfp4, nvfp4 "
                    "and mxfp8",
                    codes->file->path, codes->name, bits, codes->type, group, scales->type,
                    biases ? biases->type : "no");
    TRY(take(parts, ROLE_SCALES, PLANE_SCALES, NULL, rows, groups));
    if (biases)
        return take(parts, ROLE_BIASES, PLANE_BIASES, NULL, rows, groups);
    return tensor->encoding.kind == ENCODING_SCALED_NVFP4 ? take_global_scale(parts) : STATUS_OK;
}

// ---- FP8 and integers, with a scale for a tensor, a row, a group or a block

// How many of `length` rows or columns share each of `count` scales; 0 if no size fits. The last
// block may be short, and only the config then tells the size.
static int block_size(const int *declared, int length, uint64_t count) {
    for (int i = 0; count > 1 && i < BLOCK_SIZE_LIMIT && declared[i]; i++)
        if (DIVIDE_UP((uint64_t)length, (uint64_t)declared[i]) == count)
            return declared[i];
    return count && (uint64_t)length % count == 0 ? (int)((uint64_t)length / count) : 0;
}

// Chooses the encoding's group, for scales that are stored as `rows` by `groups` for each matrix.
static enum status size_blocks(struct parts *parts, const struct entry *scales, uint64_t rows,
                               uint64_t groups) {
    struct tensor *tensor = parts->tensor;
    struct gathering *gathering = &tensor->gathering;
    gathering->block_rows = block_size(parts->config->block_rows, gathering->matrix_rows, rows);
    gathering->block_columns = block_size(parts->config->block_columns, tensor->columns, groups);
    if (!gathering->block_rows || !gathering->block_columns)
        return refuse_shape(parts, scales);
    int both = tensor->columns | gathering->block_columns;
    tensor->encoding.group = MIN(both & -both, 128);
    if (tensor->encoding.group < 32)
        return FAIL(parts->error, STATUS_UNSUPPORTED,
                    "%s: tensor %.200s has %d columns in groups of %d, but both must be multiples "
                    "of 32",
                    parts->codes->file->path, tensor->name, tensor->columns,
                    gathering->block_columns);
    gathering->exponent_scales = holds_exponents(scales) && !gathering_is_transposed(gathering);
    tensor->encoding.scale_type = gathering->exponent_scales ? FLOAT_BF16 : float_type_of(scales);
    return gathering->exponent_scales || holds_floats(scales) ? STATUS_OK
                                                              : refuse_type(parts, scales);
}

// Scales [matrices][rows of blocks][groups], in which a dimension of 1 may be left out or added.
static enum status take_scale_grid(struct parts *parts, enum role role, uint64_t *groups) {
    struct tensor *tensor = parts->tensor;
    struct entry scales = *parts->roles[role];
    if (scales.rank == 4 && scales.shape[3] == 1) // ModelOpt's [rows][1][groups][1]
        scales.rank = 3;
    uint64_t count = 0;
    entry_elements(&scales, &count);
    if (count == 1)
        tensor->gathering.matrix_rows = tensor->rows;
    *groups = scales.rank >= parts->codes->rank ? entry_columns(&scales) : 1;
    if (!count || count / *groups % matrix_count(tensor))
        return refuse_shape(parts, &scales);
    tensor->planes[PLANE_SCALES] = array_of(&scales);
    parts->roles[role] = NULL;
    return size_blocks(parts, &scales, count / *groups / matrix_count(tensor), *groups);
}

static enum status describe_fp8(struct parts *parts) {
    struct tensor *tensor = parts->tensor;
    tensor->encoding = (struct encoding){ENCODING_FP8, .bits = 8};
    tensor->gathering.arrangement = ARRANGEMENT_ROWS;
    enum role role = parts->roles[ROLE_SCALES] ? ROLE_SCALES : ROLE_GLOBAL_SCALE;
    if (parts->roles[role] && tensor->gathering.row_scale == ROW_SCALE_FACTOR)
        return take_scale_grid(parts, role, &(uint64_t){0});
    // GGUF may leave the scale out. In safetensors it would be missing by accident.
    if (!parts->is_gguf)
        return FAIL(parts->error, STATUS_FORMAT, "%s: FP8 tensor %.200s lacks its scales",
                    parts->codes->file->path, tensor->name);
    return size_blocks(
        parts, &(struct entry){.type = "F32", .decodable = true, .file = parts->codes->file}, 1, 1);
}

static enum status check_bits(const struct parts *parts, uint64_t bytes, bool only_four) {
    struct tensor *tensor = parts->tensor;
    uint64_t weights = (uint64_t)tensor->rows * (uint64_t)tensor->columns;
    if (tensor->columns % 32 || bytes % (weights / 8))
        return refuse_shape(parts, parts->codes);
    int bits = tensor->encoding.bits = (int)MIN(bytes / (weights / 8), 64);
    if (only_four ? bits == 4 : encoding_affine_is_valid(bits, 32))
        return STATUS_OK;
    return FAIL(parts->error, STATUS_UNSUPPORTED,
                "%s: tensor %.200s has %d-bit codes, which are not supported",
                parts->codes->file->path, tensor->name, bits);
}

// Without act-order, a checkpoint may still list each column's group.
static enum status take_column_groups(struct parts *parts) {
    struct tensor *tensor = parts->tensor;
    const struct entry *groups = parts->roles[ROLE_COLUMN_GROUPS];
    if (!groups)
        return STATUS_OK;
    if (!is_type(groups, "I32"))
        return refuse_type(parts, groups);
    if (!entry_has_shape(groups, 1, (uint64_t)tensor->columns))
        return refuse_shape(parts, groups);
    parts->roles[ROLE_COLUMN_GROUPS] = NULL;
    tensor->gathering.column_groups = array_of(groups);
    int32_t *order = calloc((size_t)tensor->columns, sizeof *order);
    if (!order)
        return FAIL_MEMORY(parts->error);
    enum status status = gather_column_order(tensor, order, parts->error);
    int in_place = 0;
    while (in_place < tensor->columns && order[in_place] == in_place)
        in_place++;
    if (in_place == tensor->columns)
        tensor->gathering.column_groups.file = NULL;
    free(order);
    return status;
}

// compressed-tensors: a signed byte for each code, or a bit stream in words.
static enum status describe_integers(struct parts *parts) {
    struct tensor *tensor = parts->tensor;
    struct gathering *gathering = &tensor->gathering;
    bool packed = is_type(parts->codes, "I32");
    uint64_t rows = (uint64_t)tensor->rows, groups;
    gathering->arrangement = packed ? ARRANGEMENT_PACKED : ARRANGEMENT_BYTES;
    if (!entry_has_shape(parts->codes, rows,
                         packed ? entry_columns(parts->codes) : (uint64_t)tensor->columns))
        return refuse_shape(parts, parts->codes);
    TRY(check_bits(parts, parts->codes->bytes, false));
    TRY(take_scale_grid(parts, ROLE_SCALES, &groups));
    uint64_t bits = (uint64_t)tensor->encoding.bits;
    const struct entry *zeros = parts->roles[ROLE_ZERO_POINTS];
    tensor->encoding.kind = zeros || bits % 4 ? ENCODING_ZERO_POINT : ENCODING_SYMMETRIC;
    // Words of zero points run along the rows, so each matrix of a stack must fill its last.
    if (zeros && packed &&
        (gathering->block_rows > 1 || (matrix_count(tensor) > 1 && gathering->matrix_rows % 32)))
        return refuse_shape(parts, zeros);
    uint64_t lines = packed ? DIVIDE_UP(rows * bits, 32)
                            : matrix_count(tensor) * DIVIDE_UP((uint64_t)gathering->matrix_rows,
                                                               (uint64_t)gathering->block_rows);
    if (zeros)
        TRY(take(parts, ROLE_ZERO_POINTS, PLANE_ZERO_POINTS, parts->codes->type, lines, groups));
    return take_column_groups(parts);
}

// GPTQ and AWQ.
static enum status describe_transposed(struct parts *parts) {
    struct tensor *tensor = parts->tensor;
    const struct entry *codes = parts->codes, *scales = parts->roles[ROLE_SCALES];
    bool awq = parts->config->is_awq;
    if (!awq && !parts->config->is_gptq)
        return FAIL(parts->error, STATUS_FORMAT,
                    "%s: tensor %.200s is GPTQ's or AWQ's, but config.json has no such "
                    "quantization_config",
                    codes->file->path, codes->name);
    uint64_t rows = (uint64_t)tensor->rows, columns = (uint64_t)tensor->columns;
    tensor->encoding.kind = ENCODING_ZERO_POINT;
    tensor->gathering.arrangement = awq ? ARRANGEMENT_AWQ : ARRANGEMENT_GPTQ;
    tensor->gathering.zeros_less_one = parts->config->zeros_less_one;
    if (codes->rank != 2 || codes->shape[!awq] != (awq ? columns : rows))
        return refuse_shape(parts, codes);
    TRY(check_bits(parts, codes->bytes, awq));
    uint64_t row_bits = rows * (uint64_t)tensor->encoding.bits, groups = scales->shape[0];
    if (row_bits % 32 || scales->rank != 2)
        return refuse_shape(parts, scales);
    if (!parts->roles[ROLE_ZERO_POINTS])
        return FAIL(parts->error, STATUS_FORMAT, "%s: tensor %.200s lacks its qzeros",
                    codes->file->path, codes->name);
    TRY(take(parts, ROLE_SCALES, PLANE_SCALES, NULL, groups, rows));
    TRY(size_blocks(parts, scales, rows, groups));
    tensor->gathering.block_rows = 1;
    TRY(take(parts, ROLE_ZERO_POINTS, PLANE_ZERO_POINTS, "I32", groups, row_bits / 32));
    return take_column_groups(parts);
}

static enum status describe(struct parts *parts) {
    const struct entry *codes = parts->codes, *scales = parts->roles[ROLE_SCALES];
    uint64_t rows = (uint64_t)parts->tensor->rows, columns = (uint64_t)parts->tensor->columns;
    if (codes->decodable || is_type(codes, "F8_E4M3")) {
        if (!entry_has_shape(codes, rows, columns))
            return refuse_shape(parts, codes);
        if (codes->decodable)
            return take_global_scale(parts);
        bool microscaled =
            scales && holds_exponents(scales) && entry_has_shape(scales, rows, columns / 32);
        return microscaled ? describe_planes(parts) : describe_fp8(parts);
    }
    if (!scales)
        return refuse_type(parts, codes);
    if (is_type(codes, "U32") || is_type(codes, "U8"))
        return describe_planes(parts);
    if (is_type(codes, "I32") && name_stem(codes->name, ".qweight"))
        return describe_transposed(parts);
    return is_type(codes, "I32") || is_type(codes, "I8") ? describe_integers(parts)
                                                         : refuse_type(parts, codes);
}

static enum status refuse_extra(const struct entry *entry, struct error *error) {
    return FAIL(error, STATUS_UNSUPPORTED,
                "%s: tensor %.200s has no place in the way that its matrix is quantised",
                entry->file->path, entry->name);
}

enum status quantization_describe(const struct catalog *catalog, const struct entry *codes,
                                  struct tensor *tensor, struct error *error) {
    struct parts parts = {&catalog->quantization, catalog->is_gguf, codes, .tensor = tensor,
                          .error = error};
    for (const struct companion *each = companions; each->role != ROLE_SPARE; each++) {
        const struct entry *entry = find_companion(catalog, codes, each->ending);
        if (!entry)
            continue;
        if (parts.roles[each->role])
            return refuse_extra(entry, error);
        parts.roles[each->role] = entry;
        if (each->role == ROLE_GLOBAL_SCALE)
            tensor->gathering.row_scale = each->row_scale;
    }
    uint64_t rows = (uint64_t)tensor->rows;
    bool is_stack = codes->rank == 3 && codes->shape[0] && rows % codes->shape[0] == 0;
    tensor->gathering.matrix_rows = (int)(is_stack ? rows / codes->shape[0] : rows);
    TRY(describe(&parts));
    for (int role = 0; role < ROLE_SPARE; role++)
        if (parts.roles[role])
            return refuse_extra(parts.roles[role], error);
    return STATUS_OK;
}

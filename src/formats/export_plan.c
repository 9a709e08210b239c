// What each tensor becomes: its name, shape and encoding in the new file.
#include "formats/export.h"

#include "base/numbers.h"
#include "formats/quantization.h"

#include <limits.h>
#include <string.h>

enum { COLUMN_LIMIT = 1 << 24 };

// ---- Encodings

// GGUF's types by rising size, for rows of whole superblocks and for other rows. A type with `bits`
// serves for that width and those below it.
struct gguf_choice {
    enum encoding_kind kind;
    int bits;
};

static const struct gguf_choice gguf_choices[2][EXPORT_CHOICE_LIMIT] = {{{ENCODING_Q2_K, 2},
                                                                         {ENCODING_Q3_K, 3},
                                                                         {ENCODING_IQ4_XS, 0},
                                                                         {ENCODING_Q4_K, 4},
                                                                         {ENCODING_Q5_K, 5},
                                                                         {ENCODING_Q6_K, 6},
                                                                         {ENCODING_Q8_0, 8}},
                                                                        {{ENCODING_Q4_0, 0},
                                                                         {ENCODING_IQ4_NL, 4},
                                                                         {ENCODING_Q4_1, 0},
                                                                         {ENCODING_Q5_0, 5},
                                                                         {ENCODING_Q5_1, 0},
                                                                         {ENCODING_Q8_0, 8}}};

// A matrix that no block or group divides stays float. As in mlx-lm, scales keep the weights' type.
struct encoding export_encoding(const struct export_plan *plan, const struct tensor *matrix,
                                int bits) {
    if (matrix->columns % 32)
        return matrix->encoding;
    if (plan->options->is_gguf) {
        const struct gguf_choice *choice = gguf_choices[matrix->columns % SUPERBLOCK != 0];
        while (choice->bits < bits)
            choice++;
        return (struct encoding){.kind = choice->kind};
    }
    int group = plan->options->group;
    while (matrix->columns % group)
        group /= 2;
    return (struct encoding){ENCODING_MLX_AFFINE, bits, group,
                             .scale_type = encoding_layout(matrix->encoding).float_type};
}

int export_choices(const struct export_plan *plan, const struct export_item *item,
                   struct encoding choices[EXPORT_CHOICE_LIMIT]) {
    int count = 0;
    if (item->action != EXPORT_MATRIX || item->keeps_width || encoding_is_float(item->target))
        return 0;
    if (plan->options->is_gguf) {
        const struct gguf_choice *choice = gguf_choices[item->parts->columns % SUPERBLOCK != 0];
        for (; choice->kind; choice++)
            choices[count++] = (struct encoding){.kind = choice->kind};
        return count;
    }
    for (int bits = 2; bits <= 8; bits++)
        if (encoding_affine_is_valid(bits, item->target.group))
            choices[count++] = export_encoding(plan, item->parts, bits);
    return count;
}

// ---- Items

static enum status add_item(struct export_plan *plan, const struct export_item *item,
                            struct error *error) {
    if (!item->name)
        return FAIL_MEMORY(error);
    buffer_append(&plan->list, item, sizeof *item);
    plan->items = (struct export_item *)plan->list.data;
    plan->count = plan->list.length / sizeof *item;
    plan->source_bytes += item->source.bytes;
    return buffer_check(&plan->list, error);
}

// An entry of floats as one part, with a row for each index of its first dimension. The target is
// the entry's own type. The name is NULL if memory ran out.
static struct export_item rows_item(struct export_plan *plan, enum export_action action,
                                    const struct entry *entry, const char *name) {
    struct encoding encoding = {.kind = entry->kind};
    struct tensor *part = arena_alloc(&plan->arena, 1, sizeof *part);
    if (part)
        *part = (struct tensor){
            entry->name, encoding, (int)entry->shape[0],
            (int)(entry->bytes / entry->shape[0] / encoding_row_bytes(encoding, PLANE_DATA, 1)),
            .planes = {{entry->file, entry->offset}}};
    return (struct export_item){action, part ? name : NULL, *entry, part, 1, .target = encoding};
}

static enum status add_matrix(struct export_plan *plan, struct export_item item, int bits,
                              struct error *error) {
    if (item.name)
        item.target = export_encoding(plan, item.parts, bits ? bits : plan->options->bits);
    return add_item(plan, &item, error);
}

static struct export_item stack_item(enum export_action action, const struct tensor *matrices,
                                     int count, const char *name) {
    const struct tensor *first = &matrices[0];
    return (struct export_item){.action = action,
                                .name = name,
                                .source = {.name = first->name,
                                           .type = encoding_name(first->encoding),
                                           .kind = first->encoding.kind,
                                           .rank = 3,
                                           .shape = {count, first->rows, first->columns},
                                           .file = first->planes[PLANE_DATA].file,
                                           .bytes = tensor_bytes(first, count * first->rows)},
                                .parts = matrices,
                                .part_count = count,
                                .target = first->encoding};
}

enum status export_add_stack(struct export_plan *plan, const struct tensor *matrices, int count,
                             const char *name, struct error *error) {
    struct export_item item = stack_item(EXPORT_MATRIX, matrices, count, name);
    if (encoding_is_float(matrices->encoding))
        return add_matrix(plan, item, 0, error);
    if (!plan->options->is_gguf || matrices->encoding.kind != ENCODING_MLX_MXFP4)
        return FAIL(error, STATUS_UNSUPPORTED, "%s is quantised already, and runs as it is",
                    plan->source->path);
    item.action = EXPORT_REPACK;
    item.target = (struct encoding){.kind = ENCODING_MXFP4};
    return add_item(plan, &item, error);
}

enum status export_add_vectors(struct export_plan *plan, const struct tensor *vectors, int count,
                               const char *name, struct error *error) {
    struct export_item item = stack_item(EXPORT_VECTORS, vectors, count, name);
    item.source.shape[--item.source.rank - 1] = (uint64_t)vectors->columns;
    if (plan->options->is_gguf)
        item.target = (struct encoding){.kind = ENCODING_F32};
    return add_item(plan, &item, error);
}

static bool has_rows(const struct entry *entry) {
    return entry->decodable && entry->rank >= 1 && entry->bytes && entry->shape[0] <= INT_MAX &&
           entry->bytes / entry->shape[0] <= COLUMN_LIMIT;
}

enum status export_add_copy(struct export_plan *plan, const struct entry *entry, const char *name,
                            struct error *error) {
    struct export_item item = {.action = EXPORT_COPY, .name = name, .source = *entry};
    // PyTorch keeps a convolution's input channels second, and MLX last.
    bool convolves = entry->rank == 4 || (entry->rank == 3 && strstr(entry->name, "conv"));
    if (convolves && has_rows(entry) && !plan->source->is_mlx) {
        item = rows_item(plan, EXPORT_MOVE_CHANNELS, entry, name);
        for (int i = 1; i < entry->rank; i++)
            item.source.shape[i] = entry->shape[i + 1 < entry->rank ? i + 1 : 1];
    }
    return add_item(plan, &item, error);
}

enum status export_add_plus_one(struct export_plan *plan, const struct entry *entry,
                                const char *name, struct error *error) {
    if (!has_rows(entry) || entry->rank != 1)
        return FAIL(error, STATUS_FORMAT, "%s: tensor %.200s is not a vector of floats",
                    entry->file->path, entry->name);
    struct export_item item = rows_item(plan, EXPORT_ADD_ONE, entry, name);
    return add_item(plan, &item, error);
}

enum status export_add(struct export_plan *plan, const struct entry *entry, const char *name,
                       int bits, struct error *error) {
    size_t stem = name ? name_stem(name, ".weight") : 0;
    if (!stem || entry->rank != 2 || !has_rows(entry))
        return export_add_copy(plan, entry, name, error);
    struct export_item item =
        rows_item(plan, EXPORT_MATRIX, entry, arena_copy(&plan->arena, name, stem));
    item.keeps_width = bits;
    return add_matrix(plan, item, bits, error);
}

enum status export_add_to_gguf(struct export_plan *plan, const struct entry *entry,
                               const char *name, struct export_form form, struct error *error) {
    bool has_taps = entry->rank == 3 && (entry->shape[1] == 1 || entry->shape[2] == 1);
    if (!has_rows(entry) || (entry->rank > 2 && !has_taps))
        return FAIL(error, STATUS_FORMAT, "%s: tensor %.200s is not a matrix or vector of floats",
                    entry->file->path, entry->name);
    if (form.order.rows && entry->shape[0] != (uint64_t)form.order.row_count)
        return FAIL(error, STATUS_FORMAT, "%s: the first dimension of tensor %.200s must be %d",
                    entry->file->path, entry->name, form.order.row_count);
    bool is_vector = entry->rank == 1;
    bool exact = is_vector || has_taps || entry->shape[0] == 1 || form.bits == 32;
    enum export_action action = !exact              ? EXPORT_MATRIX
                                : form.plus_one     ? EXPORT_ADD_ONE
                                : form.negative_exp ? EXPORT_NEGATIVE_EXP
                                                    : EXPORT_VECTORS;
    struct export_item item = rows_item(plan, action, entry, name);
    item.order = form.order;
    item.keeps_width = form.keeps_width;
    item.target = (struct encoding){.kind = ENCODING_F32};
    uint64_t *shape = item.source.shape;
    if (has_taps || (is_vector && form.rows)) {
        item.source.rank = 2;
        shape[1] = has_taps ? shape[1] * shape[2] : shape[0] / (uint64_t)form.rows;
        shape[0] = has_taps ? shape[0] : (uint64_t)form.rows;
    }
    return exact ? add_item(plan, &item, error) : add_matrix(plan, item, form.bits, error);
}

enum status export_add_joined(struct export_plan *plan, const struct tensor *matrices, int count,
                              const char *name, struct export_form form, struct error *error) {
    struct tensor *parts = arena_alloc(&plan->arena, (size_t)count, sizeof *parts);
    if (!parts)
        return FAIL_MEMORY(error);
    uint64_t rows = 0;
    for (int i = 0; i < count; i++) {
        parts[i] = matrices[i];
        rows += (uint64_t)parts[i].rows;
        if (!encoding_is_float(parts[i].encoding) ||
            !encoding_equal(parts[i].encoding, parts->encoding))
            return FAIL(error, STATUS_UNSUPPORTED, "%s: tensor %.200s must be floats of one type",
                        plan->source->path, parts[i].name);
    }
    for (int i = 0; i < count; i++) {
        struct export_item item = stack_item(EXPORT_MATRIX, &parts[i], 1, name);
        item.source.rank = 2;
        item.source.shape[0] = rows;
        item.source.shape[1] = (uint64_t)parts->columns;
        item.continues = i > 0;
        item.keeps_width = form.keeps_width;
        TRY(add_matrix(plan, item, form.bits, error));
    }
    return STATUS_OK;
}

enum status export_add_floats(struct export_plan *plan, const float *values, int count,
                              const char *name, struct error *error) {
    struct entry shape = {.rank = 1, .shape = {count}, .bytes = sizeof *values * (size_t)count};
    return add_item(plan, &(struct export_item){EXPORT_GIVEN, name, shape, .given = values}, error);
}

// ---- The plan

static enum status refuse_quantised(const struct catalog *catalog, struct error *error) {
    bool quantised = false;
    for (size_t i = 0; i < catalog->count; i++)
        quantised |= catalog->entries[i].key && quantization_applies(catalog, &catalog->entries[i]);
    if (quantised || catalog->is_gguf)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s is %s; quantise the model's original safetensors instead", catalog->path,
                    quantised ? "quantised already" : "a GGUF file");
    return STATUS_OK;
}

enum status export_start(struct export_plan *plan, const struct catalog *source,
                         const struct export_options *options, struct error *error) {
    *plan = (struct export_plan){.source = source, .options = options};
    TRY(refuse_quantised(source, error));
    const char *path = arena_format(&plan->arena, "%s/config.json", source->path);
    if (!path)
        return FAIL_MEMORY(error);
    return json_read_file(path, CONFIG_BYTES_LIMIT, &plan->config, error);
}

void export_free(struct export_plan *plan) {
    json_object_put(plan->config);
    buffer_free(&plan->keys.bytes);
    buffer_free(&plan->head);
    buffer_free(&plan->list);
    arena_free(&plan->arena);
}

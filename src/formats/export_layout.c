// Where each byte of the new file goes, and the head that says so.
#include "formats/export.h"

#include "base/numbers.h"

#include <string.h>

enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32 };

static bool is_quantised(const struct export_item *item) {
    return item->action == EXPORT_MATRIX && !encoding_is_float(item->target);
}

static uint64_t plane_bytes(const struct export_item *item, struct encoding encoding, int plane) {
    if (!item->parts)
        return plane == PLANE_DATA ? item->source.bytes : 0;
    return (uint64_t)item->part_count * (uint64_t)item->parts->rows *
           encoding_row_bytes(encoding, plane, item->parts->columns);
}

uint64_t export_item_bytes(const struct export_plan *plan, const struct export_item *item,
                           struct encoding encoding) {
    uint64_t bytes = 0;
    for (int plane = 0; plane < PLANE_COUNT; plane++)
        bytes += plane_bytes(item, encoding, plane);
    return plan->options->is_gguf ? ROUND_UP(bytes, GGUF_ALIGNMENT) : bytes;
}

// ---- Safetensors

static json_object *list_of(const uint64_t *numbers, int count) {
    json_object *list = json_object_new_array();
    for (int i = 0; list && i < count; i++) {
        json_object *number = json_object_new_int64((int64_t)numbers[i]);
        if (!number || json_object_array_add(list, number)) {
            json_object_put(number);
            json_object_put(list);
            return NULL;
        }
    }
    return list;
}

// Gives one plane of an item the next bytes of the file.
static enum status place(struct export_plan *plan, json_object *header, struct export_item *item,
                         int plane, struct error *error) {
    static const char *const endings[PLANE_COUNT] = {"weight", "scales", "biases"};
    struct entry entry = item->source;
    const char *name = item->action == EXPORT_MATRIX
                           ? arena_format(&plan->arena, "%s.%s", item->name, endings[plane])
                           : item->name;
    if (is_quantised(item)) {
        int columns = item->parts->columns;
        entry.shape[entry.rank - 1] =
            (uint64_t)(plane ? columns / item->target.group : columns / 32 * item->target.bits);
        entry.type = plane == PLANE_DATA ? "U32" : entry.type;
    }
    uint64_t range[2] = {item->offsets[plane] = plan->data_bytes};
    if (!checked_add(range[0], plane_bytes(item, item->target, plane), &range[1]) ||
        (name && json_member(header, name)))
        return FAIL(error, STATUS_FORMAT, "%s: tensor %.200s collides with another",
                    entry.file->path, entry.name);
    plan->data_bytes = range[1];
    json_object *description = name ? json_object_new_object() : NULL;
    bool done = fields_set(header, name, description) &&
                fields_set(description, "dtype", json_object_new_string(entry.type)) &&
                fields_set(description, "shape", list_of(entry.shape, entry.rank)) &&
                fields_set(description, "data_offsets", list_of(range, 2));
    return done ? STATUS_OK : FAIL_MEMORY(error);
}

static bool describe_affine(json_object *object, int bits, int group) {
    return fields_set(object, "group_size", json_object_new_int(group)) &&
           fields_set(object, "bits", json_object_new_int(bits)) &&
           fields_set(object, "mode", json_object_new_string("affine"));
}

// The config names each module that differs from the options.
static bool describe_quantization(struct export_plan *plan) {
    const struct export_options *options = plan->options;
    json_object *all = json_object_new_object();
    bool done = fields_set(plan->config, "quantization", all) &&
                fields_set(plan->config, "quantization_config", json_object_get(all)) &&
                describe_affine(all, options->bits, options->group);
    for (const struct export_item *item = plan->items; done && item < plan->items + plan->count;
         item++) {
        struct encoding target = item->target;
        if (!is_quantised(item) || (target.bits == options->bits && target.group == options->group))
            continue;
        json_object *own = json_object_new_object();
        done = fields_set(all, item->name, own) && describe_affine(own, target.bits, target.group);
    }
    return done;
}

static enum status lay_out_safetensors(struct export_plan *plan, json_object *header,
                                       struct error *error) {
    if (!fields_set(header, "__metadata__", json_tokener_parse("{\"format\": \"mlx\"}")) ||
        !describe_quantization(plan))
        return FAIL_MEMORY(error);
    for (struct export_item *item = plan->items; item < plan->items + plan->count; item++)
        for (int plane = 0; plane < (is_quantised(item) ? PLANE_COUNT : 1); plane++)
            TRY(place(plan, header, item, plane, error));
    size_t length;
    const char *text = json_object_to_json_string_length(header, JSON_C_TO_STRING_PLAIN, &length);
    if (!text)
        return FAIL_MEMORY(error);
    uint64_t padded = ROUND_UP(length, 8);
    buffer_append(&plan->head, &padded, sizeof padded);
    buffer_append(&plan->head, text, length);
    buffer_append(&plan->head, "       ", padded - length);
    return STATUS_OK;
}

// ---- GGUF

// llama.cpp's number for the type that holds the most weights. It is only shown to users.
static int gguf_file_type(const struct export_plan *plan) {
    static const int numbers[ENCODING_KIND_COUNT] = {
        [ENCODING_F16] = 1,   [ENCODING_Q4_0] = 2,    [ENCODING_Q4_1] = 3,  [ENCODING_Q8_0] = 7,
        [ENCODING_Q5_0] = 8,  [ENCODING_Q5_1] = 9,    [ENCODING_Q2_K] = 10, [ENCODING_Q3_K] = 12,
        [ENCODING_Q4_K] = 15, [ENCODING_Q5_K] = 17,   [ENCODING_Q6_K] = 18, [ENCODING_IQ4_NL] = 25,
        [ENCODING_BF16] = 32, [ENCODING_IQ4_XS] = 30, [ENCODING_MXFP4] = 38};
    uint64_t shares[ENCODING_KIND_COUNT] = {0};
    enum encoding_kind most = ENCODING_F32;
    for (const struct export_item *item = plan->items; item < plan->items + plan->count; item++)
        if ((shares[item->target.kind] += item->source.bytes) > shares[most])
            most = item->target.kind;
    return numbers[most];
}

static void describe_in_gguf(struct buffer *head, const struct export_item *item, uint64_t offset) {
    gguf_append_string(head, item->name, strlen(item->name));
    buffer_append(head, &(uint32_t){(uint32_t)item->source.rank}, sizeof(uint32_t));
    for (int i = item->source.rank; i-- > 0;) // innermost first
        buffer_append(head, &item->source.shape[i], sizeof(uint64_t));
    buffer_append(head, &(uint32_t){catalog_gguf_type(item->target.kind)}, sizeof(uint32_t));
    buffer_append(head, &offset, sizeof offset);
}

static enum status lay_out_gguf(struct export_plan *plan, struct error *error) {
    struct buffer *head = &plan->head;
    struct gguf_keys own = {0};
    TRY(buffer_check(&plan->keys.bytes, error));
    gguf_put_integer(&own, "general.file_type", gguf_file_type(plan));
    gguf_put_integer(&own, "general.quantization_version", 2);
    size_t tensors = 0;
    for (size_t i = 0; i < plan->count; i++)
        tensors += !plan->items[i].continues;
    buffer_append(head, "GGUF", 4);
    buffer_append(head, &(uint32_t){GGUF_VERSION}, sizeof(uint32_t));
    buffer_append(head, (uint64_t[]){tensors, plan->keys.count + own.count}, 16);
    buffer_append(head, plan->keys.bytes.data, plan->keys.bytes.length);
    buffer_append(head, own.bytes.data, own.bytes.length);
    head->failed |= own.bytes.failed;
    buffer_free(&own.bytes);
    for (struct export_item *item = plan->items; item < plan->items + plan->count; item++) {
        if (!item->continues) {
            plan->data_bytes = ROUND_UP(plan->data_bytes, GGUF_ALIGNMENT);
            describe_in_gguf(head, item, plan->data_bytes);
        }
        item->offsets[PLANE_DATA] = plan->data_bytes;
        plan->data_bytes += plane_bytes(item, item->target, PLANE_DATA);
    }
    plan->data_bytes = ROUND_UP(plan->data_bytes, GGUF_ALIGNMENT);
    buffer_extend(head, ROUND_UP(head->length, GGUF_ALIGNMENT) - head->length);
    return STATUS_OK;
}

enum status export_lay_out(struct export_plan *plan, struct error *error) {
    plan->data_bytes = 0;
    buffer_truncate(&plan->head, 0);
    json_object *header = plan->options->is_gguf ? NULL : json_object_new_object();
    enum status status = plan->options->is_gguf ? lay_out_gguf(plan, error)
                                                : lay_out_safetensors(plan, header, error);
    json_object_put(header);
    return status == STATUS_OK ? buffer_check(&plan->head, error) : status;
}

// ---- From the source's matrices to their places

struct tensor export_place(const struct export_plan *plan, const struct export_item *item, int part,
                           const struct file *file) {
    struct tensor placed = {.name = item->name,
                            .encoding = item->target,
                            .rows = item->parts->rows,
                            .columns = item->parts->columns,
                            .interleaved_head = item->order.interleaved_head,
                            .row_order = item->order.rows};
    for (int plane = 0; plane < PLANE_COUNT; plane++) {
        uint64_t bytes = plane_bytes(item, item->target, plane) / (uint64_t)item->part_count;
        if (bytes)
            placed.planes[plane] = (struct stored_array){
                file, plan->head.length + item->offsets[plane] + (uint64_t)part * bytes};
    }
    return placed;
}

static bool is_same_matrix(const struct tensor *a, const struct tensor *b) {
    const struct excerpt *x = &a->excerpt, *y = &b->excerpt;
    return a->planes[PLANE_DATA].offset == b->planes[PLANE_DATA].offset && a->rows == b->rows &&
           a->row_order == b->row_order && a->interleaved_head == b->interleaved_head &&
           a->skipped_rows == b->skipped_rows && a->stored.skipped_rows == b->stored.skipped_rows &&
           x->first_row == y->first_row && x->run == y->run && x->period == y->period &&
           x->first_column == y->first_column && x->step == y->step &&
           x->transposed == y->transposed;
}

// Whether a matrix is made of whole rows, in any order, of a part that lies plainly in its file.
static bool lies_within(const struct tensor *matrix, const struct tensor *part) {
    uint64_t start = part->planes[PLANE_DATA].offset, at = matrix->planes[PLANE_DATA].offset;
    return !part->excerpt.run && !part->row_order && !part->interleaved_head &&
           !matrix->excerpt.step && !matrix->excerpt.transposed && at >= start &&
           at - start < tensor_bytes(part, part->rows) && matrix->rows <= part->rows;
}

struct export_item *export_find(const struct export_plan *plan, const struct tensor *matrix,
                                const struct file *file, struct tensor *placed) {
    const struct stored_array *data = &matrix->planes[PLANE_DATA];
    for (struct export_item *item = plan->items; item < plan->items + plan->count; item++) {
        if (!is_quantised(item) || item->parts->columns != matrix->columns)
            continue;
        for (int i = 0; i < item->part_count; i++) {
            const struct tensor *part = &item->parts[i];
            if (part->planes[PLANE_DATA].file != data->file)
                continue;
            bool same = is_same_matrix(matrix, part);
            bool moves_rows = item->order.interleaved_head || item->order.rows;
            if (!same && (moves_rows || !lies_within(matrix, part)))
                continue;
            struct tensor whole = *placed = export_place(plan, item, i, file);
            if (same)
                return item;
            int first =
                (int)((data->offset - part->planes[PLANE_DATA].offset) / tensor_bytes(part, 1));
            *placed = *matrix;
            placed->encoding = placed->stored.encoding = item->target;
            whole = tensor_slice(&whole, first, whole.rows - first);
            memcpy(placed->planes, whole.planes, sizeof whole.planes);
            return item;
        }
    }
    return NULL;
}

void export_order_columns(const struct export_item *item, void *rows, int count, size_t size) {
    const int32_t *runs = item->order.column_runs;
    size_t run_bytes = (size_t)item->order.column_run * size;
    size_t row_bytes = (size_t)item->parts->columns * size;
    for (int to = 0; runs && to < item->parts->columns / item->order.column_run; to++) {
        int from = runs[to];
        while (from < to) // an earlier swap has moved it
            from = runs[from];
        for (size_t row = 0; row < (size_t)count; row++) {
            uint8_t *a = (uint8_t *)rows + row * row_bytes + (size_t)to * run_bytes;
            uint8_t *b = a + (size_t)(from - to) * run_bytes;
            for (size_t i = 0; i < run_bytes; i++) {
                uint8_t kept = a[i];
                a[i] = b[i];
                b[i] = kept;
            }
        }
    }
}

enum status export_read_rows(const struct export_item *item, const struct tensor *matrix, int first,
                             int count, void *storage, struct slab *slab, struct error *error) {
    TRY(tensor_read(matrix, first, count, storage, slab, error));
    if (item->order.column_runs)
        export_order_columns(item, storage, count,
                             encoding_row_bytes(slab->encoding, PLANE_DATA, 1));
    return STATUS_OK;
}

// Carries out an export plan. Every byte's place is known beforehand, so threads read, quantise and
// write small pieces independently, and memory does not grow with the model.
#include "formats/export.h"

#include "base/numbers.h"
#include "formats/staging.h"
#include "tensor/floats.h"
#include "tensor/quantize.h"
#include "tensor/rounder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { PIECE_BYTES = 1 << 19, BATCH_LIMIT = 256, PIECES_PER_THREAD = 16 };

// Copied as they are, if the source has them.
static const char *const companions[] = {"generation_config.json",
                                         "tokenizer.json",
                                         "tokenizer_config.json",
                                         "tokenizer.model",
                                         "special_tokens_map.json",
                                         "added_tokens.json",
                                         "vocab.json",
                                         "merges.txt",
                                         "chat_template.jinja",
                                         "chat_template.json",
                                         "preprocessor_config.json",
                                         "processor_config.json",
                                         "video_preprocessor_config.json",
                                         "LICENSE",
                                         "LICENSE.txt",
                                         "LICENSE.md",
                                         "NOTICE"};

struct piece {
    const struct export_item *item;
    int part, rows;
    uint64_t start; // the first of the part's rows, or for EXPORT_COPY of the item's bytes
    size_t bytes;
    enum status status;
    struct error error;
};

struct exporter {
    struct export_plan *plan;
    struct staging staging;
    struct pool *pool;
    struct file weights;
    uint64_t done;
    int pending;
    struct piece pieces[BATCH_LIMIT];
};

static enum status copy_bytes(const struct file *from, uint64_t from_offset, const struct file *to,
                              uint64_t to_offset, uint64_t length, struct error *error) {
    char bytes[1 << 16];
    for (uint64_t done = 0; done < length; done += sizeof bytes) {
        size_t count = MIN(sizeof bytes, length - done);
        TRY(file_read(from, from_offset + done, bytes, count, error));
        TRY(staging_write(to, to_offset + done, bytes, count, error));
    }
    return STATUS_OK;
}

// Each row from [channel][place] to [place][channel].
static void move_channels(const struct slab *source, size_t channels, uint8_t *to) {
    size_t size = encoding_row_bytes(source->encoding, PLANE_DATA, 1);
    size_t columns = (size_t)source->columns, places = columns / channels;
    for (size_t i = 0; i < (size_t)source->rows * columns; i++) {
        size_t within = i % columns,
               from = i - within + within % channels * places + within / channels;
        memcpy(to + i * size, source->planes[PLANE_DATA] + from * size, size);
    }
}

// In place.
static void map_floats(enum export_action action, const struct slab *slab) {
    enum float_type type = encoding_layout(slab->encoding).float_type;
    uint8_t *element = (uint8_t *)slab->planes[PLANE_DATA];
    for (int i = 0; i < slab->rows * slab->columns; i++, element += float_size(type)) {
        float value;
        floats_widen(type, element, 1, &value);
        value = action == EXPORT_ADD_ONE ? value + 1 : -expf(value);
        floats_narrow(type, &value, 1, element);
    }
}

// MLX has each block's codes in order and the scales apart. GGUF starts a block with its scale, and
// pairs code i with code i + 16.
static void repack_mxfp4(const struct slab *source, uint8_t *to) {
    enum { CODES = 32, BYTES = CODES / 2 };
    for (size_t block = 0; block < (size_t)source->rows * source->columns / CODES; block++) {
        const uint8_t *from = source->planes[PLANE_DATA] + block * BYTES;
        *to++ = source->planes[PLANE_SCALES][block];
        for (int i = 0; i < BYTES; i++) {
            int shift = i % 2 * 4;
            *to++ = (uint8_t)((from[i / 2] >> shift & 15) | from[(BYTES + i) / 2] >> shift << 4);
        }
    }
}

enum status export_write_rows(const struct tensor *placed, int first, const struct slab *rows,
                              struct error *error) {
    for (int row = 0, run; row < rows->rows; row += run) {
        int stored = tensor_file_row(placed, first + row);
        for (run = 1; row + run < rows->rows; run++)
            if (tensor_file_row(placed, first + row + run) != stored + run)
                break;
        for (int plane = 0; plane < PLANE_COUNT && rows->planes[plane]; plane++) {
            size_t bytes = encoding_row_bytes(rows->encoding, plane, rows->columns);
            TRY(staging_write(
                placed->planes[plane].file, placed->planes[plane].offset + (uint64_t)stored * bytes,
                rows->planes[plane] + (size_t)row * bytes, (size_t)run * bytes, error));
        }
    }
    return STATUS_OK;
}

static size_t count_rows(const struct export_item *item) {
    return (size_t)item->part_count * (size_t)item->parts->rows;
}

enum status export_note_rounded(struct export_plan *plan, struct export_item *item,
                                const struct tensor *placed, struct error *error) {
    if (!item->rounded && !(item->rounded = arena_alloc(&plan->arena, count_rows(item), 1)))
        return FAIL_MEMORY(error);
    uint64_t start = plan->head.length + item->offsets[PLANE_DATA];
    uint64_t first = (placed->planes[PLANE_DATA].offset - start) /
                     encoding_row_bytes(item->target, PLANE_DATA, placed->columns);
    for (int row = 0; row < placed->rows; row++)
        item->rounded[first + (uint64_t)tensor_file_row(placed, row)] = true;
    return STATUS_OK;
}

// `scratch` holds the rows in the source's encoding and then in the target's.
static enum status convert_rows(const struct exporter *exporter, struct piece *piece,
                                const struct tensor *placed, uint8_t *scratch) {
    const struct export_item *item = piece->item;
    uint8_t *storage = scratch + piece->bytes;
    struct slab source, result = {item->target, piece->rows, placed->columns, {0}};
    TRY(export_read_rows(item, &item->parts[piece->part], (int)piece->start, piece->rows, scratch,
                         &source, &piece->error));
    slab_place(&result, storage);
    if (item->action == EXPORT_MOVE_CHANNELS)
        move_channels(&source, item->source.shape[item->source.rank - 1], storage);
    else if (item->action == EXPORT_REPACK)
        repack_mxfp4(&source, storage);
    else if (encoding_equal(item->target, source.encoding))
        result = source;
    else if (!exporter->plan->options->is_gguf || encoding_is_float(item->target))
        quantize_slab(&source, item->target, QUANTIZE_SEARCH, storage, &result);
    else if (!rounder_round_slab(&source, &result))
        return FAIL_MEMORY(&piece->error);
    if (item->action == EXPORT_ADD_ONE || item->action == EXPORT_NEGATIVE_EXP)
        map_floats(item->action, &result);
    return export_write_rows(placed, (int)piece->start, &result, &piece->error);
}

static void write_piece(void *context, int task, int thread) {
    (void)thread;
    struct exporter *exporter = context;
    struct piece *piece = &exporter->pieces[task];
    const struct export_item *item = piece->item;
    if (item->action == EXPORT_COPY) {
        piece->status =
            copy_bytes(item->source.file, item->source.offset + piece->start, &exporter->weights,
                       exporter->plan->head.length + item->offsets[PLANE_DATA] + piece->start,
                       piece->bytes, &piece->error);
        return;
    }
    struct tensor placed = export_place(exporter->plan, item, piece->part, &exporter->weights);
    uint8_t *scratch = malloc(piece->bytes + tensor_bytes(&placed, piece->rows));
    piece->status =
        scratch ? convert_rows(exporter, piece, &placed, scratch) : FAIL_MEMORY(&piece->error);
    free(scratch);
}

enum status export_report(const struct export_plan *plan, uint64_t done, struct error *error) {
    const struct export_options *options = plan->options;
    if (options->progress && options->progress(options->context, done, plan->source_bytes))
        return FAIL(error, STATUS_CANCELLED, "quantising was cancelled");
    return STATUS_OK;
}

static enum status run_batch(struct exporter *exporter, struct error *error) {
    int count = exporter->pending;
    exporter->pending = 0;
    pool_run(exporter->pool, count, write_piece, exporter);
    for (const struct piece *piece = exporter->pieces; piece < exporter->pieces + count; piece++) {
        if (piece->status != STATUS_OK) {
            *error = piece->error;
            return piece->status;
        }
        exporter->done += piece->bytes;
    }
    return export_report(exporter->plan, exporter->done, error);
}

static enum status queue(struct exporter *exporter, const struct piece *piece,
                         struct error *error) {
    if (exporter->pending == MIN(BATCH_LIMIT, PIECES_PER_THREAD * pool_threads(exporter->pool)))
        TRY(run_batch(exporter, error));
    exporter->pieces[exporter->pending++] = *piece;
    return STATUS_OK;
}

static enum status queue_part(struct exporter *exporter, const struct export_item *item, int part,
                              struct error *error) {
    const struct tensor *tensor = &item->parts[part];
    int most = (int)MAX(1, PIECE_BYTES / tensor_bytes(tensor, 1));
    if (exporter->plan->options->is_gguf)
        most = ROUND_UP(most, ROUNDER_LANES);
    for (int first = 0, count; first < tensor->rows; first += count) {
        count = MIN(most, tensor->rows - first);
        struct piece piece = {item, part, count, (uint64_t)first,
                              .bytes = tensor_bytes(tensor, count)};
        TRY(queue(exporter, &piece, error));
    }
    return STATUS_OK;
}

static enum status queue_item(struct exporter *exporter, const struct export_item *item,
                              struct error *error) {
    uint64_t bytes = item->source.bytes;
    if (item->action == EXPORT_GIVEN) {
        exporter->done += bytes;
        return staging_write(&exporter->weights,
                             exporter->plan->head.length + item->offsets[PLANE_DATA], item->given,
                             bytes, error);
    }
    if (item->rounded && !memchr(item->rounded, false, count_rows(item))) {
        exporter->done += bytes;
        return STATUS_OK;
    }
    for (uint64_t start = 0; item->action == EXPORT_COPY && start < bytes; start += PIECE_BYTES) {
        struct piece piece = {item, .start = start, .bytes = MIN(PIECE_BYTES, bytes - start)};
        TRY(queue(exporter, &piece, error));
    }
    for (int part = 0; part < item->part_count; part++)
        TRY(queue_part(exporter, item, part, error));
    return STATUS_OK;
}

static enum status write_weights(struct exporter *exporter, struct error *error) {
    const struct export_plan *plan = exporter->plan;
    for (size_t i = 0; i < plan->count; i++)
        TRY(queue_item(exporter, &plan->items[i], error));
    TRY(run_batch(exporter, error));
    // GGUF pads its last tensor too.
    TRY(staging_resize(&exporter->weights, plan->head.length + plan->data_bytes, error));
    // Last, so that the file of a killed run is not taken for a model.
    return staging_write(&exporter->weights, 0, plan->head.data, plan->head.length, error);
}

// NULL when memory runs out.
static const char *spell_config(const struct export_plan *plan, size_t *length) {
    return json_object_to_json_string_length(
        plan->config,
        JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE, length);
}

static enum status write_config(struct exporter *exporter, struct error *error) {
    size_t length;
    const char *text = spell_config(exporter->plan, &length);
    if (!text)
        return FAIL_MEMORY(error);
    struct file file;
    TRY(staging_create(&exporter->staging, "config.json", &file, error));
    return staging_finish(&file, staging_write(&file, 0, text, length, error), error);
}

static enum status copy_companion(struct exporter *exporter, const char *name,
                                  struct error *error) {
    const char *path =
        arena_format(&exporter->plan->arena, "%s/%s", exporter->plan->source->path, name);
    if (!path)
        return FAIL_MEMORY(error);
    if (!file_exists(path))
        return STATUS_OK;
    struct file from, to;
    TRY(file_open(&from, path, error));
    enum status status = staging_create(&exporter->staging, name, &to, error);
    if (status == STATUS_OK)
        status = staging_finish(&to, copy_bytes(&from, 0, &to, 0, from.size, error), error);
    file_close(&from);
    return status;
}

enum status export_overhead(struct export_plan *plan, uint64_t *bytes, struct error *error) {
    enum { GROWTH = 200 }; // of a matrix's numbers in the head, and its two entries in the config
    *bytes = plan->head.length;
    if (plan->options->is_gguf)
        return STATUS_OK;
    size_t length;
    if (!spell_config(plan, &length))
        return FAIL_MEMORY(error);
    *bytes += length;
    for (const struct export_item *item = plan->items; item < plan->items + plan->count; item++)
        *bytes += item->action == EXPORT_MATRIX ? GROWTH + 2 * strlen(item->name) : 4;
    for (size_t i = 0; i < COUNT_OF(companions); i++) {
        const char *path = arena_format(&plan->arena, "%s/%s", plan->source->path, companions[i]);
        struct stat marks;
        if (!path)
            return FAIL_MEMORY(error);
        *bytes += stat(path, &marks) ? 0 : (uint64_t)marks.st_size;
    }
    return STATUS_OK;
}

#define GGUF_NAME "model.gguf"

enum status export_open(struct export_plan *plan, const char *path, uint64_t bytes,
                        struct pool *pool, struct exporter **opened, struct error *error) {
    struct exporter *exporter = *opened = calloc(1, sizeof *exporter);
    if (!exporter)
        return FAIL_MEMORY(error);
    bool is_gguf = plan->options->is_gguf;
    exporter->plan = plan;
    exporter->pool = pool;
    TRY(staging_open(&exporter->staging, path, is_gguf ? GGUF_NAME : NULL, bytes, error));
    return staging_create(&exporter->staging, is_gguf ? GGUF_NAME : "model.safetensors",
                          &exporter->weights, error);
}

const struct file *export_file(const struct exporter *exporter) {
    return &exporter->weights;
}

enum status export_open_scratch(struct exporter *exporter, struct file *file, struct error *error) {
    return staging_create_scratch(&exporter->staging, file, error);
}

enum status export_finish(struct exporter *exporter, const char **path, struct error *error) {
    *path = exporter->staging.folder;
    TRY(staging_finish(&exporter->weights, write_weights(exporter, error), error));
    if (exporter->plan->options->is_gguf)
        return STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        TRY(copy_companion(exporter, companions[i], error));
    // Last, so that the folder of a killed run is not taken for a model.
    return write_config(exporter, error);
}

enum status export_commit(struct exporter *exporter, struct error *error) {
    return staging_commit(&exporter->staging, error);
}

void export_close(struct exporter *exporter) {
    if (!exporter)
        return;
    file_close(&exporter->weights);
    staging_close(&exporter->staging);
    free(exporter);
}

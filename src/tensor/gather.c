// Every stored array is read as lines of bytes, of which the wanted rows take a window: some whole
// lines of an upright array, or a part of every line of a transposed one. The window is then
// rearranged in memory.
#include "tensor/gather.h"

#include "base/numbers.h"
#include "tensor/floats.h"
#include "tensor/half.h"

#include <stdlib.h>
#include <string.h>

enum {
    WORD = 4,                 // bytes: integer codes are packed into int32
    SHORT_GAP = 4096,         // bytes that are cheaper to read than to skip
    LINES_AT_ONCE = 64 << 10, // bytes
};

struct window {
    size_t line_bytes;
    size_t first_line, lines;
    size_t first_byte, bytes; // within each line
};

// The rows of scales are numbered through all the matrices of a stack.
static size_t scale_row(const struct gathering *gathering, int block_rows, size_t row) {
    size_t rows = (size_t)gathering->matrix_rows, block = (size_t)block_rows;
    return row / rows * DIVIDE_UP(rows, block) + row % rows / block;
}

static size_t stored_groups(const struct tensor *tensor) {
    return (size_t)DIVIDE_UP(tensor->columns, tensor->gathering.block_columns);
}

static bool holds_row_scales(const struct tensor *tensor, enum plane plane) {
    return plane == PLANE_ROW_SCALES && tensor->gathering.arrangement &&
           encoding_native_layout(tensor->encoding).row_scale;
}

static struct window whole_lines(size_t line_bytes, size_t first, size_t last) {
    return (struct window){line_bytes, first, last + 1 - first, 0, line_bytes};
}

// Each of `lines` lines has `bits` for every row of the matrix, packed into words.
static struct window across_lines(const struct gathering *gathering, size_t lines, size_t bits,
                                  size_t first, size_t end) {
    size_t line_bytes = (size_t)gathering->matrix_rows * bits / 8, start = first * bits / 32 * WORD;
    return (struct window){line_bytes, 0, lines, start,
                           MIN(DIVIDE_UP(end * bits, 32) * WORD, line_bytes) - start};
}

static struct window window_of(const struct tensor *tensor, enum plane plane, size_t first,
                               size_t count) {
    const struct gathering *gathering = &tensor->gathering;
    size_t row_bytes = encoding_row_bytes(tensor->encoding, plane, tensor->columns);
    size_t end = first + count, bits = (size_t)tensor->encoding.bits;
    if (plane == PLANE_DATA && gathering->arrangement == ARRANGEMENT_GPTQ)
        return across_lines(gathering, row_bytes / WORD, 32, first, end);
    if (plane == PLANE_DATA && gathering->arrangement == ARRANGEMENT_AWQ)
        return across_lines(gathering, (size_t)tensor->columns, bits, first, end);
    if (holds_row_scales(tensor, plane))
        return whole_lines(float_size(gathering->row_scale_type),
                           first / (size_t)gathering->matrix_rows,
                           (end - 1) / (size_t)gathering->matrix_rows);
    if (plane == PLANE_DATA || !gathering->block_columns)
        return whole_lines(row_bytes, first, end - 1);
    size_t groups = stored_groups(tensor);
    size_t size = plane == PLANE_SCALES && !gathering->exponent_scales
                      ? float_size(tensor->encoding.scale_type)
                      : 1;
    if (gathering_is_transposed(gathering))
        return across_lines(gathering, groups, plane == PLANE_SCALES ? 8 * size : bits, first, end);
    if (plane == PLANE_ZERO_POINTS && gathering->arrangement == ARRANGEMENT_PACKED)
        return whole_lines(groups * WORD, first * bits / 32, (end * bits - 1) / 32);
    return whole_lines(groups * size, scale_row(gathering, gathering->block_rows, first),
                       scale_row(gathering, gathering->block_rows, end - 1));
}

size_t gather_range(const struct tensor *tensor, enum plane plane, uint64_t *offset) {
    if (!tensor->planes[plane].file)
        return 0;
    struct window window =
        window_of(tensor, plane, (size_t)tensor->gathering.first_row, (size_t)tensor->rows);
    *offset = tensor->planes[plane].offset + window.first_line * window.line_bytes;
    return window.lines * window.line_bytes;
}

struct encoding gather_shared_encoding(const struct tensor *tensor) {
    const struct gathering *gathering = &tensor->gathering;
    struct encoding encoding = tensor->encoding;
    if (!gathering->block_columns || tensor->excerpt.run)
        return encoding;
    int columns = gathering->block_columns;
    encoding.sharing_columns = columns >= tensor->columns ? WHOLE_ROW
                               : columns > encoding.group ? columns
                                                          : 0;
    int edges =
        gathering->block_rows | gathering->matrix_rows | gathering->first_row | tensor->rows;
    bool in_order = !tensor->interleaved_head && !tensor->row_order;
    encoding.sharing_rows = in_order && edges % SHARING_ROWS == 0 ? SHARING_ROWS : 0;
    return encoding;
}

static void copy_lines(const struct window *window, const uint8_t *from, size_t lines,
                       uint8_t *to) {
    for (size_t i = 0; i < lines; i++)
        memcpy(to + i * window->bytes, from + i * window->line_bytes, window->bytes);
}

// Fills `to` [lines][bytes].
static enum status read_window(const struct tensor *tensor, enum plane plane,
                               const struct plane_image *images, const struct window *window,
                               uint8_t *to, struct error *error) {
    const struct file *file = tensor->planes[plane].file;
    size_t stride = window->line_bytes;
    uint64_t start =
        tensor->planes[plane].offset + window->first_line * stride + window->first_byte;
    if (images) {
        copy_lines(window, images[plane].data + (start - images[plane].offset), window->lines, to);
        return STATUS_OK;
    }
    if (window->bytes == stride)
        return file_read(file, start, to, window->lines * stride, error);
    uint8_t lines[LINES_AT_ONCE];
    size_t step = stride - window->bytes > SHORT_GAP ? 0 : sizeof lines / stride;
    for (size_t i = 0; !step && i < window->lines; i++)
        TRY(file_read(file, start + i * stride, to + i * window->bytes, window->bytes, error));
    for (size_t i = 0; step && i < window->lines; i += step) {
        size_t count = MIN(step, window->lines - i);
        TRY(file_read(file, start + i * stride, lines, (count - 1) * stride + window->bytes,
                      error));
        copy_lines(window, lines, count, to + i * window->bytes);
    }
    return STATUS_OK;
}

// ---- Rearranging a window, which starts with row `first`, into a plane of `rows` rows

struct rearranging {
    const struct tensor *tensor;
    struct window window;
    const uint8_t *from;
    size_t first, rows;
    uint8_t *to;
    size_t row_bytes;
};

static uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

// `bits` bits from bit `at` on, of a stream of words that are `stride` bytes apart.
static unsigned stream_field(const uint8_t *words, size_t stride, size_t at, size_t bits) {
    uint64_t both = word_at(words + at / 32 * stride);
    if (at % 32 + bits > 32)
        both |= (uint64_t)word_at(words + (at / 32 + 1) * stride) << 32;
    return (unsigned)(both >> at % 32) & ((1u << bits) - 1);
}

// AWQ fills a word with rows 0, 2, 4, 6, 1, 3, 5 and 7.
static size_t awq_place(size_t row) {
    return row - row % 8 + row % 8 / 2 + row % 2 * 4;
}

// A tile of lines at a time, so that both sides use whole cache lines.
static void transpose_words(const struct rearranging *job) {
    enum { TILE = 16 };
    for (size_t first = 0; first < job->window.lines; first += TILE)
        for (size_t row = 0; row < job->rows; row++)
            for (size_t line = first; line < MIN(first + TILE, job->window.lines); line++)
                memcpy(job->to + row * job->row_bytes + line * WORD,
                       job->from + line * job->window.bytes + row * WORD, WORD);
}

// Word i's nibble j becomes word j's nibble i.
static void transpose_nibbles(uint32_t words[8]) {
    static const uint32_t masks[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 3
    for (int level = 0; level < 3; level++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            if (i >> level & 1)
                continue;
            uint32_t change = (words[i] >> (4 << level) ^ words[i + (1 << level)]) & masks[level];
            words[i] ^= change << (4 << level);
            words[i + (1 << level)] ^= change;
        }
    }
}

static void transpose_awq(const struct rearranging *job) {
    enum { TILE = 128 }; // columns
    size_t skipped = job->first % 8, columns = job->window.lines;
    for (size_t first = 0; first < columns; first += TILE)
        for (size_t word = 0; word < job->window.bytes / WORD; word++)
            for (size_t column = first; column < MIN(first + TILE, columns); column += 8) {
                uint32_t words[8];
                for (size_t i = 0; i < 8; i++)
                    words[i] = word_at(job->from + (column + i) * job->window.bytes + word * WORD);
                transpose_nibbles(words);
                for (size_t i = 0, row = 8 * word - skipped; i < 8; i++, row++)
                    if (row < job->rows) // one before the first has wrapped around
                        memcpy(job->to + row * job->row_bytes + column / 2, &words[awq_place(i)],
                               WORD);
            }
}

// The stored scale or zero point of one row and group, `size` bytes wide.
static const uint8_t *element_at(const struct rearranging *job, size_t row, size_t group,
                                 size_t size) {
    const struct gathering *gathering = &job->tensor->gathering;
    if (gathering_is_transposed(gathering))
        return job->from + group * job->window.bytes + (row * size - job->window.first_byte);
    size_t line = scale_row(gathering, gathering->block_rows, row) - job->window.first_line;
    return job->from + line * job->window.bytes + group * size;
}

static uint8_t zero_point_at(const struct rearranging *job, size_t row, size_t group) {
    const struct gathering *gathering = &job->tensor->gathering;
    size_t bits = (size_t)job->tensor->encoding.bits;
    if (gathering->arrangement == ARRANGEMENT_BYTES)
        return *element_at(job, row, group, 1) ^ 0x80;
    if (gathering->arrangement == ARRANGEMENT_PACKED)
        return (uint8_t)stream_field(job->from + group * WORD, job->window.bytes,
                                     row * bits - 32 * job->window.first_line, bits);
    size_t place = gathering->arrangement == ARRANGEMENT_AWQ ? awq_place(row) : row;
    const uint8_t *line = job->from + group * job->window.bytes;
    size_t at = place * bits - 8 * job->window.first_byte;
    uint32_t mask = (1u << bits) - 1;
    if (!gathering->zeros_less_one || 32 % bits)
        return (uint8_t)((stream_field(line, WORD, at, bits) + gathering->zeros_less_one) & mask);
    // GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    return (uint8_t)((word_at(line + at / 32 * WORD) + UINT32_MAX / mask) >> at % 32 & mask);
}

// A stored group may span several of the encoding's.
static void spread_groups(const struct rearranging *job, enum plane plane) {
    const struct tensor *tensor = job->tensor;
    size_t size = plane == PLANE_SCALES ? float_size(tensor->encoding.scale_type) : 1;
    size_t each = (size_t)(tensor->gathering.block_columns / tensor->encoding.group);
    for (size_t row = 0; row < job->rows; row++) {
        uint8_t *to = job->to + row * job->row_bytes, *end = to + job->row_bytes;
        for (size_t group = 0; to < end; group++) {
            uint32_t value = 0;
            if (plane == PLANE_ZERO_POINTS)
                value = zero_point_at(job, job->first + row, group);
            else if (tensor->gathering.exponent_scales)
                value = e8m0_to_bf16(*element_at(job, job->first + row, group, 1));
            else
                memcpy(&value, element_at(job, job->first + row, group, size), size);
            for (size_t i = 0; i < each && to < end; i++, to += size)
                memcpy(to, &value, size);
        }
    }
}

static void spread_row_scales(const struct rearranging *job) {
    // The largest E4M3 scale times the largest E2M1 level.
    static const float largest_weight = 448 * 6;
    const struct gathering *gathering = &job->tensor->gathering;
    for (size_t row = 0; row < job->rows; row++) {
        size_t matrix = (job->first + row) / (size_t)gathering->matrix_rows;
        float scale;
        floats_widen(gathering->row_scale_type,
                     job->from + (matrix - job->window.first_line) * job->window.bytes, 1, &scale);
        scale = gathering->row_scale == ROW_SCALE_DIVISOR ? 1 / scale
                : gathering->row_scale == ROW_SCALE_PEAK  ? scale / largest_weight
                                                          : scale;
        memcpy(job->to + row * sizeof scale, &scale, sizeof scale);
    }
}

// Without its array, a scale is 1 and a zero point is half of the range.
static void fill_absent(const struct rearranging *job, enum plane plane) {
    struct encoding encoding = job->tensor->encoding;
    size_t bytes = job->rows * job->row_bytes;
    if (plane == PLANE_ZERO_POINTS && encoding.kind == ENCODING_ZERO_POINT) {
        memset(job->to, 1 << (encoding.bits - 1), bytes);
        return;
    }
    enum float_type type = plane == PLANE_SCALES ? encoding.scale_type : FLOAT_F32;
    for (size_t at = 0; at < bytes; at += float_size(type))
        floats_narrow(type, &(float){1}, 1, job->to + at);
}

static enum status gather_plane(struct rearranging *job, enum plane plane,
                                const struct plane_image *images, struct error *error) {
    const struct tensor *tensor = job->tensor;
    const struct gathering *gathering = &tensor->gathering;
    if (!tensor->planes[plane].file) {
        fill_absent(job, plane);
        return STATUS_OK;
    }
    job->window = window_of(tensor, plane, job->first, job->rows);
    bool row_scales = holds_row_scales(tensor, plane);
    if (plane == PLANE_DATA ? !gathering_is_transposed(gathering)
                            : !row_scales && !gathering->block_columns) {
        TRY(read_window(tensor, plane, images, &job->window, job->to, error));
        uint8_t *bytes = job->to;
        size_t count = gathering->arrangement == ARRANGEMENT_BYTES ? job->rows * job->row_bytes : 0;
        for (size_t i = 0; i < count; i++)
            bytes[i] ^= 0x80;
        return STATUS_OK;
    }
    uint8_t *stored = malloc(job->window.lines * job->window.bytes);
    if (!stored)
        return FAIL_MEMORY(error);
    job->from = stored;
    enum status status = read_window(tensor, plane, images, &job->window, stored, error);
    if (status == STATUS_OK && row_scales)
        spread_row_scales(job);
    else if (status == STATUS_OK && plane != PLANE_DATA)
        spread_groups(job, plane);
    else if (status == STATUS_OK)
        (gathering->arrangement == ARRANGEMENT_AWQ ? transpose_awq : transpose_words)(job);
    free(stored);
    return status;
}

// ---- Act-order

enum status gather_column_order(const struct tensor *tensor, int32_t *order, struct error *error) {
    const struct gathering *gathering = &tensor->gathering;
    size_t columns = (size_t)tensor->columns, groups = stored_groups(tensor);
    size_t size = (size_t)gathering->block_columns;
    uint32_t *group_of = calloc(columns + groups, sizeof *group_of);
    if (!group_of)
        return FAIL_MEMORY(error);
    uint32_t *filled = group_of + columns;
    enum status status = file_read(gathering->column_groups.file, gathering->column_groups.offset,
                                   group_of, columns * sizeof *group_of, error);
    for (size_t column = 0; status == STATUS_OK && column < columns; column++) {
        size_t group = group_of[column];
        if (group < groups && filled[group] < MIN(size, columns - group * size))
            order[group * size + filled[group]++] = (int32_t)column;
        else
            status = FAIL(error, STATUS_FORMAT,
                          "%s is damaged: the g_idx of tensor %.200s does not make groups of %zu "
                          "columns; download it again",
                          gathering->column_groups.file->path, tensor->name, size);
    }
    free(group_of);
    return status;
}

enum status gather_refuse_act_order(const struct tensor *tensor, struct error *error) {
    return FAIL(
        error, STATUS_UNSUPPORTED,
        "%s: tensor %.200s is in act-order (desc_act), which Quern runs only in plain linear "
        "layers; use a release without it",
        tensor->planes[PLANE_DATA].file->path, tensor->name);
}

static void sort_row(const int32_t *order, size_t columns, size_t bits, uint8_t *copy,
                     uint8_t *row) {
    memcpy(copy, row, columns * bits / 8);
    uint64_t pending = 0;
    for (size_t i = 0, filled = 0; i < columns; i++) {
        pending |= (uint64_t)stream_field(copy, WORD, (size_t)order[i] * bits, bits) << filled;
        if ((filled += bits) >= 32) {
            memcpy(row, &pending, WORD);
            row += WORD, pending >>= 32, filled -= 32;
        }
    }
}

static enum status sort_columns(const struct tensor *tensor, const struct slab *slab,
                                struct error *error) {
    if (!tensor->gathering.columns_sorted)
        return gather_refuse_act_order(tensor, error);
    size_t columns = (size_t)slab->columns, bits = (size_t)slab->encoding.bits;
    int32_t *order = calloc(columns, sizeof *order + 1);
    if (!order)
        return FAIL_MEMORY(error);
    enum status status = gather_column_order(tensor, order, error);
    for (size_t row = 0; status == STATUS_OK && row < (size_t)slab->rows; row++)
        sort_row(order, columns, bits, (uint8_t *)(order + columns),
                 (uint8_t *)slab->planes[PLANE_DATA] + row * columns * bits / 8);
    free(order);
    return status;
}

enum status gather_rows(const struct tensor *tensor, int first, const struct plane_image *images,
                        const struct slab *slab, struct error *error) {
    for (int plane = 0; slab->rows && plane < PLANE_COUNT; plane++) {
        struct rearranging job = {.tensor = tensor,
                                  .first = (size_t)tensor->gathering.first_row + (size_t)first,
                                  .rows = (size_t)slab->rows,
                                  .to = (uint8_t *)slab->planes[plane],
                                  .row_bytes =
                                      encoding_row_bytes(slab->encoding, plane, slab->columns)};
        if (job.to)
            TRY(gather_plane(&job, plane, images, error));
    }
    bool unsorted = tensor->gathering.column_groups.file && slab->planes[PLANE_DATA];
    return unsorted ? sort_columns(tensor, slab, error) : STATUS_OK;
}

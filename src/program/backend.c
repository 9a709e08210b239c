#include "program/backend.h"

#include "base/numbers.h"
#include "base/system.h"

#include <string.h>

enum status backend_check_device(struct backend *backend, struct error *error) {
    return backend->functions->check ? backend->functions->check(backend, error) : STATUS_OK;
}

enum status backend_lost(const struct backend *backend, const char *cause, struct error *error) {
    return FAIL(error, STATUS_DEVICE, "the GPU %s:%d (%s) is lost: %s; start the program again",
                backend->name, backend->card, backend->description, cause);
}

enum status backend_check_program(const struct backend *backend, const struct program *program,
                                  struct error *error) {
    for (int i = 0; backend->functions->supports && i < program->op_count; i++)
        TRY(backend->functions->supports(backend, program, &program->ops[i], error));
    return STATUS_OK;
}

enum status backend_check_head_rows(const struct backend *backend, const struct program *program,
                                    const struct op *op, int tile_rows, struct error *error) {
    int rows = program->matrices[op->head_linear.matrix].source.rows / op->head_linear.heads;
    if (rows % tile_rows)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s needs the heads of '%s' to be a multiple of %d wide, not %d; use "
                    "`device=reference`",
                    backend->name, op->label, tile_rows, rows);
    return STATUS_OK;
}

struct plan_limits backend_narrow_limits(struct plan_limits limits, int rows) {
    if (rows >= limits.rows[ROWS_ALL])
        return limits;
    for (int set = 0; set < ROW_SET_COUNT; set++)
        limits.rows[set] = MIN(limits.rows[set], rows);
    limits.sequences = MIN(limits.sequences, rows);
    return limits;
}

int backend_sequence_pages(const struct program *program, const struct plan_limits *limits) {
    int pages = 0, rows = limits->rows[ROWS_ALL];
    for (int pool = 0; pool < program->pool_count; pool++) {
        int seen = limits->context;
        if (program->pools[pool].kind == STATE_WINDOWED)
            seen = MIN(seen - rows, program->pools[pool].window) + rows;
        if (program->pools[pool].kind == STATE_RECURRENT)
            pages += rows + 1;
        else
            pages += seen / PAGE_POSITIONS + 2; // it may start and end in the middle of a page
    }
    return MAX(pages, 1);
}

static size_t bytes_before(const struct backend *backend, const struct program *program, int pool,
                           int cache) {
    size_t offset = 0;
    for (int i = 0; i < cache; i++) {
        const struct cache *other = &program->caches[i];
        if (other->pool == pool)
            offset += other->state_size ? ROUND_UP(sizeof(float) * other->state_size, 256)
                                        : backend->functions->cache_size(backend, other);
    }
    return offset;
}

size_t backend_cache_offset(const struct backend *backend, const struct program *program,
                            int cache) {
    return bytes_before(backend, program, program->caches[cache].pool, cache);
}

size_t backend_page_size(const struct backend *backend, const struct program *program, int pool) {
    return bytes_before(backend, program, pool, program->cache_count);
}

size_t backend_expert_offset(const struct backend *backend, const struct expert_set *set,
                             enum expert_part part) {
    size_t offset = 0;
    for (int i = 0; i < (int)part; i++) {
        const struct matrix *matrix = &set->experts[0][i];
        offset += backend->functions->packed_size(backend, matrix->encoding, matrix->source.rows,
                                                  matrix->source.columns);
    }
    return offset;
}

enum status backend_host_alloc(struct backend *backend, size_t size, void **address,
                               struct error *error) {
    (void)backend;
    *address = system_map(size);
    if (!*address)
        return FAIL(error, STATUS_MEMORY, "out of memory: cannot allocate %zu MiB", size >> 20);
    return STATUS_OK;
}

void backend_host_release(struct backend *backend, void *address, size_t size) {
    (void)backend;
    system_unmap(address, size);
}

enum status backend_host_write(struct backend *backend, void *address, const void *data,
                               size_t size, struct error *error) {
    (void)backend, (void)error;
    memcpy(address, data, size);
    return STATUS_OK;
}

enum status backend_host_read(struct backend *backend, void *data, const void *address, size_t size,
                              struct error *error) {
    return backend_host_write(backend, data, address, size, error);
}

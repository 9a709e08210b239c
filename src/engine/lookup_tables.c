#include "engine/lookup_tables.h"

#include "engine/memory_needs.h"
#include "program/builder.h"
#include "program/weights.h"
#include "runtime/state/pages.h"

// The tables may take one part in this many of the KV cache's memory.
enum { TABLE_SHARE = 8 };

// Whether the lookup's value is nothing but a row of one table.
static bool is_plain(const struct program *program, const struct lookup *lookup) {
    return lookup->table.rows && lookup->columns == program->values[lookup->value].width;
}

// Lookups in the same table share its matrix.
static enum status add_tables(struct program *program, struct error *error) {
    struct builder builder = {.program = program, .error = error};
    for (int i = 0; i < program->lookup_count; i++) {
        struct lookup *lookup = &program->lookups[i];
        if (!is_plain(program, lookup))
            continue;
        struct matrix table = {.source = lookup->table, .encoding = lookup->table.encoding};
        lookup->matrix = program_find_matrix(program, &table);
        if (lookup->matrix == NONE)
            lookup->matrix = builder_exact_matrix(&builder, &lookup->table);
        TRY(builder.status);
        lookup->loaded = true;
    }
    return STATUS_OK;
}

enum status lookup_tables_load(struct backend *backend, struct program *program,
                               const struct memory_plan *plan, bool *added, struct error *error) {
    *added = false;
    if (!backend->looks_up || memory_uses_host(backend) || plan->device_count ||
        !memory_plan_is_resident(plan))
        return STATUS_OK;
    int count = program->matrix_count;
    size_t before = weights_core_size(backend, program);
    TRY(add_tables(program, error));
    size_t size = weights_core_size(backend, program) - before;
    struct pages pages = pages_for(backend, program);
    uint64_t needed =
        pages_sequence_bytes(&pages, plan->limits.context, plan->limits.rows[ROWS_ALL]);
    if (size <= plan->kv_limit / TABLE_SHARE && needed + size <= plan->kv_limit) {
        *added = size > 0;
        return STATUS_OK;
    }
    program->matrix_count = count;
    for (int i = 0; i < program->lookup_count; i++)
        program->lookups[i].loaded = false;
    return STATUS_OK;
}

#include "engine/table_warmer.h"

#include "base/numbers.h"
#include "base/system.h"

#include <stdlib.h>

enum { PIECE_BYTES = 2 << 20 };

// NULL for a lookup that has no table, or that takes other columns of an earlier one's.
static const struct tensor *own_table(const struct program *program, int lookup) {
    const struct tensor *table = &program->lookups[lookup].table;
    return table->rows && !program->lookups[lookup].first_column ? table : NULL;
}

static void read_table(struct table_warmer *warmer, const struct tensor *table) {
    int piece = (int)(1 + PIECE_BYTES / tensor_bytes(table, 1));
    void *storage = malloc(tensor_bytes(table, piece));
    for (int first = 0; storage && first < table->rows && !warmer->stopping; first += piece) {
        int count = MIN(piece, table->rows - first);
        struct slab rows;
        struct error ignored; // a step that needs these rows reports it
        if (tensor_read(table, first, count, storage, &rows, &ignored) != STATUS_OK)
            break;
        warmer->bytes_read += tensor_bytes(table, count);
    }
    free(storage);
}

static void *read_tables(void *context) {
    struct table_warmer *warmer = context;
    for (int i = 0; i < warmer->program->lookup_count; i++)
        if (own_table(warmer->program, i))
            read_table(warmer, own_table(warmer->program, i));
    return NULL;
}

void table_warmer_start(struct table_warmer *warmer, const struct program *program, uint64_t room) {
    uint64_t size = 0;
    for (int i = 0; i < program->lookup_count; i++) {
        const struct tensor *table = own_table(program, i);
        size += table ? tensor_bytes(table, table->rows) : 0;
    }
    if (!size || size > room)
        return;
    warmer->program = program;
    if (system_start_thread(&warmer->thread, read_tables, warmer) != 0)
        warmer->program = NULL;
}

void table_warmer_stop(struct table_warmer *warmer) {
    warmer->stopping = true;
    if (warmer->program)
        pthread_join(warmer->thread, NULL);
}

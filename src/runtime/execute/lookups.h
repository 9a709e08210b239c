// Fills a program's inputs with rows of embedding tables that are never loaded. A table that is
// large, and of which a token needs a few rows, is read from its file at each step.
#ifndef QUERN_RUNTIME_EXECUTE_LOOKUPS_H
#define QUERN_RUNTIME_EXECUTE_LOOKUPS_H

#include "program/backend.h"

struct lookups {
    const struct program *program;
    struct pool *pool;
    size_t row_bytes, row_width; // enough for a row of any table
    char *stored;                // [threads][row_bytes]
    float *decoded;              // [threads][row_width]
    double last_time;            // when the pool last read rows
};

// False without the memory.
bool lookups_init(struct lookups *lookups, const struct program *program, struct pool *pool,
                  struct arena *arena);
// `tokens` has, for each sequence, the `tokens` of its `struct batch_rows`.
enum status lookups_fill(struct lookups *lookups, struct backend *backend, struct plan *plan,
                         const struct batch *batch, const int32_t *const *tokens,
                         struct error *error);

#endif

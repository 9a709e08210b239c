// Tables such as Gemma's per-layer embeddings are left in their file, since a token needs only one
// row. But a prompt then waits for thousands of small reads, so a GPU with room to spare loads
// them.
#ifndef QUERN_ENGINE_LOOKUP_TABLES_H
#define QUERN_ENGINE_LOOKUP_TABLES_H

#include "engine/memory_plan.h"

// Adds the tables to the program's matrices, if they take a small part of what the plan leaves for
// the KV cache and cost none of its context. `*added` says whether to plan again.
enum status lookup_tables_load(struct backend *backend, struct program *program,
                               const struct memory_plan *plan, bool *added, struct error *error);

#endif

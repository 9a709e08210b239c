// Reads the embedding tables that stay on disk (lookups.h) once, on a thread of its own, so that
// the system's page cache has their rows. On a GPU, waiting for the disk would otherwise take
// longer than a prompt's whole computation. Nothing waits for it, and the system may drop the pages
// again.
#ifndef QUERN_ENGINE_TABLE_WARMER_H
#define QUERN_ENGINE_TABLE_WARMER_H

#include "program/program.h"

#include <pthread.h>
#include <stdatomic.h>

struct table_warmer {
    const struct program *program; // NULL if there is no thread
    pthread_t thread;
    atomic_bool stopping;
    _Atomic uint64_t bytes_read;
};

// Does nothing if the tables take more than `room` bytes. `warmer` is zeroed.
void table_warmer_start(struct table_warmer *warmer, const struct program *program, uint64_t room);
void table_warmer_stop(struct table_warmer *warmer);

#endif

// Lets a pool's threads fetch memory while they wait between loops.
#ifndef QUERN_BASE_POOL_PREFETCH_H
#define QUERN_BASE_POOL_PREFETCH_H

#include "base/pool.h"

#include <stddef.h>

// Equally long runs of memory, `stride` apart. They need not be mapped.
struct pool_prefetch {
    const void *start;
    size_t stride, length;
    int runs;
};

// From inside a task: its thread is to spend its next waits fetching this into its own cache.
void pool_prefetch_when_idle(struct pool *pool, int thread, struct pool_prefetch prefetch);

#endif

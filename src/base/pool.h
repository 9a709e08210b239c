// A thread pool for short parallel loops.
#ifndef QUERN_BASE_POOL_H
#define QUERN_BASE_POOL_H

#include "base/error.h"

struct pool;

// `thread` is below pool_threads, and no two running tasks share it: use it to index scratch.
typedef void pool_task(void *context, int task, int thread);

// `threads` includes the caller of pool_run; 0 means one per core.
enum status pool_open(int threads, struct pool **pool, struct error *error);
int pool_threads(const struct pool *pool);
// Runs tasks 0 to count - 1, handed out in order, and returns when all are done. One caller at a
// time, and not from inside a task.
void pool_run(struct pool *pool, int count, pool_task *task, void *context);
// A hint that the next loop is due at `time`, by system_seconds. Threads that fall asleep then wake
// just before it by themselves, which spares the caller the long wait for them.
void pool_expect(struct pool *pool, double time);
void pool_close(struct pool *pool);

// One turn of a loop that spins, counted from 1. Now and then it yields the core.
void pool_relax(unsigned spins);

typedef enum status pool_fallible_task(void *context, int task, int thread, struct error *error);

// As pool_run, but starts no more tasks once one has failed, and returns that failure.
enum status pool_try(struct pool *pool, int count, pool_fallible_task *task, void *context,
                     struct error *error);

#endif

#include "base/pool.h"

#include "base/pool_prefetch.h"
#include "base/system.h"

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 128, FETCHED_LINE = 64, THREAD_LIMIT = 1024, SPINS_PER_YIELD = 256 };
static const double spin_seconds = 200e-6;

struct worker {
    _Alignas(CACHE_LINE) struct pool *pool;
    pthread_t thread;
    int index;
    struct pool_prefetch prefetch;
    size_t fetched; // of each of its runs
};

// Threads claim tasks from an atomic counter. Idle workers spin for `spin_seconds`, then sleep.
// There is no barrier: a loop ends when its tasks are done, so a worker that the system has
// descheduled delays the loop only if it has claimed a task.
struct pool {
    _Alignas(CACHE_LINE) atomic_int unclaimed;
    pool_task *task;
    void *context;
    int count;
    _Alignas(CACHE_LINE) atomic_int unfinished;
    _Alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    _Atomic double expected;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int threads;
    struct worker *workers;
};

void pool_relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Asks for the next line of each run. False if there is none.
static bool prefetch_more(struct worker *worker) {
    const struct pool_prefetch *prefetch = &worker->prefetch;
    if (worker->fetched >= prefetch->length)
        return false;
    uintptr_t line = (uintptr_t)prefetch->start + worker->fetched;
    for (int run = 0; run < prefetch->runs; run++, line += prefetch->stride)
        __builtin_prefetch((const void *)line, 0, 2); // NOLINT(*-no-int-to-ptr)
    worker->fetched += FETCHED_LINE;
    return true;
}

void pool_prefetch_when_idle(struct pool *pool, int thread, struct pool_prefetch prefetch) {
    pool->workers[thread].prefetch = prefetch;
    pool->workers[thread].fetched = 0;
}

static void run_tasks(struct pool *pool, int thread) {
    while (atomic_load_explicit(&pool->unclaimed, memory_order_relaxed) > 0) {
        // Unlike compare-and-swap, this never retries under contention. The count may go negative.
        int left = atomic_fetch_sub(&pool->unclaimed, 1);
        if (left <= 0)
            break;
        // The loop cannot end while this task is unfinished, so these fields are stable.
        pool->task(pool->context, pool->count - left, thread);
        atomic_fetch_sub(&pool->unfinished, 1);
    }
}

static bool has_work(struct pool *pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static void wait_for_work(struct worker *worker) {
    struct pool *pool = worker->pool;
    while (!has_work(pool) && prefetch_more(worker))
        continue;
    double deadline = 0;
    for (unsigned spins = 1; !has_work(pool); spins++) {
        pool_relax(spins);
        if (spins % SPINS_PER_YIELD)
            continue;
        double now = system_seconds(), early = atomic_load(&pool->expected) - now;
        if (deadline == 0)
            deadline = now + spin_seconds;
        if (now < deadline || fabs(early) <= spin_seconds)
            continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_work(pool))
            system_cond_wait(&pool->wake, &pool->mutex,
                             early > 0 ? now + early - spin_seconds : INFINITY);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->mutex);
        deadline = 0;
    }
}

static void *work(void *argument) {
    struct worker *worker = argument;
    while (!atomic_load(&worker->pool->closing)) {
        run_tasks(worker->pool, worker->index);
        wait_for_work(worker);
    }
    return NULL;
}

static void wake_sleepers(struct pool *pool) {
    if (!atomic_load(&pool->sleepers))
        return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

enum status pool_open(int threads, struct pool **opened, struct error *error) {
    if (threads < 0 || threads > THREAD_LIMIT)
        return FAIL(error, STATUS_ARGUMENT, "%d threads asked for; the limit is %d", threads,
                    THREAD_LIMIT);
    if (threads == 0)
        threads = system_cores();
    struct pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    struct worker *workers = aligned_alloc(CACHE_LINE, (size_t)threads * sizeof *workers);
    if (!pool || !workers) {
        free(pool);
        free(workers);
        return FAIL_MEMORY(error);
    }
    *pool = (struct pool){.threads = 1, .workers = workers};
    *workers = (struct worker){.pool = pool};
    pthread_mutex_init(&pool->mutex, NULL);
    system_cond_init(&pool->wake);
    for (; pool->threads < threads; pool->threads++) {
        struct worker *worker = &workers[pool->threads];
        *worker = (struct worker){.pool = pool, .index = pool->threads};
        int fault = system_start_thread(&worker->thread, work, worker);
        if (fault) {
            pool_close(pool);
            return FAIL(error, STATUS_MEMORY, "cannot start %d threads: %s", threads,
                        strerror(fault));
        }
    }
    *opened = pool;
    return STATUS_OK;
}

int pool_threads(const struct pool *pool) {
    return pool->threads;
}

void pool_run(struct pool *pool, int count, pool_task *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    assert(!atomic_load(&pool->unfinished)); // one caller at a time, and not from a task
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    atomic_store(&pool->unclaimed, count);
    wake_sleepers(pool);
    run_tasks(pool, 0);
    while (atomic_load(&pool->unfinished) > 0 && prefetch_more(pool->workers))
        continue;
    for (unsigned spins = 1; atomic_load(&pool->unfinished) > 0; spins++)
        pool_relax(spins);
}

void pool_expect(struct pool *pool, double time) {
    atomic_store(&pool->expected, time);
}

void pool_close(struct pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->threads; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->workers);
    free(pool);
}

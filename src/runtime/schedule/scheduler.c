#include "runtime/schedule/scheduler.h"

#include "base/system.h"
#include "runtime/schedule/admission.h"
#include "runtime/schedule/kv_budget.h"
#include "runtime/schedule/media_memory.h"
#include "runtime/schedule/step.h"

#include <assert.h>
#include <stdlib.h>

// Pages are written to the cache folder when the engine is idle, or one every this many steps.
enum { STEPS_BETWEEN_SAVES = 16 };

static void publish_stats(struct scheduler *scheduler) {
    struct scheduler_stats *stats = &scheduler->stats;
    stats->running = jobs_count(scheduler->running);
    stats->waiting = jobs_count(scheduler->waiting);
    stats->active_bytes = scheduler->pages.active_bytes;
    stats->cached_bytes = scheduler->pages.cached_bytes;
    stats->store_errors = scheduler->store ? scheduler->store->errors : 0;
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->published = *stats;
    pthread_mutex_unlock(&scheduler->mutex);
}

// A lost GPU fails whichever call comes next, and a refused page then looks like a full cache. So
// such failures are traced to the device, and once it is lost every job fails with that as the
// cause.
static void blame_lost_device(struct scheduler *scheduler, struct job *job) {
    struct backend *backend = scheduler->executor->backend;
    bool suspect = job->end == JOB_FAILED &&
                   (job->error.status == STATUS_DEVICE || job->error.status == STATUS_MEMORY);
    struct error lost;
    if (suspect && scheduler->lost.status == STATUS_OK &&
        backend_check_device(backend, &lost) != STATUS_OK) {
        pthread_mutex_lock(&scheduler->mutex);
        scheduler->lost = lost;
        pthread_mutex_unlock(&scheduler->mutex);
    }
    if (scheduler->lost.status != STATUS_OK &&
        (suspect || (job->end == JOB_RUNNING && job != scheduler->encoding))) {
        job->error = scheduler->lost;
        job->end = JOB_FAILED;
    }
}

// Removes the jobs that have ended or been cancelled from a queue, and calls their finish hooks.
static void retire_finished(struct scheduler *scheduler, struct job **link) {
    while (*link) {
        struct job *job = *link;
        if (job->end == JOB_RUNNING && job != scheduler->encoding && atomic_load(job->cancelled))
            job->end = JOB_CANCELLED;
        blame_lost_device(scheduler, job);
        if (job->end == JOB_RUNNING) {
            link = &job->next;
            continue;
        }
        *link = job->next;
        scheduler_release(scheduler, job);
        scheduler->stats.cached_tokens += (uint64_t)job->cached_tokens;
        if (job->started != 0)
            scheduler->stats.prompt_tokens += (uint64_t)job->sequence.prompt_length;
        publish_stats(scheduler);
        job->hooks.finish(job->hooks.context);
    }
}

static bool save_next(struct scheduler *scheduler) {
    return scheduler->store && prefix_store_save_next(scheduler->store, &scheduler->cache);
}

// Called with the mutex held.
static bool is_idle(const struct scheduler *scheduler) {
    return !scheduler->closing && !scheduler->arrivals && !scheduler->waiting &&
           !scheduler->running && !scheduler->reclaim_asked &&
           scheduler->flushes_asked == scheduler->flushes_done;
}

// Called with the mutex held.
static void answer_flushes(struct scheduler *scheduler) {
    uint64_t asked = scheduler->flushes_asked;
    if (asked == scheduler->flushes_done)
        return;
    pthread_mutex_unlock(&scheduler->mutex);
    while (save_next(scheduler))
        continue;
    publish_stats(scheduler);
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->flushes_done = asked;
    pthread_cond_broadcast(&scheduler->flushed);
}

static void save_while_idle(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->mutex);
    for (bool saving = true; saving && is_idle(scheduler);) {
        pthread_mutex_unlock(&scheduler->mutex);
        saving = save_next(scheduler);
        publish_stats(scheduler);
        pthread_mutex_lock(&scheduler->mutex);
    }
    pthread_mutex_unlock(&scheduler->mutex);
}

// Sleeps until there is work, and moves new jobs to the waiting queue. Returns false when the
// scheduler is closing.
static bool take_arrivals(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->mutex);
    while (is_idle(scheduler))
        pthread_cond_wait(&scheduler->work, &scheduler->mutex);
    answer_flushes(scheduler);
    scheduler->published.waiting += jobs_count(scheduler->arrivals);
    *jobs_end(&scheduler->waiting) = scheduler->arrivals;
    scheduler->arrivals = NULL;
    scheduler->reclaim_asked = false;
    bool open = !scheduler->closing;
    pthread_mutex_unlock(&scheduler->mutex);
    return open;
}

static void iterate(struct scheduler *scheduler) {
    retire_finished(scheduler, &scheduler->waiting);
    scheduler_sync_budget(scheduler);
    if (scheduler_admit(scheduler))
        scheduler_sync_budget(scheduler);
    publish_stats(scheduler);
    scheduler_step(scheduler);
    retire_finished(scheduler, &scheduler->running);
    if (!scheduler->running)
        scheduler_sync_budget(scheduler);
}

struct time_slice {
    struct scheduler *scheduler;
    double resumed;       // when the tower last resumed
    double tower_seconds; // that it has run for
    double owed;          // seconds due to the other jobs
};

// A tower may run for seconds on a CPU. The back end calls this between its ops, and the other jobs
// take steps until they have had as much time as the tower.
static enum status pause_tower(void *context, struct error *error) {
    struct time_slice *time_slice = context;
    struct scheduler *scheduler = time_slice->scheduler;
    double now = system_seconds();
    time_slice->tower_seconds += now - time_slice->resumed;
    time_slice->owed += now - time_slice->resumed;
    while (time_slice->owed > 0 && take_arrivals(scheduler)) {
        uint64_t steps = scheduler->stats.steps;
        iterate(scheduler);
        double before = now;
        now = system_seconds();
        time_slice->owed = scheduler->stats.steps == steps ? 0 : time_slice->owed - (now - before);
    }
    time_slice->resumed = now;
    return atomic_load(scheduler->encoding->cancelled) ? FAIL(error, STATUS_CANCELLED, "cancelled")
                                                       : STATUS_OK;
}

static enum status encode(struct scheduler *scheduler, struct job *job, struct error *error) {
    const struct soft_span *span = job->soft.next;
    enum status status;
    do
        status = encoder_load(scheduler->encoder, span->tower, span->count, error);
    while (scheduler_shrink_caches(scheduler, status));
    TRY(status);
    struct time_slice time_slice = {scheduler, .resumed = system_seconds()};
    struct batch hooks = {.pause = pause_tower, .pause_context = &time_slice};
    TRY(encoder_run(scheduler->encoder, span->tower, &span->input, span->key, &hooks,
                    &job->soft.result, error));
    job->soft.result->complete = job->soft.reuses;
    job->encoded_tokens += span->count;
    job->encode_seconds += time_slice.tower_seconds + system_seconds() - time_slice.resumed;
    return STATUS_OK;
}

static bool awaits_soft_tokens(const struct job *job) {
    while (job && !job->soft.next)
        job = job->next;
    return job;
}

// Runs a tower for the oldest job that is waiting for one.
static void encode_next(struct scheduler *scheduler) {
    // With offloaded experts, the memory of an idle tower is better spent on slots.
    if (scheduler->experts && !awaits_soft_tokens(scheduler->running))
        while (encoder_unload(scheduler->encoder, NULL, 0))
            continue;
    struct job *job = jobs_first_needing(scheduler->running, SOFT_NEEDS_ENCODING);
    if (!job)
        return;
    if (!soft_rows(&job->soft, &scheduler->encoder->results)) {
        if (!scheduler_allocate_media(scheduler, job))
            return;
        scheduler->encoding = job;
        enum status status = encode(scheduler, job, &job->error);
        scheduler->encoding = NULL;
        if (file_watch_check(scheduler->files, &job->error) != STATUS_OK)
            status = STATUS_IO;
        if (status != STATUS_OK) {
            error_prefix(&job->error, "%s", job->soft.next->name);
            job->end = status == STATUS_CANCELLED ? JOB_CANCELLED : JOB_FAILED;
        }
    }
    job->soft.need = SOFT_NEEDS_NOTHING;
}

// The scheduler's thread.
static void *serve(void *context) {
    struct scheduler *scheduler = context;
    while (take_arrivals(scheduler)) {
        iterate(scheduler);
        encode_next(scheduler);
        if (scheduler->stats.steps % STEPS_BETWEEN_SAVES == 0)
            save_next(scheduler);
        save_while_idle(scheduler);
    }
    while (save_next(scheduler))
        continue;
    return NULL;
}

static void destroy(struct scheduler *scheduler) {
    while (prefix_cache_evict(&scheduler->cache))
        continue;
    assert(!scheduler->pages.active_bytes && !scheduler->pages.cached_bytes);
    pages_free(&scheduler->pages);
    budget_free(&scheduler->budget);
    pthread_cond_destroy(&scheduler->work);
    pthread_cond_destroy(&scheduler->flushed);
    pthread_mutex_destroy(&scheduler->mutex);
    free(scheduler->sampler_scratch);
    free(scheduler);
}

static void shrink_experts(void *experts, uint64_t bytes) {
    expert_offload_shrink(experts, bytes);
}

static bool yield_experts(void *experts) {
    return expert_offload_yield(experts);
}

enum status scheduler_open(const struct scheduler_parts *parts,
                           const struct scheduler_memory *memory, struct scheduler **opened,
                           struct error *error) {
    struct executor *executor = parts->executor;
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return FAIL_MEMORY(error);
    scheduler->executor = executor;
    scheduler->experts = parts->experts;
    scheduler->store = parts->store;
    scheduler->encoder = parts->encoder;
    scheduler->speculation.drafter = parts->drafter;
    scheduler->planned = *memory;
    scheduler->pages = pages_for(executor->backend, executor->program);
    scheduler->pages.limit = scheduler->kv_limit = memory->kv_limit;
    scheduler->files = parts->files;
    budget_init(&scheduler->budget, memory->request_bytes, memory->request_kv_bytes);
    scheduler->pages.reclaim = parts->experts ? shrink_experts : NULL;
    scheduler->pages.yield = parts->experts ? yield_experts : NULL;
    scheduler->pages.reclaim_context = parts->experts;
    // An assistant's window starts one position before that of the target's next row.
    if (parts->drafter && parts->drafter->assistant)
        pages_widen_windows(&scheduler->pages, 1);
    prefix_cache_init(&scheduler->cache, &scheduler->pages, memory->prefix_cache_limit);
    pthread_mutex_init(&scheduler->mutex, NULL);
    pthread_cond_init(&scheduler->work, NULL);
    pthread_cond_init(&scheduler->flushed, NULL);
    scheduler->sampler_scratch =
        malloc((size_t)executor->vocabulary * sizeof *scheduler->sampler_scratch);
    if (!scheduler->sampler_scratch ||
        system_start_thread(&scheduler->thread, serve, scheduler) != 0) {
        destroy(scheduler);
        return FAIL(error, STATUS_MEMORY, "out of memory: cannot start the engine's thread");
    }
    *opened = scheduler;
    return STATUS_OK;
}

void scheduler_close(struct scheduler *scheduler) {
    if (!scheduler)
        return;
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->closing = true;
    pthread_cond_signal(&scheduler->work);
    pthread_mutex_unlock(&scheduler->mutex);
    pthread_join(scheduler->thread, NULL);
    assert(!scheduler->running && !scheduler->waiting);
    destroy(scheduler);
}

void scheduler_submit(struct scheduler *scheduler, struct job *job) {
    assert(job->end == JOB_RUNNING && !job->hooks.token != !job->hooks.logits);
    pthread_mutex_lock(&scheduler->mutex);
    job->next = NULL;
    *jobs_end(&scheduler->arrivals) = job;
    pthread_cond_signal(&scheduler->work);
    pthread_mutex_unlock(&scheduler->mutex);
}

void scheduler_flush(struct scheduler *scheduler) {
    if (!scheduler->store)
        return;
    pthread_mutex_lock(&scheduler->mutex);
    uint64_t ticket = ++scheduler->flushes_asked;
    pthread_cond_signal(&scheduler->work);
    while (scheduler->flushes_done < ticket)
        pthread_cond_wait(&scheduler->flushed, &scheduler->mutex);
    pthread_mutex_unlock(&scheduler->mutex);
}

static void ask_to_reclaim(void *context) {
    struct scheduler *scheduler = context;
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->reclaim_asked = true;
    pthread_cond_signal(&scheduler->work);
    pthread_mutex_unlock(&scheduler->mutex);
}

enum status scheduler_reserve_bytes(struct scheduler *scheduler, uint64_t bytes, int timeout_ms,
                                    struct error *error) {
    return budget_reserve(&scheduler->budget, bytes, timeout_ms, ask_to_reclaim, scheduler, error);
}

enum status scheduler_check(struct scheduler *scheduler, struct error *error) {
    pthread_mutex_lock(&scheduler->mutex);
    enum status status = scheduler->lost.status;
    if (status != STATUS_OK)
        *error = scheduler->lost;
    pthread_mutex_unlock(&scheduler->mutex);
    return status;
}

struct scheduler_stats scheduler_read_stats(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->mutex);
    struct scheduler_stats stats = scheduler->published;
    stats.waiting += jobs_count(scheduler->arrivals);
    pthread_mutex_unlock(&scheduler->mutex);
    return stats;
}

#include "runtime/schedule/drafter.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

// After a draft that was accepted whole, a model with its own cache is this many tokens behind.
enum { USUAL_LAG = 2 };

enum status drafter_open(struct executor *executor, struct executor *target,
                         const struct assistant *assistant, uint64_t kv_limit,
                         struct drafter **opened, struct error *error) {
    struct drafter *drafter = *opened = calloc(1, sizeof *drafter);
    if (!drafter)
        return FAIL_MEMORY(error);
    drafter->executor = executor;
    drafter->target = target;
    drafter->assistant = assistant;
    drafter->pages = pages_for(executor->backend, executor->program);
    drafter->pages.limit = kv_limit;
    prefix_cache_init(&drafter->cache, &drafter->pages, kv_limit / 2);
    if (!assistant || !assistant->centroids_used)
        return STATUS_OK;
    return centroid_head_init(&drafter->head, assistant, executor->vocabulary,
                              executor->lookups.pool, &drafter->arena, error);
}

void drafter_close(struct drafter *drafter) {
    if (!drafter)
        return;
    while (prefix_cache_evict(&drafter->cache))
        continue;
    pages_free(&drafter->pages);
    arena_free(&drafter->arena);
    free(drafter);
}

static size_t state_size(const struct drafter *drafter) {
    return sizeof(float) *
           (size_t)drafter->target->program->values[drafter->assistant->target_state].width;
}

enum status drafter_add_job(struct drafter *drafter, struct job *job, struct error *error) {
    struct sequence *target = &job->sequence;
    if (drafter->assistant) {
        job->draft.state = arena_alloc(&target->arena, 1, state_size(drafter));
        return job->draft.state ? STATUS_OK : FAIL_MEMORY(error);
    }
    TRY(sequence_init(&job->draft.sequence, &drafter->cache, target->uses_cache, target->tokens,
                      target->length, job->length_limit, error));
    job->draft.sequence.tokens = target->tokens;
    job->draft.sequence.salt = target->salt;
    job->draft.sequence.snapshots = target->snapshots;
    return STATUS_OK;
}

void drafter_release(struct job *job) {
    if (job->draft.sequence.cache)
        sequence_release(&job->draft.sequence, false);
    job->draft.written = 0;
}

// Related models may pad their vocabularies differently.
static bool knows_tokens(const struct drafter *drafter, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++)
        if (tokens[i] >= drafter->executor->vocabulary)
            return false;
    return true;
}

enum status drafter_prepare(struct drafter *drafter, struct job *job, int length, bool *ready,
                            struct error *error) {
    *ready = drafter->assistant;
    struct executor *executor = drafter->executor;
    struct sequence *own = &job->draft.sequence;
    if (drafter->assistant || job->sequence.length + length > executor->limits.context)
        return STATUS_OK;
    own->length = job->sequence.length;
    if (!own->computed)
        sequence_resume(own);
    int lag = own->length - own->computed, rows = MIN(lag - 1, executor->limits.rows[ROWS_ALL]);
    if (!knows_tokens(drafter, own->tokens + own->computed, rows + 1))
        return STATUS_OK;
    if (lag > USUAL_LAG) {
        if (!sequence_reserve(own, rows))
            return STATUS_OK;
        sequence_plan_step(own, rows);
        executor_clear(executor);
        executor_add(executor, sequence_rows(own, own->computed, rows), 0, 0);
        TRY(executor_run(executor, error));
        sequence_advance(own, rows);
    }
    *ready =
        rows + 1 == lag && sequence_reserve_draft(own, own->length - own->computed + length - 1);
    return STATUS_OK;
}

static void add_assistant_row(struct drafter *drafter, struct job *job, int index) {
    struct executor *executor = drafter->executor;
    int position = job->sequence.computed + (drafter->assistant->stores ? index : -1);
    struct batch_rows row = sequence_rows(&job->sequence, position, 1);
    row.tokens = job->sequence.tokens + job->sequence.length - 1 + index;
    job_add_rows(job, executor, row, 1, MAX(drafter->assistant->centroids_used, 1));
    int input = program_find(executor->program, VALUE_DRAFT_INPUT);
    char *rows = (char *)executor->backend->functions->input(executor->plan, input);
    size_t size = state_size(drafter),
           stride = sizeof(float) * executor->program->values[input].width;
    // The state ends the row, which may begin with the token's embedding.
    memcpy(rows + ((size_t)job->first_output + 1) * stride - size, job->draft.state, size);
}

static void add_own_rows(struct drafter *drafter, struct job *job, int index) {
    struct sequence *own = &job->draft.sequence;
    int first = index ? job->draft.written : own->computed;
    job->draft.written = own->length + index;
    job->first_output = executor_add(drafter->executor,
                                     sequence_rows(own, first, job->draft.written - first), 1, 1);
}

static enum status take_guess(struct drafter *drafter, struct job *job, int index,
                              struct error *error) {
    const struct executor *executor = drafter->executor;
    const struct assistant *assistant = drafter->assistant;
    const struct candidate *best = executor_candidates(executor, job->first_output);
    int32_t token = best->token;
    if (assistant && assistant->centroids_used) {
        TRY(executor_read(executor, assistant->query, job->first_output, drafter->head.query,
                          error));
        token = centroid_head_choose(&drafter->head, best);
    }
    job->sequence.tokens[job->sequence.length + index] =
        MIN(token, drafter->target->vocabulary - 1);
    if (!assistant || index + 1 == job->draft.length)
        return STATUS_OK;
    return executor_read(executor, assistant->next_state, job->first_output, job->draft.state,
                         error);
}

enum status drafter_propose(struct drafter *drafter, struct job *jobs, int index,
                            struct error *error) {
    executor_clear(drafter->executor);
    for (struct job *job = jobs; job; job = job->next)
        if (index < job->draft.length)
            (drafter->assistant ? add_assistant_row : add_own_rows)(drafter, job, index);
    TRY(executor_run(drafter->executor, error));
    for (struct job *job = jobs; job; job = job->next)
        if (index < job->draft.length)
            TRY(take_guess(drafter, job, index, error));
    return STATUS_OK;
}

enum status drafter_update(struct drafter *drafter, struct job *job, int output,
                           struct error *error) {
    if (drafter->assistant)
        return executor_read(drafter->target, drafter->assistant->target_state, output,
                             job->draft.state, error);
    struct sequence *own = &job->draft.sequence;
    int accepted = MIN(job->draft.written, job->sequence.computed);
    if (accepted > own->computed)
        sequence_advance(own, accepted - own->computed);
    job->draft.written = 0;
    return STATUS_OK;
}

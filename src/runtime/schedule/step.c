#include "runtime/schedule/step.h"

#include "base/numbers.h"
#include "base/system.h"
#include "runtime/schedule/admission.h"
#include "runtime/schedule/kv_budget.h"
#include "runtime/schedule/media_memory.h"

#include <assert.h>

// Where prefills and decodes share a batch, the prefills get at most this fraction of its rows.
enum { SHARED_STEP_DIVISOR = 4 };
// While every prompt has more than LONG_PROMPT tokens and a whole batch to go, only one step in
// DECODES_PER_PREFILL has prefill rows. Shorter prompts are not held back: they soon join the
// decodes, which raises throughput.
enum { LONG_PROMPT = 1024, DECODES_PER_PREFILL = 8 };

static int tokens_left(const struct job *job) {
    return job->sequence.length - job->sequence.computed;
}

static bool may_run(const struct scheduler *scheduler, const struct job *job) {
    return job->end == JOB_RUNNING && job != scheduler->encoding;
}

// Skips the part of the prompt that the prefix cache has. It is called at every step, since another
// job may have computed more of the same prompt.
static void skip_cached(struct scheduler *scheduler, struct job *job) {
    struct sequence *sequence = &job->sequence;
    bool first = job->started == 0;
    if (first)
        job->started = system_seconds();
    if (first && scheduler->store && sequence->uses_cache)
        prefix_store_restore(scheduler->store, &scheduler->cache, sequence->salt, sequence->tokens,
                             sequence->length - 1);
    int before = sequence->computed, matched = sequence_resume(sequence);
    if (first)
        job->matched_tokens = matched;
    if (first && scheduler_check_media(scheduler, job, &job->error) != STATUS_OK)
        job->end = JOB_FAILED;
    if (sequence->length == sequence->prompt_length)
        job->cached_tokens = (before ? job->cached_tokens : 0) + sequence->computed - before;
}

// Gives the job up to `most` more rows in this step, with their pages, and takes them from
// `rows_left`. A scoring job wants output from every row, and any other only from its last token.
static void schedule_rows(struct scheduler *scheduler, struct job *job, int most,
                          int rows_left[ROW_SET_COUNT]) {
    most = MIN(most, MIN(rows_left[ROWS_ALL], job->hooks.logits ? rows_left[ROWS_OUTPUT] : most));
    if (!most || !rows_left[ROWS_OUTPUT])
        return;
    int left = tokens_left(job), rows = MIN(MIN(left, job->chunk), job->rows + most);
    rows = soft_limit_rows(&job->soft, &scheduler->encoder->results, job->sequence.computed, rows);
    if (job->rows)
        job->soft.need = SOFT_NEEDS_NOTHING; // it can advance in this step
    if (rows <= job->rows || !scheduler_allocate_pages(scheduler, job, rows))
        return;
    int outputs = job->hooks.logits ? rows : rows == left;
    rows_left[ROWS_ALL] -= rows - job->rows;
    rows_left[ROWS_OUTPUT] -= outputs - (job->rows ? job->outputs : 0);
    assert(rows_left[ROWS_ALL] >= 0 && rows_left[ROWS_OUTPUT] >= 0);
    job->rows = rows;
    job->outputs = outputs;
}

static void fail_step(struct scheduler *scheduler, const struct error *error) {
    for (struct job *job = scheduler->running; job; job = job->next) {
        if (job->rows)
            job_fail(job, error);
        job->rows = 0;
    }
}

// Gives a row to each decoding job that has not had its turn in this step, as far as there are
// rows, and then adds drafts. Returns how many jobs got a row.
static int schedule_decodes(struct scheduler *scheduler, int rows_left[ROW_SET_COUNT]) {
    int before = rows_left[ROWS_ALL];
    for (struct job *job = scheduler->running; job && rows_left[ROWS_ALL]; job = job->next) {
        if (!job->considered && may_run(scheduler, job) && job_is_decoding(job))
            schedule_rows(scheduler, job, 1, rows_left);
        job->considered = true;
    }
    int decoding = before - rows_left[ROWS_ALL];
    struct error error;
    if (speculation_add_drafts(&scheduler->speculation, scheduler->running, decoding,
                               scheduler_draft_limit(scheduler, decoding), rows_left,
                               &error) != STATUS_OK)
        fail_step(scheduler, &error);
    return decoding;
}

// Of the prompts not yet considered in this step, the one with the fewest tokens left; or NULL.
static struct job *shortest_prompt(const struct scheduler *scheduler) {
    struct job *shortest = NULL;
    for (struct job *job = scheduler->running; job; job = job->next)
        if (!job->considered && (!shortest || tokens_left(job) < tokens_left(shortest)))
            shortest = job;
    return shortest;
}

// Whether another job computes this job's next page in this step. This one then waits and takes the
// page from the prefix cache, so a shared prefix is computed once.
static bool shares_prefix_in_flight(const struct scheduler *scheduler, const struct job *job) {
    for (const struct job *other = scheduler->running; other; other = other->next)
        if (other->rows && other != job && !job_is_decoding(other) &&
            sequence_shares_next_page(&job->sequence, &other->sequence))
            return true;
    return false;
}

// The oldest prompt gets half of the rows, so that none starves. The rest go to the shortest first,
// so that none waits behind a long one.
static void schedule_prefills(struct scheduler *scheduler, bool decoding,
                              int rows_left[ROW_SET_COUNT]) {
    struct job *oldest = NULL;
    for (struct job *job = scheduler->running; job; job = job->next) {
        bool prefills = may_run(scheduler, job) && !job_is_decoding(job);
        if (prefills)
            skip_cached(scheduler, job);
        job->considered = !prefills || job->end != JOB_RUNNING;
        if (!oldest && !job->considered)
            oldest = job;
    }
    if (!oldest)
        return;
    bool all_long = tokens_left(shortest_prompt(scheduler)) >
                    MAX(scheduler->executor->limits.rows[ROWS_ALL], LONG_PROMPT);
    if (decoding && all_long && ++scheduler->decode_steps < DECODES_PER_PREFILL)
        return;
    scheduler->decode_steps = 0;
    int share = rows_left[oldest->hooks.logits ? ROWS_OUTPUT : ROWS_ALL];
    schedule_rows(scheduler, oldest, DIVIDE_UP(share, 2), rows_left);
    for (struct job *job; rows_left[ROWS_ALL] && (job = shortest_prompt(scheduler));) {
        job->considered = true;
        if (job->end == JOB_RUNNING && (job->rows || !shares_prefix_in_flight(scheduler, job)))
            schedule_rows(scheduler, job, rows_left[ROWS_ALL], rows_left);
    }
}

// Expert slots are freed as soon as a page needs their memory, but they grow back only here.
static enum status execute(struct scheduler *scheduler, struct executor *executor,
                           struct error *error) {
    if (!scheduler->experts)
        return executor_run(executor, error);
    if (executor == scheduler->executor && scheduler->planned.narrows_plan)
        TRY(scheduler_resize_plan(scheduler, error));
    TRY(scheduler_resize_experts(scheduler, error));
    enum status status = executor_run(executor, error);
    scheduler->stats.experts = expert_offload_counts(scheduler->experts);
    return status;
}

static void take_results(struct scheduler *scheduler, struct executor *executor, struct job *job) {
    int length = job->sequence.length;
    job_take_results(job, executor, scheduler->sampler_scratch);
    soft_advance(&job->soft, &scheduler->encoder->results, job->sequence.computed);
    int sampled = job->sequence.length - length;
    if (sampled && job->end == JOB_RUNNING &&
        speculation_update(&scheduler->speculation, job, sampled, &job->error) != STATUS_OK)
        job->end = JOB_FAILED;
    scheduler->stats.generated_tokens += (uint64_t)sampled;
    job->rows = 0;
}

static void add_rows(struct scheduler *scheduler, struct executor *executor, struct job *job) {
    struct sequence *sequence = &job->sequence;
    bool samples = job->outputs && job->hooks.token;
    sequence_plan_step(sequence, job->rows);
    job_add_rows(job, executor, sequence_rows(sequence, sequence->computed, job->rows),
                 job->outputs, samples ? sampler_candidates(&job->sampler, job->hooks.mask) : 0);
    for (int i = 0, next = sequence->computed + job->rows - job->outputs + 1;
         samples && i < job->outputs; i++)
        executor_draw(executor, job->first_output + i, sampler_draw(&job->sampler, next + i));
    executor_adapt(executor, job->adapter);
    const struct soft_span *span = job->soft.next;
    if (span && span->first < sequence->computed + job->rows)
        executor_supply(executor,
                        (struct supply){span->first, span->count,
                                        soft_rows(&job->soft, &scheduler->encoder->results),
                                        span->two_way, .deep = span->tower});
}

// Runs the rows that have been scheduled, if there are any.
static void run_batch(struct scheduler *scheduler, struct executor *executor) {
    executor_clear(executor);
    bool only_decoding = true;
    for (struct job *job = scheduler->running; job; job = job->next) {
        only_decoding &= !job->rows || job_is_decoding(job);
        if (job->rows)
            add_rows(scheduler, executor, job);
    }
    if (!executor->batch.sequence_count)
        return;
    struct error error;
    struct expert_counts before = scheduler->stats.experts;
    double start = system_seconds();
    enum status status = execute(scheduler, executor, &error);
    scheduler->stats.steps++;
    // If the model's files have changed, the step may have read other weights, so it is discarded.
    if (file_watch_check(scheduler->files, &error) != STATUS_OK || status != STATUS_OK) {
        fail_step(scheduler, &error);
        return;
    }
    const struct batch *batch = &executor->batch;
    if (only_decoding)
        draft_costs_record_step(&scheduler->speculation.costs, batch->sequence_count,
                                batch->rows[ROWS_ALL] - batch->sequence_count,
                                system_seconds() - start);
    for (struct job *job = scheduler->running; job; job = job->next) {
        if (job->rows && job_is_decoding(job))
            expert_counts_add(&job->decode_experts, &scheduler->stats.experts, &before);
        if (job->rows)
            take_results(scheduler, executor, job);
    }
    // Waking a thread is slow, and one that reads many sessions would otherwise be woken for each.
    for (struct job *job = scheduler->running; job; job = job->next)
        if (job->hooks.announce)
            job->hooks.announce(job->hooks.context);
}

// A two-way image must be computed in one step. If it is longer than its job's share of a batch, it
// gets a step to itself, with a temporary wider plan if need be.
static void run_own_step(struct scheduler *scheduler, struct job *job) {
    int rows = soft_span_end(job->soft.next) - job->sequence.computed;
    struct plan_limits limits;
    bool widens = scheduler_needs_wider_plan(scheduler, job, rows, &limits);
    if (!scheduler_allocate_pages(scheduler, job, rows) ||
        (widens && !scheduler_allocate_media(scheduler, job)))
        return;
    struct executor *usual = scheduler->executor, wide = {0};
    enum status status = STATUS_OK;
    for (bool tries = widens; tries; tries = scheduler_shrink_caches(scheduler, status)) {
        executor_free(&wide);
        status = executor_init(&wide, usual->backend, usual->lookups.pool, usual->program, &limits,
                               usual->bindings, false, &job->error);
    }
    if (status != STATUS_OK) {
        job->end = JOB_FAILED;
    } else {
        job->rows = rows;
        job->outputs = job->hooks.logits ? rows : 0;
        run_batch(scheduler, widens ? &wide : usual);
    }
    executor_free(&wide);
}

// Runs the decodes in batches of up to `most` rows. Returns how many jobs decoded.
static int run_decodes(struct scheduler *scheduler, int most) {
    for (int decoding = 0;;) {
        int rows_left[ROW_SET_COUNT] = {most, scheduler->executor->limits.rows[ROWS_OUTPUT]};
        int count = schedule_decodes(scheduler, rows_left);
        run_batch(scheduler, scheduler->executor);
        decoding += count;
        if (count < most)
            return decoding;
    }
}

// A generated row has the same bits whatever its neighbours only in batches of up to
// `repeatable_rows`. Where a full batch is larger, as on a GPU, the decodes run in batches of their
// own, and the prefills in the next.
void scheduler_step(struct scheduler *scheduler) {
    const int *limits = scheduler->executor->limits.rows;
    int repeatable = scheduler->executor->backend->repeatable_rows, decoding;
    int rows_left[ROW_SET_COUNT] = {limits[ROWS_ALL], limits[ROWS_OUTPUT]};
    for (struct job *job = scheduler->running; job; job = job->next)
        job->considered = false;
    if (repeatable < limits[ROWS_ALL]) {
        decoding = run_decodes(scheduler, repeatable);
    } else {
        decoding = schedule_decodes(scheduler, rows_left);
        if (decoding)
            rows_left[ROWS_ALL] =
                MIN(rows_left[ROWS_ALL], DIVIDE_UP(limits[ROWS_ALL], SHARED_STEP_DIVISOR));
    }
    schedule_prefills(scheduler, decoding, rows_left);
    run_batch(scheduler, scheduler->executor);
    struct job *job = jobs_first_needing(scheduler->running, SOFT_NEEDS_OWN_STEP);
    if (job)
        run_own_step(scheduler, job);
}

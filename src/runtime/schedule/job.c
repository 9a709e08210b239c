#include "runtime/schedule/job.h"

#include "base/system.h"
#include "runtime/sample/logits.h"

#include <assert.h>

void job_fail(struct job *job, const struct error *error) {
    job->end = JOB_FAILED;
    job->error = *error;
}

void job_add_rows(struct job *job, struct executor *executor, struct batch_rows rows, int outputs,
                  int candidates) {
    int first_row = executor->batch.rows[ROWS_ALL];
    job->first_output = executor_add(executor, rows, outputs, candidates);
    if (job->soft.count)
        soft_coordinates(&job->soft, rows.position, rows.count, executor->coordinates + first_row);
}

static enum status deliver_logits(struct job *job, struct executor *executor, struct error *error) {
    struct sequence *sequence = &job->sequence;
    for (int i = 0; i < job->outputs && job->end == JOB_RUNNING; i++) {
        if (sequence->computed + i < job->delivered)
            continue; // already delivered, before the job was preempted
        job->delivered++;
        TRY(executor_fetch(executor, job->first_output + i, error));
        if (!floats_are_finite(executor->logits, executor->vocabulary))
            return logits_fail(sequence->computed + i, error);
        logits_cap_row(executor->logits, executor->vocabulary, executor->cap);
        if (!job->hooks.logits(job->hooks.context, sequence->computed + i, executor->logits))
            job->end = JOB_CANCELLED;
    }
    sequence_advance(sequence, job->rows);
    if (job->end == JOB_RUNNING && sequence->computed == sequence->length)
        job->end = JOB_FULL;
    return STATUS_OK;
}

struct output {
    struct executor *executor;
    int index;
};

static enum status fetch_output(void *context, const float **logits, struct error *error) {
    struct output *output = context;
    *logits = output->executor->logits;
    return executor_fetch(output->executor, output->index, error);
}

static enum status sample(struct job *job, struct output output, struct scored_token *scratch,
                          struct error *error) {
    struct sequence *sequence = &job->sequence;
    struct sampler_row row = {.candidates = executor_candidates(output.executor, output.index),
                              .fetch = fetch_output,
                              .context = &output,
                              .position = sequence->length,
                              .scratch = scratch,
                              .draw = output.executor->draws[output.index]};
    if (job->hooks.mask)
        TRY(job->hooks.mask(job->hooks.context, &row.mask, error));
    struct choice choice;
    sampler_update_bans(&job->sampler, sequence->tokens, sequence->length);
    TRY(sampler_choose(&job->sampler, &row, &choice, error));
    sampler_note(&job->sampler, choice.token, true);
    int window = job->sampler.sampling.penalty_window, oldest = sequence->length - window;
    if (window && oldest >= 0 && sequence->tokens[oldest] >= 0)
        sampler_forget(&job->sampler, sequence->tokens[oldest], oldest >= sequence->prompt_length);
    job->last_token = system_seconds();
    if (sequence->length == sequence->prompt_length)
        job->first_token = job->last_token;
    assert(sequence->length < job->length_limit);
    sequence->tokens[sequence->length++] = choice.token;

    bool stop = false;
    TRY(job->hooks.token(job->hooks.context, &choice, &stop, error));
    if (stop || sequence->length == job->length_limit)
        job->end = stop ? JOB_STOPPED : JOB_FULL;
    return STATUS_OK;
}

// Samples, and verifies the draft, which lies in `tokens` past the sequence's length. Each row is
// sampled just as it would be without a draft. The next row is valid only if the sampled token is
// the drafted one, so a draft cannot change the answer.
static enum status generate(struct job *job, struct executor *executor,
                            struct scored_token *scratch, struct error *error) {
    struct sequence *sequence = &job->sequence;
    int used = 0;
    for (bool agrees = true; agrees && used < job->outputs && job->end == JOB_RUNNING; used++) {
        int32_t drafted = sequence->tokens[sequence->length];
        TRY(sample(job, (struct output){executor, job->first_output + used}, scratch, error));
        agrees = used + 1 < job->outputs && sequence->tokens[sequence->length - 1] == drafted;
        job->accepted_tokens += agrees;
        if (job->draft.wanted)
            ngrams_update(&job->draft.ngrams, sequence->tokens, sequence->length);
    }
    job->drafted_tokens += job->outputs ? job->outputs - 1 : 0;
    sequence_advance(sequence, job->rows - job->outputs + used);
    return STATUS_OK;
}

void job_take_results(struct job *job, struct executor *executor, struct scored_token *scratch) {
    assert(job->rows > 0 && job->outputs <= job->rows);
    enum status status = job->hooks.logits ? deliver_logits(job, executor, &job->error)
                                           : generate(job, executor, scratch, &job->error);
    if (status == STATUS_OK && job->hooks.progress &&
        job->sequence.computed < job->sequence.prompt_length)
        status = job->hooks.progress(job->hooks.context, &job->error);
    if (status != STATUS_OK)
        job->end = JOB_FAILED;
}

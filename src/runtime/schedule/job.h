// A job is one request as the scheduler sees it. It either generates tokens, or scores its prompt
// by passing on the logits of every position. job.c applies the results of a step to one job.
#ifndef QUERN_RUNTIME_SCHEDULE_JOB_H
#define QUERN_RUNTIME_SCHEDULE_JOB_H

#include "runtime/draft/ngrams.h"
#include "runtime/execute/executor.h"
#include "runtime/experts/expert_cache.h"
#include "runtime/media/soft_tokens.h"
#include "runtime/sample/sampler.h"
#include "runtime/state/sequence.h"

#include <stdatomic.h>

enum job_end {
    JOB_RUNNING,
    JOB_STOPPED, // by its own token hook
    JOB_FULL,    // it has reached `length_limit`
    JOB_CANCELLED,
    JOB_FAILED,
};

// Called on the scheduler's thread. A job has either `token` or `logits`.
struct job_hooks {
    void *context;
    // Sets the tokens that may come next, or leaves NULL for all. Optional.
    enum status (*mask)(void *context, const uint32_t **mask, struct error *error);
    // Takes a sampled token, and may set `*stop`.
    enum status (*token)(void *context, const struct choice *choice, bool *stop,
                         struct error *error);
    // Takes the capped logits of each position of the prompt. False cancels.
    bool (*logits)(void *context, int position, const float *logits);
    // Called after each step that leaves part of the prompt to compute. Optional.
    enum status (*progress)(void *context, struct error *error);
    // Called once all jobs have had a step's results: the time to wake a reader. Optional.
    void (*announce)(void *context);
    // The scheduler's last use of the job.
    void (*finish)(void *context);
};

struct job_draft {
    bool wanted;
    struct ngrams ngrams;
    // The rest is only used with a drafter.
    struct sequence sequence; // in the drafter's own cache
    int written;              // positions there, with those of the unverified draft
    float *state;             // an assistant's input
    int length;               // of the drafter's draft in this step
    float accepted, checked;  // decaying counts of its draft tokens
};

struct job {
    // Set by the owner.
    struct sequence sequence;
    struct sampler sampler;
    struct job_hooks hooks;
    struct job_draft draft;
    struct soft_tokens soft;
    struct adapter_columns adapter;
    const atomic_bool *cancelled;
    int length_limit; // of prompt and reply together; the sequence's capacity
    int chunk;        // most rows in one step

    // For the owner to read when it has finished.
    enum job_end end;
    struct error error;
    int cached_tokens;  // of the prompt, taken from the prefix cache
    int matched_tokens; // of the prompt that the prefix cache knew, usable or not
    int drafted_tokens, accepted_tokens;
    int preemptions;
    int encoded_tokens; // by towers
    double encode_seconds;
    double started, first_token, last_token;
    struct expert_counts decode_experts; // of the steps that it decoded in

    // Private to the scheduler.
    struct job *next;
    int rows, outputs, first_output; // its rows in this step, and those that want output
    bool restarted;                  // it ran out of pages while alone, and started again
    int delivered;                   // rows that the logits hook has had
    int overtaken;                   // times that a later job was admitted first
    bool considered;                 // for a row to decode, or later for prefill, in this step
    double stalled_since;            // when it first lacked memory that callers have reserved; or 0
};

// Whether its next row is the token that it sampled last.
static inline bool job_is_decoding(const struct job *job) {
    const struct sequence *sequence = &job->sequence;
    return sequence->length > sequence->prompt_length && sequence->computed == sequence->length - 1;
}

static inline struct job **jobs_end(struct job **list) {
    while (*list)
        list = &(*list)->next;
    return list;
}

static inline int jobs_count(const struct job *list) {
    int count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static inline struct job *jobs_first_needing(struct job *list, enum soft_need need) {
    while (list && (list->end != JOB_RUNNING || list->soft.need != need))
        list = list->next;
    return list;
}

void job_fail(struct job *job, const struct error *error);

// As executor_add, for positions of the job's own sequence, with their rotary coordinates. Sets
// `first_output`.
void job_add_rows(struct job *job, struct executor *executor, struct batch_rows rows, int outputs,
                  int candidates);

// Samples from the job's rows of the last step, or delivers their logits, and advances its
// sequence. `scratch` is for the sampler.
void job_take_results(struct job *job, struct executor *executor, struct scored_token *scratch);

#endif

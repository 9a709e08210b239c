// Runs a program on a back end, one batch at a time. It knows nothing of requests or of who owns
// the pages: the scheduler has one executor for the model, and another for a draft model.
//
// An executor holds the back end's plan and the arrays of a batch, so a step allocates nothing:
//     executor_clear
//     executor_add         for each sequence, and executor_supply if it has soft tokens
//     executor_run
//     executor_candidates  for each output row, or executor_fetch for all of its logits
//
// lookups.h reads the embedding rows that stay on disk before each run, and profile.h times ops.
#ifndef QUERN_RUNTIME_EXECUTE_EXECUTOR_H
#define QUERN_RUNTIME_EXECUTE_EXECUTOR_H

#include "program/adapters.h"
#include "runtime/execute/lookups.h"
#include "runtime/execute/profile.h"

// Embeddings for `count` positions from `first` on.
struct supply {
    int first, count;
    const float *rows; // [count][width]
    bool two_way;
    bool deep; // each row goes on with a vector for each VALUE_DEEPSTACK input
};

struct executor {
    struct backend *backend;
    const struct program *program;
    struct plan_limits limits;
    const struct bindings *bindings;
    struct plan *plan;
    struct plan_limits planned; // `limits`, unless the plan has been narrowed
    struct lookups lookups;
    struct profile *profile; // NULL unless profiling
    int vocabulary, width;   // 0 in a program with no logits, or no embeddings
    int logits_value;
    float cap; // the soft cap on logits, or 0

    struct batch batch; // a view of the arrays below
    int32_t *tokens, *positions, *last_visible, *row_sequences, *output_rows;
    int32_t (*coordinates)[ROPE_AXES];
    float *embeddings; // never touched without soft tokens
    struct batch_sequence *sequences;
    struct adapter_columns *adapters; // of each sequence
    struct supply *supplies;          // likewise
    int *deepstack, deepstack_count;  // input values
    const int32_t **sequence_tokens;  // likewise: the `tokens` of its `struct batch_rows`
    int adapter_masks[ROW_SET_COUNT]; // input values, or NONE
    struct candidate *candidates;
    struct draw *draws; // of each output row
    float *logits;      // [vocabulary]: the row last fetched
    struct arena arena;
};

// Free the executor whether or not this succeeds.
enum status executor_init(struct executor *executor, struct backend *backend, struct pool *pool,
                          const struct program *program, const struct plan_limits *limits,
                          const struct bindings *bindings, bool profile, struct error *error);
void executor_free(struct executor *executor);
// The device memory that an executor of the same program would take with these limits.
uint64_t executor_size(const struct executor *executor, const struct plan_limits *limits);

// Replaces the plan by one for steps of up to `rows`. The last run's results are lost. After a
// failure there is no plan, and it must be called again before the next run.
enum status executor_replan(struct executor *executor, int rows, struct error *error);

// A plan is never narrowed to fewer rows than this, which hold one request's longest draft.
enum { NARROWEST_ROWS = 16 };
// The scratch memory that is saved by narrowing a plan for `limits` to `rows`.
uint64_t executor_idle_scratch(const struct backend *backend, const struct program *program,
                               const struct plan_limits *limits, int rows);

// Starts an empty batch.
void executor_clear(struct executor *executor);
// Adds rows whose pages are reserved. The last `outputs` of them want logits, with `candidates`
// each; returns the index of the first such output. A soft token that is not then supplied, as in a
// drafter, reads as token 0.
int executor_add(struct executor *executor, struct batch_rows rows, int outputs, int candidates);
// Supplies embeddings for the sequence just added. Only the part that is in the batch is used. The
// rows must last until the run.
void executor_supply(struct executor *executor, struct supply supply);
// Gives the sequence just added a LoRA adapter.
void executor_adapt(struct executor *executor, struct adapter_columns adapter);
// Asks for a draw from an output row. The run leaves it in `draws`.
void executor_draw(struct executor *executor, int output, struct draw draw);
enum status executor_run(struct executor *executor, struct error *error);

const struct candidate *executor_candidates(const struct executor *executor, int output);
// Copies one row of an exported value.
enum status executor_read(const struct executor *executor, int value, int index, float *row,
                          struct error *error);
// Copies an output's uncapped logits to executor->logits.
enum status executor_fetch(struct executor *executor, int output, struct error *error);

#endif

// Runs a program on one back end with seeded inputs, and compares back ends. A runner does the
// runtime's work in the simplest way: it loads the weights, keeps KV pages and builds each batch.
#ifndef QUERN_CHECK_RUNNER_H
#define QUERN_CHECK_RUNNER_H

#include "program/weights.h"

enum { RUNNER_SEQUENCES = 128, RUNNER_CONTEXT = 2560, RUNNER_ROWS = 320 };

// Rows of one sequence. Tokens and inputs depend only on the sequence and the position.
struct span {
    int sequence, first, rows;
    int outputs; // the last this many rows want output
    int two_way; // the first this many rows attend to each other, as an image's do
};

struct runner {
    struct backend *backend;
    const struct program *program;
    struct weights weights;
    struct plan *plan;
    int vocabulary;
    int supplied_every; // nonzero: every so many positions have an embedding and no token
    int output_every;   // nonzero: every so many rows want output, whatever the spans say
    int candidates;     // wanted from each output row
    struct draw *draws; // as in `struct batch`
    // Nonzero: the sequence's next span is a draft, whose every row's recurrent state is written,
    // and which then goes back to the state after this many rows.
    int accepted[RUNNER_SEQUENCES];
    struct candidate *picked;
    int rows[ROW_SET_COUNT]; // of the last step
    double worst;            // the largest share of its bound that runner_match has seen a row use
    void *pages[RUNNER_SEQUENCES][POOL_LIMIT][RUNNER_CONTEXT / PAGE_POSITIONS];
    void *slots[RUNNER_SEQUENCES][RUNNER_ROWS + 1]; // of recurrent state; between steps, the first
};

// Without a feed, experts are resident. Free the runner even if this fails.
enum status runner_create(struct backend *backend, struct pool *pool, const struct program *program,
                          const struct expert_feed *feed, struct runner **runner,
                          struct error *error);
void runner_free(struct runner *runner);
enum status runner_run(struct runner *runner, const struct span *spans, int count,
                       struct error *error);
// Allocates a copy of an exported value of the last step. Free it even if this fails.
enum status runner_read(struct runner *runner, int value, float **rows, struct error *error);

// Runs a step on both. Fails with STATUS_NUMERIC, and names the op, unless each row of each
// exported value agrees within `bound`, relative to the row's length.
enum status runner_match(struct runner *tested, struct runner *reference, const struct span *spans,
                         int count, double bound, struct error *error);

#endif

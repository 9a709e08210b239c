// Everything that changes from one step to the next. Prompts, decoding, many users at once and
// checking a draft differ only in this data. All arrays are in host memory.
#ifndef QUERN_PROGRAM_BATCH_H
#define QUERN_PROGRAM_BATCH_H

#include "base/numbers.h"
#include "program/draw.h"
#include "program/program.h"

#include <math.h>

enum { TOKEN_SUPPLIED = -1, ROPE_AXES = 3 };

// A run of adjacent rows with consecutive positions.
struct batch_sequence {
    int first_row, row_count;
    // A block table for each pool: device addresses, indexed by position / PAGE_POSITIONS. Only
    // entries for positions that these rows write or see are valid. Positions not yet written may
    // hold anything, NaN included.
    //
    // A recurrent pool has row_count + 1 slots instead. Entry 0 holds the state before the first
    // row, or is NULL for zeros. Entry i + 1 gets the state after row i, unless it is NULL: so a
    // snapshot, or a draft that may be rejected, is one more write. The last entry is never NULL,
    // and it alone may be the same slot as entry 0.
    void *const *pages[POOL_LIMIT];
};

// The same, before it is added to a batch.
struct batch_rows {
    void *const *pages[POOL_LIMIT];
    const int32_t *tokens; // [count]; the earlier ones lie before it, if the program has n-grams
    int position, count;
};

struct batch {
    int rows[ROW_SET_COUNT]; // size of each row set; ROWS_ALL is at least 1
    // These four are [rows[ROWS_ALL]].
    const int32_t *tokens;
    const int32_t *positions;
    const int32_t
        *last_visible; // in windowed and two-way pools: the row's position, or a later one here
    const int32_t *row_sequences;
    // [rows], for a planar or multimodal rope. If NULL, each is the row's position.
    const int32_t (*coordinates)[ROPE_AXES];
    const float *embeddings;    // [rows][width], read where the token is TOKEN_SUPPLIED; or NULL
    const int32_t *output_rows; // [rows[ROWS_OUTPUT]], ascending
    int sequence_count;
    const struct batch_sequence *sequences;
    int candidates;     // wanted from each output row: at most CANDIDATE_LIMIT and the vocabulary
    struct draw *draws; // NULL, or one for each output row, which the run may complete
    double *op_seconds; // NULL, or [op_count] to add each op's time to; fused ops charge any one
    // NULL, or called between ops by a back end that computes on the caller's thread. It may run
    // other plans. A failure ends this run.
    enum status (*pause)(void *context, struct error *error);
    void *pause_context;
};

// The row of the batch that row `index` of a set stands for.
static inline int batch_row(const struct batch *batch, enum row_set set, int index) {
    return set == ROWS_OUTPUT ? batch->output_rows[index] : index;
}

// The last position that a row sees in a cache of this pool.
static inline int batch_last_seen(const struct batch *batch, const struct state_pool *pool,
                                  int row) {
    return MIN(batch->last_visible[row], batch->positions[row] + state_reach_ahead(pool));
}

struct page_range {
    int first, count;
};

// The pages of a pool that a sequence's rows write or see.
static inline struct page_range batch_page_range(const struct program *program,
                                                 const struct batch *batch,
                                                 const struct batch_sequence *sequence, int pool) {
    bool used = false; // a slice may have no cache in the pool
    for (int i = 0; i < program->cache_count && !used; i++)
        used = program->caches[i].pool == pool;
    if (!used || !sequence->row_count)
        return (struct page_range){0, 0};
    if (program->pools[pool].kind == STATE_RECURRENT)
        return (struct page_range){0, sequence->row_count + 1};
    int position = batch->positions[sequence->first_row];
    int first = state_first_seen(&program->pools[pool], position) / PAGE_POSITIONS;
    int last = (position + sequence->row_count - 1) / PAGE_POSITIONS;
    return (struct page_range){first, last - first + 1};
}

// What multiplies frequency `pair` of a rope in a row of the batch.
static inline float batch_rope_position(const struct batch *batch, const struct rope *rope, int row,
                                        int pair) {
    if (!batch->coordinates || !(rope->planar || rope->multimodal))
        return (float)(batch->positions[row] + rope->shift);
    int axis = rope->planar ? pair >= rope->pairs / 2 : pair % 3;
    if (rope->multimodal && axis && pair / 3 >= rope->sections[axis - 1])
        axis = 0;
    return (float)(batch->coordinates[row][axis] + rope->shift);
}

// What multiplies the cosines and sines of a rope in a row of the batch.
static inline float batch_rope_magnitude(const struct batch *batch, const struct rope *rope,
                                         int row) {
    if (!rope->growth_period)
        return rope->magnitude;
    int periods = (batch->positions[row] + rope->shift) / rope->growth_period;
    return rope->magnitude * (1 + rope->growth * logf((float)(1 + periods)));
}

enum { CANDIDATE_LIMIT = 128 };

// A row's candidates are its largest logits, uncapped, in falling order with ties to the lowest id.
// NaN ranks above every number, so that it is noticed.
struct candidate {
    int32_t token;
    float logit;
};

#endif

#include "check/runner.h"

#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_COUNT = RUNNER_CONTEXT / PAGE_POSITIONS };

static size_t page_size(const struct runner *runner, int pool) {
    return backend_page_size(runner->backend, runner->program, pool);
}

static bool is_recurrent(const struct runner *runner, int pool) {
    return runner->program->pools[pool].kind == STATE_RECURRENT;
}

static const struct op *find_embed(const struct program *program) {
    return program_writer(program, program_find(program, VALUE_EMBEDDINGS));
}

enum status runner_create(struct backend *backend, struct pool *pool, const struct program *program,
                          const struct expert_feed *feed, struct runner **created,
                          struct error *error) {
    struct runner *runner = *created = calloc(1, sizeof *runner);
    if (!runner)
        return FAIL_MEMORY(error);
    const struct op *embed = find_embed(program);
    runner->backend = backend;
    runner->program = program;
    runner->vocabulary = embed ? program->matrices[embed->embed.matrix].source.rows : 1;
    if (!(runner->picked = calloc(RUNNER_ROWS * CANDIDATE_LIMIT, sizeof *runner->picked)))
        return FAIL_MEMORY(error);
    struct plan_limits limits = {{RUNNER_ROWS, RUNNER_ROWS}, RUNNER_SEQUENCES, RUNNER_CONTEXT};
    if (backend->functions->pack) // a pipeline has weights of its own
        TRY(weights_load(&runner->weights, backend, pool, program, feed, error));
    struct plan *plan;
    TRY(backend->functions->plan(backend, program, &limits, &runner->weights.bindings, &plan,
                                 error));
    runner->plan = plan;
    return STATUS_OK;
}

static void drop_page(struct runner *runner, int pool, void **page) {
    if (*page)
        runner->backend->functions->release(runner->backend, *page, page_size(runner, pool));
    *page = NULL;
}

void runner_free(struct runner *runner) {
    if (!runner)
        return;
    for (int sequence = 0; sequence < RUNNER_SEQUENCES; sequence++)
        for (int pool = 0; pool < runner->program->pool_count; pool++) {
            for (int page = 0; page < PAGE_COUNT; page++)
                drop_page(runner, pool, &runner->pages[sequence][pool][page]);
            // After a step that failed there are more slots, and one of them may be the first
            // again.
            void **slots = runner->slots[sequence];
            for (int slot = RUNNER_ROWS; is_recurrent(runner, pool) && slot >= 0; slot--)
                if (!slot || slots[slot] != slots[0])
                    drop_page(runner, pool, &slots[slot]);
        }
    if (runner->plan)
        runner->backend->functions->free_plan(runner->plan);
    weights_free(&runner->weights);
    free(runner->picked);
    free(runner);
}

// New pages are full of NaN, as they may be in the engine.
static enum status new_page(struct runner *runner, int pool, void **page, struct error *error) {
    const struct backend_functions *functions = runner->backend->functions;
    size_t size = page_size(runner, pool);
    void *address;
    TRY(functions->alloc_pages
            ? functions->alloc_pages(runner->backend, pool, 1, &address, &(size_t){0}, error)
            : functions->alloc(runner->backend, size, &address, error));
    *page = address;
    void *poison = malloc(size);
    if (!poison)
        return FAIL_MEMORY(error);
    enum status status =
        functions->write(runner->backend, address, memset(poison, 0xff, size), size, error);
    free(poison);
    return status;
}

// Pages behind the window are gone.
static enum status prepare_pages(struct runner *runner, const struct span *span, int pool,
                                 struct batch_sequence *sequence, struct error *error) {
    void **pages = runner->pages[span->sequence][pool];
    sequence->pages[pool] = pages;
    int oldest = state_first_seen(&runner->program->pools[pool], span->first);
    for (int page = 0; page_size(runner, pool) && page * PAGE_POSITIONS < span->first + span->rows;
         page++) {
        if (page < oldest / PAGE_POSITIONS)
            drop_page(runner, pool, &pages[page]);
        else if (!pages[page])
            TRY(new_page(runner, pool, &pages[page], error));
    }
    return STATUS_OK;
}

// The last row's state is written in place, except at a sequence's start and in a draft.
static enum status prepare_slots(struct runner *runner, const struct span *span, int pool,
                                 struct batch_sequence *sequence, struct error *error) {
    void **slots = runner->slots[span->sequence];
    sequence->pages[pool] = slots;
    int accepted = runner->accepted[span->sequence];
    if (!span->first)
        drop_page(runner, pool, &slots[0]);
    for (int i = 1; accepted && i < span->rows; i++)
        TRY(new_page(runner, pool, &slots[i], error));
    if (!slots[0] || accepted)
        return new_page(runner, pool, &slots[span->rows], error);
    slots[span->rows] = slots[0];
    return STATUS_OK;
}

static void keep_slot(struct runner *runner, const struct span *span, int pool) {
    void **slots = runner->slots[span->sequence];
    int accepted = runner->accepted[span->sequence];
    void *kept = slots[accepted ? accepted : span->rows];
    for (int i = 0; i <= span->rows; i++) {
        if (slots[i] != kept)
            drop_page(runner, pool, &slots[i]);
        slots[i] = NULL;
    }
    slots[0] = kept;
    runner->accepted[span->sequence] = 0;
}

// Multiples of 1/64 with one of ±127/64 in each 32: rounding to int8 or bf16 leaves them exact, so
// a product can be held to a tight bound.
static void make_row(uint64_t seed, int width, float *row) {
    int peak = 0;
    for (int i = 0; i < width; i++) {
        uint64_t bits = random_next(&seed);
        if (i % 32 == 0)
            peak = i + (int)(bits >> 59);
        int level = i == peak ? (bits & 1 ? 127 : -127) : (int)(bits % 255) - 127;
        row[i] = (float)level / 64;
    }
}

static uint64_t row_seed(int value, int sequence, int position) {
    return mix64((uint64_t)(value + 2) << 40 | (uint64_t)sequence << 20 | (uint64_t)position);
}

static void fill_inputs(struct runner *runner, const struct batch *batch,
                        const struct span *spans) {
    for (int i = 0; i < runner->program->lookup_count; i++) {
        int input = runner->program->lookups[i].value;
        const struct value *value = &runner->program->values[input];
        float *rows = runner->backend->functions->input(runner->plan, input);
        for (int index = 0; index < batch->rows[value->set]; index++) {
            int row = batch_row(batch, value->set, index);
            make_row(
                row_seed(input, spans[batch->row_sequences[row]].sequence, batch->positions[row]),
                value->width, rows + (size_t)index * (size_t)value->width);
        }
    }
}

// `embeddings` has room for RUNNER_ROWS rows of `width`.
static enum status step(struct runner *runner, const struct span *spans, int count,
                        float *embeddings, int width, struct error *error) {
    int32_t tokens[RUNNER_ROWS], positions[RUNNER_ROWS] = {0}, last_visible[RUNNER_ROWS];
    int32_t row_sequences[RUNNER_ROWS] = {0}, output_rows[RUNNER_ROWS] = {0};
    int32_t coordinates[RUNNER_ROWS][ROPE_AXES];
    struct batch_sequence sequences[RUNNER_SEQUENCES];
    struct batch batch = {.tokens = tokens,
                          .positions = positions,
                          .last_visible = last_visible,
                          .row_sequences = row_sequences,
                          .coordinates = (const int32_t(*)[ROPE_AXES])coordinates,
                          .embeddings = width ? embeddings : NULL,
                          .output_rows = output_rows,
                          .sequence_count = count,
                          .sequences = sequences,
                          .candidates = runner->candidates,
                          .draws = runner->draws};
    for (int s = 0; s < count; s++) {
        const struct span *span = &spans[s];
        sequences[s] = (struct batch_sequence){batch.rows[ROWS_ALL], span->rows, {0}};
        for (int pool = 0; pool < runner->program->pool_count; pool++)
            TRY((is_recurrent(runner, pool) ? prepare_slots : prepare_pages)(runner, span, pool,
                                                                             &sequences[s], error));
        for (int i = 0; i < span->rows; i++) {
            int row = batch.rows[ROWS_ALL]++, position = span->first + i;
            uint64_t seed = row_seed(NONE, span->sequence, position);
            bool supplied = runner->supplied_every && position % runner->supplied_every == 0;
            tokens[row] =
                supplied ? TOKEN_SUPPLIED : (int32_t)(seed % (unsigned)runner->vocabulary);
            make_row(seed, width, embeddings + row * width);
            positions[row] = position;
            last_visible[row] = MAX(position, span->first + span->two_way - 1);
            row_sequences[row] = s;
            coordinates[row][0] = position % 23;
            coordinates[row][1] = position / 7;
            coordinates[row][2] = position % 11 + 100;
            if (runner->output_every ? (i + 1) % runner->output_every == 0
                                     : i >= span->rows - span->outputs)
                output_rows[batch.rows[ROWS_OUTPUT]++] = row;
        }
    }
    fill_inputs(runner, &batch, spans);
    TRY(runner->backend->functions->run(runner->plan, &batch, runner->picked, error));
    for (int s = 0; s < count; s++)
        for (int pool = 0; pool < runner->program->pool_count; pool++)
            if (is_recurrent(runner, pool))
                keep_slot(runner, &spans[s], pool);
    memcpy(runner->rows, batch.rows, sizeof batch.rows);
    return STATUS_OK;
}

enum status runner_run(struct runner *runner, const struct span *spans, int count,
                       struct error *error) {
    int width = runner->supplied_every ? program_width(runner->program, VALUE_EMBEDDINGS) : 0;
    float *embeddings = calloc((size_t)MAX(width, 1), RUNNER_ROWS * sizeof *embeddings);
    enum status status =
        embeddings ? step(runner, spans, count, embeddings, width, error) : FAIL_MEMORY(error);
    free(embeddings);
    return status;
}

enum status runner_read(struct runner *runner, int index, float **rows, struct error *error) {
    const struct value *value = &runner->program->values[index];
    int count = runner->rows[value->set];
    if (!(*rows = calloc((size_t)MAX(count, 1), (size_t)value->width * sizeof **rows)))
        return FAIL_MEMORY(error);
    return count ? runner->backend->functions->fetch(runner->plan, index, 0, count, *rows, error)
                 : STATUS_OK;
}

static double relative_error(const float *got, const float *expected, int width) {
    double difference = 0, length = 0;
    for (int i = 0; i < width; i++) {
        difference += pow((double)got[i] - expected[i], 2);
        length += pow(expected[i], 2);
    }
    // A row of a few values may be near zero by chance, though its terms are about 1.
    return sqrt(difference / MAX(length, 1));
}

static enum status match_rows(struct runner *tested, int index, const float *got,
                              const float *expected, double bound, struct error *error) {
    const struct value *value = &tested->program->values[index];
    const struct op *writer = program_writer(tested->program, index);
    for (int row = 0; row < tested->rows[value->set]; row++) {
        size_t at = (size_t)row * (size_t)value->width;
        double distance = relative_error(got + at, expected + at, value->width);
        if (!(distance <= bound))
            return FAIL(error, STATUS_NUMERIC,
                        "the op '%s' is off by %.3g where %g is allowed, in row %d of %d of value "
                        "%d, which is %d wide",
                        writer ? op_name(writer->kind) : "input", distance, bound, row,
                        tested->rows[value->set], index, value->width);
        if (distance > 0)
            tested->worst = MAX(tested->worst, distance / bound);
    }
    return STATUS_OK;
}

enum status runner_match(struct runner *tested, struct runner *reference, const struct span *spans,
                         int count, double bound, struct error *error) {
    TRY(runner_run(tested, spans, count, error));
    TRY(runner_run(reference, spans, count, error));
    enum status status = STATUS_OK;
    for (int v = 0; status == STATUS_OK && v < tested->program->value_count; v++) {
        if (!tested->program->values[v].exported)
            continue;
        float *got, *expected = NULL;
        status = runner_read(tested, v, &got, error);
        if (status == STATUS_OK)
            status = runner_read(reference, v, &expected, error);
        if (status == STATUS_OK)
            status = match_rows(tested, v, got, expected, bound, error);
        free(got);
        free(expected);
    }
    return status;
}

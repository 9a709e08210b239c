// The passes that round a model, and that compare it with its original.
#include "calibrate/feedback.h"
#include "calibrate/inputs.h"

#include <stdlib.h>

// ---- Rounding

struct job {
    const struct sweep *sweep;
    const struct visited *visited;
};

static enum status round_rows(const struct job *job, int first, int count, uint8_t *storage,
                              struct error *error) {
    const struct visited *visited = job->visited;
    const struct tensor *tensor = &visited->matrix->source;
    struct slab source, result = {visited->placed.encoding, count, tensor->columns, {0}};
    TRY(export_read_rows(visited->item, tensor, first, count,
                         storage + slab_place(&result, storage), &source, error));
    TRY(feedback_round(visited->hessian, &job->sweep->calibration->algebra, &source, &result,
                       error));
    return export_write_rows(&visited->placed, first, &result, error);
}

static enum status round_task(void *context, int task, int thread, struct error *error) {
    const struct job *job = context;
    const struct tensor *tensor = &job->visited->matrix->source;
    int first = task * FEEDBACK_ROWS, count = MIN(FEEDBACK_ROWS, tensor->rows - first);
    if (!thread) // the caller's
        TRY(sweep_report(job->sweep, error));
    uint8_t *storage =
        malloc(tensor_bytes(tensor, count) + tensor_bytes(&job->visited->placed, count));
    enum status status =
        storage ? round_rows(job, first, count, storage, error) : FAIL_MEMORY(error);
    free(storage);
    return status;
}

static enum status round_matrix(void *context, const struct visited *visited, struct error *error) {
    const struct sweep *sweep = context;
    struct matrix *matrix = visited->matrix;
    enum op_kind kind = sweep->program.ops[sweep->position].kind;
    // These are left to the exporter. A table that is the output matrix too comes again as that.
    if (kind == OP_EMBED || kind == OP_HEAD_LINEAR)
        return STATUS_OK;
    TRY(pool_try(sweep->calibration->pool, DIVIDE_UP(matrix->source.rows, FEEDBACK_ROWS),
                 round_task, &(struct job){sweep, visited}, error));
    // With its columns in another order it no longer fits the program, which keeps the original.
    if (!visited->item->order.column_runs) {
        matrix->source = visited->placed;
        matrix->encoding = visited->placed.encoding;
    }
    return export_note_rounded(sweep->calibration->plan, visited->item, &visited->placed, error);
}

static enum status round_all(struct inputs *inputs, struct error *error) {
    struct sweep *sweep = inputs->sweep;
    while (sweep->position < sweep->head) {
        TRY(inputs_visit(inputs, error));
        TRY(sweep_advance(sweep, sweep->text.count, error));
    }
    return inputs_visit(inputs, error);
}

enum status calibrate_round(struct calibration *calibration, struct program *program,
                            struct windows text, struct error *error) {
    struct sweep sweep;
    struct inputs inputs = {&sweep, round_matrix, .context = &sweep};
    enum status status = sweep_open(&sweep, calibration, program, text, error);
    if (status == STATUS_OK)
        status = round_all(&inputs, error);
    hessian_free(&inputs.hessian);
    sweep_close(&sweep);
    return status;
}

// ---- Comparing

enum { LOGIT_ROWS = 64 };

// The original's, and then the rounded model's.
struct comparison {
    struct sweep sweeps[2];
    struct stage heads[2];
    float *logits[2];
};

static enum status compare(struct comparison *both, int vocabulary, struct divergence *divergence,
                           struct error *error) {
    struct windows text = both->sweeps->text;
    // By turns, so that progress shows as one pass.
    for (struct sweep *a = both->sweeps, *b = a + 1;
         a->position < a->head || b->position < b->head;)
        TRY(sweep_advance(
            b->position == b->head || (a->position < a->head && a->position < b->position) ? a : b,
            text.count, error));
    for (int i = 0; i < 2; i++) {
        TRY(sweep_open_head(&both->sweeps[i], LOGIT_ROWS, &both->heads[i], error));
        if (!(both->logits[i] = malloc(sizeof(float) * LOGIT_ROWS * (size_t)vocabulary)))
            return FAIL_MEMORY(error);
    }
    for (size_t row = 0, count; row < (size_t)text.count * (size_t)text.size; row += count) {
        count = MIN(LOGIT_ROWS, (size_t)text.size - row % (size_t)text.size);
        for (int i = 0; i < 2; i++)
            TRY(sweep_logits(&both->sweeps[i], &both->heads[i], row, (int)count, both->logits[i],
                             error));
        for (size_t at = 0; at < count * (size_t)vocabulary; at += (size_t)vocabulary)
            divergence_add(divergence, both->logits[0] + at, both->logits[1] + at, vocabulary);
    }
    return STATUS_OK;
}

enum status calibrate_compare(struct calibration *calibration, struct program *original,
                              struct program *rounded, struct windows text,
                              struct divergence *divergence, struct error *error) {
    struct comparison both = {0};
    enum status status = sweep_open(&both.sweeps[0], calibration, original, text, error);
    if (status == STATUS_OK)
        status = sweep_open(&both.sweeps[1], calibration, rounded, text, error);
    if (status == STATUS_OK)
        status = compare(&both, program_width(original, VALUE_LOGITS), divergence, error);
    for (int i = 0; i < 2; i++) {
        free(both.logits[i]);
        stage_close(&both.heads[i]);
        sweep_close(&both.sweeps[i]);
    }
    return status;
}

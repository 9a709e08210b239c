#include "check/trial.h"

#include "backends/reference/reference.h"
#include "base/numbers.h"

#include <assert.h>

static void end_program(struct trial *trial) {
    if (trial->error.status == STATUS_OK && rig_failed(&trial->rig))
        trial->error = trial->rig.error;
    if (trial->ours)
        trial->worst = MAX(trial->worst, trial->ours->worst);
    runner_free(trial->ours);
    runner_free(trial->oracle);
    rig_free(&trial->rig);
    trial->ours = trial->oracle = NULL;
    trial->refused = false;
}

enum status trial_run(struct trial *trial, void (*run)(struct trial *trial)) {
    TRY(reference_open(&(struct backend_options){.pool = trial->pool}, &trial->reference,
                       &trial->error));
    run(trial);
    end_program(trial);
    trial->reference->functions->close(trial->reference);
    return trial->error.status;
}

struct rig *trial_begin(struct trial *trial, uint64_t seed) {
    end_program(trial);
    rig_open(&trial->rig, seed);
    return &trial->rig;
}

bool trial_check(struct trial *trial, enum status status, const char *what) {
    if (status != STATUS_OK)
        error_prefix(&trial->error, "%s", what);
    return status == STATUS_OK;
}

static void count_kinds(struct trial *trial, const struct program *program) {
    assert(op_kind_count() <= 64);
    for (int i = 0; i < program->op_count; i++)
        trial->op_kinds |= 1ull << program->ops[i].kind;
}

static enum status load(struct trial *trial, const struct program *program, struct error *error) {
    TRY(backend_check_program(trial->tested, program, error));
    TRY(runner_create(trial->tested, trial->pool, program, NULL, &trial->ours, error));
    TRY(runner_create(trial->reference, trial->pool, program, NULL, &trial->oracle, error));
    assert(trial->ours && trial->oracle);
    trial->ours->supplied_every = trial->oracle->supplied_every =
        program_find(program, VALUE_EMBEDDINGS) != NONE ? 5 : 0;
    count_kinds(trial, program);
    return STATUS_OK;
}

bool trial_start(struct trial *trial) {
    if (trial->error.status != STATUS_OK || rig_failed(&trial->rig) || trial->refused)
        return false;
    struct error error;
    enum status status = trial->oracle ? STATUS_OK : load(trial, &trial->rig.program, &error);
    trial->refused = status == STATUS_UNSUPPORTED;
    if (status != STATUS_OK)
        *(trial->refused ? &trial->refusal : &trial->error) = error;
    return status == STATUS_OK;
}

void trial_step(struct trial *trial, const struct span *spans, int count, double bound,
                const char *what) {
    if (trial_start(trial))
        trial_check(trial,
                    runner_match(trial->ours, trial->oracle, spans, count, bound, &trial->error),
                    what);
}

// Some GPUs turn to their kernels for prompts only at more rows than most cases have. So a program
// without state takes the rows of its longest step again, several times over.
static void repeat_rows(struct trial *trial, int sequence, int rows, double bound,
                        const char *what) {
    enum { LEAST = 65 };
    int total = MIN(trial->tested->repeatable_rows, RUNNER_ROWS) + 3, count = 0;
    if (rows < LEAST || rows > trial->tested->repeatable_rows || total > RUNNER_ROWS ||
        trial->rig.program.cache_count)
        return;
    struct span spans[DIVIDE_UP(RUNNER_ROWS, LEAST)];
    for (; total > 0; total -= rows)
        spans[count++] = (struct span){sequence, .rows = MIN(rows, total),
                                       .outputs = total < rows ? 0 : rows / 2};
    trial_step(trial, spans, count, bound, what);
}

void trial_rows(struct trial *trial, const int *counts, size_t count, double bound,
                const char *what) {
    for (size_t i = 0; i < count; i++)
        if (!trial->brief || i == 0 || i + 1 == count)
            trial_step(trial, &(struct span){(int)i, .rows = counts[i], .outputs = counts[i] / 2},
                       1, bound, what);
    repeat_rows(trial, (int)count - 1, counts[count - 1], bound, what);
}

void trial_few_rows(struct trial *trial, double bound, const char *what) {
    static const int counts[] = {1, 3, 9, 64, 67};
    trial_rows(trial, counts, COUNT_OF(counts), bound, what);
}

// Each matrix gets a probe: a copy of the first window, which passes through that matrix as plainly
// rounded and through the rest of the model as it is. That gives the KL divergence that one known
// error causes. Small errors cost in proportion to their loss under the Hessian, so rounding a few
// rows to each encoding tells what that encoding would cost.
#include "calibrate/allocate.h"
#include "calibrate/feedback.h"
#include "calibrate/inputs.h"
#include "tensor/quantize.h"
#include "tensor/rounder.h"

#include <stdlib.h>
#include <string.h>

enum { PROBE_BITS = 4, SAMPLED_EXPERTS = 4 };

struct probe {
    struct export_item *item; // NULL for none
    int choice_count;
    struct encoding choices[EXPORT_CHOICE_LIMIT];
    double losses[EXPORT_CHOICE_LIMIT + 1]; // of each choice, and then of the probe's own rounding
    double divergence;
};

struct survey {
    struct sweep sweep;
    struct inputs inputs;
    struct probe found[EXPERT_PART_COUNT]; // in the current stage
    struct buffer probes;                  // one for each window past the text's
    struct stage head;
    float *logits[2];              // [window][vocabulary]: the original's, and a probe's
    struct options_of_one *things; // [items]
};

static struct probe *probe_at(const struct survey *survey, int index) {
    return (struct probe *)survey->probes.data + index;
}

static int count_probes(const struct survey *survey) {
    return (int)(survey->probes.length / sizeof(struct probe));
}

// ---- Losses

struct trial {
    const struct algebra *algebra;
    const struct hessian *hessian;
    struct slab sample;
    struct probe *probe;
};

static enum status try_choice(void *context, int choice, int thread, struct error *error) {
    const struct trial *trial = context;
    const struct slab *sample = &trial->sample;
    bool plain = choice == trial->probe->choice_count;
    struct slab rounded = {plain ? quantize_target(sample->encoding, sample->columns, PROBE_BITS)
                                 : trial->probe->choices[choice],
                           sample->rows,
                           sample->columns,
                           {0}};
    void *storage = malloc(slab_place(&rounded, NULL));
    (void)thread;
    if (!storage)
        return FAIL_MEMORY(error);
    slab_place(&rounded, storage);
    enum status status = STATUS_OK;
    if (plain)
        quantize_slab(sample, rounded.encoding, QUANTIZE_ROUND, storage, &rounded);
    else
        status = feedback_round(trial->hessian, trial->algebra, sample, &rounded, error);
    if (status == STATUS_OK)
        status = feedback_add_loss(trial->hessian, trial->algebra, sample, &rounded,
                                   &trial->probe->losses[choice], error);
    free(storage);
    return status;
}

static enum status try_choices(void *context, const struct visited *visited, struct error *error) {
    struct survey *survey = context;
    const struct calibration *calibration = survey->sweep.calibration;
    const struct tensor *tensor = &visited->matrix->source;
    struct probe *probe = &survey->found[visited->part];
    if (!(probe->choice_count = export_choices(calibration->plan, visited->item, probe->choices)))
        return STATUS_OK;
    probe->item = visited->item;
    int rows = MIN(tensor->rows, ROUNDER_LANES);
    uint8_t *storage = malloc(tensor_bytes(tensor, rows));
    struct trial trial = {&calibration->algebra,
                          visited->hessian,
                          {tensor->encoding, rows, tensor->columns, {storage}},
                          probe};
    enum status status = storage ? STATUS_OK : FAIL_MEMORY(error);
    for (int i = 0; status == STATUS_OK && i < rows; i++) {
        int span = tensor->rows / rows, row = i * span + (int)(mix64((uint64_t)i) % (uint64_t)span);
        status = export_read_rows(visited->item, tensor, row, 1, storage + tensor_bytes(tensor, i),
                                  &(struct slab){0}, error);
    }
    if (status == STATUS_OK)
        status = pool_try(calibration->pool, probe->choice_count + 1, try_choice, &trial, error);
    free(storage);
    return status;
}

// ---- Probes

// Has one matrix of the current stage, or one of each expert, rounded as it loads. 0 bits undo
// that.
static void set_bits(struct sweep *sweep, enum expert_part part, int bits) {
    const struct op *op = &sweep->program.ops[sweep->position];
    const struct expert_set *set =
        op->kind == OP_ROUTE ? &sweep->program.expert_sets[op->route.set] : NULL;
    int indices[OPERAND_LIMIT];
    op_operands(op, op->kind == OP_EMBED ? OPERAND_TABLE : OPERAND_MATRIX, indices);
    for (int i = 0; i < (set ? set->count : 1); i++) {
        struct matrix *matrix =
            set ? &set->experts[i][part] : &sweep->program.matrices[indices[part]];
        matrix->encoding = quantize_target(matrix->source.encoding, matrix->source.columns, bits);
    }
}

static enum status find_probes(struct survey *survey, struct error *error) {
    memset(survey->found, 0, sizeof survey->found);
    return inputs_visit(&survey->inputs, error);
}

static enum status pass_stage(struct survey *survey, struct error *error) {
    struct sweep *sweep = &survey->sweep;
    int windows = sweep->text.count + count_probes(survey);
    TRY(find_probes(survey, error));
    for (int part = 0, window = windows; part < EXPERT_PART_COUNT; part++) {
        if (!survey->found[part].item)
            continue;
        buffer_append(&survey->probes, &survey->found[part], sizeof(struct probe));
        TRY(buffer_check(&survey->probes, error));
        TRY(sweep_fork(sweep, window, error));
        set_bits(sweep, part, PROBE_BITS);
        enum status status = sweep_run(sweep, sweep_stage_end(sweep), window++, 1, error);
        set_bits(sweep, part, 0);
        TRY(status);
    }
    return sweep_advance(sweep, windows, error);
}

static enum status score(struct survey *survey, int window, struct probe *probe,
                         struct error *error) {
    struct sweep *sweep = &survey->sweep;
    int size = sweep->text.size, vocabulary = program_width(&sweep->program, VALUE_LOGITS);
    struct divergence divergence = {0};
    TRY(sweep_logits(sweep, &survey->head, (size_t)window * size, size, survey->logits[1], error));
    for (size_t at = 0; at < (size_t)size * vocabulary; at += (size_t)vocabulary)
        divergence_add(&divergence, survey->logits[0] + at, survey->logits[1] + at, vocabulary);
    probe->divergence = divergence_mean(&divergence);
    return STATUS_OK;
}

static enum status pass_head(struct survey *survey, struct error *error) {
    struct sweep *sweep = &survey->sweep;
    int size = sweep->text.size;
    size_t floats = (size_t)size * (size_t)program_width(&sweep->program, VALUE_LOGITS);
    for (int i = 0; i < 2; i++)
        if (!(survey->logits[i] = malloc(floats * sizeof(float))))
            return FAIL_MEMORY(error);
    TRY(sweep_open_head(sweep, size, &survey->head, error));
    TRY(sweep_logits(sweep, &survey->head, 0, size, survey->logits[0], error));
    for (int i = 0; i < count_probes(survey); i++)
        TRY(score(survey, sweep->text.count + i, probe_at(survey, i), error));
    stage_close(&survey->head);

    struct probe *own = &survey->found[EXPERT_GATE];
    TRY(find_probes(survey, error));
    if (!own->item)
        return STATUS_OK;
    set_bits(sweep, EXPERT_GATE, PROBE_BITS);
    enum status status = sweep_open_head(sweep, size, &survey->head, error);
    set_bits(sweep, EXPERT_GATE, 0);
    TRY(status);
    TRY(score(survey, 0, own, error));
    buffer_append(&survey->probes, own, sizeof *own);
    return buffer_check(&survey->probes, error);
}

// ---- The choice

// An item has several probes if it fuses matrices, or is both table and output matrix.
static enum status choose(struct survey *survey, uint64_t bytes, struct error *error) {
    struct export_plan *plan = survey->sweep.calibration->plan;
    struct options_of_one *things = survey->things = calloc(plan->count, sizeof *things);
    if (!things)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < plan->count; i++) {
        things[i].count = 1;
        things[i].bytes[0] = export_item_bytes(plan, &plan->items[i], plan->items[i].target);
    }
    for (int p = 0; p < count_probes(survey); p++) {
        const struct probe *probe = probe_at(survey, p);
        struct options_of_one *thing = &things[probe->item - plan->items];
        double known = probe->losses[probe->choice_count];
        if (!isfinite(probe->divergence))
            return FAIL(error, STATUS_NUMERIC, "the model produced a logit that is not finite");
        thing->count = probe->choice_count;
        for (int i = 0; i < probe->choice_count; i++) {
            thing->bytes[i] = export_item_bytes(plan, probe->item, probe->choices[i]);
            thing->costs[i] += known > 0 ? probe->divergence * probe->losses[i] / known : 0;
        }
    }
    allocate_bytes(things, plan->count, bytes);
    for (int p = 0; p < count_probes(survey); p++) {
        const struct probe *probe = probe_at(survey, p);
        probe->item->target = probe->choices[things[probe->item - plan->items].chosen];
    }
    return STATUS_OK;
}

static enum status run_survey(struct survey *survey, uint64_t bytes, struct error *error) {
    survey->sweep.slows = true;
    while (survey->sweep.position < survey->sweep.head)
        TRY(pass_stage(survey, error));
    TRY(pass_head(survey, error));
    return choose(survey, bytes, error);
}

enum status calibrate_choose_widths(struct calibration *calibration, struct program *program,
                                    struct windows text, uint64_t bytes, struct error *error) {
    struct survey survey = {
        .inputs = {&survey.sweep, try_choices, &survey, .most_experts = SAMPLED_EXPERTS}};
    enum status status = sweep_open(&survey.sweep, calibration, program, text, error);
    if (status == STATUS_OK)
        status = run_survey(&survey, bytes, error);
    free(survey.things);
    free(survey.logits[0]);
    free(survey.logits[1]);
    stage_close(&survey.head);
    buffer_free(&survey.probes);
    hessian_free(&survey.inputs.hessian);
    sweep_close(&survey.sweep);
    return status;
}

#include "calibrate/inputs.h"

#include "calibrate/feedback.h"

#include <stdlib.h>

// False for a matrix that stays in floats, or whose rows are not rows in the new file.
static bool find(const struct inputs *inputs, struct matrix *matrix, enum expert_part part,
                 struct visited *visited) {
    const struct calibration *calibration = inputs->sweep->calibration;
    *visited = (struct visited){matrix, part, .hessian = &inputs->hessian};
    if (matrix->source.rows && !matrix->compute)
        visited->item = export_find(calibration->plan, &matrix->source,
                                    export_file(calibration->exporter), &visited->placed);
    return visited->item;
}

static enum status visit(struct inputs *inputs, const struct visited *visited,
                         struct error *error) {
    if (!visited->item)
        return STATUS_OK;
    TRY(hessian_factor(&inputs->hessian, &inputs->sweep->calibration->algebra,
                       feedback_group(visited->item->target), visited->matrix->source.name, error));
    return inputs->visit(inputs->context, visited, error);
}

static enum status reset(struct inputs *inputs, const struct matrix *matrix, struct error *error) {
    inputs->gathered = 0;
    return hessian_reset(&inputs->hessian, matrix->source.columns, error);
}

// ---- Products

static bool is_table(const struct program *program, int matrix) {
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++)
        if (op->kind == OP_EMBED && op->embed.matrix == matrix)
            return true;
    return false;
}

static enum status visit_linear(struct inputs *inputs, const struct op *op, struct error *error) {
    struct sweep *sweep = inputs->sweep;
    struct matrix *matrices = sweep->program.matrices;
    struct visited gate, up = {0};
    find(inputs, &matrices[op->linear.matrix], EXPERT_GATE, &gate);
    if (op->linear.up != NONE)
        find(inputs, &matrices[op->linear.up], EXPERT_UP, &up);
    bool reorders = gate.item && gate.item->order.column_runs;
    if (reorders || ((gate.item || up.item) && inputs->gathered != op->in + 1)) {
        TRY(reset(inputs, gate.matrix, error));
        inputs->hessian.embeds = is_table(&sweep->program, op->linear.matrix);
        for (int window = 0, size = sweep->text.size; window < sweep->text.count; window++) {
            TRY(sweep_report(sweep, error));
            TRY(sweep_read(sweep, op->in, (size_t)window * size, size, sweep->rows, error));
            if (reorders)
                export_order_columns(gate.item, sweep->rows, size, sizeof(float));
            hessian_add(&inputs->hessian, &sweep->calibration->algebra, sweep->rows, size);
        }
        inputs->gathered = reorders ? 0 : op->in + 1;
    }
    TRY(visit(inputs, &gate, error));
    return visit(inputs, &up, error);
}

static enum status visit_without_inputs(struct inputs *inputs, int matrix, struct error *error) {
    struct visited visited;
    if (!find(inputs, &inputs->sweep->program.matrices[matrix], EXPERT_GATE, &visited))
        return STATUS_OK;
    TRY(reset(inputs, visited.matrix, error));
    return visit(inputs, &visited, error);
}

// ---- Experts

struct mixture {
    struct inputs *inputs;
    const struct op *op; // OP_EXPERTS
    int used;
    float *routes;  // [rows of the text][2 * used], as OP_ROUTE gives them
    float *weights; // [window]
    float *rows;    // [window][the wider of an expert's inputs and its inner values]
};

// Reads a window's worth of the rows that chose an expert, from `*next` on, and their weights.
static enum status read_chosen(const struct mixture *mixture, int expert, size_t *next, float *rows,
                               int *count, struct error *error) {
    const struct sweep *sweep = mixture->inputs->sweep;
    size_t end = (size_t)sweep->text.count * (size_t)sweep->text.size;
    size_t width = (size_t)sweep->program.values[mixture->op->in].width;
    for (*count = 0; *next < end && *count < sweep->text.size; ++*next) {
        const float *route = mixture->routes + *next * 2 * (size_t)mixture->used;
        for (int k = 0; k < mixture->used; k++) {
            if (route[k] != (float)expert)
                continue;
            TRY(sweep_read(sweep, mixture->op->in, *next, 1, rows + (size_t)*count * width, error));
            mixture->weights[(*count)++] = route[mixture->used + k];
            break;
        }
    }
    return STATUS_OK;
}

// With `inner`, the Hessian is of what that stage makes of the rows. A row counts by its weight.
static enum status gather_chosen(const struct mixture *mixture, int expert, struct stage *inner,
                                 struct error *error) {
    const struct sweep *sweep = mixture->inputs->sweep;
    struct hessian *hessian = &mixture->inputs->hessian;
    for (size_t next = 0;;) {
        int count;
        TRY(read_chosen(mixture, expert, &next, inner ? stage_input(inner, 0) : mixture->rows,
                        &count, error));
        if (!count)
            return sweep_report(sweep, error);
        if (inner) {
            TRY(stage_run(inner, sweep->text.tokens, count, error));
            TRY(stage_fetch(inner, 1, count, mixture->rows, error));
        }
        for (size_t row = 0, size = (size_t)hessian->size; row < (size_t)count; row++)
            for (size_t i = 0; i < size; i++)
                mixture->rows[row * size + i] *= mixture->weights[row];
        hessian_add(hessian, &sweep->calibration->algebra, mixture->rows, count);
    }
}

// No value holds what an expert's last matrix reads, so its first ones run as a product alone.
static enum status gather_inner(const struct mixture *mixture, int expert, struct matrix *parts,
                                struct error *error) {
    const struct sweep *sweep = mixture->inputs->sweep;
    const struct op_experts *experts = &mixture->op->experts;
    int rows = parts[EXPERT_GATE].source.rows;
    bool gated = parts[EXPERT_UP].source.rows, biased = experts->gate_bias != NONE;
    struct op op = {OP_LINEAR,
                    "expert",
                    .in = 0,
                    .out = 1,
                    .layer = NONE,
                    .linear = {.matrix = EXPERT_GATE,
                               .bias = biased ? experts->gate_bias + expert * rows : NONE,
                               .activation = experts->activation,
                               .up = gated ? EXPERT_UP : NONE,
                               .up_bias = biased && gated ? experts->up_bias + expert * rows : NONE,
                               .multiplier = NONE,
                               .addend = NONE}};
    struct value values[] = {{.width = parts[EXPERT_GATE].source.columns},
                             {.width = rows, .exported = true}};
    struct program program = {.ops = &op,
                              .op_count = 1,
                              .values = values,
                              .value_count = COUNT_OF(values),
                              .lookups = &(struct lookup){.value = 0},
                              .lookup_count = 1,
                              .matrices = parts,
                              .matrix_count = 1 + gated,
                              .constants = sweep->program.constants,
                              .constant_count = sweep->program.constant_count};
    struct stage stage;
    enum status status =
        stage_open(&stage, sweep->calibration, &program, 0, 1, sweep->text.size, error);
    if (status == STATUS_OK)
        status = gather_chosen(mixture, expert, &stage, error);
    stage_close(&stage);
    return status;
}

static enum status visit_expert(const struct mixture *mixture, int expert, struct matrix *parts,
                                struct error *error) {
    struct inputs *inputs = mixture->inputs;
    struct visited visited[EXPERT_PART_COUNT];
    bool any = false;
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        any |= find(inputs, &parts[part], part, &visited[part]);
    if (!any)
        return STATUS_OK;
    TRY(reset(inputs, &parts[EXPERT_GATE], error));
    TRY(gather_chosen(mixture, expert, NULL, error));
    TRY(visit(inputs, &visited[EXPERT_GATE], error));
    TRY(visit(inputs, &visited[EXPERT_UP], error));
    TRY(reset(inputs, &parts[EXPERT_DOWN], error));
    TRY(gather_inner(mixture, expert, parts, error));
    return visit(inputs, &visited[EXPERT_DOWN], error);
}

static enum status visit_set(const struct mixture *mixture, const struct expert_set *set,
                             struct error *error) {
    struct sweep *sweep = mixture->inputs->sweep;
    TRY(sweep_run(sweep, sweep->position + 1, 0, sweep->text.count, error));
    for (size_t window = 0, size = (size_t)sweep->text.size; window < (size_t)sweep->text.count;
         window++)
        TRY(sweep_read(sweep, mixture->op->experts.route, window * size, (int)size,
                       mixture->routes + window * size * 2 * (size_t)mixture->used, error));
    int most = mixture->inputs->most_experts, step = most ? DIVIDE_UP(set->count, most) : 1;
    for (int expert = 0; expert < set->count; expert += step)
        TRY(visit_expert(mixture, expert, set->experts[expert], error));
    return STATUS_OK;
}

static enum status visit_experts(struct inputs *inputs, const struct op *route,
                                 struct error *error) {
    const struct sweep *sweep = inputs->sweep;
    const struct expert_set *set = &sweep->program.expert_sets[route->route.set];
    const struct tensor *gate = &set->experts[0][EXPERT_GATE].source;
    struct mixture mixture = {inputs, route + 1, .used = route->route.used};
    size_t size = (size_t)sweep->text.size;
    size_t routes = size * (size_t)sweep->text.count * 2 * (size_t)mixture.used;
    mixture.routes =
        malloc((routes + size + size * (size_t)MAX(gate->rows, gate->columns)) * sizeof(float));
    if (!mixture.routes)
        return FAIL_MEMORY(error);
    mixture.weights = mixture.routes + routes;
    mixture.rows = mixture.weights + size;
    enum status status = visit_set(&mixture, set, error);
    free(mixture.routes);
    return status;
}

enum status inputs_visit(struct inputs *inputs, struct error *error) {
    const struct op *op = &inputs->sweep->program.ops[inputs->sweep->position];
    switch (op->kind) {
    case OP_LINEAR:
        return visit_linear(inputs, op, error);
    case OP_ROUTE:
        return visit_experts(inputs, op, error);
    case OP_EMBED:
        return visit_without_inputs(inputs, op->embed.matrix, error);
    case OP_HEAD_LINEAR:
        return visit_without_inputs(inputs, op->head_linear.matrix, error);
    default:
        return STATUS_OK;
    }
}

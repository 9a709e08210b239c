#include "runtime/execute/executor.h"

#include "base/numbers.h"

#include <assert.h>
#include <string.h>

static bool allocate_batch(struct executor *executor) {
    struct arena *arena = &executor->arena;
    size_t rows = (size_t)executor->limits.rows[ROWS_ALL];
    size_t outputs = (size_t)executor->limits.rows[ROWS_OUTPUT];
    executor->tokens = arena_alloc(arena, rows, sizeof(int32_t));
    executor->positions = arena_alloc(arena, rows, sizeof(int32_t));
    executor->last_visible = arena_alloc(arena, rows, sizeof(int32_t));
    executor->coordinates = arena_alloc(arena, rows, sizeof *executor->coordinates);
    executor->embeddings = arena_alloc(arena, rows * (size_t)executor->width, sizeof(float));
    executor->row_sequences = arena_alloc(arena, rows, sizeof(int32_t));
    executor->output_rows = arena_alloc(arena, outputs, sizeof(int32_t));
    executor->sequences =
        arena_alloc(arena, (size_t)executor->limits.sequences, sizeof *executor->sequences);
    executor->adapters =
        arena_alloc(arena, (size_t)executor->limits.sequences, sizeof *executor->adapters);
    executor->supplies =
        arena_alloc(arena, (size_t)executor->limits.sequences, sizeof *executor->supplies);
    executor->sequence_tokens =
        arena_alloc(arena, (size_t)executor->limits.sequences, sizeof *executor->sequence_tokens);
    executor->candidates = arena_alloc(arena, outputs * CANDIDATE_LIMIT, sizeof(struct candidate));
    executor->draws = arena_alloc(arena, outputs, sizeof *executor->draws);
    executor->logits = arena_alloc(arena, (size_t)executor->vocabulary, sizeof(float));
    return executor->tokens && executor->positions && executor->last_visible &&
           executor->coordinates && executor->supplies && executor->embeddings &&
           executor->row_sequences && executor->output_rows && executor->sequences &&
           executor->adapters && executor->sequence_tokens && executor->candidates &&
           executor->draws && executor->logits;
}

static bool find_deepstack(struct executor *executor) {
    const struct program *program = executor->program;
    executor->deepstack =
        arena_alloc(&executor->arena, (size_t)program->lookup_count + 1, sizeof(int));
    for (int i = 0; executor->deepstack && i < program->lookup_count; i++) {
        const char *name = program->values[program->lookups[i].value].name;
        if (name && !strcmp(name, VALUE_DEEPSTACK))
            executor->deepstack[executor->deepstack_count++] = program->lookups[i].value;
    }
    return executor->deepstack;
}

enum status executor_init(struct executor *executor, struct backend *backend, struct pool *pool,
                          const struct program *program, const struct plan_limits *limits,
                          const struct bindings *bindings, bool profile, struct error *error) {
    *executor = (struct executor){.backend = backend,
                                  .program = program,
                                  .limits = *limits,
                                  .bindings = bindings,
                                  .vocabulary = program_width(program, VALUE_LOGITS),
                                  .width = program_width(program, VALUE_EMBEDDINGS),
                                  .logits_value = program_find(program, VALUE_LOGITS),
                                  .cap = program->logit_cap};
    for (int set = 0; set < ROW_SET_COUNT; set++)
        executor->adapter_masks[set] = program_find(program, adapter_mask_name(set));
    if (!allocate_batch(executor) || !find_deepstack(executor) ||
        !lookups_init(&executor->lookups, program, pool, &executor->arena) ||
        (profile && !(executor->profile = profile_new(backend, program, &executor->arena))))
        return FAIL_MEMORY(error);
    return executor_replan(executor, limits->rows[ROWS_ALL], error);
}

enum status executor_replan(struct executor *executor, int rows, struct error *error) {
    const struct backend_functions *functions = executor->backend->functions;
    if (executor->plan)
        functions->free_plan(executor->plan);
    executor->plan = NULL;
    executor->planned = backend_narrow_limits(executor->limits, rows);
    enum status status = functions->plan(executor->backend, executor->program, &executor->planned,
                                         executor->bindings, &executor->plan, error);
    if (status != STATUS_OK)
        executor->planned = (struct plan_limits){0};
    return status;
}

void executor_free(struct executor *executor) {
    if (executor->plan)
        executor->backend->functions->free_plan(executor->plan);
    arena_free(&executor->arena);
    executor->plan = NULL;
}

uint64_t executor_size(const struct executor *executor, const struct plan_limits *limits) {
    const struct backend *backend = executor->backend;
    size_t embeddings = sizeof(float) * (size_t)limits->rows[ROWS_ALL] * (size_t)executor->width;
    return backend->functions->plan_size(backend, executor->program, limits) +
           (backend->host_memory ? embeddings : 0);
}

uint64_t executor_idle_scratch(const struct backend *backend, const struct program *program,
                               const struct plan_limits *limits, int rows) {
    struct plan_limits narrow = backend_narrow_limits(*limits, rows);
    size_t whole = backend->functions->plan_size(backend, program, limits);
    size_t needed = backend->functions->plan_size(backend, program, &narrow);
    return whole - MIN(needed, whole);
}

void executor_clear(struct executor *executor) {
    executor->batch = (struct batch){
        .tokens = executor->tokens,
        .positions = executor->positions,
        .last_visible = executor->last_visible,
        .row_sequences = executor->row_sequences,
        .coordinates = (const int32_t(*)[ROPE_AXES])executor->coordinates,
        .output_rows = executor->output_rows,
        .sequences = executor->sequences,
        .op_seconds = executor->profile ? executor->profile->seconds : NULL,
    };
}

int executor_add(struct executor *executor, struct batch_rows rows, int outputs, int candidates) {
    struct batch *batch = &executor->batch;
    assert(batch->sequence_count < executor->limits.sequences && outputs <= rows.count);
    assert(batch->rows[ROWS_ALL] + rows.count <= executor->limits.rows[ROWS_ALL]);
    assert(batch->rows[ROWS_OUTPUT] + outputs <= executor->limits.rows[ROWS_OUTPUT]);
    assert(rows.position + rows.count <= executor->limits.context && candidates <= CANDIDATE_LIMIT);
    struct batch_sequence *added = &executor->sequences[batch->sequence_count];
    added->first_row = batch->rows[ROWS_ALL];
    added->row_count = rows.count;
    for (int pool = 0; pool < executor->program->pool_count; pool++)
        added->pages[pool] = rows.pages[pool];
    for (int i = 0; i < rows.count; i++) {
        int row = batch->rows[ROWS_ALL]++;
        executor->tokens[row] = MAX(rows.tokens[i], 0);
        executor->positions[row] = executor->last_visible[row] = rows.position + i;
        for (int axis = 0; axis < ROPE_AXES; axis++)
            executor->coordinates[row][axis] = rows.position + i;
        executor->row_sequences[row] = batch->sequence_count;
        if (i >= rows.count - outputs) {
            executor->draws[batch->rows[ROWS_OUTPUT]] = (struct draw){0};
            executor->output_rows[batch->rows[ROWS_OUTPUT]++] = row;
        }
    }
    executor->supplies[batch->sequence_count] = (struct supply){0};
    executor->sequence_tokens[batch->sequence_count] = rows.tokens;
    executor->adapters[batch->sequence_count++] = (struct adapter_columns){0};
    batch->candidates = MAX(batch->candidates, candidates);
    return batch->rows[ROWS_OUTPUT] - outputs;
}

// What has been supplied for a row of the batch, or NULL.
static const float *supplied_row(const struct executor *executor, int row) {
    const struct supply *supply = &executor->supplies[executor->row_sequences[row]];
    int index = executor->positions[row] - supply->first;
    size_t stride = (size_t)executor->width * (supply->deep ? 1 + executor->deepstack_count : 1);
    return index >= 0 && index < supply->count ? supply->rows + (size_t)index * stride : NULL;
}

void executor_supply(struct executor *executor, struct supply supply) {
    struct batch *batch = &executor->batch;
    size_t width = (size_t)executor->width;
    batch->embeddings = executor->embeddings;
    executor->supplies[batch->sequence_count - 1] = supply;
    for (int row = executor->sequences[batch->sequence_count - 1].first_row;
         row < batch->rows[ROWS_ALL]; row++) {
        const float *supplied = supplied_row(executor, row);
        if (!supplied)
            continue;
        executor->tokens[row] = TOKEN_SUPPLIED;
        if (supply.two_way)
            executor->last_visible[row] = supply.first + supply.count - 1;
        memcpy(executor->embeddings + (size_t)row * width, supplied, width * sizeof *supplied);
    }
}

static void fill_deepstack(const struct executor *executor, int index) {
    size_t width = (size_t)executor->width;
    float *input = executor->backend->functions->input(executor->plan, executor->deepstack[index]);
    for (int row = 0; row < executor->batch.rows[ROWS_ALL]; row++, input += width) {
        const float *supplied = supplied_row(executor, row);
        if (supplied && executor->supplies[executor->row_sequences[row]].deep)
            memcpy(input, supplied + (size_t)(1 + index) * width, width * sizeof *input);
        else
            memset(input, 0, width * sizeof *input);
    }
}

void executor_adapt(struct executor *executor, struct adapter_columns adapter) {
    executor->adapters[executor->batch.sequence_count - 1] = adapter;
}

void executor_draw(struct executor *executor, int output, struct draw draw) {
    assert(output < executor->batch.rows[ROWS_OUTPUT]);
    executor->draws[output] = draw;
    if (draw.temperature != 0)
        executor->batch.draws = executor->draws;
}

static void fill_adapter_mask(const struct executor *executor, enum row_set set) {
    const struct batch *batch = &executor->batch;
    int value = executor->adapter_masks[set];
    if (value == NONE)
        return;
    size_t width = (size_t)executor->program->values[value].width;
    float *mask = executor->backend->functions->input(executor->plan, value);
    memset(mask, 0, (size_t)batch->rows[set] * width * sizeof *mask);
    for (int index = 0; index < batch->rows[set]; index++, mask += width) {
        struct adapter_columns own =
            executor->adapters[batch->row_sequences[batch_row(batch, set, index)]];
        for (int column = own.first; column < own.first + own.count; column++)
            mask[column] = 1;
    }
}

enum status executor_run(struct executor *executor, struct error *error) {
    assert(executor->batch.rows[ROWS_ALL] <= executor->planned.rows[ROWS_ALL]);
    for (int set = 0; set < ROW_SET_COUNT; set++)
        fill_adapter_mask(executor, set);
    for (int i = 0; i < executor->deepstack_count; i++)
        fill_deepstack(executor, i);
    TRY(lookups_fill(&executor->lookups, executor->backend, executor->plan, &executor->batch,
                     executor->sequence_tokens, error));
    TRY(executor->backend->functions->run(executor->plan, &executor->batch, executor->candidates,
                                          error));
    if (executor->profile)
        profile_count(executor->profile, &executor->batch);
    return STATUS_OK;
}

const struct candidate *executor_candidates(const struct executor *executor, int output) {
    assert(output < executor->batch.rows[ROWS_OUTPUT]);
    return executor->candidates + output * executor->batch.candidates;
}

enum status executor_read(const struct executor *executor, int value, int index, float *row,
                          struct error *error) {
    return executor->backend->functions->fetch(executor->plan, value, index, 1, row, error);
}

enum status executor_fetch(struct executor *executor, int output, struct error *error) {
    return executor_read(executor, executor->logits_value, output, executor->logits, error);
}

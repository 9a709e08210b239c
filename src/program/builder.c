#include "program/builder.h"

#include "base/numbers.h"
#include "tensor/gather.h"
#include "tensor/quantize.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { CONSTANT_ALIGNMENT = 16, ARRAY_LIMIT = 1 << 28 };

bool builder_check(struct builder *builder, enum status status) {
    if (builder->status == STATUS_OK)
        builder->status = status;
    return builder->status == STATUS_OK;
}

// An array's capacity follows from its length.
static size_t capacity_for(size_t count) {
    size_t capacity = count ? 16 : 0;
    while (capacity < count)
        capacity *= 2;
    return capacity;
}

// Adds zeroed elements to the array that `holder` points to; returns the index of the first.
static int extend(struct builder *builder, void *holder, int *count, int added, size_t size) {
    if (builder->status != STATUS_OK)
        return NONE;
    char *array;
    memcpy(&array, holder, sizeof array);
    size_t total = (size_t)*count + (size_t)added;
    if (!array || total > capacity_for((size_t)*count))
        array = total <= ARRAY_LIMIT ? realloc(array, capacity_for(MAX(total, 1)) * size) : NULL;
    if (!array) {
        builder->status = FAIL_MEMORY(builder->error);
        return NONE;
    }
    memcpy(holder, &array, sizeof array);
    memset(array + (size_t)*count * size, 0, (size_t)added * size);
    *count += added;
    return *count - added;
}

#define EXTEND(builder, array, count, added)                                                       \
    extend(builder, &(builder)->program->array, &(builder)->program->count, added,                 \
           sizeof *(builder)->program->array)

static int add_value(struct builder *builder, enum row_set set, int width) {
    int value = EXTEND(builder, values, value_count, 1);
    if (value != NONE)
        builder->program->values[value] = (struct value){.set = set, .width = width};
    return value;
}

int builder_width(const struct builder *builder, int value) {
    return value == NONE ? 0 : builder->program->values[value].width;
}

int builder_constant(struct builder *builder, const float *values, int count) {
    if (!builder->program->constant_count)
        EXTEND(builder, constants, constant_count, CONSTANT_ALIGNMENT);
    int constant = EXTEND(builder, constants, constant_count, ROUND_UP(count, CONSTANT_ALIGNMENT));
    if (constant != NONE && count)
        memcpy(builder->program->constants + constant, values, (size_t)count * sizeof *values);
    return constant;
}

static struct matrix matrix_from(const struct tensor *source, int bits) {
    struct matrix matrix = {.source = *source};
    matrix.encoding = matrix.source.encoding = gather_shared_encoding(source);
    if (bits)
        matrix.encoding = quantize_target(matrix.encoding, source->columns, bits);
    return matrix;
}

static int add_matrix(struct builder *builder, const struct tensor *source, int bits) {
    int matrix = EXTEND(builder, matrices, matrix_count, 1);
    if (matrix != NONE)
        builder->program->matrices[matrix] = matrix_from(source, bits);
    return matrix;
}

int builder_matrix(struct builder *builder, const struct tensor *source) {
    return add_matrix(builder, source, builder->bits);
}

int builder_exact_matrix(struct builder *builder, const struct tensor *source) {
    return add_matrix(builder, source, 0);
}

int builder_expert_set(struct builder *builder, int count) {
    int index = EXTEND(builder, expert_sets, expert_set_count, 1);
    if (index == NONE)
        return NONE;
    struct expert_set *set = &builder->program->expert_sets[index];
    set->count = count;
    set->experts = arena_alloc(&builder->program->arena, (size_t)count, sizeof *set->experts);
    if (set->experts)
        return index;
    builder->status = FAIL_MEMORY(builder->error);
    return NONE;
}

static void unshare(struct encoding *encoding) {
    encoding->sharing_columns = encoding->sharing_rows = 0;
}

void builder_expert(struct builder *builder, int set, int expert, enum expert_part part,
                    const struct tensor *source) {
    // Each expert would need an input of its own.
    if (builder->status == STATUS_OK && source->gathering.column_groups.file)
        builder->status = gather_refuse_act_order(source, builder->error);
    if (builder->status != STATUS_OK)
        return;
    struct matrix(*experts)[EXPERT_PART_COUNT] = builder->program->expert_sets[set].experts;
    experts[expert][part] = matrix_from(source, builder->bits);
    // All are packed alike, so if they share their scales differently, none does.
    if (!encoding_equal(experts[expert][part].encoding, experts[0][part].encoding))
        for (int i = 0; i <= expert; i++) {
            unshare(&experts[i][part].encoding);
            unshare(&experts[i][part].source.encoding);
        }
}

static int find_pool(struct builder *builder, struct state_pool wanted) {
    struct program *program = builder->program;
    for (int pool = 0; pool < program->pool_count; pool++)
        if (program->pools[pool].kind == wanted.kind &&
            program->pools[pool].window == wanted.window &&
            program->pools[pool].centred == wanted.centred)
            return pool;
    if (builder->status == STATUS_OK && program->pool_count == POOL_LIMIT)
        builder->status = FAIL(builder->error, STATUS_UNSUPPORTED,
                               "the model's layers keep more than %d kinds of state", POOL_LIMIT);
    if (builder->status != STATUS_OK)
        return NONE;
    program->pools[program->pool_count] = wanted;
    return program->pool_count++;
}

int builder_cache(struct builder *builder, int heads, int head_size, int window) {
    int pool = find_pool(builder, (struct state_pool){.kind = window ? STATE_WINDOWED : STATE_FULL,
                                                      .window = window});
    int cache = EXTEND(builder, caches, cache_count, 1);
    if (cache != NONE)
        builder->program->caches[cache] =
            (struct cache){.pool = pool, .heads = heads, .head_size = head_size};
    return cache;
}

int builder_latent_cache(struct builder *builder, int latent_size, int rotary_size) {
    int cache = builder_cache(builder, 1, latent_size + rotary_size, 0);
    if (cache != NONE)
        builder->program->caches[cache].latent_size = latent_size;
    return cache;
}

static int add_state(struct builder *builder, enum state_kind kind, int size) {
    assert(size > 0);
    int pool = find_pool(builder, (struct state_pool){.kind = kind});
    int cache = EXTEND(builder, caches, cache_count, 1);
    if (cache != NONE)
        builder->program->caches[cache] = (struct cache){.pool = pool, .state_size = size};
    return cache;
}

int builder_state(struct builder *builder, int size) {
    return add_state(builder, STATE_RECURRENT, size);
}

int builder_index_cache(struct builder *builder, const struct op_index *index) {
    assert(PAGE_POSITIONS % index->block_size == 0);
    if (builder->status != STATUS_OK)
        return NONE;
    return add_state(builder, STATE_FULL, program_index_page(builder->program, index).size);
}

int builder_passing_cache(struct builder *builder, int heads, int head_size,
                          struct state_pool kind) {
    struct program *program = builder->program;
    int pool = find_pool(builder, kind);
    for (int i = 0; i < program->cache_count; i++)
        if (program->caches[i].pool == pool && program->caches[i].heads == heads &&
            program->caches[i].head_size == head_size)
            return i;
    int cache = EXTEND(builder, caches, cache_count, 1);
    if (cache != NONE)
        program->caches[cache] =
            (struct cache){.pool = pool, .heads = heads, .head_size = head_size};
    return cache;
}

int builder_copy_cache(struct builder *builder, const struct program *other, int cache) {
    struct cache copy = other->caches[cache];
    copy.pool = find_pool(builder, other->pools[copy.pool]);
    int index = EXTEND(builder, caches, cache_count, 1);
    if (index != NONE)
        builder->program->caches[index] = copy;
    return index;
}

int builder_rope(struct builder *builder, struct rope rope, const float *frequencies) {
    struct program *program = builder->program;
    for (int i = 0; i < program->rope_count; i++) {
        const struct rope *other = &program->ropes[i];
        if (other->pairs == rope.pairs && other->magnitude == rope.magnitude &&
            other->shift == rope.shift && other->planar == rope.planar &&
            other->multimodal == rope.multimodal &&
            !memcmp(other->sections, rope.sections, sizeof rope.sections) &&
            other->growth == rope.growth && other->growth_period == rope.growth_period &&
            !memcmp(program->constants + other->frequencies, frequencies,
                    (size_t)rope.pairs * sizeof *frequencies))
            return i;
    }
    rope.frequencies = builder_constant(builder, frequencies, rope.pairs);
    int index = EXTEND(builder, ropes, rope_count, 1);
    if (index != NONE)
        program->ropes[index] = rope;
    return index;
}

int builder_lookup(struct builder *builder, enum row_set set, const struct tensor *table,
                   int first_column, int width, float scale) {
    int value = add_value(builder, set, width);
    int lookup = EXTEND(builder, lookups, lookup_count, 1);
    if (lookup == NONE)
        return NONE;
    builder->program->lookups[lookup] =
        (struct lookup){value, *table, first_column, width, scale, NULL};
    return value;
}

int builder_wide_lookup(struct builder *builder, enum row_set set, const struct tensor *table,
                        float scale, int width) {
    int value = builder_lookup(builder, set, table, 0, table->columns, scale);
    if (value != NONE)
        builder->program->values[value].width = width;
    return value;
}

int builder_ngram_lookup(struct builder *builder, const struct ngram_table *table) {
    if (builder->status != STATUS_OK)
        return NONE;
    int width = ngram_table_heads(table) * table->shards[0].columns;
    int value = builder_lookup(builder, ROWS_ALL, &(struct tensor){0}, 0, width, 1);
    if (value != NONE)
        builder->program->lookups[builder->program->lookup_count - 1].ngrams = table;
    return value;
}

int builder_input(struct builder *builder, int width) {
    return builder_wide_lookup(builder, ROWS_ALL, &(struct tensor){0}, 1, width);
}

int builder_export(struct builder *builder, int value) {
    if (value != NONE)
        builder->program->values[value].exported = true;
    return value;
}

int builder_name(struct builder *builder, int value, const char *name) {
    if (value != NONE)
        builder->program->values[value].name = name;
    return value;
}

void builder_start_layer(struct builder *builder) {
    builder->program->layer_count++;
    builder->in_layer = true;
}

void builder_end_layers(struct builder *builder) {
    builder->in_layer = false;
}

static int append_op(struct builder *builder, struct op op) {
    struct program *program = builder->program;
    int width = 0;
    if (builder->status != STATUS_OK ||
        !builder_check(builder, op_infer(program, &op, &width, builder->error)))
        return NONE;
    op.layer = builder->in_layer ? program->layer_count - 1 : NONE;
    op.out = width ? add_value(builder, op.set, width) : NONE;
    int index = EXTEND(builder, ops, op_count, 1);
    if (index == NONE)
        return NONE;
    if (op.kind == OP_EMBED)
        builder_name(builder, op.out, VALUE_EMBEDDINGS);
    if (op.kind == OP_PICK)
        builder_export(builder, builder_name(builder, op.in, VALUE_LOGITS));
    program->ops[index] = op;
    return op.out;
}

// The input of a matrix: `in` itself, unless the matrix's columns are in act-order. Q, K and V have
// the same order, and so do the gate and the up; they share one op.
static int input_for(struct builder *builder, int matrix, int in) {
    struct program *program = builder->program;
    if (builder->status != STATUS_OK || matrix < 0 || matrix >= program->matrix_count || in == NONE)
        return in;
    struct tensor *source = &program->matrices[matrix].source;
    if (!source->gathering.column_groups.file || source->excerpt.step ||
        source->columns != builder_width(builder, in))
        return in;
    size_t columns = (size_t)source->columns;
    int32_t *order = calloc(columns, sizeof(int32_t) + sizeof(float));
    if (!builder_check(builder, order ? gather_column_order(source, order, builder->error)
                                      : FAIL_MEMORY(builder->error))) {
        free(order);
        return NONE;
    }
    source->gathering.columns_sorted = true;
    float *floats = (float *)(order + columns);
    for (size_t i = 0; i < columns; i++)
        floats[i] = (float)order[i];
    int out = NONE;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++)
        if (op->kind == OP_PERMUTE && op->in == in &&
            !memcmp(program->constants + op->permute.order, floats, columns * sizeof *floats))
            out = op->out;
    if (out == NONE) {
        struct op_permute permute = {builder_constant(builder, floats, source->columns)};
        out = append_op(builder, (struct op){OP_PERMUTE, "permute", .in = in, .permute = permute});
    }
    free(order);
    return out;
}

int builder_op(struct builder *builder, struct op op) {
    if (op.kind == OP_ROUTE)
        op.in = input_for(builder, op.route.matrix, op.in);
    if (op.kind != OP_LINEAR)
        return append_op(builder, op);
    int up_in = input_for(builder, op.linear.up, op.in);
    op.in = input_for(builder, op.linear.matrix, op.in);
    if (op.linear.up != NONE && up_in != op.in) { // the up becomes a product of its own
        struct op_linear up = builder_plain_linear(op.linear.up);
        up.bias = op.linear.up_bias;
        op.linear.multiplier =
            append_op(builder, (struct op){OP_LINEAR, op.label, .in = up_in, .linear = up});
        op.linear.up = op.linear.up_bias = NONE;
    }
    return append_op(builder, op);
}

struct op_linear builder_plain_linear(int matrix) {
    return (struct op_linear){.matrix = matrix,
                              .bias = NONE,
                              .up = NONE,
                              .up_bias = NONE,
                              .multiplier = NONE,
                              .addend = NONE};
}

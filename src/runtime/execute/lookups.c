#include "runtime/execute/lookups.h"

#include "base/numbers.h"
#include "base/system.h"

// Beside a GPU the pool's threads are asleep, and waking them takes as long as this many rows.
enum { FEW_LOOKUPS = 8 };

static void make_room(struct lookups *lookups, const struct tensor *table) {
    lookups->row_bytes = MAX(lookups->row_bytes, ROUND_UP(tensor_bytes(table, 1), 64));
    lookups->row_width = MAX(lookups->row_width, (size_t)table->columns);
}

bool lookups_init(struct lookups *lookups, const struct program *program, struct pool *pool,
                  struct arena *arena) {
    *lookups = (struct lookups){.program = program, .pool = pool};
    for (int i = 0; i < program->lookup_count; i++) {
        const struct ngram_table *ngrams = program->lookups[i].ngrams;
        make_room(lookups, &program->lookups[i].table);
        for (int shard = 0; ngrams && shard < ngrams->shard_count; shard++)
            make_room(lookups, &ngrams->shards[shard]);
    }
    size_t threads = (size_t)pool_threads(pool);
    lookups->stored = arena_alloc(arena, threads, lookups->row_bytes);
    lookups->decoded = arena_alloc(arena, threads, lookups->row_width * sizeof(float));
    return lookups->stored && lookups->decoded;
}

struct filling {
    const struct lookups *lookups;
    const struct batch *batch;
    const int32_t *const *tokens;
    struct backend *backend;
    struct plan *plan;
    int count; // of reads
};

// One row of a table, and the columns of the lookup's value that it fills.
struct table_read {
    const struct lookup *lookup;
    const struct tensor *table;
    int row;
    size_t place;
    int columns;
};

static int count_reads(const struct filling *filling, const struct lookup *lookup) {
    if (!lookup->columns) // an input without a table
        return 0;
    int rows = filling->batch->rows[filling->lookups->program->values[lookup->value].set];
    return lookup->ngrams ? rows * ngram_table_heads(lookup->ngrams) : rows;
}

// The row of the whole table for one head. `last` points to the token at `position`.
static int64_t hash_ngram(const struct ngram_table *table, const int32_t *last, int position,
                          int head) {
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0; back < 2 + head / table->heads; back++) {
        int32_t token = ended || back > position ? table->boundary : last[-back];
        ended = back && token == table->boundary;
        hash ^=
            (uint64_t)table->multipliers[back] * (uint64_t)(token < 0 ? table->placeholder : token);
    }
    int64_t remainder = (int64_t)hash % table->sizes[head];
    return table->offsets[head] + (remainder < 0 ? remainder + table->sizes[head] : remainder);
}

static struct table_read find_ngram_read(const struct filling *filling, const struct lookup *lookup,
                                         int index) {
    const struct ngram_table *table = lookup->ngrams;
    const struct batch *batch = filling->batch;
    int row = index / ngram_table_heads(table), sequence = batch->row_sequences[row];
    const int32_t *last = filling->tokens[sequence] + (row - batch->sequences[sequence].first_row);
    int64_t wanted =
        hash_ngram(table, last, batch->positions[row], index % ngram_table_heads(table));
    int shard = 0;
    while (table->shard_ends[shard] <= wanted)
        shard++;
    const struct tensor *rows = &table->shards[shard];
    return (struct table_read){lookup, rows, rows->rows - (int)(table->shard_ends[shard] - wanted),
                               (size_t)index * (size_t)rows->columns, rows->columns};
}

static struct table_read find_read(const struct filling *filling, int index) {
    const struct program *program = filling->lookups->program;
    const struct lookup *lookup = program->lookups;
    for (; index >= count_reads(filling, lookup); lookup++)
        index -= count_reads(filling, lookup);
    if (lookup->ngrams)
        return find_ngram_read(filling, lookup, index);
    const struct value *value = &program->values[lookup->value];
    int32_t token = filling->batch->tokens[batch_row(filling->batch, value->set, index)];
    // A supplied embedding takes the padding token's row.
    return (struct table_read){lookup, &lookup->table, token == TOKEN_SUPPLIED ? 0 : token,
                               (size_t)index * (size_t)value->width, lookup->columns};
}

static enum status fill_row(const struct filling *filling, int index, int thread,
                            struct error *error) {
    const struct lookups *lookups = filling->lookups;
    struct table_read read = find_read(filling, index);
    const struct lookup *lookup = read.lookup;
    struct slab row;
    TRY(tensor_read(read.table, read.row, 1, lookups->stored + (size_t)thread * lookups->row_bytes,
                    &row, error));

    int block = encoding_block(row.encoding), skipped = lookup->first_column % block;
    float *decoded = lookups->decoded + (size_t)thread * lookups->row_width;
    slab_decode_columns(&row, 0, lookup->first_column - skipped,
                        ROUND_UP(skipped + read.columns, block), decoded);
    float *out = filling->backend->functions->input(filling->plan, lookup->value) + read.place;
    float scale = lookup->scale;
    for (int i = 0; i < read.columns; i++)
        out[i] = scale * decoded[skipped + i];
    return STATUS_OK;
}

enum { REQUESTS_PER_TASK = 128 };

// The first tasks ask for all the rows, so that the disk fetches together those that the page cache
// lacks. The others read one each.
static enum status run_task(void *context, int task, int thread, struct error *error) {
    const struct filling *filling = context;
    int requesters = DIVIDE_UP(filling->count, REQUESTS_PER_TASK);
    if (task >= requesters)
        return fill_row(filling, task - requesters, thread, error);
    int end = MIN((task + 1) * REQUESTS_PER_TASK, filling->count);
    for (int index = task * REQUESTS_PER_TASK; index < end; index++) {
        struct table_read read = find_read(filling, index);
        tensor_prefetch_row(read.table, read.row);
    }
    return STATUS_OK;
}

enum status lookups_fill(struct lookups *lookups, struct backend *backend, struct plan *plan,
                         const struct batch *batch, const int32_t *const *tokens,
                         struct error *error) {
    struct filling filling = {lookups, batch, tokens, backend, plan, 0};
    for (int i = 0; i < lookups->program->lookup_count; i++)
        filling.count += count_reads(&filling, &lookups->program->lookups[i]);
    int tasks = DIVIDE_UP(filling.count, REQUESTS_PER_TASK) + filling.count;
    if (filling.count > FEW_LOOKUPS) {
        double now = system_seconds();
        pool_expect(lookups->pool, now + (now - lookups->last_time)); // steps take about as long
        lookups->last_time = now;
        return pool_try(lookups->pool, tasks, run_task, &filling, error);
    }
    for (int task = 0; task < tasks; task++)
        TRY(run_task(&filling, task, 0, error));
    return STATUS_OK;
}

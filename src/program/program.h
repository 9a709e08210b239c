// A model as a flat list of coarse ops. It is built once, and knows no device and no file format.
//
// This folder is what models, the runtime and back ends have in common. A model appends ops (ops.h)
// to a program through the builder (builder.h), and declares what it remembers (state.h). A back
// end (backend.h) plans the program once, and then runs it on one batch (batch.h) each step.
//
// Ops read and write values: float32 matrices with one row for each member of a row set. Each value
// is written by exactly one op, or is an input that the runtime fills. An op whose row set is empty
// in a batch is skipped. Values that matter outside the program have names, and each op knows its
// layer, so no other code needs to guess at a program's shape.
#ifndef QUERN_PROGRAM_PROGRAM_H
#define QUERN_PROGRAM_PROGRAM_H

#include "base/arena.h"
#include "program/ops.h"
#include "program/state.h"
#include "tensor/tensor.h"

#define VALUE_EMBEDDINGS "embeddings"     // the out of OP_EMBED
#define VALUE_HIDDEN_STATE "hidden_state" // what the output matrix multiplies
#define VALUE_LOGITS "logits"             // the in of OP_PICK, before `logit_cap`
// DeepStack: each input of this name is added to the stream after one of the first layers. It is
// zero but in the rows of an image, whose tower gives those vectors after each soft token.
#define VALUE_DEEPSTACK "deepstack"

struct value {
    enum row_set set;
    int width;
    bool exported;    // can be read after a step
    const char *name; // or NULL
};

enum { NGRAM_LIMIT = 8 };

// Embeddings of the last 2, 3, ... `longest` tokens, side by side. Each length has `heads` rows of
// the table. The hash of n tokens is the exclusive or of multipliers[i] * (the token i places
// back), for i < n, in signed 64 bits. Head h of all takes row offsets[h] + hash mod sizes[h].
struct ngram_table {
    int longest, heads;
    int64_t multipliers[NGRAM_LIMIT];
    const int64_t *offsets, *sizes; // [(longest - 1) * heads]
    // An earlier `boundary` also stands for the tokens before it, as it does before position 0.
    int32_t boundary;
    int32_t placeholder; // stands for a soft token
    // The table's rows, in order.
    const struct tensor *shards;
    const int64_t *shard_ends;
    int shard_count;
};

static inline int ngram_table_heads(const struct ngram_table *table) {
    return (table->longest - 1) * table->heads;
}

// An input value: scale * table[token], read from the file, for tables too large to keep. If the
// value is wider than `columns`, whoever runs the program fills in the rest: all of it where there
// is no table and `columns` is 0.
struct lookup {
    int value;
    struct tensor table;
    int first_column, columns;
    float scale;
    const struct ngram_table *ngrams; // if not NULL, it takes the place of `table`
};

struct matrix {
    struct tensor source;
    struct encoding encoding; // what gets packed: the source's, unless quantised while loading
    bool borrowed; // not loaded with the rest: a drafter's that its target has, or one that streams
    // For a matrix that no file holds, gives `count` of its rows from `first` on as float32, which
    // is then the source's encoding. Otherwise NULL. Safe from several threads at once.
    enum status (*compute)(const void *context, int first, int count, float *rows,
                           struct error *error);
    const void *context;
};

enum expert_part { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PART_COUNT };

// The experts of one layer. Each part has one shape and encoding for all of them. Ungated experts
// have an up of no rows.
struct expert_set {
    int count;
    struct matrix (*experts)[EXPERT_PART_COUNT]; // [count]
};

static inline bool expert_set_is_gated(const struct expert_set *set) {
    return set->experts[0][EXPERT_UP].source.rows > 0;
}

// Ops name everything else by its index here. A constant is named by its offset in `constants`,
// which is a multiple of 16 and never 0.
struct program {
    struct op *ops;
    struct value *values;
    struct lookup *lookups;
    struct matrix *matrices;
    struct expert_set *expert_sets;
    struct cache *caches;
    struct rope *ropes;
    float *constants;
    int op_count, value_count, lookup_count, matrix_count, expert_set_count, cache_count,
        rope_count, constant_count;
    struct state_pool pools[POOL_LIMIT];
    int pool_count, layer_count;
    // If not 0, a logit is cap * tanh(x / cap). That keeps the order, so the runtime applies it, to
    // the few logits that it uses.
    float logit_cap;
    // Goes up when the same files come to mean another computation, so that KV pages stored before
    // are not found.
    int revision;
    bool rounds_inputs; // even a CPU may round the input of bfloat16 weights to bfloat16
    struct arena arena;
};

void program_free(struct program *program);

// The value of this name, or NONE.
int program_find(const struct program *program, const char *name);
// The width of the value of this name; 0 if there is none.
int program_width(const struct program *program, const char *name);
// The matrix that is the same rows of the same file in the same encoding, or NONE.
int program_find_matrix(const struct program *program, const struct matrix *matrix);
// The op that writes a value; NULL for an input, or for NONE.
const struct op *program_writer(const struct program *program, int value);
// The first op of a layer. With `layer` = layer_count, the first op after the last layer.
int program_layer_start(const struct program *program, int layer);

static inline const struct state_pool *program_pool_of(const struct program *program,
                                                       const struct cache *cache) {
    return &program->pools[cache->pool];
}

static inline struct index_page program_index_page(const struct program *program,
                                                   const struct op_index *index) {
    return index_page_describe(index->block_size, program->values[index->keys].width,
                               program->ropes[index->rope].pairs);
}

// How many positions the row at `position` sees in an OP_SPARSE_ATTEND.
static inline int program_sparse_seen(const struct program *program,
                                      const struct op_sparse_attend *attend, int position) {
    int whole = (position + 1) / attend->block_size;
    int chosen = program->values[attend->blocks].width - 1;
    return position + 1 - (whole > chosen ? whole - chosen : 0) * attend->block_size;
}

// Gives each value a byte offset, a multiple of 256, in one scratch area, and returns its size.
// Value v takes `sizes[v]` bytes. It shares none with any value that is written or read within
// `slack` ops of its own life, so a back end may fuse that many neighbours more. Inputs live from
// the start, and exported values to the end.
size_t program_place_values(const struct program *program, const size_t *sizes, int slack,
                            size_t *offsets);

#endif

// Qwen4, and Qwen3.8-Flash-Next, which first had its architecture. It has Qwen3.5's delta rule,
// gated attention, experts and image tower, and adds three things:
// - hyper-connections: several residual streams, which each branch reads and writes through gates;
// - an indexer, which chooses the few blocks of positions that a row's attention sees;
// - embeddings of hashed n-grams, from a table so large that it stays on disk.
//
//   qwen4.c   the config, and where each format keeps the tensors
//   ngrams.c  the table of n-grams: its hash and its shards
//   text.c    the forward pass, and that of the MTP head, which drafts for it
//   to_gguf.c what `quern quantize` needs to write it as GGUF
#ifndef QUERN_MODELS_FAMILIES_QWEN4_H
#define QUERN_MODELS_FAMILIES_QWEN4_H

#include "models/families/qwen3_5/qwen3_5.h"

enum { NGRAM_LAYER_LIMIT = 8, NGRAM_HEAD_LIMIT = 64 };

// Of the layers that add embeddings of n-grams to the streams. Checkpoints call them PLE.
struct qwen4_ngram_config {
    int layers[NGRAM_LAYER_LIMIT], layer_count; // ascending
    int row_size, taps;
    // Without its shards. It has its multipliers, offsets and sizes only in GGUF.
    struct ngram_table table;
    int seed, least_size; // from which those follow, if a folder has no tensors for them
};

struct qwen4_config {
    struct qwen3_5_config shared;
    int streams, rank; // of hyper-connections, and of their gates
    int index_heads, index_size;
    int block_size, chosen_blocks;
    struct qwen4_ngram_config ngrams;
    // A `row_order` that repeats a matrix of the model's width for each stream.
    const int32_t *stream_rows;
};

static inline const struct qwen4_config *qwen4_config(const struct model_config *config) {
    return config->own;
}

// The table of the current layer, which is the `nth` that has one. It lasts as long as the program.
const struct ngram_table *qwen4_ngram_table(struct network *net, int nth);

void qwen4_write_gguf(struct config_writer *writer);
void qwen4_adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor);

void qwen4_build(struct network *net);
void qwen4_build_mtp(struct network *net, const struct program *target,
                     struct assistant *assistant);

#endif

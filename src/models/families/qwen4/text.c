// The forward passes of Qwen4 and of its MTP head. `x` is all the residual streams side by side:
// [streams][width].
#include "models/families/qwen4/qwen4.h"

#include "base/numbers.h"
#include "models/recurrent_blocks.h"

#include <math.h>
#include <stdio.h>

enum { GATED_ATTENTION = ATTENTION_QK_NORM | ATTENTION_GATE_PROJ };

static int project(struct network *net, const char *label, const char *module, int x, int rows) {
    return block_linear(net, label, x, block_projection(net, module, x, rows, false));
}

// RMSNorm of each stream, with its own weights. Each of those is also multiplied by `scale`, and by
// its one of `factors` unless that is NULL.
static int norm_streams(struct network *net, const char *module, int x, float scale,
                        const float *factors) {
    int count = qwen4_config(net->config)->streams * net->config->width;
    char name[64];
    snprintf(name, sizeof name, "%s.weight", module);
    float *weights = network_floats(net, name, 1, count);
    for (int i = 0; weights && i < count; i++)
        weights[i] = (weights[i] + net->config->norm_offset) * scale * (factors ? factors[i] : 1);
    struct op_gated_norm norm = {.span = net->config->width,
                                 .epsilon = net->config->norm_epsilon,
                                 .weight = builder_constant(&net->builder, weights, count),
                                 .gate = NONE};
    return builder_op(&net->builder,
                      (struct op){OP_GATED_NORM, "norm", .in = x, .gated_norm = norm});
}

// addend + gain * sigmoid(gates) * y, with a gate for each stream.
static int spread(struct network *net, int y, int gates, float gain, int addend) {
    struct op_spread spread = {qwen4_config(net->config)->streams, gates, gain, addend};
    return builder_op(&net->builder, (struct op){OP_SPREAD, "streams", .in = y, .spread = spread});
}

// ---- Hyper-connections

// The input of a branch: the mean of the normalised streams, each element through a gate of low
// rank. Unless `gates` is NULL, it gets those by which the branch's result joins each stream.
static int read_streams(struct network *net, const char *module, int x, int *gates) {
    const struct qwen4_config *own = qwen4_config(net->config);
    const char *label = "stream gates";
    char name[64];
    // The mean and both kinds of gate divide by the number of streams, so the norm does that.
    snprintf(name, sizeof name, "%s.hc_norm", module);
    int normed = norm_streams(net, name, x, 1 / (float)own->streams, NULL);

    snprintf(name, sizeof name, "%s.input_mix_weight_down", module);
    struct op_linear down = block_projection(net, name, normed, own->rank, false);
    down.activation = ACTIVATION_SILU;
    int low = block_linear(net, label, normed, down);
    snprintf(name, sizeof name, "%s.block_inject_weight", module);
    if (gates)
        *gates = project(net, label, name, normed, own->streams);

    snprintf(name, sizeof name, "%s.input_mix_weight_up", module);
    struct op_linear up =
        block_projection(net, name, low, own->streams * net->config->width, false);
    up.activation = ACTIVATION_SIGMOID;
    up.multiplier = normed;
    int gated = block_linear(net, label, low, up);
    return builder_op(&net->builder,
                      (struct op){OP_FOLD, "streams", .in = gated, .fold = {net->config->width}});
}

// ---- Embeddings of n-grams

// Each row becomes the one `rows` before it in its sequence.
static int delay(struct network *net, int x, int rows) {
    static const float oldest[CAUSAL_TAP_LIMIT] = {1};
    for (; rows > 0; rows -= CAUSAL_TAP_LIMIT - 1)
        x = block_moving_sum(net, x, oldest, MIN(rows + 1, CAUSAL_TAP_LIMIT));
    return x;
}

static int activate_and_add(struct network *net, enum activation activation, int x, int addend) {
    const struct clamp all = {-INFINITY, INFINITY};
    struct op_map map = {all, activation, NONE, all, all, addend};
    return builder_op(&net->builder, (struct op){OP_MAP, "n-grams", .in = x, .map = map});
}

// A depthwise convolution of the normalised `y`, whose taps are as far apart as the longest n-gram
// is long. It is summed by Horner's rule, with a delay between the taps.
static int dilated_conv(struct network *net, int y) {
    const struct qwen4_config *own = qwen4_config(net->config);
    int channels = own->streams * net->config->width, sum = NONE;
    const float *taps = block_read_taps(net, "ple.conv1d", own->ngrams.taps, channels);
    for (int t = 0; taps && t < own->ngrams.taps; t++) {
        int term = norm_streams(net, "ple.norm_conv", y, 1, taps + t * channels);
        sum = t ? activate_and_add(net, ACTIVATION_NONE, term,
                                   delay(net, sum, own->ngrams.table.longest))
                : term;
    }
    return sum;
}

// The embeddings give one value, and a key for each stream. A stream takes as much of the value as
// it matches its key.
static int add_ngrams(struct network *net, int x, int nth) {
    int width = net->config->width, streams = qwen4_config(net->config)->streams;
    int embeddings = builder_ngram_lookup(&net->builder, qwen4_ngram_table(net, nth));
    int keys = project(net, "n-grams", "ple.key_proj", embeddings, streams * width);
    int value = project(net, "n-grams", "ple.value_proj", embeddings, width);
    keys = norm_streams(net, "ple.norm_key", keys, 1, NULL);
    struct op_match match = {norm_streams(net, "ple.norm_query", x, 1, NULL), width};
    int gates =
        builder_op(&net->builder, (struct op){OP_MATCH, "n-grams", .in = keys, .match = match});
    int local = dilated_conv(net, spread(net, value, gates, 1, NONE));
    return activate_and_add(net, ACTIVATION_SILU, local, spread(net, value, gates, 1, x));
}

// ---- Indexed attention

// Keeps the indexer's keys, and returns the blocks that each row sees.
static int choose_blocks(struct network *net, int h) {
    const struct qwen4_config *own = qwen4_config(net->config);
    int size = own->index_size;
    int queries = project(net, "index", "self_attn.indexer.q_proj", h, own->index_heads * size);
    int keys = project(net, "index", "self_attn.indexer.k_proj", h, size);
    float mean[CAUSAL_TAP_LIMIT];
    for (int t = 0; t < own->block_size; t++)
        mean[t] = 1 / (float)own->block_size;
    struct op_index index = {.keys = block_moving_sum(net, keys, mean, own->block_size),
                             .block_size = own->block_size,
                             .chosen = own->chosen_blocks,
                             .epsilon = net->config->norm_epsilon};
    index.query_weight = network_norm_weight(net, "self_attn.indexer.q_layernorm", size);
    index.key_weight = network_norm_weight(net, "self_attn.indexer.k_layernorm", size);
    index.rope = block_rope(net, false);
    index.cache = builder_index_cache(&net->builder, &index);
    return builder_op(&net->builder, (struct op){OP_INDEX, "index", .in = queries, .index = index});
}

static int indexed_attention(struct network *net, int h) {
    return block_sparse_attention(net, h, choose_blocks(net, h),
                                  qwen4_config(net->config)->block_size, GATED_ATTENTION);
}

// ---- The model

static int layer(struct network *net, int x) {
    const struct qwen4_ngram_config *ngrams = &qwen4_config(net->config)->ngrams;
    for (int nth = 0; nth < ngrams->layer_count; nth++)
        if (ngrams->layers[nth] == net->layer)
            x = add_ngrams(net, x, nth);

    int gates = NONE, h = read_streams(net, "attn_hyper_connection", x, &gates);
    int y =
        network_layer(net)->recurrent ? qwen3_5_delta_net(net, h, NONE) : indexed_attention(net, h);
    x = block_end_recurrent(net, spread(net, y, gates, 2, x));

    h = read_streams(net, "mlp_hyper_connection", x, &gates);
    return spread(net, qwen3_5_feed_forward(net, h, NONE), gates, 2, x);
}

// ---- The MTP head is one more layer of indexed attention. As in Qwen3.5 it reads a position's
// embedding and the model's state at the one before, which here is all the streams.

// One matrix multiplies each stream of `x`.
static int project_streams(struct network *net, const char *module, int x) {
    const struct qwen4_config *own = qwen4_config(net->config);
    struct tensor matrix = network_weight(net, module, net->config->width,
                                          builder_width(&net->builder, x) / own->streams);
    matrix.rows *= own->streams;
    matrix.row_order = own->stream_rows;
    struct op_head_linear linear = {builder_matrix(&net->builder, &matrix), own->streams, 0};
    return builder_op(&net->builder,
                      (struct op){OP_HEAD_LINEAR, "mtp input", .in = x, .head_linear = linear});
}

// For each stream, the embedding and then that stream of `x`.
static int pair_with_streams(struct network *net, int embedding, int x) {
    int width = net->config->width, all = qwen4_config(net->config)->streams * width;
    float *order = network_zeros(net, 2 * (size_t)all);
    for (int i = 0; order && i < all; i++) {
        int place = i + i / width * width;
        order[place] = (float)i;
        order[place + width] = (float)(all + i);
    }
    struct op join = {OP_JOIN, "mtp input", .in = spread(net, embedding, NONE, 1, NONE),
                      .join = {x}};
    struct op permute = {OP_PERMUTE, "mtp input", .in = builder_op(&net->builder, join)};
    permute.permute.order = builder_constant(&net->builder, order, 2 * all);
    return builder_op(&net->builder, permute);
}

static int mtp_input(struct network *net, int embedding, int state) {
    embedding = block_norm(net, "pre_fc_norm_embedding", embedding);
    state = norm_streams(net, "pre_fc_norm_hidden", state, 1, NULL);
    if (network_has(net, "fc.weight")) // GGUF has the two matrices side by side
        return project_streams(net, "fc", pair_with_streams(net, embedding, state));
    embedding = project(net, "mtp input", "fc_embedding", embedding, net->config->width);
    return spread(net, embedding, NONE, 1, project_streams(net, "fc_hidden", state));
}

// The head's layer has a moving sum of the indexer's keys, their cache, and attention's.
enum { MTP_CACHES = 3 };

// The model itself fills those, so that the head never has a prompt to catch up on.
static void store_for_mtp(struct network *net, int embeddings, int x) {
    int previous = block_delay(net, x);
    net->layer = net->config->layer_count;
    int h = read_streams(net, "attn_hyper_connection", mtp_input(net, embeddings, previous), NULL);
    choose_blocks(net, h);
    block_store(net, h, GATED_ATTENTION);
    net->layer = NONE;
}

void qwen4_build(struct network *net) {
    int embeddings = block_embed(net, 1), x = spread(net, embeddings, NONE, 1, NONE);
    while (network_next_layer(net))
        x = layer(net, x);
    if (net->config->uses_mtp) {
        store_for_mtp(net, embeddings, x);
        // The first value of this name is the one that the head reads.
        x = builder_name(&net->builder, block_gather(net, x), VALUE_HIDDEN_STATE);
    }
    block_logits(net, read_streams(net, "hyper_connection_mixer", x, NULL));
}

void qwen4_build_mtp(struct network *net, const struct program *target,
                     struct assistant *assistant) {
    const struct model_config *config = net->config;
    struct builder *builder = &net->builder;
    struct tensor table = qwen3_5_start_mtp(net, target, MTP_CACHES);
    int embedding = builder_lookup(builder, ROWS_ALL, &table, 0, config->width, 1);
    int state = builder_input(builder, qwen4_config(config)->streams * config->width);
    builder_name(builder, state, VALUE_DRAFT_INPUT);
    int x = layer(net, mtp_input(net, embedding, state));
    qwen3_5_end_mtp(net, x, read_streams(net, "hyper_connection_mixer", x, NULL), assistant);
}

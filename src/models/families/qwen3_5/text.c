// The forward passes of Qwen3.5 and of its head for multi-token prediction (MTP).
#include "models/families/qwen3_5/qwen3_5.h"

#include "models/recurrent_blocks.h"

#include <stdio.h>
#include <string.h>

enum { GATED_ATTENTION = ATTENTION_QK_NORM | ATTENTION_GATE_PROJ | ATTENTION_RESIDUAL };

static int project(struct network *net, const char *label, const char *module, int x, int rows) {
    return block_linear(net, label, x, block_projection(net, module, x, rows, false));
}

// Two products of h, which some files keep as one matrix: `modules` are that one, and then the two.
static void project_pair(struct network *net, const char *const modules[3], int h, int first_rows,
                         int second_rows, struct columns *first, struct columns *second) {
    const char *label = "delta input";
    char fused[64];
    snprintf(fused, sizeof fused, "%s.weight", modules[0]);
    if (network_has(net, fused)) {
        int both = project(net, label, modules[0], h, first_rows + second_rows);
        *first = (struct columns){both, 0};
        *second = (struct columns){both, first_rows};
    } else {
        *first = (struct columns){project(net, label, modules[1], h, first_rows), 0};
        *second = (struct columns){project(net, label, modules[2], h, second_rows), 0};
    }
}

// The one weight that all heads' norms share, once for each. Unlike other norms it has no offset.
static int head_norm_weights(struct network *net, int heads, int size) {
    const float *weight = network_floats(net, "linear_attn.norm.weight", 1, size);
    float *weights = network_zeros(net, (size_t)heads * (size_t)size);
    for (int head = 0; weights && head < heads; head++)
        memcpy(weights + head * size, weight, sizeof *weight * size);
    return builder_constant(&net->builder, weights, heads * size);
}

int qwen3_5_delta_net(struct network *net, int h, int addend) {
    static const char *const qkvz[] = {"linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv",
                                       "linear_attn.in_proj_z"};
    static const char *const ba[] = {"linear_attn.in_proj_ba", "linear_attn.in_proj_b",
                                     "linear_attn.in_proj_a"};
    const struct qwen3_5_config *own = qwen3_5_config(net->config);
    int heads = own->value_heads;
    int keys = own->key_heads * own->key_size, values = heads * own->value_size;
    struct columns qkv, z, b, a;
    project_pair(net, qkvz, h, 2 * keys + values, values, &qkv, &z);
    project_pair(net, ba, h, heads, heads, &b, &a);

    struct op_causal_conv conv = {.channels = 2 * keys + values,
                                  .taps = own->taps,
                                  .bias = NONE,
                                  .activation = block_activation(net)};
    int mixed = block_causal_conv(net, "linear_attn.conv1d", qkv, conv);
    struct op_scan scan = {.heads = heads,
                           .key_heads = own->key_heads,
                           .key_size = own->key_size,
                           .value_size = own->value_size,
                           .tiled = own->tiled_heads,
                           .key_column = keys,
                           .value_column = 2 * keys,
                           .steps = a.value,
                           .step_column = a.first,
                           .strengths = b.value,
                           .strength_column = b.first,
                           .skips = NONE};
    scan.step_bias = block_flat_vector(net, "linear_attn.dt_bias", heads);
    scan.decay_rates = block_decay_rates(net, "linear_attn.A_log", heads);
    int o = block_scan(net, mixed, scan);

    struct op_gated_norm norm = {.span = own->value_size,
                                 .epsilon = net->config->norm_epsilon,
                                 .weight = head_norm_weights(net, heads, own->value_size),
                                 .gate = z.value,
                                 .gate_column = z.first,
                                 .activation =
                                     own->sigmoid_gate ? ACTIVATION_SIGMOID : ACTIVATION_SILU};
    o = builder_op(&net->builder, (struct op){OP_GATED_NORM, "norm", .in = o, .gated_norm = norm});
    struct op_linear output =
        block_projection(net, "linear_attn.out_proj", o, net->config->width, false);
    output.addend = addend;
    return block_linear(net, "delta output", o, output);
}

int qwen3_5_feed_forward(struct network *net, int h, int addend) {
    if (!network_layer(net)->has_experts)
        return block_mlp(net, h, addend);
    // The route comes first, so that streamed experts load while the shared one runs.
    struct routing routing = block_route(net, "mlp.gate", h, NONE);
    int shared = block_named_mlp(net, "mlp.shared_expert",
                                 qwen3_5_config(net->config)->shared_width, h, NONE);
    struct op_row_gate gate = {
        .gate = h,
        .weights = network_vector(net, "mlp.shared_expert_gate.weight", net->config->width),
        .addend = addend};
    shared = builder_op(&net->builder,
                        (struct op){OP_ROW_GATE, "shared gate", .in = shared, .row_gate = gate});
    return block_experts(net, routing, h, shared);
}

static int layer(struct network *net, int x) {
    if (network_layer(net)->recurrent)
        x = block_end_recurrent(net,
                                qwen3_5_delta_net(net, block_norm(net, "input_layernorm", x), x));
    else
        x = block_attention(net, &x, GATED_ATTENTION);
    return qwen3_5_feed_forward(net, block_norm(net, "post_attention_layernorm", x), x);
}

// ---- The MTP head is one more attention layer. At each position it reads that position's
// embedding and the model's final state at the one before, and predicts the next token.

// `both` is the embedding and then the state, each of which gets its own norm.
static int mtp_input(struct network *net, int both) {
    static const char *const names[] = {"pre_fc_norm_embedding.weight",
                                        "pre_fc_norm_hidden.weight"};
    int width = net->config->width;
    float *weights = network_zeros(net, 2 * (size_t)width);
    for (int part = 0; part < 2; part++) {
        const float *stored = network_floats(net, names[part], 1, width);
        for (int i = 0; stored && i < width; i++)
            weights[part * width + i] = stored[i] + net->config->norm_offset;
    }
    struct op_gated_norm norm = {.span = width,
                                 .epsilon = net->config->norm_epsilon,
                                 .weight = builder_constant(&net->builder, weights, 2 * width),
                                 .gate = NONE};
    both = builder_op(&net->builder,
                      (struct op){OP_GATED_NORM, "norm", .in = both, .gated_norm = norm});
    return project(net, "mtp input", "fc", both, width);
}

// The model itself stores the head's keys and values. They are then in its own pages, and so in
// the prefix cache, and the head never has a prompt to catch up on.
static void store_for_mtp(struct network *net, int embeddings, int x) {
    int previous = block_delay(net, block_norm(net, "norm", x));
    int both = builder_op(&net->builder,
                          (struct op){OP_JOIN, "mtp input", .in = embeddings, .join = {previous}});
    net->layer = net->config->layer_count;
    block_store(net, block_norm(net, "input_layernorm", mtp_input(net, both)), GATED_ATTENTION);
    net->layer = NONE;
}

void qwen3_5_build(struct network *net) {
    int embeddings = block_embed(net, 1), x = embeddings;
    while (network_next_layer(net))
        x = layer(net, x);
    if (net->config->uses_mtp) {
        store_for_mtp(net, embeddings, x);
        x = block_gather(net, x);
    }
    block_head(net, x, 1);
}

struct tensor qwen3_5_start_mtp(struct network *net, const struct program *target, int caches) {
    const struct model_config *config = net->config;
    for (int i = 0; i + caches < target->cache_count; i++)
        builder_copy_cache(&net->builder, target, i);
    struct tensor table = network_weight(net, "embed_tokens", config->vocabulary, config->width);
    net->layer = config->layer_count;
    return table;
}

void qwen3_5_end_mtp(struct network *net, int state, int y, struct assistant *assistant) {
    const struct model_config *config = net->config;
    net->layer = NONE;
    assistant->next_state = builder_export(&net->builder, state);
    assistant->stores = true;
    int logits = project(net, "logits", config->tied_output ? "embed_tokens" : "lm_head", y,
                         config->vocabulary);
    builder_op(&net->builder, (struct op){OP_PICK, "pick", .in = logits});
}

void qwen3_5_build_mtp(struct network *net, const struct program *target,
                       struct assistant *assistant) {
    struct tensor table = qwen3_5_start_mtp(net, target, 1);
    int both = builder_wide_lookup(&net->builder, ROWS_ALL, &table, 1, 2 * net->config->width);
    builder_name(&net->builder, both, VALUE_DRAFT_INPUT);
    int y = block_norm(net, "norm", layer(net, mtp_input(net, both)));
    qwen3_5_end_mtp(net, y, y, assistant);
}

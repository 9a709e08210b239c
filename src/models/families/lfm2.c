// LFM2 and LFM2.5: a decoder in which most layers have a gated short convolution for attention.
// In the mixtures, experts with a sigmoid router take the place of all but the first MLPs.
#include "models/family.h"

#include "base/numbers.h"
#include "models/names.h"
#include "models/recurrent_blocks.h"

#include <math.h>
#include <string.h>

struct lfm2_config {
    int taps;
    float expert_scale;
};

enum { DENSE, MOE };

static const struct model_type types[] = {
    [DENSE] = {"lfm2", .gguf = "lfm2"},
    [MOE] = {"lfm2_moe", .gguf = "lfm2moe"},
    {0},
};

// transformers adds 1e-6 to the sum of the chosen weights, and OP_ROUTE less. That is within the
// rounding of any back end.
static void place_experts(struct config_reader *reader, int dense_layers) {
    reader->config->sigmoid_router = true;
    for (int i = dense_layers; i < reader->config->layer_count; i++) {
        reader->layers[i].has_experts = true;
        reader->layers[i].mlp_width = 0;
    }
}

// ---- config.json

#define DEFAULTS                                                                                   \
    .vocabulary = 65536, .layers = 32, .heads = 32, .kv_heads = 8, .context = 128000,              \
    .end_token = 2, .tied_output = true

static const struct decoder_defaults defaults[] = {
    [DENSE] = {DEFAULTS, .width = 2560, .mlp_width = 12288},
    [MOE] = {DEFAULTS, .width = 2048, .mlp_width = 7168},
};

// The config may state the width of a plain MLP, for a gated one of about as many weights.
static int read_mlp_width(struct fields text, int width) {
    width = fields_integer(text, "block_ff_dim", width, 1, MLP_WIDTH_LIMIT);
    if (!fields_flag(text, "block_auto_adjust_ff_dim", true))
        return width;
    width = 2 * width / 3;
    if (fields_is_null(text, "block_ffn_dim_multiplier"))
        return width;
    int multiple = fields_integer(text, "block_multiple_of", 256, 1, MLP_WIDTH_LIMIT);
    double scaled = width * fields_positive(text, "block_ffn_dim_multiplier", 1);
    return ROUND_UP((int)fmin(scaled, MLP_WIDTH_LIMIT), multiple);
}

static bool is_convolution(struct fields text, int layer) {
    if (fields_have(text, "layer_types")) {
        const char *type = fields_text_at(text, "layer_types", layer);
        if (strcmp(type, "conv") != 0 && strcmp(type, "full_attention") != 0)
            fields_refuse(text, STATUS_UNSUPPORTED, "layer type %.80s is not supported", type);
        return !strcmp(type, "conv");
    }
    for (int i = 0; i < fields_length(text, "full_attn_idxs"); i++)
        if (fields_integer_at(text, "full_attn_idxs", i, REQUIRED, 0, LAYER_LIMIT) == layer)
            return false;
    return fields_have(text, "full_attn_idxs");
}

static void read_experts(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct lfm2_config *own = config->own;
    struct fields text = reader->text;
    config->experts = fields_integer(text, "num_experts", 32, 1, EXPERT_LIMIT);
    config->experts_used = fields_integer(text, "num_experts_per_tok", 4, 1, EXPERT_LIMIT);
    config->expert_width = fields_integer(text, "moe_intermediate_size", 1792, 1, WIDTH_LIMIT);
    config->normalise_expert_weights = fields_flag(text, "norm_topk_prob", true);
    own->expert_scale = (float)fields_positive(text, "routed_scaling_factor", 1);
    if (!fields_flag(text, "use_expert_bias", true))
        fields_refuse(text, STATUS_UNSUPPORTED,
                      "a router without use_expert_bias is not supported");
    place_experts(reader, fields_integer(text, "num_dense_layers", 2, 0, config->layer_count - 1));
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct lfm2_config *own = config->own;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults[reader->type - types]));
    decoder_json_rope(reader, 1e6);
    config->norm_epsilon = (float)fields_number(text, "norm_eps", 1e-5);
    config->tied_output = fields_flag(text, "tie_embedding", config->tied_output);
    own->taps = fields_integer(text, "conv_L_cache", 3, 2, CAUSAL_TAP_LIMIT);
    if (fields_flag(text, "conv_bias", false))
        fields_refuse(text, STATUS_UNSUPPORTED, "conv_bias is not supported");
    for (int i = 0; i < config->layer_count; i++) {
        reader->layers[i].recurrent = is_convolution(text, i);
        if (reader->type == &types[DENSE])
            reader->layers[i].mlp_width = read_mlp_width(text, reader->layers[i].mlp_width);
    }
    if (reader->type == &types[MOE])
        read_experts(reader);
    return text.error->status;
}

static enum status name_tensor(const void *context, struct arena *arena, struct entry *entry,
                               struct error *error) {
    (void)context;
    static const struct renaming names[] = {{"embedding_norm.", "norm."}, {0}};
    static const struct renaming layer_names[] = {
        {"operator_norm.", "input_layernorm."},
        {"ffn_norm.", "post_attention_layernorm."},
        {"self_attn.q_layernorm.", "self_attn.q_norm."},
        {"self_attn.k_layernorm.", "self_attn.k_norm."},
        {"self_attn.out_proj.", "self_attn.o_proj."},
        {"feed_forward.w1.", "mlp.gate_proj."},
        {"feed_forward.w3.", "mlp.up_proj."},
        {"feed_forward.w2.", "mlp.down_proj."},
        {"feed_forward.expert_bias", "mlp.gate.e_score_correction_bias"},
        {"feed_forward.", "mlp."},
        {0},
    };
    const char *bare = name_after(entry->name, "model.");
    return names_rename(entry, bare ? bare : entry->name, names, layer_names, arena, error);
}

static const struct expert_names expert_names = {
    "mlp.gate", "mlp.experts", {"w1", "w3", "w2"}, "mlp.switch_mlp"};

// mlx-lm renames the MLPs of the mixtures, but not those of the dense models.
static const char *mlx_name(const struct model_config *config, const struct entry *entry,
                            struct arena *arena) {
    const char *stored = strstr(entry->name, "feed_forward.w"), *key = strstr(entry->key, "mlp.");
    if (!config->experts || !stored || !key)
        return entry->name;
    return arena_format(arena, "%.*sfeed_forward.%s", (int)(stored - entry->name), entry->name,
                        key + strlen("mlp."));
}

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct lfm2_config *own = reader->config->own;
    TRY(decoder_gguf_sizes(reader));
    TRY(decoder_gguf_hybrid_layers(reader));
    if (reader->type == &types[MOE]) {
        decoder_gguf_experts(reader);
        if (!reader->config->experts)
            fields_refuse(reader->text, STATUS_FORMAT, "expert_count is missing or 0");
        own->expert_scale = (float)fields_positive(reader->text, "expert_weights_scale", 1);
        place_experts(reader, fields_integer(reader->text, "leading_dense_block_count", REQUIRED, 0,
                                             reader->config->layer_count - 1));
    }
    own->taps = fields_integer(reader->text, "shortconv.l_cache", REQUIRED, 2, CAUSAL_TAP_LIMIT);
    if (fields_integer(reader->text, "attention.sliding_window", 0, 0, CONTEXT_LIMIT))
        fields_refuse(reader->text, STATUS_UNSUPPORTED,
                      "a sliding window is not supported for lfm2");
    return decoder_gguf_rope(reader, 1e6, false);
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct lfm2_config *own = config->own;
    for (int i = 0; i < config->layer_count; i++)
        writer->kv_heads[i] = config->layers[i].recurrent ? 0 : config->layers[i].kv_heads;
    writer_decoder(writer, types[config->experts ? MOE : DENSE].gguf, WRITES_DENSE_LAYERS);
    gguf_put_integer(writer->keys, ".shortconv.l_cache", own->taps);
    writer_refuse_if(writer, config->layers->heads * config->layers->head_size != config->width,
                     "its head_dim");
    if (config->experts) {
        writer_late_experts(writer);
        writer_refuse_if(writer, own->expert_scale != 1, "its routed_scaling_factor");
    }
}

static const struct renaming gguf_names[] = {{"token_embd_norm.weight", "norm.weight"}, {0}};

static const struct renaming gguf_layer_names[] = {
    {"shortconv.", "conv."}, {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"}, {0}};

// ---- The forward pass

// out_proj(C * convolution(B * x)), where in_proj has the rows of B, C and x.
static int short_convolution(struct network *net, int h, int addend) {
    const struct lfm2_config *own = net->config->own;
    int width = net->config->width, parts[3];
    struct tensor fused = network_weight(net, "conv.in_proj", 3 * width, width);
    for (int i = 0; i < 3; i++) {
        struct tensor part = tensor_slice(&fused, i * width, width);
        parts[i] = builder_matrix(&net->builder, &part);
    }
    struct op_linear input = builder_plain_linear(parts[0]), gate = builder_plain_linear(parts[1]);
    input.up = parts[2];
    struct columns x = {block_linear(net, "convolution input", h, input), 0};
    gate.multiplier = block_causal_conv(
        net, "conv.conv", x,
        (struct op_causal_conv){.channels = width, .taps = own->taps, .bias = NONE});
    int y = block_linear(net, "convolution input", h, gate);
    struct op_linear output = block_projection(net, "conv.out_proj", y, width, false);
    output.addend = addend;
    return block_linear(net, "convolution output", y, output);
}

static void build(struct network *net) {
    const struct lfm2_config *own = net->config->own;
    int x = block_embed(net, 1), scales = block_expert_scales(net, own->expert_scale);
    while (network_next_layer(net)) {
        if (network_layer(net)->recurrent)
            x = block_end_recurrent(
                net, short_convolution(net, block_norm(net, "input_layernorm", x), x));
        else
            x = block_attention(net, &x, ATTENTION_QK_NORM | ATTENTION_RESIDUAL);
        int h = block_norm(net, "post_attention_layernorm", x);
        x = network_layer(net)->has_experts
                ? block_experts(net, block_route(net, "mlp.gate", h, scales), h, x)
                : block_mlp(net, h, x);
    }
    block_head(net, x, 1);
}

// ---- The family

static const char *const end_tokens[] = {"<|im_end|>", "<|endoftext|>", NULL};

static const struct published_sampling sampling[] = {
    {64400, 65536, .temperature = 0.3, .top_p = 1, .repetition_penalty = 1.05, .min_p = 0.15},
    {0},
};

const struct family lfm2_family = {
    .title = "LFM2",
    .types = types,
    .own_size = sizeof(struct lfm2_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .mlx_keeps_names = true,
    .mlx_name = mlx_name,
    .mlx_expert_stacks = {"switch_mlp.gate_proj", "switch_mlp.up_proj", "switch_mlp.down_proj"},
    .experts = &expert_names,
    .gguf_names = gguf_names,
    .gguf_layer_names = gguf_layer_names,
    .name_tensor = name_tensor,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = build,
};

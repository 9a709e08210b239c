// DeepSeek-V3 and GLM-4.7-Flash: multi-head latent attention (MLA), a few dense layers, and then
// mixtures with a sigmoid router and a shared expert.
//
// The cache holds one short latent for each position, from which kv_b_proj would make every head's
// key and value. That matrix is absorbed instead: its key half takes each query into the latent
// space (embed_q), and its value half takes each result out again (unembed_out).
#include "models/family.h"

#include "base/numbers.h"
#include "models/names.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPSEEK_VOCABULARY = 129280, GLM_VOCABULARY = 154880 };

// transformers gives the two norms within attention this, whatever the config says.
#define INNER_EPSILON 1e-6f

enum { DEEPSEEK, GLM };
static const struct model_type types[] = {
    [DEEPSEEK] = {"deepseek_v3", .gguf = "deepseek2"}, [GLM] = {.name = "glm4_moe_lite"}, {0}};

// A layer's `head_size` is that of the rotated part of its queries and keys.
struct deepseek {
    int query_rank; // 0 if one matrix makes the queries
    int latent_size;
    int plain_size; // of the part of a query that does not rotate
    int value_size;
    int shared_experts;
    float expert_scale;
    double yarn_strength;
    int draft_layers; // for multi-token prediction; they follow the others, and do not run
};

static void check_groups(struct config_reader *reader) {
    struct model_config *config = reader->config;
    int size = config->experts / config->expert_groups;
    if (config->expert_groups_used == config->expert_groups)
        config->expert_groups = config->expert_groups_used = 0;
    else if (size < 2 || config->experts % config->expert_groups ||
             config->expert_groups_used > config->expert_groups ||
             config->expert_groups_used * size < config->experts_used)
        fields_refuse(reader->text, STATUS_FORMAT,
                      "a token cannot choose %d of %d experts from %d of %d equal groups",
                      config->experts_used, config->experts, config->expert_groups_used,
                      config->expert_groups);
}

// YaRN's `strength` (mscale_all_dim) scales the whole of each score, and not only its rotated part.
static void set_attention_scale(struct config_reader *reader, double strength) {
    struct deepseek *own = reader->config->own;
    own->yarn_strength = strength;
    double magnitude = rope_yarn_magnitude(reader->full_rope.factor, strength);
    reader->config->attention_scale =
        (float)(magnitude * magnitude / sqrt(own->plain_size + reader->layers[0].head_size));
}

// ---- config.json

static const struct {
    struct decoder_defaults decoder;
    struct deepseek own;
    int experts, experts_used, expert_width, groups, groups_used, dense_layers;
} defaults[] = {
    [DEEPSEEK] = {{DEEPSEEK_VOCABULARY, .width = 7168, .mlp_width = 18432, .layers = 61,
                   .heads = 128, .context = 4096, .end_token = 1, .norm_epsilon = 1e-6},
                  {.query_rank = 1536, .plain_size = 128, .value_size = 128, .expert_scale = 2.5f},
                  .experts = 256,
                  .experts_used = 8,
                  .expert_width = 2048,
                  .groups = 8,
                  .groups_used = 4,
                  .dense_layers = 3},
    [GLM] = {{GLM_VOCABULARY, .width = 2048, .mlp_width = 10240, .layers = 47, .heads = 20,
              .context = 202752, .end_token = 1, .norm_epsilon = 1e-5},
             {.query_rank = 768, .plain_size = 192, .value_size = 256, .expert_scale = 1.8f},
             .experts = 64,
             .experts_used = 4,
             .expert_width = 1536,
             .groups = 1,
             .groups_used = 1,
             .dense_layers = 1},
};

static void read_json_experts(struct config_reader *reader, int type) {
    struct model_config *config = reader->config;
    struct deepseek *own = config->own;
    struct fields text = reader->text;
    config->experts =
        fields_integer(text, "n_routed_experts", defaults[type].experts, 1, EXPERT_LIMIT);
    config->experts_used =
        fields_integer(text, "num_experts_per_tok", defaults[type].experts_used, 1, EXPERT_LIMIT);
    config->expert_width =
        fields_integer(text, "moe_intermediate_size", defaults[type].expert_width, 1, WIDTH_LIMIT);
    config->expert_groups = fields_integer(text, "n_group", defaults[type].groups, 1, EXPERT_LIMIT);
    config->expert_groups_used =
        fields_integer(text, "topk_group", defaults[type].groups_used, 1, EXPERT_LIMIT);
    config->normalise_expert_weights = fields_flag(text, "norm_topk_prob", true);
    config->sigmoid_router = true;
    own->shared_experts =
        fields_integer(text, "n_shared_experts", 1, 0, MLP_WIDTH_LIMIT / WIDTH_LIMIT);
    own->expert_scale =
        (float)fields_positive(text, "routed_scaling_factor", defaults[type].own.expert_scale);
    check_groups(reader);
    if (strcmp(fields_text(text, "scoring_func", "sigmoid"), "sigmoid") != 0)
        fields_refuse(text, STATUS_UNSUPPORTED, "only a scoring_func of sigmoid is supported");
    int dense =
        fields_integer(text, "first_k_dense_replace", defaults[type].dense_layers, 0, LAYER_LIMIT);
    bool listed = type == GLM && fields_have(text, "mlp_layer_types");
    for (int i = 0; i < config->layer_count; i++) {
        struct layer_config *layer = &reader->layers[i];
        layer->has_experts =
            listed ? !strcmp(fields_text_at(text, "mlp_layer_types", i), "sparse") : i >= dense;
        layer->mlp_width = layer->has_experts ? 0 : layer->mlp_width;
    }
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct deepseek *own = config->own;
    struct fields text = reader->text;
    int type = (int)(reader->type - types);
    const struct deepseek *usual = &defaults[type].own;
    TRY(decoder_json_sizes(reader, &defaults[type].decoder));
    if (!fields_is_null(text, "q_lora_rank"))
        own->query_rank = fields_integer(text, "q_lora_rank", usual->query_rank, 1, WIDTH_LIMIT);
    own->latent_size = fields_integer(text, "kv_lora_rank", 512, 1, HEAD_SIZE_LIMIT);
    own->plain_size =
        fields_integer(text, "qk_nope_head_dim", usual->plain_size, 1, HEAD_SIZE_LIMIT);
    own->value_size = fields_integer(text, "v_head_dim", usual->value_size, 1, HEAD_SIZE_LIMIT);
    own->draft_layers = fields_integer(text, "num_nextn_predict_layers", 1, 0, LAYER_LIMIT);
    for (int i = 0; i < config->layer_count; i++) {
        reader->layers[i].kv_heads = 1;
        reader->layers[i].head_size =
            fields_integer(text, "qk_rope_head_dim", 64, 2, HEAD_SIZE_LIMIT);
    }
    if (!fields_flag(text, "rope_interleave", true))
        fields_refuse(text, STATUS_UNSUPPORTED, "a rope_interleave of false is not supported");
    decoder_json_rope(reader, 1e4);
    set_attention_scale(reader,
                        fields_number(decoder_json_rope_fields(reader), "mscale_all_dim", 0));
    read_json_experts(reader, type);
    // <|endoftext|>, <|user|> and <|observation|>
    static const int glm_end_ids[] = {154820, 154827, 154829, -1};
    if (config->vocabulary == GLM_VOCABULARY)
        reader->more_end_tokens = glm_end_ids;
    return STATUS_OK;
}

// ---- GGUF

static void read_gguf_experts(struct config_reader *reader, int dense_layers) {
    struct model_config *config = reader->config;
    struct deepseek *own = config->own;
    struct fields fields = reader->text;
    fields_integer(fields, "expert_count", REQUIRED, 1, EXPERT_LIMIT);
    decoder_gguf_experts(reader);
    config->normalise_expert_weights = fields_integer(fields, "expert_weights_norm", 0, 0, 1);
    config->expert_groups = fields_integer(fields, "expert_group_count", 1, 1, EXPERT_LIMIT);
    config->expert_groups_used =
        fields_integer(fields, "expert_group_used_count", 1, 1, EXPERT_LIMIT);
    config->sigmoid_router = true;
    own->shared_experts =
        fields_integer(fields, "expert_shared_count", 0, 0, MLP_WIDTH_LIMIT / WIDTH_LIMIT);
    own->expert_scale = (float)fields_positive(fields, "expert_weights_scale", 1);
    check_groups(reader);
    // Many files do not name their scoring, but only a sigmoid router has this bias.
    bool biased = decoder_gguf_has(reader, dense_layers, "mlp.gate.e_score_correction_bias");
    if (fields_integer(fields, "expert_gating_func", biased ? GGUF_GATING_SIGMOID : 0, 0,
                       INT_MAX) != GGUF_GATING_SIGMOID)
        fields_refuse(fields, STATUS_UNSUPPORTED,
                      "only deepseek2 models with a sigmoid router are supported, such as "
                      "DeepSeek-V3 and GLM-4.7-Flash");
}

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct deepseek *own = config->own;
    struct fields fields = reader->text;
    TRY(decoder_gguf_sizes(reader));
    if (config->vocabulary == GLM_VOCABULARY)
        config->name = types[GLM].name;
    own->draft_layers =
        fields_integer(fields, "nextn_predict_layers", 0, 0, config->layer_count - 1);
    config->layer_count -= own->draft_layers;
    config->qkv_bias = decoder_gguf_has(reader, 0, "self_attn.kv_a_proj_with_mqa.bias");

    // Files from before llama.cpp absorbed kv_b_proj have the heads' sizes under the plain keys.
    bool absorbed = fields_have(fields, "attention.key_length_mla");
    int rotary_size =
        fields_integer(fields, "rope.dimension_count", REQUIRED, 2, HEAD_SIZE_LIMIT - 1);
    own->plain_size =
        fields_integer(fields, absorbed ? "attention.key_length_mla" : "attention.key_length",
                       REQUIRED, rotary_size + 1, HEAD_SIZE_LIMIT) -
        rotary_size;
    own->value_size =
        fields_integer(fields, absorbed ? "attention.value_length_mla" : "attention.value_length",
                       REQUIRED, 1, HEAD_SIZE_LIMIT);
    own->query_rank = fields_integer(fields, "attention.q_lora_rank", 0, 0, WIDTH_LIMIT);
    own->latent_size =
        fields_integer(fields, "attention.kv_lora_rank", REQUIRED, 1, HEAD_SIZE_LIMIT);
    if (fields_have(fields, "attention.temperature_scale"))
        fields_refuse(fields, STATUS_UNSUPPORTED, "attention.temperature_scale is not supported");

    int dense = fields_integer(fields, "leading_dense_block_count", 0, 0, LAYER_LIMIT);
    read_gguf_experts(reader, dense);
    for (int i = 0; i < config->layer_count; i++)
        reader->layers[i] = (struct layer_config){
            .heads = fields_integer(fields, "attention.head_count", REQUIRED, 1, HEAD_LIMIT),
            .kv_heads = 1,
            .head_size = rotary_size,
            .has_experts = i >= dense,
            .mlp_width = i < dense ? fields_integer(fields, "feed_forward_length", REQUIRED, 1,
                                                    MLP_WIDTH_LIMIT)
                                   : 0};
    TRY(decoder_gguf_rope(reader, 1e4, false));
    // The file has no mscale. Every release sets it to mscale_all_dim, and then the two cancel.
    double strength = 10 * fields_number(fields, "rope.scaling.yarn_log_multiplier", 0);
    if (strength > 0 && !fields_have(fields, "rope.scaling.yarn_attn_factor"))
        reader->full_rope.magnitude = 1;
    set_attention_scale(reader, strength);
    return STATUS_OK;
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct deepseek *own = config->own;
    struct gguf_keys *keys = writer->keys;
    int rotary_size = config->layers[0].head_size;
    writer_decoder(writer, types[DEEPSEEK].gguf,
                   WRITES_DENSE_LAYERS | WRITES_EXPERT_NORM | WRITES_OWN_HEAD_SIZES |
                       WRITES_YARN_RAMP | (own->yarn_strength > 0 ? WRITES_UNSCALED_YARN : 0));
    if (own->yarn_strength > 0)
        gguf_put_float(keys, ".rope.scaling.yarn_log_multiplier", own->yarn_strength / 10);
    gguf_put_integer(keys, ".attention.q_lora_rank", own->query_rank);
    gguf_put_integer(keys, ".attention.kv_lora_rank", own->latent_size);
    gguf_put_integer(keys, ".attention.key_length", own->latent_size + rotary_size);
    gguf_put_integer(keys, ".attention.value_length", own->latent_size);
    gguf_put_integer(keys, ".attention.key_length_mla", own->plain_size + rotary_size);
    gguf_put_integer(keys, ".attention.value_length_mla", own->value_size);
    writer_late_experts(writer);
    gguf_put_integer(keys, ".expert_group_count", MAX(config->expert_groups, 1));
    gguf_put_integer(keys, ".expert_group_used_count", MAX(config->expert_groups_used, 1));
    gguf_put_integer(keys, ".expert_shared_count", own->shared_experts);
    gguf_put_float(keys, ".expert_weights_scale", own->expert_scale);
    writer_refuse_if(writer, !own->shared_experts, "its lack of a shared expert");
}

// Files of DeepSeek-V3 and R1 from before llama.cpp knew of groups.
static const struct gguf_repair repairs[] = {
    {{"expert_group_count", 8},
     .marks = {{"expert_count", 256}, {"embedding_length", 7168}},
     .unless = {"expert_group_count"}},
    {{"expert_group_used_count", 4},
     .marks = {{"expert_group_count", 8}, {"embedding_length", 7168}},
     .unless = {"expert_group_used_count"}},
    {.setting = {0}},
};

static const struct renaming gguf_layer_names[] = {
    {"attn_q_a.", "self_attn.q_a_proj."},
    {"attn_q_a_norm.", "self_attn.q_a_layernorm."},
    {"attn_q_b.", "self_attn.q_b_proj."},
    {"attn_kv_a_mqa.", "self_attn.kv_a_proj_with_mqa."},
    {"attn_kv_a_norm.", "self_attn.kv_a_layernorm."},
    {"attn_kv_b.", "self_attn.kv_b_proj."},
    {"attn_k_b.", "self_attn.embed_q."},
    {"attn_v_b.", "self_attn.unembed_out."},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_shexp.", "mlp.shared_experts.gate_proj."},
    {"ffn_up_shexp.", "mlp.shared_experts.up_proj."},
    {"ffn_down_shexp.", "mlp.shared_experts.down_proj."},
    {"nextn.", "nextn."},
    {0},
};

// ---- Tensors

enum { EMBED_Q, UNEMBED_OUT, ABSORBED_COUNT };

static int list_absorbed(const struct model_config *config, struct stack_shape *shapes) {
    const struct deepseek *own = config->own;
    int heads = config->layers[0].heads;
    shapes[EMBED_Q] =
        (struct stack_shape){"self_attn.embed_q.weight", heads, own->latent_size, own->plain_size};
    shapes[UNEMBED_OUT] = (struct stack_shape){"self_attn.unembed_out.weight", heads,
                                               own->value_size, own->latent_size};
    return ABSORBED_COUNT;
}

// Converters now store the two absorbed matrices. Other files have kv_b_proj, in which each head's
// rows are its key's and then its value's.
static enum status find_tensor(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error) {
    const struct deepseek *own = config->own;
    const char *rest = "";
    int layer = names_layer(config, key, &rest);
    bool for_keys = name_after(rest, "self_attn.embed_q.");
    if ((!for_keys && !name_after(rest, "self_attn.unembed_out.")) || catalog_find(catalog, key))
        return catalog_named_tensor(catalog, key, rows, columns, tensor, error);
    char name[64];
    snprintf(name, sizeof name, "layers.%d.self_attn.kv_b_proj.weight", layer);
    int period = own->plain_size + own->value_size;
    struct tensor whole;
    TRY(catalog_named_tensor(catalog, name, config->layers[layer].heads * period, own->latent_size,
                             &whole, error));
    struct excerpt keys = {
        .run = own->latent_size, .period = period, .step = 1, .transposed = true};
    struct excerpt values = {
        .first_row = own->plain_size, .run = own->value_size, .period = period};
    *tensor = tensor_excerpt(&whole, rows, columns, for_keys ? keys : values);
    return STATUS_OK;
}

// Some GGUF files keep kv_b_proj beside its two halves.
static bool is_spare(const struct model_config *config, const char *key) {
    const struct deepseek *own = config->own;
    const char *number = name_after(key, "layers."), *rest = "";
    if (names_layer(config, key, &rest) >= 0)
        return name_after(rest, "self_attn.kv_b_proj.");
    return number && strtol(number, NULL, 10) < config->layer_count + own->draft_layers;
}

// ---- The model

static int project(struct network *net, const char *module, int x, int rows, bool has_bias) {
    return block_linear(net, "qkv", x, block_projection(net, module, x, rows, has_bias));
}

static int project_latent(struct network *net, int h) {
    const struct deepseek *own = net->config->own;
    return project(net, "self_attn.kv_a_proj_with_mqa", h,
                   own->latent_size + network_layer(net)->head_size, net->config->qkv_bias);
}

static void store_latent(struct network *net, int cache, int latent) {
    const struct deepseek *own = net->config->own;
    struct op_store store = {
        cache, latent, {true, INNER_EPSILON, NONE, block_rope(net, false)}, {false, 0, NONE, NONE}};
    store.key.weight = network_norm_weight(net, "self_attn.kv_a_layernorm", own->latent_size);
    builder_op(&net->builder, (struct op){OP_STORE, "store", .in = latent, .store = store});
}

static int absorb(struct network *net, int which, int x, int passed) {
    struct stack_shape shapes[ABSORBED_COUNT];
    list_absorbed(net->config, shapes);
    struct stack_shape shape = shapes[which];
    struct tensor tensor = network_tensor(net, shape.key, shape.count * shape.rows, shape.columns);
    struct op_head_linear linear = {builder_matrix(&net->builder, &tensor), shape.count, passed};
    return builder_op(&net->builder,
                      (struct op){OP_HEAD_LINEAR, "absorb", .in = x, .head_linear = linear});
}

static int expand_queries(struct network *net, int q, int width) {
    int rank = builder_width(&net->builder, q);
    struct op_norm norm = {rank, INNER_EPSILON,
                           network_norm_weight(net, "self_attn.q_a_layernorm", rank), NONE, 1};
    q = builder_op(&net->builder, (struct op){OP_NORM, "norm", .in = q, .norm = norm});
    return project(net, "self_attn.q_b_proj", q, width, false);
}

// As in block_attention, the last layer stores all rows and then goes on with the output rows.
static int latent_attention(struct network *net, int x) {
    const struct model_config *config = net->config;
    const struct deepseek *own = config->own;
    int heads = network_layer(net)->heads, rotary_size = network_layer(net)->head_size;
    int query_width = heads * (own->plain_size + rotary_size);
    int cache = builder_latent_cache(&net->builder, own->latent_size, rotary_size);
    bool last = net->layer == network_last_owner(net);
    if (last) {
        store_latent(net, cache, project_latent(net, block_norm(net, "input_layernorm", x)));
        x = block_gather(net, x);
    }
    int h = block_norm(net, "input_layernorm", x);
    int q = own->query_rank
                ? project(net, "self_attn.q_a_proj", h, own->query_rank, config->qkv_bias)
                : project(net, "self_attn.q_proj", h, query_width, false);
    int latent = last ? NONE : project_latent(net, h); // [latent_size + rotary_size]
    if (own->query_rank)
        q = expand_queries(net, q, query_width); // [heads][plain_size + rotary_size]
    q = absorb(net, EMBED_Q, q, rotary_size);    // [heads][latent_size + rotary_size]
    if (!last)
        store_latent(net, cache, latent);
    struct op_attend attend = {
        cache, heads, {false, 0, NONE, block_rope(net, true)}, config->attention_scale, NONE};
    int a = builder_op(&net->builder, (struct op){OP_ATTEND, "attend", .in = q, .attend = attend});
    a = absorb(net, UNEMBED_OUT, a, 0); // [heads][value_size]
    struct op_linear output =
        block_projection(net, "self_attn.o_proj", a, config->width, config->output_bias);
    output.addend = x;
    return block_linear(net, "attention output", a, output);
}

// The shared expert runs while the chosen ones may still be on their way.
static int mixture(struct network *net, int h, int x, int scales) {
    const struct deepseek *own = net->config->own;
    struct routing routing = block_route(net, "mlp.gate", h, scales);
    if (own->shared_experts)
        x = block_named_mlp(net, "mlp.shared_experts",
                            own->shared_experts * net->config->expert_width, h, x);
    return block_experts(net, routing, h, x);
}

static void build(struct network *net) {
    const struct deepseek *own = net->config->own;
    int scales = block_expert_scales(net, own->expert_scale);
    int x = block_embed(net, 1);
    while (network_next_layer(net)) {
        x = latent_attention(net, x);
        int h = block_norm(net, "post_attention_layernorm", x);
        x = network_layer(net)->has_experts ? mixture(net, h, x, scales) : block_mlp(net, h, x);
    }
    block_head(net, x, 1);
}

static const char *const end_tokens[] = {"<｜end▁of▁sentence｜>", "<|endoftext|>", "<|user|>",
                                         "<|observation|>",       "<|im_end|>",    NULL};

static const struct published_sampling sampling[] = {
    {DEEPSEEK_VOCABULARY, DEEPSEEK_VOCABULARY, .temperature = 0.6, .top_p = 0.95,
     .repetition_penalty = 1},
    {GLM_VOCABULARY, GLM_VOCABULARY, .temperature = 1, .top_p = 0.95, .repetition_penalty = 1},
    {0},
};

const struct family deepseek_family = {
    .title = "DeepSeek-V3",
    .types = types,
    .own_size = sizeof(struct deepseek),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_repairs = repairs,
    .list_stacks = list_absorbed,
    .gguf_layer_names = gguf_layer_names,
    .find_tensor = find_tensor,
    .is_spare = is_spare,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = build,
};

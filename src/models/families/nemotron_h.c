// Nemotron-H, Nemotron Nano 2 and Nemotron 3. Each layer is one block: Mamba-2, attention without
// RoPE, an ungated MLP with a squared ReLU, or a mixture of such MLPs.
#include "models/family.h"

#include "base/numbers.h"
#include "models/names.h"
#include "models/recurrent_blocks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct nemotron_config {
    int heads, head_size, groups, state_size, taps; // of Mamba-2; a group's heads share B and C
    bool conv_bias;
    int shared_width; // of the shared expert
    float expert_scale;
};

static const struct model_type types[] = {
    {"nemotron_h", .gguf = "nemotron_h"},
    {"nemotron_h_moe", .gguf = "nemotron_h_moe"},
    {0},
};

// What both formats have in common, once the layers have their kinds.
static enum status settle(struct config_reader *reader) {
    struct model_config *config = reader->config;
    const struct nemotron_config *own = config->own;
    if (own->heads % own->groups)
        fields_refuse(reader->text, STATUS_FORMAT,
                      "Mamba-2 has %d heads, which its %d groups do not divide", own->heads,
                      own->groups);
    config->activation = ACTIVATION_NAME_SQUARED_RELU;
    config->sigmoid_router = config->ungated_experts = true;
    reader->full_rope = rope_plain(1e4); // which no layer uses
    int stateless = 0;
    for (int i = 0; i < config->layer_count; i++) {
        struct layer_config *layer = &reader->layers[i];
        layer->no_rope = true;
        stateless = layer->mlp_width || layer->has_experts ? stateless + 1 : 0;
    }
    if (stateless == config->layer_count)
        fields_refuse(reader->text, STATUS_FORMAT, "no layer is attention or Mamba-2");
    config->kv_shared_layers = stateless;
    return reader->text.error->status;
}

static void refuse_expert_groups(struct fields fields, const char *key) {
    if (fields_integer(fields, key, 1, 0, EXPERT_LIMIT) > 1)
        fields_refuse(fields, STATUS_UNSUPPORTED, "%s above 1 is not supported for nemotron_h",
                      key);
}

// ---- config.json

// The layers are a string of letters, or a list of words in one of two keys.
static const char *layer_list(struct fields text) {
    return fields_have(text, "layers_block_type") ? "layers_block_type"
           : fields_have(text, "layer_types")     ? "layer_types"
                                                  : NULL;
}

static char layer_letter(struct fields text, int layer) {
    static const char *const words[][2] = {
        {"linear_attention", "M"}, {"mamba", "M"}, {"full_attention", "*"},
        {"attention", "*"},        {"mlp", "-"},   {"moe", "E"}};
    if (!layer_list(text))
        return fields_text(text, "hybrid_override_pattern", "ME*-")[layer];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (!strcmp(fields_text_at(text, layer_list(text), layer), words[i][0]))
            return *words[i][1];
    return '?';
}

static void read_experts(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct nemotron_config *own = config->own;
    struct fields text = reader->text;
    config->experts = fields_integer(text, "n_routed_experts", 8, 1, EXPERT_LIMIT);
    config->experts_used = fields_integer(text, "num_experts_per_tok", 2, 1, EXPERT_LIMIT);
    config->expert_width = fields_integer(text, "moe_intermediate_size", 7688, 1, WIDTH_LIMIT);
    config->expert_latent_width = fields_integer(text, "moe_latent_size", 0, 0, WIDTH_LIMIT);
    config->normalise_expert_weights = fields_flag(text, "norm_topk_prob", true);
    own->shared_width =
        fields_integer(text, "moe_shared_expert_intermediate_size", 7688, 1, MLP_WIDTH_LIMIT);
    own->expert_scale = (float)fields_positive(text, "routed_scaling_factor", 1);
    refuse_expert_groups(text, "n_group");
}

static void refuse_variants(struct fields text) {
    static const char *const flags[] = {"use_bias", "mamba_proj_bias", "mlp_bias"};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (fields_flag(text, flags[i], false))
            fields_refuse(text, STATUS_UNSUPPORTED, "%s is not supported for nemotron_h", flags[i]);
    if (strcmp(fields_text(text, "mlp_hidden_act", "relu2"), "relu2") != 0 ||
        strcmp(fields_text(text, "mamba_hidden_act", "silu"), "silu") != 0)
        fields_refuse(
            text, STATUS_UNSUPPORTED,
            "only an mlp_hidden_act of relu2 and a mamba_hidden_act of silu are supported");
    // transformers 5 writes an infinite number as an object.
    json_object *limits = json_member(text.object, "time_step_limit");
    if (!json_object_is_type(limits, json_type_array))
        return;
    json_object *most = json_object_array_get_idx(limits, 1);
    if (json_object_get_double(json_object_array_get_idx(limits, 0)) > 0 ||
        (most && !json_object_is_type(most, json_type_object) &&
         isfinite(json_object_get_double(most))))
        fields_refuse(text, STATUS_UNSUPPORTED, "a time_step_limit is not supported");
}

// Early releases spell some keys otherwise.
static int read_either(struct fields text, const char *older, const char *key, int fallback,
                       int least, int most) {
    return fields_integer(text, fields_have(text, older) ? older : key, fallback, least, most);
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct nemotron_config *own = config->own;
    struct fields text = reader->text;
    int count =
        layer_list(text)
            ? fields_length(text, layer_list(text))
            : (int)strnlen(fields_text(text, "hybrid_override_pattern", "ME*-"), LAYER_LIMIT + 1);
    struct decoder_defaults defaults = {.vocabulary = 131072,
                                        .width = 4096,
                                        .mlp_width = 21504,
                                        .layers = MAX(MIN(count, LAYER_LIMIT), 1),
                                        .heads = 32,
                                        .kv_heads = 8,
                                        .head_size = 128,
                                        .context = 4096,
                                        .end_token = 2};
    TRY(decoder_json_sizes(reader, &defaults));
    if (count != config->layer_count)
        return FAIL(text.error, STATUS_FORMAT, "%s gives the types of %d layers, but there are %d",
                    text.source, count, config->layer_count);
    refuse_variants(text);
    config->qkv_bias = config->output_bias = false; // whatever attention_bias says
    config->norm_epsilon = (float)fields_number(text, "layer_norm_epsilon", 1e-5);
    own->heads = fields_integer(text, "mamba_num_heads", 128, 1, STATE_HEAD_LIMIT);
    own->head_size = fields_integer(text, "mamba_head_dim", 64, 1, STATE_SIZE_LIMIT);
    own->state_size = fields_integer(text, "ssm_state_size", 128, 1, STATE_SIZE_LIMIT);
    own->groups = read_either(text, "mamba_n_groups", "n_groups", 8, 1, STATE_HEAD_LIMIT);
    own->taps = read_either(text, "mamba_d_conv", "conv_kernel", 4, 2, CAUSAL_TAP_LIMIT);
    own->conv_bias = fields_flag(text, "mamba_conv_bias", fields_flag(text, "use_conv_bias", true));
    for (int i = 0; i < count; i++) {
        struct layer_config *layer = &reader->layers[i];
        char letter = layer_letter(text, i);
        if (!strchr("M*-E", letter))
            fields_refuse(text, STATUS_UNSUPPORTED, "the type of layer %d is not supported", i);
        layer->recurrent = letter == 'M';
        layer->has_experts = letter == 'E';
        layer->mlp_width = letter == '-' ? layer->mlp_width : 0;
        if (layer->has_experts && !config->experts)
            read_experts(reader);
    }
    return settle(reader);
}

// Every layer calls its block "mixer".
static enum status name_tensor(const void *context, struct arena *arena, struct entry *entry,
                               struct error *error) {
    (void)context;
    static const struct renaming names[] = {
        {"embeddings.", "embed_tokens."}, {"norm_f.", "norm."}, {0}};
    static const struct renaming layer_names[] = {
        {"norm.", "input_layernorm."},
        {"mixer.q_proj.", "self_attn.q_proj."},
        {"mixer.k_proj.", "self_attn.k_proj."},
        {"mixer.v_proj.", "self_attn.v_proj."},
        {"mixer.o_proj.", "self_attn.o_proj."},
        {"mixer.experts.up_proj", "experts.gate_proj"},
        {"mixer.experts.down_proj", "experts.down_proj"},
        {"mixer.switch_mlp.fc1.", "mixer.switch_mlp.gate_proj."},
        {"mixer.switch_mlp.fc2.", "mixer.switch_mlp.down_proj."},
        {0},
    };
    const char *bare = name_after(entry->name, "backbone.");
    bare = bare ? bare : name_after(entry->name, "model.");
    return names_rename(entry, bare ? bare : entry->name, names, layer_names, arena, error);
}

static const struct expert_names expert_names = {
    "mixer.gate", "mixer.experts", {"up_proj", NULL, "down_proj"}, "mixer.switch_mlp"};

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct nemotron_config *own = config->own;
    struct fields fields = reader->text;
    TRY(decoder_gguf_sizes(reader));
    decoder_gguf_experts(reader);
    TRY(decoder_gguf_hybrid_layers(reader));
    config->revision = 1; // stored keys once had their elements in the file's order
    config->layer_count -=
        fields_integer(fields, "nextn_predict_layers", 0, 0, config->layer_count - 1);
    own->heads = fields_integer(fields, "ssm.time_step_rank", REQUIRED, 1, STATE_HEAD_LIMIT);
    own->head_size = fields_integer(fields, "ssm.inner_size", REQUIRED, own->heads,
                                    own->heads * STATE_SIZE_LIMIT) /
                     own->heads;
    own->state_size = fields_integer(fields, "ssm.state_size", REQUIRED, 1, STATE_SIZE_LIMIT);
    own->groups = fields_integer(fields, "ssm.group_count", REQUIRED, 1, STATE_HEAD_LIMIT);
    own->taps = fields_integer(fields, "ssm.conv_kernel", REQUIRED, 2, CAUSAL_TAP_LIMIT);
    if (config->experts) {
        config->expert_latent_width = fields_integer(fields, "moe_latent_size", 0, 0, WIDTH_LIMIT);
        own->shared_width = fields_integer(fields, "expert_shared_feed_forward_length", REQUIRED, 1,
                                           MLP_WIDTH_LIMIT);
        own->expert_scale = (float)fields_positive(fields, "expert_weights_scale", 1);
        refuse_expert_groups(fields, "expert_group_count");
    }
    for (int i = 0; i < config->layer_count; i++) {
        struct layer_config *layer = &reader->layers[i];
        layer->recurrent &= !layer->mlp_width;
        layer->has_experts = config->experts && decoder_gguf_has(reader, i, "mixer.gate.weight");
        layer->mlp_width = layer->has_experts ? 0 : layer->mlp_width;
        own->conv_bias |= decoder_gguf_has(reader, i, "mixer.conv1d.bias");
    }
    return settle(reader);
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct nemotron_config *own = config->own;
    for (int i = 0; i < config->layer_count; i++) {
        const struct layer_config *layer = &config->layers[i];
        writer->mlp_widths[i] = layer->has_experts ? config->expert_width : layer->mlp_width;
        writer->kv_heads[i] = layer->recurrent || writer->mlp_widths[i] ? 0 : layer->kv_heads;
        writer_refuse_if(writer, config->experts && layer->mlp_width,
                         "its dense layers among those with experts");
    }
    writer_decoder(writer, types[config->experts > 0].gguf,
                   WRITES_SQUARED_RELU | WRITES_DENSE_LAYERS | WRITES_EXPERT_NORM);
    gguf_put_float(writer->keys, ".attention.layer_norm_epsilon", config->norm_epsilon);
    writer_scan(writer, own->heads, own->head_size, own->groups, own->state_size, own->taps);
    if (!config->experts)
        return;
    gguf_put_integer(writer->keys, ".expert_shared_count", 1);
    gguf_put_integer(writer->keys, ".expert_shared_feed_forward_length", own->shared_width);
    gguf_put_float(writer->keys, ".expert_weights_scale", own->expert_scale);
    if (config->expert_latent_width)
        gguf_put_integer(writer->keys, ".moe_latent_size", config->expert_latent_width);
}

static void adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor) {
    const struct nemotron_config *own = writer->config->own;
    if (name_stem(key, ".mixer.A_log") || name_stem(key, ".mixer.D"))
        tensor->form.rows = own->heads;
    if (name_stem(key, ".mixer.norm.weight"))
        tensor->form.rows = own->groups;
}

static const struct renaming gguf_layer_names[] = {
    {"ssm_in.weight", "mixer.in_proj.weight"},
    {"ssm_conv1d.", "mixer.conv1d."},
    {"ssm_dt.bias", "mixer.dt_bias"},
    {"ssm_a", "mixer.A_log"},
    {"ssm_d", "mixer.D"},
    {"ssm_norm.weight", "mixer.norm.weight"},
    {"ssm_out.weight", "mixer.out_proj.weight"},
    {"ffn_up.weight", "mixer.up_proj.weight"},
    {"ffn_down.weight", "mixer.down_proj.weight"},
    {"ffn_gate_inp.weight", "mixer.gate.weight"},
    {"exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
    {"ffn_up_exps.weight", "experts.gate_proj"},
    {"ffn_up_shexp.weight", "mixer.shared_experts.up_proj.weight"},
    {"ffn_down_shexp.weight", "mixer.shared_experts.down_proj.weight"},
    {"ffn_latent_down.weight", "mixer.fc1_latent_proj.weight"},
    {"ffn_latent_up.weight", "mixer.fc2_latent_proj.weight"},
    {0},
};

// The larger releases have an MTP head, which Quern does not run.
static bool is_spare(const struct model_config *config, const char *key) {
    const char *number = name_after(key, "layers.");
    if (number)
        return strtol(number, NULL, 10) >= config->layer_count;
    return name_matches(
        (const char *const[]){"mtp.*", "*.nextn.*", "*.post_attention_norm.*", NULL}, key);
}

// ---- The forward pass

static int project(struct network *net, const char *label, const char *module, int x, int rows,
                   int addend) {
    struct op_linear linear = block_projection(net, module, x, rows, false);
    linear.addend = addend;
    return block_linear(net, label, x, linear);
}

static int mamba(struct network *net, int h, int addend) {
    const struct nemotron_config *own = net->config->own;
    int inner = own->heads * own->head_size, keys = own->groups * own->state_size;
    // The gate z, then x, B and C, which are convolved, and then each head's time step.
    int channels = inner + 2 * keys;
    int all = project(net, "mamba input", "mixer.in_proj", h, inner + channels + own->heads, NONE);
    struct op_causal_conv conv = {
        .channels = channels,
        .taps = own->taps,
        .bias = own->conv_bias ? network_bias(net, "mixer.conv1d", channels) : NONE,
        .activation = ACTIVATION_SILU};
    int mixed = block_causal_conv(net, "mixer.conv1d", (struct columns){all, inner}, conv);
    struct op_scan scan = {.heads = own->heads,
                           .key_heads = own->groups,
                           .key_size = own->state_size,
                           .value_size = own->head_size,
                           .query_column = inner + keys,
                           .key_column = inner,
                           .steps = all,
                           .step_column = inner + channels,
                           .strengths = NONE};
    scan.step_bias = block_flat_vector(net, "mixer.dt_bias", own->heads);
    scan.decay_rates = block_decay_rates(net, "mixer.A_log", own->heads);
    scan.skips = block_flat_vector(net, "mixer.D", own->heads);
    int y = block_scan(net, mixed, scan);
    struct op_gated_norm norm = {.span = inner / own->groups,
                                 .epsilon = net->config->norm_epsilon,
                                 .weight = block_flat_vector(net, "mixer.norm.weight", inner),
                                 .gate = all,
                                 .activation = ACTIVATION_SILU,
                                 .gate_first = true};
    y = builder_op(&net->builder, (struct op){OP_GATED_NORM, "norm", .in = y, .gated_norm = norm});
    return project(net, "mamba output", "mixer.out_proj", y, net->config->width, addend);
}

static int mlp(struct network *net, const char *module, int inner, int h, int addend) {
    char name[64];
    snprintf(name, sizeof name, "%s.up_proj", module);
    struct op_linear up = block_projection(net, name, h, inner, false);
    up.activation = block_activation(net);
    int hidden = block_linear(net, "up", h, up);
    snprintf(name, sizeof name, "%s.down_proj", module);
    return project(net, "down", name, hidden, net->config->width, addend);
}

static int mixture(struct network *net, int h, int addend, int scales) {
    const struct model_config *config = net->config;
    const struct nemotron_config *own = config->own;
    struct routing routing = block_route(net, "mixer.gate", h, scales);
    addend = mlp(net, "mixer.shared_experts", own->shared_width, h, addend);
    if (!config->expert_latent_width)
        return block_experts(net, routing, h, addend);
    int latent =
        project(net, "latent", "mixer.fc1_latent_proj", h, config->expert_latent_width, NONE);
    latent = block_experts(net, routing, latent, NONE);
    return project(net, "latent", "mixer.fc2_latent_proj", latent, config->width, addend);
}

static void build(struct network *net) {
    const struct nemotron_config *own = net->config->own;
    int scales = block_expert_scales(net, own->expert_scale);
    int x = block_embed(net, 1);
    while (network_next_layer(net)) {
        const struct layer_config *layer = network_layer(net);
        if (layer->recurrent)
            x = block_end_recurrent(net, mamba(net, block_norm(net, "input_layernorm", x), x));
        else if (layer->has_experts)
            x = mixture(net, block_norm(net, "input_layernorm", x), x, scales);
        else if (layer->mlp_width)
            x = mlp(net, "mixer", layer->mlp_width, block_norm(net, "input_layernorm", x), x);
        else
            x = block_attention(net, &x, ATTENTION_RESIDUAL);
    }
    block_head(net, x, 1);
}

// ---- The family

static const char *const end_tokens[] = {"<|im_end|>", "<SPECIAL_12>", "</s>", NULL};

static const struct published_sampling sampling[] = {
    {131072, 131072, .temperature = 0.6, .top_p = 0.95, .repetition_penalty = 1},
    {0},
};

const struct family nemotron_h_family = {
    .title = "Nemotron-H",
    .types = types,
    .own_size = sizeof(struct nemotron_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .adjust_gguf = adjust_gguf,
    .mlx_keeps_names = true,
    .mlx_expert_stacks = {"switch_mlp.fc1", NULL, "switch_mlp.fc2"},
    .gguf_layer_names = gguf_layer_names,
    .gguf_interleaves_heads = true, // without RoPE, that matters only to adapters
    .experts = &expert_names,
    .name_tensor = name_tensor,
    .is_spare = is_spare,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = build,
};

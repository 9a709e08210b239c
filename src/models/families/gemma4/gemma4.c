#include "models/families/gemma4/gemma4.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

enum { VOCABULARY = 262144, CENTROIDS_USED_LIMIT = 128 };

// The "unified" models have direct towers, and no per-layer embeddings.
static const struct model_type types[] = {
    {"gemma4", .gguf = "gemma4", .alias = "gemma4_text"},
    {"gemma4_unified", .alias = "gemma4_unified_text"},
    {"gemma4_assistant", .gguf = "gemma4-assistant", .alias = "gemma4_assistant_text"},
    {"gemma4_unified_assistant", .alias = "gemma4_unified_assistant_text"},
    {0},
};

static bool is_assistant(const struct model_config *config) {
    return strstr(config->name, "_assistant") != NULL;
}

// The 12B would close an image or a clip that it never opened. Its generation_config.json
// suppresses those tokens, but conversions lose the list.
static void suppress_ends_of_media(struct model_config *config) {
    static const int32_t ends_of_media[] = {258882, 258883};
    if (config->vocabulary != VOCABULARY || config->width != 3840)
        return;
    config->generation.suppressed = ends_of_media;
    config->generation.suppressed_count = COUNT_OF(ends_of_media);
}

// ---- config.json

static void read_layer_overrides(struct config_reader *reader, struct fields overrides) {
    json_object_object_foreach((json_object *)overrides.object, key, value) {
        char *end;
        long index = strtol(key, &end, 10);
        struct fields layer = fields_child(overrides, key);
        if (end == key || *end || index < 0 || index >= reader->config->layer_count ||
            !layer.object) {
            fields_refuse(layer, STATUS_FORMAT, "per_layer_config has a wrong entry %.80s", key);
            return;
        }
        json_object_object_foreach(value, name, setting) {
            if (strcmp(name, "head_dim") != 0 && strcmp(name, "num_key_value_heads") != 0)
                fields_refuse(layer, STATUS_UNSUPPORTED,
                              "%.80s in per_layer_config is not supported", name);
            (void)setting;
        }
        decoder_json_heads(&reader->layers[index], layer, "head_dim", "num_key_value_heads");
    }
}

static void read_layers(struct config_reader *reader, int window) {
    const struct model_config *config = reader->config;
    struct fields text = reader->text, overrides = fields_child(text, "per_layer_config");
    int owners = config->layer_count - config->kv_shared_layers;
    for (int i = 0; i < config->layer_count; i++) {
        struct layer_config *layer = &reader->layers[i];
        decoder_json_layer_window(reader, i, window, (i + 1) % 6);
        if (i == config->layer_count - 1) // transformers overrules the config here
            layer->window = 0;
        layer->value_is_key = !layer->window && fields_flag(text, "attention_k_eq_v", false);
        if (!layer->window && !overrides.object) {
            layer->head_size = 512;
            decoder_json_heads(layer, text, "global_head_dim",
                               layer->value_is_key ? "num_global_key_value_heads"
                                                   : "num_key_value_heads");
        }
        if (i >= owners && fields_flag(text, "use_double_wide_mlp", false))
            layer->mlp_width *= 2;
        layer->has_experts = config->experts > 0;
    }
    if (overrides.object)
        read_layer_overrides(reader, overrides);
}

static void read_experts(struct model_config *config, struct fields text) {
    // Early releases have another name for the experts' width.
    int width = fields_integer(text, "expert_intermediate_size", 0, 1, WIDTH_LIMIT);
    config->experts = fields_integer(text, "num_experts", REQUIRED, 1, EXPERT_LIMIT);
    config->experts_used = fields_integer(text, "top_k_experts", REQUIRED, 1, EXPERT_LIMIT);
    config->expert_width =
        fields_integer(text, "moe_intermediate_size", width ? width : REQUIRED, 1, WIDTH_LIMIT);
    config->normalise_expert_weights = true;
}

static void read_assistant(struct model_config *config, struct fields root) {
    struct gemma4_config *own = config->own;
    config->target_width = fields_integer(root, "backbone_hidden_size", REQUIRED, 1, WIDTH_LIMIT);
    config->kv_shared_layers = config->layer_count;
    if (!fields_flag(root, "use_ordered_embeddings", false))
        return;
    own->centroids = fields_integer(root, "num_centroids", 2048, 1, config->vocabulary);
    own->centroids_used =
        fields_integer(root, "centroid_intermediate_top_k", 32, 1, CENTROIDS_USED_LIMIT);
    if (config->vocabulary % own->centroids || own->centroids_used > own->centroids)
        fields_refuse(root, STATUS_FORMAT, "%d of %d centroids cannot serve %d tokens",
                      own->centroids_used, own->centroids, config->vocabulary);
}

static void read_ropes(struct config_reader *reader) {
    struct fields ropes = fields_child(reader->text, "rope_parameters");
    reader->sliding_rope =
        decoder_json_rope_recipe(reader, fields_child(ropes, "sliding_attention"), 1e4);
    reader->full_rope =
        decoder_json_rope_recipe(reader, fields_child(ropes, "full_attention"), 1e6);
    if (!ropes.object)
        reader->full_rope.proportion = 0.25;
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct gemma4_config *own = config->own;
    struct fields text = reader->text;
    bool unified = strstr(config->name, "_unified"), assistant = is_assistant(config);
    struct decoder_defaults defaults = {.vocabulary = VOCABULARY,
                                        .width = assistant ? 256 : 2304,
                                        .mlp_width = assistant ? 2048 : 9216,
                                        .layers = assistant ? 4 : 30,
                                        .heads = assistant ? 4 : 8,
                                        .kv_heads = assistant ? 1 : 4,
                                        .head_size = 256,
                                        .context = unified ? 262144 : 131072,
                                        .end_token = 1,
                                        .norm_epsilon = 1e-6,
                                        .tied_output = true,
                                        .gelu = true,
                                        .per_layer_config = true};
    TRY(decoder_json_sizes(reader, &defaults));
    config->attention_scale = 1;
    config->logit_cap = (float)fields_number(text, "final_logit_softcapping", 0);
    if (assistant)
        read_assistant(config, reader->root);
    else
        config->kv_shared_layers =
            fields_integer(text, "num_kv_shared_layers", 0, 0, config->layer_count - 1);
    const char *per_layer = "hidden_size_per_layer_input";
    if (!unified && !assistant && !fields_is_null(text, per_layer))
        own->per_layer_width = fields_integer(text, per_layer, 256, 0, WIDTH_LIMIT);
    if (fields_flag(text, "enable_moe_block", false))
        read_experts(config, text);
    read_layers(reader, decoder_json_window(reader, unified ? 1024 : 512));
    read_ropes(reader);
    // Conversions often lose generation_config.json, and with it the ids that end a turn.
    static const int end_ids[] = {1, 106, 50, -1};
    if (config->vocabulary >= VOCABULARY)
        reader->more_end_tokens = end_ids;
    suppress_ends_of_media(config);
    return STATUS_OK;
}

static bool respell_for_mlx(json_object *text, const struct model_config *config) {
    const struct layer_config *full = &config->layers[config->layer_count - 1];
    return decoder_set_integer(text, "global_head_dim", full->head_size) &&
           decoder_set_integer(text, "hidden_size_per_layer_input",
                               gemma4_config(config)->per_layer_width) &&
           decoder_set_integer(text, "num_kv_shared_layers", config->kv_shared_layers) &&
           (!full->value_is_key ||
            decoder_set_integer(text, "num_global_key_value_heads", full->kv_heads));
}

// ---- GGUF

// No key says whether V is K, but such a layer has no v_proj. A layer that shares another's KV
// cache may have none anyway, and follows the first full layer.
static bool gguf_value_is_key(const struct config_reader *reader, int layer) {
    const struct model_config *config = reader->config;
    int owner = layer;
    if (layer >= config->layer_count - config->kv_shared_layers)
        for (owner = 0; owner < layer && config->layers[owner].window;)
            owner++;
    return !config->layers[layer].window &&
           !decoder_gguf_has(reader, owner, "self_attn.v_proj.weight");
}

static enum status read_gguf_layers(struct config_reader *reader) {
    const struct model_config *config = reader->config;
    struct fields fields = reader->text;
    for (int i = 0; i < config->layer_count; i++)
        if (fields_integer_at(fields, "attention.sliding_window_pattern", i, REQUIRED, 0, 1))
            reader->layers[i].window =
                fields_integer(fields, "attention.sliding_window", REQUIRED, 1, CONTEXT_LIMIT);
    TRY(decoder_gguf_layers(reader));
    for (int i = 0; i < config->layer_count; i++) {
        struct layer_config *layer = &reader->layers[i];
        layer->value_is_key = gguf_value_is_key(reader, i);
        // Experts run beside the dense MLP, not in its place.
        layer->has_experts = config->experts > 0;
        layer->mlp_width =
            fields_integer_at(fields, "feed_forward_length", i, REQUIRED, 1, MLP_WIDTH_LIMIT);
    }
    return fields.error->status;
}

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct gemma4_config *own = config->own;
    struct fields fields = reader->text;
    TRY(decoder_gguf_sizes(reader));
    config->activation = ACTIVATION_NAME_GELU_TANH;
    if (is_assistant(config)) { // its centroids are not read from GGUF, so it scores every token
        config->target_width =
            fields_integer(fields, "embedding_length_out", REQUIRED, 1, WIDTH_LIMIT);
        config->kv_shared_layers = config->layer_count;
    } else {
        config->kv_shared_layers =
            fields_integer(fields, "attention.shared_kv_layers", 0, 0, config->layer_count - 1);
        own->per_layer_width =
            fields_integer(fields, "embedding_length_per_layer_input", 0, 0, WIDTH_LIMIT);
    }
    decoder_gguf_experts(reader);
    TRY(read_gguf_layers(reader));
    config->attention_scale = (float)fields_positive(fields, "attention.scale", 1);
    reader->sliding_rope = rope_plain(fields_positive(fields, "rope.freq_base_swa", 1e4));
    TRY(decoder_gguf_rope(reader, 1e6, true));
    if (!reader->full_rope.divisors)
        reader->full_rope.proportion = 0.25;
    suppress_ends_of_media(config);
    return STATUS_OK;
}

// The first sliding layer, or the first full one.
static const struct layer_config *first_of_kind(const struct model_config *config, bool slides) {
    const struct layer_config *layer = config->layers;
    while (layer + 1 < config->layers + config->layer_count && !layer->window == slides)
        layer++;
    return layer;
}

static void write_gguf(struct config_writer *writer) {
    static const char *const sliding_sizes[] = {
        ".attention.key_length_swa", ".attention.value_length_swa", ".rope.dimension_count_swa"};
    const struct model_config *config = writer->config;
    const struct layer_config *layers = config->layers;
    writer_decoder(writer, types->gguf, WRITES_WINDOW | WRITES_GELU | WRITES_ROPE_ONLY_AS_DIVISORS);
    writer_window_pattern(writer);
    writer_sliding_rope(writer);
    for (size_t i = 0; i < COUNT_OF(sliding_sizes); i++)
        gguf_put_integer(writer->keys, sliding_sizes[i], first_of_kind(config, true)->head_size);
    gguf_put_integer(writer->keys, ".attention.shared_kv_layers", config->kv_shared_layers);
    gguf_put_integer(writer->keys, ".embedding_length_per_layer_input",
                     gemma4_config(config)->per_layer_width);
    for (int i = 0; i < config->layer_count; i++)
        writer_refuse_if(writer,
                         layers[i].head_size != first_of_kind(config, layers[i].window)->head_size,
                         "the sizes of heads in its per_layer_config");
    // llama.cpp takes the last two layers that own a cache for a sliding one and a full one.
    int owners = config->layer_count - config->kv_shared_layers;
    writer_refuse_if(writer,
                     config->kv_shared_layers &&
                         (owners < 2 || !layers[owners - 2].window || layers[owners - 1].window),
                     "the layers whose keys and values it shares");
}

// Every layer's input passes through this one small matrix.
static void adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor) {
    (void)writer;
    if (!strcmp(key, "per_layer_model_projection.weight"))
        tensor->form = FINE_FORM;
}

// ---- Tensors

static const struct renaming gguf_names[] = {
    {"per_layer_token_embd.weight", "embed_tokens_per_layer.weight"},
    {"per_layer_model_proj.weight", "per_layer_model_projection.weight"},
    {"per_layer_proj_norm.weight", "per_layer_projection_norm.weight"},
    {"nextn.pre_projection.weight", "pre_projection.weight"},
    {"nextn.post_projection.weight", "post_projection.weight"},
    {0},
};

static const struct renaming gguf_layer_names[] = {
    {"post_attention_norm.weight", "post_attention_layernorm.weight"},
    {"ffn_norm.weight", "pre_feedforward_layernorm.weight"},
    {"post_ffw_norm.weight", "post_feedforward_layernorm.weight"},
    {"layer_output_scale.weight", "layer_scalar"},
    {"inp_gate.weight", "per_layer_input_gate.weight"},
    {"proj.weight", "per_layer_projection.weight"},
    {"post_norm.weight", "post_per_layer_input_norm.weight"},
    {"pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight"},
    {"post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight"},
    {"post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight"},
    {"ffn_gate_inp.weight", "router.proj.weight"},
    {"ffn_gate_inp.scale", "router.scale"},
    {"ffn_down_exps.scale", "router.per_expert_scale"},
    {"ffn_gate_inp.per_expert_scale", "router.per_expert_scale"}, // in Ollama's early files
    {0},
};

static const char *const assistant_tensors[] = {"pre_projection.*", "post_projection.*",
                                                "masked_embedding.*", NULL};

static const struct expert_names experts = {
    "router.proj", "experts", {"gate_proj", "up_proj", "down_proj"}, "experts.switch_glu"};

static bool is_spare(const struct model_config *config, const char *key) {
    static const char *const centroids[] = {"masked_embedding.*", "masked_embd_*", NULL};
    // Ollama stores the vision tower's bounds a second time, in one list.
    if (!strcmp(key, "v.clamp_data"))
        return true;
    return is_assistant(config) && !gemma4_config(config)->centroids &&
           name_matches(centroids, key);
}

// ---- The family

static void build_tower(struct network *net, struct tower *tower) {
    bool direct = net->config->media[net->medium].tower == TOWER_DIRECT;
    if (net->medium == MEDIUM_IMAGE)
        (direct ? gemma4_build_vision_direct : gemma4_build_vision_encoder)(net, tower);
    else
        (direct ? gemma4_build_audio_direct : gemma4_build_audio_encoder)(net, tower);
}

static const char *const end_tokens[] = {"<eos>", "<turn|>", "<|tool_response>", NULL};

static const struct published_sampling sampling[] = {
    {VOCABULARY, VOCABULARY + 1024, .temperature = 1, .top_k = 64, .top_p = 0.95,
     .repetition_penalty = 1},
    {0},
};

const struct family gemma4_family = {
    .title = "Gemma 4",
    .types = types,
    .own_size = sizeof(struct gemma4_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .adjust_gguf = adjust_gguf,
    .respell_for_mlx = respell_for_mlx,
    .gguf_names = gguf_names,
    .gguf_layer_names = gguf_layer_names,
    .outer_tensors = assistant_tensors,
    .experts = &experts,
    .is_spare = is_spare,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .markers = {{"<|image|>", "<|image|>"}, {"<|audio|>", "<|audio|>"}},
    .build = gemma4_build,
    .build_assistant = gemma4_assistant_build,
    .read_towers = gemma4_read_towers,
    .build_tower = build_tower,
};

// Gemma 3's text model: QK-norm, GeGLU, a norm before and after each branch, and five sliding
// layers to each full one. EmbeddingGemma is the same with attention in both directions.
#include "models/families/gemma3/gemma3.h"

#include <math.h>

enum { VOCABULARY = 262144 };

enum { DECODER, ENCODER };

static const struct model_type types[] = {
    [DECODER] = {"gemma3", .gguf = "gemma3", .alias = "gemma3_text"},
    [ENCODER] = {"gemma3", .gguf = "gemma-embedding"},
    {0},
};

// ---- config.json

static const struct decoder_defaults defaults = {.vocabulary = 262208,
                                                 .width = 2304,
                                                 .mlp_width = 9216,
                                                 .layers = 26,
                                                 .heads = 8,
                                                 .kv_heads = 4,
                                                 .head_size = 256,
                                                 .context = 131072,
                                                 .end_token = 1,
                                                 .norm_epsilon = 1e-6,
                                                 .tied_output = true,
                                                 .gelu = true};

static void read_ropes(struct config_reader *reader) {
    struct fields text = reader->text, ropes = fields_child(text, "rope_parameters");
    struct fields full = fields_child(ropes, "full_attention");
    double theta = fields_positive(full, "rope_theta", fields_positive(text, "rope_theta", 1e6));
    if (fields_have(text, "rope_scaling"))
        full = fields_child(text, "rope_scaling");
    reader->full_rope = decoder_json_rope_recipe(reader, full, theta);
    reader->sliding_rope =
        decoder_json_rope_recipe(reader, fields_child(ropes, "sliding_attention"),
                                 fields_positive(text, "rope_local_base_freq", 1e4));
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields text = reader->text;
    config->two_way = fields_flag(text, "use_bidirectional_attention", false);
    TRY(decoder_json_sizes(reader, &defaults));
    config->norm_offset = 1; // GGUF's converter has added it already
    config->logit_cap = (float)fields_number(text, "final_logit_softcapping", 0);
    config->attention_scale =
        (float)(1 / sqrt(fields_positive(text, "query_pre_attn_scalar", 256)));
    int period = fields_integer(text, "sliding_window_pattern", 6, 1, LAYER_LIMIT);
    for (int i = 0; i < config->layer_count; i++)
        decoder_json_layer_window(reader, i, decoder_json_window(reader, 4096), (i + 1) % period);
    read_ropes(reader);
    // Conversions often lose generation_config.json, and with it the ids that end a turn.
    static const int end_ids[] = {1, 106, -1};
    if (config->vocabulary >= VOCABULARY)
        reader->more_end_tokens = end_ids;
    return STATUS_OK;
}

// Of the full layers.
static int find_period(const struct model_config *config) {
    int period = 1;
    while (period <= config->layer_count && config->layers[period - 1].window)
        period++;
    return period;
}

static bool respell_for_mlx(json_object *text, const struct model_config *config) {
    json_object *ropes = json_member(text, "rope_parameters");
    return decoder_set_integer(text, "sliding_window_pattern", find_period(config)) &&
           decoder_respell_rope(text, json_member(ropes, "full_attention")) &&
           decoder_set_default(text, "rope_local_base_freq",
                               json_member(json_member(ropes, "sliding_attention"), "rope_theta"));
}

// ---- GGUF

// No key says so, but the 27B, which has 62 layers, does not scale by its head size.
static float gguf_attention_scale(const struct model_config *config) {
    const struct layer_config *layer = config->layers;
    return (float)(1 / sqrt(config->layer_count == 62 ? (double)config->width / layer->heads
                                                      : layer->head_size));
}

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields fields = reader->text;
    // Ollama's converter keeps the decoder's name for EmbeddingGemma.
    config->two_way =
        reader->type == &types[ENCODER] || catalog_find(reader->catalog, "dense.0.weight");
    TRY(decoder_gguf_sizes(reader));
    config->activation = ACTIVATION_NAME_GELU_TANH;
    decoder_gguf_window_pattern(reader, 6);
    TRY(decoder_gguf_layers(reader));
    if (!fields_have(fields, "attention.scale"))
        config->attention_scale = gguf_attention_scale(config);
    reader->sliding_rope = rope_plain(fields_positive(fields, "rope.freq_base_swa", 1e4));
    return decoder_gguf_rope(reader, 1e6, true);
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    int period = find_period(config);
    writer_decoder(writer, types[DECODER].gguf, WRITES_WINDOW | WRITES_GELU);
    writer_refuse_if(writer, config->attention_scale != gguf_attention_scale(config),
                     "its query_pre_attn_scalar");
    for (int i = 0; i < config->layer_count; i++)
        writer_refuse_if(writer, !config->layers[i].window != !((i + 1) % period),
                         "its pattern of sliding layers");
    gguf_put_integer(writer->keys, ".attention.sliding_window_pattern", period);
    writer_sliding_rope(writer);
}

static const struct renaming gguf_names[] = {
    {"dense_2.", "dense.0."},
    {"dense_3.", "dense.1."},
    {"dense.", "dense."},
    {0},
};

static const struct renaming gguf_layer_names[] = {
    {"post_attention_norm.weight", "post_attention_layernorm.weight"},
    {"ffn_norm.weight", "pre_feedforward_layernorm.weight"},
    {"post_ffw_norm.weight", "post_feedforward_layernorm.weight"},
    {0},
};

// As Ollama's converter has them.
static const struct gguf_spelling spellings[] = {
    {"rope.global.freq_base", "rope.freq_base", 1e6},
    {"rope.local.freq_base", "rope.freq_base_swa", 1e4},
    {"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast", 32},
    {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow", 1},
    {0},
};

#define EPSILON "attention.layer_norm_rms_epsilon"
#define CAP "final_logit_softcapping"
#define FACTOR "rope.scaling.factor"
// clang-format off
#define SIZE(layers, width) {"block_count", layers}, {"embedding_length", width}
// clang-format on

// Ollama's files lack the epsilon, and the RoPE scaling of the 4B, 12B and 27B. They give the 270M
// and the 1B a logit cap that those do not have.
static const struct gguf_repair repairs[] = {
    {{EPSILON, 1e-6}, .unless = {EPSILON}},
    {{FACTOR, 8},
     .marks = {SIZE(34, 2560)},
     .unless = {FACTOR, "rope.scaling.type"},
     .revision = 1},
    {{FACTOR, 8},
     .marks = {SIZE(48, 3840)},
     .unless = {FACTOR, "rope.scaling.type"},
     .revision = 1},
    {{FACTOR, 8},
     .marks = {SIZE(62, 5376)},
     .unless = {FACTOR, "rope.scaling.type"},
     .revision = 1},
    {{CAP, 0}, .marks = {SIZE(18, 640), {CAP, 30}}},
    {{CAP, 0}, .marks = {SIZE(26, 1152), {CAP, 30}}},
    {.setting = {0}},
};

// ---- The model

// SigLIP's own pooling, which some checkpoints keep.
static bool is_spare(const struct model_config *config, const char *key) {
    static const char *const heads[] = {"*vision_tower*.head.*", NULL};
    (void)config;
    return name_matches(heads, key);
}

static void build(struct network *net) {
    int x = block_embed(net, sqrtf((float)net->config->width));
    while (network_next_layer(net)) {
        int a = block_attention(net, &x, ATTENTION_QK_NORM);
        x = block_add_norm(net, "post_attention_layernorm", a, x, 1);
        int f = block_mlp(net, block_norm(net, "pre_feedforward_layernorm", x), NONE);
        x = block_add_norm(net, "post_feedforward_layernorm", f, x, 1);
    }
    block_head(net, x, 1);
    // Unlike in Gemma 4, an image's tokens see each other in the full layers too.
    struct program *program = net->builder.program;
    for (int pool = 0; pool < program->pool_count; pool++)
        program->pools[pool].two_way = net->config->media[MEDIUM_IMAGE].two_way;
}

static const char *const end_tokens[] = {"<eos>", "<end_of_turn>", NULL};

static const struct published_sampling sampling[] = {
    {VOCABULARY, VOCABULARY + 1024, .temperature = 1, .top_k = 64, .top_p = 0.95,
     .repetition_penalty = 1},
    {0},
};

const struct family gemma3_family = {
    .title = "Gemma 3",
    .types = types,
    .own_size = sizeof(struct siglip),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_spellings = spellings,
    .gguf_repairs = repairs,
    .respell_for_mlx = respell_for_mlx,
    .gguf_names = gguf_names,
    .gguf_layer_names = gguf_layer_names,
    .is_spare = is_spare,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .markers = {[MEDIUM_IMAGE] = {GEMMA3_IMAGE_BEGIN, "\n\n" GEMMA3_IMAGE_BEGIN "\n\n"}},
    .embeds = true,
    .build = build,
    .read_towers = gemma3_read_towers,
    .build_tower = gemma3_build_tower,
};

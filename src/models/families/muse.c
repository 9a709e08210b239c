// Muse Glimmer's text model: normalised embeddings, gated attention, a norm before and after each
// branch, and three sliding layers to each full one, which has no RoPE.
#include "models/family.h"

#include <math.h>
#include <string.h>

enum { VOCABULARY = 202048, PERIOD = 4 };

static const struct model_type types[] = {
    {"muse_glimmer", .gguf = "muse-glimmer", .alias = "muse_glimmer_text"}, {0}};

struct muse {
    float branch_epsilon; // of the norms after the branches
    float logit_scale;
};

#define BRANCH_EPSILON 1e-8

// ---- config.json

static const struct decoder_defaults defaults = {.vocabulary = VOCABULARY,
                                                 .width = 6656,
                                                 .mlp_width = 19968,
                                                 .layers = 52,
                                                 .heads = 32,
                                                 .kv_heads = 2,
                                                 .head_size = 128,
                                                 .context = 131072,
                                                 .end_token = 200001,
                                                 .norm_epsilon = 1e-5};

// Of layer_rope_theta, transformers asks only whether an entry is 0.
static bool rotates(struct fields text, int layer, bool usually) {
    if (!fields_have(text, "layer_rope_theta"))
        return usually;
    json_object *list = json_member(text.object, "layer_rope_theta");
    if (json_object_is_type(list, json_type_array) &&
        (size_t)layer < json_object_array_length(list))
        return json_object_get_double(json_object_array_get_idx(list, (size_t)layer)) != 0;
    fields_refuse(text, STATUS_FORMAT, "layer_rope_theta does not list layer %d", layer);
    return usually;
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct muse *own = config->own;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults));
    decoder_json_activation(reader, "hidden_activation", "silu");
    decoder_json_rope(reader, 1e4);
    config->norm_offset = 1; // GGUF's converter has added it already
    config->attention_scale *= (float)fields_positive(text, "qk_scale_factor", 3.87);
    config->logit_cap = (float)fields_positive(text, "final_logit_softcapping", 20);
    own->branch_epsilon = (float)fields_number(text, "post_norm_eps", BRANCH_EPSILON);
    own->logit_scale = (float)fields_positive(text, "output_multiplier", 0.19611613513818404);
    for (int i = 0; i < config->layer_count; i++) {
        bool slides = (config->layer_count - 1 - i) % PERIOD;
        decoder_json_layer_window(reader, i, decoder_json_window(reader, 2048), slides);
        reader->layers[i].no_rope = !rotates(text, i, slides);
    }
    // config.json names only the first of these.
    static const int end_ids[] = {200001, 200008, -1};
    if (config->vocabulary == VOCABULARY)
        reader->more_end_tokens = end_ids;
    return STATUS_OK;
}

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct muse *own = reader->config->own;
    TRY(decoder_gguf_sizes(reader));
    own->branch_epsilon = (float)BRANCH_EPSILON;
    own->logit_scale = (float)fields_positive(reader->text, "logit_scale", REQUIRED);
    decoder_gguf_window_pattern(reader, PERIOD);
    TRY(decoder_gguf_layers(reader));
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].no_rope = !reader->layers[i].window;
    return decoder_gguf_rope(reader, 1e4, false);
}

// llama.cpp wants weights for QK-norm, and has no other place for qk_scale_factor.
static void add_head_norms(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    int size = config->layers[0].head_size;
    float *weights = writer_alloc(writer, 2 * (size_t)size, sizeof *weights);
    for (int i = 0; weights && i < 2 * size; i++)
        weights[i] = i < size ? config->attention_scale * sqrtf((float)size) : 1;
    for (int i = 0; weights && i < 2 * config->layer_count; i++) {
        const char *name =
            arena_format(&writer->plan->arena, "blk.%d.attn_%c_norm.weight", i / 2, "qk"[i % 2]);
        writer_add_floats(writer, name, weights + i % 2 * size, size);
    }
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct muse *own = config->own;
    writer_decoder(writer, types->gguf, WRITES_WINDOW);
    writer_window_pattern(writer);
    gguf_put_float(writer->keys, ".logit_scale", own->logit_scale);
    add_head_norms(writer);
    writer_refuse_if(writer, own->branch_epsilon != (float)BRANCH_EPSILON, "its post_norm_eps");
    writer_refuse_if(writer, config->tied_output, "its tied output matrix");
    for (int i = 0; i < config->layer_count; i++)
        writer_refuse_if(writer, config->layers[i].no_rope != !config->layers[i].window,
                         "its choice of layers without RoPE");
}

static void adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor) {
    (void)writer;
    tensor->form.plus_one &= strcmp(key, "norm.weight") != 0;
}

static const struct renaming gguf_layer_names[] = {
    {"attn_gate.weight", "self_attn.gate_proj.weight"},
    {"post_attention_norm.weight", "post_attention_layernorm.weight"},
    {"ffn_norm.weight", "pre_feedforward_layernorm.weight"},
    {"post_ffw_norm.weight", "post_feedforward_layernorm.weight"},
    {0},
};

// ---- The model

static int rms_norm(struct network *net, int x, float epsilon, int weight, int addend,
                    float scale) {
    struct op_norm norm = {net->config->width, epsilon, weight, addend, scale};
    return builder_op(&net->builder, (struct op){OP_NORM, "norm", .in = x, .norm = norm});
}

static int add_branch(struct network *net, const char *module, int branch, int x) {
    const struct muse *own = net->config->own;
    return rms_norm(net, branch, own->branch_epsilon,
                    network_norm_weight(net, module, net->config->width), x, 1);
}

static void build(struct network *net) {
    const struct model_config *config = net->config;
    const struct muse *own = config->own;
    // GGUF's converter makes up weights for QK-norm, and puts qk_scale_factor into the queries'.
    unsigned qk_norm =
        checkpoint_catalog(net->checkpoint)->is_gguf ? ATTENTION_QK_NORM : ATTENTION_PLAIN_QK_NORM;
    int x = rms_norm(net, block_embed(net, 1), config->norm_epsilon, NONE, NONE, 1);
    while (network_next_layer(net)) {
        int a = block_attention(net, &x, qk_norm | ATTENTION_GATE_PROJ);
        x = add_branch(net, "post_attention_layernorm", a, x);
        int f = block_mlp(net, block_norm(net, "pre_feedforward_layernorm", x), NONE);
        x = add_branch(net, "post_feedforward_layernorm", f, x);
    }
    // Unlike the layers' norms, the last adds nothing to its weight.
    int weight = network_vector(net, "norm.weight", config->width);
    block_logits(net, rms_norm(net, x, config->norm_epsilon, weight, NONE, own->logit_scale));
}

// <|eom|> only closes a message within the reply.
static const char *const end_tokens[] = {"<|end_of_text|>", "<|eot|>", NULL};

static const struct published_sampling sampling[] = {
    {VOCABULARY, VOCABULARY, .temperature = 1, .top_k = 64, .top_p = 0.95, .repetition_penalty = 1},
    {0},
};

const struct family muse_family = {
    .title = "Muse Glimmer",
    .types = types,
    .own_size = sizeof(struct muse),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .adjust_gguf = adjust_gguf,
    .respell_for_mlx = decoder_respell_layers,
    .gguf_layer_names = gguf_layer_names,
    .gguf_interleaves_heads = true,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = build,
};

// The keys of GGUF's metadata that decoders share. What it leaves out follows from the tensors.
#include "models/config/decoder.h"

#include "base/numbers.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

bool decoder_gguf_has(const struct config_reader *reader, int layer, const char *name) {
    char key[96];
    snprintf(key, sizeof key, "layers.%d.%s", layer, name);
    return catalog_find(reader->catalog, key) != NULL;
}

// ---- Sizes

enum status decoder_gguf_sizes(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields fields = reader->text;
    if (!config->two_way && !fields_integer(fields, "attention.causal", 1, 0, 1))
        fields_refuse(
            fields, STATUS_UNSUPPORTED,
            "bidirectional attention is not supported: this model does not generate text");
    const struct entry *table = catalog_find(reader->catalog, "embed_tokens.weight");
    if (!table || table->rank != 2 || table->shape[0] < 1 || table->shape[0] > VOCABULARY_LIMIT)
        return FAIL(fields.error, STATUS_FORMAT,
                    "%s holds no model weights: token_embd.weight is missing or is no table",
                    fields.source);
    config->vocabulary = (int)table->shape[0];
    config->width = fields_integer(fields, "embedding_length", REQUIRED, 1, WIDTH_LIMIT);
    config->context = fields_integer(fields, "context_length", REQUIRED, 1, CONTEXT_LIMIT);
    int layers = fields_integer(fields, "block_count", REQUIRED, 1, LAYER_LIMIT);
    config->activation = ACTIVATION_NAME_SILU;
    // llama.cpp's converter files ModernBERT's `norm_eps` under the name for RMS norms.
    const char *rms = "attention.layer_norm_rms_epsilon", *plain = "attention.layer_norm_epsilon";
    bool is_plain = config->layer_norm && (fields_have(fields, plain) || !fields_have(fields, rms));
    config->norm_epsilon = (float)fields_number(fields, is_plain ? plain : rms, REQUIRED);
    // llama.cpp's numbers. The last is for a classifier, which the tensors show.
    static const enum pooling poolings[] = {POOLING_UNSTATED, POOLING_MEAN, POOLING_FIRST,
                                            POOLING_LAST, POOLING_UNSTATED};
    config->pooling =
        poolings[fields_integer(fields, "pooling_type", 0, 0, COUNT_OF(poolings) - 1)];
    config->logit_cap = (float)fields_number(fields, "final_logit_softcapping", 0);
    config->tied_output = !catalog_find(reader->catalog, "lm_head.weight");
    config->qkv_bias = decoder_gguf_has(reader, 0, "self_attn.q_proj.bias");
    config->output_bias = decoder_gguf_has(reader, 0, "self_attn.o_proj.bias");
    config->mlp_bias = decoder_gguf_has(reader, 0, "mlp.down_proj.bias");
    return reader_add_layers(reader, layers);
}

// Sliding layers may have their own keys, which end in "_swa".
static int read_head_size(const struct config_reader *reader, const struct layer_config *layer) {
    static const char *const keys[2][3] = {
        {"attention.key_length", "attention.value_length", "rope.dimension_count"},
        {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"}};
    struct fields fields = reader->text;
    const char *const *own = keys[layer->window && fields_have(fields, keys[1][0])];
    int size =
        fields_integer(fields, own[0], reader->config->width / layer->heads, 2, HEAD_SIZE_LIMIT);
    for (int i = 1; i < (reader->full_rope.rotary_size ? 2 : 3); i++)
        if (fields_integer(fields, own[i], size, 1, HEAD_SIZE_LIMIT) != size)
            fields_refuse(fields, STATUS_UNSUPPORTED,
                          "%s differs from the head size %d, which is not supported", own[i], size);
    return size;
}

static void read_layer(struct config_reader *reader, int index) {
    const struct model_config *config = reader->config;
    struct fields fields = reader->text;
    struct layer_config *layer = &reader->layers[index];
    layer->heads =
        fields_integer_at(fields, "attention.head_count", index, REQUIRED, 1, HEAD_LIMIT);
    layer->kv_heads =
        fields_integer_at(fields, "attention.head_count_kv", index, layer->heads, 1, HEAD_LIMIT);
    layer->head_size = read_head_size(reader, layer);
    layer->has_experts =
        config->experts && !decoder_gguf_has(reader, index, "mlp.gate_proj.weight");
    if (!layer->has_experts)
        layer->mlp_width =
            fields_integer_at(fields, "feed_forward_length", index, REQUIRED, 1, MLP_WIDTH_LIMIT);
}

enum status decoder_gguf_layers(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields fields = reader->text;
    if (!config->experts && fields_integer(fields, "expert_count", 0, 0, EXPERT_LIMIT))
        fields_refuse(fields, STATUS_UNSUPPORTED, "%s models with experts are not supported",
                      config->name);
    for (int i = 0; i < config->layer_count; i++)
        read_layer(reader, i);
    config->attention_scale =
        (float)fields_positive(fields, "attention.scale", 1 / sqrt(reader->layers[0].head_size));
    return fields.error->status;
}

enum status decoder_gguf_hybrid_layers(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields fields = reader->text;
    int heads = fields_integer(fields, "attention.head_count", REQUIRED, 1, HEAD_LIMIT);
    int size =
        fields_integer(fields, "attention.key_length", config->width / heads, 2, HEAD_SIZE_LIMIT);
    int most_kv_heads = 1;
    for (int i = 0; i < config->layer_count; i++) {
        int kv_heads =
            fields_integer_at(fields, "attention.head_count_kv", i, heads, 0, HEAD_LIMIT);
        most_kv_heads = MAX(most_kv_heads, kv_heads);
        reader->layers[i] =
            (struct layer_config){.heads = heads,
                                  .head_size = size,
                                  .recurrent = !kv_heads,
                                  .mlp_width = fields_integer_at(fields, "feed_forward_length", i,
                                                                 REQUIRED, 0, MLP_WIDTH_LIMIT)};
    }
    for (int i = 0; i < config->layer_count; i++)
        reader->layers[i].kv_heads = most_kv_heads;
    config->attention_scale = (float)(1 / sqrt(size));
    return fields.error->status;
}

void decoder_gguf_window(struct config_reader *reader) {
    int window = fields_integer(reader->text, "attention.sliding_window", 0, 0, CONTEXT_LIMIT);
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].window = window;
}

// The pattern is a flag for each layer, or the period of the full layers.
static int read_window(struct fields fields, int layer, int period) {
    const char *pattern = "attention.sliding_window_pattern", *size = "attention.sliding_window";
    if (json_object_is_type(json_member(fields.object, pattern), json_type_array))
        return fields_integer_at(fields, pattern, layer, REQUIRED, 0, 1)
                   ? fields_integer(fields, size, REQUIRED, 1, CONTEXT_LIMIT)
                   : 0;
    int window = fields_integer(fields, size, 0, 0, CONTEXT_LIMIT);
    return (layer + 1) % fields_integer(fields, pattern, period, 1, LAYER_LIMIT) ? window : 0;
}

void decoder_gguf_window_pattern(struct config_reader *reader, int period) {
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].window = read_window(reader->text, i, period);
}

// ---- Experts

// Ollama's converter often leaves the experts' width to the tensors.
static int stored_expert_width(const struct catalog *catalog) {
    const struct entry *down = catalog_find(catalog, "layers.0.experts.down_proj");
    return down && down->rank == 3 && down->shape[2] >= 1 && down->shape[2] <= WIDTH_LIMIT
               ? (int)down->shape[2]
               : REQUIRED;
}

void decoder_gguf_experts(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields fields = reader->text;
    config->experts = fields_integer(fields, "expert_count", 0, 0, EXPERT_LIMIT);
    if (!config->experts)
        return;
    config->experts_used = fields_integer(fields, "expert_used_count", REQUIRED, 1, EXPERT_LIMIT);
    config->expert_width = fields_integer(fields, "expert_feed_forward_length",
                                          stored_expert_width(reader->catalog), 1, WIDTH_LIMIT);
    config->normalise_expert_weights = fields_integer(fields, "expert_weights_norm", 1, 0, 1);
}

// ---- RoPE

static void read_rope_scaling(struct config_reader *reader, struct fields fields) {
    struct rope_recipe *rope = &reader->full_rope;
    const char *type = fields_text(fields, "rope.scaling.type", "linear");
    double factor =
        fields_number(fields, "rope.scaling.factor", fields_number(fields, "rope.scale_linear", 1));
    if (!strcmp(type, "none") || !*type) // Ollama may leave it empty
        return;
    rope->factor = factor > 0 ? factor : 1;
    if (!strcmp(type, "yarn")) {
        rope->scaling = ROPE_YARN;
        rope->original_context = fields_integer(fields, "rope.scaling.original_context_length",
                                                reader->config->context, 1, CONTEXT_LIMIT);
        rope->fast = fields_positive(fields, "rope.scaling.yarn_beta_fast", 32);
        rope->slow = fields_positive(fields, "rope.scaling.yarn_beta_slow", 1);
        rope->truncate = fields_integer(fields, "rope.scaling.yarn_truncate", 1, 0, 1);
        rope->magnitude = fields_positive(fields, "rope.scaling.yarn_attn_factor",
                                          rope_yarn_magnitude(rope->factor, 1));
    } else if (strcmp(type, "linear") != 0) {
        fields_refuse(fields, STATUS_UNSUPPORTED,
                      "rope.scaling.type %.80s is not supported; Quern runs linear and yarn", type);
    }
    rope->magnitude *= fields_positive(fields, "rope.scaling.attn_factor", 1);
}

enum status decoder_gguf_divisors(struct config_reader *reader, const char *key, int pairs,
                                  const float **divisors) {
    const struct entry *entry = catalog_find(reader->catalog, key);
    struct error *error = reader->text.error;
    if (!entry)
        return STATUS_OK;
    struct tensor tensor;
    float *values = reader_alloc(reader, (size_t)pairs, sizeof *values);
    TRY(error->status);
    TRY(catalog_tensor(reader->catalog, entry, 1, pairs, &tensor, error));
    usage_note(reader->usage, entry->name);
    *divisors = values;
    return tensor_read_floats(&tensor, values, error);
}

enum status decoder_gguf_rope(struct config_reader *reader, double theta, bool full_only) {
    struct fields fields = reader->text;
    struct rope_recipe *rope = &reader->full_rope;
    *rope = rope_plain(fields_positive(fields, "rope.freq_base", theta));
    read_rope_scaling(reader, fields);
    TRY(fields.error->status);
    int pairs = 0;
    for (int i = 0; i < reader->config->layer_count; i++)
        if (!full_only || !reader->layers[i].window)
            pairs = MAX(pairs, reader->layers[i].head_size / 2);
    // The converter stores Llama 3's scaling and proportional RoPE in this form.
    TRY(decoder_gguf_divisors(reader, "rope_freqs.weight", pairs, &rope->divisors));
    if (!full_only)
        reader->sliding_rope = *rope;
    return STATUS_OK;
}

enum status decoder_gguf(struct config_reader *reader) {
    TRY(decoder_gguf_sizes(reader));
    TRY(decoder_gguf_layers(reader));
    return decoder_gguf_rope(reader, 1e4, false);
}

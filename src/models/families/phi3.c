// Phi-3, Phi-3.5 and Phi-4: the plain decoder, with q, k and v stored as one matrix and the MLP's
// gate and up as another. Some rotate only part of each head, and some use LongRoPE.
#include "models/family.h"

#include "base/numbers.h"
#include "models/names.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const struct model_type types[] = {{"phi3", .gguf = "phi3"}, {0}};

// Some releases state a window longer than their context.
static void set_window(struct config_reader *reader, int window) {
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].window = window < reader->config->context ? window : 0;
}

static enum status check_rotary_size(const struct config_reader *reader, const char *key) {
    int size = reader->full_rope.rotary_size;
    for (int i = 0; i < reader->config->layer_count; i++)
        if (size < 2 || size % 2 || size > reader->layers[i].head_size)
            fields_refuse(
                reader->text, STATUS_FORMAT,
                "%s rotates %d elements of a head of %d, but that must be an even part of it", key,
                size, reader->layers[i].head_size);
    return reader->text.error->status;
}

// LongRoPE's multiplier on the cosines and sines, for a context that is stretched by `factor`.
static double long_magnitude(double factor, int original_context) {
    return factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original_context));
}

// ---- config.json

static const struct decoder_defaults defaults = {.vocabulary = 32064,
                                                 .width = 3072,
                                                 .mlp_width = 8192,
                                                 .layers = 32,
                                                 .heads = 32,
                                                 .context = 4096,
                                                 .end_token = 32000,
                                                 .norm_epsilon = 1e-5};

static const float *read_factors(struct config_reader *reader, struct fields rope,
                                 const char *key) {
    int pairs = reader->full_rope.rotary_size / 2;
    float *factors = reader_alloc(reader, (size_t)pairs, sizeof *factors);
    if (factors)
        fields_positives(rope, key, factors, pairs);
    return factors;
}

static void read_long_rope(struct config_reader *reader, struct fields stated) {
    struct rope_recipe *rope = &reader->full_rope;
    rope->scaling = ROPE_LONG;
    rope->divisors = read_factors(reader, stated, "short_factor");
    rope->long_divisors = read_factors(reader, stated, "long_factor");
    rope->original_context =
        fields_integer(reader->text, "original_max_position_embeddings", 4096, 2, CONTEXT_LIMIT);
    double factor =
        fields_positive(stated, "factor", (double)reader->config->context / rope->original_context);
    rope->magnitude =
        fields_positive(stated, "attention_factor", long_magnitude(factor, rope->original_context));
}

static enum status read_rope(struct config_reader *reader) {
    const char *partial = "partial_rotary_factor";
    struct fields text = reader->text, stated = decoder_json_rope_fields(reader);
    double theta = fields_positive(stated, "rope_theta", fields_positive(text, "rope_theta", 1e4));
    double part =
        fields_number_within(fields_have(stated, partial) ? stated : text, partial, 1, 0, 1);
    reader->full_rope = rope_plain(theta);
    reader->full_rope.rotary_size = (int)(reader->layers[0].head_size * part);
    TRY(check_rotary_size(reader, partial));
    // Early releases call LongRoPE "su" or "yarn".
    const char *type = fields_text(stated, "rope_type", fields_text(stated, "type", "default"));
    if (!strcmp(type, "longrope") || !strcmp(type, "su") || !strcmp(type, "yarn"))
        read_long_rope(reader, stated);
    else if (strcmp(type, "default") != 0)
        fields_refuse(stated, STATUS_UNSUPPORTED,
                      "rope_type %.80s is not supported for phi3; Quern runs default and longrope",
                      type);
    reader->sliding_rope = reader->full_rope;
    return text.error->status;
}

static enum status read_json(struct config_reader *reader) {
    // Conversions often lose generation_config.json, and with it the id of <|end|>.
    static const int phi3_ends[] = {32000, 32007, -1}, phi4_mini_ends[] = {199999, 200020, -1};
    struct model_config *config = reader->config;
    TRY(decoder_json_sizes(reader, &defaults));
    config->qkv_bias = config->output_bias = false; // whatever attention_bias says
    set_window(reader, decoder_json_window(reader, 0));
    if (config->vocabulary == 32064)
        reader->more_end_tokens = phi3_ends;
    if (config->vocabulary == 200064)
        reader->more_end_tokens = phi4_mini_ends;
    return read_rope(reader);
}

static bool respell_for_mlx(json_object *text, const struct model_config *config) {
    const char *partial = "partial_rotary_factor";
    return decoder_respell(text, config) &&
           decoder_set_default(text, partial,
                               json_member(json_member(text, "rope_parameters"), partial));
}

// ---- GGUF

static enum status read_gguf_rope(struct config_reader *reader, int rotary_size) {
    struct fields fields = reader->text;
    struct rope_recipe *rope = &reader->full_rope;
    TRY(decoder_gguf_rope(reader, 1e4, false));
    rope->rotary_size = rotary_size;
    TRY(check_rotary_size(reader, "rope.dimension_count"));
    TRY(decoder_gguf_divisors(reader, "rope_factors_long.weight", rotary_size / 2,
                              &rope->long_divisors));
    if (rope->long_divisors) {
        if (!catalog_find(reader->catalog, "rope_factors_short.weight"))
            fields_refuse(fields, STATUS_FORMAT, "tensor rope_factors_short.weight is missing");
        TRY(decoder_gguf_divisors(reader, "rope_factors_short.weight", rotary_size / 2,
                                  &rope->divisors));
        rope->scaling = ROPE_LONG;
        rope->original_context = fields_integer(fields, "rope.scaling.original_context_length",
                                                REQUIRED, 2, CONTEXT_LIMIT);
        double factor = (double)reader->config->context / rope->original_context;
        rope->magnitude = fields_positive(fields, "rope.scaling.attn_factor",
                                          long_magnitude(factor, rope->original_context));
    }
    reader->sliding_rope = *rope;
    return fields.error->status;
}

static enum status read_gguf(struct config_reader *reader) {
    struct fields fields = reader->text;
    TRY(decoder_gguf_sizes(reader));
    set_window(reader, fields_integer(fields, "attention.sliding_window", 0, 0, CONTEXT_LIMIT));
    int size = fields_integer(fields, "rope.dimension_count", REQUIRED, 2, HEAD_SIZE_LIMIT);
    reader->full_rope.rotary_size = size;
    TRY(decoder_gguf_layers(reader));
    return read_gguf_rope(reader, size);
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    writer_decoder(writer, types->gguf, WRITES_WINDOW);
    writer_refuse_if(writer, config->layers->heads * config->layers->head_size != config->width,
                     "its head_dim");
    // By this name llama.cpp knows that the turn markers take the white space after them.
    if (config->vocabulary == defaults.vocabulary)
        gguf_put_text(writer->keys, "general.name", "Phi-3");
}

// Early files of the mini and the medium with a context of 4096 do not record their window.
#define WINDOW "attention.sliding_window"
static const struct gguf_repair repairs[] = {
    {{WINDOW, 2047},
     .marks = {{"context_length", 4096}, {"block_count", 32}, {"embedding_length", 3072}},
     .unless = {WINDOW}},
    {{WINDOW, 2047},
     .marks = {{"context_length", 4096}, {"block_count", 40}, {"embedding_length", 5120}},
     .unless = {WINDOW}},
    {.setting = {0}},
};

// ---- Tensors

static const struct renaming gguf_names[] = {
    {"rope_factors_long.weight", "rope_factors_long.weight"},
    {"rope_factors_short.weight", "rope_factors_short.weight"},
    {0},
};

static const struct renaming gguf_layer_names[] = {
    {"attn_qkv.weight", "self_attn.qkv_proj.weight"},
    {"ffn_up.weight", "mlp.gate_up_proj.weight"},
    {0},
};

// Cuts q, k, v, gate and up out of the two fused matrices.
static enum status find_tensor(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error) {
    const char *rest = "";
    int index = names_layer(config, key, &rest);
    const struct layer_config *layer = &config->layers[MAX(index, 0)];
    int q = layer->heads * layer->head_size, kv = layer->kv_heads * layer->head_size;
    const struct {
        const char *name, *fused;
        int first_row, rows, fused_rows;
    } parts[] = {
        {"self_attn.q_proj.weight", "self_attn.qkv_proj", 0, q, q + 2 * kv},
        {"self_attn.k_proj.weight", "self_attn.qkv_proj", q, kv, q + 2 * kv},
        {"self_attn.v_proj.weight", "self_attn.qkv_proj", q + kv, kv, q + 2 * kv},
        {"mlp.gate_proj.weight", "mlp.gate_up_proj", 0, layer->mlp_width, 2 * layer->mlp_width},
        {"mlp.up_proj.weight", "mlp.gate_up_proj", layer->mlp_width, layer->mlp_width,
         2 * layer->mlp_width},
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (strcmp(rest, parts[i].name) != 0)
            continue;
        if (rows != parts[i].rows)
            return FAIL(error, STATUS_ARGUMENT, "tensor %s has %d rows, not %d", key, parts[i].rows,
                        rows);
        char fused[64];
        snprintf(fused, sizeof fused, "layers.%d.%s.weight", index, parts[i].fused);
        TRY(catalog_named_tensor(catalog, fused, parts[i].fused_rows, columns, tensor, error));
        *tensor = tensor_slice(tensor, parts[i].first_row, parts[i].rows);
        return STATUS_OK;
    }
    return catalog_named_tensor(catalog, key, rows, columns, tensor, error);
}

// ---- The family

static const char *const end_tokens[] = {"<|end|>", "<|endoftext|>", "<|im_end|>", NULL};

const struct family phi3_family = {
    .title = "Phi-3",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_repairs = repairs,
    .respell_for_mlx = respell_for_mlx,
    .gguf_names = gguf_names,
    .gguf_layer_names = gguf_layer_names,
    .find_tensor = find_tensor,
    .end_tokens = end_tokens,
    .build = block_decoder,
};

// Mistral: the plain decoder, perhaps with a sliding window. Ministral 3 also scales its queries up
// with their position. Mistral 3 wraps either one together with a vision tower, which is not run.
// GGUF files of earlier Mistrals call themselves Llama.
#include "models/family.h"

#include <string.h>

enum { MISTRAL, MISTRAL3, MINISTRAL3 };

static const struct model_type types[] = {
    [MISTRAL] = {.name = "mistral"},
    [MISTRAL3] = {"mistral3", .gguf = "mistral3"},
    [MINISTRAL3] = {.name = "ministral3"},
    {0},
};

// ---- config.json

static const struct decoder_defaults mistral_defaults = {.vocabulary = 32000,
                                                         .width = 4096,
                                                         .mlp_width = 14336,
                                                         .layers = 32,
                                                         .heads = 32,
                                                         .kv_heads = 8,
                                                         .context = 131072,
                                                         .end_token = 2,
                                                         .norm_epsilon = 1e-6};

static const struct decoder_defaults ministral_defaults = {.vocabulary = 131072,
                                                           .width = 4096,
                                                           .mlp_width = 14336,
                                                           .layers = 34,
                                                           .heads = 32,
                                                           .kv_heads = 8,
                                                           .head_size = 128,
                                                           .context = 262144,
                                                           .end_token = 2,
                                                           .norm_epsilon = 1e-5};

static void read_ministral_rope(struct config_reader *reader) {
    struct fields stated = decoder_json_rope_fields(reader);
    struct rope_recipe *rope = &reader->full_rope;
    if (stated.object) {
        decoder_json_rope(reader, 1e4);
        rope->query_growth = fields_number(stated, "llama_4_scaling_beta", REQUIRED);
        if (rope->proportion != 1)
            fields_refuse(stated, STATUS_UNSUPPORTED, "partial_rotary_factor is not supported");
    } else { // transformers' default
        *rope = (struct rope_recipe){ROPE_YARN,          .theta = 1e6,   .factor = 16,
                                     .proportion = 1,    .magnitude = 1, .original_context = 16384,
                                     .slow = 1,          .fast = 32,     .truncate = true,
                                     .query_growth = 0.1};
    }
    reader->sliding_rope = *rope;
}

static enum status read_json(struct config_reader *reader) {
    bool wrapped = reader->type == &types[MISTRAL3];
    if (wrapped && !fields_have(reader->root, "text_config"))
        fields_refuse(reader->root, STATUS_FORMAT, "text_config is missing");
    const char *type =
        wrapped ? fields_text(reader->text, "model_type", "mistral") : reader->type->name;
    bool ministral = !strcmp(type, "ministral3");
    if (!ministral && strcmp(type, "mistral") != 0)
        fields_refuse(reader->text, STATUS_UNSUPPORTED,
                      "model_type %.80s is not supported within mistral3; Quern runs mistral and "
                      "ministral3 there",
                      type);
    TRY(decoder_json_sizes(reader, ministral ? &ministral_defaults : &mistral_defaults));
    // Only the wrapper's own key counts. An output matrix that differs is untied later.
    if (wrapped)
        reader->config->tied_output = fields_flag(reader->root, "tie_word_embeddings", true);
    if (ministral)
        read_ministral_rope(reader);
    else
        decoder_json_rope(reader, 1e4);
    int window = decoder_json_window(reader, ministral ? 0 : 4096);
    for (int i = 0; i < reader->config->layer_count; i++)
        decoder_json_layer_window(reader, i, window, window);
    return STATUS_OK;
}

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct fields fields = reader->text;
    struct rope_recipe *rope = &reader->full_rope;
    TRY(decoder_gguf(reader));
    decoder_gguf_window(reader);
    // This key holds transformers' mscale_all_dim.
    if (rope->scaling == ROPE_YARN && !fields_have(fields, "rope.scaling.yarn_attn_factor"))
        rope->magnitude /= rope_yarn_magnitude(
            rope->factor, fields_number(fields, "rope.scaling.yarn_log_multiplier", 0));
    rope->query_growth = fields_number(fields, "attention.temperature_scale", 0);
    if (rope->query_growth > 0) {
        rope->original_context = fields_integer(fields, "rope.scaling.original_context_length",
                                                REQUIRED, 1, CONTEXT_LIMIT);
        if (rope->divisors)
            fields_refuse(fields, STATUS_UNSUPPORTED,
                          "attention.temperature_scale is not supported together with rope_freqs");
    }
    reader->sliding_rope = *rope;
    return STATUS_OK;
}

static void write_gguf(struct config_writer *writer) {
    const struct rope_recipe *rope = writer->config->layers[0].rope->recipe;
    bool unscaled = rope->scaling == ROPE_YARN && rope->magnitude == 1;
    if (!unscaled && rope->query_growth == 0) {
        writer_plain_decoder(writer, "llama", 0);
        return;
    }
    writer_plain_decoder(writer, types[MISTRAL3].gguf,
                         WRITES_YARN_RAMP | (unscaled ? WRITES_UNSCALED_YARN : 0));
    writer_refuse_if(writer, rope->scaling == ROPE_LLAMA3, "its kind of RoPE");
    gguf_put_float(writer->keys, ".rope.scaling.yarn_log_multiplier", unscaled);
    gguf_put_float(writer->keys, ".attention.temperature_scale", rope->query_growth);
}

// As Ollama's converter has them.
static const struct gguf_spelling spellings[] = {
    {"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast", 32},
    {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow", 1},
    {"rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier", 0},
    {"rope.scaling_beta", "attention.temperature_scale", 0},
    {0},
};

// ---- The family

static const char *const end_tokens[] = {"</s>", NULL};

static const struct published_sampling sampling[] = {
    // Mistral Small
    {131072, 132096, .temperature = 0.15, .top_k = 50, .top_p = 1, .repetition_penalty = 1},
    {0},
};

const struct family mistral_family = {
    .title = "Mistral",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_spellings = spellings,
    .gguf_interleaves_heads = true,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = block_decoder,
};

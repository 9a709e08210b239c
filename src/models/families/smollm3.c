// SmolLM3: the plain decoder, but every fourth layer has no position encoding (NoPE).
#include "models/family.h"

enum { NOPE_INTERVAL = 4 };

static const struct model_type types[] = {{"smollm3", .gguf = "smollm3"}, {0}};

static const struct decoder_defaults defaults = {.vocabulary = 128256,
                                                 .width = 2048,
                                                 .mlp_width = 11008,
                                                 .layers = 36,
                                                 .heads = 16,
                                                 .kv_heads = 4,
                                                 .context = 32768,
                                                 .end_token = 128001,
                                                 .norm_epsilon = 1e-6,
                                                 .tied_output = true};

// In the list `key`, 1 marks a layer with RoPE. Without the list, each `interval`th layer has none.
static void read_nope_layers(struct config_reader *reader, const char *key, int interval) {
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].no_rope =
            !fields_integer_at(reader->text, key, i, (i + 1) % interval != 0, 0, 1);
}

static enum status read_json(struct config_reader *reader) {
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults));
    decoder_json_rope(reader, 2e6);
    reader->config->mlp_bias = fields_flag(text, "mlp_bias", false);
    read_nope_layers(reader, "no_rope_layers",
                     fields_integer(text, "no_rope_layer_interval", NOPE_INTERVAL, 1, LAYER_LIMIT));
    int window = decoder_json_window(reader, 0);
    bool slides = window && fields_flag(text, "use_sliding_window", false);
    for (int i = 0; i < reader->config->layer_count; i++)
        decoder_json_layer_window(reader, i, window, slides && reader->layers[i].no_rope);
    return STATUS_OK;
}

static enum status read_gguf(struct config_reader *reader) {
    TRY(decoder_gguf(reader));
    read_nope_layers(reader, "attention.rope_pattern", NOPE_INTERVAL);
    return STATUS_OK;
}

static void write_gguf(struct config_writer *writer) {
    writer_decoder(writer, types->gguf, 0);
    for (int i = 0; i < writer->layer_count; i++) {
        writer->list[i] = !writer->config->layers[i].no_rope;
        // llama.cpp goes by the usual interval, whatever the list says.
        writer_refuse_if(writer, writer->list[i] != ((i + 1) % NOPE_INTERVAL != 0),
                         "its choice of layers without RoPE");
    }
    gguf_put_list(writer->keys, ".attention.rope_pattern", GGUF_BOOL, writer->list,
                  writer->layer_count);
}

static const char *const end_tokens[] = {"<|im_end|>", "<|end_of_text|>", NULL};

static const struct published_sampling sampling[] = {
    {128256, 129280, .temperature = 0.6, .top_k = 50, .top_p = 0.95, .repetition_penalty = 1},
    {0},
};

const struct family smollm3_family = {
    .title = "SmolLM3",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_interleaves_heads = true,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = block_decoder,
};

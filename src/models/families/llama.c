// Llama 1 to 3: the plain decoder. GGUF files of Mistral before version 3 call themselves Llama
// too.
#include "models/family.h"

static const struct model_type types[] = {{"llama", .gguf = "llama"}, {0}};

static const struct decoder_defaults defaults = {.vocabulary = 32000,
                                                 .width = 4096,
                                                 .mlp_width = 11008,
                                                 .layers = 32,
                                                 .heads = 32,
                                                 .context = 2048,
                                                 .end_token = 2,
                                                 .norm_epsilon = 1e-6};

static enum status read_json(struct config_reader *reader) {
    TRY(decoder_json_sizes(reader, &defaults));
    decoder_json_rope(reader, 1e4);
    reader->config->mlp_bias = fields_flag(reader->text, "mlp_bias", false);
    return STATUS_OK;
}

static enum status read_gguf(struct config_reader *reader) {
    TRY(decoder_gguf(reader));
    decoder_gguf_window(reader);
    return STATUS_OK;
}

static void write_gguf(struct config_writer *writer) {
    writer_plain_decoder(writer, types->gguf, 0);
}

// No converter records Mistral 7B v0.1's window. Later versions have none, and another RoPE base.
static const struct gguf_repair repairs[] = {
    {.setting = {"attention.sliding_window", 4096},
     .marks = {{"block_count", 32},
               {"embedding_length", 4096},
               {"feed_forward_length", 14336},
               {"rope.freq_base", 1e4}},
     .unless = {"attention.sliding_window", "rope.scaling.factor", "rope.scaling.type"},
     .revision = 1},
    {.setting = {0}},
};

static const char *const end_tokens[] = {"<|end_of_text|>", "<|eom_id|>", "<|eot_id|>",
                                         "<|im_end|>", NULL};

static const struct published_sampling sampling[] = {
    // Llama 3
    {128256, 129280, .temperature = 0.6, .top_k = 50, .top_p = 0.9, .repetition_penalty = 1},
    // Mistral Small
    {131072, 132096, .temperature = 0.15, .top_k = 50, .top_p = 1, .repetition_penalty = 1},
    {0},
};

const struct family llama_family = {
    .title = "Llama",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_repairs = repairs,
    .gguf_interleaves_heads = true,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = block_decoder,
};

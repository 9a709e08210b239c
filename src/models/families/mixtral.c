// Mixtral: Mistral with a mixture of experts in the place of each MLP.
#include "models/family.h"

static const struct model_type types[] = {{"mixtral", .gguf = "llama"}, {0}};

static const struct decoder_defaults defaults = {.vocabulary = 32000,
                                                 .width = 4096,
                                                 .mlp_width = 14336,
                                                 .layers = 32,
                                                 .heads = 32,
                                                 .kv_heads = 8,
                                                 .context = 131072,
                                                 .end_token = 2,
                                                 .norm_epsilon = 1e-5};

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults));
    decoder_json_rope(reader, 1e6);
    const char *key = fields_have(text, "num_local_experts") ? "num_local_experts" : "num_experts";
    config->experts = fields_integer(text, key, 8, 1, EXPERT_LIMIT);
    config->experts_used = fields_integer(text, "num_experts_per_tok", 2, 1, EXPERT_LIMIT);
    config->expert_width =
        fields_integer(text, "intermediate_size", defaults.mlp_width, 1, WIDTH_LIMIT);
    config->normalise_expert_weights = true;
    for (int i = 0; i < config->layer_count; i++) {
        reader->layers[i].window = decoder_json_window(reader, 0);
        reader->layers[i].has_experts = true;
        reader->layers[i].mlp_width = 0;
    }
    return STATUS_OK;
}

// In GGUF it is a Llama that has experts.
static bool claims_gguf(const struct gguf *gguf) {
    int64_t experts;
    return gguf_integer(gguf_find(gguf, "llama.expert_count"), 0, &experts) && experts > 0;
}

static enum status read_gguf(struct config_reader *reader) {
    TRY(decoder_gguf_sizes(reader));
    decoder_gguf_window(reader);
    decoder_gguf_experts(reader);
    TRY(decoder_gguf_layers(reader));
    return decoder_gguf_rope(reader, 1e4, false);
}

static void write_gguf(struct config_writer *writer) {
    writer_plain_decoder(writer, types->gguf, 0);
}

static const struct renaming gguf_layer_names[] = {
    {"ffn_gate_inp.weight", "block_sparse_moe.gate.weight"},
    {0},
};

static const struct expert_names experts = {.router = "block_sparse_moe.gate",
                                            .separate = "block_sparse_moe.experts",
                                            .matrices = {"w1", "w3", "w2"},
                                            .stacked = "block_sparse_moe.switch_mlp"};

static void build(struct network *net) {
    int x = block_embed(net, 1);
    while (network_next_layer(net)) {
        x = block_attention(net, &x, ATTENTION_RESIDUAL);
        int h = block_norm(net, "post_attention_layernorm", x);
        x = block_experts(net, block_route(net, experts.router, h, NONE), h, x);
    }
    block_head(net, x, 1);
}

static const char *const end_tokens[] = {"<|im_end|>", "<|eot_id|>", NULL};

const struct family mixtral_family = {
    .title = "Mixtral",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .claims_gguf = claims_gguf,
    .gguf_layer_names = gguf_layer_names,
    .gguf_interleaves_heads = true,
    .experts = &experts,
    .end_tokens = end_tokens,
    .build = build,
};

// Granite's dense models: the plain decoder, with constant multipliers on the embeddings, the
// attention scores, each branch's output and the logits.
#include "models/family.h"

struct granite_config {
    double embedding_scale, residual_scale, logit_divisor;
};

static const struct model_type types[] = {{"granite", .gguf = "granite"}, {0}};

static const struct decoder_defaults defaults = {.vocabulary = 32000,
                                                 .width = 4096,
                                                 .mlp_width = 11008,
                                                 .layers = 32,
                                                 .heads = 32,
                                                 .context = 2048,
                                                 .end_token = 2,
                                                 .norm_epsilon = 1e-6};

// The model adds residual_scale * branch to its residual stream. Here the stream is kept divided by
// that scale, so branches are added as they are. Only norms read the stream, and they give the same
// results if their epsilon is scaled to match.
static void scale_epsilon(struct model_config *config) {
    const struct granite_config *own = config->own;
    config->norm_epsilon =
        (float)(config->norm_epsilon / (own->residual_scale * own->residual_scale));
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct granite_config *own = config->own;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults));
    decoder_json_rope(reader, 1e4);
    config->mlp_bias = fields_flag(text, "mlp_bias", false);
    config->attention_scale = (float)fields_positive(text, "attention_multiplier", 1);
    own->embedding_scale = fields_positive(text, "embedding_multiplier", 1);
    own->residual_scale = fields_number_within(text, "residual_multiplier", 1, 1e-3, 1e3);
    own->logit_divisor = fields_positive(text, "logits_scaling", 1);
    scale_epsilon(config);
    return STATUS_OK;
}

static enum status read_gguf(struct config_reader *reader) {
    struct granite_config *own = reader->config->own;
    struct fields fields = reader->text;
    TRY(decoder_gguf(reader));
    own->embedding_scale = fields_positive(fields, "embedding_scale", 1);
    own->residual_scale = fields_number_within(fields, "residual_scale", 1, 1e-3, 1e3);
    own->logit_divisor = fields_positive(fields, "logit_scale", 1);
    scale_epsilon(reader->config);
    // The converter uses this key to say whether the model has RoPE at all.
    for (int i = 0; i < reader->config->layer_count; i++)
        reader->layers[i].no_rope = !fields_integer(fields, "rope.scaling.finetuned", 1, 0, 1);
    return STATUS_OK;
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct granite_config *own = config->own;
    struct model_config unscaled = *config;
    unscaled.norm_epsilon =
        (float)(config->norm_epsilon * own->residual_scale * own->residual_scale);
    writer->config = &unscaled;
    writer_plain_decoder(writer, types->gguf, 0);
    writer->config = config;
    gguf_put_float(writer->keys, ".attention.scale", config->attention_scale);
    gguf_put_float(writer->keys, ".embedding_scale", own->embedding_scale);
    gguf_put_float(writer->keys, ".residual_scale", own->residual_scale);
    gguf_put_float(writer->keys, ".logit_scale", own->logit_divisor);
}

// x / residual_scale, as a norm whose weights are zero and whose addend is x. It is an op of its
// own because embeddings that the caller supplies must be divided too.
static int enter_stream(struct network *net, int x) {
    const struct granite_config *own = net->config->own;
    int width = net->config->width;
    int zeros = builder_constant(&net->builder, network_zeros(net, (size_t)width), width);
    struct op_norm norm = {.span = width,
                           .epsilon = 1,
                           .weight = zeros,
                           .addend = x,
                           .scale = (float)(1 / own->residual_scale)};
    return builder_op(&net->builder, (struct op){OP_NORM, "norm", .in = x, .norm = norm});
}

static void build(struct network *net) {
    const struct granite_config *own = net->config->own;
    int x = enter_stream(net, block_embed(net, (float)own->embedding_scale));
    while (network_next_layer(net)) {
        x = block_attention(net, &x, ATTENTION_RESIDUAL);
        x = block_mlp(net, block_norm(net, "post_attention_layernorm", x), x);
    }
    block_head(net, x, (float)(1 / own->logit_divisor));
}

static const char *const end_tokens[] = {"<|end_of_text|>", NULL};

const struct family granite_family = {
    .title = "Granite",
    .types = types,
    .own_size = sizeof(struct granite_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_interleaves_heads = true,
    .end_tokens = end_tokens,
    .build = build,
};

// gpt-oss: attention with sinks, sliding in every other layer, and a mixture of experts with biases
// and a clamped SwiGLU. The released experts are in MXFP4.
#include "models/family.h"

#include "models/names.h"

#include <stdio.h>
#include <string.h>

enum { VOCABULARY = 201088, MXFP4_BLOCK = 32 };

static const struct model_type types[] = {{"gpt_oss", .gguf = "gpt-oss"}, {0}};

// ---- config.json

static const struct decoder_defaults defaults = {.vocabulary = VOCABULARY,
                                                 .width = 2880,
                                                 .mlp_width = 2880,
                                                 .layers = 36,
                                                 .heads = 64,
                                                 .kv_heads = 8,
                                                 .head_size = 64,
                                                 .context = 131072,
                                                 .end_token = -1,
                                                 .norm_epsilon = 1e-5};

static void read_rope(struct config_reader *reader) {
    decoder_json_rope(reader, 150000);
    if (decoder_json_rope_fields(reader).object)
        return;
    // A config that says nothing gets the releases' YaRN.
    struct rope_recipe *rope = &reader->full_rope;
    *rope = (struct rope_recipe){.scaling = ROPE_YARN,
                                 .theta = rope->theta,
                                 .factor = 32,
                                 .proportion = 1,
                                 .magnitude = rope_yarn_magnitude(32, 1),
                                 .original_context = 4096,
                                 .slow = 1,
                                 .fast = 32};
    reader->sliding_rope = *rope;
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &defaults));
    read_rope(reader);
    config->qkv_bias = config->output_bias = fields_flag(text, "attention_bias", true);
    const char *key = fields_have(text, "num_local_experts") ? "num_local_experts" : "num_experts";
    config->experts = fields_integer(text, key, 128, 1, EXPERT_LIMIT);
    config->experts_used = fields_integer(text, "num_experts_per_tok", 4, 1, EXPERT_LIMIT);
    config->expert_width =
        fields_integer(text, "intermediate_size", defaults.mlp_width, 1, WIDTH_LIMIT);
    config->normalise_expert_weights = config->router_bias = true;
    if ((float)fields_number(text, "swiglu_limit", SWIGLU_LIMIT) != SWIGLU_LIMIT ||
        (float)fields_number(text, "swiglu_alpha", SWIGLU_SLOPE) != SWIGLU_SLOPE)
        fields_refuse(text, STATUS_UNSUPPORTED,
                      "only a swiglu_limit of %g and a swiglu_alpha of %g are supported",
                      SWIGLU_LIMIT, SWIGLU_SLOPE);
    for (int i = 0; i < config->layer_count; i++) {
        decoder_json_layer_window(reader, i, decoder_json_window(reader, 128), i % 2 == 0);
        reader->layers[i].has_experts = true;
        reader->layers[i].mlp_width = 0;
    }
    // The first release left <|call|> out, and so went on after a tool call.
    static const int end_ids[] = {199999, 200002, 200012, -1};
    if (config->vocabulary == VOCABULARY)
        reader->more_end_tokens = end_ids;
    return STATUS_OK;
}

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    TRY(decoder_gguf_sizes(reader));
    fields_integer(reader->text, "expert_count", REQUIRED, 1, EXPERT_LIMIT);
    decoder_gguf_experts(reader);
    config->router_bias = true;
    decoder_gguf_window_pattern(reader, 2);
    TRY(decoder_gguf_layers(reader));
    return decoder_gguf_rope(reader, 150000, false);
}

static void write_gguf(struct config_writer *writer) {
    writer_decoder(writer, types->gguf,
                   WRITES_QKV_BIAS | WRITES_OTHER_BIASES | WRITES_WINDOW | WRITES_YARN_RAMP);
    writer_window_pattern(writer);
    writer_refuse_if(writer, !writer->config->output_bias, "its attention, which has no biases");
    writer_refuse_if(writer, writer->config->tied_output, "its tied output matrix");
}

// The published files are older than this key.
static const struct gguf_repair repairs[] = {
    {{"rope.scaling.yarn_truncate", 0}, .unless = {"rope.scaling.yarn_truncate"}},
    {.setting = {0}},
};

static const struct renaming gguf_layer_names[] = {
    {"attn_sinks.weight", "self_attn.sinks"},
    {"post_attention_norm.weight", "post_attention_layernorm.weight"},
    {"ffn_gate_inp.", "mlp.router."},
    {"ffn_gate_exps.", "mlp.experts.gate_proj."},
    {"ffn_up_exps.", "mlp.experts.up_proj."},
    {"ffn_down_exps.", "mlp.experts.down_proj."},
    {0},
};

// ---- Experts. Their keys are MLX's; transformers interleaves the gate with the up.

static const struct expert_names experts = {.router = "mlp.router", .stacked = "mlp.experts"};

static const struct entry *find_fused(const struct catalog *catalog, int layer, bool down,
                                      const char *ending) {
    char key[96];
    snprintf(key, sizeof key, "layers.%d.mlp.experts.%s%s", layer,
             down ? "down_proj" : "gate_up_proj", ending);
    return catalog_find(catalog, key);
}

// NAME_blocks and NAME_scales hold the same bytes as MLX's mxfp4 weights and scales.
static enum status join_mxfp4(const struct entry *blocks, const struct entry *scales, int rows,
                              int columns, struct tensor *tensor, struct error *error) {
    uint64_t count = (uint64_t)rows * (uint64_t)(columns / MXFP4_BLOCK);
    if (!scales || columns % MXFP4_BLOCK || strcmp(blocks->type, "U8") != 0 ||
        strcmp(scales->type, "U8") != 0 || blocks->rank != 4 ||
        blocks->shape[2] * MXFP4_BLOCK != (uint64_t)columns ||
        blocks->bytes != count * (MXFP4_BLOCK / 2) || scales->bytes != count)
        return FAIL(error, STATUS_FORMAT,
                    "%s: tensor %.200s and its scales are not the %d x %d of MXFP4 that the config "
                    "calls for",
                    blocks->file->path, blocks->name, rows, columns);
    *tensor =
        (struct tensor){.name = blocks->name,
                        .encoding = {.kind = ENCODING_MLX_MXFP4},
                        .rows = rows,
                        .columns = columns,
                        .planes = {{blocks->file, blocks->offset}, {scales->file, scales->offset}}};
    return STATUS_OK;
}

static enum status find_tensor(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error) {
    const char *rest = "";
    int layer = names_layer(config, key, &rest);
    const char *part = name_after(rest, "mlp.experts.");
    if (!part || catalog_find(catalog, key))
        return catalog_named_tensor(catalog, key, rows, columns, tensor, error);
    bool down = name_after(part, "down_proj"), is_bias = strstr(part, ".bias");
    int side = name_after(part, "up_proj") != NULL, sides = down ? 1 : 2;
    const struct entry *blocks = is_bias ? NULL : find_fused(catalog, layer, down, "_blocks");
    const struct entry *floats = find_fused(catalog, layer, down, is_bias ? "_bias" : "");
    struct excerpt excerpt = {.run = 1, .period = 1, .first_column = side, .step = sides};
    struct tensor whole;
    if (blocks) {
        TRY(join_mxfp4(blocks, find_fused(catalog, layer, down, "_scales"), sides * rows, columns,
                       &whole, error));
        excerpt = (struct excerpt){.first_row = side, .run = 1, .period = sides};
    } else if (!floats) {
        return catalog_named_tensor(catalog, key, rows, columns, tensor, error);
    } else if (is_bias) {
        TRY(catalog_tensor(catalog, floats, rows, sides * columns, &whole, error));
    } else { // [experts][inputs][outputs]
        excerpt.run = rows / config->experts;
        excerpt.period = columns;
        excerpt.transposed = true;
        TRY(catalog_tensor(catalog, floats, config->experts * columns, sides * excerpt.run, &whole,
                           error));
    }
    *tensor = down && !excerpt.transposed ? whole : tensor_excerpt(&whole, rows, columns, excerpt);
    return STATUS_OK;
}

// Scales count as part of their blocks.
static bool is_spare(const struct model_config *config, const char *key) {
    static const char *const scales[] = {"mlp.experts.*_proj_scales", NULL};
    const char *rest = "";
    names_layer(config, key, &rest);
    return name_matches(scales, rest);
}

static int list_biases(const struct model_config *config, struct stack_shape *biases) {
    static const char *const keys[] = {"mlp.experts.gate_proj.bias", "mlp.experts.up_proj.bias",
                                       "mlp.experts.down_proj.bias"};
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        biases[part] =
            (struct stack_shape){keys[part], config->experts, 1,
                                 part == EXPERT_DOWN ? config->width : config->expert_width};
    return EXPERT_PART_COUNT;
}

// ---- The model

static int mixture(struct network *net, int h, int addend) {
    struct routing routing = block_route(net, experts.router, h, NONE);
    struct stack_shape shapes[EXPERT_PART_COUNT];
    int biases[EXPERT_PART_COUNT];
    list_biases(net->config, shapes);
    network_enter(net, "%s", ""); // frees the last layer's copies
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        struct stack_shape shape = shapes[part];
        biases[part] = builder_constant(&net->builder,
                                        network_floats(net, shape.key, shape.count, shape.columns),
                                        shape.count * shape.columns);
    }
    struct op_experts op = {.set = routing.set,
                            .route = routing.route,
                            .activation = ACTIVATION_CLAMPED_SWIGLU,
                            .addend = addend,
                            .gate_bias = biases[EXPERT_GATE],
                            .up_bias = biases[EXPERT_UP],
                            .down_bias = biases[EXPERT_DOWN]};
    return builder_op(&net->builder, (struct op){OP_EXPERTS, "experts", .in = h, .experts = op});
}

static void build(struct network *net) {
    int x = block_embed(net, 1);
    while (network_next_layer(net)) {
        x = block_attention(net, &x, ATTENTION_SINKS | ATTENTION_RESIDUAL);
        x = mixture(net, block_norm(net, "post_attention_layernorm", x), x);
    }
    block_head(net, x, 1);
}

// <|end|> only closes a message within the reply.
static const char *const end_tokens[] = {"<|return|>", "<|call|>", "<|endoftext|>", NULL};

static const struct published_sampling sampling[] = {
    {VOCABULARY, VOCABULARY, .temperature = 1, .top_p = 1, .repetition_penalty = 1},
    {0},
};

const struct family gpt_oss_family = {
    .title = "gpt-oss",
    .types = types,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .gguf_repairs = repairs,
    .respell_for_mlx = decoder_respell_layers,
    .list_stacks = list_biases,
    .gguf_layer_names = gguf_layer_names,
    .experts = &experts,
    .find_tensor = find_tensor,
    .is_spare = is_spare,
    .end_tokens = end_tokens,
    .sampling = sampling,
    .build = build,
};

// The config of the Qwen3.5 family, and where each format keeps its tensors.
#include "models/families/qwen3_5/qwen3_5.h"

#include "base/numbers.h"
#include "models/names.h"
#include "models/recurrent_blocks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DENSE, MOE, NEXT };

static const struct model_type types[] = {
    [DENSE] = {"qwen3_5", .gguf = "qwen35", .alias = "qwen3_5_text"},
    [MOE] = {"qwen3_5_moe", .gguf = "qwen35moe", .alias = "qwen3_5_moe_text"},
    [NEXT] = {"qwen3_next", .gguf = "qwen3next", .text_only = true},
    {0},
};

// Lists the rows of a matrix that holds `groups` times the same `parts`, one part after another.
static const int32_t *ungroup_rows(struct config_reader *reader, int groups, const int *parts,
                                   int part_count) {
    int stride = 0;
    for (int part = 0; part < part_count; part++)
        stride += parts[part];
    int32_t *rows = reader_alloc(reader, (size_t)groups * (size_t)stride, sizeof *rows);
    for (int part = 0, start = 0, at = 0; rows && part < part_count; start += parts[part++])
        for (int group = 0; group < groups; group++)
            for (int i = 0; i < parts[part]; i++)
                rows[at++] = group * stride + start + i;
    return rows;
}

// Checks the sizes that both formats give, and works out the rest.
static enum status settle(struct config_reader *reader, int rotary_size) {
    const struct model_config *config = reader->config;
    struct qwen3_5_config *own = config->own;
    struct fields text = reader->text;
    const struct layer_config *layer = &reader->layers[0];
    if (own->value_heads % own->key_heads)
        fields_refuse(text, STATUS_FORMAT,
                      "linear attention has %d value heads, which its %d key heads do not divide",
                      own->value_heads, own->key_heads);
    if (rotary_size < 2 || rotary_size % 2 || rotary_size > layer->head_size)
        fields_refuse(
            text, STATUS_FORMAT,
            "RoPE rotates %d elements of a head of %d, but that must be an even part of it",
            rotary_size, layer->head_size);
    if (config->qkv_bias)
        fields_refuse(text, STATUS_UNSUPPORTED, "attention_bias is not supported for %s",
                      config->name);
    for (int i = 0; i < config->layer_count; i++)
        if (reader->layers[i].heads != layer->heads)
            fields_refuse(text, STATUS_UNSUPPORTED, "layers 0 and %d differ in their heads", i);
    TRY(text.error->status);
    reader->full_rope.rotary_size = rotary_size;

    own->query_rows =
        ungroup_rows(reader, layer->heads, (int[]){layer->head_size, layer->head_size}, 2);
    TRY(text.error->status);
    own->gate_rows = own->query_rows + layer->heads * layer->head_size;
    if (reader->type == &types[NEXT]) {
        int heads = own->value_heads / own->key_heads, values = heads * own->value_size;
        own->qkvz_rows = ungroup_rows(reader, own->key_heads,
                                      (int[]){own->key_size, own->key_size, values, values}, 4);
        own->ba_rows = ungroup_rows(reader, own->key_heads, (int[]){heads, heads}, 2);
    }
    return text.error->status;
}

// ---- config.json

static const struct qwen3_5_variant variants[] = {
    [DENSE] = {{248320, .width = 4096, .mlp_width = 12288, .layers = 32, .kv_heads = 4,
                QWEN3_5_DEFAULTS},
               .attention = "full_attention"},
    [MOE] = {{248320, .width = 2048, .mlp_width = 1, .layers = 40, .kv_heads = 2, QWEN3_5_DEFAULTS},
             "full_attention",
             256,
             8},
    [NEXT] = {{151936, .width = 2048, .mlp_width = 5632, .layers = 48, .kv_heads = 2,
               QWEN3_5_DEFAULTS},
              "full_attention",
              512,
              10},
};

static void read_layer_types(struct config_reader *reader, const char *attention) {
    struct fields text = reader->text;
    int count = reader->config->layer_count;
    int interval = fields_integer(text, "full_attention_interval", 4, 1, LAYER_LIMIT);
    for (int i = 0; i < count; i++)
        reader->layers[i].recurrent = (i + 1) % interval != 0;
    if (!fields_have(text, "layer_types"))
        return;
    if (fields_length(text, "layer_types") != count)
        fields_refuse(text, STATUS_FORMAT, "layer_types does not list all %d layers, or lists more",
                      count);
    for (int i = 0; i < count; i++) {
        const char *type = fields_text_at(text, "layer_types", i);
        reader->layers[i].recurrent = !strcmp(type, "linear_attention");
        if (!reader->layers[i].recurrent && strcmp(type, "full_attention") != 0 &&
            strcmp(type, attention) != 0)
            fields_refuse(text, STATUS_UNSUPPORTED, "layer type %.80s is not supported", type);
    }
}

static void read_experts(struct config_reader *reader, const struct qwen3_5_variant *variant) {
    struct model_config *config = reader->config;
    struct qwen3_5_config *own = config->own;
    struct fields text = reader->text;
    bool next = reader->type == &types[NEXT];
    config->experts = fields_integer(text, "num_experts", variant->experts, !next, EXPERT_LIMIT);
    if (!config->experts)
        return;
    config->experts_used =
        fields_integer(text, "num_experts_per_tok", variant->experts_used, 1, EXPERT_LIMIT);
    config->expert_width = fields_integer(text, "moe_intermediate_size", 512, 1, WIDTH_LIMIT);
    config->normalise_expert_weights = !next || fields_flag(text, "norm_topk_prob", true);
    own->shared_width =
        fields_integer(text, "shared_expert_intermediate_size", 512, 1, MLP_WIDTH_LIMIT);
    int step = next ? fields_integer(text, "decoder_sparse_step", 1, 1, LAYER_LIMIT) : 1;
    for (int i = 0; i < config->layer_count; i++)
        reader->layers[i].has_experts = (i + 1) % step == 0;
    for (int i = 0; next && i < fields_length(text, "mlp_only_layers"); i++) {
        int dense = fields_integer_at(text, "mlp_only_layers", i, REQUIRED, 0, LAYER_LIMIT);
        if (dense < config->layer_count)
            reader->layers[dense].has_experts = false;
    }
    for (int i = 0; i < config->layer_count; i++)
        if (reader->layers[i].has_experts)
            reader->layers[i].mlp_width = 0;
}

enum status qwen3_5_read_json(struct config_reader *reader, const struct qwen3_5_variant *variant) {
    // Releases without generation_config.json name only <|endoftext|>, not <|im_end|>.
    static const int turn_ends[] = {248044, 248046, -1};
    struct qwen3_5_config *own = reader->config->own;
    struct fields text = reader->text;
    TRY(decoder_json_sizes(reader, &variant->defaults));
    read_layer_types(reader, variant->attention);
    own->key_heads = fields_integer(text, "linear_num_key_heads", 16, 1, STATE_HEAD_LIMIT);
    own->value_heads = fields_integer(text, "linear_num_value_heads", 32, 1, STATE_HEAD_LIMIT);
    own->key_size = fields_integer(text, "linear_key_head_dim", 128, 1, STATE_SIZE_LIMIT);
    own->value_size = fields_integer(text, "linear_value_head_dim", 128, 1, STATE_SIZE_LIMIT);
    own->taps = fields_integer(text, "linear_conv_kernel_dim", 4, 2, CAUSAL_TAP_LIMIT);
    if (variant->experts)
        read_experts(reader, variant);
    if (reader->config->vocabulary == 248320)
        reader->more_end_tokens = turn_ends;
    return settle(reader, decoder_json_partial_rope(reader, 1e4, 0.25));
}

static enum status read_json(struct config_reader *reader) {
    return qwen3_5_read_json(reader, &variants[reader->type - types]);
}

// mlx-lm wants these beside rope_parameters, and tells the layers' types by their interval alone.
static bool respell_for_mlx(json_object *text, const struct model_config *config) {
    const char *partial = "partial_rotary_factor";
    int interval = 1;
    while (interval <= config->layer_count && config->layers[interval - 1].recurrent)
        interval++;
    return decoder_respell(text, config) &&
           decoder_set_integer(text, "full_attention_interval", interval) &&
           decoder_set_default(text, partial,
                               json_member(json_member(text, "rope_parameters"), partial));
}

static bool is_offset_norm(const char *key) {
    return name_matches((const char *const[]){"norm.weight", "*_layernorm.weight",
                                              "*.self_attn.[qk]_norm.weight", NULL},
                        key);
}

// The MTP head's tensors get the keys of a layer after the last, as they have in GGUF.
static enum status key_mtp(const struct model_config *config, struct catalog *catalog,
                           struct error *error) {
    for (struct entry *entry = catalog->entries; entry < catalog->entries + catalog->count;
         entry++) {
        const char *inner = strstr(entry->name, ".mtp.");
        const char *rest = name_after(inner ? inner + 1 : entry->name, "mtp.");
        if (!rest)
            continue;
        const char *number = name_after(rest, "layers.");
        char *end = NULL;
        long layer = number ? strtol(number, &end, 10) : 0;
        if (number && (*end != '.' || layer < 0 || layer > LAYER_LIMIT))
            continue;
        entry->key = arena_format(&catalog->arena, "layers.%ld.%s", config->layer_count + layer,
                                  number ? end + 1 : rest);
        if (!entry->key)
            return FAIL_MEMORY(error);
    }
    return catalog_sort(catalog, error);
}

static enum status key_safetensors(struct config_reader *reader, struct catalog *catalog,
                                   struct error *error) {
    struct model_config *config = reader->config;
    TRY(names_key_safetensors(catalog, config->family, error));
    TRY(key_mtp(config, catalog, error));
    // Norms scale by 1 + weight, but mlx-lm adds the 1 as it converts. The only sign of that is
    // that it also moves the convolutions' channels last.
    config->norm_offset = 1;
    for (const struct entry *entry = catalog->entries; entry < catalog->entries + catalog->count;
         entry++)
        if (strstr(entry->name, "linear_attn.conv1d.weight") && entry->rank == 3 &&
            entry->shape[2] == 1)
            config->norm_offset = 0;
    int count = config->layer_count;
    config->has_mtp = decoder_gguf_has(reader, count, "fc.weight");
    reader->layers[count] = reader->layers[count - 1];
    reader->layers[count].recurrent = false;
    reader->layers[count].has_experts = config->experts;
    return STATUS_OK;
}

// ---- GGUF

static enum status read_gguf(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct qwen3_5_config *own = config->own;
    struct fields fields = reader->text;
    TRY(decoder_gguf_sizes(reader));
    decoder_gguf_experts(reader);
    if (config->experts)
        own->shared_width = fields_integer(fields, "expert_shared_feed_forward_length",
                                           config->expert_width, 1, MLP_WIDTH_LIMIT);
    int rotary_size = fields_integer(fields, "rope.dimension_count", REQUIRED, 2, HEAD_SIZE_LIMIT);
    reader->full_rope.rotary_size = rotary_size;
    TRY(decoder_gguf_layers(reader));
    TRY(decoder_gguf_rope(reader, 1e4, false));

    // The MTP layers are counted among the others, even where their tensors have been left out.
    int mtp_layers = fields_integer(fields, "nextn_predict_layers", 0, 0, config->layer_count - 1);
    config->layer_count -= mtp_layers;
    config->has_mtp = mtp_layers && decoder_gguf_has(reader, config->layer_count, "fc.weight");
    for (int i = 0; i < config->layer_count; i++)
        reader->layers[i].recurrent = decoder_gguf_has(reader, i, "linear_attn.A_log");

    own->key_heads = fields_integer(fields, "ssm.group_count", REQUIRED, 1, STATE_HEAD_LIMIT);
    own->value_heads = fields_integer(fields, "ssm.time_step_rank", REQUIRED, 1, STATE_HEAD_LIMIT);
    own->key_size = fields_integer(fields, "ssm.state_size", REQUIRED, 1, STATE_SIZE_LIMIT);
    own->value_size = fields_integer(fields, "ssm.inner_size", REQUIRED, own->value_heads,
                                     own->value_heads * STATE_SIZE_LIMIT) /
                      own->value_heads;
    own->taps = fields_integer(fields, "ssm.conv_kernel", REQUIRED, 2, CAUSAL_TAP_LIMIT);
    own->tiled_heads = reader->type != &types[NEXT];
    return settle(reader, rotary_size);
}

static void write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    int type = qwen3_5_config(config)->qkvz_rows ? NEXT : config->experts ? MOE : DENSE;
    qwen3_5_write_gguf(writer, types[type].gguf);
    writer_refuse_if(writer, type == NEXT && !config->layers->has_experts, "its dense layers");
}

static const struct renaming gguf_layer_names[] = {QWEN3_5_GGUF_LAYER_NAMES, {0}};

// ---- Tensors

// One of q_proj, k_proj and v_proj, which a converter may have merged in that order.
static enum status find_attention_input(const struct model_config *config,
                                        const struct catalog *catalog, int index, int part,
                                        struct tensor *tensor, struct error *error) {
    const struct layer_config *layer = &config->layers[index];
    int q = 2 * layer->heads * layer->head_size, kv = layer->kv_heads * layer->head_size;
    char key[64];
    snprintf(key, sizeof key, "layers.%d.linear_attn.in_proj_qkv.weight", index);
    if (!catalog_find(catalog, key)) {
        snprintf(key, sizeof key, "layers.%d.self_attn.%c_proj.weight", index, "qkv"[part]);
        return catalog_named_tensor(catalog, key, part ? kv : q, config->width, tensor, error);
    }
    TRY(catalog_named_tensor(catalog, key, q + 2 * kv, config->width, tensor, error));
    *tensor = tensor_slice(tensor, part ? q + (part - 1) * kv : 0, part ? kv : q);
    return STATUS_OK;
}

static enum status find_tensor(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error) {
    const struct qwen3_5_config *own = qwen3_5_config(config);
    const struct {
        const char *name;
        int attention_part; // or NONE
        const int32_t *row_order;
    } cases[] = {
        {"self_attn.q_proj.weight", 0, own->query_rows},
        {"self_attn.gate_proj.weight", 0, own->gate_rows},
        {"self_attn.k_proj.weight", 1, NULL},
        {"self_attn.v_proj.weight", 2, NULL},
        {"linear_attn.in_proj_qkvz.weight", NONE, own->qkvz_rows},
        {"linear_attn.in_proj_ba.weight", NONE, own->ba_rows},
    };
    const char *rest = "";
    int layer = names_layer(config, key, &rest);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (strcmp(rest, cases[i].name) != 0)
            continue;
        int part = cases[i].attention_part;
        TRY(part == NONE ? catalog_named_tensor(catalog, key, rows, columns, tensor, error)
                         : find_attention_input(config, catalog, layer, part, tensor, error));
        tensor->rows = MIN(rows, tensor->rows);
        tensor->row_order = cases[i].row_order;
        return STATUS_OK;
    }
    return catalog_named_tensor(catalog, key, rows, columns, tensor, error);
}

// The MTP head, and the copies of the model's embeddings and output matrix that it may have.
static bool is_spare(const struct model_config *config, const char *key) {
    const char *number = name_after(key, "layers.");
    return number ? strtol(number, NULL, 10) >= config->layer_count
                  : strstr(key, ".nextn.") != NULL;
}

// ---- The family

void qwen3_5_read_towers(struct config_reader *reader, struct towers *towers) {
    static const struct qwen3_vision_defaults usual = {{248056, 248053, 248054}, {11, 10}, false};
    qwen3_read_vision(reader, towers, &usual);
}

const char *const qwen3_5_end_tokens[] = {"<|im_end|>", "<|endoftext|>", NULL};

// Qwen3.5's for thinking, which is on by default, and those of Qwen3-Next Instruct.
const struct published_sampling qwen3_5_sampling[] = {
    {248044, 248320, .temperature = 1, .top_k = 20, .top_p = 0.95, .repetition_penalty = 1},
    {151643, 152704, .temperature = 0.7, .top_k = 20, .top_p = 0.8, .repetition_penalty = 1},
    {0},
};

const struct family qwen3_5_family = {
    .title = "Qwen3.5",
    .types = types,
    .own_size = sizeof(struct qwen3_5_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .adjust_gguf = qwen3_5_adjust_gguf,
    .respell_for_mlx = respell_for_mlx,
    .mlx_adds_offset = is_offset_norm,
    .gguf_layer_names = gguf_layer_names,
    .key_safetensors = key_safetensors,
    .find_tensor = find_tensor,
    .is_spare = is_spare,
    .end_tokens = qwen3_5_end_tokens,
    .sampling = qwen3_5_sampling,
    .markers = QWEN3_MARKERS,
    .build = qwen3_5_build,
    .build_assistant = qwen3_5_build_mtp,
    .read_towers = qwen3_5_read_towers,
    .build_tower = qwen3_build_tower,
};

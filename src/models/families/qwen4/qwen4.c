// The config of the Qwen4 family, and where each format keeps its tensors.
#include "models/families/qwen4/qwen4.h"

#include "base/numbers.h"
#include "models/names.h"

#include <stdio.h>
#include <string.h>

enum { STREAM_LIMIT = 16, NGRAM_TAP_LIMIT = 16 };
enum { EXPERIMENTAL, MOE, DENSE };

static const struct model_type types[] = {
    [EXPERIMENTAL] = {"qwen4_exp", .gguf = "qwen4exp", .alias = "qwen4_exp_text"},
    [MOE] = {"qwen4_moe", .alias = "qwen4_moe_text"},
    [DENSE] = {"qwen4", .alias = "qwen4_text"},
    {0},
};

// Checks the sizes that both formats give. `budget` counts positions.
static enum status settle(struct config_reader *reader, int budget) {
    struct qwen4_config *own = reader->config->own;
    struct fields text = reader->text;
    if (own->block_size != 2 && own->block_size != 4)
        fields_refuse(text, STATUS_UNSUPPORTED,
                      "the indexer compresses %d positions into a block; Quern runs 2 and 4",
                      own->block_size);
    if (budget % own->block_size)
        fields_refuse(text, STATUS_FORMAT,
                      "the indexer's budget of %d positions is no multiple of its blocks of %d",
                      budget, own->block_size);
    if (own->index_size % 2 || own->index_size < reader->full_rope.rotary_size)
        fields_refuse(text, STATUS_FORMAT,
                      "the indexer's heads of %d must be even, and hold the %d that RoPE rotates",
                      own->index_size, reader->full_rope.rotary_size);
    own->chosen_blocks = budget / own->block_size;
    TRY(text.error->status);
    int width = reader->config->width;
    int32_t *rows = reader_alloc(reader, (size_t)own->streams * (size_t)width, sizeof *rows);
    for (int i = 0; rows && i < own->streams * width; i++)
        rows[i] = i % width;
    own->stream_rows = rows;
    return text.error->status;
}

// The list numbers the layers from `first`.
static void read_ngram_layers(struct config_reader *reader, const char *key, int first, int most) {
    struct qwen4_ngram_config *ngrams = &((struct qwen4_config *)reader->config->own)->ngrams;
    struct fields text = reader->text;
    int count = fields_length(text, key), layers = reader->config->layer_count;
    if (count > most) {
        fields_refuse(text, STATUS_UNSUPPORTED, "%s lists %d layers; Quern runs at most %d", key,
                      count, most);
        return;
    }
    for (int layer = 0; layer < layers; layer++) {
        bool listed = false;
        for (int i = 0; i < count; i++)
            listed |= fields_integer_at(text, key, i, REQUIRED, first, first + layers - 1) ==
                      first + layer;
        if (listed)
            ngrams->layers[ngrams->layer_count++] = layer;
    }
}

// ---- config.json

static void read_json_ngrams(struct config_reader *reader) {
    const struct model_config *config = reader->config;
    struct qwen4_ngram_config *ngrams = &((struct qwen4_config *)config->own)->ngrams;
    struct ngram_table *table = &ngrams->table;
    struct fields text = reader->text;
    read_ngram_layers(reader, "ple_layer_ids", 1, NGRAM_LAYER_LIMIT);
    if (!ngrams->layer_count)
        return;
    table->longest = fields_integer(text, "ngram_size", 3, 2, NGRAM_LIMIT);
    table->heads = fields_integer(text, "heads_per_ngram", 8, 1, NGRAM_HEAD_LIMIT);
    table->boundary =
        fields_integer_at(text, "eos_token_id", 0, REQUIRED, 0, config->vocabulary - 1);
    table->placeholder = fields_integer(reader->root, "image_token_id", 248056, 0, INT_MAX);
    int width = fields_integer(text, "ple_embed_dim", config->width, 1, WIDTH_LIMIT);
    if (width % ngram_table_heads(table))
        fields_refuse(text, STATUS_FORMAT, "ple_embed_dim is %d, which its %d heads do not divide",
                      width, ngram_table_heads(table));
    ngrams->row_size = width / ngram_table_heads(table);
    ngrams->taps = fields_integer(text, "ple_conv_kernel_size", 4, 1, NGRAM_TAP_LIMIT);
    ngrams->seed = fields_integer(text, "seed", 1234, 0, INT_MAX);
    ngrams->least_size = fields_integer(text, "ngram_vocab_size_base", 20000000, 2, 1 << 30);
}

static enum status read_json(struct config_reader *reader) {
    struct model_config *config = reader->config;
    struct qwen4_config *own = config->own;
    struct fields text = reader->text;
    bool dense = reader->type == &types[DENSE], stated = reader->type == &types[EXPERIMENTAL];
    struct qwen3_5_variant variant = {
        {248320, .width = 2048, .mlp_width = 12288, .layers = 40, .kv_heads = 2, QWEN3_5_DEFAULTS},
        .attention = "indexed_attention",
        .experts = dense ? 0 : 512,
        .experts_used = 10};
    TRY(qwen3_5_read_json(reader, &variant));
    config->normalise_expert_weights = !dense && fields_flag(text, "norm_topk_prob", true);
    const char *gate =
        fields_text(text, "output_gate_type", fields_text(text, "hidden_act", "silu"));
    own->shared.sigmoid_gate = !strcmp(gate, "sigmoid");
    if (!own->shared.sigmoid_gate && strcmp(gate, "silu") != 0)
        fields_refuse(text, STATUS_UNSUPPORTED,
                      "output_gate_type %.80s is not supported; Quern runs sigmoid and silu", gate);
    own->streams = fields_integer(text, "hc_count", 4, 2, STREAM_LIMIT);
    own->rank = fields_integer(text, "hc_lowrank", 320, 1, WIDTH_LIMIT);
    if (!dense)
        read_json_ngrams(reader);

    // qwen4_exp has no defaults for the indexer.
    int heads = dense ? 16 : 4;
    own->index_heads =
        fields_integer(text, "indexer_n_heads", stated ? REQUIRED : heads, 1, HEAD_LIMIT);
    own->index_size =
        fields_integer(text, "indexer_head_dim", stated ? REQUIRED : 256, 2, HEAD_SIZE_LIMIT);
    fields_integer(text, "indexer_kv_heads", 1, 1, 1);
    own->block_size =
        fields_integer(text, "indexer_compress_ratio", stated ? REQUIRED : 4, 1, CONTEXT_LIMIT);
    return settle(reader,
                  fields_integer(text, "indexer_budget", stated ? REQUIRED : 2048, 1, WIDTH_LIMIT));
}

static enum status key_safetensors(struct config_reader *reader, struct catalog *catalog,
                                   struct error *error) {
    TRY(qwen3_5_family.key_safetensors(reader, catalog, error));
    reader->config->has_mtp =
        decoder_gguf_has(reader, reader->config->layer_count, "fc_hidden.weight");
    // Norms scale by 1 + weight, after mlx-vlm too. mlx-lm adds the 1 as it converts, and its sign
    // is that it merges the two matrices that read the streams.
    reader->config->norm_offset =
        decoder_gguf_has(reader, 0, "attn_hyper_connection.block_inject_weight.weight");
    return STATUS_OK;
}

// ---- GGUF

// A list of `count` numbers that may need all 64 bits.
static void read_integers(struct fields fields, const char *key, int64_t *numbers, int count) {
    const json_object *list = json_member(fields.object, key);
    bool fits = json_object_is_type(list, json_type_array) &&
                json_object_array_length(list) == (size_t)count;
    for (int i = 0; fits && i < count; i++) {
        const json_object *number = json_object_array_get_idx(list, (size_t)i);
        fits = json_object_is_type(number, json_type_int);
        numbers[i] = json_object_get_int64(number);
    }
    if (!fits)
        fields_refuse(fields, STATUS_FORMAT, "%s must be a list of %d integers", key, count);
}

static void read_gguf_ngrams(struct config_reader *reader) {
    struct qwen4_ngram_config *ngrams = &((struct qwen4_config *)reader->config->own)->ngrams;
    struct ngram_table *table = &ngrams->table;
    struct fields fields = reader->text;
    read_ngram_layers(reader, "ple.layers", 0, 1);
    if (!ngrams->layer_count)
        return;
    table->longest = fields_integer(fields, "ple.ngram_size", REQUIRED, 2, NGRAM_LIMIT);
    table->heads = fields_integer(fields, "ple.heads_per_ngram", REQUIRED, 1, NGRAM_HEAD_LIMIT);
    table->boundary =
        fields_integer(fields, "ple.eos_token_id", REQUIRED, 0, reader->config->vocabulary - 1);
    table->placeholder = fields_integer(fields, "ple.image_token_id", 248056, 0, INT_MAX);
    int heads = ngram_table_heads(table);
    ngrams->row_size = fields_integer(fields, "embedding_length_per_layer_input", REQUIRED, 1,
                                      WIDTH_LIMIT / heads);
    ngrams->taps = fields_integer(fields, "ple.conv_kernel", REQUIRED, 1, NGRAM_TAP_LIMIT);
    int64_t *numbers = reader_alloc(reader, 2 * (size_t)heads, sizeof *numbers);
    if (!numbers)
        return;
    read_integers(fields, "ple.layer_multipliers", table->multipliers, table->longest);
    read_integers(fields, "ple.head_offsets", numbers, heads);
    read_integers(fields, "ple.head_vocab_sizes", numbers + heads, heads);
    table->offsets = numbers;
    table->sizes = numbers + heads;
}

// The converter lists 0 for every layer but the MTP head's if transformers has renamed their type
// to "indexed_attention". A file with nothing but zeros gets the size that all releases have.
static int read_block_size(struct config_reader *reader) {
    const char *key = "attention.compress_ratios";
    int size = 0;
    for (int i = 0; i < MAX(fields_length(reader->text, key), 1); i++) {
        int own = fields_integer_at(reader->text, key, i, REQUIRED, 0, CONTEXT_LIMIT);
        if (own && size && own != size)
            fields_refuse(reader->text, STATUS_UNSUPPORTED, "%s differs between layers", key);
        size = MAX(size, own);
    }
    return size ? size : 4;
}

static enum status read_gguf(struct config_reader *reader) {
    struct qwen4_config *own = reader->config->own;
    struct fields fields = reader->text;
    TRY(qwen3_5_family.read_gguf(reader));
    own->shared.sigmoid_gate = true; // the file does not say, and llama.cpp knows no other
    own->streams = fields_integer(fields, "hyper_connection.count", REQUIRED, 2, STREAM_LIMIT);
    own->rank = fields_integer(fields, "hyper_connection.low_rank", REQUIRED, 1, WIDTH_LIMIT);
    read_gguf_ngrams(reader);
    own->index_heads =
        fields_integer(fields, "attention.indexer.head_count", REQUIRED, 1, HEAD_LIMIT);
    own->index_size =
        fields_integer(fields, "attention.indexer.key_length", REQUIRED, 2, HEAD_SIZE_LIMIT);
    own->block_size = read_block_size(reader);
    return settle(reader,
                  fields_integer(fields, "attention.indexer.top_k", REQUIRED, 1, WIDTH_LIMIT));
}

static const struct renaming gguf_names[] = {
    {"output_hc_norm.", "hyper_connection_mixer.hc_norm."},
    {"output_hc_down.", "hyper_connection_mixer.input_mix_weight_down."},
    {"output_hc_up.", "hyper_connection_mixer.input_mix_weight_up."},
    {"per_layer_token_embd.", "ngram_embedding."},
    {0},
};

static const struct renaming gguf_layer_names[] = {
    QWEN3_5_GGUF_LAYER_NAMES,
    {"hc_attn_norm.", "attn_hyper_connection.hc_norm."},
    {"hc_attn_down.", "attn_hyper_connection.input_mix_weight_down."},
    {"hc_attn_down_inject.", "attn_hyper_connection.input_mix_weight_down."},
    {"hc_attn_up.", "attn_hyper_connection.input_mix_weight_up."},
    {"hc_attn_inject.", "attn_hyper_connection.block_inject_weight."},
    {"hc_ffn_norm.", "mlp_hyper_connection.hc_norm."},
    {"hc_ffn_down.", "mlp_hyper_connection.input_mix_weight_down."},
    {"hc_ffn_down_inject.", "mlp_hyper_connection.input_mix_weight_down."},
    {"hc_ffn_up.", "mlp_hyper_connection.input_mix_weight_up."},
    {"hc_ffn_inject.", "mlp_hyper_connection.block_inject_weight."},
    {"indexer.q_proj.", "self_attn.indexer.q_proj."},
    {"indexer.k_proj.", "self_attn.indexer.k_proj."},
    {"indexer.q_norm.", "self_attn.indexer.q_layernorm."},
    {"indexer.k_norm.", "self_attn.indexer.k_layernorm."},
    {"nextn.hc_head_norm.", "hyper_connection_mixer.hc_norm."},
    {"nextn.hc_head_down.", "hyper_connection_mixer.input_mix_weight_down."},
    {"nextn.hc_head_up.", "hyper_connection_mixer.input_mix_weight_up."},
    {"ple_key.", "ple.key_proj."},
    {"ple_value.", "ple.value_proj."},
    {"ple_norm_key.", "ple.norm_key."},
    {"ple_norm_query.", "ple.norm_query."},
    {"ple_norm_conv.", "ple.norm_conv."},
    {"ple_conv1d.", "ple.conv1d."},
    {0},
};

// ---- Tensors

// Two matrices of a module that some files keep as one.
struct matrix_pair {
    const char *module, *first, *second, *merged;
    int first_rows, second_rows;
};

// Sets `*found` if `rest` names one of the pair, and the file has them merged.
static enum status find_in_pair(const struct catalog *catalog, int layer, const char *rest,
                                struct matrix_pair pair, int columns, struct tensor *tensor,
                                bool *found, struct error *error) {
    const char *name = name_after(rest, pair.module);
    char key[128];
    snprintf(key, sizeof key, "layers.%d.%s%s", layer, pair.module, pair.second);
    bool second = name && !strcmp(name, pair.second);
    *found = name && (second || !strcmp(name, pair.first)) && !catalog_find(catalog, key);
    if (!*found)
        return STATUS_OK;
    snprintf(key, sizeof key, "layers.%d.%s%s", layer, pair.module, pair.merged);
    TRY(catalog_named_tensor(catalog, key, pair.first_rows + pair.second_rows, columns, tensor,
                             error));
    *tensor = second ? tensor_slice(tensor, pair.first_rows, pair.second_rows)
                     : tensor_slice(tensor, 0, pair.first_rows);
    return STATUS_OK;
}

static enum status find_tensor(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error) {
    const struct qwen4_config *own = qwen4_config(config);
    const char *down = "input_mix_weight_down.weight", *inject = "block_inject_weight.weight";
    const char *indexer = "self_attn.indexer.", *rest = "";
    const struct matrix_pair pairs[] = {
        {"attn_hyper_connection.", down, inject, down, own->rank, own->streams},
        {"mlp_hyper_connection.", down, inject, down, own->rank, own->streams},
        {indexer, "q_proj.weight", "k_proj.weight", "index_qk_proj.weight",
         own->index_heads * own->index_size, own->index_size},
    };
    int layer = names_layer(config, key, &rest);
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(pairs) && !found; i++)
        TRY(find_in_pair(catalog, layer, rest, pairs[i], columns, tensor, &found, error));
    if (!found)
        TRY(qwen3_5_family.find_tensor(config, catalog, key, rows, columns, tensor, error));
    if (name_after(rest, indexer)) { // RoPE rotates part of its heads, as it does attention's
        tensor->rotary_size = config->layers[layer].rope->rotary_size;
        tensor->interleaved_head = own->index_size;
        tensor->interleaved_columns = rows == 1;
    }
    return STATUS_OK;
}

// The shards of an FP8 table share one scale, which is none's companion.
static bool is_spare(const struct model_config *config, const char *key) {
    return qwen3_5_family.is_spare(config, key) || name_stem(key, ".ngram_embedding.weight_scale");
}

const struct family qwen4_family = {
    .title = "Qwen4",
    .types = types,
    .own_size = sizeof(struct qwen4_config),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = qwen4_write_gguf,
    .adjust_gguf = qwen4_adjust_gguf,
    .gguf_names = gguf_names,
    .gguf_layer_names = gguf_layer_names,
    .gguf_drops_mtp = true,
    .key_safetensors = key_safetensors,
    .find_tensor = find_tensor,
    .is_spare = is_spare,
    .end_tokens = qwen3_5_end_tokens,
    .sampling = qwen3_5_sampling,
    .markers = QWEN3_MARKERS,
    .build = qwen4_build,
    .build_assistant = qwen4_build_mtp,
    .read_towers = qwen3_5_read_towers,
    .build_tower = qwen3_build_tower,
};

// Writes the Qwen3.5 family as GGUF.
#include "models/families/qwen3_5/qwen3_5.h"

#include "base/numbers.h"
#include "models/names.h"

#include <string.h>

void qwen3_5_write_gguf(struct config_writer *writer, const char *architecture) {
    const struct model_config *config = writer->config;
    const struct qwen3_5_config *own = qwen3_5_config(config);
    writer_decoder(writer, architecture, 0);
    writer_scan(writer, own->value_heads, own->value_size, own->key_heads, own->key_size,
                own->taps);
    writer_refuse_if(writer, own->key_size != own->value_size,
                     "its linear attention, whose keys and values differ in size");
    if (config->experts)
        gguf_put_integer(writer->keys, ".expert_shared_feed_forward_length", own->shared_width);
    int interval = 1;
    for (int i = 0; i < writer->layer_count; i++) {
        writer->list[i] = config->layers[i].recurrent;
        interval += writer->list[i] && interval == i + 1;
    }
    gguf_put_list(writer->keys, ".attention.recurrent_layers", GGUF_BOOL, writer->list,
                  writer->layer_count);
    gguf_put_integer(writer->keys, ".full_attention_interval", interval); // for older readers
    // The sections of M-RoPE that all releases have. Text turns them all alike.
    if (!own->qkvz_rows)
        gguf_put_list(writer->keys, ".rope.dimension_sections", GGUF_I32,
                      (const int64_t[]){11, 11, 10, 0}, 4);
}

// transformers keeps the value heads of one key head together. GGUF has the first of every key
// head, then the second of each, and so on. Returns where each row goes, in a tensor that has
// `size` rows for each value head after `first` others.
static const int32_t *tile_rows(struct config_writer *writer, int first, int size, int groups) {
    int heads = qwen3_5_config(writer->config)->value_heads, each = heads / groups;
    int32_t *rows = writer_alloc(writer, (size_t)first + (size_t)heads * size, sizeof *rows);
    for (int i = 0; rows && i < first; i++)
        rows[i] = i;
    for (int head = 0; rows && head < heads; head++)
        for (int i = 0; i < size; i++)
            rows[first + head * size + i] = first + (head % each * groups + head / each) * size + i;
    return rows;
}

// `name` is within linear_attn.
static struct export_order tile_heads(struct config_writer *writer, const char *name) {
    const struct qwen3_5_config *own = qwen3_5_config(writer->config);
    int keys = 2 * own->key_heads * own->key_size;
    const struct {
        const char *name;
        int first, size;
    } by_rows[] = {{"in_proj_qkv.weight", keys, own->value_size},
                   {"conv1d.weight", keys, own->value_size},
                   {"in_proj_z.weight", 0, own->value_size},
                   {"in_proj_b.weight", 0, 1},
                   {"in_proj_a.weight", 0, 1},
                   {"dt_bias", 0, 1},
                   {"A_log", 0, 1}};
    struct export_order order = {0};
    for (size_t i = 0; i < COUNT_OF(by_rows); i++)
        if (!strcmp(name, by_rows[i].name)) {
            order.rows = tile_rows(writer, by_rows[i].first, by_rows[i].size, own->key_heads);
            order.row_count = by_rows[i].first + own->value_heads * by_rows[i].size;
        }
    if (!strcmp(name, "out_proj.weight")) { // the inverse is the same with the two counts exchanged
        order.column_runs = tile_rows(writer, 0, 1, own->value_heads / own->key_heads);
        order.column_run = own->value_size;
    }
    return order;
}

void qwen3_5_adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor) {
    const struct qwen3_5_config *own = qwen3_5_config(writer->config);
    const char *rest = "";
    int layer = names_layer(writer->config, key, &rest);
    const char *name = name_after(rest, "linear_attn.");
    if (!name || !writer->config->layers[layer].recurrent)
        return;
    tensor->form.plus_one = false;
    // These few rows decide what the state forgets.
    if (name_after(name, "in_proj_a.") || name_after(name, "in_proj_b"))
        tensor->form = FINE_FORM;
    bool is_fused = !strcmp(name, "in_proj_qkvz.weight") || !strcmp(name, "in_proj_ba.weight");
    if (own->qkvz_rows && is_fused) // under these names, the rows stay grouped by key head
        tensor->name = strstr(name, "qkvz") ? "ssm_in.weight" : "ssm_ba.weight";
    else if (is_fused)
        writer->status = FAIL(writer->error, STATUS_UNSUPPORTED,
                              "tensor %.200s is fused, and cannot be written as GGUF", key);
    else if (!own->qkvz_rows && own->value_heads != own->key_heads)
        tensor->form.order = tile_heads(writer, name);
}

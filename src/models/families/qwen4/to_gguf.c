// Writes the Qwen4 family as GGUF.
#include "models/families/qwen4/qwen4.h"

#include "models/names.h"

#include <string.h>

// The program has the constants of the hash, whether the folder stores them or they were derived.
static void write_ngrams(struct config_writer *writer, const struct ngram_table *table) {
    const struct qwen4_ngram_config *own = &qwen4_config(writer->config)->ngrams;
    struct gguf_keys *keys = writer->keys;
    int heads = ngram_table_heads(table);
    gguf_put_list(keys, ".ple.layers", GGUF_I32, &(int64_t){own->layers[0]}, 1);
    gguf_put_integer(keys, ".ple.ngram_size", table->longest);
    gguf_put_integer(keys, ".ple.heads_per_ngram", table->heads);
    gguf_put_integer(keys, ".ple.conv_kernel", own->taps);
    gguf_put_integer(keys, ".ple.eos_token_id", table->boundary);
    gguf_put_integer(keys, ".ple.image_token_id", table->placeholder);
    gguf_put_integer(keys, ".embedding_length_per_layer_input", own->row_size);
    gguf_put_list(keys, ".ple.layer_multipliers", GGUF_U64, table->multipliers, table->longest);
    gguf_put_list(keys, ".ple.head_offsets", GGUF_U64, table->offsets, heads);
    gguf_put_list(keys, ".ple.head_vocab_sizes", GGUF_U64, table->sizes, heads);
    writer_refuse_if(writer, table->shard_ends[table->shard_count - 1] > INT32_MAX,
                     "the size of its table of n-grams");
    if (writer->status == STATUS_OK)
        writer->status = export_add_joined(writer->plan, table->shards, table->shard_count,
                                           "per_layer_token_embd.weight", (struct export_form){0},
                                           writer->error);
}

// The indexer's q and k, which a folder has in one matrix.
static void add_indexer(struct config_writer *writer, int layer) {
    const struct model_config *config = writer->config;
    const struct qwen4_config *own = qwen4_config(config);
    struct arena *arena = &writer->plan->arena;
    for (const char *part = "qk"; *part && writer->status == STATUS_OK; part++) {
        const char *name = arena_format(arena, "blk.%d.indexer.%c_proj.weight", layer, *part);
        const char *key =
            arena_format(arena, "layers.%d.self_attn.indexer.%c_proj.weight", layer, *part);
        int rows = (*part == 'q' ? own->index_heads : 1) * own->index_size;
        struct tensor matrix;
        writer->status = key ? config->family->find_tensor(config, writer->plan->source, key, rows,
                                                           config->width, &matrix, writer->error)
                             : FAIL_MEMORY(writer->error);
        if (writer->status != STATUS_OK)
            return;
        usage_note(&writer->taken, matrix.name);
        matrix.interleaved_head = matrix.rotary_size = 0; // GGUF keeps the folder's order
        writer->status =
            export_add_joined(writer->plan, &matrix, 1, name, FINE_FORM, writer->error);
    }
}

void qwen4_write_gguf(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    const struct qwen4_config *own = qwen4_config(config);
    const struct catalog *source = writer->plan->source;
    struct gguf_keys *keys = writer->keys;
    writer_refuse_if(writer, !config->experts, "its lack of experts");
    writer_refuse_if(writer, !own->shared.sigmoid_gate, "its output_gate_type");
    writer_refuse_if(writer, own->ngrams.layer_count > 1, "its several tables of n-grams");
    writer_refuse_if(writer,
                     own->ngrams.layer_count && !config->layers[own->ngrams.layers[0]].recurrent,
                     "the n-grams in a layer of attention");
    qwen3_5_write_gguf(writer, config->family->types->gguf);
    gguf_put_integer(keys, ".hyper_connection.count", own->streams);
    gguf_put_integer(keys, ".hyper_connection.low_rank", own->rank);
    gguf_put_integer(keys, ".attention.indexer.head_count", own->index_heads);
    gguf_put_integer(keys, ".attention.indexer.key_length", own->index_size);
    gguf_put_integer(keys, ".attention.indexer.top_k", own->chosen_blocks * own->block_size);
    for (int i = 0; i < writer->layer_count; i++) {
        writer->list[i] = config->layers[i].recurrent ? 0 : own->block_size;
        if (writer->list[i])
            add_indexer(writer, i);
    }
    gguf_put_list(keys, ".attention.compress_ratios", GGUF_I32, writer->list, writer->layer_count);
    for (int i = 0; i < writer->program->lookup_count; i++)
        if (writer->program->lookups[i].ngrams)
            write_ngrams(writer, writer->program->lookups[i].ngrams);
    for (size_t i = 0; i < source->count; i++)
        if (strstr(source->entries[i].name, ".ple.ple_embedding."))
            usage_note(&writer->taken, source->entries[i].name);
}

void qwen4_adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor) {
    qwen3_5_adjust_gguf(writer, key, tensor);
    if (strstr(key, ".input_mix_weight_") || strstr(key, ".block_inject_weight."))
        tensor->form = FINE_FORM;
    // mlx-lm has merged the two matrices that read the streams.
    if (!writer->config->norm_offset &&
        name_stem(key, "_hyper_connection.input_mix_weight_down.weight"))
        tensor->name =
            strstr(key, ".attn_") ? "hc_attn_down_inject.weight" : "hc_ffn_down_inject.weight";
}

// `quern quantize` to GGUF: gives a checkpoint's tensors the names and the order of rows that
// llama.cpp expects. The family writes the metadata.
#include "models/models.h"

#include "base/numbers.h"
#include "models/family.h"
#include "models/names.h"
#include "models/stacks.h"

#include <string.h>

// Errors in the output matrix reach the logits directly, so it keeps more bits.
enum { OUTPUT_BITS = 6 };

static enum status name_stack(const struct stacking *stacking, int layer, const char *key,
                              enum expert_matrix matrix, const struct tensor *first,
                              const char **name, struct error *error) {
    struct arena *arena = &stacking->plan->arena;
    (void)first;
    if (!key)
        key = arena_format(arena, "layers.%d.experts.%s", layer, expert_matrix_name(matrix));
    return key ? names_to_gguf(checkpoint_config(stacking->checkpoint), key, arena, name, error)
               : FAIL_MEMORY(error);
}

// What holds for all families. `rest` is the key within its layer.
static struct export_form usual_form(const struct config_writer *writer, const struct entry *entry,
                                     int layer, const char *rest) {
    const struct model_config *config = writer->config;
    const char *key = entry->key;
    struct export_form form = {.plus_one = config->norm_offset == 1 && strstr(key, "norm"),
                               .negative_exp = name_stem(key, ".A_log")}; // see block_decay_rates
    if (config->family->gguf_interleaves_heads &&
        (name_after(rest, "self_attn.q_proj.") || name_after(rest, "self_attn.k_proj.")))
        form.order.interleaved_head = config->layers[layer].head_size;
    if (!strcmp(key, config->tied_output ? "embed_tokens.weight" : "lm_head.weight"))
        form.bits = MAX(OUTPUT_BITS, writer->plan->options->bits);
    const char *ending = name_after(rest, names_of_experts(config->family)->router);
    if (ending && !strcmp(ending, ".weight"))
        form.bits = 32;
    return form;
}

static enum status add_entry(struct config_writer *writer, struct entry entry,
                             struct error *error) {
    const struct model_config *config = writer->config;
    struct arena *arena = &writer->plan->arena;
    const char *rest = entry.key, *name;
    int layer = names_layer(config, entry.key, &rest);
    // An MTP head is spare to the model, but not to its drafter.
    bool is_mtp = layer >= config->layer_count && layer < writer->layer_count;
    if ((!is_mtp && names_spare_in_text(config, &entry)) || usage_has(&writer->taken, &entry))
        return STATUS_OK;
    if (!entry.rank)
        entry.shape[entry.rank++] = 1;
    struct gguf_form own = {usual_form(writer, &entry, layer, rest), NULL};
    if (config->family->adjust_gguf)
        config->family->adjust_gguf(writer, entry.key, &own);
    TRY(writer->status);
    if (own.name)
        name = arena_format(arena, "blk.%d.%s", layer, own.name);
    else
        TRY(names_to_gguf(config, entry.key, arena, &name, error));
    return export_add_to_gguf(writer->plan, &entry, name, own.form, error);
}

static enum status write_all(const struct checkpoint *checkpoint, struct config_writer *writer,
                             struct error *error) {
    const struct model_config *config = writer->config;
    const struct catalog *catalog = checkpoint_catalog(checkpoint);
    TRY(writer_start(writer));
    config->family->write_gguf(writer);
    if (writer->refusal)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "this %s model cannot be written as GGUF, because of %s; name a folder, to "
                    "write MLX's format",
                    config->name, writer->refusal);
    TRY(writer->status);
    struct stacking stacking = {checkpoint, writer->plan, &writer->taken, name_stack};
    TRY(stacks_add(&stacking, writer->layer_count, error));
    for (size_t i = 0; i < catalog->count && catalog->entries[i].key; i++)
        TRY(add_entry(writer, catalog->entries[i], error));
    return STATUS_OK;
}

enum status model_plan_gguf(const struct checkpoint *checkpoint, struct export_plan *plan,
                            struct error *error) {
    const struct model_config *config = checkpoint_config(checkpoint);
    if (!config->family->write_gguf || config->two_way || config->target_width)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "this %s model cannot be written as GGUF: Quern writes only models that "
                    "generate text on their own",
                    config->name);
    struct program program;
    struct config_writer writer = {config, &program, plan, &plan->keys, .error = error};
    // Building it checks every tensor's shape, and that none would be left out.
    enum status status = model_build(checkpoint, 0, &program, error);
    if (status == STATUS_OK)
        status = write_all(checkpoint, &writer, error);
    usage_free(&writer.taken);
    program_free(&program);
    return status;
}

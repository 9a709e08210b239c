// `quern quantize`: gives a checkpoint's tensors and config keys the names that mlx-lm expects.
#include "models/models.h"

#include "models/family.h"
#include "models/names.h"
#include "models/stacks.h"

#include <string.h>

// A wrong choice of expert is a large error, so routers keep more bits.
enum { ROUTER_BITS = 8 };

struct conversion {
    const struct checkpoint *checkpoint;
    const struct model_config *config;
    struct export_plan *plan;
    struct usage stacked; // the experts' tensors, which are added a layer at a time
};

// What stands before "model." and "lm_head.".
static const char *outer_prefix(const struct export_plan *plan) {
    return json_member(plan->config, "text_config") ? "language_model." : "";
}

static enum status name_stack(const struct stacking *stacking, int layer, const char *key,
                              enum expert_matrix matrix, const struct tensor *first,
                              const char **name, struct error *error) {
    const struct family *family = checkpoint_config(stacking->checkpoint)->family;
    struct arena *arena = &stacking->plan->arena;
    const char *outer = outer_prefix(stacking->plan), *own = strstr(first->name, "experts.");
    size_t stem = key ? name_stem(key, ".weight") : 0;
    if (key)
        *name = arena_format(arena, "%smodel.%.*s", outer, (int)(stem ? stem : strlen(key)), key);
    else if (family->mlx_keeps_names && own)
        *name = arena_format(arena, "%.*s%s", (int)(own - first->name), first->name,
                             family->mlx_expert_stacks[matrix]);
    else
        *name = arena_format(arena, "%smodel.layers.%d.%s.%s", outer, layer,
                             names_of_experts(family)->stacked, expert_matrix_name(matrix));
    return *name ? STATUS_OK : FAIL_MEMORY(error);
}

static bool is_router(const struct model_config *config, const char *key) {
    const char *rest = "";
    names_layer(config, key, &rest);
    const char *ending = name_after(rest, names_of_experts(config->family)->router);
    return (ending && !strcmp(ending, ".weight")) || !strcmp(rest, "mlp.shared_expert_gate.weight");
}

static enum status add_entry(struct conversion *conversion, const struct entry *entry,
                             struct error *error) {
    struct export_plan *plan = conversion->plan;
    const char *key = entry->key;
    if (!key) { // a tower's tensor, which MLX keeps without the prefix
        const char *bare = name_after(entry->name, "model.");
        const char *name = bare ? bare : entry->name, *visual = name_after(name, "visual.");
        name = visual ? arena_format(&plan->arena, "vision_tower.%s", visual) : name;
        return name ? export_add_copy(plan, entry, name, error) : FAIL_MEMORY(error);
    }
    const struct model_config *config = conversion->config;
    const char *rest = "";
    bool is_output = !strcmp(key, "lm_head.weight");
    // MLX has no place for an MTP head.
    int layer = names_layer(config, key, &rest);
    bool is_mtp = layer == config->layer_count ||
                  (layer < 0 && name_after(key, "layers.") && names_spare_in_text(config, entry));
    if (is_mtp || usage_has(&conversion->stacked, entry) || strstr(key, "rotary_emb.") ||
        (is_output && conversion->config->tied_output))
        return STATUS_OK;
    const char *name = config->family->mlx_keeps_names
                           ? entry->name
                           : arena_format(&plan->arena, "%s%s%s", outer_prefix(plan),
                                          is_output ? "" : "model.", key);
    if (config->family->mlx_name)
        name = config->family->mlx_name(config, entry, &plan->arena);
    if (config->norm_offset == 1 && config->family->mlx_adds_offset &&
        config->family->mlx_adds_offset(key))
        return export_add_plus_one(plan, entry, name, error);
    bool routes = is_router(conversion->config, key);
    if (routes && conversion->config->sigmoid_router) // mlx-lm reads such a router only as floats
        return export_add_copy(plan, entry, name, error);
    return export_add(plan, entry, name, routes ? ROUTER_BITS : 0, error);
}

// mlx-lm reads older spellings of some keys, and has other defaults than transformers.
static bool respell_config(json_object *root, const struct model_config *config) {
    json_object *text = json_member(root, "text_config") ? json_member(root, "text_config") : root;
    const struct family *family = config->family;
    return decoder_set_integer(root, "vocab_size", config->vocabulary) &&
           (!config->experts || decoder_set_integer(text, "num_experts", config->experts)) &&
           fields_set(root, "tie_word_embeddings", json_object_new_boolean(config->tied_output)) &&
           fields_set(text, "tie_word_embeddings", json_object_new_boolean(config->tied_output)) &&
           (family->respell_for_mlx ? family->respell_for_mlx : decoder_respell)(text, config);
}

static enum status convert(struct conversion *conversion, struct error *error) {
    const struct catalog *catalog = checkpoint_catalog(conversion->checkpoint);
    const struct model_config *config = conversion->config;
    struct export_plan *plan = conversion->plan;
    if (!respell_config(plan->config, config))
        return FAIL_MEMORY(error);
    struct stacking stacking = {conversion->checkpoint, plan, &conversion->stacked, name_stack};
    TRY(stacks_add(&stacking, config->layer_count, error));
    for (size_t i = 0; i < catalog->count; i++)
        TRY(add_entry(conversion, &catalog->entries[i], error));
    return STATUS_OK;
}

enum status model_plan_mlx(const struct checkpoint *checkpoint, struct export_plan *plan,
                           struct error *error) {
    struct conversion conversion = {checkpoint, checkpoint_config(checkpoint), .plan = plan};
    enum status status = convert(&conversion, error);
    usage_free(&conversion.stacked);
    return status;
}

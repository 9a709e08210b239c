#include "models/stacks.h"

#include "models/family.h"

static enum status add_experts(const struct stacking *stacking, int layer,
                               enum expert_matrix matrix, struct error *error) {
    const struct model_config *config = checkpoint_config(stacking->checkpoint);
    if (config->ungated_experts && matrix == EXPERT_MATRIX_UP)
        return STATUS_OK;
    struct tensor *experts =
        arena_alloc(&stacking->plan->arena, (size_t)config->experts, sizeof *experts);
    if (!experts)
        return FAIL_MEMORY(error);
    for (int i = 0; i < config->experts; i++) {
        TRY(checkpoint_expert(stacking->checkpoint, layer, i, matrix, &experts[i], error));
        usage_note(stacking->taken, experts[i].name);
    }
    const char *name;
    TRY(stacking->name(stacking, layer, NULL, matrix, experts, &name, error));
    return export_add_stack(stacking->plan, experts, config->experts, name, error);
}

static enum status add_stack(const struct stacking *stacking, int layer, struct stack_shape shape,
                             struct error *error) {
    struct export_plan *plan = stacking->plan;
    const char *name, *key = arena_format(&plan->arena, "layers.%d.%s", layer, shape.key);
    struct tensor whole, *parts = arena_alloc(&plan->arena, (size_t)shape.count, sizeof *parts);
    if (!key || !parts)
        return FAIL_MEMORY(error);
    TRY(checkpoint_tensor(stacking->checkpoint, key, shape.count * shape.rows, shape.columns,
                          &whole, error));
    usage_note(stacking->taken, whole.name);
    for (int i = 0; i < shape.count; i++)
        parts[i] = tensor_slice(&whole, i * shape.rows, shape.rows);
    TRY(stacking->name(stacking, layer, key, EXPERT_MATRIX_GATE, parts, &name, error));
    return name_stem(key, ".weight") ? export_add_stack(plan, parts, shape.count, name, error)
                                     : export_add_vectors(plan, parts, shape.count, name, error);
}

enum status stacks_add(const struct stacking *stacking, int layers, struct error *error) {
    const struct model_config *config = checkpoint_config(stacking->checkpoint);
    for (int layer = 0; layer < layers; layer++)
        for (int matrix = 0; config->layers[layer].has_experts && matrix <= EXPERT_MATRIX_DOWN;
             matrix++)
            TRY(add_experts(stacking, layer, matrix, error));
    struct stack_shape shapes[STACK_LIMIT];
    int stacks = config->family->list_stacks ? config->family->list_stacks(config, shapes) : 0;
    for (int i = 0; i < layers * stacks; i++)
        TRY(add_stack(stacking, i / stacks, shapes[i % stacks], error));
    return buffer_check(&stacking->taken->names, error);
}

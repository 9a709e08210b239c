// Gathers the tensors that MLX and GGUF keep as stacks, for `quern quantize`.
#ifndef QUERN_MODELS_STACKS_H
#define QUERN_MODELS_STACKS_H

#include "formats/export.h"
#include "models/checkpoint.h"

struct stacking {
    const struct checkpoint *checkpoint;
    struct export_plan *plan;
    struct usage *taken; // gets the source's tensors that have gone into stacks
    // The name of a stack in the new file. For experts, `key` is NULL.
    enum status (*name)(const struct stacking *stacking, int layer, const char *key,
                        enum expert_matrix matrix, const struct tensor *first, const char **name,
                        struct error *error);
};

// Adds the experts of the first `layers` layers to the plan, and the family's other stacks.
enum status stacks_add(const struct stacking *stacking, int layers, struct error *error);

#endif

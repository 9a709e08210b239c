// All that is particular to one family of models. A file in families/ fills in this struct, and
// one line in registry.c names it. Members that a family does not need stay zero.
#ifndef QUERN_MODELS_FAMILY_H
#define QUERN_MODELS_FAMILY_H

#include "models/blocks.h"
#include "models/config/decoder.h"
#include "models/config/task.h"
#include "models/config/writer.h"
#include "program/assistant.h"
#include "program/tower.h"

// One kind of model within a family. Any name but the first may be NULL.
struct model_type {
    const char *name;  // config.json's model_type, and what users are shown
    const char *gguf;  // GGUF's general.architecture
    const char *alias; // another model_type for the same
    bool text_only;    // though others in its family have towers
};

// A GGUF key that some converter spells differently.
struct gguf_spelling {
    const char *stored, *key;
    double usual; // what a file without the key gets
};

struct gguf_setting {
    const char *key;
    double value;
};

// A correction for published files: one that has all of `marks` and none of `unless` gets
// `setting`.
struct gguf_repair {
    struct gguf_setting setting;
    struct gguf_setting marks[4];
    const char *unless[3];
    int revision; // see model_config; 0 if the file computed the same KV before, or did not open
};

// The sampling that a publisher recommends, for files that state none. One architecture may serve
// several publishers, so a release is recognised by its vocabulary size.
struct published_sampling {
    int least_vocabulary, most_vocabulary;
    double temperature;
    int top_k;
    double top_p, repetition_penalty;
    int most_width; // 0 for any
    double min_p;
};

// Modules within a layer of a mixture of experts.
struct expert_names {
    const char *router;
    const char *separate;    // SEPARATE.N.MATRIX.weight is a matrix of expert N; or NULL
    const char *matrices[3]; // gate, up and down in those names
    const char *stacked;     // in MLX, STACKED.gate_proj.weight holds the gates of all experts
};

// `count` matrices in one tensor of a layer.
struct stack_shape {
    const char *key;
    int count, rows, columns;
};

enum { STACK_LIMIT = 3 };

// The image and audio encoders of a checkpoint. A fault in one does not stop the text model: it is
// kept, and reported when that tower is needed.
struct towers {
    struct catalog catalog; // owns only files that are not the text model's, such as an mmproj
    struct error faults[MEDIUM_COUNT];
};

// Lists end with {0} or NULL.
struct family {
    const char *title; // for messages
    const struct model_type *types;

    // ---- Config. Both readers fill in `reader->config`, mostly with the helpers in decoder.h.
    size_t own_size; // of the private config, which starts zeroed
    enum status (*read_json)(struct config_reader *reader);
    enum status (*read_gguf)(struct config_reader *reader);
    // For a GGUF architecture that several families share: whether this file is ours.
    bool (*claims_gguf)(const struct gguf *gguf);
    const struct gguf_spelling *gguf_spellings;
    const struct gguf_repair *gguf_repairs;
    // For `quern quantize`: adds the keys that mlx-lm needs to the text model's part of
    // config.json. NULL does what decoder_respell does. False when memory runs out.
    bool (*respell_for_mlx)(json_object *text, const struct model_config *config);
    // And the tensors, other than the experts' matrices, that MLX and GGUF make in each layer from
    // those that transformers has. `find_tensor` gives them. Returns how many, at most STACK_LIMIT.
    int (*list_stacks)(const struct model_config *config, struct stack_shape *shapes);
    bool mlx_keeps_names;             // MLX names a tensor as the source does, and not by its key
    const char *mlx_expert_stacks[3]; // then what stands there for "experts.N.MATRIX"
    // NULL, or makes exceptions to that. It returns NULL when memory runs out.
    const char *(*mlx_name)(const struct model_config *config, const struct entry *entry,
                            struct arena *arena);
    // Also for that: whether mlx-lm adds the config's `norm_offset` to this tensor as it converts.
    bool (*mlx_adds_offset)(const char *key);
    // For `quern quantize` to GGUF: the metadata. NULL refuses the family. The tensors get the
    // names below, read backwards.
    void (*write_gguf)(struct config_writer *writer);
    // NULL, or changes what GGUF makes of the tensor with this key.
    void (*adjust_gguf)(struct config_writer *writer, const char *key, struct gguf_form *tensor);

    // ---- Tensors. Their keys are transformers' names without the text model's prefix.
    // Gives each tensor of safetensors its key. NULL for a decoder's usual names.
    catalog_namer *name_tensor;
    // From GGUF's names, outside the layers and after "blk.N.". Tried before those in names.c.
    const struct renaming *gguf_names, *gguf_layer_names;
    // llama.cpp's converter reorders the rows of q and k, for RoPE on adjacent elements.
    bool gguf_interleaves_heads;
    bool gguf_drops_mtp;                // write_gguf cannot write its MTP head
    const char *const *outer_tensors;   // shell patterns: like lm_head, these have no prefix
    bool transposes_experts;            // a stack of floats may be [experts][columns][rows]
    const struct expert_names *experts; // NULL for the usual ones, in names.c
    // Replaces names_key_safetensors, for a folder whose tensors need other keys than their names,
    // or settle part of the config.
    enum status (*key_safetensors)(struct config_reader *reader, struct catalog *catalog,
                                   struct error *error);
    // Replaces catalog_named_tensor, such as to cut a matrix out of a fused one.
    enum status (*find_tensor)(const struct model_config *config, const struct catalog *catalog,
                               const char *key, int rows, int columns, struct tensor *tensor,
                               struct error *error);
    // Whether the forward pass may leave this tensor unused. For one in GGUF that has no key, `key`
    // is the stored name.
    bool (*is_spare)(const struct model_config *config, const char *key);

    // ---- Generation
    // A GGUF file names one end token, but the model was trained to stop at any of these.
    const char *const *end_tokens;
    const struct published_sampling *sampling; // the first match counts

    struct medium_marker markers[MEDIUM_COUNT]; // for the media that it may have towers for

    // ---- Embedding and reranking
    bool embeds; // `build` can end in the last states, for a network's `embedding`
    const struct judging *judging; // for a decoder that has rerankers
    // Appends an encoder's own classifier to the head.
    void (*build_classifier)(struct network *net);

    // ---- Forward passes
    void (*build)(struct network *net);
    // For a model whose config has a `target_width`, or `uses_mtp`.
    void (*build_assistant)(struct network *net, const struct program *target,
                            struct assistant *assistant);
    // Fills in `towers` and the config's `media`, once the text model has been read.
    void (*read_towers)(struct config_reader *reader, struct towers *towers);
    // Builds the tower for `net->medium`.
    void (*build_tower)(struct network *net, struct tower *tower);
};

// Both set the reader's `type`, and its config's family, name and private config.
enum status registry_find_json(struct config_reader *reader);
enum status registry_find_gguf(struct config_reader *reader);

#endif

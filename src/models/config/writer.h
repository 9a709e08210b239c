// A config while it is being written as GGUF's metadata. llama.cpp fixes much of each architecture
// in its code, so a family refuses the variants that no key can state.
#ifndef QUERN_MODELS_CONFIG_WRITER_H
#define QUERN_MODELS_CONFIG_WRITER_H

#include "formats/export.h"
#include "formats/usage.h"
#include "models/config.h"

struct program;

enum { GGUF_GATING_SIGMOID = 2 }; // in expert_gating_func

struct config_writer {
    // ---- Set by the caller; the rest starts zeroed
    const struct model_config *config;
    const struct program *program; // the model's
    struct export_plan *plan;
    struct gguf_keys *keys; // the plan's
    struct error *error;

    enum status status;  // of the first failure, so that a family need not check
    const char *refusal; // the first, such as "its sliding window"
    struct usage taken;  // the source's tensors that are in the plan already, or are not to be
    int layer_count;     // with that of an MTP head
    // For each layer, as the file is to state them. A family may change them before writer_decoder.
    int64_t *kv_heads, *mlp_widths;
    int64_t *list; // room for one more number a layer
};

// What a tensor of the source becomes.
struct gguf_form {
    struct export_form form;
    const char *name; // NULL, or what follows "blk.N." in place of the name that its key has
};

// For a small matrix on which much depends, such as a gate's.
#define FINE_FORM ((struct export_form){.bits = 8, .keeps_width = true})

// What an architecture may have.
enum {
    WRITES_QKV_BIAS = 1 << 0,
    WRITES_OTHER_BIASES = 1 << 1,
    WRITES_WINDOW = 1 << 2, // the family sees to which layers have it
    WRITES_GELU = 1 << 3,   // in place of SiLU
    WRITES_SQUARED_RELU = 1 << 4,
    WRITES_DENSE_LAYERS = 1 << 5,          // among those with experts; the family sees to which
    WRITES_EXPERT_NORM = 1 << 6,           // a key says whether the experts' weights are normalised
    WRITES_OWN_HEAD_SIZES = 1 << 7,        // the family writes the lengths of keys and values
    WRITES_ROPE_DIVISORS = 1 << 8,         // the tensor rope_freqs, where a scaling needs it
    WRITES_ROPE_ONLY_AS_DIVISORS = 1 << 9, // that tensor always
    WRITES_YARN_RAMP = 1 << 10,
    // The family's own keys leave YaRN's cosines and sines unscaled.
    WRITES_UNSCALED_YARN = 1 << 11,
};

enum status writer_start(struct config_writer *writer);

// The keys that decoders share: sizes, experts, the RoPE of the full layers, and sampling.
void writer_decoder(struct config_writer *writer, const char *architecture, unsigned features);
// The same for the plain decoder, which may have any biases, and one window for all its layers.
void writer_plain_decoder(struct config_writer *writer, const char *architecture,
                          unsigned features);
void writer_refuse_if(struct config_writer *writer, bool condition, const char *reason);

// A flag for each layer that says whether it slides. Some must.
void writer_window_pattern(struct config_writer *writer);
// The RoPE of the sliding layers, where they have their own.
void writer_sliding_rope(struct config_writer *writer);
// For a sigmoid router, and experts in all layers but the first few.
void writer_late_experts(struct config_writer *writer);
// The sizes of Mamba-2 or of Gated DeltaNet.
void writer_scan(struct config_writer *writer, int heads, int head_size, int groups, int state_size,
                 int taps);

// Zeroed memory that lasts as long as the plan. NULL, with the failure kept, if there is none.
void *writer_alloc(struct config_writer *writer, size_t count, size_t size);
// Adds a vector that the source lacks. It must last as long as the plan.
void writer_add_floats(struct config_writer *writer, const char *name, const float *values,
                       int count);

#endif

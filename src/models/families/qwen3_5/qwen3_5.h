// Qwen3.5, whose architecture Qwen3.6 and Qwen3.8 keep, and its forerunner Qwen3-Next. Three layers
// in four are Gated DeltaNet, a recurrent linear attention; the rest are gated attention. The
// mixtures of experts also have a shared expert. The image tower is Qwen3-VL's, without DeepStack.
//
//   qwen3_5.c  the config, and where each format keeps the tensors
//   text.c     the forward pass, and that of the MTP head, which drafts for it
//   to_gguf.c  what `quern quantize` needs to write it as GGUF
#ifndef QUERN_MODELS_FAMILIES_QWEN3_5_H
#define QUERN_MODELS_FAMILIES_QWEN3_5_H

#include "models/families/qwen3/vision.h"

struct qwen3_5_config {
    // Of Gated DeltaNet. Several value heads share a key head's q and k.
    int key_heads, value_heads, key_size, value_size, taps;
    bool tiled_heads;  // as in `struct op_scan`; llama.cpp's converter reorders the value heads
    bool sigmoid_gate; // on its output, in place of SiLU
    int shared_width;  // of the shared expert

    // Values of `row_order` in `struct tensor`. q_proj holds each head's query and then its gate.
    const int32_t *query_rows, *gate_rows;
    // Qwen3-Next keeps q, k, v and z, and b and a, by key head. NULL in the others.
    const int32_t *qkvz_rows, *ba_rows;
};

static inline const struct qwen3_5_config *qwen3_5_config(const struct model_config *config) {
    return config->own;
}

// ---- What Qwen4 shares. Its private config starts with the one above.

extern const struct family qwen3_5_family;
extern const char *const qwen3_5_end_tokens[];
extern const struct published_sampling qwen3_5_sampling[];

// How the types of model differ in config.json.
struct qwen3_5_variant {
    struct decoder_defaults defaults;
    const char *attention;     // in layer_types, it means the same as "full_attention"
    int experts, experts_used; // by default; 0 in a dense model
};

#define QWEN3_5_DEFAULTS                                                                           \
    .heads = 16, .head_size = 256, .context = 32768, .end_token = -1, .norm_epsilon = 1e-6

enum status qwen3_5_read_json(struct config_reader *reader, const struct qwen3_5_variant *variant);

// Converters of different ages keep the inputs of linear attention apart or merged.
// clang-format off
#define QWEN3_5_GGUF_LAYER_NAMES \
    {"post_attention_norm.weight", "post_attention_layernorm.weight"}, \
    {"attn_qkv.weight", "linear_attn.in_proj_qkv.weight"}, \
    {"attn_gate.weight", "linear_attn.in_proj_z.weight"}, \
    {"attn_qkv_gate.weight", "linear_attn.in_proj_qkvz.weight"}, \
    {"ssm_in.weight", "linear_attn.in_proj_qkvz.weight"}, \
    {"ssm_beta.weight", "linear_attn.in_proj_b.weight"}, \
    {"ssm_alpha.weight", "linear_attn.in_proj_a.weight"}, \
    {"ssm_beta_alpha.weight", "linear_attn.in_proj_ba.weight"}, \
    {"ssm_ba.weight", "linear_attn.in_proj_ba.weight"}, \
    {"ssm_conv1d.weight", "linear_attn.conv1d.weight"}, \
    {"ssm_dt.bias", "linear_attn.dt_bias"}, \
    {"ssm_a", "linear_attn.A_log"}, \
    {"ssm_norm.weight", "linear_attn.norm.weight"}, \
    {"ssm_out.weight", "linear_attn.out_proj.weight"}, \
    {"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"}, \
    {"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"}, \
    {"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"}, \
    {"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight"}, \
    {"nextn.eh_proj.weight", "fc.weight"}, \
    {"nextn.enorm.weight", "pre_fc_norm_embedding.weight"}, \
    {"nextn.hnorm.weight", "pre_fc_norm_hidden.weight"}, \
    {"nextn.shared_head_norm.weight", "norm.weight"}
// clang-format on

void qwen3_5_write_gguf(struct config_writer *writer, const char *architecture);
void qwen3_5_adjust_gguf(struct config_writer *writer, const char *key, struct gguf_form *tensor);

// These take the normalised stream `h`, and add `addend` to their results.
int qwen3_5_delta_net(struct network *net, int h, int addend);
int qwen3_5_feed_forward(struct network *net, int h, int addend);

// Enters the MTP head's layer, which must then declare the target's last `caches` as its own.
// Returns the table of embeddings.
struct tensor qwen3_5_start_mtp(struct network *net, const struct program *target, int caches);
// The next step of a draft reads `state`, and the output matrix multiplies `y`.
void qwen3_5_end_mtp(struct network *net, int state, int y, struct assistant *assistant);

void qwen3_5_read_towers(struct config_reader *reader, struct towers *towers);
void qwen3_5_build(struct network *net);
void qwen3_5_build_mtp(struct network *net, const struct program *target,
                       struct assistant *assistant);

#endif

#include "models/config/writer.h"

#include "base/numbers.h"
#include "models/config/rope.h"
#include "models/family.h"

#include <math.h>

void writer_refuse_if(struct config_writer *writer, bool condition, const char *reason) {
    if (condition && !writer->refusal)
        writer->refusal = reason;
}

void *writer_alloc(struct config_writer *writer, size_t count, size_t size) {
    void *memory = arena_alloc(&writer->plan->arena, count, size);
    if (!memory)
        writer->status = FAIL_MEMORY(writer->error);
    return memory;
}

void writer_add_floats(struct config_writer *writer, const char *name, const float *values,
                       int count) {
    if (writer->status == STATUS_OK)
        writer->status = export_add_floats(writer->plan, values, count, name, writer->error);
}

enum status writer_start(struct config_writer *writer) {
    const struct model_config *config = writer->config;
    int count = writer->layer_count =
        config->layer_count + (config->has_mtp && !config->family->gguf_drops_mtp);
    if (!(writer->list = writer_alloc(writer, 3 * (size_t)count, sizeof *writer->list)))
        return writer->status;
    writer->kv_heads = writer->list + count;
    writer->mlp_widths = writer->kv_heads + count;
    // A layer that has no MLP still states a width.
    int usual = config->layers[0].mlp_width ? config->layers[0].mlp_width : config->expert_width;
    for (int i = 0; i < count; i++) {
        writer->kv_heads[i] = config->layers[i].kv_heads;
        writer->mlp_widths[i] = config->layers[i].mlp_width ? config->layers[i].mlp_width : usual;
    }
    return STATUS_OK;
}

// ---- RoPE

// What each plain frequency is divided by.
static void add_divisors(struct config_writer *writer, const struct layer_config *layer) {
    const float unrotated = 1e30f;
    struct rope_recipe recipe = rope_plain(layer->rope->recipe->theta);
    const struct rope_config *plain = rope_build(&recipe, layer->head_size, &writer->plan->arena);
    float *divisors = plain ? writer_alloc(writer, (size_t)plain->pairs, sizeof *divisors) : NULL;
    if (!divisors) {
        writer->status = FAIL_MEMORY(writer->error);
        return;
    }
    for (int i = 0; i < plain->pairs; i++)
        divisors[i] = i < layer->rope->pairs ? plain->frequencies[i] / layer->rope->frequencies[i]
                                             : unrotated;
    writer_add_floats(writer, "rope_freqs.weight", divisors, plain->pairs);
}

// These return the multiplier on the cosines and sines that the file implies.

static double write_yarn(struct config_writer *writer, const struct rope_recipe *rope,
                         unsigned features) {
    struct gguf_keys *keys = writer->keys;
    gguf_put_text(keys, ".rope.scaling.type", "yarn");
    gguf_put_float(keys, ".rope.scaling.factor", rope->factor);
    if (features & WRITES_YARN_RAMP) {
        gguf_put_float(keys, ".rope.scaling.yarn_beta_fast", rope->fast);
        gguf_put_float(keys, ".rope.scaling.yarn_beta_slow", rope->slow);
        gguf_put_flag(keys, ".rope.scaling.yarn_truncate", rope->truncate);
    } else {
        writer_refuse_if(writer, rope->fast != 32 || rope->slow != 1 || !rope->truncate,
                         "the ramp of its YaRN");
    }
    return features & WRITES_UNSCALED_YARN ? 1 : rope_yarn_magnitude(rope->factor, 1);
}

static double write_scaling(struct config_writer *writer, const struct layer_config *layer,
                            unsigned features) {
    const struct rope_recipe *rope = layer->rope->recipe;
    bool needs_divisors = rope->scaling == ROPE_LLAMA3 || rope->proportion < 1;
    if (needs_divisors || features & WRITES_ROPE_ONLY_AS_DIVISORS) {
        writer_refuse_if(writer,
                         !(features & (WRITES_ROPE_DIVISORS | WRITES_ROPE_ONLY_AS_DIVISORS)),
                         "its kind of RoPE");
        add_divisors(writer, layer);
    } else if (rope->scaling == ROPE_YARN) {
        return write_yarn(writer, rope, features);
    } else if (rope->scaling == ROPE_LONG) {
        writer_add_floats(writer, "rope_factors_long.weight", rope->long_divisors,
                          layer->rope->pairs);
        writer_add_floats(writer, "rope_factors_short.weight", rope->divisors, layer->rope->pairs);
        gguf_put_float(writer->keys, ".rope.scaling.attn_factor", rope->magnitude);
        return rope->magnitude;
    } else if (rope->factor != 1) {
        gguf_put_text(writer->keys, ".rope.scaling.type", "linear");
        gguf_put_float(writer->keys, ".rope.scaling.factor", rope->factor);
    }
    return 1;
}

static void write_rope(struct config_writer *writer, const struct layer_config *layer,
                       unsigned features) {
    const struct rope_recipe *rope = layer->rope->recipe;
    int rotary_size = layer->rope->rotary_size;
    gguf_put_integer(writer->keys, ".rope.dimension_count",
                     rotary_size ? rotary_size : layer->head_size);
    gguf_put_float(writer->keys, ".rope.freq_base", rope->theta);
    if (rope->scaling == ROPE_YARN || rope->scaling == ROPE_LONG || rope->query_growth != 0)
        gguf_put_integer(writer->keys, ".rope.scaling.original_context_length",
                         rope->original_context);
    writer_refuse_if(writer, fabs(rope->magnitude - write_scaling(writer, layer, features)) > 1e-6,
                     "the attention factor of its RoPE");
}

void writer_sliding_rope(struct config_writer *writer) {
    const struct layer_config *layer = writer->config->layers, *end = layer + writer->layer_count;
    while (layer < end && !layer->window)
        layer++;
    if (layer == end)
        return;
    const struct rope_recipe *rope = layer->rope->recipe;
    writer_refuse_if(writer, rope->scaling || rope->factor != 1 || rope->proportion < 1,
                     "the scaled RoPE of its sliding layers");
    gguf_put_float(writer->keys, ".rope.freq_base_swa", rope->theta);
}

// ---- Decoders

static void write_sampling(struct gguf_keys *keys, const struct generation_config *generation) {
    gguf_put_float(keys, "general.sampling.temp", generation->temperature);
    gguf_put_float(keys, "general.sampling.top_p", generation->top_p);
    gguf_put_float(keys, "general.sampling.min_p", generation->min_p);
    gguf_put_float(keys, "general.sampling.penalty_repeat", generation->repetition_penalty);
    gguf_put_signed(keys, "general.sampling.top_k", generation->top_k);
}

// One number if all layers agree, and otherwise a list.
static void write_by_layer(struct config_writer *writer, const char *key, const int64_t *numbers) {
    int same = 1;
    while (same < writer->layer_count && numbers[same] == numbers[0])
        same++;
    if (same == writer->layer_count)
        gguf_put_integer(writer->keys, key, (int)numbers[0]);
    else
        gguf_put_list(writer->keys, key, GGUF_I32, numbers, writer->layer_count);
}

static void write_experts(struct config_writer *writer, unsigned features) {
    const struct model_config *config = writer->config;
    int layers = 0;
    for (int i = 0; i < writer->layer_count; i++)
        layers += config->layers[i].has_experts;
    if (!layers)
        return;
    writer_refuse_if(writer, layers < writer->layer_count && !(features & WRITES_DENSE_LAYERS),
                     "its dense layers among those with experts");
    gguf_put_integer(writer->keys, ".expert_count", config->experts);
    gguf_put_integer(writer->keys, ".expert_used_count", config->experts_used);
    gguf_put_integer(writer->keys, ".expert_feed_forward_length", config->expert_width);
    if (features & WRITES_EXPERT_NORM)
        gguf_put_flag(writer->keys, ".expert_weights_norm", config->normalise_expert_weights);
    else
        writer_refuse_if(writer, !config->normalise_expert_weights,
                         "its experts' weights, which are not normalised");
}

void writer_decoder(struct config_writer *writer, const char *architecture, unsigned features) {
    const struct model_config *config = writer->config;
    const struct layer_config *first = &config->layers[0], *full = first;
    struct gguf_keys *keys = writer->keys;
    int window = 0;
    for (const struct layer_config *layer = first; layer < first + config->layer_count; layer++) {
        full = layer->window ? full : layer;
        window = MAX(window, layer->window);
    }
    enum activation_name activation = features & WRITES_GELU ? ACTIVATION_NAME_GELU_TANH
                                      : features & WRITES_SQUARED_RELU
                                          ? ACTIVATION_NAME_SQUARED_RELU
                                          : ACTIVATION_NAME_SILU;
    writer_refuse_if(writer, config->activation != activation, "its activation");
    writer_refuse_if(writer, window && !(features & WRITES_WINDOW), "its sliding window");
    writer_refuse_if(
        writer,
        (config->qkv_bias && !(features & WRITES_QKV_BIAS)) ||
            ((config->output_bias || config->mlp_bias) && !(features & WRITES_OTHER_BIASES)),
        "its biases");

    gguf_put_text(keys, "general.architecture", keys->architecture = architecture);
    gguf_put_text(keys, "general.type", "model");
    write_sampling(keys, &config->generation);
    gguf_put_integer(keys, ".vocab_size", config->vocabulary);
    gguf_put_integer(keys, ".context_length", config->context);
    gguf_put_integer(keys, ".block_count", writer->layer_count);
    if (writer->layer_count > config->layer_count)
        gguf_put_integer(keys, ".nextn_predict_layers", 1);
    gguf_put_integer(keys, ".embedding_length", config->width);
    write_by_layer(writer, ".feed_forward_length", writer->mlp_widths);
    gguf_put_integer(keys, ".attention.head_count", first->heads);
    write_by_layer(writer, ".attention.head_count_kv", writer->kv_heads);
    if (!(features & WRITES_OWN_HEAD_SIZES)) {
        gguf_put_integer(keys, ".attention.key_length", full->head_size);
        gguf_put_integer(keys, ".attention.value_length", full->head_size);
    }
    gguf_put_float(keys, ".attention.layer_norm_rms_epsilon", config->norm_epsilon);
    if (features & WRITES_WINDOW) // even 0, or a reader might supply a published model's
        gguf_put_integer(keys, ".attention.sliding_window", window);
    if (config->logit_cap != 0)
        gguf_put_float(keys, ".final_logit_softcapping", config->logit_cap);
    write_experts(writer, features);
    write_rope(writer, full, features);
}

void writer_plain_decoder(struct config_writer *writer, const char *architecture,
                          unsigned features) {
    const struct model_config *config = writer->config;
    writer_decoder(writer, architecture,
                   features | WRITES_QKV_BIAS | WRITES_OTHER_BIASES | WRITES_ROPE_DIVISORS |
                       WRITES_WINDOW);
    for (int i = 0; i < config->layer_count; i++)
        writer_refuse_if(writer, config->layers[i].window != config->layers[0].window,
                         "its sliding window in only some layers");
}

// ---- Keys that several families have

void writer_window_pattern(struct config_writer *writer) {
    int sliding = 0;
    for (int i = 0; i < writer->layer_count; i++)
        sliding += (int)(writer->list[i] = writer->config->layers[i].window != 0);
    writer_refuse_if(writer, !sliding, "its lack of sliding layers");
    gguf_put_list(writer->keys, ".attention.sliding_window_pattern", GGUF_BOOL, writer->list,
                  writer->layer_count);
}

void writer_late_experts(struct config_writer *writer) {
    const struct layer_config *layers = writer->config->layers;
    int dense = 0;
    while (dense < writer->layer_count && !layers[dense].has_experts)
        dense++;
    writer_refuse_if(writer, dense == writer->layer_count, "its lack of experts");
    for (int i = dense; i < writer->layer_count; i++)
        writer_refuse_if(writer, !layers[i].has_experts,
                         "its dense layers among those with experts");
    gguf_put_integer(writer->keys, ".leading_dense_block_count", dense);
    gguf_put_integer(writer->keys, ".expert_gating_func", GGUF_GATING_SIGMOID);
}

void writer_scan(struct config_writer *writer, int heads, int head_size, int groups, int state_size,
                 int taps) {
    gguf_put_integer(writer->keys, ".ssm.conv_kernel", taps);
    gguf_put_integer(writer->keys, ".ssm.state_size", state_size);
    gguf_put_integer(writer->keys, ".ssm.group_count", groups);
    gguf_put_integer(writer->keys, ".ssm.time_step_rank", heads);
    gguf_put_integer(writer->keys, ".ssm.inner_size", heads * head_size);
}

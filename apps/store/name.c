#include "store/name.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

const struct short_name short_names[] = {
    {"gemma4:e2b", "google/gemma-4-E2B-it-qat-q4_0-gguf"},
    {"gemma4:e4b", "google/gemma-4-E4B-it-qat-q4_0-gguf"},
    {"gemma4:12b", "google/gemma-4-12B-it-qat-q4_0-gguf"},
    {"gemma4:26b", "google/gemma-4-26B-A4B-it-qat-q4_0-gguf"},
    {"gemma4:31b", "google/gemma-4-31B-it-qat-q4_0-gguf"},
    {"gemma3:4b", "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M"},
    {"gemma3:12b", "ggml-org/gemma-3-12b-it-GGUF:Q4_K_M"},
    {"gemma3:27b", "ggml-org/gemma-3-27b-it-GGUF:Q4_K_M"},
    {"qwen3.5:0.8b", "unsloth/Qwen3.5-0.8B-GGUF:Q4_K_M"},
    {"qwen3.5:4b", "unsloth/Qwen3.5-4B-GGUF:Q4_K_M"},
    {"qwen3.5:9b", "unsloth/Qwen3.5-9B-GGUF:Q4_K_M"},
    {"qwen3.5:27b", "unsloth/Qwen3.5-27B-GGUF:Q4_K_M"},
    {"qwen3.5:35b", "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M"},
    {"qwen3.6:27b", "unsloth/Qwen3.6-27B-GGUF:Q4_K_M"},
    {"qwen3.8:27b", "unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_XL"},
    {"qwen3.8-flash-next:125b", "unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q4_K_XL"},
    {"qwen3:0.6b", "Qwen/Qwen3-0.6B-GGUF:Q8_0"},
    {"qwen3:4b", "Qwen/Qwen3-4B-GGUF:Q4_K_M"},
    {"qwen3:8b", "Qwen/Qwen3-8B-GGUF:Q4_K_M"},
    {"qwen3:30b", "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M"},
    {"qwen3-vl:2b", "Qwen/Qwen3-VL-2B-Instruct-GGUF:Q4_K_M"},
    {"qwen3-vl:4b", "Qwen/Qwen3-VL-4B-Instruct-GGUF:Q4_K_M"},
    {"qwen3-vl:8b", "Qwen/Qwen3-VL-8B-Instruct-GGUF:Q4_K_M"},
    {"qwen3-vl:30b", "Qwen/Qwen3-VL-30B-A3B-Instruct-GGUF:Q4_K_M"},
    {"qwen2.5:0.5b", "Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q4_K_M"},
    {"qwen2.5:1.5b", "bartowski/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M"},
    {"qwen2.5:7b", "bartowski/Qwen2.5-7B-Instruct-GGUF:Q4_K_M"},
    {"lfm2:1.2b", "LiquidAI/LFM2-1.2B-GGUF:Q4_K_M"},
    {"lfm2:8b", "LiquidAI/LFM2-8B-A1B-GGUF:Q4_K_M"},
    {"nemotron-3-nano:30b", "unsloth/Nemotron-3-Nano-30B-A3B-GGUF:Q4_K_M"},
    {"llama3.2:1b", "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"},
    {"llama3.2:3b", "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M"},
    {"gpt-oss:20b", "ggml-org/gpt-oss-20b-GGUF"},
    {"gpt-oss:120b", "ggml-org/gpt-oss-120b-GGUF"},
    {"glm-4.7-flash:30b", "unsloth/GLM-4.7-Flash-GGUF:Q4_K_M"},
    {"deepseek-v3:671b", "unsloth/DeepSeek-V3-0324-GGUF:Q4_K_M"},
    {"muse-glimmer:30b", "meta-models/Muse-Glimmer-30B-GGUF:Q4_K_M"},
    {"smollm2:135m", "HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"smollm3:3b", "ggml-org/SmolLM3-3B-GGUF:Q4_K_M"},
    {"phi3.5:3.8b", "bartowski/Phi-3.5-mini-instruct-GGUF:Q4_K_M"},
    {"phi4-mini:3.8b", "bartowski/microsoft_Phi-4-mini-instruct-GGUF:Q4_K_M"},
    {"phi4:14b", "bartowski/phi-4-GGUF:Q4_K_M"},
    {"ministral3:3b", "mistralai/Ministral-3-3B-Instruct-2512-GGUF:Q4_K_M"},
    {"ministral3:8b", "mistralai/Ministral-3-8B-Instruct-2512-GGUF:Q4_K_M"},
    {"granite3.3:2b", "ibm-granite/granite-3.3-2b-instruct-GGUF:Q4_K_M"},
    {"granite3.3:8b", "ibm-granite/granite-3.3-8b-instruct-GGUF:Q4_K_M"},
    {NULL, NULL},
};

static bool skip(const char **text, const char *prefix) {
    bool found = !strncasecmp(*text, prefix, strlen(prefix));
    *text += found ? strlen(prefix) : 0;
    return found;
}

// The length of the organisation or model name that `text` starts with, or 0. The hub's rules also
// make such a name safe in a path and in an address.
static size_t word_length(const char *text) {
    size_t length = 0;
    for (; isalnum((unsigned char)text[length]) || (text[length] && strchr("-._", text[length]));
         length++)
        if (strchr("-.", text[length]) && (!length || text[length - 1] == text[length]))
            return 0;
    return length <= 96 ? length : 0;
}

bool name_parse(const char *text, struct model_name *name) {
    for (const struct short_name *known = short_names; known->name; known++)
        if (!strcasecmp(text, known->name))
            text = known->target;
    skip(&text, "https://");
    bool is_address = skip(&text, "huggingface.co/") || skip(&text, "hf.co/");
    size_t owner = word_length(text);
    size_t model = owner && text[owner] == '/' ? word_length(text + owner + 1) : 0;
    if (!model)
        return false;
    const char *rest = text + owner + 1 + model;
    snprintf(name->repository, sizeof name->repository, "%.*s", (int)(rest - text), text);
    name->tag[0] = '\0';
    if (is_address && (!*rest || !strcmp(rest, "/") || !strcmp(rest, "/tree/main")))
        return true;
    // A mistyped models/llama.gguf is a file that is missing, not a repository.
    if (!*rest)
        return model < strlen(".gguf") || strcasecmp(rest - strlen(".gguf"), ".gguf") != 0;
    if (!skip(&rest, ":") &&
        !(is_address && (skip(&rest, "/blob/main/") || skip(&rest, "/resolve/main/"))))
        return false;
    size_t length = strcspn(rest, "?");
    snprintf(name->tag, sizeof name->tag, "%.*s", (int)MIN(length, sizeof name->tag - 1), rest);
    return length && length < sizeof name->tag;
}

const struct short_name *name_next_size(const char *family, const struct short_name *after) {
    size_t length = name_length_without_latest(family);
    for (const struct short_name *known = after ? after + 1 : short_names; known->name; known++)
        if (!strncasecmp(known->name, family, length) && known->name[length] == ':')
            return known;
    return NULL;
}

size_t name_length_without_latest(const char *text) {
    const char *tag = strrchr(text, ':');
    return tag && !strcasecmp(tag, ":latest") ? (size_t)(tag - text) : strlen(text);
}

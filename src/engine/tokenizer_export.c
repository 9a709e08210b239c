// A folder's tokenizer and chat templates as GGUF's metadata.
#include "base/numbers.h"
#include "engine/tokenizer_files.h"

#include <string.h>

#define KEY(name) "tokenizer.ggml." name

static void put_lists(const struct tokenizer_lists *lists, struct gguf_keys *keys) {
    size_t count = lists->token_count, length;
    gguf_put_text(keys, KEY("model"), lists->model);
    gguf_put_text(keys, KEY("pre"), lists->pre);
    gguf_put_flag(keys, KEY("add_space_prefix"), lists->add_space_prefix);
    gguf_put_array(keys, KEY("tokens"), GGUF_STRING, count);
    for (size_t i = 0; i < count; i++) {
        struct listed_token token = lists->token(lists->context, i);
        gguf_append_string(&keys->bytes, token.text, token.length);
    }
    gguf_put_array(keys, KEY("token_type"), GGUF_I32, count);
    for (size_t i = 0; i < count; i++)
        buffer_append(&keys->bytes, &(int32_t){lists->token(lists->context, i).type}, 4);
    if (strcmp(lists->model, "gpt2") != 0) {
        gguf_put_array(keys, KEY("scores"), GGUF_F32, count);
        for (size_t i = 0; i < count; i++)
            buffer_append(&keys->bytes, &(float){lists->token(lists->context, i).score}, 4);
    }
    if (lists->merge_count)
        gguf_put_array(keys, KEY("merges"), GGUF_STRING, lists->merge_count);
    for (size_t i = 0; i < lists->merge_count; i++) {
        const char *pair = lists->merge(lists->context, i, &length);
        gguf_append_string(&keys->bytes, pair, length);
    }
}

static void put_special_tokens(const quern_tokenizer *handle, const json_object *variables,
                               const struct model_config *config, struct gguf_keys *keys) {
    static const char *const names[][2] = {{"bos_token", KEY("bos_token_id")},
                                           {"eos_token", KEY("eos_token_id")},
                                           {"unk_token", KEY("unknown_token_id")},
                                           {"pad_token", KEY("padding_token_id")}};
    const struct generation_config *generation = &config->generation;
    int32_t ids[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *spelling = json_member_text(variables, names[i][0]);
        ids[i] = spelling ? tokenizer_find_added(handle->tokenizer, spelling) : -1;
    }
    if (handle->bos >= 0)
        ids[0] = handle->bos;
    if (ids[1] < 0 && generation->end_token_count)
        ids[1] = generation->end_tokens[0];
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (ids[i] >= 0 && ids[i] < config->vocabulary)
            gguf_put_integer(keys, names[i][1], ids[i]);
    gguf_put_flag(keys, KEY("add_bos_token"), handle->bos >= 0);
    // Ollama reads this list. llama.cpp knows the other end tokens by their spellings.
    if (generation->end_token_count) {
        gguf_put_array(keys, KEY("eos_token_ids"), GGUF_I32, (uint64_t)generation->end_token_count);
        buffer_append(&keys->bytes, generation->end_tokens,
                      4 * (size_t)generation->end_token_count);
    }
}

static enum status put_all(const char *folder, quern_tokenizer *handle,
                           struct template_sources *sources, const struct model_config *config,
                           struct arena *arena, struct gguf_keys *keys, struct error *error) {
    struct tokenizer_lists lists;
    TRY(tokenizer_files_read_folder(folder, handle, sources, error));
    if (sources->lacks_variable || sources->chat.failed || sources->tools.failed)
        return FAIL_MEMORY(error);
    if (handle->chat_template_error.status != STATUS_OK) {
        *error = handle->chat_template_error;
        return error->status;
    }
    if (tokenizer_to_lists(handle->tokenizer, config->vocabulary, arena, &lists, error)) {
        error_prefix(error, "the tokenizer of %s cannot be written as GGUF", folder);
        return error->status;
    }
    put_lists(&lists, keys);
    put_special_tokens(handle, sources->variables, config, keys);
    if (sources->chat.length)
        gguf_put_text(keys, "tokenizer.chat_template", sources->chat.data);
    if (sources->tools.length) {
        gguf_put_text(keys, "tokenizer.chat_template.tool_use", sources->tools.data);
        gguf_put_array(keys, "tokenizer.chat_templates", GGUF_STRING, 1);
        gguf_append_string(&keys->bytes, "tool_use", sizeof "tool_use" - 1);
    }
    return STATUS_OK;
}

enum status tokenizer_files_write_gguf(const char *folder, const struct model_config *config,
                                       struct gguf_keys *keys, struct error *error) {
    quern_tokenizer handle = {0};
    struct template_sources sources = {.variables = json_object_new_object()};
    struct arena arena = {0};
    const char *path = arena_format(&arena, "%s/tokenizer.json", folder);
    enum status status = path && sources.variables ? STATUS_OK : FAIL_MEMORY(error);
    if (status == STATUS_OK && !file_exists(path))
        gguf_put_text(keys, KEY("model"), "none");
    else if (status == STATUS_OK)
        status = put_all(folder, &handle, &sources, config, &arena, keys, error);
    tokenizer_free(handle.tokenizer);
    json_object_put(sources.variables);
    buffer_free(&sources.chat);
    buffer_free(&sources.tools);
    arena_free(&arena);
    return status;
}

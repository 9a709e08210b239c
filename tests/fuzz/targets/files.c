// The files of a model.
#include "base/digest.h"
#include "base/numbers.h"
#include "fuzz/targets/targets.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WEIGHT_BYTES = 1 << 20, RUN_ONE_IN = 4 };

static void generate(const char *path, const quern_engine_options *options) {
    quern_engine *engine;
    quern_session *session;
    quern_error error;
    if (!fuzz_worked(quern_engine_open(path, options, &engine, &error), error.message))
        return;
    quern_request request;
    quern_request_init(engine, &request, sizeof request);
    request.tokens = (const int32_t[]){0, quern_engine_describe(engine)->vocabulary - 1};
    request.token_count = 2;
    request.max_tokens = 2;
    request.seed = 1;
    EXPECT(!quern_session_open(engine, NULL, &session, &error));
    const quern_event *event;
    if (fuzz_worked(quern_session_start(session, &request, &error), error.message))
        while (fuzz_worked(quern_session_next(session, -1, &event, &error), error.message) &&
               event->kind != QUERN_EVENT_DONE)
            continue;
    quern_session_close(session);
    quern_engine_close(engine);
}

static uint64_t choice_of(const struct input *input) {
    return digest_of(input->whole.data, input->whole.length).low;
}

// Running a model takes far longer than refusing one, so only some inputs get that far. A seed can
// ask for it, by ending in '!'.
static bool is_to_run(const struct input *input) {
    struct part whole = input->whole;
    return choice_of(input) % RUN_ONE_IN == 0 ||
           (whole.length && whole.data[whole.length - 1] == '!');
}

static void load_model(const char *path, const struct input *input) {
    quern_engine_options options = {.size = sizeof options,
                                    .device = choice_of(input) >> 63 ? "reference" : "cpu",
                                    .memory = 256 << 20,
                                    .threads = 1,
                                    .batch_rows = 4,
                                    .parallel = 1};
    quern_engine_info *info;
    quern_error error;
    if (!fuzz_worked(quern_engine_plan(path, &options, &info, &error), error.message))
        return;
    quern_free(info);
    if (is_to_run(input))
        generate(path, &options);
}

static void use_tokenizer(const char *path, struct part text) {
    quern_tokenizer *tokenizer;
    quern_error error;
    if (!fuzz_worked(quern_tokenizer_open(path, NULL, &tokenizer, &error), error.message))
        return;
    int32_t *tokens;
    size_t count, length;
    for (unsigned flags = 0; flags <= 3; flags += 3) {
        if (!fuzz_worked(
                quern_tokenize(tokenizer, text.data, text.length, flags, &tokens, &count, &error),
                error.message))
            continue;
        for (size_t i = 0; i < count; i++) {
            const char *bytes = quern_token_bytes(tokenizer, tokens[i], &length);
            EXPECT(tokens[i] >= 0 && bytes && !bytes[length]);
        }
        quern_free(tokens);
    }
    const char *chat = "{\"messages\":[{\"role\":\"user\",\"content\":\"Hi <s>\"}]}";
    if (fuzz_worked(quern_chat_tokenize(tokenizer, chat, &tokens, &count, &error), error.message))
        quern_free(tokens);
    quern_tokenizer_close(tokenizer);
}

// False if the input names no tiny model that has this file.
static bool find_fixture(struct part model, const char *name, char source[PATH_MAX]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "tests/fixtures/%.100s/%s", model.data, name);
    return !strstr(model.data, "..") && realpath(path, source);
}

// Puts that file into the folder.
static bool borrow(struct part model, const char *name) {
    char source[PATH_MAX];
    return find_fixture(model, name, source) &&
           !symlink(source, fuzz_write(name, (struct part){0}));
}

// Zeros would not do: they are no valid order of columns, for one.
static void append_weights(struct buffer *file, struct part model) {
    char source[PATH_MAX];
    if (!find_fixture(model, "model.safetensors", source))
        return;
    struct buffer whole = {0};
    uint64_t header;
    fuzz_read(source, &whole);
    memcpy(&header, whole.data, sizeof header);
    buffer_append(file, whole.data + sizeof header + header, whole.length - sizeof header - header);
    buffer_free(&whole);
}

// For half of the inputs that run, overwrites from one to very many of the bytes from `first` on.
static void damage(struct buffer *file, size_t first, const struct input *input) {
    uint64_t random = choice_of(input);
    if (!is_to_run(input) || random_next(&random) % 2 || first == file->length)
        return;
    for (int left = 1 << random_next(&random) % 18; left > 0; left--) {
        uint64_t drawn = random_next(&random);
        file->data[first + (drawn >> 8) % (file->length - first)] = (char)drawn;
    }
}

// HEADER, the fixture whose config and weights it gets, INDEX. Without a fixture, the input is the
// whole file.
void fuzz_safetensors(const struct input *input) {
    const char *folder = fuzz_empty_folder();
    if (!borrow(input->parts[1], "config.json")) {
        EXPECT(borrow((struct part){.data = "models/mlx-qwen3-nvfp4"}, "config.json"));
        fuzz_write("model.safetensors", input->whole);
        load_model(folder, input);
        return;
    }
    struct buffer file = {0};
    buffer_append(&file, &(uint64_t){input->parts[0].length}, sizeof(uint64_t));
    buffer_append(&file, input->parts[0].data, input->parts[0].length);
    append_weights(&file, input->parts[1]);
    damage(&file, sizeof(uint64_t) + input->parts[0].length, input);
    EXPECT(!truncate(fuzz_write("model.safetensors", (struct part){file.data, file.length}),
                     (off_t)(file.length + WEIGHT_BYTES)));
    buffer_free(&file);
    fuzz_write("model.safetensors.index.json", input->parts[2]);
    load_model(folder, input);
}

// The start of the file. Zeros follow it, and perhaps some noise, unless its last byte is '$'.
void fuzz_gguf(const struct input *input) {
    static const char text[] = "a b\n<s>é 12 ab</s>";
    size_t length = input->whole.length;
    bool padded = length && input->whole.data[length - 1] != '$';
    struct buffer file = {0};
    buffer_append(&file, input->whole.data, length);
    if (padded && is_to_run(input))
        EXPECT(buffer_extend(&file, WEIGHT_BYTES / 2));
    damage(&file, length, input);
    const char *folder = fuzz_empty_folder();
    const char *path = fuzz_write("model.gguf", (struct part){file.data, file.length});
    buffer_free(&file);
    if (padded)
        EXPECT(!truncate(path, (off_t)(length + WEIGHT_BYTES)));
    load_model(folder, input);
    use_tokenizer(folder, (struct part){text, strlen(text)});
}

// config.json, the fixture whose weights it gets, generation_config.json.
void fuzz_config(const struct input *input) {
    const char *folder = fuzz_empty_folder();
    borrow(input->parts[1], "model.safetensors");
    fuzz_write("config.json", input->parts[0]);
    fuzz_write("generation_config.json", input->parts[2]);
    load_model(folder, input);
}

// tokenizer.json, TEXT, tokenizer_config.json, special_tokens_map.json.
void fuzz_tokenizer(const struct input *input) {
    const char *folder = fuzz_empty_folder();
    fuzz_write("config.json", (struct part){"{}", 2});
    fuzz_write("tokenizer.json", input->parts[0]);
    fuzz_write("tokenizer_config.json", input->parts[2]);
    fuzz_write("special_tokens_map.json", input->parts[3]);
    use_tokenizer(folder, input->parts[1]);
}

// Prompts kept in a cache folder come back after a restart, and never as anything else.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"
#include "engine/engine.h"
#include "support/check.h"
#include "support/client.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PROMPT = 600, WHOLE_PAGES = 576 };

struct setting {
    struct scratch scratch;
    const char *model;
    quern_engine_options options;
    uint64_t errors;
};

static void set_up(struct setting *setting, const char *fixture) {
    *setting = (struct setting){.errors = 0};
    scratch_open(&setting->scratch);
    setting->model = client_model(&setting->scratch, fixture);
    setting->options.cache_dir = arena_format(&setting->scratch.arena, "%s/a b/é", setting->model);
}

// One run of the engine. Returns how many tokens were reused.
static int restart_and_ask(struct setting *setting, uint64_t seed, int length) {
    int32_t tokens[PROMPT];
    client_random_tokens(seed, tokens, length);
    quern_engine *engine = client_engine(setting->model, setting->options);
    quern_request request = client_request(engine, tokens, length, 4);
    struct answer answer = client_generate(engine, request);
    request.no_reuse = 1;
    struct answer cold = client_generate(engine, request);
    assert_same_answer(&answer, &cold);
    setting->errors = client_stats(engine).cache_dir_errors;
    quern_engine_close(engine);
    return answer.done.cached_tokens;
}

static glob_t list_files(struct arena *arena, const char *folder) {
    glob_t files;
    assert_int_equal(glob(arena_format(arena, "%s/*.qkv*", folder), 0, NULL, &files), 0);
    return files;
}

static off_t size_of(const char *path) {
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    return facts.st_size;
}

static void flip_last_byte(const char *path) {
    FILE *file = fopen(path, "r+b");
    REQUIRE(file, "cannot open %s", path);
    fseek(file, -1, SEEK_END);
    int byte = fgetc(file);
    fseek(file, -1, SEEK_END);
    fputc(byte ^ 1, file);
    fclose(file);
}

static void a_prompt_survives_a_restart_of_the_same_model_only(void **state) {
    (void)state;
    static const char *const fixtures[] = {"mlx-gemma4-e2b-4bit", "mlx-qwen3-moe-4bit"};
    for (size_t i = 0; i < COUNT_OF(fixtures); i++) {
        struct setting setting;
        set_up(&setting, fixtures[i]);
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), 0);
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), WHOLE_PAGES);
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT - 50), WHOLE_PAGES - 32);
        assert_int_equal(restart_and_ask(&setting, 2, PROMPT), 0);
        for (int bits = 4; bits <= 8; bits += 4) {
            setting.options.kv_bits = bits;
            assert_int_equal(restart_and_ask(&setting, 1, PROMPT), 0);
            assert_int_equal(restart_and_ask(&setting, 1, PROMPT), WHOLE_PAGES);
        }
        setting.options.kv_bits = 16;
        client_model(&setting.scratch, fixtures[i]); // new files with the same bytes
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), WHOLE_PAGES);
        usleep(20000); // past a tick of the clock that dates files
        flip_last_byte(arena_format(&setting.scratch.arena, "%s/model.safetensors", setting.model));
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), 0);
        assert_int_equal(setting.errors, 0);
        scratch_close(&setting.scratch);
    }
}

static void damaged_files_are_computed_again(void **state) {
    (void)state;
    struct setting setting;
    set_up(&setting, "mlx-gemma4-e2b-4bit");
    restart_and_ask(&setting, 1, PROMPT);
    glob_t files = list_files(&setting.scratch.arena, setting.options.cache_dir);
    uint64_t errors = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        if (i % 2)
            flip_last_byte(files.gl_pathv[i]);
        else
            assert_int_equal(truncate(files.gl_pathv[i], size_of(files.gl_pathv[i]) / 2), 0);
        restart_and_ask(&setting, 1, PROMPT);
        errors += setting.errors;
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), WHOLE_PAGES);
    }
    assert_true(errors >= WHOLE_PAGES / 32);
    globfree(&files);
    scratch_close(&setting.scratch);
}

static void the_folder_stays_inside_its_limit(void **state) {
    (void)state;
    struct setting setting;
    set_up(&setting, "mlx-gemma4-e2b-4bit");
    setting.options.cache_dir = setting.model; // among files that are not its own
    for (uint64_t seed = 0; seed < 8; seed++) {
        restart_and_ask(&setting, seed, PROMPT);
        assert_int_equal(restart_and_ask(&setting, seed, PROMPT), WHOLE_PAGES);
        glob_t files = list_files(&setting.scratch.arena, setting.model);
        uint64_t used = 0;
        for (size_t i = 0; i < files.gl_pathc; i++)
            used += (uint64_t)size_of(files.gl_pathv[i]);
        globfree(&files);
        if (seed == 0)
            setting.options.cache_dir_limit = used * 5 / 2;
        assert_true(used <= setting.options.cache_dir_limit);
    }
    assert_int_equal(restart_and_ask(&setting, 0, PROMPT), 0);

    quern_error error;
    quern_engine *engine;
    setting.options.size = sizeof setting.options;
    setting.options.cache_dir = scratch_write(&setting.scratch, "a file", "", 0);
    ASSERT_FAILS(quern_engine_open(setting.model, &setting.options, &engine, &error),
                 QUERN_ERROR_IO, "a file: Not a directory");
    scratch_close(&setting.scratch);
}

static enum status open_unrevised(const struct backend_options *options, struct backend **backend,
                                  struct error *error) {
    TRY(cpu_open(options, backend, error));
    (*backend)->revision = 0;
    return STATUS_OK;
}

// The fixture was written in format 1, by revision 0 of the kernels, and is never rewritten.
// Whoever changes a name or the header must go on reading it. Later revisions compute its pages
// again.
static void a_folder_in_the_first_format_still_serves(void **state) {
    (void)state;
    struct scratch scratch;
    scratch_open(&scratch);
    glob_t files = list_files(&scratch.arena, "tests/fixtures/cache-dir-1");
    for (size_t i = 0; i < files.gl_pathc; i++)
        scratch_copy(&scratch, files.gl_pathv[i]);
    globfree(&files);
    int32_t tokens[40];
    client_random_tokens(1, tokens, 40);
    // Its 8-bit pages are not rotated, so they must not be found.
    static const struct {
        bool revised;
        int kv_bits, cached;
    } cases[] = {{true, 16, 0}, {false, 16, 32}, {false, 8, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        quern_engine *engine;
        quern_engine_options options = {sizeof options, .kv_bits = cases[i].kv_bits,
                                        .cache_dir = scratch.folder};
        ASSERT_OK(engine_open("tests/fixtures/models/mlx-gemma4-e2b-4bit", &options,
                              cases[i].revised ? cpu_open : open_unrevised, &engine, &error));
        quern_request request = client_request(engine, tokens, 40, 1);
        request.temperature = 0;
        struct answer warm = client_generate(engine, request);
        request.no_reuse = 1;
        struct answer cold = client_generate(engine, request);
        quern_engine_close(engine);
        assert_int_equal(warm.done.cached_tokens, cases[i].cached);
        assert_int_equal(warm.tokens[0], cold.tokens[0]);
        // Later kernels may round differently.
        assert_float_equal(warm.logprobs[0], cold.logprobs[0], 0.03);
    }
    scratch_close(&scratch);
}

static const char *kernels;

static enum status open_with_kernels(const struct backend_options *given, struct backend **backend,
                                     struct error *error) {
    struct backend_options options = *given;
    options.kernels = kernels;
    return cpu_open(&options, backend, error);
}

// Of the names and contents of the pages that a short prompt leaves; 0 if the CPU lacks the
// kernels.
static uint64_t digest_pages(void) {
    struct error error;
    struct scratch scratch;
    scratch_open(&scratch);
    int32_t tokens[40];
    client_random_tokens(1, tokens, 40);
    quern_engine *engine;
    quern_engine_options options = {sizeof options, .threads = 1, .cache_dir = scratch.folder};
    struct digest digest = {0};
    if (engine_open("tests/fixtures/models/mlx-gemma4-e2b-4bit", &options, open_with_kernels,
                    &engine, &error) == STATUS_OK) {
        client_generate(engine, client_request(engine, tokens, 40, 1));
        quern_engine_close(engine);
        glob_t files = list_files(&scratch.arena, scratch.folder);
        for (size_t i = 0; i < files.gl_pathc; i++) {
            struct buffer page = {0};
            ASSERT_OK(file_read_all(files.gl_pathv[i], SIZE_MAX, &page, &error));
            if (page.length > 256) // the others are fingerprints, named by inode
                digest = digest_extend(digest, page.data, page.length);
            buffer_free(&page);
        }
        globfree(&files);
    }
    scratch_close(&scratch);
    return digest.low;
}

// These are the present revision's pages. If they change, raise the CPU's `revision` before
// recording the new digests, so that the old pages are no longer found.
static void pages_change_only_with_their_revision(void **state) {
    (void)state;
    static const struct {
        const char *kernels;
        uint64_t digest;
    } released[] = {{"portable", 0xa903903380138ccb}, {"avx2", 0xc4725384063746fc}};
#ifndef __GLIBC__
    skip(); // sines and cosines differ in their last bit between C libraries
#endif
    for (size_t i = 0; i < COUNT_OF(released); i++) {
        kernels = released[i].kernels;
        uint64_t digest = digest_pages();
        if (digest || i == 0)
            assert_int_equal(digest, released[i].digest);
    }
}

static enum status open_revised(const struct backend_options *options, struct backend **backend,
                                struct error *error) {
    TRY(cpu_open(options, backend, error));
    (*backend)->revision++;
    return STATUS_OK;
}

static void pages_of_another_revision_are_not_found(void **state) {
    (void)state;
    struct error error;
    struct setting setting;
    set_up(&setting, "mlx-gemma4-e2b-4bit");
    restart_and_ask(&setting, 1, PROMPT);
    int32_t tokens[PROMPT];
    client_random_tokens(1, tokens, PROMPT);
    quern_engine *engine;
    setting.options.size = sizeof setting.options;
    ASSERT_OK(engine_open(setting.model, &setting.options, open_revised, &engine, &error));
    struct answer answer = client_generate(engine, client_request(engine, tokens, PROMPT, 1));
    assert_int_equal(answer.done.cached_tokens, 0);
    quern_engine_close(engine);
    assert_int_equal(restart_and_ask(&setting, 1, PROMPT), WHOLE_PAGES);
    scratch_close(&setting.scratch);
}

static void a_flushed_prompt_serves_another_engine(void **state) {
    (void)state;
    struct setting setting;
    set_up(&setting, "mlx-gemma4-e2b-4bit");
    int32_t tokens[PROMPT];
    client_random_tokens(1, tokens, PROMPT);
    quern_engine *writer = client_engine(setting.model, setting.options);
    quern_engine *reader = client_engine(setting.model, setting.options);
    quern_engine_flush(writer); // with nothing to write
    client_generate(writer, client_request(writer, tokens, PROMPT, 4));
    quern_engine_flush(writer);
    struct answer answer = client_generate(reader, client_request(reader, tokens, PROMPT, 4));
    assert_int_equal(answer.done.cached_tokens, WHOLE_PAGES);
    quern_engine_close(reader);
    quern_engine_close(writer);
    scratch_close(&setting.scratch);
}

static void longrope_keeps_the_pages_of_its_two_frequencies_apart(void **state) {
    (void)state;
    enum { ORIGINAL = PROMPT + 40 };
    struct setting setting;
    struct error error;
    json_object *config;
    set_up(&setting, "mlx-phi4-mini-4bit");
    ASSERT_OK(json_read_file(arena_format(&setting.scratch.arena, "%s/config.json", setting.model),
                             1 << 20, &config, &error));
    json_object_object_add(config, "original_max_position_embeddings",
                           json_object_new_int(ORIGINAL));
    const char *text = json_object_to_json_string(config);
    scratch_write(&setting.scratch, "config.json", text, strlen(text));
    json_object_put(config);
    static const int runs[][2] = {
        {0, 0}, {ORIGINAL + 1, 0}, {ORIGINAL, WHOLE_PAGES}, {ORIGINAL + 2, WHOLE_PAGES}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        setting.options.context = runs[i][0];
        assert_int_equal(restart_and_ask(&setting, 1, PROMPT), runs[i][1]);
    }
    scratch_close(&setting.scratch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_survives_a_restart_of_the_same_model_only),
        cmocka_unit_test(a_flushed_prompt_serves_another_engine),
        cmocka_unit_test(damaged_files_are_computed_again),
        cmocka_unit_test(the_folder_stays_inside_its_limit),
        cmocka_unit_test(a_folder_in_the_first_format_still_serves),
        cmocka_unit_test(pages_change_only_with_their_revision),
        cmocka_unit_test(pages_of_another_revision_are_not_found),
        cmocka_unit_test(longrope_keeps_the_pages_of_its_two_frequencies_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

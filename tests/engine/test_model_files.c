// A model's files may change under an engine, and a GPU may be unable to run it.
#include "base/system.h"
#include "engine/engine.h"
#include "support/check.h"
#include "support/client.h"
#include "support/mock_gpu.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PROMPT = 100 };

struct setting {
    struct scratch scratch;
    const char *weights, *cache;
    quern_engine *engine;
    int32_t tokens[2 * PROMPT];
};

static void set_up(struct setting *setting, const char *fixture) {
    scratch_open(&setting->scratch);
    const char *model = client_model(&setting->scratch, fixture);
    setting->weights = arena_format(&setting->scratch.arena, "%s/model.safetensors", model);
    setting->cache = arena_format(&setting->scratch.arena, "%s/cache", model);
    setting->engine = client_engine(model, (quern_engine_options){.cache_dir = setting->cache});
    client_random_tokens(1, setting->tokens, 2 * PROMPT);
    usleep(20000); // past a tick of the clock that dates files
}

static void tear_down(struct setting *setting) {
    quern_engine_close(setting->engine);
    scratch_close(&setting->scratch);
}

// Zeroes the second half, in place.
static void overwrite(const char *path, bool keeps_date) {
    struct stat facts;
    int file = open(path, O_WRONLY);
    assert_int_equal(fstat(file, &facts), 0);
    assert_int_equal(ftruncate(file, facts.st_size / 2), 0);
    assert_int_equal(ftruncate(file, facts.st_size), 0);
    struct timespec times[] = {system_modified(&facts), system_modified(&facts)};
    assert_true(!keeps_date || futimens(file, times) == 0);
    close(file);
}

static size_t count_files(struct setting *setting) {
    glob_t files;
    quern_engine_flush(setting->engine);
    glob(arena_format(&setting->scratch.arena, "%s/*.qkv", setting->cache), 0, NULL, &files);
    size_t count = files.gl_pathc;
    globfree(&files);
    return count;
}

struct overwriting {
    struct setting *setting;
    quern_session *session;
    bool keeps_date;
};

// Between two steps, so that the request has started but has computed nothing.
static int start_and_overwrite(void *context, size_t index, const float *logits) {
    (void)index, (void)logits;
    struct overwriting *test = context;
    quern_request request = client_request(test->setting->engine, test->setting->tokens, PROMPT, 4);
    client_start(test->session, &request);
    overwrite(test->setting->weights, test->keeps_date);
    return 0;
}

static void an_overwritten_file_fails_requests_and_nothing_is_stored(void **state) {
    (void)state;
    for (int keeps_date = 0; keeps_date < 2; keeps_date++) {
        quern_error error;
        struct setting setting;
        struct answer answer;
        set_up(&setting, "mlx-gemma4-e2b-4bit");
        size_t files = count_files(&setting);
        ASSERT_OK(quern_engine_check(setting.engine, &error));
        struct overwriting test = {&setting, client_session(setting.engine), keeps_date};
        quern_session *other = client_session(setting.engine);
        ASSERT_OK(
            quern_session_logits(other, setting.tokens, 1, 1, start_and_overwrite, &test, &error));
        ASSERT_FAILS(client_read(test.session, &answer, &error), QUERN_ERROR_IO,
                     "model.safetensors has changed on disk");
        assert_int_equal(answer.count, 0);
        assert_int_equal(count_files(&setting), files);
        ASSERT_FAILS(quern_engine_check(setting.engine, &error), QUERN_ERROR_IO, "has changed");
        quern_request request = client_request(setting.engine, setting.tokens, PROMPT, 4);
        ASSERT_FAILS(quern_session_start(other, &request, &error), QUERN_ERROR_IO, "has changed");
        quern_session_close(other);
        quern_session_close(test.session);
        tear_down(&setting);
    }
}

static void what_leaves_the_weights_alone_changes_no_answer(void **state) {
    (void)state;
    for (int resident = 0; resident < 2; resident++) {
        quern_error error;
        struct setting setting;
        set_up(&setting, resident ? "mlx-qwen3-moe-4bit" : "mlx-gemma4-e2b-4bit");
        quern_request request = client_request(setting.engine, setting.tokens, PROMPT, 4);
        request.no_reuse = 1;
        struct answer before = client_generate(setting.engine, request);
        if (resident)
            overwrite(setting.weights, false);
        const char *other = scratch_write(&setting.scratch, "other", "x", 1);
        assert_int_equal(chmod(setting.weights, 0400), 0);
        assert_int_equal(rename(other, setting.weights), 0);
        struct answer after = client_generate(setting.engine, request);
        assert_same_answer(&after, &before);
        ASSERT_OK(quern_engine_check(setting.engine, &error));
        tear_down(&setting);
    }
}

static enum status refuse_plan(struct backend *backend, const struct program *program,
                               const struct plan_limits *limits, const struct bindings *bindings,
                               struct plan **plan, struct error *error) {
    (void)backend, (void)program, (void)limits, (void)bindings, (void)plan;
    return FAIL(error, STATUS_UNSUPPORTED, "heads of this size are too large");
}

static enum status open_unable(const struct backend_options *options, struct backend **backend,
                               struct error *error) {
    static struct backend_functions functions;
    TRY(mock_gpu_open(options, backend, error));
    functions = *(*backend)->functions;
    functions.plan = refuse_plan;
    (*backend)->functions = &functions;
    return STATUS_OK;
}

static void auto_moves_on_from_a_gpu_that_cannot_run_the_model(void **state) {
    (void)state;
    const char *model = "tests/fixtures/models/mlx-qwen3-moe-4bit";
    struct error error;
    quern_engine *engine;
    quern_engine_options options = {sizeof options, "auto", .threads = 1};
    ASSERT_OK(engine_open(model, &options, mock_gpu_open, &engine, &error));
    assert_null(quern_engine_describe(engine)->warning);
    quern_engine_close(engine);

    ASSERT_OK(engine_open(model, &options, open_unable, &engine, &error));
    assert_string_equal(quern_engine_describe(engine)->device, "cpu");
    assert_non_null(strstr(quern_engine_describe(engine)->warning, "heads of this size"));
    assert_int_equal(client_generate(engine, client_request(engine, (int32_t[]){1}, 1, 3)).count,
                     3);
    quern_engine_close(engine);

    options.gpu_memory = 1 << 20;
    ASSERT_OK(engine_open(model, &options, mock_gpu_open, &engine, &error));
    assert_non_null(strstr(quern_engine_describe(engine)->warning, "MiB of GPU memory"));
    quern_engine_close(engine);
    options.memory = 1 << 20;
    ASSERT_FAILS(engine_open(model, &options, mock_gpu_open, &engine, &error), STATUS_MEMORY,
                 "; on cpu: the model needs");

    options = (quern_engine_options){sizeof options, "cuda", .threads = 1};
    ASSERT_FAILS(engine_open(model, &options, open_unable, &engine, &error), STATUS_UNSUPPORTED,
                 "heads of this size");
}

static void tables_on_disk_are_warmed_only_beside_a_gpu_and_in_spare_memory(void **state) {
    (void)state;
    const char *model = "tests/fixtures/models/mlx-gemma4-e2b-4bit";
    struct error error;
    quern_engine *engine;
    quern_engine_options options = {sizeof options, "auto", .threads = 1};
    ASSERT_OK(engine_open(model, &options, mock_gpu_open, &engine, &error));
    const struct tensor *table = &engine->program.lookups->table;
    uint64_t size = tensor_bytes(table, table->rows);
    for (int waits = 0; waits < 10000 && engine->warmer.bytes_read < size; waits++)
        usleep(1000);
    assert_int_equal(engine->warmer.bytes_read, size);

    struct table_warmer cramped = {0};
    table_warmer_start(&cramped, &engine->program, size - 1);
    assert_null(cramped.program);
    quern_engine_close(engine);

    ASSERT_OK(engine_open(model, &options, mock_gpu_open_shared, &engine, &error));
    assert_null(engine->warmer.program);
    quern_engine_close(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_overwritten_file_fails_requests_and_nothing_is_stored),
        cmocka_unit_test(what_leaves_the_weights_alone_changes_no_answer),
        cmocka_unit_test(tables_on_disk_are_warmed_only_beside_a_gpu_and_in_spare_memory),
        cmocka_unit_test(auto_moves_on_from_a_gpu_that_cannot_run_the_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

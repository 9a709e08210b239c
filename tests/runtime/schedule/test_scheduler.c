// Batching, the prefix cache and a full KV cache must never change an answer.
#include "base/numbers.h"
#include "engine/engine.h"
#include "models/families/gemma4/gemma4.h"
#include "runtime/schedule/admission.h"
#include "support/check.h"
#include "support/client.h"

#include <fcntl.h>
#include <unistd.h>

static struct scratch scratch;
static const char *model;
static quern_engine *roomy;

static struct answer ask_cold(quern_request request) {
    request.no_reuse = 1;
    request.no_draft = 1;
    struct answer answer = client_generate(roomy, request);
    assert_int_equal(answer.done.cached_tokens, 0);
    return answer;
}

static struct answer ask_and_check(quern_engine *engine, quern_request request) {
    struct answer answer = client_generate(engine, request), cold = ask_cold(request);
    assert_same_answer(&answer, &cold);
    return answer;
}

// Some prompts share their start, and lengths straddle pages and chunks.
static void check_together(quern_engine *engine, int count, int longest, int max_tokens) {
    enum { MOST = 12, LONGEST = 400 };
    static int32_t prompts[MOST][LONGEST];
    quern_session *sessions[MOST];
    quern_request requests[MOST];
    for (int i = 0; i < count; i++) {
        int length = 1 + (int)(mix64((uint64_t)i) % (uint64_t)longest);
        client_random_tokens((uint64_t)i % 3, prompts[i], longest);
        client_random_tokens((uint64_t)i + 9, prompts[i] + length * 2 / 3, length / 3);
        requests[i] = client_request(engine, prompts[i], length, max_tokens - i);
        requests[i].top_k = i * 9;
        requests[i].repetition_penalty = i % 2 ? 1.2f : 1;
        client_start(sessions[i] = client_session(engine), &requests[i]);
    }
    for (int i = 0; i < count; i++) {
        quern_error error;
        struct answer answer, alone = ask_cold(requests[i]);
        ASSERT_OK(client_read(sessions[i], &answer, &error));
        assert_int_equal(answer.done.finish, QUERN_FINISH_MAX_TOKENS);
        assert_same_answer(&answer, &alone);
        quern_session_close(sessions[i]);
    }
    assert_int_equal(client_stats(engine).kv_bytes_active, 0);
}

static void an_answer_is_the_same_alone_and_among_others(void **state) {
    (void)state;
    quern_engine *engine =
        client_engine(model, (quern_engine_options){.threads = 3, .batch_rows = 50, .parallel = 8});
    check_together(engine, 12, 400, 60);
    assert_true(client_stats(engine).steps < client_stats(engine).generated_tokens / 2);
    check_together(engine, 12, 400, 60);
    assert_true(client_stats(engine).cached_tokens > 1500);
    quern_engine_close(engine);
}

enum { CROWD = 150, CROWD_PROMPT = 3, CROWD_BATCH = 64 };
static struct backend_functions unwatched;
static int most_decoding;

static enum status watch_decodes(struct plan *plan, const struct batch *batch,
                                 struct candidate *candidates, struct error *error) {
    for (int row = 0; row < batch->rows[ROWS_ALL]; row++)
        if (batch->positions[row] >= CROWD_PROMPT)
            most_decoding = MAX(most_decoding, batch->rows[ROWS_ALL]);
    return unwatched.run(plan, batch, candidates, error);
}

struct crowd {
    quern_session *sessions[CROWD];
    quern_request requests[CROWD];
};

// On the scheduler's thread, so that all arrive in one step.
static int start_crowd(void *context, size_t position, const float *logits) {
    (void)position, (void)logits;
    struct crowd *crowd = context;
    for (int i = 0; i < CROWD; i++)
        client_start(crowd->sessions[i], &crowd->requests[i]);
    return 0;
}

static void more_requests_decode_than_a_repeatable_batch_holds(void **state) {
    (void)state;
    static int32_t prompts[CROWD][CROWD_PROMPT];
    static struct crowd crowd;
    quern_engine *engine =
        client_engine(model, (quern_engine_options){.batch_rows = 512, .parallel = CROWD});
    struct backend *backend = engine->executor.backend;
    struct backend_functions watched = unwatched = *backend->functions;
    watched.run = watch_decodes;
    backend->functions = &watched;
    backend->repeatable_rows = CROWD_BATCH;
    for (int i = 0; i < CROWD; i++) {
        client_random_tokens((uint64_t)i, prompts[i], CROWD_PROMPT);
        crowd.requests[i] = client_request(engine, prompts[i], CROWD_PROMPT, 5);
        crowd.requests[i].no_draft = 1;
        crowd.sessions[i] = client_session(engine);
    }
    quern_error error;
    quern_session *starter = client_session(engine);
    ASSERT_OK(quern_session_logits(starter, prompts[0], 1, 0, start_crowd, &crowd, &error));
    for (int i = 0; i < CROWD; i++) {
        struct answer answer, alone = ask_cold(crowd.requests[i]);
        ASSERT_OK(client_read(crowd.sessions[i], &answer, &error));
        assert_same_answer(&answer, &alone);
        quern_session_close(crowd.sessions[i]);
    }
    assert_int_equal(most_decoding, CROWD_BATCH);
    // The starter's, one for all the prompts, and three batches for each further token.
    assert_int_equal(client_stats(engine).steps, 2 + 4 * DIVIDE_UP(CROWD, CROWD_BATCH));
    quern_session_close(starter);
    quern_engine_close(engine);
}

static void a_full_kv_cache_makes_requests_wait(void **state) {
    (void)state;
    quern_engine *engine = client_smallest_engine(model, 512, 64);
    check_together(engine, 10, 120, 380);
    check_together(engine, 6, 400, 100);
    quern_engine_close(engine);
}

static void a_second_turn_computes_only_its_new_tokens(void **state) {
    (void)state;
    enum { PROMPT = 5000, REPLY = 1500 };
    static int32_t tokens[PROMPT + REPLY + 50];
    quern_engine *engine = client_engine(model, (quern_engine_options){0});
    client_random_tokens(1, tokens, COUNT_OF(tokens));
    struct answer first = client_generate(engine, client_request(engine, tokens, PROMPT, REPLY));
    memcpy(tokens + PROMPT, first.tokens, REPLY * sizeof *tokens);

    struct answer again = client_generate(engine, client_request(engine, tokens, PROMPT, 5));
    assert_in_range(again.done.cached_tokens, PROMPT - 32, PROMPT - 1);
    first.count = 5;
    assert_same_answer(&again, &first);
    struct answer next = ask_and_check(engine, client_request(engine, tokens, COUNT_OF(tokens), 5));
    assert_in_range(next.done.cached_tokens, PROMPT + REPLY - 32, PROMPT + REPLY);
    tokens[700] ^= 1;
    struct answer edited = ask_and_check(engine, client_request(engine, tokens, 900, 5));
    assert_in_range(edited.done.cached_tokens, 700 - 31, 700);
    quern_engine_close(engine);
}

static void rewind_points_outlast_memory_pressure(void **state) {
    (void)state;
    enum { PROMPT = 900 };
    int32_t tokens[PROMPT];
    quern_engine *engine = client_smallest_engine(model, 2048, 64);
    for (uint64_t round = 0; round < 8; round++) {
        client_random_tokens(round, tokens, PROMPT);
        client_generate(engine, client_request(engine, tokens, PROMPT, 200));
        tokens[PROMPT - 60] ^= 1;
        struct answer edited = ask_and_check(engine, client_request(engine, tokens, PROMPT, 3));
        assert_in_range(edited.done.cached_tokens, PROMPT - 60 - 31, PROMPT - 60);
        tokens[300] ^= 1; // its sliding pages are gone, so this is computed again, and rightly
        ask_and_check(engine, client_request(engine, tokens, 320, 3));
        assert_true(client_stats(engine).kv_bytes_cached <=
                    quern_engine_describe(engine)->kv_bytes_limit);
    }
    quern_engine_close(engine);
}

struct cancelling {
    quern_session *prefilling, *decoding, *queued;
    quern_request long_prompt, short_prompt;
    int ended_in_time;
};

static bool has_ended(quern_session *session) {
    const quern_event *event;
    while (quern_session_next(session, 0, &event, NULL) == QUERN_OK && event->kind)
        if (event->kind == QUERN_EVENT_DONE)
            return event->finish == QUERN_FINISH_CANCELLED;
    return false;
}

// Called once in each step, which makes the timing exact.
static int cancel_on_cue(void *context, size_t step, const float *logits) {
    (void)logits;
    struct cancelling *test = context;
    quern_session *sessions[] = {test->decoding, test->prefilling, test->queued};
    for (size_t i = 0; i < COUNT_OF(sessions); i++) {
        if (step == 0)
            client_start(sessions[i], i == 1 ? &test->long_prompt : &test->short_prompt);
        if (step == 100)
            quern_session_cancel(sessions[i]);
        if (step == 101)
            test->ended_in_time += has_ended(sessions[i]);
    }
    return step == 102;
}

static void cancelling_ends_a_request_within_a_step(void **state) {
    (void)state;
    static int32_t tokens[2000];
    quern_error error;
    quern_engine *engine =
        client_engine(model, (quern_engine_options){.batch_rows = 16, .parallel = 3});
    client_random_tokens(2, tokens, COUNT_OF(tokens));
    struct cancelling test = {client_session(engine),
                              client_session(engine),
                              client_session(engine),
                              client_request(engine, tokens, COUNT_OF(tokens), 0),
                              client_request(engine, tokens + 1, 2, 0),
                              0};
    quern_session *clock = client_session(engine);
    ASSERT_FAILS(quern_session_logits(clock, tokens, 200, 1, cancel_on_cue, &test, &error),
                 QUERN_ERROR_CANCELLED, "cancelled");
    assert_int_equal(test.ended_in_time, 3);
    // A retry resumes the prompt.
    assert_true(ask_and_check(engine, client_request(engine, tokens, 900, 3)).done.cached_tokens >=
                256);
    client_start(test.decoding, &test.short_prompt);
    quern_session_close(test.decoding); // in mid-request
    quern_session_close(test.prefilling);
    quern_session_close(test.queued);
    quern_session_close(clock);
    assert_int_equal(client_stats(engine).kv_bytes_active, 0);
    quern_engine_close(engine);
}

enum { DAMAGED_TOKEN = 77 };

// One token's per-layer input becomes NaN, which leaves prompts without that token alone.
static const char *damaged_model(struct scratch *folder) {
    struct error error;
    struct checkpoint *checkpoint;
    struct tensor table;
    const char *path = client_model(folder, "mlx-gemma4-e2b-4bit");
    ASSERT_OK(checkpoint_open(path, &checkpoint, &error));
    const struct model_config *config = checkpoint_config(checkpoint);
    ASSERT_OK(checkpoint_tensor(checkpoint, "embed_tokens_per_layer.weight", config->vocabulary,
                                config->layer_count * gemma4_config(config)->per_layer_width,
                                &table, &error));
    table = tensor_slice(&table, DAMAGED_TOKEN, 1);
    int file = open(table.planes[PLANE_SCALES].file->path, O_WRONLY);
    assert_int_equal(pwrite(file, "\xff\xff\xff\xff", 4, (off_t)table.planes[PLANE_SCALES].offset),
                     4);
    close(file);
    checkpoint_close(checkpoint);
    return path;
}

static void a_nan_fails_its_request_and_drops_its_cache(void **state) {
    (void)state;
    struct scratch folder;
    scratch_open(&folder);
    quern_engine *engine = client_engine(damaged_model(&folder), (quern_engine_options){0});
    int32_t tokens[100];
    for (int i = 0; i < 100; i++)
        tokens[i] = i == 70 ? DAMAGED_TOKEN : i % 50;
    quern_error error;
    struct answer answer;
    quern_request healthy = client_request(engine, tokens, 70, 1);
    healthy.no_reuse = 1;
    struct answer before = client_generate(engine, healthy);
    quern_session *session = client_session(engine);
    quern_request request = client_request(engine, tokens, 100, 5);
    client_start(session, &request);
    ASSERT_FAILS(client_read(session, &answer, &error), QUERN_ERROR_NUMERIC, "not finite");
    assert_int_equal(client_stats(engine).kv_bytes_cached, 0);
    answer = client_generate(engine, healthy); // in the pages that now hold NaN
    assert_same_answer(&answer, &before);
    quern_session_close(session);
    quern_engine_close(engine);
    scratch_close(&folder);
}

// On a GPU, prompts take their pages after the replies' step, in which a newer job may have
// failed.
static void a_nan_drops_its_cache_even_if_its_job_is_preempted(void **state) {
    (void)state;
    enum { LENGTH = 3 * PAGE_POSITIONS };
    struct error error;
    struct job older = {0}, newer = {0};
    static struct scheduler scheduler; // with no thread
    struct encoder encoder = {.backend = roomy->backend};
    scheduler.encoder = &encoder;
    scheduler.planned.media_kv_share = 1;
    scheduler.pages = pages_for(roomy->backend, &roomy->program);
    scheduler.pages.limit = scheduler.kv_limit = scheduler.planned.kv_limit =
        pages_sequence_bytes(&scheduler.pages, LENGTH, LENGTH);
    prefix_cache_init(&scheduler.cache, &scheduler.pages, scheduler.kv_limit);
    scheduler.running = &older;
    older.next = &newer;
    int32_t tokens[LENGTH] = {0};
    for (struct job *job = &older; job; job = job->next)
        ASSERT_OK(
            sequence_init(&job->sequence, &scheduler.cache, true, tokens, LENGTH, LENGTH, &error));
    assert_true(scheduler_allocate_pages(&scheduler, &newer, LENGTH));
    sequence_advance(&newer.sequence, LENGTH);
    job_fail(&newer, &(struct error){.status = STATUS_NUMERIC});

    assert_true(scheduler_allocate_pages(&scheduler, &older, 2 * PAGE_POSITIONS));
    assert_ptr_equal(scheduler.waiting, &newer);
    assert_null(prefix_cache_child(&scheduler.cache, (struct digest){0}, NULL, tokens));
    scheduler_release(&scheduler, &older);
    sequence_free(&older.sequence);
    sequence_free(&newer.sequence);
    pages_free(&scheduler.pages);
}

static void the_context_is_never_cut_silently(void **state) {
    (void)state;
    int32_t tokens[1000];
    quern_error error;
    quern_engine *engine = client_engine(model, (quern_engine_options){.context = 512});
    quern_session *session = client_session(engine);
    client_random_tokens(3, tokens, 1000);
    quern_request request = client_request(engine, tokens, 1000, 0);
    ASSERT_FAILS(quern_session_start(session, &request, &error), QUERN_ERROR_CONTEXT,
                 "1000 tokens, but the context holds 512");
    struct answer answer = client_generate(engine, client_request(engine, tokens, 500, 100));
    assert_true(answer.done.finish == QUERN_FINISH_CONTEXT_FULL && answer.count == 12);
    tokens[7] = 100;
    request.token_count = 10;
    ASSERT_FAILS(quern_session_start(session, &request, &error), QUERN_ERROR_ARGUMENT, "token 7");
    quern_session_close(session);
    quern_engine_close(engine);
}

// A low temperature makes a random model repeat itself, but not for ever.
static void drafts_never_change_the_answer(void **state) {
    (void)state;
    int32_t tokens[90];
    int drafted = 0, accepted = 0;
    quern_engine *engine = client_smallest_engine(model, 512, 64);
    for (int round = 0; round < 24; round++) {
        client_random_tokens((uint64_t)round / 2, tokens, 45);
        memcpy(tokens + 45, tokens, 45 * sizeof *tokens);
        quern_request request = client_request(engine, tokens, 90, round % 2 ? 0 : 150 + round);
        request.temperature = (float)(round % 4) / 4;
        request.top_k = 2;
        request.presence_penalty = round % 3 ? 0 : 0.1f;
        struct answer answer = client_generate(engine, request);
        request.max_tokens = answer.count;
        struct answer plain = ask_cold(request);
        assert_same_answer(&answer, &plain);
        assert_int_equal(plain.done.drafted_tokens, 0);
        drafted += answer.done.drafted_tokens;
        accepted += answer.done.accepted_tokens;
    }
    print_message("%d of %d drafted tokens accepted\n", accepted, drafted);
    assert_true(accepted > 0 && accepted < drafted);
    quern_engine_close(engine);
}

static int keep_last_row(void *context, size_t index, const float *logits) {
    (void)index;
    memcpy(context, logits, 100 * sizeof *logits);
    return 0;
}

// Scoring runs every layer for every row; a prompt skips whatever its last row does not need.
static void skipping_work_in_a_prompt_changes_nothing(void **state) {
    (void)state;
    int32_t tokens[150];
    float logits[100];
    quern_error error;
    const quern_event *event;
    quern_session *session = client_session(roomy);
    client_random_tokens(4, tokens, 150);
    ASSERT_OK(quern_session_logits(session, tokens, 150, 7, keep_last_row, logits, &error));
    quern_request request = client_request(roomy, tokens, 150, 1);
    request.top_logprobs = 20;
    client_start(session, &request);
    ASSERT_OK(quern_session_next(session, -1, &event, &error));
    assert_int_equal(event->top_logprob_count, 20);
    const quern_token_score *top = event->top_logprobs;
    for (int i = 1; i < 20; i++)
        assert_float_equal(top[0].value - top[i].value, logits[top[0].token] - logits[top[i].token],
                           2e-6);
    quern_session_close(session);
}

static void structs_of_other_releases_are_understood(void **state) {
    (void)state;
    quern_error error;
    quern_engine_info *info;
    struct {
        quern_engine_options known;
        uint64_t later;
    } options = {{offsetof(quern_engine_options, memory), "reference", .context = -1}, 0};
    ASSERT_OK(quern_engine_plan(model, &options.known, &info, &error));
    assert_true(!strcmp(info->device, "reference") && info->context == CLIENT_CONTEXT);
    quern_free(info);
    options.known = (quern_engine_options){sizeof options, .device = "cpu"};
    ASSERT_OK(quern_engine_plan(model, &options.known, &info, NULL));
    quern_free(info);
    options.later = 1;
    ASSERT_FAILS(quern_engine_plan(model, &options.known, &info, &error), QUERN_ERROR_UNSUPPORTED,
                 "does not have");
}

static void a_count_without_its_list_is_refused(void **state) {
    (void)state;
    quern_error error;
    quern_session *session = client_session(roomy);
    quern_request request = client_request(roomy, (int32_t[]){1}, 1, 1);
    request.logit_bias_count = 1;
    ASSERT_FAILS(quern_session_start(session, &request, &error), QUERN_ERROR_ARGUMENT,
                 "logit_bias is NULL");
    quern_session_close(session);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_answer_is_the_same_alone_and_among_others),
        cmocka_unit_test(more_requests_decode_than_a_repeatable_batch_holds),
        cmocka_unit_test(a_full_kv_cache_makes_requests_wait),
        cmocka_unit_test(a_second_turn_computes_only_its_new_tokens),
        cmocka_unit_test(rewind_points_outlast_memory_pressure),
        cmocka_unit_test(cancelling_ends_a_request_within_a_step),
        cmocka_unit_test(a_nan_fails_its_request_and_drops_its_cache),
        cmocka_unit_test(a_nan_drops_its_cache_even_if_its_job_is_preempted),
        cmocka_unit_test(the_context_is_never_cut_silently),
        cmocka_unit_test(drafts_never_change_the_answer),
        cmocka_unit_test(skipping_work_in_a_prompt_changes_nothing),
        cmocka_unit_test(structs_of_other_releases_are_understood),
        cmocka_unit_test(a_count_without_its_list_is_refused),
    };
    scratch_open(&scratch);
    model = client_model(&scratch, "mlx-gemma4-e2b-4bit");
    roomy = client_engine(model, (quern_engine_options){.threads = 1});
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    quern_engine_close(roomy);
    scratch_close(&scratch);
    return failures != 0;
}

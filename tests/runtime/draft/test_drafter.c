// A second model's guesses: right by transformers, and never able to change an answer.
#include "base/json.h"
#include "base/numbers.h"
#include "engine/request.h"
#include "support/check.h"
#include "support/client.h"

#include <math.h>

#define MODELS "tests/fixtures/models/"
#define DRAFTERS "tests/fixtures/drafters/"

enum { VOCABULARY = 100, STEPS = 3 };

static const char *device = "cpu";

static double number_at(json_object *list, int index) {
    return json_object_get_double(json_object_array_get_idx(list, (size_t)index));
}

static enum status ignore_token(void *context, const struct choice *choice, bool *stop,
                                struct error *error) {
    (void)context, (void)choice, (void)stop, (void)error;
    return STATUS_OK;
}

// Over the tokens that the drafter scored: all of them, or those that its centroids offered.
static double distance_from(json_object *expected, struct drafter *drafter) {
    struct error error;
    int offered = drafter->assistant->centroids_used * drafter->head.cluster_size;
    ASSERT_OK(executor_fetch(drafter->executor, 0, &error));
    double difference = 0, length = 0;
    for (int i = 0; i < (offered ? offered : VOCABULARY); i++) {
        struct candidate got =
            offered ? drafter->head.scores[i] : (struct candidate){i, drafter->executor->logits[i]};
        difference += pow(got.logit - number_at(expected, got.token), 2);
        length += pow(number_at(expected, got.token), 2);
    }
    return sqrt(difference / length);
}

// Takes the scheduler's steps by hand, to look between them.
static void check_assistant(const char *on, const char *target, const char *assistant,
                            const char *expectations, double tolerance) {
    struct error error;
    json_object *expected;
    ASSERT_OK(json_read_file(expectations, 1 << 20, &expected, &error));
    int32_t prompt[64];
    int length = (int)json_object_array_length(json_member(expected, "prompt"));
    for (int i = 0; i < length; i++)
        prompt[i] = (int32_t)number_at(json_member(expected, "prompt"), i);

    quern_engine *engine =
        client_engine(target, (quern_engine_options){.device = on, .draft_model = assistant});
    struct drafter *drafter = engine->draft.drafter;
    quern_request request = client_request(engine, prompt, length, 10);
    request.temperature = 0;
    request.no_reuse = 1;
    struct job job = {.hooks.token = ignore_token, .rows = length, .outputs = 1};
    ASSERT_OK(request_generating_job(engine, &request,
                                     &(struct prompt){.tokens = prompt, .count = (size_t)length},
                                     &job, &error));
    assert_true(sequence_reserve(&job.sequence, length));
    sequence_plan_step(&job.sequence, length);
    executor_clear(&engine->executor);
    executor_add(&engine->executor, sequence_rows(&job.sequence, 0, length), 1, 1);
    ASSERT_OK(executor_run(&engine->executor, &error));
    job_take_results(&job, &engine->executor, engine->scheduler->sampler_scratch);
    ASSERT_OK(drafter_update(drafter, &job, 0, &error));

    assert_true(sequence_reserve_draft(&job.sequence, 1 + STEPS));
    job.draft.length = STEPS;
    for (int step = 0; step < STEPS; step++) {
        assert_int_equal(job.sequence.tokens[length + step],
                         number_at(json_member(expected, "tokens"), step));
        ASSERT_OK(drafter_propose(drafter, &job, step, &error));
        double distance = distance_from(
            json_object_array_get_idx(json_member(expected, "logits"), (size_t)step), drafter);
        REQUIRE(distance < tolerance, "%s on %s: step %d is off by %g", expectations, on, step,
                distance);
    }
    sequence_release(&job.sequence, false);
    request_free_job(&job);
    quern_engine_close(engine);
    json_object_put(expected);
}

static void assistants_give_the_logits_of_transformers(void **state) {
    (void)state;
    for (int tuned = 0; tuned < 2; tuned++) {
        const char *on = tuned ? device : "reference";
        double tolerance = tuned ? 0.04 : 1e-4;
        check_assistant(on, MODELS "mlx-gemma4-e2b-4bit", DRAFTERS "centroids",
                        DRAFTERS "centroids.json", tolerance);
        check_assistant(on, MODELS "mlx-gemma4-moe-4bit", DRAFTERS "dense", DRAFTERS "dense.json",
                        tolerance);
        check_assistant(on, MODELS "mlx-gemma4-moe-4bit", DRAFTERS "dense.gguf",
                        DRAFTERS "dense.json", tolerance);
    }
}

static void mtp_heads_give_the_logits_of_their_references(void **state) {
    (void)state;
    for (int tuned = 0; tuned < 2; tuned++) {
        const char *on = tuned ? device : "reference";
        double tolerance = tuned ? 0.04 : 1e-4;
        check_assistant(on, MODELS "gguf-qwen3.5-q8_0", NULL, DRAFTERS "mtp-dense.json", tolerance);
        check_assistant(on, MODELS "gguf-qwen3.5-moe-q8_0", NULL, DRAFTERS "mtp-moe.json",
                        tolerance);
        check_assistant(on, MODELS "gguf-qwen4-exp-q8_0", NULL, DRAFTERS "mtp-qwen4.json",
                        tolerance);
    }
}

// Returns the share of drafted tokens that were accepted. Prompts stay short enough to be
// repeatable on a GPU.
static double check_answers(const char *fixture, const char *drafter, float temperature) {
    enum { STREAMS = 3, PROMPT = 20 };
    struct scratch scratch;
    scratch_open(&scratch);
    bool has_mtp = !strncmp(fixture, "gguf", 4);
    const char *model = has_mtp ? arena_format(&scratch.arena, MODELS "%s", fixture)
                                : client_model(&scratch, fixture);
    quern_engine *engine = client_engine(
        model, (quern_engine_options){.device = device,
                                      .draft_model = drafter || has_mtp ? drafter : model});
    int drafted = 0, accepted = 0;
    for (int streams = 1; streams <= STREAMS; streams++) {
        int32_t prompts[STREAMS][PROMPT];
        quern_session *sessions[STREAMS];
        quern_request requests[STREAMS];
        struct answer plain[STREAMS];
        for (int i = 0; i < streams; i++) {
            client_random_tokens((uint64_t)streams + (uint64_t)i, prompts[i], PROMPT);
            requests[i] = client_request(engine, prompts[i], PROMPT, 200 - 7 * i);
            requests[i].temperature = temperature;
            requests[i].presence_penalty = temperature;
            requests[i].no_draft = 1;
            plain[i] = client_generate(engine, requests[i]);
            requests[i].no_draft = 0;
        }
        // As if plain steps took for ever, so that drafting always seems to pay.
        engine->scheduler->speculation.costs = (struct draft_costs){.sequences = streams, 1e9};
        for (int i = 0; i < streams; i++)
            client_start(sessions[i] = client_session(engine), &requests[i]);
        for (int i = 0; i < streams; i++) {
            quern_error error;
            struct answer answer;
            ASSERT_OK(client_read(sessions[i], &answer, &error));
            assert_same_answer(&answer, &plain[i]);
            drafted += answer.done.drafted_tokens;
            accepted += answer.done.accepted_tokens;
            quern_session_close(sessions[i]);
        }
    }
    assert_int_equal(engine->draft.drafter->pages.active_bytes, 0);
    quern_engine_close(engine);
    scratch_close(&scratch);
    assert_true(drafted > 100);
    print_message("%d of %d accepted\n", accepted, drafted);
    return (double)accepted / drafted;
}

static void drafters_never_change_the_answer(void **state) {
    (void)state;
    // A model guesses its own greedy tokens; the few misses are guesses from the context.
    assert_true(check_answers("mlx-gemma4-e2b-4bit", NULL, 0) > 0.8);
    assert_true(check_answers("mlx-gemma4-e2b-4bit", NULL, 0.3f) > 0);
    // This one's context ends before the answer does.
    check_answers("mlx-qwen3-moe-4bit", MODELS "gguf-gemma3-q8_0", 0.3f);
    check_answers("mlx-gemma4-e2b-4bit", DRAFTERS "centroids", 1);
    check_answers("mlx-gemma4-moe-4bit", DRAFTERS "dense", 0.3f);
    // Recurrent state rolls back, in the model and in a drafter that has some too.
    assert_true(check_answers("mlx-qwen3.5-4bit", NULL, 0) > 0.8);
    double share = check_answers("mlx-qwen3.5-4bit", NULL, 0.3f);
    assert_true(share > 0 && share < 0.8);
    check_answers("gguf-qwen3.5-q8_0", NULL, 1);
    check_answers("gguf-qwen3-next-q8_0", NULL, 0.3f);
    // So do the keys of an index, and the n-grams that a row hashes.
    share = check_answers("mlx-qwen4-moe-4bit", NULL, 0.3f);
    assert_true(share > 0 && share < 0.8);
    check_answers("gguf-qwen4-exp-q8_0", NULL, 1);
}

static void a_drafter_that_does_not_fit_its_model_is_refused(void **state) {
    (void)state;
    quern_error error;
    quern_engine *engine;
    quern_engine_options options = {sizeof options, "cpu", .draft_model = DRAFTERS "dense"};
    ASSERT_FAILS(quern_engine_open(DRAFTERS "dense", NULL, &engine, &error),
                 QUERN_ERROR_UNSUPPORTED, "name it with `draft_model`");
    ASSERT_FAILS(quern_engine_open(MODELS "mlx-qwen3-nvfp4", &options, &engine, &error),
                 QUERN_ERROR_ARGUMENT, "the model is a qwen3");
    ASSERT_FAILS(quern_engine_open(MODELS "mlx-gemma4-e2b-4bit", &options, &engine, &error),
                 QUERN_ERROR_FORMAT, "cannot draft with");
}

static void the_length_of_a_draft_follows_its_cost(void **state) {
    (void)state;
    float sure[DRAFT_LIMIT], even[DRAFT_LIMIT];
    for (int i = 0; i < DRAFT_LIMIT; i++)
        sure[i] = 0.99f, even[i] = 0.5f;
    struct draft_costs costs = {0};
    assert_int_equal(draft_costs_choose(&costs, 1, sure, DRAFT_LIMIT, false).length, 0);
    draft_costs_record_step(&costs, 1, 0, 1);
    for (int i = 0; i < 30; i++)
        draft_costs_record_step(&costs, 1, 4, 1.4);
    assert_int_equal(draft_costs_choose(&costs, 1, sure, DRAFT_LIMIT, false).length, DRAFT_LIMIT);
    // 1.75 tokens for 1.2 steps beats 1.5 for 1.1 and 1.875 for 1.3.
    assert_int_equal(draft_costs_choose(&costs, 1, even, DRAFT_LIMIT, false).length, 2);
    // 1.15 tokens for 1.1 steps is too little to prepare a new shape of batch for.
    assert_int_equal(draft_costs_choose(&costs, 1, (float[]){0.15f}, 1, false).length, 0);
    for (int i = 0; i < 30; i++)
        draft_costs_record_step(&costs, 1, 4, 4);
    assert_int_equal(draft_costs_choose(&costs, 1, even, DRAFT_LIMIT, false).length, 0);
    for (int i = 0; i < 500; i++)
        draft_costs_record_step(&costs, 1, 0, 1);
    assert_true(draft_costs_choose(&costs, 1, even, DRAFT_LIMIT, false).length > 0);
}

// As on a GPU, where two rows cost far more than one, and sixteen little more than two.
static void a_dear_short_draft_does_not_rule_out_long_ones(void **state) {
    (void)state;
    float likely[DRAFT_LIMIT], even[DRAFT_LIMIT];
    for (int i = 0; i < DRAFT_LIMIT; i++)
        likely[i] = 0.9f, even[i] = 0.5f;
    struct draft_costs costs = {0};
    draft_costs_record_step(&costs, 1, 0, 1);
    assert_int_equal(draft_costs_choose(&costs, 1, even, DRAFT_LIMIT, false).length, 2);
    draft_costs_record_step(&costs, 1, 2, 3.5);
    assert_int_equal(draft_costs_choose(&costs, 1, even, DRAFT_LIMIT, false).length, 0);
    assert_true(draft_costs_choose(&costs, 1, likely, DRAFT_LIMIT, false).length > 4);
    uint64_t seed = 1;
    for (int i = 0; i < 100; i++) {
        int drafted = 1 + (int)(random_next(&seed) % DRAFT_LIMIT);
        draft_costs_record_step(&costs, 1, drafted, 1.6 + 0.03 * drafted);
    }
    assert_float_equal(costs.entry_cost, 0.6, 0.02);
    assert_float_equal(costs.row_cost, 0.03, 0.005);
    draft_costs_record_step(&costs, 1, 2, 50);
    assert_true(costs.entry_cost < 1);
}

// QUERN_TEST_DEVICE=cuda or vulkan runs these on a GPU.
int main(void) {
    const char *named = getenv("QUERN_TEST_DEVICE");
    if (named && (!strcmp(named, "cuda") || !strcmp(named, "vulkan")))
        device = named;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(assistants_give_the_logits_of_transformers),
        cmocka_unit_test(mtp_heads_give_the_logits_of_their_references),
        cmocka_unit_test(drafters_never_change_the_answer),
        cmocka_unit_test(a_drafter_that_does_not_fit_its_model_is_refused),
        cmocka_unit_test(the_length_of_a_draft_follows_its_cost),
        cmocka_unit_test(a_dear_short_draft_does_not_rule_out_long_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

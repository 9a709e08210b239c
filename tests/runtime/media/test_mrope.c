// After an image, a model with M-RoPE rotates by positions that lag the cache's. However a request
// comes by its state, its answer must be that of a cold run, which test_qwen_vision.py holds
// against transformers.
#include "base/numbers.h"
#include "engine/engine.h"
#include "support/check.h"
#include "support/client.h"
#include "support/noise_files.h"

// The tiny towers have cells of 8 pixels, so the picture is 11 by 7 soft tokens.
enum { WIDE = 11, HIGH = 7, CELL = 8, LAG = WIDE * HIGH - WIDE, PROMPT_LIMIT = 300 };

static const char *const models[] = {"../towers/mlx-qwen3.5", "../towers/mlx-qwen3-vl"};

static int random_below(uint64_t *seed, int limit) {
    return (int)(random_next(seed) % (uint64_t)limit);
}

struct question {
    int32_t tokens[PROMPT_LIMIT];
    struct buffer picture;
    quern_media media;
    quern_request request;
};

// A few tokens, a picture, and text up to `length`. Free the picture.
static void ask(struct question *question, quern_engine *engine, int seed, int length, int reply) {
    client_random_tokens((uint64_t)seed, question->tokens, length);
    for (int i = 0; i < length; i++)
        question->tokens[i] = MAX(question->tokens[i], 10); // past the special ones
    question->tokens[2 + seed] = quern_engine_describe(engine)->image_token;
    question->picture = noise_png((uint64_t)seed, WIDE * CELL, HIGH * CELL);
    question->media =
        (quern_media){sizeof(quern_media), QUERN_MEDIA_IMAGE, .data = question->picture.data,
                      .data_size = question->picture.length};
    question->request = client_request(engine, question->tokens, length, reply);
    question->request.media = &question->media;
    question->request.media_count = 1;
    question->request.no_draft = 1;
}

static struct answer cold_answer(quern_engine *engine, quern_request request) {
    request.no_reuse = request.no_draft = 1;
    return client_generate(engine, request);
}

// Counts as transformers does: one part after another, each from the last one's largest coordinate.
static void coordinates_follow_the_parts_of_a_prompt(void **state) {
    (void)state;
    enum { SPANS = 4, LENGTH = SPANS * (3 + 6 * 6) + 5 };
    for (uint64_t trial = 0, seed = 1; trial < 200; trial++) {
        struct soft_span spans[SPANS];
        int32_t expected[LENGTH][ROPE_AXES], got[LENGTH][ROPE_AXES];
        int length = 0, next = 0;
        for (int s = 0; s <= SPANS; s++) {
            for (int text = random_below(&seed, 4); text > 0; text--, next++)
                memcpy(expected[length++], (int32_t[]){next, next, next}, sizeof *expected);
            if (s == SPANS)
                break;
            int columns = random_below(&seed, 7), lines = 1 + random_below(&seed, 6), start = next;
            spans[s] = (struct soft_span){length, MAX(columns, 1) * lines, .grid_columns = columns};
            for (int y = 0; y < lines; y++)
                for (int x = 0; x < MAX(columns, 1); x++) {
                    int32_t in_grid[] = {start, start + y, start + x}, plain[] = {next, next, next};
                    memcpy(expected[length++], columns ? in_grid : plain, sizeof *expected);
                    next = MAX(next, start + MAX(x, y) + 1);
                }
        }
        int first = random_below(&seed, length), count = 1 + random_below(&seed, length - first);
        soft_coordinates(&(struct soft_tokens){.spans = spans, .count = SPANS}, first, count, got);
        assert_memory_equal(got, expected + first, (size_t)count * sizeof *got);
    }
}

static void a_prompt_resumes_after_its_image(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct scratch scratch;
        scratch_open(&scratch);
        quern_engine *engine =
            client_engine(client_model(&scratch, models[i]), (quern_engine_options){0});
        static struct question question;
        ask(&question, engine, 1, 300, 8);
        client_generate(engine, question.request);
        question.tokens[290] = 10 + (question.tokens[290] + 1) % 80; // an edit near its end
        struct answer warm = client_generate(engine, question.request);
        struct answer cold = cold_answer(engine, question.request);
        assert_true(warm.done.cached_tokens > 2 * WIDE * HIGH);
        assert_same_answer(&warm, &cold);
        buffer_free(&question.picture);
        quern_engine_close(engine);
        scratch_close(&scratch);
    }
}

static void preempted_requests_keep_their_positions(void **state) {
    (void)state;
    enum { STREAMS = 4 };
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct scratch scratch;
        scratch_open(&scratch);
        quern_engine *engine = client_smallest_engine(client_model(&scratch, models[i]), 4608, 32);
        // They share a prompt, since a second picture would wait until its tower had room.
        static struct question question;
        static struct answer answers[STREAMS];
        quern_session *sessions[STREAMS];
        ask(&question, engine, 1, 100, 1200);
        for (int k = 0; k < STREAMS; k++) {
            question.request.seed = (uint64_t)k + 1;
            client_start(sessions[k] = client_session(engine), &question.request);
        }
        quern_error error;
        for (int k = 0; k < STREAMS; k++)
            ASSERT_OK(client_read(sessions[k], &answers[k], &error));
        assert_true(client_stats(engine).preemptions > 0);
        for (int k = 0; k < STREAMS; k++) {
            question.request.seed = (uint64_t)k + 1;
            struct answer cold = cold_answer(engine, question.request);
            assert_same_answer(&answers[k], &cold);
            quern_session_close(sessions[k]);
        }
        buffer_free(&question.picture);
        quern_engine_close(engine);
        scratch_close(&scratch);
    }
}

// A head that rotated by the cache's positions would not change the answer, only guess worse.
static void an_mtp_head_drafts_at_the_lagging_positions(void **state) {
    (void)state;
    quern_engine *engine =
        client_engine("tests/fixtures/towers/gguf-qwen3.5/model.gguf", (quern_engine_options){0});
    static struct question question;
    ask(&question, engine, 1, 10, 60);
    struct answer cold = cold_answer(engine, question.request);
    question.request.no_draft = 0;
    // As if plain steps took for ever, so that drafting always seems to pay.
    engine->scheduler->speculation.costs = (struct draft_costs){.sequences = 1, 1e9};
    struct answer drafted = client_generate(engine, question.request);
    assert_same_answer(&drafted, &cold);
    const struct executor *head = &engine->draft.executor;
    assert_true(drafted.done.drafted_tokens > 0 && head->program->ropes[0].multimodal);
    for (int axis = 0; axis < ROPE_AXES; axis++)
        assert_int_equal(head->coordinates[0][axis], head->positions[0] - LAG);
    buffer_free(&question.picture);
    quern_engine_close(engine);
}

static void embeddings_are_text_and_cannot_stand_for_an_image(void **state) {
    (void)state;
    quern_engine *engine =
        client_engine("tests/fixtures/towers/mlx-qwen3-vl", (quern_engine_options){0});
    int32_t tokens[] = {20, 21, 22};
    struct answer plain = client_generate(engine, client_request(engine, tokens, 3, 5));

    float row[64];
    struct error fault;
    struct tensor table = tensor_slice(&engine->program.matrices[0].source, tokens[1], 1);
    assert_int_equal(tensor_read_floats(&table, row, &fault), STATUS_OK);
    quern_media media = {sizeof media, QUERN_MEDIA_EMBEDDINGS, .embeddings = row,
                         .embedding_rows = 1};
    tokens[1] = QUERN_TOKEN_EMBEDDINGS;
    quern_request request = client_request(engine, tokens, 3, 5);
    request.media = &media;
    request.media_count = 1;
    struct answer supplied = client_generate(engine, request);
    assert_same_answer(&supplied, &plain);

    quern_error error;
    quern_session *session = client_session(engine);
    media.kind = QUERN_MEDIA_IMAGE;
    tokens[1] = quern_engine_describe(engine)->image_token;
    ASSERT_FAILS(quern_session_start(session, &request, &error), QUERN_ERROR_UNSUPPORTED,
                 "an image's shape");
    quern_session_close(session);
    quern_engine_close(engine);
}

int main(int count, char **arguments) {
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(coordinates_follow_the_parts_of_a_prompt),
        cmocka_unit_test(a_prompt_resumes_after_its_image),
        cmocka_unit_test(preempted_requests_keep_their_positions),
        cmocka_unit_test(an_mtp_head_drafts_at_the_lagging_positions),
        cmocka_unit_test(embeddings_are_text_and_cannot_stand_for_an_image),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

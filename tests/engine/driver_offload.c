// Models too large for a GPU, through whole engines. The mock gives the CPU's bits, so every answer
// must equal the CPU's. The models are those that test_offload.py writes:
//   driver_offload mock MIXTURE DENSE LARGE_MIXTURE MIXTURE_WITH_TOWER
//   driver_offload DEVICE MIXTURE DENSE
#include "base/numbers.h"
#include "engine/devices.h"
#include "engine/engine.h"
#include "runtime/experts/expert_reader.h"
#include "support/check.h"
#include "support/client.h"
#include "support/mock_gpu.h"
#include "support/noise_files.h"
#include "support/runner.h"

#include <unistd.h>

#define MODELS "tests/fixtures/models/"

// What the plan sets aside for a driver, and for the program on the host. The mock uses neither.
enum { DRIVER = 256 << 20, PROGRAM = 64 << 20 };
enum { PROMPT = 100, CONTEXT = 128, STREAMS = 3, UNSPLIT = 1000 };

static const char *device, *mixture, *large_mixture, *sighted_mixture, *dense;

static quern_engine_options small(quern_engine_options options) {
    options.size = sizeof options;
    options.threads = 2;
    options.context = options.context ? options.context : CONTEXT;
    options.batch_rows = options.batch_rows ? options.batch_rows : 32;
    return options;
}

// With the least GPU memory, in steps of 4 kB, at which `layers` fit; or for 0, at which any plan
// does; or for UNSPLIT, at which the CPU gets no part. NULL if no budget gives just that split.
static quern_engine *open_tight(const char *path, quern_engine_options options, int layers) {
    struct error error;
    quern_engine *best = NULL;
    options = small(options);
    for (uint64_t low = 0, high = 4096; low < high;) {
        uint64_t middle = (low + high) / 2;
        options.gpu_memory = DRIVER + 4096 * middle;
        quern_engine *engine;
        enum status status = engine_open(path, &options, mock_gpu_open, &engine, &error);
        REQUIRE(status == STATUS_OK || strstr(error.message, "GPU memory"), "%s", error.message);
        int got = engine ? quern_engine_describe(engine)->gpu_layers : 0;
        bool enough = engine && (!got || got >= layers);
        quern_engine_close(enough ? best : engine);
        best = enough ? engine : best;
        *(enough ? &high : &low) = middle + !enough;
    }
    if (best && (!layers || layers == UNSPLIT || quern_engine_describe(best)->gpu_layers == layers))
        return best;
    quern_engine_close(best);
    return NULL;
}

static void assert_within_budget(const quern_engine *engine) {
    const quern_engine_info *info = quern_engine_describe(engine);
    struct mock_gpu_use use = mock_gpu_use(engine->cards.backends[0]);
    assert_in_range(use.device_peak, info->weight_bytes, info->memory_budget - DRIVER);
    assert_in_range(use.pinned, 0, info->host_weight_bytes);
}

// Several streams at once, which may have to take turns; then the first again, from the cache.
// Returns how many drafted tokens were checked.
static int check_answers(quern_engine *engine, quern_engine *resident) {
    int32_t prompts[STREAMS][PROMPT];
    quern_session *sessions[STREAMS];
    struct answer expected[STREAMS], answer;
    int drafted = 0;
    // As if plain steps took for ever, so that drafting always seems to pay.
    engine->scheduler->speculation.costs = (struct draft_costs){.sequences = STREAMS, 1e9};
    for (int i = 0; i < STREAMS; i++) {
        client_random_tokens((uint64_t)i, prompts[i], PROMPT);
        expected[i] =
            client_generate(resident, client_request(resident, prompts[i], PROMPT >> i, 20));
    }
    for (int i = 0; i < STREAMS; i++) {
        quern_request request = client_request(engine, prompts[i], PROMPT >> i, 20);
        client_start(sessions[i] = client_session(engine), &request);
    }
    for (int i = 0; i < STREAMS; i++) {
        quern_error error;
        ASSERT_OK(client_read(sessions[i], &answer, &error));
        assert_same_answer(&answer, &expected[i]);
        drafted += answer.done.drafted_tokens;
        quern_session_close(sessions[i]);
    }
    answer = client_generate(engine, client_request(engine, prompts[0], PROMPT, 20));
    assert_same_answer(&answer, &expected[0]);
    assert_within_budget(engine);
    return drafted;
}

static quern_engine *open_mixture(const quern_engine *tightest, int more_slots, int pinned_slots) {
    struct error error;
    const struct backend *gpu = tightest->backend;
    const struct program *program = &tightest->program;
    uint64_t host = DRIVER + PROGRAM + expert_reader_size(program) +
                    expert_slots_bytes(gpu, program, pinned_slots);
    host += DIVIDE_UP(host, 15); // a sixteenth of the budget is left for requests
    quern_engine_options options = small((quern_engine_options){
        .gpu_memory = tightest->memory.budget + expert_slots_bytes(gpu, program, more_slots),
        .memory = host});
    quern_engine *engine;
    ASSERT_OK(engine_open(mixture, &options, mock_gpu_open, &engine, &error));
    const quern_engine_info *info = quern_engine_describe(engine);
    assert_int_equal(info->expert_slots, MIN(pinned_slots, info->experts));
    assert_in_range(info->gpu_expert_slots, EXPERT_SPARE_SLOTS + more_slots, info->experts - 1);
    return engine;
}

static void experts_flow_through_both_tiers_within_both_budgets(void **state) {
    (void)state;
    quern_engine *resident = client_engine(mixture, small((quern_engine_options){0}));
    quern_engine *tightest = open_tight(mixture, (quern_engine_options){0}, UNSPLIT);
    check_answers(tightest, resident);
    for (int pinned = 16; pinned <= 256; pinned *= 4) {
        quern_engine *engine = open_mixture(tightest, 48, pinned);
        check_answers(engine, resident);
        quern_engine_stats stats = client_stats(engine);
        assert_true(stats.gpu_expert_hits && stats.gpu_expert_bytes_copied);
        assert_int_equal(stats.expert_hits + stats.expert_misses, stats.gpu_expert_misses);
        assert_int_equal(stats.expert_bytes_read == 0, pinned == 256);
        quern_engine_close(engine);
    }
    struct error error;
    quern_engine *engine;
    quern_engine_options options =
        small((quern_engine_options){.gpu_memory = tightest->memory.budget, .memory = DRIVER});
    ASSERT_FAILS(engine_open(mixture, &options, mock_gpu_open, &engine, &error), STATUS_MEMORY,
                 "but has 256 MiB; more `memory`");
    quern_engine_close(tightest);
    quern_engine_close(resident);
}

static void a_prompts_scratch_holds_experts_while_a_reply_is_written(void **state) {
    (void)state;
    struct error error;
    quern_engine_options options = {sizeof options, .threads = 2, .context = CONTEXT,
                                    .batch_rows = CONTEXT, .gpu_memory = 1 << 30};
    quern_engine *resident, *engine;
    ASSERT_OK(engine_open(mixture, &options, mock_gpu_open, &resident, &error));
    options.gpu_memory -= resident->memory.kv_limit;
    ASSERT_OK(engine_open(mixture, &options, mock_gpu_open, &engine, &error));
    int32_t prompt[PROMPT];
    for (int round = 0; round < 4; round++) {
        client_random_tokens((uint64_t)round, prompt, PROMPT);
        quern_request request = client_request(engine, prompt, PROMPT, round % 2 ? 20 : 2);
        struct answer answer = client_generate(engine, request);
        struct answer expected = client_generate(resident, request);
        assert_same_answer(&answer, &expected);
        assert_int_equal(engine->executor.planned.rows[ROWS_ALL], round % 2 ? 16 : CONTEXT);
        // Whichever it is, less than a slab of the budget is unused.
        assert_in_range(options.gpu_memory - DRIVER - mock_gpu_use(engine->backend).device, 0,
                        expert_slots_bytes(engine->backend, &engine->program, 1));
    }
    assert_within_budget(engine);
    quern_engine_close(engine);
    quern_engine_close(resident);
}

static void an_integrated_gpu_has_one_budget_and_one_pool(void **state) {
    (void)state;
    struct error error;
    quern_engine *engine;
    quern_engine_options options = small((quern_engine_options){.memory = 1 << 30});
    ASSERT_OK(engine_open(dense, &options, mock_gpu_open_shared, &engine, &error));
    assert_int_equal(engine->memory.budget, options.memory);
    options.memory -= engine->memory.kv_limit;
    quern_engine_close(engine);
    ASSERT_FAILS(engine_open(dense, &options, mock_gpu_open_shared, &engine, &error), STATUS_MEMORY,
                 "memory shared with the GPU");

    options.memory = DRIVER + PROGRAM + (48 << 20);
    ASSERT_OK(engine_open(large_mixture, &options, mock_gpu_open_shared, &engine, &error));
    quern_engine *resident = client_engine(large_mixture, small((quern_engine_options){0}));
    int32_t prompt[] = {1, 2, 3};
    struct answer answer = client_generate(engine, client_request(engine, prompt, 3, 12));
    struct answer expected = client_generate(resident, client_request(resident, prompt, 3, 12));
    assert_same_answer(&answer, &expected);
    assert_int_equal(quern_engine_describe(engine)->expert_slots, EXPERT_SPARE_SLOTS);
    struct mock_gpu_use use = mock_gpu_use(engine->backend);
    assert_in_range(use.device_peak + use.pinned + expert_reader_size(&engine->program), 40 << 20,
                    48 << 20);
    quern_engine_close(resident);
    quern_engine_close(engine);
}

static quern_status ask_once(quern_engine *engine, quern_error *error) {
    int32_t prompt[PROMPT];
    client_random_tokens(9, prompt, PROMPT);
    quern_request request = client_request(engine, prompt, PROMPT, 20);
    quern_session *session = client_session(engine);
    quern_status status = quern_session_start(session, &request, error);
    if (status == QUERN_OK)
        status = client_read(session, &(struct answer){0}, error);
    quern_session_close(session);
    return status;
}

static void the_default_budget_leaves_room_for_the_screen(void **state) {
    (void)state;
    static const uint64_t mebibytes[][3] = {// free, asked for, and the budget
                                            {8192, 0, 7680},
                                            {24576, 0, 23552},
                                            {8192, 8192, 8192}};
    struct error error;
    quern_engine *engine;
    quern_engine_options options = small((quern_engine_options){0});
    ASSERT_OK(engine_open(dense, &options, mock_gpu_open, &engine, &error));
    for (size_t i = 0; i < COUNT_OF(mebibytes); i++) {
        struct memory_plan plan;
        struct memory_options memory = {.gpu_memory = mebibytes[i][1] << 20,
                                        .model_context = CONTEXT};
        engine->backend->free_memory = mebibytes[i][0] << 20;
        ASSERT_OK(memory_plan_make(engine->backend, &engine->program, &memory, &plan, &error));
        assert_int_equal(plan.budget, mebibytes[i][2] << 20);
    }
    quern_engine_close(engine);
}

// The first request leaves the plan narrow and the slots filling the budget. Then the pages and the
// wider plan of longer prompts can come only out of the slots.
static void experts_make_way_when_another_program_fills_the_gpu(void **state) {
    (void)state;
    struct error error;
    quern_engine_options options = {sizeof options, .threads = 2, .context = CONTEXT,
                                    .batch_rows = CONTEXT, .gpu_memory = 1 << 30};
    quern_engine *resident, *engine;
    ASSERT_OK(engine_open(mixture, &options, mock_gpu_open, &resident, &error));
    options.gpu_memory -= resident->memory.kv_limit;
    ASSERT_OK(engine_open(mixture, &options, mock_gpu_open, &engine, &error));
    client_generate(engine, client_request(engine, (int32_t[]){1, 2, 3}, 3, 12));
    mock_gpu_leave(engine->backend, 0);
    check_answers(engine, resident);
    assert_true(mock_gpu_use(engine->backend).refusals > 0);
    quern_engine_close(engine);
    quern_engine_close(resident);
}

// There is room for two sequences, which is far less than a slab.
static void requests_take_turns_when_another_program_fills_the_gpu(void **state) {
    (void)state;
    struct error error;
    quern_engine_options options = small((quern_engine_options){0});
    quern_engine *resident = client_engine(dense, options), *engine;
    ASSERT_OK(engine_open(dense, &options, mock_gpu_open, &engine, &error));
    mock_gpu_leave(engine->backend,
                   pages_sequence_bytes(&engine->scheduler->pages, CONTEXT, 32) * 2);
    check_answers(engine, resident);
    assert_true(mock_gpu_use(engine->backend).refusals > 0);
    quern_engine_close(engine);
    quern_engine_close(resident);
}

// Last of those on the mixture, since it damages the file.
static void a_failed_copy_or_read_fails_only_its_request(void **state) {
    (void)state;
    quern_error error;
    quern_engine *resident = client_engine(mixture, small((quern_engine_options){0}));
    quern_engine *tightest = open_tight(mixture, (quern_engine_options){0}, UNSPLIT);
    quern_engine *engine = open_mixture(tightest, 32, 32);
    for (int copies = 0; copies < 30; copies += 5) {
        mock_gpu_fail_upload(engine->backend, copies);
        ASSERT_FAILS(ask_once(engine, &error), QUERN_ERROR_DEVICE, "failed to copy");
    }
    check_answers(engine, resident);
    const struct file *file = engine->program.expert_sets[0].experts[0][0].source.planes[0].file;
    assert_int_equal(truncate(mixture, (off_t)file->size / 2), 0);
    ASSERT_FAILS(ask_once(engine, &error), QUERN_ERROR_IO, "has changed on disk");
    check_answers(tightest, resident); // which has all of them in pinned memory
    quern_engine_close(engine);
    quern_engine_close(tightest);
    quern_engine_close(resident);
}

// Images: supplied rows that see each other. Every exported value must agree with the CPU's.
static void check_supplied_rows(quern_engine *engine, double tolerance) {
    struct device cpu = {.pool = engine->pool, .backend = engine->backend};
    struct device split = {.pool = engine->pool, .backend = engine_model_backend(engine)};
    struct runner *whole = runner_open(&cpu, &engine->program, NULL);
    struct runner *joined = runner_open(&split, &engine->program, NULL);
    whole->supplied_every = joined->supplied_every = 3;
    const struct span spans[] = {{0, 0, 50, 3, 40}, {1, 0, 9, 0, 0}, {0, 50, 1, 1, 0}};
    runner_compare(joined, whole, spans, 2, tolerance, "a split");
    runner_compare(joined, whole, spans + 2, 1, tolerance, "a split");
    runner_close(joined);
    runner_close(whole);
}

static void every_split_gives_the_same_answers(void **state) {
    (void)state;
    // Bit n: the GPU can have n layers. Those that share a cache stay together.
    const struct {
        const char *path;
        unsigned splits;
    } cases[] = {{dense, 0x11e},
                 {MODELS "mlx-gemma3-4bit", 0xfe},
                 {MODELS "gguf-gemma4-12b-bf16", 0x6},
                 {MODELS "gguf-mistral-q8_0", 0x6},
                 {MODELS "mlx-qwen2-every-width", 0x6}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        quern_engine *resident = client_engine(cases[i].path, small((quern_engine_options){0}));
        unsigned splits = 0;
        for (int layers = 1; layers <= quern_engine_describe(resident)->layers; layers++) {
            quern_engine *engine = open_tight(cases[i].path, (quern_engine_options){0}, layers);
            if (!engine)
                continue;
            splits |= 1u << layers;
            // Between layers, only the stream and the inputs of later layers cross over.
            assert_int_equal(engine->split.stages[2].program.lookup_count,
                             i == 0 && layers < 8 ? 3 : 1);
            check_answers(engine, resident);
            check_supplied_rows(engine, 0);
            quern_engine_close(engine);
        }
        assert_int_equal(splits, cases[i].splits);
        quern_engine_close(resident);
    }
}

// Its 64 soft tokens see each other in a model with two-way images.
static quern_request about_picture(quern_engine *engine, int32_t prompt[4], quern_media *media,
                                   const struct buffer *picture, int max_tokens) {
    memcpy(prompt, (int32_t[]){8, 9, quern_engine_describe(engine)->image_token, 7},
           4 * sizeof *prompt);
    *media = (quern_media){sizeof *media, QUERN_MEDIA_IMAGE, .data = picture->data,
                           .data_size = picture->length};
    quern_request request = client_request(engine, prompt, 4, max_tokens);
    request.media = media;
    request.media_count = 1;
    request.image_budget = 70;
    return request;
}

// The first has per-layer inputs, the second's images see both ways, and the others have M-RoPE.
static void towers_run_beside_a_split(void **state) {
    (void)state;
    static const char *const models[] = {"../towers/mlx-edge", "../towers/mlx-large",
                                         "../towers/mlx-qwen3-vl", "../towers/mlx-qwen3.5"};
    struct buffer picture = noise_png(1, 96, 96);
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct scratch scratch;
        scratch_open(&scratch);
        const char *model = client_model(&scratch, models[i]);
        quern_engine_options options = {.context = i < 2 ? 2048 : CLIENT_CONTEXT,
                                        .batch_rows = 128};
        quern_engine *engines[] = {client_engine(model, small(options)),
                                   open_tight(model, options, 0)};
        REQUIRE(engines[1] && engines[1]->memory.gpu_caches, "%s is not split", models[i]);
        struct answer answers[2];
        int32_t prompt[4];
        quern_media media;
        for (int k = 0; k < 2; k++)
            answers[k] =
                client_generate(engines[k], about_picture(engines[k], prompt, &media, &picture, 5));
        assert_same_answer(&answers[1], &answers[0]);
        assert_within_budget(engines[1]);
        quern_engine_close(engines[0]);
        quern_engine_close(engines[1]);
        scratch_close(&scratch);
    }
    buffer_free(&picture);
}

static void a_split_without_room_for_a_wide_step_asks_for_more_context(void **state) {
    (void)state;
    struct scratch scratch;
    scratch_open(&scratch);
    const char *model = client_model(&scratch, "../towers/mlx-large");
    struct buffer picture = noise_png(1, 96, 96);
    for (int context = CONTEXT; context <= CLIENT_CONTEXT; context *= 64) {
        quern_error error;
        int32_t prompt[4];
        quern_media media;
        quern_engine *engine = open_tight(model, (quern_engine_options){.context = context}, 0);
        assert_true(engine->memory.gpu_caches);
        quern_request request = about_picture(engine, prompt, &media, &picture, 1);
        quern_session *session = client_session(engine);
        client_start(session, &request);
        quern_status status = client_read(session, &(struct answer){0}, &error);
        if (context == CONTEXT)
            ASSERT_FAILS(status, QUERN_ERROR_MEMORY, "a larger `context`");
        else
            ASSERT_OK(status);
        assert_within_budget(engine);
        quern_session_close(session);
        quern_engine_close(engine);
    }
    buffer_free(&picture);
    scratch_close(&scratch);
}

// Two pictures arrive beside a text's reply; in the second round they find the plan narrowed.
static void check_pictures(quern_engine *engine, quern_engine *resident) {
    for (int round = 0; round < 2; round++) {
        int32_t prompts[STREAMS][4];
        quern_media media[STREAMS];
        struct buffer pictures[STREAMS];
        quern_request requests[STREAMS];
        quern_session *sessions[STREAMS];
        for (int i = 0; i < STREAMS; i++) {
            pictures[i] = noise_png((uint64_t)round * STREAMS + (uint64_t)i, 24, 24);
            requests[i] = about_picture(engine, prompts[i], &media[i], &pictures[i], 20);
            if (i == 0)
                requests[i] = client_request(engine, prompts[i], 2, 60);
            requests[i].no_draft = 1;
            client_start(sessions[i] = client_session(engine), &requests[i]);
        }
        for (int i = 0; i < STREAMS; i++) {
            quern_error error;
            struct answer answer, expected = client_generate(resident, requests[i]);
            ASSERT_OK(client_read(sessions[i], &answer, &error));
            assert_same_answer(&answer, &expected);
            quern_session_close(sessions[i]);
            buffer_free(&pictures[i]);
        }
        assert_int_equal(engine->executor.planned.rows[ROWS_ALL], NARROWEST_ROWS);
    }
}

static void towers_and_wide_steps_evict_experts(void **state) {
    (void)state;
    struct error error;
    quern_engine *resident =
        client_engine(sighted_mixture, small((quern_engine_options){.memory = 1 << 30}));
    const struct program *program = &resident->program;
    uint64_t room = (1 << 30) - resident->memory.kv_limit - PROGRAM + (6 << 20) -
                    weights_expert_size(resident->backend, program) +
                    expert_slots_bytes(resident->backend, program, EXPERT_SPARE_SLOTS);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        quern_engine *engine;
        quern_engine_options options =
            small((quern_engine_options){.device = "cpu", .gpu_memory = DRIVER + room});
        options.memory = on_gpu ? 1 << 30 : PROGRAM + expert_reader_size(program) + room;
        ASSERT_OK(
            engine_open(sighted_mixture, &options, on_gpu ? mock_gpu_open : NULL, &engine, &error));
        assert_true(engine->experts.count);
        check_pictures(engine, resident);
        // An idle tower would cost slots.
        assert_int_equal(engine->media->encoder.towers[MEDIUM_IMAGE].weights.size, 0);
        if (on_gpu)
            assert_within_budget(engine);
        quern_engine_close(engine);
    }
    quern_engine_close(resident);
}

static void drafters_run_beside_a_split(void **state) {
    (void)state;
    const char *drafters[] = {"tests/fixtures/drafters/centroids", MODELS "gguf-gemma3-q8_0"};
    quern_engine *resident = client_engine(dense, small((quern_engine_options){0}));
    for (size_t i = 0; i < COUNT_OF(drafters); i++) {
        quern_engine *engine =
            open_tight(dense, (quern_engine_options){.draft_model = drafters[i]}, 3);
        REQUIRE(engine, "no split with %s", drafters[i]);
        assert_true(check_answers(engine, resident) > 0);
        quern_engine_close(engine);
    }
    // The caches that an assistant reads stay with it.
    assert_null(open_tight(dense, (quern_engine_options){.draft_model = drafters[0]}, 8));
    quern_engine_close(resident);
}

// A wrong cache would not change the answer, only the guesses.
static void an_assistant_guesses_as_it_does_without_a_split(void **state) {
    (void)state;
    quern_engine_options options = {.draft_model = "tests/fixtures/drafters/centroids"};
    quern_engine *engines[] = {client_engine(dense, small(options)), open_tight(dense, options, 3)};
    float states[2][64];
    for (int i = 0; i < 2; i++) {
        struct error error;
        int32_t prompt[PROMPT];
        client_random_tokens(1, prompt, PROMPT);
        engines[i]->scheduler->speculation.costs = (struct draft_costs){.sequences = 1, 1e9};
        quern_request request = client_request(engines[i], prompt, PROMPT, 3);
        assert_true(client_generate(engines[i], request).done.drafted_tokens > 0);
        struct engine_drafter *draft = &engines[i]->draft;
        ASSERT_OK(executor_read(&draft->executor, draft->links.next_state, 0, states[i], &error));
        quern_engine_close(engines[i]);
    }
    assert_memory_equal(states[0], states[1], sizeof states[0]);
}

static void stored_pages_come_back_only_to_the_same_split(void **state) {
    (void)state;
    struct scratch scratch;
    scratch_open(&scratch);
    int32_t prompt[PROMPT];
    client_random_tokens(1, prompt, PROMPT);
    quern_engine *resident = client_engine(dense, small((quern_engine_options){0}));
    struct answer expected = client_generate(resident, client_request(resident, prompt, PROMPT, 4));
    quern_engine_close(resident);
    // Layers on the GPU, or 0 for the CPU alone; and the tokens that are found.
    static const int runs[][2] = {{1, 0}, {1, 96}, {3, 0}, {0, 0}, {8, 0}, {3, 96}, {8, 96}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        quern_engine_options options = {.cache_dir = scratch.folder, .context = 256};
        quern_engine *engine = runs[i][0] ? open_tight(dense, options, runs[i][0])
                                          : client_engine(dense, small(options));
        struct answer answer = client_generate(engine, client_request(engine, prompt, PROMPT, 4));
        assert_same_answer(&answer, &expected);
        assert_int_equal(answer.done.cached_tokens, runs[i][1]);
        quern_engine_close(engine);
    }
    scratch_close(&scratch);
}

static void a_split_that_the_host_cannot_hold_is_refused(void **state) {
    (void)state;
    struct error error;
    quern_engine *engine = open_tight(dense, (quern_engine_options){0}, 2);
    quern_engine_options options = small(
        (quern_engine_options){.gpu_memory = engine->memory.budget, .memory = DRIVER + PROGRAM});
    quern_engine_close(engine);
    ASSERT_FAILS(engine_open(dense, &options, mock_gpu_open, &engine, &error), STATUS_MEMORY,
                 "but has 320 MiB; more `memory`");
}

// What a driver's context seems to take depends on other programs, and by more than these models.
static enum status open_without_context(const struct backend_options *options,
                                        struct backend **backend, struct error *error) {
    TRY(device_open(device, options, backend, error));
    (*backend)->own_memory = 0;
    return STATUS_OK;
}

// Opens the model twice on the real device: whole, and without room for all experts or layers.
static void open_both(const char *path, quern_engine **resident, quern_engine **engine) {
    struct error error;
    quern_engine_options options = small((quern_engine_options){0});
    ASSERT_OK(engine_open(path, &options, open_without_context, resident, &error));
    const quern_engine *whole = *resident;
    struct memory_plan plan = whole->memory;
    struct memory_options memory = {.gpu_memory = plan.budget - plan.kv_limit,
                                    .model_context = CONTEXT,
                                    .context = CONTEXT,
                                    .rows = options.batch_rows,
                                    .cpu = whole->cpu};
    while (!plan.expert_bytes && plan.gpu_caches % whole->program.cache_count == 0) {
        memory.gpu_memory -= whole->memory.weight_bytes / 4;
        ASSERT_OK(memory_plan_make(whole->backend, &whole->program, &memory, &plan, &error));
    }
    options.gpu_memory = memory.gpu_memory;
    ASSERT_OK(engine_open(path, &options, open_without_context, engine, &error));
}

static void a_real_gpu_that_is_fed_experts_gives_its_resident_answers(void **state) {
    (void)state;
    quern_engine *resident, *engine;
    open_both(mixture, &resident, &engine);
    int32_t prompt[40];
    client_random_tokens(1, prompt, COUNT_OF(prompt));
    quern_request request = client_request(engine, prompt, COUNT_OF(prompt), 14);
    request.no_draft = 1;
    struct answer expected = client_generate(resident, request);
    uint64_t budget = engine->memory.budget;
    uint64_t slab = expert_slots_bytes(engine->backend, &engine->program, 1);
    // Threads, the bus and the budget move experts between the CPU, the bus and the slots.
    const quern_engine_options others[] = {
        {.threads = 1, .bus_rate = 10000000, .gpu_memory = budget},
        {.threads = 3, .bus_rate = 1000000000, .gpu_memory = budget - 2 * slab}};
    for (size_t i = 0; i <= COUNT_OF(others); i++) {
        struct answer answer = client_generate(engine, request);
        assert_same_answer(&answer, &expected);
        assert_true(answer.done.gpu_expert_hits && answer.done.gpu_expert_misses);
        assert_int_equal(engine->executor.planned.rows[ROWS_ALL], NARROWEST_ROWS);
        quern_engine_close(engine);
        if (i == COUNT_OF(others))
            break;
        struct error error;
        quern_engine_options options = small(others[i]);
        options.threads = others[i].threads;
        ASSERT_OK(engine_open(mixture, &options, open_without_context, &engine, &error));
    }
    quern_engine_close(resident);
}

static void a_split_with_a_real_gpu_follows_the_cpu(void **state) {
    (void)state;
    quern_engine *resident, *engine;
    open_both(dense, &resident, &engine);
    assert_in_range(quern_engine_describe(engine)->gpu_layers, 1, 4);
    check_supplied_rows(engine, 0.12); // the bound on any row of a quantised tiny model
    quern_engine_close(engine);
    quern_engine_close(resident);
}

int main(int count, char **arguments) {
    if (count < 4)
        return 2;
    device = arguments[1];
    mixture = arguments[2];
    dense = arguments[3];
    const struct CMUnitTest real[] = {
        cmocka_unit_test(a_real_gpu_that_is_fed_experts_gives_its_resident_answers),
        cmocka_unit_test(a_split_with_a_real_gpu_follows_the_cpu),
    };
    if (strcmp(device, "mock") != 0)
        return cmocka_run_group_tests(real, NULL, NULL) != 0;
    if (count < 6)
        return 2;
    large_mixture = arguments[4];
    sighted_mixture = arguments[5];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(experts_flow_through_both_tiers_within_both_budgets),
        cmocka_unit_test(a_prompts_scratch_holds_experts_while_a_reply_is_written),
        cmocka_unit_test(an_integrated_gpu_has_one_budget_and_one_pool),
        cmocka_unit_test(the_default_budget_leaves_room_for_the_screen),
        cmocka_unit_test(experts_make_way_when_another_program_fills_the_gpu),
        cmocka_unit_test(requests_take_turns_when_another_program_fills_the_gpu),
        cmocka_unit_test(a_failed_copy_or_read_fails_only_its_request),
        cmocka_unit_test(every_split_gives_the_same_answers),
        cmocka_unit_test(towers_run_beside_a_split),
        cmocka_unit_test(towers_and_wide_steps_evict_experts),
        cmocka_unit_test(a_split_without_room_for_a_wide_step_asks_for_more_context),
        cmocka_unit_test(drafters_run_beside_a_split),
        cmocka_unit_test(an_assistant_guesses_as_it_does_without_a_split),
        cmocka_unit_test(stored_pages_come_back_only_to_the_same_split),
        cmocka_unit_test(a_split_that_the_host_cannot_hold_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

// Experts that are read from disk, or copied to a GPU, must give the bits that resident ones give.
#include "base/numbers.h"
#include "models/checkpoint.h"
#include "models/models.h"
#include "runtime/experts/expert_cache.h"
#include "support/check.h"
#include "support/mock_gpu.h"
#include "support/rig.h"
#include "support/runner.h"
#include "support/scratch.h"

#include <stdio.h>
#include <unistd.h>

static struct device cpu = {"cpu", .threads = 2}, mock;

static struct expert_cache *open_cache(struct backend *backend, const struct program *program,
                                       bool uncached, int pinned_slots) {
    struct error error;
    struct expert_cache *cache;
    ASSERT_OK(expert_cache_open(backend, program,
                                (struct expert_cache_options){uncached, pinned_slots, 0}, &cache,
                                &error));
    return cache;
}

static void check_steps(struct runner *streamed, struct runner *resident,
                        struct expert_cache *cache, size_t slot_size) {
    static const int slots[] = {1, 2, 17, 19, 40, 5, 1000, 16, 23};
    struct error error;
    for (int i = 0, position = 0; i < 3 * (int)COUNT_OF(slots); i++) {
        ASSERT_OK(expert_cache_resize(cache, slots[i / 3] * slot_size, &error));
        int rows = i % 9 == 4 ? 300 : 1;
        struct span spans[] = {{0, position, rows, 1, 0}, {1, i, 1, 1, 0}};
        runner_compare(streamed, resident, spans, 2, 0, "streamed experts");
        position += rows;
        spans[0] = (struct span){0, position++, 1, 1, 0};
        runner_compare(streamed, resident, spans, 1, 0, "experts that are read ahead");
    }
    struct tier_counts counts = expert_cache_counts(cache).tiers[TIER_HOST];
    assert_true(counts.hits > 0 && counts.misses > 0 && counts.bytes > 0);
}

static void any_number_of_slots_gives_the_resident_logits(void **state) {
    (void)state;
    static const char *const models[] = {"mlx-gemma4-moe-4bit",      "mlx-gemma4-moe-mxfp4",
                                         "gguf-gemma4-moe-q4_0",     "mlx-qwen3-moe-4bit",
                                         "gguf-qwen3-moe-q4_0",      "mlx-qwen3.5-moe-4bit",
                                         "gguf-nemotron-h-moe-q8_0", "gguf-qwen4-exp-q8_0"};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct error error;
        struct checkpoint *checkpoint;
        struct program program;
        char path[128];
        snprintf(path, sizeof path, "tests/fixtures/models/%s", models[i]);
        ASSERT_OK(checkpoint_open(path, &checkpoint, &error));
        ASSERT_OK(model_build(checkpoint, 0, &program, &error));
        struct expert_cache *cache = open_cache(cpu.backend, &program, i % 2 == 0, 0);
        struct runner *streamed = runner_open(&cpu, &program, expert_cache_feed(cache));
        struct runner *resident = runner_open(&cpu, &program, NULL);
        check_steps(streamed, resident, cache, expert_slots_bytes(cpu.backend, &program, 1));
        runner_close(streamed);
        runner_close(resident);
        expert_cache_close(cache);
        program_free(&program);
        checkpoint_close(checkpoint);
    }
}

// Moves the weights from memory to a file in a new folder.
static void store_weights(struct rig *rig, struct scratch *scratch) {
    struct error error;
    scratch_open(scratch);
    const char *path = scratch_write(scratch, "weights", rig->bytes.data, rig->bytes.length);
    ASSERT_OK(file_open(&rig->file, path, &error));
}

// Three layers, each with more experts than several waves hold.
static void open_mixtures(struct rig *rig) {
    enum { EXPERTS = 40, WIDTH = 64 };
    const struct encoding q4_0 = {.kind = ENCODING_Q4_0}, f32 = {.kind = ENCODING_F32};
    rig_open(rig, 2);
    int x = rig_input(rig, ROWS_ALL, WIDTH);
    for (int layer = 0; layer < 3; layer++) {
        int set = rig_experts(rig, q4_0, q4_0, EXPERTS, WIDTH, 64);
        struct op_route route = {.matrix = rig_matrix(rig, f32, EXPERTS, WIDTH),
                                 .used = 8,
                                 .normalise = true,
                                 .expert_scales = NONE,
                                 .set = set};
        struct op_experts experts = {
            .set = set,
            .route = rig_op(rig, (struct op){OP_ROUTE, .in = x, .route = route}),
            .activation = ACTIVATION_SILU,
            .addend = x};
        x = rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = x, .experts = experts}));
    }
}

static void check_two_tiers(const struct device *gpu, const struct program *program, int pinned) {
    static const int slots[] = {16, 32, 80, 48, 144, 16, 64}, rows[] = {1, 1, 2, 1, 150, 1, 5, 1};
    struct error error;
    struct expert_cache *cache = open_cache(gpu->backend, program, pinned == 32, pinned);
    struct runner *streamed = runner_open(gpu, program, expert_cache_feed(cache));
    struct runner *resident = runner_open(gpu, program, NULL);
    int position = 0;
    for (size_t i = 0; i < COUNT_OF(slots); i++) {
        ASSERT_OK(expert_cache_resize(cache, expert_slots_bytes(gpu->backend, program, slots[i]),
                                      &error));
        for (size_t k = 0; k < COUNT_OF(rows); position += rows[k++])
            runner_compare(streamed, resident, &(struct span){0, position, rows[k], 0, 0}, 1, 0,
                           "uploaded experts");
    }
    struct expert_counts counts = expert_cache_counts(cache);
    struct tier_counts device = counts.tiers[TIER_DEVICE], host = counts.tiers[TIER_HOST];
    assert_true(device.hits > 0 && device.misses > 0 && device.wait_seconds > 0);
    uint64_t missed = device.misses *
                      backend_expert_offset(gpu->backend, program->expert_sets, EXPERT_PART_COUNT);
    assert_in_range(device.bytes, expert_cache_feed(cache)->place ? 1 : missed, missed);
    assert_int_equal(host.hits + host.misses, device.misses);
    assert_int_equal(host.misses == 0, pinned >= expert_slots_for_all(program));
    assert_int_equal(host.hits == 0, pinned == EXPERT_SPARE_SLOTS);
    runner_close(streamed);
    runner_close(resident);
    expert_cache_close(cache);
}

static void check_gpu(struct device *gpu) {
    static const int pinned[] = {16, 32, 96, 144};
    struct rig rig;
    struct scratch scratch;
    open_mixtures(&rig);
    store_weights(&rig, &scratch);
    for (size_t i = 0; i < COUNT_OF(pinned); i++)
        check_two_tiers(gpu, &rig.program, pinned[i]);
    rig_close(&rig);
    scratch_close(&scratch);
}

static void any_number_of_slots_in_two_tiers_gives_the_resident_bits(void **state) {
    (void)state;
    check_gpu(&mock);
    assert_int_equal(mock_gpu_use(mock.backend).waves, 40 / EXPERT_WAVE);
}

static void and_so_on_a_real_gpu(void **state) {
    (void)state;
    static const char *const names[] = {"cuda", "vulkan"};
    int found = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *only = getenv("QUERN_TEST_DEVICE");
        struct device gpu = {names[i], .threads = 2};
        if ((only && strcmp(only, gpu.name) != 0) || !device_try(&gpu))
            continue;
        check_gpu(&gpu);
        device_close(&gpu);
        found++;
    }
    if (!found)
        skip();
}

static enum status use_experts(const struct expert_feed *feed, int set, const int32_t *ids,
                               int count, struct error *error) {
    feed->request(feed->context, set, ids, count, false);
    int32_t delivered[128];
    void *slots[128];
    int total = 0;
    for (int wave = 1; wave; total += wave)
        TRY(feed->next(feed->context, delivered, slots, &wave, error));
    assert_int_equal(total, count);
    return STATUS_OK;
}

static void open_tiny_experts(struct rig *rig, int layers, int count) {
    const struct encoding q4_0 = {.kind = ENCODING_Q4_0};
    rig_open(rig, 1);
    for (int layer = 0; layer < layers; layer++)
        rig_experts(rig, q4_0, q4_0, count, 32, 32);
}

static void a_file_cut_short_fails_only_what_needs_it(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        struct error error;
        struct rig rig;
        struct scratch scratch;
        open_tiny_experts(&rig, 1, 40);
        store_weights(&rig, &scratch);
        struct backend *backend = variant < 2 ? cpu.backend : mock.backend;
        struct expert_cache *cache = open_cache(backend, &rig.program, variant % 2, 32);
        ASSERT_OK(expert_cache_resize(cache, 1 << 30, &error));
        const struct expert_feed *feed = expert_cache_feed(cache);
        assert_int_equal(truncate(rig.file.path, (off_t)rig.file.size - 100), 0);
        for (int attempt = 0; attempt < 2; attempt++)
            ASSERT_FAILS(use_experts(feed, 0, (int32_t[]){1, 2, 39}, 3, &error), STATUS_IO,
                         "weights is cut short");
        feed->request(feed->context, 0, (int32_t[]){5, 39}, 2, true); // and never collected
        ASSERT_OK(use_experts(feed, 0, (int32_t[]){1, 2, 5, 38}, 4, &error));
        if (backend == mock.backend)
            ASSERT_OK(backend->functions->finish_uploads(backend, &error));
        expert_cache_close(cache);
        rig_close(&rig);
        scratch_close(&scratch);
    }
}

// Uses experts of layer 0, expects `guess` in layer 1, and after a pause uses expert 7 there.
// Returns how many experts were read, or 0 if the guess was not.
static uint64_t guess_and_use(struct expert_cache *cache, int32_t first, int32_t guess,
                              size_t expert_bytes) {
    struct error error;
    const struct expert_feed *feed = expert_cache_feed(cache);
    uint64_t before = expert_cache_counts(cache).tiers[TIER_HOST].bytes;
    ASSERT_OK(use_experts(feed, 0, &first, 1, &error));
    feed->expect(feed->context, 1, &guess, 1);
    uint64_t early = expert_cache_counts(cache).tiers[TIER_HOST].bytes - before;
    usleep(2000);
    ASSERT_OK(use_experts(feed, 1, (int32_t[]){7}, 1, &error));
    uint64_t all = expert_cache_counts(cache).tiers[TIER_HOST].bytes - before;
    return early == 2 * expert_bytes ? all / expert_bytes : 0;
}

static void a_right_guess_is_read_once_and_a_wrong_one_gives_its_slot_back(void **state) {
    (void)state;
    struct error error;
    struct rig rig;
    struct scratch scratch;
    open_tiny_experts(&rig, 2, 40);
    store_weights(&rig, &scratch);
    size_t size =
        EXPERT_PART_COUNT * tensor_bytes(&rig.program.expert_sets->experts[0]->source, 32);
    struct expert_cache *cache = open_cache(cpu.backend, &rig.program, true, 0);
    uint64_t spare = expert_slots_bytes(cpu.backend, &rig.program, EXPERT_SPARE_SLOTS);
    ASSERT_OK(expert_cache_resize(cache, spare, &error));
    // Guessing starts once a pause has been measured, and may stop while reads are slow.
    for (int tries = 0, guessed = 0; guessed < 4 * EXPERT_SPARE_SLOTS; tries++) {
        assert_true(tries < 10000);
        bool right = guessed % 2;
        uint64_t read = guess_and_use(cache, tries % 40, right ? 7 : 8 + tries % 32, size);
        assert_true(!read || read == (right ? 2 : 3));
        guessed += read > 0;
    }
    const struct expert_feed *feed = expert_cache_feed(cache);
    feed->expect(feed->context, 1, (int32_t[]){1, 2, 3}, 3); // and never requested
    expert_cache_shrink(cache, spare / 2);
    expert_cache_close(cache);
    rig_close(&rig);
    scratch_close(&scratch);
}

static int ascending(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

// Lines are "phase,step,layer,ids". Returns the share of hits among the decode lines.
static double replay(FILE *trace, const struct program *program, int slots_a_layer) {
    struct error error;
    struct expert_cache *cache = open_cache(cpu.backend, program, false, 0);
    int slots = slots_a_layer * program->expert_set_count + EXPERT_SPARE_SLOTS;
    ASSERT_OK(expert_cache_resize(cache, expert_slots_bytes(cpu.backend, program, slots), &error));
    struct expert_counts decode = {0};
    char line[256];
    rewind(trace);
    while (fgets(line, sizeof line, trace)) {
        int32_t layer, ids[6];
        if (sscanf(line, "%*[a-z],%*d,%d,%d %d %d %d %d %d", &layer, &ids[0], &ids[1], &ids[2],
                   &ids[3], &ids[4], &ids[5]) != 7)
            continue;
        qsort(ids, 6, sizeof *ids, ascending);
        struct expert_counts before = expert_cache_counts(cache);
        ASSERT_OK(use_experts(expert_cache_feed(cache), layer, ids, 6, &error));
        struct expert_counts after = expert_cache_counts(cache);
        if (!strncmp(line, "decode", 6))
            expert_counts_add(&decode, &after, &before);
    }
    expert_cache_close(cache);
    struct tier_counts counts = decode.tiers[TIER_HOST];
    assert_int_equal(counts.hits + counts.misses, 128 * 30 * 6);
    return (double)counts.hits / (double)(counts.hits + counts.misses);
}

static void a_real_models_routing_mostly_hits(void **state) {
    (void)state;
    const char *folder = getenv("QUERN_TEST_DATA");
    char path[4096];
    snprintf(path, sizeof path, "%s/routing-26b-a4b.csv", folder ? folder : "");
    FILE *trace = folder ? fopen(path, "r") : NULL;
    if (!trace) {
        print_message(
            "QUERN_TEST_DATA lacks routing-26b-a4b.csv (see docs/internals/testing.md)\n");
        skip();
        return;
    }
    struct rig rig;
    open_tiny_experts(&rig, 30, 128);
    static const double wanted[] = {0.64, 0.81, 0.94};
    for (int i = 0; i < 3; i++) {
        double rate = replay(trace, &rig.program, 16 << i);
        print_message("%d slots a layer: %.1f%% hits\n", 16 << i, 100 * rate);
        assert_true(rate >= wanted[i]);
    }
    rig_close(&rig);
    fclose(trace);
}

static enum status verdict;

static enum status give_verdict(struct backend *backend, const struct expert_set *set,
                                const void *slot, struct error *error) {
    (void)backend, (void)set, (void)slot;
    return verdict == STATUS_OK ? STATUS_OK : FAIL(error, verdict, "no");
}

// Offers the CPU for layer 0, and returns a bit for each expert that it gets.
static unsigned offer_cpu(struct expert_cache *cache, const int32_t *ids, int count,
                          double cpu_seconds) {
    const struct expert_feed *feed = expert_cache_feed(cache);
    void *resident[40];
    struct expert_placement places[EXPERT_WAVE];
    feed->locate(feed->context, 0, resident);
    feed->place(feed->context, 0, ids, count, (struct expert_costs){cpu_seconds, 1, 0}, places);
    unsigned left = 0;
    for (int i = 0; i < count; i++) {
        assert_non_null(places[i].slot);
        assert_ptr_equal(resident[ids[i]], places[i].source ? NULL : places[i].slot);
        for (int k = 0; k < count; k++)
            assert_true(k == i || places[i].on_cpu || places[k].slot != places[i].slot);
        left |= (unsigned)places[i].on_cpu << ids[i];
    }
    return left;
}

static void misses_are_divided_by_the_rates_of_the_cpu_and_the_bus(void **state) {
    (void)state;
    struct error error;
    struct rig rig;
    struct scratch scratch;
    open_mixtures(&rig);
    store_weights(&rig, &scratch);
    const struct backend_functions *own = mock.backend->functions;
    struct backend_functions functions = *own;
    functions.probe_cpu = give_verdict;
    mock.backend->functions = &functions;
    size_t size = backend_expert_offset(mock.backend, rig.program.expert_sets, EXPERT_PART_COUNT);
    struct expert_cache_options options = {false, 144, 0};
    struct expert_cache *cache;
    static const enum status verdicts[] = {STATUS_NUMERIC, STATUS_UNSUPPORTED, STATUS_OK};
    for (size_t i = 0; i < COUNT_OF(verdicts); i++) {
        verdict = verdicts[i];
        ASSERT_OK(expert_cache_open(mock.backend, &rig.program, options, &cache, &error));
        ASSERT_OK(
            expert_cache_resize(cache, expert_slots_bytes(mock.backend, &rig.program, 32), &error));
        // A fast CPU gets all misses but one while the layer's six slots are not full.
        assert_int_equal(offer_cpu(cache, (int32_t[]){2, 3, 4}, 3, 0.1), verdict ? 0 : 0xc);
        assert_int_equal(expert_cache_cpu_differs(cache), verdict == STATUS_NUMERIC);
        if (verdict != STATUS_OK)
            expert_cache_close(cache);
    }
    assert_int_equal(offer_cpu(cache, (int32_t[]){2, 3, 9, 10, 11}, 5, 100), 0);
    assert_int_equal(offer_cpu(cache, (int32_t[]){0, 1}, 2, 0.1), 0x3);
    // At the bus's rate it gets half of the misses: those that were never used before.
    assert_int_equal(offer_cpu(cache, (int32_t[]){0, 1, 2, 5, 6}, 5, 1), 0x60);
    assert_int_equal(offer_cpu(cache, (int32_t[]){7, 8}, 2, 100), 0);
    struct expert_counts counts = expert_cache_counts(cache);
    assert_int_equal(counts.tiers[TIER_DEVICE].hits, 1);
    assert_int_equal(counts.tiers[TIER_DEVICE].bytes, 10 * size);
    assert_int_equal(counts.tiers[TIER_HOST].hits, counts.tiers[TIER_DEVICE].misses);
    // The bus keeps a right guess that is nearly copied, but not one that has hardly begun.
    const struct expert_feed *feed = expert_cache_feed(cache);
    struct expert_placement guesses[2], places[2];
    assert_false(feed->reserve(feed->context, 0, 7, guesses));
    assert_true(feed->reserve(feed->context, 1, 20, guesses) &&
                feed->reserve(feed->context, 1, 21, guesses + 1));
    feed->place(feed->context, 1, (int32_t[]){20, 21}, 2, (struct expert_costs){0.6, 1, size + 256},
                places);
    assert_true(places[0].slot == guesses[0].slot && places[0].copied == size && !places[0].on_cpu);
    assert_true(places[1].copied == 256 && places[1].on_cpu);
    expert_cache_close(cache);
    mock.backend->functions = own;
    scratch_close(&scratch);
    rig_close(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_number_of_slots_gives_the_resident_logits),
        cmocka_unit_test(any_number_of_slots_in_two_tiers_gives_the_resident_bits),
        cmocka_unit_test(and_so_on_a_real_gpu),
        cmocka_unit_test(misses_are_divided_by_the_rates_of_the_cpu_and_the_bus),
        cmocka_unit_test(a_file_cut_short_fails_only_what_needs_it),
        cmocka_unit_test(a_right_guess_is_read_once_and_a_wrong_one_gives_its_slot_back),
        cmocka_unit_test(a_real_models_routing_mostly_hits),
    };
    struct error error;
    if (!device_try(&cpu) || mock_gpu_open(&(struct backend_options){.pool = cpu.pool},
                                           &mock.backend, &error) != STATUS_OK)
        return 1;
    mock.pool = cpu.pool;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    mock.backend->functions->close(mock.backend);
    device_close(&cpu);
    return failures != 0;
}

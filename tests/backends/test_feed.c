// A device that is fed its experts gives the bits that it gives with all of them resident.
#include "base/numbers.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"

#include <stdlib.h>

enum { LAYERS = 2, EXPERTS = 40, WIDTH = 128 };

static struct device *tested;

#ifdef QUERN_TEST_UNPINNED
static const bool lacks_pinned = true;
#else
static const bool lacks_pinned = false;
#endif

// Has every fifth expert at hand, and copies the others into as few slots as the contract allows.
struct frugal_feed {
    struct expert_feed feed;
    const struct bindings *resident;
    size_t slot_size;
    uint8_t *pinned, *slots; // [LAYERS][EXPERTS] and [2][EXPERT_WAVE]
    int32_t wanted[EXPERTS];
    int set, count, delivered, waves;
    int placings; // so far
    bool uses_cpu, has_all;
    int32_t guesses[2]; // which have the last slots
    int guess_count;
    size_t prefetched; // bytes of right guesses, so far
    int failing_wave;  // counted over all requests, from 1; or 0
};

static void request(void *context, int set, const int32_t *experts, int count, bool in_order) {
    (void)in_order;
    struct frugal_feed *feed = context;
    memcpy(feed->wanted, experts, sizeof *experts * count);
    feed->set = set, feed->count = count, feed->delivered = 0;
}

static void locate(void *context, int set, void **slots) {
    const struct frugal_feed *feed = context;
    for (int expert = 0; expert < EXPERTS; expert++)
        slots[expert] =
            feed->has_all || expert % 5 == 0 ? feed->resident->expert_slots[set][expert] : NULL;
}

static struct expert_placement place_guess(const struct frugal_feed *feed, int set, int guess) {
    return (struct expert_placement){
        .slot = feed->slots + feed->slot_size * (2 * EXPERT_WAVE - 1 - guess),
        .source = feed->pinned + feed->slot_size * (set * EXPERTS + feed->guesses[guess])};
}

// Leaves every third miss to the CPU in one request, all in the next, and none in the one after.
// If it has all experts, it names wrong slots, since the device should not have waited for it.
static void place(void *context, int set, const int32_t *experts, int count,
                  struct expert_costs costs, struct expert_placement *places) {
    struct frugal_feed *feed = context;
    int round = feed->placings++ % 3;
    for (int i = 0; i < count; i++) {
        places[i] = (struct expert_placement){.slot = feed->slots + feed->slot_size * i};
        if (feed->has_all)
            continue;
        if (experts[i] % 5 == 0) {
            places[i].slot = feed->resident->expert_slots[set][experts[i]];
            continue;
        }
        places[i].source = feed->pinned + feed->slot_size * (set * EXPERTS + experts[i]);
        places[i].on_cpu = feed->uses_cpu && (round ? round == 1 : i % 3 == 1);
        for (int g = 0; g < feed->guess_count; g++) {
            if (feed->guesses[g] != experts[i])
                continue;
            size_t copied = costs.prefetched - MIN(costs.prefetched, g * feed->slot_size);
            places[i] = place_guess(feed, set, g);
            feed->prefetched += places[i].copied = MIN(copied, feed->slot_size);
        }
    }
    feed->guess_count = 0;
}

static bool reserve(void *context, int set, int32_t expert, struct expert_placement *placement) {
    struct frugal_feed *feed = context;
    if (feed->has_all || expert % 5 == 0 || feed->guess_count == COUNT_OF(feed->guesses))
        return false;
    feed->guesses[feed->guess_count] = expert;
    *placement = place_guess(feed, set, feed->guess_count++);
    return true;
}

static enum status next(void *context, int32_t *experts, void **slots, int *count,
                        struct error *error) {
    struct frugal_feed *feed = context;
    *count = 0;
    if (feed->delivered < feed->count && ++feed->waves == feed->failing_wave)
        return FAIL(error, STATUS_IO, "the file was cut short");
    for (int misses = 0; feed->delivered < feed->count && misses < EXPERT_WAVE; ++*count) {
        int expert = experts[*count] = feed->wanted[feed->delivered++];
        slots[*count] = feed->resident->expert_slots[feed->set][expert];
        if (expert % 5 == 0)
            continue;
        slots[*count] = feed->slots + feed->slot_size * (feed->waves % 2 * EXPERT_WAVE + misses++);
        TRY(tested->backend->functions->upload(tested->backend, slots[*count],
                                               feed->pinned +
                                                   feed->slot_size * (feed->set * EXPERTS + expert),
                                               feed->slot_size, error));
    }
    return STATUS_OK;
}

static void feed_open(struct frugal_feed *feed, const struct runner *resident) {
    struct error error;
    struct backend *backend = tested->backend;
    size_t size = backend_expert_offset(backend, resident->program->expert_sets, EXPERT_PART_COUNT);
    *feed = (struct frugal_feed){.feed = {.context = feed, .request = request, .next = next},
                                 .resident = &resident->weights.bindings,
                                 .slot_size = size};
    ASSERT_OK(
        backend->functions->pin(backend, size * LAYERS * EXPERTS, (void **)&feed->pinned, &error));
    ASSERT_OK(
        backend->functions->alloc(backend, size * 2 * EXPERT_WAVE, (void **)&feed->slots, &error));
    for (int i = 0; i < LAYERS * EXPERTS; i++)
        ASSERT_OK(backend->functions->read(backend, feed->pinned + size * i,
                                           feed->resident->expert_slots[i / EXPERTS][i % EXPERTS],
                                           size, &error));
}

static void feed_close(struct frugal_feed *feed) {
    struct backend *backend = tested->backend;
    backend->functions->unpin(backend, feed->pinned, feed->slot_size * LAYERS * EXPERTS);
    backend->functions->release(backend, feed->slots, feed->slot_size * 2 * EXPERT_WAVE);
}

// The first layer has a dense branch between its route and its experts, and the second has nothing.
static void build(struct rig *rig, struct encoding encoding, int used) {
    rig_open(rig, (uint64_t)used);
    int x = rig_input(rig, ROWS_ALL, WIDTH);
    for (int layer = 0; layer < LAYERS; layer++) {
        struct op norm = {OP_NORM, .in = x, .norm = {WIDTH, 1e-6f, NONE, NONE, 1}};
        struct op_route route = {.matrix = rig_matrix(rig, encoding, EXPERTS, WIDTH),
                                 .used = used,
                                 .normalise = true,
                                 .expert_scales = NONE,
                                 .set = rig_experts(rig, encoding, encoding, EXPERTS, WIDTH, 96)};
        int h = rig_op(rig, norm);
        int choices = rig_op(rig, (struct op){OP_ROUTE, .in = h, .route = route});
        if (layer == 0) {
            struct op_linear dense = builder_plain_linear(rig_matrix(rig, encoding, WIDTH, WIDTH));
            norm.in = rig_op(rig, (struct op){OP_LINEAR, .in = h, .linear = dense});
            h = rig_op(rig, norm);
        }
        struct op_experts experts = {
            .set = route.set, .route = choices, .activation = ACTIVATION_GELU, .addend = x};
        if (layer == 1) { // a wave must find its own experts' biases
            experts.activation = ACTIVATION_CLAMPED_SWIGLU;
            experts.gate_bias = rig_vector(rig, EXPERTS * 96, 0, 1);
            experts.up_bias = rig_vector(rig, EXPERTS * 96, 0, 1);
            experts.down_bias = rig_vector(rig, EXPERTS * WIDTH, 0, 1);
        }
        x = rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = h, .experts = experts}));
    }
}

static void check_failure(struct runner *fed, struct frugal_feed *feed) {
    struct error error;
    const int32_t zero = 0;
    struct batch batch = {.rows = {1, 0},
                          .tokens = &zero,
                          .positions = &zero,
                          .last_visible = &zero,
                          .row_sequences = &zero,
                          .sequence_count = 1,
                          .sequences = &(struct batch_sequence){.row_count = 1}};
    feed->failing_wave = feed->waves + 2;
    assert_int_equal(fed->backend->functions->run(fed->plan, &batch, NULL, &error), STATUS_IO);
    assert_string_equal(error.message, "the file was cut short");
}

static void check(struct encoding encoding, int used) {
    static const int counts[] = {1, 1, 1, 2, 9, 64, 65, 300, 1};
    struct rig rig;
    struct frugal_feed feed;
    build(&rig, encoding, used);
    struct runner *resident = runner_open(tested, &rig.program, NULL);
    feed_open(&feed, resident);
    struct runner *fed = runner_open(tested, &rig.program, &feed.feed);
    for (int i = 0; i < (int)COUNT_OF(counts); i++) {
        runner_compare(fed, resident, &(struct span){i, .rows = counts[i]}, 1, 0, "fed experts");
        if (i == 2)
            check_failure(fed, &feed);
    }
    runner_close(fed);
    feed_close(&feed);
    runner_close(resident);
    rig_close(&rig);
}

static void fed_experts_give_the_resident_bits(void **state) {
    (void)state;
    if (!tested->backend->functions->upload)
        skip();
    check((struct encoding){.kind = ENCODING_Q4_0}, 8);
    check((struct encoding){.kind = ENCODING_BF16}, 22); // even one row takes three waves
}

static enum status probe(const struct expert_set *set, const void *slot) {
    struct error error;
    enum status status = tested->backend->functions->probe_cpu(tested->backend, set, slot, &error);
    REQUIRE(status == STATUS_OK || status == STATUS_NUMERIC || status == STATUS_UNSUPPORTED, "%s",
            error.message);
    return status;
}

// An expert of one encoding, whose gate has enough columns to be summed in slices.
static enum status probe_encoding(struct encoding encoding, int columns) {
    struct error error;
    struct rig rig;
    rig_open(&rig, 1);
    int inner = MAX(encoding_block(encoding), 64);
    rig_experts(&rig, encoding, encoding, 1, MAX(columns, inner), inner);
    struct backend *backend = tested->backend;
    struct weights weights;
    ASSERT_OK(weights_load(&weights, backend, tested->pool, &rig.program, NULL, &error));
    void *slot = test_malloc(weights.size);
    ASSERT_OK(backend->functions->read(backend, slot, weights.memory, weights.size, &error));
    enum status status = probe(rig.program.expert_sets, slot);
    test_free(slot);
    weights_free(&weights);
    rig_close(&rig);
    return status;
}

// The emulator adds as real tensor cores do only if QUERN_TEST_SUMS says so.
static bool cpu_may_compute(void) {
    if (!tested->backend->functions->probe_cpu)
        return false;
    enum status status = probe_encoding((struct encoding){.kind = ENCODING_Q4_0}, 768);
    if (strstr(tested->backend->description, "emulated"))
        assert_int_equal(status, getenv("QUERN_TEST_SUMS") ? STATUS_OK : STATUS_NUMERIC);
    if (status != STATUS_OK)
        print_message("the CPU does not reproduce this device's sums\n");
    return status == STATUS_OK;
}

static void the_cpu_decodes_every_encoding_that_it_takes(void **state) {
    (void)state;
    if (!cpu_may_compute())
        skip();
    int taken = 0;
    for (int i = 0; i < rig_encoding_count; i++) {
        enum status status = probe_encoding(rig_encodings[i], 256);
        REQUIRE(status != STATUS_NUMERIC, "the CPU differs on %s", encoding_name(rig_encodings[i]));
        taken += status == STATUS_OK;
    }
    assert_true(taken > rig_encoding_count / 3);
}

// The third step of one row is a graph, and a step of two rows takes waves.
static void check_placing(bool uses_cpu) {
    enum { STEPS = 7 };
    struct rig rig;
    struct frugal_feed feed;
    build(&rig, (struct encoding){.kind = ENCODING_Q4_0}, 14);
    struct runner *resident = runner_open(tested, &rig.program, NULL);
    feed_open(&feed, resident);
    if (uses_cpu)
        assert_int_equal(probe(rig.program.expert_sets, feed.pinned), STATUS_OK);
    feed.feed.locate = locate;
    feed.feed.place = place;
    feed.feed.reserve = reserve;
    feed.uses_cpu = uses_cpu;
    struct runner *fed = runner_open(tested, &rig.program, &feed.feed);
    for (int i = 0; i < STEPS; i++) {
        feed.has_all = i == 4;
        runner_compare(fed, resident, &(struct span){i, .rows = i == 1 ? 2 : 1}, 1, 0,
                       "placed experts");
    }
    // Kernels cannot read memory that is not pinned, so then all steps take waves.
    assert_int_equal(feed.placings, lacks_pinned ? 0 : (STEPS - 1) * LAYERS);
    // On a real GPU the next layer may come before any prefetch.
    assert_true(feed.prefetched || !strstr(tested->backend->description, "emulated"));
    runner_close(fed);
    feed_close(&feed);
    runner_close(resident);
    rig_close(&rig);
}

static void experts_that_the_device_fetches_give_the_resident_bits(void **state) {
    (void)state;
    if (!tested->backend->functions->probe_cpu)
        skip();
    check_placing(false);
}

static void experts_on_the_cpu_give_the_resident_bits(void **state) {
    (void)state;
    if (!cpu_may_compute())
        skip();
    check_placing(true);
}

static int run(struct device *device) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fed_experts_give_the_resident_bits),
        cmocka_unit_test(experts_that_the_device_fetches_give_the_resident_bits),
        cmocka_unit_test(the_cpu_decodes_every_encoding_that_it_takes),
        cmocka_unit_test(experts_on_the_cpu_give_the_resident_bits),
    };
    tested = device;
    return device->backend->host_memory ? 0 : cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int count, char **arguments) {
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return for_each_device(run) != 0;
}

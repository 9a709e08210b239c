// A row gets the same bits whatever its neighbours, the chunks or the number of threads.
#include "base/numbers.h"
#include "check/cases.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"

#include <limits.h>

enum { VOCABULARY = CASE_VOCABULARY, LENGTH = 300 };

static struct device *tested;

// Sequence 0 runs in chunks whose sizes cycle, after `each` rows of `others` sequences in each
// step.
struct way {
    int chunks[2], others[2], each, length;
};

static void run_in_chunks(const struct device *device, const struct program *program, int logits,
                          struct way way, float *result) {
    struct runner *runner = runner_open(device, program, NULL);
    int lengths[RUNNER_SEQUENCES] = {0};
    for (int first = 0, step = 0; first < way.length; step++) {
        struct span spans[RUNNER_SEQUENCES];
        int rows = MIN(way.chunks[step % 2], way.length - first), count = way.others[step % 2];
        for (int s = 0; s < count; lengths[++s] += way.each)
            spans[s] = (struct span){s + 1, lengths[s + 1], way.each, way.each, 0};
        spans[count] = (struct span){0, first, rows, rows, 0};
        runner_step(runner, spans, count + 1);
        float *got = runner_fetch(runner, logits);
        memcpy(result + first * VOCABULARY, got + count * way.each * VOCABULARY,
               sizeof *got * rows * VOCABULARY);
        free(got);
        first += rows;
    }
    runner_close(runner);
}

static bool is_repeatable(struct way way) {
    int most = tested->backend->repeatable_rows;
    return most == INT_MAX ||
           (way.chunks[0] + way.others[0] * way.each <= most && way.chunks[0] <= 64);
}

// Compares a value of VOCABULARY columns, and closes the rig.
static void check_rig(struct rig *rig, int logits, const char *what) {
    static const struct way ways[] = {
        {{1, 1}, {7, 63}, 1, 12},   {{64, 5}, {0, 20}, 1, LENGTH},  {{3, 16}, {5, 0}, 1, 80},
        {{LENGTH}, {0}, 1, LENGTH}, {{65, 129}, {2, 0}, 1, LENGTH}, {{1, 1}, {127, 70}, 1, 3},
        {{64, 9}, {96, 11}, 2, 73}, {{2, 3}, {0, 1}, 1, 40},        {{1, 3}, {2, 0}, 1, 12}};
    static float alone[LENGTH * VOCABULARY], together[LENGTH * VOCABULARY];
    run_in_chunks(tested, &rig->program, logits, (struct way){{1, 1}, .length = LENGTH}, alone);
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        if (!is_repeatable(ways[i]))
            continue;
        struct device device = {tested->name, tested->kernels, .threads = 1 + (int)i % 3};
        REQUIRE(device_try(&device), "%s", "the device does not open twice");
        run_in_chunks(&device, &rig->program, logits, ways[i], together);
        device_close(&device);
        for (int at = 0; at < ways[i].length * VOCABULARY; at++)
            REQUIRE(together[at] == alone[at], "%s, way %zu: position %d has %a, not %a", what, i,
                    at / VOCABULARY, together[at], alone[at]);
    }
    rig_close(rig);
}

static void check_encoding(struct encoding encoding, int head_size) {
    struct rig rig;
    rig_open(&rig, encoding.kind);
    int logits = case_add_model(&rig, encoding, head_size, true);
    check_rig(&rig, logits, encoding_name(encoding));
}

static void rows_do_not_depend_on_their_batch(void **state) {
    (void)state;
    // A GPU takes the context of the largest heads in the most splits.
    check_encoding((struct encoding){.kind = ENCODING_Q4_0}, 512);
    check_encoding((struct encoding){.kind = ENCODING_Q4_K}, 64);
    check_encoding((struct encoding){.kind = ENCODING_Q6_K}, 64);
    check_encoding((struct encoding){.kind = ENCODING_BF16}, 64);
    check_encoding((struct encoding){ENCODING_MLX_AFFINE, 4, 64, .scale_type = FLOAT_BF16}, 64);
}

// A GPU divides these among its blocks in another way for each number of rows.
static void large_products_do_not_depend_on_their_batch(void **state) {
    (void)state;
    enum { WIDTH = 1088, INNER = 1344 };
    const struct encoding encoding = {.kind = ENCODING_Q4_0};
    struct rig rig;
    rig_open(&rig, 3);
    struct op_linear gate = builder_plain_linear(rig_matrix(&rig, encoding, INNER, WIDTH));
    gate.activation = ACTIVATION_SILU;
    gate.up = rig_matrix(&rig, encoding, INNER, WIDTH);
    int x = rig_input(&rig, ROWS_ALL, WIDTH);
    x = rig_op(&rig, (struct op){OP_LINEAR, .in = x, .linear = gate});
    struct op_linear down = builder_plain_linear(rig_matrix(&rig, encoding, VOCABULARY, INNER));
    x = rig_op(&rig, (struct op){OP_LINEAR, .in = x, .linear = down});
    check_rig(&rig, rig_export(&rig, x), "large products");
}

// A GPU fuses these ops for few rows, and takes a prompt's in chunks.
static void recurrent_rows_do_not_depend_on_their_batch(void **state) {
    (void)state;
    struct rig rig;
    rig_open(&rig, 5);
    const struct op_scan scan = {.heads = 2, .key_heads = 1, .key_size = 128, .value_size = 32};
    int x = rig_input(&rig, ROWS_ALL, 321), gates = rig_input(&rig, ROWS_ALL, 5);
    x = case_add_mixer(&rig, x, gates, scan);
    struct op_linear out = builder_plain_linear(
        rig_matrix(&rig, (struct encoding){.kind = ENCODING_BF16}, VOCABULARY, 64));
    x = rig_op(&rig, (struct op){OP_LINEAR, .in = x, .linear = out});
    check_rig(&rig, rig_export(&rig, x), "recurrent");
}

// Attention alone, with one head. A GPU stores a decoded row's key in another kernel than a
// chunk's.
static void check_cache(int bits, int rotary) {
    struct rig rig;
    rig_open(&rig, (uint64_t)bits);
    int size = VOCABULARY + rotary, in = rig_input(&rig, ROWS_ALL, size);
    int cache = rotary ? builder_latent_cache(&rig.builder, VOCABULARY, rotary)
                       : builder_cache(&rig.builder, 1, size, 0);
    rig.program.caches[cache].bits = bits;
    struct head_transform rotated = {true, 1e-6f, rig_vector(&rig, VOCABULARY, 1, 0.3f),
                                     rig_rope(&rig, rotary ? rotary / 2 : 50, 1)};
    struct op_store store = {cache, in, rotated, {.weight = NONE, NONE}};
    rig_op(&rig, (struct op){OP_STORE, .in = in, .store = store});
    struct op attend = {OP_ATTEND, .in = rig_input(&rig, ROWS_ALL, size),
                        .attend = {cache, 1, rotated, 0.1f, NONE}};
    check_rig(&rig, rig_export(&rig, rig_op(&rig, attend)), rotary ? "latent" : "quantised");
}

static void rows_of_quantised_and_latent_caches_do_not_depend_on_their_batch(void **state) {
    (void)state;
    check_cache(4, 0);
    check_cache(8, 8);
    check_cache(0, 8);
}

static int run(struct device *device) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_do_not_depend_on_their_batch),
        cmocka_unit_test(large_products_do_not_depend_on_their_batch),
        cmocka_unit_test(recurrent_rows_do_not_depend_on_their_batch),
        cmocka_unit_test(rows_of_quantised_and_latent_caches_do_not_depend_on_their_batch)};
    tested = device;
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// An argument is a pattern that chooses tests.
int main(int count, char **arguments) {
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return for_each_device(run) != 0;
}

// A row gets the same bits whatever its neighbours, the chunks or the number of threads.
#include "base/numbers.h"
#include "check/cases.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"

enum { VOCABULARY = CASE_VOCABULARY, LENGTH = 300 };

static struct device *tested;

// Runs sequence 0 in chunks whose sizes cycle, after `others` rows of other sequences in each step.
static void run_in_chunks(const struct device *device, const struct program *program, int logits,
                          const int chunks[2], const int others[2], int length, float *result) {
    struct runner *runner = runner_open(device, program, NULL);
    int lengths[RUNNER_SEQUENCES] = {0};
    for (int first = 0, step = 0; first < length; step++) {
        struct span spans[RUNNER_SEQUENCES];
        int rows = MIN(chunks[step % 2], length - first), count = others[step % 2];
        for (int s = 0; s < count; s++)
            spans[s] = (struct span){s + 1, lengths[s + 1]++, 1, 1, 0};
        spans[count] = (struct span){0, first, rows, rows, 0};
        runner_step(runner, spans, count + 1);
        float *got = runner_fetch(runner, logits);
        memcpy(result + first * VOCABULARY, got + count * VOCABULARY,
               sizeof *got * rows * VOCABULARY);
        free(got);
        first += rows;
    }
    runner_close(runner);
}

// Compares a value of VOCABULARY columns, and closes the rig.
static void check_rig(struct rig *rig, int logits, const char *what) {
    static const struct {
        int chunks[2], others[2], length;
    } ways[] = {{{1, 1}, {7, 63}, 12},
                {{64, 5}, {0, 20}, LENGTH},
                {{3, 16}, {5, 0}, 80},
                {{LENGTH}, {0}, LENGTH},
                {{65, 129}, {2, 0}, LENGTH}};
    static float alone[LENGTH * VOCABULARY], together[LENGTH * VOCABULARY];
    run_in_chunks(tested, &rig->program, logits, (int[]){1, 1}, (int[]){0, 0}, LENGTH, alone);
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        if (ways[i].chunks[0] + ways[i].others[0] > tested->backend->repeatable_rows)
            continue;
        struct device device = {tested->name, tested->kernels, .threads = 1 + (int)i % 3};
        REQUIRE(device_try(&device), "%s", "the device does not open twice");
        run_in_chunks(&device, &rig->program, logits, ways[i].chunks, ways[i].others,
                      ways[i].length, together);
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

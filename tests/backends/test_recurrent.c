// The ops of recurrent layers on each back end: against the reference, and with the same bits
// wherever a sequence is cut or rolled back.
#include "base/numbers.h"
#include "check/cases.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"

static struct device *tested;

static void bits_depend_on_neither_chunks_nor_drafts(void **state) {
    (void)state;
    enum { LENGTH = 60, WIDTH = 128 };
    struct rig rig;
    rig_open(&rig, 5);
    const struct op_scan scan = {.heads = 2, .key_heads = 1, .key_size = 128, .value_size = 32};
    int x = rig_input(&rig, ROWS_ALL, 321), gates = rig_input(&rig, ROWS_ALL, 5);
    int mixer = case_add_mixer(&rig, x, gates, scan);
    x = case_add_conv(
        &rig, x,
        (struct op_causal_conv){.channels = 320, .taps = 4, .activation = ACTIVATION_SILU});
    x = case_add_scan(&rig, x, gates, true, scan);
    int out = rig_export(&rig, rig_op(&rig, (struct op){OP_JOIN, .in = x, .join = {mixer}}));
    struct runner *runner = runner_open(tested, &rig.program, NULL);
    runner_step(runner, &(struct span){0, 0, LENGTH, 0, 0}, 1);
    float *whole = runner_fetch(runner, out);
    uint64_t seed = 1;
    for (int first = 0, step = 0; first < LENGTH; step++) {
        int rows = 1 + (int)(random_next(&seed) % 9);
        rows = MIN(rows, LENGTH - first);
        int accepted = step % 2 ? 1 + (int)(random_next(&seed) % (uint64_t)rows) : 0;
        runner->accepted[0] = accepted;
        runner_step(runner, (struct span[]){{1, step, 1, 0, 0}, {0, first, rows, 0, 0}}, 2);
        float *part = runner_fetch(runner, out);
        assert_memory_equal(part + WIDTH, whole + first * WIDTH, sizeof *part * WIDTH * rows);
        free(part);
        first += accepted ? accepted : rows;
    }
    free(whole);
    runner_close(runner);
    rig_close(&rig);
}

static int run(struct device *device) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bits_depend_on_neither_chunks_nor_drafts),
    };
    tested = device;
    return run_cases(device, recurrent_cases) + cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void) {
    return for_each_device(run) != 0;
}

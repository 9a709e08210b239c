// A back end's draws (program/draw.h) against the softmax of the logits that it returns.
#include "base/numbers.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"

#include <math.h>

enum { WIDTH = 4200, ROWS = 16, STEPS = 40, CLASSES = 12 };

static struct device *tested;

// Two ways to sort tokens: by id, and by how likely they are.
static int class_of(int way, int token, double weight) {
    return way ? (int)fmin(-log(weight), CLASSES - 1) : token * CLASSES / WIDTH;
}

struct tally {
    double expected[2][CLASSES];
    int counts[2][CLASSES];
};

static void add_draw(struct tally *tally, const struct draw *draw, const float *logits) {
    double weights[WIDTH], largest = -INFINITY, total = 0;
    for (int i = 0; i < WIDTH; i++) {
        weights[i] = draw->cap == 0 ? logits[i] : draw->cap * tanh((double)logits[i] / draw->cap);
        largest = MAX(largest, weights[i]);
    }
    for (int i = 0; i < WIDTH; i++)
        total += weights[i] = exp((weights[i] - largest) / draw->temperature);
    assert_in_range(draw->token, 0, WIDTH - 1);
    assert_true(draw->logit == logits[draw->token]);
    REQUIRE(fabs(draw->total / total - 1) < 1e-5, "the total is %g, not %g", draw->total, total);
    for (int way = 0; way < 2; way++) {
        for (int i = 0; i < WIDTH; i++)
            tally->expected[way][class_of(way, i, weights[i])] += weights[i] / total;
        tally->counts[way][class_of(way, draw->token, weights[draw->token])]++;
    }
}

static void draws_follow_the_softmax(void **state) {
    (void)state;
    struct rig rig;
    rig_open(&rig, 1);
    int logits = rig_export(&rig, rig_input(&rig, ROWS_OUTPUT, WIDTH));
    rig_op(&rig, (struct op){OP_PICK, .in = logits});
    struct runner *runner = runner_open(tested, &rig.program, NULL);
    struct draw draws[ROWS];
    struct tally tally = {0};
    uint64_t seed = 2;
    runner->draws = draws;
    for (int step = 0; step < STEPS; step++) {
        for (int row = 0; row < ROWS; row++)
            draws[row] =
                (struct draw){random_next(&seed), 0.05f * (float)row, .cap = (float)(row % 2)};
        runner_step(runner, &(struct span){0, step * ROWS, ROWS, ROWS, 0}, 1);
        float *rows = runner_fetch(runner, logits);
        assert_true(draws[0].total == 0);
        for (int row = 1; row < ROWS; row++)
            add_draw(&tally, &draws[row], rows + row * WIDTH);
        free(rows);
    }
    for (int i = 0; i < 2 * CLASSES; i++) {
        double expected = tally.expected[i % 2][i / 2];
        int count = tally.counts[i % 2][i / 2];
        REQUIRE(fabs(count - expected) <= 4 * sqrt(expected) + 1,
                "class %d came %d times, not about %.1f", i, count, expected);
    }

    // The last row again, without its neighbours.
    draws[0] = (struct draw){draws[ROWS - 1].seed, draws[ROWS - 1].temperature, .cap = 1};
    runner_step(runner, &(struct span){0, STEPS * ROWS - 1, 1, 1, 0}, 1);
    assert_true(draws[0].token == draws[ROWS - 1].token && draws[0].total == draws[ROWS - 1].total);
    runner_close(runner);
    rig_close(&rig);
}

static int run(struct device *device) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(draws_follow_the_softmax)};
    tested = device;
    return strcmp(device->name, "cuda") ? 0 : cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void) {
    return for_each_device(run) != 0;
}

#include "base/numbers.h"
#include "support/check.h"
#include "support/scratch.h"
#include "tensor/half.h"
#include "tensor/quantize.h"
#include "tensor/tensor.h"

#include <math.h>

enum { ROWS = 8, COLUMNS = 1152, COUNT = ROWS * COLUMNS };

// Every finite value survives the round trip, and the point halfway to the next goes to the even
// one.
static void check_rounding(float (*widen)(uint16_t), uint16_t (*narrow)(float), int infinity) {
    for (int bits = 0; bits < infinity - 1; bits++) {
        float value = widen((uint16_t)bits),
              middle = value + (widen((uint16_t)(bits + 1)) - value) / 2;
        assert_int_equal(narrow(-value), bits | 0x8000);
        assert_int_equal(narrow(nextafterf(middle, 0)), bits);
        assert_int_equal(narrow(middle), bits + bits % 2);
        assert_int_equal(narrow(nextafterf(middle, INFINITY)), bits + 1);
    }
    assert_int_equal(narrow(INFINITY), infinity);
    assert_true(isnan(widen(narrow(NAN))));
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    check_rounding(f16_to_float, f16_from_float, 0x7c00);
    check_rounding(bf16_to_float, bf16_from_float, 0x7f80);
}

static void round_trip(const float *values, struct encoding target, enum quantize_effort effort,
                       float *decoded) {
    static uint8_t room[COUNT * sizeof(float)];
    struct slab source = {{.kind = ENCODING_F32}, ROWS, COLUMNS, {(const uint8_t *)values}}, result;
    quantize_slab(&source, target, effort, room, &result);
    for (int row = 0; row < ROWS; row++)
        slab_decode_row(&result, row, decoded + row * COLUMNS);
}

static double squared_error(const float *values, struct encoding target,
                            enum quantize_effort effort) {
    static float decoded[COUNT];
    round_trip(values, target, effort, decoded);
    double sum = 0;
    for (int i = 0; i < COUNT; i++)
        sum += pow(decoded[i] - values[i], 2);
    return sum / COUNT;
}

static void rounding_errs_as_theory_says_and_searching_less(void **state) {
    (void)state;
    static float values[COUNT];
    uint64_t seed = 1;
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)(random_unit(&seed) - 0.5);
    for (int bits = 2; bits <= 8; bits += 1 + (bits == 6))
        for (int group = 32; group <= 128; group *= 2)
            for (int type = FLOAT_F32; type <= FLOAT_BF16; type++) {
                struct encoding target = {ENCODING_MLX_AFFINE, bits, group, .scale_type = type};
                // Rounding to steps of this size leaves a twelfth of their square.
                double step = 1.0 / ((1 << bits) - 1);
                double rounded = squared_error(values, target, QUANTIZE_ROUND);
                assert_in_range((int)(100 * rounded / (step * step / 12)), 75, 105);
                // With one of four levels at zero, even values leave next to nothing to gain.
                double bound = bits == 2 ? rounded : 0.95 * rounded;
                assert_true(squared_error(values, target, QUANTIZE_SEARCH) < bound);
            }
}

static void flat_extreme_and_damaged_groups(void **state) {
    (void)state;
    static float values[COUNT], decoded[COUNT];
    static const float scales[] = {0, 0x1p-100f, 1, 0x1p100f};
    for (int i = 0; i < COUNT; i++) {
        int row = i / COLUMNS;
        values[i] = scales[row % 4] * (row < 4 ? -1.5f : (float)(i % 16));
    }
    values[0] = NAN;
    struct encoding target = quantize_target((struct encoding){.kind = ENCODING_F32}, COLUMNS, 4);
    for (int effort = QUANTIZE_ROUND; effort <= QUANTIZE_SEARCH; effort++) {
        round_trip(values, target, effort, decoded);
        assert_true(isnan(decoded[0]));
        for (int i = target.group; i < COUNT; i++)
            REQUIRE(decoded[i] == values[i], "weight %d is %g, not %g", i, decoded[i], values[i]);
    }
}

static void loading_quantises_only_floats_that_fit_a_group(void **state) {
    (void)state;
    struct encoding floats = {.kind = ENCODING_F16}, blocks = {.kind = ENCODING_Q8_0};
    assert_int_equal(quantize_target(floats, 2112, 4).group, 64);
    assert_int_equal(quantize_target(floats, 96, 8).group, 32);
    assert_true(encoding_equal(quantize_target(floats, 4304, 4), floats));
    assert_true(encoding_equal(quantize_target(floats, 64, 0), floats));
    assert_true(encoding_equal(quantize_target(blocks, 64, 4), blocks));
}

static void every_slice_of_interleaved_heads_reads_in_order(void **state) {
    (void)state;
    static const float stored[] = {0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11};
    struct scratch scratch;
    struct error error;
    struct file file;
    scratch_open(&scratch);
    ASSERT_OK(file_open(&file, scratch_write(&scratch, "rows", stored, sizeof stored), &error));
    struct tensor whole = {
        .name = "q", .rows = 12, .columns = 1, .planes = {{&file, 0}}, .interleaved_head = 6};
    float values[12];
    for (int outer = 0; outer < 12; outer++)
        for (int inner = 0; outer + inner < 12; inner++) {
            struct tensor slice = tensor_slice(&whole, outer, 12 - outer);
            slice = tensor_slice(&slice, inner, slice.rows - inner);
            ASSERT_OK(tensor_read_floats(&slice, values, &error));
            for (int i = 0; i < slice.rows; i++)
                assert_int_equal((int)values[i], outer + inner + i);
        }
    struct slab slab;
    ASSERT_FAILS(tensor_read(&whole, 11, 2, values, &slab, &error), STATUS_ARGUMENT, "12 rows");
    file_close(&file);
    scratch_close(&scratch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(rounding_errs_as_theory_says_and_searching_less),
        cmocka_unit_test(flat_extreme_and_damaged_groups),
        cmocka_unit_test(loading_quantises_only_floats_that_fit_a_group),
        cmocka_unit_test(every_slice_of_interleaved_heads_reads_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// What only the CPU back end promises, or only its kernels could get wrong.
#include "backends/cpu/cpu.h"
#include "backends/cpu/features.h"
#include "base/numbers.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"
#include "tensor/floats.h"

#include <math.h>

static struct device *tested;

static struct device open_cpu(int threads) {
    struct error error;
    struct device device = {"cpu", tested->kernels, .threads = threads};
    ASSERT_OK(pool_open(threads, &device.pool, &error));
    struct backend_options options = {device.pool, .kernels = tested->kernels};
    ASSERT_OK(cpu_open(&options, &device.backend, &error));
    return device;
}

static struct kernels tested_kernels(void) {
    struct error error;
    struct kernels kernels;
    const char *title;
    ASSERT_OK(features_choose(tested->kernels, &kernels, &title, &error));
    return kernels;
}

static void unknown_options_are_refused(void **state) {
    (void)state;
    struct error error;
    struct backend *backend;
    ASSERT_FAILS(
        cpu_open(&(struct backend_options){tested->pool, .kernels = "mmx"}, &backend, &error),
        STATUS_UNSUPPORTED, "'mmx'");
}

enum { COLUMNS = 256, TOKENS = 39 };

static void set_scales_and_offsets_to_one(const struct packing *packing, uint8_t *panel) {
    enum float_type type = packing->layout.float_type;
    int codes = packing->layout.bits * STEP_BYTES;
    for (int block = 0; block < COLUMNS / BLOCK; block++, panel += packing->block_bytes) {
        if (block % packing->unit_blocks == 0)
            for (uint8_t *end = panel + packing->header_bytes; panel < end;
                 panel += float_size(type))
                floats_narrow(type, &(float){1}, 1, panel);
        bool shared = packing->layout.has_offsets && packing->layout.group < BLOCK;
        memset(panel + codes, shared ? 0x11 : 1, (size_t)(packing->block_bytes - codes));
    }
}

// Packs a panel from a file whose every byte is `byte`, and gives one row of its weights.
static void make_extreme(struct encoding encoding, uint8_t byte, uint8_t *panel, float *weights) {
    uint8_t file[PANEL * COLUMNS * 2], codes[COLUMNS], scales[COLUMNS], offsets[COLUMNS];
    int8_t sub_scales[COLUMNS], sub_offsets[COLUMNS];
    struct slab slab = {.encoding = encoding, .rows = PANEL, .columns = COLUMNS};
    memset(file, byte, sizeof file);
    slab_place(&slab, file);
    packing_write(&slab, panel);
    struct packing packing = packing_describe(encoding, PANEL, COLUMNS);
    set_scales_and_offsets_to_one(&packing, panel);
    slab_unpack_row(&slab, 0, 0, COLUMNS,
                    &(struct unpacked_row){codes, scales, offsets, sub_scales, sub_offsets});
    const struct layout *layout = &packing.layout;
    for (int i = 0; i < COLUMNS; i++)
        weights[i] = (float)((layout->table ? layout->table[codes[i]] : codes[i] - layout->zero) +
                             layout->has_offsets);
}

// Multiplies one panel by some rows. Its sums are [tokens][PANEL], until the next call.
static const float *multiply_panel(const struct kernels *kernels, const struct packing *packing,
                                   const uint8_t *panel, const float *const *rows, int tokens) {
    static _Alignas(64) uint8_t space[(COLUMNS / BLOCK * TOKENS + PANEL) * BLOCK_BYTES];
    static _Alignas(64) float sums[STREAMS * TOKENS * PANEL];
    struct blocks blocks = blocks_place(space, (size_t)COLUMNS / BLOCK * tokens);
    for (int first = 0; first < tokens; first += PANEL)
        kernels->quantize_rows(rows + first, MIN(PANEL, tokens - first), 0, COLUMNS, &blocks,
                               blocks_index(tokens, COLUMNS, first, 0));
    memset(sums, 0, sizeof sums);
    kernels->multiply_codes(
        &(struct code_product){packing, panel, 1, tokens, blocks, sums, STREAMS});
    return sums;
}

// The inputs are all 1, all -1, or both in runs of some power of two.
static void check_extreme(const struct kernels *kernels, struct encoding encoding, uint8_t byte) {
    static _Alignas(64) uint8_t packed[PANEL * COLUMNS * 2];
    const float *rows[TOKENS];
    static float inputs[TOKENS][COLUMNS], weights[COLUMNS];
    struct packing packing = packing_describe(encoding, PANEL, COLUMNS);
    make_extreme(encoding, byte, packed, weights);
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < COLUMNS; i++)
            inputs[t][i] = (t ^ i >> (t / 2 % 9)) & 1 ? -1 : 1;
        rows[t] = inputs[t];
    }
    const float *sums = multiply_panel(kernels, &packing, packed, rows, TOKENS);
    for (int t = 0; t < TOKENS; t++) {
        float expected = 0, got = sums[t * PANEL + PANEL - 1];
        for (int i = 0; i < COLUMNS; i++)
            expected += weights[i] * inputs[t][i];
        REQUIRE(fabsf(got - expected) < 0.02f, "%s of %#x, token %d: %g, not %g",
                encoding_name(encoding), byte, t, got, expected);
    }
}

// Random weights never come near the limits of the 16-bit sums.
static void extreme_codes_do_not_overflow(void **state) {
    (void)state;
    static const uint8_t bytes[] = {0x00, 0xff, 0x7f, 0x80};
    struct kernels kernels = tested_kernels();
    for (int e = 0; e < rig_encoding_count; e++) {
        // The others run the same sums on smaller levels.
        struct layout layout = encoding_native_layout(rig_encodings[e]);
        bool checked = layout.bits && layout_is_plain(&layout) && !layout.byte_scale;
        for (size_t i = 0; checked && i < COUNT_OF(bytes); i++)
            check_extreme(&kernels, rig_encodings[e], bytes[i]);
    }
}

// IQ2_XS's last entry is all 43s, which inputs of one size and sign take past 16 bits.
static void extreme_vector_codes_do_not_overflow(void **state) {
    (void)state;
    static _Alignas(64) uint8_t packed[PANEL * COLUMNS];
    const float *rows[TOKENS];
    struct kernels kernels = tested_kernels();
    struct slab slab = {.encoding.kind = ENCODING_IQ2_XS, .rows = PANEL, .columns = COLUMNS};
    struct packing packing = packing_describe(slab.encoding, PANEL, COLUMNS);
    uint8_t file[PANEL][74];
    memset(file, 0xff, sizeof file);
    for (int row = 0; row < PANEL; row++)
        floats_narrow(FLOAT_F16, &(float){1}, 1, file[row]);
    slab_place(&slab, *file);
    packing_write(&slab, packed);
    float weights[COLUMNS], inputs[COLUMNS], expected = 0;
    slab_decode_row(&slab, 0, weights);
    for (int i = 0; i < COLUMNS; i++)
        inputs[i] = 1, expected += weights[i];
    assert_float_equal(expected, -43 * 31 / 8.0 * COLUMNS, 1e-3);
    for (int tokens = 1; tokens <= TOKENS; tokens += TOKENS - 1) {
        for (int t = 0; t < tokens; t++)
            rows[t] = inputs;
        const float *sums = multiply_panel(&kernels, &packing, packed, rows, tokens);
        for (int i = 0; i < tokens * PANEL; i++)
            assert_float_equal(sums[i], expected, 0.05);
    }
}

static void packed_weights_are_as_small_as_the_file(void **state) {
    (void)state;
    for (int e = 0; e < rig_encoding_count; e++) {
        struct slab slab = {.encoding = rig_encodings[e], .rows = PANEL, .columns = 8 * SUPERBLOCK};
        size_t file = slab_place(&slab, NULL);
        size_t packed = packing_describe(slab.encoding, slab.rows, slab.columns).panel_bytes;
        REQUIRE(packed * 100 <= file * 104, "%s grows from %zu bytes to %zu",
                encoding_name(slab.encoding), file, packed);
    }
}

static void rounding_keeps_nan_and_zero(void **state) {
    (void)state;
    struct kernels kernels = tested_kernels();
    for (int at = 0; at < BLOCK; at++) {
        float row[3 * BLOCK] = {0};
        _Alignas(64) uint8_t space[3 * BLOCK_BYTES];
        struct blocks blocks = blocks_place(space, 3);
        row[at] = NAN;
        row[BLOCK + at] = 1e-42f;
        kernels.quantize_rows(&(const float *){row}, 1, 0, 3 * BLOCK, &blocks, 0);
        assert_true(isnan(blocks.scales[0]));
        assert_true(fabsf(blocks.sums[0][1]) <= 1e-42f);
        assert_true(blocks.scales[2] == 0 && blocks.sums[0][2] == 0 && !blocks.levels[2][at]);
    }
}

enum { EXPERTS = 24, WIDTH = 64 };

// Delivers `wave` experts at a time, backwards where it may, and spoils each wave's slots after it.
struct shuffler {
    const struct runner *resident;
    size_t slot_size;
    uint8_t *slots;
    int32_t pending[EXPERTS];
    int wave, count, requests_in_order;
};

static void request_experts(void *context, int set, const int32_t *experts, int count,
                            bool in_order) {
    struct shuffler *shuffler = context;
    assert_true(set == 0 && shuffler->count == 0);
    for (int i = 0; i < count; i++) {
        assert_true(i == 0 || experts[i - 1] < experts[i]);
        shuffler->pending[in_order ? count - 1 - i : i] = experts[i];
    }
    shuffler->count = count;
    shuffler->requests_in_order += in_order;
}

static enum status next_experts(void *context, int32_t *experts, void **slots, int *count,
                                struct error *error) {
    (void)error;
    struct shuffler *shuffler = context;
    memset(shuffler->slots, 0xff, EXPERTS * shuffler->slot_size);
    *count = MIN(shuffler->wave, shuffler->count);
    for (int i = 0; i < *count; i++) {
        experts[i] = shuffler->pending[--shuffler->count];
        slots[i] = memcpy(shuffler->slots + i * shuffler->slot_size,
                          shuffler->resident->weights.bindings.expert_slots[0][experts[i]],
                          shuffler->slot_size);
    }
    return STATUS_OK;
}

static void experts_may_arrive_in_any_order(void **state) {
    (void)state;
    static const struct encoding q4_0 = {.kind = ENCODING_Q4_0};
    static const int rows[] = {1, 9, 100}, waves[] = {1, 5, EXPERTS};
    struct rig rig;
    rig_open(&rig, 1);
    int set = rig_experts(&rig, q4_0, q4_0, EXPERTS, WIDTH, 32);
    int in = rig_input(&rig, ROWS_ALL, WIDTH);
    struct op_route route = {.matrix = rig_matrix(&rig, q4_0, EXPERTS, WIDTH),
                             .used = 8,
                             .normalise = true,
                             .expert_scales = NONE,
                             .set = set};
    int choices = rig_op(&rig, (struct op){OP_ROUTE, .in = in, .route = route});
    struct op_experts experts = {
        .set = set, .route = choices, .activation = ACTIVATION_SILU, .addend = in};
    rig_export(&rig, rig_op(&rig, (struct op){OP_EXPERTS, .in = in, .experts = experts}));

    struct runner *resident = runner_open(tested, &rig.program, NULL);
    struct shuffler shuffler = {.resident = resident};
    shuffler.slot_size =
        backend_expert_offset(tested->backend, rig.program.expert_sets, EXPERT_PART_COUNT);
    shuffler.slots = aligned_alloc(256, EXPERTS * shuffler.slot_size);
    struct expert_feed feed = {&shuffler, request_experts, .next = next_experts};
    struct runner *fed = runner_open(tested, &rig.program, &feed);
    for (size_t w = 0; w < COUNT_OF(waves); w++) {
        shuffler.wave = waves[w];
        for (size_t r = 0; r < COUNT_OF(rows); r++)
            runner_compare(fed, resident, &(struct span){.rows = rows[r]}, 1, 0, "fed experts");
    }
    assert_int_equal(shuffler.requests_in_order, COUNT_OF(waves));
    runner_close(fed);
    runner_close(resident);
    free(shuffler.slots);
    rig_close(&rig);
}

// Random shapes cross the edges of panels of tokens, patches, spans and chunks.
static void a_row_among_many_has_the_bits_of_a_row_alone(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int e = 0; e < rig_encoding_count; e++) {
        struct rig rig;
        rig_open(&rig, (uint64_t)e);
        int block = MAX(encoding_block(rig_encodings[e]), BLOCK);
        int columns = ROUND_UP(1 + (int)(random_next(&seed) % 1100), block);
        int width = 1 + (int)(random_next(&seed) % 150);
        int rows = 4 + (int)(random_next(&seed) % (e % 2 ? 40 : RUNNER_ROWS - 4));
        struct op_linear linear =
            builder_plain_linear(rig_matrix(&rig, rig_encodings[e], width, columns));
        int in = rig_input(&rig, ROWS_ALL, columns);
        int out =
            rig_export(&rig, rig_op(&rig, (struct op){OP_LINEAR, .in = in, .linear = linear}));
        struct runner *runner = runner_open(tested, &rig.program, NULL);
        runner_step(runner, &(struct span){.rows = rows}, 1);
        float *together = runner_fetch(runner, out);
        for (int row = rows - 1; row >= 0; row -= 7) {
            runner_step(runner, &(struct span){.first = row, .rows = 1}, 1);
            float *alone = runner_fetch(runner, out);
            REQUIRE(!memcmp(alone, together + row * width, width * sizeof *alone),
                    "%s, %d by %d: row %d of %d", encoding_name(rig_encodings[e]), width, columns,
                    row, rows);
            free(alone);
        }
        free(together);
        runner_close(runner);
        rig_close(&rig);
    }
}

// Only the last row attends, so a deep cache is cheap.
static void build_attention(struct rig *rig, int heads, int size, int window) {
    rig_open(rig, (uint64_t)size);
    struct head_transform rotated = {true, 1e-6f, NONE, rig_rope(rig, size / 2, 1)};
    struct op_store store = {builder_cache(&rig->builder, 1, size, window),
                             rig_input(rig, ROWS_ALL, size),
                             rotated,
                             {false, 0, NONE, NONE}};
    rig_op(rig, (struct op){OP_STORE, .in = rig_input(rig, ROWS_ALL, size), .store = store});
    struct op_attend attend = {store.cache, heads, rotated, 1 / sqrtf((float)size), NONE};
    int queries = rig_input(rig, ROWS_OUTPUT, heads * size);
    rig_export(rig, rig_op(rig, (struct op){OP_ATTEND, .in = queries, .attend = attend}));
}

static void compare_attention(struct device *ours, struct device *other, int bits) {
    // 70 heads are more than a tile, and their segments are shared out in several rounds.
    static const int cases[][4] = {{70, 16, 0, 2400}, {4, 72, 150, 600}, {2, 512, 0, 300}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig rig;
        build_attention(&rig, cases[i][0], cases[i][1], cases[i][2]);
        rig.program.caches[0].bits = bits;
        struct runner *first = runner_open(ours, &rig.program, NULL);
        struct runner *second = runner_open(other, &rig.program, NULL);
        for (int at = 0; at + 299 < cases[i][3]; at += 299)
            runner_compare(first, second, &(struct span){0, at, 299, 1 + at % 3, 0}, 1, 0,
                           "attention");
        runner_close(first);
        runner_close(second);
        rig_close(&rig);
    }
    device_close(ours);
    device_close(other);
}

static void sharing_out_segments_changes_no_bit(void **state) {
    (void)state;
    for (int bits = 0; bits <= 8; bits += 4) {
        struct device shared = open_cpu(2), alone = open_cpu(1);
        compare_attention(&shared, &alone, bits);
    }
}

static int run(struct device *device) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_options_are_refused),
        cmocka_unit_test(extreme_codes_do_not_overflow),
        cmocka_unit_test(extreme_vector_codes_do_not_overflow),
        cmocka_unit_test(packed_weights_are_as_small_as_the_file),
        cmocka_unit_test(rounding_keeps_nan_and_zero),
        cmocka_unit_test(experts_may_arrive_in_any_order),
        cmocka_unit_test(a_row_among_many_has_the_bits_of_a_row_alone),
        cmocka_unit_test(sharing_out_segments_changes_no_bit),
    };
    tested = device;
    return device->kernels ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}

int main(void) {
    return for_each_device(run) != 0;
}

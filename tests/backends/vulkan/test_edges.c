// What only the Vulkan back end has to get right, beyond the tests that every device shares.
#include "base/numbers.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"
#include "tensor/gather.h"

static struct device reference = {"reference", .threads = 1};

static const struct encoding q4_0 = {.kind = ENCODING_Q4_0}, bf16 = {.kind = ENCODING_BF16};

// Float16 has a step of 2^-11. A second product may round its input to int8.
static const double half_bound = 1e-3, int8_bound = 2e-2;

// Each opens once, since that can take seconds. Small buffers hold 1 MiB.
enum { PLAIN, SMALL_SHARED, SMALL_SEPARATE, SHORT, DEVICE_COUNT };
static struct device devices[DEVICE_COUNT] = {{"vulkan", .threads = 2},
                                              {"vulkan", "small-buffers", .threads = 2},
                                              {"vulkan", "small-buffers,separate", .threads = 2},
                                              {"vulkan", "short-submissions", .threads = 2}};

static struct device *vulkan(int which) {
    if (!devices[which].backend && !device_try(&devices[which])) {
        const char *named = getenv("QUERN_TEST_DEVICE");
        REQUIRE(!named || strcmp(named, "vulkan") != 0, "%s", "the named device does not open");
        skip();
    }
    return &devices[which];
}

// Takes a step of one row, of few and of many, and closes the rig.
static void compare(struct device *device, struct rig *rig, double tolerance, const char *what) {
    static const int counts[] = {1, 5, 70};
    struct runner *ours = runner_open(device, &rig->program, NULL);
    struct runner *oracle = runner_open(&reference, &rig->program, NULL);
    for (int i = 0; i < (int)COUNT_OF(counts); i++)
        runner_compare(ours, oracle, &(struct span){i, .rows = counts[i]}, 1, tolerance, what);
    runner_close(ours);
    runner_close(oracle);
    rig_close(rig);
}

static int add_linear(struct rig *rig, int in, struct op_linear linear) {
    return rig_export(rig, rig_op(rig, (struct op){OP_LINEAR, .in = in, .linear = linear}));
}

static void add_experts(struct rig *rig, int in, int set, int count) {
    struct op_route route = {.matrix =
                                 rig_matrix(rig, bf16, count, builder_width(&rig->builder, in)),
                             .used = 4,
                             .normalise = true,
                             .expert_scales = NONE,
                             .set = set};
    int choices = rig_op(rig, (struct op){OP_ROUTE, .in = in, .route = route});
    struct op_experts experts = {
        .set = set, .route = choices, .activation = ACTIVATION_SILU, .addend = NONE};
    rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = in, .experts = experts}));
}

static void writes_and_reads_cross_buffers(void **state) {
    (void)state;
    enum { SIZE = (3 << 20) + 12345 };
    static uint8_t expected[SIZE], got[SIZE];
    for (int i = SMALL_SHARED; i <= SMALL_SEPARATE; i++) {
        struct error error;
        struct device *device = vulkan(i);
        const struct backend_functions *functions = device->backend->functions;
        assert_true(i == SMALL_SHARED || !device->backend->shared_memory);
        char *address;
        ASSERT_OK(functions->alloc(device->backend, SIZE, (void **)&address, &error));
        uint64_t seed = (uint64_t)i;
        for (int turn = 0; turn < 20; turn++) {
            size_t start = turn ? random_next(&seed) % SIZE : 0;
            size_t size = turn ? random_next(&seed) % (SIZE - start) : SIZE;
            for (size_t at = start; at < start + size; at++)
                expected[at] = (uint8_t)mix64(seed + at);
            ASSERT_OK(
                functions->write(device->backend, address + start, expected + start, size, &error));
            start = random_next(&seed) % SIZE;
            ASSERT_OK(functions->read(device->backend, got, address + start, SIZE - start, &error));
            assert_int_equal(memcmp(got, expected + start, SIZE - start), 0);
        }
        functions->release(device->backend, address, SIZE);
    }
}

static void matrices_and_experts_cross_buffers(void **state) {
    (void)state;
    enum { WIDTH = 256, OUTPUTS = 2500, EXPERTS = 12 };
    for (int i = SMALL_SHARED; i <= SMALL_SEPARATE; i++) {
        struct device *device = vulkan(i);
        struct rig rig;
        rig_open(&rig, (uint64_t)i);
        struct op_embed embed = {rig_matrix(&rig, bf16, 6000, WIDTH), 16};
        rig_export(&rig, rig_op(&rig, (struct op){OP_EMBED, .embed = embed}));
        int in = rig_input(&rig, ROWS_ALL, WIDTH);
        struct op_linear gated = builder_plain_linear(rig_matrix(&rig, bf16, OUTPUTS, WIDTH));
        struct op_linear multiplied = gated;
        gated.up = rig_matrix(&rig, bf16, OUTPUTS, WIDTH);
        gated.bias = rig_vector(&rig, OUTPUTS, 0, 1);
        gated.up_bias = rig_vector(&rig, OUTPUTS, 0, 1);
        gated.addend = rig_input(&rig, ROWS_ALL, OUTPUTS);
        add_linear(&rig, in, gated);
        multiplied.multiplier = rig_input(&rig, ROWS_ALL, OUTPUTS + 3);
        multiplied.multiplier_column = 3;
        add_linear(&rig, in, multiplied);
        add_experts(&rig, in, rig_experts(&rig, bf16, bf16, EXPERTS, WIDTH, 96), EXPERTS);
        compare(device, &rig, half_bound, device->kernels);
    }
}

// The norm after the product brings the rows back to a size at which they can be compared.
static void activations_may_leave_the_range_of_float16(void **state) {
    (void)state;
    enum { WIDTH = 128 };
    static const float sizes[] = {1e7f, 1e-9f};
    struct device *device = vulkan(PLAIN);
    struct rig rig;
    rig_open(&rig, 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct op_norm resize = {WIDTH, 0, NONE, NONE, sizes[i]},
                       restore = {WIDTH, 0, NONE, NONE, 1};
        int x = rig_op(
            &rig, (struct op){OP_NORM, .in = rig_input(&rig, ROWS_ALL, WIDTH), .norm = resize});
        struct op_linear linear = builder_plain_linear(rig_matrix(&rig, q4_0, WIDTH, WIDTH));
        x = rig_op(&rig, (struct op){OP_LINEAR, .in = x, .linear = linear});
        rig_export(&rig, rig_op(&rig, (struct op){OP_NORM, .in = x, .norm = restore}));
    }
    compare(device, &rig, half_bound, "extreme activations");
}

static void an_experts_gate_and_up_may_differ_in_encoding(void **state) {
    (void)state;
    enum { WIDTH = 64, INNER = 96, EXPERTS = 5 };
    struct device *device = vulkan(PLAIN);
    struct rig rig;
    rig_open(&rig, 2);
    int set = builder_expert_set(&rig.builder, EXPERTS);
    for (int expert = 0; expert < EXPERTS; expert++) {
        const struct tensor parts[] = {[EXPERT_GATE] = rig_tensor(&rig, q4_0, INNER, WIDTH),
                                       [EXPERT_UP] = rig_tensor(&rig, bf16, INNER, WIDTH),
                                       [EXPERT_DOWN] = rig_tensor(&rig, q4_0, WIDTH, INNER)};
        for (int part = 0; part < EXPERT_PART_COUNT; part++)
            builder_expert(&rig.builder, set, expert, part, &parts[part]);
    }
    add_experts(&rig, rig_input(&rig, ROWS_ALL, WIDTH), set, EXPERTS);
    compare(device, &rig, int8_bound, "mixed experts");
}

static void rotation_stays_exact_at_the_end_of_a_long_context(void **state) {
    (void)state;
    enum { SIZE = 64 };
    struct device *device = vulkan(PLAIN);
    struct rig rig;
    rig_open(&rig, 3);
    struct head_transform rotated = {.weight = NONE, .rope = rig_rope(&rig, SIZE / 2, 1)};
    rig.program.ropes[rotated.rope].shift = 262000;
    int cache = builder_cache(&rig.builder, 1, SIZE, 0), keys = rig_input(&rig, ROWS_ALL, SIZE);
    rig_op(&rig, (struct op){OP_STORE, .in = keys, .store = {cache, keys, rotated, rotated}});
    struct op_attend attend = {cache, 1, rotated, 0.125f, NONE};
    rig_export(&rig, rig_op(&rig, (struct op){OP_ATTEND, .in = rig_input(&rig, ROWS_ALL, SIZE),
                                              .attend = attend}));
    compare(device, &rig, half_bound, "far positions");
}

// Tokens are dealt into 256 slices, and these logits put the best 1,200 into ten of them.
static void candidates_may_lie_in_few_slices(void **state) {
    (void)state;
    enum { SLICES = 256, DEPTH = 120, FILLED = 10, WANTED = 25 };
    struct device *device = vulkan(PLAIN);
    struct rig rig;
    rig_open(&rig, 4);
    struct op_linear linear = builder_plain_linear(rig_matrix(&rig, q4_0, SLICES * DEPTH, 32));
    linear.bias = rig_vector(&rig, SLICES * DEPTH, 0, 1);
    for (int order = 0; order < DEPTH * FILLED; order++)
        rig.program.constants[linear.bias + order / FILLED * SLICES + order % FILLED] =
            100 * (float)(1 + order);
    rig_op(&rig,
           (struct op){OP_PICK, .in = add_linear(&rig, rig_input(&rig, ROWS_OUTPUT, 32), linear)});
    struct runner *runner = runner_open(device, &rig.program, NULL);
    runner->candidates = WANTED;
    runner_step(runner, &(struct span){.rows = 2, .outputs = 2}, 1);
    for (int i = 0; i < 2 * WANTED; i++) {
        int order = DEPTH * FILLED - 1 - i % WANTED;
        assert_int_equal(runner->picked[i].token, order / FILLED * SLICES + order % FILLED);
    }
    runner_close(runner);
    rig_close(&rig);
}

// The odd counts of heads, spans and tiles make pieces start and end within a row of their grid.
// Attention takes up to four passes.
static void a_step_has_the_same_bits_in_any_number_of_submissions(void **state) {
    (void)state;
    enum { HEADS = 6, SIZE = 64, WIDTH = HEADS * SIZE, KEYS = 3 * SIZE, EXPERTS = 7 };
    static const struct span spans[] = {{0, 0, .rows = 300},
                                        {0, 300, .rows = 199},
                                        {0, 499, .rows = 38},
                                        {0, 537, .rows = 1},
                                        {0, 538, .rows = 1}};
    struct device *whole = vulkan(PLAIN), *cut = vulkan(SHORT);
    struct rig rig;
    rig_open(&rig, 5);
    struct head_transform plain = {.weight = NONE, .rope = NONE};
    int cache = builder_cache(&rig.builder, KEYS / SIZE, SIZE, 0);
    int x = rig_input(&rig, ROWS_ALL, WIDTH);
    int keys = add_linear(&rig, x, builder_plain_linear(rig_matrix(&rig, q4_0, KEYS, WIDTH)));
    rig_op(&rig, (struct op){OP_STORE, .in = keys, .store = {cache, keys, plain, plain}});
    x = rig_op(&rig,
               (struct op){OP_ATTEND, .in = x, .attend = {cache, HEADS, plain, 0.125f, NONE}});
    int sliding = builder_cache(&rig.builder, KEYS / SIZE, SIZE, 333);
    rig_op(&rig, (struct op){OP_STORE, .in = keys, .store = {sliding, keys, plain, plain}});
    x = rig_op(&rig, (struct op){OP_ATTEND, .in = rig_export(&rig, x),
                                 .attend = {sliding, HEADS, plain, 0.125f, NONE}});
    add_linear(&rig, rig_export(&rig, x), builder_plain_linear(rig_matrix(&rig, q4_0, 900, WIDTH)));
    add_experts(&rig, x, rig_experts(&rig, q4_0, q4_0, EXPERTS, WIDTH, 64), EXPERTS);
    struct runner *ours = runner_open(cut, &rig.program, NULL);
    struct runner *oracle = runner_open(whole, &rig.program, NULL);
    for (size_t i = 0; i < COUNT_OF(spans); i++)
        runner_compare(ours, oracle, &spans[i], 1, 0, "short submissions");
    runner_close(ours);
    runner_close(oracle);
    rig_close(&rig);
}

static void require_file_size(struct encoding encoding, int rows, int columns, size_t file) {
    const struct backend *backend = vulkan(PLAIN)->backend;
    size_t packed = backend->functions->packed_size(backend, encoding, rows, columns);
    REQUIRE(packed <= file + file / 50, "%s with %d columns takes %zu bytes for %zu",
            encoding_name(encoding), columns, packed, file);
}

static void weights_take_the_room_that_they_take_in_the_file(void **state) {
    (void)state;
    bool met[ENCODING_KIND_COUNT] = {0};
    for (int e = 0; e < rig_encoding_count; e++) {
        met[rig_encodings[e].kind] = true;
        for (int columns = 704; columns <= 2880; columns += 1088) {
            struct slab slab = {rig_encodings[e], .rows = 512};
            slab.columns = ROUND_UP(columns, encoding_block(slab.encoding));
            require_file_size(slab.encoding, slab.rows, slab.columns, slab_place(&slab, NULL));
        }
    }
    assert_null(memchr(met, false, sizeof met));
}

// Safetensors that hold fewer scales, or narrower zero points, than a slab does.
enum { GATHERED_ROWS = 288, GATHERED_COLUMNS = 1152 };
static const struct gathered {
    enum encoding_kind kind;
    int bits;
    enum float_type scale_type;
    enum arrangement arrangement;
    int block_rows, block_columns;
} gathered[] = {
    {ENCODING_FP8, 8, FLOAT_F32, ARRANGEMENT_ROWS, 128, 128},
    {ENCODING_FP8, 8, FLOAT_BF16, ARRANGEMENT_ROWS, 128, 256},
    {ENCODING_FP8, 8, FLOAT_F32, ARRANGEMENT_ROWS, GATHERED_ROWS, GATHERED_COLUMNS},
    {ENCODING_SYMMETRIC, 4, FLOAT_F16, ARRANGEMENT_PACKED, 1, GATHERED_COLUMNS},
    {ENCODING_ZERO_POINT, 4, FLOAT_F16, ARRANGEMENT_AWQ, 1, 32},
    {ENCODING_ZERO_POINT, 3, FLOAT_F16, ARRANGEMENT_GPTQ, 1, 384},
};

static struct tensor gathered_tensor(struct rig *rig, struct gathered how) {
    struct encoding encoding = {how.kind, how.bits, MIN(how.block_columns, 128),
                                .scale_type = how.scale_type};
    struct tensor tensor = rig_tensor(rig, encoding, GATHERED_ROWS, GATHERED_COLUMNS);
    tensor.gathering =
        (struct gathering){how.arrangement, .matrix_rows = GATHERED_ROWS,
                           .block_rows = how.block_rows, .block_columns = how.block_columns};
    return tensor;
}

static void shared_scales_are_kept_once(void **state) {
    (void)state;
    vulkan(PLAIN); // any skip comes before anything is allocated
    struct rig rig;
    rig_open(&rig, 7);
    int in = rig_input(&rig, ROWS_ALL, GATHERED_COLUMNS);
    for (size_t i = 0; i < COUNT_OF(gathered); i++) {
        struct tensor tensor = gathered_tensor(&rig, gathered[i]);
        size_t file = 0;
        for (int plane = 0; plane < PLANE_COUNT; plane++)
            file += gather_range(&tensor, plane, &(uint64_t){0});
        int matrix = builder_matrix(&rig.builder, &tensor);
        require_file_size(rig.program.matrices[matrix].encoding, tensor.rows, tensor.columns, file);
        add_linear(&rig, in, builder_plain_linear(matrix));
    }
    // Here a band of rows lies in two blocks, and one expert has other blocks than the rest.
    struct tensor blocks = gathered_tensor(&rig, gathered[0]),
                  slice = tensor_slice(&blocks, 124, 64);
    add_linear(&rig, in, builder_plain_linear(builder_matrix(&rig.builder, &slice)));
    int set = builder_expert_set(&rig.builder, 4);
    for (int expert = 0; expert < 4; expert++) {
        const struct tensor parts[] = {
            [EXPERT_GATE] = gathered_tensor(&rig, gathered[expert == 2 ? 0 : 2]),
            [EXPERT_UP] = gathered_tensor(&rig, gathered[2]),
            [EXPERT_DOWN] = rig_tensor(&rig, bf16, GATHERED_COLUMNS, GATHERED_ROWS)};
        for (int part = 0; part < EXPERT_PART_COUNT; part++)
            builder_expert(&rig.builder, set, expert, part, &parts[part]);
    }
    add_experts(&rig, in, set, 4);
    compare(vulkan(PLAIN), &rig, int8_bound, "shared scales");
}

// A step of one row has products repeat the norms before them, and other steps do not.
static void products_that_repeat_norms_give_the_same_bits(void **state) {
    (void)state;
    enum { WIDTH = 1312, OUTPUTS = 40 };
    struct device *device = vulkan(PLAIN);
    struct rig rig;
    rig_open(&rig, 6);
    int x = rig_input(&rig, ROWS_ALL, WIDTH), residual = rig_input(&rig, ROWS_ALL, WIDTH), outs[3];
    for (int i = 0; i < 3; i++) {
        struct op_norm norm = {WIDTH, 0.25f, i < 2 ? rig_vector(&rig, WIDTH, 1, 0.5f) : NONE,
                               i == 1 ? NONE : residual, 0.7f};
        x = rig_op(&rig, (struct op){OP_NORM, .in = x, .norm = norm});
        struct op_linear linear = builder_plain_linear(rig_matrix(&rig, q4_0, OUTPUTS, WIDTH));
        outs[i] = add_linear(&rig, x, linear);
    }
    struct runner *alone = runner_open(device, &rig.program, NULL);
    struct runner *together = runner_open(device, &rig.program, NULL);
    struct runner *oracle = runner_open(&reference, &rig.program, NULL);
    runner_compare(alone, oracle, &(struct span){.rows = 1}, 1, half_bound, "products of norms");
    runner_step(together, &(struct span){.rows = 3}, 1);
    for (size_t i = 0; i < COUNT_OF(outs); i++) {
        float *one = runner_fetch(alone, outs[i]), *three = runner_fetch(together, outs[i]);
        assert_memory_equal(one, three, sizeof *one * OUTPUTS);
        free(one);
        free(three);
    }
    runner_close(alone);
    runner_close(together);
    runner_close(oracle);
    rig_close(&rig);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_take_the_room_that_they_take_in_the_file),
        cmocka_unit_test(shared_scales_are_kept_once),
        cmocka_unit_test(products_that_repeat_norms_give_the_same_bits),
        cmocka_unit_test(writes_and_reads_cross_buffers),
        cmocka_unit_test(matrices_and_experts_cross_buffers),
        cmocka_unit_test(activations_may_leave_the_range_of_float16),
        cmocka_unit_test(an_experts_gate_and_up_may_differ_in_encoding),
        cmocka_unit_test(rotation_stays_exact_at_the_end_of_a_long_context),
        cmocka_unit_test(candidates_may_lie_in_few_slices),
        cmocka_unit_test(a_step_has_the_same_bits_in_any_number_of_submissions),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (!device_try(&reference))
        return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    for (int i = 0; i < DEVICE_COUNT; i++)
        if (devices[i].backend)
            device_close(&devices[i]);
    device_close(&reference);
    return failures != 0;
}

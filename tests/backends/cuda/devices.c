// What the CUDA back end makes of GPUs that are short of something, on a mock of the runtime.
#include "backends/cuda/cuda.h"
#include "backends/cuda/kernels/product_integer.h"
#include "backends/cuda/mock_runtime.h"
#include "backends/cuda/pack.h"
#include "base/system.h"
#include "support/check.h"
#include "support/rig.h"
#include "support/runner.h"
#include "tensor/half.h"

#include <math.h>

static struct device open_mock(void) {
    struct device device = {"cuda", .threads = 1};
    assert_true(device_try(&device));
    return device;
}

// One layer of attention, and the choice of candidates.
static void build_layer(struct rig *rig) {
    enum { SIZE = 128 };
    rig_open(rig, 1);
    struct head_transform rotated = {.weight = NONE, .rope = rig_rope(rig, SIZE / 2, 1)};
    int cache = builder_cache(&rig->builder, 1, SIZE, 0), x = rig_input(rig, ROWS_ALL, SIZE);
    rig_op(rig, (struct op){OP_STORE, .in = x, .store = {cache, x, rotated, rotated}});
    x = rig_op(rig, (struct op){OP_ATTEND, .in = x, .attend = {cache, 1, rotated, 1, NONE}});
    x = rig_op(rig, (struct op){OP_GATHER, .in = x});
    rig_op(rig, (struct op){OP_PICK, .in = x});
}

static void expect_refusal(struct plan_limits limits, const char *words) {
    struct device device = open_mock();
    struct rig rig;
    build_layer(&rig);
    struct error error;
    struct plan *plan;
    ASSERT_FAILS(device.backend->functions->plan(device.backend, &rig.program, &limits,
                                                 &(struct bindings){0}, &plan, &error),
                 STATUS_UNSUPPORTED, words);
    rig_close(&rig);
    device_close(&device);
}

static void a_launch_that_cannot_fit_is_refused_while_planning(void **state) {
    struct plan_limits limits = {{256, 16}, 16, 1024};
    mock_cuda_choose(capability_find(120));
    mock_cuda.capability.block_kib = 48;
    expect_refusal(limits, "more shared memory than the RTX 5090 has");

    mock_cuda_choose(capability_find(120));
    mock_cuda.extra_registers = 64;
    expect_refusal(limits, "registers");

    mock_cuda_choose(capability_find(120));
    expect_refusal((struct plan_limits){{GRID_SIDE + 1, GRID_SIDE + 1}, 16, 1 << 17}, "grid");
}

// On such a GPU the driver reports MemFree, which a full page cache brings close to nothing.
static void unified_memory_counts_the_page_cache_as_free(void **state) {
    enum { LITTLE = 1 << 20 };
    for (int c = 0; c < capability_count; c++) {
        mock_cuda_choose(&capabilities[c]);
        mock_cuda.free_bytes = LITTLE;
        struct device device = open_mock();
        assert_int_equal(device.backend->shared_memory, capabilities[c].integrated);
        if (capabilities[c].integrated)
            assert_in_range(device.backend->free_memory, system_free_memory() / 2,
                            system_free_memory() * 2);
        else
            assert_int_equal(device.backend->free_memory, LITTLE);
        device_close(&device);
    }
}

// The mock refuses any kernel that is given memory that is not pinned.
static void steps_run_where_no_memory_can_be_pinned(void **state) {
    static const int counts[] = {1, 1, 1, 5, 70};
    mock_cuda_choose(capability_find(89));
    mock_cuda.pinnable_bytes = 0;
    struct device device = open_mock();
    struct rig rig;
    build_layer(&rig);
    struct runner *runner = runner_open(&device, &rig.program, NULL);
    runner->candidates = 4;
    long before = mock_cuda.launches;
    for (int i = 0; i < (int)COUNT_OF(counts); i++)
        runner_step(runner, &(struct span){i, .rows = counts[i], .outputs = 1}, 1);
    assert_true(mock_cuda.launches > before);
    runner_close(runner);
    rig_close(&rig);
    device_close(&device);
}

// The mock refuses work on the stream of a GPU that is not current, and a launch that needs an
// attribute which was set only on the other GPU.
static void two_gpus_take_turns_on_one_thread(void **state) {
    static const int counts[] = {70, 1, 1, 1, 5};
    mock_cuda_choose(capability_find(89));
    struct device devices[] = {{"cuda:0", .threads = 1}, {"cuda:1", .threads = 1}};
    struct runner *runners[2];
    struct rig rig;
    build_layer(&rig);
    for (int d = 0; d < 2; d++)
        assert_true(device_try(&devices[d]));
    for (int d = 0; d < 2; d++)
        runners[d] = runner_open(&devices[d], &rig.program, NULL);
    for (int i = 0; i < (int)COUNT_OF(counts); i++)
        for (int d = 0; d < 2; d++)
            runner_step(runners[d], &(struct span){i, .rows = counts[i], .outputs = 1}, 1);
    assert_int_equal(mock_cuda.allocations[0], mock_cuda.allocations[1]);
    for (int d = 0; d < 2; d++) {
        runner_close(runners[d]);
        device_close(&devices[d]);
    }
    rig_close(&rig);
    struct error error;
    struct backend *backend;
    ASSERT_FAILS(cuda_open(&(struct backend_options){.card = 2}, &backend, &error), STATUS_DEVICE,
                 "no cuda:2; CUDA lists 2 GPUs");
}

static void experts_get_ordinary_memory_once_no_more_can_be_pinned(void **state) {
    enum { SIZE = 3 << 20, PINNABLE = 2, COUNT = 4 };
    mock_cuda_choose(capability_find(89));
    mock_cuda.pinnable_bytes = PINNABLE * SIZE;
    struct device device = open_mock();
    const struct backend_functions *functions = device.backend->functions;
    struct error error;
    void *slabs[COUNT];
    for (int i = 0; i < COUNT; i++) {
        ASSERT_OK(functions->pin(device.backend, SIZE, &slabs[i], &error));
        memset(slabs[i], 1, SIZE);
    }
    assert_int_equal(mock_cuda.pinnable_bytes, 0);
    mock_cuda.refusal[0] = 0;
    for (int i = 0; i < COUNT; i++)
        functions->unpin(device.backend, slabs[i], SIZE);
    assert_string_equal(mock_cuda.refusal, "");
    assert_int_equal(mock_cuda.pinnable_bytes, PINNABLE * SIZE);
    device_close(&device);
}

// As docs/internals/cuda.md lists them.
static double allowed_growth(struct encoding encoding) {
    struct layout layout = encoding_native_layout(encoding);
    if (layout.bits == 2) {
        double bits = 8.0 * (double)encoding_row_bytes(encoding, PLANE_DATA, 256) / 256;
        if (!layout.has_offsets && bits < 2.125)
            return 2.126 / bits;
    }
    return layout.codebook ? 1.081 : layout.fp8 || layout.zero_points ? 1.031 : 1.02;
}

static void weights_keep_the_size_of_their_file(void **state) {
    enum { ROWS = 1024, COLUMNS = 4096 };
    mock_cuda_choose(capability_find(86));
    struct device device = open_mock();
    for (int i = 0; i < rig_encoding_count; i++) {
        struct slab file = {rig_encodings[i], ROWS, COLUMNS};
        size_t packed =
            device.backend->functions->packed_size(device.backend, file.encoding, ROWS, COLUMNS);
        REQUIRE(packed <= slab_place(&file, NULL) * allowed_growth(file.encoding),
                "%s takes %zu bytes for %zu", encoding_name(file.encoding), packed,
                slab_place(&file, NULL));
    }
    device_close(&device);
}

// Returns false if the vector kernel does not take the encoding.
static bool compare_host_products(const struct cuda_backend *cuda, struct encoding encoding,
                                  bool integer) {
    enum { ROWS = 64, COLUMNS = 1024, BYTES = ROWS * COLUMNS * sizeof(float) };
    _Alignas(64) static uint8_t read[BYTES], packed[BYTES];
    struct error error;
    struct rig rig;
    struct slab slab;
    rig_open(&rig, 1);
    int matrix = rig_matrix(&rig, encoding, ROWS, COLUMNS);
    ASSERT_OK(tensor_read(&rig.program.matrices[matrix].source, 0, ROWS, read, &slab, &error));
    cuda_pack(&cuda->backend, &slab, packed);
    rig_close(&rig);
    struct format format = cuda_format(&cuda->gpu, encoding);
    for (uint64_t round = 0, seed = 1; round < 16; round++) {
        uint16_t in[COLUMNS];
        for (int i = 0; i < COLUMNS; i++) { // over more and more powers of two, with zeros
            uint64_t bits = random_next(&seed);
            float value = ldexpf((float)(int16_t)bits, -(int)((bits >> 16) % (1 + 4 * round)));
            in[i] = bits >> 61 ? bf16_from_float(value) : 0;
        }
        float expected[ROWS], got[ROWS];
        struct accumulator how = {round % 2 ? 16 : 8, round % 2 ? 25 : 24};
        struct host_product product = {
            &format, how, packed, ROWS / TILE_ROWS, COLUMNS / TILE_COLUMNS, in, got};
        if (integer ? !integer_product_takes(&format, product.tiles)
                    : !host_product_avx512(&product))
            return false;
        if (integer)
            host_product_integer(&product, round % 2 ? 256 : 512);
        product.out = expected;
        if (integer)
            host_product_integer(&product, 0);
        else
            host_product_portable(&product);
        for (int row = 0; row < ROWS; row++)
            REQUIRE(got[row] == expected[row], "%s: %a, not %a", encoding_name(encoding), got[row],
                    expected[row]);
    }
    return true;
}

static void vector_products_on_the_host_give_the_portable_bits(void **state) {
    mock_cuda_choose(capability_find(86));
    struct device device = open_mock();
    struct cuda_backend *cuda = (struct cuda_backend *)device.backend;
    int taken = 0;
    for (int i = 0; i < 4 * rig_encoding_count; i++) {
        cuda->gpu.expands_scales = i % 2;
        taken += compare_host_products(cuda, rig_encodings[i / 4], i & 2);
    }
    device_close(&device);
    assert_true(taken >= 6);
}

static void a_profile_is_refused_by_name_where_it_cannot_hold(void **state) {
    struct error error;
    struct backend *backend;
    mock_cuda_choose(capability_find(75));
    ASSERT_FAILS(cuda_open(&(struct backend_options){.kernels = "sm87"}, &backend, &error),
                 STATUS_ARGUMENT, "no profile 'sm87'");
    ASSERT_FAILS(cuda_open(&(struct backend_options){.kernels = "sm86"}, &backend, &error),
                 STATUS_DEVICE, "less shared memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_keep_the_size_of_their_file),
        cmocka_unit_test(vector_products_on_the_host_give_the_portable_bits),
        cmocka_unit_test(a_profile_is_refused_by_name_where_it_cannot_hold),
        cmocka_unit_test(a_launch_that_cannot_fit_is_refused_while_planning),
        cmocka_unit_test(unified_memory_counts_the_page_cache_as_free),
        cmocka_unit_test(steps_run_where_no_memory_can_be_pinned),
        cmocka_unit_test(two_gpus_take_turns_on_one_thread),
        cmocka_unit_test(experts_get_ordinary_memory_once_no_more_can_be_pinned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

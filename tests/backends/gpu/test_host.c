// The host code that GPU back ends share, on a made-up device: no GPU is needed.
#include "backends/gpu/feed.h"
#include "backends/gpu/shape_cache.h"
#include "backends/gpu/staging.h"
#include "base/numbers.h"
#include "support/check.h"
#include "support/rig.h"

enum { SPAN = 16, ROWS = 200, SEQUENCES = 5, CONTEXT = 1000, WINDOW = 70, EXPERTS = 11, USED = 3 };
enum { PAGES = DIVIDE_UP(CONTEXT, PAGE_POSITIONS), DEVICE_OFFSET = 1 << 30 };

static enum status device_address(const struct backend *backend, const void *address, size_t size,
                                  const char *what, uint64_t *result, struct error *error) {
    (void)backend, (void)size, (void)what, (void)error;
    *result = (uintptr_t)address + DEVICE_OFFSET;
    return STATUS_OK;
}

static size_t packed_size(const struct backend *backend, struct encoding encoding, int rows,
                          int columns) {
    (void)backend, (void)encoding, (void)rows, (void)columns;
    return 256;
}

static enum status supports(const struct backend *backend, const struct program *program,
                            const struct op *op, struct error *error) {
    return gpu_supports(backend, program, op, op->kind != OP_NORM, error);
}

static const struct backend_functions functions = {
    .packed_size = packed_size, .cache_size = gpu_cache_size, .supports = supports};
static const struct backend backend = {.functions = &functions, .name = "toy"};
static const struct gpu_traits traits = {SPAN, device_address, NULL};
static const struct plan_limits limits = {{ROWS, ROWS}, SEQUENCES, CONTEXT};

static void add_store(struct rig *rig, int head_size, int window) {
    struct head_transform plain = {.weight = NONE, .rope = NONE};
    int cache = builder_cache(&rig->builder, 1, head_size, window);
    int x = rig_input(rig, ROWS_ALL, head_size);
    rig_op(rig, (struct op){OP_STORE, .in = x, .store = {cache, x, plain, plain}});
}

static void add_experts(struct rig *rig, int count) {
    const struct encoding bf16 = {.kind = ENCODING_BF16};
    struct op_route route = {.matrix = rig_matrix(rig, bf16, count, 8),
                             .used = USED,
                             .normalise = true,
                             .expert_scales = NONE,
                             .set = rig_experts(rig, bf16, bf16, count, 8, 8)};
    int x = rig_input(rig, ROWS_ALL, 8);
    int choices = rig_op(rig, (struct op){OP_ROUTE, .in = x, .route = route});
    struct op_experts experts = {
        .set = route.set, .route = choices, .activation = ACTIVATION_SILU, .addend = NONE};
    rig_op(rig, (struct op){OP_EXPERTS, .in = x, .experts = experts});
}

static void open_plan(struct gpu_plan *plan, struct rig *rig, const struct bindings *bindings) {
    struct error error;
    ASSERT_OK(gpu_plan_open(plan, &backend, &traits, &rig->program, &limits, bindings, &error));
    plan->host = arena_alloc(&plan->arena, 1, plan->layout.host_size);
    assert_non_null(plan->host);
}

static int random_below(uint64_t *seed, int limit) {
    return (int)(random_next(seed) % (uint64_t)limit);
}

struct random_batch {
    struct batch batch;
    struct batch_sequence sequences[SEQUENCES];
    int32_t tokens[ROWS], positions[ROWS], owners[ROWS], outputs[ROWS],
        coordinates[ROWS][ROPE_AXES];
    void *pages[SEQUENCES][POOL_LIMIT][PAGES]; // each holds its own address
};

static void make_batch(struct random_batch *made, uint64_t *seed) {
    struct batch *batch = &made->batch;
    *batch = (struct batch){.tokens = made->tokens,
                            .positions = made->positions,
                            .last_visible = made->positions,
                            .row_sequences = made->owners,
                            .coordinates = (const int32_t(*)[ROPE_AXES])made->coordinates,
                            .output_rows = made->outputs,
                            .sequence_count = 1 + random_below(seed, SEQUENCES),
                            .sequences = made->sequences};
    for (int s = 0; s < batch->sequence_count; s++) {
        int count = 1 + random_below(seed, ROWS / batch->sequence_count);
        int first = random_below(seed, 4) ? random_below(seed, CONTEXT - count) : CONTEXT - count;
        made->sequences[s] =
            (struct batch_sequence){.first_row = batch->rows[ROWS_ALL], .row_count = count};
        for (int pool = 0; pool < POOL_LIMIT; pool++) {
            made->sequences[s].pages[pool] = made->pages[s][pool];
            for (int page = 0; page < PAGES; page++)
                made->pages[s][pool][page] = &made->pages[s][pool][page];
        }
        for (int i = 0; i < count; i++) {
            int row = batch->rows[ROWS_ALL]++;
            made->tokens[row] = random_below(seed, 1000);
            made->positions[row] = first + i;
            made->owners[row] = s;
            for (int axis = 0; axis < ROPE_AXES; axis++)
                made->coordinates[row][axis] = random_below(seed, 50);
            if (random_below(seed, 4))
                made->outputs[batch->rows[ROWS_OUTPUT]++] = row;
        }
    }
}

// Looks up each position that the row sees, as a kernel would.
static void check_row(const struct program *program, const struct random_batch *made, int index,
                      const struct row *row, const uint64_t *table, int table_size) {
    assert_int_equal(row->index, index);
    assert_int_equal(row->token, made->tokens[index]);
    assert_int_equal(row->position, made->positions[index]);
    assert_memory_equal(row->coordinates, made->coordinates[index], sizeof row->coordinates);
    for (int pool = 0; pool < program->pool_count; pool++) {
        int window = program->pools[pool].window;
        int first = window ? MAX(row->position - window + 1, 0) : 0;
        for (int page = first / CACHE_PAGE; page <= row->position / CACHE_PAGE; page++) {
            assert_in_range(row->pages[pool] + page, 0, table_size - 1);
            assert_int_equal(table[row->pages[pool] + page],
                             (uintptr_t)made->pages[made->owners[index]][pool][page] +
                                 DEVICE_OFFSET);
        }
    }
}

static void check_spans(const struct random_batch *made, const struct row *rows, int row_count,
                        const struct row_span *spans, int count) {
    int next = 0;
    for (const struct row_span *span = spans; span < spans + count; next += span++->count) {
        assert_int_equal(span->first, next);
        assert_in_range(span->count, 1, SPAN);
        assert_int_equal(made->owners[rows[next].index],
                         made->owners[rows[next + span->count - 1].index]);
    }
    assert_int_equal(next, row_count > FEW_ROWS ? row_count : 0);
}

static void a_staged_batch_leads_each_row_to_its_own_pages(void **state) {
    (void)state;
    static struct random_batch made;
    struct error error;
    struct rig rig;
    struct gpu_plan plan;
    rig_open(&rig, 1);
    add_store(&rig, 8, 0);
    add_store(&rig, 8, WINDOW);
    open_plan(&plan, &rig, NULL);
    const uint8_t *block = plan.host + plan.layout.host_batch;
    uint64_t seed = 1;
    for (int turn = 0; turn < 200; turn++) {
        make_batch(&made, &seed);
        struct gpu_shape shape = gpu_find_shape(&plan, &made.batch);
        struct gpu_shape largest = gpu_largest_shape(&plan, made.batch.rows[ROWS_ALL]);
        struct gpu_batch_layout layout = gpu_batch_layout(&shape);
        assert_true(layout.size <= gpu_batch_layout(&largest).size);
        ASSERT_OK(gpu_stage_batch(&plan, &made.batch, &shape, &error));
        for (int set = 0; set < ROW_SET_COUNT; set++) {
            const struct row *rows = (const struct row *)(block + layout.rows[set]);
            for (int i = 0; i < made.batch.rows[set]; i++)
                check_row(&rig.program, &made, batch_row(&made.batch, set, i), &rows[i],
                          (const uint64_t *)(block + layout.pages), shape.pages);
            check_spans(&made, rows, made.batch.rows[set],
                        (const struct row_span *)(block + layout.spans[set]), shape.spans[set]);
        }
    }
    gpu_plan_close(&plan);
    rig_close(&rig);
}

static void buckets_double_up_to_their_limit(void **state) {
    (void)state;
    assert_int_equal(gpu_bucket(0, 256, 1000), 256);
    assert_int_equal(gpu_bucket(256, 256, 1000), 256);
    assert_int_equal(gpu_bucket(257, 256, 1000), 512);
    assert_int_equal(gpu_bucket(513, 256, 1000), 1000);
    assert_int_equal(gpu_bucket(3, 256, 40), 40);
    assert_int_equal(gpu_bucket(INT32_MAX, 256, INT32_MAX), INT32_MAX);
}

static int find(struct shape_cache *cache, int shape, uint64_t expected_uses) {
    uint64_t uses;
    int index = shape_cache_find(cache, &shape, &uses);
    assert_int_equal(uses, expected_uses);
    return index;
}

static void the_least_recently_used_shape_is_evicted(void **state) {
    (void)state;
    struct error error;
    struct arena arena = {0};
    struct shape_cache cache;
    ASSERT_OK(shape_cache_open(&cache, &arena, 2, sizeof(int), &error));
    int first = find(&cache, 0, 0), second = find(&cache, 1, 0);
    assert_int_not_equal(first, second);
    assert_int_equal(find(&cache, 0, 1), first);
    assert_int_equal(find(&cache, 2, 0), second);
    assert_int_equal(find(&cache, 0, 2), first);
    shape_cache_remove(&cache, first);
    assert_int_equal(find(&cache, 1, 0), first);
    assert_int_equal(find(&cache, 2, 1), second);
    arena_free(&arena);
}

// A feed that delivers two experts in each wave.
struct pair_feed {
    int32_t wanted[EXPERTS];
    int count, delivered;
    char slots[EXPERTS];
};

static void request(void *context, int set, const int32_t *experts, int count, bool in_order) {
    (void)set, (void)in_order;
    struct pair_feed *feed = context;
    memcpy(feed->wanted, experts, sizeof *experts * count);
    feed->count = count;
}

static enum status next(void *context, int32_t *experts, void **slots, int *count,
                        struct error *error) {
    (void)error;
    struct pair_feed *feed = context;
    for (*count = 0; *count < 2 && feed->delivered < feed->count; ++*count) {
        experts[*count] = feed->wanted[feed->delivered++];
        slots[*count] = &feed->slots[experts[*count]];
    }
    return STATUS_OK;
}

static void a_route_requests_each_of_its_experts_once(void **state) {
    (void)state;
    static const float route[][2 * USED] = {{2, 5, 10, 0.5f, 0.25f, 0.25f}, {1, 5, 7, 1, 0, 0}};
    static const int32_t distinct[] = {1, 2, 5, 7, 10};
    static struct gpu_feed feed;
    struct error error;
    struct rig rig;
    struct gpu_plan plan;
    struct pair_feed source = {0};
    const struct expert_feed interface = {.context = &source, .request = request, .next = next};
    rig_open(&rig, 2);
    add_experts(&rig, EXPERTS);
    open_plan(&plan, &rig, &(struct bindings){.feed = &interface});
    memcpy(plan.host + plan.layout.host_route, route, sizeof route);
    gpu_feed_request(&feed, &plan, 0, 2, USED, true);
    assert_int_equal(source.count, COUNT_OF(distinct));
    assert_memory_equal(source.wanted, distinct, sizeof distinct);
    assert_int_equal(feed.choices[5], 2);
    int waves = 0;
    for (; feed.left; waves++)
        ASSERT_OK(gpu_feed_next(&feed, &plan, &error));
    assert_int_equal(waves, 3);
    uint64_t expected[EXPERTS] = {0};
    for (size_t i = 0; i < COUNT_OF(distinct); i++)
        expected[distinct[i]] = (uintptr_t)&source.slots[distinct[i]] + DEVICE_OFFSET;
    assert_memory_equal(gpu_host_slots(&plan), expected, sizeof expected);
    gpu_plan_close(&plan);
    rig_close(&rig);
}

static void expect_refusal(struct rig *rig, const char *words) {
    struct error error;
    struct gpu_plan plan;
    ASSERT_FAILS(gpu_plan_open(&plan, &backend, &traits, &rig->program, &limits, NULL, &error),
                 STATUS_UNSUPPORTED, words);
    gpu_plan_close(&plan);
    rig_close(rig);
}

static void ops_beyond_the_kernels_are_refused_by_name(void **state) {
    (void)state;
    struct rig rig;
    rig_open(&rig, 3);
    add_store(&rig, 12, 0);
    expect_refusal(&rig, "toy needs a head size that is a multiple of 8 and at most 512, not 12");
    rig_open(&rig, 3);
    add_experts(&rig, EXPERT_LIMIT + 1);
    expect_refusal(&rig, "at most 1024 experts in a layer, not 1025");
    rig_open(&rig, 3);
    rig_op(&rig,
           (struct op){OP_NORM, .in = rig_input(&rig, ROWS_ALL, 8), .norm = {8, 0, NONE, NONE, 1}});
    expect_refusal(&rig, "toy has no kernel for the op norm");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_staged_batch_leads_each_row_to_its_own_pages),
        cmocka_unit_test(buckets_double_up_to_their_limit),
        cmocka_unit_test(the_least_recently_used_shape_is_evicted),
        cmocka_unit_test(a_route_requests_each_of_its_experts_once),
        cmocka_unit_test(ops_beyond_the_kernels_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

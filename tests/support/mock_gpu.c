#include "support/mock_gpu.h"

#include "backends/cpu/cpu.h"
#include "base/numbers.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COPY_LIMIT = 4 * EXPERT_WAVE, EXPERT_LIMIT = 256 };

struct mock {
    struct backend backend;
    struct backend *cpu;
    struct pool *pool; // its own, since several GPUs may run at once
    struct mock_gpu_use use;
    atomic_bool lost;
    uint64_t capacity; // of the device's memory; 0 for no limit
    int uploads_until_failure;
    struct copy {
        void *to;
        const void *from;
        size_t size;
        uint64_t wave;
        bool done;
    } copies[COPY_LIMIT];
    int copy_count;
    uint64_t wave;               // waves delivered since the last request
    void *running[EXPERT_LIMIT]; // the slots of the latest wave
    int running_count;
};

struct mock_plan {
    struct mock *mock;
    struct plan *inner;
    const struct program *program;
    const struct expert_feed *feed;
    struct expert_feed own_feed;
    struct batch_sequence *sequences;
    void **pages;
    size_t page_limit, size;
    struct arena arena;
};

// Steps run on the engine's thread, where cmocka cannot fail a test.
static void require(bool condition, const char *breach) {
    if (condition)
        return;
    fprintf(stderr, "mock GPU: %s\n", breach);
    abort();
}

static const uintptr_t device_bit = (uintptr_t)1 << 54;

// A device address is a host address with `device_bit` set, which no process has mapped.
static void *host_address(const void *address) {
    require((uintptr_t)address & device_bit, "a host address was taken for a device's");
    return (void *)((uintptr_t)address ^ device_bit); // NOLINT(performance-no-int-to-ptr)
}

static struct mock *mock_of(const struct backend *backend) {
    return (struct mock *)backend;
}

static void make_copies(struct mock *mock) {
    for (struct copy *copy = mock->copies; copy < mock->copies + mock->copy_count; copy++) {
        if (!copy->done)
            memcpy(copy->to, copy->from, copy->size);
        copy->done = true;
    }
}

// Retires the copies of the waves before `wave`, and checks that neither end has changed since.
static void end_copies(struct mock *mock, uint64_t wave) {
    int kept = 0;
    for (struct copy *copy = mock->copies; copy < mock->copies + mock->copy_count; copy++) {
        if (copy->wave >= wave)
            mock->copies[kept++] = *copy;
        else
            require(!memcmp(copy->to, copy->from, copy->size), "memory changed under a copy");
    }
    mock->copy_count = kept;
}

static enum status check(struct backend *backend, struct error *error) {
    return mock_of(backend)->lost ? backend_lost(backend, "it fell off the bus", error) : STATUS_OK;
}

// As a real driver, it does not say that the failure will last.
static enum status check_working(const struct mock *mock, struct error *error) {
    return mock->lost ? FAIL(error, STATUS_DEVICE, "the mock GPU failed") : STATUS_OK;
}

static enum status finish_uploads(struct backend *backend, struct error *error) {
    (void)error;
    make_copies(mock_of(backend));
    end_copies(mock_of(backend), UINT64_MAX);
    return STATUS_OK;
}

static enum status upload(struct backend *backend, void *address, const void *pinned, size_t size,
                          struct error *error) {
    struct mock *mock = mock_of(backend);
    TRY(check_working(mock, error));
    if (mock->uploads_until_failure && !--mock->uploads_until_failure)
        return FAIL(error, STATUS_DEVICE, "the mock GPU failed to copy");
    for (int i = 0; i < mock->running_count; i++)
        require(mock->running[i] != address, "a copy overwrites a slot of the wave just before");
    require(mock->copy_count < COPY_LIMIT, "too many copies are under way");
    mock->copies[mock->copy_count++] =
        (struct copy){memset(host_address(address), 0xff, size), pinned, size, mock->wave, false};
    return STATUS_OK;
}

static enum status check_room(struct mock *mock, size_t size, struct error *error) {
    TRY(check_working(mock, error));
    if (!mock->capacity || mock->use.device + size <= mock->capacity)
        return STATUS_OK;
    mock->use.refusals++;
    return FAIL(error, STATUS_MEMORY, "out of GPU memory");
}

static void count_memory(struct mock *mock, size_t size) {
    mock->use.device += size;
    mock->use.device_peak = MAX(mock->use.device_peak, mock->use.device);
}

static enum status alloc(struct backend *backend, size_t size, void **address,
                         struct error *error) {
    TRY(check_room(mock_of(backend), size, error));
    TRY(backend_host_alloc(backend, size, address, error));
    count_memory(mock_of(backend), size);
    memset(*address, 0xff, size);
    *address = (void *)((uintptr_t)*address | device_bit); // NOLINT(performance-no-int-to-ptr)
    return STATUS_OK;
}

static void release(struct backend *backend, void *address, size_t size) {
    require(!mock_of(backend)->copy_count, "memory is released under a copy");
    mock_of(backend)->use.device -= size;
    backend_host_release(backend, host_address(address), size);
}

static enum status pin(struct backend *backend, size_t size, void **memory, struct error *error) {
    mock_of(backend)->use.pinned += size;
    return backend_host_alloc(backend, size, memory, error);
}

static void unpin(struct backend *backend, void *memory, size_t size) {
    require(!mock_of(backend)->copy_count, "memory is unpinned under a copy");
    mock_of(backend)->use.pinned -= size;
    backend_host_release(backend, memory, size);
}

static enum status write(struct backend *backend, void *address, const void *data, size_t size,
                         struct error *error) {
    return backend_host_write(backend, host_address(address), data, size, error);
}

static enum status read(struct backend *backend, void *data, const void *address, size_t size,
                        struct error *error) {
    TRY(check_working(mock_of(backend), error));
    return backend_host_read(backend, data, host_address(address), size, error);
}

static size_t packed_size(const struct backend *backend, struct encoding encoding, int rows,
                          int columns) {
    const struct backend *cpu = mock_of(backend)->cpu;
    return cpu->functions->packed_size(cpu, encoding, rows, columns);
}

static void pack(const struct backend *backend, const struct slab *slab, void *packed) {
    mock_of(backend)->cpu->functions->pack(mock_of(backend)->cpu, slab, packed);
}

static size_t cache_size(const struct backend *backend, const struct cache *cache) {
    return mock_of(backend)->cpu->functions->cache_size(mock_of(backend)->cpu, cache);
}

static size_t plan_size(const struct backend *backend, const struct program *program,
                        const struct plan_limits *limits) {
    return mock_of(backend)->cpu->functions->plan_size(mock_of(backend)->cpu, program, limits);
}

static void end_waves(struct mock *mock) {
    struct error unused;
    finish_uploads(&mock->backend, &unused);
    mock->wave = 0;
    mock->running_count = 0;
}

// `request` and `next` wrap the engine's expert feed, to finish copies and translate addresses.
static void request(void *context, int set, const int32_t *ids, int count, bool in_order) {
    struct mock_plan *plan = context;
    end_waves(plan->mock);
    plan->feed->request(plan->feed->context, set, ids, count, in_order);
}

static enum status next(void *context, int32_t *ids, void **slots, int *count,
                        struct error *error) {
    struct mock_plan *plan = context;
    struct mock *mock = plan->mock;
    end_copies(mock, mock->wave ? mock->wave - 1 : 0);
    TRY(plan->feed->next(plan->feed->context, ids, slots, count, error));
    make_copies(mock);
    require(*count <= EXPERT_LIMIT, "a wave is too large");
    for (int i = 0; i < *count; i++) {
        require(i == 0 || ids[i - 1] < ids[i], "a wave is out of order");
        mock->running[i] = slots[i];
        slots[i] = host_address(slots[i]);
    }
    mock->running_count = *count;
    mock->wave += *count > 0;
    mock->use.waves = MAX(mock->use.waves, mock->wave);
    return STATUS_OK;
}

static void *plan_alloc(struct mock_plan *plan, size_t count, size_t size) {
    void *memory = arena_alloc(&plan->arena, count + 1, size);
    require(memory, "out of memory");
    return memory;
}

static void **host_addresses(struct mock_plan *plan, void *const *addresses, int count) {
    void **list = plan_alloc(plan, (size_t)count, sizeof *list);
    for (int i = 0; i < count; i++)
        list[i] = host_address(addresses[i]);
    return list;
}

static enum status make_plan(struct backend *backend, const struct program *program,
                             const struct plan_limits *limits, const struct bindings *bindings,
                             struct plan **handle, struct error *error) {
    TRY(check_room(mock_of(backend), plan_size(backend, program, limits), error));
    struct mock_plan *plan = calloc(1, sizeof *plan);
    require(plan, "out of memory");
    *plan = (struct mock_plan){.mock = mock_of(backend),
                               .program = program,
                               .feed = bindings->feed,
                               .own_feed = {.context = plan, .request = request, .next = next},
                               .page_limit = (size_t)MAX(DIVIDE_UP(limits->context, PAGE_POSITIONS),
                                                         limits->rows[ROWS_ALL] + 1),
                               .size = plan_size(backend, program, limits)};
    size_t sequences = (size_t)limits->sequences;
    plan->sequences = plan_alloc(plan, sequences, sizeof *plan->sequences);
    plan->pages = plan_alloc(plan, sequences * POOL_LIMIT * plan->page_limit, sizeof *plan->pages);
    void ***sets = plan_alloc(plan, (size_t)program->expert_set_count, sizeof *sets);
    for (int i = 0; !bindings->feed && i < program->expert_set_count; i++)
        sets[i] = host_addresses(plan, bindings->expert_slots[i], program->expert_sets[i].count);
    struct bindings own = {host_addresses(plan, bindings->matrices, program->matrix_count),
                           (void *const *const *)sets, bindings->feed ? &plan->own_feed : NULL,
                           NULL};
    count_memory(plan->mock, plan->size);
    *handle = (struct plan *)plan;
    struct backend *cpu = plan->mock->cpu;
    return cpu->functions->plan(cpu, program, limits, &own, &plan->inner, error);
}

static void free_plan(struct plan *handle) {
    struct mock_plan *plan = (struct mock_plan *)handle;
    plan->mock->cpu->functions->free_plan(plan->inner);
    plan->mock->use.device -= plan->size;
    arena_free(&plan->arena);
    free(plan);
}

static float *input(struct plan *handle, int value) {
    struct mock_plan *plan = (struct mock_plan *)handle;
    return plan->mock->cpu->functions->input(plan->inner, value);
}

static enum status fetch(struct plan *handle, int value, int first, int count, float *rows,
                         struct error *error) {
    struct mock_plan *plan = (struct mock_plan *)handle;
    require(plan->program->values[value].exported, "a value that is not exported is fetched");
    return plan->mock->cpu->functions->fetch(plan->inner, value, first, count, rows, error);
}

static enum status run(struct plan *handle, const struct batch *batch, struct candidate *candidates,
                       struct error *error) {
    struct mock_plan *plan = (struct mock_plan *)handle;
    const struct program *program = plan->program;
    TRY(check_working(plan->mock, error));
    plan->mock->use.runs++;
    for (int s = 0; s < batch->sequence_count; s++) {
        const struct batch_sequence *sequence = &batch->sequences[s];
        plan->sequences[s] = *sequence;
        for (int pool = 0; pool < program->pool_count; pool++) {
            void **table = plan->pages + (size_t)(s * POOL_LIMIT + pool) * plan->page_limit;
            struct page_range range = batch_page_range(program, batch, sequence, pool);
            for (int page = range.first; page < range.first + range.count; page++) {
                const void *address = sequence->pages[pool][page];
                table[page] = address ? host_address(address) : NULL;
            }
            plan->sequences[s].pages[pool] = table;
        }
    }
    struct batch own = *batch;
    own.sequences = plan->sequences;
    own.pause = NULL;
    enum status status = plan->mock->cpu->functions->run(plan->inner, &own, candidates, error);
    end_waves(plan->mock);
    return status;
}

static void close_mock(struct backend *backend) {
    struct mock *mock = mock_of(backend);
    require(!mock->use.device && !mock->use.pinned, "memory has leaked");
    mock->cpu->functions->close(mock->cpu);
    pool_close(mock->pool);
    free(mock);
}

enum status mock_gpu_open(const struct backend_options *options, struct backend **backend,
                          struct error *error) {
    static const struct backend_functions functions = {
        .close = close_mock,
        .check = check,
        .alloc = alloc,
        .release = release,
        .write = write,
        .read = read,
        .pin = pin,
        .unpin = unpin,
        .upload = upload,
        .finish_uploads = finish_uploads,
        .packed_size = packed_size,
        .pack = pack,
        .cache_size = cache_size,
        .plan_size = plan_size,
        .plan = make_plan,
        .free_plan = free_plan,
        .input = input,
        .run = run,
        .fetch = fetch,
    };
    struct mock *mock = calloc(1, sizeof *mock);
    require(mock, "out of memory");
    struct backend_options own = {.kernels = options->kernels};
    require(pool_open(pool_threads(options->pool), &own.pool, error) == STATUS_OK &&
                cpu_open(&own, &mock->cpu, error) == STATUS_OK,
            error->message);
    mock->pool = own.pool;
    mock->backend = (struct backend){.functions = &functions,
                                     .name = "mock",
                                     .description = "mock GPU",
                                     .free_memory = (uint64_t)80 << 30,
                                     .card = options->card,
                                     .repeatable_rows = 64,
                                     .preferred_rows = 4096};
    *backend = &mock->backend;
    return STATUS_OK;
}

enum status mock_gpu_open_shared(const struct backend_options *options, struct backend **backend,
                                 struct error *error) {
    TRY(mock_gpu_open(options, backend, error));
    (*backend)->shared_memory = true;
    return STATUS_OK;
}

struct mock_gpu_use mock_gpu_use(const struct backend *backend) {
    return mock_of(backend)->use;
}

void mock_gpu_leave(struct backend *backend, uint64_t spare) {
    mock_of(backend)->capacity = mock_of(backend)->use.device + spare;
}

void mock_gpu_lose(struct backend *backend) {
    mock_of(backend)->lost = true;
}

void mock_gpu_fail_upload(struct backend *backend, int count) {
    mock_of(backend)->uploads_until_failure = count + 1;
}

#include "backends/cuda/cpu_experts.h"

#include "backends/cuda/kernels/product_integer.h"
#include "backends/cuda/pack.h"
#include "base/numbers.h"
#include "base/system.h"
#include "tensor/half.h"

#include <math.h>
#include <stdlib.h>

// Those of Ampere and Ada, and of Hopper and Blackwell.
static const struct accumulator accumulators[] = {{8, 24}, {16, 25}};

enum { PROBE_ROUNDS = 4 };

static int part_rows(const struct expert_set *set, int part) {
    return cuda_padded(set->experts[0][part].source.rows);
}

static int part_columns(const struct expert_set *set, int part) {
    return cuda_padded(set->experts[0][part].source.columns);
}

// One matrix of the expert in `slot`, still without its input and output.
static struct host_product describe(const struct cuda_backend *cuda, const struct expert_set *set,
                                    int part, const void *slot, struct format *format) {
    *format = cuda_format(&cuda->gpu, set->experts[0][part].encoding);
    return (struct host_product){
        .format = format,
        .accumulator = cuda->accumulator,
        .weights = cuda_address(slot, backend_expert_offset(&cuda->backend, set, part)),
        .strips = part_rows(set, part) / TILE_ROWS,
        .tiles = part_columns(set, part) / TILE_COLUMNS,
        .integer = cuda_has_integer_experts(cuda, set)};
}

// A task takes some microseconds.
static int count_tasks(const struct host_product *product) {
    int tasks = DIVIDE_UP(product->strips * product->tiles, product->integer ? 256 : 88);
    return MIN(tasks, product->strips);
}

static void multiply_strips(void *context, int task, int thread) {
    (void)thread;
    struct host_product product = *(const struct host_product *)context;
    size_t first = (size_t)task * (size_t)product.strips / (size_t)count_tasks(&product);
    product.strips = (task + 1) * product.strips / count_tasks(&product) - (int)first;
    product.weights += first * (size_t)strip_bytes(product.format, product.tiles);
    product.out += first * TILE_ROWS;
    host_product_run(&product);
}

static double count_weights(const struct expert_set *set) {
    double count = 0;
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        count += (double)part_rows(set, part) * part_columns(set, part);
    return count;
}

// The probe

struct probe {
    struct cuda_backend *cuda;
    const struct expert_set *set;
    const void *slot;
    uint8_t *device; // the slot, the input and the sums
    size_t input_at, sums_at;
    uint16_t *input;
    float *on_gpu, *on_cpu;
    double seconds; // that the CPU has taken
};

// Each round spreads the values over more powers of two, and has some zeros.
static void make_input(uint16_t *input, int columns, int round) {
    uint64_t seed = (uint64_t)round;
    for (int i = 0; i < columns; i++) {
        uint64_t bits = random_next(&seed);
        float value = ldexpf((float)(int16_t)bits,
                             (int)((bits >> 16) % (1 + 8 * (uint64_t)round)) - 15 - 4 * round);
        input[i] = bits >> 60 ? bf16_from_float(value) : 0;
    }
}

static enum status multiply_on_gpu(const struct probe *probe, int part, struct error *error) {
    struct backend *backend = &probe->cuda->backend;
    int rows = part_rows(probe->set, part), columns = part_columns(probe->set, part);
    struct product_job job = {
        .format = cuda_format(&probe->cuda->gpu, probe->set->experts[0][part].encoding),
        .parts = {{.weights =
                       (uintptr_t)probe->device + backend_expert_offset(backend, probe->set, part),
                   .out = cuda_address(probe->device, probe->sums_at),
                   .width = rows,
                   .strips = rows / TILE_ROWS}},
        .in = cuda_address(probe->device, probe->input_at),
        .rows = 1,
        .tiles = columns / TILE_COLUMNS,
        .strips = rows / TILE_ROWS};
    job.strip_stride = strip_bytes(&job.format, job.tiles);
    TRY(backend->functions->write(backend, probe->device + probe->input_at, probe->input,
                                  sizeof *probe->input * (size_t)columns, error));
    // The stream that `read` uses.
    struct launcher launcher = {.gpu = &probe->cuda->gpu, .stream = cudaStreamPerThread};
    (cuda_has_integer_experts(probe->cuda, probe->set) ? cuda_launch_integer : cuda_launch_gemv)(
        &launcher, &(struct gemv_job){.product = job, .rows = 1});
    TRY(cuda_check(launcher.error, "multiply a probe", error));
    return backend->functions->read(backend, probe->on_gpu, job.parts[0].out,
                                    sizeof(float) * (size_t)rows, error);
}

static bool cpu_agrees(struct probe *probe, int part) {
    double start = system_seconds();
    struct format format;
    struct host_product product = describe(probe->cuda, probe->set, part, probe->slot, &format);
    product.in = probe->input;
    product.out = probe->on_cpu;
    pool_run(probe->cuda->pool, count_tasks(&product), multiply_strips, &product);
    probe->seconds += system_seconds() - start;
    for (int row = 0; row < part_rows(probe->set, part); row++)
        if (probe->on_cpu[row] != probe->on_gpu[row])
            return false;
    return true;
}

static enum status compare(struct probe *probe, struct error *error) {
    probe->seconds = 0;
    for (int round = 0; round < PROBE_ROUNDS; round++) {
        for (int part = 0; part < EXPERT_PART_COUNT; part++) {
            if (!part_rows(probe->set, part)) // the up of an ungated expert
                continue;
            make_input(probe->input, part_columns(probe->set, part), round);
            TRY(multiply_on_gpu(probe, part, error));
            if (!cpu_agrees(probe, part))
                return FAIL(error, STATUS_NUMERIC, "the CPU's products differ from the GPU's");
        }
    }
    probe->cuda->cpu_weight_seconds = probe->seconds / PROBE_ROUNDS / count_weights(probe->set);
    return STATUS_OK;
}

// The first probe finds the accumulator, and any others must agree with it.
static enum status run_probe(struct probe *probe, struct error *error) {
    struct cuda_backend *cuda = probe->cuda;
    TRY(cuda->backend.functions->write(&cuda->backend, probe->device, probe->slot, probe->input_at,
                                       error));
    if (cuda->accumulator.products || cuda_has_integer_experts(cuda, probe->set))
        return compare(probe, error);
    enum status status = STATUS_NUMERIC;
    for (size_t i = 0; status == STATUS_NUMERIC && i < COUNT_OF(accumulators); i++) {
        cuda->accumulator = accumulators[i];
        status = compare(probe, error);
    }
    return status;
}

enum status cpu_experts_probe(struct backend *backend, const struct expert_set *set,
                              const void *slot, struct error *error) {
    struct probe probe = {.cuda = (struct cuda_backend *)backend, .set = set, .slot = slot};
    const struct gpu *gpu = &probe.cuda->gpu;
    size_t most = 0;
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        struct format format = cuda_format(gpu, set->experts[0][part].encoding);
        if (part_rows(set, part) && !(gpu->bf16 && host_product_takes(&format) &&
                                      cuda_gemv_fits(gpu, part_columns(set, part) / TILE_COLUMNS)))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "the CPU has no product like the GPU's for these experts");
        most = MAX(most, (size_t)MAX(part_rows(set, part), part_columns(set, part)));
    }
    size_t size = probe.input_at = backend_expert_offset(backend, set, EXPERT_PART_COUNT);
    gpu_reserve(&size, sizeof *probe.input * most);
    probe.sums_at = gpu_reserve(&size, sizeof(float) * most);
    TRY(backend->functions->alloc(backend, size, (void **)&probe.device, error));
    probe.input = calloc(most + 1, sizeof *probe.input);
    probe.on_gpu = calloc(most + 1, sizeof(float));
    probe.on_cpu = calloc(most + 1, sizeof(float));
    enum status status =
        probe.input && probe.on_gpu && probe.on_cpu ? run_probe(&probe, error) : FAIL_MEMORY(error);
    free(probe.input);
    free(probe.on_gpu);
    free(probe.on_cpu);
    backend->functions->release(backend, probe.device, size);
    return status;
}

// A layer

double cpu_experts_seconds(struct cuda_backend *cuda, const struct expert_set *set) {
    // The estimate sinks while it is not measured, so that one slow spell does not rule the CPU
    // out.
    cuda->cpu_weight_seconds *= 0.999;
    return cuda->cpu_weight_seconds * count_weights(set);
}

bool mailbox_await(const uint32_t *word, const atomic_bool *ended) {
    for (unsigned spins = 1;; spins++) {
        bool last_look = atomic_load(ended);
        if (__atomic_load_n(word, __ATOMIC_ACQUIRE))
            return true;
        if (last_look)
            return false;
        pool_relax(spins);
    }
}

static bool await_activation(const struct cpu_work *work, int choice, int inner) {
    if (!mailbox_await(&work->mailbox->summed[choice], work->ended))
        return false;
    // The GPU writes four values at once.
    const uint16_t *hidden = work->buffers->hidden + choice * inner;
    unsigned spins = 0;
    for (int i = 0; i < inner; i += 4) {
        while (__atomic_load_n(hidden + i, __ATOMIC_ACQUIRE) == NOT_ACTIVATED) {
            if (atomic_load(work->ended))
                return false;
            pool_relax(++spins);
        }
    }
    return true;
}

// The tasks are the gates and ups of all experts, and then their downs. They are handed out in that
// order, so a down never waits for a task that no thread has.
struct layer {
    struct cpu_work *work;
    struct format formats[EXPERT_PART_COUNT];
    struct host_product parts[EXPERT_PART_COUNT]; // of a slot at address 0
    int gate_tasks, first_tasks, down_tasks;      // of one expert
};

static void run_task(void *context, int task, int thread) {
    const struct layer *layer = context;
    struct cpu_work *work = layer->work;
    const struct cpu_buffers *buffers = work->buffers;
    int first_down = work->count * layer->first_tasks;
    bool down = task >= first_down;
    int each = down ? layer->down_tasks : layer->first_tasks, index = task - down * first_down;
    struct cpu_expert *expert = &work->experts[index / each];
    int within = index % each, choice = expert->choice;
    bool up = !down && within >= layer->gate_tasks;
    struct host_product product = layer->parts[down ? EXPERT_DOWN : up ? EXPERT_UP : EXPERT_GATE];
    size_t rows = (size_t)product.strips * TILE_ROWS;
    product.weights = cuda_address(expert->slot, (uintptr_t)product.weights);
    product.in = down ? buffers->hidden + choice * product.tiles * TILE_COLUMNS : buffers->input;
    product.out =
        down ? buffers->results + rows * choice : buffers->sums + rows * (2 * choice + up);
    struct mailbox *mailbox = work->mailbox;
    int inner = layer->parts[EXPERT_GATE].strips * TILE_ROWS;
    if (down && !await_activation(work, choice, inner))
        return;
    multiply_strips(&product, within - up * layer->gate_tasks, thread);
    int done = atomic_fetch_add(&expert->tasks_done, 1) + 1;
    for (int i = 0; done == layer->first_tasks && i < inner; i++)
        buffers->hidden[choice * inner + i] = NOT_ACTIVATED;
    if (done == layer->first_tasks + down * layer->down_tasks)
        __atomic_store_n(down ? &mailbox->finished[choice] : &mailbox->summed[choice], 1,
                         __ATOMIC_RELEASE);
}

void cpu_experts_compute(struct cpu_work *work) {
    double start = system_seconds();
    struct layer layer = {.work = work};
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        if (part_rows(work->set, part))
            layer.parts[part] = describe(work->cuda, work->set, part, NULL, &layer.formats[part]);
    layer.gate_tasks = count_tasks(&layer.parts[EXPERT_GATE]);
    layer.first_tasks = layer.gate_tasks + count_tasks(&layer.parts[EXPERT_UP]);
    layer.down_tasks = count_tasks(&layer.parts[EXPERT_DOWN]);
    pool_run(work->cuda->pool, work->count * (layer.first_tasks + layer.down_tasks), run_task,
             &layer);
    // A moving average, which one interruption moves little.
    double taken = (system_seconds() - start) / work->count / count_weights(work->set);
    double *average = &work->cuda->cpu_weight_seconds;
    *average += (MIN(taken, 2 * *average) - *average) / 8;
}

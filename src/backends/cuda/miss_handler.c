#include "backends/cuda/miss_handler.h"

#include "backends/cuda/cpu_experts.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/pack.h"
#include "backends/gpu/feed.h"
#include "base/numbers.h"
#include "base/system.h"
#include "program/early_route.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// How often a sleeping caller checks whether the step has failed.
static const double check_seconds = 0.02;
// Bytes a second, until copies have been timed.
static const double usual_bus_rate = 25e9;
// Misses in a layer, from which prefetching gains more than its kernels cost.
static const double misses_worth_guessing = 1.5;

struct miss_handler {
    const struct plan *plan;
    const struct expert_feed *feed;

    uint8_t *device, *host;
    size_t host_size;
    // [expert sets] of tables, and then of `struct progress`, which on the host stay zeros.
    uint8_t *resident, *host_resident;
    float *scores;       // [expert sets][EXPERT_LIMIT], of early routes
    cudaStream_t stream; // of prefetches
    cudaEvent_t event;
    double misses; // in a layer, lately
    uint16_t *input;
    uint32_t *on_cpu;
    struct mailbox *mailboxes; // [expert sets]
    struct cpu_buffers cpu;

    // The step under way.
    const struct step_shape *shape;
    atomic_bool ended; // on the GPU, perhaps early
    double copied_bytes;

    pthread_t thread;
    pthread_mutex_t mutex; // guards `state`
    pthread_cond_t changed;
    enum { UNSTARTED, IDLE, SERVING, CLOSING } state;
};

static int count_used(const struct program *program, const struct op *op) {
    return program->values[op->experts.route].width / 2;
}

static size_t expert_bytes(const struct plan *plan, int set) {
    return backend_expert_offset(plan->base.backend, &plan->base.program->expert_sets[set],
                                 EXPERT_PART_COUNT);
}

// Whether a step of this shape guesses the route that follows this OP_EXPERTS.
static bool find_early_route(const struct plan *plan, const struct step_shape *shape,
                             const struct op *op, struct early_route *early) {
    const struct program *program = plan->base.program;
    const struct op *route = op;
    while (route > program->ops && route->out != op->experts.route)
        route--;
    return shape->guesses && route->kind == OP_ROUTE && early_route_find(program, route, early) &&
           early->route > op && shape->base.rows[early->route->set] && early->norm &&
           early->norm->span % TILE_COLUMNS == 0 && early->norm->span <= CHAIN_WIDTH_LIMIT &&
           plan->values[early->in].float_reader >= op - program->ops;
}

// The host's side of a step

static void send_order(volatile struct order *order, const struct expert_placement *placement) {
    order->slot = placement->slot ? (uintptr_t)placement->slot : 1;
    order->source = placement->on_cpu   ? SOURCE_CPU
                    : placement->source ? (uintptr_t)placement->source
                                        : SOURCE_RESIDENT;
    order->first = DIVIDE_UP(placement->copied, CHUNK_BYTES) + 1;
}

// Reserves slots for the likeliest misses among the experts that the early route would use.
// Returns how many orders it sent. The scores were written before the route was posted, and stale
// ones would only make bad guesses.
static int guess(const struct miss_handler *handler, const struct op_route *route,
                 struct order *orders) {
    const struct program *program = handler->plan->base.program;
    int experts = program->expert_sets[route->set].count, count = 0;
    float *merits = handler->scores + EXPERT_LIMIT * route->set;
    for (int e = 0; route->choice_bias != NONE && e < experts; e++)
        merits[e] = program->constants[route->choice_bias + e] +
                    (route->scoring == SCORING_SIGMOID ? 1 / (1 + expf(-merits[e])) : merits[e]);
    for (int rank = 0; rank < route->used && count < GUESSES; rank++) {
        int best = 0;
        for (int e = 1; e < experts; e++)
            best = merits[e] > merits[best] ? e : best;
        merits[best] = -INFINITY;
        struct expert_placement placement;
        if (handler->feed->reserve(handler->feed->context, route->set, best, &placement))
            send_order(&orders[count++], &placement);
    }
    return count;
}

// Returns false if the step ended before it sent this layer's route.
static bool serve_layer(struct miss_handler *handler, const struct op *op) {
    const struct plan *plan = handler->plan;
    struct cuda_backend *cuda = plan->cuda;
    int set = op->experts.set, used = count_used(plan->base.program, op);
    struct cpu_work work = {.cuda = cuda,
                            .set = &plan->base.program->expert_sets[set],
                            .mailbox = &handler->mailboxes[set],
                            .buffers = &handler->cpu,
                            .ended = &handler->ended};
    int32_t experts[CHOICE_LIMIT];
    for (int i = 0; i < used; i++) {
        if (!mailbox_await(&work.mailbox->experts[i], &handler->ended))
            return false;
        experts[i] = (int32_t)work.mailbox->experts[i] - 1;
    }
    if (!mailbox_await(&work.mailbox->prefetched, &handler->ended))
        return false;
    size_t bytes = expert_bytes(plan, set), chunks = DIVIDE_UP(bytes, CHUNK_BYTES);
    size_t claimed = work.mailbox->prefetched - 1;
    struct expert_costs costs = {cpu_experts_seconds(cuda, work.set),
                                 (double)bytes / cuda->bus_rate,
                                 claimed / chunks * bytes + claimed % chunks * CHUNK_BYTES};
    struct expert_placement places[CHOICE_LIMIT];
    handler->feed->place(handler->feed->context, set, experts, used, costs, places);
    int misses = 0;
    for (int i = 0; i < used; i++) {
        if (places[i].on_cpu)
            work.experts[work.count++] = (struct cpu_expert){places[i].source, i, 0};
        else if (places[i].source)
            handler->copied_bytes += (double)(bytes - places[i].copied);
        misses += places[i].source != NULL;
    }
    // Once the copies have begun, the row would queue behind them.
    if (work.count && !mailbox_await(&work.mailbox->input_sent, &handler->ended))
        return false;
    for (int i = 0; i < used; i++)
        send_order(&work.mailbox->orders[i], &places[i]);
    handler->misses += (misses - handler->misses) / 256;
    int guesses = 0;
    struct early_route early;
    if (find_early_route(plan, handler->shape, op, &early))
        guesses = guess(handler, &early.route->route, work.mailbox->guesses);
    for (int i = guesses; i < GUESSES; i++)
        send_order(&work.mailbox->guesses[i], &(struct expert_placement){0});
    if (work.count)
        cpu_experts_compute(&work);
    return true;
}

static void serve_step(struct miss_handler *handler) {
    const struct program *program = handler->plan->base.program;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++)
        if (op->kind == OP_EXPERTS && handler->shape->base.rows[op->set] &&
            !serve_layer(handler, op))
            return;
}

static void set_state(struct miss_handler *handler, int state) {
    pthread_mutex_lock(&handler->mutex);
    handler->state = state;
    pthread_mutex_unlock(&handler->mutex);
    pthread_cond_broadcast(&handler->changed);
}

// Waits until the state is another, or until the deadline, and returns the state.
static int await_change(struct miss_handler *handler, int from, double deadline) {
    pthread_mutex_lock(&handler->mutex);
    while ((int)handler->state == from &&
           system_cond_wait(&handler->changed, &handler->mutex, deadline))
        continue;
    int state = handler->state;
    pthread_mutex_unlock(&handler->mutex);
    return state;
}

static void *serve(void *context) {
    struct miss_handler *handler = context;
    while (await_change(handler, IDLE, INFINITY) == SERVING) {
        serve_step(handler);
        set_state(handler, IDLE);
    }
    return NULL;
}

// The GPU timed the last step's copies.
static void learn_bus_rate(struct miss_handler *handler) {
    const struct plan *plan = handler->plan;
    double seconds = 0, *rate = &plan->cuda->bus_rate;
    for (int set = 0; set < plan->base.program->expert_set_count; set++)
        seconds += handler->mailboxes[set].copy_nanoseconds * 1e-9;
    if (handler->copied_bytes > 0 && seconds > 0)
        *rate += (handler->copied_bytes / seconds - *rate) / 4;
    if (handler->feed->bus_rate)
        *rate = MIN(*rate, handler->feed->bus_rate);
    handler->copied_bytes = 0;
}

void miss_handler_start(struct miss_handler *handler, const struct step_shape *shape) {
    const struct gpu_plan *plan = &handler->plan->base;
    int sets = plan->program->expert_set_count;
    cudaStreamSynchronize(handler->stream); // a step that failed may have left a prefetch running
    learn_bus_rate(handler);
    memset(handler->mailboxes, 0, sizeof *handler->mailboxes * (size_t)sets);
    for (int set = 0; set < sets; set++)
        handler->feed->locate(handler->feed->context, set,
                              (void **)(handler->host_resident + gpu_slot_table_size(plan) * set));
    handler->shape = shape;
    atomic_store(&handler->ended, false);
    set_state(handler, SERVING);
}

// Waiting in the driver would spin, on a core that the CPU's experts need.
void miss_handler_finish(struct miss_handler *handler) {
    do {
        if (cudaStreamQuery(handler->plan->stream) != cudaErrorNotReady)
            atomic_store(&handler->ended, true);
    } while (await_change(handler, SERVING, system_seconds() + check_seconds) == SERVING);
}

// Recording

bool miss_handler_serves(const struct plan *plan, const struct step_shape *shape) {
    return plan->misses && shape->base.rows[ROWS_ALL] == 1;
}

bool miss_handler_guesses(const struct miss_handler *handler) {
    return handler->feed->reserve && handler->misses > misses_worth_guessing;
}

static size_t tables_size(const struct gpu_plan *plan) {
    size_t sets = (size_t)plan->program->expert_set_count;
    return ROUND_UP((gpu_slot_table_size(plan) + sizeof(struct progress)) * sets, 16);
}

static struct progress *find_progress(const struct miss_handler *handler, int set) {
    const struct gpu_plan *plan = &handler->plan->base;
    size_t tables = gpu_slot_table_size(plan) * (size_t)plan->program->expert_set_count;
    return (struct progress *)(handler->resident + tables) + set;
}

// What a chunk takes on a bus that is held to a rate; otherwise 0.
static uint32_t held_nanoseconds(const struct miss_handler *handler) {
    double rate = handler->feed->bus_rate;
    return rate ? (uint32_t)MIN(ceil(1e9 * CHUNK_BYTES / rate), UINT32_MAX) : 0;
}

// Makes the later work of one stream wait for the earlier work of another.
static void order_streams(const struct miss_handler *handler, struct launcher *launcher,
                          cudaStream_t earlier, cudaStream_t later) {
    if (!launcher->dry_run && !launcher->error)
        launcher->error = cudaEventRecord(handler->event, earlier);
    if (!launcher->dry_run && !launcher->error)
        launcher->error = cudaStreamWaitEvent(later, handler->event, 0);
    launcher->may_overlap = false;
}

static void record_prefetch(struct recorder *recorder, int set, int next_set) {
    const struct miss_handler *handler = recorder->plan->misses;
    struct launcher *launcher = recorder->launcher;
    order_streams(handler, launcher, launcher->stream, handler->stream);
    struct launcher beside = *launcher;
    beside.stream = handler->stream;
    beside.stamps = NULL;
    cuda_launch_prefetch(
        &beside, &(struct prefetch_job){&handler->mailboxes[set], find_progress(handler, next_set),
                                        (int)expert_bytes(recorder->plan, next_set),
                                        held_nanoseconds(handler)});
    launcher->error = beside.error;
}

static bool is_first_mixture(const struct recorder *recorder, const struct op *op) {
    const struct op *first = recorder->program->ops;
    while (first->kind != OP_EXPERTS || !recorder->shape->base.rows[first->set])
        first++;
    return first == op;
}

void miss_handler_record_fetch(struct recorder *recorder, const struct op *op,
                               struct gemv_job *first) {
    const struct plan *plan = recorder->plan;
    const struct miss_handler *handler = plan->misses;
    size_t table = gpu_slot_table_size(&plan->base), bytes = expert_bytes(plan, op->experts.set);
    recorder_flush(recorder);
    if (is_first_mixture(recorder, op))
        cuda_launch_begin(recorder->launcher,
                          &(struct begin_job){.copies = {{handler->host_resident, handler->resident,
                                                          tables_size(&plan->base)}},
                                              .copy_count = 1});
    first->product.in = handler->input;
    struct early_route early;
    bool guesses = find_early_route(plan, recorder->shape, op, &early);
    if (guesses)
        cuda_record_scores(recorder, &early.route->route, early.in, early.norm,
                           handler->scores + EXPERT_LIMIT * early.route->route.set);
    cuda_launch_fetch(
        recorder->launcher,
        &(struct fetch_job){
            .product = first->product,
            .in = recorder_floats(recorder, op->in),
            .route = first->route,
            .resident = (const uint8_t *const *)(handler->resident + table * op->experts.set),
            .mailbox = &handler->mailboxes[op->experts.set],
            .cpu = handler->cpu,
            .on_cpu = handler->on_cpu,
            .progress = find_progress(handler, op->experts.set),
            .width = recorder->program->values[op->in].width,
            .expert_bytes = (int)bytes,
            .least_nanoseconds = held_nanoseconds(handler)});
    if (guesses)
        record_prefetch(recorder, op->experts.set, early.route->route.set);
    else if (recorder->prefetching) // a graph must end on one stream
        order_streams(handler, recorder->launcher, handler->stream, recorder->launcher->stream);
    recorder->prefetching = guesses;
}

void miss_handler_record_receive(struct recorder *recorder, const struct op *op, float *results,
                                 int width) {
    const struct miss_handler *handler = recorder->plan->misses;
    cuda_launch_receive(recorder->launcher,
                        &(struct receive_job){.mailbox = &handler->mailboxes[op->experts.set],
                                              .on_cpu = handler->on_cpu,
                                              .from = handler->cpu.results,
                                              .to = results,
                                              .choices = count_used(recorder->program, op),
                                              .width = width});
}

// Opening

struct extents {
    size_t width, inner; // the most in any layer, in whole tiles
};

// Returns false if some layer is beyond the kernels. A mailbox and a table serve one op in a step.
static bool measure(const struct plan *plan, struct extents *most) {
    const struct program *program = plan->base.program;
    int last_set = NONE;
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind != OP_EXPERTS)
            continue;
        const struct matrix *parts = program->expert_sets[op->experts.set].experts[0];
        int width =
            cuda_padded(MAX(parts[EXPERT_GATE].source.columns, parts[EXPERT_DOWN].source.rows));
        int inner = cuda_padded(parts[EXPERT_GATE].source.rows);
        if (op->experts.set <= last_set || count_used(program, op) > CHOICE_LIMIT ||
            expert_bytes(plan, op->experts.set) > INT32_MAX ||
            !cuda_gemv_fits(&plan->cuda->gpu, MAX(width, inner) / TILE_COLUMNS))
            return false;
        last_set = op->experts.set;
        *most = (struct extents){MAX(most->width, (size_t)width), MAX(most->inner, (size_t)inner)};
    }
    return last_set != NONE;
}

static void *carve(const uint8_t *memory, size_t *size, size_t bytes) {
    return cuda_address(memory, gpu_reserve(size, bytes));
}

// Returns the size of the device's memory. While both kinds are NULL it only measures.
static size_t lay_out(struct miss_handler *handler, struct extents most) {
    const struct gpu_plan *plan = &handler->plan->base;
    size_t sets = (size_t)plan->program->expert_set_count, size = 0;
    size_t tables = tables_size(plan), input = sizeof(uint16_t) * most.width;
    handler->host_resident = carve(handler->host, &size, tables);
    handler->mailboxes = carve(handler->host, &size, sizeof(struct mailbox) * sets);
    handler->scores = carve(handler->host, &size, sizeof(float) * EXPERT_LIMIT * sets);
    handler->cpu.input = carve(handler->host, &size, input);
    handler->cpu.sums = carve(handler->host, &size, sizeof(float) * CHOICE_LIMIT * 2 * most.inner);
    handler->cpu.hidden = carve(handler->host, &size, sizeof(uint16_t) * CHOICE_LIMIT * most.inner);
    handler->cpu.results = carve(handler->host, &size, sizeof(float) * CHOICE_LIMIT * most.width);
    handler->host_size = size;
    size = 0;
    handler->resident = carve(handler->device, &size, tables);
    handler->input = carve(handler->device, &size, input);
    handler->on_cpu = carve(handler->device, &size, sizeof(uint32_t) * CHOICE_LIMIT);
    return size;
}

static enum status allocate(struct miss_handler *handler, struct extents most,
                            struct error *error) {
    struct backend *backend = &handler->plan->cuda->backend;
    TRY(backend->functions->alloc(backend, lay_out(handler, most), (void **)&handler->device,
                                  error));
    TRY(cuda_host_alloc(handler->host_size, (void **)&handler->host, error));
    memset(handler->host, 0, handler->host_size);
    lay_out(handler, most);
    TRY(cuda_check(cudaStreamCreateWithFlags(&handler->stream, cudaStreamNonBlocking),
                   "make a stream", error));
    TRY(cuda_check(cudaEventCreateWithFlags(&handler->event, cudaEventDisableTiming),
                   "make an event", error));
    handler->state = IDLE;
    if (system_start_thread(&handler->thread, serve, handler) == 0)
        return STATUS_OK;
    handler->state = UNSTARTED;
    return FAIL(error, STATUS_MEMORY, "out of memory: cannot start the thread that places experts");
}

enum status miss_handler_open(const struct plan *plan, struct miss_handler **opened,
                              struct error *error) {
    const struct expert_feed *feed = plan->base.bindings.feed;
    struct extents most = {0};
    if (!feed->place || !plan->pinned || plan->cuda->lacks_pinned || !measure(plan, &most))
        return STATUS_OK;
    struct miss_handler *handler = calloc(1, sizeof *handler);
    if (!handler)
        return FAIL_MEMORY(error);
    handler->plan = plan;
    handler->feed = feed;
    handler->misses = 2 * misses_worth_guessing;
    pthread_mutex_init(&handler->mutex, NULL);
    system_cond_init(&handler->changed);
    if (!plan->cuda->bus_rate)
        plan->cuda->bus_rate = usual_bus_rate;
    enum status status = allocate(handler, most, error);
    if (status == STATUS_OK && cuda_is_pinned(handler->host))
        *opened = handler;
    else
        miss_handler_close(handler);
    return status;
}

void miss_handler_close(struct miss_handler *handler) {
    if (!handler)
        return;
    if (handler->state != UNSTARTED) {
        set_state(handler, CLOSING);
        pthread_join(handler->thread, NULL);
    }
    if (handler->stream)
        cudaStreamDestroy(handler->stream);
    if (handler->event)
        cudaEventDestroy(handler->event);
    pthread_cond_destroy(&handler->changed);
    pthread_mutex_destroy(&handler->mutex);
    cuda_host_free(handler->host, handler->host_size);
    cudaFree(handler->device);
    free(handler);
}

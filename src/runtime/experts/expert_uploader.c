#include "runtime/experts/expert_uploader.h"

#include "base/numbers.h"
#include "base/system.h"

#include <assert.h>
#include <sched.h>
#include <string.h>

// Uploads are asynchronous, so their time is estimated: one in this many is waited for and timed.
enum { TIMED_COPIES = 251 };

static enum status finish_copies(const struct expert_uploader *uploader, struct error *error) {
    return uploader->slots.backend->functions->finish_uploads(uploader->slots.backend, error);
}

// The median ignores one outlier, such as a first copy that paid for setting up the driver.
static double median(const double seconds[3]) {
    return MAX(MIN(seconds[0], seconds[1]), MIN(MAX(seconds[0], seconds[1]), seconds[2]));
}

static size_t expert_size(const struct expert_uploader *uploader, int set) {
    const struct expert_slots *slots = &uploader->slots;
    return backend_expert_offset(slots->backend, &slots->program->expert_sets[set],
                                 EXPERT_PART_COUNT);
}

// What a copy takes on a bus that is held to a rate; otherwise 0.
static double held_seconds(const struct expert_uploader *uploader, int set) {
    return uploader->feed.bus_rate ? (double)expert_size(uploader, set) / uploader->feed.bus_rate
                                   : 0;
}

static enum status copy(struct expert_uploader *uploader, struct expert *expert, const void *source,
                        struct error *error) {
    struct expert_slots *slots = &uploader->slots;
    size_t size = expert_size(uploader, uploader->set);
    size_t samples = COUNT_OF(uploader->copy_seconds);
    bool timed = uploader->timed_copies < samples || uploader->copies % TIMED_COPIES == 0;
    uploader->copies++;
    if (timed)
        TRY(finish_copies(uploader, error));
    double start = system_seconds();
    TRY(slots->backend->functions->upload(slots->backend, expert->slot, source, size, error));
    if (timed) {
        TRY(finish_copies(uploader, error));
        uploader->copy_seconds[uploader->timed_copies++ % samples] = system_seconds() - start;
    }
    expert->filled = true;
    slots->counts.bytes += size;
    double held = held_seconds(uploader, uploader->set);
    uploader->bus_free_at = MAX(uploader->bus_free_at, start) + held;
    slots->counts.wait_seconds += MAX(median(uploader->copy_seconds), held);
    return STATUS_OK;
}

static enum status copy_next_miss(struct expert_uploader *uploader, struct error *error) {
    if (uploader->host_copied == uploader->host_count) {
        // The host tier may reuse its last wave's slots as soon as it is asked for the next.
        if (uploader->host_copied && !uploader->host_keeps_all)
            TRY(finish_copies(uploader, error));
        uploader->host_copied = uploader->host_count = 0;
        TRY(uploader->host->next(uploader->host->context, uploader->host_ids, uploader->host_slots,
                                 &uploader->host_count, error));
    }
    assert(uploader->host_copied < uploader->host_count);
    int at = uploader->host_copied++;
    return copy(uploader, expert_slots_at(&uploader->slots, uploader->set, uploader->host_ids[at]),
                uploader->host_slots[at], error);
}

// A wave takes any number of hits, and at most EXPERT_WAVE misses.
static void queue_wave(struct expert_uploader *uploader) {
    int misses = 0;
    for (; uploader->queued < uploader->count; uploader->queued++) {
        int id = uploader->requested[uploader->queued];
        if (expert_slots_at(&uploader->slots, uploader->set, id)->filled)
            continue;
        if (misses == EXPERT_WAVE)
            break;
        expert_slots_assign(&uploader->slots, uploader->set, id);
        misses++;
    }
    while (misses-- && copy_next_miss(uploader, &uploader->error) == STATUS_OK)
        continue;
}

static void retire(struct expert_uploader *uploader, int end) {
    assert(uploader->retired <= end && end <= uploader->count);
    expert_slots_finish(&uploader->slots, uploader->set, uploader->requested + uploader->retired,
                        end - uploader->retired);
    uploader->retired = end;
}

static void end_waves(struct expert_uploader *uploader) {
    // The back end has waited only for the waves that it was given.
    struct error stale;
    if (uploader->queued > uploader->delivered)
        finish_copies(uploader, &stale);
    if (uploader->count)
        retire(uploader, uploader->count);
    uploader->retired = uploader->delivered_from = uploader->delivered = uploader->queued = 0;
    uploader->count = uploader->host_count = uploader->host_copied = 0;
    uploader->error.status = STATUS_OK;
}

void expert_uploader_end_request(struct expert_uploader *uploader) {
    end_waves(uploader);
    if (uploader->guess_count)
        expert_slots_finish(&uploader->slots, uploader->guessed_set, uploader->guesses,
                            uploader->guess_count);
    uploader->guess_count = 0;
}

static void start_request(struct expert_uploader *uploader, int set, const int32_t *ids,
                          int count) {
    expert_slots_request(&uploader->slots, set, ids, count);
    memcpy(uploader->requested, ids, sizeof *ids * (size_t)count);
    uploader->set = set;
    uploader->count = count;
}

static void request(void *context, int set, const int32_t *ids, int count, bool in_order) {
    (void)in_order;
    struct expert_uploader *uploader = context;
    expert_uploader_end_request(uploader);
    start_request(uploader, set, ids, count);
    int misses = 0;
    for (int i = 0; i < count; i++)
        if (!expert_slots_at(&uploader->slots, set, ids[i])->filled)
            uploader->host_ids[misses++] = ids[i];
    // Within one wave any order will do, so what is in host memory need not wait for the disk.
    if (misses)
        uploader->host->request(uploader->host->context, set, uploader->host_ids, misses,
                                misses > EXPERT_WAVE);
    queue_wave(uploader);
}

static void locate(void *context, int set, void **slots) {
    struct expert_uploader *uploader = context;
    expert_uploader_end_request(uploader);
    const struct expert *experts = uploader->slots.layers[set].experts;
    for (int id = 0; id < uploader->slots.program->expert_sets[set].count; id++)
        slots[id] = experts[id].slot;
}

// Makes the guesses part of the request. A wrong one may still be on its way, so its slot is free
// only once this request has ended.
static void adopt_guesses(struct expert_uploader *uploader, size_t prefetched,
                          struct expert_placement *places) {
    for (int i = 0, count = uploader->count; i < uploader->guess_count; i++) {
        size_t copied = MIN(prefetched, expert_size(uploader, uploader->set));
        prefetched -= copied;
        uploader->slots.counts.bytes += copied;
        int at = 0;
        while (at < count && uploader->requested[at] != uploader->guesses[i])
            at++;
        if (at < count)
            places[at].copied = copied;
        else
            uploader->requested[uploader->count++] = uploader->guesses[i];
    }
    uploader->guess_count = 0;
}

// Of the misses that the bus has, one with the least prefetched and then the lowest score; or NONE.
static int find_least_wanted(const struct expert_uploader *uploader, int count,
                             const struct expert_placement *places) {
    int found = NONE;
    float least = 0;
    for (int i = 0; i < count; i++) {
        float score = expert_slots_score(
            expert_slots_at(&uploader->slots, uploader->set, uploader->requested[i]));
        if (!places[i].source || places[i].on_cpu)
            continue;
        if (found == NONE || places[i].copied < places[found].copied ||
            (places[i].copied == places[found].copied && score < least))
            found = i, least = score;
    }
    return found;
}

// Moves misses from the bus to the CPU while the two then end sooner. Returns the bus's seconds.
static double divide_misses(const struct expert_uploader *uploader, int count,
                            struct expert_costs costs, struct expert_placement *places) {
    const struct expert_layer *layer = &uploader->slots.layers[uploader->set];
    size_t size = expert_size(uploader, uploader->set), lacking = 0;
    int copies = 0;
    for (int i = 0; i < count; i++) {
        copies += places[i].source != NULL;
        lacking += places[i].source ? size - places[i].copied : 0;
    }
    // While the layer has room, a copy evicts nothing and saves later misses.
    bool by_rates = uploader->cpu_share == CPU_SHARE_BY_RATES;
    int least_copies = by_rates && layer->held < layer->quota;
    for (int taken = 1; uploader->cpu_share != CPU_SHARE_NONE && copies > least_copies; taken++) {
        if (by_rates &&
            taken * costs.cpu_seconds >= (double)lacking / (double)size * costs.copy_seconds)
            break;
        struct expert_placement *moved = &places[find_least_wanted(uploader, count, places)];
        moved->on_cpu = true;
        lacking -= size - moved->copied;
        copies--;
    }
    return (double)lacking / (double)size * costs.copy_seconds;
}

static void place(void *context, int set, const int32_t *ids, int count, struct expert_costs costs,
                  struct expert_placement *places) {
    struct expert_uploader *uploader = context;
    struct expert_slots *slots = &uploader->slots;
    assert(count <= EXPERT_SPARE_SLOTS);
    if (set == uploader->guessed_set)
        end_waves(uploader);
    else
        expert_uploader_end_request(uploader);
    start_request(uploader, set, ids, count);
    for (int i = 0; i < count; i++) {
        bool missed = !expert_slots_at(slots, set, ids[i])->filled;
        places[i] = (struct expert_placement){
            .source = missed ? expert_slots_at(uploader->host_tier, set, ids[i])->slot : NULL};
        uploader->host_tier->counts.hits += missed;
    }
    adopt_guesses(uploader, costs.prefetched, places);
    slots->counts.wait_seconds += divide_misses(uploader, count, costs, places);
    for (int i = 0; i < count; i++) {
        struct expert *expert = expert_slots_at(slots, set, ids[i]);
        if (places[i].source && !places[i].on_cpu) {
            if (!expert->slot)
                expert_slots_assign(slots, set, ids[i]);
            expert->filled = true;
            slots->counts.bytes += expert_size(uploader, set) - places[i].copied;
        }
        // The first free slot is the last to be assigned, so it stays free in this request.
        places[i].slot = expert->slot ? expert->slot : slots->free[0];
    }
}

static bool reserve(void *context, int set, int32_t id, struct expert_placement *placement) {
    struct expert_uploader *uploader = context;
    struct expert_slots *slots = &uploader->slots;
    struct expert *expert = expert_slots_at(slots, set, id);
    // The next request must find a slot for each of its experts, and it has as many as this one.
    if (expert->slot || !slots->free_count ||
        uploader->count + uploader->guess_count >= EXPERT_SPARE_SLOTS)
        return false;
    expert->pending = true;
    expert_slots_assign(slots, set, id);
    uploader->guessed_set = set;
    uploader->guesses[uploader->guess_count++] = id;
    *placement = (struct expert_placement){
        expert->slot, expert_slots_at(uploader->host_tier, set, id)->slot, false, 0};
    return true;
}

void expert_uploader_allow_placing(struct expert_uploader *uploader,
                                   struct expert_slots *host_tier) {
    assert(uploader->host_keeps_all);
    uploader->feed.locate = locate;
    uploader->feed.place = place;
    uploader->feed.reserve = reserve;
    uploader->host_tier = host_tier;
}

static enum status next(void *context, int32_t *ids, void **slots, int *count,
                        struct error *error) {
    struct expert_uploader *uploader = context;
    if (uploader->queued == uploader->delivered && uploader->queued < uploader->count) {
        retire(uploader, uploader->delivered_from);
        queue_wave(uploader);
    }
    if (uploader->error.status != STATUS_OK) {
        *error = uploader->error;
        return error->status;
    }
    // It spins, since a copy takes about as long as a sleep overshoots.
    while (uploader->feed.bus_rate && system_seconds() < uploader->bus_free_at)
        sched_yield();
    uploader->delivered_from = uploader->delivered;
    for (*count = 0; uploader->delivered < uploader->queued; ++*count) {
        ids[*count] = uploader->requested[uploader->delivered++];
        slots[*count] = expert_slots_at(&uploader->slots, uploader->set, ids[*count])->slot;
    }
    return STATUS_OK;
}

enum status expert_uploader_init(struct expert_uploader *uploader, struct backend *backend,
                                 const struct program *program, const struct expert_feed *host,
                                 bool host_keeps_all, struct error *error) {
    *uploader =
        (struct expert_uploader){.feed = {.context = uploader, .request = request, .next = next},
                                 .host = host,
                                 .host_keeps_all = host_keeps_all};
    TRY(expert_slots_init(&uploader->slots, backend, program, TIER_DEVICE, error));
    struct arena *arena = &uploader->slots.arena;
    size_t most = (size_t)uploader->slots.most_experts;
    uploader->requested = arena_alloc(arena, most, sizeof *uploader->requested);
    uploader->host_ids = arena_alloc(arena, most, sizeof *uploader->host_ids);
    uploader->host_slots = arena_alloc(arena, most, sizeof *uploader->host_slots);
    return uploader->requested && uploader->host_ids && uploader->host_slots ? STATUS_OK
                                                                             : FAIL_MEMORY(error);
}

void expert_uploader_free(struct expert_uploader *uploader) {
    expert_uploader_end_request(uploader);
    expert_slots_free(&uploader->slots);
}

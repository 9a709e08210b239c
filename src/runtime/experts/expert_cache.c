#include "runtime/experts/expert_cache.h"

#include "base/numbers.h"
#include "base/system.h"
#include "runtime/experts/expert_reader.h"
#include "runtime/experts/expert_uploader.h"
#include "runtime/experts/read_ahead.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

// When the device is full, one slot in YIELD_SHARE is freed, and none is added for YIELD_SECONDS.
enum { YIELD_SHARE = 16, YIELD_SECONDS = 30 };

struct expert_cache {
    struct expert_feed feed; // of the host's tier
    struct expert_slots slots;
    struct expert_reader *reader;
    struct read_ahead ahead;
    struct expert_uploader uploader; // zeroed where the back end works in host memory
    uint64_t limit;                  // bytes, of the tier that the back end reads
    double yields_until;
    bool cpu_differs; // from the device, in a probe

    // The current request: experts still to deliver, and the wave that the back end is using.
    int set;
    bool in_order;
    int32_t *waiting, *delivered; // experts, ascending
    int waiting_count, delivered_count;
    struct expert_read *reads; // [experts]
};

void expert_counts_add(struct expert_counts *sum, const struct expert_counts *after,
                       const struct expert_counts *before) {
    for (int tier = 0; tier < TIER_COUNT; tier++) {
        const struct tier_counts *to = &after->tiers[tier], *from = &before->tiers[tier];
        sum->tiers[tier].hits += to->hits - from->hits;
        sum->tiers[tier].misses += to->misses - from->misses;
        sum->tiers[tier].bytes += to->bytes - from->bytes;
        sum->tiers[tier].wait_seconds += to->wait_seconds - from->wait_seconds;
    }
}

// Starts reading as many of the missing experts as there are free slots.
static void start_reads(struct expert_cache *cache) {
    struct expert_slots *slots = &cache->slots;
    for (int i = 0; i < cache->waiting_count && slots->free_count; i++) {
        int id = cache->waiting[i];
        if (!expert_slots_at(slots, cache->set, id)->slot)
            expert_reader_start(cache->reader, slots, cache->set, id, &cache->reads[id]);
    }
}

static bool is_read(struct expert_cache *cache, int id, bool wait) {
    const struct expert_read *guessed = read_ahead_find(&cache->ahead, cache->set, id);
    return expert_reader_is_done(cache->reader, guessed ? guessed : &cache->reads[id], wait);
}

static void release_delivered(struct expert_cache *cache) {
    expert_slots_finish(&cache->slots, cache->set, cache->delivered, cache->delivered_count);
    cache->delivered_count = 0;
}

// Ends a request that failed or that the back end gave up on, keeping no slot that is half read.
static enum status abandon(struct expert_cache *cache, struct error *error) {
    enum status status = expert_reader_drain(cache->reader, error);
    read_ahead_end(&cache->ahead);
    expert_slots_finish(&cache->slots, cache->set, cache->waiting, cache->waiting_count);
    cache->waiting_count = 0;
    release_delivered(cache);
    return status;
}

static void stop_reading(struct expert_cache *cache) {
    struct error stale;
    if (cache->reader)
        abandon(cache, &stale);
}

static void request(void *context, int set, const int32_t *ids, int count, bool in_order) {
    struct expert_cache *cache = context;
    assert(cache->slots.count > 0);
    if (cache->waiting_count || cache->delivered_count)
        stop_reading(cache);
    expert_slots_request(&cache->slots, set, ids, count);
    read_ahead_judge(&cache->ahead, set, ids, count);
    for (int i = 0; i < count; i++)
        cache->waiting[i] = ids[i];
    cache->set = set;
    cache->in_order = in_order;
    cache->waiting_count = count;
    start_reads(cache);
}

static void expect(void *context, int set, const int32_t *ids, int count) {
    read_ahead_expect(&((struct expert_cache *)context)->ahead, set, ids, count);
}

// Moves up to one wave of loaded experts from `waiting` to `delivered`.
static void deliver_ready(struct expert_cache *cache) {
    int kept = 0;
    for (int i = 0; i < cache->waiting_count; i++) {
        int id = cache->waiting[i];
        struct expert *expert = expert_slots_at(&cache->slots, cache->set, id);
        bool deliverable = expert->slot && !(cache->in_order && kept);
        if (deliverable && !expert->filled)
            expert->filled = is_read(cache, id, false);
        // Double buffering: the disk fills half of the spare slots while the rest are in use.
        if (deliverable && expert->filled && cache->delivered_count < EXPERT_WAVE)
            cache->delivered[cache->delivered_count++] = id;
        else
            cache->waiting[kept++] = id;
    }
    cache->waiting_count = kept;
}

static enum status next(void *context, int32_t *ids, void **slots, int *count,
                        struct error *error) {
    struct expert_cache *cache = context;
    release_delivered(cache);
    start_reads(cache);
    deliver_ready(cache);
    if (!cache->delivered_count && cache->waiting_count) {
        // Reads start in ascending order, so the first that is waiting has been started.
        assert(expert_slots_at(&cache->slots, cache->set, cache->waiting[0])->slot);
        double start = system_seconds();
        bool done = is_read(cache, cache->waiting[0], true);
        cache->ahead.paused_at = system_seconds();
        cache->slots.counts.wait_seconds += cache->ahead.paused_at - start;
        if (!done)
            return abandon(cache, error);
        deliver_ready(cache);
    }
    for (int i = 0; i < cache->delivered_count; i++) {
        ids[i] = cache->delivered[i];
        slots[i] = expert_slots_at(&cache->slots, cache->set, ids[i])->slot;
    }
    *count = cache->delivered_count;
    return STATUS_OK;
}

// The tier that the back end reads.
static struct expert_slots *top_tier(struct expert_cache *cache) {
    return cache->slots.backend->functions->upload ? &cache->uploader.slots : &cache->slots;
}

static enum status set_slot_count(struct expert_cache *cache, int count, struct error *error) {
    expert_uploader_end_request(&cache->uploader);
    stop_reading(cache);
    return expert_slots_resize(top_tier(cache), count, error);
}

bool expert_cache_yield(struct expert_cache *cache) {
    const struct expert_slots *slots = top_tier(cache);
    if (slots->count <= EXPERT_SPARE_SLOTS)
        return false;
    uint64_t held = expert_slots_bytes(slots->backend, slots->program, slots->count);
    int kept = expert_slots_within(slots->backend, slots->program, held - held / YIELD_SHARE);
    struct error never;
    set_slot_count(cache, MAX(kept, EXPERT_SPARE_SLOTS), &never);
    cache->yields_until = system_seconds() + YIELD_SECONDS;
    return true;
}

static enum status fit_to_limit(struct expert_cache *cache, bool may_grow, struct error *error) {
    const struct expert_slots *slots = top_tier(cache);
    int count = expert_slots_within(slots->backend, slots->program, cache->limit);
    may_grow &= system_seconds() >= cache->yields_until;
    if (count == slots->count || (count > slots->count && !may_grow))
        return STATUS_OK;
    enum status status = set_slot_count(cache, count, error);
    // Another program has taken some of a GPU's memory since the plan was made. Leave it room.
    if (status != STATUS_OK)
        expert_cache_yield(cache);
    return slots->count >= EXPERT_SPARE_SLOTS ? STATUS_OK : status;
}

enum status expert_cache_resize(struct expert_cache *cache, uint64_t bytes, struct error *error) {
    cache->limit = bytes;
    return fit_to_limit(cache, true, error);
}

void expert_cache_shrink(struct expert_cache *cache, uint64_t bytes) {
    struct error never;
    cache->limit -= MIN(bytes, cache->limit);
    fit_to_limit(cache, false, &never);
}

// Preloads the host tier, when it has a slot for every expert.
static enum status read_all(struct expert_cache *cache, struct error *error) {
    const struct program *program = cache->slots.program;
    int32_t *ids = cache->uploader.host_ids;
    for (int set = 0; set < program->expert_set_count; set++) {
        int count = program->expert_sets[set].count;
        for (int id = 0; id < count; id++)
            ids[id] = id;
        request(cache, set, ids, count, false);
        while (count)
            TRY(next(cache, ids, cache->uploader.host_slots, &count, error));
    }
    cache->slots.counts = (struct tier_counts){0};
    return STATUS_OK;
}

static bool have_same_shapes(const struct expert_set *a, const struct expert_set *b) {
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        const struct matrix *x = &a->experts[0][part], *y = &b->experts[0][part];
        if (!encoding_equal(x->encoding, y->encoding) || x->source.rows != y->source.rows ||
            x->source.columns != y->source.columns)
            return false;
    }
    return true;
}

// Lets the CPU compute misses if it gives the device's bits for an expert of each shape.
static enum status probe_cpu(struct expert_cache *cache, struct error *error) {
    struct backend *backend = cache->slots.backend;
    const struct program *program = cache->slots.program;
    const char *setting = getenv("QUERN_CPU_EXPERTS");
    bool takes_all = setting && !strcmp(setting, "all"),
         takes_none = setting && !strcmp(setting, "none");
    if (setting && *setting && !takes_all && !takes_none)
        return FAIL(error, STATUS_ARGUMENT, "QUERN_CPU_EXPERTS takes all or none, not '%.40s'",
                    setting);
    if (takes_none || !backend->functions->probe_cpu)
        return STATUS_OK;
    for (int set = 0; set < program->expert_set_count; set++) {
        const struct expert_set *own = &program->expert_sets[set], *like = program->expert_sets;
        while (!have_same_shapes(like, own))
            like++;
        enum status status =
            like < own ? STATUS_OK
                       : backend->functions->probe_cpu(
                             backend, own, expert_slots_at(&cache->slots, set, 0)->slot, error);
        cache->cpu_differs = status == STATUS_NUMERIC;
        if (status != STATUS_OK)
            return cache->cpu_differs || status == STATUS_UNSUPPORTED ? STATUS_OK : status;
    }
    cache->uploader.cpu_share = takes_all ? CPU_SHARE_ALL : CPU_SHARE_BY_RATES;
    return STATUS_OK;
}

static enum status start(struct expert_cache *cache, struct backend *backend,
                         const struct program *program, struct expert_cache_options options,
                         struct error *error) {
    TRY(expert_slots_init(&cache->slots, backend, program, TIER_HOST, error));
    struct arena *arena = &cache->slots.arena;
    size_t most = (size_t)cache->slots.most_experts;
    cache->waiting = arena_alloc(arena, most, sizeof *cache->waiting);
    cache->delivered = arena_alloc(arena, most, sizeof *cache->delivered);
    cache->reads = arena_alloc(arena, most, sizeof *cache->reads);
    if (!cache->waiting || !cache->delivered || !cache->reads)
        return FAIL_MEMORY(error);
    TRY(expert_reader_open(backend, program, options.uncached, &cache->reader, error));
    cache->ahead = (struct read_ahead){.slots = &cache->slots, .reader = cache->reader};
    // From the page cache a read is work for the cores, so a wrong guess would never be free.
    cache->feed.expect = options.uncached ? expect : NULL;
    if (!backend->functions->upload)
        return STATUS_OK;
    bool keeps_all = options.pinned_slots >= expert_slots_for_all(program);
    TRY(expert_uploader_init(&cache->uploader, backend, program, &cache->feed, keeps_all, error));
    cache->uploader.feed.bus_rate = options.bus_rate;
    enum status status = expert_slots_resize(&cache->slots, options.pinned_slots, error);
    if (status != STATUS_OK)
        error_prefix(error, "cannot pin %d MiB of memory for experts (lower `memory`)",
                     (int)(expert_slots_bytes(backend, program, options.pinned_slots) >> 20));
    if (status != STATUS_OK || !keeps_all)
        return status;
    TRY(read_all(cache, error));
    expert_uploader_allow_placing(&cache->uploader, &cache->slots);
    return probe_cpu(cache, error);
}

enum status expert_cache_open(struct backend *backend, const struct program *program,
                              struct expert_cache_options options, struct expert_cache **opened,
                              struct error *error) {
    struct expert_cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return FAIL_MEMORY(error);
    cache->feed = (struct expert_feed){.context = cache, .request = request, .next = next};
    enum status status = start(cache, backend, program, options, error);
    if (status == STATUS_OK)
        *opened = cache;
    else
        expert_cache_close(cache);
    return status;
}

void expert_cache_close(struct expert_cache *cache) {
    if (!cache)
        return;
    expert_uploader_free(&cache->uploader);
    stop_reading(cache);
    expert_reader_close(cache->reader);
    expert_slots_free(&cache->slots);
    free(cache);
}

const struct expert_feed *expert_cache_feed(const struct expert_cache *cache) {
    return cache->slots.backend->functions->upload ? &cache->uploader.feed : &cache->feed;
}

bool expert_cache_reads_files(const struct expert_cache *cache) {
    return !cache->uploader.host_keeps_all;
}

bool expert_cache_cpu_differs(const struct expert_cache *cache) {
    return cache->cpu_differs;
}

struct expert_counts expert_cache_counts(const struct expert_cache *cache) {
    return (struct expert_counts){
        {[TIER_HOST] = cache->slots.counts, [TIER_DEVICE] = cache->uploader.slots.counts}};
}

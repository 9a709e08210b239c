// Decodes with a recorded routing in place of the model's own, which in a stand-in is nearly
// random. Usage: bench_forced_routing MODEL TRACE DEVICE GPU_MIB [MEMORY_MIB [ROUTING]]
// ROUTING is own, trace, random or trace-random. It runs only that one, and prints JSON.
//
// The engine is the ordinary one. Only its feed is wrapped, to ask for the trace's experts and hand
// them over under the ids that the router chose, so the same bytes move and the same kernels run.
// A trace has lines "phase,step,layer,ids"; its "prefill" steps warm the cache and are not timed.
// Where it names fewer experts than the model uses, the rest are made up in two ways: from the
// trace half its length away, which keeps real habits; and at random, which gives a lower bound.
//
// A trace has no router's inputs, so the guesses for reading ahead are made up too. As many are
// right as have been reported for Gemma 4 26B-A4B, and the others are from elsewhere in the trace.
#include "base/numbers.h"
#include "base/system.h"
#include "engine/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEP_LIMIT = 1024, LAYER_LIMIT = 128, USED_LIMIT = 16, RIGHT_PERCENT = 71 };

struct trace {
    struct choice_list {
        int count;
        int32_t ids[USED_LIMIT];
    } choices[STEP_LIMIT][LAYER_LIMIT];
    int steps, warm_steps, layers;
};

enum fill { FILL_NONE, FILL_ALL_AT_RANDOM, FILL_FROM_TRACE, FILL_AT_RANDOM };

struct forcing {
    struct expert_feed inner;
    const quern_engine *engine;
    const struct trace *trace;
    enum fill fill;
    uint64_t random;
    int step;
    int32_t routed[USED_LIMIT];
    struct choice_list forced;
    struct mark {
        double seconds;
        struct expert_counts counts;
    } first, last;
};

static int index_of(const struct choice_list *list, int32_t id) {
    int at = 0;
    while (at < list->count && list->ids[at] != id)
        at++;
    return at;
}

// Keeps the list ascending and without repeats.
static void add(struct choice_list *list, int32_t id) {
    if (index_of(list, id) < list->count)
        return;
    int at = list->count++;
    for (; at > 0 && list->ids[at - 1] > id; at--)
        list->ids[at] = list->ids[at - 1];
    list->ids[at] = id;
}

static struct choice_list choose(const struct forcing *forcing, int step, int set, int count) {
    const struct trace *trace = forcing->trace;
    const struct choice_list *here = &trace->choices[step % trace->steps][set];
    const struct choice_list *away = &trace->choices[(step + trace->steps / 2) % trace->steps][set];
    struct choice_list chosen = {0};
    for (int i = 0; forcing->fill != FILL_ALL_AT_RANDOM && i < MIN(here->count, count); i++)
        add(&chosen, here->ids[i]);
    for (int i = away->count; forcing->fill == FILL_FROM_TRACE && i > 0 && chosen.count < count;)
        add(&chosen, away->ids[--i]);
    uint64_t experts = (uint64_t)forcing->engine->program.expert_sets[set].count;
    uint64_t random = mix64((uint64_t)step * LAYER_LIMIT + (uint64_t)set);
    while (chosen.count < count)
        add(&chosen, (int32_t)(random_next(&random) % experts));
    return chosen;
}

// Chooses the experts that take the places of `ids`.
static void force(struct forcing *forcing, int set, const int32_t *ids, int count) {
    const struct trace *trace = forcing->trace;
    forcing->step += set == 0;
    if (set == 0 && (forcing->step == trace->warm_steps || forcing->step == trace->steps))
        *(forcing->step == trace->steps ? &forcing->last : &forcing->first) =
            (struct mark){system_seconds(), expert_offload_counts(&forcing->engine->experts)};
    forcing->forced = choose(forcing, forcing->step, set, count);
    if (forcing->fill == FILL_NONE)
        memcpy(forcing->forced.ids, ids, sizeof *ids * (size_t)count);
    memcpy(forcing->routed, ids, sizeof *ids * (size_t)count);
}

static void request(void *context, int set, const int32_t *ids, int count, bool in_order) {
    struct forcing *forcing = context;
    force(forcing, set, ids, count);
    forcing->inner.request(forcing->inner.context, set, forcing->forced.ids, count, in_order);
}

static int32_t make_guess(struct forcing *forcing, int set, int count) {
    struct choice_list coming = choose(forcing, forcing->step, set, count);
    int at = (int)(random_next(&forcing->random) % (uint64_t)count);
    if (random_next(&forcing->random) % 100 < RIGHT_PERCENT)
        return coming.ids[at];
    int32_t id = choose(forcing, forcing->step + forcing->trace->steps / 4, set, count).ids[at];
    uint64_t experts = (uint64_t)forcing->engine->program.expert_sets[set].count;
    while (experts > (uint64_t)count && index_of(&coming, id) < count)
        id = (int32_t)(random_next(&forcing->random) % experts);
    return id;
}

static void expect(void *context, int set, const int32_t *ids, int count) {
    struct forcing *forcing = context;
    int32_t guesses[USED_LIMIT];
    for (int i = 0; i < count; i++)
        guesses[i] = forcing->fill == FILL_NONE ? ids[i] : make_guess(forcing, set, count);
    forcing->inner.expect(forcing->inner.context, set, guesses, count);
}

// The GPU would look up the router's choices, so it is made to ask the host about every route.
static void locate(void *context, int set, void **slots) {
    struct forcing *forcing = context;
    forcing->inner.locate(forcing->inner.context, set, slots);
    if (forcing->fill != FILL_NONE)
        memset(slots, 0, sizeof *slots * (size_t)forcing->engine->program.expert_sets[set].count);
}

static void place(void *context, int set, const int32_t *ids, int count, struct expert_costs costs,
                  struct expert_placement *places) {
    struct forcing *forcing = context;
    force(forcing, set, ids, count);
    forcing->inner.place(forcing->inner.context, set, forcing->forced.ids, count, costs, places);
}

static bool reserve(void *context, int set, int32_t id, struct expert_placement *placement) {
    struct forcing *forcing = context;
    if (forcing->fill != FILL_NONE)
        id = make_guess(forcing, set, forcing->forced.count);
    return forcing->inner.reserve(forcing->inner.context, set, id, placement);
}

static enum status next(void *context, int32_t *ids, void **slots, int *count,
                        struct error *error) {
    struct forcing *forcing = context;
    TRY(forcing->inner.next(forcing->inner.context, ids, slots, count, error));
    for (int i = 0; i < *count; i++)
        ids[i] = forcing->routed[index_of(&forcing->forced, ids[i])];
    return STATUS_OK;
}

static bool read_line(char *line, const struct program *program, struct trace *trace) {
    char phase[16];
    int layer, at = 0;
    if (sscanf(line, "%15[a-z],%*d,%d,%n", phase, &layer, &at) != 2 || !at)
        return !strncmp(line, "phase,", 6) || !line[strspn(line, "\r\n")];
    trace->steps += layer == 0;
    trace->warm_steps += layer == 0 && !strcmp(phase, "prefill");
    trace->layers = MAX(trace->layers, layer + 1);
    if (!trace->steps || trace->steps > STEP_LIMIT || layer < 0 ||
        layer >= MIN(program->expert_set_count, LAYER_LIMIT))
        return false;
    struct choice_list *list = &trace->choices[trace->steps - 1][layer];
    for (char *word = strtok(line + at, " \r\n"); word; word = strtok(NULL, " \r\n")) {
        long id = strtol(word, &word, 10);
        if (*word || id < 0 || id >= program->expert_sets[layer].count || list->count == USED_LIMIT)
            return false;
        list->ids[list->count++] = (int32_t)id;
    }
    return list->count;
}

static enum status read_trace(const char *path, const struct program *program, struct trace *trace,
                              struct error *error) {
    FILE *file = fopen(path, "r");
    if (!file)
        return FAIL(error, STATUS_IO, "cannot open %s", path);
    char line[256];
    int number = 0;
    bool good = true;
    for (; good && fgets(line, sizeof line, file); number++)
        good = read_line(line, program, trace);
    fclose(file);
    if (!good)
        return FAIL(error, STATUS_FORMAT, "line %d of %s does not suit this model", number, path);
    if (trace->steps == trace->warm_steps || trace->layers != program->expert_set_count)
        return FAIL(error, STATUS_FORMAT, "%s has no decode steps of %d layers", path,
                    program->expert_set_count);
    return STATUS_OK;
}

// The prompt is one token, so that every step has one row.
static enum status decode(quern_engine *engine, int steps, struct error *error) {
    quern_error *result = (quern_error *)error;
    quern_request asked;
    quern_request_init(engine, &asked, sizeof asked);
    asked.tokens = (int32_t[]){1};
    asked.token_count = 1;
    asked.max_tokens = steps;
    asked.ignore_end = asked.no_draft = asked.no_reuse = 1;
    quern_session *session;
    TRY((enum status)quern_session_open(engine, NULL, &session, result));
    quern_status status = quern_session_start(session, &asked, result);
    for (const quern_event *event = NULL;
         status == QUERN_OK && (!event || event->kind != QUERN_EVENT_DONE);)
        status = quern_session_next(session, -1, &event, result);
    quern_session_close(session);
    return (enum status)status;
}

static double expert_bytes(const struct program *program) {
    double bytes = 0;
    for (int set = 0; set < program->expert_set_count; set++)
        for (int part = 0; part < EXPERT_PART_COUNT; part++) {
            const struct tensor *source = &program->expert_sets[set].experts[0][part].source;
            bytes += (double)tensor_bytes(source, source->rows);
        }
    return bytes / program->expert_set_count;
}

// `name` is NULL for JSON, which has the host's tier. Its bytes read include wrong guesses.
static void report(const char *name, const struct forcing *forcing) {
    static const char *const tiers[] = {[TIER_HOST] = "memory", [TIER_DEVICE] = "GPU"};
    struct expert_counts counts = {0};
    expert_counts_add(&counts, &forcing->last.counts, &forcing->first.counts);
    double seconds = forcing->last.seconds - forcing->first.seconds;
    double tokens = forcing->trace->steps - forcing->trace->warm_steps;
    const struct tier_counts *host = &counts.tiers[TIER_HOST];
    if (!name) {
        printf("{\"decode_tps\": %g, \"hit_rate\": %g, \"missed_bytes\": %g, \"read_bytes\": %g, "
               "\"wait_share\": %g}\n",
               tokens / seconds, (double)host->hits / (double)MAX(host->hits + host->misses, 1),
               (double)host->misses * expert_bytes(&forcing->engine->program) / tokens,
               (double)host->bytes / tokens, host->wait_seconds / seconds);
        return;
    }
    printf("%-28s%7.2f tokens/s", name, tokens / seconds);
    for (int tier = TIER_COUNT; tier-- > 0;) {
        const struct tier_counts *here = &counts.tiers[tier];
        if (here->hits + here->misses)
            printf("; %s: %.1f%% hits, %.0f MB a token, %.0f%% waiting", tiers[tier],
                   100 * (double)here->hits / (double)(here->hits + here->misses),
                   (double)here->bytes / tokens / 1e6, 100 * here->wait_seconds / seconds);
    }
    printf("\n");
}

static enum status measure(quern_engine *engine, const char *path, const char *only,
                           struct error *error) {
    // The random run also wipes out what the cache has learnt of the trace.
    static const struct {
        enum fill fill;
        const char *option, *name;
    } runs[] = {{FILL_FROM_TRACE, "trace", "trace, filled from itself"},
                {FILL_ALL_AT_RANDOM, "random", "uniformly random"},
                {FILL_AT_RANDOM, "trace-random", "trace, filled at random"},
                {FILL_NONE, "own", "the model's own"}};
    static struct trace trace;
    static struct forcing forcing;
    if (!engine->experts.count)
        return FAIL(error, STATUS_ARGUMENT, "the model is resident; give it less memory");
    if (engine->split.stage_count)
        return FAIL(error, STATUS_ARGUMENT,
                    "the model is split; give it one device that holds its core");
    for (const struct op *op = engine->program.ops;
         op < engine->program.ops + engine->program.op_count; op++)
        if (op->kind == OP_ROUTE && op->route.used > USED_LIMIT)
            return FAIL(error, STATUS_UNSUPPORTED, "it uses over %d experts a layer", USED_LIMIT);
    TRY(read_trace(path, &engine->program, &trace, error));
    const quern_engine_info *info = quern_engine_describe(engine);
    if (info->context <= trace.steps + 1)
        return FAIL(error, STATUS_CONTEXT, "the trace is longer than the context");
    if (!only)
        printf("%s; of %d experts, %d fit the GPU and %d in memory; %d steps are timed\n",
               info->device_name, info->experts, info->gpu_expert_slots, info->expert_slots,
               trace.steps - trace.warm_steps);
    struct expert_feed *feed =
        (struct expert_feed *)expert_cache_feed(engine->experts.devices->cache);
    forcing = (struct forcing){.inner = *feed, .engine = engine, .trace = &trace};
    *feed = (struct expert_feed){&forcing, request,
                                 next,     feed->expect ? expect : NULL,
                                 locate,   feed->place ? place : NULL,
                                 reserve,  feed->bus_rate};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        if (only && strcmp(only, runs[i].option) != 0)
            continue;
        forcing.fill = runs[i].fill;
        forcing.step = -1;
        TRY(decode(engine, trace.steps + 1, error));
        report(only ? NULL : runs[i].name, &forcing);
    }
    return forcing.step ? STATUS_OK
                        : FAIL(error, STATUS_ARGUMENT, "there is no routing '%s'", only);
}

int main(int count, char **arguments) {
    if (count < 5 || count > 7) {
        fprintf(stderr, "usage: %s MODEL TRACE DEVICE GPU_MIB [MEMORY_MIB [ROUTING]]\n",
                arguments[0]);
        return 2;
    }
    quern_engine_options options = {sizeof options, .device = arguments[3],
                                    .gpu_memory = strtoull(arguments[4], NULL, 10) << 20,
                                    .memory =
                                        count > 5 ? strtoull(arguments[5], NULL, 10) << 20 : 0};
    quern_engine *engine;
    struct error error;
    bool done = engine_open(arguments[1], &options, NULL, &engine, &error) == STATUS_OK &&
                measure(engine, arguments[2], count > 6 ? arguments[6] : NULL, &error) == STATUS_OK;
    if (!done)
        fprintf(stderr, "%s\n", error.message);
    quern_engine_close(engine);
    return !done;
}

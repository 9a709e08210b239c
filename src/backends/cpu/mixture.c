#include "backends/cpu/mixture.h"

#include "backends/cpu/products.h"
#include "backends/cpu/select.h"
#include "base/numbers.h"
#include "program/early_route.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum { SMALLEST_CAPACITY = 128 };

// A pair is a row and one of its experts. Pairs are numbered by expert, then by row.
struct mixture {
    float *scores;             // [rows][experts]
    struct candidate *choices; // [threads][experts]
    float *merits;             // [threads][2][experts]: of experts, and of their groups
    int32_t *first_pairs;      // [experts + 1]
    int32_t *pair_rows;        // [pairs]
    int32_t *row_pairs;        // [rows][used]
    int32_t *needed;           // [experts]: those with pairs, ascending
    int needed_count;
    int32_t *wave; // [experts]: the experts being run, whose weights are in `slots`
    void **slots;
    float *hidden, *results; // [capacity][their width]
};

int mixture_capacity(const struct plan *plan) {
    int rows = plan->limits.rows[ROWS_ALL];
    return plan->program->expert_set_count ? MAX(rows, SMALLEST_CAPACITY) : rows;
}

struct mixture *mixture_lay_out(const struct plan *plan, struct bump *bump) {
    const struct program *program = plan->program;
    size_t experts = 0, hidden = 0, width = 0, rows = (size_t)plan->limits.rows[ROWS_ALL];
    int most_used = 0;
    struct mixture *mixture = bump_take(bump, 1, sizeof *mixture), layout = {0};
    for (const struct op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind != OP_ROUTE)
            continue;
        const struct expert_set *set = &program->expert_sets[op->route.set];
        most_used = MAX(most_used, op->route.used);
        experts = MAX(experts, (size_t)set->count);
        hidden = MAX(hidden, (size_t)set->experts[0][EXPERT_DOWN].source.columns);
        width = MAX(width, (size_t)set->experts[0][EXPERT_DOWN].source.rows);
        width = MAX(width, (size_t)program->values[op->in].width);
    }
    layout.scores = bump_take(bump, rows * experts, sizeof(float));
    layout.choices = bump_take(bump, (size_t)plan->threads * experts, sizeof *layout.choices);
    layout.merits = bump_take(bump, (size_t)plan->threads * 2 * experts, sizeof(float));
    layout.first_pairs = bump_take(bump, experts + 1, sizeof(int32_t));
    layout.pair_rows = bump_take(bump, rows * most_used, sizeof(int32_t));
    layout.row_pairs = bump_take(bump, rows * most_used, sizeof(int32_t));
    layout.needed = bump_take(bump, experts, sizeof(int32_t));
    layout.wave = bump_take(bump, experts, sizeof(int32_t));
    layout.slots = bump_take(bump, experts, sizeof(void *));
    layout.hidden = bump_take(bump, mixture_capacity(plan) * hidden, sizeof(float));
    layout.results = bump_take(bump, mixture_capacity(plan) * width, sizeof(float));
    if (mixture)
        *mixture = layout;
    return mixture;
}

// Takes all merit from the experts outside the best groups.
static void drop_groups(const struct plan *plan, const struct op_route *route, float *merits,
                        int experts, struct candidate *best) {
    int size = experts / route->groups;
    float *sums = merits + experts;
    for (int group = 0; group < route->groups; group++) {
        select_largest(plan->kernels, merits + group * size, size, 2, best);
        sums[group] = best[0].logit + best[1].logit;
    }
    select_largest(plan->kernels, sums, route->groups, route->groups, best);
    for (int i = route->groups_used; i < route->groups; i++)
        for (int k = 0; k < size; k++)
            merits[best[i].token * size + k] = -INFINITY;
}

// The experts that a row uses, the best first. A sigmoid router's scores are replaced.
static struct candidate *rank_experts(const struct plan *plan, const struct op_route *route,
                                      float *scores, int thread) {
    int experts = plan->packings[route->matrix].rows;
    bool sigmoid = route->scoring == SCORING_SIGMOID;
    float *merits = plan->mixture->merits + (size_t)thread * 2 * experts;
    const float *choice_bias = plan_constant(plan, route->choice_bias);
    struct candidate *best = plan->mixture->choices + thread * experts;
    for (int e = 0; sigmoid && e < experts; e++)
        scores[e] = 1 / (1 + expf(-scores[e]));
    for (int e = 0; e < experts; e++)
        merits[e] = choice_bias ? scores[e] + choice_bias[e] : scores[e];
    if (route->groups)
        drop_groups(plan, route, merits, experts, best);
    select_largest(plan->kernels, merits, experts, route->used, best);
    return best;
}

static void choose_row(const struct plan *plan, const void *context, int row, int thread) {
    const struct op *op = context;
    const struct op_route *route = &op->route;
    int experts = plan->packings[route->matrix].rows, used = route->used;
    bool sigmoid = route->scoring == SCORING_SIGMOID;
    float *scores = plan->mixture->scores + (size_t)row * experts;
    const float *scales = plan_constant(plan, route->expert_scales);
    struct candidate *best = rank_experts(plan, route, scores, thread);
    float total = !sigmoid ? 0 : route->normalise ? 1e-20f : 1, peak = best[0].logit;
    for (int i = 0; i < used; i++) {
        float score = scores[best[i].token];
        best[i].logit = sigmoid ? score : expf(score - peak);
        total += route->normalise ? best[i].logit : 0;
    }
    for (int e = 0; !sigmoid && !route->normalise && e < experts; e++)
        total += expf(scores[e] - peak);
    float *out = plan_row(plan, op->out, row);
    for (int i = 0; i < used; i++) {
        int id = best[i].token, rank = 0;
        for (int k = 0; k < used; k++)
            rank += best[k].token < id;
        out[rank] = (float)id;
        out[used + rank] = best[i].logit / total * (scales ? scales[id] : 1);
    }
}

// Groups the pairs by expert, with a counting sort. Returns how many pairs there are.
static int number_pairs(const struct plan *plan, int route, int rows, int experts) {
    struct mixture *mixture = plan->mixture;
    int used = plan_width(plan, route) / 2;
    int32_t *first = mixture->first_pairs;
    memset(first, 0, (experts + 1) * sizeof *first);
    for (int row = 0; row < rows; row++)
        for (int k = 0; k < used; k++)
            mixture->row_pairs[row * used + k] = first[(int)plan_row(plan, route, row)[k] + 1]++;
    mixture->needed_count = 0;
    for (int expert = 0; expert < experts; expert++) {
        if (first[expert + 1])
            mixture->needed[mixture->needed_count++] = expert;
        first[expert + 1] += first[expert];
    }
    for (int row = 0; row < rows; row++) {
        for (int k = 0; k < used; k++) {
            int32_t *pair = &mixture->row_pairs[row * used + k];
            *pair += first[(int)plan_row(plan, route, row)[k]];
            mixture->pair_rows[*pair] = row;
        }
    }
    return rows * used;
}

static void score_experts(const struct plan *plan, const struct op_route *route, const float *in,
                          int rows) {
    struct product product = {.matrix = products_matrix(plan, route->matrix),
                              .bias = plan_constant(plan, route->bias),
                              .out = plan->mixture->scores};
    products_queue(plan, (struct product_input){in, NULL, rows, .unrounded = true}, &product, 1);
    products_run(plan);
}

// Runs the next layer's router on this layer's row, so that the feed can read ahead.
static void guess_next_route(const struct plan *plan, const struct op *op) {
    struct mixture *mixture = plan->mixture;
    struct early_route early;
    if (!early_route_find(plan->program, op, &early) || !plan->batch->rows[early.route->set])
        return;
    const float *in = plan_row(plan, early.in, 0);
    if (early.norm)
        plan->kernels->rms_norm(in, early.norm->span, early.norm->epsilon,
                                plan_constant(plan, early.norm->weight), NULL, early.norm->scale,
                                mixture->results);
    const struct op_route *route = &early.route->route;
    score_experts(plan, route, early.norm ? mixture->results : in, 1);
    const struct candidate *best = rank_experts(plan, route, mixture->scores, 0);
    for (int i = 0; i < route->used; i++)
        mixture->wave[i] = best[i].token;
    const struct expert_feed *feed = plan->bindings.feed;
    feed->expect(feed->context, route->set, mixture->wave, route->used);
}

void mixture_route(const struct plan *plan, const struct op *op) {
    struct mixture *mixture = plan->mixture;
    int rows = plan->batch->rows[op->set], experts = plan->packings[op->route.matrix].rows;
    score_experts(plan, &op->route, plan_row(plan, op->in, 0), rows);
    plan_each(plan, rows, (size_t)experts * 16, choose_row, op);
    const struct expert_feed *feed = plan->bindings.feed;
    if (!feed)
        return;
    // Each row sums its experts in ascending id, so that its bits are repeatable. If the results do
    // not all fit they are summed as they arrive, so the experts must arrive in that order.
    bool in_order = number_pairs(plan, op->out, rows, experts) > mixture_capacity(plan);
    feed->request(feed->context, op->route.set, mixture->needed, mixture->needed_count, in_order);
    if (feed->expect && plan->batch->rows[ROWS_ALL] == 1)
        guess_next_route(plan, op);
}

// One OP_EXPERTS under way. Pairs before `base` are summed; `results` holds those from it to `end`.
struct mixing {
    const struct op *op;
    struct packing packings[EXPERT_PART_COUNT];
    size_t offsets[EXPERT_PART_COUNT];
    int base, end;
};

static void sum_row(const struct plan *plan, const void *context, int row, int thread) {
    (void)thread;
    const struct mixing *mixing = context;
    const struct op *op = mixing->op;
    int used = plan_width(plan, op->experts.route) / 2, width = plan_width(plan, op->out);
    const float *weights = plan_row(plan, op->experts.route, row) + used;
    float *out = plan_row(plan, op->out, row);
    for (int k = 0; k < used; k++) {
        int pair = plan->mixture->row_pairs[row * used + k];
        if (pair < mixing->base || pair >= mixing->end)
            continue;
        if (k == 0 && op->experts.addend == NONE)
            memset(out, 0, width * sizeof *out);
        else if (k == 0)
            memcpy(out, plan_row(plan, op->experts.addend, row), width * sizeof *out);
        const float *result = plan->mixture->results + (size_t)(pair - mixing->base) * width;
        plan->kernels->blend(out, 1, result, weights[k], width);
    }
}

static void sum_results(const struct plan *plan, struct mixing *mixing) {
    int rows = plan->batch->rows[mixing->op->set];
    size_t elements = (size_t)(mixing->end - mixing->base) * plan_width(plan, mixing->op->out);
    plan_each(plan, rows, elements / rows, sum_row, mixing);
    mixing->base = mixing->end;
}

static struct packed part_of(const struct mixing *mixing, const void *slot, enum expert_part part) {
    return (struct packed){&mixing->packings[part], (const uint8_t *)slot + mixing->offsets[part]};
}

static const float *bias_of(const struct plan *plan, int biases, int expert, int width) {
    return biases == NONE ? NULL : plan_constant(plan, biases) + (size_t)expert * width;
}

// Queues the gate and up product of the wave's expert `index`, or else its down product.
static void queue_expert(const struct plan *plan, const struct mixing *mixing, int index,
                         bool down) {
    const struct mixture *mixture = plan->mixture;
    const struct op_experts *experts = &mixing->op->experts;
    int expert = mixture->wave[index];
    const int32_t *pairs = &mixture->first_pairs[expert];
    const struct packing *shape = &mixing->packings[EXPERT_DOWN];
    size_t held = (size_t)(pairs[0] - mixing->base);
    float *hidden = mixture->hidden + held * shape->columns;
    struct product_input input = {.rows = hidden, .count = pairs[1] - pairs[0]};
    struct product product = {.matrix = part_of(mixing, mixture->slots[index], EXPERT_DOWN),
                              .bias = bias_of(plan, experts->down_bias, expert, shape->rows),
                              .out = mixture->results + held * shape->rows};
    if (!down) {
        input.rows = plan_row(plan, mixing->op->in, 0);
        input.order = mixture->pair_rows + pairs[0];
        product =
            (struct product){.matrix = part_of(mixing, mixture->slots[index], EXPERT_GATE),
                             .up = part_of(mixing, mixture->slots[index], EXPERT_UP),
                             .activation = experts->activation,
                             .bias = bias_of(plan, experts->gate_bias, expert, shape->columns),
                             .up_bias = bias_of(plan, experts->up_bias, expert, shape->columns),
                             .out = hidden};
        if (!product.up.packing->rows)
            product.up.packing = NULL;
    }
    products_queue(plan, input, &product, 1);
}

// Runs the experts of a wave, as many at a time as `results` holds.
static void run_wave(const struct plan *plan, struct mixing *mixing, int count) {
    const struct mixture *mixture = plan->mixture;
    for (int first = 0, end = 0; first < count; first = end) {
        for (; end < count; end++) {
            int end_pair = mixture->first_pairs[mixture->wave[end] + 1];
            if (end_pair - mixing->base > mixture_capacity(plan))
                break;
            mixing->end = MAX(mixing->end, end_pair);
        }
        assert(end > first || mixing->end > mixing->base); // or else there is no progress
        for (int down = 0; down < 2; down++) {
            for (int i = first; i < end; i++)
                queue_expert(plan, mixing, i, down);
            products_run(plan);
        }
        if (end < count)
            sum_results(plan, mixing);
    }
}

enum status mixture_run_experts(const struct plan *plan, const struct op *op, struct error *error) {
    struct mixture *mixture = plan->mixture;
    const struct expert_set *set = &plan->program->expert_sets[op->experts.set];
    struct mixing mixing = {.op = op};
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        mixing.packings[part] = products_packing(&set->experts[0][part]);
        mixing.offsets[part] = backend_expert_offset(&plan->cpu->backend, set, part);
    }
    number_pairs(plan, op->experts.route, plan->batch->rows[op->set], set->count);
    const struct expert_feed *feed = plan->bindings.feed;
    if (feed) {
        for (int count = 1; count;) {
            TRY(feed->next(feed->context, mixture->wave, mixture->slots, &count, error));
            run_wave(plan, &mixing, count);
        }
    } else {
        for (int i = 0; i < mixture->needed_count; i++) {
            mixture->wave[i] = mixture->needed[i];
            mixture->slots[i] = plan->bindings.expert_slots[op->experts.set][mixture->needed[i]];
        }
        run_wave(plan, &mixing, mixture->needed_count);
    }
    sum_results(plan, &mixing);
    return STATUS_OK;
}

#include "runtime/sample/sampler.h"

#include "base/numbers.h"
#include "runtime/sample/logits.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct adjustment {
    int32_t token;
    int32_t in_reply;  // times that it occurs in the reply
    int32_t banned_at; // the position at which a ban rules it out, or 0
    int32_t seen;      // times that it occurs in the prompt and the reply
    float bias;
};

static enum status check_range(const char *name, float value, float low, float high,
                               struct error *error) {
    if (value >= low && value <= high)
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT, "%s is %g, but must be from %g to %g", name, value, low,
                high);
}

static enum status check_settings(const struct sampling *sampling, struct error *error) {
    TRY(check_range("temperature", sampling->temperature, 0, 100, error));
    TRY(check_range("top_k", (float)sampling->top_k, 0, INFINITY, error));
    TRY(check_range("top_p", sampling->top_p, 0, 1, error));
    TRY(check_range("min_p", sampling->min_p, 0, 1, error));
    TRY(check_range("repetition_penalty", sampling->repetition_penalty, 0.01f, 100, error));
    TRY(check_range("presence_penalty", sampling->presence_penalty, -100, 100, error));
    TRY(check_range("frequency_penalty", sampling->frequency_penalty, -100, 100, error));
    return check_range("top_logprobs", (float)sampling->top_logprobs, 0, TOP_LOGPROB_LIMIT, error);
}

static enum status allow_adjustments(struct sampler *sampler, struct error *error) {
    if (!sampler->adjustments)
        sampler->adjustments = malloc((size_t)sampler->vocabulary * sizeof *sampler->adjustments);
    if (!sampler->adjustment_of)
        sampler->adjustment_of = calloc((size_t)sampler->vocabulary, sizeof(int32_t));
    return sampler->adjustments && sampler->adjustment_of ? STATUS_OK : FAIL_MEMORY(error);
}

static bool counts_replies(const struct sampling *sampling) {
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0;
}

enum status sampler_init(struct sampler *sampler, const struct sampling *sampling, int vocabulary,
                         float cap, struct error *error) {
    *sampler = (struct sampler){*sampling, vocabulary, cap,
                                .raises = sampling->repetition_penalty < 1 ||
                                          sampling->presence_penalty < 0 ||
                                          sampling->frequency_penalty < 0};
    TRY(check_settings(sampling, error));
    if (sampling->temperature == 0)
        sampler->sampling.top_k = 1;
    else if (sampling->top_k == 0 || sampling->top_k > vocabulary)
        sampler->sampling.top_k = vocabulary;
    bool penalises = sampling->repetition_penalty != 1 || counts_replies(sampling);
    return penalises ? allow_adjustments(sampler, error) : STATUS_OK;
}

void sampler_free(struct sampler *sampler) {
    free(sampler->adjustments);
    free(sampler->adjustment_of);
    buffer_free(&sampler->bans);
}

static struct adjustment *adjustment_for(struct sampler *sampler, int32_t token) {
    assert(token >= 0 && token < sampler->vocabulary);
    if (!sampler->adjustment_of[token]) {
        sampler->adjustments[sampler->adjustment_count] = (struct adjustment){.token = token};
        sampler->adjustment_of[token] = ++sampler->adjustment_count;
    }
    return &sampler->adjustments[sampler->adjustment_of[token] - 1];
}

enum status sampler_add_bias(struct sampler *sampler, int32_t token, float bias,
                             struct error *error) {
    if (token < 0 || token >= sampler->vocabulary)
        return FAIL(error, STATUS_ARGUMENT, "logit_bias names token %d, but the model has %d",
                    token, sampler->vocabulary);
    TRY(check_range("a logit bias", bias, -INFINITY, 1e6f, error));
    TRY(allow_adjustments(sampler, error));
    adjustment_for(sampler, token)->bias += bias;
    sampler->raises |= bias > 0;
    return STATUS_OK;
}

enum status sampler_add_ban(struct sampler *sampler, const int32_t *tokens, int32_t count,
                            struct error *error) {
    // Tokens that the model lacks are never generated anyway.
    if (!count || tokens[count - 1] >= sampler->vocabulary)
        return STATUS_OK;
    TRY(allow_adjustments(sampler, error));
    buffer_append(&sampler->bans, &count, sizeof count);
    buffer_append(&sampler->bans, tokens, (size_t)count * sizeof *tokens);
    return buffer_check(&sampler->bans, error);
}

void sampler_update_bans(struct sampler *sampler, const int32_t *tokens, int length) {
    const int32_t *bans = (const int32_t *)sampler->bans.data;
    for (size_t at = 0; at < sampler->bans.length / sizeof *bans; at += 1 + (size_t)bans[at]) {
        const int32_t *ban = bans + at + 1;
        int lead = bans[at] - 1;
        if (lead <= length && !memcmp(ban, tokens + length - lead, (size_t)lead * sizeof *ban))
            adjustment_for(sampler, ban[lead])->banned_at = length;
    }
}

static void count_token(struct sampler *sampler, int32_t token, bool in_reply, int times) {
    if (sampler->sampling.repetition_penalty == 1 &&
        !(in_reply && counts_replies(&sampler->sampling)))
        return;
    struct adjustment *adjustment = adjustment_for(sampler, token);
    adjustment->seen += times;
    adjustment->in_reply += in_reply ? times : 0;
}

void sampler_note(struct sampler *sampler, int32_t token, bool in_reply) {
    count_token(sampler, token, in_reply, 1);
}

void sampler_forget(struct sampler *sampler, int32_t token, bool in_reply) {
    count_token(sampler, token, in_reply, -1);
}

static bool candidates_may_suffice(const struct sampler *sampler) {
    return !sampler->raises && sampler->sampling.top_k <= CANDIDATE_LIMIT;
}

static bool lacks_top_k(const struct sampler *sampler) {
    return sampler->sampling.top_k == sampler->vocabulary && sampler->vocabulary > CANDIDATE_LIMIT;
}

static bool cuts_tail(const struct sampling *sampling) {
    return sampling->top_p < 1 || sampling->min_p > 0;
}

// The device's sum is of the logits as they are, so it says nothing of where adjusted ones are cut.
static bool draw_may_suffice(const struct sampler *sampler) {
    return lacks_top_k(sampler) && !sampler->raises &&
           !(cuts_tail(&sampler->sampling) && sampler->adjustments);
}

static uint64_t random_at(const struct sampler *sampler, int position) {
    return mix64(sampler->sampling.seed) ^ mix64((uint64_t)position + 1);
}

struct draw sampler_draw(const struct sampler *sampler, int position) {
    if (!draw_may_suffice(sampler))
        return (struct draw){0};
    return (struct draw){mix64(random_at(sampler, position)), sampler->sampling.temperature,
                         .cap = sampler->cap};
}

int sampler_candidates(const struct sampler *sampler, bool masked) {
    int count = sampler->sampling.top_k;
    // Ask for extra, since a penalty or the mask may remove some from the top k.
    if (sampler->adjustments || masked)
        count = MIN(2 * count + 32, CANDIDATE_LIMIT);
    if (!candidates_may_suffice(sampler))
        count = draw_may_suffice(sampler) && cuts_tail(&sampler->sampling) ? CANDIDATE_LIMIT : 1;
    return MIN(MAX(count, sampler->sampling.top_logprobs), sampler->vocabulary);
}

static float capped(const struct sampler *sampler, float raw) {
    return sampler->cap == 0 ? raw : logits_cap(raw, sampler->cap);
}

static bool is_adjusted(const struct sampler *sampler, int32_t token) {
    return sampler->adjustment_of && sampler->adjustment_of[token];
}

static bool is_allowed(const struct sampler_row *row, int32_t token) {
    return !row->mask || row->mask[token / 32] >> token % 32 & 1;
}

// The logit after the cap, penalties and bias, or -INFINITY if a ban rules the token out.
static float adjusted_logit(const struct sampler *sampler, const struct sampler_row *row,
                            int32_t token, float raw) {
    const struct sampling *sampling = &sampler->sampling;
    float logit = capped(sampler, raw);
    if (!is_adjusted(sampler, token))
        return logit;
    const struct adjustment *change = &sampler->adjustments[sampler->adjustment_of[token] - 1];
    if (change->banned_at && change->banned_at == row->position)
        return -INFINITY;
    if (change->seen)
        logit =
            logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    if (change->in_reply)
        logit -= sampling->presence_penalty + sampling->frequency_penalty * (float)change->in_reply;
    return logit + change->bias;
}

// Scores the token and appends it to row->scratch, unless it is ruled out. Returns the new count.
static int append_scored(const struct sampler *sampler, const struct sampler_row *row, int count,
                         int32_t token, float raw) {
    float logit = adjusted_logit(sampler, row, token, raw);
    if (logit == -INFINITY || !is_allowed(row, token))
        return count;
    row->scratch[count] = (struct scored_token){token, raw, logit, 1};
    return count + 1;
}

// The cap can round different logits to one; the raw ones then decide, as they do on the device.
static int by_rank(const struct scored_token *a, const struct scored_token *b) {
    if (a->logit != b->logit)
        return a->logit > b->logit ? -1 : 1;
    if (a->raw != b->raw)
        return a->raw > b->raw ? -1 : 1;
    return a->token - b->token;
}

static void swap(struct scored_token *a, struct scored_token *b) {
    struct scored_token held = *a;
    *a = *b;
    *b = held;
}

// Insertion sort, since the device's candidates come in order but for those that are adjusted.
static void sort_by_rank(struct scored_token *scored, int count) {
    for (int i = 1; i < count; i++)
        for (int at = i; at && by_rank(&scored[at], &scored[at - 1]) < 0; at--)
            swap(&scored[at], &scored[at - 1]);
}

// How many sorted tokens it takes for their weights to reach `target`, at least one.
static int count_best(const struct scored_token *sorted, int count, double target) {
    int kept = 1;
    while (kept < count && (target -= sorted[kept - 1].weight) > 0)
        kept++;
    return kept;
}

// Weighted quickselect, for top-k (every weight is 1) and top-p. Moves the best tokens to the front
// until their weights reach `target`, and returns how many that takes, at least one. They are not
// sorted, but the last of them is the worst.
static int keep_best(struct scored_token *scored, int count, double target) {
    int low = 0, high = count;
    uint64_t shuffle = 0;
    while (high - low > 1) {
        swap(&scored[low + (int)(random_next(&shuffle) % (uint64_t)(high - low))],
             &scored[high - 1]);
        int split = low;
        double better = 0;
        for (int i = low; i < high - 1; i++) {
            if (by_rank(&scored[i], &scored[high - 1]) < 0) {
                better += scored[i].weight;
                swap(&scored[i], &scored[split++]);
            }
        }
        swap(&scored[split], &scored[high - 1]);
        if (better >= target && split > low) {
            high = split;
            continue;
        }
        target -= better + scored[split].weight;
        if (target <= 0)
            return split + 1;
        low = split + 1;
    }
    return high;
}

// The top k among the device's candidates, or 0 if a token beyond them might belong there.
static int top_of_candidates(const struct sampler *sampler, const struct sampler_row *row) {
    if (!candidates_may_suffice(sampler))
        return 0;
    int wanted = sampler->sampling.top_k, known = sampler_candidates(sampler, row->mask), count = 0;
    for (int i = 0; i < known; i++)
        count =
            append_scored(sampler, row, count, row->candidates[i].token, row->candidates[i].logit);
    if (count < wanted)
        return 0;
    sort_by_rank(row->scratch, count);
    const struct candidate *last = &row->candidates[known - 1];
    struct scored_token bound = {last->token, last->logit, capped(sampler, last->logit), 1};
    return by_rank(&row->scratch[wanted - 1], &bound) <= 0 ? wanted : 0;
}

// The top k of the whole row. Tokens without an adjustment rank as their raw logits do, so most are
// rejected by one comparison with the k-th best so far.
static int top_of_row(const struct sampler *sampler, const struct sampler_row *row,
                      const float *logits) {
    int wanted = sampler->sampling.top_k, count = 0;
    float threshold = -INFINITY;
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        if (logits[token] < threshold || !is_allowed(row, token) || is_adjusted(sampler, token))
            continue;
        count = append_scored(sampler, row, count, token, logits[token]);
        if (count == 2 * wanted + 64) {
            count = keep_best(row->scratch, count, wanted);
            threshold = row->scratch[count - 1].raw;
        }
    }
    for (int i = 0; i < sampler->adjustment_count; i++) {
        int32_t token = sampler->adjustments[i].token;
        count = append_scored(sampler, row, count, token, logits[token]);
    }
    return count > wanted ? keep_best(row->scratch, count, wanted) : count;
}

static double total_weight(const struct scored_token *scored, int count) {
    double total = 0;
    for (int i = 0; i < count; i++)
        total += scored[i].weight;
    return total;
}

static void weigh(struct scored_token *scored, int count, float temperature) {
    float largest = -INFINITY;
    for (int i = 0; i < count; i++)
        largest = MAX(largest, scored[i].logit);
    for (int i = 0; i < count; i++)
        scored[i].weight = logits_exp((scored[i].logit - largest) / temperature);
}

// Applies top-p, as a share of `total`, and min-p, and draws one of the tokens that remain. Up to
// CANDIDATE_LIMIT tokens must be sorted.
static int32_t draw_weighed(const struct sampling *sampling, struct scored_token *scored, int count,
                            double total, uint64_t *random) {
    if (sampling->top_p < 1)
        count = count <= CANDIDATE_LIMIT ? count_best(scored, count, sampling->top_p * total)
                                         : keep_best(scored, count, sampling->top_p * total);
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (scored[i].weight >= sampling->min_p && scored[i].weight > 0)
            scored[kept++] = scored[i];

    double left = random_unit(random) * total_weight(scored, kept);
    int at = 0;
    while (at < kept - 1 && (left -= scored[at].weight) >= 0)
        at++;
    return scored[at].token;
}

// Draws one of the top k. Returns -1 if there are none.
static int32_t draw(const struct sampling *sampling, struct scored_token *scored, int count,
                    uint64_t *random) {
    if (!count)
        return -1;
    // The candidates and the whole row give these in different orders, but must give the same draw.
    if (count <= CANDIDATE_LIMIT)
        sort_by_rank(scored, count);
    if (count == 1)
        return scored[0].token;
    weigh(scored, count, sampling->temperature);
    return draw_weighed(sampling, scored, count, total_weight(scored, count), random);
}

// Rejection sampling. Penalties, bans and the mask only lower weights, so the device's token is
// kept with the share of its weight that they leave. Returns -1 if it is rejected.
static int32_t accept_drawn(const struct sampler *sampler, const struct sampler_row *row,
                            uint64_t *random) {
    const struct draw *drawn = &row->draw;
    float loss =
        capped(sampler, drawn->logit) - adjusted_logit(sampler, row, drawn->token, drawn->logit);
    bool kept = random_unit(random) < logits_exp(-loss / sampler->sampling.temperature);
    return kept && is_allowed(row, drawn->token) ? drawn->token : -1;
}

// Returns -1 if top-p and min-p might let a token beyond the candidates through.
static int32_t draw_from_nucleus(const struct sampler *sampler, const struct sampler_row *row,
                                 uint64_t *random) {
    const struct sampling *sampling = &sampler->sampling;
    int count = 0;
    for (int i = 0; i < CANDIDATE_LIMIT; i++)
        count =
            append_scored(sampler, row, count, row->candidates[i].token, row->candidates[i].logit);
    weigh(row->scratch, count, sampling->temperature);
    bool filled = sampling->top_p < 1 &&
                  total_weight(row->scratch, count) >= sampling->top_p * row->draw.total;
    if (!filled && row->scratch[count - 1].weight >= sampling->min_p)
        return -1;
    return draw_weighed(sampling, row->scratch, count, row->draw.total, random);
}

// Returns -1 if the whole row is needed after all. A fresh draw from that keeps the choice exact.
static int32_t use_device_draw(const struct sampler *sampler, const struct sampler_row *row,
                               uint64_t *random) {
    if (row->draw.total == 0 || !draw_may_suffice(sampler))
        return -1;
    if (!cuts_tail(&sampler->sampling))
        return accept_drawn(sampler, row, random);
    return row->mask ? -1 : draw_from_nucleus(sampler, row, random);
}

// With no top-k every token takes part, so the row stays an array of floats, in the scratch memory.
static int32_t draw_from_row(const struct sampler *sampler, const struct sampler_row *row,
                             const float *raw, uint64_t *random) {
    const struct sampling *sampling = &sampler->sampling;
    int count = sampler->vocabulary;
    float *logits = memcpy(row->scratch, raw, (size_t)count * sizeof *raw);
    logits_cap_row(logits, count, sampler->cap);
    for (int i = 0; i < sampler->adjustment_count; i++) {
        int32_t token = sampler->adjustments[i].token;
        logits[token] = adjusted_logit(sampler, row, token, raw[token]);
    }
    for (int32_t token = 0; row->mask && token < count; token++)
        logits[token] = is_allowed(row, token) ? logits[token] : -INFINITY;
    return logits_draw(logits, count, sampling->temperature, sampling->top_p, sampling->min_p,
                       random);
}

static void report_logprobs(const struct sampler *sampler, const struct sampler_row *row,
                            const float *logits, struct choice *choice) {
    float normaliser = logits_log_sum_exp(logits, sampler->vocabulary, sampler->cap,
                                          capped(sampler, row->candidates[0].logit));
    choice->logprob = capped(sampler, logits[choice->token]) - normaliser;
    choice->top_count = MIN(sampler->sampling.top_logprobs, sampler->vocabulary);
    for (int i = 0; i < choice->top_count; i++)
        choice->top[i] = (struct candidate){row->candidates[i].token,
                                            capped(sampler, row->candidates[i].logit) - normaliser};
}

enum status sampler_choose(const struct sampler *sampler, const struct sampler_row *row,
                           struct choice *choice, struct error *error) {
    if (!isfinite(row->candidates[0].logit))
        return logits_fail(row->position - 1, error);
    const float *logits = NULL;
    uint64_t random = random_at(sampler, row->position);
    int count = top_of_candidates(sampler, row);
    int32_t token = count ? draw(&sampler->sampling, row->scratch, count, &random)
                          : use_device_draw(sampler, row, &random);
    if (token < 0 || sampler->sampling.logprobs)
        TRY(row->fetch(row->context, &logits, error));
    if (token < 0 && lacks_top_k(sampler))
        token = draw_from_row(sampler, row, logits, &random);
    else if (token < 0)
        token = draw(&sampler->sampling, row->scratch, top_of_row(sampler, row, logits), &random);
    if (token < 0)
        return FAIL(error, STATUS_ARGUMENT, "every token is ruled out at position %d",
                    row->position);
    *choice = (struct choice){.token = token};
    if (logits && sampler->sampling.logprobs)
        report_logprobs(sampler, row, logits, choice);
    return STATUS_OK;
}

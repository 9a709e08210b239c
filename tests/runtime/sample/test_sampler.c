#include "base/json.h"
#include "base/numbers.h"
#include "runtime/sample/logits.h"
#include "runtime/sample/sampler.h"
#include "support/check.h"

#include <math.h>

enum { VOCABULARY = 300 };

// A row of logits as a device would offer it.
struct offer {
    float logits[VOCABULARY];
    struct candidate ranked[VOCABULARY];
    struct scored_token scratch[VOCABULARY];
    int fetches;
};

static int by_logit(const void *left, const void *right) {
    const struct candidate *a = left, *b = right;
    return a->logit > b->logit ? -1 : a->logit < b->logit ? 1 : a->token - b->token;
}

static enum status fetch(void *context, const float **logits, struct error *error) {
    (void)error;
    struct offer *offer = context;
    offer->fetches++;
    *logits = offer->logits;
    return STATUS_OK;
}

static struct sampler_row row_of(struct offer *offer) {
    for (int token = 0; token < VOCABULARY; token++)
        offer->ranked[token] = (struct candidate){token, offer->logits[token]};
    qsort(offer->ranked, VOCABULARY, sizeof *offer->ranked, by_logit);
    return (struct sampler_row){offer->ranked, fetch, offer, .scratch = offer->scratch};
}

static struct choice choose(const struct sampler *sampler, const struct sampler_row *row) {
    struct error error;
    struct choice choice;
    ASSERT_OK(sampler_choose(sampler, row, &choice, &error));
    return choice;
}

// What a device would do, by the inverse of the distribution function.
static struct draw complete(struct draw draw, const struct offer *offer) {
    if (draw.temperature == 0)
        return draw;
    double sums[VOCABULARY], total = 0, largest = 0;
    for (int i = 0; i < VOCABULARY; i++) {
        double x = offer->ranked[i].logit;
        x = draw.cap == 0 ? x : draw.cap * tanh(x / draw.cap);
        largest = i ? largest : x;
        sums[i] = total += exp((x - largest) / draw.temperature);
    }
    double target = random_unit(&draw.seed) * total;
    int at = 0;
    while (sums[at] <= target)
        at++;
    draw.total = (float)total;
    draw.token = offer->ranked[at].token;
    draw.logit = offer->ranked[at].logit;
    return draw;
}

static float number_at(const json_object *object, const char *key, int index) {
    return (float)json_object_get_double(
        json_object_array_get_idx(json_member(object, key), index));
}

static float number_or(const json_object *object, const char *key, float absent) {
    json_object *member = json_member(object, key);
    return member ? (float)json_object_get_double(member) : absent;
}

static json_object *read_fixture(struct offer *offer) {
    struct error error;
    json_object *fixture;
    ASSERT_OK(json_read_file("tests/runtime/sample/sampling.json", 1 << 20, &fixture, &error));
    for (int token = 0; token < VOCABULARY; token++)
        offer->logits[token] = number_at(fixture, "logits", token);
    return fixture;
}

static void check_distributions(bool device_draws) {
    enum { DRAWS = 12000 };
    struct error error;
    struct offer offer = {0};
    json_object *fixture = read_fixture(&offer), *cases = json_member(fixture, "cases");
    struct sampler_row row = row_of(&offer);
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *settings = json_object_array_get_idx(cases, i);
        struct sampling sampling = {.seed = i,
                                    .temperature = number_or(settings, "temperature", 1),
                                    .top_k = (int)number_or(settings, "top_k", 0),
                                    .top_p = number_or(settings, "top_p", 1),
                                    .min_p = number_or(settings, "min_p", 0),
                                    .repetition_penalty =
                                        number_or(settings, "repetition_penalty", 1)};
        struct sampler sampler;
        ASSERT_OK(
            sampler_init(&sampler, &sampling, VOCABULARY, number_or(settings, "cap", 0), &error));
        for (int k = 0; k < (int)json_object_array_length(json_member(fixture, "seen")); k++)
            sampler_note(&sampler, (int32_t)number_at(fixture, "seen", k), false);
        int counts[VOCABULARY] = {0};
        for (row.position = 0; row.position < DRAWS; row.position++) {
            row.draw = (struct draw){0};
            if (device_draws)
                row.draw = complete(sampler_draw(&sampler, row.position), &offer);
            counts[choose(&sampler, &row).token]++;
        }
        for (int token = 0; token < VOCABULARY; token++) {
            double expected = DRAWS * number_at(settings, "probabilities", token);
            double allowed = expected == 0 ? 0 : 4.5 * sqrt(expected) + 2;
            REQUIRE(fabs(counts[token] - expected) <= allowed,
                    "case %zu: token %d was drawn %d times, not about %.1f", i, token,
                    counts[token], expected);
        }
        sampler_free(&sampler);
    }
    json_object_put(fixture);
}

static void draws_follow_the_distribution_of_transformers(void **state) {
    (void)state;
    check_distributions(false);
    check_distributions(true);
}

// Under any settings, tokens come as often with the device's draw as from the whole row.
static void a_devices_draw_saves_the_fetch_and_keeps_the_distribution(void **state) {
    (void)state;
    enum { DRAWS = 4000 };
    static const struct {
        float temperature, top_p, min_p, penalty;
        bool masked;
        int least_fetches, most_fetches;
    } cases[] = {{1, 1, 0, 1, false, 0, 0},           {1.5f, 1, 0, 1.6f, false, 1, DRAWS - 1},
                 {1, 1, 0, 1, true, 1, DRAWS - 1},    {2, 0.6f, 0, 1, false, 0, 0},
                 {2, 0.999f, 0.2f, 1, false, 0, 0},   {50, 0.9f, 0, 1, false, DRAWS, DRAWS},
                 {1, 0.6f, 0, 1, true, DRAWS, DRAWS}, {1, 0.6f, 0, 1.6f, false, DRAWS, DRAWS}};
    struct error error;
    struct offer offer = {0};
    json_object_put(read_fixture(&offer));
    struct sampler_row row = row_of(&offer);
    uint32_t mask[DIVIDE_UP(VOCABULARY, 32)];
    memset(mask, 0x6d, sizeof mask);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct sampling sampling = {i, cases[i].temperature, cases[i].top_p, cases[i].min_p,
                                    .repetition_penalty = cases[i].penalty};
        struct sampler sampler;
        ASSERT_OK(sampler_init(&sampler, &sampling, VOCABULARY, i % 2 ? 10 : 0, &error));
        sampler_note(&sampler, offer.ranked[0].token, false);
        row.mask = cases[i].masked ? mask : NULL;
        int counts[2][VOCABULARY] = {0};
        for (int way = 0; way < 2; way++) {
            offer.fetches = 0;
            for (row.position = 0; row.position < DRAWS; row.position++) {
                row.draw =
                    way ? complete(sampler_draw(&sampler, row.position), &offer) : (struct draw){0};
                counts[way][choose(&sampler, &row).token]++;
            }
        }
        assert_in_range(offer.fetches, cases[i].least_fetches, cases[i].most_fetches);
        for (int token = 0; token < VOCABULARY; token++) {
            int whole = counts[0][token], drawn = counts[1][token];
            REQUIRE(abs(whole - drawn) <= 4.5 * sqrt(whole + drawn),
                    "case %zu: token %d came %d times, not about %d", i, token, drawn, whole);
        }
        sampler_free(&sampler);
    }
}

static void log_probabilities_are_the_models_own(void **state) {
    (void)state;
    struct error error;
    struct offer offer = {0};
    json_object *fixture = read_fixture(&offer);
    struct sampler_row row = row_of(&offer);
    struct sampling sampling = {
        1, 3, 1, .repetition_penalty = 2, .logprobs = true, .top_logprobs = 5};
    struct sampler sampler;
    ASSERT_OK(sampler_init(&sampler, &sampling, VOCABULARY, 0, &error));
    sampler_note(&sampler, offer.ranked[0].token, true);
    struct choice choice = choose(&sampler, &row);
    assert_float_equal(choice.logprob, number_at(fixture, "log_softmax", choice.token), 1e-5);
    assert_int_equal(choice.top_count, 5);
    for (int i = 0; i < 5; i++)
        assert_float_equal(choice.top[i].logit,
                           number_at(fixture, "log_softmax", offer.ranked[i].token), 1e-5);
    sampler_free(&sampler);
    json_object_put(fixture);
}

// A sampler that believes a logit may rise always reads the whole row.
static void candidates_and_the_whole_row_agree(void **state) {
    (void)state;
    struct error error;
    struct offer offer;
    uint64_t seed = 7;
    int settled_by_candidates = 0;
    for (int round = 0; round < 1500; round++) {
        uint32_t mask[DIVIDE_UP(VOCABULARY, 32)];
        for (size_t i = 0; i < COUNT_OF(mask); i++)
            mask[i] = (uint32_t)random_next(&seed) | 1;
        for (int token = 0; token < VOCABULARY; token++) // with ties, and past the cap
            offer.logits[token] = (float)(random_next(&seed) % 200) * (round % 2 ? 0.05f : 3) - 5;
        struct sampler_row row = row_of(&offer);
        row.mask = round % 3 ? NULL : mask;
        struct sampling sampling = {.seed = seed,
                                    .temperature = (float)(round % 5) / 2,
                                    .top_k = 1 + round % 131,
                                    .top_p = round % 7 ? 1 : 0.7f,
                                    .repetition_penalty = round % 4 ? 1 : 1.3f,
                                    .frequency_penalty = round % 11 ? 0 : 0.5f};
        struct sampler sampler;
        ASSERT_OK(sampler_init(&sampler, &sampling, VOCABULARY, 30, &error));
        for (int k = 0; k < round % 150; k++)
            sampler_note(&sampler, offer.ranked[random_next(&seed) % 100].token, k % 2);
        offer.fetches = 0;
        int32_t token = choose(&sampler, &row).token;
        settled_by_candidates += !offer.fetches;
        sampler.raises = true;
        assert_int_equal(choose(&sampler, &row).token, token);
        assert_true(!row.mask || mask[token / 32] >> token % 32 & 1);
        sampler_free(&sampler);
    }
    assert_in_range(settled_by_candidates, 900, 1499);
}

// The fixture holds top-k to transformers. A top-k that only drops tokens which are ruled out
// anyway must allow the same tokens as none does, with ties, masks, bans and the smallest nucleus.
static void without_top_k_the_same_tokens_are_allowed(void **state) {
    (void)state;
    struct error error;
    struct offer offer;
    uint64_t seed = 3;
    for (int round = 0; round < 40; round++) {
        uint32_t mask[DIVIDE_UP(VOCABULARY, 32)];
        for (size_t i = 0; i < COUNT_OF(mask); i++)
            mask[i] = (uint32_t)random_next(&seed);
        for (int token = 0; token < VOCABULARY; token++)
            offer.logits[token] = (float)(random_next(&seed) % 24) / 4;
        struct sampler_row row = row_of(&offer);
        row.mask = round % 2 ? mask : NULL;
        bool drawn[2][VOCABULARY] = {0};
        for (int way = 0; way < 2; way++) {
            struct sampling sampling = {seed,
                                        2,
                                        .top_p = (float)(round % 5) * 0.071f,
                                        .min_p = round % 3 ? 0 : 0.9f,
                                        .top_k = way * (VOCABULARY - 1),
                                        .repetition_penalty = 1.5f};
            struct sampler sampler;
            ASSERT_OK(sampler_init(&sampler, &sampling, VOCABULARY, round % 4 ? 0 : 30, &error));
            ASSERT_OK(sampler_add_bias(&sampler, offer.ranked[0].token, -INFINITY, &error));
            sampler_note(&sampler, offer.ranked[1].token, true);
            for (row.position = 0; row.position < 700; row.position++)
                drawn[way][choose(&sampler, &row).token] = true;
            sampler_free(&sampler);
        }
        assert_memory_equal(drawn[0], drawn[1], sizeof drawn[0]);
    }
}

// OpenAI's definition: logit - frequency_penalty * count - presence_penalty * (count > 0).
static void reply_penalties_and_biases_move_the_choice(void **state) {
    (void)state;
    struct error error;
    struct offer offer = {.logits = {[3] = 5, [4] = 3.4f}};
    struct sampler_row row = row_of(&offer);
    struct sampling sampling = {.top_p = 1, .repetition_penalty = 1, 1, 0.5f};
    struct sampler sampler;
    ASSERT_OK(sampler_init(&sampler, &sampling, VOCABULARY, 0, &error));
    sampler_note(&sampler, 3, false);
    sampler_note(&sampler, 3, true);
    assert_int_equal(choose(&sampler, &row).token, 3);
    sampler_note(&sampler, 3, true);
    assert_int_equal(choose(&sampler, &row).token, 4);
    ASSERT_OK(sampler_add_bias(&sampler, 4, -INFINITY, &error));
    assert_int_equal(choose(&sampler, &row).token, 3);
    ASSERT_OK(sampler_add_bias(&sampler, 299, 3.5f, &error));
    assert_int_equal(choose(&sampler, &row).token, 299);
    ASSERT_FAILS(sampler_add_bias(&sampler, 300, 1, &error), STATUS_ARGUMENT, "token 300");

    struct choice choice;
    row.mask = (uint32_t[DIVIDE_UP(VOCABULARY, 32)]){1 << 4};
    ASSERT_FAILS(sampler_choose(&sampler, &row, &choice, &error), STATUS_ARGUMENT, "ruled out");
    offer.ranked[0].logit = NAN;
    ASSERT_FAILS(sampler_choose(&sampler, &row, &choice, &error), STATUS_NUMERIC, "not finite");
    sampler_free(&sampler);
    sampling.temperature = NAN;
    ASSERT_FAILS(sampler_init(&sampler, &sampling, VOCABULARY, 0, &error), STATUS_ARGUMENT,
                 "temperature");
    sampler_free(&sampler);
}

static void exp_and_cap_match_the_c_library(void **state) {
    (void)state;
    for (int step = -8600; step <= 8600; step++) {
        float x = (float)step / 100;
        assert_true(fabs(logits_exp(x) / exp((double)x) - 1) < 2e-7);
        assert_true(fabs(logits_cap(x * x * x, 30) - 30 * tanh(x * x * x / 30.0)) < 1e-5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_distribution_of_transformers),
        cmocka_unit_test(a_devices_draw_saves_the_fetch_and_keeps_the_distribution),
        cmocka_unit_test(log_probabilities_are_the_models_own),
        cmocka_unit_test(candidates_and_the_whole_row_agree),
        cmocka_unit_test(without_top_k_the_same_tokens_are_allowed),
        cmocka_unit_test(reply_penalties_and_biases_move_the_choice),
        cmocka_unit_test(exp_and_cap_match_the_c_library),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// Sampling: chooses the next token from a row of logits, on the host, for every kind of device.
//
// The order is that of transformers: soft cap, penalties and logit bias, the grammar's mask,
// temperature, top-k, top-p, min-p. The random number depends only on the seed and the position, so
// batching, preemption and speculative decoding cannot change a choice.
//
// Copying a whole row from a GPU is slow, so the back end returns only the row's largest logits,
// its candidates. They nearly always contain the top k. The sampler fetches the whole row only when
// a token beyond them might matter, or for log-probabilities, and both paths choose the same token.
// With no top-k, a back end may also draw from the whole row and sum its weights. The sampler then
// fetches the row only if it rejects that token, or if top-p reaches beyond the candidates.
// The vocabulary is never sorted. logits.h has the arithmetic over whole rows.
#ifndef QUERN_RUNTIME_SAMPLE_SAMPLER_H
#define QUERN_RUNTIME_SAMPLE_SAMPLER_H

#include "program/batch.h"

enum { TOP_LOGPROB_LIMIT = 20 };

struct sampling {
    uint64_t seed;
    float temperature, top_p, min_p;
    int top_k;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int penalty_window; // the latest tokens that penalties count; 0 for all
    bool logprobs;
    int top_logprobs;
};

struct sampler {
    struct sampling sampling;
    int vocabulary;
    float cap;
    // Tokens with a penalty, a bias or a ban. Both arrays are [vocabulary], or NULL if not needed.
    struct adjustment *adjustments;
    int32_t *adjustment_of; // by token: 1 + its index in `adjustments`, or 0
    int adjustment_count;
    struct buffer bans; // each a length, and then that many tokens
    bool raises;        // whether some logit may rise, so that any token could win
};

// Checks the settings.
enum status sampler_init(struct sampler *sampler, const struct sampling *sampling, int vocabulary,
                         float cap, struct error *error);
void sampler_free(struct sampler *sampler);
// -INFINITY bans the token.
enum status sampler_add_bias(struct sampler *sampler, int32_t token, float bias,
                             struct error *error);
// Bans a sequence of tokens: its last is never chosen just after the others.
enum status sampler_add_ban(struct sampler *sampler, const int32_t *tokens, int32_t count,
                            struct error *error);
// Finds the bans that hold for the token that follows `tokens`. Call it before each choice.
void sampler_update_bans(struct sampler *sampler, const int32_t *tokens, int length);
// Counts a token of the prompt or the reply towards the penalties.
void sampler_note(struct sampler *sampler, int32_t token, bool in_reply);
// Stops counting a token that has left the penalty window.
void sampler_forget(struct sampler *sampler, int32_t token, bool in_reply);

// How many candidates to ask the device for.
int sampler_candidates(const struct sampler *sampler, bool masked);
// The draw to ask the device for, for the token at this position. It may be none.
struct draw sampler_draw(const struct sampler *sampler, int position);

struct scored_token {
    int32_t token;
    float raw;    // the model's logit
    float logit;  // after the cap, penalties and bias
    float weight; // unnormalised probability; 1 until the temperature is applied
};

// One row of logits: its candidates, and a way to fetch the rest.
struct sampler_row {
    const struct candidate *candidates; // at least sampler_candidates of them
    enum status (*fetch)(void *context, const float **logits, struct error *error);
    void *context;
    const uint32_t *mask; // NULL, or a bit for each token, set where it is allowed
    int position;         // of the token being chosen; with the seed, it fixes the random number
    struct scored_token *scratch; // [vocabulary]
    struct draw draw;             // sampler_draw's, after the run
};

struct choice {
    int32_t token;
    // With `logprobs`: of the model's own distribution, before penalties and temperature.
    float logprob;
    int top_count;
    struct candidate top[TOP_LOGPROB_LIMIT];
};

enum status sampler_choose(const struct sampler *sampler, const struct sampler_row *row,
                           struct choice *choice, struct error *error);

#endif

#include "base/numbers.h"
#include "text/grammar/states.h"
#include "text/grammar/token_index.h"
#include "text/grammar/unique.h"

#include <stdlib.h>
#include <string.h>

// States are forgotten past these sizes, so a long reply takes no more memory than a short one.
enum { KEPT_STATES = 8192, KEPT_FRAME_BYTES = 16 << 20, KEPT_MASKS = 16 };

struct matcher {
    const struct token_index *index;
    struct states states;
    struct place place;
    uint16_t *path;  // [longest + 1]: the states along a branch of a trie
    uint32_t *masks; // [KEPT_MASKS + 1][word_count]: the last is for finishing one
    uint16_t mask_states[KEPT_MASKS];
    unsigned masks_made;
    struct unique unique;
};

enum status matcher_open(const struct grammar *grammar, const struct token_index *index,
                         struct matcher **matcher, struct error *error) {
    struct matcher *made = *matcher = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    made->index = index;
    made->states.grammar = grammar;
    made->path = calloc(index->longest + 1, sizeof *made->path);
    made->masks = malloc((KEPT_MASKS + 1) * index->word_count * sizeof *made->masks);
    enum status status = made->path && made->masks
                             ? states_start(&made->states, &made->place.state, error)
                             : FAIL_MEMORY(error);
    if (status != STATUS_OK) {
        matcher_close(made);
        *matcher = NULL;
    }
    return status;
}

void matcher_close(struct matcher *matcher) {
    if (!matcher)
        return;
    states_free(&matcher->states);
    unique_free(&matcher->unique);
    free(matcher->path);
    free(matcher->masks);
    free(matcher);
}

// `allowed` is [PLAIN_LENGTH_LIMIT + 1]: the alphabets whose tokens of that length are in the mask.
static enum status walk_trie(struct matcher *matcher, uint16_t state, enum token_class tokens,
                             const uint8_t *allowed, uint32_t *mask, struct error *error) {
    const struct trie_node *nodes = (const struct trie_node *)matcher->index->tries[tokens].data;
    size_t count = matcher->index->tries[tokens].length / sizeof *nodes;
    uint16_t *path = matcher->path;
    path[0] = state;
    for (size_t i = 0; i < count;) {
        struct trie_node node = nodes[i];
        uint16_t next = STATE_DEAD;
        if (!(node.alphabets & allowed[node.longest]))
            TRY(states_move(&matcher->states, path[node.depth], node.byte, &next, error));
        if (next == STATE_DEAD) {
            i = node.end;
            continue;
        }
        path[node.depth + 1] = next;
        if (node.token >= 0)
            mask_allow(mask, node.token);
        i++;
    }
    return STATUS_OK;
}

static struct mask_shortcut shortcut_of(const struct matcher *matcher, uint16_t state) {
    size_t count;
    const struct frame *frames = states_frames(&matcher->states, state, &count);
    struct mask_shortcut all = {.exactly = true};
    for (size_t i = 0; i < count; i++) {
        struct mask_shortcut own = text_mask_shortcut(matcher->states.grammar, &frames[i]);
        all.plain_length = MAX(all.plain_length, MIN(own.plain_length, PLAIN_LENGTH_LIMIT));
        all.exactly &= own.exactly;
        all.names |= own.names;
    }
    return all;
}

// Allows the tokens of each alphabet up to the length at which a pattern might refuse one.
static void allow_alphabets(const struct matcher *matcher, uint16_t state, uint32_t *mask,
                            uint8_t *allowed) {
    enum { FRAMES_TRIED = 8 };
    const struct token_index *index = matcher->index;
    size_t count;
    const struct frame *frames = states_frames(&matcher->states, state, &count);
    for (size_t alphabet = 0; alphabet < ALPHABET_COUNT; alphabet++) {
        uint32_t length = 0;
        for (size_t i = 0; i < MIN(count, FRAMES_TRIED); i++) {
            uint32_t own = text_safe_length(matcher->states.grammar, &frames[i],
                                            token_alphabets[alphabet], PLAIN_LENGTH_LIMIT);
            length = MAX(length, own);
        }
        const uint32_t *spelled = index->alphabet_masks + alphabet * index->word_count;
        const uint32_t *short_enough = index->plain_masks + length * index->word_count;
        for (size_t i = 0, words = length ? index->word_count : 0; i < words; i++)
            mask[i] |= spelled[i] & short_enough[i];
        for (uint32_t i = 1; i <= length; i++)
            allowed[i] |= (uint8_t)(1 << alphabet);
    }
}

static bool takes_markup_as_text(const struct matcher *matcher, uint16_t state) {
    const struct grammar *grammar = matcher->states.grammar;
    size_t count;
    const struct frame *frames = states_frames(&matcher->states, state, &count);
    for (size_t i = 0; grammar->quotes_markup && i < count; i++)
        if (frames[i].phase == PHASE_QUOTED &&
            grammar_shape(grammar, frames[i].shape)->kind == SHAPE_STRING)
            return true;
    return false;
}

// The symbol that a token is here: markup that the grammar names, or else one of these.
enum { AS_BYTES = -1, AS_NOTHING = -2 };

static enum status read_token(struct matcher *matcher, int32_t token, uint16_t state, int *symbol,
                              struct error *error) {
    const struct grammar *grammar = matcher->states.grammar;
    const struct tokenizer *tokenizer = matcher->index->tokenizer;
    bool is_text =
        !tokenizer_is_markup(tokenizer, token) ||
        (!tokenizer_is_control(tokenizer, token) && takes_markup_as_text(matcher, state));
    for (int i = 0; i < grammar->markup_count; i++) {
        if (grammar->markup[i] != token)
            continue;
        uint16_t next;
        TRY(states_move(&matcher->states, state, *symbol = SYMBOL_MARKUP + i, &next, error));
        if (next != STATE_DEAD)
            return STATUS_OK;
        is_text |= grammar->spelled_markup >> i & 1;
    }
    *symbol = is_text ? AS_BYTES : AS_NOTHING;
    return STATUS_OK;
}

// Leaves the state dead if the symbol cannot come.
static enum status follow_symbol(struct matcher *matcher, int symbol, struct place *place,
                                 struct error *error) {
    return matcher->states.grammar->has_unique
               ? unique_move(&matcher->unique, &matcher->states, symbol, place, error)
               : states_move(&matcher->states, place->state, symbol, &place->state, error);
}

static enum status follow_token(struct matcher *matcher, int32_t token, struct place *place,
                                struct error *error) {
    int symbol;
    TRY(read_token(matcher, token, place->state, &symbol, error));
    if (symbol >= 0)
        return follow_symbol(matcher, symbol, place, error);
    size_t length;
    const char *bytes = tokenizer_bytes(matcher->index->tokenizer, token, &length);
    if (!length || symbol == AS_NOTHING)
        place->state = STATE_DEAD;
    for (size_t i = 0; i < length && place->state != STATE_DEAD; i++)
        TRY(follow_symbol(matcher, (uint8_t)bytes[i], place, error));
    return STATUS_OK;
}

static enum status try_tokens(struct matcher *matcher, const int32_t *tokens, size_t count,
                              uint32_t *mask, struct error *error) {
    for (size_t i = 0; i < count; i++) {
        struct place next = matcher->place;
        TRY(follow_token(matcher, tokens[i], &next, error));
        if (next.state != STATE_DEAD)
            mask_allow(mask, tokens[i]);
    }
    return STATUS_OK;
}

static enum status make_mask(struct matcher *matcher, uint16_t state, uint32_t *mask,
                             struct error *error) {
    const struct token_index *index = matcher->index;
    struct mask_shortcut shortcut = shortcut_of(matcher, state);
    memcpy(mask, index->plain_masks + shortcut.plain_length * index->word_count,
           index->word_count * sizeof *mask);
    uint8_t allowed[PLAIN_LENGTH_LIMIT + 1] = {0};
    if (!shortcut.exactly && shortcut.plain_length < PLAIN_LENGTH_LIMIT) {
        allow_alphabets(matcher, state, mask, allowed);
        for (size_t i = 0; shortcut.names && i < index->word_count; i++)
            mask[i] |= index->name_mask[i];
        if (!shortcut.names)
            TRY(walk_trie(matcher, state, TOKENS_NAME, allowed, mask, error));
        TRY(walk_trie(matcher, state, TOKENS_PLAIN, allowed, mask, error));
    }
    return walk_trie(matcher, state, TOKENS_OTHER, allowed, mask, error);
}

// Adds what a cached mask cannot hold, because it depends on more than the state.
static enum status finish_mask(struct matcher *matcher, uint32_t *mask, struct error *error) {
    const struct token_index *index = matcher->index;
    const struct grammar *grammar = matcher->states.grammar;
    if (grammar->has_unique)
        TRY(unique_mask(&matcher->unique, &matcher->states, index, &matcher->place, mask, error));
    TRY(try_tokens(matcher, grammar->markup, (size_t)grammar->markup_count, mask, error));
    if (!takes_markup_as_text(matcher, matcher->place.state))
        return STATUS_OK;
    return try_tokens(matcher, (const int32_t *)index->shown_markup.data,
                      index->shown_markup.length / sizeof(int32_t), mask, error);
}

static bool is_empty(const uint32_t *mask, size_t word_count) {
    for (size_t i = 0; i < word_count; i++)
        if (mask[i])
            return false;
    return true;
}

enum status matcher_mask(struct matcher *matcher, uint32_t *mask, size_t word_count,
                         struct error *error) {
    const struct token_index *index = matcher->index;
    uint16_t state;
    TRY(states_simplify(&matcher->states, matcher->place.state, index->longest, &state, error));
    size_t slot = 0;
    while (slot < KEPT_MASKS && matcher->mask_states[slot] != state)
        slot++;
    if (slot == KEPT_MASKS) {
        slot = matcher->masks_made++ % KEPT_MASKS;
        matcher->mask_states[slot] = STATE_DEAD;
        TRY(make_mask(matcher, state, matcher->masks + slot * index->word_count, error));
        matcher->mask_states[slot] = state;
    }
    size_t known = MIN(word_count, index->word_count);
    uint32_t *whole = matcher->masks + KEPT_MASKS * index->word_count;
    memcpy(whole, matcher->masks + slot * index->word_count, index->word_count * sizeof *mask);
    TRY(finish_mask(matcher, whole, error));
    if (matcher->place.level && is_empty(whole, index->word_count))
        return FAIL(error, STATUS_ARGUMENT,
                    "the schema's 'minItems' asks for another item, but 'uniqueItems' leaves no "
                    "value for it; allow more values, or ask for fewer");
    memcpy(mask, whole, known * sizeof *mask);
    memset(mask + known, 0, (word_count - known) * sizeof *mask);
    return STATUS_OK;
}

enum status matcher_accept(struct matcher *matcher, int32_t token, struct error *error) {
    const struct interner *sets = &matcher->states.sets;
    if (sets->count > KEPT_STATES || sets->keys.length > KEPT_FRAME_BYTES) {
        TRY(states_collect(&matcher->states, &matcher->place.state, error));
        memset(matcher->mask_states, STATE_DEAD, sizeof matcher->mask_states);
    }
    struct place place = matcher->place;
    TRY(follow_token(matcher, token, &place, error));
    if (place.state == STATE_DEAD)
        return FAIL(error, STATUS_ARGUMENT, "token %d does not fit the schema here", token);
    matcher->place = place;
    return STATUS_OK;
}

enum status matcher_accept_byte(struct matcher *matcher, uint8_t byte, struct error *error) {
    struct place place = matcher->place;
    TRY(follow_symbol(matcher, byte, &place, error));
    if (place.state == STATE_DEAD)
        return FAIL(error, STATUS_ARGUMENT, "byte %d does not fit the schema here", byte);
    matcher->place = place;
    return STATUS_OK;
}

enum status matcher_accept_markup(struct matcher *matcher, const char *text, size_t *length,
                                  struct error *error) {
    const struct grammar *grammar = matcher->states.grammar;
    for (int i = 0; i < grammar->markup_count; i++) {
        const char *spelling =
            tokenizer_bytes(matcher->index->tokenizer, grammar->markup[i], length);
        if (*length && strncmp(text, spelling, *length) == 0)
            return matcher_accept(matcher, grammar->markup[i], error);
    }
    return FAIL(error, STATUS_ARGUMENT, "no special token comes here");
}

bool matcher_is_complete(const struct matcher *matcher) {
    const struct grammar *grammar = matcher->states.grammar;
    size_t count;
    const struct frame *frames = states_frames(&matcher->states, matcher->place.state, &count);
    for (size_t i = 0; i < count; i++)
        if (grammar_shape(grammar, frames[i].shape)->kind == SHAPE_SCRIPT &&
            grammar_step(grammar, frames[i].position)->op == SCRIPT_END)
            return true;
    return false;
}

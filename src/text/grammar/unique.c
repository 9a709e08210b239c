#include "text/grammar/unique.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

enum { SEARCH_DEPTH = 2048, MARKUP_BYTE = 0xff };

// Indices of items and levels count from 1, and 0 is none.
struct item {
    uint32_t start, length, previous;
    uint64_t hash; // of its value, however that is spelled
};

struct level {
    uint32_t outer, last_item;
    uint32_t start; // of the item in progress
    uint32_t depth;
};

struct search {
    struct unique *unique;
    struct states *states;
    struct error *error;
};

static const struct item *item_at(const struct unique *unique, uint32_t number) {
    return (const struct item *)unique->items.data + number - 1;
}

static struct level level_at(const struct unique *unique, uint32_t number) {
    return ((const struct level *)unique->levels.data)[number - 1];
}

// Writes over whatever a dropped place has left behind.
static uint32_t push(struct buffer *list, uint32_t *count, const void *element, size_t size) {
    buffer_truncate(list, MIN(list->length, *count * size));
    buffer_append(list, element, size);
    return ++*count;
}

// ---- Equal values ------------------------------------------------------------------------------

static uint64_t hash_bytes(const void *bytes, size_t length) {
    uint64_t hash = length;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3u;
    return mix64(hash);
}

// Neither the order of keys nor the spelling of a number counts.
static uint64_t hash_value(json_object *value) {
    uint64_t hash = json_object_get_type(value);
    if (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) {
        double number = json_object_get_double(value) + 0.0;
        // Beyond 2^53, integers differ by more than their doubles do.
        bool is_large =
            json_object_is_type(value, json_type_int) && (number > 9e15 || number < -9e15);
        return hash_bytes(&number, sizeof number) +
               (is_large ? json_object_get_uint64(value) + (uint64_t)json_object_get_int64(value)
                         : 0);
    }
    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, key, member) hash +=
            mix64(hash_bytes(key, strlen(key)) + hash_value(member));
    }
    for (size_t i = 0; i < json_list_length(value); i++)
        hash = mix64(hash + hash_value(json_object_array_get_idx(value, i)));
    if (json_object_is_type(value, json_type_string))
        return hash_bytes(json_object_get_string(value), (size_t)json_object_get_string_len(value));
    return mix64(hash + 8 * (uint64_t)(json_object_is_type(value, json_type_boolean) &&
                                       json_object_get_boolean(value)));
}

static int compare_hashes(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

enum status unique_list_repeats(json_object *list, bool *repeats, struct error *error) {
    size_t count = json_list_length(list);
    uint64_t *hashes = calloc(count + 1, sizeof *hashes);
    if (!hashes)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        hashes[i] = hash_value(json_object_array_get_idx(list, i));
    qsort(hashes, count, sizeof *hashes, compare_hashes);
    *repeats = false;
    for (size_t i = 1; i < count; i++)
        *repeats |= hashes[i - 1] == hashes[i];
    free(hashes);
    return STATUS_OK;
}

// A string has only one spelling. Bare keys are no JSON, and are compared as text too.
static enum status hash_item(const char *text, size_t length, uint64_t *hash, struct error *error) {
    json_object *value = NULL;
    enum status status = *text == '"' ? STATUS_FORMAT : json_parse(text, length, "", &value, error);
    *hash = status == STATUS_OK ? hash_value(value) : hash_bytes(text, length);
    json_object_put(value);
    return status == STATUS_MEMORY ? status : STATUS_OK;
}

// Describes the item in progress, which is whole, and tells whether an earlier one equals it.
static enum status end_item(const struct search *search, const struct place *place,
                            struct item *item, bool *repeats) {
    const struct unique *unique = search->unique;
    struct level level = level_at(unique, place->level);
    *item = (struct item){level.start, place->text_length - level.start, level.last_item, 0};
    TRY(hash_item(unique->text.data + item->start, item->length, &item->hash, search->error));
    *repeats = false;
    for (uint32_t at = level.last_item; at && !*repeats; at = item_at(unique, at)->previous)
        *repeats = item_at(unique, at)->hash == item->hash;
    return STATUS_OK;
}

// ---- Following the DFA -------------------------------------------------------------------------

// The depth of a unique array that the state is directly inside, in this phase; or -1.
static int unique_depth(const struct states *states, uint16_t state, enum phase phase) {
    size_t count;
    const struct frame *frames = states_frames(states, state, &count);
    for (size_t i = 0; i < count; i++)
        if (frames[i].phase == phase && grammar_shape(states->grammar, frames[i].shape)->unique)
            return frames[i].depth;
    return -1;
}

static bool is_between_tokens(const struct states *states, uint16_t state) {
    size_t count;
    const struct frame *frames = states_frames(states, state, &count);
    return count && frames[0].spaces;
}

static bool is_after_item(const struct search *search, const struct place *place) {
    return place->level && unique_depth(search->states, place->state, PHASE_AFTER) ==
                               (int)level_at(search->unique, place->level).depth;
}

static void enter_level(struct unique *unique, struct place *place, struct level level) {
    level.start = place->text_length;
    place->level = push(&unique->levels, &place->level_count, &level, sizeof level);
}

// Takes a symbol. The state is dead if the DFA refuses it, or if it ends an item that repeats.
static enum status advance(const struct search *search, int symbol, struct place *place) {
    struct unique *unique = search->unique;
    struct states *states = search->states;
    uint16_t next;
    TRY(states_move(states, place->state, symbol, &next, search->error));
    if (next == STATE_DEAD || (!place->level && symbol != '[')) {
        place->state = next;
        return STATUS_OK;
    }
    bool is_space = symbol <= ' ' && is_between_tokens(states, next), repeats = false;
    bool ends = (is_space || symbol == ',' || symbol == ']') && is_after_item(search, place);
    bool closes = symbol == ']' && (ends || unique_depth(states, place->state, PHASE_OPENED) >= 0);
    struct item item;
    if (ends)
        TRY(end_item(search, place, &item, &repeats));
    place->state = repeats ? STATE_DEAD : next;
    if (repeats || is_space)
        return STATUS_OK;
    push(&unique->text, &place->text_length, &(uint8_t){(uint8_t)MIN(symbol, MARKUP_BYTE)}, 1);
    struct level level = place->level ? level_at(unique, place->level) : (struct level){0};
    int depth = symbol == '[' ? unique_depth(states, next, PHASE_OPENED) : -1;
    if (closes) {
        place->level = level.outer;
    } else if (ends) {
        level.last_item = push(&unique->items, &place->item_count, &item, sizeof item);
        enter_level(unique, place, level);
    } else if (depth >= 0) {
        enter_level(unique, place, (struct level){.outer = place->level, .depth = (uint32_t)depth});
    }
    bool failed = unique->text.failed || unique->items.failed || unique->levels.failed;
    return failed ? FAIL_MEMORY(search->error) : STATUS_OK;
}

// Whether some item in progress is the start of an earlier one, or may be another spelling of it.
static bool may_repeat(const struct unique *unique, const struct place *place) {
    if (!place->level)
        return false;
    const char *end = unique->text.data + place->text_length;
    if (place->text_length > 1 && end[-1] == '.' && end[-2] >= '0' && end[-2] <= '9')
        return true;
    for (uint32_t number = place->level; number; number = level_at(unique, number).outer) {
        struct level level = level_at(unique, number);
        size_t length = place->text_length - level.start;
        for (uint32_t at = level.last_item; at; at = item_at(unique, at)->previous)
            if (item_at(unique, at)->length >= length &&
                !memcmp(unique->text.data + item_at(unique, at)->start,
                        unique->text.data + level.start, length))
                return true;
    }
    return false;
}

// Whether some way on leaves all earlier items behind. Only their own text is ever followed
// further.
static enum status can_differ(const struct search *search, const struct place *place, int depth,
                              bool *can) {
    struct item item;
    bool repeats = may_repeat(search->unique, place);
    if (!repeats && is_after_item(search, place))
        TRY(end_item(search, place, &item, &repeats));
    *can = !repeats || depth == SEARCH_DEPTH;
    int end = SYMBOL_MARKUP + search->states->grammar->markup_count;
    // Printable characters are the likeliest to fit.
    for (int i = 0; i < end && !*can; i++) {
        struct place next = *place;
        TRY(advance(search, (i + '!') % end, &next));
        if (next.state != STATE_DEAD && next.text_length > place->text_length)
            TRY(can_differ(search, &next, depth + 1, can));
    }
    return STATUS_OK;
}

enum status unique_move(struct unique *unique, struct states *states, int symbol,
                        struct place *place, struct error *error) {
    struct search search = {unique, states, error};
    bool can = true;
    TRY(advance(&search, symbol, place));
    if (place->state != STATE_DEAD && place->level)
        TRY(can_differ(&search, place, 0, &can));
    place->state = can ? place->state : STATE_DEAD;
    return STATUS_OK;
}

// ---- Masks -------------------------------------------------------------------------------------

static bool is_close(const struct search *search, const struct place *place) {
    return may_repeat(search->unique, place) || is_after_item(search, place);
}

// A token can be at fault only if it goes on with an earlier item, or has the punctuation that ends
// this one. Most branches do neither.
static enum status walk_trie(const struct search *search, const struct buffer *trie,
                             uint32_t *mask) {
    const struct trie_node *nodes = (const struct trie_node *)trie->data;
    struct place *path = (struct place *)search->unique->path.data;
    for (size_t i = 0; i < trie->length / sizeof *nodes;) {
        struct trie_node node = nodes[i];
        struct place place = path[node.depth];
        uint16_t next;
        TRY(states_move(search->states, place.state, node.byte, &next, search->error));
        if (next == STATE_DEAD || !(node.has_end || place.is_close)) {
            i = node.end;
            continue;
        }
        TRY(unique_move(search->unique, search->states, node.byte, &place, search->error));
        place.is_close = place.state != STATE_DEAD && is_close(search, &place);
        path[node.depth + 1] = place;
        for (i++; place.state == STATE_DEAD; i++) {
            if (nodes[i - 1].token >= 0)
                mask[nodes[i - 1].token / 32] &= ~(1u << nodes[i - 1].token % 32);
            if (i == node.end)
                break;
        }
    }
    return STATUS_OK;
}

enum status unique_mask(struct unique *unique, struct states *states,
                        const struct token_index *index, const struct place *place, uint32_t *mask,
                        struct error *error) {
    struct search search = {unique, states, error};
    if (!unique->path.length && !buffer_extend(&unique->path, (index->longest + 1) * sizeof *place))
        return FAIL_MEMORY(error);
    struct place *first = (struct place *)unique->path.data;
    *first = *place;
    first->is_close = is_close(&search, place);
    for (int tokens = 0; tokens < TOKEN_CLASS_COUNT; tokens++)
        TRY(walk_trie(&search, &index->tries[tokens], mask));
    return STATUS_OK;
}

void unique_free(struct unique *unique) {
    buffer_free(&unique->text);
    buffer_free(&unique->items);
    buffer_free(&unique->levels);
    buffer_free(&unique->path);
}

// Enforces "uniqueItems". No finite state can remember every item, so this runs beside the DFA and
// keeps their text. It refuses a symbol once every way on from there would repeat an item. It looks
// no further than that item's end, so "minItems" can still ask for more values than are left.
#ifndef QUERN_TEXT_GRAMMAR_UNIQUE_H
#define QUERN_TEXT_GRAMMAR_UNIQUE_H

#include "text/grammar/states.h"
#include "text/grammar/token_index.h"

// All that a matcher has read. Everything that it points to lies before `text_length`, `item_count`
// and `level_count`, so a copy can try some symbols and be dropped.
struct place {
    uint16_t state;
    bool is_close; // while making a mask: the next symbol may lead to a repetition
    uint32_t text_length, item_count, level_count;
    uint32_t level; // 1 + the index of the innermost unique array, or 0
};

// A zeroed struct is empty.
struct unique {
    struct buffer text;   // of the open arrays, without white space between JSON's tokens
    struct buffer items;  // the finished ones
    struct buffer levels; // the open arrays, once for each item
    struct buffer path;   // struct place: along a branch of a trie
};

// Whether a JSON array has two equal items.
enum status unique_list_repeats(json_object *list, bool *repeats, struct error *error);
// As states_move, for a whole place.
enum status unique_move(struct unique *unique, struct states *states, int symbol,
                        struct place *place, struct error *error);
// Takes out of the DFA's mask the ordinary tokens that unique_move would refuse.
enum status unique_mask(struct unique *unique, struct states *states,
                        const struct token_index *index, const struct place *place, uint32_t *mask,
                        struct error *error);
void unique_free(struct unique *unique);

#endif

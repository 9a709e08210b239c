// Keeps the disk busy between one layer's reads and the next, with experts that the back end
// expects that layer to choose.
//
// A right guess saves a read. A wrong one costs only the part of its read that outlasts the pause.
// So it starts as many as fit the pause, and one more if that is likelier to be right than to be in
// the way. The pause, the time of a read and the share of right guesses are all measured.
#ifndef QUERN_RUNTIME_EXPERTS_READ_AHEAD_H
#define QUERN_RUNTIME_EXPERTS_READ_AHEAD_H

#include "runtime/experts/expert_reader.h"
#include "runtime/experts/expert_slots.h"

// Guesses hold at most half of the spare slots, so that a request always has some.
// Those for two layers may be under way together.
enum { GUESS_LIMIT = EXPERT_SPARE_SLOTS / 2, LAYER_GUESSES = GUESS_LIMIT / 2 };

// It starts as zeros, but for the first two.
struct read_ahead {
    struct expert_slots *slots;
    struct expert_reader *reader;
    // A guess's expert has a slot and is pending. It is not `filled` until a request has come.
    struct guess {
        enum { GUESS_NONE, GUESS_OPEN, GUESS_RIGHT, GUESS_WRONG } state;
        int set, id;
        struct expert_read read;
    } guesses[GUESS_LIMIT];
    bool expecting;     // the next request
    double paused_at;   // when the last read that was needed ended
    double pause, hope; // moving averages: seconds, and the share of right guesses
};

// As the feed's `expect`.
void read_ahead_expect(struct read_ahead *ahead, int set, const int32_t *ids, int count);
// Call it for each request, once its experts are pending.
void read_ahead_judge(struct read_ahead *ahead, int set, const int32_t *ids, int count);
// The read of a guess at this expert, or NULL.
struct expert_read *read_ahead_find(struct read_ahead *ahead, int set, int id);
// Ends all guesses, once the reader has been drained.
void read_ahead_end(struct read_ahead *ahead);

#endif

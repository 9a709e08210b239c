#include "runtime/experts/read_ahead.h"

#include "base/numbers.h"
#include "base/system.h"

// The share of right guesses drifts back to this, so that a bad spell does not end them for good.
static const double usual_hope = 0.7;

// A request owns the expert of a right guess.
static void end_guess(struct read_ahead *ahead, struct guess *guess, bool read) {
    struct expert *expert = expert_slots_at(ahead->slots, guess->set, guess->id);
    expert->filled |= read && expert->slot;
    if (guess->state != GUESS_RIGHT)
        expert_slots_finish(ahead->slots, guess->set, &guess->id, 1);
    guess->state = GUESS_NONE;
}

static void end_judged_guesses(struct read_ahead *ahead) {
    for (struct guess *guess = ahead->guesses; guess < ahead->guesses + GUESS_LIMIT; guess++)
        if (guess->state > GUESS_OPEN && expert_reader_is_done(ahead->reader, &guess->read, false))
            end_guess(ahead, guess, true);
}

void read_ahead_expect(struct read_ahead *ahead, int set, const int32_t *ids, int count) {
    struct expert_slots *slots = ahead->slots;
    double read_seconds = expert_reader_seconds(ahead->reader);
    ahead->expecting = true;
    ahead->hope += (usual_hope - ahead->hope) / 256;
    if (read_seconds <= 0 || slots->count < EXPERT_SPARE_SLOTS)
        return;
    int wanted = (int)MIN(ahead->pause / read_seconds + ahead->hope, LAYER_GUESSES);
    struct guess *guess = ahead->guesses, *end = guess + GUESS_LIMIT;
    for (int i = 0; i < count && wanted && slots->free_count; i++) {
        struct expert *expert = expert_slots_at(slots, set, ids[i]);
        while (guess < end && guess->state != GUESS_NONE)
            guess++;
        if (guess == end || expert->slot || expert->pending)
            continue;
        *guess = (struct guess){.state = GUESS_OPEN, .set = set, .id = ids[i]};
        expert->pending = true;
        expert_reader_start(ahead->reader, slots, set, ids[i], &guess->read);
        wanted--;
    }
}

void read_ahead_judge(struct read_ahead *ahead, int set, const int32_t *ids, int count) {
    double now = system_seconds();
    if (ahead->expecting) // a long stall moves the average little
        ahead->pause += (MIN(now - ahead->paused_at, 4 * ahead->pause + 1e-3) - ahead->pause) / 16;
    ahead->expecting = false;
    ahead->paused_at = now;
    for (struct guess *guess = ahead->guesses; guess < ahead->guesses + GUESS_LIMIT; guess++) {
        bool right = false;
        for (int i = 0; guess->state != GUESS_NONE && guess->set == set && i < count; i++)
            right |= ids[i] == guess->id;
        if (guess->state == GUESS_OPEN)
            ahead->hope += (right - ahead->hope) / 32;
        if (right || guess->state == GUESS_OPEN)
            guess->state = right ? GUESS_RIGHT : GUESS_WRONG;
    }
    end_judged_guesses(ahead);
}

struct expert_read *read_ahead_find(struct read_ahead *ahead, int set, int id) {
    for (struct guess *guess = ahead->guesses; guess < ahead->guesses + GUESS_LIMIT; guess++)
        if (guess->state != GUESS_NONE && guess->set == set && guess->id == id)
            return &guess->read;
    return NULL;
}

void read_ahead_end(struct read_ahead *ahead) {
    for (struct guess *guess = ahead->guesses; guess < ahead->guesses + GUESS_LIMIT; guess++)
        if (guess->state != GUESS_NONE)
            end_guess(ahead, guess, expert_reader_is_done(ahead->reader, &guess->read, false));
    ahead->expecting = false;
}

// A queue of a request's events, from the scheduler's thread to the session's reader. It is
// unbounded, so that a slow reader never stalls other requests; a long backlog is charged to the
// memory budget.
#ifndef QUERN_ENGINE_EVENTS_H
#define QUERN_ENGINE_EVENTS_H

#include "base/buffer.h"
#include "quern.h"
#include "runtime/memory/budget.h"

#include <pthread.h>
#include <stdbool.h>

struct events {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct buffer incoming; // records that the reader has not yet taken over
    bool producing;
    struct budget *budget;
    size_t charged, longest; // `longest` is the most that `incoming` has held
    bool unannounced;        // only the producer touches it
    // Only the reader touches these, so they need no lock.
    struct buffer taken;
    size_t read; // bytes of `taken`
};

void events_init(struct events *events, struct budget *budget);
void events_free(struct events *events);

// Empties the queue for a new producer.
void events_begin(struct events *events);
// Copies the event with its text and log-probabilities.
enum status events_push(struct events *events, const quern_event *event, struct error *error);
// Wakes a reader that waits for the events pushed so far.
void events_announce(struct events *events);
// Says that no more events will come. The producer must not touch the queue afterwards.
void events_end(struct events *events);

// The next event, which lasts until the next call; or NULL, with `*ended` set unless time ran out.
const quern_event *events_next(struct events *events, int timeout_ms, bool *ended);
void events_wait_for_end(struct events *events);

#endif

#include "engine/events.h"

#include "base/numbers.h"
#include "base/system.h"

#include <assert.h>
#include <string.h>

enum { CHARGE_UNIT = 64 << 10 };

// A record is the event, its log-probabilities, and its text with a NUL.
static size_t scores_size(const quern_event *event) {
    return (size_t)event->top_logprob_count * sizeof *event->top_logprobs;
}

static size_t record_size(const quern_event *event) {
    return ROUND_UP(sizeof *event + scores_size(event) + event->text_length + 1,
                    _Alignof(quern_event));
}

void events_init(struct events *events, struct budget *budget) {
    *events = (struct events){.budget = budget};
    pthread_mutex_init(&events->mutex, NULL);
    system_cond_init(&events->changed);
}

static void empty(struct events *events) {
    buffer_free(&events->incoming);
    buffer_free(&events->taken);
    if (events->charged)
        budget_release(events->budget, events->charged);
    events->charged = events->longest = events->read = 0;
}

void events_free(struct events *events) {
    empty(events);
    pthread_cond_destroy(&events->changed);
    pthread_mutex_destroy(&events->mutex);
}

void events_begin(struct events *events) {
    assert(!events->producing);
    empty(events);
    events->producing = true;
}

// The two buffers are swapped and never shrink, so each may be as large as the longest backlog.
static void charge_backlog(struct events *events) {
    events->longest = MAX(events->longest, events->incoming.length);
    size_t bytes = 2 * (events->longest / CHARGE_UNIT * CHARGE_UNIT);
    if (bytes > events->charged)
        budget_charge(events->budget, bytes - events->charged);
    events->charged = bytes;
}

enum status events_push(struct events *events, const quern_event *event, struct error *error) {
    pthread_mutex_lock(&events->mutex);
    char *record = buffer_extend(&events->incoming, record_size(event));
    if (record) {
        memcpy(record, event, sizeof *event);
        if (event->top_logprob_count)
            memcpy(record + sizeof *event, event->top_logprobs, scores_size(event));
        if (event->text_length)
            memcpy(record + sizeof *event + scores_size(event), event->text, event->text_length);
    }
    charge_backlog(events);
    pthread_mutex_unlock(&events->mutex);
    events->unannounced = true;
    return record ? STATUS_OK : FAIL_MEMORY(error);
}

void events_announce(struct events *events) {
    if (events->unannounced)
        pthread_cond_signal(&events->changed);
    events->unannounced = false;
}

void events_end(struct events *events) {
    pthread_mutex_lock(&events->mutex);
    events->producing = false;
    pthread_cond_signal(&events->changed);
    pthread_mutex_unlock(&events->mutex);
}

// Swaps the two buffers once there is something to take; returns whether the producer has ended.
static bool take_incoming(struct events *events, int timeout_ms) {
    double deadline = system_deadline(timeout_ms);
    struct buffer spent = events->taken;
    buffer_truncate(&spent, 0);
    pthread_mutex_lock(&events->mutex);
    while (events->producing && !events->incoming.length &&
           system_cond_wait(&events->changed, &events->mutex, deadline))
        continue;
    events->taken = events->incoming;
    events->incoming = spent;
    bool ended = !events->producing;
    pthread_mutex_unlock(&events->mutex);
    events->read = 0;
    return ended;
}

const quern_event *events_next(struct events *events, int timeout_ms, bool *ended) {
    *ended = events->read == events->taken.length && take_incoming(events, timeout_ms);
    if (events->read == events->taken.length)
        return NULL;
    quern_event *event = (quern_event *)(events->taken.data + events->read);
    events->read += record_size(event);
    assert(events->read <= events->taken.length);
    event->top_logprobs = (const quern_token_score *)(event + 1);
    event->text = (const char *)(event + 1) + scores_size(event);
    return event;
}

void events_wait_for_end(struct events *events) {
    pthread_mutex_lock(&events->mutex);
    while (events->producing)
        pthread_cond_wait(&events->changed, &events->mutex);
    pthread_mutex_unlock(&events->mutex);
}

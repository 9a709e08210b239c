// The GPU tier of the expert cache: a feed whose slots are in device memory. It gets its misses
// from the host tier's feed, and queues uploads from there without waiting for them.
//
// Where the host tier keeps all experts, a back end may instead read the host's slots itself, and
// compute some misses on the CPU. The CPU then gets as many as lets it and the bus finish soonest,
// and the bus gets those that are most worth keeping.
#ifndef QUERN_RUNTIME_EXPERTS_EXPERT_UPLOADER_H
#define QUERN_RUNTIME_EXPERTS_EXPERT_UPLOADER_H

#include "runtime/experts/expert_slots.h"

struct expert_uploader {
    struct expert_feed feed;
    struct expert_slots slots; // at least EXPERT_SPARE_SLOTS of them in a step
    const struct expert_feed *host;
    bool host_keeps_all; // the host tier never evicts, so it cannot overwrite an upload's source
    struct expert_slots *host_tier; // once the back end may read it
    enum { CPU_SHARE_NONE, CPU_SHARE_BY_RATES, CPU_SHARE_ALL } cpu_share; // of the misses
    uint64_t copies, timed_copies;
    double copy_seconds[3]; // of the last ones that were timed
    // To stand in for a slower bus, a wave is delivered no sooner than its copies would end there.
    double bus_free_at; // when the copies that are queued would end

    // The current request. These indexes into `requested` are in ascending order:
    //   [0, retired)                 the back end has finished with them
    //   [retired, delivered_from)    the wave before last, which may still be running
    //   [delivered_from, delivered)  the last wave that the back end was given
    //   [delivered, queued)          the next wave, whose uploads are queued
    //   [queued, count)              not started
    int set;
    int32_t *requested;
    int retired, delivered_from, delivered, queued, count;
    struct error error; // of the wave that is queued; otherwise its status is STATUS_OK

    // Guesses at the next request. They are pending, and have slots that are not filled.
    int guessed_set, guess_count;
    int32_t guesses[EXPERT_SPARE_SLOTS];

    // The host tier's last wave, and how much of it has been copied.
    int32_t *host_ids;
    void **host_slots;
    int host_count, host_copied;
};

// Free it whether or not this succeeds. It must not move.
enum status expert_uploader_init(struct expert_uploader *uploader, struct backend *backend,
                                 const struct program *program, const struct expert_feed *host,
                                 bool host_keeps_all, struct error *error);
void expert_uploader_free(struct expert_uploader *uploader);

// Gives the feed its `locate`, `place` and `reserve`. The host tier has read all experts.
void expert_uploader_allow_placing(struct expert_uploader *uploader,
                                   struct expert_slots *host_tier);

// Ends the last request, so that no expert is pending and no copy is under way.
void expert_uploader_end_request(struct expert_uploader *uploader);

#endif

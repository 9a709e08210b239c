// Threads that read experts from the model's own files and pack them into slots.
#ifndef QUERN_RUNTIME_EXPERTS_EXPERT_READER_H
#define QUERN_RUNTIME_EXPERTS_EXPERT_READER_H

#include "runtime/experts/expert_slots.h"

struct expert_reader;

// One expert on its way into a slot. It belongs to the reader until it is done.
struct expert_read {
    const struct matrix *parts; // [EXPERT_PART_COUNT]
    void *destinations[EXPERT_PART_COUNT];
    int parts_started, parts_left;
    struct expert_read *next;
};

// With `uncached`, reads use direct I/O, which bypasses the page cache, where the file system
// allows it.
enum status expert_reader_open(struct backend *backend, const struct program *program,
                               bool uncached, struct expert_reader **reader, struct error *error);
void expert_reader_close(struct expert_reader *reader);

// Host memory that a reader's buffers may grow to.
uint64_t expert_reader_size(const struct program *program);

// Gives a pending expert a free slot, and queues its read. Reads start in the order of these calls.
void expert_reader_start(struct expert_reader *reader, struct expert_slots *slots, int set, int id,
                         struct expert_read *read);
// The time from one finished expert to the next while there were any to read, lately; or 0.
double expert_reader_seconds(struct expert_reader *reader);
// Whether a read has succeeded. With `wait` it is false only once some read has failed.
bool expert_reader_is_done(struct expert_reader *reader, const struct expert_read *read, bool wait);
// Waits for every started read to end, and takes the first failure since the last call.
enum status expert_reader_drain(struct expert_reader *reader, struct error *error);

#endif

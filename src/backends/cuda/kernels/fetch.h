// The kernels with which a step of one row gets its streamed experts, and the pinned memory through
// which they talk to the host while they run. backends/cuda/miss_handler.h describes the exchange.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_FETCH_H
#define QUERN_BACKENDS_CUDA_KERNELS_FETCH_H

#include "backends/cuda/kernels/jobs.h"

#ifdef __cplusplus
extern "C" {
#endif

// The most experts that the row may choose in a layer, and that are guessed for the next.
enum { CHOICE_LIMIT = 16, GUESSES = 2 };
// Experts are copied in chunks.
enum { CHUNK_BYTES = 16384 };

// An order's source if it has nothing to copy.
enum { SOURCE_RESIDENT = 1, SOURCE_CPU };

struct order {
    uint64_t slot;   // on the device
    uint64_t source; // in pinned memory
    uint64_t first;  // the first chunk to copy, plus 1
};

// One layer's messages, by choice. A word is 0 until it has been sent, and is sent once in a step.
// Each side writes whole cache lines of its own.
struct mailbox {
    // From the GPU.
    uint32_t experts[CHOICE_LIMIT]; // their ids, plus 1
    uint32_t prefetched;            // chunks of this layer's guesses, plus 1
    uint32_t input_sent, copy_nanoseconds, unused[CHOICE_LIMIT - 3];
    // From the host.
    struct order orders[CHOICE_LIMIT];
    struct order guesses[GUESSES], padding[8 - GUESSES];   // for the next layer
    uint32_t summed[CHOICE_LIMIT], finished[CHOICE_LIMIT]; // `sums` and `results` have been written
};

// The CPU fills `hidden` with this NaN, and waits until it is gone. A flag would need a fence,
// which takes long while copies fill the bus.
enum { NOT_ACTIVATED = 0xffff };

// Pinned memory for the experts that the CPU computes. Rows are whole tiles.
struct cpu_buffers {
    uint16_t *input;
    float *sums;      // [choices][gate, up][inner]
    uint16_t *hidden; // [choices][inner]
    float *results;   // [choices][width]
};

// What a layer's blocks tell each other on the device. It starts as zeros.
struct progress {
    uint32_t claimed, done;            // chunks of the layer's guesses
    struct order orders[CHOICE_LIMIT]; // the mailbox's, so that only one block polls across the bus
};

// Copies the guesses of `mailbox`, in order, until the next layer's fetch stops it.
struct prefetch_job {
    const struct mailbox *mailbox;
    struct progress *progress; // the next layer's
    int expert_bytes;
    uint32_t least_nanoseconds;
};

// Rounds the row to `product.in`, and fills the entries of `product.slots` that it has chosen.
struct fetch_job {
    struct product_job product; // of the gates and the ups
    const float *in;
    const float *route;
    const uint8_t *const *resident; // [experts]: slots at the start of the step, or NULL
    struct mailbox *mailbox;
    struct cpu_buffers cpu;
    uint32_t *on_cpu; // [choices], on the device
    struct progress *progress;
    int width, expert_bytes;
    uint32_t least_nanoseconds; // for each chunk, to stand in for a slower bus
};

// Replaces the results of the experts that the CPU computed.
struct receive_job {
    const struct mailbox *mailbox;
    const uint32_t *on_cpu;
    const float *from;
    float *to;
    int choices, width;
};

void cuda_launch_fetch(struct launcher *launcher, const struct fetch_job *job);
void cuda_launch_prefetch(struct launcher *launcher, const struct prefetch_job *job);
void cuda_launch_receive(struct launcher *launcher, const struct receive_job *job);

#ifdef __cplusplus
}
#endif

#endif

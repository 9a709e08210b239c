// The whole interface between the runtime and a device.
//
// Device memory is named by addresses that may be offset, but not read or written directly unless
// `host_memory` is set. alloc, release, write, packed_size, pack and input are safe from any thread
// at any time. The other functions are called by one thread at a time, not always the same one.
#ifndef QUERN_PROGRAM_BACKEND_H
#define QUERN_PROGRAM_BACKEND_H

#include "base/pool.h"
#include "program/batch.h"

struct backend_options {
    struct pool *pool;   // idle whenever `run` is called
    const char *kernels; // NULL for the best that the machine runs, or an instruction set by name
    int card;            // which GPU of the back end's kind, from 0
};

// A matrix is packed in pieces that start at multiples of this many rows.
enum { PACK_ROWS = 128 };

// A wave that is uploaded holds at most this many misses, among any number of experts at hand.
enum { EXPERT_WAVE = 8 };

// What a miss takes on either side.
struct expert_costs {
    double cpu_seconds, copy_seconds;
    size_t prefetched; // bytes of the guesses at this request, in their order, that are copied
};

struct expert_placement {
    void *slot;         // on the device; with `on_cpu` a spare one, which holds anything
    const void *source; // the host's slot of a miss, which is to be copied; or NULL
    bool on_cpu;        // to be computed from `source` instead; only if `probe_cpu` has succeeded
    size_t copied;      // bytes at its start that were prefetched
};

// Hands experts to a back end, in waves, when not all of them are resident.
//
// A device with its own memory gets them in ascending order, and a request for up to EXPERT_WAVE in
// one wave. Both calls queue copies with `upload` and do not wait for them, so the back end must
// order its work:
// - a wave's kernels run after every copy that was queued by the time `next` returned it;
// - copies queued for a wave run after the kernels of the wave two before it, whose slots they may
//   overwrite. They leave alone the slots of the wave just before, which may still be running;
// - all waves of one request have ended before the next request, and before `run` returns.
struct expert_feed {
    void *context;
    // Called as soon as a route is known, with the distinct experts it needs in ascending order.
    // With `in_order` they are delivered in that order; otherwise those at hand may come first.
    void (*request)(void *context, int set, const int32_t *experts, int count, bool in_order);
    // Gives the next wave, or sets `*count` to 0 when all have been delivered; that last call may
    // be left out. In host memory it waits for the slots, which stay valid until the next call.
    enum status (*next)(void *context, int32_t *experts, void **slots, int *count,
                        struct error *error);
    // NULL where reading ahead cannot pay. Called after `request` in a step of one row, with a
    // guess at the next request's experts, the likeliest first.
    void (*expect)(void *context, int set, const int32_t *experts, int count);

    // The rest is for a device with its own memory, in place of waves, and is NULL unless host
    // memory holds every expert. None of its functions waits, or calls the back end.
    //
    // Before a step: gives each expert's slot on the device, or NULL. They hold until the set's
    // request has ended.
    void (*locate)(void *context, int set, void **slots);
    // As `request`, for at most 2 * EXPERT_WAVE experts, but the back end does the copies itself.
    void (*place)(void *context, int set, const int32_t *experts, int count,
                  struct expert_costs costs, struct expert_placement *places);
    // After `place`: sets a spare slot aside for a guess at the next request, which the back end
    // may start to copy. If that request has the expert, it is a miss with this slot. False for an
    // expert that is on the device, or if no slot can be spared.
    bool (*reserve)(void *context, int set, int32_t expert, struct expert_placement *placement);
    double bus_rate; // bytes a second that it should hold those copies to; or 0
};

// For a back end in host memory, where several layers' matrices take turns at the same addresses.
struct layer_feed {
    void *context;
    // Called before each op of a layer. Returns once that layer's matrices are in place.
    enum status (*load)(void *context, int layer, struct error *error);
};

// An expert's slot holds its packed parts one after another, in the order of `enum expert_part`.
struct bindings {
    void *const *matrices;            // [matrix_count]
    void *const *const *expert_slots; // [expert_set_count][count], or NULL with a feed
    const struct expert_feed *feed;
    const struct layer_feed *layers; // or NULL
};

static inline enum status bindings_load_layer(const struct bindings *bindings, const struct op *op,
                                              struct error *error) {
    const struct layer_feed *layers = bindings->layers;
    return layers && op->layer != NONE ? layers->load(layers->context, op->layer, error)
                                       : STATUS_OK;
}

// No batch exceeds these.
struct plan_limits {
    int rows[ROW_SET_COUNT];
    int sequences;
    int context; // positions are below this
};

struct backend;
struct plan;

struct backend_functions {
    void (*close)(struct backend *backend);
    // Called after a failure. Fails if the device is lost, so that nothing will work on it again.
    // NULL in a back end that cannot be lost.
    enum status (*check)(struct backend *backend, struct error *error);

    // Aligned to 256 bytes, with any contents.
    enum status (*alloc)(struct backend *backend, size_t size, void **address, struct error *error);
    void (*release)(struct backend *backend, void *address, size_t size);
    // Both return once the copy is complete.
    enum status (*write)(struct backend *backend, void *address, const void *data, size_t size,
                         struct error *error);
    enum status (*read)(struct backend *backend, void *data, const void *address, size_t size,
                        struct error *error);

    // NULL, unless a KV page is more than a run of bytes from `alloc`. Page i is then named
    // `*first` + i * `*stride`, and `release` takes `*first` and the size of all the pages.
    enum status (*alloc_pages)(struct backend *backend, int pool, size_t count, void **first,
                               size_t *stride, struct error *error);

    // For a feed: a GPU without them gets none. One without `upload` reads the pinned slots.
    // `pin` gives host memory, aligned to 256, that the device reads at full speed. `upload` queues
    // a copy from within it and returns at once. `finish_uploads` waits for all that are queued;
    // the feed may call it in mid-step, so no copy may depend on work that is not yet submitted.
    enum status (*pin)(struct backend *backend, size_t size, void **memory, struct error *error);
    void (*unpin)(struct backend *backend, void *memory, size_t size);
    enum status (*upload)(struct backend *backend, void *address, const void *pinned, size_t size,
                          struct error *error);
    enum status (*finish_uploads)(struct backend *backend, struct error *error);
    // NULL in a back end that never computes experts on the CPU. Multiplies the expert in a pinned
    // slot on both sides. Fails with STATUS_NUMERIC if the bits differ, and with STATUS_UNSUPPORTED
    // if the CPU cannot compute it at all.
    enum status (*probe_cpu)(struct backend *backend, const struct expert_set *set,
                             const void *slot, struct error *error);

    // A multiple of 256. Rows from a multiple r of PACK_ROWS on start at packed_size(r rows).
    size_t (*packed_size)(const struct backend *backend, struct encoding encoding, int rows,
                          int columns);
    // Rewrites a piece of a matrix into packed_size(its rows) bytes of host memory, aligned to 64.
    void (*pack)(const struct backend *backend, const struct slab *slab, void *packed);
    // Bytes that one KV cache takes in a page: a multiple of 256, arranged as the back end likes.
    size_t (*cache_size)(const struct backend *backend, const struct cache *cache);

    // Succeeds if the back end can run this op of the program, and otherwise names the limit that
    // it passes. NULL in a back end that runs every op.
    enum status (*supports)(const struct backend *backend, const struct program *program,
                            const struct op *op, struct error *error);
    // Device memory that `plan` would take.
    size_t (*plan_size)(const struct backend *backend, const struct program *program,
                        const struct plan_limits *limits);
    // Fuses ops and lays out scratch memory, or refuses by name what it cannot run. The program and
    // all that the bindings point to outlive the plan; the weights are written before the first
    // run.
    enum status (*plan)(struct backend *backend, const struct program *program,
                        const struct plan_limits *limits, const struct bindings *bindings,
                        struct plan **plan, struct error *error);
    void (*free_plan)(struct plan *plan);

    // Host memory, [rows][width], to fill before each run with a value that no op writes.
    float *(*input)(struct plan *plan, int value);
    // Runs one step to its end. Fills `candidates` [output rows][batch->candidates].
    enum status (*run)(struct plan *plan, const struct batch *batch, struct candidate *candidates,
                       struct error *error);
    // Copies rows of an exported value of the last run to `rows` [count][width].
    enum status (*fetch)(struct plan *plan, int value, int first, int count, float *rows,
                         struct error *error);
};

// Each back end's own state begins with this.
struct backend {
    const struct backend_functions *functions;
    const char *name;      // as quern_engine_options.device spells it
    char description[128]; // such as "AVX2, 8 threads"
    // The version of a GPU's driver. A back end that has one is checked at first use (src/check).
    char driver[64];
    // Goes up with any change to the layout of its KV pages or to the bits that it computes, so
    // that pages stored before the change are not found.
    int revision;
    bool host_memory;
    bool shared_memory; // not `host_memory`, yet taken from the host's: an integrated GPU
    // Of a device with its own memory: bytes free once opened, and taken by opening it.
    uint64_t free_memory, own_memory;
    // Of a GPU: its number, and how many from 0 on are fit to share a model. That may be left 0.
    int card, card_count;
    // In batches of up to this many rows, a row's results have the same bits whatever its
    // neighbours. The scheduler keeps generated rows in such batches.
    int repeatable_rows;
    int preferred_rows; // the batch size past which prompts get no faster
};

typedef enum status backend_opener(const struct backend_options *options, struct backend **backend,
                                   struct error *error);

// Calls `check`, if the back end has one.
enum status backend_check_device(struct backend *backend, struct error *error);
// The failure that `check` returns.
enum status backend_lost(const struct backend *backend, const char *cause, struct error *error);

// Whether the back end supports every op of the program.
enum status backend_check_program(const struct backend *backend, const struct program *program,
                                  struct error *error);

// For a back end that starts each head's matrix of an OP_HEAD_LINEAR on a whole tile of rows.
enum status backend_check_head_rows(const struct backend *backend, const struct program *program,
                                    const struct op *op, int tile_rows, struct error *error);

// For steps of at most `rows` rows.
struct plan_limits backend_narrow_limits(struct plan_limits limits, int rows);

// The most pages, of all pools, that one sequence's rows write or see in a step. At least 1.
int backend_sequence_pages(const struct program *program, const struct plan_limits *limits);
// Where a cache starts within a page of its pool.
size_t backend_cache_offset(const struct backend *backend, const struct program *program,
                            int cache);
// 0 for a pool in which the program has no cache.
size_t backend_page_size(const struct backend *backend, const struct program *program, int pool);

// Where a part starts within a slot. With EXPERT_PART_COUNT, the slot's size.
size_t backend_expert_offset(const struct backend *backend, const struct expert_set *set,
                             enum expert_part part);

// alloc, release, write and read for back ends that work in host memory.
enum status backend_host_alloc(struct backend *backend, size_t size, void **address,
                               struct error *error);
void backend_host_release(struct backend *backend, void *address, size_t size);
enum status backend_host_write(struct backend *backend, void *address, const void *data,
                               size_t size, struct error *error);
enum status backend_host_read(struct backend *backend, void *data, const void *address, size_t size,
                              struct error *error);

#endif

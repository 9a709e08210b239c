// The engine loads a model and wires the layers below it together. src/api calls it with checked
// arguments.
//
// Opening a model (engine.c) picks its back ends (devices.c, cards.c), builds the programs of the
// model and its drafter, divides the memory budget (memory_plan.c), loads the weights
// (engine_weights.c) and starts the scheduler.
// A tokenizer is opened separately (model_tokenizer.c), from the same files.
//
// A request enters through a session (session.c). On the caller's thread its chat is rendered and
// tokenized (chat.c), images and audio become soft tokens (prompt.c, engine_media.c), and the
// result becomes a scheduler job (request.c). On the scheduler's thread each sampled token is
// parsed into text, reasoning or tool calls (turn.c) and queued for the caller to read (events.c).
#ifndef QUERN_ENGINE_ENGINE_H
#define QUERN_ENGINE_ENGINE_H

#include "backends/pipeline/guest.h"
#include "engine/cards.h"
#include "engine/engine_media.h"
#include "engine/memory_plan.h"
#include "engine/table_warmer.h"
#include "models/adapters.h"
#include "models/checkpoint.h"
#include "program/layer_stream.h"
#include "runtime/schedule/scheduler.h"

// The public description, and the strings that it points to.
struct engine_description {
    quern_engine_info info;
    char architecture[64], device_name[128], weight_types[256], warning[1024];
    struct device_description {
        quern_device_info info;
        char name[128];
    } devices[CARD_LIMIT + 1];
    const quern_device_info *split[CARD_LIMIT + 1];
};

// The draft model of speculative decoding.
struct engine_drafter {
    struct checkpoint *checkpoint; // NULL when there is none, or it is the model's own MTP head
    struct program program;
    struct assistant links;
    const struct assistant *assistant; // `links`, if it is an assistant
    struct weights weights;
    struct pipeline_guest guest; // runs an assistant on the last of several GPUs
    struct executor executor;
    struct drafter *drafter;
};

struct quern_engine {
    struct checkpoint *checkpoint;
    struct adapters adapters;
    struct program program;
    bool built; // whether the programs of the model and its drafter are built
    struct pool *pool;
    struct file_watch files; // those that are read after loading
    struct cards cards;
    struct backend *cpu;     // beside GPUs with memory of their own; otherwise NULL
    struct backend *backend; // of those, the one for drafters and towers, and for a whole model
    struct pipeline split;   // zeroed unless the memory plan has devices
    struct memory_plan memory;
    struct engine_description description;
    struct expert_offload experts; // has no devices when all are resident
    struct offload_device expert_devices[CARD_LIMIT + 1];
    struct layer_stream *layers; // NULL unless some are read from disk in each step
    struct weights weights;      // zeroed in a split, whose devices have their own
    struct table_warmer warmer;
    struct executor executor;
    struct engine_drafter draft;
    struct engine_media *media;
    struct prefix_store *store; // NULL without a cache folder
    struct scheduler *scheduler;
};

// These do the work of the quern_engine_ functions; `options` is never NULL. `mock` is a back end
// for tests, or NULL; see device_choose.
enum status engine_open(const char *path, const quern_engine_options *options, backend_opener *mock,
                        quern_engine **engine, struct error *error);
void engine_close(quern_engine *engine);
enum status engine_plan(const char *path, const quern_engine_options *options,
                        quern_engine_info **info, struct error *error);
void engine_flush(quern_engine *engine);
enum status engine_check(quern_engine *engine, struct error *error);
enum status engine_reserve(quern_engine *engine, uint64_t bytes, int timeout_ms,
                           struct error *error);
void engine_release(quern_engine *engine, uint64_t bytes);
quern_engine_stats engine_read_stats(const quern_engine *engine);
void engine_profile(quern_engine *engine,
                    void (*report)(void *context, const quern_profile_entry *entry), void *context);

// As checkpoint_open, and watches its files.
enum status engine_open_checkpoint(quern_engine *engine, const char *path,
                                   struct checkpoint **checkpoint, struct error *error);
// The back end that runs the model itself.
struct backend *engine_model_backend(const quern_engine *engine);

// Loads what the memory plan keeps resident, and opens the caches and streams of the rest.
enum status engine_load_weights(quern_engine *engine, const quern_engine_options *options,
                                struct error *error);
void engine_free_weights(quern_engine *engine);
// Those of the model that lie on `engine->backend`.
struct weights *engine_last_weights(quern_engine *engine);
// Whether steps read experts or layers from the model's files.
bool engine_reads_weights(const quern_engine *engine);

// `prepare` builds the drafter's program, before memory is planned; `start` loads its weights.
enum status engine_prepare_drafter(quern_engine *engine, const char *path, int bits,
                                   struct error *error);
enum status engine_start_drafter(quern_engine *engine, struct error *error);
void engine_stop_drafter(quern_engine *engine);

// Fills in the names, sizes and weight types, and leaves the rest of the description alone.
void engine_describe_model(const struct model_config *config, const struct program *program,
                           const struct backend *backend, struct engine_description *description);
// Call this once memory has been planned.
void engine_describe(const struct quern_engine *engine, struct engine_description *description);

// Hashes all that decides a KV page's bytes, apart from its tokens: the weights, the config, the
// device, `bits`, `kv_bits` and where the model is split. Pages in a cache folder are named by it,
// so its definition must never change.
enum status engine_digest(const quern_engine *engine, const quern_engine_options *options,
                          struct prefix_files *files, struct digest *digest, struct error *error);

#endif

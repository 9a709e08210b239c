// Quern: a local language-model engine.
//
// An engine holds one model's weights on one device. A tokenizer turns text and chats into tokens.
// A session runs one request at a time on an engine; the engine batches its sessions' work and
// reuses any prefix of a prompt that it has computed before. Engines and tokenizers may be used
// from any number of threads, a session from one at a time.
//
// To generate text:
// 1. Load the model with quern_engine_open and quern_tokenizer_open.
// 2. Fill a request with quern_request_init, and set its `chat` or `tokens`.
// 3. Call quern_session_open and quern_session_start.
// 4. Call quern_session_next until it gives QUERN_EVENT_DONE or an error.
// The sections below follow that order. The later ones are for logits, tokenizing, inspecting a
// model, embeddings, servers, profiling and quantising.
//
// Structs that you pass in start with their size, so that later releases can add fields: zero the
// struct and set `size`, or call its init function. An earlier release refuses one that sets a
// field it lacks. Structs that the library hands out may grow at the end, so read only the fields
// of the release that is linked. Enums may gain values. quern_error, quern_token_score,
// quern_adapter and quern_text never change.
#ifndef QUERN_H
#define QUERN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QUERN_VERSION "1.0.0"
#define QUERN_API __attribute__((visibility("default")))

typedef struct quern_engine quern_engine;
typedef struct quern_tokenizer quern_tokenizer;
typedef struct quern_session quern_session;
typedef struct quern_embedder quern_embedder;

// The version of the library that is linked.
QUERN_API const char *quern_version(void);

// Releases memory that a function says it allocates.
QUERN_API void quern_free(void *memory);

// ---- Handle errors ------------------------------------------------------------------------------

typedef enum quern_status {
    QUERN_OK,
    QUERN_ERROR_ARGUMENT,    // the caller's input is wrong
    QUERN_ERROR_MEMORY,      // not enough host or device memory
    QUERN_ERROR_IO,          // a file cannot be read or written
    QUERN_ERROR_FORMAT,      // a file or document is damaged
    QUERN_ERROR_UNSUPPORTED, // well formed, but not something that Quern runs
    QUERN_ERROR_DEVICE,      // the device is missing or failed
    QUERN_ERROR_CONTEXT,     // the prompt does not fit the context
    QUERN_ERROR_NUMERIC,     // the model produced a value that is not finite
    QUERN_ERROR_CANCELLED,
} quern_status;

// Filled when a function does not return QUERN_OK. You may pass NULL instead. Where a message
// suggests a setting, it names a field of this header in backquotes: `context`, or `device=cpu`.
typedef struct quern_error {
    quern_status status;
    char message[1020]; // one line of UTF-8
} quern_error;

// ---- Load a model -------------------------------------------------------------------------------

// Told how many bytes of weights have been loaded, on the thread that opens the engine. Nonzero
// cancels. A dense model that is split between a GPU and the CPU reports nothing.
typedef int quern_load_progress(void *context, uint64_t done_bytes, uint64_t total_bytes);

// A LoRA adapter, as PEFT or mlx-lm saves it in a folder, or as a GGUF file.
typedef struct quern_adapter {
    const char *name; // by which requests choose it
    const char *path;
} quern_adapter;

// Zero in any field asks for the default.
typedef struct quern_engine_options {
    size_t size;
    // "auto", "cpu", "cuda", "metal", "vulkan" or "reference", which take as many GPUs as the model
    // needs; or GPUs by number, such as "cuda:1" or "cuda:0,cuda:1", which then share its layers.
    const char *device;
    uint64_t memory;       // budget in bytes for host memory; default: what is free
    uint64_t gpu_memory;   // likewise for all GPUs together
    int32_t threads;       // default: one per core
    int32_t context;       // most tokens in one sequence; default: the model's, or what fits
    int32_t bits;          // 4 or 8: quantise float weights while loading
    int32_t kv_bits;       // 16, 8 or 4: the width of cached keys and values
    int32_t batch_rows;    // most tokens in one step
    int32_t batch_outputs; // most rows of logits in one step
    int32_t parallel;      // most sessions that run together; others wait their turn
    int32_t profile;       // nonzero: time each op, for quern_engine_profile
    // A folder that keeps the prefix cache on disk, for later engines to reuse; default: none.
    const char *cache_dir;
    uint64_t cache_dir_limit; // in bytes; default: 8 GiB
    // The draft model for speculative decoding: Gemma 4's assistant, or a smaller model with the
    // same vocabulary. Default: drafts come from n-grams of the context, and from the model's own
    // head for multi-token prediction (MTP) if its files have one and it fits in memory.
    const char *draft_model;
    quern_load_progress *progress;
    void *progress_context;
    // For quern_engine_plan: GPU memory to count as free, because the engines that hold it would be
    // closed first.
    uint64_t gpu_memory_to_free;
    int64_t no_mtp;                // nonzero leaves a model's MTP head unloaded
    const quern_adapter *adapters; // at most 64
    size_t adapter_count;
    // For benchmarks: experts are copied to each GPU at no more than this many bytes a second, as
    // if over a slower bus. Default: no limit.
    uint64_t bus_rate;
} quern_engine_options;

// `path` is a model folder or a GGUF file. `options` may be NULL.
QUERN_API quern_status quern_engine_open(const char *path, const quern_engine_options *options,
                                         quern_engine **engine, quern_error *error);
// Close the engine's sessions first.
QUERN_API void quern_engine_close(quern_engine *engine);

typedef struct quern_tokenizer_options {
    size_t size;
    const char *chat_template; // Jinja source that replaces the model's own
} quern_tokenizer_options;

// `path` is a model folder or a GGUF file. `options` may be NULL. Reads no weights.
QUERN_API quern_status quern_tokenizer_open(const char *path,
                                            const quern_tokenizer_options *options,
                                            quern_tokenizer **tokenizer, quern_error *error);
QUERN_API void quern_tokenizer_close(quern_tokenizer *tokenizer);

// ---- Describe a request -------------------------------------------------------------------------

// A chat is a JSON object in the form that chat templates take:
//   {"messages": [{"role": "user", "content": "Hello"}], "tools": [...], "enable_thinking": true}
// Every member reaches the template as a variable; "add_generation_prompt" defaults to true, and
// "reasoning_effort" is a level such as "low", "medium" or "high", for models that have them. With
// "continue_final_message" the reply goes on from the last message's text. A content may be a list
// of parts: {"type": "text", "text": "..."}, {"type": "image"} and {"type": "audio"}. The last two
// only mark a place, with one placeholder token; a request's `media` fills it.

typedef struct quern_token_score {
    int32_t token;
    float value;
} quern_token_score;

typedef enum quern_tool_choice {
    QUERN_TOOLS_AUTO,     // the model decides
    QUERN_TOOLS_NONE,     // it sees the tools, but calls none
    QUERN_TOOLS_REQUIRED, // it answers with calls only
} quern_tool_choice;

typedef enum quern_media_kind {
    QUERN_MEDIA_IMAGE = 1,      // JPEG, PNG, WebP, HEIC, AVIF or GIF
    QUERN_MEDIA_AUDIO = 2,      // WAV, FLAC, MP3, Ogg, M4A or WebM
    QUERN_MEDIA_EMBEDDINGS = 4, // rows for any model, with no tokens put around them
} quern_media_kind;

// The placeholder of QUERN_MEDIA_EMBEDDINGS in a prompt of tokens.
enum { QUERN_TOKEN_EMBEDDINGS = -1 };

// One image, recording or run of embeddings. Set either `data`, a file's bytes, or `embeddings`.
typedef struct quern_media {
    size_t size;
    quern_media_kind kind;
    const char *name; // what errors call it; may be NULL
    const void *data;
    size_t data_size;
    // [embedding_rows][quern_engine_info.width], which enter the first layer unscaled. In an image
    // or audio they stand for the tower's output, but Qwen takes an image only as a file.
    const float *embeddings;
    size_t embedding_rows;
} quern_media;

typedef struct quern_request {
    size_t size;
    // The whole prompt, as tokens or as a chat. With a chat, reasoning is kept apart from text.
    const int32_t *tokens;
    size_t token_count;
    const char *chat;

    const char *const *stop; // strings that end the reply and are left out of it
    size_t stop_count;
    const quern_token_score *logit_bias; // added to those tokens' logits
    size_t logit_bias_count;

    // Sampling.
    uint64_t seed;            // the same seed and prompt give the same reply
    int32_t max_tokens;       // 0: until the model stops or the context is full
    int32_t ignore_end;       // nonzero: the model's end tokens do not stop it
    float temperature;        // 0: always the likeliest token
    int32_t top_k;            // 0: no limit
    float top_p;              // 1: no limit; 0: the likeliest token alone
    float min_p;              // 0: no limit
    float repetition_penalty; // 0 or 1: none; applies to tokens of the prompt and the reply
    float presence_penalty;   // 0: none; these two apply to tokens of the reply
    float frequency_penalty;
    int32_t logprobs;     // nonzero: report the model's log-probability of each token
    int32_t top_logprobs; // and of this many likeliest tokens, at most 20
    int32_t no_reuse;     // nonzero: neither read nor fill the prefix cache

    // A JSON Schema, as text, that the answer must match. Reasoning is not constrained.
    const char *response_schema;
    size_t thinking_budget; // most tokens of reasoning in a chat's reply; 0: no limit

    // For a chat with "tools". A call's arguments are constrained to its tool's schema. If that
    // cannot be fully enforced, a tool with "strict": true is refused, and any other gets a
    // quern_session_warning.
    const char *tool_name; // requires a call of this tool
    quern_tool_choice tool_choice;
    int32_t max_calls; // the reply ends after this many; 0: no limit, 1: no parallel calls

    // Nonzero turns off speculative decoding, which changes speed but never the answer.
    int64_t no_draft;

    // The nth image here takes the place of the chat's nth image part, or of the nth image
    // placeholder among the tokens; likewise for the other kinds. The counts must agree, and every
    // item's `size` must be the array's stride.
    const quern_media *media;
    size_t media_count;
    // Most tokens for one image, or 0 for the model's default. Gemma 4 takes 70, 140, 280 (its
    // default), 560 or 1120, and Qwen any number from 70 to 16000 (by default 1120).
    size_t image_budget;

    const int32_t *stop_tokens; // end the reply as the model's end tokens do, even with ignore_end
    size_t stop_token_count;
    // The tokens that spell one of these, with or without a space before it, are never generated.
    const char *const *bad_words;
    size_t bad_word_count;
    const char *cache_salt; // only requests with the same salt, or with none, share cached prefixes
    size_t penalty_window;  // penalties count only this many of the latest tokens; 0: all
    int64_t progress;       // nonzero: report a long prompt's QUERN_EVENT_PROGRESS

    // Instead of `response_schema`: the whole answer matches a regular expression, or is one of
    // these strings.
    const char *response_regex;
    const char *const *response_choices;
    size_t response_choice_count;
    const char *adapter; // the name of one of the engine's adapters; NULL for the model alone
} quern_request;

// Fills in the model's own sampling defaults and a fresh seed. Pass sizeof *request.
QUERN_API void quern_request_init(const quern_engine *engine, quern_request *request, size_t size);

// ---- Generate a reply ---------------------------------------------------------------------------

typedef enum quern_event_kind {
    QUERN_EVENT_NONE,      // the wait timed out
    QUERN_EVENT_TOKEN,     // a token was sampled; any text that it completes follows
    QUERN_EVENT_TEXT,      // a piece of the reply, in whole UTF-8 characters
    QUERN_EVENT_REASONING, // a piece of the model's thinking
    QUERN_EVENT_DONE,
    QUERN_EVENT_TOOL_CALL,      // a call starts; the text is the tool's name
    QUERN_EVENT_TOOL_ARGUMENTS, // a piece of its arguments: joined, a JSON object, unless cut short
    QUERN_EVENT_PROGRESS,       // a step has computed part of the prompt, and more remains
} quern_event_kind;

typedef enum quern_finish {
    QUERN_FINISH_END,         // the model ended its turn
    QUERN_FINISH_STOP_STRING, // the event's text is the string
    QUERN_FINISH_MAX_TOKENS,
    QUERN_FINISH_CONTEXT_FULL,
    QUERN_FINISH_CANCELLED,
} quern_finish;

typedef struct quern_event {
    quern_event_kind kind;
    double seconds;   // when it happened, on a monotonic clock
    const char *text; // never NULL, and followed by a NUL
    size_t text_length;

    // QUERN_EVENT_TOKEN
    int32_t token;
    float logprob;
    const quern_token_score *top_logprobs;
    int32_t top_logprob_count;

    // QUERN_EVENT_DONE
    quern_finish finish;
    int32_t prompt_tokens;
    int32_t cached_tokens; // of the prompt, taken from the prefix cache
    int32_t generated_tokens;
    double prefill_seconds; // from the first step to the first token
    double decode_seconds;  // from the first token to the last

    // QUERN_EVENT_TOOL_CALL and QUERN_EVENT_TOOL_ARGUMENTS: which of the reply's calls, from 0
    int32_t call_index;

    // The fields from here to `unfinished_call` are for QUERN_EVENT_DONE.
    // The longest prefix of the prompt that the cache knows, to within 32 tokens. It exceeds
    // `cached_tokens` when the sliding-window pages before that point have been evicted.
    int32_t matched_tokens;
    // The expert cache's counts after the first token; see quern_engine_stats.
    uint64_t expert_hits;
    uint64_t expert_misses;
    uint64_t expert_bytes_read;
    double expert_wait_seconds;
    int32_t drafted_tokens; // proposed by speculative decoding
    int32_t accepted_tokens;
    int32_t media_tokens;   // of the prompt
    int32_t encoded_tokens; // those that a tower had to compute
    double encode_seconds;  // the towers' time, less loading; part of `prefill_seconds`
    // As the `expert_` fields, for the expert cache on a GPU.
    uint64_t gpu_expert_hits;
    uint64_t gpu_expert_misses;
    uint64_t gpu_expert_bytes_copied;
    double gpu_expert_wait_seconds;
    int32_t preemptions; // see quern_engine_stats
    // Nonzero: the last call was cut short or is malformed, so its arguments are no JSON object.
    int32_t unfinished_call;

    // QUERN_EVENT_PROGRESS, which also sets `prompt_tokens`, `cached_tokens` and `prefill_seconds`:
    // how much of the prompt is done, cached tokens included. A preemption may set it back.
    int32_t computed_tokens;
} quern_event;

// Without a tokenizer a session takes and gives tokens only. Both must outlive the session.
QUERN_API quern_status quern_session_open(quern_engine *engine, const quern_tokenizer *tokenizer,
                                          quern_session **session, quern_error *error);
QUERN_API void quern_session_close(quern_session *session);

// Copies the request and decodes its media, but does not wait for the model. A request still
// running in this session is cancelled.
QUERN_API quern_status quern_session_start(quern_session *session, const quern_request *request,
                                           quern_error *error);

// One line that names what the request just started asks for but Quern cannot enforce, such as a
// keyword in the schema of a tool that is not strict; or NULL. Lasts until the next start.
QUERN_API const char *quern_session_warning(const quern_session *session);

// Waits for the next event, at most `timeout_ms` unless that is negative. The event lasts until the
// next call on this session. A request ends with QUERN_EVENT_DONE or with an error.
QUERN_API quern_status quern_session_next(quern_session *session, int timeout_ms,
                                          const quern_event **event, quern_error *error);

// Ends the running request within one step; loading a tower counts as one, as does running it on a
// GPU. Safe from any thread and from a signal handler.
QUERN_API void quern_session_cancel(quern_session *session);

// ---- Get logits ---------------------------------------------------------------------------------

// Receives the logits that follow token `index`. Nonzero cancels. It runs on the engine's thread,
// so it must not wait for any session of that engine.
typedef int quern_logits_sink(void *context, size_t index, const float *logits);

// Runs `tokens` from an empty context, `chunk` rows a step (0: as many as the engine allows), and
// returns when `sink` has had every row.
QUERN_API quern_status quern_session_logits(quern_session *session, const int32_t *tokens,
                                            size_t count, int32_t chunk, quern_logits_sink *sink,
                                            void *context, quern_error *error);

// The same for a request's prompt, media included: the rows are those of quern_request_tokenize.
QUERN_API quern_status quern_session_request_logits(quern_session *session,
                                                    const quern_request *request, int32_t chunk,
                                                    quern_logits_sink *sink, void *context,
                                                    quern_error *error);

// ---- Tokenize -----------------------------------------------------------------------------------

enum {
    QUERN_TOKENIZE_SPECIAL = 1, // text that spells a control token becomes that token
    QUERN_TOKENIZE_BOS = 2,     // start with exactly one BOS token, if the model uses one
};

// Allocates `*tokens`. The text must be UTF-8.
QUERN_API quern_status quern_tokenize(const quern_tokenizer *tokenizer, const char *text,
                                      size_t length, unsigned flags, int32_t **tokens,
                                      size_t *count, quern_error *error);

// The bytes of one token, which may be part of a character. Empty for an id without text.
QUERN_API const char *quern_token_bytes(const quern_tokenizer *tokenizer, int32_t token,
                                        size_t *length);

// Allocates `*text`: the prompt as the template writes it.
QUERN_API quern_status quern_chat_render(const quern_tokenizer *tokenizer, const char *chat,
                                         char **text, size_t *length, quern_error *error);

// Allocates `*tokens`. Only the template's own text becomes control tokens, never a message's.
QUERN_API quern_status quern_chat_tokenize(const quern_tokenizer *tokenizer, const char *chat,
                                           int32_t **tokens, size_t *count, quern_error *error);

// Allocates `*tokens`: the request's prompt as the model gets it, with one placeholder for each row
// of its media. It may exceed the context. Runs no tower; `tokenizer` may be NULL without a chat.
QUERN_API quern_status quern_request_tokenize(const quern_engine *engine,
                                              const quern_tokenizer *tokenizer,
                                              const quern_request *request, int32_t **tokens,
                                              size_t *count, quern_error *error);

// As quern_tokenize with both flags, for a prompt without a template. It works within the engine's
// memory budget, and gives QUERN_ERROR_CONTEXT as soon as a long text cannot fit the context.
QUERN_API quern_status quern_prompt_tokenize(const quern_engine *engine,
                                             const quern_tokenizer *tokenizer, const char *text,
                                             size_t length, int32_t **tokens, size_t *count,
                                             quern_error *error);

// ---- Inspect a model ----------------------------------------------------------------------------

typedef enum quern_task {
    QUERN_TASK_GENERATE, // with an engine
    QUERN_TASK_EMBED,    // these two with an embedder
    QUERN_TASK_RERANK,
} quern_task;

// What a model is for. Reads no weights.
QUERN_API quern_status quern_model_task(const char *path, quern_task *task, quern_error *error);

// Sets `*uses` to nonzero if Quern runs towers for the architecture of this GGUF file, so that its
// mmproj file is worth having. Reads only the header.
QUERN_API quern_status quern_gguf_uses_mmproj(const char *path, int *uses, quern_error *error);

// One device's part of a model whose layers are split.
typedef struct quern_device_info {
    const char *device; // these two as in quern_engine_info
    const char *device_name;
    int32_t card; // a GPU's number
    int32_t layers;
    uint64_t memory_budget;
    uint64_t weight_bytes;
    uint64_t scratch_bytes;
    uint64_t kv_bytes_limit;
    int32_t experts;      // of its layers
    int32_t expert_slots; // how many of them it holds at a time
} quern_device_info;

// With several GPUs, the sizes on "the device" are sums over them.
typedef struct quern_engine_info {
    const char *architecture; // such as "gemma4"
    const char *device;       // "cpu", "cuda", "metal", "vulkan" or "reference"
    const char *device_name;  // such as "AVX2, 8 threads"
    const char *weight_types; // such as "Q4_K, Q6_K", most bytes first
    uint64_t parameters;
    uint64_t weight_bytes;       // resident on the device
    uint64_t step_bytes;         // weights that are read to decode one token
    uint64_t scratch_bytes;      // working memory of a step
    uint64_t kv_bytes_per_token; // of the layers without a sliding window
    uint64_t kv_bytes_limit;     // the most that the KV cache may grow to
    uint64_t memory_budget;      // of the device that holds the weights
    int32_t vocabulary;          // logits in a row
    int32_t context;
    int32_t layers;
    int32_t threads;
    int32_t batch_rows;
    int32_t parallel;
    int32_t experts; // of all layers together
    // Nonzero when not all experts fit in memory: how many host memory caches during one short
    // reply. The rest are read from disk as needed.
    int32_t expert_slots;
    int32_t media; // QUERN_MEDIA_IMAGE and QUERN_MEDIA_AUDIO, for the towers that the model has
    int32_t image_token, audio_token; // their placeholders, or -1
    int32_t width;                    // floats in a row of embeddings
    // Weights of the towers (the image and audio encoders). They are loaded on first use, into
    // memory taken from the KV cache. Only quern_engine_plan fills these; 0 for a tower that is
    // absent or cannot be read.
    uint64_t image_tower_bytes;
    uint64_t audio_tower_bytes;
    int32_t gpu_expert_slots; // experts that a GPU caches, out of those in host memory
    int32_t gpu_layers;       // nonzero when only so many fit on the GPU; the CPU runs the rest
    // Of host memory, when that holds experts or layers beside a GPU; zero otherwise.
    uint64_t host_memory_budget;
    uint64_t host_weight_bytes;
    uint64_t reserve_limit;  // the most that quern_engine_reserve grants in all
    const char *warning;     // why "auto" skipped a GPU, or that layers stay on disk; or NULL
    uint64_t sequence_bytes; // the KV cache of one sequence that fills the context
    // With a GPU that has memory of its own: what the engine takes of `memory`, apart from
    // `host_weight_bytes` and reservations. Zero otherwise.
    uint64_t host_overhead_bytes;
    quern_task task;
    int32_t dimensions; // of an embedder's vectors; 1 for a reranker
    // Where several GPUs, or GPUs and the CPU, share the layers: each device, in the layers' order.
    const quern_device_info *const *split;
    int32_t split_count;
    int32_t disk_layers; // the last so many do not fit in memory, and are read in every step
} quern_engine_info;

// Lasts as long as the engine.
QUERN_API const quern_engine_info *quern_engine_describe(const quern_engine *engine);

// What quern_engine_open would decide, without reading the weights. Allocates `*info`.
QUERN_API quern_status quern_engine_plan(const char *path, const quern_engine_options *options,
                                         quern_engine_info **info, quern_error *error);

enum {
    QUERN_CHAT_TOOLS = 1,    // the template shows tools, and Quern can read the model's calls
    QUERN_CHAT_THINKING = 2, // replies may have reasoning
};

// Those of the flags above that hold for this model and template.
QUERN_API unsigned quern_chat_features(const quern_tokenizer *tokenizer);

// ---- Embed and rerank ---------------------------------------------------------------------------

// An embedder holds a model that embeds or reranks, and its tokenizer. Any number of threads may
// use it at once, and their texts share steps. Of the options, those for the KV cache and for
// drafts do not apply, and `context` defaults to the length that the model's publisher chose.
QUERN_API quern_status quern_embedder_open(const char *path, const quern_engine_options *options,
                                           quern_embedder **embedder, quern_error *error);
// No call may be under way.
QUERN_API void quern_embedder_close(quern_embedder *embedder);

// As for an engine. An embedder takes `weight_bytes` and `scratch_bytes`, and has no KV cache.
QUERN_API const quern_engine_info *quern_embedder_describe(const quern_embedder *embedder);
QUERN_API quern_status quern_embedder_plan(const char *path, const quern_engine_options *options,
                                           quern_engine_info **info, quern_error *error);
// The name of each of the model's prompts, such as "query"; NULL after the last.
QUERN_API const char *quern_embedder_prompt_name(const quern_embedder *embedder, size_t index);

// Set either `text` or `tokens`. Text is UTF-8, and never becomes a special token. Tokens are taken
// as they are, with no prompt and no special tokens put around them.
typedef struct quern_text {
    const char *text;
    const int32_t *tokens;
    size_t length; // in bytes or in tokens
} quern_text;

typedef int quern_cancel_check(void *context);

typedef struct quern_embed_request {
    size_t size;
    const quern_text *texts;
    size_t text_count;
    const quern_text *query; // for quern_rerank alone
    // What goes before each text, or before the query: this text, or the model's prompt of this
    // name, or else its default prompt if it has one. A reranker that follows instructions takes it
    // as its instruction.
    const char *prompt;
    const char *prompt_name;
    int32_t dimensions;   // keep only the first so many; 0: all
    int32_t truncate;     // nonzero: cut a text that is too long; 0: give QUERN_ERROR_CONTEXT
    int64_t unnormalized; // nonzero: do not scale each vector to length 1
    // NULL, or called on the caller's thread after each step. Nonzero cancels.
    quern_cancel_check *cancelled;
    void *context;
} quern_embed_request;

// Set `size` first.
typedef struct quern_embed_usage {
    size_t size;
    size_t tokens;      // that the model read, special ones included
    size_t truncated;   // texts that were cut
    size_t failed_text; // the index of the text that an error is about, or SIZE_MAX
} quern_embed_usage;

// Fills `vectors` [text_count][dimensions]. `usage` may be NULL.
QUERN_API quern_status quern_embed(quern_embedder *embedder, const quern_embed_request *request,
                                   float *vectors, quern_embed_usage *usage, quern_error *error);
// Fills `scores` [text_count] with the logit that each text answers the query. Higher is better.
QUERN_API quern_status quern_rerank(quern_embedder *embedder, const quern_embed_request *request,
                                    float *scores, quern_embed_usage *usage, quern_error *error);

// ---- Run a server -------------------------------------------------------------------------------

typedef struct quern_engine_stats {
    size_t size;
    uint64_t steps;
    uint64_t prompt_tokens; // of all requests, cached ones included
    uint64_t cached_tokens;
    uint64_t generated_tokens;
    uint64_t kv_bytes_active; // held by running requests
    uint64_t kv_bytes_cached; // held only by the prefix cache
    int32_t running;
    int32_t waiting;
    // The expert cache in host memory, when not all experts fit; a miss is read from disk. An
    // expert counts once in a step, however many rows use it.
    uint64_t expert_hits;
    uint64_t expert_misses;
    uint64_t expert_bytes_read;
    double expert_wait_seconds;
    uint64_t cache_dir_errors; // pages that could not be written there, or were damaged
    // The expert cache on a GPU. Each of its misses is one of the hits or misses above.
    uint64_t gpu_expert_hits;
    uint64_t gpu_expert_misses;
    uint64_t gpu_expert_bytes_copied;
    double gpu_expert_wait_seconds; // time spent copying, estimated from a sample
    uint64_t preemptions; // times that a request lost its KV pages and had to compute them again
} quern_engine_stats;

// Set `stats->size` first. Never waits for a step.
QUERN_API void quern_engine_read_stats(const quern_engine *engine, quern_engine_stats *stats);

// Waits until the KV pages of finished requests are written to `cache_dir`, or counted in
// `cache_dir_errors`. Running requests pause meanwhile. Closing the engine also writes them, but
// cannot report errors.
QUERN_API void quern_engine_flush(quern_engine *engine);

// Fails once a model file that the engine still reads has changed on disk, or a request has found
// that a GPU is lost. Every request then fails likewise, until the model is opened again. Never
// waits for a step.
QUERN_API quern_status quern_engine_check(quern_engine *engine, quern_error *error);

// Charges host memory of your own, such as the body of a request, to the engine's budget. The KV
// cache shrinks to pay for it, as far as running requests allow. Fails with QUERN_ERROR_MEMORY if
// the memory is not free within `timeout_ms` (negative for no limit), or at once if it exceeds
// `reserve_limit`. Give it back with quern_engine_release.
QUERN_API quern_status quern_engine_reserve(quern_engine *engine, uint64_t bytes, int timeout_ms,
                                            quern_error *error);
QUERN_API void quern_engine_release(quern_engine *engine, uint64_t bytes);

// ---- Profile ------------------------------------------------------------------------------------

typedef struct quern_profile_entry {
    const char *name;
    double seconds;
    double bytes;
    double multiply_adds;
} quern_profile_entry;

// Reports the work since the last call, one entry for each kind of op in the model. Call it while
// no request runs, on an engine opened with `profile`.
QUERN_API void quern_engine_profile(quern_engine *engine,
                                    void (*report)(void *context, const quern_profile_entry *entry),
                                    void *context);

// ---- Check a device -----------------------------------------------------------------------------

// Zero in any field asks for the default.
typedef struct quern_check_options {
    size_t size;
    const char *device; // as in quern_engine_options; "auto" is the first device that is present
    int64_t threads;    // default: one per core
    // Called on the caller's thread with each line of a report for people to read, without a
    // newline.
    void (*report)(void *context, const char *line);
    void *context;
} quern_check_options;

// Compares every op and weight type, and a tiny model, with the "reference" device. Fails with
// QUERN_ERROR_DEVICE, and names the op, if a result is wrong. `options` may be NULL.
//
// Opening or planning a model runs a short form of this on a GPU, driver and build that it has not
// met, and does not use a GPU that fails. Both keep their verdict in the user's cache folder.
QUERN_API quern_status quern_check(const quern_check_options *options, quern_error *error);

// ---- Quantise a model ---------------------------------------------------------------------------

typedef struct quern_quantize_report {
    uint64_t weight_bytes; // of the new file of weights
    // With calibration: how the new model compares with the original, on text that was held out.
    uint64_t held_out_tokens;
    double kl;            // the mean KL divergence, in nats
    double top_agreement; // the share of tokens after which both find the same one likeliest
} quern_quantize_report;

// Zero in any field asks for the default.
typedef struct quern_quantize_options {
    size_t size;
    int32_t bits;       // 2, 3, 4, 5, 6 or 8; default 4
    int32_t group_size; // weights that share a scale: 32, 64 or 128; default 64. Not for GGUF
    int32_t threads;    // default: one per core
    // Called on the caller's thread with bytes of the source, afresh in each pass. Nonzero cancels.
    int (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
    // A UTF-8 text to run the model on, so that rounding errors make up for each other. This loads
    // OpenBLAS, and sets it to one thread of its own until the call returns.
    const char *calibration;
    size_t calibration_length;
    // In place of `bits`, with calibration: the most that the output may take.
    uint64_t most_bytes;
    void (*pass)(void *context, const char *description); // called as each pass starts
    quern_quantize_report *report;                        // filled in on success
} quern_quantize_options;

// Writes the unquantised safetensors model at `path` as a GGUF file if `out` ends in ".gguf", and
// otherwise as an MLX folder. `out` must be absent or an empty folder, and stays so on failure.
// `options` may be NULL.
QUERN_API quern_status quern_quantize(const char *path, const char *out,
                                      const quern_quantize_options *options, quern_error *error);

#ifdef __cplusplus
}
#endif

#endif

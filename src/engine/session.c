#include "engine/session.h"

#include "base/system.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void add_end_tokens(quern_session *session, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++)
        session->end_tokens[session->end_token_count++] = tokens[i];
}

enum status session_open(quern_engine *engine, const quern_tokenizer *tokenizer,
                         quern_session **opened, struct error *error) {
    quern_session *session = *opened = calloc(1, sizeof *session);
    if (!session)
        return FAIL_MEMORY(error);
    session->engine = engine;
    session->tokenizer = tokenizer;
    const struct generation_config *model = &checkpoint_config(engine->checkpoint)->generation;
    add_end_tokens(session, model->end_tokens, model->end_token_count);
    if (tokenizer)
        add_end_tokens(session, tokenizer->end_tokens, tokenizer->end_token_count);
    events_init(&session->events, &engine->scheduler->budget);
    return STATUS_OK;
}

void session_cancel(quern_session *session) {
    atomic_store(&session->cancelled, true);
}

void session_reset(quern_session *session) {
    session_cancel(session);
    events_wait_for_end(&session->events);
    request_free_job(&session->job);
    prompt_free(&session->prompt);
    turn_close(&session->turn);
    buffer_free(&session->stop_tokens);
    session->active = false;
    session->delivery = STATUS_OK;
    atomic_store(&session->cancelled, false);
}

void session_close(quern_session *session) {
    if (!session)
        return;
    session_reset(session);
    events_free(&session->events);
    free(session);
}

// The functions named on_ are the job's hooks, which run on the scheduler's thread.

static void on_reply_piece(void *context, const struct reply_piece *piece) {
    static const quern_event_kind kinds[] = {[REPLY_TEXT] = QUERN_EVENT_TEXT,
                                             [REPLY_REASONING] = QUERN_EVENT_REASONING,
                                             [REPLY_CALL] = QUERN_EVENT_TOOL_CALL,
                                             [REPLY_ARGUMENTS] = QUERN_EVENT_TOOL_ARGUMENTS};
    quern_session *session = context;
    quern_event event = {.kind = kinds[piece->kind],
                         .seconds = session->job.last_token,
                         .text = piece->text,
                         .text_length = piece->length,
                         .call_index = piece->call};
    if (session->delivery == STATUS_OK)
        session->delivery = events_push(&session->events, &event, &session->delivery_error);
}

static enum status check_delivery(const quern_session *session, struct error *error) {
    if (session->delivery != STATUS_OK)
        *error = session->delivery_error;
    return session->delivery;
}

static bool is_among(int32_t token, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

static enum status on_mask(void *context, const uint32_t **mask, struct error *error) {
    quern_session *session = context;
    return guide_mask(session->turn.guide, mask, error);
}

static enum status on_token(void *context, const struct choice *choice, bool *stop,
                            struct error *error) {
    quern_session *session = context;
    quern_token_score top[TOP_LOGPROB_LIMIT];
    for (int i = 0; i < choice->top_count; i++)
        top[i] = (quern_token_score){choice->top[i].token, choice->top[i].logit};
    quern_event event = {.kind = QUERN_EVENT_TOKEN,
                         .seconds = session->job.last_token,
                         .token = choice->token,
                         .logprob = choice->logprob,
                         .top_logprobs = top,
                         .top_logprob_count = choice->top_count};
    TRY(events_push(&session->events, &event, error));
    if (is_among(choice->token, (const int32_t *)session->stop_tokens.data,
                 session->stop_tokens.length / sizeof(int32_t))) {
        *stop = true;
    } else if (is_among(choice->token, session->end_tokens, session->end_token_count)) {
        *stop = !session->ignore_end;
    } else if (session->turn.reply) {
        TRY(turn_push(&session->turn, choice->token, error));
        *stop = reply_is_over(session->turn.reply);
    }
    return check_delivery(session, error);
}

static enum status on_progress(void *context, struct error *error) {
    quern_session *session = context;
    const struct job *job = &session->job;
    double now = system_seconds();
    quern_event event = {.kind = QUERN_EVENT_PROGRESS,
                         .seconds = now,
                         .prompt_tokens = job->sequence.prompt_length,
                         .cached_tokens = job->cached_tokens,
                         .prefill_seconds = now - job->started,
                         .computed_tokens = job->sequence.computed};
    return events_push(&session->events, &event, error);
}

static void on_announce(void *context) {
    quern_session *session = context;
    events_announce(&session->events);
}

static void on_finish(void *context) {
    quern_session *session = context;
    struct job *job = &session->job;
    if (session->turn.reply && job->end != JOB_FAILED &&
        (reply_finish(session->turn.reply, &job->error) != STATUS_OK ||
         check_delivery(session, &job->error) != STATUS_OK))
        job->end = JOB_FAILED;
    events_end(&session->events);
}

static void submit(quern_session *session, struct job_hooks hooks) {
    hooks.context = session;
    hooks.announce = on_announce;
    hooks.finish = on_finish;
    session->job.hooks = hooks;
    session->job.cancelled = &session->cancelled;
    events_begin(&session->events);
    scheduler_submit(session->engine->scheduler, &session->job);
}

static enum status open_turn(quern_session *session, const quern_request *request,
                             struct error *error) {
    struct turn_setting setting = {.tokenizer = session->tokenizer,
                                   .vocabulary = session->engine->executor.vocabulary,
                                   .end_tokens = session->end_tokens,
                                   .end_token_count = session->end_token_count,
                                   .sink = on_reply_piece,
                                   .context = session};
    // The model's own stop strings end a reply as its end tokens do.
    const struct generation_config *model =
        &checkpoint_config(session->engine->checkpoint)->generation;
    struct buffer stops = {0};
    buffer_append(&stops, request->stop, request->stop_count * sizeof *request->stop);
    if (!request->ignore_end)
        buffer_append(&stops, model->stops, (size_t)model->stop_count * sizeof *model->stops);
    quern_request merged = *request;
    merged.stop = (const char *const *)stops.data;
    merged.stop_count = stops.length / sizeof *merged.stop;
    enum status status = buffer_check(&stops, error);
    if (status == STATUS_OK)
        status = turn_open(&session->turn, &merged, &setting, error);
    buffer_free(&stops);
    return status;
}

static enum status start_generating(quern_session *session, const quern_request *request,
                                    struct error *error) {
    TRY(engine_check(session->engine, error));
    session->turn.chat.bounds = prompt_bounds_of(session->engine, true);
    if (session->tokenizer)
        TRY(open_turn(session, request, error));
    else if (turn_is_needed(request) || request->bad_word_count)
        return FAIL(error, STATUS_ARGUMENT,
                    "a chat, a schema, stop strings and bad words need a session that was opened "
                    "with a tokenizer");
    TRY(prompt_make(&session->prompt, session->engine, request, &session->turn.chat, true, error));
    TRY(request_generating_job(session->engine, request, &session->prompt, &session->job, error));
    TRY(request_ban_words(session->tokenizer, request, &session->job.sampler, error));
    buffer_append(&session->stop_tokens, request->stop_tokens,
                  request->stop_token_count * sizeof *request->stop_tokens);
    TRY(buffer_check(&session->stop_tokens, error));
    session->max_tokens = request->max_tokens;
    session->ignore_end = request->ignore_end;
    session->active = true;
    submit(session, (struct job_hooks){.mask = session->turn.guide ? on_mask : NULL,
                                       .token = on_token,
                                       .progress = request->progress ? on_progress : NULL});
    return STATUS_OK;
}

enum status session_start(quern_session *session, const quern_request *request,
                          struct error *error) {
    assert(!session->active);
    enum status status = start_generating(session, request, error);
    if (status != STATUS_OK)
        prompt_free(&session->prompt);
    return status;
}

const char *session_warning(const quern_session *session) {
    return session->turn.warning.length ? session->turn.warning.data : NULL;
}

static quern_event summarise(const quern_session *session) {
    const struct job *job = &session->job;
    const char *stop = session->turn.reply ? reply_stop_string(session->turn.reply) : NULL;
    int generated = job->sequence.length - job->sequence.prompt_length;
    int media_tokens = 0;
    for (int i = 0; i < job->soft.count; i++)
        media_tokens += job->soft.spans[i].count;
    quern_finish finish = stop                               ? QUERN_FINISH_STOP_STRING
                          : job->end == JOB_STOPPED          ? QUERN_FINISH_END
                          : job->end == JOB_CANCELLED        ? QUERN_FINISH_CANCELLED
                          : generated == session->max_tokens ? QUERN_FINISH_MAX_TOKENS
                                                             : QUERN_FINISH_CONTEXT_FULL;
    const struct tier_counts *host = &job->decode_experts.tiers[TIER_HOST];
    const struct tier_counts *gpu = &job->decode_experts.tiers[TIER_DEVICE];
    return (quern_event){.kind = QUERN_EVENT_DONE,
                         .seconds = system_seconds(),
                         .text = stop ? stop : "",
                         .text_length = stop ? strlen(stop) : 0,
                         .finish = finish,
                         .unfinished_call =
                             session->turn.reply && reply_has_unfinished_call(session->turn.reply),
                         .prompt_tokens = job->sequence.prompt_length,
                         .cached_tokens = job->cached_tokens,
                         .generated_tokens = generated,
                         .prefill_seconds = generated ? job->first_token - job->started : 0,
                         .decode_seconds = job->last_token - job->first_token,
                         .matched_tokens = job->matched_tokens,
                         .drafted_tokens = job->drafted_tokens,
                         .accepted_tokens = job->accepted_tokens,
                         .media_tokens = media_tokens,
                         .encoded_tokens = job->encoded_tokens,
                         .encode_seconds = job->encode_seconds,
                         .expert_hits = host->hits,
                         .expert_misses = host->misses,
                         .expert_bytes_read = host->bytes,
                         .expert_wait_seconds = host->wait_seconds,
                         .gpu_expert_hits = gpu->hits,
                         .gpu_expert_misses = gpu->misses,
                         .gpu_expert_bytes_copied = gpu->bytes,
                         .gpu_expert_wait_seconds = gpu->wait_seconds,
                         .preemptions = job->preemptions};
}

static enum status job_status(const struct job *job, struct error *error) {
    if (job->end != JOB_FAILED)
        return STATUS_OK;
    assert(job->error.status != STATUS_OK);
    *error = job->error;
    return error->status;
}

enum status session_next(quern_session *session, int timeout_ms, const quern_event **event,
                         struct error *error) {
    session->last = (quern_event){.kind = QUERN_EVENT_NONE, .text = ""};
    *event = &session->last;
    if (!session->active)
        return FAIL(error, STATUS_ARGUMENT, "the session has no request to read from");
    bool ended;
    const quern_event *next = events_next(&session->events, timeout_ms, &ended);
    if (next)
        *event = next;
    if (next || !ended)
        return STATUS_OK;
    session->active = false;
    if (session->job.end != JOB_FAILED)
        session->last = summarise(session);
    prompt_free(&session->prompt); // an idle session holds no media
    return job_status(&session->job, error);
}

static bool on_logits(void *context, int position, const float *logits) {
    quern_session *session = context;
    return session->sink(session->sink_context, (size_t)position, logits) == 0;
}

static enum status prepare_scoring(quern_session *session, const quern_request *request,
                                   int32_t chunk, struct error *error) {
    TRY(engine_check(session->engine, error));
    session->turn.chat.bounds = prompt_bounds_of(session->engine, true);
    if (request->chat)
        TRY(chat_prompt_read(session->tokenizer, request->chat, &session->turn.chat, error));
    TRY(prompt_make(&session->prompt, session->engine, request, &session->turn.chat, true, error));
    return request_scoring_job(session->engine, request, &session->prompt, chunk, &session->job,
                               error);
}

enum status session_logits(quern_session *session, const quern_request *request, int32_t chunk,
                           quern_logits_sink *sink, void *context, struct error *error) {
    assert(!session->active);
    enum status status = prepare_scoring(session, request, chunk, error);
    if (status == STATUS_OK) {
        session->sink = sink;
        session->sink_context = context;
        submit(session, (struct job_hooks){.logits = on_logits});
        events_wait_for_end(&session->events);
        status = session->job.end == JOB_CANCELLED ? FAIL(error, STATUS_CANCELLED, "cancelled")
                                                   : job_status(&session->job, error);
    }
    prompt_free(&session->prompt);
    return status;
}

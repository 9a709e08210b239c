// A tokenizer as GGUF's lists: the reverse of from_lists.c.
#include "base/numbers.h"
#include "text/tokenizer/parts.h"

#include <stdio.h>
#include <string.h>

struct listing {
    const struct tokenizer *tokenizer;
    int32_t *formed; // [merges]: the token that each forms; at first 1 + that, or 0 if it is unused
    uint32_t *cuts;  // [merges]: the length of its left part
    bool is_gemma4;
    char room[TOKEN_LENGTH_LIMIT + 2];
};

static bool spells_byte(const char *text, size_t length) {
    return length == strlen("<0x00>") && !memcmp(text, "<0x", 3) && text[5] == '>';
}

// llama.cpp hides control tokens from its parser of replies, which must see these.
static bool marks_gemma4_reply(const char *text, size_t length) {
    static const char *const marks[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                        "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                        "<|\"|>"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (length == strlen(marks[i]) && !memcmp(text, marks[i], length))
            return true;
    return false;
}

static enum token_type type_of(const struct listing *listing, int32_t id, const char *text) {
    const struct bpe *bpe = &listing->tokenizer->bpe;
    const struct token *token = vocabulary_token(&bpe->vocabulary, id);
    if (listing->is_gemma4 && marks_gemma4_reply(text, token->spelling_length))
        return TOKEN_USER_DEFINED;
    if (id == bpe->unknown && !listing->is_gemma4)
        return TOKEN_UNKNOWN;
    if (bpe->byte_fallback && spells_byte(text, token->spelling_length))
        return TOKEN_BYTE;
    if (token->flags & TOKEN_IS_CONTROL)
        return TOKEN_CONTROL;
    // llama.cpp looks for these before it has replaced the spaces, so runs of them are left to
    // merges.
    bool spaced =
        bpe->byte_fallback && memmem(text, token->spelling_length, SPACE_MARK, strlen(SPACE_MARK));
    return token->flags & TOKEN_IS_ADDED && !spaced ? TOKEN_USER_DEFINED : TOKEN_NORMAL;
}

static struct listed_token list_token(void *context, size_t index) {
    struct listing *listing = context;
    const struct bpe *bpe = &listing->tokenizer->bpe;
    const struct token *token = vocabulary_token(&bpe->vocabulary, (int32_t)index);
    if (!token || !token->spelling_length) {
        int length = snprintf(listing->room, sizeof listing->room, "[PAD%zu]", index);
        return (struct listed_token){listing->room, (size_t)length, TOKEN_UNUSED, 0};
    }
    // SentencePiece merges into the token of the highest score first.
    const struct merge *merges = (const struct merge *)bpe->vocabulary.merges.data;
    uint32_t first = MERGE_COUNT_LIMIT;
    for (uint32_t link = token->rank; link; link = merges[link - 1].next)
        first = MIN(first, link);
    const char *text = bpe->vocabulary.pool.data + token->spelling;
    return (struct listed_token){text, token->spelling_length,
                                 type_of(listing, (int32_t)index, text), -(float)first};
}

static const char *list_merge(void *context, size_t index, size_t *length) {
    struct listing *listing = context;
    const struct vocabulary *vocabulary = &listing->tokenizer->bpe.vocabulary;
    const struct token *token = vocabulary_token(vocabulary, listing->formed[index]);
    const char *text = vocabulary->pool.data + token->spelling;
    size_t cut = listing->cuts[index];
    memcpy(listing->room, text, cut);
    listing->room[cut] = ' ';
    memcpy(listing->room + cut + 1, text + cut, token->spelling_length - cut);
    *length = token->spelling_length + 1u;
    return listing->room;
}

// Merges are filed under the tokens that they form. Returns how many there are, in order of rank.
static size_t sort_merges(struct listing *listing, size_t count) {
    const struct vocabulary *vocabulary = &listing->tokenizer->bpe.vocabulary;
    const struct merge *merges = (const struct merge *)vocabulary->merges.data;
    for (int32_t id = 0; id < vocabulary_size(vocabulary); id++)
        for (uint32_t link = vocabulary_token(vocabulary, id)->rank; link;
             link = merges[link - 1].next)
            listing->formed[link - 1] = 1 + id;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (listing->formed[i]) {
            listing->cuts[kept] = merges[i].left_length;
            listing->formed[kept++] = listing->formed[i] - 1;
        }
    return kept;
}

// GGUF names a scheme and not its steps, so a text shows whether anything was lost.
static enum status check_lists(const struct tokenizer *tokenizer,
                               const struct tokenizer_lists *lists, struct error *error) {
    static const char text[] =
        "It's 12345.67  times\tthe ÉCOLE's naïve\n\n  x[i]+=1; 日本語 🙂 Привет \r\n";
    struct tokenizer *again;
    struct buffer ids[2] = {0};
    TRY(tokenizer_from_lists(lists, &again, error));
    enum status status = STATUS_OK;
    for (int i = 0; i < 2 && status == STATUS_OK; i++)
        status = tokenizer_encode(i ? again : tokenizer, text, strlen(text), NULL, &ids[i], error);
    if (status == STATUS_OK &&
        (ids[0].length != ids[1].length ||
         (ids[0].length && memcmp(ids[0].data, ids[1].data, ids[0].length) != 0)))
        status = FAIL(error, STATUS_UNSUPPORTED, "in GGUF it would cut text otherwise");
    buffer_free(&ids[0]);
    buffer_free(&ids[1]);
    tokenizer_free(again);
    return status;
}

enum status tokenizer_to_lists(const struct tokenizer *tokenizer, int32_t count,
                               struct arena *arena, struct tokenizer_lists *lists,
                               struct error *error) {
    const struct bpe *bpe = &tokenizer->bpe;
    if (tokenizer->model != MODEL_BPE || bpe->vocabulary.ranked_by_score)
        return FAIL(error, STATUS_UNSUPPORTED, "it is not byte-pair encoding with listed merges");
    size_t merges = bpe->vocabulary.merges.length / sizeof(struct merge), length;
    const char *pre = bpe->byte_fallback ? "default" : tokenizer_scheme(tokenizer, &length);
    if (!pre)
        return FAIL(error, STATUS_UNSUPPORTED, "GGUF has no name for the way that it splits words");
    struct listing *listing = arena_alloc(arena, 1, sizeof *listing);
    if (!listing || !(listing->formed = arena_alloc(arena, merges + 1, sizeof(int32_t))) ||
        !(listing->cuts = arena_alloc(arena, merges + 1, sizeof(uint32_t))) ||
        (!bpe->byte_fallback && !(pre = arena_copy(arena, pre, length))))
        return FAIL_MEMORY(error);
    listing->tokenizer = tokenizer;
    // Gemma 4 lists its merges, and other tokenizers of its kind have only scores.
    listing->is_gemma4 = bpe->byte_fallback && !tokenizer->adds_space && merges &&
                         tokenizer_find_added(tokenizer, "<turn|>") >= 0;
    bool by_score = bpe->byte_fallback && !listing->is_gemma4;
    *lists = (struct tokenizer_lists){.model = by_score             ? "llama"
                                               : listing->is_gemma4 ? "gemma4"
                                                                    : "gpt2",
                                      .pre = pre,
                                      .token_count = (size_t)count,
                                      .merge_count = by_score ? 0 : sort_merges(listing, merges),
                                      .token = list_token,
                                      .merge = list_merge,
                                      .context = listing,
                                      .bos = -1,
                                      .eos = -1,
                                      .unknown = bpe->unknown,
                                      .add_space_prefix = tokenizer->adds_space};
    return check_lists(tokenizer, lists, error);
}

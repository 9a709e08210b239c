// The schemes that GGUF files name, as the steps of the tokenizer.json each was converted from.
#include "base/numbers.h"
#include "text/tokenizer/cleaning.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/pieces.h"

#include <stdio.h>
#include <string.h>

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SYMBOLS "| ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define CL100K_PATTERN CONTRACTION "|" LEAD "\\p{L}+|\\p{N}{1,3}" SYMBOLS "[\\r\\n]*" SPACES

static const struct word_scheme {
    const char *names;       // each between spaces
    const char *patterns[3]; // spelled as published, since tokenizer_scheme compares them
    bool nfc, ignore_merges, add_bos;
    bool may_ignore_merges; // some releases of the one vocabulary do, and GGUF does not tell them
                            // apart
} word_schemes[] = {
    // llama.cpp splits digits first for "refact", but Granite 3.3's own tokenizer.json does not.
    {" gpt-2 refact roberta-bpe ", .patterns = {GPT2_PATTERN}},
    {" modern-bert ", .nfc = true, .patterns = {GPT2_PATTERN}},
    {" smollm ", .patterns = {"\\p{N}", GPT2_PATTERN}},
    {" qwen2 deepseek-r1-qwen ", .nfc = true,
     .patterns = {CONTRACTION "|" LEAD "\\p{L}+|\\p{N}" SYMBOLS "[\\r\\n]*" SPACES}},
    {" qwen35 ", .nfc = true,
     .patterns = {CONTRACTION
                  "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES}},
    {" llama-bpe llama3 llama-v3 lfm2 ", .ignore_merges = true, .add_bos = true,
     .patterns = {CL100K_PATTERN}},
    {" smaug-bpe glm4 ", .ignore_merges = true, .patterns = {CL100K_PATTERN}},
    {" dbrx ", .patterns = {CL100K_PATTERN}},
    {" deepseek-v3 ", .add_bos = true,
     .patterns = {"\\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+",
                  "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
                  "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
                  "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"}},
    {" gpt-4o llama4 ", .may_ignore_merges = true,
     .patterns = {LEAD UPPER "*" LOWER "+" CONTRACTION "?|" LEAD UPPER "+" LOWER "*" CONTRACTION
                             "?|\\p{N}{1,3}" SYMBOLS "[\\r\\n/]*" SPACES}},
    {" tekken pixtral ", .ignore_merges = true, .add_bos = true,
     .patterns = {LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}" SYMBOLS
                             "[\\r\\n/]*" SPACES}},
};

static bool follows(const struct tokenizer *tokenizer, const struct word_scheme *scheme) {
    const struct steps *normalizer = &tokenizer->normalizer, *splits = &tokenizer->pre_tokenizer;
    int count = 0;
    for (; count < (int)COUNT_OF(scheme->patterns) && scheme->patterns[count]; count++) {
        const char *pattern = scheme->patterns[count];
        if (!digest_equal(splits->items[count].source, digest_of(pattern, strlen(pattern))))
            return false;
    }
    return splits->count == count + 1 && splits->items[count].kind == STEP_BYTES &&
           normalizer->count == scheme->nfc &&
           (!scheme->nfc || normalizer->items->kind == STEP_NFC) &&
           (tokenizer->bpe.ignore_merges == scheme->ignore_merges || scheme->may_ignore_merges);
}

const char *tokenizer_scheme(const struct tokenizer *tokenizer, size_t *length) {
    for (size_t i = 0; i < COUNT_OF(word_schemes); i++)
        if (follows(tokenizer, &word_schemes[i])) {
            *length = strcspn(word_schemes[i].names + 1, " ");
            return word_schemes[i].names + 1;
        }
    return NULL;
}

enum family { FAMILY_BYTE_LEVEL, FAMILY_SENTENCEPIECE, FAMILY_GEMMA4, FAMILY_BERT, FAMILY_T5 };

struct builder {
    struct tokenizer *tokenizer;
    const struct tokenizer_lists *lists;
    enum family family;
    bool add_bos; // when the file does not say
    struct error *error;
};

static enum status set_up_byte_level(struct builder *builder) {
    const char *pre = builder->lists->pre ? builder->lists->pre : "";
    char name[64];
    snprintf(name, sizeof name, " %s ", pre);
    const struct word_scheme *scheme = NULL;
    for (size_t i = 0; i < COUNT_OF(word_schemes); i++)
        if (strstr(word_schemes[i].names, name))
            scheme = &word_schemes[i];
    if (!scheme)
        return FAIL(builder->error, STATUS_UNSUPPORTED,
                    "the pre-tokenizer '%.80s' is not supported; Quern has dbrx, deepseek-v3, "
                    "glm4, gpt-2, gpt-4o, lfm2, llama-bpe, "
                    "modern-bert, qwen2, qwen35, refact, roberta-bpe, "
                    "smaug-bpe, smollm and tekken",
                    pre);
    struct tokenizer *tokenizer = builder->tokenizer;
    tokenizer->bpe.ignore_merges = scheme->ignore_merges;
    builder->add_bos = scheme->add_bos;
    if (scheme->nfc)
        TRY(steps_add(&tokenizer->normalizer, (struct step){.kind = STEP_NFC}, builder->error));
    for (size_t i = 0; i < COUNT_OF(scheme->patterns) && scheme->patterns[i]; i++)
        TRY(steps_add_split(&tokenizer->pre_tokenizer, scheme->patterns[i], false, SPLIT_ISOLATED,
                            false, builder->error));
    return steps_add(&tokenizer->pre_tokenizer, (struct step){.kind = STEP_BYTES}, builder->error);
}

static enum status set_up_byte_fallback(struct builder *builder) {
    struct tokenizer *tokenizer = builder->tokenizer;
    bool by_score = builder->family == FAMILY_SENTENCEPIECE;
    builder->add_bos = true;
    tokenizer->bpe.vocabulary.ranked_by_score = by_score;
    tokenizer->bpe.byte_fallback = tokenizer->bpe.fuse_unknown = true;
    tokenizer->bpe.unknown = builder->lists->unknown;
    tokenizer->adds_space = by_score && builder->lists->add_space_prefix != 0;
    if (tokenizer->adds_space)
        TRY(steps_add(&tokenizer->normalizer, (struct step){.kind = STEP_PREPEND, .to = SPACE_MARK},
                      builder->error));
    return steps_add(&tokenizer->normalizer,
                     (struct step){.kind = STEP_REPLACE, .from = " ", .to = SPACE_MARK},
                     builder->error);
}

static enum status set_up_wordpiece(struct builder *builder) {
    const struct tokenizer_lists *lists = builder->lists;
    struct tokenizer *tokenizer = builder->tokenizer;
    builder->family = FAMILY_BERT;
    tokenizer->model = MODEL_WORDPIECE;
    tokenizer->character_limit = 100;
    tokenizer->bpe.unknown = lists->unknown < 0 ? 100 : lists->unknown;
    bool strips = lists->strip_accents < 0 ? lists->lowercase : lists->strip_accents;
    struct step clean = {.kind = STEP_CLEAN,
                         .rules = CLEAN_CONTROLS | CLEAN_IDEOGRAPHS | (strips ? CLEAN_ACCENTS : 0) |
                                  (lists->lowercase ? CLEAN_CASE : 0)};
    TRY(steps_add(&tokenizer->normalizer, clean, builder->error));
    return steps_add_split(&tokenizer->pre_tokenizer, BERT_PATTERN, false, SPLIT_REMOVED, true,
                           builder->error);
}

static enum status set_up_unigram(struct builder *builder) {
    const struct tokenizer_lists *lists = builder->lists;
    struct tokenizer *tokenizer = builder->tokenizer;
    struct steps *steps = &tokenizer->pre_tokenizer;
    struct error *error = builder->error;
    builder->family = FAMILY_T5;
    tokenizer->model = MODEL_UNIGRAM;
    tokenizer->bpe.unknown = lists->unknown < 0 ? 3 : lists->unknown;
    tokenizer->adds_space = lists->add_space_prefix != 0;
    if (lists->charsmap_size)
        TRY(steps_add_charsmap(&tokenizer->normalizer, lists->charsmap, lists->charsmap_size,
                               error));
    if (lists->remove_extra_spaces > 0)
        TRY(steps_add_substitution(&tokenizer->normalizer, "\\A +| (?= |\\z)", (struct step){0},
                                   error));
    TRY(steps_add(steps, (struct step){.kind = STEP_REPLACE, .from = " ", .to = SPACE_MARK},
                  error));
    if (tokenizer->adds_space)
        TRY(steps_add(steps, (struct step){.kind = STEP_ENSURE_PREFIX, .to = SPACE_MARK}, error));
    return steps_add_split(steps, SPACE_MARK, true, SPLIT_MERGED_WITH_NEXT, false, error);
}

static enum status set_up(struct builder *builder) {
    const struct tokenizer_lists *lists = builder->lists;
    if (!strcmp(lists->model, "bert"))
        return set_up_wordpiece(builder);
    if (!strcmp(lists->model, "t5"))
        return set_up_unigram(builder);
    // Ollama's files call Gemma 4's model "llama".
    if (!strcmp(lists->model, "gemma4") || (lists->pre && !strcmp(lists->pre, "gemma4")))
        builder->family = FAMILY_GEMMA4;
    else if (!strcmp(lists->model, "llama"))
        builder->family = FAMILY_SENTENCEPIECE;
    else if (strcmp(lists->model, "gpt2") != 0)
        return FAIL(builder->error, STATUS_UNSUPPORTED,
                    "the tokenizer model '%.80s' is not supported; Quern has bert, gemma4, gpt2, "
                    "llama and t5",
                    lists->model);
    if (builder->family != FAMILY_SENTENCEPIECE && !lists->merge_count)
        return FAIL(builder->error, STATUS_FORMAT, "the tokenizer has no merges");
    return builder->family == FAMILY_BYTE_LEVEL ? set_up_byte_level(builder)
                                                : set_up_byte_fallback(builder);
}

static bool spelled(struct listed_token token, const char *text) {
    return token.length == strlen(text) && !memcmp(token.text, text, token.length);
}

// Converters fill the list up to the embedding's size with "[PAD<id>]".
static bool is_filler(struct listed_token token, int32_t id) {
    if (!token.length || token.text[0] != '[')
        return false;
    char filler[24];
    snprintf(filler, sizeof filler, "[PAD%d]", id);
    return spelled(token, filler);
}

// Released Gemma 4 files type the same token in different ways.
static enum token_type gemma4_type(struct listed_token token) {
    if (!token.length || token.text[0] != '<')
        return TOKEN_NORMAL;
    static const char *const controls[] = {"<pad>", "<eos>", "<bos>", "<unk>", "<mask>"};
    for (size_t i = 0; i < COUNT_OF(controls); i++)
        if (spelled(token, controls[i]))
            return TOKEN_CONTROL;
    bool barred = token.length > 4 && memchr(token.text, '|', token.length);
    return barred && token.text[token.length - 1] == '>' ? TOKEN_CONTROL : TOKEN_NORMAL;
}

// Phi-3's turn markers take the white space after them, which GGUF does not record.
static bool strips_space_after(const struct builder *builder, int32_t id) {
    enum { PHI3_END_OF_TEXT = 32000, PHI3_END = 32007 };
    const struct tokenizer_lists *lists = builder->lists;
    return builder->family == FAMILY_SENTENCEPIECE && lists->token_count > PHI3_END &&
           spelled(lists->token(lists->context, PHI3_END), "<|end|>") &&
           (id > PHI3_END_OF_TEXT || spelled(lists->token(lists->context, (size_t)id), "</s>"));
}

// GGUF marks the tokens that start a word, as SentencePiece does; WordPiece marks the others.
static struct listed_token respell_wordpiece(struct listed_token token, char *room) {
    size_t mark = strlen(SPACE_MARK), prefix = strlen(WORDPIECE_PREFIX);
    bool bracketed =
        token.length > 2 && token.text[0] == '[' && token.text[token.length - 1] == ']';
    if (token.length >= mark && !memcmp(token.text, SPACE_MARK, mark)) {
        token.text += mark;
        token.length -= mark;
    } else if (token.type == TOKEN_NORMAL && !bracketed && token.length <= TOKEN_LENGTH_LIMIT) {
        memcpy(room + prefix, token.text, token.length);
        // NOLINTNEXTLINE(bugprone-not-null-terminated-result): a token has a length
        token.text = memcpy(room, WORDPIECE_PREFIX, prefix);
        token.length += prefix;
    }
    return token;
}

static enum status add_token(struct builder *builder, int32_t id) {
    const struct tokenizer_lists *lists = builder->lists;
    struct tokenizer *tokenizer = builder->tokenizer;
    struct vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    struct listed_token token = lists->token(lists->context, (size_t)id);
    if (is_filler(token, id))
        return vocabulary_add(vocabulary, id, "", 0, builder->error);
    char room[TOKEN_LENGTH_LIMIT + sizeof WORDPIECE_PREFIX];
    if (builder->family == FAMILY_BERT)
        token = respell_wordpiece(token, room);
    TRY(vocabulary_add(vocabulary, id, token.text, token.length, builder->error));
    enum token_type type = builder->family == FAMILY_GEMMA4 ? gemma4_type(token) : token.type;
    if (builder->family != FAMILY_GEMMA4 && (id == lists->bos || id == lists->eos) &&
        added_looks_like_markup(token.text, token.length))
        type = TOKEN_CONTROL;
    if (type == TOKEN_NORMAL && (vocabulary->ranked_by_score || builder->family == FAMILY_T5))
        vocabulary_set_score(vocabulary, id, token.score);
    if (type != TOKEN_CONTROL && type != TOKEN_UNKNOWN && type != TOKEN_USER_DEFINED)
        return STATUS_OK;
    // SentencePiece finds its user-defined symbols after it has replaced the spaces.
    bool special = type != TOKEN_USER_DEFINED;
    bool normalized = !special && vocabulary->ranked_by_score && !tokenizer->adds_space;
    return tokenizer_mark_added(tokenizer,
                                (struct added_token){.id = id,
                                                     .markup = special,
                                                     .rstrip = strips_space_after(builder, id)},
                                normalized, builder->error);
}

static int32_t either(int32_t token, int32_t otherwise) {
    return token >= 0 ? token : otherwise;
}

// GGUF does not keep the post-processor, but each scheme has its usual one.
static void set_frames(struct builder *builder) {
    const struct tokenizer_lists *lists = builder->lists;
    struct tokenizer *tokenizer = builder->tokenizer;
    const char *pre = lists->pre ? lists->pre : "";
    if (builder->family == FAMILY_BERT || !strcmp(pre, "modern-bert")) {
        tokenizer_set_frames(tokenizer, either(lists->classifier, either(lists->bos, 101)),
                             either(lists->separator, either(lists->eos, 102)), false);
    } else if (builder->family == FAMILY_T5 || !strcmp(pre, "roberta-bpe")) {
        tokenizer_set_frames(tokenizer, either(lists->bos, 0), either(lists->eos, 2), true);
    } else {
        struct token_frame *frame = &tokenizer->frames[0];
        *frame = (struct token_frame){0};
        if (tokenizer->bos >= 0)
            frame->items[frame->count++].token = tokenizer->bos;
        frame->items[frame->count++].token = FRAME_FIRST;
        if (lists->add_eos > 0 && lists->eos >= 0)
            frame->items[frame->count++].token = lists->eos;
    }
}

static enum status build(struct builder *builder) {
    const struct tokenizer_lists *lists = builder->lists;
    struct vocabulary *vocabulary = &builder->tokenizer->bpe.vocabulary;
    TRY(set_up(builder));
    for (size_t i = 0; i < lists->token_count; i++)
        TRY(add_token(builder, (int32_t)i));
    for (size_t i = 0; i < lists->merge_count && !vocabulary->ranked_by_score; i++) {
        size_t length;
        const char *pair = lists->merge(lists->context, i, &length);
        TRY(vocabulary_add_spaced_merge(vocabulary, pair, length, builder->error));
    }
    TRY(vocabulary_index(vocabulary, builder->error));
    if (lists->add_bos < 0 ? builder->add_bos : lists->add_bos)
        builder->tokenizer->bos = lists->bos;
    set_frames(builder);
    const struct token_frame *frame = &builder->tokenizer->frames[0];
    int32_t highest = MAX(MAX(lists->bos, lists->eos), lists->unknown);
    highest = MAX(highest, builder->tokenizer->bpe.unknown);
    for (int i = 0; i < frame->count; i++)
        highest = MAX(highest, frame->items[i].token);
    if (highest >= vocabulary_size(vocabulary))
        return FAIL(builder->error, STATUS_FORMAT, "special token %d is not in the vocabulary",
                    highest);
    return STATUS_OK;
}

enum status tokenizer_from_lists(const struct tokenizer_lists *lists, struct tokenizer **tokenizer,
                                 struct error *error) {
    *tokenizer = NULL;
    struct builder builder = {.tokenizer = tokenizer_new(), .lists = lists, .error = error};
    if (!builder.tokenizer)
        return FAIL_MEMORY(error);
    return tokenizer_finish(builder.tokenizer, build(&builder), tokenizer, error);
}

#include "store/listing.h"

#include "base/numbers.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

static const char *const text_files[] = {"config.json",
                                         "generation_config.json",
                                         "tokenizer.json",
                                         "tokenizer_config.json",
                                         "chat_template.jinja",
                                         "chat_template.json",
                                         "special_tokens_map.json"};
// What sentence-transformers adds: the pooling, the layers after it, prompts and lengths.
static const char *const module_files[] = {"modules.json", "sentence_bert_config.json",
                                           "config_sentence_transformers.json",
                                           "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"};
// Drafters are published beside their model, under one of these as a prefix or a folder.
static const char *const drafter_kinds[] = {"mtp", "dflash", "dflash2", "dspark", "eagle3"};
// Elsewhere in a name, a word marks a drafter only if the repository is not named for it too.
static const char *const drafter_words[] = {"dflash",  "dflash2",     "dspark", "eagle",
                                            "eagle2",  "eagle3",      "medusa", "draft",
                                            "drafter", "it-assistant"};
// Where the type starts in a GGUF file's name.
static const char *const type_patterns[] = {"UD-*Q[0-9]*", "Q[0-9]*", "[IT]Q[0-9]*", "BF16*",
                                            "F16*",        "F32*",    "FP16*",       "MXFP4*"};
static const char *const default_tags[] = {"Q4_K_M", "Q4_0", "Q8_0"};

enum status listing_add(struct listing *listing, const char *path, uint64_t size, const char *hash,
                        struct error *error) {
    const char *copy = arena_copy(&listing->paths, path, strlen(path));
    struct listed_file *file = copy ? buffer_extend(&listing->storage, sizeof *file) : NULL;
    if (!file)
        return FAIL_MEMORY(error);
    *file = (struct listed_file){.path = copy, .size = size};
    snprintf(file->hash, sizeof file->hash, "%s", hash);
    listing->files = (struct listed_file *)listing->storage.data;
    listing->count++;
    return STATUS_OK;
}

static bool matches(const char *pattern, const char *text) {
    return fnmatch(pattern, text, FNM_CASEFOLD) == 0;
}

static bool matches_any(const char *const *patterns, size_t count, const char *text) {
    for (size_t i = 0; i < count; i++)
        if (matches(patterns[i], text))
            return true;
    return false;
}

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool choose_path(struct listing *listing, const char *path) {
    for (size_t i = 0; i < listing->count; i++)
        if (!strcmp(listing->files[i].path, path))
            return listing->files[i].chosen = true;
    return false;
}

// Where "-00002-of-00003.EXTENSION" starts, or NULL.
static const char *split_suffix(const char *path) {
    const char *dot = strrchr(path, '.');
    size_t length = strlen("-00002-of-00003");
    if (!dot || (size_t)(dot - path) < length)
        return NULL;
    return matches("-" FIVE_DIGITS "-of-" FIVE_DIGITS ".*", dot - length) ? dot - length : NULL;
}

static enum status choose_all_parts(struct listing *listing, const char *path,
                                    const struct model_name *name, struct error *error) {
    choose_path(listing, path);
    const char *suffix = split_suffix(path);
    long parts = suffix ? strtol(suffix + strlen("-00002-of-"), NULL, 10) : 0;
    // A few publishers count from 0, so that "00002-of-00002" may be a third part or be absent.
    bool from_zero = false;
    for (long part = 0; suffix && part <= parts; part++) {
        char sibling[1024];
        snprintf(sibling, sizeof sibling, "%.*s-%05ld%s", (int)(suffix - path), path, part,
                 suffix + strlen("-00002"));
        if (choose_path(listing, sibling))
            from_zero |= part == 0;
        else if (part && !(from_zero && part == parts))
            return FAIL(error, STATUS_FORMAT, "%s lacks %s", name->repository, sibling);
    }
    return STATUS_OK;
}

// Repositories may hold the same weights twice, as model-* and consolidated.safetensors.
static enum status choose_safetensors(struct listing *listing, const struct model_name *name,
                                      struct error *error) {
    static const char *const patterns[] = {"model*.safetensors", "weights*.safetensors"};
    bool found = false;
    for (size_t p = 0; p < COUNT_OF(patterns) && !found; p++)
        for (size_t f = 0; f < listing->count; f++) {
            const struct listed_file *file = &listing->files[f];
            if (!file->chosen && !fnmatch(patterns[p], file->path, FNM_PATHNAME)) {
                found = true;
                TRY(choose_all_parts(listing, file->path, name, error));
            }
        }
    choose_path(listing, "model.safetensors.index.json");
    if (!found)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s holds no model.safetensors and no GGUF model; look for a conversion of it",
                    name->repository);
    return STATUS_OK;
}

static enum status choose_folder(struct listing *listing, const struct model_name *name,
                                 unsigned parts, struct error *error) {
    if (!choose_path(listing, "config.json") && choose_path(listing, "adapter_config.json"))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s is a LoRA adapter and not a model; download its folder, and give "
                    "that to --lora",
                    name->repository);
    if (parts & MODEL_WEIGHTS)
        TRY(choose_safetensors(listing, name, error));
    for (size_t i = 0; i < COUNT_OF(text_files); i++)
        choose_path(listing, text_files[i]);
    if (parts & MODEL_WEIGHTS && choose_path(listing, "modules.json"))
        for (size_t i = 0; i < listing->count; i++)
            listing->files[i].chosen |=
                matches_any(module_files, COUNT_OF(module_files), listing->files[i].path);
    if (parts & MODEL_WEIGHTS && !choose_path(listing, "config.json"))
        return FAIL(error, STATUS_FORMAT, "%s lacks config.json", name->repository);
    if (parts & MODEL_TOKENIZER && !choose_path(listing, "tokenizer.json"))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s lacks tokenizer.json; look for a GGUF or MLX conversion of it",
                    name->repository);
    return STATUS_OK;
}

static bool has_word(const char *text, const char *word) {
    for (const char *at = text; (at = strcasestr(at, word)); at++)
        if ((at == text || !isalnum((unsigned char)at[-1])) &&
            !isalnum((unsigned char)at[strlen(word)]))
            return true;
    return false;
}

static bool is_drafter(const char *path, const char *repository) {
    for (size_t i = 0; i < COUNT_OF(drafter_kinds); i++) {
        size_t length = strlen(drafter_kinds[i]);
        const char *base = base_name(path);
        if ((!strncasecmp(base, drafter_kinds[i], length) && matches("[-_.]*", base + length)) ||
            (!strncasecmp(path, drafter_kinds[i], length) && path[length] == '/'))
            return true;
    }
    const char *title = base_name(repository);
    for (size_t i = 0; i < COUNT_OF(drafter_words); i++)
        if (has_word(path, drafter_words[i]) && !has_word(title, drafter_words[i]))
            return true;
    // In capitals, -MTP- is a whole model that has kept its prediction head.
    return strstr(path, "-mtp-") && !has_word(title, "mtp");
}

// Whether a file is, or is the first part of, a GGUF model or drafter.
static bool is_gguf_weights(const char *path) {
    // An importance matrix names no type; a model that was made with one does.
    if (matches("*imatrix*", path) && !matches("*Q[0-9]_*", path))
        return false;
    return matches("*.gguf", path) && !matches("*mmproj*", path) &&
           (!split_suffix(path) || matches("-00001-*", split_suffix(path)));
}

static bool is_gguf_model(const char *path, const char *repository) {
    return is_gguf_weights(path) && !is_drafter(path, repository);
}

// The last word of the path that names a type, such as Q4_K_M or UD-IQ2_M; else the file's name.
static void gguf_type(const char *path, char *type, size_t size) {
    snprintf(type, size, "%s", base_name(path));
    for (const char *at = path; *at; at++) {
        if ((at > path && !strchr("-._/", at[-1])) ||
            !matches_any(type_patterns, COUNT_OF(type_patterns), at))
            continue;
        size_t length = matches("UD-*", at) ? strlen("UD-") : 0;
        while (isalnum((unsigned char)at[length]) || at[length] == '_')
            length++;
        length = MIN(length, size - 1);
        for (size_t i = 0; i < length; i++)
            type[i] = (char)toupper((unsigned char)at[i]);
        type[length] = '\0';
        at += length - 1;
    }
}

// 0 for no match; a higher number is a closer one. An empty tag matches every model, and only its
// own path matches a drafter.
static int closeness(const char *path, const char *repository, const char *tag) {
    if (is_gguf_weights(path) && !strcmp(path, tag))
        return 3;
    if (!is_gguf_model(path, repository))
        return 0;
    char type[256];
    gguf_type(path, type, sizeof type);
    if (!strcasecmp(type, tag) || !strcasecmp(base_name(path), tag))
        return 2;
    return !*tag || (matches("UD-*", type) && !strcasecmp(type + strlen("UD-"), tag));
}

// Returns how many models match best, and sets `*path` to one of them.
static size_t find_gguf(const struct listing *listing, const char *repository, const char *tag,
                        const char **path) {
    size_t count = 0;
    int best = 1;
    for (size_t i = 0; i < listing->count; i++) {
        int found = closeness(listing->files[i].path, repository, tag);
        if (found < best)
            continue;
        count = found > best ? 1 : count + 1;
        best = found;
        *path = listing->files[i].path;
    }
    return count;
}

bool listing_tag(const struct listing *listing, const struct listed_file *file,
                 struct model_name *name) {
    if (!is_gguf_model(file->path, name->repository))
        return false;
    const char *found = NULL;
    gguf_type(file->path, name->tag, sizeof name->tag);
    if (find_gguf(listing, name->repository, name->tag, &found) != 1 || found != file->path)
        snprintf(name->tag, sizeof name->tag, "%s", file->path);
    return true;
}

static const char *first_gguf(const struct listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        if (is_gguf_weights(listing->files[i].path))
            return listing->files[i].path;
    return NULL;
}

static enum status refuse_tag(const struct listing *listing, const struct model_name *name,
                              struct error *error) {
    struct buffer tags = {0};
    struct model_name other = *name;
    for (size_t i = 0; i < listing->count && tags.length < sizeof error->message; i++)
        if (listing_tag(listing, &listing->files[i], &other))
            buffer_format(&tags, " :%s", other.tag);
    const char *drafter = first_gguf(listing);
    if (!tags.length && !tags.failed && drafter)
        error_set(error, STATUS_ARGUMENT,
                  "%s holds drafters but no GGUF model; name one by its file, as in :%s",
                  name->repository, drafter);
    else if (!tags.length && !tags.failed)
        error_set(error, STATUS_ARGUMENT, "%s holds no GGUF model; leave out :%s", name->repository,
                  name->tag);
    else
        error_set(error, STATUS_ARGUMENT, "%s%s%s does not name one GGUF model; choose from%s",
                  name->repository, *name->tag ? ":" : "", name->tag, tags.data ? tags.data : "");
    buffer_free(&tags);
    return STATUS_ARGUMENT;
}

void listing_choose_none(struct listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        listing->files[i].chosen = false;
}

enum status listing_choose(struct listing *listing, const struct model_name *name, unsigned parts,
                           const char **gguf, struct error *error) {
    *gguf = NULL;
    listing_choose_none(listing);
    const char *path = NULL;
    size_t count = find_gguf(listing, name->repository, name->tag, &path);
    if (!*name->tag &&
        (!first_gguf(listing) ||
         choose_folder(listing, name, count ? MODEL_WHOLE : parts, error) == STATUS_OK)) {
        listing_choose_none(listing);
        return choose_folder(listing, name, parts, error);
    }
    listing_choose_none(listing);
    for (size_t i = 0; !*name->tag && count != 1 && i < COUNT_OF(default_tags); i++)
        count = find_gguf(listing, name->repository, default_tags[i], &path);
    if (count != 1)
        return refuse_tag(listing, name, error);
    *gguf = path;
    return choose_all_parts(listing, path, name, error);
}

static bool is_towers(const char *path) {
    return strstr(base_name(path), "mmproj") && matches("*.gguf", path);
}

static bool share_folder(const char *a, const char *b) {
    size_t length = (size_t)(base_name(a) - a);
    return length == (size_t)(base_name(b) - b) && !strncmp(a, b, length);
}

struct listed_file *listing_choose_towers(struct listing *listing, const char *gguf) {
    static const char *const preferences[] = {"*BF16*", "*F16*", "*"};
    for (size_t p = 0; p < COUNT_OF(preferences); p++)
        for (size_t i = 0; i < listing->count; i++) {
            struct listed_file *file = &listing->files[i];
            if (is_towers(file->path) && share_folder(file->path, gguf) &&
                matches(preferences[p], base_name(file->path))) {
                file->chosen = true;
                return file;
            }
        }
    return NULL;
}

void listing_spare_shared_towers(struct listing *listing, const struct model_name *name) {
    bool shared = false;
    for (size_t i = 0; i < listing->count; i++)
        shared |=
            is_gguf_model(listing->files[i].path, name->repository) && !listing->files[i].chosen;
    for (size_t i = 0; shared && i < listing->count; i++)
        listing->files[i].chosen &= !is_towers(listing->files[i].path);
}

uint64_t listing_chosen_bytes(const struct listing *listing) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < listing->count; i++)
        bytes += listing->files[i].chosen ? listing->files[i].size : 0;
    return bytes;
}

void listing_free(struct listing *listing) {
    buffer_free(&listing->storage);
    arena_free(&listing->paths);
    *listing = (struct listing){0};
}

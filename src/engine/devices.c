#include "engine/devices.h"

#include "backends/cpu/cpu.h"
#include "backends/reference/reference.h"
#include "base/file.h"
#include "base/numbers.h"
#include "check/check.h"
#ifdef QUERN_HAS_CUDA
#include "backends/cuda/cuda.h"
#endif
#ifdef QUERN_HAS_METAL
#include "backends/metal/metal.h"
#endif
#ifdef QUERN_HAS_VULKAN
#include "backends/vulkan/vulkan.h"
#endif

#include <stdlib.h>
#include <string.h>

static enum status open_cuda(const struct backend_options *options, struct backend **backend,
                             struct error *error) {
#ifdef QUERN_HAS_CUDA
    return cuda_open(options, backend, error);
#else
    (void)options, (void)backend;
    return FAIL(error, STATUS_DEVICE,
                "this build has no CUDA back end; build again with nvcc on the PATH, or use "
                "`device=cpu`");
#endif
}

#ifndef QUERN_HAS_METAL
static enum status metal_open(const struct backend_options *options, struct backend **backend,
                              struct error *error) {
    (void)options, (void)backend;
    return FAIL(error, STATUS_DEVICE,
                "this build has no Metal back end; build it on a Mac with glslc and spirv-cross, "
                "or use `device=cpu`");
}
#endif

#ifndef QUERN_HAS_VULKAN
static enum status vulkan_open(const struct backend_options *options, struct backend **backend,
                               struct error *error) {
    (void)options, (void)backend;
    return FAIL(error, STATUS_DEVICE,
                "this build has no Vulkan back end; build again with glslc and the Vulkan "
                "headers, or use `device=cpu`");
}

#define vulkan_open_gpu vulkan_open
#endif

// "auto" tries these in order.
static const struct kind {
    const char *name;
    backend_opener *open;
    backend_opener *open_unasked; // for "auto"; or NULL
    bool is_gpu;
    const char *node; // exists where Linux has a driver for such a GPU; or NULL
} kinds[] = {
    {"cuda", open_cuda, open_cuda, true, "/dev/nvidiactl"},
    {"metal", metal_open, metal_open, true, NULL},
    {"vulkan", vulkan_open, vulkan_open_gpu, true, "/dev/dri/renderD128"},
    {"cpu", cpu_open, cpu_open, false, NULL},
    {"reference", reference_open, NULL, false, NULL},
};

static const struct kind *find_kind(const char *name, size_t length) {
    for (const struct kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (length == strlen(kind->name) && !memcmp(name, kind->name, length))
            return kind;
    return NULL;
}

// Reads "KIND" or "KIND:NUMBER", up to a comma. `listed` is whether the name has other items.
static enum status read_card(const char *text, bool listed, struct card *card,
                             struct error *error) {
    size_t length = strcspn(text, ","), letters = strcspn(text, ":,");
    int shown = (int)MIN(length, 64);
    const struct kind *kind = find_kind(text, letters);
    if (!kind)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "there is no device '%.*s'; choose auto, cpu, cuda, metal, vulkan or reference",
                    shown, text);
    *card = (struct card){kind->open, 0};
    if (!kind->is_gpu && (listed || letters < length))
        return FAIL(error, STATUS_ARGUMENT,
                    "only GPUs have numbers and can be listed, as in cuda:0,cuda:1; '%.*s' is none",
                    shown, text);
    if (letters == length)
        return STATUS_OK;
    size_t digits = strspn(text + letters + 1, "0123456789");
    if (digits < 1 || digits > 3 || letters + 1 + digits != length)
        return FAIL(error, STATUS_ARGUMENT,
                    "'%.*s' needs a GPU's number after the colon, as in %s:0", shown, text,
                    kind->name);
    card->number = (int)strtol(text + letters + 1, NULL, 10);
    return STATUS_OK;
}

static enum status read_cards(const char *name, struct device_choice *choice, struct error *error) {
    *choice = (struct device_choice){0};
    for (const char *at = name; at; at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL) {
        if (choice->count == CARD_LIMIT)
            return FAIL(error, STATUS_ARGUMENT, "`device` may list at most %d GPUs", CARD_LIMIT);
        TRY(read_card(at, strchr(name, ','), &choice->cards[choice->count++], error));
    }
    return STATUS_OK;
}

enum status device_choose(const char *name, backend_opener *mock,
                          struct device_choice choices[DEVICE_CHOICE_LIMIT], int *count,
                          struct error *error) {
    *count = 0;
    if (name ? strcmp(name, "auto") != 0 : mock != NULL) {
        TRY(read_cards(name ? name : "cpu", &choices[(*count)++], error));
        choices->may_add = name && !strpbrk(name, ":,");
        for (int i = 0; mock && i < choices->count; i++)
            choices->cards[i].open = mock;
        return STATUS_OK;
    }
    if (mock)
        choices[(*count)++] = (struct device_choice){{{mock, 0}}, 1, true, false};
    for (const struct kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (kind->open_unasked && !(mock && kind->is_gpu))
            choices[(*count)++] = (struct device_choice){
                {{kind->open_unasked, 0}}, 1, kind->is_gpu, kind->node && file_exists(kind->node)};
    return STATUS_OK;
}

enum status device_open_unchecked(struct card card, struct pool *pool, struct backend **backend,
                                  struct error *error) {
    TRY(card.open(&(struct backend_options){.pool = pool, .card = card.number}, backend, error));
    if ((*backend)->card == card.number)
        return STATUS_OK;
    // A back end that knows of only one GPU has opened that.
    error_set(error, STATUS_DEVICE, "there is no %s:%d, only %s:0", (*backend)->name, card.number,
              (*backend)->name);
    (*backend)->functions->close(*backend);
    *backend = NULL;
    return STATUS_DEVICE;
}

enum status device_open_card(struct card card, struct pool *pool, struct backend **backend,
                             struct error *error) {
    TRY(device_open_unchecked(card, pool, backend, error));
    enum status status = check_admit(*backend, pool, error);
    if (status != STATUS_OK) {
        (*backend)->functions->close(*backend);
        *backend = NULL;
    }
    return status;
}

enum status device_open(const char *name, const struct backend_options *options,
                        struct backend **backend, struct error *error) {
    struct device_choice choices[DEVICE_CHOICE_LIMIT];
    int count;
    TRY(device_choose(name, NULL, choices, &count, error));
    struct backend_options numbered = *options;
    numbered.card = choices->cards->number;
    return choices->cards->open(&numbered, backend, error);
}

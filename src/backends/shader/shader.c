#include "backends/shader/shader.h"

#include "backends/shader/pack.h"
#include "backends/shader/plan.h"
#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PREFERRED_ROWS = 512, PREFERRED_MATRIX_ROWS = 2048 };
enum { SMALL_BUFFER_BYTES = 1 << 20 };
static const struct pace short_pace = {.limit = 5e6, .pass_pages = 5, .fixed = true};

static struct shader_memory *memory_of(struct backend *backend) {
    return &((struct shader_backend *)backend)->memory;
}

static enum status alloc(struct backend *backend, size_t size, void **address,
                         struct error *error) {
    return shader_allocate(memory_of(backend), size, address, error);
}

static void release(struct backend *backend, void *address, size_t size) {
    (void)size;
    shader_release(memory_of(backend), address);
}

static enum status write_bytes(struct backend *backend, void *address, const void *data,
                               size_t size, struct error *error) {
    return shader_write(memory_of(backend), address, data, size, error);
}

static enum status read_bytes(struct backend *backend, void *data, const void *address, size_t size,
                              struct error *error) {
    return shader_read(memory_of(backend), data, address, size, error);
}

static enum status pin(struct backend *backend, size_t size, void **memory, struct error *error) {
    return shader_pin(memory_of(backend), size, memory, error);
}

static void unpin(struct backend *backend, void *memory, size_t size) {
    (void)size;
    shader_unpin(memory_of(backend), memory);
}

static void add_functions(struct backend_functions *functions) {
    if (!functions->upload) {
        functions->pin = pin;
        functions->unpin = unpin;
    }
    functions->alloc = alloc;
    functions->release = release;
    functions->write = write_bytes;
    functions->read = read_bytes;
    functions->packed_size = shader_packed_size;
    functions->pack = shader_pack;
    functions->cache_size = gpu_cache_size;
    functions->supports = shader_supports;
    functions->plan_size = shader_plan_size;
    functions->plan = shader_plan;
    functions->free_plan = shader_free_plan;
    functions->input = gpu_input;
    functions->run = shader_run;
    functions->fetch = shader_fetch;
}

static bool is_choice(const char *text, size_t length, const char *word, const char *choices) {
    return length == strlen(word) && !memcmp(text, word, length) && strstr(choices, word);
}

enum status shader_read_settings(const struct backend_options *options, const char *variable,
                                 const char *choices, struct shader_settings *settings,
                                 struct error *error) {
    const char *text = options->kernels ? options->kernels : getenv(variable);
    *settings = (struct shader_settings){.product_limit = PRODUCT_MATRICES};
    for (size_t length; text && *text; text += length + (text[length] == ',')) {
        length = strcspn(text, ",");
        if (is_choice(text, length, "floats", choices))
            settings->product_limit = PRODUCT_FLOATS;
        else if (is_choice(text, length, "dots", choices))
            settings->product_limit = PRODUCT_DOTS;
        else if (is_choice(text, length, "separate", choices))
            settings->separate = true;
        else if (is_choice(text, length, "small-buffers", choices))
            settings->small_buffers = true;
        else if (is_choice(text, length, "short-submissions", choices))
            settings->short_submissions = true;
        else
            return FAIL(error, STATUS_ARGUMENT, "%s has no setting '%.*s'; choose among %s",
                        variable, (int)MIN(length, 64), text, choices);
    }
    return STATUS_OK;
}

enum status shader_backend_open(struct shader_backend *backend, struct shader_settings settings,
                                struct error *error) {
    static const char *const products[] = {[PRODUCT_FLOATS] = "float32",
                                           [PRODUCT_DOTS] = "integer dot products",
                                           [PRODUCT_MATRICES] = "cooperative matrices"};
    const struct shader_device *device = &backend->device;
    bool fast_gpu = device->products == PRODUCT_MATRICES && !device->shared_memory;
    TRY(shader_memory_open(&backend->memory, backend,
                           settings.small_buffers ? SMALL_BUFFER_BYTES : 0, error));
    backend->pace = settings.short_submissions ? short_pace : pace_start(fast_gpu);
    add_functions(&backend->functions);
    backend->backend =
        (struct backend){.functions = &backend->functions,
                         .name = backend->backend.name,
                         .revision = 4,
                         .shared_memory = device->shared_memory,
                         .free_memory = backend->memory.free_bytes,
                         .repeatable_rows = FEW_ROWS,
                         .preferred_rows = fast_gpu ? PREFERRED_MATRIX_ROWS : PREFERRED_ROWS};
    snprintf(backend->backend.description, sizeof backend->backend.description, "%.96s, %s",
             device->name, products[device->products]);
    return STATUS_OK;
}

void shader_backend_close(struct shader_backend *backend) {
    shader_free_pipelines(backend);
    shader_memory_close(&backend->memory);
}

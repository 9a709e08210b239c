// The back end that runs the compute shaders in glsl/. It calls no GPU API: Vulkan and Metal each
// put a driver (driver.h) under it. docs/internals/vulkan.md describes its variants, and
// backends/gpu/gpu.h the host code that it shares with CUDA.
//
// - memory.c makes allocations of any size out of the driver's buffers.
// - pack.c lays weights out for the shaders, and pipelines.c compiles each variant once.
// - plan.c lays out scratch memory, and compiles the pipelines that a program needs.
// - record*.c turns ops into dispatches, and notes the memory that each reads and writes.
// - schedule.c groups independent dispatches between barriers, and writes command buffers.
// - pace.c keeps each submission short of the driver's watchdog.
// - step.c runs a step, and reuses what it recorded for a shape that recurs.
#ifndef QUERN_BACKENDS_SHADER_SHADER_H
#define QUERN_BACKENDS_SHADER_SHADER_H

#include "backends/shader/memory.h"
#include "backends/shader/pace.h"
#include "base/buffer.h"

// A driver's own state begins with this, and starts zeroed.
struct shader_backend {
    struct backend backend;
    struct backend_functions functions;
    const struct shader_driver *driver;
    struct shader_device device;
    struct shader_memory memory;
    struct buffer pipelines;
    struct pace pace;
};

// Variants that tests and bug hunts ask for.
struct shader_settings {
    enum product_kind product_limit; // use no later kind than this
    bool separate;                   // treat shared memory as the device's own
    bool small_buffers, short_submissions;
};

// Reads `options->kernels`, or else the environment variable: words with commas between. `choices`
// lists those that the driver takes, as an error would.
enum status shader_read_settings(const struct backend_options *options, const char *variable,
                                 const char *choices, struct shader_settings *settings,
                                 struct error *error);

// The caller has set `driver` and `device`, `backend.name`, and of `functions` the one that
// closes. Unless it has set those that pin and upload too, shaders read a feed's experts in place.
// This fills in the rest. The back end is closed even after a failure.
enum status shader_backend_open(struct shader_backend *backend, struct shader_settings settings,
                                struct error *error);
void shader_backend_close(struct shader_backend *backend);

#endif

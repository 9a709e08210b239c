// What the shared code asks of a GPU's API. Vulkan and Metal each implement it.
#ifndef QUERN_BACKENDS_SHADER_DRIVER_H
#define QUERN_BACKENDS_SHADER_DRIVER_H

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How products of many rows are computed, in rising order of what the device must offer.
enum product_kind { PRODUCT_FLOATS, PRODUCT_DOTS, PRODUCT_MATRICES };

// What a driver has found out about its GPU.
struct shader_device {
    const char *name;
    enum product_kind products;
    uint32_t subgroup;
    uint32_t matrix_shape[3]; // M, N and K
    uint32_t shared_bytes;    // of a workgroup
    uint32_t grid_limits[3];
    uint64_t largest_buffer, free_bytes;
    bool shared_memory;     // the device's memory is the host's, and is mapped
    bool slow_conversions;  // from integers to floats
    bool coherent_groups;   // a workgroup can read what another of its dispatch has written
    bool parallel_compiler; // `compile` is safe from several threads at once
    bool replays;           // a command buffer can be submitted again
    bool has_clock;         // it takes timestamps
    bool clock_waits;       // by running what has been recorded, ahead of `submit`
};

enum memory_kind { MEMORY_DEVICE, MEMORY_HOST, MEMORY_KIND_COUNT };

struct device_buffer {
    void *handle, *memory; // the driver's own
    uint64_t address;      // as shaders know it
    char *mapped;          // NULL if the host cannot reach it
    size_t size;
};

// A run of bytes within one buffer.
struct extent {
    const struct device_buffer *buffer;
    size_t offset, size;
};

static inline uint64_t extent_address(struct extent extent) {
    return extent.buffer->address + extent.offset;
}

enum { COMMAND_BUFFER_LIMIT = 13 };

struct kernel;
struct shader_backend;
// A plan's numbered command buffers, of which at most one is being recorded and one is running.
struct stream;

struct shader_driver {
    // These four are safe from any thread. After a failure a buffer is empty, and closing that does
    // nothing. Copies are complete when they return.
    enum status (*open_buffer)(struct shader_backend *backend, enum memory_kind kind, size_t size,
                               struct device_buffer *buffer, struct error *error);
    void (*close_buffer)(struct shader_backend *backend, struct device_buffer *buffer);
    enum status (*write)(struct shader_backend *backend, struct extent to, const void *data,
                         struct error *error);
    enum status (*read)(struct shader_backend *backend, void *data, struct extent from,
                        struct error *error);

    enum status (*compile)(struct shader_backend *backend, const struct kernel *kernel,
                           void **pipeline, struct error *error);
    void (*free_pipeline)(struct shader_backend *backend, void *pipeline);

    // A stream has room for `stamps` timestamps. If it is set, it is closed even after a failure.
    enum status (*open_stream)(struct shader_backend *backend, int stamps, struct stream **stream,
                               struct error *error);
    void (*close_stream)(struct stream *stream);

    // What is recorded between `begin` and `end` follows all that was submitted earlier, and the
    // host sees its results once it has waited. Dispatches run together unless a barrier parts
    // them.
    enum status (*begin)(struct stream *stream, int commands, struct error *error);
    // `job` has PUSH_BYTES.
    void (*dispatch)(struct stream *stream, void *pipeline, const void *job,
                     const uint32_t grid[3]);
    void (*barrier)(struct stream *stream);
    // Takes timestamp `index` of `count`, once all that came before has ended.
    void (*stamp)(struct stream *stream, int index, int count);
    enum status (*end)(struct stream *stream, struct error *error);

    enum status (*submit)(struct stream *stream, int commands, struct error *error);
    // Does nothing if nothing is running.
    enum status (*wait)(struct stream *stream, struct error *error);
    // Gives the `count` times between the first timestamp and each next one.
    enum status (*read_times)(struct stream *stream, int count, double *seconds,
                              struct error *error);

    // For uploads that run beside other work; all NULL in a back end without `upload`.
    enum status (*start_uploads)(struct stream *stream, struct error *error);
    // Makes later submissions wait for the uploads that have been started.
    void (*follow_uploads)(struct stream *stream);
    // Whether some that the stream does not follow yet were started on an engine of their own.
    bool (*is_uploading)(struct stream *stream);
};

#endif

#include "backends/vulkan/vulkan.h"

#include "backends/vulkan/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void close_backend(struct backend *backend) {
    struct vulkan_backend *vulkan = vulkan_of(backend);
    shader_backend_close(&vulkan->base);
    if (vulkan->layout)
        vulkan->device.vk.DestroyPipelineLayout(vulkan->device.handle, vulkan->layout, NULL);
    vulkan_transfers_close(&vulkan->transfers);
    vulkan_device_close(&vulkan->device);
    free(vulkan);
}

static enum status check(struct backend *backend, struct error *error) {
    return vulkan_of(backend)->device.lost
               ? backend_lost(backend, "its driver has reset it or given up on it", error)
               : STATUS_OK;
}

static enum status open_buffer(struct shader_backend *backend, enum memory_kind kind, size_t size,
                               struct device_buffer *buffer, struct error *error) {
    return vulkan_buffer_open(&vulkan_of(backend)->memory, kind, size, buffer, error);
}

static void close_buffer(struct shader_backend *backend, struct device_buffer *buffer) {
    vulkan_buffer_close(&vulkan_of(backend)->memory, buffer);
}

static enum status write_extent(struct shader_backend *backend, struct extent to, const void *data,
                                struct error *error) {
    return vulkan_write_extent(&vulkan_of(backend)->transfers, to, data, error);
}

static enum status read_extent(struct shader_backend *backend, void *data, struct extent from,
                               struct error *error) {
    return vulkan_read_extent(&vulkan_of(backend)->transfers, data, from, error);
}

static enum status pin(struct backend *backend, size_t size, void **memory, struct error *error) {
    return vulkan_pin(&vulkan_of(backend)->transfers, size, memory, error);
}

static void unpin(struct backend *backend, void *memory, size_t size) {
    (void)size;
    vulkan_unpin(&vulkan_of(backend)->transfers, memory);
}

static enum status upload(struct backend *backend, void *address, const void *pinned, size_t size,
                          struct error *error) {
    struct vulkan_backend *vulkan = vulkan_of(backend);
    return vulkan_upload(&vulkan->transfers, &vulkan->base.memory, address, pinned, size, error);
}

static enum status finish_uploads(struct backend *backend, struct error *error) {
    return vulkan_finish_uploads(&vulkan_of(backend)->transfers, error);
}

static void fill_tables(struct vulkan_backend *vulkan) {
    vulkan->driver = vulkan_streams;
    vulkan->driver.open_buffer = open_buffer;
    vulkan->driver.close_buffer = close_buffer;
    vulkan->driver.write = write_extent;
    vulkan->driver.read = read_extent;
    vulkan->driver.compile = vulkan_compile;
    vulkan->driver.free_pipeline = vulkan_free_pipeline;
    vulkan->base.driver = &vulkan->driver;
    vulkan->base.functions = (struct backend_functions){.close = close_backend,
                                                        .check = check,
                                                        .pin = pin,
                                                        .unpin = unpin,
                                                        .upload = upload,
                                                        .finish_uploads = finish_uploads};
}

static void describe(struct vulkan_backend *vulkan) {
    const struct vulkan_device *device = &vulkan->device;
    const VkPhysicalDeviceLimits *limits = &device->properties.limits;
    struct shader_device *found = &vulkan->base.device;
    *found = (struct shader_device){.name = device->properties.deviceName,
                                    .products = device->products,
                                    .subgroup = device->subgroup,
                                    .shared_bytes = limits->maxComputeSharedMemorySize,
                                    .largest_buffer = device->largest_buffer,
                                    .free_bytes = vulkan->memory.free_bytes,
                                    .shared_memory = vulkan->memory.shared,
                                    .slow_conversions = device->slow_conversions,
                                    .coherent_groups = true,
                                    .parallel_compiler = true,
                                    .replays = true,
                                    .has_clock = device->timestamp_bits};
    memcpy(found->matrix_shape, device->matrix_shape, sizeof found->matrix_shape);
    memcpy(found->grid_limits, limits->maxComputeWorkGroupCount, sizeof found->grid_limits);
    vulkan->base.backend.name = "vulkan";
}

// Each vendor packs its version into these bits in a way of its own.
static void describe_driver(struct backend *backend, const VkPhysicalDeviceProperties *properties) {
    snprintf(backend->driver, sizeof backend->driver,
             "version 0x%x of vendor 0x%x, for Vulkan %u.%u", properties->driverVersion,
             properties->vendorID, VK_API_VERSION_MAJOR(properties->apiVersion),
             VK_API_VERSION_MINOR(properties->apiVersion));
}

static enum status start(struct vulkan_backend *vulkan, struct shader_settings settings, int card,
                         bool software, struct error *error) {
    struct vulkan_device_options options = {card, software, settings.product_limit};
    TRY(vulkan_device_open(&vulkan->device, options, error));
    TRY(vulkan_memory_open(&vulkan->memory, &vulkan->device, settings.separate, error));
    TRY(vulkan_transfers_open(&vulkan->transfers, &vulkan->memory, error));
    TRY(vulkan_make_layout(vulkan, error));
    fill_tables(vulkan);
    describe(vulkan);
    TRY(shader_backend_open(&vulkan->base, settings, error));
    vulkan->base.backend.card = card;
    vulkan->base.backend.card_count = vulkan->device.peers;
    describe_driver(&vulkan->base.backend, &vulkan->device.properties);
    return STATUS_OK;
}

static enum status open_backend(const struct backend_options *options, bool software,
                                struct backend **backend, struct error *error) {
    struct shader_settings settings;
    TRY(shader_read_settings(options, "QUERN_VULKAN",
                             "floats, dots, separate, small-buffers and short-submissions",
                             &settings, error));
    struct vulkan_backend *vulkan = calloc(1, sizeof *vulkan);
    if (!vulkan)
        return FAIL_MEMORY(error);
    enum status status = start(vulkan, settings, options->card, software, error);
    if (status == STATUS_OK)
        *backend = &vulkan->base.backend;
    else
        close_backend(&vulkan->base.backend);
    return status;
}

enum status vulkan_open(const struct backend_options *options, struct backend **backend,
                        struct error *error) {
    return open_backend(options, true, backend, error);
}

enum status vulkan_open_gpu(const struct backend_options *options, struct backend **backend,
                            struct error *error) {
    return open_backend(options, false, backend, error);
}

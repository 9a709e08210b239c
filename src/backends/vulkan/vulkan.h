// The back end for any GPU with a Vulkan 1.2 driver: what backends/shader/shader.h needs of an API.
// docs/internals/vulkan.md describes its variants.
//
// - loader.c opens the library, and device.c chooses a GPU and opens it.
// - buffers.c allocates memory, and transfers.c copies to it and from it.
// - compile.c makes pipelines; stream.c records a plan's commands, and submitter.c runs them.
// - vulkan.c joins these into a `struct shader_driver`.
#ifndef QUERN_BACKENDS_VULKAN_H
#define QUERN_BACKENDS_VULKAN_H

#include "backends/gpu/gpu.h"

// Both fail with STATUS_DEVICE where there is no usable device. The first takes a software driver
// as a last resort, and the second never does.
backend_opener vulkan_open, vulkan_open_gpu;

#endif

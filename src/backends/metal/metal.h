// The back end for Apple Silicon: what backends/shader/shader.h needs of an API. It has been
// emulated, and has never run on a Mac. docs/internals/metal.md describes it.
//
// - translate.cmake turns each GLSL shader into Metal source at build time, after native.metal.
// - messages.c reaches Metal's objects through the Objective-C runtime.
// - compile.c makes pipelines from that source, and stream.c encodes and runs command buffers.
// - metal.c opens the GPU, keeps its buffers resident, and joins these into a driver.
#ifndef QUERN_BACKENDS_METAL_H
#define QUERN_BACKENDS_METAL_H

#include "backends/gpu/gpu.h"

// Fails with STATUS_DEVICE where there is no usable GPU.
backend_opener metal_open;

#endif

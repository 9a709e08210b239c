// How much memory the GPU has, and host memory for it to read.
#ifndef QUERN_BACKENDS_CUDA_MEMORY_H
#define QUERN_BACKENDS_CUDA_MEMORY_H

#include "backends/cuda/device.h"

// Bytes that can still be allocated on the GPU, and all that it has.
cudaError_t cuda_count_memory(const struct backend *backend, size_t *available, size_t *total);

// Pinned if the system allows it; WSL 2 allows little. Copies work from either kind, though more
// slowly from the ordinary one, which kernels cannot reach.
enum status cuda_host_alloc(size_t size, void **memory, struct error *error);
bool cuda_is_pinned(const void *memory);
// Does nothing for NULL.
void cuda_host_free(void *memory, size_t size);

// The same for experts, but in huge pages where that works: they are pinned in half the time.
enum status cuda_slab_alloc(size_t size, void **memory, struct error *error);
void cuda_slab_free(void *memory, size_t size);

#endif

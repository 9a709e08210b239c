#include "backends/cuda/memory.h"

#include "base/numbers.h"
#include "base/system.h"

cudaError_t cuda_count_memory(const struct backend *backend, size_t *available, size_t *total) {
    cudaError_t result = cudaMemGetInfo(available, total);
    // On unified memory CUDA counts the page cache as used, though an allocation can reclaim it.
    if (result == cudaSuccess && backend->shared_memory) {
        uint64_t reclaimable = system_free_memory();
        *available = MIN(reclaimable, *total);
    }
    return result;
}

enum status cuda_host_alloc(size_t size, void **memory, struct error *error) {
    if (cudaHostAlloc(memory, size, cudaHostAllocMapped) == cudaSuccess)
        return STATUS_OK;
    cudaGetLastError();
    *memory = system_map(size);
    return *memory ? STATUS_OK : FAIL_MEMORY(error);
}

bool cuda_is_pinned(const void *memory) {
    struct cudaPointerAttributes attributes;
    // After a GPU fault the query fails too. Say pinned, so that the driver frees the memory.
    return cudaPointerGetAttributes(&attributes, memory) != cudaSuccess ||
           attributes.type == cudaMemoryTypeHost;
}

void cuda_host_free(void *memory, size_t size) {
    if (!memory)
        return;
    if (cuda_is_pinned(memory))
        cudaFreeHost(memory);
    else
        system_unmap(memory, size);
}

enum status cuda_slab_alloc(size_t size, void **memory, struct error *error) {
    size_t whole = ROUND_UP(size, SYSTEM_HUGE_PAGE);
    if (size < SYSTEM_HUGE_PAGE || !(*memory = system_map_huge(whole)))
        return cuda_host_alloc(size, memory, error);
    if (cudaHostRegister(*memory, whole, cudaHostRegisterMapped) == cudaSuccess) {
        void *on_device = NULL; // some systems give the GPU another address
        if (cudaHostGetDevicePointer(&on_device, *memory, 0) == cudaSuccess && on_device == *memory)
            return STATUS_OK;
        cudaHostUnregister(*memory);
    }
    cudaGetLastError();
    system_unmap(*memory, whole);
    return cuda_host_alloc(size, memory, error);
}

void cuda_slab_free(void *memory, size_t size) {
    if (size >= SYSTEM_HUGE_PAGE && cudaHostUnregister(memory) == cudaSuccess) {
        system_unmap(memory, ROUND_UP(size, SYSTEM_HUGE_PAGE));
        return;
    }
    cudaGetLastError();
    cuda_host_free(memory, size);
}

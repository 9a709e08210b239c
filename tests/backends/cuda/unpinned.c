// Linked into a program, this takes pinned memory from a real GPU, as WSL 2 does at its worst.
#include <cuda_runtime_api.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier)
cudaError_t __wrap_cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    return cudaErrorMemoryAllocation;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier)
cudaError_t __wrap_cudaHostRegister(void *memory, size_t size, unsigned flags) {
    return cudaErrorMemoryAllocation;
}

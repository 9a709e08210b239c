// The open GPU, and the translation of CUDA's errors.
#ifndef QUERN_BACKENDS_CUDA_DEVICE_H
#define QUERN_BACKENDS_CUDA_DEVICE_H

#include "backends/cuda/host_product.h"
#include "backends/gpu/gpu.h"

struct cuda_backend {
    struct backend backend;
    struct gpu gpu;
    cudaStream_t uploads; // copies experts while a step runs
    bool integer_experts; // QUERN_CUDA_EXPERTS=int8
    bool lacks_pinned;    // some memory from `pin` is not pinned, so kernels cannot read it
    double bus_rate;      // bytes a second, as kernels have lately copied experts
    // For experts on the CPU (cpu_experts.h).
    struct pool *pool;
    struct accumulator accumulator; // this GPU's; zeros until a probe has found it
    double cpu_weight_seconds;      // what a weight has lately taken
};

// Whether steps of few rows multiply these experts in integers (kernels/product_integer.h).
bool cuda_has_integer_experts(const struct cuda_backend *cuda, const struct expert_set *set);

// `action` completes "the GPU failed to ...".
enum status cuda_check(cudaError_t result, const char *action, struct error *error);
// CUDA's calls go to the calling thread's current device, and any thread may use any GPU. So each
// function of the back end that calls CUDA first makes its own GPU current.
enum status cuda_enter(const struct backend *backend, struct error *error);

#endif

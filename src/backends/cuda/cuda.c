#include "backends/cuda/cuda.h"

#include "backends/cuda/cpu_experts.h"
#include "backends/cuda/kernels/product_integer.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/pack.h"
#include "backends/cuda/plan.h"
#include "backends/cuda/profile.h"
#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PREFERRED_ROWS = 4096, HBM_BUS_BITS = 2048 };

enum status cuda_check(cudaError_t result, const char *action, struct error *error) {
    if (result == cudaSuccess)
        return STATUS_OK;
    cudaGetLastError();
    if (result == cudaErrorMemoryAllocation)
        return FAIL(error, STATUS_MEMORY,
                    "too little memory for the GPU to %s; close other programs or lower `context`",
                    action);
    return FAIL(error, STATUS_DEVICE, "the GPU failed to %s (%s); try `device=cpu`", action,
                cudaGetErrorString(result));
}

enum status cuda_enter(const struct backend *backend, struct error *error) {
    return cuda_check(cudaSetDevice(backend->card), "become the current device", error);
}

bool cuda_has_integer_experts(const struct cuda_backend *cuda, const struct expert_set *set) {
    bool takes = cuda->integer_experts && cuda->gpu.bf16;
    for (int part = 0; takes && part < EXPERT_PART_COUNT; part++) {
        const struct matrix *matrix = &set->experts[0][part];
        struct format format = cuda_format(&cuda->gpu, matrix->encoding);
        takes = !matrix->source.rows ||
                integer_product_takes(&format, cuda_padded(matrix->source.columns) / TILE_COLUMNS);
    }
    return takes;
}

static void cuda_close(struct backend *backend) {
    cudaSetDevice(backend->card);
    cudaStreamDestroy(((struct cuda_backend *)backend)->uploads);
    free(backend);
}

// A fault ruins the process's context on that GPU, and from then on every call returns it.
static enum status cuda_check_device(struct backend *backend, struct error *error) {
    cudaError_t result = cudaSetDevice(backend->card);
    if (result == cudaSuccess)
        result = cudaStreamSynchronize(((struct cuda_backend *)backend)->uploads);
    return result == cudaSuccess ? STATUS_OK
                                 : backend_lost(backend, cudaGetErrorString(result), error);
}

static enum status cuda_alloc(struct backend *backend, size_t size, void **address,
                              struct error *error) {
    TRY(cuda_enter(backend, error));
    cudaError_t result = cudaMalloc(address, size);
    size_t available = 0, total = 0;
    if (result != cudaErrorMemoryAllocation ||
        cuda_count_memory(backend, &available, &total) != cudaSuccess)
        return cuda_check(result, "allocate memory", error);
    cudaGetLastError();
    return FAIL(error, STATUS_MEMORY,
                "out of GPU memory: %zu MiB more are needed, and %zu of %zu MiB are free; use "
                "`bits=4`, a smaller `context` or `device=cpu`",
                DIVIDE_UP(size, 1 << 20), available >> 20, total >> 20);
}

static void cuda_release(struct backend *backend, void *address, size_t size) {
    (void)size;
    cudaSetDevice(backend->card);
    cudaFree(address);
}

// Each thread has a stream of its own, so copies wait neither for each other nor for a step.
static enum status copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                        struct error *error) {
    TRY(cuda_check(cudaMemcpyAsync(to, from, size, kind, cudaStreamPerThread), "copy", error));
    return cuda_check(cudaStreamSynchronize(cudaStreamPerThread), "copy", error);
}

static enum status cuda_write(struct backend *backend, void *address, const void *data, size_t size,
                              struct error *error) {
    TRY(cuda_enter(backend, error));
    return copy(address, data, size, cudaMemcpyHostToDevice, error);
}

static enum status cuda_read(struct backend *backend, void *data, const void *address, size_t size,
                             struct error *error) {
    TRY(cuda_enter(backend, error));
    return copy(data, address, size, cudaMemcpyDeviceToHost, error);
}

static enum status cuda_pin(struct backend *backend, size_t size, void **memory,
                            struct error *error) {
    TRY(cuda_enter(backend, error));
    TRY(cuda_slab_alloc(size, memory, error));
    ((struct cuda_backend *)backend)->lacks_pinned |= !cuda_is_pinned(*memory);
    return STATUS_OK;
}

static void cuda_unpin(struct backend *backend, void *memory, size_t size) {
    cudaSetDevice(backend->card);
    cuda_slab_free(memory, size);
}

static enum status cuda_upload(struct backend *backend, void *address, const void *pinned,
                               size_t size, struct error *error) {
    TRY(cuda_enter(backend, error));
    return cuda_check(cudaMemcpyAsync(address, pinned, size, cudaMemcpyHostToDevice,
                                      ((struct cuda_backend *)backend)->uploads),
                      "copy", error);
}

static enum status cuda_finish_uploads(struct backend *backend, struct error *error) {
    TRY(cuda_enter(backend, error));
    return cuda_check(cudaStreamSynchronize(((struct cuda_backend *)backend)->uploads), "copy",
                      error);
}

static const struct backend_functions functions = {
    .close = cuda_close,
    .check = cuda_check_device,
    .alloc = cuda_alloc,
    .release = cuda_release,
    .write = cuda_write,
    .read = cuda_read,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .upload = cuda_upload,
    .finish_uploads = cuda_finish_uploads,
    .probe_cpu = cpu_experts_probe,
    .packed_size = cuda_packed_size,
    .pack = cuda_pack,
    .cache_size = gpu_cache_size,
    .supports = cuda_supports,
    .plan_size = cuda_plan_size,
    .plan = cuda_plan,
    .free_plan = cuda_free_plan,
    .input = gpu_input,
    .run = cuda_run,
    .fetch = cuda_fetch,
};

static enum status find_gpu(struct backend *backend, struct cudaDeviceProp *properties,
                            struct error *error) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return FAIL(error, STATUS_DEVICE,
                    "no NVIDIA driver was found; install one, or use `device=cpu`");
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, STATUS_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d and this build needs %d; update the "
                    "driver, or use `device=cpu`",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (result != cudaSuccess || count == 0)
        return FAIL(error, STATUS_DEVICE, "no usable NVIDIA GPU was found (%s); use `device=cpu`",
                    cudaGetErrorString(result));
    if (backend->card >= count)
        return FAIL(error, STATUS_DEVICE,
                    "there is no cuda:%d; CUDA lists %d GPU%s, from cuda:0 on", backend->card,
                    count, count == 1 ? "" : "s");
    backend->card_count = count;
    snprintf(backend->driver, sizeof backend->driver, "CUDA %d.%d", driver / 1000,
             driver % 1000 / 10);
    return cuda_check(cudaGetDeviceProperties(properties, backend->card), "describe itself", error);
}

static enum status open_gpu(struct cuda_backend *cuda, const struct cuda_profile *profile,
                            struct error *error) {
    struct cudaDeviceProp properties;
    TRY(find_gpu(&cuda->backend, &properties, error));
    cuda->gpu.sm_count = properties.multiProcessorCount;
    cuda->gpu.l2_bytes = properties.l2CacheSize;
    cuda->gpu.shared_bytes = (int)properties.sharedMemPerBlockOptin;
    cuda->gpu.sm_shared_bytes = (int)properties.sharedMemPerMultiprocessor;
    memcpy(cuda->gpu.grid_limits, properties.maxGridSize, sizeof cuda->gpu.grid_limits);
    cuda->backend.shared_memory = properties.integrated;
    cuda->gpu.expands_scales = !profile && properties.memoryBusWidth >= HBM_BUS_BITS;
    if (profile)
        TRY(cuda_profile_limit(profile, &cuda->gpu, error));
    cudaError_t result = cudaSetDevice(cuda->backend.card);
    if (result == cudaSuccess)
        result = cuda_probe(&cuda->gpu);
    cudaGetLastError();
    if (result == cudaErrorNoKernelImageForDevice)
        return FAIL(error, STATUS_DEVICE,
                    "this build has no code for the %s (sm_%d%d); from sm_75 on, add it to "
                    "CMAKE_CUDA_ARCHITECTURES, or else use `device=cpu`",
                    properties.name, properties.major, properties.minor);
    size_t available = 0, total = 0;
    if (result == cudaSuccess)
        result = cuda_count_memory(&cuda->backend, &available, &total);
    if (result != cudaSuccess)
        return FAIL(error, STATUS_DEVICE, "the %s does not start (%s); use `device=cpu`",
                    properties.name, cudaGetErrorString(result));
    cuda->backend.free_memory = available;
    // CUDA cannot tell our share from that of other programs; a context takes less than this.
    cuda->backend.own_memory = MIN(total - available, (size_t)640 << 20);
    snprintf(cuda->backend.description, sizeof cuda->backend.description, "%.100s%s%s",
             properties.name, profile ? ", held to " : "", profile ? profile->name : "");
    return profile ? cuda_profile_check_code(profile, &cuda->gpu, error) : STATUS_OK;
}

static enum status choose_arithmetic(struct cuda_backend *cuda, struct error *error) {
    const char *setting = getenv("QUERN_CUDA_EXPERTS");
    cuda->integer_experts = setting && !strcmp(setting, "int8");
    if (setting && *setting && !cuda->integer_experts && strcmp(setting, "bf16") != 0)
        return FAIL(error, STATUS_ARGUMENT, "QUERN_CUDA_EXPERTS takes bf16 or int8, not '%.40s'",
                    setting);
    // Stored pages are found only by the arithmetic that wrote them.
    cuda->backend.revision += cuda->integer_experts << 16;
    return STATUS_OK;
}

enum status cuda_open_code(const struct backend_options *options,
                           const struct cuda_profile *profile, struct backend **backend,
                           struct error *error) {
    struct cuda_backend cuda = {.backend = {.functions = &functions,
                                            .name = "cuda",
                                            .revision = 2,
                                            .card = options->card,
                                            .preferred_rows = PREFERRED_ROWS},
                                .pool = options->pool};
    TRY(choose_arithmetic(&cuda, error));
    TRY(open_gpu(&cuda, profile, error));
    cuda.backend.repeatable_rows = cuda.gpu.warpgroups ? NARROW_ROWS : FEW_ROWS;
    TRY(cuda_check(cudaStreamCreateWithFlags(&cuda.uploads, cudaStreamNonBlocking), "make a stream",
                   error));
    struct cuda_backend *opened = malloc(sizeof *opened);
    if (!opened) {
        cudaStreamDestroy(cuda.uploads);
        return FAIL_MEMORY(error);
    }
    *opened = cuda;
    *backend = &opened->backend;
    return STATUS_OK;
}

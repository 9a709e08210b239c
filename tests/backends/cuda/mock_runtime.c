#include "backends/cuda/mock_runtime.h"

#include "backends/cuda/cubin.h"
#include "backends/cuda/kernels/jobs.h"
#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { KERNEL_LIMIT = 2048, PIN_LIMIT = 256 };

struct mock_cuda mock_cuda;

static struct kernel {
    const void *function, *wrapper;
    const char *name;
    struct kernel_needs needs;
    int dynamic_limits[MOCK_CUDA_DEVICES]; // an attribute is set for one device
    bool launched;
} kernels[KERNEL_LIMIT];
static int kernel_count;

static struct pin {
    char *memory;
    size_t size;
} pins[PIN_LIMIT];

// No memory of the host's is this high.
static const uintptr_t first_device_address = 1ull << 60;
static uintptr_t device_bytes;
// Every stream, event and graph is the handle of the device that was current when it was made.
static char handles[MOCK_CUDA_DEVICES];
static _Thread_local int current_device;

#define REFUSE(code, ...) (snprintf(mock_cuda.refusal, sizeof mock_cuda.refusal, __VA_ARGS__), code)

static int code_number(void) {
    return mock_cuda.capability.code ? mock_cuda.capability.code : mock_cuda.capability.number;
}

void mock_cuda_choose(const struct capability *capability) {
    mock_cuda = (struct mock_cuda){.capability = *capability,
                                   .free_bytes = 1ull << 40,
                                   .total_bytes = 1ull << 40,
                                   .pinnable_bytes = SIZE_MAX};
    for (struct kernel *kernel = kernels; kernel < kernels + kernel_count; kernel++) {
        if (!cubin_find_needs(kernel->wrapper, kernel->name, code_number(), &kernel->needs)) {
            fprintf(stderr, "this build has no machine code for %s\n", kernel->name);
            exit(1);
        }
        for (int device = 0; device < MOCK_CUDA_DEVICES; device++)
            kernel->dynamic_limits[device] = UNASKED_SHARED_BYTES - kernel->needs.shared_bytes;
    }
}

// Each profile has a copy of a kernel, under the same name.
static bool was_launched(const char *name) {
    for (int i = 0; i < kernel_count; i++)
        if (kernels[i].launched && !strcmp(kernels[i].name, name))
            return true;
    return false;
}

const char *mock_cuda_idle_kernel(void) {
    for (int i = 0; i < kernel_count; i++)
        if (!was_launched(kernels[i].name))
            return kernels[i].name;
    return NULL;
}

// What nvcc's own code calls, to announce the kernels before main.

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__cudaRegisterFatBinary(void *wrapper) {
    return wrapper;
}

void __cudaRegisterVar(void) {
}

void __cudaRegisterFunction(void *wrapper, const char *function, const char *name) {
    if (kernel_count == KERNEL_LIMIT)
        abort();
    kernels[kernel_count++] = (struct kernel){function, wrapper, name};
}

#define IGNORED(name)                                                                              \
    void name(void) {                                                                              \
    }
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
// Only launches with <<<>>> would call these.
IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaGetKernel)
IGNORED(__cudaLaunchKernel)
// NOLINTEND(bugprone-reserved-identifier)

// The device

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = MOCK_CUDA_DEVICES;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

static bool is_foreign(cudaStream_t stream) {
    return stream != cudaStreamPerThread && (void *)stream != &handles[current_device];
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    const struct capability *capability = &mock_cuda.capability;
    *properties = (struct cudaDeviceProp){
        .major = capability->number / 10,
        .minor = capability->number % 10,
        .multiProcessorCount = capability->processors,
        .sharedMemPerBlock = UNASKED_SHARED_BYTES,
        .sharedMemPerBlockOptin = (size_t)capability->block_kib << 10,
        .sharedMemPerMultiprocessor = (size_t)capability->processor_kib << 10,
        .maxThreadsPerBlock = BLOCK_THREADS,
        .maxGridSize = {INT32_MAX, GRID_SIDE, GRID_SIDE},
        .integrated = capability->integrated};
    snprintf(properties->name, sizeof properties->name, "%s", capability->name);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return mock_cuda.refusal;
}

// Memory

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = mock_cuda.free_bytes;
    *total = mock_cuda.total_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    *address = (void *)(first_device_address + device_bytes); // NOLINT(performance-no-int-to-ptr)
    device_bytes += ROUND_UP(size, 256);
    mock_cuda.allocations[current_device]++;
    return cudaSuccess;
}

static struct pin *find_pin(const void *address) {
    for (struct pin *pin = pins; pin < pins + PIN_LIMIT; pin++)
        if (address ? (uintptr_t)address - (uintptr_t)pin->memory < pin->size : !pin->size)
            return pin;
    return NULL;
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    struct pin *pin = find_pin(NULL);
    if (!pin || size > mock_cuda.pinnable_bytes)
        return REFUSE(cudaErrorMemoryAllocation, "no more memory can be pinned");
    *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *pin = (struct pin){*memory, size};
    mock_cuda.pinnable_bytes -= size;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    if (!memory)
        return cudaSuccess;
    struct pin *pin = find_pin(memory);
    if (!pin)
        return REFUSE(cudaErrorInvalidValue, "freeing memory that is not pinned");
    munmap(memory, pin->size);
    mock_cuda.pinnable_bytes += pin->size;
    *pin = (struct pin){0};
    return cudaSuccess;
}

// As under WSL 2 at its worst, only the driver's own memory can be pinned.
cudaError_t cudaHostRegister(void *memory, size_t size, unsigned flags) {
    return cudaErrorNotSupported;
}

cudaError_t cudaHostUnregister(void *memory) {
    return cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *memory, unsigned flags) {
    return cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *memory) {
    attributes->type = find_pin(memory) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

// Where the probe leaves what its code can do.
static const void *probed;

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (is_foreign(stream))
        return REFUSE(cudaErrorInvalidResourceHandle, "a copy on another device's stream");
    if (from == probed)
        memcpy(to, (int[]){code_number() >= 90, code_number() == 90, code_number() >= 80}, size);
    else if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, size);
    return cudaSuccess;
}

// Kernels

static struct kernel *find_kernel(const void *function) {
    struct kernel *kernel = kernels;
    while (kernel->function != function)
        kernel++;
    return kernel;
}

// A processor has four parts, each with a quarter of the registers and of a block's warps.
static int most_threads(const struct kernel *kernel) {
    int registers = kernel->needs.registers + mock_cuda.extra_registers;
    int warps = BLOCK_REGISTERS / 4 / ROUND_UP(32 * registers, WARP_REGISTER_STEP) * 4;
    return MIN(32 * warps, BLOCK_THREADS);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    const struct kernel *kernel = find_kernel(function);
    *attributes = (struct cudaFuncAttributes){.sharedSizeBytes = (size_t)kernel->needs.shared_bytes,
                                              .maxThreadsPerBlock = most_threads(kernel)};
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute,
                                 int value) {
    struct kernel *kernel = find_kernel(function);
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if (value + kernel->needs.shared_bytes > mock_cuda.capability.block_kib << 10)
        return REFUSE(cudaErrorInvalidValue, "a limit of %d bytes for %s", value, kernel->name);
    kernel->dynamic_limits[current_device] = value;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int *size, const void *function,
                                                 const cudaLaunchConfig_t *config) {
    *size = mock_cuda.capability.cluster_limit;
    return *size ? cudaSuccess : REFUSE(cudaErrorNotSupported, "there are no clusters");
}

static const char *check_option(const cudaLaunchAttribute *option, dim3 grid) {
    if (option->id == cudaLaunchAttributeProgrammaticStreamSerialization)
        return code_number() >= 90 ? NULL : "a dependent launch";
    if (option->id != cudaLaunchAttributeClusterDimension)
        return "an unknown option";
    dim3 cluster = {option->val.clusterDim.x, option->val.clusterDim.y, option->val.clusterDim.z};
    bool fits = cluster.x * cluster.y * cluster.z <= (unsigned)mock_cuda.capability.cluster_limit;
    bool divides = !(grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z);
    return code_number() >= 90 && fits && divides ? NULL : "its cluster";
}

static bool is_reachable(const void *address) {
    return (uintptr_t)address >= first_device_address || (address && find_pin(address));
}

// These are the kernels that are given host memory.
static bool reaches_its_memory(const struct kernel *kernel, const void *job) {
    if (strstr(kernel->name, "select_kernel"))
        return is_reachable(((const struct pick_job *)job)->candidates);
    if (!strstr(kernel->name, "begin_kernel"))
        return true;
    const struct begin_job *begin = job;
    for (int i = 0; i < begin->copy_count; i++)
        if (!is_reachable(begin->copies[i].from))
            return false;
    return !begin->rope_count || is_reachable(begin->host_rows);
}

static const char *check_launch(const struct kernel *kernel, const cudaLaunchConfig_t *config,
                                const void *job) {
    dim3 grid = config->gridDim, block = config->blockDim;
    if (is_foreign(config->stream))
        return "another device's stream";
    if (config->dynamicSmemBytes > (size_t)kernel->dynamic_limits[current_device])
        return "its shared memory";
    if (!block.x || block.x * block.y * block.z > (unsigned)most_threads(kernel))
        return "its threads";
    if (grid.x - 1 >= INT32_MAX || grid.y - 1 >= GRID_SIDE || grid.z - 1 >= GRID_SIDE)
        return "its grid";
    if (code_number() != 90 &&
        (strstr(kernel->name, "wide_kernel") || strstr(kernel->name, "narrow_kernel")))
        return "wgmma";
    const char *fault = reaches_its_memory(kernel, job) ? NULL : "memory that is not pinned";
    for (unsigned i = 0; i < config->numAttrs && !fault; i++)
        fault = check_option(&config->attrs[i], grid);
    return fault;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
    struct kernel *kernel = find_kernel(function);
    const char *fault = check_launch(kernel, config, arguments[0]);
    if (fault)
        return REFUSE(cudaErrorInvalidConfiguration, "%s, with %u threads and %zu bytes: %s", fault,
                      config->blockDim.x, config->dynamicSmemBytes, kernel->name);
    if (strstr(kernel->name, "probe_kernel"))
        probed = *(void **)arguments[0];
    kernel->launched = true;
    mock_cuda.launches++;
    return cudaSuccess;
}

// The rest has nothing to do.

#define SUCCEEDS(name, ...)                                                                        \
    cudaError_t name(__VA_ARGS__) {                                                                \
        return cudaSuccess;                                                                        \
    }
#define MAKES(name, ...)                                                                           \
    cudaError_t name(__VA_ARGS__) {                                                                \
        *made = (void *)&handles[current_device];                                                  \
        return cudaSuccess;                                                                        \
    }

MAKES(cudaStreamCreateWithFlags, cudaStream_t *made, unsigned flags)
MAKES(cudaEventCreateWithFlags, cudaEvent_t *made, unsigned flags)
MAKES(cudaStreamEndCapture, cudaStream_t stream, cudaGraph_t *made)
MAKES(cudaGraphInstantiateWithFlags, cudaGraphExec_t *made, cudaGraph_t graph,
      unsigned long long flags)
SUCCEEDS(cudaGetLastError, void)
SUCCEEDS(cudaFree, void *address)
SUCCEEDS(cudaStreamDestroy, cudaStream_t stream)
SUCCEEDS(cudaStreamSynchronize, cudaStream_t stream)
SUCCEEDS(cudaStreamQuery, cudaStream_t stream)
SUCCEEDS(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
SUCCEEDS(cudaStreamBeginCapture, cudaStream_t stream, enum cudaStreamCaptureMode mode)
SUCCEEDS(cudaEventDestroy, cudaEvent_t event)
SUCCEEDS(cudaEventRecord, cudaEvent_t event, cudaStream_t stream)
SUCCEEDS(cudaEventSynchronize, cudaEvent_t event)
SUCCEEDS(cudaGraphDestroy, cudaGraph_t graph)
SUCCEEDS(cudaGraphExecDestroy, cudaGraphExec_t graph)
SUCCEEDS(cudaGraphLaunch, cudaGraphExec_t graph, cudaStream_t stream)
// What CUDA 12 has for __cudaLaunchKernel.
SUCCEEDS(cudaLaunchKernel, const void *function, dim3 grid, dim3 block, void **arguments,
         size_t bytes, cudaStream_t stream)

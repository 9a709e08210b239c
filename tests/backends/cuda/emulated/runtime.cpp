// CUDA's runtime for two emulated sm_86 GPUs of a few processors. Device memory is the host's, and
// all work is done when it is asked for, unless a graph is capturing it.
#include "backends/cuda/emulated/block.h"
#include "backends/cuda/emulated/language.h"

#include <mutex>
#include <stdlib.h>
#include <vector>

uint3 blockIdx;
dim3 blockDim, gridDim;

struct CUgraph_st {
    std::vector<std::function<void()>> work;
};

struct CUgraphExec_st : CUgraph_st {};

// A stream that waits for an event of a capturing stream is captured with it.
struct CUstream_st {
    CUgraph_st *capture;
    int device;
    std::vector<cudaStream_t> followers;
};

struct CUevent_st {
    cudaStream_t stream;
};

namespace {

constexpr size_t MEMORY_BYTES = 8ull << 30, BLOCK_SHARED_BYTES = EMULATED_SHARED_BYTES - 1024;

thread_local int current_device;

cudaError_t submit(cudaStream_t stream, std::function<void()> work) {
    if (stream && stream != cudaStreamPerThread && stream->device != current_device)
        return cudaErrorInvalidResourceHandle;
    if (stream && stream != cudaStreamPerThread && stream->capture)
        stream->capture->work.push_back(std::move(work));
    else
        work();
    return cudaSuccess;
}

} // namespace

cudaError_t emulate_launch(const cudaLaunchConfig_t *config, std::function<void()> thread) {
    dim3 grid = config->gridDim, block = config->blockDim;
    size_t shared_bytes = config->dynamicSmemBytes;
    if (!grid.x || !grid.y || !grid.z || block.y * block.z != 1 ||
        shared_bytes > BLOCK_SHARED_BYTES)
        return cudaErrorInvalidConfiguration;
    return submit(config->stream, [=]() mutable {
        static std::mutex processor;
        std::lock_guard<std::mutex> lock(processor);
        gridDim = grid, blockDim = block;
        for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
            for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
                for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
                    emulate_block((int)block.x, shared_bytes, thread);
    });
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 2;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {"emulated sm_86"};
    properties->major = 8, properties->minor = 6;
    properties->multiProcessorCount = 4;
    properties->memoryBusWidth = getenv("QUERN_TEST_HBM") ? 5120 : 384;
    properties->maxThreadsPerMultiProcessor = 1536;
    properties->sharedMemPerBlockOptin = BLOCK_SHARED_BYTES;
    properties->sharedMemPerMultiprocessor = EMULATED_SHARED_BYTES;
    properties->maxGridSize[0] = INT32_MAX;
    properties->maxGridSize[1] = properties->maxGridSize[2] = UINT16_MAX;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = MEMORY_BYTES;
    return cudaSuccess;
}

// New memory is full of NaN.
cudaError_t cudaMalloc(void **address, size_t size) {
    if (size > MEMORY_BYTES || posix_memalign(address, 256, size))
        return cudaErrorMemoryAllocation;
    memset(*address, 0xff, size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    free(address);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
    return cudaMalloc(address, size);
}

cudaError_t cudaFreeHost(void *address) {
    return cudaFree(address);
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *address, unsigned) {
    *on_device = address;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
    attributes->type = cudaMemoryTypeHost;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
    return submit(stream, [=] { memcpy(to, from, size); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new CUstream_st{nullptr, current_device};
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    stream->capture = new CUgraph_st();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    for (cudaStream_t follower : stream->followers)
        follower->capture = nullptr;
    stream->followers.clear();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st();
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->stream = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (event->stream && event->stream->capture && !stream->capture) {
        stream->capture = event->stream->capture;
        event->stream->followers.push_back(stream);
    }
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph,
                                          unsigned long long) {
    *ready = new CUgraphExec_st{*graph};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    for (auto &work : graph->work)
        work();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = EMULATED_THREAD_LIMIT;
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid launch";
}

// With no work in flight and no clusters, these have nothing to do.
#define SUCCEEDS(declaration)                                                                      \
    cudaError_t declaration {                                                                      \
        return cudaSuccess;                                                                        \
    }
SUCCEEDS(cudaGetLastError())
SUCCEEDS(cudaHostRegister(void *, size_t, unsigned))
SUCCEEDS(cudaHostUnregister(void *))
SUCCEEDS(cudaStreamSynchronize(cudaStream_t))
SUCCEEDS(cudaStreamQuery(cudaStream_t))
SUCCEEDS(cudaEventSynchronize(cudaEvent_t))
SUCCEEDS(cudaFuncSetAttribute(const void *, cudaFuncAttribute, int))
SUCCEEDS(cudaOccupancyMaxPotentialClusterSize(int *, const void *, const cudaLaunchConfig_t *))

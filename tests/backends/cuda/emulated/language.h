// What CUDA adds to C++, so that a host compiler can build the kernels. It is included before each
// kernel's source, together with instructions.h, which takes the place of ptx.cuh.
#ifndef QUERN_TESTS_BACKENDS_CUDA_EMULATED_LANGUAGE_H
#define QUERN_TESTS_BACKENDS_CUDA_EMULATED_LANGUAGE_H

#include "backends/emulator/threads.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <math.h>
#include <string.h>

#undef __shared__
#undef __launch_bounds__
#undef __maxnreg__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ static // one block runs at a time
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __grid_constant__
#define __forceinline__ inline

extern uint3 blockIdx;
extern dim3 blockDim, gridDim;
#define threadIdx (uint3{(unsigned)emulated_thread, 0, 0})

cudaError_t emulate_launch(const cudaLaunchConfig_t *config, std::function<void()> thread);

template <class Job, class Link>
cudaError_t emulate_launch(const cudaLaunchConfig_t *config, void (*kernel)(Job, Link),
                           const Job &job, const Link &link) {
    return emulate_launch(config, [=] { kernel(job, link); });
}
#define cudaLaunchKernelEx emulate_launch

template <class... Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments...), cudaFuncAttribute which, int value) {
    return cudaFuncSetAttribute((const void *)kernel, which, value);
}

template <class... Arguments>
cudaError_t cudaOccupancyMaxPotentialClusterSize(int *size, void (*kernel)(Arguments...),
                                                 const cudaLaunchConfig_t *config) {
    return cudaOccupancyMaxPotentialClusterSize(size, (const void *)kernel, config);
}

template <class A, class B> auto min(A a, B b) {
    std::common_type_t<decltype(+a), decltype(+b)> first = a, second = b;
    return std::min(first, second);
}

template <class A, class B> auto max(A a, B b) {
    std::common_type_t<decltype(+a), decltype(+b)> first = a, second = b;
    return std::max(first, second);
}

template <class To, class From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof from);
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#define __float_as_uint same_bits<uint32_t, float>
#define __float_as_int same_bits<int, float>
#define __uint_as_float same_bits<float, uint32_t>
#define __int_as_float same_bits<float, int>
#define __float2int_rn(x) ((int)lrintf(x))
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __popc __builtin_popcount
#define rsqrtf(x) (1 / sqrtf(x))
#define __ldcg(address) (*(address))
#define __ldcv(address) (*(address))
#define __ldg(address) (*(address))
#define __nanosleep(time) ((void)0)
#define __threadfence() ((void)0)
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __barrier_sync(barrier) emulator_barrier(barrier, 0)
#define __syncthreads() emulator_barrier(0, 0)

inline void sincospif(float x, float *sine, float *cosine) {
    *sine = (float)sin(M_PI * x), *cosine = (float)cos(M_PI * x);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> shift % 32);
}

template <class Type> Type atomicAdd(Type *address, Type value) {
    Type old = *address;
    *address += value;
    return old;
}

inline void __syncwarp(unsigned mask = ~0u) {
    emulator_collective(mask, nullptr, nullptr);
}

template <class Type> Type __shfl_sync(unsigned mask, Type value, int source, int width = 32) {
    struct exchange {
        Type given, got;
        int source;
    } own = {value, value, (emulated_thread % 32 & -width) + (source & (width - 1))};
    emulator_collective(mask, &own, [](void *const *lanes) {
        for (int i = 0; i < 32; i++)
            if (exchange *to = (exchange *)lanes[i]; to && lanes[to->source])
                to->got = ((exchange *)lanes[to->source])->given;
    });
    return own.got;
}

template <class Type> Type __shfl_xor_sync(unsigned mask, Type value, int distance) {
    return __shfl_sync(mask, value, emulated_thread ^ distance);
}

template <class Type> Type __shfl_up_sync(unsigned mask, Type value, int distance) {
    int lane = emulated_thread % 32;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    unsigned own = vote;
    emulator_collective(mask, &own, [](void *const *lanes) {
        unsigned votes = 0;
        for (int i = 0; i < 32; i++)
            votes |= lanes[i] ? *(unsigned *)lanes[i] << i : 0;
        for (int i = 0; i < 32; i++)
            if (lanes[i])
                *(unsigned *)lanes[i] = votes;
    });
    return own;
}

inline bool __any_sync(unsigned mask, bool vote) {
    return __ballot_sync(mask, vote);
}

inline int __syncthreads_count(bool vote) {
    static int votes;
    votes += vote;
    __syncthreads();
    int count = votes;
    __syncthreads();
    votes = 0;
    __syncthreads();
    return count;
}

#endif

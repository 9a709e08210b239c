// Takes the place of ptx.cuh, with the instructions of sm_86 as the PTX manual defines them.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_PTX_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_PTX_CUH

#include "backends/cuda/emulated/language.h"

#define DEVICE static inline
#define HAS_OVERLAP 0
#define HAS_WARPGROUPS 0
#define HAS_BF16 1

// Full of NaN when a block starts.
uint8_t *shared_memory();
uint64_t device_nanoseconds();

template <class Type> Type *in_register(Type *pointer) {
    return pointer;
}

#define opaque_thread_index() (threadIdx.x)
#define start_next_kernel() ((void)0)
#define wait_for_previous_kernel() ((void)0)
#define prefetch_line(address) ((void)(address))
#define fast_exp2 exp2f

template <int COUNT> void sync_threads(int barrier) {
    emulator_barrier(barrier, COUNT);
}

inline void sync_threads(int barrier, int count) {
    emulator_barrier(barrier, count);
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        int8_t byte = ((uint64_t)high << 32 | low) >> (selectors & 7) * 8;
        result |= (uint32_t)(uint8_t)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

float2 unpack_f16(uint32_t pair);
uint32_t pack_f16(float first, float second);
float2 unpack_bf16(uint32_t pair);
uint32_t pack_bf16(float first, float second);
uint32_t fma_f16(uint32_t a, uint32_t b, uint32_t c);
uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c);

inline uint32_t broadcast_half(uint32_t pair, bool second) {
    return (second ? pair >> 16 : pair & 0xffff) * 0x10001;
}

void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
              float weight_scale);
void mma_f16_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b);
void mma_int8(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
              uint32_t b1);
void mma_int8_k16(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b);
void load_matrices(uint32_t (&out)[4], const void *row);
void load_transposed(uint32_t (&out)[4], const void *row);

// A copy leaves NaN at its target at once, and the data only when its thread waits for it.
void copy_async(void *to, const void *from, bool present);
void copy_commit();
void copy_finish(size_t pending);

inline void copy_async_if(bool condition, void *to, const void *from) {
    if (condition)
        copy_async(to, from, true);
}

template <int PENDING> void copy_wait() {
    copy_finish(PENDING);
}

#endif

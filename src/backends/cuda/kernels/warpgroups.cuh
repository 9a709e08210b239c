// The shapes of wgmma that the kernels for many rows use, and what else those kernels share.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_WARPGROUPS_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_WARPGROUPS_CUH

#include "backends/cuda/kernels/common.cuh"

#if HAS_WARPGROUPS

// Tells the compiler that all lanes have the same value, so that it uses uniform registers.
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// The same rows as the transpose of an operand. Each next 64 columns are `slab_bytes` further on.
DEVICE uint64_t swizzled_columns(const void *first, int slab_bytes) {
    return (swizzled_rows(first) & ~(1ull << 16)) | (uint64_t)(slab_bytes >> 4) << 16;
}

// Ends this warp's cp.async copies, so that wgmma may read them after a barrier.
DEVICE void publish_copies() {
    copy_commit();
    copy_wait<0>();
    fence_shared_for_async();
    __syncwarp();
}

#define SUMS_32 SUMS_16(0), SUMS_16(16)
#define SUMS_48 SUMS_32, SUMS_16(32)
#define SUMS_64 SUMS_48, SUMS_16(48)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                   \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64                                                                                   \
    NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(shape, names, inputs, transposed, adds, ...)                                         \
    asm volatile("wgmma.mma_async.sync.aligned." shape " {" names "}, " inputs                     \
                 ", 1, 1, " transposed ";"                                                         \
                 : __VA_ARGS__                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)adds))
#define WGMMA_BF16(rows, names, inputs, ...)                                                       \
    WGMMA("m64n" #rows "k16.f32.bf16.bf16", names, inputs, "0", ADDS, __VA_ARGS__)

// sums (64 by 2 * COUNT) += a (64 by 16) times the transpose of b (2 * COUNT by 16). Unless it
// ADDS, it starts from zero.
template <bool ADDS = true, int COUNT>
DEVICE void wgmma_bf16(float (&sums)[COUNT], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (COUNT == 4)
        WGMMA_BF16(8, "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8, %9", SUMS_4(0));
    else if constexpr (COUNT == 8)
        WGMMA_BF16(16, NAMES_8, "{%8, %9, %10, %11}, %12, %13", SUMS_4(0), SUMS_4(4));
    else if constexpr (COUNT == 16)
        WGMMA_BF16(32, NAMES_16, "{%16, %17, %18, %19}, %20, %21", SUMS_16(0));
    else if constexpr (COUNT == 32)
        WGMMA_BF16(64, NAMES_32, "{%32, %33, %34, %35}, %36, %37", SUMS_32);
    else if constexpr (COUNT == 48)
        WGMMA_BF16(96, NAMES_48, "{%48, %49, %50, %51}, %52, %53", SUMS_48);
    else
        WGMMA_BF16(128, NAMES_64, "{%64, %65, %66, %67}, %68, %69", SUMS_64);
}

// sums (64 by 128) += a (64 by 16) times b (16 by 128), from swizzled_columns.
DEVICE void wgmma_f16(float (&sums)[64], const uint32_t (&a)[4], uint64_t b) {
    WGMMA("m64n128k16.f32.f16.f16", NAMES_64, "{%64, %65, %66, %67}, %68, %69", "1", true, SUMS_64);
}

// sums (64 by 64) += a (64 by 16) times the transpose of b (64 by 16), both in shared memory.
DEVICE void wgmma_f16(float (&sums)[32], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_32
                 "}, %32, %33, 1, 1, 1, 0, 0;"
                 : SUMS_32
                 : "l"(a), "l"(b));
}

#endif
#endif

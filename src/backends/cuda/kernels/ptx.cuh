// Inline PTX for the instructions that CUDA C++ lacks, with fallbacks for older GPUs.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_PTX_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_PTX_CUH

#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__

#if __CUDA_ARCH__ >= 900
#define HAS_OVERLAP 1
#else
#define HAS_OVERLAP 0
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS 1
#else
#define HAS_WARPGROUPS 0
#endif
#if __CUDA_ARCH__ >= 800
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Returns the same pointer, forced into a register. The compiler would otherwise compute it again
// in each turn of a loop.
template <class Type> DEVICE Type *in_register(Type *pointer) {
    uint32_t address = shared_address(pointer);
    asm volatile("mov.b32 %0, %0;" : "+r"(address));
    return (Type *)__cvta_shared_to_generic(address);
}

// threadIdx.x, but opaque to the compiler, so that address arithmetic in a rare branch is not
// hoisted out of its loop, where it would hold registers.
DEVICE unsigned opaque_thread_index() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

DEVICE uint64_t device_nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Waits for COUNT threads of the block. Barrier 0 is that of __syncthreads.
template <int COUNT> DEVICE void sync_threads(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

DEVICE void sync_threads(int barrier, int count) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void start_next_kernel() {
#if HAS_OVERLAP
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if HAS_OVERLAP
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// As __byte_perm, but a selector with its fourth bit set gives the sign of its byte, repeated.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// Numbers. A pair of 16-bit floats is a word with the first in its low half.

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float2 unpack_f16(uint32_t pair) {
    float2 result;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(result.x), "=f"(result.y)
        : "r"(pair));
    return result;
}

DEVICE uint32_t pack_f16(float first, float second) {
    uint32_t pair;
#if HAS_BF16
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
}

DEVICE float2 unpack_bf16(uint32_t pair) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

DEVICE uint32_t pack_bf16(float first, float second) {
#if HAS_BF16
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    auto round = [](float value) {
        uint32_t bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
#endif
}

DEVICE uint32_t bf16_to_f16(uint32_t pair, float factor) {
    float2 values = unpack_bf16(pair);
    return pack_f16(values.x * factor, values.y * factor);
}

// Broadcasts one half of a pair. In this form the compiler folds it into the next instruction.
DEVICE uint32_t broadcast_half(uint32_t pair, bool second) {
    uint32_t first_twice, second_twice;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b};}"
        : "=r"(first_twice), "=r"(second_twice)
        : "r"(pair));
    return second ? second_twice : first_twice;
}

DEVICE uint32_t fma_f16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Keeps subnormal inputs, which the decoding of weights depends on.
DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
#if HAS_BF16
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
#else
    float2 x = unpack_bf16(a), y = unpack_bf16(b), z = unpack_bf16(c);
    return pack_bf16(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
#endif
}

// Tensor cores: sums (16 by 8) += a (16 by 16) times b (16 by 8).

DEVICE void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if HAS_BF16
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, "
        "{%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, "
        "{%0, %1, %2, %3};"
#endif
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Turing has no bf16 tensor cores and uses float16. There `a` is multiplied by `weight_scale` to
// bring it into range, and so the sums come out that many times as large.
DEVICE void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                     float weight_scale) {
#if HAS_BF16
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    // Trained activations can overflow float16, so a factor of 64 moves from them to the weights.
    uint32_t halves[4];
    for (int i = 0; i < 4; i++)
        halves[i] = bf16_to_f16(a[i], weight_scale * 64);
    mma_f16(sums, halves, bf16_to_f16(b0, 1.0f / 64), bf16_to_f16(b1, 1.0f / 64));
#endif
}

// Float16, with 8 columns of `a` and rows of `b`.
DEVICE void mma_f16_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// Signed bytes: sums (16 by 8) += a (16 by 16) times b (16 by 8).
DEVICE void mma_int8_k16(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#if HAS_BF16
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%4}, {%6}, {%0, %1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%5}, {%6}, {%2, %3};"
#endif
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// With 32 columns of `a` and rows of `b`.
DEVICE void mma_int8(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                     uint32_t b0, uint32_t b1) {
#if HAS_BF16
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    mma_int8_k16(sums, a0, a1, b0);
    mma_int8_k16(sums, a2, a3, b1);
#endif
}

// Four 8 by 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed(uint32_t (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// cp.async: 16 bytes a thread into shared memory. If not `present`, zeros are written.

DEVICE void copy_async(void *to, const void *from, bool present) {
#if HAS_BF16
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0)
                 : "memory");
#else
    *(uint4 *)to = present ? *(const uint4 *)from : make_uint4(0, 0, 0, 0);
#endif
}

DEVICE void copy_async_if(bool condition, void *to, const void *from) {
#if HAS_BF16
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
            shared_address(to)),
        "l"(from), "r"((int)condition)
        : "memory");
#else
    if (condition)
        copy_async(to, from, true);
#endif
}

DEVICE void copy_commit() {
#if HAS_BF16
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void copy_wait() {
#if HAS_BF16
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if HAS_OVERLAP

// Bulk copies (TMA), and the mbarriers in shared memory that signal their end.

// True in one lane of a warp.
DEVICE bool elect_lane() {
    int elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

DEVICE void barrier_init(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

DEVICE void barrier_arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

// Arrives, and makes the barrier wait for this many bytes too.
DEVICE void barrier_expect(uint64_t *barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

DEVICE void barrier_wait(uint64_t *barrier, int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again;}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// Orders this thread's writes to shared memory before the copy engine's and wgmma's use of it.
DEVICE void fence_shared_for_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Bulk copies go to the block's own shared memory. Before CUDA 12.8 they can name only the
// cluster's, which Hopper takes at no cost, but for which sm_120 calls into its driver.
#if HAS_WARPGROUPS || CUDART_VERSION < 12080
#define BULK_COPY_IN "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#else
#define BULK_COPY_IN "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#endif

DEVICE void bulk_load(void *to, const void *from, int size, uint64_t *barrier) {
    asm volatile(BULK_COPY_IN " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)), "l"(from),
                 "r"(size), "r"(shared_address(barrier))
                 : "memory");
}

// As bulk_load, for data that is read once and should not push anything else out of the cache.
DEVICE void bulk_stream(void *to, const void *from, int size, uint64_t *barrier) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(BULK_COPY_IN ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(size), "r"(shared_address(barrier)), "l"(policy)
                 : "memory");
}

DEVICE void bulk_prefetch(const void *from, int size) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size));
}

DEVICE void bulk_store(void *to, const void *from, int size) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;" ::"l"(to),
                 "r"(shared_address(from)), "r"(size)
                 : "memory");
}

DEVICE void bulk_store_wait() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// The blocks of a cluster run together, and can write to each other's shared memory.

// Arrives at the cluster's barrier without ordering memory.
DEVICE void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}

DEVICE void cluster_wait() {
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// Maps an address in this block's shared memory to the same one in the block of that rank.
DEVICE uint32_t cluster_address(int rank, const void *place) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(place)), "r"(rank));
    return address;
}

DEVICE void cluster_store(uint32_t address, float4 values) {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(values.x),
                 "f"(values.y), "f"(values.z), "f"(values.w)
                 : "memory");
}

// The same, but it counts its bytes towards a barrier of the block that it writes to.
DEVICE void cluster_send(uint32_t address, float4 values, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
                 "{%1, %2, %3, %4}, [%5];" ::"r"(address),
                 "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
                 : "memory");
}

#endif
#if HAS_WARPGROUPS

// A warpgroup is four warps that multiply together.

template <int COUNT> DEVICE void warpgroup_shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void warpgroup_grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void warpgroup_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void warpgroup_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of registers past the start or end of a running product.
template <int COUNT> DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT> DEVICE void pin(uint32_t (&values)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+r"(values[i / 4][i % 4])::"memory");
}

// The wgmma descriptor of rows of 128 bytes, whose 16-byte pieces are swizzled: piece ^= row % 8.
DEVICE uint64_t swizzled_rows(const void *first) {
    return (shared_address(first) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)

#endif
#endif

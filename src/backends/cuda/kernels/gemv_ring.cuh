// For the GEMV: how a block's strips are divided among its warps, and the ring buffer
// in shared memory into which each warp copies its own weights.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_GEMV_RING_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_GEMV_RING_CUH

#include "backends/cuda/kernels/product.cuh"

constexpr int WARPS = 16, STRIP_LIMIT = 32;
// cp.async can only wait for a number of copies that the compiler knows.
constexpr int TMA_STAGE_LIMIT = 4, STAGE_LIMIT = 2;

struct gemv_launch {
    gemv_job job;
    int units_each, units_over;   // a block's strips or gated pairs; the first few have one more
    int chunk_tiles, chunk_bytes; // a slice is copied in chunks
    int prefetch_bytes;           // for each block
    int stages;                   // the chunks that a warp's ring holds
    int input_at, sums_at, epilogues_at, ring_at; // in shared memory, after any codebook
};

DEVICE int block_units(const gemv_launch &launch) {
    return launch.units_each + ((int)blockIdx.x < launch.units_over);
}

DEVICE int block_first_strip(const gemv_launch &launch) {
    int block = blockIdx.x;
    return (block * launch.units_each + min(block, launch.units_over)) << launch.job.product.gated;
}

// A team of warps, one for each slice, takes one of the block's strips in every round.
struct warp_work {
    int rounds, teams, team, slice, first_tile, tiles;

    __device__ __forceinline__ warp_work(const gemv_launch &launch, int warp) {
        const product_job &product = launch.job.product;
        int shift = slice_shift(product.tiles), strips = block_units(launch) << product.gated;
        teams = WARPS >> shift, team = warp >> shift, slice = warp & ((1 << shift) - 1);
        rounds = warp < WARPS ? DIVIDE_UP(strips - team << shift, WARPS) : 0;
        first_tile = slice_start(product.tiles, slice);
        tiles = slice_start(product.tiles, slice + 1) - first_tile;
    }
};

#if HAS_OVERLAP
// Copies with TMA. Each stage has a barrier.
struct ring_copies {
    uint64_t *barriers;

    __device__ __forceinline__ explicit ring_copies(int warp) {
        __shared__ uint64_t all[WARPS][TMA_STAGE_LIMIT];
        barriers = all[warp % WARPS];
        if (warp < WARPS && elect_lane()) {
#pragma unroll
            for (int stage = 0; stage < TMA_STAGE_LIMIT; stage++)
                barrier_init(barriers + stage, 1);
        }
        fence_shared_for_async();
        __syncwarp();
    }

    __device__ __forceinline__ void start(int stage, uint8_t *to, const tile_run &from, int bytes,
                                          int headers_at, int header_bytes) const {
        if (!elect_lane())
            return;
        barrier_expect(barriers + stage, bytes + header_bytes);
        bulk_stream(to, from.tiles, bytes, barriers + stage);
        if (header_bytes)
            bulk_load(to + headers_at, from.headers, header_bytes, barriers + stage);
    }

    __device__ __forceinline__ void commit() const {
    }

    __device__ __forceinline__ void wait(int stage, int parity, int) const {
        barrier_wait(barriers + stage, parity);
    }
};
#else
// Copies with cp.async. Each stage is a group.
struct ring_copies {
    __device__ __forceinline__ explicit ring_copies(int) {
    }

    static __device__ __forceinline__ void copy(uint8_t *to, const uint8_t *from, int bytes) {
        constexpr int RUN = 32 * 16, RUNS = 6;
#pragma unroll 1
        for (int at = threadIdx.x % 32 * 16; at < bytes; at += RUNS * RUN) {
#if HAS_BF16
#pragma unroll
            for (int i = 0; i < RUNS * RUN; i += RUN)
                copy_async_if(at + i < bytes, to + at + i, from + at + i);
#else
            // Turing copies through registers, so all loads must come before the first store.
            uint4 pieces[RUNS];
#pragma unroll
            for (int i = 0; i < RUNS; i++)
                pieces[i] = __ldg((const uint4 *)(from + min(at + i * RUN, bytes - 16)));
#pragma unroll
            for (int i = 0; i < RUNS; i++)
                if (at + i * RUN < bytes)
                    *(uint4 *)(to + at + i * RUN) = pieces[i];
#endif
        }
    }

    __device__ __forceinline__ void start(int, uint8_t *to, const tile_run &from, int bytes,
                                          int headers_at, int header_bytes) const {
        copy(to, from.tiles, bytes);
#pragma unroll 1
        for (int at = threadIdx.x % 32 * 16; at < header_bytes; at += 32 * 16)
            copy_async(to + headers_at + at, from.headers + at, true);
    }

    __device__ __forceinline__ void commit() const {
        copy_commit();
    }

    __device__ __forceinline__ void wait(int, int, int stages) const {
        stages == STAGE_LIMIT ? copy_wait<STAGE_LIMIT - 1>() : copy_wait<0>();
        __syncwarp();
    }
};
#endif

// One warp's ring. A stage holds a chunk's tiles, and after them any HEADERS.
template <bool HEADERS> struct weight_ring {
    ring_copies copies;
    const uint8_t *lane_strip; // lane r has that of round r
    uint8_t *chunks;
    int next_round, next_first; // of the next chunk to request
    int stage, parity;          // of the next to use

    __device__ __forceinline__ weight_ring(const gemv_launch &launch, const warp_work &work,
                                           const uint8_t *slot, int warp)
        : copies(warp), next_round(), next_first(), stage(), parity() {
        int strip = block_first_strip(launch) + work.team + threadIdx.x % 32 * work.teams;
        lane_strip = strip_address(launch.job.product, slot, strip);
        chunks = shared_memory() + launch.ring_at + warp * launch.stages * launch.chunk_bytes;
    }

    __device__ __forceinline__ void request(const gemv_launch &launch, const warp_work &work,
                                            int into) {
        const product_job &product = launch.job.product;
        const format &format = product.format;
        if (next_round < work.rounds) {
            int count = min(launch.chunk_tiles, work.tiles - next_first);
            auto strip = (const uint8_t *)__shfl_sync(ALL_LANES, (uintptr_t)lane_strip, next_round);
            tile_run from = strip_run(format, strip, product.tiles, work.first_tile + next_first);
            int headers =
                ((from.first + count - 1 >> format.header_shift) + 1) * format.header_bytes;
            copies.start(into, chunks + into * launch.chunk_bytes, from, count * format.tile_bytes,
                         launch.chunk_tiles * format.tile_bytes, HEADERS ? headers : 0);
            next_first += count;
            if (next_first == work.tiles)
                next_first = 0, next_round++;
        }
        copies.commit();
    }

    // Waits for the chunk that starts at tile `first` of the warp's slice.
    __device__ __forceinline__ tile_run acquire(const gemv_launch &launch, const warp_work &work,
                                                int first) const {
        const format &format = launch.job.product.format;
        const uint8_t *place = chunks + stage * launch.chunk_bytes;
        copies.wait(stage, parity, launch.stages);
        return {place, place + launch.chunk_tiles * format.tile_bytes,
                (work.first_tile + first) & ((1 << format.header_shift) - 1)};
    }

    // Fills its stage again.
    __device__ __forceinline__ void release(const gemv_launch &launch, const warp_work &work) {
        __syncwarp();
        request(launch, work, stage);
        if (++stage == launch.stages)
            stage = 0, parity ^= 1;
    }
};

#endif

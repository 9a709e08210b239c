// For the product of one row: how a block's strips are divided among its warps, and the ring buffer
// in shared memory through which TMA brings them their weights.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_SINGLE_RING_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_SINGLE_RING_CUH

#include "backends/cuda/kernels/chain.cuh"
#include "backends/cuda/kernels/choose.cuh"
#include "backends/cuda/kernels/product.cuh"

// Warps are specialised: workers multiply, and helpers load weights and run the epilogue.
constexpr int WORKERS = CHAIN_THREADS, WARPS = WORKERS / 32, HELPERS = 128;
constexpr int STRIP_LIMIT = 32, STAGE_LIMIT = 8;

struct single_launch {
    single_job job;
    int units_each, units_over; // a block's strips or gated pairs; the first few have one more
    int chunks, chunk_tiles;    // in a slice
    int stages;                 // each holds a chunk for every warp
    int sums_at, ring_at;       // in shared memory, after the input
};

DEVICE int block_units(const single_launch &launch) {
    return launch.units_each + ((int)blockIdx.x < launch.units_over);
}

DEVICE int block_first_strip(const single_launch &launch) {
    int block = blockIdx.x;
    return (block * launch.units_each + min(block, launch.units_over)) << launch.job.product.gated;
}

// A team of warps, one for each slice, takes one of the block's strips in every round.
struct warp_work {
    int rounds, teams, strip, end_strip, first_tile, tiles;

    __device__ __forceinline__ warp_work(const single_launch &launch, int warp) {
        const product_job &product = launch.job.product;
        int shift = slice_shift(product.tiles), slice = warp & ((1 << shift) - 1);
        int strips = block_units(launch) << product.gated;
        teams = WARPS >> shift;
        rounds = DIVIDE_UP(strips << shift, WARPS);
        strip = block_first_strip(launch) + (warp >> shift);
        end_strip = block_first_strip(launch) + strips;
        first_tile = slice_start(product.tiles, slice);
        tiles = slice_start(product.tiles, slice + 1) - first_tile;
    }

    // How many tiles of this round's slice are in the chunk that starts at `first`.
    __device__ __forceinline__ int count(const single_launch &launch, int first) const {
        return strip < end_strip ? min(launch.chunk_tiles, tiles - first) : 0;
    }

    __device__ __forceinline__ tile_run source(const product_job &product, const uint8_t *slot,
                                               int first) const {
        return strip_run(product.format, strip_address(product, slot, strip), product.tiles,
                         first_tile + first);
    }

    // That chunk once it is at `place` in the ring: its tiles, and after them their headers.
    __device__ __forceinline__ tile_run staged(const single_launch &launch, const uint8_t *place,
                                               int first) const {
        const format &format = launch.job.product.format;
        return {place, place + launch.chunk_tiles * format.tile_bytes,
                (first_tile + first) & ((1 << format.header_shift) - 1)};
    }
};

DEVICE int header_bytes(const format &format, const tile_run &run, int count) {
    return count ? (int)(run.header(format, count - 1) - run.headers) + format.header_bytes : 0;
}

// The block's expert, or 0 in another product. A whole warp calls it.
DEVICE int find_expert(const single_job &job) {
    if (!job.route)
        return 0;
    if (!job.route_ready)
        wait_for_previous_kernel();
    if (job.choose.rows)
        return warp_choice(job.choose, 0).expert_at(blockIdx.y);
    return (int)__ldcg(job.route + blockIdx.y);
}

DEVICE const uint8_t *find_slot(const single_job &job, int expert) {
    return job.route ? job.product.slots[expert] : nullptr;
}

struct block_barriers {
    uint64_t full[STAGE_LIMIT], free[STAGE_LIMIT], summed;
};

#if HAS_OVERLAP
// One warp's place in the ring.
struct weight_ring {
    uint8_t *chunks;
    block_barriers *barriers;
    int stage_bytes, stage, parity;

    __device__ __forceinline__ weight_ring(const single_launch &launch, int warp,
                                           block_barriers &all)
        : barriers(in_register(&all)), stage(), parity() {
        int chunk_bytes = launch.chunk_tiles * staged_tile_bytes(launch.job.product.format);
        chunks = in_register(shared_memory() + launch.ring_at + warp * chunk_bytes);
        stage_bytes = WARPS * chunk_bytes;
    }

    __device__ __forceinline__ tile_run acquire(const single_launch &launch, const warp_work &work,
                                                int first) {
        barrier_wait(barriers->full + stage, parity);
        return work.staged(launch, chunks + stage * stage_bytes, first);
    }

    __device__ __forceinline__ void advance(const single_launch &launch) {
        if (++stage == launch.stages)
            stage = 0, parity ^= 1;
    }

    __device__ __forceinline__ void release(const single_launch &launch) {
        barrier_arrive(barriers->free + stage);
        advance(launch);
    }
};

DEVICE void open_barriers(block_barriers &barriers) {
    if (threadIdx.x < STAGE_LIMIT) {
        barrier_init(barriers.full + threadIdx.x, WARPS);
        barrier_init(barriers.free + threadIdx.x, WORKERS);
    }
    if (threadIdx.x == 0)
        barrier_init(&barriers.summed, WORKERS);
    fence_shared_for_async();
    __syncthreads();
}

DEVICE void announce_sums(block_barriers &barriers) {
    barrier_arrive(&barriers.summed);
}

DEVICE void await_sums(block_barriers &barriers) {
    barrier_wait(&barriers.summed, 0);
}

// The producer: lane i loads the chunks of worker warp i. The ring is first filled one stage at a
// time, since a burst would delay the loads of the previous kernel, which is still running.
template <bool HEADERS>
DEVICE void feed_warp(const single_launch &launch, int expert, int lane, block_barriers &barriers) {
    const product_job &product = launch.job.product;
    const uint8_t *slot = find_slot(launch.job, expert);
    warp_work work(launch, lane);
    weight_ring ring(launch, lane, barriers);
    int requested = 0;
#pragma unroll 1
    for (int round = 0; round < work.rounds; round++, work.strip += work.teams) {
#pragma unroll 1
        for (int chunk = 0; chunk < launch.chunks; chunk++, requested++, ring.advance(launch)) {
            int first = chunk * launch.chunk_tiles;
            int count = work.count(launch, first), bytes = count * product.format.tile_bytes;
            const uint8_t *strip = strip_address(product, slot, work.strip);
            uint64_t *full = barriers.full + ring.stage;
            if (requested >= launch.stages)
                barrier_wait(barriers.free + ring.stage, ring.parity ^ 1);
            else if (requested)
                barrier_wait(full - 1, 0);
            uint8_t *to = ring.chunks + ring.stage * ring.stage_bytes;
            const tile_run from =
                strip_run(product.format, strip, product.tiles, work.first_tile + first);
            if (HEADERS && count) {
                int headers = header_bytes(product.format, from, count);
                barrier_expect(full, bytes + headers);
                bulk_load(to + launch.chunk_tiles * product.format.tile_bytes, from.headers,
                          headers, full);
            } else {
                barrier_expect(full, bytes);
            }
            if (bytes)
                bulk_stream(to, from.tiles, bytes, full);
        }
    }
}

template <bool HEADERS>
DEVICE void feed_ring(const single_launch &launch, int expert, int helper,
                      block_barriers &barriers) {
    if (HEADERS && helper < WARPS && launch.job.product.format.header_bytes)
        feed_warp<true>(launch, expert, helper, barriers);
    else if (helper < WARPS)
        feed_warp<false>(launch, expert, helper, barriers);
}
#else
// Without TMA there is no ring, and warps read the weights from device memory.
struct weight_ring {
    const uint8_t *slot;

    __device__ __forceinline__ weight_ring(const single_launch &launch, int, block_barriers &)
        : slot(find_slot(launch.job, find_expert(launch.job))) {
    }

    __device__ __forceinline__ tile_run acquire(const single_launch &launch, const warp_work &work,
                                                int first) {
        return work.source(launch.job.product, slot, first);
    }

    __device__ __forceinline__ void release(const single_launch &) {
    }
};

DEVICE void open_barriers(block_barriers &) {
}

DEVICE void announce_sums(block_barriers &) {
    __barrier_sync(0);
}

DEVICE void await_sums(block_barriers &) {
    __barrier_sync(0);
}

constexpr int PREFETCHED_BYTES = 32768;

// Helpers bring the block's first strips into the L2 cache while the workers make the input.
template <bool HEADERS>
DEVICE void feed_ring(const single_launch &launch, int expert, int helper, block_barriers &) {
    const product_job &product = launch.job.product;
    const uint8_t *slot = find_slot(launch.job, expert);
    int strip = block_first_strip(launch), end = strip + (block_units(launch) << product.gated);
#pragma unroll 1
    for (int left = PREFETCHED_BYTES; strip < end && left > 0;
         strip++, left -= product.strip_stride) {
        const uint8_t *from = strip_address(product, slot, strip);
#pragma unroll 2
        for (int at = 128 * helper; at < min(product.strip_stride, left); at += 128 * HELPERS)
            prefetch_line(from + at);
    }
}
#endif

#endif

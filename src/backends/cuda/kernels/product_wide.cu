// The product for many rows on Hopper: a persistent, warp-specialised GEMM on wgmma. Four producer
// warps fill a ring of stages in turn, and eight consumer warps each multiply two strips by up to
// 128 rows. Weights are decoded in registers and never exist as a 16-bit copy.
#include "backends/cuda/kernels/product.cuh"
#include "backends/cuda/kernels/warpgroups.cuh"

#include <assert.h>

namespace {

constexpr int PRODUCERS = 4, THREADS = 32 * PRODUCERS + 256, BLOCK_STRIPS = 16, STAGE_LIMIT = 8;
constexpr int ROW_BYTES = TILE_COLUMNS * 2, OPERAND_BYTES = WIDE_ROWS * ROW_BYTES;

struct wide_launch {
    product_job job;
    uint32_t *counter;
    int stages, stage_bytes;
};

#if HAS_WARPGROUPS

constexpr int BAND = 16, ROW_STEP = 32;

// Up to 128 rows by up to BLOCK_STRIPS strips of the result. One without rows ends a block's work.
struct __align__(16) patch {
    int group, first_strip, strips, rows;
};

struct ring_state {
    uint64_t full[STAGE_LIMIT], empty[2][STAGE_LIMIT]; // each consumer warpgroup has its own
    patch patches[STAGE_LIMIT];                        // at the stage of their first tile
    int turns[2];
};

struct stage_ring {
    uint8_t *memory;
    ring_state *state;
    int stage, parity;

    __device__ __forceinline__ uint8_t *current(const wide_launch &launch) const {
        return memory + stage * launch.stage_bytes;
    }

    __device__ __forceinline__ void advance(const wide_launch &launch, int count = 1) {
        stage += count;
        if (stage >= launch.stages)
            stage -= launch.stages, parity ^= 1;
    }

    __device__ __forceinline__ void await_full() const {
        barrier_wait(state->full + stage, parity);
    }

    __device__ __forceinline__ void await_empty() const {
        barrier_wait(state->empty[0] + stage, parity ^ 1);
        barrier_wait(state->empty[1] + stage, parity ^ 1);
    }

    // Every thread arrives. If one did so for its warp, the warp would have to sync first, and the
    // compiler would then serialise wgmma.
    __device__ __forceinline__ void release(int warp, int used) const {
        barrier_arrive(state->empty[warp / 4] + used);
    }
};

// The tile scheduler. The last patches are halved if they would leave half of the blocks idle, and
// always for experts, whose patches differ in size.
struct patches {
    int groups, columns, whole, turns;

    __device__ __forceinline__ explicit patches(const product_job &job)
        : groups(job.slots ? job.groups[0] : DIVIDE_UP(job.rows, WIDE_ROWS)),
          columns(DIVIDE_UP(job.strips, BLOCK_STRIPS)) {
        int count = groups * columns, half = gridDim.x / 2, last = count % gridDim.x;
        int halved = job.sources ? min(count, half) : last <= half ? last : 0;
        whole = count - halved, turns = count + halved;
    }

    // Leaves `rows` at the group's, without regard to the padding of an expert's.
    __device__ __forceinline__ patch find(const product_job &job, int turn) const {
        int index = turn < whole ? turn : whole + (turn - whole) / 2;
        int2 place = place_patch<BAND>(index, columns, groups);
        int size = turn < whole ? BLOCK_STRIPS : BLOCK_STRIPS / 2;
        int first = place.x * BLOCK_STRIPS + (turn < whole ? 0 : (turn - whole) % 2 * size);
        return {place.y, first, min(size, job.strips - first),
                min(ROUND_UP(job.rows - place.y * WIDE_ROWS, ROW_STEP), WIDE_ROWS)};
    }
};

// The rows of the input that a group of an expert takes. A lane has one of every 32.
struct gathered_rows {
    int sources[WIDE_ROWS / 32];

    __device__ __forceinline__ gathered_rows(const product_job &job, int group) {
#pragma unroll
        for (int i = 0; i < WIDE_ROWS / 32; i++)
            sources[i] =
                job.sources ? job.sources[group * WIDE_ROWS + 32 * i + threadIdx.x % 32] : 0;
    }

    __device__ __forceinline__ int padded_count() const {
        int count = 0;
#pragma unroll
        for (int source : sources)
            count += __any_sync(ALL_LANES, source >= 0) ? 32 : 0;
        return count;
    }

    // Eight lanes copy a row of a tile, from the swizzle of its old place to that of its new one.
    __device__ __forceinline__ void copy(const product_job &job, int tile, int rows,
                                         uint8_t *to) const {
        unsigned piece = threadIdx.x % 8, own = threadIdx.x % 32 / 8;
        const uint8_t *in = (const uint8_t *)job.in + (size_t)tile * OPERAND_BYTES;
#pragma unroll
        for (int i = 0; i < WIDE_ROWS / 32 && 32 * i < rows; i++) {
            // In pieces of 16 bytes, with the swizzle in its lowest bits.
            int source = sources[i], block = source / WIDE_ROWS * job.tiles;
            int start = source < 0 ? -1 : (block * WIDE_ROWS + source % WIDE_ROWS) * 8 + source % 8;
#pragma unroll
            for (unsigned row = 0; row < 32; row += 4) {
                int from = __shfl_sync(ALL_LANES, start, row + own);
                copy_async_if(from >= 0,
                              to + (32 * i + row + own) * ROW_BYTES +
                                  (piece ^ (row + own) % 8) * 16,
                              (const uint4 *)in + (from ^ piece));
            }
        }
        publish_copies();
    }
};

// Loads this warp's share of a patch's tiles. `ahead` is how many tiles there are before its next.
DEVICE void load_patch(const wide_launch &launch, patch own, stage_ring &ring, int &ahead) {
    const product_job &job = launch.job;
    int lane = threadIdx.x % 32, tile_bytes = staged_tile_bytes(job.format);
    const uint8_t *slot = job.slots ? job.slots[job.groups[1 + own.group]] : nullptr;
    gathered_rows rows(job, own.group);
    own.rows = min(own.rows, rows.padded_count());

    // Lanes below `strips` copy a tile of weights each, and the next lane the operand's.
    bool weights = lane < own.strips;
    int operand_bytes = job.gathers ? 0 : own.rows * ROW_BYTES;
    int size = weights ? job.format.tile_bytes : lane == own.strips ? operand_bytes : 0;
    int to = weights ? OPERAND_BYTES + lane * tile_bytes : 0;
    const uint8_t *from =
        weights ? strip_address(job, slot, own.first_strip + lane)
                : (const uint8_t *)job.in + (size_t)own.group * job.tiles * OPERAND_BYTES;
    for (; ahead < job.tiles; ahead += PRODUCERS, ring.advance(launch, PRODUCERS)) {
        uint64_t *full = ring.state->full + ring.stage;
        ring.await_empty();
        if (size)
            bulk_load(ring.current(launch) + to, from + ahead * (weights ? size : OPERAND_BYTES),
                      size, full);
        if (weights && job.format.header_bytes)
            bulk_load(ring.current(launch) + to + size,
                      strip_run(job.format, from, job.tiles, ahead).headers,
                      job.format.header_bytes, full);
        if (job.gathers)
            rows.copy(job, ahead, own.rows, ring.current(launch));
        if (lane == 0) {
            ring.state->patches[ring.stage] = own;
            barrier_expect(full, operand_bytes + own.strips * tile_bytes);
        } else {
            barrier_arrive(full);
        }
    }
    ahead -= job.tiles;
}

// A block takes its next patch from the counter, which the last of them returns to zero.
DEVICE void produce(const wide_launch &launch, stage_ring ring, int warp) {
    patches all(launch.job);
    int ahead = ring.stage = warp;
    for (int turn = blockIdx.x, side = 0; turn < all.turns; side ^= 1) {
        patch own = all.find(launch.job, turn);
        if (own.strips > 0)
            load_patch(launch, own, ring, ahead);
        if (threadIdx.x == 0)
            ring.state->turns[side] = gridDim.x + atomicInc(launch.counter, all.turns - 1);
        sync_threads<32 * PRODUCERS>(3);
        turn = ring.state->turns[side];
    }
    if (ahead == 0) {
        ring.await_empty();
        if (threadIdx.x % 32 == 0)
            ring.state->patches[ring.stage] = {};
        barrier_arrive(ring.state->full + ring.stage);
    }
}

// While the tensor cores work on one of a warp's strips, it decodes the other.
template <int CODE, int ROWS>
DEVICE void multiply(const wide_launch &launch, stage_ring &ring, int warp,
                     float (&results)[2][64]) {
    const format &format = launch.job.format;
    int lane = threadIdx.x % 32, last_stage = 0;
    uint32_t a[2][4][4];
    float sums[2][ROWS / 2] = {};
#pragma unroll 1
    for (int tile = 0; tile < launch.job.tiles; tile++, ring.advance(launch)) {
        ring.await_full();
        const uint8_t *stage = ring.current(launch);
        uint64_t operand = swizzled_rows(stage);
#pragma unroll
        for (int s = 0; s < 2; s++) {
            tile_fragment<CODE> fragment;
            // bf16 needs no decoding, so it is loaded straight into a[s], which the product before
            // last may still be reading.
            if constexpr (CODE == CODE_BF16 && ROWS == WIDE_ROWS)
                warpgroup_wait<1>();
            fragment.load(format,
                          stage + OPERAND_BYTES + (2 * warp + s) * staged_tile_bytes(format), lane);
            if constexpr (CODE != CODE_BF16 && ROWS == WIDE_ROWS)
                warpgroup_wait<1>();
            if (s == 1 && tile > 0)
                ring.release(warp, last_stage);
            fragment.decode(format, a[s]);
            pin(a[s]);
            warpgroup_fence();
#pragma unroll
            for (int step = 0; step < 4; step++)
                wgmma_bf16(sums[s], a[s][step], operand + 2 * step);
            warpgroup_commit();
        }
        last_stage = ring.stage;
        // The compiler reserves, for the whole kernel, the operands of a product that outlasts a
        // turn of a loop. There are only registers for one such loop.
        if constexpr (ROWS < WIDE_ROWS)
            warpgroup_wait<0>();
    }
    warpgroup_wait<0>();
    pin(sums[0]);
    pin(sums[1]);
    ring.release(warp, last_stage);
    // Even with a scale of 1 this must be an instruction. If sums of several sizes met in the same
    // registers, the compiler would serialise wgmma.
#pragma unroll
    for (int i = 0; i < 128; i++)
        results[i / 64][i % 64] =
            i % 64 < ROWS / 2 ? fmaf(sums[i / 64][i % 64], tile_fragment<CODE>::SUM_SCALE, 0) : 0;
}

// Releases a patch's stages unread, for a warpgroup that has no strips in it.
DEVICE void skip_patch(const wide_launch &launch, stage_ring &ring, int warp) {
#pragma unroll 1
    for (int tile = 0; tile < launch.job.tiles; tile++, ring.advance(launch)) {
        ring.await_full();
        ring.release(warp, ring.stage);
    }
}

// The second warpgroup starts a patch half of the ring behind the first, so that each writes its
// results while the other has the tensor cores.
DEVICE void fall_behind(const wide_launch &launch, stage_ring ring) {
    ring.advance(launch, min(launch.stages / 2, launch.job.tiles) - 1);
    barrier_wait(ring.state->empty[0] + ring.stage, ring.parity);
}

// A warpgroup's gated results are exactly one block of the next product's operand.
DEVICE void write_block(const product_job &job, const patch &own, int strip, int warp,
                        uint16_t *staging, const float (&sums)[2][64]) {
    bool leader = threadIdx.x % 128 == 0;
    gated_biases biases(job, own.group * WIDE_ROWS, strip);
    if (leader)
        bulk_store_wait();
    sync_threads<128>(1 + warp / 4);
    write_gated<ROW_STEP>(job.activation, sums, 1, biases, staging, 0, own.rows,
                          warp % 4 * TILE_ROWS, TILE_COLUMNS, true);
    fence_shared_for_async();
    sync_threads<128>(1 + warp / 4);
    if (leader)
        bulk_store(job.parts[0].operand +
                       operand_index(own.group * WIDE_ROWS, strip * 8, job.parts[0].width, true),
                   staging, own.rows * ROW_BYTES);
}

// Lanes trade a pair of columns, so that each has four adjacent ones of one strip.
DEVICE void write_rounded(const product_job &job, const patch &own, int strip,
                          const float (&sums)[2][64]) {
    int lane = opaque_thread_index() % 32, width = job.parts[0].width;
    bool second = lane & 4;
    uint16_t *out = (uint16_t *)job.parts[0].out +
                    (size_t)(own.group * WIDE_ROWS + lane % 4 * 2) * width +
                    (strip + second) * TILE_ROWS + lane / 8 * 4;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
        if (row % ROW_STEP == 0 && row >= own.rows)
            break;
        uint32_t a = pack_bf16(sums[0][at], sums[0][at + 2]);
        uint32_t b = pack_bf16(sums[1][at], sums[1][at + 2]);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, second ? a : b, 4);
        *(uint2 *)(out + row * width) = second ? make_uint2(traded, b) : make_uint2(a, traded);
    }
}

template <int CODE> DEVICE void consume(const wide_launch &launch, stage_ring ring, int warp) {
    const product_job &job = launch.job;
    uint8_t *staging = ring.memory + launch.stages * launch.stage_bytes + warp / 4 * OPERAND_BYTES;
    for (;;) {
        ring.await_full();
        patch own = ring.state->patches[ring.stage];
        own = {uniform(own.group), uniform(own.first_strip), uniform(own.strips),
               uniform(own.rows)};
        if (!own.rows)
            break;
        if (warp / 4 * BLOCK_STRIPS / 2 >= own.strips) {
            skip_patch(launch, ring, warp);
            continue;
        }
        if (warp >= 4)
            fall_behind(launch, ring);
        float sums[2][64];
        if (own.rows == 128)
            multiply<CODE, 128>(launch, ring, warp, sums);
        else if (own.rows == 96)
            multiply<CODE, 96>(launch, ring, warp, sums);
        else if (own.rows == 64)
            multiply<CODE, 64>(launch, ring, warp, sums);
        else
            multiply<CODE, 32>(launch, ring, warp, sums);
        int strip = own.first_strip + 2 * warp;
        if (strip >= job.strips)
            continue;
        if (job.gated) {
            write_block(job, own, strip, warp, (uint16_t *)staging, sums);
        } else if (job.rounds_out) {
            write_rounded(job, own, strip, sums);
        } else {
            write_floats(job, 0, own.group * WIDE_ROWS, strip, sums[0], 1);
            write_floats(job, 0, own.group * WIDE_ROWS, strip + 1, sums[1], 1);
        }
        __syncwarp(); // so that the compiler keeps the ring in uniform registers
    }
    bulk_store_wait();
}

#endif

template <int CODE>
__global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(PARAMETER wide_launch launch, PARAMETER pdl_link link) {
#if HAS_WARPGROUPS
    __shared__ ring_state state;
    if (threadIdx.x < STAGE_LIMIT) {
        barrier_init(state.full + threadIdx.x, 32);
        barrier_init(state.empty[0] + threadIdx.x, 128);
        barrier_init(state.empty[1] + threadIdx.x, 128);
        fence_shared_for_async();
    }
    __syncthreads();
    link.start_and_wait();
    stage_ring ring = {shared_memory(), &state};
    int warp = uniform(threadIdx.x / 32);
    if (warp < PRODUCERS) {
        warpgroup_shrink_registers<40>();
        produce(launch, ring, warp);
    } else {
        warpgroup_grow_registers<232>();
        consume<CODE>(launch, ring, warp - PRODUCERS);
    }
#endif
}

} // namespace

void cuda_launch_wide(launcher *launcher, const product_job *job, uint32_t *counter) {
    int stage_bytes = ROUND_UP(OPERAND_BYTES + BLOCK_STRIPS * staged_tile_bytes(job->format), 1024);
    int staging = job->gated ? 2 * OPERAND_BYTES : 0;
    int stages =
        MIN((cuda_dynamic_shared_limit(launcher->gpu) - staging) / stage_bytes, STAGE_LIMIT);
    assert(stages >= PRODUCERS); // or a producer could be two phases ahead of a barrier
    wide_launch plan = {*job, counter, stages, stage_bytes};
    int patches = DIVIDE_UP(job->rows, WIDE_ROWS) * DIVIDE_UP(job->strips, BLOCK_STRIPS);
    with_code(job->format.code, [&](auto code) {
        launch(launcher, wide_kernel<code()>, MIN(2 * patches, launcher->gpu->sm_count), THREADS,
               stages * stage_bytes + staging, plan);
    });
}

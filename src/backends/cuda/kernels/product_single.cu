// The product for one row (GEMV). It is bound by latency: the wait for the previous kernel, and
// then a short run of dependent instructions. So eight worker warps only make the input and
// multiply, while helper warps prefetch weights into a ring buffer and prepare the epilogue.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/single_ring.cuh"

namespace {

// setmaxnreg moves registers from the helpers to the workers.
[[maybe_unused]] constexpr int WORKER_REGISTERS = 88, HELPER_REGISTERS = 40;

// With PDL, an SM should hold one block of this product and one of the next. Two blocks of the same
// product on one SM would double its time. To rule that out, consecutive products alternate: one
// claims over half of the SM's shared memory, and the next, by doubling its helpers, over half of
// its registers. The driver and the barriers add 2 KiB to each claim.
int small_claim(const gpu &gpu) {
    return gpu.sm_shared_bytes / 2 - 3072;
}

int large_claim(const gpu &gpu) {
    return small_claim(gpu) + 1536;
}

// Two tiles of bf16 for each warp. A smaller ring cannot saturate the memory bus, so a product with
// a long input takes this much even if the next kernel then cannot share its SM.
constexpr int LEAST_RING_BYTES = 32768;

// The most tiles that a warp multiplies without a branch or a wait between them.
SHARED_CODE constexpr int chunk_limit(int code) {
    return code % CODE_COMPACT == 4 || code % CODE_COMPACT == CODE_E2M1 ? 6
           : code == CODE_BF16                                          ? 2
                                                                        : 3;
}

// Does the PDL wait, and leaves the input row in shared memory. Each block computes all of it: from
// a fused chain of norms, from a fused merge of attention, or by a plain copy.
DEVICE void make_input(const single_job &job, const pdl_link &link, uint16_t *input) {
    int width = job.product.tiles * TILE_COLUMNS;
    if (job.chain.count) {
        bool remainder = job.split && blockIdx.y,
             stores = blockIdx.x == gridDim.x - 1 && !blockIdx.y;
        with_quads(width, [&](auto quads) {
            chain_steps<quads(), false>(job.chain, link, 0, stores, [&](int column, float4 x) {
                if (remainder)
                    x = bf16_remainder(x);
                *(uint2 *)(input + column) = make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w));
            });
        });
    } else if (job.merge.rows) {
        int count = row_splits(job.merge.cache, job.merge.splits, *job.merge.cache.batch).count;
        link.wait();
#pragma unroll 1
        for (int column = 8 * threadIdx.x; column < width; column += 8 * WORKERS) {
            merged_splits merged = {NO_SCORE};
#pragma unroll 1
            for (int first = 0; first < count; first += MERGE_RUN)
                merged.merge(merge_run(job.merge, 0, column, first, count));
            float x[8];
            merged.finish(x);
            *(uint4 *)(input + column) = make_uint4(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]),
                                                    pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
        }
    } else {
        const uint16_t *in = job.product.in + (job.shares_input ? 0 : blockIdx.y * width);
        link.wait();
#pragma unroll 1
        for (int column = 8 * threadIdx.x; column < width; column += 8 * WORKERS)
            copy_async(input + column, in + column, true);
        copy_commit();
        copy_wait<0>();
    }
    sync_threads<WORKERS>(1);
}

// Only the first two of an mma's 8 columns are used, one for each tile of a pair; the others may
// hold anything. The tiles' steps are interleaved, to hide the latency of each mma.
template <int CODE, int COUNT>
DEVICE void add_tiles(const format &format, tile_run run, const uint16_t *columns, uint4 (&x)[2][2],
                      float2 &sum) {
    if constexpr (COUNT > 4) {
        add_tiles<CODE, 3>(format, run, columns, x, sum);
        add_tiles<CODE, COUNT - 3>(format,
                                   {run.tiles + 3 * format.tile_bytes, run.headers, run.first + 3},
                                   columns + 3 * TILE_COLUMNS, x, sum);
    } else {
        int lane = threadIdx.x % 32;
        tile_fragment<CODE> fragments[COUNT];
        uint32_t a[COUNT][4][4];
        float sums[COUNT][4] = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++, run.tiles += format.tile_bytes, columns += TILE_COLUMNS) {
            fragments[i].load(format, run.tiles, run.header(format, i), lane);
            const uint4 *halves = (const uint4 *)columns;
            if (i % 2 == 0 && lane < (i + 1 < COUNT ? 8 : 4))
                x[i / 2][0] = halves[0], x[i / 2][1] = halves[1];
        }
#pragma unroll
        for (int step = 0; step < 4; step++) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                fragments[i].decode_step(format, step, a[i][step]);
                fragments[i].multiply_step(sums[i], a[i][step], x[i / 2], step);
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sum.x += sums[i][i % 2], sum.y += sums[i][2 + i % 2];
    }
}

// Calls `use` with a count from LOW to HIGH as a constant, and not at all with 0.
template <int LOW, int HIGH, class Use> DEVICE void with_count(int count, Use use) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW < HIGH)
        count > MIDDLE ? with_count<MIDDLE + 1, HIGH>(count, use)
                       : with_count<LOW, MIDDLE>(count, use);
    else if constexpr (LOW > 0)
        use(constant<LOW>());
}

// `input` and `sums` are at the lane's place in the first round.
template <int CODE>
DEVICE void sum_slices(const single_launch &launch, warp_work &work, weight_ring &ring,
                       const uint16_t *input, float2 *sums) {
    constexpr float SUM_SCALE = tile_fragment<CODE>::SUM_SCALE;
    const product_job &product = launch.job.product;
    uint4 x[2][2] = {};
#pragma unroll 1
    for (int round = 0; round < work.rounds; round++, work.strip += work.teams) {
        float2 sum = make_float2(0, 0);
#pragma unroll 1
        for (int chunk = 0, first = 0; chunk < launch.chunks; chunk++) {
            const tile_run run = ring.acquire(launch, work, first);
            with_count<0, chunk_limit(CODE)>(work.count(launch, first), [&](auto count) {
                add_tiles<CODE, count()>(product.format, run, input + first * TILE_COLUMNS, x, sum);
            });
            ring.release(launch);
            first += launch.chunk_tiles;
        }
        if (threadIdx.x % 4 == 0)
            sums[round * WARPS * TILE_ROWS / 2] = make_float2(sum.x * SUM_SCALE, sum.y * SUM_SCALE);
    }
}

template <bool COMMON>
DEVICE void multiply(const single_launch &launch, const pdl_link &link, int warp,
                     block_barriers &barriers) {
    int lane = threadIdx.x % 32;
    uint16_t *input = (uint16_t *)shared_memory();
    prefetch_parameters(launch);
    warp_work work(launch, warp);
    weight_ring ring(launch, warp, barriers);
    make_input(launch.job, link, input);
    float2 *sums = (float2 *)(shared_memory() + launch.sums_at) + warp * TILE_ROWS / 2 + lane / 4;
    auto sum = [&](auto code) {
        sum_slices<code()>(launch, work, ring,
                           in_register(input + work.first_tile * TILE_COLUMNS + 16 * lane),
                           in_register(sums));
    };
    int code = launch.job.product.format.code;
    if (code == (COMMON ? 0 : CODE_COMPACT) + CODE_E2M1)
        sum(constant<(COMMON ? 0 : CODE_COMPACT) + CODE_E2M1>());
    else if constexpr (!COMMON)
        with_rare_code(code, sum);
    else if (code == CODE_BF16)
        sum(constant<CODE_BF16>());
    else
        with_width<0>(code, sum);
}

DEVICE float add_slices(const float *sums, int shift) {
    float slices[SLICE_LIMIT], sum = 0;
#pragma unroll
    for (int s = 0; s < SLICE_LIMIT; s++)
        slices[s] = s < 1 << shift ? sums[s * TILE_ROWS] : 0;
#pragma unroll
    for (float slice : slices)
        sum += slice;
    return sum;
}

// The epilogue. Helpers load their first biases and addends while the workers still multiply.
DEVICE void write_results(const single_launch &launch, const pdl_link &link, int expert,
                          block_barriers &barriers) {
    const product_job &product = launch.job.product;
    int shift = slice_shift(product.tiles), elements = block_units(launch) * TILE_ROWS;
    int helpers = blockDim.x - WORKERS, element = blockDim.x - 1 - threadIdx.x;
#pragma unroll 1
    do {
        int strip = element / TILE_ROWS << product.gated, within = element % TILE_ROWS;
        strip_place place = place_strip(product, block_first_strip(launch) + strip);
        epilogue<1> result = {};
        if (element < elements)
            result = {product, place.part, (int)blockIdx.y, place.strip * TILE_ROWS + within,
                      false,   expert};
        // [strips][slices][TILE_ROWS]
        const float *sums = in_register((float *)(shared_memory() + launch.sums_at) +
                                        (strip * TILE_ROWS << shift) + within);
        if (element < helpers)
            link.wait();
        result.load();
        if (element < helpers)
            await_sums(barriers);
        if (element < elements)
            result.write(product, {add_slices(sums, shift)},
                         {product.gated ? add_slices(sums + (TILE_ROWS << shift), shift) : 0});
        element += helpers;
    } while (element < elements);
}

// The instruction cache is cold at each launch, so the formats with plain scales, whose products
// are the shortest, have a kernel without the others' code.
template <bool COMMON>
__global__ void __maxnreg__(SHARING_REGISTERS)
    single_kernel(PARAMETER single_launch launch, PARAMETER pdl_link link) {
    __shared__ block_barriers barriers;
    link.start();
    open_barriers(barriers);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp < WARPS) {
#if HAS_WARPGROUPS
        warpgroup_grow_registers<WORKER_REGISTERS>();
#endif
        multiply<COMMON>(launch, link, warp, barriers);
        announce_sums(barriers);
    } else {
#if HAS_WARPGROUPS
        warpgroup_shrink_registers<HELPER_REGISTERS>();
#endif
        int expert = find_expert(launch.job);
        feed_ring<!COMMON>(launch, expert, threadIdx.x - WORKERS, barriers);
        __syncwarp();
        if (launch.job.choose.route && warp == WARPS + 1 && !(blockIdx.x | blockIdx.y)) {
            wait_for_previous_kernel();
            warp_choice(launch.job.choose, 0).write(launch.job.choose, 0);
        }
        write_results(launch, link, expert, barriers);
    }
}

// At most one block for each SM, unless a block would have too many strips. The longest block sets
// the time, so all are made that long, which leaves whole SMs free for the next kernels.
int count_blocks(const gpu &gpu, const product_job &product) {
    int blocks = MAX((gpu.overlaps ? 1 : 2) * gpu.sm_count / product.rows, 1);
    int least = DIVIDE_UP(product.strips, STRIP_LIMIT), units = product.strips >> product.gated;
    if (least > blocks)
        return ROUND_UP(least, 2 * blocks);
    return DIVIDE_UP(units, DIVIDE_UP(units, blocks));
}

// Returns the bytes of the ring.
int lay_out_ring(const gpu &gpu, single_launch &launch, int rounds) {
    const product_job &product = launch.job.product;
    int tiles = DIVIDE_UP(product.tiles, 1 << slice_shift(product.tiles));
    int tile_bytes = WARPS * staged_tile_bytes(product.format);
    // Without TMA there is no ring, and nothing to shorten the chunks.
    int room = gpu.overlaps ? MAX(small_claim(gpu) - launch.ring_at, LEAST_RING_BYTES) / tile_bytes
                            : rounds * tiles;
    int longest = MIN(chunk_limit(product.format.code), rounds * tiles <= room ? tiles : room / 2);
    launch.chunks = DIVIDE_UP(tiles, longest);
    launch.chunk_tiles = DIVIDE_UP(tiles, launch.chunks);
    launch.stages = MIN(MIN(room / launch.chunk_tiles, rounds * launch.chunks), STAGE_LIMIT);
    return launch.stages * launch.chunk_tiles * tile_bytes;
}

} // namespace

bool cuda_single_fits(const gpu *gpu, int tiles) {
    int sums = STRIP_LIMIT * SLICE_LIMIT * TILE_ROWS * sizeof(float),
        ring = gpu->overlaps ? LEAST_RING_BYTES : 0;
    return tiles * TILE_COLUMNS * 2 + sums + ring <= cuda_dynamic_shared_limit(gpu);
}

void cuda_launch_single(launcher *launcher, const single_job *job) {
    const gpu &gpu = *launcher->gpu;
    const product_job &product = job->product;
    int blocks = count_blocks(gpu, product), units = product.strips >> product.gated;
    int block_strips = DIVIDE_UP(units, blocks) << product.gated;
    int rounds = DIVIDE_UP(block_strips << slice_shift(product.tiles), WARPS);
    single_launch plan = {*job, units / blocks, units % blocks};
    if (product.format.code % CODE_COMPACT == CODE_TABLE && has_e2m1_levels(product.format))
        plan.job.product.format.code += CODE_E2M1 - CODE_TABLE;
    plan.sums_at = product.tiles * TILE_COLUMNS * 2;
    plan.ring_at = plan.sums_at + rounds * WARPS * TILE_ROWS * (int)sizeof(float);
    int ring_bytes = lay_out_ring(gpu, plan, rounds), threads = WORKERS + HELPERS;
    int shared_bytes = plan.ring_at + (gpu.overlaps ? ring_bytes : 0);
    if (gpu.overlaps && blocks * product.rows <= gpu.sm_count) {
        if (launcher->singles++ % 2)
            threads += HELPERS;
        else
            shared_bytes = MAX(shared_bytes, large_claim(gpu));
    }
    launch(launcher,
           is_common_code(product.format.code) ? single_kernel<true> : single_kernel<false>,
           dim3(blocks, product.rows), threads, shared_bytes, plan);
}

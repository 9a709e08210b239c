// The product for up to four rows (GEMV). It is bound by latency: after the wait for the previous
// kernel, every instruction counts. So all that can be is done before the wait: weights are copied
// into shared memory, and addresses are worked out. ROWS is 1, or GEMV_ROWS for any other number.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/chain.cuh"
#include "backends/cuda/kernels/choose.cuh"
#include "backends/cuda/kernels/gemv_ring.cuh"

namespace {

// With PDL, an SM should hold one block of this product and one of the next. Two blocks of the same
// product on one SM would double its time. To rule that out, consecutive products alternate: one
// claims over half of the SM's shared memory, and the next, with some spare warps, over half of
// its registers. The driver and the static shared memory add 2 KiB to each claim.
constexpr int REGISTERS = HAS_OVERLAP ? 56 : 64, SPARE_WARPS = 4;
static_assert(WARPS >= CHAIN_WARP_LIMIT);

int small_claim(const gpu &gpu) {
    return gpu.sm_shared_bytes / 2 - 3072;
}

int large_claim(const gpu &gpu) {
    return small_claim(gpu) + 1536;
}

// A tile of bf16 for each warp. A smaller ring cannot saturate the memory bus, so a product with a
// long input takes this much even if the next kernel then cannot share its SM.
constexpr int LEAST_RING_BYTES = 32768;

// The epilogues of a block's first results wait in shared memory, since registers are scarce.
constexpr int EARLY_EPILOGUES = 128;
constexpr int STRIP_SUMS = TILE_ROWS * SLICE_LIMIT; // [rows][slices], for each row of the batch

// Returns how many of the chain's sums this warp has yet to pass, having no part in them.
DEVICE int chain_input(const gemv_job &job, const pdl_link &link, uint16_t *input) {
    bool remainder = job.split && blockIdx.y, stores = blockIdx.x == gridDim.x - 1 && !blockIdx.y;
    int sums = 0;
    with_quads(job.chain.width, [&](auto quads) {
        if ((int)threadIdx.x >= chain_threads<quads()>(job.chain.width)) {
            sums = job.chain.count;
            return link.wait();
        }
        chain_steps<quads(), false>(job.chain, link, 0, stores, [&](int column, float4 x) {
            if (remainder)
                x = bf16_remainder(x);
            *(uint2 *)(input + column) = make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w));
        });
    });
    return sums;
}

DEVICE void merge_input(const gemv_job &job, const pdl_link &link, uint16_t *input) {
    int width = job.product.tiles * TILE_COLUMNS;
    int count = kept(row_splits(job.merge.cache, job.merge.splits, *job.merge.cache.batch).count);
    split_columns<4> columns(job.merge, 0, 4 * threadIdx.x);
    link.wait();
#pragma unroll 1
    for (int column = 4 * threadIdx.x; column < width;) {
        merged_splits<4> merged = columns.merge_run(job.merge, 0, count);
#pragma unroll 1
        for (int first = MERGE_RUN; first < count; first += MERGE_RUN)
            merged.merge(columns.merge_run(job.merge, first, count));
        float x[4];
        merged.finish(x);
        *(uint2 *)(input + column) = make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]));
        if ((column += 4 * blockDim.x) < width)
            columns = split_columns<4>(job.merge, 0, column);
    }
}

DEVICE void copy_input(const gemv_job &job, const pdl_link &link, uint16_t *input) {
    int width = job.product.tiles * TILE_COLUMNS;
    const uint16_t *in = job.product.in + (job.shares_input ? 0 : blockIdx.y * width);
    link.wait();
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x)
        copy_async(input + column, in + column, true);
    copy_commit();
}

// A lane's 16 columns of the input. Columns 2r and 2r + 1 of an mma are row r of the batch, for the
// two tiles of a pair; any others may hold anything.
template <int ROWS> struct input_fragment {
    const uint16_t *columns;
    uint4 x[2], ahead[2];

    __device__ __forceinline__ void load(uint4 (&to)[2]) const {
        to[0] = ((const uint4 *)columns)[0], to[1] = ((const uint4 *)columns)[1];
    }

    __device__ __forceinline__ void start(const uint16_t *first) {
        columns = first;
        if (ROWS > 1)
            load(ahead);
    }

    // One row is in shared memory. Several would crowd the ring out of it, so they are read from
    // device memory, a turn ahead. The last turn reads up to two tiles into the operand's next row.
    __device__ __forceinline__ void advance(int lane, int tiles) {
        if (ROWS > 1)
            x[0] = ahead[0], x[1] = ahead[1];
        else if (lane < 4 * tiles)
            load(x);
        start(columns + tiles * TILE_COLUMNS);
    }
};

// The tiles' steps are interleaved, to hide the latency of each mma.
template <int CODE, int COUNT, class Input>
DEVICE void add_tiles(const format &format, int lane, tile_run &run, Input &input, float2 &sum) {
    tile_fragment<CODE> fragments[COUNT];
    float sums[COUNT][4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++, run.tiles += format.tile_bytes, run.first++)
        fragments[i].template load<true>(format, run.tiles, run.header(format, 0), lane,
                                         (const uint32_t *)shared_memory());
    input.advance(lane, COUNT);
#pragma unroll
    for (int step = 0; step < 4; step++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            uint32_t a[4];
            fragments[i].decode_step(format, step, a);
            fragments[i].multiply_step(sums[i], a, input.x, step);
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sum.x += sums[i][i], sum.y += sums[i][2 + i];
}

// `columns` is the start of the warp's slice in the lane's row. `sums` is at the lane's place in
// the first round.
template <int CODE, int ROWS, class Ring>
DEVICE void sum_slices(const gemv_launch &launch, const warp_work &work, Ring &ring, int lane,
                       const uint16_t *columns, float *sums) {
    using fragment = tile_fragment<CODE>;
    // Whether two tiles fit the registers.
    constexpr bool PAIRS = sizeof(fragment) <= (ROWS == 1 ? 8 : 6) * sizeof(uint32_t);
    const format &format = launch.job.product.format;
    input_fragment<ROWS> input = {};
    columns += 16 * (ROWS == 1 ? lane : lane % (PAIRS ? 8 : 4));
#pragma unroll 1
    for (int round = 0; round < work.rounds; round++, sums += work.teams * ROWS * STRIP_SUMS) {
        float2 sum = make_float2(0, 0);
        int first = 0;
        input.start(columns);
#pragma unroll 1
        do {
            tile_run run = ring.acquire(launch, work, first);
            int count = min(launch.chunk_tiles, work.tiles - first);
            first += count;
            if constexpr (PAIRS) {
#pragma unroll 1
                for (; count >= 2; count -= 2)
                    add_tiles<CODE, 2>(format, lane, run, input, sum);
                if (count)
                    add_tiles<CODE, 1>(format, lane, run, input, sum);
            } else {
#pragma unroll 1
                for (; count; count--)
                    add_tiles<CODE, 1>(format, lane, run, input, sum);
            }
            ring.release(launch, work);
        } while (first < work.tiles);
        if (lane % 4 < ROWS) {
            sums[0] = sum.x * fragment::SUM_SCALE;
            sums[SLICE_LIMIT] = sum.y * fragment::SUM_SCALE;
        }
    }
}

DEVICE float add_slices(const float *sums, int shift) {
    float4 low = ((const float4 *)sums)[0], high = ((const float4 *)sums)[1];
    float one = 0 + low.x, four = one + low.y + low.z + low.w;
    return shift == 3 ? four + high.x + high.y + high.z + high.w : shift == 2 ? four : one;
}

// A block's results are [units][ROWS][TILE_ROWS], and a thread writes one.
template <int ROWS> struct result_place {
    unsigned strip, row, column; // within the block, and within the strip

    __device__ __forceinline__ result_place(const product_job &product, unsigned element)
        : strip(element / (ROWS * TILE_ROWS) << product.gated), row(element / TILE_ROWS % ROWS),
          column(element % TILE_ROWS) {
    }

    __device__ __forceinline__ epilogue<1> prepare(const gemv_launch &launch, int expert) const {
        const product_job &product = launch.job.product;
        strip_place place = place_strip(product, block_first_strip(launch) + strip);
        return {product,
                place.part,
                (int)(ROWS == 1 ? blockIdx.y : blockIdx.y * launch.job.rows + row),
                place.strip * TILE_ROWS + (int)column,
                false,
                expert};
    }

    __device__ __forceinline__ int first_sum() const {
        return (strip * ROWS + row) * STRIP_SUMS + column * SLICE_LIMIT;
    }
};

// The block's expert, or 0 in another product. `chosen` is any free word of shared memory.
DEVICE int find_expert(const gemv_job &job, int &chosen) {
    if (!job.route)
        return 0;
    // Each of these would otherwise be one more miss between the router and the first weights.
    if (int first = 16 * threadIdx.x; job.choose.rows && first < job.choose.experts) {
        prefetch_line(job.product.slots + first);
        if (job.choose.bias)
            prefetch_line(job.choose.bias + first);
    }
    if (!job.route_ready)
        wait_for_previous_kernel();
    if (!job.choose.rows)
        return (int)__ldcg(job.route + blockIdx.y);
    if (threadIdx.x < 32) {
        int expert = warp_choice(job.choose, 0).expert_at(blockIdx.y);
        if (threadIdx.x == 0)
            chosen = expert;
    }
    __syncthreads();
    return chosen;
}

DEVICE void prefetch_later_weights(const gemv_launch &launch, unsigned element) {
    const prefetch &range = launch.job.prefetch;
    int first = blockIdx.x * launch.prefetch_bytes;
    int bytes = min(launch.prefetch_bytes, range.bytes - first);
#if HAS_OVERLAP
    if (element == 0 && bytes > 0)
        bulk_prefetch(range.from + first, bytes);
#else
#pragma unroll 1
    for (int at = 128 * element; at < bytes; at += 128 * blockDim.x)
        prefetch_line(range.from + first + at);
#endif
}

// Codes of one kind share a kernel. The commonest has its own, which needs no branch to its code.
enum kind { KIND_4_BITS, KIND_COMMON, KIND_RARE };

template <kind KIND, class Use> DEVICE void with_code_of_kind(int code, Use use) {
    if constexpr (KIND == KIND_4_BITS)
        use(constant<4>());
    else if (constexpr int E2M1 = CODE_E2M1 + (KIND == KIND_RARE ? CODE_COMPACT : 0); code == E2M1)
        use(constant<E2M1>());
    else if constexpr (KIND == KIND_RARE)
        with_rare_code(code, use);
    else if (code == CODE_BF16)
        use(constant<CODE_BF16>());
    else
        with_width<0>(code, use);
}

template <kind KIND, int ROWS>
__global__ void __maxnreg__(REGISTERS)
    gemv_kernel(PARAMETER gemv_launch launch, PARAMETER pdl_link link) {
    link.start();
    const gemv_job &job = launch.job;
    const product_job &product = job.product;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), thread = kept(threadIdx.x);
    unsigned lane = thread & 31;
    float *sums = (float *)(shared_memory() + launch.sums_at);
    int expert = ROWS == 1 ? find_expert(job, *(int *)sums) : 0;
    const warp_work work(launch, warp);
    weight_ring<KIND == KIND_RARE> ring(launch, work, job.route ? product.slots[expert] : nullptr,
                                        warp);
    // A burst of copies holds up other loads: with PDL those of the kernel that is still running,
    // and otherwise those of the input. Experts are known too late to take their time.
    int early_stages = HAS_OVERLAP ? launch.stages : 1;
#pragma unroll 1
    for (int stage = 0; stage < early_stages; stage++) {
        if (stage && !job.route && ring.next_round < work.rounds)
            ring.copies.wait(stage - 1, 0, launch.stages);
        ring.request(launch, work, stage);
    }
    if (warp < 4) // one on each scheduler
        prefetch_parameters(launch);

    // The last warps write the results, since they have least to do with the input.
    unsigned element = blockDim.x - 1 - thread;
    const result_place<ROWS> place(product, element);
    bool writes = element < block_units(launch) * ROWS * TILE_ROWS &&
                  (ROWS == 1 || (int)place.row < job.rows);
    epilogue<1> *early = (epilogue<1> *)(shared_memory() + launch.epilogues_at) + element;
    bool is_early = writes && element < EARLY_EPILOGUES;
    expert = has_expert_biases(product) ? expert : 0;
    if (is_early)
        *early = place.prepare(launch, expert);
    if (KIND == KIND_RARE)
        write_codebook_levels(product.format, (uint32_t *)shared_memory());
    uint16_t *staged = (uint16_t *)(shared_memory() + (KIND == KIND_RARE ? launch.input_at : 0));
    const uint16_t *input = staged;
    if (ROWS > 1)
        input = product.in + (blockIdx.y * job.rows + min((int)lane / 8, job.rows - 1)) *
                                 product.tiles * TILE_COLUMNS;

    // With one row, each block makes the whole input, after the PDL wait.
    int unpassed = 0;
    if (ROWS > 1)
        link.wait();
    else if (job.chain.count)
        unpassed = chain_input(job, link, staged);
    else if (job.merge.rows)
        merge_input(job, link, staged);
    else
        copy_input(job, link, staged);
    if (is_early)
        early->load();
#pragma unroll 1
    for (; unpassed; unpassed--)
        block_sum::pass();
    if (ROWS == 1 && !job.chain.count && !job.merge.rows) // only a copy has to wait
        copy_wait<0>();
    if (early_stages < launch.stages)
        ring.request(launch, work, early_stages);
    __syncthreads();
    prefetch_later_weights(launch, element);
    with_code_of_kind<KIND>(product.format.code, [&](auto code) {
        sum_slices<code(), ROWS>(launch, work, ring, lane, input + work.first_tile * TILE_COLUMNS,
                                 sums + (work.team * ROWS + lane % ROWS) * STRIP_SUMS +
                                     lane / 4 * 2 * SLICE_LIMIT + work.slice);
    });

    epilogue<1> result;
    if (is_early) {
        result = *early;
    } else if (writes) {
        result = place.prepare(launch, expert);
        result.load();
    }
    sums += place.first_sum();
    int shift = slice_shift(product.tiles);
    __syncthreads();
    if (writes)
        result.write(product, {add_slices(sums, shift)},
                     {product.gated ? add_slices(sums + ROWS * STRIP_SUMS, shift) : 0});
}

template <int ROWS> auto choose_kernel(int code) {
    return code == 4              ? gemv_kernel<KIND_4_BITS, ROWS>
           : is_common_code(code) ? gemv_kernel<KIND_COMMON, ROWS>
                                  : gemv_kernel<KIND_RARE, ROWS>;
}

// Of the input, in shared memory.
int staged_bytes(int rows, int tiles) {
    return rows == 1 ? tiles * TILE_COLUMNS * 2 : 0;
}

// ROWS, for this many of the batch.
int kernel_rows(int rows) {
    return rows == 1 ? 1 : GEMV_ROWS;
}

// How many strips a block has room for, beside its input and the least ring.
int strip_room(const gpu &gpu, int rows, int tiles) {
    int left = cuda_dynamic_shared_limit(&gpu) - staged_bytes(rows, tiles) - LEAST_RING_BYTES;
    int each = kernel_rows(rows) * (STRIP_SUMS * sizeof(float) + TILE_ROWS * sizeof(epilogue<1>));
    return MIN(left / each / 2 * 2, STRIP_LIMIT);
}

// At most one block for each SM, unless a block would have too many strips for its shared memory or
// its threads. The longest block sets the time, so all are made that long, which leaves whole SMs
// free for the next kernels.
int count_blocks(const gpu &gpu, const product_job &product, int rows) {
    int blocks = MAX(gpu.sm_count / (product.rows / rows), 1);
    int units = product.strips >> product.gated;
    int least = MAX(DIVIDE_UP(product.strips, strip_room(gpu, rows, product.tiles)),
                    DIVIDE_UP(units, 32 * WARPS / (kernel_rows(rows) * TILE_ROWS)));
    if (least > blocks)
        return MIN(ROUND_UP(least, 2 * blocks), units);
    return DIVIDE_UP(units, DIVIDE_UP(units, blocks));
}

// Fits the rings for a block's slices into its `budget` of shared memory, if it can. Returns their
// bytes.
int lay_out_ring(const gpu &gpu, gemv_launch &launch, int slices, int budget) {
    const product_job &product = launch.job.product;
    int warps = MIN(slices, WARPS), rounds = DIVIDE_UP(slices, WARPS);
    int tiles = DIVIDE_UP(product.tiles, 1 << slice_shift(product.tiles));
    int tile_bytes = staged_tile_bytes(product.format);
    // Where there is a codebook, tiles are small.
    int room =
        MAX(budget - launch.ring_at, LEAST_RING_BYTES - launch.input_at) / (warps * tile_bytes);
    int longest = rounds == 1 && tiles <= room ? tiles : MAX(room / 2, 1);
    int chunks = DIVIDE_UP(tiles, longest);
    launch.chunk_tiles = DIVIDE_UP(tiles, chunks);
    launch.chunk_bytes = launch.chunk_tiles * tile_bytes;
    launch.stages = MIN(MIN(room / launch.chunk_tiles, rounds * chunks),
                        gpu.overlaps ? TMA_STAGE_LIMIT : STAGE_LIMIT);
    return warps * launch.stages * launch.chunk_bytes;
}

} // namespace

bool cuda_gemv_fits(const gpu *gpu, int tiles) {
    return strip_room(*gpu, 1, tiles) > 0;
}

void cuda_launch_gemv(launcher *launcher, const gemv_job *job) {
    const gpu &gpu = *launcher->gpu;
    const product_job &product = job->product;
    int rows = kernel_rows(job->rows), height = product.rows / job->rows;
    int blocks = count_blocks(gpu, product, job->rows), units = product.strips >> product.gated;
    int block_units = DIVIDE_UP(units, blocks), block_strips = block_units << product.gated;
    int slices = block_strips << slice_shift(product.tiles);
    gemv_launch plan = {*job, units / blocks, units % blocks};
    if (product.format.code % CODE_COMPACT == CODE_TABLE && has_e2m1_levels(product.format))
        plan.job.product.format.code += CODE_E2M1 - CODE_TABLE;
    plan.prefetch_bytes = ROUND_UP(DIVIDE_UP(job->prefetch.bytes, blocks), 256);
    plan.input_at = codebook_levels_bytes(product.format);
    plan.sums_at = plan.input_at + staged_bytes(rows, product.tiles);
    plan.epilogues_at = plan.sums_at + block_strips * rows * STRIP_SUMS * (int)sizeof(float);
    plan.ring_at = plan.epilogues_at +
                   MIN(block_units * rows * TILE_ROWS, EARLY_EPILOGUES) * (int)sizeof(epilogue<1>);
    int budget = gpu.overlaps ? small_claim(gpu) : cuda_dynamic_shared_limit(&gpu);
    int shared_bytes = plan.ring_at + lay_out_ring(gpu, plan, slices, budget), warps = WARPS;
    if (gpu.overlaps && blocks * height <= gpu.sm_count) {
        if (launcher->gemvs++ % 2)
            warps += SPARE_WARPS;
        else
            shared_bytes = MAX(shared_bytes, large_claim(gpu));
    }
    int code = product.format.code;
    launch(launcher, rows == 1 ? choose_kernel<1>(code) : choose_kernel<GEMV_ROWS>(code),
           dim3(blocks, height), 32 * warps, shared_bytes, plan);
}

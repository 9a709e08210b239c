// The product for a few rows on Hopper: a GEMM on wgmma that sums in the same order as the GEMV.
// A block takes patches of 8 to 64 rows by 4 to 12 strips, with a consumer warp for each strip.
// Four producer warps fill a ring of stages by TMA, and start on the weights before the PDL wait.
// With split-K, a cluster has a block for each slice.
#include "backends/cuda/kernels/product.cuh"
#include "backends/cuda/kernels/warpgroups.cuh"

namespace {

constexpr int WARP_LIMIT = 12, PRODUCERS = 4, STAGE_LIMIT = 16;
constexpr int ROW_BYTES = 2 * TILE_COLUMNS, LARGEST_ROWS = 64, LINE_BYTES = 8 * sizeof(float4);

// A stage is a chunk of tiles. Shared memory holds those of the rows for all stages, then those of
// the weights, [stages][warps] with their headers behind them, and then the sums.
struct narrow_launch {
    product_job job;
    int skipped_rows;
    int warps;           // consumers
    int columns, groups; // of patches; with experts, the device has the number of groups
    int stages, chunk_tiles;
    int strips_at, strip_bytes, stage_bytes, sums_at;
    bool biased, has_inputs; // any biases; a multiplier or an addend
};

// Sums meet in shared memory, where the epilogue finds a gate beside its up. They are
// [warps][lines][8], each two rows by two columns. Alone, a block has a line for each pair of rows.
// In a cluster, the block of slice s has the pairs s, s + 8 and so on, with a line for each slice.
SHARED_CODE constexpr int sum_lines(int rows) {
    return MAX(rows / 2, SLICE_LIMIT);
}

#if HAS_WARPGROUPS

// The compiler keeps such an address in shared memory, where it would work it out again in each
// turn of a loop.
template <class Type> DEVICE Type *uniform_address(Type *pointer) {
    return (Type *)__cvta_shared_to_generic((uint32_t)uniform((int)shared_address(pointer)));
}

struct block_barriers {
    uint64_t full[STAGE_LIMIT], free[STAGE_LIMIT], summed;
};

__shared__ block_barriers barriers;

struct ring_place {
    int stage, parity;

    __device__ __forceinline__ void advance(const narrow_launch &launch) {
        if (++stage == launch.stages)
            stage = 0, parity ^= 1;
    }
};

struct patch {
    int group, first_strip;

    // For the L2 cache, adjacent patches take the same weights, or with experts the same group.
    __device__ __forceinline__ patch(const narrow_launch &launch, int index) {
        int minor = launch.job.slots ? launch.columns : launch.groups;
        int major = index / minor, within = index - major * minor;
        group = launch.job.slots ? major : within;
        first_strip = (launch.job.slots ? within : major) * launch.warps;
    }
};

DEVICE int count_patches(const narrow_launch &launch) {
    return launch.columns * (launch.job.slots ? __ldcg(launch.job.groups) : launch.groups);
}

DEVICE int first_tile(const product_job &job) {
    return slice_start(job.tiles, blockIdx.y);
}

DEVICE int end_tile(const product_job &job) {
    return job.sliced ? slice_start(job.tiles, blockIdx.y + 1) : job.tiles;
}

// Calls `request(stage, tile, count)` for each chunk of a patch, once its stage is free.
template <class Request>
DEVICE void for_each_chunk(const narrow_launch &launch, ring_place &ring, Request request) {
#pragma unroll 1
    for (int tile = first_tile(launch.job), end = end_tile(launch.job); tile < end;
         tile += launch.chunk_tiles, ring.advance(launch)) {
        barrier_wait(barriers.free + ring.stage, ring.parity ^ 1);
        request(ring.stage, tile, min(launch.chunk_tiles, end - tile));
    }
}

// Fetches the strips of one consumer warpgroup. Its last two follow its first two at a fixed
// distance, since a part has a multiple of four.
DEVICE void feed_strips(const narrow_launch &launch, int first_warp, int patches) {
    const product_job &job = launch.job;
    const format &format = job.format;
    ring_place ring = {};
#pragma unroll 1
    for (int index = blockIdx.x; index < patches; index += gridDim.x) {
        const patch own(launch, index);
        const uint8_t *slot = job.slots ? job.slots[__ldcg(job.groups + 1 + own.group)] : nullptr;
        int strip = own.first_strip + first_warp, distance = job.strip_stride << !job.gated;
        const uint8_t *firsts[] = {strip_address(job, slot, strip),
                                   strip_address(job, slot, strip + 1)};
        for_each_chunk(launch, ring, [&](int stage, int tile, int count) {
            uint64_t *full = barriers.full + stage;
            if (strip >= job.strips)
                return barrier_arrive(full);
            auto copy = [&](int to, int from, int size) {
                to +=
                    launch.strips_at + stage * launch.stage_bytes + first_warp * launch.strip_bytes;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    bulk_stream(shared_memory() + to + i * launch.strip_bytes,
                                firsts[i % 2] + (from + i / 2 * distance), size, full);
            };
            int first = tile >> format.header_shift,
                last = (tile + count - 1) >> format.header_shift;
            int size = count * format.tile_bytes,
                headers = (last + 1 - first) * format.header_bytes;
            barrier_expect(full, 4 * (size + headers));
            copy(0, tile * format.tile_bytes, size);
            if (headers)
                copy(launch.chunk_tiles * format.tile_bytes,
                     job.tiles * format.tile_bytes + first * format.header_bytes, headers);
        });
    }
}

template <int ROWS>
DEVICE void feed_rows(const narrow_launch &launch, const pdl_link &link, int patches) {
    const product_job &job = launch.job;
    ring_place ring = {};
#pragma unroll 1
    for (int index = blockIdx.x; index < patches; index += gridDim.x) {
        int row = launch.skipped_rows + patch(launch, index).group * ROWS;
        const uint16_t *from = job.in + operand_index(row, first_tile(job) * TILE_COLUMNS,
                                                      job.tiles * TILE_COLUMNS, true);
        if (index == blockIdx.x)
            link.wait();
        for_each_chunk(launch, ring, [&](int stage, int, int count) {
            uint8_t *to = shared_memory() + stage * launch.chunk_tiles * ROWS * ROW_BYTES;
            barrier_expect(barriers.full + stage, count * ROWS * ROW_BYTES);
#pragma unroll 1
            for (int i = 0; i < count; i++, from += WIDE_ROWS * TILE_COLUMNS)
                bulk_load(to + i * ROWS * ROW_BYTES, from, ROWS * ROW_BYTES, barriers.full + stage);
        });
    }
}

template <int ROWS>
DEVICE float4 *sums_of(const narrow_launch &launch, int warp, int line, int pair, int columns) {
    return (float4 *)(shared_memory() + launch.sums_at) + (warp * sum_lines(ROWS) + line) * 8 +
           (columns ^ (pair & 3) * 2); // swizzled, to spread a warp's writes over the banks
}

template <int ROWS> DEVICE float4 *first_sums(const narrow_launch &launch, int warp) {
    int lane = threadIdx.x % 32;
    return sums_of<ROWS>(launch, warp, lane % 4, lane % 4, lane / 4);
}

template <int COUNT> DEVICE void keep_sums(float4 *to, float (&sums)[COUNT], bool adds) {
    if (adds) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            float4 old = to[8 * i];
            sums[i] += old.x, sums[i + 1] += old.y, sums[i + 2] += old.z, sums[i + 3] += old.w;
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i += 4)
        to[8 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}

template <int ROWS>
DEVICE void send_sums(const narrow_launch &launch, int warp, const float (&sums)[ROWS / 2]) {
    unsigned lane = threadIdx.x % 32;
    const float4 *to = sums_of<ROWS>(launch, warp, blockIdx.y, lane, lane / 4);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
        int owner = i % SLICE_LIMIT + lane % 4;
        cluster_send(cluster_address(owner, to) + i / SLICE_LIMIT * SLICE_LIMIT * LINE_BYTES,
                     {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]},
                     cluster_address(owner, &barriers.summed));
    }
}

// Leaves the sum of a patch's slices in `totals`. With fewer rows than the most, registers are
// short, and all slices but the last are summed in shared memory. Each tile is multiplied from zero
// and then added, as in the GEMV.
template <int CODE, int ROWS>
DEVICE void multiply(const narrow_launch &launch, ring_place &ring, int warp,
                     float (&totals)[ROWS / 2]) {
    // A small fragment is loaded while the tensor cores work on the previous one.
    constexpr bool EARLY = sizeof(tile_fragment<CODE>) <= 32;
    const product_job &job = launch.job;
    const format &format = job.format;
    int tile = first_tile(job), end = uniform(end_tile(job)), slice = blockIdx.y;
    int slice_end = slice_start(job.tiles, slice + 1), shift = uniform(slice_shift(job.tiles));
    int lane = threadIdx.x % 32;
    const uint8_t *strips =
        uniform_address(shared_memory() + launch.strips_at + warp * launch.strip_bytes);
    block_barriers *all = uniform_address(&barriers);
    // Only the low half of a descriptor changes.
    uint64_t high = swizzled_rows(shared_memory()) >> 32 << 32;
    uint32_t first_rows = uniform((int)swizzled_rows(shared_memory()));
    float product[ROWS / 2] = {}, sums[ROWS / 2] = {};
#pragma unroll 1
    do {
        const uint8_t *own = strips + ring.stage * launch.stage_bytes;
        tile_run run = {own, own + launch.chunk_tiles * format.tile_bytes,
                        tile & ((1 << format.header_shift) - 1)};
        uint32_t rows = first_rows + ring.stage * launch.chunk_tiles * (ROWS * ROW_BYTES >> 4);
        int last = min(tile + launch.chunk_tiles, end);
        tile_fragment<CODE> fragment;
        auto load = [&] {
            fragment.load(format, run.tiles, run.header(format, 0), lane);
            run.tiles += format.tile_bytes, run.first++;
        };
        barrier_wait(all->full + ring.stage, ring.parity);
        if (EARLY)
            load();
#pragma unroll 1
        do {
            uint32_t a[4][4];
            if (!EARLY)
                load();
            fragment.decode(format, a);
            pin(a);
            warpgroup_fence();
            wgmma_bf16<false>(product, a[0], high | rows);
#pragma unroll
            for (int step = 1; step < 4; step++)
                wgmma_bf16(product, a[step], high | (rows + 2 * step));
            warpgroup_commit();
            rows += ROWS * ROW_BYTES >> 4;
            if (++tile < last && EARLY)
                load();
            warpgroup_wait<0>();
            pin(product);
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++)
                sums[i] += product[i];
            if (tile == slice_end && tile < end) {
                if (ROWS < LARGEST_ROWS)
                    keep_sums(first_sums<ROWS>(launch, warp), sums, slice);
#pragma unroll
                for (int i = 0; i < ROWS / 2; i++) {
                    if (ROWS == LARGEST_ROWS)
                        totals[i] += sums[i];
                    sums[i] = 0;
                }
                slice_end = (++slice + 1) * job.tiles >> shift;
            }
        } while (tile < last);
        barrier_arrive(all->free + ring.stage);
        ring.advance(launch);
    } while (tile < end);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
        totals[i] = ROWS < LARGEST_ROWS ? sums[i] : totals[i] + sums[i];
}

DEVICE float4 gather_sums(const product_job &job, const float4 *first) {
    float4 sum = *first;
    if (job.sliced) {
#pragma unroll
        for (int slice = 1; slice < SLICE_LIMIT; slice++) {
            float4 next = first[8 * slice];
            sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
        }
    }
    return sum;
}

// A group of an expert ends with padding.
template <int ROWS> DEVICE int count_rows(const product_job &job, int first_row) {
    if (!job.sources)
        return min(ROWS, job.rows - first_row);
    int count = 0;
#pragma unroll
    for (int row = threadIdx.x % 32, i = 0; i < DIVIDE_UP(ROWS, 32); i++, row += 32)
        count += __popc(
            __ballot_sync(ALL_LANES, row < ROWS && __ldcg(job.sources + first_row + row) >= 0));
    return count;
}

// A warpgroup writes the results of its own four strips, a thread two columns of a pair of rows at
// a time. Element i of such a quad is row i % 2 and column i / 2. The step waits for every
// instruction after the last tile, so the places are worked out before the first.
template <int ROWS> struct patch_epilogue {
    float *out; // or NULL
    int row, end_row, column, width, part, operand_at, sums_at;

    __device__ __forceinline__ patch_epilogue(const narrow_launch &launch, patch own, int warp) {
        const product_job &job = launch.job;
        unsigned columns = threadIdx.x % 8, quarter = threadIdx.x % 32 / 8;
        int line =
            ((warp & 3) + (job.gated ? quarter % 2 * 4 : 0)) * (job.sliced ? SLICE_LIMIT : 1);
        int summer = (warp & ~3) + (job.gated ? quarter & 2 : quarter), pair = line + blockIdx.y;
        int strip = own.first_strip + summer, rows = count_rows<ROWS>(job, own.group * ROWS);
        strip_place place = place_strip(job, strip < job.strips ? strip : 0);
        row = own.group * ROWS + 2 * pair;
        end_row = strip < job.strips ? own.group * ROWS + rows : 0;
        part = place.part;
        column = place.strip * TILE_ROWS + 2 * columns;
        width = job.parts[part].width;
        out = job.parts[part].out;
        out = out && column < width ? out + (size_t)row * width + column : nullptr;
        operand_at = (int)operand_index(row, column, width, true);
        sums_at =
            (int)((uint8_t *)sums_of<ROWS>(launch, summer, line, pair, columns) - shared_memory());
        asm volatile(""
                     : "+l"(out), "+r"(row), "+r"(end_row), "+r"(column), "+r"(width),
                       "+r"(operand_at), "+r"(sums_at));
    }

    __device__ __forceinline__ void load(const float *from, int stride, float (&quad)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (from && row + i % 2 < end_row && column < width)
                quad[i] = from[(row + i % 2) * stride + column + i / 2];
    }

    static __device__ __forceinline__ void finish(int activation, float (&values)[4],
                                                  const float (&factors)[4]) {
        auto apply = [&](int known) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[i] = known == ACTIVATE_CLAMPED_SWIGLU
                                ? clamped_swiglu(values[i], factors[i])
                                : activate(known, values[i]) * factors[i];
        };
        // The usual activations each get code without the others' branches.
        if (activation == ACTIVATE_NONE)
            apply(ACTIVATE_NONE);
        else if (activation == ACTIVATE_GELU)
            apply(ACTIVATE_GELU);
        else if (activation == ACTIVATE_SILU)
            apply(ACTIVATE_SILU);
        else
            apply(activation);
    }

    // Waits for the sums, and writes the results.
    __device__ __forceinline__ void write(const narrow_launch &launch, int warp) {
        const product_job &job = launch.job;
        float scale = job.format.code == CODE_BF16 ? 1 : tile_fragment<4>::SUM_SCALE;
        int step = (job.sliced ? 8 * SLICE_LIMIT : 8) << job.gated;
        float multipliers[4] = {1, 1, 1, 1}, addends[4] = {};
        auto load_inputs = [&] {
            if (launch.has_inputs) {
                wait_for_previous_kernel(); // it has ended, since the rows have come
                load(job.multiplier, job.multiplier_stride, multipliers);
                load(job.addend, width, addends);
            }
        };
        epilogue<2> usual = {};
        if (launch.biased && row < end_row)
            usual = {job, part, 0, column, true, biased_expert(job, row)};
        load_inputs();
        if (job.sliced)
            barrier_wait(&barriers.summed, 0);
        else
            sync_threads<128>(1 + warp / 4);
#pragma unroll 1
        while (row < end_row) {
            const float4 *at = (const float4 *)(shared_memory() + sums_at);
            auto quad = [&](const float4 *sums, const float(&biases)[2], float(&values)[4]) {
                float4 sum = gather_sums(job, sums);
                values[0] = fmaf(sum.x, scale, biases[0]),
                values[1] = fmaf(sum.y, scale, biases[0]);
                values[2] = fmaf(sum.z, scale, biases[1]),
                values[3] = fmaf(sum.w, scale, biases[1]);
            };
            float values[4];
            quad(at, usual.biases, values);
            if (job.gated)
                quad(at + 8 * sum_lines(ROWS), usual.up_biases, multipliers);
            finish(job.activation, values, multipliers);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float2 two = make_float2(addends[i] + values[i], addends[i + 2] + values[i + 2]);
                bool wanted = i == 0 || row + 1 < end_row;
                if (wanted && out)
                    *(float2 *)(out + i * width) = two;
                // Only a product of one part has an operand. The next row has the other swizzle.
                if (wanted && job.parts[0].operand)
                    *(uint32_t *)(job.parts[0].operand +
                                  ((operand_at ^ 8 * i) + i * TILE_COLUMNS)) =
                        pack_bf16(two.x, two.y);
            }
            row += step;
            if (row >= end_row)
                break;
            out += out ? step * width : 0;
            operand_at += step * TILE_COLUMNS;
            sums_at += step / 2 * LINE_BYTES;
            load_inputs();
        }
    }
};

template <int ROWS> DEVICE void open_barriers(const narrow_launch &launch) {
    if (threadIdx.x < STAGE_LIMIT) {
        barrier_init(barriers.full + threadIdx.x, 1 + launch.warps / 4);
        barrier_init(barriers.free + threadIdx.x, 32 * launch.warps);
    }
    if (threadIdx.x == 32 && launch.job.sliced) {
        int owned = (ROWS / 2 + SLICE_LIMIT - 1 - blockIdx.y) / SLICE_LIMIT;
        barrier_init(&barriers.summed, 1);
        barrier_expect(&barriers.summed, owned * SLICE_LIMIT * launch.warps * LINE_BYTES);
    }
    fence_shared_for_async();
    __syncthreads();
}

// A warp that has no strip in a patch multiplies whatever its place holds, to no effect.
template <int ROWS> DEVICE void consume(const narrow_launch &launch, int warp, int patches) {
    const product_job &job = launch.job;
    ring_place ring = {};
#pragma unroll 1
    for (int index = blockIdx.x; index < patches; index += gridDim.x) {
        patch_epilogue<ROWS> results(launch, patch(launch, index), warp);
        float totals[ROWS / 2] = {};
        with_code(job.format.code,
                  [&](auto code) { multiply<code(), ROWS>(launch, ring, warp, totals); });
        if (job.sliced)
            send_sums<ROWS>(launch, warp, totals);
        else
            keep_sums(first_sums<ROWS>(launch, warp), totals,
                      ROWS < LARGEST_ROWS && slice_shift(job.tiles));
        results.write(launch, warp);
        if (index + (int)gridDim.x < patches)
            sync_threads<128>(1 + warp / 4);
    }
}

#endif

// With up to 32 rows, two blocks fit an SM, so that a product loads while the previous one runs.
template <int ROWS>
__global__ void __maxnreg__(ROWS < LARGEST_ROWS ? 64 : 128)
    narrow_kernel(PARAMETER narrow_launch launch, PARAMETER pdl_link link) {
#if HAS_WARPGROUPS
    const product_job &job = launch.job;
    link.start();
    open_barriers<ROWS>(launch);
    if (job.sliced)
        cluster_arrive();
    bool waits_first = job.slots && !job.groups_ready;
    if (waits_first)
        link.wait();
    int patches = count_patches(launch), warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= PRODUCERS) {
        warpgroup_grow_registers < ROWS<LARGEST_ROWS ? 72 : 152>();
        prefetch_parameters(launch);
        if (job.sliced)
            cluster_wait(); // for every block to have its barriers
        consume<ROWS>(launch, warp - PRODUCERS, patches);
    } else {
        warpgroup_shrink_registers<40>();
        if (warp == 0 && elect_lane())
            feed_rows<ROWS>(launch, link, patches);
        else if (warp > 0 && 4 * warp <= launch.warps && elect_lane())
            feed_strips(launch, 4 * (warp - 1), patches);
    }
#endif
}

struct tiling {
    int rows, warps;
    bool sliced;
};

// Blocks that fit an SM together.
int count_sharers(tiling tiling) {
    return (tiling.rows < LARGEST_ROWS ? 2 : 1) * (tiling.warps == 4 ? 2 : 1);
}

// Roughly how many nanoseconds a dense product takes, fitted to an H100.
int estimate_time(const gpu &gpu, const product_job &job, tiling tiling) {
    int slices = tiling.sliced ? SLICE_LIMIT : 1, tiles = DIVIDE_UP(job.tiles, slices);
    int blocks = DIVIDE_UP(job.rows, tiling.rows) * DIVIDE_UP(job.strips, tiling.warps) * slices;
    // Clusters leave some SMs unused.
    int each = DIVIDE_UP(blocks, tiling.sliced ? gpu.sm_count * 11 / 12 : gpu.sm_count);
    int waves = DIVIDE_UP(each, count_sharers(tiling)), warpgroups = tiling.warps / 4;
    int tile =
        waves * (70 + tiling.rows / 3) + each * (15 + warpgroups * (36 + tiling.rows * 7 / 8));
    int patch = 1400 + tiling.rows * (15 + 4 * warpgroups);
    return tiles * tile + (tiling.sliced ? waves * (patch + 2500) - 2000 : (1 + waves) * patch / 2);
}

tiling choose_tiling(const gpu &gpu, const product_job &job) {
    if (job.slots)
        return {job.group_rows, MIN(job.group_rows == 8 ? 8 : WARP_LIMIT, job.strips), false};
    bool may_slice = job.tiles >= 16 && gpu.cluster_limit >= SLICE_LIMIT;
    tiling best = {job.group_rows, 4, false};
    for (int warps = 4; warps <= MIN(WARP_LIMIT, job.strips); warps += 4)
        for (int sliced = 0; sliced <= may_slice; sliced++) {
            tiling other = {job.group_rows, warps, sliced != 0};
            if (estimate_time(gpu, job, other) < estimate_time(gpu, job, best))
                best = other;
        }
    return best;
}

// Returns the bytes of shared memory, which exceed `room` only if two tiles do.
int lay_out(narrow_launch &launch, tiling tiling, int room) {
    const product_job &job = launch.job;
    int tiles = DIVIDE_UP(job.tiles, tiling.sliced ? SLICE_LIMIT : 1);
    int tile_bytes = tiling.rows * ROW_BYTES + tiling.warps * staged_tile_bytes(job.format);
    int sums = tiling.warps * sum_lines(tiling.rows) * LINE_BYTES;
    int fitting = (room - sums) / tile_bytes;
    launch.chunk_tiles = MIN(MIN(MAX(fitting / 3, 1), 4), tiles);
    launch.stages = MIN(MAX(fitting / launch.chunk_tiles, 2), STAGE_LIMIT);
    if (!job.slots)
        launch.stages = MIN(launch.stages, DIVIDE_UP(tiles, launch.chunk_tiles));
    launch.strips_at = launch.stages * launch.chunk_tiles * tiling.rows * ROW_BYTES;
    launch.strip_bytes = launch.chunk_tiles * staged_tile_bytes(job.format);
    launch.stage_bytes = tiling.warps * launch.strip_bytes;
    launch.sums_at = launch.stages * launch.chunk_tiles * tile_bytes;
    return launch.sums_at + sums;
}

} // namespace

// A patch has `group_rows` rows, with or without experts.
void cuda_launch_narrow(launcher *launcher, const product_job *job, int skipped_rows) {
    const gpu &gpu = *launcher->gpu;
    tiling tiling = choose_tiling(gpu, *job);
    narrow_launch plan = {*job, skipped_rows, tiling.warps, DIVIDE_UP(job->strips, tiling.warps),
                          DIVIDE_UP(job->rows, tiling.rows)};
    plan.job.sliced = tiling.sliced;
    plan.has_inputs = job->multiplier || job->addend;
    for (const product_part &part : job->parts)
        plan.biased |= part.bias != nullptr;
    int together = count_sharers(tiling), patches = plan.columns * plan.groups;
    int blocks = patches * (tiling.sliced ? SLICE_LIMIT : 1);
    if (together == 4 && blocks <= gpu.sm_count)
        together = 2;
    int room = gpu.sm_shared_bytes / together - 3072;
    int bytes = lay_out(plan, tiling, room);
    // Two blocks of a long product on one SM would double its time, while other SMs stood idle.
    // So it claims just over half of the shared memory, which still leaves the next product room.
    if (together == 2 && !tiling.sliced && blocks <= gpu.sm_count && job->tiles >= 16)
        bytes = MAX(bytes, room + 1536);
    dim3 grid(tiling.sliced ? patches : MIN(patches, together * gpu.sm_count),
              tiling.sliced ? SLICE_LIMIT : 1);
    launch(launcher,
           tiling.rows == 8    ? narrow_kernel<8>
           : tiling.rows == 16 ? narrow_kernel<16>
           : tiling.rows == 32 ? narrow_kernel<32>
                               : narrow_kernel<64>,
           grid, 32 * (tiling.warps + PRODUCERS), bytes, plan, grid.y);
}

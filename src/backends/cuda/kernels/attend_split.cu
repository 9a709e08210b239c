// Split-KV attention (flash decoding) for few rows. A block takes some splits of one row's context,
// for up to 8 query heads of one GQA group. In each mma, rows are positions and columns are heads.
// merge_kernel combines the splits, and store_kernel writes keys and values to the paged cache.
// A latent cache's keys are its values too, so there the two tiles take turns.
// Sparse attention uses the same kernel for any number of rows, and gathers its tiles.
#include "backends/cuda/kernels/cache_head.cuh"

namespace {

// Eight warps multiply, and each applies norm and RoPE to one query head. In a step that only
// decodes, two more do so for the row's own key and value.
constexpr int WARPS = 8, LOADERS = 32 * WARPS, THREADS = LOADERS + 64;

// A tile of keys is 32 KiB, or half of that where shared memory is small.
SHARED_CODE constexpr int tile_positions(int padded, bool large_shared) {
    return (large_shared ? 16384 : 8192) / padded;
}

template <class Form, bool LARGE_SHARED = HAS_BF16> struct workspace {
    static constexpr int STRIDE = Form::STRIDE;
    static constexpr int positions = tile_positions(Form::VALUES, LARGE_SHARED);
    static constexpr int parts = MAX(16 * WARPS / positions, 1);
    uint16_t *tiles[2]; // keys and values [positions][STRIDE]
    uint16_t *queries;  // [8][STRIDE]
    uint16_t *weights;  // [8][positions + 8]
    float *scores;      // [parts][8][positions + 4]: a short tile is split along the head
    float *factors;     // [8]
    uint8_t *end;

    __host__ __device__ explicit workspace(uint8_t *memory) {
        tiles[0] = (uint16_t *)memory;
        tiles[1] = tiles[0] + positions * STRIDE;
        queries = tiles[1] + positions * STRIDE;
        weights = queries + HEADS_PER_BLOCK * STRIDE;
        scores = (float *)(weights + HEADS_PER_BLOCK * (positions + 8));
        factors = scores + parts * HEADS_PER_BLOCK * (positions + 4);
        end = (uint8_t *)(factors + HEADS_PER_BLOCK);
    }
};

template <class Form>
DEVICE void score(const workspace<Form> &space, const uint16_t *tile, int count) {
    int lane = threadIdx.x % 32, part = threadIdx.x / 32 % space.parts;
    for (int first = threadIdx.x / 32 / space.parts * 16; first < count; first += 16 * WARPS) {
        const uint16_t *keys = tile + (first + lane % 16) * space.STRIDE + lane / 16 * 8;
        const uint16_t *queries = space.queries + lane % 8 * space.STRIDE + lane / 8 * 8;
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < DIVIDE_UP(Form::PADDED / 32, space.parts); i++) {
            int column = 32 * (part + i * space.parts);
            if (Form::LATENT && column >= Form::PADDED)
                break;
            uint32_t a[2][4], b[4];
            load_matrices(b, queries + column);
            load_matrices(a[0], keys + column);
            load_matrices(a[1], keys + column + 16);
            mma_f16(sums[0], a[0], b[0], b[1]);
            mma_f16(sums[1], a[1], b[2], b[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int head = part * HEADS_PER_BLOCK + lane % 4 * 2 + i % 2;
            space.scores[head * (space.positions + 4) + first + lane / 4 + i / 2 * 8] =
                sums[0][i] + sums[1][i];
        }
    }
}

// A warp's online softmax for its head. Only indices from `low` to `high` are visible.
template <class Form>
DEVICE void online_softmax(const workspace<Form> &space, int count, int low, int high, float scale,
                           float &maximum, float &total) {
    constexpr int EACH = DIVIDE_UP(workspace<Form>::positions, 32);
    int lane = threadIdx.x % 32, head = threadIdx.x / 32;
    float scores[EACH], last_maximum = maximum, sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int index = 32 * i + lane;
        scores[i] = -INFINITY;
        if (index < count && index >= low && index <= high) {
            float product = 0;
#pragma unroll
            for (int part = 0; part < space.parts; part++)
                product +=
                    space.scores[(part * HEADS_PER_BLOCK + head) * (space.positions + 4) + index];
            scores[i] = product * scale;
        }
        maximum = fmaxf(maximum, scores[i]);
    }
    maximum = warp_max(maximum);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float weight = fast_exp2(scores[i] - maximum);
        sum += weight;
        if (32 * i + lane < count)
            space.weights[head * (space.positions + 8) + 32 * i + lane] =
                (uint16_t)pack_f16(weight, 0);
    }
    float rescale = fast_exp2(last_maximum - maximum);
    total = fmaf(total, rescale, warp_sum(sum));
    if (lane == 0)
        space.factors[head] = rescale;
}

// Warps take turns at runs of the values' columns. A run is 16, or a whole quantised block, so that
// one warp can rotate it back.
template <class Form> constexpr int RUN = Form::QUANTISED ? CACHE_BLOCK : 16;

// sums[i] is 16 columns by the 8 heads. They start this far from the warp's first column.
template <class Form> SHARED_CODE constexpr int column_of_sums(int i) {
    return 16 * i / RUN<Form> * RUN<Form> * WARPS + 16 * i % RUN<Form>;
}

template <class Form, int EACH>
DEVICE void add_values(const workspace<Form> &space, const uint16_t *tile, int count,
                       float (&sums)[EACH][4]) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float2 rescales = ((const float2 *)space.factors)[lane % 4];
#pragma unroll
    for (int i = 0; i < 4 * EACH; i++)
        sums[i / 4][i % 4] *= i % 2 ? rescales.y : rescales.x;
    const uint16_t *weights = space.weights + lane / 4 * (space.positions + 8) + lane % 4 * 2;
    const uint16_t *values =
        tile + (lane % 8 + lane / 16 * 8) * space.STRIDE + RUN<Form> * warp + (lane & 8);
#pragma unroll 2
    for (int first = 0; first < count && RUN<Form> * warp < Form::VALUES; first += 16) {
        uint32_t b0 = *(const uint32_t *)(weights + first);
        uint32_t b1 = *(const uint32_t *)(weights + first + 8);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            uint32_t a[4];
            load_transposed(a, values + first * space.STRIDE + column_of_sums<Form>(i));
            mma_f16(sums[i], a, b0, b1);
        }
    }
}

template <int EACH> DEVICE void rotate_back(float (&sums)[EACH][4]) {
#pragma unroll
    for (int i = 0; i < EACH; i += 2) {
#pragma unroll
        for (int head = 0; head < 2; head++) {
            butterfly(sums[i][head], sums[i][head + 2]);
            butterfly(sums[i + 1][head], sums[i + 1][head + 2]);
            butterfly(sums[i][head], sums[i + 1][head]);
            butterfly(sums[i][head + 2], sums[i + 1][head + 2]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * EACH; i++) {
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2)
            butterfly_across_lanes(sums[i / 4][i % 4], distance);
        sums[i / 4][i % 4] *= HADAMARD_FACTOR;
    }
}

template <class Form, int EACH>
DEVICE void store_means(uint16_t *means, int heads, int size, const float (&sums)[EACH][4],
                        const float *inverses) {
    unsigned thread = opaque_thread_index();
    int lane = thread % 32, first_column = thread / 32 * RUN<Form> + lane / 4;
    float2 factors = ((const float2 *)inverses)[lane % 4];
    means += lane % 4 * 2 * size + first_column;
#pragma unroll
    for (int i = 0; i < 4 * EACH; i++) {
        int column = column_of_sums<Form>(i / 4) + (i & 2) * 4;
        if (lane % 4 * 2 + i % 2 < heads && first_column + column < size)
            means[i % 2 * size + column] =
                (uint16_t)pack_f16(sums[i / 4][i % 4] * (i % 2 ? factors.y : factors.x), 0);
    }
}

template <class Form, bool SPARSE>
__global__ void __maxnreg__(SHARING_REGISTERS)
    attend_kernel(PARAMETER attend_job job, PARAMETER pdl_link link) {
    constexpr int PADDED = Form::PADDED, POSITIONS = workspace<Form>::positions;
    constexpr int EACH = MAX(Form::VALUES / WARPS, RUN<Form>) / 16;
    __shared__ __align__(8) float inverses[HEADS_PER_BLOCK];
    link.start();
    const cache_view &cache = job.cache;
    const row row = cache.batch[blockIdx.z];
    const int first_page = first_page_of(cache, blockIdx.z);
    const row_splits splits(cache, job.splits, row);
    int block_splits = DIVIDE_UP(splits.count, (int)gridDim.x), split = blockIdx.x * block_splits;
    if (split >= splits.count)
        return;
    const workspace<Form> space(shared_memory());
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, size = cache.size;
    int group = job.query.count / cache.heads, blocks = DIVIDE_UP(group, HEADS_PER_BLOCK);
    int kv_head = blockIdx.y / blocks, skipped_heads = blockIdx.y % blocks * HEADS_PER_BLOCK;
    int first_head = kv_head * group + skipped_heads;
    int head_count = min(HEADS_PER_BLOCK, group - skipped_heads);
    int split_length = splits.tiles_each * space.positions;
    int first = splits.first_tile * space.positions + split * split_length;
    int end = min(first + block_splits * split_length, splits.high + 1);

    auto tile_count = [&](int from) { return min(space.positions, ROUND_UP(end - from, 16)); };
    auto pages = [&](int plane) { return cache_head<Form>(cache, first_page, plane, kv_head); };
    const listed_positions seen = {
        SPARSE
            ? job.blocks + (size_t)blockIdx.z * ((job.splits.budget >> job.splits.block_shift) + 1)
            : nullptr,
        job.splits.block_shift, splits.high};
    auto load_tile = [&](int plane, uint16_t *tile, int from, int skipped) {
        if constexpr (SPARSE) {
            if (warp < WARPS && from < end)
                pages(plane).template gather<LOADERS, POSITIONS>(tile, from, tile_count(from),
                                                                 seen);
        } else if (warp < WARPS && from < end)
            pages(plane).template load<LOADERS, POSITIONS>(tile, from, tile_count(from), splits.low,
                                                           splits.high, skipped);
        copy_commit();
    };

    // When only decoding, earlier steps stored every position but the row's own, so those can be
    // loaded before the PDL wait.
    int plane = warp - WARPS, own_index = row.position - first;
    int skipped = job.decode_only ? row.position : -1;
    bool owns = job.decode_only && plane >= 0 && own_index >= 0 && row.position < end &&
                !(Form::LATENT && plane);
    const heads &mine = plane < 0 ? job.query : job.stored[plane];
    uint16_t *keys = space.tiles[0], *values = space.tiles[1];
    uint16_t *cached = Form::PLAIN && owns ? pages(plane).plain.at(row.position) : nullptr;
    head_fragment<PADDED / 64> fragment;
    if constexpr (Form::PLAIN)
        fragment.prepare(mine, row.index);
    else
        head_octets<Form>::prefetch(mine, cache.value_size);
    if (!job.decode_only)
        wait_for_previous_kernel();
    load_tile(0, keys, first, skipped);
    if (!Form::LATENT)
        load_tile(1, values, first, skipped);
    int zeros_from = warp >= head_count ? 0 : Form::PLAIN ? size : PADDED;
    for (int i = zeros_from + lane; i < PADDED && warp < WARPS; i += 32)
        space.queries[warp * space.STRIDE + i] = 0;
    if (job.sinks)
        prefetch_line(job.sinks + first_head);
    prefetch_parameters(job);
    int head = plane < 0 ? first_head + warp : kv_head;
    bool transforms = warp < head_count || (owns && job.stores);
    auto own_head =
        (const float *)kept(transforms ? (uintptr_t)head_address(mine, blockIdx.z, head) : 0);
    link.wait();
    if constexpr (Form::PLAIN)
        fragment.load(mine, own_head);

    uint16_t *place = space.queries + warp * space.STRIDE;
    if (plane >= 0)
        place =
            own_index < POSITIONS ? keys + (plane * POSITIONS + own_index) * space.STRIDE : nullptr;
    if (transforms) {
        if constexpr (Form::PLAIN) {
            fragment.transform(mine, place, cached);
        } else {
            const head_octets<Form> octets(mine, cache.value_size, blockIdx.z, row.index, head);
            if (plane < 0)
                octets.write(place, PADDED);
            else
                octets.store(pages(plane), row.position, place);
        }
    } else if (owns && place && Form::PLAIN) {
        for (int i = 8 * lane; i < size; i += 256)
            *(uint4 *)(place + i) = *(const uint4 *)(cached + i);
    } else if (owns && place) {
        pages(plane).fetch(row.position, place);
    }

    auto await_tile = [&](uint16_t *tile, int count) {
        copy_wait<Form::LATENT ? 0 : 1>();
        if (Form::QUANTISED && warp < WARPS)
            cache_head<Form>::template expand<LOADERS, POSITIONS>(
                cache.bits, tile, first, count, skipped, SPARSE ? &seen : nullptr);
    };
    for (; first < end; split++) {
        float sums[EACH][4] = {}, maximum = NO_SCORE, total = 0;
        // A sink is one more score in the first split, and its value is zero.
        if (job.sinks && split == 0 && warp < head_count)
            maximum = job.sinks[first_head + warp] * LOG2_E, total = 1;
        for (int last = min(first + split_length, end); first < last; first += POSITIONS) {
            int count = tile_count(first), next = first + POSITIONS;
            await_tile(keys, count);
            __syncthreads();
            if (Form::LATENT)
                load_tile(0, values, next, -1);
            if (warp < WARPS)
                score(space, keys, count);
            __syncthreads();
            if (!Form::LATENT)
                load_tile(0, keys, next, -1);
            if (warp < WARPS)
                online_softmax(space, count, splits.low - first, splits.high - first, job.scale,
                               maximum, total);
            if (warp < WARPS && lane == 0)
                inverses[warp] = __fdividef(1, total);
            if (Form::LATENT)
                swap_tiles(keys, values);
            else
                await_tile(values, count);
            __syncthreads();
            if (warp < WARPS)
                add_values(space, values, count, sums);
            if (!Form::LATENT && next < end)
                __syncthreads();
            if (!Form::LATENT)
                load_tile(1, values, next, -1);
            skipped = -1;
        }
        size_t result =
            ((size_t)blockIdx.z * job.splits.capacity + split) * job.splits.heads + first_head;
        if (warp < head_count && lane == 0)
            job.splits.log_sums[result + warp] = maximum + __log2f(total);
        if constexpr (Form::QUANTISED)
            rotate_back(sums);
        int value_size = Form::LATENT ? cache.value_size : size;
        if (warp < WARPS)
            store_means<Form>(job.splits.means + result * value_size, head_count, value_size, sums,
                              inverses);
    }
}

constexpr int RUN_LIMIT = DIVIDE_UP(SPLIT_LIMIT, MERGE_RUN), STORE_WARPS = 8;

// A warp for each run of splits.
__global__ void __launch_bounds__(32 * RUN_LIMIT, 2)
    merge_kernel(PARAMETER merge_job job, PARAMETER pdl_link link) {
    auto *runs = (merged_splits<8> *)shared_memory(); // [warps][32], but for the first
    link.start();
    int row = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int count = row_splits(job.cache, job.splits, job.cache.batch[row]).count;
    int width = job.splits.heads * job.cache.value_size, column = 8 * (blockIdx.y * 32 + lane);
    const split_columns<8> columns(job, row, column);
    link.wait();
    merged_splits<8> merged = {};
    if (column < width && warp * MERGE_RUN < count)
        merged = columns.merge_run(job, warp * MERGE_RUN, count);
    if (warp)
        runs[threadIdx.x - 32] = merged;
    __syncthreads();
    if (warp || column >= width)
        return;
#pragma unroll 2
    for (int run = 1; run * MERGE_RUN < count; run++)
        merged.merge(runs[32 * (run - 1) + lane]);
    float means[8];
    merged.finish(means);
#pragma unroll
    for (int i = 0; i < 8; i += 2)
        store_attention_pair(job.output, row, column + i, width, means[i], means[i + 1]);
}

template <class Form>
__global__ void store_kernel(PARAMETER store_job job, PARAMETER pdl_link link) {
    link.start();
    const heads &heads = job.heads[blockIdx.y];
    int index = blockIdx.x * STORE_WARPS + threadIdx.x / 32;
    int row = index / heads.count, head = index % heads.count;
    if (row >= job.rows)
        return;
    const struct row place = job.cache.batch[row];
    const int first_page = first_page_of(job.cache, row);
    const cache_head<Form> pages(job.cache, first_page, blockIdx.y, head);
    uint16_t *query = job.queries ? job.queries + (size_t)index * job.query_size : nullptr;
    if constexpr (Form::PLAIN) {
        head_fragment<Form::PADDED / 64> fragment;
        fragment.prepare(heads, place.index);
        uint16_t *out = query ? query : pages.plain.at(place.position);
        link.wait();
        fragment.load(heads, head_address(heads, row, head));
        fragment.transform(heads, out, nullptr);
    } else {
        link.wait();
        const head_octets<Form> octets(heads, job.cache.value_size, row, place.index, head);
        if (query)
            octets.write(query, job.query_size);
        else
            octets.store(pages, place.position, nullptr);
    }
}

} // namespace

int cuda_attend_tile_shift(const gpu *gpu, const cache_view *cache) {
    return with_cache_form(
        *cache, [&](auto form) { return __builtin_ctz(tile_positions(form.VALUES, gpu->bf16)); });
}

void cuda_launch_attend(launcher *launcher, const attend_job *job) {
    int blocks = DIVIDE_UP(job->query.count / job->cache.heads, HEADS_PER_BLOCK);
    dim3 grid(1, job->cache.heads * blocks, job->rows);
    // With many rows a block takes several splits, and loads one while it works on another.
    int fitting = 2 * launcher->gpu->sm_count / (int)(grid.y * grid.z);
    grid.x = MIN(MAX(fitting, 2), job->splits.capacity);
    with_cache_form(job->cache, [&](auto form) {
        uint8_t *end = launcher->gpu->bf16 ? workspace<decltype(form), true>(nullptr).end
                                           : workspace<decltype(form), false>(nullptr).end;
        int bytes = (int)(uintptr_t)end;
        using Form = decltype(form);
        launch(launcher,
               job->blocks ? attend_kernel<Form, !Form::LATENT> : attend_kernel<Form, false>, grid,
               THREADS, bytes, *job);
    });
}

void cuda_launch_merge(launcher *launcher, const merge_job *job) {
    dim3 grid(job->rows, DIVIDE_UP(job->splits.heads * job->cache.value_size, 8 * 32));
    int threads = 32 * DIVIDE_UP(job->splits.capacity, MERGE_RUN);
    launch(launcher, merge_kernel, grid, threads, (threads - 32) * (int)sizeof(merged_splits<8>),
           *job);
}

void cuda_launch_store(launcher *launcher, const store_job *job) {
    dim3 grid(DIVIDE_UP(job->rows * job->heads[0].count, STORE_WARPS), job->planes);
    with_cache_form(job->cache, [&](auto form) {
        launch(launcher, store_kernel<decltype(form)>, grid, 32 * STORE_WARPS, 0, *job);
    });
}

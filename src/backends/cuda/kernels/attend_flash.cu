// Flash attention over the paged KV cache, on mma. A latent cache's keys are its values too, so
// there the two tiles take turns.
#include "backends/cuda/kernels/cache_head.cuh"
#include "backends/cuda/kernels/flash.cuh"

namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// Queries stay in registers, and shared memory holds a tile of keys and a tile of values: 97 KiB at
// most, or 62 KiB on Turing.
SHARED_CODE constexpr int tile_keys(int padded, bool large_shared) {
    return MIN((large_shared ? 16384 : 8192) / padded, 64);
}

template <class Form> struct shape {
    // The largest heads do not fit one warp's registers, so two warps each take half of the
    // columns, and trade their partial scores through shared memory.
    static constexpr int HALVES = Form::PADDED > 256 ? 2 : 1;
    static constexpr int KEY_COLUMNS = Form::PADDED / HALVES, COLUMNS = Form::VALUES / HALVES;
    static constexpr int QUERIES = 16 * WARPS / HALVES, STRIDE = Form::STRIDE;
    static constexpr int KEYS = tile_keys(Form::VALUES, HAS_BF16);
    static constexpr int KEY_BYTES = 2 * STRIDE * 2 + (HALVES - 1) * WARPS * 16 * 4;
};

template <class Form, int STEPS, int TILES>
DEVICE void score(const uint32_t (&queries)[STEPS][4], const uint16_t *keys,
                  float (&scores)[TILES][4]) {
    constexpr int STRIDE = shape<Form>::STRIDE;
    int lane = threadIdx.x % 32;
    keys += (lane % 8 + lane / 16 * 8) * STRIDE + (lane & 8);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int n = 0; n < TILES; n += 2) {
            uint32_t b[4];
            load_matrices(b, keys + 8 * n * STRIDE + 16 * step);
            mma_f16(scores[n], queries[step], b[0], b[1]);
            mma_f16(scores[n + 1], queries[step], b[2], b[3]);
        }
    }
}

template <class Form, int TILES, int SUMS>
DEVICE void add_values(const uint16_t *values, const float (&weights)[TILES][4],
                       float (&sums)[SUMS][4]) {
    constexpr int STRIDE = shape<Form>::STRIDE;
    int lane = threadIdx.x % 32;
    values += lane % 16 * STRIDE + lane / 16 * 8;
#pragma unroll
    for (int k = 0; k < TILES; k += 2) {
        uint32_t a[4], b[4];
        pack_weights(weights, k, a);
#pragma unroll
        for (int n = 0; n < SUMS; n += 2) {
            load_transposed(b, values + 8 * k * STRIDE + 8 * n);
            mma_f16(sums[n], a, b[0], b[1]);
            mma_f16(sums[n + 1], a, b[2], b[3]);
        }
    }
}

// Undoes the rotation of a quantised cache. A block is four tiles of sums.
template <int SUMS> DEVICE void rotate_back(float (&sums)[SUMS][4]) {
#pragma unroll
    for (int n = 0; n < SUMS; n += 4) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            butterfly(sums[n][i], sums[n + 1][i]);
            butterfly(sums[n + 2][i], sums[n + 3][i]);
            butterfly(sums[n][i], sums[n + 2][i]);
            butterfly(sums[n + 1][i], sums[n + 3][i]);
        }
    }
#pragma unroll
    for (int n = 0; n < SUMS; n++) {
        butterfly(sums[n][0], sums[n][1]);
        butterfly(sums[n][2], sums[n][3]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            butterfly_across_lanes(sums[n][i], 1);
            butterfly_across_lanes(sums[n][i], 2);
            sums[n][i] *= HADAMARD_FACTOR;
        }
    }
}

template <class Form>
__global__ void __launch_bounds__(THREADS, Form::PADDED == 64 ? 2 : 1)
    flash_kernel(PARAMETER flash_job job, PARAMETER pdl_link link) {
    using S = shape<Form>;
    link.start_and_wait();
    const cache_view &cache = job.cache;
    const query_block<S::QUERIES> block(job);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (!block.has(0))
        return;

    uint16_t *keys = (uint16_t *)shared_memory(), *values = keys + S::KEYS * S::STRIDE;
    float4 *traded = (float4 *)(values + S::KEYS * S::STRIDE); // [KEYS / 8][THREADS]
    const int first_page = first_page_of(cache, block.row_of(0));
    const int2 visible = block.visible(cache);
    const int low = visible.x, high = visible.y;
    auto load_tile = [&](int plane, int first, uint16_t *tile) {
        if (first <= high)
            cache_head<Form>(cache, first_page, plane, block.kv_head)
                .template load<THREADS, S::KEYS>(tile, first, S::KEYS, low, high, -1);
        copy_commit();
    };
    auto await_tile = [&](int first, uint16_t *tile) {
        copy_wait<0>();
        if (Form::QUANTISED)
            cache_head<Form>::template expand<THREADS, S::KEYS>(cache.bits, tile, first, S::KEYS,
                                                                -1);
    };

    int own = warp / S::HALVES * 16, first_column = warp % S::HALVES * S::COLUMNS;
    int first_key_column = warp % S::HALVES * S::KEY_COLUMNS;
    load_tile(0, low / S::KEYS * S::KEYS, keys);
    query_pair pair(cache, block, own);
    uint32_t queries[S::KEY_COLUMNS / 16][4];
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const uint16_t *from = block.elements(job, own + lane / 4 + 8 * q);
#pragma unroll
        for (int i = 0; i < S::KEY_COLUMNS / 8; i++) {
            int column = first_key_column + 8 * i + lane % 4 * 2;
            queries[i / 2][i % 2 * 2 + q] =
                column < job.query_size ? *(const uint32_t *)(from + column) : 0;
        }
    }
    float sums[S::COLUMNS / 8][4] = {};
    for (int first = low / S::KEYS * S::KEYS; first <= high; first += S::KEYS) {
        float scores[S::KEYS / 8][4] = {};
        await_tile(first, keys);
        __syncthreads();
        load_tile(Form::LATENT ? 0 : 1, Form::LATENT ? first + S::KEYS : first, values);
        score<Form>(queries, keys + first_key_column, scores);
#pragma unroll
        for (int n = 0; n < (S::HALVES - 1) * S::KEYS / 8; n++)
            traded[n * THREADS + threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2],
                                                 scores[n][3]};
        if (Form::LATENT)
            swap_tiles(keys, values);
        else
            await_tile(first, values);
        __syncthreads();
        if (!Form::LATENT)
            load_tile(0, first + S::KEYS, keys);
#pragma unroll
        for (int n = 0; n < (S::HALVES - 1) * S::KEYS / 8; n++) {
            float4 other = traded[n * THREADS + (threadIdx.x ^ 32)];
            scores[n][0] += other.x, scores[n][1] += other.y;
            scores[n][2] += other.z, scores[n][3] += other.w;
        }
        online_softmax(pair, first, job.scale, scores, sums);
        add_values<Form>(values + first_column, scores, sums);
    }

    if constexpr (Form::QUANTISED)
        rotate_back(sums);
    write_attention(job, block, own, first_column, pair, sums);
}

} // namespace

void cuda_launch_flash(launcher *launcher, const flash_job *job) {
    const cache_view &cache = job->cache;
    if (launcher->gpu->warpgroups && !cache.bits && !cache.latent && cache.size > 64)
        return launch_wide_attention(launcher, *job);
    with_cache_form(cache, [&](auto form) {
        using S = shape<decltype(form)>;
        int bytes = tile_keys(form.VALUES, launcher->gpu->bf16) * S::KEY_BYTES;
        launch(launcher, flash_kernel<decltype(form)>, flash_grid(*job, S::QUERIES), THREADS, bytes,
               *job);
    });
}

// Flash attention on Hopper, warp-specialised and on wgmma. Four producer warps each keep one tile
// of keys or values in flight, and two consumer warpgroups each take 64 queries.
#include "backends/cuda/kernels/flash.cuh"
#include "backends/cuda/kernels/warpgroups.cuh"

namespace {

constexpr int SLOTS = 4, CONSUMERS = 256, THREADS = 32 * SLOTS + CONSUMERS;

// A tile is 64 keys, values or queries, in swizzled slabs of 64 columns.
constexpr int KEYS = 64, SLAB_BYTES = KEYS * 128;

// The largest heads do not fit one warpgroup's registers, so the two take the same queries and half
// of the columns each, and trade their partial scores. The two slots of keys, or of values, are
// then the halves of one tile; otherwise they take turns.
template <int PADDED> struct shape {
    static constexpr bool HALVED = PADDED > 256;
    static constexpr int COLUMNS = HALVED ? PADDED / 2 : PADDED, QUERIES = HALVED ? 64 : 128;
    static constexpr int TILE_BYTES = COLUMNS / 64 * SLAB_BYTES;
    static constexpr int BYTES = (SLOTS + 2) * TILE_BYTES + (HALVED ? 2 * 64 * KEYS * 4 : 0);
};

#if HAS_WARPGROUPS

struct slot_barriers {
    uint64_t full[SLOTS], empty[SLOTS];
};

// Where 16 bytes of a row go in a tile.
DEVICE int piece_offset(unsigned row, unsigned piece) {
    return piece / 8 * SLAB_BYTES + row * 128 + (piece % 8 ^ row % 8) * 16;
}

// Positions outside `visible` may hold NaN, so they are filled with zeros.
template <class S>
DEVICE void produce(const cache_view &cache, const query_block<S::QUERIES> &block, int2 visible,
                    slot_barriers &barriers, int slot) {
    constexpr int PIECES = S::COLUMNS / 8, STEP = 32 / PIECES;
    const head_pages head(cache, first_page_of(cache, block.row_of(0)), slot / 2, block.kv_head);
    int piece = threadIdx.x % PIECES, own = threadIdx.x % 32 / PIECES;
    int column = (S::HALVED ? slot % 2 * S::COLUMNS : 0) + 8 * piece;
    bool inside = column < cache.size;
    uint8_t *tile = shared_memory() + slot * S::TILE_BYTES;
    int first = (visible.x / KEYS + (S::HALVED ? 0 : slot % 2)) * KEYS;
    for (int parity = 1; first <= visible.y; first += S::HALVED ? KEYS : 2 * KEYS, parity ^= 1) {
        const uint16_t *runs[KEYS / CACHE_PAGE];
#pragma unroll
        for (int r = 0; r < KEYS / CACHE_PAGE; r++)
            runs[r] =
                head.at(min(max(first + r * CACHE_PAGE, visible.x), visible.y) & -CACHE_PAGE) +
                own * cache.size + (inside ? column : 0);
        int from = inside ? visible.x - first - own : KEYS, to = visible.y - first - own;
        barrier_wait(barriers.empty + slot, parity);
#pragma unroll
        for (int i = 0; i < KEYS; i += STEP) {
            copy_async(tile + i / 8 * 1024 + piece_offset(i % 8 + own, piece), runs[i / CACHE_PAGE],
                       i >= from && i <= to);
            runs[i / CACHE_PAGE] += STEP * cache.size;
        }
        publish_copies();
        barrier_arrive(barriers.full + slot);
    }
}

// Two lanes copy each of the warp's queries.
template <class S>
DEVICE void load_queries(const flash_job &job, const query_block<S::QUERIES> &block, int own,
                         int first_column, uint8_t *tile) {
    int lane = threadIdx.x % 32, query = own + lane / 2;
    const uint16_t *from = block.elements(job, query);
#pragma unroll
    for (int i = 0; i < S::COLUMNS / 8; i += 2) {
        int column = first_column + 8 * (i + lane % 2);
        bool inside = column < job.query_size;
        copy_async(tile + piece_offset(query % 64, i + lane % 2), from + (inside ? column : 0),
                   inside);
    }
}

template <class S>
DEVICE void score(const uint8_t *queries, const uint8_t *keys, float (&scores)[32]) {
    uint64_t a = swizzled_rows(queries), b = swizzled_rows(keys);
    pin(scores);
    warpgroup_fence();
#pragma unroll
    for (int step = 0; step < S::COLUMNS / 16; step++) {
        int offset = (step / 4 * SLAB_BYTES + step % 4 * 32) >> 4;
        wgmma_f16(scores, a + offset, b + offset);
    }
    warpgroup_commit();
    warpgroup_wait<0>();
    pin(scores);
}

DEVICE void trade_scores(float4 *traded, float (&scores)[KEYS / 8][4]) {
    int own = threadIdx.x - 32 * SLOTS;
    sync_threads<CONSUMERS>(3);
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++)
        traded[n * CONSUMERS + own] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    sync_threads<CONSUMERS>(3);
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
        float4 other = traded[n * CONSUMERS + (own ^ 128)];
        scores[n][0] += other.x, scores[n][1] += other.y;
        scores[n][2] += other.z, scores[n][3] += other.w;
    }
}

template <int PARTS>
DEVICE void add_values(const uint8_t *values, uint32_t (&weights)[KEYS / 16][4],
                       float (&sums)[PARTS][64]) {
    uint64_t b = swizzled_columns(values, SLAB_BYTES);
    pin(weights);
    pin((float(&)[PARTS * 64]) sums);
    warpgroup_fence();
#pragma unroll
    for (int i = 0; i < KEYS / 16 * PARTS; i++)
        wgmma_f16(sums[i % PARTS], weights[i / PARTS],
                  b + ((i % PARTS * 2 * SLAB_BYTES + i / PARTS * 16 * 128) >> 4));
    warpgroup_commit();
    warpgroup_wait<0>();
    pin((float(&)[PARTS * 64]) sums);
}

template <class S>
DEVICE void consume(const flash_job &job, const query_block<S::QUERIES> &block, int2 visible,
                    slot_barriers &barriers, int warp) {
    int own = 16 * (S::HALVED ? warp % 4 : warp),
        first_column = S::HALVED ? warp / 4 * S::COLUMNS : 0;
    uint8_t *tiles = shared_memory(), *queries = tiles + (SLOTS + warp / 4) * S::TILE_BYTES;
    load_queries<S>(job, block, own, first_column, queries);
    query_pair pair(job.cache, block, own);
    publish_copies();
    sync_threads<128>(1 + warp / 4);
    float sums[S::COLUMNS / 8][4] = {};
#pragma unroll 1
    for (int first = visible.x / KEYS * KEYS, turn = 0; first <= visible.y; first += KEYS, turn++) {
        int slot = S::HALVED ? warp / 4 : turn & 1, parity = (S::HALVED ? turn : turn >> 1) & 1;
        float scores[KEYS / 8][4] = {};
        barrier_wait(barriers.full + slot, parity);
        score<S>(queries, tiles + slot * S::TILE_BYTES, (float(&)[32])scores);
        barrier_arrive(barriers.empty + slot);
        if constexpr (S::HALVED)
            trade_scores((float4 *)(tiles + (SLOTS + 2) * S::TILE_BYTES), scores);
        online_softmax(pair, first, job.scale, scores, sums);
        uint32_t weights[KEYS / 16][4];
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            pack_weights(scores, 2 * k, weights[k]);
        barrier_wait(barriers.full + 2 + slot, parity);
        add_values(tiles + (2 + slot) * S::TILE_BYTES, weights,
                   (float(&)[S::COLUMNS / 128][64]) sums);
        barrier_arrive(barriers.empty + 2 + slot);
    }
    write_attention(job, block, own, first_column, pair, sums);
}

#endif

template <int PADDED>
__global__ void __launch_bounds__(THREADS, 1)
    wide_attention_kernel(PARAMETER flash_job job, PARAMETER pdl_link link) {
#if HAS_WARPGROUPS
    using S = shape<PADDED>;
    __shared__ slot_barriers barriers;
    link.start();
    const query_block<S::QUERIES> block(job);
    if (threadIdx.x < SLOTS) {
        barrier_init(barriers.full + threadIdx.x, 32);
        barrier_init(barriers.empty + threadIdx.x, S::HALVED ? CONSUMERS / 2 : CONSUMERS);
    }
    int2 visible = block.visible(job.cache);
    visible = make_int2(uniform(visible.x), uniform(visible.y));
    int warp = uniform(threadIdx.x / 32);
    __syncthreads();
    link.wait();
    if (!block.has(0))
        return;
    if (warp < SLOTS) {
        warpgroup_shrink_registers<56>();
        produce<S>(job.cache, block, visible, barriers, warp);
    } else {
        warpgroup_grow_registers<224>();
        consume<S>(job, block, visible, barriers, warp - SLOTS);
    }
#endif
}

} // namespace

void launch_wide_attention(launcher *launcher, const flash_job &job) {
    with_padded_head_size(job.cache.size, [&](auto padded) {
        constexpr int PADDED = MAX(decltype(padded)()(), 128);
        launch(launcher, wide_attention_kernel<PADDED>, flash_grid(job, shape<PADDED>::QUERIES),
               THREADS, shape<PADDED>::BYTES, job);
    });
}

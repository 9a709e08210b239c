// What the attention kernels share: the norm and RoPE of a head, reading the paged KV cache, and
// merging the splits of split-KV attention.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_ATTENTION_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_ATTENTION_CUH

#include "backends/cuda/kernels/common.cuh"

// Stands for minus infinity. It is finite so that the difference of two maxima is never NaN.
constexpr float NO_SCORE = -1e30f;
// Scores are kept as powers of two.
constexpr float LOG2_E = 1.44269504f;

DEVICE const float *head_address(const heads &heads, int row, int head) {
    return heads.in + ((size_t)row * heads.count + head) * heads.size;
}

// One lane's part of a head that a warp transforms: up to PAIRS pairs of elements, half a head
// apart, as RoPE pairs them.
template <int PAIRS> struct head_fragment {
    float2 weights[PAIRS], cos_sin[PAIRS], x[PAIRS];

    // Loads the norm's weights and the rotations. May run before the PDL wait.
    __device__ __forceinline__ void prepare(const heads &heads, int batch_row) {
        int half = heads.size / 2;
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            int i = 32 * p + threadIdx.x % 32;
            weights[p] = make_float2(1, 1);
            cos_sin[p] = make_float2(1, 0);
            if (i < half && heads.weight)
                weights[p] = make_float2(heads.weight[i], heads.weight[half + i]);
            if (i < heads.pairs)
                cos_sin[p] = ((const float2 *)heads.rotations)[(size_t)batch_row * heads.pairs + i];
        }
    }

    __device__ __forceinline__ void load(const heads &heads, const float *head) {
        int half = heads.size / 2;
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            int i = 32 * p + threadIdx.x % 32;
            x[p] = head && i < half ? make_float2(head[i], head[half + i]) : make_float2(0, 0);
        }
    }

    // Applies the norm and RoPE, and writes float16 to `out` and `copy`; either may be NULL.
    __device__ __forceinline__ void transform(const heads &heads, uint16_t *out,
                                              uint16_t *copy) const {
        int half = heads.size / 2;
        float inverse = 1;
        if (heads.normalise) {
            float squares = 0;
#pragma unroll
            for (int p = 0; p < PAIRS; p++)
                squares += fmaf(x[p].x, x[p].x, x[p].y * x[p].y);
            inverse = rsqrtf(__fdividef(warp_sum(squares), (float)heads.size) + heads.epsilon);
        }
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            int i = 32 * p + threadIdx.x % 32;
            float a = x[p].x * inverse * weights[p].x, b = x[p].y * inverse * weights[p].y;
            uint32_t pair = pack_f16(fmaf(a, cos_sin[p].x, -b * cos_sin[p].y),
                                     fmaf(b, cos_sin[p].x, a * cos_sin[p].y));
            if (i < half && out)
                out[i] = (uint16_t)pair, out[half + i] = (uint16_t)(pair >> 16);
            if (i < half && copy)
                copy[i] = (uint16_t)pair, copy[half + i] = (uint16_t)(pair >> 16);
        }
    }
};

// Calls `use` with the head size rounded up to 64, 128, 256 or 512, as a compile-time constant.
template <class Use> static auto with_padded_head_size(int size, Use use) {
    return size <= 64    ? use(constant<64>())
           : size <= 128 ? use(constant<128>())
           : size <= 256 ? use(constant<256>())
                         : use(constant<HEAD_SIZE_LIMIT>());
}

DEVICE int first_visible(const cache_view &cache, int position) {
    return cache.window ? max(position - cache.window + 1, 0) : 0;
}

DEVICE int last_seen(const cache_view &cache, const row &row) {
    return min(row.last_visible, row.position + cache.ahead);
}

// Where a row's pages start in the page table. It is read from the batch: a copy of the row would
// hold a register for every pool.
DEVICE int first_page_of(const cache_view &cache, int row) {
    return cache.batch[row].pages[cache.pool];
}

// One head's keys (plane 0) or values (plane 1) in one sequence's pages.
struct head_pages {
    uint8_t *const *pages;
    size_t offset;
    int size;

    __device__ __forceinline__ head_pages(const cache_view &cache, int first_page, int plane,
                                          int head)
        : pages(cache.pages + first_page),
          offset(cache.offset + (size_t)(plane * cache.heads + head) * CACHE_PAGE * cache.size * 2),
          size(cache.size) {
    }

    __device__ __forceinline__ uint16_t *at(int position) const {
        return (uint16_t *)(pages[position / CACHE_PAGE] + offset) + position % CACHE_PAGE * size;
    }

    // Starts copying `count` positions from `first` on into a tile of LIMIT rows of PADDED + 8
    // elements. `count` is a multiple of 16, and `first` of LIMIT. Positions outside `low` to
    // `high` may hold NaN, so they are filled with zeros. Position `skipped` is left untouched.
    template <int PADDED, int THREADS, int LIMIT>
    __device__ __forceinline__ void load(uint16_t *tile, int first, int count, int low, int high,
                                         int skipped) const {
        constexpr int PIECES = PADDED / 8, STEP = THREADS / PIECES,
                      RUN = MIN(LIMIT, (int)CACHE_PAGE);
        unsigned thread = opaque_thread_index();
        int column = thread % PIECES * 8, own = thread / PIECES;
        bool inside = column < size;
        const uint16_t *runs[LIMIT / RUN];
#pragma unroll
        for (int r = 0; r < LIMIT / RUN; r++)
            runs[r] = at(min(max(first + r * RUN, low), high) & -RUN) + own * size +
                      (inside ? column : 0);
        tile += own * (PADDED + 8) + column;
        int from = inside ? low - first - own : LIMIT, to = high - first - own;
        int omitted = inside ? skipped - first - own : -1;
#pragma unroll
        for (int i = 0; i < LIMIT; i += STEP)
            if (i < count - own && i != omitted)
                copy_async(tile + i * (PADDED + 8), runs[i / RUN] + i % RUN * size,
                           i >= from && i <= to);
    }
};

// How a row's context is split. It depends on the row alone, never on its batch.
struct row_splits {
    int low, high, first_tile, tiles, tiles_each, count;

    __device__ __forceinline__ row_splits(const cache_view &cache, const splits &splits,
                                          const row &row) {
        low = first_visible(cache, row.position);
        high = last_seen(cache, row);
        if (splits.budget)
            high = min(high, splits.budget - 1 + ((high + 1) & ((1 << splits.block_shift) - 1)));
        first_tile = low >> splits.tile_shift;
        tiles = (high >> splits.tile_shift) - first_tile + 1;
        tiles_each = DIVIDE_UP(tiles, splits.limit);
        count = DIVIDE_UP(tiles, tiles_each);
    }
};

// Every kernel merges splits in runs of this many, and then the runs in order, so all give the same
// bits. It is 9 because an unaligned sliding window of 8 tiles touches 9.
constexpr int MERGE_RUN = 9;

// The online softmax state of some columns of a row, over the splits merged so far.
template <int COLUMNS> struct merged_splits {
    float maximum, total, sums[COLUMNS];

    __device__ __forceinline__ void merge(const merged_splits &next) {
        float rescale = fast_exp2(fminf(maximum - next.maximum, 0)),
              weight = fast_exp2(fminf(next.maximum - maximum, 0));
#pragma unroll
        for (int k = 0; k < COLUMNS; k++)
            sums[k] = fmaf(sums[k], rescale, weight * next.sums[k]);
        total = fmaf(total, rescale, weight * next.total);
        maximum = fmaxf(maximum, next.maximum);
    }

    __device__ __forceinline__ void finish(float (&means)[COLUMNS]) const {
        float inverse = __fdividef(1, total);
#pragma unroll
        for (int k = 0; k < COLUMNS; k++)
            means[k] = sums[k] * inverse;
    }
};

// Where some columns of a row are in its splits. It may be worked out before the PDL wait.
template <int COLUMNS> struct split_columns {
    struct alignas(2 * COLUMNS) halves {
        uint32_t pairs[COLUMNS / 2];
    };
    const uint16_t *means;
    const float *log_sums;

    __device__ __forceinline__ split_columns(const merge_job &job, int row, int column) {
        const splits &splits = job.splits;
        int head = (int)__fdividef((float)(column + COLUMNS / 2), (float)job.cache.value_size);
        size_t first = (size_t)row * splits.capacity * splits.heads;
        means = splits.means + first * job.cache.value_size + column;
        log_sums = splits.log_sums + first + head;
    }

    // Merges the run that starts at split `first`, of `count` splits in all.
    __device__ __forceinline__ merged_splits<COLUMNS> merge_run(const merge_job &job, int first,
                                                                int count) const {
        int heads = job.splits.heads, width = heads * job.cache.value_size;
        halves parts[MERGE_RUN];
        float logs[MERGE_RUN];
#pragma unroll
        for (int i = 0; i < MERGE_RUN; i++)
            logs[i] = NO_SCORE;
#pragma unroll
        for (int i = 0; i < MERGE_RUN; i++) {
            if (i && first + i == count)
                break;
            parts[i] = *(const halves *)(means + (first + i) * width);
            logs[i] = log_sums[(first + i) * heads];
        }
        merged_splits<COLUMNS> run = {NO_SCORE};
#pragma unroll
        for (float log : logs)
            run.maximum = fmaxf(run.maximum, log);
#pragma unroll
        for (int i = 0; i < MERGE_RUN; i++) {
            if (i && first + i == count)
                break;
            float weight = fast_exp2(logs[i] - run.maximum);
#pragma unroll
            for (int k = 0; k < COLUMNS; k++) {
                float2 two = unpack_f16(parts[i].pairs[k / 2]);
                run.sums[k] = fmaf(weight, k % 2 ? two.y : two.x, run.sums[k]);
            }
            run.total += weight;
        }
        return run;
    }
};

DEVICE void store_attention_pair(const attention_output &output, int row, int column, int width,
                                 float first, float second) {
    if (output.out)
        *(float2 *)(output.out + (size_t)row * width + column) = make_float2(first, second);
    if (output.operand)
        store_operand_pair(output.operand, row, column, width, output.tiled, first, second);
}

#endif

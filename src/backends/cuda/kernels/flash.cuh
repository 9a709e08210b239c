// What the two kernels of flash attention share. A query is one head of one row. With GQA several
// query heads share a KV head, so a block takes adjacent queries of one KV head, 16 to a warp.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_FLASH_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_FLASH_CUH

#include "backends/cuda/kernels/attention.cuh"

// For a plain cache with heads of more than 64, on a GPU with wgmma.
void launch_wide_attention(launcher *launcher, const flash_job &job);

static dim3 flash_grid(const flash_job &job, int block_queries) {
    return dim3(job.heads * SPAN_ROWS / block_queries, job.span_count);
}

template <int QUERIES> struct query_block {
    int group, kv_head, first_row, first, last; // the last two count the queries of the span

    __device__ __forceinline__ explicit query_block(const flash_job &job)
        : group(job.heads / job.cache.heads), kv_head(blockIdx.x % job.cache.heads),
          first(blockIdx.x / job.cache.heads * QUERIES) {
        // Later rows see more keys, so they go first.
        const row_span span = job.spans[job.span_count - 1 - blockIdx.y];
        first_row = span.first, last = span.count * group - 1;
    }

    __device__ __forceinline__ bool has(int query) const {
        return first + query <= last;
    }

    __device__ __forceinline__ int row_of(int query) const {
        return first_row + min(first + query, last) / group;
    }

    __device__ __forceinline__ int head_of(int query) const {
        return kv_head * group + (first + query) % group;
    }

    __device__ __forceinline__ const uint16_t *elements(const flash_job &job, int query) const {
        return job.queries + ((size_t)row_of(query) * job.heads + head_of(query)) * job.query_size;
    }

    // The first and the last position that any of the queries sees.
    __device__ __forceinline__ int2 visible(const cache_view &cache) const {
        int high = 0;
        for (int row = row_of(0) + threadIdx.x % 32; row <= row_of(QUERIES - 1); row += 32)
            high = max(high, last_seen(cache, cache.batch[row]));
#pragma unroll
        for (int distance = 16; distance; distance /= 2)
            high = max(high, __shfl_xor_sync(ALL_LANES, high, distance));
        return make_int2(first_visible(cache, cache.batch[row_of(0)].position), high);
    }
};

// The visible positions and the online softmax state of a lane's two queries, which are 8 apart.
struct query_pair {
    int low[2], high[2];
    float maximum[2], total[2];

    // `own` is the first of the warp's queries.
    template <class Block>
    __device__ __forceinline__ query_pair(const cache_view &cache, const Block &block, int own)
        : maximum{NO_SCORE, NO_SCORE}, total() {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const row &row = cache.batch[block.row_of(own + threadIdx.x % 32 / 4 + 8 * q)];
            low[q] = first_visible(cache, row.position), high[q] = last_seen(cache, row);
        }
    }
};

// Masks the scores of the keys from `first` on, turns them into weights, and rescales the sums to
// the new maximum.
template <int TILES, int SUMS>
DEVICE void online_softmax(query_pair &pair, int first, float scale, float (&scores)[TILES][4],
                           float (&sums)[SUMS][4]) {
#pragma unroll
    for (int q = 0; q < 2; q++) {
        if (first < pair.low[q] || first + 8 * TILES > pair.high[q] + 1) {
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                int position = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (position < pair.low[q] || position > pair.high[q])
                    scores[i / 2][2 * q + i % 2] = -INFINITY;
            }
        }
        float maximum = -INFINITY, total = 0;
#pragma unroll
        for (int n = 0; n < TILES; n++)
            maximum = fmaxf(maximum, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
        maximum = fmaxf(warp_max<4>(maximum) * scale, pair.maximum[q]);
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            float &value = scores[i / 2][2 * q + i % 2];
            total += value = fast_exp2(fmaf(value, scale, -maximum));
        }
        float rescale = fast_exp2(pair.maximum[q] - maximum);
        pair.maximum[q] = maximum;
        pair.total[q] = fmaf(pair.total[q], rescale, total);
        if (__any_sync(ALL_LANES, rescale != 1)) {
#pragma unroll
            for (int n = 0; n < SUMS; n++)
                sums[n][2 * q] *= rescale, sums[n][2 * q + 1] *= rescale;
        }
    }
}

// The weights of 16 keys, from tile `first` of the scores on, as an operand.
template <int TILES>
DEVICE void pack_weights(const float (&weights)[TILES][4], int first, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = pack_f16(weights[first + i / 2][i % 2 * 2], weights[first + i / 2][i % 2 * 2 + 1]);
}

// Divides a warp's sums by their totals, and writes them from `first_column` of each head on.
template <class Block, int SUMS>
DEVICE void write_attention(const flash_job &job, const Block &block, int own, int first_column,
                            const query_pair &pair, const float (&sums)[SUMS][4]) {
    const attention_output &output = job.output;
    int lane = threadIdx.x % 32, size = job.cache.value_size, width = job.heads * size;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        int query = own + lane / 4 + 8 * q, row = block.row_of(query);
        int first = block.head_of(query) * size + first_column + lane % 4 * 2;
        float total = pair.total[q] + __shfl_xor_sync(ALL_LANES, pair.total[q], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        // A sink is one more score, and its value is zero.
        if (job.sinks)
            total += fast_exp2(job.sinks[block.head_of(query)] * LOG2_E - pair.maximum[q]);
        float inverse = 1 / total;
        int columns = block.has(query) ? size - first_column : 0;
        if (HAS_WARPGROUPS && output.tiled && !output.out && size % TILE_COLUMNS == 0) {
            // A lane's pairs 16 columns apart are a whole piece of a tiled operand.
#pragma unroll
            for (int i = 0; i < SUMS / 4; i++) {
                int n = i / 2 * 8 + i % 2;
                auto word = [&](int k) {
                    return pack_bf16(sums[n + k][2 * q] * inverse,
                                     sums[n + k][2 * q + 1] * inverse);
                };
                if (8 * n < columns)
                    *(uint4 *)(output.operand + operand_index(row, first + 8 * n, width, true)) =
                        make_uint4(word(0), word(2), word(4), word(6));
            }
            continue;
        }
#pragma unroll
        for (int n = 0; n < SUMS; n++)
            if (8 * n < columns)
                store_attention_pair(output, row, first + 8 * n, width, sums[n][2 * q] * inverse,
                                     sums[n][2 * q + 1] * inverse);
    }
}

#endif

// The product for a few rows, and for float weights on GPUs without wgmma: a GEMM on mma with a
// cp.async pipeline. A block takes 8 or 32 rows, and each of its warps two strips. It sums in the
// same order as the GEMV, with or without split-K.
#include "backends/cuda/kernels/product.cuh"

namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS, FINISH_THREADS = 256;
constexpr int ROW_BYTES = 2 * TILE_COLUMNS + 16; // padded, to spread rows over the banks

// A stage of the pipeline holds a tile of each strip, and the same columns of the input. All stages
// together fit in 62 KiB, or in 97 KiB from sm_80 on.
SHARED_CODE constexpr int stage_count(int code, bool large_shared) {
    return (code == CODE_BF16 ? 3 : code % CODE_COMPACT > 4 ? 4 : 6) * (large_shared ? 4 : 3) / 3;
}

SHARED_CODE int stage_size(const format &format, int rows) {
    return rows * ROW_BYTES + 2 * WARPS * staged_tile_bytes(format);
}

// Each half of a warp copies one strip, and each thread a piece of up to two rows.
template <int CODE, int ROWS> struct pipeline {
    static constexpr int STAGES = stage_count(CODE, HAS_BF16), ROW_STEP = THREADS / 8;
    const struct format &format;
    tile_copier weights;
    const uint8_t *rows; // of the next tile to request
    int rows_left, row_step_bytes, stage_bytes;
    int weight_tiles, row_tiles; // not yet requested

    __device__ __forceinline__ void request_weights(int stage) {
        constexpr int CODE_BYTES = 128 * tile_fragment<CODE>::BITS;
        uint8_t *to = shared_memory() + stage + ROWS * ROW_BYTES +
                      threadIdx.x / 16 * staged_tile_bytes(format);
        weights.template request<CODE_BYTES, CODE_BYTES + 256, tile_fragment<CODE>::COMPACT>(
            format, weight_tiles-- > 0, to);
    }

    __device__ __forceinline__ void request_rows(int stage) {
        uint8_t *to = shared_memory() + stage + threadIdx.x / 8 * ROW_BYTES + threadIdx.x % 8 * 16;
#pragma unroll
        for (int i = 0; i < ROWS; i += ROW_STEP)
            copy_async_if(row_tiles > 0 && i < rows_left, to + i * ROW_BYTES,
                          rows + (i ? row_step_bytes : 0));
        rows += 2 * TILE_COLUMNS, row_tiles--;
        copy_commit();
    }

    // Multiplies the tile at `stage`, and refills `spare`. sums[s][4n] on are rows 8n to 8n + 7.
    __device__ __forceinline__ void multiply(int stage, int spare, float (&sums)[2][ROWS / 2]) {
        int lane = threadIdx.x % 32, size = staged_tile_bytes(format);
        const uint8_t *first_row = shared_memory() + stage + lane / 4 * ROW_BYTES + lane % 4 * 32;
        const uint8_t *tile =
            shared_memory() + stage + ROWS * ROW_BYTES + threadIdx.x / 32 * 2 * size;
        copy_wait<STAGES - 2>();
        __syncthreads();
        tile_fragment<CODE> fragments[2];
        fragments[0].load(format, tile, lane);
        fragments[1].load(format, tile + size, lane);
        uint4 x[ROWS / 8][2];
#pragma unroll
        for (int i = 0; i < ROWS / 4; i++)
            x[i / 2][i % 2] = ((const uint4 *)(first_row + i / 2 * 8 * ROW_BYTES))[i % 2];
        request_weights(spare);
        request_rows(spare);
#pragma unroll
        for (int s = 0; s < 2; s++) {
            uint32_t a[4][4];
            fragments[s].decode(format, a);
#pragma unroll
            for (int n = 0; n < ROWS / 8; n++) {
                float product[4];
                tile_fragment<CODE>::multiply(product, a, x[n]);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[s][4 * n + i] += product[i];
            }
        }
    }
};

// Where a block of a cluster receives sums, after its stages: [slices][ROWS / 8][32], each two
// columns of both strips of a warp.
SHARED_CODE int mailbox_size(int rows) {
    return SLICE_LIMIT * rows / 8 * 32 * sizeof(float4);
}

// Split-K reduction through distributed shared memory. The block of slice s adds up rows s, s + 8
// and so on, with a warp for each.
template <int ROWS>
DEVICE void finish_in_cluster(const product_job &job, int first_row, int first_strip,
                              const float (&sums)[2][ROWS / 2], float sum_scale, float4 *mailbox) {
#if HAS_OVERLAP
    constexpr int EACH = ROWS / 8;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    cluster_wait(); // for every block to have started
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int owner = lane % 4 * 2 + i;
        uint32_t to =
            cluster_address(owner, mailbox + blockIdx.y * EACH * 32 + warp * 8 + lane / 4);
#pragma unroll
        for (int n = 0, at = i; n < EACH; n++, at += 4)
            if (8 * n < job.rows - first_row - owner)
                cluster_store(to + n * 32 * sizeof(float4),
                              {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]});
    }
    cluster_arrive();

    int row = first_row + 8 * warp + blockIdx.y, strip = first_strip + lane / 8 * 2;
    bool writes = warp < EACH && row < job.rows && strip < job.strips;
    strip_place place = place_strip(job, strip);
    int column = place.strip * TILE_ROWS + lane % 8 * 2;
    epilogue<2> first = {}, second = {};
    if (writes)
        first = {job, place.part, row, column, false, biased_expert(job, row)};
    if (writes && !job.gated)
        second = {job, place.part, row, column + TILE_ROWS, false};
    first.load();
    second.load();
    cluster_wait();
    if (!writes)
        return;
    float4 sum = {};
#pragma unroll
    for (int slice = 0; slice < SLICE_LIMIT; slice++) {
        float4 next = mailbox[slice * EACH * 32 + threadIdx.x];
        sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
    }
    first.write(job, {sum.x * sum_scale, sum.y * sum_scale},
                {sum.z * sum_scale, sum.w * sum_scale});
    if (!job.gated)
        second.write(job, {sum.z * sum_scale, sum.w * sum_scale}, {});
#endif
}

template <int CODE, int ROWS>
__global__ void __launch_bounds__(THREADS, ROWS == 8 ? 4 : 3)
    batch_kernel(PARAMETER product_job job, PARAMETER pdl_link link) {
    link.start();
#if HAS_OVERLAP
    if (job.clustered)
        cluster_arrive_relaxed();
#endif
    // For the L2 cache, adjacent blocks take the same weights, or with experts the same group.
    int groups = DIVIDE_UP(job.rows, ROWS), across = gridDim.x / groups;
    int group = job.slots ? blockIdx.x / across : blockIdx.x % groups;
    int column_block = job.slots ? blockIdx.x % across : blockIdx.x / groups;
    const uint8_t *slot = nullptr;
    if (job.slots) {
        if (!job.groups_ready)
            link.wait();
        int count = __ldcg(job.groups), expert = __ldcg(job.groups + 1 + group);
        if (group >= count)
            return;
        slot = job.slots[expert];
    }
    int first_strip = column_block * 2 * WARPS, copied = first_strip + threadIdx.x / 16;
    int first_slice = blockIdx.y,
        end_slice = job.sliced ? first_slice + 1 : 1 << slice_shift(job.tiles);
    int first = slice_start(job.tiles, first_slice),
        tiles = slice_start(job.tiles, end_slice) - first;
    int first_row = group * ROWS, row = threadIdx.x / 8, row_bytes = 2 * TILE_COLUMNS * job.tiles;
    pipeline<CODE, ROWS> pipe = {job.format,
                                 {job, slot, copied, first},
                                 (const uint8_t *)(job.in + first * TILE_COLUMNS) +
                                     (size_t)(first_row + row) * row_bytes + threadIdx.x % 8 * 16,
                                 min(job.rows - first_row, ROWS) - row,
                                 pipe.ROW_STEP * row_bytes,
                                 stage_size(job.format, ROWS),
                                 copied < job.strips ? tiles : 0,
                                 tiles};
    int stage = 0, last = (pipe.STAGES - 1) * pipe.stage_bytes, spare = last;
#pragma unroll 1
    for (int at = 0; at < last; at += pipe.stage_bytes)
        pipe.request_weights(at);
    if (!job.slots || job.groups_ready)
        link.wait();
#pragma unroll 1
    for (int at = 0; at < last; at += pipe.stage_bytes)
        pipe.request_rows(at);

    float totals[2][ROWS / 2] = {};
    for (int slice = first_slice, tile = first; slice < end_slice; slice++) {
        float sums[2][ROWS / 2] = {};
#pragma unroll 1
        for (int end = slice_start(job.tiles, slice + 1); tile < end; tile++) {
            pipe.multiply(stage, spare, sums);
            spare = stage;
            stage = stage == last ? 0 : stage + pipe.stage_bytes;
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            totals[i % 2][i / 2] += sums[i % 2][i / 2];
    }

    constexpr float SUM_SCALE = tile_fragment<CODE>::SUM_SCALE;
    if (job.clustered) {
        int stages = min(pipe.STAGES, DIVIDE_UP(job.tiles, SLICE_LIMIT));
        finish_in_cluster<ROWS>(job, first_row, first_strip, totals, SUM_SCALE,
                                (float4 *)(shared_memory() + stages * pipe.stage_bytes));
        return;
    }
    int strip = first_strip + threadIdx.x / 32 * 2;
    if (strip >= job.strips)
        return;
    if (job.gated) {
        write_gated(job.activation, totals, SUM_SCALE, {job, first_row, strip},
                    job.parts[0].operand, first_row, job.rows, strip / 2 * TILE_ROWS,
                    job.parts[0].width, false);
    } else {
        write_floats(job, first_slice, first_row, strip, totals[0], SUM_SCALE);
        write_floats(job, first_slice, first_row, strip + 1, totals[1], SUM_SCALE);
    }
}

__global__ void finish_kernel(PARAMETER finish_job job, PARAMETER pdl_link link) {
    const product_job &product = job.product;
    int row = blockIdx.x, column = blockIdx.y * FINISH_THREADS + threadIdx.x, part = blockIdx.z;
    int stride = product.parts[part].strips * TILE_ROWS;
    link.start();
    if (column >= stride)
        return;
    int expert = 0;
    if (has_expert_biases(product)) {
        link.wait();
        expert = product.groups ? biased_expert(product, row) : (int)__ldcg(job.route + row);
    }
    epilogue<1> result(product, part, row, column, job.tiled, expert);
    link.wait();
    result.load();
    float sum = 0, up_sum = 0;
#pragma unroll
    for (int slice = 0; slice < SLICE_LIMIT; slice++) {
        size_t at = ((size_t)slice * product.rows + row) * stride + column;
        sum += slice < job.slices ? job.sums[part][at] : 0;
        up_sum += slice < job.slices && product.gated ? job.sums[1][at] : 0;
    }
    result.write(product, {sum}, {up_sum});
}

int block_rows(const product_job &job) {
    return job.slots ? job.group_rows : job.rows <= 8 ? 8 : 32;
}

int count_blocks(const product_job &job) {
    return DIVIDE_UP(job.rows, block_rows(job)) * DIVIDE_UP(job.strips, 2 * WARPS);
}

int count_slices(const product_job &job) {
    return job.sliced ? 1 << slice_shift(job.tiles) : 1;
}

int shared_size(const gpu &gpu, const product_job &job) {
    int rows = block_rows(job);
    int stages =
        MIN(stage_count(job.format.code, gpu.bf16), DIVIDE_UP(job.tiles, count_slices(job)));
    return stages * stage_size(job.format, rows) + (job.clustered ? mailbox_size(rows) : 0);
}

} // namespace

int cuda_batch_slices(const gpu *gpu, const product_job *job) {
    bool idle = job->tiles >= 16 && DIVIDE_UP(job->strips, 2 * WARPS) < gpu->sm_count * 3 / 4;
    return idle && !job->slots ? 1 << slice_shift(job->tiles) : 1;
}

bool cuda_batch_clusters(const gpu *gpu, const product_job *job) {
    product_job clustered = *job;
    clustered.sliced = clustered.clustered = true;
    return gpu->cluster_limit >= SLICE_LIMIT &&
           shared_size(*gpu, clustered) <= cuda_dynamic_shared_limit(gpu);
}

void cuda_launch_batch(launcher *launcher, const product_job *job) {
    int rows = block_rows(*job), bytes = shared_size(*launcher->gpu, *job);
    dim3 grid(count_blocks(*job), count_slices(*job));
    with_code(job->format.code, [&](auto code) {
        launch(launcher, rows == 8 ? batch_kernel<code(), 8> : batch_kernel<code(), 32>, grid,
               THREADS, bytes, *job, job->clustered ? SLICE_LIMIT : 1);
    });
}

void cuda_launch_finish(launcher *launcher, const finish_job *job) {
    const product_job &product = job->product;
    int parts = 0, strips = 0;
    for (; parts < (product.gated ? 1 : PART_LIMIT) && product.parts[parts].strips; parts++)
        strips = MAX(strips, product.parts[parts].strips);
    dim3 grid(product.rows, DIVIDE_UP(strips * TILE_ROWS, FINISH_THREADS), parts);
    launch(launcher, finish_kernel, grid, FINISH_THREADS, 0, *job);
}

// The start and end of a step, and the ops that work row by row.
#include "backends/cuda/kernels/chain.cuh"
#include "backends/cuda/kernels/weights.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Reports the features of the code that the driver chose for this GPU.
__global__ void probe_kernel(int *features, PARAMETER pdl_link) {
    features[0] = HAS_OVERLAP;
    features[1] = HAS_WARPGROUPS;
    features[2] = HAS_BF16;
}

// Each read of host memory takes microseconds, so each copy and each RoPE table has its own blocks.
__global__ void begin_kernel(PARAMETER begin_job job, PARAMETER pdl_link link) {
    link.wait();
    size_t first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
    if ((int)blockIdx.y < job.copy_count) {
        const auto &copy = job.copies[blockIdx.y];
        for (size_t i = first; 16 * i < copy.size; i += stride)
            ((uint4 *)copy.to)[i] = ((const uint4 *)copy.from)[i];
        return;
    }
    const auto &rope = job.ropes[blockIdx.y - job.copy_count];
    for (int row = first / 32; row < job.rows; row += stride / 32) {
        const struct row &from = job.host_rows[row];
        bool spatial = rope.planar || rope.multimodal;
        int first_position = (spatial ? from.coordinates[0] : from.position) + rope.shift;
        int second_position = spatial ? from.coordinates[1] + rope.shift : 0;
        int third_position = spatial ? from.coordinates[2] + rope.shift : 0;
        float magnitude = rope.magnitude;
        if (rope.growth_period)
            magnitude *= 1 + rope.growth * logf((float)(1 + first_position / rope.growth_period));
#pragma unroll 4
        for (int i = threadIdx.x % 32; i < rope.pairs; i += 32) {
            bool second =
                rope.planar ? i >= rope.pairs / 2 : i % 3 == 1 && i / 3 < rope.sections[0];
            bool third = i % 3 == 2 && i / 3 < rope.sections[1];
            float position = (float)(second  ? second_position
                                     : third ? third_position
                                             : first_position);
            double turns = (double)(position * rope.frequencies[i]) * 0.15915494309189535;
            float sine, cosine;
            sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
            ((float2 *)rope.rotations)[(size_t)row * rope.pairs + i] =
                make_float2(magnitude * cosine, magnitude * sine);
        }
    }
}

// Only leaves the last timestamp of a profile.
__global__ void end_kernel(int, PARAMETER pdl_link link) {
    link.wait();
}

// A thread decodes what one lane of a product would: 16 columns.
template <int CODE> __global__ void embed_kernel(PARAMETER embed_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    int token = job.batch[blockIdx.x].token, tiles = DIVIDE_UP(job.width, TILE_COLUMNS);
    float *out = job.out + (size_t)blockIdx.x * job.width;
    for (int i = threadIdx.x; i < 4 * tiles && token >= 0; i += THREADS) {
        size_t strip = (size_t)(token / TILE_ROWS) * job.format.terms;
        tile_run run = strip_run(job.format, job.weights + strip * strip_bytes(&job.format, tiles),
                                 tiles, i / 4);
        tile_fragment<CODE> fragment;
        uint32_t a[4][4];
        fragment.load(job.format, run.tiles, run.headers, token % TILE_ROWS / 2 * 4 + i % 4);
        fragment.decode(job.format, a);
#pragma unroll
        for (int c = 0; c < 16; c++) {
            float2 two = unpack_bf16(token % 2 ? a[c / 4][(c & 2) + 1] : a[c / 4][c & 2]);
            if (16 * i + c < job.width)
                out[16 * i + c] = (c % 2 ? two.y : two.x) * fragment.WEIGHT_SCALE * job.scale;
        }
    }
}

__global__ void gather_kernel(PARAMETER gather_job job, PARAMETER pdl_link link) {
    link.start();
    int column = blockIdx.y * THREADS + threadIdx.x, from = job.batch[blockIdx.x].index;
    link.wait();
    if (column < job.width)
        job.out[(size_t)blockIdx.x * job.width + column] =
            job.in[(size_t)from * job.width + column];
}

__global__ void convert_kernel(PARAMETER convert_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    int row = blockIdx.x, from = job.sources ? job.sources[row] : job.split ? row / 2 : row;
    int width = job.width, padded = ROUND_UP(width, TILE_COLUMNS);
    if (from < 0)
        return;
    const float *in = job.in + (size_t)from * width;
#pragma unroll 1
    for (int first = 0; first < padded; first += 16 * THREADS) {
        float4 x[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int column = first + 4 * (i * THREADS + threadIdx.x);
            auto element = [&](int at) { return at < width ? in[at] : 0; };
            x[i] = width % 4 == 0 && column < width
                       ? *(const float4 *)(in + column)
                       : make_float4(element(column), element(column + 1), element(column + 2),
                                     element(column + 3));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int column = first + 4 * (i * THREADS + threadIdx.x);
            if (column < padded)
                store_operand_quad(job.operand, row, column, width, job.tiled,
                                   job.split && row % 2 ? bf16_remainder(x[i]) : x[i]);
        }
    }
}

// RMS norm. A warp takes one span, of any length.
__global__ void norm_kernel(PARAMETER norm_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    const norm_step &step = job.step;
    size_t first = ((size_t)blockIdx.x * WARPS + threadIdx.x / 32) * job.span;
    if (first >= (size_t)job.rows * job.width)
        return;
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x % 32; i < job.span; i += 32)
        squares = fmaf(step.in[first + i], step.in[first + i], squares);
    float inverse = rsqrtf(warp_sum(squares) / (float)job.span + step.epsilon);
    for (int from = threadIdx.x % 32; from < job.span; from += 256) {
        float results[8];
#pragma unroll
        for (int k = 0; k < 8; k++) {
            int i = min(from + 32 * k, job.span - 1);
            results[k] = fmaf(step.weight ? step.weight[i] : 1, step.in[first + i] * inverse,
                              step.addend ? step.addend[first + i] : 0);
        }
#pragma unroll
        for (int k = 0; k < 8; k++)
            if (from + 32 * k < job.span)
                step.out[first + from + 32 * k] = step.scale * results[k];
    }
}

template <int QUADS>
__global__ void __launch_bounds__(32 * CHAIN_WARP_LIMIT, 2)
    chain_kernel(PARAMETER chain_job job, PARAMETER pdl_link link) {
    link.start();
    prefetch_parameters(job);
    int row = job.split ? 2 * blockIdx.x : blockIdx.x;
    chain_steps<QUADS, true>(job, link, blockIdx.x, true, [&](int column, float4 quad) {
        if (job.converted)
            store_operand_quad(job.converted, row, column, job.width, true, quad);
        if (job.split)
            store_operand_quad(job.converted, row + 1, column, job.width, true,
                               bf16_remainder(quad));
    });
}

// The largest cluster of blocks that each fill an SM. On a small GPU or a MIG slice it is small.
int find_cluster_limit(const gpu &gpu) {
    int bytes = cuda_dynamic_shared_limit(&gpu), limit = 1;
    cudaLaunchConfig_t config = {dim3(THREADS), dim3(THREADS), (size_t)bytes};
    if (cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) ||
        cudaOccupancyMaxPotentialClusterSize(&limit, probe_kernel, &config)) {
        cudaGetLastError();
        return 1;
    }
    return limit;
}

} // namespace

cudaError_t cuda_probe(gpu *gpu) {
    int *on_device, features[3] = {};
    launcher plain = {gpu, cudaStreamPerThread, cudaMalloc((void **)&on_device, sizeof features)};
    if (plain.error)
        return plain.error;
    launch(&plain, probe_kernel, 1, 1, 0, on_device);
    if (!plain.error)
        plain.error = cudaMemcpyAsync(features, on_device, sizeof features, cudaMemcpyDeviceToHost,
                                      plain.stream);
    if (!plain.error)
        plain.error = cudaStreamSynchronize(plain.stream);
    cudaFree(on_device);
    gpu->overlaps = features[0];
    gpu->warpgroups = features[1];
    gpu->bf16 = features[2];
    gpu->cluster_limit = gpu->overlaps ? find_cluster_limit(*gpu) : 1;
    return plain.error;
}

// Later kernels read the batch before their PDL wait, so none may overlap this one.
void cuda_launch_begin(launcher *launcher, const begin_job *job) {
    size_t threads = 32 * job->rows;
    for (int i = 0; i < job->copy_count; i++)
        threads = MAX(threads, job->copies[i].size / 16);
    dim3 grid(MIN(DIVIDE_UP(threads, THREADS), 512), job->copy_count + job->rope_count);
    launcher->may_overlap = false;
    launch(launcher, begin_kernel, grid, THREADS, 0, *job);
    launcher->may_overlap = false;
}

void cuda_launch_end(launcher *launcher) {
    launch(launcher, end_kernel, 1, 1, 0, 0);
}

void cuda_launch_embed(launcher *launcher, const embed_job *job) {
    with_code(job->format.code, [&](auto code) {
        launch(launcher, embed_kernel<code()>, job->rows, THREADS, 0, *job);
    });
}

void cuda_launch_gather(launcher *launcher, const gather_job *job) {
    launch(launcher, gather_kernel, dim3(job->rows, DIVIDE_UP(job->width, THREADS)), THREADS, 0,
           *job);
}

void cuda_launch_convert(launcher *launcher, const convert_job *job) {
    launch(launcher, convert_kernel, job->rows, THREADS, 0, *job);
}

void cuda_launch_norm(launcher *launcher, const norm_job *job) {
    int spans = job->rows * (job->width / job->span);
    launch(launcher, norm_kernel, DIVIDE_UP(spans, WARPS), THREADS, 0, *job);
}

void cuda_launch_chain(launcher *launcher, const chain_job *job) {
    with_quads(job->width, [&](auto quads) {
        launch(launcher, chain_kernel<quads()>, job->rows, chain_threads<quads()>(job->width), 0,
               *job);
    });
}

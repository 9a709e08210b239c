// Mixture of experts, apart from its products: the router's top-k, sorting rows by expert, and the
// weighted sum of the experts' results.
#include "backends/cuda/kernels/choose.cuh"
#include "backends/cuda/kernels/row_gate.cuh"

namespace {

constexpr int COMBINE_THREADS = 64;
static_assert(COMBINE_THREADS >= 2 * WARP_USED_LIMIT, "a thread for each element of a route");

// Whether the thread's expert is in one of the best groups. `keys` has every expert's, and `tops`
// is scratch memory.
DEVICE bool in_best_groups(const choose_job &job, const uint64_t *keys, float merit, float *tops) {
    int size = job.experts / job.groups, group = threadIdx.x / size, rank = 0;
    for (int other = group * size; other < (group + 1) * size; other++)
        rank += keys[other] > keys[threadIdx.x];
    if (rank < 2)
        tops[2 * group + rank] = merit;
    __syncthreads();
    auto group_key = [&](int g) { return rank_key(tops[2 * g] + tops[2 * g + 1], g); };
    rank = 0;
    for (int other = 0; other < job.groups; other++)
        rank += group_key(other) > group_key(group);
    return rank < job.groups_used;
}

// A warp takes a row.
__global__ void warp_choose_kernel(PARAMETER choose_job job, PARAMETER pdl_link link) {
    link.start_and_wait();
    warp_choice(job, blockIdx.x).write(job, job.route + (size_t)blockIdx.x * 2 * job.used);
}

// For any router. A thread for each expert finds its rank by counting those above it.
__global__ void __launch_bounds__(EXPERT_LIMIT)
    choose_kernel(PARAMETER choose_job job, PARAMETER pdl_link link) {
    const bool sigmoid = job.sigmoid;
    __shared__ uint64_t keys[EXPERT_LIMIT];
    __shared__ float ranked_scores[EXPERT_LIMIT];
    __shared__ int ranked_experts[EXPERT_LIMIT];
    link.start();
    int expert = threadIdx.x, rank = 0;
    float scale = job.expert_scales ? job.expert_scales[expert] : 1;
    float choice_bias = job.choice_bias ? job.choice_bias[expert] : 0;
    link.wait();
    float score = router_score(job, blockIdx.x, expert);
    if (sigmoid)
        score = 1 / (1 + expf(-score));
    uint64_t key = keys[expert] = rank_key(score + choice_bias, expert);
    __syncthreads();
    if (job.groups) {
        if (!in_best_groups(job, keys, score + choice_bias, ranked_scores))
            key = keys[expert] = rank_key(-INFINITY, expert);
        __syncthreads();
    }
#pragma unroll 16
    for (int other = 0; other < job.experts; other++)
        rank += keys[other] > key;
    ranked_scores[rank] = score;
    ranked_experts[rank] = expert;
    __syncthreads();
    if (rank >= job.used)
        return;
    auto weight = [&](float of) { return sigmoid ? of : __expf(of - ranked_scores[0]); };
    float total = 0;
    int place = 0;
#pragma unroll 8
    for (int i = 0; i < (job.normalise ? job.used : job.experts); i++) {
        total += weight(ranked_scores[i]);
        place += i < job.used && ranked_experts[i] < expert;
    }
    if (sigmoid)
        total = job.normalise ? total + 1e-20f : 1;
    float *route = job.route + (size_t)blockIdx.x * 2 * job.used;
    route[place] = (float)expert;
    route[job.used + place] = weight(score) / total * scale;
}

// The sum over this lane and those before it.
DEVICE int warp_prefix_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int lane = threadIdx.x % 32,
            before = __shfl_sync(ALL_LANES, value, max(lane - distance, 0));
        value += lane >= distance ? before : 0;
    }
    return value;
}

// Every block counts all the choices, and then places those of its own rows. The order within an
// expert's groups varies from run to run, but no result depends on it.
__global__ void __launch_bounds__(EXPERT_LIMIT)
    group_kernel(PARAMETER group_job job, PARAMETER pdl_link link) {
    constexpr int WARPS = EXPERT_LIMIT / 32, AT_ONCE = 8;
    __shared__ int counts[2][EXPERT_LIMIT]; // of the rows before the block's, and of the others
    __shared__ int warp_groups[WARPS], ends[EXPERT_LIMIT];
    link.start_and_wait();
    int expert = threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int first_row = blockIdx.x * job.rows / gridDim.x,
        end = (blockIdx.x + 1) * job.rows / gridDim.x;
    // A thread takes the same choice of every step-th row.
    int step = EXPERT_LIMIT / job.used, choice = threadIdx.x % job.used;
    int own = threadIdx.x / job.used < step ? threadIdx.x / job.used : job.rows;
    auto chosen = [&](int row) { return (int)job.route[2 * row * job.used + choice]; };
    counts[0][expert] = counts[1][expert] = 0;
    __syncthreads();
    for (int row = own; row < job.rows; row += AT_ONCE * step) {
        int experts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            experts[i] = chosen(min(row + i * step, job.rows - 1));
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (row + i * step < job.rows)
                atomicAdd(&counts[row + i * step >= first_row][experts[i]], 1);
    }
    __syncthreads();

    int count = counts[0][expert] + counts[1][expert], groups = DIVIDE_UP(count, job.group_rows);
    int through = warp_prefix_sum(groups);
    if (lane == 31)
        warp_groups[warp] = through;
    __syncthreads();
    int through_warp = warp_prefix_sum(warp_groups[lane]);
    int total = __shfl_sync(ALL_LANES, through_warp, 31);
    int first_group =
        __shfl_sync(ALL_LANES, through_warp, warp) - warp_groups[warp] + through - groups;
    for (int i = 0; blockIdx.x == 0 && i < groups; i++)
        job.groups[1 + first_group + i] = expert;
    if (blockIdx.x == 0 && expert == 0)
        job.groups[0] = total;
    counts[0][expert] += first_group * job.group_rows;
    ends[expert] = first_group * job.group_rows + count;
    __syncthreads();

    for (int row = first_row + own; row < end; row += step) {
        int place = atomicAdd(&counts[0][chosen(row)], 1);
        job.places[row * job.used + choice] = place;
        job.sources[place] = row;
    }
    for (int padded = blockIdx.x * WARPS + warp; padded < job.experts; padded += gridDim.x * WARPS)
        for (int i = ends[padded] + lane; i < ROUND_UP(ends[padded], job.group_rows); i += 32)
            job.sources[i] = -1;
    for (int i = total * job.group_rows + blockIdx.x * EXPERT_LIMIT + threadIdx.x; i < job.capacity;
         i += gridDim.x * EXPERT_LIMIT)
        job.sources[i] = -1;
}

// The route is volatile, so that no stale line of the L1 cache is read before the PDL wait.
DEVICE void add_biases(const combine_job &job, const volatile float *route, int column,
                       float (&sums)[4]) {
#pragma unroll 4
    for (int choice = 0; choice < job.used; choice++) {
        const float *bias = job.biases + (int)route[choice] * job.width + column;
        float weight = route[job.used + choice];
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] = fmaf(weight, column + i < job.width ? bias[i] : 0, sums[i]);
    }
}

// A thread takes four columns, and loads those of eight experts at once.
template <bool ROUNDED>
__global__ void __launch_bounds__(COMBINE_THREADS, 16)
    combine_kernel(PARAMETER combine_job job, PARAMETER pdl_link link) {
    constexpr int AT_ONCE = 8;
    __shared__ float deferred_route[2 * WARP_USED_LIMIT];
    link.start();
    int row = blockIdx.x, column = 4 * (blockIdx.y * COMBINE_THREADS + threadIdx.x);
    float sums[4] = {};
    // One row's router and its input are behind a fence, so they may be read early.
    if (job.rows > 1)
        wait_for_previous_kernel();
    const float *route = job.choose.rows ? deferred_route : job.route + 2 * row * job.used;
    if (job.choose.rows) {
        if (threadIdx.x < 32)
            warp_choice(job.choose, row).write(job.choose, deferred_route);
        __syncthreads();
    }
    if (job.biases)
        add_biases(job, route, column, sums);
    float gate = job.gate.rows ? row_gate_factor<COMBINE_THREADS>(job.gate, row) : 0;
    link.wait();
    if (job.choose.rows && blockIdx.y == 0 && (int)threadIdx.x < 2 * job.used)
        job.choose.route[threadIdx.x] = deferred_route[threadIdx.x];
    if (column >= job.width)
        return;
    size_t at = (size_t)row * job.width + column;
    float addends[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        size_t own = at + min(i, job.width - 1 - column);
        addends[i] = job.addend ? job.addend[own] : 0;
        if (job.gate.rows)
            addends[i] = fmaf(job.gate.in[own], gate, addends[i]);
    }
#pragma unroll 1
    for (int first = 0; first < job.used; first += AT_ONCE) {
        int places[AT_ONCE];
        float weights[AT_ONCE];
        float4 results[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int choice = min(first + i, job.used - 1);
            places[i] = job.places ? job.places[row * job.used + choice] : choice;
            weights[i] = first + i < job.used ? route[job.used + choice] : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            size_t at = (size_t)places[i] * job.stride + column;
            results[i] = ROUNDED ? load_bf16_quad((const uint16_t *)job.results + at)
                                 : *(const float4 *)(job.results + at);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            sums[0] = fmaf(weights[i], results[i].x, sums[0]);
            sums[1] = fmaf(weights[i], results[i].y, sums[1]);
            sums[2] = fmaf(weights[i], results[i].z, sums[2]);
            sums[3] = fmaf(weights[i], results[i].w, sums[3]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i] += addends[i];
    if (job.width % 4 == 0) {
        *(float4 *)(job.out + at) = make_float4(sums[0], sums[1], sums[2], sums[3]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (column + i < job.width)
            job.out[at + i] = sums[i];
}

} // namespace

void cuda_launch_choose(launcher *launcher, const choose_job *job) {
    if (cuda_warp_chooses(job))
        launch(launcher, warp_choose_kernel, job->rows, 32, 0, *job);
    else
        launch(launcher, choose_kernel, job->rows, job->experts, 0, *job);
}

void cuda_launch_group(launcher *launcher, const group_job *job) {
    int blocks = MIN(DIVIDE_UP(job->rows * job->used, EXPERT_LIMIT), launcher->gpu->sm_count);
    launch(launcher, group_kernel, blocks, EXPERT_LIMIT, 0, *job);
}

void cuda_launch_combine(launcher *launcher, const combine_job *job) {
    dim3 grid(job->rows, DIVIDE_UP(job->width, 4 * COMBINE_THREADS));
    launch(launcher, job->rounded ? combine_kernel<true> : combine_kernel<false>, grid,
           COMBINE_THREADS, 0, *job);
}

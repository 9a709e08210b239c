// Mixture of experts, apart from its products: the router's top-k, sorting rows by expert, and the
// weighted sum of the experts' results.
#include "backends/cuda/kernels/choose.cuh"
#include "backends/cuda/kernels/row_gate.cuh"

namespace {

constexpr int COMBINE_THREADS = 64;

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
    warp_choice(job, blockIdx.x).write(job, blockIdx.x);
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

// The order within an expert's groups varies from run to run, but no result depends on it.
__global__ void __launch_bounds__(EXPERT_LIMIT)
    group_kernel(PARAMETER group_job job, PARAMETER pdl_link link) {
    __shared__ int counts[EXPERT_LIMIT], groups[EXPERT_LIMIT];
    link.start_and_wait();
    int expert = threadIdx.x, choices = job.rows * job.used, first_group = 0;
    auto chosen = [&](int i) { return (int)job.route[i / job.used * job.used + i]; };
    counts[expert] = 0;
    for (int i = threadIdx.x; i < job.capacity; i += EXPERT_LIMIT)
        job.sources[i] = -1;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < choices; i += EXPERT_LIMIT)
        atomicAdd(&counts[chosen(i)], 1);
    __syncthreads();
    groups[expert] = DIVIDE_UP(counts[expert], job.group_rows);
    __syncthreads();
    if (expert < job.experts) {
        for (int other = 0; other < expert; other++)
            first_group += groups[other];
        for (int i = 0; i < groups[expert]; i++)
            job.groups[1 + first_group + i] = expert;
        if (expert == job.experts - 1)
            job.groups[0] = first_group + groups[expert];
        counts[expert] = first_group * job.group_rows;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += EXPERT_LIMIT) {
        int place = atomicAdd(&counts[chosen(i)], 1);
        job.places[i] = place;
        job.sources[place] = i / job.used;
    }
}

DEVICE void add_biases(const combine_job &job, int row, int column, float (&sums)[4]) {
    const float *route = job.route + 2 * row * job.used;
#pragma unroll 4
    for (int choice = 0; choice < job.used; choice++) {
        const float *bias = job.biases + (int)__ldcg(route + choice) * job.width + column;
        float weight = __ldcg(route + job.used + choice);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] = fmaf(weight, column + i < job.width ? bias[i] : 0, sums[i]);
    }
}

// A thread takes four columns, and loads those of eight experts at once.
__global__ void __launch_bounds__(COMBINE_THREADS, 16)
    combine_kernel(PARAMETER combine_job job, PARAMETER pdl_link link) {
    constexpr int AT_ONCE = 8;
    link.start();
    int row = blockIdx.x, column = 4 * (blockIdx.y * COMBINE_THREADS + threadIdx.x);
    float sums[4] = {};
    // One row's route, and the router's input, are behind a fence, so they may be read early.
    if (job.rows > 1)
        wait_for_previous_kernel();
    if (job.biases)
        add_biases(job, row, column, sums);
    float gate = job.gate.rows ? row_gate_factor<COMBINE_THREADS>(job.gate, row) : 0;
    link.wait();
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
            weights[i] = first + i < job.used ? job.route[(2 * row + 1) * job.used + choice] : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            results[i] = *(const float4 *)(job.results + (size_t)places[i] * job.stride + column);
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
    launch(launcher, group_kernel, 1, EXPERT_LIMIT, 0, *job);
}

void cuda_launch_combine(launcher *launcher, const combine_job *job) {
    dim3 grid(job->rows, DIVIDE_UP(job->width, 4 * COMBINE_THREADS));
    launch(launcher, combine_kernel, grid, COMBINE_THREADS, 0, *job);
}

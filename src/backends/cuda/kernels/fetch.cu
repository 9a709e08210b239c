// The GPU's side of a miss in a step of one row. No block waits for a later one.
#include "backends/cuda/kernels/fetch.h"
#include "backends/cuda/kernels/product.cuh"

namespace {

constexpr int THREADS = 256;
// Together the copying blocks have enough reads in flight to fill the bus. More would only delay
// the messages.
constexpr int COPY_BLOCKS = 10, READS_AT_ONCE = CHUNK_BYTES / sizeof(uint4) / THREADS;
constexpr uint32_t STOPPED = 1u << 30; // more chunks than any guesses have

template <class Word> DEVICE Word await_word(const Word *word) {
    Word value;
    while (!(value = *(const volatile Word *)word))
        __nanosleep(100);
    return value;
}

// Sends a word once all that the block has written can be read on the host.
DEVICE void announce(uint32_t *word) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *(volatile uint32_t *)word = 1;
    }
    __syncthreads(); // the fence would wait for any reads of the host that came next
}

DEVICE void round_input(const fetch_job &job, bool to_host) {
    auto at = [&](int column) { return column < job.width ? job.in[column] : 0; };
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < job.product.tiles * TILE_COLUMNS; i += 4 * THREADS) {
        uint2 pairs = make_uint2(pack_bf16(at(i), at(i + 1)), pack_bf16(at(i + 2), at(i + 3)));
        *(uint2 *)(job.product.in + i) = pairs;
        if (to_host)
            *(uint2 *)(job.cpu.input + i) = pairs;
    }
    if (to_host)
        announce(&job.mailbox->input_sent);
}

// The GPU applies the biases and the activation for the CPU, which lacks its approximations of exp2
// and of division.
DEVICE void activate_for_cpu(const fetch_job &job, int choice) {
    const product_job &product = job.product;
    int inner = product.parts[0].strips * TILE_ROWS;
    int expert = has_expert_biases(product) ? (int)__ldcg(job.route + choice) : 0;
    if (threadIdx.x == 0)
        await_word(&job.mailbox->summed[choice]);
    __syncthreads();
    for (int column = 4 * threadIdx.x; column < inner; column += 4 * THREADS) {
        const float *sums = job.cpu.sums + 2 * choice * inner + column;
        float4 gate = __ldcv((const float4 *)sums);
        float4 up = product.gated ? __ldcv((const float4 *)(sums + inner)) : float4{};
        const float gates[] = {gate.x, gate.y, gate.z, gate.w}, ups[] = {up.x, up.y, up.z, up.w};
        uint64_t four = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            epilogue<1> result(product, 0, choice, column + i, false, expert);
            uint16_t hidden;
            result.operand = &hidden;
            result.load();
            result.write(product, {gates[i]}, {ups[i]});
            four |= (uint64_t)(hidden == NOT_ACTIVATED ? 0x7fff : hidden) << 16 * i;
        }
        *(volatile uint64_t *)(job.cpu.hidden + choice * inner + column) = four;
    }
}

DEVICE void copy_chunk(const order &copy, int chunk, int expert_bytes) {
    int first = chunk * CHUNK_BYTES + threadIdx.x * sizeof(uint4), stride = THREADS * sizeof(uint4);
    uint4 pieces[READS_AT_ONCE];
#pragma unroll
    for (int k = 0; k < READS_AT_ONCE; k++)
        if (first + k * stride < expert_bytes)
            pieces[k] = *(const uint4 *)(copy.source + first + k * stride);
#pragma unroll
    for (int k = 0; k < READS_AT_ONCE; k++)
        if (first + k * stride < expert_bytes)
            *(uint4 *)(copy.slot + first + k * stride) = pieces[k];
}

// The blocks take the chunks of all orders in turn.
DEVICE void copy_experts(const fetch_job &job, const order *orders, int block, int blocks) {
    uint64_t start = device_nanoseconds();
    int chunks = DIVIDE_UP(job.expert_bytes, CHUNK_BYTES), next = block, total = 0;
#pragma unroll 1
    for (const order *copy = orders; copy < orders + job.product.rows; copy++) {
        total += copy->source > SOURCE_CPU ? chunks + 1 - (int)copy->first : 0;
#pragma unroll 1
        for (; next < total; next += blocks)
            copy_chunk(*copy, chunks - (total - next), job.expert_bytes);
    }
    if (block || threadIdx.x)
        return;
    while (device_nanoseconds() - start < (uint64_t)total * job.least_nanoseconds)
        __nanosleep(100);
    job.mailbox->copy_nanoseconds = (uint32_t)(device_nanoseconds() - start);
}

// Also passes them on, unless `relay` is NULL.
DEVICE void await_orders(const order *from, int count, order *to, order *relay) {
    if (threadIdx.x >= count * sizeof(order) / sizeof(uint64_t))
        return;
    uint64_t word = await_word((const uint64_t *)from + threadIdx.x);
    ((uint64_t *)to)[threadIdx.x] = word;
    if (relay)
        ((volatile uint64_t *)relay)[threadIdx.x] = word;
}

// It runs beside the kernels between two fetches. Nothing waits for it until it has claimed a
// chunk.
__global__ void __launch_bounds__(THREADS)
    prefetch_kernel(PARAMETER prefetch_job job, PARAMETER pdl_link) {
    __shared__ order guesses[GUESSES];
    __shared__ uint32_t claim;
    uint64_t start = device_nanoseconds();
    await_orders(job.mailbox->guesses, GUESSES, guesses, nullptr);
    __syncthreads();
    uint32_t chunks = DIVIDE_UP(job.expert_bytes, CHUNK_BYTES), total = 0;
    for (const order &guess : guesses)
        total += guess.source > SOURCE_CPU ? chunks : 0;
    while (true) {
        if (threadIdx.x == 0) {
            const volatile uint32_t &claimed = job.progress->claimed;
            while (job.least_nanoseconds && claimed < total &&
                   device_nanoseconds() - start < (claimed + 1ull) * job.least_nanoseconds)
                __nanosleep(100);
            claim = atomicAdd(&job.progress->claimed, 1u);
        }
        __syncthreads();
        uint32_t own = claim;
        if (own < total)
            copy_chunk(guesses[own / chunks], own % chunks, job.expert_bytes);
        __syncthreads();
        if (threadIdx.x == 0 && own < STOPPED) {
            __threadfence();
            atomicAdd(&job.progress->done, 1u);
        }
        if (own >= total)
            return;
    }
}

// Block 0 sends the route and the row, and fills the table. Then come the blocks that copy, and a
// block for each choice, which serves the CPU if it has that expert.
__global__ void __launch_bounds__(THREADS)
    fetch_kernel(PARAMETER fetch_job job, PARAMETER pdl_link link) {
    __shared__ order orders[CHOICE_LIMIT];
    int choices = job.product.rows, choice = threadIdx.x, expert = 0;
    int block = blockIdx.x, copy_blocks = gridDim.x - 1 - choices;
    link.wait();
    uint32_t claimed = 0;
    bool stops_prefetch = block == 0 && threadIdx.x == THREADS - 1;
    if (stops_prefetch) {
        claimed = atomicAdd(&job.progress->claimed, STOPPED);
        *(volatile uint32_t *)&job.mailbox->prefetched = claimed + 1;
    }
    if (choice < choices) {
        expert = (int)__ldcg(job.route + choice);
        if (block == 0)
            *(volatile uint32_t *)&job.mailbox->experts[choice] = expert + 1;
        orders[choice] = {(uint64_t)job.resident[expert], SOURCE_RESIDENT, 1};
    }
    bool misses = __syncthreads_count(choice < choices && !orders[choice].slot);
    if (block == 0)
        round_input(job, misses);
    if (misses)
        await_orders(block ? job.progress->orders : job.mailbox->orders, choices, orders,
                     block ? nullptr : job.progress->orders);
    while (stops_prefetch && *(volatile uint32_t *)&job.progress->done != claimed)
        __nanosleep(100);
    __syncthreads();
    if (block == 0 && choice < choices) {
        ((uint64_t *)job.product.slots)[expert] = orders[choice].slot;
        job.on_cpu[choice] = orders[choice].source == SOURCE_CPU;
    }
    if (block == 0 || !misses)
        return;
    if (block <= copy_blocks)
        copy_experts(job, orders, block - 1, copy_blocks);
    else if (orders[block - 1 - copy_blocks].source == SOURCE_CPU)
        activate_for_cpu(job, block - 1 - copy_blocks);
}

// The fetch kernel has ended before any kernel that this one may overlap.
__global__ void __launch_bounds__(THREADS)
    receive_kernel(PARAMETER receive_job job, PARAMETER pdl_link link) {
    link.start();
    int choice = blockIdx.y, column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    bool on_cpu = __ldcg(job.on_cpu + choice), copies = on_cpu && column < job.width;
    if (on_cpu && threadIdx.x == 0)
        await_word(&job.mailbox->finished[choice]);
    __syncthreads();
    int at = choice * job.width + column;
    float4 results = copies ? __ldcv((const float4 *)(job.from + at)) : float4{};
    link.wait();
    if (copies)
        *(float4 *)(job.to + at) = results;
}

int count_copy_blocks(const gpu &gpu) {
    return MIN(COPY_BLOCKS, gpu.sm_count);
}

} // namespace

void cuda_launch_prefetch(launcher *launcher, const prefetch_job *job) {
    launch(launcher, prefetch_kernel, count_copy_blocks(*launcher->gpu), THREADS, 0, *job);
}

// The next product reads the table and its weights before its PDL wait, so it must not overlap.
void cuda_launch_fetch(launcher *launcher, const fetch_job *job) {
    int copy_blocks = count_copy_blocks(*launcher->gpu);
    launch(launcher, fetch_kernel, 1 + copy_blocks + job->product.rows, THREADS, 0, *job);
    launcher->may_overlap = false;
}

void cuda_launch_receive(launcher *launcher, const receive_job *job) {
    launch(launcher, receive_kernel, dim3(DIVIDE_UP(job->width, 4 * THREADS), job->choices),
           THREADS, 0, *job);
}

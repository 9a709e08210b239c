// Recurrent layers, one row after another, with the state in registers. Earlier steps stored that,
// so it loads before the PDL wait.
#include "backends/cuda/kernels/scan.cuh"

namespace {

// ---- Causal convolution

constexpr int CONV_THREADS = 128, CONV_ROWS = 8, CONV_BLOCK_LIMIT = 64, HISTORY = TAP_LIMIT - 1;

// Fewer taps than TAP_LIMIT are padded with zeros in front.
struct conv_channel {
    float weights[TAP_LIMIT], bias;
    int channel;

    conv_channel() = default;

    __device__ __forceinline__ conv_channel(const causal_conv_job &job, int index)
        : bias(job.bias ? job.bias[index] : 0), channel(index) {
#pragma unroll
        for (int t = 0; t < TAP_LIMIT; t++)
            weights[t] = tap(job, job.weights, t);
    }

    // Of the weights, or of a state; which may be NULL for zeros.
    __device__ __forceinline__ float tap(const causal_conv_job &job, const float *taps,
                                         int t) const {
        t -= TAP_LIMIT - job.taps;
        return taps && t >= 0 ? taps[t * job.channels + channel] : 0;
    }

    __device__ __forceinline__ float apply(const causal_conv_job &job, const float *x) const {
        float sum = bias;
#pragma unroll
        for (int t = 0; t < TAP_LIMIT; t++)
            sum = fmaf(weights[t], x[t], sum);
        return activate(job.activation, sum);
    }

    __device__ __forceinline__ void keep(const causal_conv_job &job, float *state,
                                         const float *last) const {
        int padding = TAP_LIMIT - job.taps;
#pragma unroll
        for (int t = 0; t < HISTORY; t++)
            if (t >= padding)
                state[(t - padding) * job.channels + channel] = last[t];
    }
};

// A thread takes one channel, CONV_ROWS rows at a time.
__global__ void causal_conv_kernel(PARAMETER causal_conv_job job, PARAMETER pdl_link link) {
    link.start();
    int channel = blockIdx.x * CONV_THREADS + threadIdx.x;
    const conv_channel conv(job, MIN(channel, job.channels - 1));
    const sequence_span sequence = job.state.sequences[blockIdx.z];
    const float *history = state_after(job.state, sequence, 0);
    const float *in = job.in + (size_t)sequence.first * job.in_stride + conv.channel;
    auto input = [&](int row) {
        if (row < 0)
            return conv.tap(job, history, HISTORY + row);
        return row < sequence.count ? in[(size_t)row * job.in_stride] : 0;
    };
    float x[HISTORY + CONV_ROWS], old[HISTORY], last[HISTORY];
#pragma unroll
    for (int t = 0; t < HISTORY; t++)
        old[t] = blockIdx.y ? 0 : input(t - HISTORY);
    float *final_state = state_after(job.state, sequence, sequence.count);
    link.wait();
    if (channel >= job.channels)
        return;

#pragma unroll
    for (int t = 0; t < HISTORY; t++)
        last[t] = blockIdx.y ? 0 : input(sequence.count - HISTORY + t);
    for (int first = blockIdx.y * CONV_ROWS; first < sequence.count;
         first += gridDim.y * CONV_ROWS) {
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            x[i] = first ? input(first - HISTORY + i) : old[i];
        float *states[CONV_ROWS];
#pragma unroll
        for (int i = 0; i < CONV_ROWS; i++) {
            x[HISTORY + i] = input(first + i);
            bool inner = first + i + 1 < sequence.count;
            states[i] = inner ? state_after(job.state, sequence, first + i + 1) : nullptr;
        }
#pragma unroll
        for (int i = 0; i < CONV_ROWS; i++) {
            float result = conv.apply(job, x + i);
            if (first + i < sequence.count)
                job.out[(size_t)(sequence.first + first + i) * job.channels + channel] = result;
            if (states[i])
                conv.keep(job, states[i], x + i + 1);
        }
    }
    // The last slot may be the first, so the thread that read the one writes the other.
    if (blockIdx.y == 0)
        conv.keep(job, final_state, last);
}

// ---- Scan

// With the norms of q and k folded in, both rules come to this, where S is the old state:
//   u = write * v - erase * S^T k;  out = read * S^T q + overlap * u;  S = decay * S + k u^T
// Neither product with S then waits for the other.
struct scan_factors {
    float decay, write, erase, read, overlap;
    float *state; // to write after this row, or NULL
};

// SCAN_ROWS rows in shared memory, with one tile of their values.
template <int QUADS> struct scan_rows {
    float4 q[SCAN_ROWS][QUADS][KEY_LANES], k[SCAN_ROWS][QUADS][KEY_LANES];
    float v[SCAN_ROWS][STATE_TILE];
    scan_factors factors[SCAN_ROWS];
};

// `gates` is from head_gates::apply.
template <int QUADS>
DEVICE scan_factors find_factors(const scan_job &job, const key_part<QUADS> &q,
                                 const key_part<QUADS> &k, float2 gates, float *state) {
    float decay = expf(gates.x), k_scale = k.scale(job, 1), q_scale = q.scale(job, job.key_size);
    float write = gates.y * k_scale;
    return {decay,
            write,
            job.strengths ? write * k_scale * decay : 0,
            decay * q_scale,
            q.times(k) * q_scale,
            state};
}

DEVICE float4 decay_and_add(float4 state, float decay, float4 k, float u) {
    return make_float4(fmaf(k.x, u, state.x * decay), fmaf(k.y, u, state.y * decay),
                       fmaf(k.z, u, state.z * decay), fmaf(k.w, u, state.w * decay));
}

// A thread's part of a tile of the state: some keys of two columns. Neighbouring lanes have the
// same keys, so that shared memory broadcasts q and k.
template <int QUADS> struct state_columns {
    float4 quads[2][QUADS];

    static __device__ __forceinline__ int part() {
        return threadIdx.x % 32 / 4;
    }

    static __device__ __forceinline__ int first_column() {
        return 2 * (threadIdx.x % TILE_THREADS / 32 * 4 + threadIdx.x % 4);
    }

    // The lower half of a warp finishes the first column's output, and the upper the second's.
    static __device__ __forceinline__ bool finishes_second() {
        return threadIdx.x & 16;
    }

    static __device__ __forceinline__ int index(const scan_job &job, int head, int tile) {
        return state_index(job, head, 4 * part(), tile * STATE_TILE + first_column());
    }

    __device__ __forceinline__ void load(const float *state, int index) {
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++)
            quads[i / QUADS][i % QUADS] = state
                                              ? ((const float4 *)(state + index))[i * TILE_THREADS]
                                              : make_float4(0, 0, 0, 0);
    }

    __device__ __forceinline__ void store(float *state, int index) const {
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++)
            ((float4 *)(state + index))[i * TILE_THREADS] = quads[i / QUADS][i % QUADS];
    }

    // Takes in a row, and returns its output.
    __device__ __forceinline__ float advance(const scan_rows<QUADS> &rows, int row, float skip) {
        const scan_factors &factors = rows.factors[row];
        float2 v = *(const float2 *)&rows.v[row][first_column()];
        float4 k[QUADS];
        float recalled[2][2] = {}, read[2] = {}, u[2];
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            k[i] = rows.k[row][i][part()];
            recalled[0][i % 2] = dot(quads[0][i], k[i], recalled[0][i % 2]);
            recalled[1][i % 2] = dot(quads[1][i], k[i], recalled[1][i % 2]);
        }
#pragma unroll
        for (int c = 0; c < 2; c++)
            u[c] = fmaf(-factors.erase, sum_lanes<4, 16>(recalled[c][0] + recalled[c][1]),
                        factors.write * (c ? v.y : v.x));
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float4 q = rows.q[row][i][part()];
#pragma unroll
            for (int c = 0; c < 2; c++) {
                read[c] = dot(quads[c][i], q, read[c]);
                quads[c][i] = decay_and_add(quads[c][i], factors.decay, k[i], u[c]);
            }
        }
        bool second = finishes_second();
        float other = __shfl_xor_sync(ALL_LANES, second ? read[0] : read[1], 16);
        float sum = sum_lanes<4, 8>((second ? read[1] : read[0]) + other);
        return fmaf(factors.read, sum,
                    fmaf(factors.overlap, second ? u[1] : u[0], skip * (second ? v.y : v.x)));
    }
};

// A thread's share of the next SCAN_ROWS rows, on its way from memory to shared memory.
template <int QUADS> struct scan_inputs {
    head_gates gates;
    key_part<QUADS> q, k;
    float v[4];
    float *state;

    __device__ __forceinline__ void load(const scan_job &job, const sequence_span &sequence,
                                         int first) {
        int head = blockIdx.y, column = blockIdx.x * STATE_TILE + threadIdx.x % KEY_LANES * 4;
        int index = MIN(first + (int)threadIdx.x / KEY_LANES, sequence.count - 1);
        size_t row = sequence.first + index;
        size_t keys = row * job.in_stride + key_head_of(job, head) * job.key_size;
        q.load(job.q + keys);
        k.load(job.k + keys);
#pragma unroll
        for (int i = 0; i < 4; i++)
            v[i] = column < job.value_size
                       ? job.v[row * job.in_stride + head * job.value_size + column + i]
                       : 0;
        gates.load(job, head, row);
        state = state_after(job.state, sequence, index + 1);
    }

    __device__ __forceinline__ void share(const scan_job &job, scan_rows<QUADS> &rows) const {
        int row = threadIdx.x / KEY_LANES, part = threadIdx.x % KEY_LANES;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            rows.q[row][i][part] = q.quads[i];
            rows.k[row][i][part] = k.quads[i];
        }
        ((float4 *)rows.v[row])[part] = make_float4(v[0], v[1], v[2], v[3]);
        const scan_factors factors = find_factors(job, q, k, gates.apply(job), state);
        if (part == 0)
            rows.factors[row] = factors;
    }
};

// A block has one tile of a head's state. Keys are 32 * QUADS long.
template <int QUADS>
__global__ void __launch_bounds__(TILE_THREADS)
    scan_kernel(PARAMETER scan_job job, PARAMETER pdl_link link) {
    link.start();
    auto &rows = *(scan_rows<QUADS> *)shared_memory();
    const sequence_span sequence = job.state.sequences[blockIdx.z];
    state_columns<QUADS> state;
    int head = blockIdx.y, own = state.index(job, head, blockIdx.x);
    state.load(state_after(job.state, sequence, 0), own);
    scan_inputs<QUADS> inputs = {{job.step_bias[head], job.decay_rates[head]}};
    float skip = job.skips ? job.skips[head] : 0;
    int column = blockIdx.x * STATE_TILE + state.first_column() + state.finishes_second();
    int width = job.heads * job.value_size;
    bool writes = state.part() % 4 == 0 && column < job.value_size;
    float *out = job.out + (size_t)sequence.first * width + head * job.value_size + column;
    link.wait();

    inputs.load(job, sequence, 0);
    for (int first = 0; first < sequence.count; first += SCAN_ROWS) {
        __syncthreads();
        inputs.share(job, rows);
        __syncthreads();
        if (first + SCAN_ROWS < sequence.count)
            inputs.load(job, sequence, first + SCAN_ROWS);
        int count = MIN(SCAN_ROWS, sequence.count - first);
#pragma unroll 2
        for (int row = 0; row < count; row++, out += width) {
            float result = state.advance(rows, row, skip);
            if (writes)
                *out = result;
            if (float *slot = rows.factors[row].state)
                state.store(slot, own);
        }
    }
}

// ---- The convolution, the scan and the gated norm, fused

constexpr int MIXER_THREADS = MIXER_VALUE_LIMIT / STATE_TILE * TILE_THREADS;
// The first threads convolve one channel each, and the last take a column through the norm.
constexpr int CHANNEL_THREADS = MIXER_THREADS - MIXER_VALUE_LIMIT;
// What is left of an SM beside the larger block of a GEMV.
constexpr int MIXER_REGISTERS = 56;
constexpr int MIXER_ROW_LIMIT = 64; // FEW_ROWS

// A channel of the convolution with its latest inputs.
struct running_conv : conv_channel {
    float history[HISTORY];
};

// All that can wait here does, since the state takes most of the registers.
struct mixer_memory {
    float4 mixed[CHANNEL_THREADS / 4]; // the row's query, key and value
    float4 out[MIXER_VALUE_LIMIT / 4];
    float norm_weights[MIXER_VALUE_LIMIT];
    running_conv channels[CHANNEL_THREADS];
    float *slots[MIXER_ROW_LIMIT + 1][2]; // of the convolution and of the scan, before each row
    float step_bias, decay_rate, decay, strength;
    int ticket; // how many heads with the same key head had read its channels before this one
};

// Takes a row into one tile of the state, and leaves that tile's outputs in `shared`.
template <int QUADS>
DEVICE void apply_delta_rule(state_columns<QUADS> &state, mixer_memory &shared) {
    const float4 *q = shared.mixed + state.part(), *k = q + QUADS * KEY_LANES;
    int pair = (threadIdx.x / TILE_THREADS * STATE_TILE + state.first_column()) / 2;
    float sums[3] = {}, u[2];
    auto multiply = [&](float4 x, int i) {
        sums[0] = dot(state.quads[0][i], x, sums[0]);
        sums[1] = dot(state.quads[1][i], x, sums[1]);
        sums[2] = dot(x, x, sums[2]);
    };
    auto add_parts = [&] {
#pragma unroll
        for (float &sum : sums)
            sum = sum_lanes<4, 16>(sum);
    };
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        multiply(k[i * KEY_LANES], i);
    add_parts();
    float2 v = ((const float2 *)(shared.mixed + 2 * QUADS * KEY_LANES))[pair];
    float scale = key_scale(sums[2], 1), decay = shared.decay;
#pragma unroll
    for (int c = 0; c < 2; c++)
        u[c] = shared.strength * scale * fmaf(-decay * scale, sums[c], c ? v.y : v.x);
    sums[0] = sums[1] = sums[2] = 0;
    __syncwarp(); // so that k is read again, and does not hold registers
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
#pragma unroll
        for (int c = 0; c < 2; c++)
            state.quads[c][i] = decay_and_add(state.quads[c][i], decay, k[i * KEY_LANES], u[c]);
        multiply(q[i * KEY_LANES], i);
    }
    add_parts();
    scale = key_scale(sums[2], 32 * QUADS);
    if (state.part() == 0)
        ((float2 *)shared.out)[pair] = make_float2(sums[0] * scale, sums[1] * scale);
}

DEVICE void write_normalised(const gated_norm_job &job, const mixer_memory &shared, int row,
                             int column, float gate) {
    float4 x = shared.out[threadIdx.x % 32];
    float inverse = rsqrtf(__fdividef(warp_sum(dot(x, x, 0)), (float)job.span) + job.epsilon);
    float result = ((const float *)shared.out)[column] * inverse * gate;
    int at = row * job.width + blockIdx.x * job.span + column;
    if (job.out && column < job.span)
        job.out[at] = result;
    if (job.operand && column < job.span)
        job.operand[job.tiled ? operand_index(row, at - row * job.width, job.width, true) : at] =
            (uint16_t)pack_bf16(result, 0);
}

// A block takes one head of one sequence. A step of one row waits for every instruction here, so
// rows are not staged together as in the scan's own kernel.
template <int QUADS>
__global__ void __maxnreg__(MIXER_REGISTERS)
    mixer_kernel(PARAMETER mixer_job job, PARAMETER pdl_link link) {
    constexpr int KEY_SIZE = 32 * QUADS;
    mixer_memory &shared = *(mixer_memory *)shared_memory();
    link.start();
    const causal_conv_job &conv = job.conv;
    const scan_job &scan = job.scan;
    const sequence_span sequence = scan.state.sequences[blockIdx.y];
    int head = blockIdx.x, key_head = key_head_of(scan, head), thread = threadIdx.x;
    bool convolves = thread < 2 * KEY_SIZE + scan.value_size, norms = thread >= CHANNEL_THREADS;
    if (thread <= sequence.count) {
        shared.slots[thread][0] = state_after(conv.state, sequence, thread);
        shared.slots[thread][1] = state_after(scan.state, sequence, thread);
    }
    if (thread == 0)
        shared.step_bias = scan.step_bias[head], shared.decay_rate = scan.decay_rates[head];
    if (!norms)
        ((float *)shared.mixed)[thread] = 0;
    __syncthreads();
    int input = 0; // the thread's column in the input of the convolution, or in the gate
    if (convolves) {
        int part = MIN(thread / KEY_SIZE, 2);
        input = part * (scan.key_heads - 1) * KEY_SIZE + thread +
                (part < 2 ? key_head * KEY_SIZE : head * scan.value_size);
        running_conv channel = {{conv, input}};
#pragma unroll
        for (int t = 0; t < HISTORY; t++)
            channel.history[t] = channel.tap(conv, shared.slots[0][0], t);
        shared.channels[thread] = channel;
    } else if (norms) {
        input = head * scan.value_size + MIN(thread - CHANNEL_THREADS, scan.value_size - 1);
        shared.norm_weights[thread - CHANNEL_THREADS] = job.norm.weight[input];
    }
    state_columns<QUADS> state;
    int own = thread / TILE_THREADS * STATE_TILE < scan.value_size
                  ? state.index(scan, head, thread / TILE_THREADS)
                  : -1;
    state.load(own < 0 ? nullptr : shared.slots[0][1], own);
    int32_t *tickets = job.tickets + blockIdx.y * scan.key_heads + key_head;
    int stride = norms ? job.norm.gate_stride : conv.in_stride;
    const float *source = (norms ? job.norm.gate : conv.in) + sequence.first * stride + input;
    __syncthreads();
    link.wait();

#pragma unroll 1
    for (int done = 1; done <= sequence.count; done++, source += stride) {
        int row = sequence.first + done - 1;
        float in = *source;
        if (thread == MIXER_THREADS - 1) {
            head_gates gates = {shared.step_bias, shared.decay_rate};
            gates.load(scan, head, row);
            float2 applied = gates.apply(scan);
            shared.decay = __expf(applied.x), shared.strength = applied.y;
        } else if (thread == CHANNEL_THREADS && done == 1) {
            shared.ticket = atomicAdd(tickets, 1);
        }
        if (convolves) {
            running_conv &channel = shared.channels[thread];
            float x[TAP_LIMIT];
#pragma unroll
            for (int t = 0; t < TAP_LIMIT; t++)
                x[t] = t < HISTORY ? channel.history[t] : in;
            ((float *)shared.mixed)[thread] = channel.apply(conv, x);
#pragma unroll
            for (int t = 0; t < HISTORY; t++)
                channel.history[t] = x[t + 1];
            if (done < sequence.count && shared.slots[done][0])
                channel.keep(conv, shared.slots[done][0], x + 1);
        }
        __syncthreads();
        apply_delta_rule(state, shared);
        __syncthreads();
        if (int column = thread - CHANNEL_THREADS; norms)
            write_normalised(job.norm, shared, row, column,
                             activate(job.norm.activation, in) * shared.norm_weights[column]);
        if (shared.slots[done][1] && own >= 0)
            state.store(shared.slots[done][1], own);
    }
    // The last slot may be the first, and several heads read the same queries and keys from it. The
    // last of them to have done so overwrites them.
    bool last = (shared.ticket + 1) * scan.key_heads == scan.heads;
    if (convolves && (last || thread >= 2 * KEY_SIZE))
        shared.channels[thread].keep(conv, shared.slots[sequence.count][0],
                                     shared.channels[thread].history);
    if (last && thread == 0)
        *tickets = 0;
}

} // namespace

void cuda_launch_causal_conv(launcher *launcher, const causal_conv_job *job) {
    int longest = job->rows - (job->state.sequence_count - 1);
    dim3 grid(DIVIDE_UP(job->channels, CONV_THREADS),
              MIN(DIVIDE_UP(longest, CONV_ROWS), CONV_BLOCK_LIMIT), job->state.sequence_count);
    launch(launcher, causal_conv_kernel, grid, CONV_THREADS, 0, *job);
}

void cuda_launch_scan(launcher *launcher, const scan_job *job) {
    dim3 grid(DIVIDE_UP(job->value_size, STATE_TILE), job->heads, job->state.sequence_count);
    with_key_quads(*job, [&](auto quads) {
        launch(launcher, scan_kernel<quads()>, grid, TILE_THREADS, sizeof(scan_rows<quads()>),
               *job);
    });
}

void cuda_launch_mixer(launcher *launcher, const mixer_job *job) {
    dim3 grid(job->scan.heads, job->scan.state.sequence_count);
    with_key_quads(job->scan, [&](auto quads) {
        launch(launcher, mixer_kernel<quads()>, grid, MIXER_THREADS, sizeof(mixer_memory), *job);
    });
}

// The scan of a prompt, on the tensor cores, in chunks of 16 rows.
//
// Let S be the state before a chunk, and g[i] the sum of the log decays up to its row i. Each row
// adds k[i] u[i]^T to the state. With D[i][j] = exp(g[i] - g[j]) for j <= i, and 0 above:
//   R = V - exp(g) K S        (or V alone in Mamba-2's rule)
//   U = (D * T) R             where T inverts I + the strengths times the lower triangle of K K^T
//   out = exp(g) Q S + (D * (the lower triangle of Q K^T) T) R
//   the state after row i = exp(g[i]) S + K^T (D[i] U)
// The two small matrices do not depend on S, so one kernel makes them for all chunks at once. A
// second walks the chunks, with S in the tensor cores' accumulators. Every operand is split into
// two bf16 terms, which keep 16 bits.
#include "backends/cuda/kernels/scan.cuh"

namespace {

constexpr int THREADS = TILE_THREADS, CHUNK = 16, STAGES = 4;
static_assert(CHUNK == SCAN_ROWS);

// A matrix of 16 by 16 as the operand of an mma.
struct terms {
    uint32_t high[4], low[4];
};

// The same in memory. Each term is four blocks of 8 by 8, in reading order, and a uint4 is a row of
// a block.
struct panel {
    uint4 high[32], low[32];

    static __device__ __forceinline__ int place(int row, int column) {
        return row / 8 * 16 + column / 8 * 8 + row % 8;
    }

    // To multiply by its transpose; or with `left`, to be multiplied.
    __device__ __forceinline__ terms load(bool left = false) const {
        int lane = threadIdx.x % 32, at = left ? place(lane % 16, lane / 16 * 8) : lane;
        terms loaded;
        load_matrices(loaded.high, high + at);
        load_matrices(loaded.low, low + at);
        return loaded;
    }

    // To multiply by it as it is.
    __device__ __forceinline__ terms load_right() const {
        int lane = threadIdx.x % 32, at = place(lane % 16, lane / 16 * 8);
        terms loaded;
        load_transposed(loaded.high, high + at);
        load_transposed(loaded.low, low + at);
        return loaded;
    }
};

// In lane 4g + t, [n][e] is row g + 8 * (e / 2) and column 8n + 2t + e % 2.
typedef float square[2][4];

DEVICE void split_pair(float first, float second, uint32_t &high, uint32_t &low) {
    high = pack_bf16(first, second);
    float2 kept = unpack_bf16(high);
    low = pack_bf16(first - kept.x, second - kept.y);
}

DEVICE terms split(const square &x) {
    terms parts;
#pragma unroll
    for (int i = 0; i < 4; i++)
        split_pair(x[i / 2][i % 2 * 2], x[i / 2][i % 2 * 2 + 1], parts.high[i], parts.low[i]);
    return parts;
}

DEVICE void multiply(square &sums, const terms &a, const terms &b) {
#pragma unroll
    for (int i = 0; i < 6; i++) {
        const uint32_t *right = (i / 2 == 1 ? b.low : b.high) + i % 2 * 2;
        mma_bf16(sums[i % 2], i < 2 ? a.low : a.high, right[0], right[1], 1);
    }
}

// A chunk of one key head, normalised. A panel has all rows, and 16 elements of each.
template <int QUADS> struct chunk_keys { panel k[2 * QUADS], q[2 * QUADS]; };

// A chunk of one head.
struct chunk_factors {
    panel to_update, to_output; // what R is multiplied by, transposed
    float log_decays[CHUNK];    // g, to base 2
    uint32_t slots;             // a bit for each row after which the state is stored
};

// Every sequence starts a chunk, so the numbering leaves room for one short chunk in each.
SHARED_CODE int first_chunk(int first_row, int sequence) {
    return first_row / CHUNK + sequence;
}

SHARED_CODE int count_chunks(const chunked_scan_job &job) {
    return first_chunk(job.rows, job.scan.state.sequence_count);
}

template <int QUADS>
DEVICE chunk_keys<QUADS> *keys_of(const chunked_scan_job &job, int chunk, int key_head) {
    return (chunk_keys<QUADS> *)job.chunks + (size_t)chunk * job.scan.key_heads + key_head;
}

template <int QUADS>
DEVICE chunk_factors *factors_of(const chunked_scan_job &job, int chunk, int head) {
    return (chunk_factors *)keys_of<QUADS>(job, count_chunks(job), 0) +
           (size_t)chunk * job.scan.heads + head;
}

// ---- Preparing the chunks

DEVICE int find_sequence(const state_view &state, int chunk) {
    int low = 0;
    for (int high = state.sequence_count; high - low > 1;) {
        int middle = (low + high) / 2;
        (first_chunk(state.sequences[middle].first, middle) <= chunk ? low : high) = middle;
    }
    return low;
}

template <int QUADS>
DEVICE void write_panels(const key_part<QUADS> &part, float scale, panel *near, panel *far) {
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        int key = 4 * (i * KEY_LANES + threadIdx.x % KEY_LANES);
        int at = 2 * panel::place(threadIdx.x / KEY_LANES, key % 16) + key / 4 % 2;
        const float4 &x = part.quads[i];
        uint2 high, low;
        split_pair(x.x * scale, x.y * scale, high.x, low.x);
        split_pair(x.z * scale, x.w * scale, high.y, low.y);
        ((uint2 *)near[key / 16].high)[at] = ((uint2 *)far[key / 16].high)[at] = high;
        ((uint2 *)near[key / 16].low)[at] = ((uint2 *)far[key / 16].low)[at] = low;
    }
}

DEVICE void write_row(panel &to, int row, const float (&x)[CHUNK]) {
#pragma unroll
    for (int column = 0; column < CHUNK; column += 8) {
        uint4 high, low;
        split_pair(x[column], x[column + 1], high.x, low.x);
        split_pair(x[column + 2], x[column + 3], high.y, low.y);
        split_pair(x[column + 4], x[column + 5], high.z, low.z);
        split_pair(x[column + 6], x[column + 7], high.w, low.w);
        to.high[panel::place(row, column)] = high;
        to.low[panel::place(row, column)] = low;
    }
}

template <int QUADS> struct chunk_products {
    chunk_keys<QUADS> keys;
    float with_keys[2][CHUNK][CHUNK]; // K K^T and Q K^T
};

// Sixteen lanes take one head. Each has the gates of one row, and finds that column of T by forward
// substitution.
DEVICE void make_factors(const float (&products)[2][CHUNK][CHUNK], float2 gates, bool erases,
                         chunk_factors *to) {
    int own = threadIdx.x % CHUNK;
    float log_decay = gates.x * (float)M_LOG2E, t[CHUNK], update[CHUNK], output[CHUNK];
#pragma unroll
    for (int distance = 1; distance < CHUNK; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, log_decay, distance);
        log_decay += own >= distance ? earlier : 0;
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        float recalled = 0, read = 0;
#pragma unroll
        for (int j = 0; j < i; j++) {
            recalled = fmaf(products[0][i][j], t[j], recalled);
            read = fmaf(products[1][i][j], t[j], read);
        }
        t[i] = __shfl_sync(ALL_LANES, gates.y, i, CHUNK) * (i == own ? 1 : erases ? -recalled : 0);
        float decay = fast_exp2(fminf(__shfl_sync(ALL_LANES, log_decay, i, CHUNK) - log_decay, 0));
        update[i] = decay * t[i];
        output[i] = decay * fmaf(products[1][i][i], t[i], read);
    }
    if (!to)
        return;
    write_row(to->to_update, own, update);
    write_row(to->to_output, own, output);
    to->log_decays[own] = log_decay;
}

// A block takes one chunk of one key head. Rows past the sequence's end neither decay nor write.
template <int QUADS>
__global__ void __launch_bounds__(THREADS)
    prepare_chunks_kernel(PARAMETER chunked_scan_job job, PARAMETER pdl_link link) {
    link.start();
    const scan_job &scan = job.scan;
    auto &shared = *(chunk_products<QUADS> *)shared_memory();
    int key_head = blockIdx.x, chunk = blockIdx.y, index = find_sequence(scan.state, chunk);
    const sequence_span sequence = scan.state.sequences[index];
    int first = (chunk - first_chunk(sequence.first, index)) * CHUNK;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = first + lane % CHUNK;
    bool present = own < sequence.count;
    uint32_t slots =
        __ballot_sync(ALL_LANES, present && state_after(scan.state, sequence, own + 1)) & 0xffff;
    link.wait();
    if (first >= sequence.count)
        return;

    size_t row = sequence.first + min(first + (int)threadIdx.x / KEY_LANES, sequence.count - 1);
    key_part<QUADS> q, k;
    q.load(scan.q + row * scan.in_stride + key_head * scan.key_size);
    k.load(scan.k + row * scan.in_stride + key_head * scan.key_size);
    chunk_keys<QUADS> *keys = keys_of<QUADS>(job, chunk, key_head);
    write_panels(q, q.scale(scan, scan.key_size), shared.keys.q, keys->q);
    write_panels(k, k.scale(scan, 1), shared.keys.k, keys->k);
    __syncthreads();
    if (warp < 2) {
        square sums = {};
#pragma unroll
        for (int step = 0; step < 2 * QUADS; step++)
            multiply(sums, (warp ? shared.keys.q : shared.keys.k)[step].load(true),
                     shared.keys.k[step].load());
#pragma unroll
        for (int i = 0; i < 8; i++)
            shared.with_keys[warp][lane / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
                sums[i / 4][i % 4];
    }
    __syncthreads();
    int sharers = scan.heads / scan.key_heads;
#pragma unroll 1
    for (int pair = 2 * warp; pair < sharers; pair += THREADS / CHUNK) {
        int sharer = min(pair + lane / CHUNK, sharers - 1);
        int head =
            scan.tiled_heads ? sharer * scan.key_heads + key_head : key_head * sharers + sharer;
        head_gates gates = {scan.step_bias[head], scan.decay_rates[head]};
        gates.load(scan, head, sequence.first + min(own, sequence.count - 1));
        chunk_factors *factors =
            pair + lane / CHUNK < sharers ? factors_of<QUADS>(job, chunk, head) : nullptr;
        make_factors(shared.with_keys, present ? gates.apply(scan) : make_float2(0, 0),
                     scan.strengths, factors);
        if (factors && lane % CHUNK == 0)
            factors->slots = slots;
    }
}

// ---- Walking the chunks

template <int QUADS> struct stage {
    chunk_keys<QUADS> keys;
    chunk_factors factors;
    float v[CHUNK][STATE_TILE + 4]; // padded, to spread rows over the banks
};

template <int QUADS> struct walk_memory {
    stage<QUADS> stages[STAGES];
    float4 traded[3][THREADS];
};

template <class Type> DEVICE void request(Type &to, const Type *from) {
    constexpr int PIECES = sizeof(Type) / 16;
#pragma unroll
    for (int first = 0; first < PIECES; first += THREADS)
        copy_async_if(first + THREADS <= PIECES || first + threadIdx.x < PIECES,
                      (uint4 *)&to + first + threadIdx.x,
                      (const uint4 *)from + first + threadIdx.x);
}

// A warp's part of the transposed state: 16 columns, and one half of the keys. Row g + 8i of a
// square is column 2g + i of those, so that a lane has two adjacent columns.
template <int QUADS> struct state_part {
    square squares[QUADS];

    static __device__ __forceinline__ int first_step() {
        return threadIdx.x / 32 % 2 * QUADS;
    }

    static __device__ __forceinline__ int column() {
        return threadIdx.x / 64 * 16 + threadIdx.x % 32 / 4 * 2;
    }

    // Calls `use(pair of registers, its index in memory)` for each.
    template <class Use> __device__ __forceinline__ void visit(const scan_job &job, Use use) {
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++)
            use(squares[i / 4][i / 2 % 2] + i % 2 * 2,
                state_index(job, blockIdx.y, 16 * first_step() + i / 2 * 8 + threadIdx.x % 4 * 2,
                            blockIdx.x * STATE_TILE + column() + i % 2));
    }

    // Takes the state from before a chunk to after its row `last`. `own` is g for the lane's rows.
    __device__ __forceinline__ void advance(const stage<QUADS> &chunk, const square &updates,
                                            const float (&own)[4], int last) {
        float log_decay = chunk.factors.log_decays[last], decay = fast_exp2(log_decay);
        square decayed;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            bool seen = i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2 <= last;
            float factor = seen ? fast_exp2(log_decay - own[i]) : 0;
            decayed[i / 2][i % 2] = updates[i / 2][i % 2] * factor;
            decayed[i / 2][i % 2 + 2] = updates[i / 2][i % 2 + 2] * factor;
        }
        const terms left = split(decayed);
#pragma unroll
        for (int step = 0; step < QUADS; step++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                squares[step][i / 4][i % 4] *= decay;
            multiply(squares[step], left, chunk.keys.k[first_step() + step].load_right());
        }
    }
};

DEVICE float4 as_quad(const float (&x)[4]) {
    return make_float4(x[0], x[1], x[2], x[3]);
}

DEVICE void add_quad(float (&x)[4], float4 other) {
    x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
}

// A block takes one tile of a head's state through a sequence. Two warps share each column: they
// trade their sums over the keys, and each then writes half of the rows.
template <int QUADS>
__global__ void __launch_bounds__(THREADS)
    walk_chunks_kernel(PARAMETER chunked_scan_job job, PARAMETER pdl_link link) {
    link.start();
    const scan_job &scan = job.scan;
    auto &shared = *(walk_memory<QUADS> *)shared_memory();
    const sequence_span sequence = scan.state.sequences[blockIdx.z];
    int head = blockIdx.y, width = scan.heads * scan.value_size, lane_row = threadIdx.x % 4 * 2;
    int half = threadIdx.x / 32 % 2;
    state_part<QUADS> state = {};
    if (const float *from = state_after(scan.state, sequence, 0))
        state.visit(scan, [&](float *pair, int at) { pair[0] = from[at], pair[1] = from[at + 1]; });
    float skip = scan.skips ? scan.skips[head] : 0;

    int start = first_chunk(sequence.first, blockIdx.z), requested = 0;
    int copied_row = threadIdx.x / 8, copied_column = blockIdx.x * STATE_TILE + threadIdx.x % 8 * 4;
    const chunk_keys<QUADS> *keys = keys_of<QUADS>(job, start, key_head_of(scan, head));
    const chunk_factors *factors = factors_of<QUADS>(job, start, head);
    const float *values = scan.v + (size_t)(sequence.first + copied_row) * scan.in_stride +
                          head * scan.value_size + copied_column;
    auto request_chunk = [&](stage<QUADS> &to) {
        if (requested < sequence.count) {
            bool present =
                requested + copied_row < sequence.count && copied_column < scan.value_size;
            request(to.keys, keys);
            request(to.factors, factors);
            copy_async(&to.v[copied_row][threadIdx.x % 8 * 4], present ? values : scan.v, present);
        }
        copy_commit();
        requested += CHUNK, keys += scan.key_heads, factors += scan.heads;
        values += CHUNK * scan.in_stride;
    };
    int column = blockIdx.x * STATE_TILE + state.column();
    float *out = scan.out + (size_t)sequence.first * width + head * scan.value_size + column;
    link.wait();
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++)
        request_chunk(shared.stages[i]);

#pragma unroll 1
    for (int first = 0, turn = 0; first < sequence.count; first += CHUNK, turn++) {
        const stage<QUADS> &chunk = shared.stages[turn % STAGES];
        terms parts[QUADS];
#pragma unroll
        for (int step = 0; step < QUADS; step++)
            parts[step] = split(state.squares[step]);
        copy_wait<STAGES - 2>();
        __syncthreads();
        square recalled = {}, read = {};
#pragma unroll
        for (int step = 0; step < QUADS; step++) {
            multiply(recalled, parts[step], chunk.keys.k[state.first_step() + step].load());
            multiply(read, parts[step], chunk.keys.q[state.first_step() + step].load());
        }
        request_chunk(shared.stages[(turn + STAGES - 1) % STAGES]);
        const terms to_update = chunk.factors.to_update.load_right(),
                    to_output = chunk.factors.to_output.load_right();
        uint32_t slots = chunk.factors.slots;
        float log_decays[4], decays[4];
        square v, rest, updates = {}, added = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = i / 2 * 8 + lane_row + i % 2;
            float2 pair = *(const float2 *)&chunk.v[row][state.column()];
            v[i / 2][i % 2] = pair.x, v[i / 2][i % 2 + 2] = pair.y;
            decays[i] = fast_exp2(log_decays[i] = chunk.factors.log_decays[row]);
        }
        shared.traded[0][threadIdx.x] = as_quad(recalled[0]);
        shared.traded[1][threadIdx.x] = as_quad(recalled[1]);
        shared.traded[2][threadIdx.x] = half ? as_quad(read[0]) : as_quad(read[1]);
        __syncthreads();
        add_quad(recalled[0], shared.traded[0][threadIdx.x ^ 32]);
        add_quad(recalled[1], shared.traded[1][threadIdx.x ^ 32]);
        float4 other_read = shared.traded[2][threadIdx.x ^ 32];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float erased = scan.strengths ? decays[i / 4 * 2 + i % 2] : 0;
            rest[i / 4][i % 4] = fmaf(-erased, recalled[i / 4][i % 4], v[i / 4][i % 4]);
        }
        const terms left = split(rest);
        multiply(updates, left, to_update);
        multiply(added, left, to_output);
#pragma unroll 1
        for (int row = 0; slots >> row; row++) {
            if (!(slots >> row & 1))
                continue;
            state_part<QUADS> kept = state;
            float *to = state_after(scan.state, sequence, first + row + 1);
            kept.advance(chunk, updates, log_decays, row);
            kept.visit(scan, [&](const float *pair, int at) {
                *(float2 *)(to + at) = make_float2(pair[0], pair[1]);
            });
        }
        state.advance(chunk, updates, log_decays, CHUNK - 1);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            add_quad(read[n], other_read);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                auto result = [&](int e) {
                    return fmaf(decays[2 * n + i], read[n][e], fmaf(skip, v[n][e], added[n][e]));
                };
                int row = first + 8 * n + lane_row + i;
                if (n == half && row < sequence.count && column < scan.value_size)
                    *(float2 *)(out + (size_t)row * width) = make_float2(result(i), result(i + 2));
            }
        }
    }
}

} // namespace

size_t cuda_scan_chunks_size(const chunked_scan_job *job) {
    size_t keys = sizeof(chunk_keys<1>) * (job->scan.key_size / 32) * job->scan.key_heads;
    return count_chunks(*job) * (keys + sizeof(chunk_factors) * job->scan.heads);
}

void cuda_launch_chunked_scan(launcher *launcher, const chunked_scan_job *job) {
    const scan_job &scan = job->scan;
    dim3 tiles(DIVIDE_UP(scan.value_size, STATE_TILE), scan.heads, scan.state.sequence_count);
    with_key_quads(scan, [&](auto quads) {
        launch(launcher, prepare_chunks_kernel<quads()>, dim3(scan.key_heads, count_chunks(*job)),
               THREADS, sizeof(chunk_products<quads()>), *job);
        // Blocks that start early would crowd on the SMs that happen to have room.
        launcher->may_overlap = false;
        launch(launcher, walk_chunks_kernel<quads()>, tiles, THREADS, sizeof(walk_memory<quads()>),
               *job);
    });
}

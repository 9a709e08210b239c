// The interface between the host code and the kernels: each kernel's parameters (its job), and the
// function that launches it. Plain C, read by both compilers. docs/internals/cuda.md explains the
// layouts.
//
// A product is a matrix multiplication of weights by rows of activations. Five kernels do it:
// `gemv` for up to four rows, `narrow` (wgmma) or `batch` (mma) for a few more, and `wide` (wgmma)
// or `int8` for many.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_JOBS_H
#define QUERN_BACKENDS_CUDA_KERNELS_JOBS_H

#include "backends/gpu/device_types.h"

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The features of a GPU, limited to those that this build has code for.
struct gpu {
    int sm_count;
    int shared_bytes;    // the most that one block may have
    int sm_shared_bytes; // of all the blocks on an SM
    int l2_bytes;
    int cluster_limit; // blocks in a cluster, whatever their shared memory
    int grid_limits[3];
    bool bf16;       // and at least 99 KiB of shared memory: sm_80 and later
    bool overlaps;   // programmatic dependent launch (PDL) and TMA: sm_90 and later
    bool warpgroups; // wgmma: sm_90a alone
    // With HBM, weights arrive faster than an SM can work out compact scales, and memory is less
    // scarce. So those scales are multiplied out while packing.
    bool expands_scales;
    // Under a profile the limits above are another card's. These are then that card's threads and
    // blocks on an SM, and the shared memory of a real SM; otherwise they are 0.
    int profile_threads, profile_blocks, real_shared_bytes;
};

// The most that a launch may ask for. The rest is left for the kernel's static shared memory.
static inline int cuda_dynamic_shared_limit(const struct gpu *gpu) {
    return gpu->shared_bytes - 2048;
}

// A timestamp for profiles: when a kernel's input became ready, on the device's clock.
struct stamp {
    uint64_t nanoseconds;
    int64_t op;
};

// The state of a series of launches on one stream. After a failure, later launches do nothing.
struct launcher {
    const struct gpu *gpu;
    cudaStream_t stream;
    cudaError_t error;
    bool dry_run;         // launch nothing
    bool preloads;        // in a dry run, load each kernel and check the launch against the limits
    bool may_overlap;     // PDL: the next kernel may start while the previous one runs
    bool fence;           // the next kernel waits before it lets its own successor start
    struct stamp *stamps; // NULL, or where the next kernel leaves its stamp
    int op;
    int count, gemvs;     // launches, and those of the GEMV
    const char *exceeded; // NULL, or the limit that a launch of `exceeding_op` exceeds
    int exceeding_op;
};

// Loads a kernel without launching it, and notes the first limit of the GPU that it would exceed.
void cuda_preload(struct launcher *launcher, const void *kernel, const cudaLaunchConfig_t *config);

// Under a profile, makes a launch claim enough shared memory that an SM holds no more of its blocks
// than the card's would.
cudaError_t cuda_limit_occupancy(const struct gpu *gpu, const void *kernel,
                                 cudaLaunchConfig_t *config);

// Weights

// A tile is 16 rows by 64 columns of a matrix, and a strip is all the tiles of 16 rows.
enum { TILE_ROWS = 16, TILE_COLUMNS = 64 };
// `format.code` is the number of bits in a weight, or CODE_TABLE for 4 bits that index a table.
// CODE_COMPACT is added if the scales are those of `struct compact_scales`, and not a bf16 each.
// CODE_OCTETS and CODE_QUARTETS are vector codes of 8 and 4 weights, and always compact. CODE_FP8
// is arranged as 8 bits are, and never compact. CODE_SIGNS is one bit for -1 or 1, and compact.
enum {
    CODE_TABLE = 1,
    CODE_OCTETS = 9,
    CODE_QUARTETS,
    CODE_FP8,
    CODE_SIGNS,
    CODE_BF16 = 16,
    CODE_COMPACT = 32
};
// Quantised weights are decoded to 2^-WEIGHT_SHIFT times their value. A code's bits, read as bf16,
// are worth code * 2^-CODE_SHIFT.
enum { WEIGHT_SHIFT = 32, CODE_SHIFT = 133 };
// Likewise for an E4M3 whose exponent and mantissa are moved into place.
enum { FP8_SHIFT = 120 };

// Scales as small as the file's. For each pair of rows and each group, a tile has an entry of up to
// four fields: two sub-scales, and perhaps two sub-offsets. Several tiles share a header, which has
// 16 float16 super-scales, and perhaps 16 super-offsets. The scale or offset of field i is
//   (factors[i] * float_bits(rotate_right(entry, rotations[i]) & mask | exponent) + biases[i]) *
//   super
struct compact_scales {
    int entry_bits;
    uint32_t mask, exponent;
    int rotations[4];
    float factors[4], biases[4];
    float table_gain; // multiplies the super-scales of codes with a table
};

// The planes of a tile of vector codes (tensor/codebook.h). A lane's entries are numbered through
// its first row and then its second, and so are its four runs of 8 signs.
//
//   indices  the low byte of each entry's
//   signs    a word for each lane. Run k is bit k of the nibbles, in the order of an entry's fields
//   tops     `lane_top_bits` for each lane, with `top_bits` more of each index
//
// IQ1 has no plane of signs: each run has one, in bit 12 + k of the tops.
struct vector_codes {
    int first;             // of the codebook's entries
    int signs_at, tops_at; // 0 for a plane that is absent
    int top_bits, lane_top_bits;
    uint32_t top_mask;
};

// A strip is its tiles, and then their headers. A tile is planes of codes, and then its scales.
struct format {
    int code;
    int tile_bytes;
    int header_bytes, header_shift; // a header serves 1 << header_shift tiles
    int terms;              // 2 for float32: a bf16 strip, then a strip of its rounding errors
    int group_shift;        // a scale serves 16 << group_shift columns
    int offsets_at;         // within a tile; that of the scales when offsets follow from them
    int has_offsets;        // of their own
    uint32_t offset_factor; // two bf16 that multiply what is at offsets_at
    uint32_t table[4];      // 16 levels, plus 128
    struct compact_scales compact;
    struct vector_codes vectors;
};

#ifdef __CUDACC__
#define SHARED_CODE static __host__ __device__ __forceinline__
#else
#define SHARED_CODE static inline
#endif

SHARED_CODE int strip_bytes(const struct format *format, int tiles) {
    int headers = (tiles + (1 << format->header_shift) - 1) >> format->header_shift;
    return tiles * format->tile_bytes + headers * format->header_bytes;
}

// Split-K: a strip's columns are summed in slices, one for each warp, and the slices are then added
// in order. Their number depends on the matrix alone, so a row has the same bits in any batch.
enum { SLICE_LIMIT = 8 };

SHARED_CODE int slice_shift(int tiles) {
    return tiles >= 12 ? 3 : tiles >= 4 ? 2 : 0;
}

SHARED_CODE int slice_start(int tiles, int slice) {
    return slice * tiles >> slice_shift(tiles);
}

// An operand is the bf16 input of a product, with its columns padded by zeros to whole tiles. It is
// row-major, or `tiled` for wgmma in blocks of this many rows.
enum { WIDE_ROWS = 128 };

// The start of a step

enum { COPY_LIMIT = 6, ROPE_LIMIT = 4 };

// A step's first kernel: copies the batch from pinned memory, and fills the tables for RoPE.
struct begin_job {
    struct {
        const void *from;
        void *to;
        size_t size; // rounded up to 16
    } copies[COPY_LIMIT];
    struct {
        const float *frequencies;
        float *rotations; // [rows][pairs][cosine, sine]
        int pairs, shift, growth_period;
        float magnitude, growth;
        bool planar, multimodal;
        int sections[2];
    } ropes[ROPE_LIMIT];
    int copy_count, rope_count, rows;
    const struct row *host_rows; // on the device if no memory could be pinned
};

// Row by row

struct embed_job {
    struct format format;
    const uint8_t *weights;
    const struct row *batch;
    float *out;
    int rows, width;
    float scale;
};

// out[r] = in[batch[r].index]
struct gather_job {
    const float *in;
    const struct row *batch;
    float *out;
    int rows, width;
};

// Rounds floats to an operand.
struct convert_job {
    const float *in;
    const int32_t *sources; // NULL, or each row's row of `in`; negative to skip it
    uint16_t *operand;
    int rows, width;
    bool tiled;
    bool split; // rows 2r and 2r + 1 are row r in bf16, and its rounding error
};

struct norm_step {
    const float *in; // NULL for the previous step's result
    const float *weight, *addend;
    float *out;        // or NULL
    uint16_t *operand; // or NULL
    float epsilon, scale;
    bool adds_previous; // the addend is the previous step's result
};

struct norm_job {
    struct norm_step step;
    int rows, width, span;
};

// A chain: consecutive RMS norms of whole rows, fused so that the row stays in registers. The width
// is a multiple of TILE_COLUMNS.
enum { CHAIN_LIMIT = 4, CHAIN_WIDTH_LIMIT = 6144 };
struct chain_job {
    struct norm_step steps[CHAIN_LIMIT];
    int count, rows, width;
    bool tiled;
    bool split;          // as in convert_job
    uint16_t *converted; // NULL, or a tiled operand for the final result; only in the chain kernel
};

// Attention

enum { HEADS_PER_BLOCK = 8, SPLIT_LIMIT = 128 };
enum { SPAN_ROWS = 128 }; // the most in a `struct row_span`

// Queries, keys or values, with the norm and the RoPE that are applied to each head.
struct heads {
    const float *in; // [rows][count][size]
    const float *weight;
    const float *rotations;
    int count, size, pairs;
    float epsilon;
    bool normalise;
};

// One layer's part of the paged KV cache. In a page it is [keys, values][heads], or only keys if it
// is latent. A head is float16 [CACHE_PAGE][size], or quantised as cache_head.cuh says.
struct cache_view {
    const struct row *batch;
    uint8_t *const *pages;
    size_t offset;
    int pool, heads, size, value_size;
    int bits; // 0 for float16
    bool latent;
    int window; // 0 for none
    int ahead;  // with a window, the most later positions that a row sees
};

// Applies norm and RoPE, and writes keys and values to the cache (2 planes), or queries to
// `queries` (1 plane).
struct store_job {
    struct cache_view cache;
    struct heads heads[2];
    uint16_t *queries; // [rows][heads][query_size]
    int rows, planes, query_size;
};

// Split-KV attention (flash decoding) cuts a row's context into splits. These are the partial
// results, which a merge then combines.
struct splits {
    uint16_t *means; // float16 [rows][capacity][heads][size]
    float *log_sums; // [rows][capacity][heads], to base 2
    int tile_shift;  // a split is whole tiles of 1 << tile_shift positions
    int limit;       // a row has at most this many splits, whatever the batch
    int capacity;    // and in this batch, at most this many
    int heads;
    // Sparse attention cuts up only the positions that a row sees: at most `budget` in whole blocks
    // of 1 << block_shift, and those of the unfinished block. Otherwise `budget` is 0.
    int budget, block_shift;
};

struct attend_job {
    struct cache_view cache;
    struct heads query;
    struct heads stored[2]; // the row's own key and value, if `stores`
    const float *sinks;     // [heads], or NULL
    struct splits splits;
    int rows;
    float scale;      // times log2(e)
    bool decode_only; // each sequence has one row, so its other positions were stored by earlier
                      // steps
    bool stores;
    const float *blocks; // the out of an OP_INDEX, or NULL to see every position
};

// An OP_INDEX. Its first kernel takes all rows, and the others `rows` from `first_row` on.
struct index_job {
    struct cache_view cache; // its batch, pages, offset and pool
    struct heads query, key;
    float *queries; // transformed: [all rows][heads][size]
    float *scores;  // [rows][score_stride]
    float *out;
    int first_row, rows, score_stride;
    int block_size, chosen;
    int page_rotations; // as in `struct index_page`
};

// An OP_FOLD, OP_SPREAD or OP_MATCH.
struct streams_job {
    const float *in;
    const float *other; // the addend, or what is matched
    const float *gates;
    float *out;
    uint16_t *operand;
    int rows, streams, span;
    float gain;
    bool tiled;
};

struct attention_output {
    float *out;        // or NULL
    uint16_t *operand; // or NULL
    bool tiled;
};

struct merge_job {
    struct cache_view cache;
    struct splits splits;
    struct attention_output output;
    int rows;
};

struct flash_job {
    struct cache_view cache;
    const uint16_t *queries;
    const struct row_span *spans;
    struct attention_output output;
    int span_count, heads;
    float scale; // times log2(e)
    int query_size;
    const float *sinks; // [heads], or NULL
};

// Products

enum { PART_LIMIT = 4 };

struct product_part {
    uintptr_t weights; // an address, or an offset in an expert's slot
    const float *bias;
    float *out;        // or NULL
    uint16_t *operand; // or NULL
    int width;
    int strips; // a multiple of 4
};

// Up to PART_LIMIT matrices that share an input, such as Q, K and V. If `gated`, the parts are the
// gate and the up of a SwiGLU or GeGLU, and the result goes to the gate's output.
struct product_job {
    struct format format;
    struct product_part parts[PART_LIMIT];
    const uint16_t *in;
    const float *multiplier, *addend; // for all parts; or NULL
    int multiplier_stride;
    int rows, tiles, strips;
    int strip_stride; // in bytes
    int activation;
    bool gated;
    bool sliced;    // split-K: each slice of the columns has blocks of its own
    bool clustered; // slices are added within a cluster; else out is [slices][rows][width]
    // For experts, a grouped GEMM: each group of `group_rows` rows has its own matrices, and
    // a gate's and an up's biases are [experts][width].
    const uint8_t *const *slots;
    int32_t *groups;        // their count, then each one's expert
    const int32_t *sources; // [rows]; negative for the padding at the end of a group
    int group_rows;
    bool groups_ready; // `groups` may be read before the PDL wait
    // Only for the wide kernel:
    bool gathers;    // row r is row sources[r] of `in`
    bool rounds_out; // `out` is bf16, with no bias or addend
};

// Rounds a product's input to int8, with a scale for every 32 values, as the int8 kernel reads it.
struct quantise_job {
    const uint16_t *operand; // row-major; or NULL to read `floats`
    const float *floats;     // [rows][width], or with `sources` each row's own
    const int32_t *sources;  // NULL, or as in product_job
    uint8_t *out;            // cuda_int8_size bytes
    int rows, width;
    int group_shift; // from cuda_int8_group_shift
    bool sums;       // for weights with offsets
};

struct int8_job {
    struct product_job product;
    const uint8_t *in;
    int slices; // split-K, if above 1: out is then [slices][rows][width]
};

// The router's top-k, as op_route defines it.
struct choose_job {
    const float *scores; // [rows][2][stride]; a score is the sum of its terms
    const float *expert_scales, *bias, *choice_bias;
    float *route;
    int rows, stride, terms, experts, used, groups, groups_used;
    bool normalise, sigmoid;
};

enum { WARP_EXPERT_LIMIT = 256, WARP_USED_LIMIT = 32 };

// Whether one warp can make the choice, so that it may be fused into a product.
static inline bool cuda_warp_chooses(const struct choose_job *job) {
    return !job->sigmoid && !job->groups && job->experts <= WARP_EXPERT_LIMIT &&
           job->used <= WARP_USED_LIMIT;
}

// Bytes to bring into the L2 cache. Both numbers are multiples of 256.
struct prefetch {
    const uint8_t *from;
    int bytes;
};

enum { GEMV_ROWS = 4 };

// A product for one row of the batch, or a dense one for up to GEMV_ROWS. With one row, the chain
// of norms or the merge that makes its input may be fused into it. `product.rows` is a multiple of
// `rows` for a `split` input, or for the row's experts.
struct gemv_job {
    struct product_job product;
    struct chain_job chain; // if its count is not 0
    struct merge_job merge; // if its rows are not 0
    // If its rows are not 0, a product of experts makes this choice, and does not read `route`.
    struct choose_job choose;
    struct prefetch prefetch;
    const float *route;
    int rows;          // of the batch
    bool route_ready;  // `route` or the scores may be read before the PDL wait
    bool split;        // as in convert_job
    bool shares_input; // every row reads the operand's first
};

// A product's epilogue as a kernel of its own: adds the split-K slices, then applies the bias, the
// activation and the addend.
struct finish_job {
    struct product_job product;
    const float *sums[PART_LIMIT]; // [slices][rows][width in whole tiles]
    const float *route;            // as in gemv_job, for experts without groups
    int slices;
    bool tiled;
};

// A product with a matrix for each head. Each head's rows are padded to whole groups.
struct heads_job {
    const float *in, *results;
    float *out;
    const uint8_t *weights;
    size_t head_bytes;
    // What the product reads, as in product_job and gemv_job.
    uint16_t *operand;
    const uint8_t **slots;
    int32_t *groups;
    float *route;
    int rows, heads, head_rows, group_rows, columns, outputs, passed;
    bool tiled;
};

// Experts

// Sorts the choices of all rows into groups of one expert each.
struct group_job {
    const float *route;
    int32_t *groups;  // as in product_job
    int32_t *sources; // [capacity], as in convert_job
    int32_t *places;  // [rows][used]: where each choice went
    int rows, used, experts, group_rows, capacity;
};

struct row_gate_job {
    const float *in, *gate, *weights, *addend;
    float *out;
    int rows, width, gate_width;
};

// out = addend + the weighted sum of each row's experts.
struct combine_job {
    const float *route, *results, *addend;
    const float *biases;   // [experts][width], to add to the results; or NULL
    const int32_t *places; // NULL for one row, whose results are in order
    float *out;
    int rows, used, width, stride;
    struct row_gate_job gate; // if its rows are not 0, its gated input is added to `addend`
    struct choose_job choose; // likewise, this choice is made here, and its route written
    bool rounded;             // the results are bf16
};

// Images and audio; program.h defines the ops

struct bounds {
    float low, high;
};

struct map_job {
    const float *in, *multiplier, *addend;
    float *out;
    size_t count; // of elements
    struct bounds input_bounds, multiplier_bounds, result_bounds;
    int activation;
};

struct permute_job {
    const float *in, *order;
    float *out;
    int rows, width;
};

struct layer_norm_job {
    const float *in, *weight, *bias, *addend;
    float *out;
    size_t count; // of elements
    int span;
    float epsilon;
    bool rectify;
};

struct convolve_job {
    const float *in, *weights;
    float *out; // [rows][places][outputs]
    int rows, places, channels, outputs;
};

struct filter_job {
    const float *in, *weights, *bias;
    const struct row *batch; // the rows of out
    float *out;
    int rows, width, taps;
};

struct band_job {
    const float *queries, *keys, *values, *weight, *relative;
    float *out;
    int rows, heads, size, reach;
    float cap;
};

// Recurrent layers; ops.h defines the ops

// One op's part of the slots of recurrent state.
struct state_view {
    const struct sequence_span *sequences;
    uint8_t *const *pages;
    size_t offset;
    int sequence_count;
};

struct causal_conv_job {
    struct state_view state;
    const float *in, *weights, *bias;
    float *out;
    int rows, in_stride, channels, taps, activation;
};

struct scan_job {
    struct state_view state;
    const float *q, *k, *v, *steps, *strengths; // of the first row and head
    const float *step_bias, *decay_rates, *skips;
    float *out;
    int in_stride, step_stride, strength_stride;
    int heads, key_heads, key_size, value_size;
    bool tiled_heads;
};

// For many rows, on a GPU with bf16. `scan.v` is aligned to 16 bytes.
struct chunked_scan_job {
    struct scan_job scan;
    uint8_t *chunks; // cuda_scan_chunks_size bytes
    int rows;
};

struct gated_norm_job {
    const float *in, *gate, *weight;
    float *out;        // or NULL
    uint16_t *operand; // or NULL
    int rows, width, span, gate_stride, activation;
    float epsilon;
    bool gate_first, tiled;
};

enum { MIXER_VALUE_LIMIT = 128, MIXER_KEY_HEAD_LIMIT = 64 };

// A mixer is three ops fused, for a few rows: a convolution that gives all queries, keys and
// values, in that order; the delta rule; and a norm of each head, with its gate after it.
struct mixer_job {
    struct causal_conv_job conv;
    struct scan_job scan;
    struct gated_norm_job norm;
    int32_t *tickets; // [sequences][key heads]; zeros before and after
};

struct join_job {
    const float *head, *tail;
    float *out;
    int rows, head_width, tail_width;
};

// Top-k of the logits

enum { PICK_SEGMENTS = 1024 };

struct pick_job {
    const float *logits;
    uint64_t *maxima; // [rows][PICK_SEGMENTS]
    void *candidates; // [rows][wanted] of a token and a logit
    int rows, width, wanted;
};

// A draw from each row of the logits

enum { DRAW_PARTS = 64 };

// What is known of some of a row's tokens.
struct draw_part {
    uint64_t winner;      // the rank_key of the largest perturbed logit
    float largest, total; // of the scaled logits, and of their exponentials relative to that
};

struct draw_job {
    const float *logits;
    struct draw_part *parts; // [rows][DRAW_PARTS]
    struct draw *draws;      // [rows], in pinned memory
    int rows, width;
};

cudaError_t cuda_probe(struct gpu *gpu);
void cuda_launch_begin(struct launcher *launcher, const struct begin_job *job);
void cuda_launch_end(struct launcher *launcher);
void cuda_launch_embed(struct launcher *launcher, const struct embed_job *job);
void cuda_launch_gather(struct launcher *launcher, const struct gather_job *job);
void cuda_launch_convert(struct launcher *launcher, const struct convert_job *job);
void cuda_launch_norm(struct launcher *launcher, const struct norm_job *job);
void cuda_launch_chain(struct launcher *launcher, const struct chain_job *job);
void cuda_launch_store(struct launcher *launcher, const struct store_job *job);
int cuda_attend_tile_shift(const struct gpu *gpu, const struct cache_view *cache);
void cuda_launch_attend(struct launcher *launcher, const struct attend_job *job);
void cuda_launch_merge(struct launcher *launcher, const struct merge_job *job);
void cuda_launch_flash(struct launcher *launcher, const struct flash_job *job);
bool cuda_gemv_fits(const struct gpu *gpu, int tiles);
void cuda_launch_gemv(struct launcher *launcher, const struct gemv_job *job);
// The split-K factor: above 1 if the product is too small to fill the GPU otherwise.
int cuda_batch_slices(const struct gpu *gpu, const struct product_job *job);
// Whether the GPU has the clusters and the shared memory for a sliced product to be `clustered`.
bool cuda_batch_clusters(const struct gpu *gpu, const struct product_job *job);
// These two need an even width. Unless `clustered` they write floats, with bias and addend; or if
// gated only an operand, with no addend.
void cuda_launch_batch(struct launcher *launcher, const struct product_job *job);
// Needs an even width, and writes any epilogue. The rows start `skipped_rows` into the operand.
void cuda_launch_narrow(struct launcher *launcher, const struct product_job *job, int skipped_rows);
// `counter` is zero on the device before and after.
void cuda_launch_wide(struct launcher *launcher, const struct product_job *job, uint32_t *counter);
size_t cuda_int8_size(int rows, int tiles);
// Of the groups in which the kernel multiplies weights of this format.
int cuda_int8_group_shift(const struct format *format);
void cuda_launch_quantise(struct launcher *launcher, const struct quantise_job *job);
// As cuda_batch_slices. Sliced sums never take more than cuda_int8_sums_limit bytes.
int cuda_int8_slices(const struct gpu *gpu, const struct product_job *job);
size_t cuda_int8_sums_limit(const struct gpu *gpu);
// Writes what cuda_launch_batch does.
void cuda_launch_int8(struct launcher *launcher, const struct int8_job *job);
void cuda_launch_finish(struct launcher *launcher, const struct finish_job *job);
void cuda_launch_spread(struct launcher *launcher, const struct heads_job *job);
void cuda_launch_collect(struct launcher *launcher, const struct heads_job *job);
void cuda_launch_choose(struct launcher *launcher, const struct choose_job *job);
void cuda_launch_group(struct launcher *launcher, const struct group_job *job);
void cuda_launch_combine(struct launcher *launcher, const struct combine_job *job);
void cuda_launch_map(struct launcher *launcher, const struct map_job *job);
void cuda_launch_permute(struct launcher *launcher, const struct permute_job *job);
void cuda_launch_layer_norm(struct launcher *launcher, const struct layer_norm_job *job);
void cuda_launch_convolve(struct launcher *launcher, const struct convolve_job *job);
void cuda_launch_filter(struct launcher *launcher, const struct filter_job *job);
void cuda_launch_band(struct launcher *launcher, const struct band_job *job);
void cuda_launch_causal_conv(struct launcher *launcher, const struct causal_conv_job *job);
void cuda_launch_scan(struct launcher *launcher, const struct scan_job *job);
size_t cuda_scan_chunks_size(const struct chunked_scan_job *job);
void cuda_launch_chunked_scan(struct launcher *launcher, const struct chunked_scan_job *job);
void cuda_launch_mixer(struct launcher *launcher, const struct mixer_job *job);
void cuda_launch_gated_norm(struct launcher *launcher, const struct gated_norm_job *job);
void cuda_launch_row_gate(struct launcher *launcher, const struct row_gate_job *job);
void cuda_launch_join(struct launcher *launcher, const struct join_job *job);
void cuda_launch_fold_streams(struct launcher *launcher, const struct streams_job *job);
void cuda_launch_spread_streams(struct launcher *launcher, const struct streams_job *job);
void cuda_launch_match_streams(struct launcher *launcher, const struct streams_job *job);
void cuda_launch_index_heads(struct launcher *launcher, const struct index_job *job);
// Two kernels: one scores the blocks, and one lists the best.
void cuda_launch_index_search(struct launcher *launcher, const struct index_job *job);
void cuda_launch_pick(struct launcher *launcher, const struct pick_job *job);
void cuda_launch_draw(struct launcher *launcher, const struct draw_job *job);

#ifdef __cplusplus
}
#endif

#endif

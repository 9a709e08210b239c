// What the host tells each shader, in push constants. Both C and GLSL read this file.
//
// Every job begins with the device address of its plan's scratch buffer. A `place` is a byte offset
// from there, or 0 for something absent.
#ifndef QUERN_BACKENDS_SHADER_JOBS_H
#define QUERN_BACKENDS_SHADER_JOBS_H

#include "backends/gpu/device_types.h"

#ifdef VULKAN
#define place uint32_t
#define STRUCT(name) name
#else
typedef uint32_t place;
#define STRUCT(name) struct name
#endif

// A long dispatch is cut into pieces. The push constants after the job give a piece's first
// workgroup: x, and then y and z in 16 bits each. vkCmdDispatchBase would do the same, but
// pipelines that allow it decode 3% slower on an H100.
#define JOB_BYTES 120
#define PUSH_BYTES 128
#define GRID_SIDE_LIMIT 65535

// How a packed matrix holds the weights of a block.
#define CODES_INTEGER 0
#define CODES_TERNARY 1
#define CODES_TABLE 2 // 4 bits that index a table
#define CODES_CODEBOOK 3
#define CODES_FP8 4
#define CODES_F16 5
#define CODES_BF16 6
#define CODES_F32 7

#define SCALES_F16 0
#define SCALES_BF16 1
#define SCALES_F32 2
#define SCALES_E8M0 3
#define SCALES_E4M3 4 // halved, since the table is doubled
#define SCALE_BITS(scales) ((scales) >= SCALES_E8M0 ? 8 : (scales) == SCALES_F32 ? 32 : 16)

// The small integers that a group may have besides its scale, and the bits that they take together.
#define SUBS_NONE 0
#define SUBS_SIGNED 1       // a sub-scale
#define SUBS_PAIR 2         // a sub-scale and a sub-offset
#define SUBS_ODD 3          // an odd sub-scale, without its lowest bit
#define SUBS_ODD_AND_SIGN 4 // and then the sign of all the group's codes
#define SUBS_ZERO_POINT 5
#define SUB_WIDTH(subs, bits)                                                                      \
    ((bits) + ((subs) == SUBS_PAIR ? (bits) : (subs) == SUBS_ODD_AND_SIGN ? 1 : 0))

#define BLOCK_COLUMNS 32
#define BAND_ROWS 8 // of a matrix, packed together
#define TILE_OUTPUTS 128
#define TILE_ROWS 64 // of a batch, in a tiled product
#define SPAN_ROWS 32 // the most in a struct row_span
#define SPLIT_LIMIT 32
#define CHAIN_LIMIT 4
#define PICK_SLICES 256
#define PICK_GROUPS 32
#define PICK_LIST 255

// Up to TILE_ROWS choices of one expert. A choice is numbered row * used + its rank in the row.
struct expert_tile {
    uint32_t expert, count;
    place choices;
};

// Copies rows, perhaps gathered by index and perhaps padded with zeros.
struct copy_job {
    uint64_t base, from, to;
    place chosen; // struct row, whose index names the row to read
    place order;  // floats that name the columns to read
    uint32_t from_width, to_width;
};

struct embed_job {
    uint64_t base, matrix, supplied;
    place rows, result;
    uint32_t first_token, tokens, width;
    float scale;
};

struct norm_factors {
    place weight;
    float epsilon, scale;
};

struct norm_link {
    place source, result, addend;
    STRUCT(norm_factors) factors;
};

struct norm_job {
    uint64_t base;
    uint32_t count;
    STRUCT(norm_link) links[CHAIN_LIMIT];
};

// Rounds the input of a tiled product.
struct narrow_job {
    uint64_t base;
    place source, result, scales;
    uint32_t blocks;
};

struct product_job {
    uint64_t base;
    uint64_t matrix, up; // with `slots`, offsets within one. `up` is 0 without a gate
    place source, source_scales, result, bias, up_bias, multiplier, addend;
    uint32_t result_width, multiplier_width;
    uint32_t rows, outputs, blocks, activation;
    // For experts, the rows are choices. A slot whose address is 0 is left out.
    place slots;
    place choices; // a route for few rows, and struct expert_tile for many
    uint32_t used, rows_per_source;
    // A product of one row may first apply one or two norms to `source`; the first has an addend.
    STRUCT(norm_factors) norms[2];
    place norm_addend;
};

// One cache, as the rows of one set see it.
struct cache_view {
    place rows, pages;
    uint32_t pool, offset, heads;
    uint32_t window; // 0 for a full cache
    int32_t ahead;   // with a window, the most later positions that a row sees
};

#define HEADS_TO_KEYS 0
#define HEADS_TO_VALUES 1
#define HEADS_TO_QUERIES 2
#define HEADS_TO_HALF_QUERIES 3 // float16
#define HEADS_TO_ROTATIONS 4    // only the cosine and sine of each pair: [rows][pairs]

#define HEAD_THREADS 64 // that transform one head together

struct rope_view {
    place frequencies;
    uint32_t pairs;
    float magnitude;
};

// Heads before their norm.
struct head_source {
    place heads, weight;
    float epsilon; // negative without a norm
};

struct heads_job {
    uint64_t base;
    STRUCT(cache_view) cache;
    STRUCT(rope_view) rope;
    STRUCT(head_source) source;
    place result;
    uint32_t target;
    float scale;
};

// What a dispatch of split-KV attention does.
#define SPLITS_ATTEND 0
#define SPLITS_MERGE 1
#define SPLITS_BOTH 2
#define SPLIT_HEADS 4   // the most query heads of a workgroup
#define STORING_HEADS 2 // and the most that leave threads for a key and a value

struct split_job {
    uint64_t base;
    STRUCT(cache_view) cache;
    STRUCT(rope_view) rope;
    // A step of one row may store its keys and values here too. The values do not rotate.
    STRUCT(head_source) queries, keys, values;
    float scale;
    place partial;  // [rows][heads][splits][sums, and four floats of statistics]
    place arrivals; // [rows][heads], counts of the splits that have ended
    place result, sinks;
    place blocks; // in sparse attention, the out of an OP_INDEX
    uint32_t heads, splits;
};

// With many rows, a long context is attended to in passes, one dispatch each. Between them a query
// keeps 32 partial sums of its softmax weights, and its largest score.
#define PASS_FLOATS 33

struct attend_job {
    uint64_t base;
    STRUCT(cache_view) cache;
    place queries, result, spans, sinks;
    place partial; // [rows][heads][PASS_FLOATS]
    uint32_t heads, splits, span_count, pass;
};

// The stages of an OP_INDEX. The first takes all rows, and the others those from `first_row` on.
#define INDEX_HEADS 0
#define INDEX_SCORES 1
#define INDEX_LIST 2

struct index_job {
    uint64_t base;
    STRUCT(cache_view) cache;
    place source, keys, query_weight, key_weight, rotations, result;
    place queries; // transformed: [all rows][heads][size]
    place scores;  // [rows][score_stride]
    uint32_t heads, size, pairs, block_size, chosen, first_row, score_stride;
    uint32_t score_groups; // workgroups that share a row's blocks
    float epsilon;
};

#define STREAMS_FOLD 0
#define STREAMS_SPREAD 1
#define STREAMS_MATCH 2

struct streams_job {
    uint64_t base;
    place source, gates, result;
    place other; // the addend, or what is matched
    uint32_t streams, span;
    float gain;
};

struct choose_job {
    uint64_t base;
    place scores, result, expert_scales, choice_bias;
    uint32_t used, normalise, groups_used;
};

struct route_heads_job {
    uint64_t base, matrix;
    place source, result, route, slots;
    uint32_t heads, head_bytes, columns, outputs, passed;
};

struct sort_job {
    uint64_t base;
    place route, tiles, choices;
    uint32_t rows, used, experts, tile_count;
};

struct mix_job {
    uint64_t base;
    place route, expert_outputs, addend, result;
    uint32_t used, width;
};

struct pick_job {
    uint64_t base, candidates;
    place logits;
    place maxima; // [rows][PICK_GROUPS][PICK_SLICES] ranks
    place lists;  // [rows][PICK_GROUPS][a count, then PICK_LIST ranks]
    uint32_t groups, width, wanted;
};

struct map_job {
    uint64_t base;
    place source, multiplier, addend, result;
    uint32_t width, activation;
    float source_low, source_high, multiplier_low, multiplier_high, result_low, result_high;
};

struct layer_norm_job {
    uint64_t base;
    place source, result, weight, bias, addend;
    uint32_t span, rectify;
    float epsilon;
};

struct convolve_job {
    uint64_t base;
    place source, result, weights;
    uint32_t positions, channels, outputs;
};

struct filter_job {
    uint64_t base;
    place source, result, weights, bias, rows;
    uint32_t width, taps;
};

// One op's part of the slots of recurrent state.
struct state_view {
    place sequences, pages;
    uint32_t offset;
};

#define CONV_ROWS 8

struct causal_conv_job {
    uint64_t base;
    STRUCT(state_view) state;
    place source, weights, bias, result; // the source from its first column on
    uint32_t source_width, channels, taps, activation;
};

struct scan_job {
    uint64_t base;
    STRUCT(state_view) state;
    place q, k, v, steps, strengths; // of the first row and head
    place step_bias, decay_rates, skips, result;
    uint32_t source_width, step_width, strength_width;
    uint32_t heads, key_heads, value_size, tiled;
};

struct gated_norm_job {
    uint64_t base;
    place source, gate, weight, result;
    uint32_t span, gate_width, activation, gate_first;
    float epsilon;
};

struct row_gate_job {
    uint64_t base;
    place source, gate, weights, addend, result;
    uint32_t width, gate_width;
};

struct join_job {
    uint64_t base;
    place head, tail, result;
    uint32_t head_width, tail_width;
};

struct band_job {
    uint64_t base;
    place queries, keys, values, result, weight, relative;
    uint32_t size, reach;
    float cap;
};

#endif

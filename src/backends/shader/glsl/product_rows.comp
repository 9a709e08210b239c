// A product of few rows (GEMV), in float32. Adjacent threads read adjacent rows of the matrix,
// which are cut into SLICES along their columns (split-K). The order of every sum depends on the
// matrix alone, so a row has the same bits in any batch.
#version 450
#define THREADS 256
#define DIVIDES
#define JOB product_job
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 0) const uint ROWS = 1;
layout(constant_id = 1) const uint SLICES = 8; // at least 2 * ROWS
// Codes are read as subnormal float16, which is quicker on NVIDIA's GPUs. Others may flush them.
layout(constant_id = 2) const bool SUBNORMALS = false;
// With one row, each workgroup may apply the norms before the product for itself, while its first
// weights arrive. That is quicker than waiting for a dispatch that does it once.
layout(constant_id = 3) const uint NORMS = 0;
layout(constant_id = 4) const uint SPAN = BLOCK_COLUMNS;

#include "norm.glsl"

const uint LANES = THREADS / SLICES < BAND_ROWS ? THREADS / SLICES : BAND_ROWS; // adjacent rows

shared vec2 slice_sums[ROWS * THREADS];
shared vec4 normal_source[SPAN / BLOCK_COLUMNS * 9]; // [blocks][8 quads and a gap]

uint sources[ROWS]; // each row's first block
vec2 sums[ROWS];
// Compilers may reorder sums but not chains of fma, so sums multiply by a 1 that the compiler
// cannot see. `precise` would do the same, but is very slow in Metal.
float one;

void normalise_source() {
    load_held(job.source, 0);
    normalise_held(job.norms[0], job.norm_addend, 0);
    if (NORMS == 2)
        normalise_held(job.norms[1], 0, 0);
    [[unroll]] for (uint k = 0; k < ITEMS; k++) {
        uint quad = THREAD + k * THREADS;
        if (quad < SPAN / 4)
            normal_source[quad + quad / 8] = held[k];
    }
    barrier();
}

vec4 source_quad(uint r, uint block, uint quad) {
    if (NORMS != 0)
        return normal_source[9 * block + quad];
    return Floats4(job.base + job.source + (sources[r] + block) * 128).at[quad];
}

// With SUBNORMALS, these are the codes times 2^-24.
vec4 levels_of(Block block, uint quad) {
    if (!SUBNORMALS)
        return block_levels(block, quad);
    uint codes = block_codes(block, quad);
    return vec4(unpackHalf2x16(codes & 0x00ff00ffu), unpackHalf2x16(codes >> 8 & 0x00ff00ffu)).xzyw;
}

void add_block(Block a, Block b, uint block) {
    [[unroll]] for (uint part = 0; part < 2; part++) {
        vec3 partial[ROWS]; // the two sides, and the input alone
        [[unroll]] for (uint r = 0; r < ROWS; r++)
            partial[r] = vec3(0);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint quad = 4 * part + i;
            vec4 levels_a = levels_of(a, quad), levels_b = levels_of(b, quad);
            [[unroll]] for (uint r = 0; r < ROWS; r++) {
                vec4 x = source_quad(r, block, quad);
                [[unroll]] for (uint c = 0; c < 4; c++)
                    partial[r] = fma(vec3(levels_a[c], levels_b[c], one), vec3(x[c]), partial[r]);
            }
        }
        vec4 scales = vec4(block_scale(a, part), block_scale(b, part));
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            if (SUBNORMALS) {
                partial[r].xy = fma(partial[r].zz, vec2(ZERO / -16777216.0), partial[r].xy);
                partial[r].xy = fma(partial[r].xy, vec2(16777216), vec2(one - 1));
            }
            sums[r] = fma(partial[r].xy, scales.xz, sums[r]);
            if (OFFSETS)
                sums[r] = fma(partial[r].zz, scales.yw, sums[r]);
        }
    }
}

// The outputs that one lane of a pair of runs of rows stands for.
uvec2 outputs_of(uint pair, uint lane) {
    uint first = (GROUP.y * (THREADS / LANES / SLICES) + pair) * LANES;
    return lane + (GATED ? uvec2(first) : 2 * first + uvec2(0, LANES));
}

void main() {
    load_table();
    uint first_row = GROUP.x * ROWS;
    uint64_t slot = 0;
    if (job.slots != 0) {
        uint choice = first_row / job.used * 2 * job.used + first_row % job.used;
        uint expert = uint(AT(Floats, job.choices)[choice]);
        slot = AT(Addresses, job.slots)[expert];
        first_bias = expert * job.outputs;
        if (slot == 0)
            return;
    }
    uint slice = THREAD / LANES % SLICES;
    uvec2 outputs = outputs_of(THREAD / LANES / SLICES, THREAD % LANES);
    MatrixRow row_a = side_row(slot, 0, outputs.x), row_b = side_row(slot, 1, outputs.y);
    [[unroll]] for (uint r = 0; r < ROWS; r++) {
        sources[r] = min(first_row + r, job.rows - 1) / job.rows_per_source * job.blocks;
        sums[r] = vec2(0);
    }

    one = min(job.blocks, 1);
    uint last = job.blocks - 1;
    Block next_a = load_block(row_a, min(slice, last)),
          next_b = load_block(row_b, min(slice, last));
    if (NORMS != 0)
        normalise_source();
    for (uint block = slice; block <= last; block += SLICES) {
        Block a = next_a, b = next_b;
        if (block + SLICES <= last) {
            next_a = load_block(row_a, block + SLICES);
            next_b = load_block(row_b, block + SLICES);
        }
        add_block(a, b, block);
    }

    // Now a thread adds up the slices of one output.
    uint lanes = THREADS / SLICES, side = THREAD / lanes % 2, own_row = THREAD / lanes / 2;
    uint pair = THREAD % lanes / LANES, lane = THREAD % LANES;
    uint column = side == 0 ? outputs_of(pair, lane).x : outputs_of(pair, lane).y;
    bool finishes = own_row < ROWS && first_row + own_row < job.rows && column < job.outputs &&
                    (side == 0 || !GATED);
    Operands operands = Operands(0, 0, 0);
    if (finishes)
        operands = load_operands(first_row + own_row, column);
    [[unroll]] for (uint r = 0; r < ROWS; r++)
        slice_sums[r * THREADS + THREAD] = sums[r];
    barrier();
    if (!finishes)
        return;
    vec2 sum = vec2(0);
    uint start = own_row * THREADS + pair * SLICES * LANES + lane;
    [[unroll]] for (uint s = 0; s < SLICES; s++)
        sum = fma(slice_sums[start + s * LANES], vec2(one), sum);
    finish(first_row + own_row, column, operands, side == 0 ? sum.x : sum.y, sum.y);
}

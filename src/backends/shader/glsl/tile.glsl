// What the products of many rows share: a workgroup makes TILE_ROWS rows of TILE_OUTPUTS sums, half
// of them on each side.
#include "product.glsl"

ARRAY(ExpertTiles, expert_tile, 4);

const uint SIDE = TILE_OUTPUTS / 2;
const uint PASS_ROWS = TILE_ROWS / 2, SUM_STRIDE = TILE_OUTPUTS / 4 + 1;

// First the operands, and in the end [PASS_ROWS][SUM_STRIDE] of sums.
shared uvec4 tile_memory[TILE_VECTORS];

shared uint result_rows[TILE_ROWS];
shared float row_scales[TILE_ROWS];

uint tile_count; // of rows
place tile_choices;
uint64_t tile_slot;

// False, in all threads, if there is nothing to do.
bool open_tile() {
    load_table();
    if (job.slots == 0) {
        tile_count = min(TILE_ROWS, job.rows - GROUP.x * TILE_ROWS);
        tile_choices = 0;
        tile_slot = 0;
        return true;
    }
    tile_count = AT(ExpertTiles, job.choices)[GROUP.x].count;
    if (tile_count == 0)
        return false;
    tile_choices = AT(ExpertTiles, job.choices)[GROUP.x].choices;
    tile_slot = AT(Addresses, job.slots)[AT(ExpertTiles, job.choices)[GROUP.x].expert];
    first_bias = AT(ExpertTiles, job.choices)[GROUP.x].expert * job.outputs;
    return tile_slot != 0;
}

// Clamped to the tile's last row.
uint result_row(uint i) {
    i = min(i, tile_count - 1);
    return tile_choices != 0 ? AT(Words, tile_choices)[i] : GROUP.x * TILE_ROWS + i;
}

uint source_row(uint i) {
    return result_row(i) / job.rows_per_source;
}

// Loads early what `finish_pass` needs of each row, to hide the latency.
void note_rows(bool scaled) {
    if (THREAD >= TILE_ROWS)
        return;
    result_rows[THREAD] = result_row(THREAD);
    row_scales[THREAD] = scaled ? AT(Floats, job.source_scales)[source_row(THREAD)] : 1;
}

uint output_of(uint i) {
    return GATED ? GROUP.y * SIDE + i % SIDE : GROUP.y * TILE_OUTPUTS + i;
}

MatrixRow tile_row(uint i) {
    return side_row(tile_slot, i / SIDE, output_of(i));
}

vec4 four_or(place array, uint i, float absent) {
    return array != 0 ? AT(Floats4, array)[i / 4] : vec4(absent);
}

// As `finish`, for four adjacent columns.
void finish_four(uint row_index, uint column, vec4 sums, vec4 up) {
    uint at = row_index * job.result_width + column;
    vec4 factors = GATED ? up + four_or(job.up_bias, first_bias + column, 0)
                         : four_or(job.multiplier, row_index * job.multiplier_width + column, 1);
    sums += four_or(job.bias, first_bias + column, 0);
    if (job.activation != ACTIVATE_NONE)
        [[unroll]] for (uint c = 0; c < 4; c++) {
            sums[c] = activate(job.activation, sums[c]);
            factors[c] = gate_factor(factors[c]);
        }
    AT(Floats4, job.result)[at / 4] = four_or(job.addend, at, 0) + sums * factors;
}

// Writes out the rows of one pass, whose sums are in `tile_memory`.
void finish_pass(uint pass) {
    barrier();
    bool aligned =
        ((job.result_width | job.multiplier_width | job.outputs) & 3 | job.multiplier & 15) == 0;
    uint shift = GATED ? 4 : 5, quad = THREAD & (1u << shift) - 1, column = output_of(4 * quad);
    uint count = column < job.outputs ? min(PASS_ROWS, tile_count - pass * PASS_ROWS) : 0;
    for (uint r = THREAD >> shift; r < count; r += THREADS >> shift) {
        uint result = result_rows[pass * PASS_ROWS + r];
        float scale = row_scales[pass * PASS_ROWS + r];
        vec4 sums = scale * uintBitsToFloat(tile_memory[r * SUM_STRIDE + quad]);
        vec4 up = scale * uintBitsToFloat(tile_memory[r * SUM_STRIDE + (quad | SIDE / 4)]);
        if (aligned)
            finish_four(result, column, sums, up);
        else
            [[unroll]] for (uint c = 0; c < 4; c++)
                if (column + c < job.outputs)
                    finish(result, column + c, load_operands(result, column + c), sums[c], up[c]);
    }
}

// Without cooperative matrices a thread keeps 4 rows of 4 adjacent outputs on each side.
#define OWN_ROW (THREAD / 16 * 4)

// Where a row of weights lies in `tile_memory`. The permutation avoids bank conflicts.
uint permuted(uint i) {
    return (i & SIDE) + i % 4 * 16 + i % SIDE / 4;
}

void finish_tile(vec4 sums[4][2]) {
    for (uint pass = 0; pass * PASS_ROWS < tile_count; pass++) {
        barrier();
        if (OWN_ROW / PASS_ROWS == pass)
            [[unroll]] for (uint r = 0; r < 4; r++)
                [[unroll]] for (uint side = 0; side < 2; side++)
                    tile_memory[(OWN_ROW % PASS_ROWS + r) * SUM_STRIDE + side * 16 + THREAD % 16] =
                        floatBitsToUint(sums[r][side]);
        finish_pass(pass);
    }
}

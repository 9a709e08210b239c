// What the matrix products share. A thread or a tile always computes two sets of outputs, called
// sides: the gate and the up of a SwiGLU or GeGLU, or else two runs of rows of one matrix.
#include "weights.glsl"

#define GATED (job.up != 0)

// The row of a side that gives an output. Past the last one, the last is read again.
MatrixRow side_row(uint64_t slot, uint side, uint output_index) {
    uint64_t matrix = slot + (side == 1 && GATED ? job.up : job.matrix);
    return matrix_row(matrix, min(output_index, job.outputs - 1), job.blocks);
}

uint first_bias = 0; // each expert has biases of its own

// What multiplies the activated gate.
float gate_factor(float up) {
    if (job.activation != ACTIVATE_CLAMPED_SWIGLU)
        return up;
    return (up < -CLAMPED_LIMIT ? -CLAMPED_LIMIT : up > CLAMPED_LIMIT ? CLAMPED_LIMIT : up) + 1;
}

// What the epilogue reads for one output.
struct Operands {
    float bias, factor, addend; // with a gate, the factor is the up's bias
};

Operands load_operands(uint row_index, uint column) {
    return Operands(float_or(job.bias, first_bias + column, 0),
                    GATED ? float_or(job.up_bias, first_bias + column, 0)
                          : float_or(job.multiplier, row_index * job.multiplier_width + column, 1),
                    float_or(job.addend, row_index * job.result_width + column, 0));
}

// The epilogue: bias, activation, factor and addend.
void finish(uint row_index, uint column, Operands operands, float sum, float up) {
    precise float factor = GATED ? up + operands.factor : operands.factor;
    precise float gate = activate(job.activation, sum + operands.bias);
    precise float value = operands.addend + gate * gate_factor(factor);
    AT(Floats, job.result)[row_index * job.result_width + column] = value;
}

// Experts' products for a few rows in integers, which a CPU reproduces several times as fast as it
// does the tensor cores' sums. product_integer.cu and host_integer.c both follow this definition.
//
// The bf16 input is rounded to int8, with a scale for every 32 values. A word of a tile has four
// columns of two rows. For each row, the integer sum of those four products is scaled, and added in
// float32 to what the same word of the earlier tiles gave. A row has 16 such sums, and they are
// added in a tree: each of the first 8 with the one 8 after it, and so on.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_PRODUCT_INTEGER_H
#define QUERN_BACKENDS_CUDA_KERNELS_PRODUCT_INTEGER_H

#include "backends/cuda/kernels/jobs.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { INTEGER_GROUP = 32, INTEGER_COLUMN_LIMIT = 8192, ROW_SUMS = 16 };

// Stored scales are huge, and offsets tiny. With these factors all sums are 2^51 times too large.
#define INTEGER_SCALE_FACTOR 0x1p-50f
#define INTEGER_OFFSET_FACTOR 0x1p83f
#define INTEGER_SUM_FACTOR 0x1p-51f

SHARED_CODE bool integer_product_takes(const struct format *format, int tiles) {
    int code = format->code & ~CODE_COMPACT;
    return (code == 4 || code == CODE_TABLE) && format->group_shift > 0 &&
           tiles * TILE_COLUMNS <= INTEGER_COLUMN_LIMIT;
}

// What rounds a group to int8, given its largest magnitude. Where that is not finite, the group's
// scale makes the result NaN.
SHARED_CODE float integer_gain(float largest) {
    return largest > 0x1p-60f && largest < 0x1p60f ? 127 / largest : 0;
}

SHARED_CODE float integer_step(float largest) {
    return largest < 0x1p-60f ? 0 : largest * (largest < 0x1p60f ? 1.0f / 127 : 0x1p127f);
}

// It takes a job of experts, with or without groups, but nothing fused into it.
void cuda_launch_integer(struct launcher *launcher, const struct gemv_job *job);

#ifdef __cplusplus
}
#endif

#endif

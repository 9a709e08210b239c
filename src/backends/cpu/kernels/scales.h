// Finding a block within a panel, reading its header, and what reading a block gives.
#ifndef QUERN_BACKENDS_CPU_KERNELS_SCALES_H
#define QUERN_BACKENDS_CPU_KERNELS_SCALES_H

#include "backends/cpu/kernels/vector.h"

struct scaling {
    floats scale, offset;
};

// LANES rows of one block.
struct strip {
    words weights[STEPS]; // a byte each: level + scheme_center
    struct scaling scalings[2];
    words
        sub_scales[2]; // where scheme_folds, as widen_scaled takes them; `scalings` then lack them
};

// Where a block and its header start within a panel.
struct place {
    size_t header, block;
};

INLINE struct place place_of(const struct packing *packing, int block) {
    size_t units = (size_t)block >> __builtin_ctz((unsigned)packing->unit_blocks);
    size_t headers = units * packing->header_bytes;
    return (struct place){headers + units * packing->unit_blocks * packing->block_bytes,
                          headers + packing->header_bytes + (size_t)block * packing->block_bytes};
}

// A float32 loses its last two bits, so that any scale times rounding_bias is exact.
INLINE floats read_header(enum float_type type, const uint8_t *header, int index) {
    if (type == FLOAT_F16)
        return load_elements(ELEMENT_F16, header + 2 * index);
    return type == FLOAT_BF16 ? load_elements(ELEMENT_BF16, header + 2 * index)
                              : (floats)(load_words(header + 4 * index) & ~3u);
}

// Only tables and FP8 come with a byte for each scale.
INLINE floats read_scales(const struct layout *layout, const uint8_t *header, int index) {
    if (layout->byte_scale == BYTE_SCALE_E8M0)
        return (floats)((words)load_i8(header + index) << 24 >> 1);
    if (layout->byte_scale == BYTE_SCALE_E4M3)
        return load_e4m3(header + index) * (E4M3_FACTOR / 2.0f);
    return read_header(layout->float_type, header, index);
}

#endif

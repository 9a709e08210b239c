// Weights in the order in which the shaders read them.
#ifndef QUERN_BACKENDS_SHADER_PACK_H
#define QUERN_BACKENDS_SHADER_PACK_H

#include "backends/gpu/gpu.h"
#include "backends/shader/glsl/jobs.h"

// An encoding once it is packed: the specialisation constants of weights.glsl, in their order.
struct packing {
    uint32_t codes;
    uint32_t bits; // of a code, a float, or a run of 8 columns
    uint32_t zero;
    uint32_t table[4];
    uint32_t scales, group; // the type of the scales, and the columns that share one
    uint32_t has_offsets, has_row_scale;
    uint32_t subs, sub_group, sub_bits; // likewise for the small integers below the scales
    uint32_t entry_width, index_bits;   // of a codebook
    float unit;
    uint32_t scale_lanes; // BAND_ROWS, or 1 if the rows of a band share their scales
    // The caller sets these two.
    place codebook; // of its first entry
    uint32_t slow_conversions;
};

struct packing shader_packing(struct encoding encoding);
// Bytes of BAND_ROWS rows.
size_t shader_band_size(struct encoding encoding, int columns);

size_t shader_packed_size(const struct backend *backend, struct encoding encoding, int rows,
                          int columns);
void shader_pack(const struct backend *backend, const struct slab *slab, void *packed);

#endif

// Looking up the vector codes of a tile (struct vector_codes), with no branches.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_VECTORS_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_VECTORS_CUH

#include "backends/cuda/kernels/common.cuh"

// The largest codebook takes 4 kB, so it stays in the L1 cache.
static __device__ const uint16_t device_codebooks[] = {
#define ENTRY8(entry) entry
#define ENTRY4(entry) entry
#include "tensor/codebook_entries.inc"
};

// Levels are four bytes, each a level plus 128, of the columns 0, 2, 1 and 3 of a quad. A lane has
// four quads in each of its two rows.

// The levels of one quad of a codebook's entry, with no signs.
template <int WIDTH> DEVICE uint32_t entry_levels(const format &format, unsigned index, int quad) {
    uint32_t fields = __ldg(device_codebooks + ((unsigned)format.vectors.first + index));
    if constexpr (WIDTH == 8)
        return permute_bytes(format.table[0], 0, fields >> quad % 2 * 2 & 0x3333);
    else
        return permute_bytes(format.table[0], format.table[1], fields);
}

SHARED_CODE int codebook_levels_bytes(const format &format) {
    int code = format.code - CODE_COMPACT;
    return (code == CODE_OCTETS     ? 8
            : code == CODE_QUARTETS ? 4
                                    : 0)
           << (8 + format.vectors.top_bits);
}

// The block writes the levels of every entry, which spares each lookup that work.
DEVICE void write_codebook_levels(const format &format, uint32_t *levels) {
    for (int i = threadIdx.x; 4 * i < codebook_levels_bytes(format); i += blockDim.x)
        levels[i] = format.code == CODE_COMPACT + CODE_OCTETS
                        ? entry_levels<8>(format, i / 2, i % 2)
                        : entry_levels<4>(format, i, 0);
}

// The levels of the columns from 4 * quad on of one of a lane's rows. `codebook` is from
// write_codebook_levels, if WRITTEN.
template <int WIDTH, bool WRITTEN = false>
DEVICE uint32_t vector_levels(const format &format, const uint8_t *tile, unsigned lane,
                              unsigned row, unsigned quad, const uint32_t *codebook = nullptr) {
    const vector_codes &codes = format.vectors;
    unsigned entry = (4 * row + quad) * 4 / WIDTH, tops_from = lane * codes.lane_top_bits;
    uint32_t low = ((const uint32_t *)tile)[WIDTH == 8 ? lane : 2 * lane + row];
    uint32_t tops = ((const uint32_t *)(tile + codes.tops_at))[tops_from / 32] >> tops_from % 32;
    uint32_t signs = ((const uint32_t *)(tile + codes.signs_at))[lane], index;
    if constexpr (WIDTH == 8) {
        index = permute_bytes(low, tops >> entry * codes.top_bits & codes.top_mask, 0x5540 + entry);
        signs = codes.signs_at ? signs : (tops >> 12 & 15) * 0x11111111;
    } else {
        // These have at most one bit more. The product moves each of a row's to a byte of its own.
        uint32_t top_bytes = (tops >> 4 * row & 15) * (0x204081 * codes.top_mask) & 0x01010101;
        index = permute_bytes(low, top_bytes, 0xcc40 + quad * 0x11);
    }
    uint32_t levels;
    if constexpr (!WRITTEN) {
        levels = entry_levels<WIDTH>(format, index, quad);
    } else if constexpr (WIDTH == 8) {
        uint2 both = ((const uint2 *)codebook)[index];
        levels = quad % 2 ? both.y : both.x;
    } else {
        levels = codebook[index];
    }
    // A sign negates a level. In IQ1, whose table starts with a negative one, it subtracts 2.
    bool subtracts = WIDTH == 8 && !(format.table[0] & 0x80);
    uint32_t with_signs = levels * (subtracts ? 1 : -1) + (subtracts ? -0x02020202 : 0x01010100);
    signs = (__funnelshift_r(signs, signs, 2 * row + quad / 2 + 30) & 0x44444444) | 0x32103210;
    return permute_bytes(levels, with_signs, signs >> quad % 2 * 16);
}

#endif

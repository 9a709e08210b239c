// Decoding packed tiles into the A operand of the tensor cores.
//
// Lane 4g + t holds rows 2g and 2g + 1 of a tile, and its columns 16t to 16t + 15: so it needs one
// scale a row whatever the group size. Its register r = 4j + 2h + i has row 2g + i and the two
// columns from 16t + 4j + 2h, and step j of a product uses registers 4j to 4j + 3.
#ifndef QUERN_BACKENDS_CUDA_KERNELS_WEIGHTS_CUH
#define QUERN_BACKENDS_CUDA_KERNELS_WEIGHTS_CUH

#include "backends/cuda/kernels/vectors.cuh"

// Two bf16 that an fma can add with no effect.
constexpr uint32_t MINUS_ZEROS = 0x80008000u;

// Not a format of its own, but a quicker way to decode a CODE_TABLE that has FP4's levels. It gives
// the same weights.
constexpr int CODE_E2M1 = CODE_SIGNS + 1;

// The levels are 0, 1, 2, 3, 4, 6, 8 and 12, and then their negatives.
SHARED_CODE bool has_e2m1_levels(const format &format) {
    return format.table[0] == 0x83828180 && format.table[1] == 0x8c888684 &&
           format.table[2] == 0x7d7e7f80 && format.table[3] == 0x74787a7c;
}

// Consecutive tiles of a strip, in device or shared memory, and their headers.
struct tile_run {
    const uint8_t *tiles, *headers;
    int first; // how many tiles before the run share its first header

    __device__ __forceinline__ const uint8_t *header(const format &format, int tile) const {
        return headers + ((first + tile) >> format.header_shift) * format.header_bytes;
    }
};

// The run from tile `first` on, of a strip of `tiles` in device memory.
DEVICE tile_run strip_run(const format &format, const uint8_t *strip, int tiles, int first) {
    return {strip + first * format.tile_bytes,
            strip + tiles * format.tile_bytes +
                (first >> format.header_shift) * format.header_bytes,
            first & ((1 << format.header_shift) - 1)};
}

// One lane's part of a tile of weights.
template <int FORMAT_CODE> struct tile_fragment {
    static constexpr bool COMPACT = FORMAT_CODE & CODE_COMPACT;
    static constexpr bool E2M1 = (FORMAT_CODE & ~CODE_COMPACT) == CODE_E2M1;
    static constexpr int CODE = E2M1 ? CODE_TABLE : FORMAT_CODE & ~CODE_COMPACT;
    static constexpr int VECTOR = CODE == CODE_OCTETS ? 8 : CODE == CODE_QUARTETS ? 4 : 0;
    // Whether a code stands for a level, which is decoded plus 128.
    static constexpr bool LEVELS = CODE == CODE_TABLE || CODE == CODE_SIGNS || VECTOR != 0;
    // A tile has at least this many planes, and at most two more.
    static constexpr int BITS = CODE == CODE_TABLE                  ? 4
                                : CODE == CODE_FP8                  ? 8
                                : VECTOR == 8 || CODE == CODE_SIGNS ? 1
                                : VECTOR == 4                       ? 3
                                                                    : CODE;
    // Codes of 3, 5 and 6 bits are two planes, each of a power of two.
    static constexpr int HIGH = BITS == 3 || BITS == 5 ? 1 : BITS == 6 ? 2 : 0, LOW = BITS - HIGH;
    // The 4-bit codes of odd rows are not shifted down, so they are this many times too large.
    // Their scales undo that.
    static constexpr int ODD_FACTOR = CODE == 4 ? 16 : 1;
    // A decoded weight times this is the weight.
    static constexpr float WEIGHT_SCALE = CODE == CODE_BF16 ? 1 : (float)(1ull << WEIGHT_SHIFT);
    static constexpr float SUM_SCALE = HAS_BF16 ? WEIGHT_SCALE : 1;

    // Vector codes are looked up as they are loaded, to [step][row] words of levels.
    uint32_t words[VECTOR ? 8 : BITS], scales, offsets;

    template <int WIDTH>
    __device__ __forceinline__ void load_plane(int first, const uint8_t *tile, int lane) {
        const uint8_t *plane = tile + 128 * first;
        if constexpr (WIDTH == 1) {
            words[first] = ((const uint32_t *)plane)[lane];
        } else if constexpr (WIDTH == 2) {
            uint2 two = ((const uint2 *)plane)[lane];
            words[first] = two.x, words[first + 1] = two.y;
        } else {
#pragma unroll
            for (int i = 0; i < WIDTH; i += 4) {
                uint4 four = ((const uint4 *)plane)[8 * i + lane];
                words[first + i] = four.x, words[first + i + 1] = four.y;
                words[first + i + 2] = four.z, words[first + i + 3] = four.w;
            }
        }
    }

    // Two adjacent fields of an entry, times their super-scales.
    static __device__ __forceinline__ float2 expand(const compact_scales &compact, uint32_t entry,
                                                    int field, float2 super) {
        auto sub = [&](int i) {
            uint32_t bits = __funnelshift_r(entry, entry, compact.rotations[i]) & compact.mask;
            return fmaf(__uint_as_float(bits | compact.exponent), compact.factors[i],
                        compact.biases[i]);
        };
        return make_float2(sub(field) * super.x, sub(field + 1) * super.y);
    }

    // It has no branches, since one would make the compiler serialise wgmma.
    __device__ __forceinline__ void expand_scales(const format &format, const uint32_t *entries,
                                                  const uint8_t *header, int lane) {
        unsigned size = format.compact.entry_bits, bit = (lane >> format.group_shift) * size;
        uint32_t entry =
            __funnelshift_r(entries[bit / 32], entries[(max(bit + size, 1u) - 1) / 32], bit);
        bool headless = CODE == CODE_TABLE && !format.header_bytes;
        const uint32_t *supers = headless ? entries : (const uint32_t *)header + lane / 4;
        float2 super = unpack_f16(supers[0]);
        if constexpr (CODE == CODE_TABLE)
            super.x *= format.compact.table_gain, super.y *= format.compact.table_gain;
        constexpr float SHIFTED = 0x1p101f;
        static_assert(CODE_SHIFT - WEIGHT_SHIFT == 101);
        float2 scale = expand(format.compact, entry, 0,
                              {headless ? SHIFTED : super.x, headless ? SHIFTED : super.y});
        offsets = scales = pack_bf16(scale.x, scale.y);
        if constexpr (!LEVELS) {
            // The offset absorbs the error that rounding the scale causes at the middle code.
            constexpr float MIDDLE = ((1 << BITS) - 1) / 2.0f * 0x1p-100f * 0x1p-33f;
            float2 offset =
                expand(format.compact, entry, 2, unpack_f16(supers[format.has_offsets ? 8 : 0]));
            float2 kept = unpack_bf16(scales);
            uint32_t own = pack_bf16(fmaf(scale.x - kept.x, MIDDLE, offset.x),
                                     fmaf(scale.y - kept.y, MIDDLE * ODD_FACTOR, offset.y));
            offsets = format.has_offsets ? own : scales;
        }
        offsets = fma_bf16(offsets, format.offset_factor, MINUS_ZEROS);
    }

    __device__ __forceinline__ void load_scales(const format &format, const uint8_t *tile,
                                                const uint8_t *header, int lane) {
        if constexpr (COMPACT) {
            expand_scales(format,
                          (const uint32_t *)(tile + (VECTOR ? format.offsets_at : 128 * BITS)),
                          header, lane);
        } else if constexpr (CODE != CODE_BF16) {
            int at = 4 * (lane >> format.group_shift);
            scales = *(const uint32_t *)(tile + 128 * BITS + at);
            offsets = fma_bf16(*(const uint32_t *)(tile + format.offsets_at + at),
                               format.offset_factor, MINUS_ZEROS);
        }
        if constexpr (E2M1) // its codes come out as 64 times their levels
            scales = fma_bf16(scales, 0x3c803c80, MINUS_ZEROS), offsets = 0;
    }

    // `codebook` is as for vector_levels.
    template <bool WRITTEN = false>
    __device__ __forceinline__ void load(const format &format, const uint8_t *tile,
                                         const uint8_t *header, int lane,
                                         const uint32_t *codebook = nullptr) {
        if constexpr (VECTOR != 0) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                words[i] =
                    vector_levels<VECTOR, WRITTEN>(format, tile, lane, i % 2, i / 2, codebook);
        } else {
            load_plane<LOW>(0, tile, lane);
            if constexpr (HIGH != 0)
                load_plane<HIGH>(LOW, tile, lane);
        }
        load_scales(format, tile, header, lane);
    }

    // For a tile that was copied to shared memory with its header right behind it.
    __device__ __forceinline__ void load(const format &format, const uint8_t *tile, int lane) {
        load(format, tile, tile + format.tile_bytes, lane);
    }

    template <int WIDTH> __device__ __forceinline__ uint32_t field(int first, int r) const {
        constexpr int PER_WORD = 16 / WIDTH;
        return words[first + r / PER_WORD] >> (r % PER_WORD * WIDTH) &
               ((1u << WIDTH) - 1) * 0x10001u;
    }

    // The levels of the four codes in the low half of `codes`, a byte each.
    static __device__ __forceinline__ uint32_t look_up(const format &format, uint32_t codes) {
        uint32_t low = __byte_perm(format.table[0], format.table[1], codes & 0x7777);
        uint32_t high = __byte_perm(format.table[2], format.table[3], codes & 0x7777);
        return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
    }

    // Two codes, each alone in its half of the word.
    __device__ __forceinline__ uint32_t codes(const format &format, int r) const {
        if constexpr (E2M1) {
            // The product has two copies of a code: one with its sign where a bf16 has it, and one
            // with its other bits where a bf16's exponent meets its mantissa.
            uint32_t pair = words[r / 4] >> (r & 2) * 4 & (r % 2 ? 0x00f000f0 : 0x000f000f);
            return pair * (r % 2 ? 0x0104 : 0x1040) & 0x81c081c0;
        } else if constexpr (CODE == CODE_TABLE) {
            uint32_t word = words[r / 4];
            return __byte_perm(look_up(format, word), look_up(format, word >> 16),
                               0x0400 + r % 4 * 0x0101) &
                   0x00ff00ff;
        } else if constexpr (VECTOR != 0) {
            return __byte_perm(words[r / 4 * 2 + r % 2], 0, r & 2 ? 0x4341 : 0x4240);
        } else if constexpr (CODE == CODE_SIGNS) {
            return 2 * field<1>(0, r) + 0x007f007f;
        } else if constexpr (CODE == CODE_FP8) {
            uint32_t high = r % 2 ? words[r / 2] : words[r / 2] << 8;
            return (high & 0x80008000) | (high >> 4 & 0x07f007f0);
        } else if constexpr (CODE == 4) {
            return words[r / 4] >> (r & 2) * 4 & (r % 2 ? 0x00f000f0 : 0x000f000f);
        } else if constexpr (CODE == 8) {
            return __byte_perm(words[r / 2], 0, r % 2 ? 0x4341 : 0x4240);
        } else if constexpr (HIGH != 0) {
            return field<LOW>(0, r) | field<HIGH>(LOW, r) << LOW;
        } else {
            return field<LOW>(0, r);
        }
    }

    // Below 256, a code read as bf16 is exactly proportional to itself, so one multiply-add with
    // one rounding turns two codes into two weights.
    __device__ __forceinline__ void decode_step(const format &format, int step,
                                                uint32_t (&a)[4]) const {
#pragma unroll
        for (int r = 4 * step; r < 4 * step + 4; r++) {
            if constexpr (CODE == CODE_BF16) {
                a[r % 4] = words[r];
            } else {
                a[r % 4] = fma_bf16(codes(format, r), broadcast_half(scales, r % 2),
                                    broadcast_half(offsets, r % 2));
            }
        }
    }

    __device__ __forceinline__ void decode(const format &format, uint32_t (&a)[4][4]) const {
#pragma unroll
        for (int step = 0; step < 4; step++)
            decode_step(format, step, a[step]);
    }

    // For int8 products. A column is given as two parts with no bit in common, `own` for the lane
    // and `fixed` known to the compiler, so that all of a lane's reads share one address register.
    template <int WIDTH>
    static __device__ __forceinline__ uint32_t plane_word(const uint8_t *plane, unsigned own,
                                                          unsigned fixed) {
        const uint32_t *first =
            (const uint32_t *)plane + threadIdx.x % 32 / 4 * 4 * WIDTH + own * WIDTH / 16;
        return first[fixed * WIDTH / 16] >> (own * WIDTH % 16 + fixed * WIDTH % 16);
    }

    // One plane's bits of four columns, in the order 0, 2, 1, 3, a byte each.
    template <int WIDTH> static __device__ __forceinline__ uint32_t spread(uint32_t word, int row) {
        constexpr uint32_t MASK = ((1u << WIDTH) - 1) * 0x10001u;
        word >>= row * WIDTH;
        return WIDTH == 4 ? word & 0x0f0f0f0f : (word & MASK) | (word >> 2 * WIDTH & MASK) << 8;
    }

    // Four columns of the lane's two rows, in spread's order. Each is a signed byte: its code less
    // the middle one, times 2^(8 - BITS); or its level.
    static __device__ __forceinline__ uint2 load_bytes(const format &format, const uint8_t *tile,
                                                       unsigned own, unsigned fixed) {
        uint32_t rows[2];
        if constexpr (CODE == CODE_TABLE) {
            uint32_t word = plane_word<4>(tile, own, fixed);
            uint32_t low = look_up(format, word), high = look_up(format, word >> 16);
            rows[0] = __byte_perm(low, high, 0x6420), rows[1] = __byte_perm(low, high, 0x7531);
        } else if constexpr (VECTOR != 0) {
            unsigned lane = threadIdx.x % 32 / 4 * 4 + own / 16 + fixed / 16;
#pragma unroll
            for (int i = 0; i < 2; i++)
                rows[i] = vector_levels<VECTOR>(format, tile, lane, i, (own | fixed) % 16 / 4);
        } else if constexpr (CODE == 8) {
            auto at = [](unsigned column) {
                return column / 8 % 2 * 64 + column / 16 * 2 + column / 4 % 2;
            };
            uint2 two = ((const uint2 *)tile + threadIdx.x % 32 / 4 * 8 + at(own))[at(fixed)];
            rows[0] = __byte_perm(two.x, two.y, 0x6240),
            rows[1] = __byte_perm(two.x, two.y, 0x7351);
        } else {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                rows[i] = spread<LOW>(plane_word<LOW>(tile, own, fixed), i);
                if constexpr (HIGH != 0)
                    rows[i] |= spread<HIGH>(plane_word<HIGH>(tile + 128 * LOW, own, fixed), i)
                               << LOW;
                rows[i] = LEVELS ? 2 * rows[i] + 0x7f7f7f7f : rows[i] << (8 - BITS);
            }
        }
        return make_uint2(rows[0] ^ 0x80808080, rows[1] ^ 0x80808080);
    }

    // The two bf16 that turn those bytes into weights, and what is then to be added.
    __device__ __forceinline__ uint32_t byte_scales() const {
        constexpr uint32_t EVEN = 127 + WEIGHT_SHIFT - CODE_SHIFT - (LEVELS ? 0 : 8 - BITS);
        constexpr uint32_t ODD = EVEN + (ODD_FACTOR == 16 ? 4 : 0);
        return fma_bf16(scales, EVEN << 7 | ODD << 23, MINUS_ZEROS);
    }

    __device__ __forceinline__ float2 byte_offsets() const {
        float2 scale = unpack_bf16(byte_scales()), offset = unpack_bf16(offsets);
        return make_float2(fmaf(offset.x, WEIGHT_SCALE, 128 * scale.x),
                           fmaf(offset.y, WEIGHT_SCALE, 128 * scale.y));
    }

    // `x` is the lane's 16 columns of one row of the operand.
    static __device__ __forceinline__ void multiply_step(float (&sums)[4], const uint32_t (&a)[4],
                                                         const uint4 (&x)[2], int step) {
        const uint4 &four = x[step / 2];
        mma_bf16(sums, a, step % 2 ? four.z : four.x, step % 2 ? four.w : four.y, WEIGHT_SCALE);
    }

    // Multiplies one tile, starting from zero.
    static __device__ __forceinline__ void multiply(float (&sums)[4], const uint32_t (&a)[4][4],
                                                    const uint4 (&x)[2]) {
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll
        for (int step = 0; step < 4; step++)
            multiply_step(sums, a[step], x, step);
    }
};

// Calls `use` with `code` as a compile-time constant.
#pragma nv_exec_check_disable
template <int FLAG, class Use> SHARED_CODE void with_width(int code, Use use) {
    switch (code - FLAG) {
    case CODE_TABLE:
        return use(constant<FLAG + CODE_TABLE>());
    case 2:
        return use(constant<FLAG + 2>());
    case 3:
        return use(constant<FLAG + 3>());
    case 4:
        return use(constant<FLAG + 4>());
    case 5:
        return use(constant<FLAG + 5>());
    case 6:
        return use(constant<FLAG + 6>());
    default:
        return use(constant<FLAG + 8>());
    }
}

#pragma nv_exec_check_disable
template <class Use> SHARED_CODE void with_compact_code(int code, Use use) {
    if (code == CODE_COMPACT + CODE_OCTETS)
        use(constant<CODE_COMPACT + CODE_OCTETS>());
    else if (code == CODE_COMPACT + CODE_QUARTETS)
        use(constant<CODE_COMPACT + CODE_QUARTETS>());
    else if (code == CODE_COMPACT + CODE_SIGNS)
        use(constant<CODE_COMPACT + CODE_SIGNS>());
    else
        with_width<CODE_COMPACT>(code, use);
}

#pragma nv_exec_check_disable
template <class Use> SHARED_CODE void with_quantised_code(int code, Use use) {
    if (code & CODE_COMPACT)
        with_compact_code(code, use);
    else
        with_width<0>(code, use);
}

SHARED_CODE bool is_common_code(int code) {
    return code != CODE_FP8 && !(code & CODE_COMPACT);
}

#pragma nv_exec_check_disable
template <class Use> SHARED_CODE void with_rare_code(int code, Use use) {
    if (code == CODE_FP8)
        use(constant<CODE_FP8>());
    else
        with_compact_code(code, use);
}

#pragma nv_exec_check_disable
template <class Use> SHARED_CODE void with_code(int code, Use use) {
    if (code == CODE_BF16)
        use(constant<CODE_BF16>());
    else if (code == CODE_FP8)
        use(constant<CODE_FP8>());
    else
        with_quantised_code(code, use);
}

#endif

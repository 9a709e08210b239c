// Reading a packed matrix, whose layout pack.c describes.

// These are struct packing. A shader's own constants come before them.
layout(constant_id = 8) const uint CODES = CODES_INTEGER;
layout(constant_id = 9) const uint BITS = 4;
layout(constant_id = 10) const uint ZERO = 0;
layout(constant_id = 11) const uint TABLE_0 = 0; // 16 signed bytes
layout(constant_id = 12) const uint TABLE_1 = 0;
layout(constant_id = 13) const uint TABLE_2 = 0;
layout(constant_id = 14) const uint TABLE_3 = 0;
layout(constant_id = 15) const uint SCALES = SCALES_F16;
layout(constant_id = 16) const uint SCALE_GROUP = 32;
layout(constant_id = 17) const bool STORED_OFFSETS = false;
layout(constant_id = 18) const bool ROW_SCALE = false;
layout(constant_id = 19) const uint SUBS = SUBS_NONE;
layout(constant_id = 20) const uint SUB_GROUP = 32;
layout(constant_id = 21) const uint SUB_BITS = 0;
layout(constant_id = 22) const uint ENTRY_WIDTH = 8;
layout(constant_id = 23) const uint INDEX_BITS = 8;
layout(constant_id = 24) const float UNIT = 1;
layout(constant_id = 25) const uint SCALE_LANES = BAND_ROWS;
layout(constant_id = 26) const uint CODEBOOK = 0;
layout(constant_id = 27) const bool SLOW_CONVERSIONS = false; // from integers to floats

const bool SCALED = CODES < CODES_F16;
const bool TABLED = CODES == CODES_TABLE || CODES == CODES_CODEBOOK;
const bool IN_RUNS = CODES == CODES_CODEBOOK || CODES == CODES_TERNARY;
const bool OFFSETS = STORED_OFFSETS || SUBS == SUBS_ZERO_POINT;
const bool HALVES = SUB_GROUP < BLOCK_COLUMNS; // each half of a block has its own scale
const uint COLUMN_BITS = IN_RUNS ? 0 : BITS, VECTORS = COLUMN_BITS / 4;
const uint SCALE_WIDTH = SCALED ? SCALE_BITS(SCALES) * (STORED_OFFSETS ? 2 : 1) : 0;
const uint SUB_FIELD = SUB_WIDTH(SUBS, SUB_BITS);

// One block of one row, as it is stored.
struct Block {
    uvec4 vectors[8]; // or four runs in the first
    uvec2 crumbs;
    uint tops;
    uvec2 scales; // of each half; or a scale and an offset that are float32
    uvec2 subs;   // of each half
    float row_scale;
};

struct MatrixRow {
    uint64_t band;
    uint lane, blocks;
};

layout(buffer_reference, std430, buffer_reference_align = 4) restrict readonly buffer Entries {
    uint at[];
};

shared float level_table[16];

// Every thread calls this first.
void load_table() {
    if (!TABLED)
        return;
    if (THREAD < 16) {
        uvec4 words = uvec4(TABLE_0, TABLE_1, TABLE_2, TABLE_3);
        level_table[THREAD] = bitfieldExtract(int(words[THREAD / 4]), int(THREAD % 4 * 8), 8);
    }
    barrier();
}

// Where the planes of a band start, and where it ends.
struct Planes {
    uint crumbs, tops, runs, scales, row_scales, subs, end;
};

Planes planes_of(uint blocks) {
    uint columns = blocks * BLOCK_COLUMNS;
    Planes planes;
    planes.crumbs = columns * 4 * VECTORS;
    planes.tops = planes.crumbs + columns * (COLUMN_BITS & 2);
    planes.runs = planes.tops + columns * (COLUMN_BITS & 1);
    planes.scales = planes.runs + (IN_RUNS ? blocks * 4 * BITS : 0);
    planes.row_scales =
        planes.scales + divide_up(columns, SCALE_GROUP) * (SCALE_WIDTH * SCALE_LANES / 8);
    planes.subs = planes.row_scales + (ROW_SCALE ? 4 * BAND_ROWS : 0);
    planes.end = planes.subs + divide_up(columns, SUB_GROUP) * SUB_FIELD + 15 & ~15u;
    return planes;
}

MatrixRow matrix_row(uint64_t matrix, uint index, uint blocks) {
    uint64_t band = matrix + uint64_t(index / BAND_ROWS) * planes_of(blocks).end;
    return MatrixRow(band, index % BAND_ROWS, blocks);
}

// A field of up to 32 bits, with whatever follows it in the bits above.
uint load_bits(Words words, uint bit, uint width) {
    uint low = words.at[bit / 32] >> bit % 32;
    if ((width & width - 1) == 0)
        return low;
    return low | words.at[(bit + width - 1) / 32] << 1 << 31 - bit % 32;
}

uint load_field(MatrixRow from, uint plane, uint index, uint width) {
    return load_bits(Words(from.band + plane), (index * BAND_ROWS + from.lane) * width, width);
}

// The group of `columns` that has a half of a block.
uint group_of(uint block, uint part, uint columns) {
    return (2 * block + part) / (columns / 16);
}

Block load_block(MatrixRow from, uint index) {
    Planes planes = planes_of(from.blocks);
    uint at = index * BAND_ROWS + from.lane;
    Block block;
    [[unroll]] for (uint v = 0; v < 8; v++)
        block.vectors[v] = v < VECTORS
            ? Words4(from.band).at[(index * VECTORS + v) * BAND_ROWS + from.lane] : uvec4(0);
    block.crumbs = (COLUMN_BITS & 2) != 0 ? Words2(from.band + planes.crumbs).at[at] : uvec2(0);
    block.tops = (COLUMN_BITS & 1) != 0 ? Words(from.band + planes.tops).at[at] : 0;
    if (IN_RUNS)
        [[unroll]] for (uint run = 0; run < 4; run++)
            block.vectors[0][run] = load_field(from, planes.runs, 4 * index + run, BITS);

    uint group = group_of(index, 0, SCALE_GROUP), sub_group = group_of(index, 0, SUB_GROUP);
    block.scales = block.subs = uvec2(0);
    if (SCALE_WIDTH == 64)
        block.scales = Words2(from.band + planes.scales).at[group * BAND_ROWS + from.lane];
    else if (SCALE_LANES == 1)
        block.scales =
            uvec2(load_bits(Words(from.band + planes.scales), group * SCALE_WIDTH, SCALE_WIDTH));
    else if (SCALED)
        block.scales = uvec2(load_field(from, planes.scales, group, SCALE_WIDTH));
    if (SCALE_GROUP < BLOCK_COLUMNS)
        block.scales.y = load_field(from, planes.scales, group + 1, SCALE_WIDTH);
    if (SUBS != SUBS_NONE)
        block.subs = uvec2(load_field(from, planes.subs, sub_group, SUB_FIELD));
    if (SUBS != SUBS_NONE && HALVES)
        block.subs.y = load_field(from, planes.subs, sub_group + 1, SUB_FIELD);
    block.row_scale = ROW_SCALE ? Floats(from.band + planes.row_scales).at[from.lane] : 1;
    return block;
}

vec2 unpack_bf16(uint pair) {
    return uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
}

// Bytes 0 and 2, which are E4M3 floats. They are 256 times the float16 with the same bits.
vec2 unpack_e4m3(uint bytes) {
    return 256 * unpackHalf2x16((bytes & 0x00800080u) << 8 | (bytes & 0x007f007fu) << 7);
}

uint low_bits(uint field, uint count) {
    return field & (1u << count) - 1;
}

// The scale and the offset of the first or the second half of a block.
vec2 block_scale(Block block, uint part) {
    if (!SCALED)
        return vec2(1, 0);
    uint field = block.scales[part], sub = block.subs[part];
    vec2 both = SCALES == SCALES_F16    ? unpackHalf2x16(field)
                : SCALES == SCALES_BF16 ? unpack_bf16(field)
                : SCALES == SCALES_F32  ? uintBitsToFloat(block.scales)
                : SCALES == SCALES_E8M0 ? vec2(uintBitsToFloat((field & 0xff) << 23))
                                        : unpack_e4m3(field) * 0.5;
    if (SUBS == SUBS_SIGNED)
        both.x *= bitfieldExtract(int(sub), 0, int(SUB_BITS));
    else if (SUBS == SUBS_PAIR)
        both *= vec2(low_bits(sub, SUB_BITS), low_bits(sub >> SUB_BITS, SUB_BITS));
    else if (SUBS == SUBS_ZERO_POINT)
        both.y = -both.x * low_bits(sub, SUB_BITS);
    else if (SUBS != SUBS_NONE)
        both.x *= UNIT * (2 * low_bits(sub, SUB_BITS) + 1);
    return vec2(both.x * block.row_scale, OFFSETS ? both.y : 0);
}

// As codebook_expand does.
uint codebook_codes(Block block, uint quad) {
    const uint INDICES = (ENTRY_WIDTH == 4 ? 2 : 1) * INDEX_BITS, SIGN_BITS = BITS - INDICES;
    uint run = block.vectors[0][quad / 2];
    uint index = low_bits(run >> (ENTRY_WIDTH == 4 ? quad % 2 * INDEX_BITS : 0), INDEX_BITS);
    uint entry = Entries(job.base + CODEBOOK).at[index / 2] >> index % 2 * 16 & 0xffff;
    uint fields = (entry | entry << 12) & 0x0f0f0f0fu;
    if (ENTRY_WIDTH == 8)
        fields = fields >> quad % 2 * 2 & 0x03030303u;
    if (SIGN_BITS <= 1) {
        uint shared_sign = SIGN_BITS == 1 ? run >> INDICES : block.subs[quad / 4] >> SUB_BITS;
        return fields | (shared_sign & 1) * 0x08080808u;
    }
    uint signs = low_bits(run >> INDICES, SIGN_BITS);
    if (SIGN_BITS == 7)
        signs |= uint(bitCount(signs)) << 7;
    return fields | (signs >> quad % 2 * 4 & 15) * 0x01020408u & 0x08080808u;
}

uint ternary_codes(Block block, uint quad) {
    uint fraction = block.vectors[0][quad / 2] * (quad % 2 == 0 ? 1 : 81), codes = 0x01010101u;
    [[unroll]] for (uint c = 0; c < 4; c++) {
        fraction = 3 * low_bits(fraction, BITS);
        codes += fraction >> BITS << 8 * c;
    }
    return codes;
}

// The codes of columns 4 * quad to 4 * quad + 3, a byte each. A code of one bit is doubled.
uint block_codes(Block block, uint quad) {
    if (IN_RUNS)
        return CODES == CODES_TERNARY ? ternary_codes(block, quad) : codebook_codes(block, quad);
    if (BITS == 8)
        return block.vectors[quad / 4][quad % 4];
    uint nibbles = block.vectors[0][quad / 2] >> (quad % 2 * 4) & 0x0f0f0f0fu;
    uint crumbs = block.crumbs[quad / 4] >> (quad % 4 * 2) & 0x03030303u;
    uint tops = block.tops >> quad & 0x01010101u;
    return nibbles | crumbs << (BITS & 4) | tops << max(BITS & 6, 1);
}

// Those columns before their scale and offset.
vec4 block_levels(Block block, uint quad) {
    if (CODES == CODES_F32)
        return uintBitsToFloat(block.vectors[quad]);
    if (!SCALED) {
        uvec2 pairs = quad % 2 == 0 ? block.vectors[quad / 2].xy : block.vectors[quad / 2].zw;
        return CODES == CODES_F16 ? vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y))
                                  : vec4(unpack_bf16(pairs.x), unpack_bf16(pairs.y));
    }
    uint codes = block_codes(block, quad);
    if (CODES == CODES_FP8)
        return vec4(unpack_e4m3(codes), unpack_e4m3(codes >> 8)).xzyw;
    if (TABLED)
        return vec4(level_table[codes & 15], level_table[codes >> 8 & 15],
                    level_table[codes >> 16 & 15], level_table[codes >> 24]);
    if (!SLOW_CONVERSIONS)
        return vec4(uvec4(codes, codes >> 8, codes >> 16, codes >> 24) & 0xff) - ZERO;
    // Converts without an instruction for it: a byte in the mantissa of 2^23 or 2^15 adds exactly
    // its own value.
    uvec4 bytes = uvec2(codes, codes >> 16).xxyy & uvec2(0xff, 0xff00).xyxy;
    precise vec2 origins = vec2(8388608, 32768) + float(ZERO);
    precise vec4 levels =
        uintBitsToFloat(bytes | uvec2(0x4b000000, 0x47000000).xyxy) - origins.xyxy;
    return levels;
}

vec4 block_weights(Block block, uint quad) {
    vec2 scale = block_scale(block, quad / 4);
    vec4 levels = block_levels(block, quad);
    return OFFSETS ? fma(levels, scale.xxxx, scale.yyyy) : levels * scale.x;
}

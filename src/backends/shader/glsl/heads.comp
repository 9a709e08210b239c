// Applies the norm and RoPE to one head, and stores it as a key, a value or a scaled query. For
// a quantised cache, all three are turned, and keys and values are then rounded.
#version 450
#define THREADS HEAD_THREADS
#define JOB heads_job
#include "common.glsl"
#include "cache.glsl"
#include "transform.glsl"

// The inverse of levels_of, rounded.
vec2 codes_of(vec2 levels) {
    if (BITS == 4)
        levels = sign(levels) * (sqrt(1 + 4 * KV_BEND * abs(levels)) - 1) * (0.5 / KV_BEND);
    return clamp(roundEven(levels), -float(MIDDLE_CODE), float(MIDDLE_CODE - 1));
}

// Rounds one block as kv_quant.h describes.
void store_block(uint64_t part, uint position, uint block) {
    float least = 0, most = 0;
    for (uint i = 32 * block; i < 32 * block + 32; i++) {
        least = min(least, transformed[i]);
        most = max(most, transformed[i]);
    }
    float peak = most > -least ? most : least;
    float inverse = abs(peak) < 1e-30 ? 0 : levels_of(vec2(-float(MIDDLE_CODE))).x / peak;
    float least_error = 0, best_factor = 0, scale = 0;
    for (uint trial = 0; trial < (BITS == 4 ? KV_STRETCHES : 1); trial++) {
        float stretch = BITS == 4 ? KV_LEAST_STRETCH + KV_STRETCH_STEP * float(trial) : 1;
        float products = 0, squares = 0, misses = 0, along = 0, factor = inverse * stretch;
        for (uint pair = 16 * block; pair < 16 * block + 16; pair++) {
            vec2 targets = head_pair(0, pair) * factor, levels = levels_of(codes_of(targets));
            products += dot(head_pair(0, pair), levels);
            squares += dot(levels, levels);
            misses += dot(targets - levels, targets - levels);
            along += dot(targets - levels, levels);
        }
        squares = max(squares, 1);
        float error = (misses - along * along / squares) / (stretch * stretch);
        if (trial == 0 || error < least_error) {
            least_error = error;
            best_factor = factor;
            scale = products / squares;
        }
    }
    for (uint pair = 16 * block; pair < 16 * block + 16; pair += PAIRS_IN_WORD) {
        uint word = 0;
        [[unroll]] for (uint j = 0; j < PAIRS_IN_WORD; j++) {
            vec2 targets = head_pair(0, pair + j) * best_factor;
            uvec2 codes = uvec2(codes_of(targets) + float(MIDDLE_CODE));
            word |= (codes.x | codes.y << 16) << j * BITS;
        }
        uint index = index_in(job.target, position, pair / 4);
        Words(part).at[(4 * index + pair % 4) / PAIRS_IN_WORD] = word;
    }
    // Another workgroup may be writing the other half of the word.
    Words scales = scale_word(part, position, 4 * block);
    uint shift = position % 2 * 16;
    atomicAnd(scales.at[0], ~(0xffffu << shift));
    atomicOr(scales.at[0], packHalf2x16(vec2(scale, 0)) << shift);
}

void main() {
    int position = ROW(GROUP.y).position;
    if (job.target == HEADS_TO_ROTATIONS) {
        for (uint i = THREAD; i < job.rope.pairs; i += THREADS)
            AT(Floats2, job.result)[GROUP.y * job.rope.pairs + i] =
                rotation(GROUP.y, position, i, AT(Floats, job.rope.frequencies)[i]);
        return;
    }
    uint number = GROUP.y * gl_NumWorkGroups.x + GROUP.x, slot = uint(position) % PAGE;
    load_head(job.source, number, job.rope.pairs);
    bool stores = job.target <= HEADS_TO_VALUES;
    uint64_t keys = stores ? keys_of(pages_of(GROUP.y), uint(position) / PAGE, GROUP.x) : 0;
    transform_head(job.source, job.rope.pairs, job.scale, GROUP.y, position);
    for (uint eighth = THREAD; stores && BITS == 0 && eighth < KEY_SIZE / 8; eighth += THREADS)
        store_eight(job.target, keys, slot, eighth, head_halves(eighth));
    if (stores && BITS != 0 && THREAD < KEY_SIZE / 32)
        store_block(job.target == HEADS_TO_KEYS ? keys : values_after(keys), slot, THREAD);
    for (uint i = THREAD; !stores && i < HEAD_PAIRS; i += THREADS) {
        if (job.target == HEADS_TO_QUERIES)
            AT(Floats2, job.result)[number * HEAD_PAIRS + i] = head_pair(0, i);
        else
            AT(Words, job.result)[number * HEAD_PAIRS + i] = packHalf2x16(head_pair(0, i));
    }
}

// The norm and RoPE of heads, each by a team of HEAD_THREADS. For a quantised cache, heads are also
// turned. heads.comp and attend_split.comp both use this, and must get the same bits.

// The parts of a rope that few models have. A shader's own constants come before them.
layout(constant_id = 8) const bool PLANAR = false;
layout(constant_id = 9) const bool MULTIMODAL = false;
layout(constant_id = 10) const uint LINE_PAIRS = 0;
layout(constant_id = 11) const uint COLUMN_PAIRS = 0;
layout(constant_id = 12) const int SHIFT = 0;
layout(constant_id = 13) const int GROWTH_PERIOD = 0;
layout(constant_id = 14) const float GROWTH = 0;

const uint HEAD_PAIRS = KEY_SIZE / 2, HEAD_ITEMS = (HEAD_PAIRS + HEAD_THREADS - 1) / HEAD_THREADS;

#define HEAD_SLOTS (THREADS / HEAD_THREADS)
#define HEAD_SLOT (THREAD / HEAD_THREADS)
#define HEAD_LANE (THREAD % HEAD_THREADS)

shared float transformed[HEAD_SLOTS * KEY_SIZE], head_squares[THREADS];

vec2 head_items[HEAD_ITEMS], head_weights[HEAD_ITEMS];
float head_frequencies[HEAD_ITEMS];

vec2 head_pair(uint slot, uint pair) {
    uint at = slot * KEY_SIZE + 2 * pair;
    return vec2(transformed[at], transformed[at + 1]);
}

#define UNTURNED(pair) head_pair(0, pair)
#include "hadamard.glsl"

// A GPU's sine is accurate only near 0, so the angle is reduced first (Cody and Waite): 2 pi is
// split into three constants, of which the first two multiply exactly.
vec2 cosine_and_sine(float angle) {
    precise float turns = roundEven(angle * 0.15915494);
    precise float rest =
        angle - turns * 6.28125 - turns * 0.00193023681640625 - turns * 5.07036318e-6;
    return vec2(cos(rest), sin(rest));
}

// Which of a row's coordinates turns pair i.
uint axis_of(uint i) {
    if (PLANAR)
        return i >= job.rope.pairs / 2 ? 1 : 0;
    return i / 3 < (i % 3 == 1 ? LINE_PAIRS : COLUMN_PAIRS) ? i % 3 : 0;
}

// The cosine and the sine of pair i of row `index`, times the rope's magnitude.
vec2 rotation(uint index, int position, uint i, float frequency) {
    position = SHIFT + (PLANAR || MULTIMODAL ? ROW(index).coordinates[axis_of(i)] : position);
    precise float angle = float(position) * frequency, magnitude = job.rope.magnitude;
    if (GROWTH_PERIOD != 0)
        magnitude *= 1 + GROWTH * log(float(1 + position / max(GROWTH_PERIOD, 1)));
    precise vec2 turn = magnitude * cosine_and_sine(angle);
    return turn;
}

// The columns of a pair for RoPE. A latent head has its adjacent pairs last, and they are not
// normalised. Numbering them first lets pair i take frequency i in both kinds.
uvec2 columns_of(uint i) {
    if (2 * i >= SIZE)
        return uvec2(2 * i, 2 * i + 1);
    return LATENT != 0 ? (2 * i + LATENT) % SIZE + uvec2(0, 1) : uvec2(i, SIZE / 2 + i);
}

// Starts the loads of head `number` of a source, of which `pairs` rotate. It waits for none.
void load_head(head_source from, uint number, uint pairs) {
    [[unroll]] for (uint k = 0; k < HEAD_ITEMS; k++) {
        uint i = HEAD_LANE + k * HEAD_THREADS;
        uvec2 at = columns_of(i), source = number * SIZE + at;
        head_frequencies[k] = i < pairs ? AT(Floats, job.rope.frequencies)[i] : 0;
        head_items[k] = vec2(0);
        head_weights[k] = vec2(1);
        if (at.x < SIZE)
            head_items[k] = vec2(AT(Floats, from.heads)[source.x], AT(Floats, from.heads)[source.y]);
        if (at.x < RESULT_SIZE && from.weight != 0)
            head_weights[k] = vec2(AT(Floats, from.weight)[at.x], AT(Floats, from.weight)[at.y]);
    }
}

void put_head_pair(uint slot, uvec2 columns, vec2 pair) {
    if (columns.x < KEY_SIZE) {
        transformed[slot * KEY_SIZE + columns.x] = pair.x;
        transformed[slot * KEY_SIZE + columns.y] = pair.y;
    }
}

// The sum goes through shared memory, since the size of subgroups may differ between shaders.
float inverse_root_of_head(float epsilon) {
    precise float own = 0;
    [[unroll]] for (uint k = 0; k < HEAD_ITEMS; k++)
        if (columns_of(HEAD_LANE + k * HEAD_THREADS).x < RESULT_SIZE)
            own = fma(head_items[k].x, head_items[k].x, fma(head_items[k].y, head_items[k].y, own));
    head_squares[THREAD] = own;
    barrier();
    precise vec4 sums = vec4(0);
    [[unroll]] for (uint i = 0; i < HEAD_THREADS; i += 4) {
        uint at = HEAD_SLOT * HEAD_THREADS + i;
        sums += vec4(head_squares[at], head_squares[at + 1], head_squares[at + 2],
                     head_squares[at + 3]);
    }
    precise float mean = fma(sums.x + sums.y + (sums.z + sums.w), 1.0 / RESULT_SIZE, epsilon);
    return epsilon < 0 ? 1 : inversesqrt(mean);
}

// Leaves what load_head got in the team's slot of `transformed`, with zeros after it. Every thread
// must call this.
void transform_head(head_source from, uint pairs, float scale, uint index, int position) {
    float inverse = inverse_root_of_head(from.epsilon);
    [[unroll]] for (uint k = 0; k < HEAD_ITEMS; k++) {
        uint i = HEAD_LANE + k * HEAD_THREADS;
        precise vec2 x = head_items[k] * head_weights[k];
        if (i < pairs) {
            vec2 turn = rotation(index, position, i, head_frequencies[k]);
            x = x * turn.x + vec2(-x.y, x.x) * turn.y;
        }
        x *= columns_of(i).x < RESULT_SIZE ? scale * inverse : scale;
        put_head_pair(HEAD_SLOT, columns_of(i), x);
    }
    barrier();
    if (BITS == 0)
        return;
    uint first = HEAD_SLOT * HEAD_PAIRS;
    [[unroll]] for (uint k = 0; k < HEAD_ITEMS; k++)
        head_items[k] = turned_pair(first + min(HEAD_LANE + k * HEAD_THREADS, HEAD_PAIRS - 1));
    barrier();
    [[unroll]] for (uint k = 0; k < HEAD_ITEMS; k++)
        put_head_pair(HEAD_SLOT, 2 * (HEAD_LANE + k * HEAD_THREADS) + uvec2(0, 1), head_items[k]);
    barrier();
}

// Where eight columns of a position lie among the keys or the values of a page.
uint index_in(uint target, uint position, uint eighth) {
    return target == HEADS_TO_KEYS ? key_index(position, eighth) : value_index(position, eighth);
}

// Eight columns of the team's head.
uvec4 head_halves(uint eighth) {
    uvec4 halves;
    [[unroll]] for (uint c = 0; c < 4; c++)
        halves[c] = packHalf2x16(head_pair(HEAD_SLOT, 4 * eighth + c));
    return halves;
}

// Writes them to a float16 page, whose keys start at `keys`.
void store_eight(uint target, uint64_t keys, uint position, uint eighth, uvec4 halves) {
    Words4 part = Words4(target == HEADS_TO_KEYS ? keys : values_after(keys));
    part.at[index_in(target, position, eighth)] = halves;
}

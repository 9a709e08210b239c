// Attention of every kind, and the caches that it reads.
#include "base/numbers.h"
#include "check/cases.h"

#include <math.h>
#include <stdio.h>

struct attention_case {
    int heads, kv_heads, size, pairs, window;
    bool normalise;
    int depth;
};

// A store and an attention over all rows, then a second attention for the output rows alone.
static void build_attention(struct rig *rig, struct attention_case c) {
    int rope = rig_rope(rig, c.pairs, c.normalise ? 1 : 1.1f);
    if (rig_failed(rig))
        return;
    rig->program.ropes[rope].shift = c.size == 256;
    if (c.size == 64 || c.size == 72) { // the magnitude takes several steps within their depth
        rig->program.ropes[rope].growth = 0.2f;
        rig->program.ropes[rope].growth_period = 45;
    }
    int weight = c.normalise ? rig_vector(rig, c.size, 1, 0.3f) : NONE;
    struct head_transform rotated = {c.normalise, 1e-6f, weight, rope};
    builder_cache(&rig->builder, 1, 16, c.window); // so that the tested one does not start its page
    int cache = builder_cache(&rig->builder, c.kv_heads, c.size, c.window);
    if (rig_failed(rig))
        return;
    rig->program.pools[0].two_way = c.heads == 14;
    int keys = rig_input(rig, ROWS_ALL, c.kv_heads * c.size);
    int values = c.size == 512 ? keys : rig_input(rig, ROWS_ALL, c.kv_heads * c.size);
    struct op_store store = {cache, values, rotated, {c.normalise, 1e-6f, NONE, NONE}};
    rig_op(rig, (struct op){OP_STORE, .in = keys, .store = store});
    struct op_attend attend = {cache, c.heads, rotated, 1 / sqrtf((float)c.size), NONE};
    for (int set = 0; set < ROW_SET_COUNT; set++) {
        int queries = rig_input(rig, set, c.heads * c.size);
        rig_export(rig, rig_op(rig, (struct op){OP_ATTEND, .in = queries, .attend = attend}));
    }
}

// A prompt of `depth` rows, then batches of several sequences, then decoding.
static void compare_attention(struct trial *trial, int depth, const char *what) {
    for (int first = 0; first < depth; first += 300)
        trial_step(trial, &(struct span){0, first, MIN(300, depth - first), .outputs = 1}, 1,
                   BF16_BOUND, what);
    const struct span ragged[] = {{1, 0, 31, 0, 0}, {0, depth, 3, 3, 0}, {2, 0, 33, 2, 20}};
    const struct span small[] = {{2, 33, 9, 1, 6}, {1, 31, 1, 1, 0}};
    const struct span decode[] = {{1, 32, 1, 1, 0}, {3, 0, 1, 1, 0}, {0, depth + 3, 1, 1, 0}};
    trial_step(trial, ragged, COUNT_OF(ragged), BF16_BOUND, what);
    trial_step(trial, small, COUNT_OF(small), BF16_BOUND, what);
    trial_step(trial, decode, COUNT_OF(decode), BF16_BOUND, what);
    trial_step(trial, &(struct span){0, depth + 4, 1, 1, 0}, 1, BF16_BOUND, what);
    trial_step(trial, &(struct span){0, depth + 5, 40, 2, 0}, 1, BF16_BOUND, what);
}

static void attention(struct trial *trial) {
    static const struct attention_case cases[] = {
        {2, 2, 16, 8, 0, false, 2200},   {14, 2, 64, 32, 0, false, 140},
        {3, 1, 72, 36, 24, true, 140},   {4, 1, 128, 64, 1, true, 70},
        {8, 2, 256, 128, 70, true, 140}, {16, 1, 512, 64, 0, true, 70},
        {20, 1, 32, 16, 512, true, 700}, {2, 1, 512, 64, 0, true, 330},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (trial->brief && cases[i].size != 256)
            continue;
        struct rig *rig = trial_begin(trial, i);
        build_attention(rig, cases[i]);
        char what[64];
        snprintf(what, sizeof what, "heads of %d", cases[i].size);
        compare_attention(trial, cases[i].depth, what);
    }
}

// The result may be kept only as the input of the product that follows, in a layout of its own.
static void attention_before_a_product(struct trial *trial) {
    static const struct attention_case cases[] = {
        {3, 1, 128, 64, 0, true, 70}, {2, 1, 256, 128, 50, true, 70}, {1, 1, 512, 64, 0, true, 70}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig *rig = trial_begin(trial, i);
        build_attention(rig, cases[i]);
        if (rig_failed(rig))
            return;
        int out = rig->program.ops[1].out, width = cases[i].heads * cases[i].size;
        rig->program.values[out].exported = false;
        case_add_linear(rig, out, builder_plain_linear(rig_matrix(rig, bf16, 48, width)));
        trial_rows(trial, &cases[i].depth, 1, 2 * BF16_BOUND, "attention and a product");
    }
}

// Sinks range from far below the scores to far above them.
static void attention_with_sinks(struct trial *trial) {
    static const struct attention_case cases[] = {{16, 2, 64, 32, 128, false, 200},
                                                  {8, 1, 64, 32, 0, false, 1100},
                                                  {3, 3, 16, 8, 5, true, 40}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig *rig = trial_begin(trial, i);
        build_attention(rig, cases[i]);
        int sinks = rig_vector(rig, cases[i].heads, 3, 4);
        if (rig_failed(rig))
            return;
        rig->program.constants[sinks] = 120;
        rig->program.constants[sinks + 1] = -120;
        for (int k = 0; k < rig->program.op_count; k++)
            if (rig->program.ops[k].kind == OP_ATTEND)
                rig->program.ops[k].attend.sinks = sinks;
        compare_attention(trial, cases[i].depth, "sinks");
    }
}

static void build_latent_attention(struct rig *rig, int heads, int latent, int rotary) {
    int size = latent + rotary, rope = rig_rope(rig, rotary / 2, 1.1f);
    builder_latent_cache(&rig->builder, 16, 16); // so that the tested one does not start its page
    int cache = builder_latent_cache(&rig->builder, latent, rotary);
    int keys = rig_input(rig, ROWS_ALL, size);
    struct head_transform key = {true, 1e-6f, rig_vector(rig, latent, 1, 0.3f), rope};
    struct op_store store = {cache, keys, key, {false, 0, NONE, NONE}};
    rig_op(rig, (struct op){OP_STORE, .in = keys, .store = store});
    struct op_attend attend = {cache, heads, {false, 0, NONE, rope}, 1 / sqrtf((float)size), NONE};
    for (int set = 0; set < ROW_SET_COUNT; set++) {
        int queries = rig_input(rig, set, heads * size);
        rig_export(rig, rig_op(rig, (struct op){OP_ATTEND, .in = queries, .attend = attend}));
    }
}

static void latent_attention(struct trial *trial) {
    static const struct {
        int heads, latent, rotary, depth, bits;
    } cases[] = {{2, 32, 16, 300, 0},
                 {20, 512, 64, 33, 0},
                 {70, 64, 8, 3, 0},
                 {3, 512, 64, 70, 4},
                 {2, 48, 8, 70, 8}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig *rig = trial_begin(trial, i);
        build_latent_attention(rig, cases[i].heads, cases[i].latent, cases[i].rotary);
        if (rig_failed(rig))
            return;
        rig->program.caches[1].bits = cases[i].bits;
        compare_attention(trial, cases[i].depth, "latent attention");
    }
}

// The reference rounds keys and values in the same way, so the usual bound holds. Values get a
// weight, since inputs that are exact in int8 would often lie half way between two levels.
static void quantised_attention(struct trial *trial) {
    static const struct attention_case cases[] = {
        {1, 1, 16, 8, 0, true, 300},     {6, 2, 64, 32, 0, true, 70},
        {3, 1, 72, 35, 24, true, 140},   {4, 1, 128, 64, 1, true, 70},
        {2, 1, 256, 128, 70, true, 140}, {9, 1, 512, 64, 0, true, 33}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        struct attention_case c = cases[i / 2];
        struct rig *rig = trial_begin(trial, i);
        build_attention(rig, c);
        int weight = rig_vector(rig, c.size, 1, 0.3f), sinks = rig_vector(rig, c.heads, 2, 2);
        for (struct op *op = rig->program.ops; op < rig->program.ops + rig->program.op_count;
             op++) {
            if (op->kind == OP_STORE)
                op->store.value.weight = weight;
            if (op->kind == OP_ATTEND && c.size == 64)
                op->attend.sinks = sinks;
        }
        if (rig_failed(rig))
            return;
        int bits = rig->program.caches[1].bits = i % 2 ? 4 : 8;
        char what[64];
        snprintf(what, sizeof what, "heads of %d in %d bits", c.size, bits);
        compare_attention(trial, c.depth, what);
    }
}

// As in an image: all rows see each other, and each layer writes over the same cache.
static void attention_in_a_plane(struct trial *trial) {
    // Heads, their size, and the sections of M-RoPE or NONE for a planar rope.
    static const int shapes[][4] = {
        {3, 64, NONE}, {2, 72, NONE}, {2, 16, NONE}, {1, 64, 11, 10}, {2, 32, 1, 2}};
    static const int counts[] = {9, 63, 315};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct rig *rig = trial_begin(trial, i);
        int heads = shapes[i][0], size = shapes[i][1], rope = rig_rope(rig, size / 2, 1);
        if (rig_failed(rig))
            return;
        struct rope *shape = &rig->program.ropes[rope];
        shape->planar = shapes[i][2] == NONE;
        shape->multimodal = !shape->planar;
        for (int axis = 0; shape->multimodal && axis < 2; axis++)
            shape->sections[axis] = shapes[i][2 + axis];
        int cache = builder_cache(&rig->builder, heads, size, 1 << 20);
        for (int layer = 0; layer < 2; layer++) {
            struct head_transform rotated = {true, 1e-6f, rig_vector(rig, size, 0.5f, 0.2f), rope};
            int keys = rig_input(rig, ROWS_ALL, heads * size);
            int queries = rig_input(rig, ROWS_ALL, heads * size);
            struct op_store store = {
                cache, rig_input(rig, ROWS_ALL, heads * size), rotated, {true, 1e-6f, NONE, NONE}};
            rig_op(rig, (struct op){OP_STORE, .in = keys, .store = store});
            struct op_attend attend = {cache, heads, rotated, 0.5f, NONE};
            rig_export(rig, rig_op(rig, (struct op){OP_ATTEND, .in = queries, .attend = attend}));
        }
        for (size_t k = 0; k < COUNT_OF(counts); k++)
            trial_step(trial, &(struct span){.rows = counts[k], .two_way = counts[k]}, 1,
                       BF16_BOUND, "planar attention");
    }
}

// As in an encoder: texts share a step, and some layers see only a few rows on either side.
static void attention_in_both_directions(struct trial *trial) {
    static const int windows[] = {1 << 24, 9, 65};
    struct rig *rig = trial_begin(trial, 6);
    for (size_t layer = 0; layer < 2 * COUNT_OF(windows); layer++) {
        int heads = 3, size = layer % 2 ? 32 : 64;
        struct state_pool pool = {
            .kind = STATE_WINDOWED, .window = windows[layer / 2], .centred = true};
        struct head_transform plain = {false, 0, NONE, NONE};
        int cache = builder_passing_cache(&rig->builder, heads, size, pool);
        int keys = rig_input(rig, ROWS_ALL, heads * size);
        int queries = rig_input(rig, layer == 3 ? ROWS_OUTPUT : ROWS_ALL, heads * size);
        struct op_store store = {cache, rig_input(rig, ROWS_ALL, heads * size), plain, plain};
        rig_op(rig, (struct op){OP_STORE, .in = keys, .store = store});
        struct op_attend attend = {.cache = cache, .heads = heads, .query = plain, .scale = 0.2f};
        rig_export(rig, rig_op(rig, (struct op){OP_ATTEND, .in = queries, .attend = attend}));
    }
    const struct span many[] = {{0, 0, 150, 3, 150}, {1, 0, 1, 1, 1}, {2, 0, 37, 37, 37}};
    const struct span few[] = {{0, 0, 21, 1, 21}, {1, 0, 12, 12, 12}};
    trial_step(trial, many, COUNT_OF(many), BF16_BOUND, "two-way attention");
    trial_step(trial, few, COUNT_OF(few), BF16_BOUND, "two-way attention");
}

static void attention_in_a_band(struct trial *trial) {
    static const int shapes[][3] = {{8, 128, 12}, {3, 10, 1}, {2, 72, BAND_REACH_LIMIT}};
    struct rig *rig = trial_begin(trial, 4);
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        int heads = shapes[i][0], width = heads * shapes[i][1], reach = shapes[i][2];
        struct op op = {OP_BAND, .in = rig_input(rig, ROWS_ALL, width),
                        .band = {.heads = heads, .reach = reach, .cap = i ? 3 : 50}};
        op.band.keys = rig_input(rig, ROWS_ALL, width);
        op.band.values = rig_input(rig, ROWS_ALL, width);
        op.band.weight = rig_vector(rig, shapes[i][1], 0.2f, 0.1f);
        op.band.relative = rig_vector(rig, reach * width, 0, 1);
        rig_export(rig, rig_op(rig, op));
    }
    trial_few_rows(trial, 1e-4, "banded attention");
}

const struct check_case attention_cases[] = {
    CASE(attention, CASE_BRIEF),
    CASE(attention_before_a_product, 0),
    CASE(attention_with_sinks, CASE_OPTIONAL),
    CASE(latent_attention, CASE_OPTIONAL | CASE_ADVISORY),
    CASE(quantised_attention, CASE_OPTIONAL | CASE_ADVISORY),
    CASE(attention_in_a_plane, 0),
    CASE(attention_in_both_directions, 0),
    CASE(attention_in_a_band, CASE_BRIEF),
    {0},
};

// Products with matrices, and rows of them, in every encoding.
#include "base/numbers.h"
#include "check/cases.h"

#include <math.h>

// Each encoding has shaders of its own to compile, so the short form takes the commonest of GGUF
// and of MLX. The tiny model adds Q4_0.
static bool is_common(struct encoding encoding) {
    if (encoding.kind == ENCODING_MLX_AFFINE)
        return encoding.bits == mlx4.bits && encoding.group == mlx4.group;
    return encoding.kind == ENCODING_Q4_K;
}

int case_add_linear(struct rig *rig, int in, struct op_linear linear) {
    return rig_export(rig, rig_op(rig, (struct op){OP_LINEAR, .in = in, .linear = linear}));
}

static void products_in_every_encoding(struct trial *trial) {
    for (int e = 0; e < rig_encoding_count; e++) {
        struct encoding encoding = rig_encodings[e];
        int block = encoding_block(encoding);
        // A few sums can all cancel, and rounding the weights to bf16 is then large beside them.
        int fewest = trial->tested->host_memory ? 1 : 41;
        const int shapes[][2] = {{fewest, MAX(block, 7)},
                                 {17, 3 * MAX(block, 27)},
                                 {144, 256},
                                 {47, ROUND_UP(1400, block)}};
        if (trial->brief && !is_common(encoding))
            continue;
        struct rig *rig = trial_begin(trial, (uint64_t)e);
        for (size_t i = 0; i < COUNT_OF(shapes); i++)
            case_add_linear(
                rig, rig_input(rig, ROWS_ALL, shapes[i][1]),
                builder_plain_linear(rig_matrix(rig, encoding, shapes[i][0], shapes[i][1])));
        trial_few_rows(trial, trial_product_bound(trial), encoding_name(encoding));
    }
}

static void products_at_every_row_count(struct trial *trial) {
    static const int counts[] = {1,  2,  3,  4,  5,  7,  8,   9,   15,  16, 17,
                                 31, 32, 33, 63, 64, 65, 127, 128, 129, 257};
    const struct encoding encodings[] = {q4_0, q4_k, q6_k, mlx4, bf16};
    struct rig *rig = trial_begin(trial, 1);
    int in = rig_input(rig, ROWS_ALL, 512);
    for (size_t e = 0; e < COUNT_OF(encodings); e++)
        case_add_linear(rig, in,
                        builder_plain_linear(rig_matrix(rig, encodings[e], 40 + (int)e, 512)));
    trial_rows(trial, counts, COUNT_OF(counts), trial_product_bound(trial),
               "products of one input");
}

static void products_of_long_rows_and_many_rows(struct trial *trial) {
    static const int shapes[][2] = {{48, 21504}, {32, 4864}, {32, 2304}, {2112, 704}, {20000, 64}};
    static const int counts[] = {1, 4, 8, 66};
    struct rig *rig = trial_begin(trial, 2);
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        case_add_linear(rig, rig_input(rig, ROWS_ALL, shapes[i][1]),
                        builder_plain_linear(rig_matrix(rig, q4_0, shapes[i][0], shapes[i][1])));
    trial_rows(trial, counts, COUNT_OF(counts), trial_product_bound(trial), "large products");
}

// The inputs are exact in bfloat16, so rounding them to it must change nothing.
static void products_that_may_round_their_inputs(struct trial *trial) {
    static const int shapes[][2] = {{75, 4304}, {144, 256}, {41, 18}, {48, 33}, {300, 258}};
    static const int counts[] = {1, 5, 11, 64, 71};
    struct rig *rig = trial_begin(trial, 10);
    rig->program.rounds_inputs = true;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        int rows = shapes[i][0], columns = shapes[i][1], in = rig_input(rig, ROWS_ALL, columns);
        struct op_linear linear = builder_plain_linear(rig_matrix(rig, bf16, rows, columns));
        case_add_linear(rig, in, linear);
        linear.activation = ACTIVATION_GELU;
        linear.up = rig_matrix(rig, i == 1 ? f32 : bf16, rows, columns);
        case_add_linear(rig, in, linear);
    }
    trial_rows(trial, counts, COUNT_OF(counts), trial_product_bound(trial), "rounded inputs");
}

static void products_with_their_optional_parts(struct trial *trial) {
    // A GPU splits rows of 1,024 and more among blocks, which then add up.
    const struct {
        struct encoding gate, up;
        int rows, columns;
    } cases[] = {{q4_0, q4_0, 160, 256}, {q4_k, q6_k, 160, 256}, {bf16, bf16, 75, 256},
                 {f32, q8_0, 75, 256},   {q4_0, q4_0, 74, 1088}, {q8_0, q8_0, 41, 1024}};
    for (size_t e = 0; e < COUNT_OF(cases); e++) {
        struct rig *rig = trial_begin(trial, e);
        enum row_set set = e % 2 ? ROWS_OUTPUT : ROWS_ALL;
        int rows = cases[e].rows, columns = cases[e].columns, in = rig_input(rig, set, columns);
        for (int parts = 0; parts < 6; parts++) {
            struct op_linear linear =
                builder_plain_linear(rig_matrix(rig, cases[e].gate, rows, columns));
            linear.activation = (enum activation)(parts % 3);
            if (parts % 2 == 0)
                linear.bias = rig_vector(rig, rows, 0, 1);
            if (parts == 1 || parts == 2)
                linear.up = rig_matrix(rig, cases[e].up, rows, columns);
            if (parts == 2)
                linear.up_bias = rig_vector(rig, rows, 0, 1);
            if (parts == 3 || parts == 4)
                linear.addend = rig_input(rig, set, rows);
            if (parts >= 4) {
                linear.multiplier = rig_input(rig, set, 3 * rows);
                linear.multiplier_column = rows;
            }
            case_add_linear(rig, in, linear);
        }
        trial_few_rows(trial, trial_product_bound(trial), encoding_name(cases[e].gate));
    }
}

// What lies between two products may be kept only as the second one's input, padded with zeros.
static void products_of_products(struct trial *trial) {
    enum { WIDTH = 1024, INNER = 86 };
    struct rig *rig = trial_begin(trial, 11);
    int in = rig_input(rig, ROWS_ALL, WIDTH);
    for (int gated = 0; gated < 2; gated++) {
        struct op_linear first = builder_plain_linear(rig_matrix(rig, q4_0, INNER, WIDTH));
        first.activation = ACTIVATION_GELU;
        if (gated)
            first.up = rig_matrix(rig, q4_0, INNER, WIDTH);
        else
            first.multiplier = rig_input(rig, ROWS_ALL, INNER);
        case_add_linear(rig, rig_op(rig, (struct op){OP_LINEAR, .in = in, .linear = first}),
                        builder_plain_linear(rig_matrix(rig, bf16, 48, INNER)));
    }
    trial_few_rows(trial, 2 * trial_product_bound(trial), "two products");
}

static void products_for_each_head(struct trial *trial) {
    const struct {
        struct encoding encoding;
        int heads, rows, columns, passed;
    } cases[] = {{q8_0, 5, 512, 192, 64},
                 {mlx4, 3, 128, 512, 0},
                 {f32, 4, 64, 32, 32},
                 {bf16, 130, 64, 32, 0}};
    static const int counts[] = {1, 3, 9, 64, 150};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (trial->brief && i != 2)
            continue;
        struct rig *rig = trial_begin(trial, i);
        int heads = cases[i].heads, columns = cases[i].columns;
        struct op_head_linear linear = {
            rig_matrix(rig, cases[i].encoding, heads * cases[i].rows, columns), heads,
            cases[i].passed};
        int in = rig_input(rig, i == 1 ? ROWS_OUTPUT : ROWS_ALL, heads * (columns + linear.passed));
        rig_export(rig, rig_op(rig, (struct op){OP_HEAD_LINEAR, .in = in, .head_linear = linear}));
        trial_rows(trial, counts, COUNT_OF(counts), trial_product_bound(trial),
                   "products for each head");
    }
}

// Products that share an input, with the clamps and the gate that a back end may fuse with them.
static void maps_around_products(struct trial *trial) {
    const struct clamp open = {-INFINITY, INFINITY}, narrow = {-0.75f, 0.5f};
    const struct op_map plain = {narrow, ACTIVATION_NONE, NONE, open, open, NONE};
    static const int counts[] = {1, 2, 9, 67, 200};
    struct rig *rig = trial_begin(trial, 6);
    for (int width = 144; width <= 256; width += 112) {
        int in = rig_input(rig, ROWS_ALL, width), out[5];
        in = rig_op(rig, (struct op){OP_MAP, .in = in, .map = plain});
        for (int i = 0; i < 5; i++) {
            struct op_linear linear = builder_plain_linear(rig_matrix(rig, bf16, 75, width));
            out[i] = rig_op(rig, (struct op){OP_LINEAR, .in = in, .linear = linear});
            if (i < 3)
                rig_export(rig, rig_op(rig, (struct op){OP_MAP, .in = out[i], .map = plain}));
        }
        rig_export(rig, out[1]);
        struct op_map gate = {{-1, 2}, ACTIVATION_GELU, out[4], narrow, {-0.4f, 0.3f}, NONE};
        rig_export(rig, rig_op(rig, (struct op){OP_MAP, .in = out[3], .map = gate}));
    }
    trial_rows(trial, counts, COUNT_OF(counts), 2 * trial_product_bound(trial), "clamped products");
}

static void embeddings_in_every_encoding(struct trial *trial) {
    for (int e = 0; e < rig_encoding_count; e++) {
        if (trial->brief && rig_encodings[e].kind != ENCODING_Q4_0)
            continue;
        struct rig *rig = trial_begin(trial, (uint64_t)e);
        int block = encoding_block(rig_encodings[e]);
        struct op_embed embed = {rig_matrix(rig, rig_encodings[e], 150, 3 * MAX(block, 27)), 7.5f};
        int x = rig_export(rig, rig_op(rig, (struct op){OP_EMBED, .embed = embed}));
        rig_export(rig, rig_op(rig, (struct op){OP_GATHER, .in = x}));
        trial_few_rows(trial, trial_product_bound(trial), encoding_name(rig_encodings[e]));
    }
}

const struct check_case product_cases[] = {
    CASE(products_in_every_encoding, CASE_BRIEF),
    CASE(products_at_every_row_count, 0),
    CASE(products_of_long_rows_and_many_rows, 0),
    CASE(products_that_may_round_their_inputs, 0),
    CASE(products_with_their_optional_parts, 0),
    CASE(products_of_products, 0),
    CASE(products_for_each_head, CASE_BRIEF | CASE_OPTIONAL),
    CASE(maps_around_products, 0),
    CASE(embeddings_in_every_encoding, CASE_BRIEF),
    {0},
};

// The ops of recurrent layers.
#include "base/numbers.h"
#include "check/cases.h"

// All of these work in float32 everywhere. A product after them may round its input to bf16.
static const double float_bound = 2e-5;

// Prompts of several sizes of tile, then rows of several sequences at once, with two drafts.
static void compare_steps(struct trial *trial, double tolerance, const char *what) {
    static const struct span steps[][3] = {
        {{0, 0, 1, 0, 0}, {1, 0, 2, 0, 0}, {2, 0, 70, 0, 0}},
        {{0, 1, 1, 0, 0}},
        {{1, 2, 17, 0, 0}, {0, 2, 1, 0, 0}, {2, 70, 9, 0, 0}},
        {{2, 74, 1, 0, 0}, {1, 19, 3, 0, 0}},
        {{1, 20, 16, 0, 0}, {2, 75, 2, 0, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(steps) && trial_start(trial); i++) {
        trial->ours->accepted[2] = trial->oracle->accepted[2] = i == 2 ? 4 : 0;
        trial->ours->accepted[1] = trial->oracle->accepted[1] = i == 3 ? 1 : 0;
        trial_step(trial, steps[i], 1 + !!steps[i][1].rows + !!steps[i][2].rows, tolerance, what);
    }
}

int case_add_conv(struct rig *rig, int x, struct op_causal_conv conv) {
    conv.weights = rig_vector(rig, conv.taps * conv.channels, 0, 0.7f);
    conv.bias = conv.activation == ACTIVATION_NONE ? NONE : rig_vector(rig, conv.channels, 0, 1);
    conv.cache = builder_state(&rig->builder, (conv.taps - 1) * conv.channels);
    return rig_op(rig, (struct op){OP_CAUSAL_CONV, .in = x, .causal_conv = conv});
}

static void causal_convolutions(struct trial *trial) {
    static const int channels[] = {7, 128, 530};
    struct rig *rig = trial_begin(trial, 1);
    int x = rig_input(rig, ROWS_ALL, 533);
    for (int i = 0; i < 3; i++)
        rig_export(rig, case_add_conv(rig, x,
                                      (struct op_causal_conv){.first_column = i,
                                                              .channels = channels[i],
                                                              .taps = 2 + i,
                                                              .activation = i ? ACTIVATION_SILU
                                                                              : ACTIVATION_NONE}));
    compare_steps(trial, float_bound, "convolutions");
}

int case_add_scan(struct rig *rig, int x, int gates, bool delta, struct op_scan scan) {
    scan.key_column = scan.key_heads * scan.key_size;
    scan.value_column = 2 * scan.key_column;
    scan.steps = gates;
    scan.step_column = 1;
    scan.strengths = delta ? gates : NONE;
    scan.strength_column = 1 + scan.heads;
    scan.step_bias = rig_vector(rig, scan.heads, -2, 2);
    scan.decay_rates = rig_vector(rig, scan.heads, -0.6f, 0.5f);
    scan.skips = delta ? NONE : rig_vector(rig, scan.heads, 1, 0.5f);
    scan.cache = builder_state(&rig->builder, scan.heads * scan_head_size(&scan));
    return rig_op(rig, (struct op){OP_SCAN, .in = x, .scan = scan});
}

static void compare_scans(struct trial *trial, bool delta) {
    static const struct op_scan shapes[] = {
        {.heads = 1, .key_heads = 1, .key_size = 128, .value_size = 128},
        {.heads = 4, .key_heads = 2, .key_size = 64, .value_size = 40},
        {.heads = 6, .key_heads = 2, .key_size = 32, .value_size = 4, .tiled = true}};
    struct rig *rig = trial_begin(trial, 2);
    int x = rig_input(rig, ROWS_ALL, 420), gates = rig_input(rig, ROWS_ALL, 13);
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        rig_export(rig, case_add_scan(rig, x, gates, delta, shapes[i]));
    compare_steps(trial, float_bound, delta ? "delta rule" : "selective scan");
}

static void delta_rules(struct trial *trial) {
    compare_scans(trial, true);
}

static void selective_scans(struct trial *trial) {
    compare_scans(trial, false);
}

static int add_norm(struct rig *rig, int x, struct op_gated_norm norm) {
    norm.epsilon = 1e-6f;
    norm.weight = rig_vector(rig, builder_width(&rig->builder, x), 1, 0.3f);
    return rig_op(rig, (struct op){OP_GATED_NORM, .in = x, .gated_norm = norm});
}

// A delta-rule layer between its products, which a back end may fuse for a few rows.
int case_add_mixer(struct rig *rig, int x, int gates, struct op_scan scan) {
    int values = scan.heads * scan.value_size;
    struct op_causal_conv conv = {.first_column = 1,
                                  .channels = 2 * scan.key_heads * scan.key_size + values,
                                  .taps = scan.tiled ? 3 : 4,
                                  .activation = ACTIVATION_SILU};
    int out = case_add_scan(rig, case_add_conv(rig, x, conv), gates, true, scan);
    return add_norm(rig, out,
                    (struct op_gated_norm){scan.value_size, .gate = x, 2, ACTIVATION_SILU});
}

static void delta_mixers(struct trial *trial) {
    static const struct op_scan shapes[] = {
        {.heads = 2, .key_heads = 1, .key_size = 128, .value_size = 128},
        {.heads = 2, .key_heads = 2, .key_size = 64, .value_size = 72},
        {.heads = 6, .key_heads = 2, .key_size = 32, .value_size = 4, .tiled = true}};
    static const struct span steps[][2] = {{{0, 0, 2, 0, 0}, {1, 0, 35, 0, 0}},
                                           {{0, 2, 1, 0, 0}},
                                           {{1, 35, 6, 0, 0}, {0, 3, 1, 0, 0}},
                                           {{0, 4, 1, 0, 0}, {1, 39, 1, 0, 0}}};
    struct rig *rig = trial_begin(trial, 7);
    int x = rig_input(rig, ROWS_ALL, 515), gates = rig_input(rig, ROWS_ALL, 13);
    for (size_t i = 0; i < (trial->brief ? 1 : COUNT_OF(shapes)); i++)
        rig_export(rig, case_add_mixer(rig, x, gates, shapes[i]));
    for (size_t i = 0; i < COUNT_OF(steps) && trial_start(trial); i++) {
        trial->ours->accepted[1] = trial->oracle->accepted[1] = i == 2 ? 4 : 0;
        trial_step(trial, steps[i], 1 + !!steps[i][1].rows, float_bound, "mixers");
    }
}

// Prompts that go on from a state, end within a chunk of rows, and store a state after every row.
static void scans_of_long_prompts(struct trial *trial) {
    static const struct span steps[][2] = {{{0, 0, 150, 0, 0}, {1, 0, 32, 0, 0}},
                                           {{1, 32, 47, 0, 0}, {0, 150, 35, 0, 0}},
                                           {{0, 169, 1, 0, 0}, {1, 79, 1, 0, 0}}};
    struct rig *rig = trial_begin(trial, 8);
    int x = rig_input(rig, ROWS_ALL, 320), gates = rig_input(rig, ROWS_ALL, 19);
    rig_export(rig, case_add_scan(rig, x, gates, true, (struct op_scan){.heads = 2, 1, 128, 32}));
    rig_export(rig, case_add_scan(rig, x, gates, false, (struct op_scan){.heads = 9, 1, 32, 8}));
    for (size_t i = 0; i < COUNT_OF(steps) && trial_start(trial); i++) {
        trial->ours->accepted[0] = trial->oracle->accepted[0] = i == 1 ? 19 : 0;
        trial_step(trial, steps[i], 2, float_bound, "long scans");
    }
}

static void gates_and_joins(struct trial *trial) {
    struct rig *rig = trial_begin(trial, 3);
    int x = rig_input(rig, ROWS_ALL, 384), gate = rig_input(rig, ROWS_ALL, 2701);
    rig_export(rig,
               add_norm(rig, x, (struct op_gated_norm){128, .gate = gate, 3, ACTIVATION_SILU}));
    rig_export(rig,
               add_norm(rig, x, (struct op_gated_norm){48, .gate = gate, 0, ACTIVATION_SIGMOID}));
    rig_export(
        rig, add_norm(rig, x, (struct op_gated_norm){192, .gate = gate, 5, ACTIVATION_SILU, true}));
    int normed = rig_export(rig, add_norm(rig, gate, (struct op_gated_norm){2701, .gate = NONE}));
    struct op_row_gate row_gate = {x, rig_vector(rig, 384, 0, 0.1f), normed};
    rig_export(rig, rig_op(rig, (struct op){OP_ROW_GATE, .in = gate, .row_gate = row_gate}));
    row_gate.addend = NONE;
    rig_export(rig, rig_op(rig, (struct op){OP_ROW_GATE, .in = gate, .row_gate = row_gate}));
    rig_export(rig, rig_op(rig, (struct op){OP_JOIN, .in = x, .join = {gate}}));
    compare_steps(trial, float_bound, "gates");
}

static void products_around_gates(struct trial *trial) {
    struct rig *rig = trial_begin(trial, 4);
    int x = rig_input(rig, ROWS_ALL, 256), gate = rig_input(rig, ROWS_ALL, 256);
    int normed = add_norm(rig, x, (struct op_gated_norm){128, .gate = gate, 0, ACTIVATION_SILU});
    struct op_linear linear = builder_plain_linear(rig_matrix(rig, bf16, 64, 256));
    linear.activation = ACTIVATION_SIGMOID;
    linear.multiplier = x;
    rig_export(rig, rig_op(rig, (struct op){OP_LINEAR, .in = normed, .linear = linear}));
    compare_steps(trial, BF16_BOUND, "products");
}

// Hybrids have these too. Their inner results are rounded to int8 or bf16.
static void ungated_experts(struct trial *trial) {
    struct rig *rig = trial_begin(trial, 6);
    int x = rig_input(rig, ROWS_ALL, 128), set = rig_experts(rig, q4_0, q4_0, 4, 128, 96);
    for (int expert = 0; expert < 4 && !rig_failed(rig); expert++)
        rig->program.expert_sets[set].experts[expert][EXPERT_UP].source.rows = 0;
    struct op_route route = {.matrix = rig_matrix(rig, f32, 4, 128),
                             .used = 2,
                             .expert_scales = NONE,
                             .set = set,
                             .bias = NONE,
                             .choice_bias = NONE};
    struct op_experts experts = {set,
                                 rig_op(rig, (struct op){OP_ROUTE, .in = x, .route = route}),
                                 ACTIVATION_SQUARED_RELU,
                                 NONE,
                                 NONE,
                                 NONE,
                                 NONE};
    rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = x, .experts = experts}));
    compare_steps(trial, INT8_BOUND, "ungated experts");
}

// A gated dense branch lies between a route and its experts.
static void experts_with_a_shared_one(struct trial *trial) {
    struct rig *rig = trial_begin(trial, 9);
    int x = rig_input(rig, ROWS_ALL, 320);
    struct op_route route = {.matrix = rig_matrix(rig, f32, 40, 320),
                             .used = 3,
                             .normalise = true,
                             .set = rig_experts(rig, q4_0, q4_0, 40, 320, 32)};
    struct op_experts experts = {.set = route.set, .activation = ACTIVATION_SILU};
    experts.route = rig_export(rig, rig_op(rig, (struct op){OP_ROUTE, .in = x, .route = route}));
    struct op_linear linear = builder_plain_linear(rig_matrix(rig, q4_0, 320, 320));
    int shared = rig_op(rig, (struct op){OP_LINEAR, .in = x, .linear = linear});
    struct op_row_gate gate = {x, rig_vector(rig, 320, 0, 0.1f), x};
    experts.addend = rig_op(rig, (struct op){OP_ROW_GATE, .in = shared, .row_gate = gate});
    rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = x, .experts = experts}));
    static const int counts[] = {1, 1, 3, 66};
    trial_rows(trial, counts, COUNT_OF(counts), INT8_BOUND, "a shared expert");
}

const struct check_case recurrent_cases[] = {
    CASE(causal_convolutions, CASE_BRIEF),
    CASE(delta_rules, CASE_BRIEF),
    CASE(selective_scans, 0),
    CASE(delta_mixers, CASE_BRIEF),
    CASE(scans_of_long_prompts, 0),
    CASE(gates_and_joins, CASE_BRIEF),
    CASE(products_around_gates, 0),
    CASE(ungated_experts, 0),
    CASE(experts_with_a_shared_one, 0),
    {0},
};

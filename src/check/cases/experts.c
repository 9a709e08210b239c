// Routers and mixtures of experts.
#include "base/numbers.h"
#include "check/cases.h"

static void routing_and_experts(struct trial *trial) {
    const struct {
        struct encoding router, inner, down;
        int count, used, width, inner_width;
    } cases[] = {{f32, q4_0, q4_0, 128, 8, 64, 96},
                 {bf16, q4_k, q8_0, 6, 2, 256, 160},
                 {rig_encodings[23], mlx4, f32, 17, 3, 128, 64},
                 {f32, mlx4, mlx4, 5, 2, 128, 320},
                 {q4_0, bf16, f32, 4, 4, 96, 37}};
    static const int counts[] = {1, 2, 9, 64, 150};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (trial->brief && i != 1)
            continue;
        struct rig *rig = trial_begin(trial, i);
        int count = cases[i].count, width = cases[i].width;
        enum row_set rows = i == 2 ? ROWS_OUTPUT : ROWS_ALL;
        int set =
            rig_experts(rig, cases[i].inner, cases[i].down, count, width, cases[i].inner_width);
        struct op_route route = {.matrix = rig_matrix(rig, cases[i].router, count, width),
                                 .used = cases[i].used,
                                 .normalise = i != 1,
                                 .expert_scales = i % 2 ? NONE : rig_vector(rig, count, 1, 0.5f),
                                 .set = set};
        int in = rig_input(rig, rows, width);
        int choices = rig_export(rig, rig_op(rig, (struct op){OP_ROUTE, .in = in, .route = route}));
        struct op_experts experts = {.set = set,
                                     .route = choices,
                                     .activation = i % 2 ? ACTIVATION_SILU : ACTIVATION_GELU,
                                     .addend = i % 2 ? in : NONE};
        rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = in, .experts = experts}));
        // Only a quantised down matrix rounds the gated row, which is not exact as the inputs are.
        bool exact = trial->tested->host_memory && encoding_is_float(cases[i].down);
        trial_rows(trial, counts, COUNT_OF(counts), exact ? trial_product_bound(trial) : INT8_BOUND,
                   encoding_name(cases[i].inner));
    }
}

static void routers_with_biases_and_groups(struct trial *trial) {
    static const struct {
        enum route_scoring scoring;
        int count, used, groups, groups_used;
        bool normalise;
    } cases[] = {{SCORING_SOFTMAX, 32, 4, 0, 0, true},
                 {SCORING_SOFTMAX, 5, 2, 0, 0, false},
                 {SCORING_SIGMOID, 64, 4, 0, 0, true},
                 {SCORING_SIGMOID, 256, 8, 8, 4, true},
                 {SCORING_SIGMOID, 6, 3, 3, 2, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig *rig = trial_begin(trial, i);
        int count = cases[i].count;
        struct op_route route = {.matrix = rig_matrix(rig, f32, count, 64),
                                 .used = cases[i].used,
                                 .normalise = cases[i].normalise,
                                 .scoring = cases[i].scoring,
                                 .groups = cases[i].groups,
                                 .groups_used = cases[i].groups_used};
        route.set = rig_experts(rig, q4_0, q4_0, count, 64, 32);
        route.expert_scales = rig_vector(rig, count, 2.5f, 0.1f);
        if (cases[i].scoring == SCORING_SOFTMAX)
            route.bias = rig_vector(rig, count, 0, 1);
        else // every merit is negative in the last case, and still above a dropped group's
            route.choice_bias = rig_vector(rig, count, i == 4 ? -2 : 0, 0.3f);
        int in = rig_input(rig, ROWS_ALL, 64);
        rig_export(rig, rig_op(rig, (struct op){OP_ROUTE, .in = in, .route = route}));
        trial_few_rows(trial, 1e-4, "routers");
    }
}

// The biases are large enough to meet all three clamps.
static void experts_with_biases_and_clamps(struct trial *trial) {
    const struct encoding mxfp4 = {.kind = ENCODING_MXFP4};
    const struct {
        struct encoding gate, down;
        int count, width, inner;
    } cases[] = {{mxfp4, mxfp4, 8, 192, 96}, {bf16, bf16, 5, 74, 37}, {q4_0, q8_0, 6, 1088, 64}};
    static const int counts[] = {1, 2, 9, 64, 150};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig *rig = trial_begin(trial, i);
        int count = cases[i].count, width = cases[i].width, inner = cases[i].inner;
        int in = rig_input(rig, ROWS_ALL, width);
        struct op_route route = {
            .matrix = rig_matrix(rig, f32, count, width), .used = 4, .normalise = true};
        route.set = rig_experts(rig, cases[i].gate, cases[i].down, count, width, inner);
        struct op_experts experts = {
            .set = route.set, .activation = ACTIVATION_CLAMPED_SWIGLU, .addend = in};
        experts.route = rig_op(rig, (struct op){OP_ROUTE, .in = in, .route = route});
        experts.gate_bias = rig_vector(rig, count * inner, 2, 10);
        experts.up_bias = rig_vector(rig, count * inner, 0, 10);
        experts.down_bias = rig_vector(rig, count * width, 0, 10);
        rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = in, .experts = experts}));
        trial_rows(trial, counts, COUNT_OF(counts), INT8_BOUND, "biased experts");
    }
}

static int add_norm(struct rig *rig, int in, int width) {
    struct op_norm norm = {width, 1e-6f, rig_vector(rig, width, 1, 0.3f), NONE, 1};
    return rig_op(rig, (struct op){OP_NORM, .in = in, .norm = norm});
}

// The router and the experts each have a norm of their own, which a back end may fuse
// with the rounding of their inputs. So both of an expert's products round theirs.
static void experts_behind_norms(struct trial *trial) {
    enum { WIDTH = 320, COUNT = 7 };
    static const int counts[] = {3, 70, 310};
    struct rig *rig = trial_begin(trial, 3);
    int in = rig_input(rig, ROWS_ALL, WIDTH);
    struct op_route route = {.matrix = rig_matrix(rig, f32, COUNT, WIDTH),
                             .used = 4,
                             .normalise = true,
                             .expert_scales = NONE,
                             .set = rig_experts(rig, q4_0, q4_0, COUNT, WIDTH, 64)};
    struct op_experts experts = {.set = route.set, .activation = ACTIVATION_GELU, .addend = NONE};
    experts.route =
        rig_op(rig, (struct op){OP_ROUTE, .in = add_norm(rig, in, WIDTH), .route = route});
    in = add_norm(rig, in, WIDTH);
    rig_export(rig, rig_op(rig, (struct op){OP_EXPERTS, .in = in, .experts = experts}));
    trial_rows(trial, counts, COUNT_OF(counts), 2 * INT8_BOUND, "experts behind norms");
}

const struct check_case expert_cases[] = {
    CASE(routing_and_experts, CASE_BRIEF),
    CASE(routers_with_biases_and_groups, CASE_OPTIONAL),
    CASE(experts_with_biases_and_clamps, CASE_OPTIONAL),
    CASE(experts_behind_norms, 0),
    {0},
};

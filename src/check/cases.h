// The cases: each op against the reference, below, at and above the sizes of the back ends' tiles.
// They are the op tests (tests/backends/test_ops.c) as well as the check of a user's device.
//
// To add one, write a function in a file of cases/ and list it at the end of that file. The short
// form must run every kind of op, which tests/check/test_check.c sees to. It may only leave steps
// and programs out, never change them, so that all it asks of a GPU has been asked in the tests.
#ifndef QUERN_CHECK_CASES_H
#define QUERN_CHECK_CASES_H

#include "check/trial.h"

enum case_flag {
    CASE_BRIEF = 1,    // part of the short form
    CASE_OPTIONAL = 2, // the tests, too, let a back end refuse it
    // It rounds to a few levels, so another GPU's last bit can tip a tie and exceed the bound. A
    // failure is reported, but does not bar the GPU.
    CASE_ADVISORY = 4,
};

struct check_case {
    const char *name; // NULL at the end of a group
    void (*run)(struct trial *trial);
    unsigned flags;
};

#define CASE(function, flags)                                                                      \
    { #function, function, flags }

extern const struct check_case product_cases[], row_cases[], attention_cases[], sparse_cases[],
    expert_cases[], recurrent_cases[], model_cases[];
// All of those, and then NULL.
extern const struct check_case *const check_groups[];

static const struct encoding f32 = {.kind = ENCODING_F32}, bf16 = {.kind = ENCODING_BF16},
                             q4_0 = {.kind = ENCODING_Q4_0}, q4_k = {.kind = ENCODING_Q4_K},
                             q6_k = {.kind = ENCODING_Q6_K}, q8_0 = {.kind = ENCODING_Q8_0},
                             mlx4 = {ENCODING_MLX_AFFINE, 4, 64, .scale_type = FLOAT_BF16};

// These append to a program, with random weights, and return the last value.

// Exported.
int case_add_linear(struct rig *rig, int in, struct op_linear linear);
int case_add_conv(struct rig *rig, int x, struct op_causal_conv conv);
// `x` is q, k and v, and `gates` has the steps and then the strengths.
int case_add_mixer(struct rig *rig, int x, int gates, struct op_scan scan);
int case_add_scan(struct rig *rig, int x, int gates, bool delta, struct op_scan scan);
// A whole decoder of two layers, the first with a sliding window. Returns its logits.
enum { CASE_VOCABULARY = 200 };
int case_add_model(struct rig *rig, struct encoding encoding, int head_size, bool has_experts);

#endif

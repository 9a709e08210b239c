// A draw from the softmax of a whole row of logits. A back end may make it, so that sampling with
// no top-k need not fetch the row. Both C and CUDA include this file.
#ifndef QUERN_PROGRAM_DRAW_H
#define QUERN_PROGRAM_DRAW_H

#include <stdint.h>

// With x = cap * tanh(logit / cap), or the logit itself for a cap of 0, each token's weight is
// exp((x - the largest x) / temperature). The same row and seed give the same token.
struct draw {
    uint64_t seed;
    float temperature; // 0 if no draw is wanted from this row
    float cap;

    float total; // of all the weights; a back end that does not draw leaves it 0
    int32_t token;
    float logit; // the token's, uncapped
};

#endif

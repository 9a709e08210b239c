// A guess at the next layer's experts. The residual stream changes little from one layer to the
// next, so that layer's router, run on this layer's row, chooses many of the same.
#ifndef QUERN_PROGRAM_EARLY_ROUTE_H
#define QUERN_PROGRAM_EARLY_ROUTE_H

#include "program/program.h"

struct early_route {
    const struct op *route;     // the next OP_ROUTE
    int in;                     // a value that is at hand now
    const struct op_norm *norm; // to apply to it first, with no addend; or NULL
};

// Returns false if no router follows the OP_ROUTE `op`, or if the next one takes another width.
bool early_route_find(const struct program *program, const struct op *op,
                      struct early_route *early);

#endif

#include "program/early_route.h"

// The norm of whole rows that makes an op's input, or NULL.
static const struct op *find_norm(const struct program *program, const struct op *op) {
    for (const struct op *writer = op; writer != program->ops;)
        if ((--writer)->out == op->in)
            return writer->kind == OP_NORM && writer->norm.addend == NONE &&
                           writer->norm.span == program->values[op->in].width
                       ? writer
                       : NULL;
    return NULL;
}

bool early_route_find(const struct program *program, const struct op *op,
                      struct early_route *early) {
    const struct op *next = op + 1, *end = program->ops + program->op_count;
    while (next < end && next->kind != OP_ROUTE)
        next++;
    if (next == end || program->values[next->in].width != program->values[op->in].width)
        return false;
    const struct op *own_norm = find_norm(program, op), *next_norm = find_norm(program, next);
    *early = own_norm && next_norm ? (struct early_route){next, own_norm->in, &next_norm->norm}
                                   : (struct early_route){next, op->in, NULL};
    return true;
}

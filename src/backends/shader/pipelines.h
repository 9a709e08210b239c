// The shaders, and a pipeline for each set of specialisation constants that a plan has asked for.
#ifndef QUERN_BACKENDS_SHADER_PIPELINES_H
#define QUERN_BACKENDS_SHADER_PIPELINES_H

#include "backends/shader/driver.h"

enum shader {
    SHADER_ATTEND_FLOATS,
    SHADER_ATTEND_MATRICES,
    SHADER_ATTEND_SPLIT,
    SHADER_ATTEND_TURN,
    SHADER_BAND,
    SHADER_CAUSAL_CONV,
    SHADER_CHOOSE,
    SHADER_CONVOLVE,
    SHADER_COPY,
    SHADER_EMBED,
    SHADER_FILTER,
    SHADER_GATED_NORM,
    SHADER_HEADS,
    SHADER_INDEX,
    SHADER_JOIN,
    SHADER_LAYER_NORM,
    SHADER_MAP,
    SHADER_MIX,
    SHADER_NARROW_BYTES,
    SHADER_NARROW_HALVES,
    SHADER_NORM,
    SHADER_PICK,
    SHADER_PRODUCT_DOTS,
    SHADER_PRODUCT_FLOATS,
    SHADER_PRODUCT_MATRICES,
    SHADER_PRODUCT_ROWS,
    SHADER_ROUTE_HEADS,
    SHADER_ROW_GATE,
    SHADER_SCAN,
    SHADER_SORT,
    SHADER_STREAMS,
    SHADER_COUNT,
};

// Whether a dispatch of this shader can be cut into pieces, to keep a submission short; its source
// then defines DIVIDES. The other shaders never run for long.
static inline bool shader_divides(enum shader shader) {
    return shader == SHADER_ATTEND_FLOATS || shader == SHADER_ATTEND_MATRICES ||
           shader == SHADER_ATTEND_SPLIT || shader == SHADER_INDEX ||
           (shader >= SHADER_PRODUCT_DOTS && shader <= SHADER_PRODUCT_ROWS);
}

enum { CONSTANT_LIMIT = 28 };

struct kernel {
    enum shader shader;
    uint32_t constants[CONSTANT_LIMIT]; // by constant_id
};

// A driver takes up to half a second for each, so a plan lists all it wants, and then has them
// compiled on several threads.
enum status shader_want_pipeline(struct shader_backend *backend, struct kernel kernel,
                                 struct error *error);
enum status shader_compile_wanted(struct shader_backend *backend, struct error *error);
// Compiles it, if no plan has.
enum status shader_pipeline(struct shader_backend *backend, struct kernel kernel, void **pipeline,
                            struct error *error);
void shader_free_pipelines(struct shader_backend *backend);

#endif

#include "backends/shader/pipelines.h"

#include "backends/shader/shader.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "base/system.h"

#include <string.h>

struct made {
    struct kernel kernel;
    void *pipeline; // NULL while it is only wanted
};

static struct made *find(const struct shader_backend *backend, const struct kernel *kernel) {
    struct made *made = (struct made *)backend->pipelines.data;
    for (size_t i = 0; i < backend->pipelines.length / sizeof *made; i++)
        if (!memcmp(&made[i].kernel, kernel, sizeof *kernel))
            return &made[i];
    return NULL;
}

enum status shader_want_pipeline(struct shader_backend *backend, struct kernel kernel,
                                 struct error *error) {
    if (!find(backend, &kernel))
        buffer_append(&backend->pipelines, &(struct made){kernel, NULL}, sizeof(struct made));
    return buffer_check(&backend->pipelines, error);
}

static enum status compile(void *context, int task, int thread, struct error *error) {
    (void)thread;
    struct shader_backend *backend = context;
    struct made *made = (struct made *)backend->pipelines.data + task;
    return made->pipeline
               ? STATUS_OK
               : backend->driver->compile(backend, &made->kernel, &made->pipeline, error);
}

enum status shader_compile_wanted(struct shader_backend *backend, struct error *error) {
    struct made *made = (struct made *)backend->pipelines.data;
    int count = (int)(backend->pipelines.length / sizeof *made), wanted = 0;
    for (int i = 0; i < count; i++)
        wanted += !made[i].pipeline;
    if (!wanted)
        return STATUS_OK;
    // The engine's pool may be busy when a tower is planned.
    struct pool *pool;
    TRY(pool_open(backend->device.parallel_compiler ? MIN(wanted, system_cores()) : 1, &pool,
                  error));
    enum status status = pool_try(pool, count, compile, backend, error);
    pool_close(pool);
    // After a failure, the next plan must not meet what this one wanted.
    size_t kept = 0;
    for (int i = 0; i < count; i++)
        if (made[i].pipeline)
            made[kept++] = made[i];
    backend->pipelines.length = sizeof *made * kept;
    return status;
}

enum status shader_pipeline(struct shader_backend *backend, struct kernel kernel, void **pipeline,
                            struct error *error) {
    const struct made *made = find(backend, &kernel);
    if (!made || !made->pipeline) {
        TRY(shader_want_pipeline(backend, kernel, error));
        TRY(shader_compile_wanted(backend, error));
        made = find(backend, &kernel);
    }
    *pipeline = made->pipeline;
    return STATUS_OK;
}

void shader_free_pipelines(struct shader_backend *backend) {
    const struct made *made = (const struct made *)backend->pipelines.data;
    for (size_t i = 0; i < backend->pipelines.length / sizeof *made; i++)
        if (made[i].pipeline)
            backend->driver->free_pipeline(backend, made[i].pipeline);
    buffer_free(&backend->pipelines);
}

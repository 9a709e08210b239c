#include "backends/cpu/cpu.h"

#include "backends/cpu/attention.h"
#include "backends/cpu/features.h"
#include "backends/cpu/plan.h"
#include "base/system.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void close_cpu(struct backend *backend) {
    free(backend);
}

// Huge pages spare the loader most of its page faults, and decoding most of its TLB misses.
static enum status alloc(struct backend *backend, size_t size, void **address,
                         struct error *error) {
    TRY(backend_host_alloc(backend, size, address, error));
    system_prefer_huge(*address, size);
    return STATUS_OK;
}

static size_t packed_size(const struct backend *backend, struct encoding encoding, int rows,
                          int columns) {
    (void)backend;
    struct packing packing = packing_describe(encoding, rows, columns);
    return packing_size(&packing);
}

static void pack(const struct backend *backend, const struct slab *slab, void *packed) {
    (void)backend;
    packing_write(slab, packed);
}

static float *input(struct plan *plan, int value) {
    return plan_row(plan, value, 0);
}

static enum status fetch(struct plan *plan, int value, int first, int count, float *rows,
                         struct error *error) {
    (void)error;
    memcpy(rows, plan_row(plan, value, first), sizeof *rows * count * plan_width(plan, value));
    return STATUS_OK;
}

static enum status supports(const struct backend *backend, const struct program *program,
                            const struct op *op, struct error *error) {
    if (op->kind == OP_HEAD_LINEAR)
        return backend_check_head_rows(backend, program, op, PANEL, error);
    return STATUS_OK;
}

static const struct backend_functions functions = {
    .close = close_cpu,
    .alloc = alloc,
    .release = backend_host_release,
    .write = backend_host_write,
    .read = backend_host_read,
    .packed_size = packed_size,
    .pack = pack,
    .cache_size = attention_cache_size,
    .supports = supports,
    .plan_size = plan_measure,
    .plan = plan_open,
    .free_plan = plan_close,
    .input = input,
    .run = plan_run,
    .fetch = fetch,
};

enum status cpu_open(const struct backend_options *options, struct backend **backend,
                     struct error *error) {
    struct kernels kernels;
    const char *title;
    const char *name = options->kernels ? options->kernels : getenv("QUERN_CPU");
    TRY(features_choose(name && *name ? name : NULL, &kernels, &title, error));
    struct cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return FAIL_MEMORY(error);
    *cpu = (struct cpu){.backend = {.functions = &functions,
                                    .name = "cpu",
                                    .host_memory = true,
                                    .revision = 1,
                                    .repeatable_rows = INT_MAX,
                                    .preferred_rows = 512},
                        .kernels = kernels,
                        .pool = options->pool};
    int threads = pool_threads(options->pool);
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "%s, %d thread%s", title,
             threads, threads == 1 ? "" : "s");
    *backend = &cpu->backend;
    return STATUS_OK;
}

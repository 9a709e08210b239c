// Linked into a copy of the program, which then runs on a mock GPU that a test can break.
//
// While the file that QUERN_TEST_FAULT names holds "lost", "full" or "disk", that fault strikes
// after a few more steps, and so in the middle of a reply. The last two end when the file goes.
#include "engine/engine.h"
#include "support/mock_gpu.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STEPS_BEFORE_FAULT = 5 };

static struct backend *gpu;
static const struct backend_functions *working;
static int steps; // since the file appeared
static atomic_bool disk_fails;

static void look_for_fault(void) {
    char fault[8] = "";
    FILE *file = fopen(getenv("QUERN_TEST_FAULT"), "r");
    if (!file || !fgets(fault, sizeof fault, file))
        steps = 0;
    if (file)
        fclose(file);
    bool due = steps >= STEPS_BEFORE_FAULT;
    if (due && !strcmp(fault, "lost"))
        mock_gpu_lose(gpu);
    mock_gpu_leave(gpu, due && !strcmp(fault, "full") ? 0 : 1 << 30);
    disk_fails = due && !strcmp(fault, "disk");
}

static enum status alloc(struct backend *backend, size_t size, void **address,
                         struct error *error) {
    look_for_fault();
    return working->alloc(backend, size, address, error);
}

static enum status run(struct plan *plan, const struct batch *batch, struct candidate *candidates,
                       struct error *error) {
    steps++;
    look_for_fault();
    return working->run(plan, batch, candidates, error);
}

static enum status open_gpu(const struct backend_options *options, struct backend **backend,
                            struct error *error) {
    static struct backend_functions functions;
    TRY(mock_gpu_open(options, backend, error));
    gpu = *backend;
    functions = *(working = gpu->functions);
    functions.alloc = alloc;
    functions.run = run;
    gpu->functions = &functions;
    return STATUS_OK;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap sets these names
__typeof__(engine_open) __real_engine_open;
__typeof__(pread64) __real_pread64;

enum status __wrap_engine_open(const char *path, const quern_engine_options *options,
                               backend_opener *mock, quern_engine **engine, struct error *error) {
    (void)mock;
    return __real_engine_open(path, options, open_gpu, engine, error);
}

ssize_t __wrap_pread64(int descriptor, void *data, size_t size, off_t offset) {
    if (!disk_fails)
        return __real_pread64(descriptor, data, size, offset);
    errno = EIO;
    return -1;
}
// NOLINTEND(bugprone-reserved-identifier)

#include "backends/cuda/profile.h"

#include "backends/cuda/cuda.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

// What the driver adds to each block's shared memory from sm_80 on, and the unit of its allocation.
enum { RESERVED_SHARED_BYTES = 1024, SHARED_STEP = 256 };

// From the table of compute capabilities in NVIDIA's programming guide. The L2 cache is that of
// each generation's largest GeForce.
static const struct cuda_profile profiles[] = {{"sm75", 75, 64, 64, 1024, 16, 5},
                                               {"sm86", 80, 100, 99, 1536, 16, 6},
                                               {"sm89", 80, 100, 99, 1536, 24, 72},
                                               {"sm120", 90, 100, 99, 1536, 24, 96}};

cuda_opener cuda_open_code_75, cuda_open_code_80, cuda_open_code_90;

static cuda_opener *const openers[91] = {
#ifdef QUERN_CUDA_PROFILE_75
    [75] = cuda_open_code_75,
#endif
#ifdef QUERN_CUDA_PROFILE_80
    [80] = cuda_open_code_80,
#endif
#ifdef QUERN_CUDA_PROFILE_90
    [90] = cuda_open_code_90,
#endif
    [0] = NULL};

enum status cuda_open(const struct backend_options *options, struct backend **backend,
                      struct error *error) {
    const char *name = options->kernels ? options->kernels : getenv("QUERN_CUDA");
    if (!name || !*name)
        return cuda_open_code(options, NULL, backend, error);
    for (const struct cuda_profile *profile = profiles; profile < profiles + COUNT_OF(profiles);
         profile++)
        if (!strcmp(name, profile->name))
            return (openers[profile->code] ? openers[profile->code]
                                           : cuda_open_code)(options, profile, backend, error);
    return FAIL(error, STATUS_ARGUMENT,
                "cuda has no profile '%.40s'; QUERN_CUDA takes sm75, sm86, sm89 or sm120", name);
}

enum status cuda_profile_limit(const struct cuda_profile *profile, struct gpu *gpu,
                               struct error *error) {
    if (gpu->sm_shared_bytes < profile->sm_shared_kib << 10)
        return FAIL(error, STATUS_DEVICE,
                    "this GPU has less shared memory than the profile %s needs", profile->name);
    gpu->real_shared_bytes = gpu->sm_shared_bytes;
    gpu->sm_shared_bytes = profile->sm_shared_kib << 10;
    gpu->shared_bytes = profile->block_shared_kib << 10;
    gpu->l2_bytes = MIN(gpu->l2_bytes, profile->l2_mib << 20);
    gpu->profile_threads = profile->sm_threads;
    gpu->profile_blocks = profile->sm_blocks;
    return STATUS_OK;
}

enum status cuda_profile_check_code(const struct cuda_profile *profile, const struct gpu *gpu,
                                    struct error *error) {
    if (gpu->warpgroups || gpu->bf16 != (profile->code >= 80) ||
        gpu->overlaps != (profile->code >= 90))
        return FAIL(error, STATUS_DEVICE,
                    "this build has no kernels for the profile %s on this GPU; profiles need a "
                    "Hopper GPU, and a build with %d in CMake's QUERN_CUDA_PROFILES",
                    profile->name, profile->code);
    return STATUS_OK;
}

// A block gets the share of the real SM's shared memory that it would take of whatever the card has
// least of. Registers need no help: all have as many.
cudaError_t cuda_limit_occupancy(const struct gpu *gpu, const void *kernel,
                                 cudaLaunchConfig_t *config) {
    struct cudaFuncAttributes attributes;
    cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
    if (result != cudaSuccess)
        return result;
    int fixed = (int)attributes.sharedSizeBytes, asked = (int)config->dynamicSmemBytes;
    if (asked + fixed > gpu->shared_bytes)
        return cudaErrorInvalidValue;
    int taken = asked + fixed + gpu->sm_shared_bytes - gpu->shared_bytes;
    double share = MAX((double)taken / gpu->sm_shared_bytes, 1.0 / gpu->profile_blocks);
    share = MAX(share, (double)config->blockDim.x / gpu->profile_threads);
    int claim = (int)(share * gpu->real_shared_bytes) / SHARED_STEP * SHARED_STEP;
    fixed = ROUND_UP(fixed, SHARED_STEP) + RESERVED_SHARED_BYTES;
    config->dynamicSmemBytes = (size_t)MAX(asked, claim - fixed);
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                gpu->real_shared_bytes - fixed);
}

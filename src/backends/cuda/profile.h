// A profile makes a GPU stand in for a lesser card, for tests and benchmarks. It runs the kernels
// that were compiled for that card's instructions, within its shared memory and its occupancy.
#ifndef QUERN_BACKENDS_CUDA_PROFILE_H
#define QUERN_BACKENDS_CUDA_PROFILE_H

#include "backends/cuda/device.h"

struct cuda_profile {
    const char *name;
    int code; // the virtual architecture whose kernels the card runs
    int sm_shared_kib, block_shared_kib, sm_threads, sm_blocks, l2_mib;
};

// Opens the GPU with the kernels that this copy of the back end was linked with. `profile` may be
// NULL. cuda.cmake makes a further copy, under another name, for the code of each profile.
typedef enum status cuda_opener(const struct backend_options *options,
                                const struct cuda_profile *profile, struct backend **backend,
                                struct error *error);
cuda_opener cuda_open_code;

// Lowers the GPU's limits to the card's.
enum status cuda_profile_limit(const struct cuda_profile *profile, struct gpu *gpu,
                               struct error *error);
// Fails unless the kernels that were probed are the card's.
enum status cuda_profile_check_code(const struct cuda_profile *profile, const struct gpu *gpu,
                                    struct error *error);

#endif

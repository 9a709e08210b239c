// A build with profiles has copies of the back end, whose real kernels must not be linked.
#include "backends/cuda/profile.h"

#define EMULATE_PROFILE(code)                                                                      \
    enum status cuda_open_code_##code(const struct backend_options *options,                       \
                                      const struct cuda_profile *profile,                          \
                                      struct backend **backend, struct error *error) {             \
        return cuda_open_code(options, profile, backend, error);                                   \
    }

EMULATE_PROFILE(75)
EMULATE_PROFILE(80)
EMULATE_PROFILE(90)

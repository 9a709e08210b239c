// Compiles a function's loops for AVX2 as well, and has the loader choose. Both give the same bits.
#ifndef QUERN_BASE_CLONES_H
#define QUERN_BASE_CLONES_H

#include <stdlib.h>

// ThreadSanitizer is not yet running when the loader makes the choice.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) &&                  \
    !defined(__clang__)
#define WIDE_CLONES __attribute__((target_clones("avx2", "default")))
// For loops over 16 floats, also AVX-512.
#define WIDEST_CLONES __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define WIDE_CLONES
#define WIDEST_CLONES
#endif

#endif

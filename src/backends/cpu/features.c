#include "backends/cpu/features.h"

#include "base/numbers.h"
#include "base/system.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

// The built-in checks also ask whether the system saves the registers.
static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

// Intel's processors have AVX-512 BF16 too, but are not known to gain from it.
static void add_bf16_kernels(struct kernels *kernels, const struct kernels *source) {
    if (source == &kernels_avx512 && __builtin_cpu_is("amd") &&
        __builtin_cpu_supports("avx512bf16")) {
        kernels->round_pairs = kernels_round_pairs;
        kernels->multiply_pairs = kernels_multiply_pairs;
    }
}

// Zen 5 and later, by the extended family: Zen 5's family is 0xf + 0xb.
static bool prefers_one_stream(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) && (a >> 20 & 0xff) >= 0xb;
}

static bool has_amx(void) {
    enum { TILE_AND_INT8 = 3 << 24 };
    unsigned a, b, c, d;
    return has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & TILE_AND_INT8) == TILE_AND_INT8 && system_allows(SYSTEM_X86_TILES);
}
#elif defined(__aarch64__)
static bool has_dotprod(void) {
    return system_allows(SYSTEM_ARM_DOTPROD);
}

static bool has_i8mm(void) {
    return has_dotprod() && system_allows(SYSTEM_ARM_I8MM);
}
#endif

// Fastest first.
static const struct choice {
    const char *name, *title;
    bool (*runs)(void); // NULL for always
    const struct kernels *kernels;
    code_kernel *multiply_codes; // in place of the kernels' own, or NULL
    const struct paged_kernels *paged;
} choices[] = {
#if defined(__x86_64__)
    {"amx", "AMX", has_amx, &kernels_avx512, kernels_multiply_amx, &kernels_attend_amx},
    {"avx512", "AVX-512 VNNI", has_avx512, &kernels_avx512, NULL, NULL},
    {"avx2", "AVX2", has_avx2, &kernels_avx2, NULL, NULL},
#elif defined(__aarch64__)
    {"i8mm", "NEON i8mm", has_i8mm, &kernels_neon, kernels_multiply_i8mm, NULL},
    {"neon", "NEON dotprod", has_dotprod, &kernels_neon, NULL, NULL},
#endif
    {"portable", "portable kernels", NULL, &kernels_portable, NULL, NULL},
};

enum status features_choose(const char *name, struct kernels *kernels, const char **title,
                            struct error *error) {
    for (const struct choice *choice = choices; choice < choices + COUNT_OF(choices); choice++) {
        if ((name && strcmp(name, choice->name) != 0) || (choice->runs && !choice->runs()))
            continue;
        *kernels = *choice->kernels;
        kernels->paged = choice->paged;
        if (choice->multiply_codes)
            kernels->multiply_codes = choice->multiply_codes;
#if defined(__x86_64__)
        add_bf16_kernels(kernels, choice->kernels);
        // The portable kernels keep several streams, so that tests on any machine run that path.
        kernels->one_stream = choice->kernels != &kernels_portable && prefers_one_stream();
#endif
        *title = choice->title;
        return STATUS_OK;
    }
    return FAIL(error, STATUS_UNSUPPORTED,
                "this processor cannot run '%s' kernels; leave the choice open to get its fastest",
                name);
}

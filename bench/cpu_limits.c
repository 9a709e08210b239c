// Prints this machine's ceilings as JSON: bytes read from memory, and 8-bit multiply-adds, a
// second. The one argument is the number of threads; without it there is one for each core.
#include "base/numbers.h"
#include "base/pool.h"
#include "base/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRIALS = 7, TASKS = 256, TASK_BYTES = 8 << 20, STREAMS = 4, ROUNDS = 250000, CHAINS = 12 };

typedef uint64_t pair __attribute__((vector_size(16)));

// Several streams and prefetching keep more reads in flight than a plain loop does.
static void read_memory(void *memory, int task, int thread) {
    (void)thread;
    enum {
        LENGTH = TASK_BYTES / STREAMS / sizeof(pair),
        LINE = 64 / sizeof(pair),
        AHEAD = 16 * LINE
    };
    const pair *data = (const pair *)memory + (size_t)task * STREAMS * LENGTH;
    pair sum = {0};
    for (size_t i = 0; i < LENGTH; i += LINE) {
        for (size_t stream = 0; stream < STREAMS; stream++) {
            const pair *line = data + stream * LENGTH + i;
            __builtin_prefetch(line + AHEAD);
            sum ^= (line[0] ^ line[1]) ^ (line[2] ^ line[3]);
        }
    }
    volatile uint64_t kept = sum[0] ^ sum[1];
    (void)kept;
}

static void fill_memory(void *memory, int task, int thread) {
    (void)thread;
    uint64_t *words = (uint64_t *)((char *)memory + (size_t)task * TASK_BYTES), seed = task;
    for (size_t i = 0; i < TASK_BYTES / sizeof *words; i++)
        words[i] = random_next(&seed);
}

// CHAINS independent instructions, on whatever the registers hold.
#define EACH_CHAIN(instruction) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction "\n.endr"
#define REGISTERS(r)                                                                               \
    r "0", r "1", r "2", r "3", r "4", r "5", r "6", r "7", r "8", r "9", r "10", r "11"
#define MULTIPLIER(name, instruction, prefix)                                                      \
    static void name(void *context, int task, int thread) {                                        \
        (void)context, (void)task, (void)thread;                                                   \
        for (int i = 0; i < ROUNDS; i++)                                                           \
            __asm__ volatile(EACH_CHAIN(instruction) : : : REGISTERS(prefix));                     \
    }

struct multiplier {
    const char *name;
    pool_task *run;
    int multiply_adds; // of one instruction
};

#if defined(__x86_64__)
MULTIPLIER(multiply_avx2, "vpmaddubsw %%ymm14, %%ymm15, %%ymm\\n", "xmm")
MULTIPLIER(multiply_vnni, "vpdpbusd %%zmm14, %%zmm15, %%zmm\\n", "xmm")

static struct multiplier find_multiplier(void) {
    const char *kernels = getenv("QUERN_CPU");
    if (__builtin_cpu_supports("avx512vnni") && !(kernels && !strcmp(kernels, "avx2")))
        return (struct multiplier){"vpdpbusd", multiply_vnni, 64};
    return (struct multiplier){"vpmaddubsw", __builtin_cpu_supports("avx2") ? multiply_avx2 : NULL,
                               32};
}
#elif defined(__aarch64__)
MULTIPLIER(multiply_neon, ".arch armv8.2-a+dotprod\nsdot v\\n\\().4s, v14.16b, v15.16b", "v")

static struct multiplier find_multiplier(void) {
    return (struct multiplier){"sdot", system_allows(SYSTEM_ARM_DOTPROD) ? multiply_neon : NULL,
                               16};
}
#else
static struct multiplier find_multiplier(void) {
    return (struct multiplier){"none", NULL, 0};
}
#endif

// A ceiling is the best that was seen.
static double tasks_a_second(struct pool *pool, pool_task *task, void *context) {
    double best = 0;
    for (int trial = 0; task && trial < TRIALS; trial++) {
        double start = system_seconds();
        pool_run(pool, TASKS, task, context);
        double rate = TASKS / (system_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

int main(int argc, char **argv) {
    struct error error = {.message = "out of memory"};
    struct pool *pool;
    size_t size = (size_t)(TASKS + 1) * TASK_BYTES;
    void *memory = system_map(size);
    if (!memory || pool_open(argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0, &pool, &error)) {
        fprintf(stderr, "cpu_limits: %s\n", error.message);
        return 1;
    }
    pool_run(pool, TASKS, fill_memory, memory);
    double bytes = tasks_a_second(pool, read_memory, memory) * TASK_BYTES;
    struct multiplier multiplier = find_multiplier();
    double instructions = tasks_a_second(pool, multiplier.run, NULL) * ROUNDS * CHAINS;
    printf("{\"threads\": %d, \"bytes\": %.0f, \"multiply_adds\": %.0f, \"instruction\": \"%s\"}\n",
           pool_threads(pool), bytes, instructions * multiplier.multiply_adds, multiplier.name);
    pool_close(pool);
    system_unmap(memory, size);
    return 0;
}

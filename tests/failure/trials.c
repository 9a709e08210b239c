#include "failure/trials.h"

#include "base/numbers.h"

#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OWN_FRAMES = 2, CHAIN_FRAMES = 6, FRAME_LIMIT = 24, CHAIN_LIMIT = 1 << 13 };

// The sanitizers allocate before they are ready to check anything.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))
#define VISIBLE __attribute__((visibility("default")))

struct chain {
    uint64_t hash;
    long first, last; // counted from 1; 0 if it is spared
};

static enum { IDLE, SURVEY, TRIAL } mode;
static bool is_paused, counts_ours_only, stays_full;
static atomic_long count, failures;
static long doomed;
static void *doomed_frames[FRAME_LIMIT];
static struct chain chains[CHAIN_LIMIT];

// json-c does not check what the first two allocate (see docs/reference/limits.md), and leaks a key
// when the third fails. AddressSanitizer calls the last as a thread starts.
static bool is_spared(void *const *frames) {
    static const char *const names[] = {"json_tokener_parse", "json_object_to_json_string",
                                        "lh_table_resize", "pthread_getattr_np"};
    for (int i = 0; i < FRAME_LIMIT && frames[i]; i++) {
        Dl_info place;
        bool is_named = dladdr(frames[i], &place) && place.dli_sname;
        for (size_t j = 0; is_named && j < COUNT_OF(names); j++)
            if (strstr(place.dli_sname, names[j]))
                return true;
    }
    return false;
}

static void note_chain(void *const *frames, long number) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    uint64_t hash = 0;
    for (int i = 0; i < OWN_FRAMES + CHAIN_FRAMES + 1; i++)
        hash = mix64(hash + (uintptr_t)frames[i]);
    pthread_mutex_lock(&mutex);
    size_t at = hash % CHAIN_LIMIT;
    while (chains[at].hash && chains[at].hash != hash)
        at = (at + 1) % CHAIN_LIMIT;
    if (!chains[at].hash)
        chains[at] = (struct chain){.hash = hash, .first = is_spared(frames) ? 0 : number};
    chains[at].last = chains[at].first ? number : 0;
    pthread_mutex_unlock(&mutex);
}

// The linker, glibc and the sanitizers choose these names.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern char __executable_start, __etext;

UNCHECKED __attribute__((noinline)) static bool should_fail(const void *caller) {
    static _Thread_local bool is_inside;
    if (mode == IDLE || is_paused || is_inside ||
        (counts_ours_only && (caller < (void *)&__executable_start || caller > (void *)&__etext)))
        return false;
    long number = ++count;
    if (mode == TRIAL && (number < doomed || (number > doomed && !stays_full)))
        return false;
    is_inside = true;
    void *frames[FRAME_LIMIT] = {0};
    backtrace(frames, FRAME_LIMIT);
    if (mode == SURVEY)
        note_chain(frames, number);
    bool fails = mode == TRIAL && !is_spared(frames);
    is_inside = false;
    if (fails && !failures++)
        memcpy(doomed_frames, frames, sizeof frames);
    errno = fails ? ENOMEM : errno;
    return fails;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define REPLACE(type, name, fallback, failure, parameters, arguments)                              \
    type __interceptor_##name parameters __attribute__((weak));                                    \
    type fallback parameters;                                                                      \
    UNCHECKED VISIBLE type name parameters {                                                       \
        if (should_fail(__builtin_return_address(0)))                                              \
            return failure;                                                                        \
        return (__interceptor_##name ? __interceptor_##name : fallback)arguments;                  \
    }
// NOLINTEND(bugprone-macro-parentheses)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
REPLACE(void *, malloc, __libc_malloc, NULL, (size_t size), (size))
REPLACE(void *, calloc, __libc_calloc, NULL, (size_t items, size_t size), (items, size))
REPLACE(void *, realloc, __libc_realloc, NULL, (void *old, size_t size), (old, size))
REPLACE(void *, aligned_alloc, __libc_memalign, NULL, (size_t unit, size_t size), (unit, size))
REPLACE(char *, strdup, __strdup, NULL, (const char *text), (text))
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// LeakSanitizer knows the dynamic loader's memory by its caller, which is now this file.
VISIBLE const char *__lsan_default_suppressions(void) {
    return "leak:ld-linux\n";
}

void *__real_system_map(size_t size);
void *__real_system_map_huge(size_t size);

void *__wrap_system_map(size_t size) {
    return should_fail(&__executable_start) ? NULL : __real_system_map(size);
}

void *__wrap_system_map_huge(size_t size) {
    return should_fail(&__executable_start) ? NULL : __real_system_map_huge(size);
}
// NOLINTEND(bugprone-reserved-identifier)

void trials_pause(bool paused) {
    is_paused = paused;
}

static bool survives(trial_work *work, const void *context, struct digest expected) {
    struct outcome outcome = {0};
    count = failures = 0;
    mode = TRIAL;
    enum status status = work(context, &outcome);
    mode = IDLE;
    if (status == STATUS_OK ? !memcmp(&outcome.result, &expected, sizeof expected)
                            : failures && strcasestr(outcome.error.message, "memory"))
        return true;
    fprintf(stderr, "allocation %ld%s failed, and then: %s\n", doomed, stays_full ? " on" : "",
            status == STATUS_OK ? "another result" : outcome.error.message);
    backtrace_symbols_fd(doomed_frames + OWN_FRAMES, CHAIN_FRAMES + 2, STDERR_FILENO);
    return false;
}

int trials_run(trial_work *work, const void *context, bool ours_only) {
    // Whatever is set up once, backtrace included, is so before the counting starts.
    struct outcome expected = {0};
    backtrace(doomed_frames, 1);
    if (work(context, &expected) != STATUS_OK)
        return fprintf(stderr, "%s\n", expected.error.message), 1;
    memset(chains, 0, sizeof chains);
    counts_ours_only = ours_only;
    count = 0;
    mode = SURVEY;
    work(context, &(struct outcome){0});
    mode = IDLE;
    int wrong = 0, tried = 0;
    long total = count;
    for (const struct chain *chain = chains; chain < chains + CHAIN_LIMIT; chain++)
        for (int last = 0; chain->first && last <= 1; last++, tried++) {
            doomed = last ? chain->last : chain->first;
            stays_full = last;
            wrong += !survives(work, context, expected.result);
        }
    fprintf(stderr, "%d trials among %ld allocations\n", tried, total);
    return tried ? wrong : 1;
}

// Top-k of a row's logits, in three dispatches. Tokens are dealt into slices, and the first finds
// the best of each. The k-th best of those is a lower bound for the top k, so the second lists the
// few tokens that reach it, and the third sorts them.
#version 450
#define THREADS PICK_SLICES
#define JOB pick_job
#include "common.glsl"

layout(constant_id = 0) const uint STAGE = 0;

#define LIST(group) AT(Addresses, job.lists + (GROUP.y * PICK_GROUPS + group) * (1 + PICK_LIST) * 8)
#define MAXIMA AT(Addresses, job.maxima + GROUP.y * PICK_GROUPS * PICK_SLICES * 8)

#define STRIDE (job.groups * THREADS)

const uint CAPACITY = 4 * THREADS, TOGETHER = 8;

shared uint64_t ranks[CAPACITY], threshold;
shared uint listed, counts[PICK_GROUPS];

uint logit_bits(uint token) {
    return AT(Words, job.logits)[GROUP.y * job.width + token];
}

// Higher for a better token, and never 0.
uint64_t token_rank(uint token) {
    return uint64_t(rank_of(logit_bits(token))) << 32 | uint64_t(~token);
}

// Of the next tokens of this thread's slice, which load together. Those past the last are 0.
void rank_tokens(uint first, out uint64_t found[TOGETHER]) {
    [[unroll]] for (uint k = 0; k < TOGETHER; k++) {
        uint token = first + k * STRIDE;
        uint64_t rank = token_rank(min(token, job.width - 1));
        found[k] = token < job.width ? rank : 0;
    }
}

uint better_than(uint64_t rank, uint count) {
    uint better = 0;
    [[dont_unroll]] for (uint first = 0; first < count; first += TOGETHER)
        [[unroll]] for (uint k = 0; k < TOGETHER; k++)
            better += uint(first + k < count && ranks[first + k] > rank);
    return better;
}

void put_candidate(uint order, uint64_t rank) {
    uint token = ~uint(rank);
    Words2(job.candidates).at[GROUP.y * job.wanted + order] = uvec2(token, logit_bits(token));
}

void find_maxima() {
    uint64_t best = 0;
    uint64_t found[TOGETHER];
    for (uint first = gl_GlobalInvocationID.x; first < job.width; first += TOGETHER * STRIDE) {
        rank_tokens(first, found);
        [[unroll]] for (uint k = 0; k < TOGETHER; k++)
            best = max(best, found[k]);
    }
    MAXIMA[gl_GlobalInvocationID.x] = best;
}

void list_the_best() {
    uint64_t best = 0;
    [[dont_unroll]] for (uint first = 0; first < job.groups; first += TOGETHER)
        [[unroll]] for (uint k = 0; k < TOGETHER; k++)
            best = max(best, MAXIMA[min(first + k, job.groups - 1) * THREADS + THREAD]);
    ranks[THREAD] = best;
    barrier();
    if (best != 0 && better_than(best, THREADS) == job.wanted - 1)
        threshold = best;
    if (THREAD == 0)
        listed = 0;
    barrier();
    uint end = MAXIMA[gl_GlobalInvocationID.x] < threshold ? 0 : job.width;
    uint64_t found[TOGETHER];
    for (uint first = gl_GlobalInvocationID.x; first < end; first += TOGETHER * STRIDE) {
        rank_tokens(first, found);
        [[unroll]] for (uint k = 0; k < TOGETHER; k++) {
            uint at = found[k] >= threshold ? atomicAdd(listed, 1) : PICK_LIST;
            if (at < PICK_LIST)
                LIST(GROUP.x)[1 + at] = found[k];
        }
    }
    barrier();
    if (THREAD == 0)
        LIST(GROUP.x)[0] = listed;
}

// The slow fallback, for a row whose best tokens lie in so few slices that a list overflowed.
void pick_one_by_one() {
    uint64_t previous = ~uint64_t(0);
    for (uint order = 0; order < job.wanted; order++) {
        uint64_t best = 0;
        for (uint token = THREAD; token < job.width; token += THREADS) {
            uint64_t rank = token_rank(token);
            best = order == 0 || rank < previous ? max(best, rank) : best;
        }
        ranks[THREAD] = best;
        barrier();
        for (uint i = 0; i < THREADS; i++)
            best = max(best, ranks[i]);
        barrier();
        if (THREAD == 0)
            put_candidate(order, best);
        previous = best;
    }
}

void put_in_order() {
    if (THREAD < job.groups)
        counts[THREAD] = uint(LIST(THREAD)[0]);
    barrier();
    uint count = 0;
    for (uint group = 0; group < job.groups; group++)
        count += counts[group] > PICK_LIST ? CAPACITY + 1 : counts[group];
    if (count > CAPACITY) {
        pick_one_by_one();
        return;
    }
    for (uint i = THREAD; i < count; i += THREADS) {
        uint group = 0, at = i;
        for (; at >= counts[group]; group++)
            at -= counts[group];
        ranks[i] = LIST(group)[1 + at];
    }
    barrier();
    for (uint i = THREAD; i < count; i += THREADS) {
        uint order = better_than(ranks[i], count);
        if (order < job.wanted)
            put_candidate(order, ranks[i]);
    }
}

void main() {
    if (STAGE == 0)
        find_maxima();
    else if (STAGE == 1)
        list_the_best();
    else
        put_in_order();
}

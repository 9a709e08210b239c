// The router's top-k: turns one row of scores into its experts and their weights.
#version 450
#define THREADS 128
#define JOB choose_job
#include "common.glsl"
#include "reduce.glsl"

layout(constant_id = 0) const uint EXPERTS = 1;
layout(constant_id = 1) const uint GROUPS = 0;
layout(constant_id = 2) const bool SIGMOID = false;

shared float scores[EXPERTS], merits[EXPERTS], scales[EXPERTS];
shared uint ranks[EXPERTS];
shared uint chosen[EXPERTS]; // the best first; before that, the best two of each group

// Among equals, the earlier is better.
uint count_better(uint e, uint first, uint count) {
    uint own = ranks[e], better = 0;
    [[dont_unroll]] for (uint run = 0; run < count; run += 8)
        [[unroll]] for (uint i = 0; i < 8; i++) {
            uint other = first + run + i;
            if (count % 8 == 0 || run + i < count)
                better += uint(ranks[other] > own - uint(other < e));
        }
    return better;
}

uint group_rank(uint group) {
    return rank_of(floatBitsToUint(merits[chosen[2 * group]] + merits[chosen[2 * group + 1]]));
}

// Gives the experts outside the best groups the lowest rank.
void drop_groups() {
    uint size = EXPERTS / max(GROUPS, 1);
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        uint better = count_better(e, e / size * size, size);
        if (better < 2)
            chosen[e / size * 2 + better] = e;
    }
    barrier();
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        uint own = group_rank(e / size), better = 0;
        for (uint other = 0; other < GROUPS; other++)
            better += uint(other < e / size ? group_rank(other) >= own : group_rank(other) > own);
        if (better >= job.groups_used)
            ranks[e] = 1;
    }
    barrier();
}

float weight_of(uint expert) {
    return SIGMOID ? scores[expert] : exp(scores[expert] - scores[chosen[0]]);
}

void main() {
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        float z = AT(Floats, job.scores)[GROUP.x * EXPERTS + e];
        float bias = float_or(job.choice_bias, e, 0), scale = float_or(job.expert_scales, e, 1);
        scores[e] = SIGMOID ? activate(ACTIVATE_SIGMOID, z) : z;
        merits[e] = scores[e] + bias;
        ranks[e] = rank_of(floatBitsToUint(merits[e]));
        scales[e] = scale;
    }
    barrier();
    if (GROUPS != 0)
        drop_groups();
    for (uint e = THREAD; e < EXPERTS; e += THREADS)
        chosen[count_better(e, 0, EXPERTS)] = e;
    barrier();
    float total = 0;
    [[dont_unroll]] for (uint k = THREAD; k < (job.normalise != 0 ? job.used : EXPERTS); k += THREADS)
        total += weight_of(chosen[k]);
    total = group_sum(total);
    if (SIGMOID)
        total = job.normalise != 0 ? total + 1e-20 : 1;
    [[dont_unroll]] for (uint k = THREAD; k < job.used; k += THREADS) {
        uint expert = chosen[k], at = GROUP.x * 2 * job.used;
        [[dont_unroll]] for (uint other = 0; other < job.used; other++)
            at += uint(chosen[other] < expert);
        AT(Floats, job.result)[at] = expert;
        AT(Floats, job.result)[at + job.used] = weight_of(expert) * scales[expert] / total;
    }
}

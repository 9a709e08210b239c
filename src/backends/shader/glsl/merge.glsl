// Merges the partial results of split-KV attention, for HEADS heads. A team takes each.

// Other workgroups of the same dispatch may have written them.
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Partials {
    vec4 at[];
};

const uint MERGE_TEAM = THREADS / HEADS, QUADS = VALUE_SIZE / 4;
const uint MERGE_ITEMS = (QUADS + MERGE_TEAM - 1) / MERGE_TEAM;
const uint TOGETHER = 8 / MERGE_ITEMS; // splits that are loaded at once

shared vec2 split_stats[HEADS][SPLIT_LIMIT]; // each split's largest score and total weight

// QUADS sums, and then the largest score and the total weight. `head` is an index in [rows][heads].
Partials partials_of(uint head, uint split) {
    return Partials(job.base + (job.partial + 16 * (QUADS + 1) * (head * job.splits + split)));
}

uint merged_quad(uint item) {
    return min(THREAD % MERGE_TEAM + item * MERGE_TEAM, QUADS - 1);
}

float weight_of(float score, float peak) {
    precise float power = (score - peak) * 1.44269504;
    return exp2(power);
}

// Every thread must call this. A team whose head only repeats another's does not store it.
void merge(uint head, uint count, bool stores) {
    uint team = THREAD / MERGE_TEAM, lane = THREAD % MERGE_TEAM;
    float sink = float_or(job.sinks, head % job.heads, 2 * NO_SCORE), largest = sink, total = 0;
    vec2 own_stats = lane < count ? partials_of(head, lane).at[QUADS].xy : vec2(NO_SCORE, 0);
    vec4 sums[MERGE_ITEMS];
    [[unroll]] for (uint item = 0; item < MERGE_ITEMS; item++)
        sums[item] = vec4(0);
    [[dont_unroll]] for (uint first = 0; first < count; first += TOGETHER) {
        vec4 parts[TOGETHER][MERGE_ITEMS];
        [[unroll]] for (uint k = 0; k < TOGETHER; k++)
            [[unroll]] for (uint item = 0; item < MERGE_ITEMS; item++)
                parts[k][item] = first + k < count && lane < QUADS
                    ? partials_of(head, first).at[k * (QUADS + 1) + merged_quad(item)] : vec4(0);
        // This waits here, so that the first sums load beside the scores.
        if (first == 0) {
            if (lane < SPLIT_LIMIT)
                split_stats[team][lane] = own_stats;
            barrier();
            [[dont_unroll]] for (uint s = 0; s < count; s++)
                largest = max(largest, split_stats[team][s].x);
            total = weight_of(sink, largest);
        }
        [[unroll]] for (uint k = 0; k < TOGETHER; k++) {
            vec2 split = split_stats[team][first + k];
            float weight = weight_of(split.x, largest);
            total = fma(weight, split.y, total);
            [[unroll]] for (uint item = 0; item < MERGE_ITEMS; item++)
                sums[item] = fma(vec4(weight), parts[k][item], sums[item]);
        }
    }
    [[unroll]] for (uint item = 0; item < MERGE_ITEMS; item++) {
        precise vec4 mean = sums[item] * (1 / total);
        sums[item] = mean;
        if (BITS != 0 && lane + item * MERGE_TEAM < QUADS) {
            put_head_pair(team, 4 * merged_quad(item) + uvec2(0, 1), mean.xy);
            put_head_pair(team, 4 * merged_quad(item) + uvec2(2, 3), mean.zw);
        }
    }
    if (BITS != 0)
        barrier();
    [[unroll]] for (uint item = 0; item < MERGE_ITEMS; item++) {
        uint pair = team * HEAD_PAIRS + 2 * merged_quad(item);
        if (BITS != 0)
            sums[item] = vec4(turned_pair(pair), turned_pair(pair + 1));
        if (stores && lane + item * MERGE_TEAM < RESULT_SIZE / 4)
            AT(Floats4, job.result)[head * (RESULT_SIZE / 4) + merged_quad(item)] = sums[item];
    }
}

// Split-KV attention (flash decoding) for few rows. A workgroup takes one split of one row's
// context, a page at a time, for HEADS query heads of one GQA group. A head has the same bits
// whatever HEADS is. Sparse attention uses this for any number of rows, and gathers each page.
//
// A dispatch takes longer to start than a short context takes to read. So a workgroup transforms
// its own queries, it may store the row's key and value too, and the last to end merges the splits.
#version 450
#define THREADS 256
#define DIVIDES
#define JOB split_job
#include "common.glsl"
#include "cache.glsl"
#include "splits.glsl"

layout(constant_id = 6) const uint STAGES = SPLITS_BOTH;
layout(constant_id = 7) const uint HEADS = 1;

// For keys, a thread takes one position, and every SLICES-th eight of its columns.
const uint SLICES = THREADS / PAGE, EIGHTHS = KEY_SIZE / 8;
const uint KEY_TURNS = (EIGHTHS + SLICES - 1) / SLICES;
// For values, it takes eight columns of every TEAMS-th position.
const uint TEAM = VALUE_SIZE <= 64 ? 8 : VALUE_SIZE <= 128 ? 16 : VALUE_SIZE <= 256 ? 32 : 64;
const uint TEAMS = THREADS / TEAM, TURNS = PAGE / TEAMS;

#define LANE (THREAD % PAGE)
#define VALUE_EIGHTH min(THREAD % TEAM, VALUE_SIZE / 8 - 1)

// The slots of transform.glsl hold the queries. Where there is room, a key and a value follow.
const uint KEY_SLOT = STORING_HEADS, VALUE_SLOT = KEY_SLOT + 1;
const bool MAY_STORE = HEADS <= STORING_HEADS && BITS == 0 && LATENT == 0 && CHOSEN == 0;
#define STORES (MAY_STORE && job.keys.heads != 0)

#include "transform.glsl"
#include "merge.glsl"

shared float partial_scores[HEADS * THREADS], scores[HEADS * PAGE], team_totals[TEAMS];
shared vec4 team_sums[2 * THREADS];
shared uvec4 own_halves[2][EIGHTHS];
shared uint arrivals;

uint index, cache_head, first_head, gqa_group;
uvec2 seen;
int pages;

// This thread's share of a page, and where in their pages those positions lie.
uvec4 key[KEY_TURNS], values[TURNS];
uint key_slot, value_slots[TURNS];

float largest[HEADS], totals[HEADS];
vec4 sums[HEADS][2];

// Its index in [rows][heads]. Past the group's last head, that one is repeated.
uint query_head(uint q) {
    return index * job.heads + cache_head * gqa_group + min(first_head + q, gqa_group - 1);
}

// The keys of the page that has the `nth` of a page of the context, and its slot there.
uint64_t find_position(uint page, uint nth, out uint slot) {
    uint position = CHOSEN != 0 ? listed_position(index, min(page * PAGE + nth, seen.y)) : nth;
    slot = CHOSEN != 0 ? position % PAGE : nth;
    return keys_of(pages, CHOSEN != 0 ? position / PAGE : page, cache_head);
}

uint key_eighth(uint turn) {
    return min(THREAD / PAGE + turn * SLICES, EIGHTHS - 1);
}

uint64_t load_keys(uint page) {
    uint64_t keys = find_position(page, LANE, key_slot);
    [[unroll]] for (uint k = 0; k < KEY_TURNS; k++)
        key[k] = load_key(keys, key_slot, key_eighth(k));
    return keys;
}

void load_values(uint page, uint64_t keys) {
    [[unroll]] for (uint k = 0; k < TURNS; k++) {
        value_slots[k] = THREAD / TEAM + k * TEAMS;
        if (CHOSEN != 0)
            keys = find_position(page, THREAD / TEAM + k * TEAMS, value_slots[k]);
        values[k] = load_value(keys, value_slots[k], VALUE_EIGHTH);
    }
}

// Also replaces what was loaded for the row's own position, which was not yet its key and value.
void store_own_position(uint64_t keys) {
    if (HEAD_SLOT >= KEY_SLOT && HEAD_LANE < EIGHTHS) {
        uint target = HEAD_SLOT == KEY_SLOT ? HEADS_TO_KEYS : HEADS_TO_VALUES;
        uvec4 halves = head_halves(HEAD_LANE);
        own_halves[target][HEAD_LANE] = halves;
        if (first_head == 0)
            store_eight(target, keys, seen.y % PAGE, HEAD_LANE, halves);
    }
    barrier();
    [[unroll]] for (uint k = 0; k < KEY_TURNS; k++)
        if (key_slot == seen.y % PAGE)
            key[k] = own_halves[HEADS_TO_KEYS][key_eighth(k)];
    [[unroll]] for (uint k = 0; k < TURNS; k++)
        if (value_slots[k] == seen.y % PAGE)
            values[k] = own_halves[HEADS_TO_VALUES][VALUE_EIGHTH];
}

vec4 query_four(uint q, uint first_pair) {
    return vec4(head_pair(q, first_pair), head_pair(q, first_pair + 1));
}

void multiply_keys() {
    vec4 products[HEADS];
    [[unroll]] for (uint q = 0; q < HEADS; q++)
        products[q] = vec4(0);
    [[unroll]] for (uint i = 0; i < 2 * KEY_TURNS; i++) {
        vec4 four = widen_four(key[i / 2], key_slot, i % 2);
        if (EIGHTHS % SLICES == 0 || THREAD / PAGE + i / 2 * SLICES < EIGHTHS)
            [[unroll]] for (uint q = 0; q < HEADS; q++)
                products[q] =
                    fma(four, query_four(q, 4 * key_eighth(i / 2) + i % 2 * 2), products[q]);
    }
    [[unroll]] for (uint q = 0; q < HEADS; q++) {
        precise float score = products[q].x + products[q].y + (products[q].z + products[q].w);
        partial_scores[q * THREADS + THREAD] = score;
    }
}

bool is_seen(uint position) {
    return position >= seen.x && position <= seen.y;
}

// An unseen position gets a score below the first `largest`, and so a weight of 0.
void add_up_scores(uint page) {
    barrier();
    if (THREAD < HEADS * PAGE) {
        precise float score = 0;
        [[unroll]] for (uint s = 0; s < SLICES; s++)
            score += partial_scores[THREAD / PAGE * THREADS + s * PAGE + LANE];
        scores[THREAD] = is_seen(page * PAGE + LANE) ? score : 2 * NO_SCORE;
    }
    barrier();
}

void add_values(uint page) {
    [[unroll]] for (uint q = 0; q < HEADS; q++) {
        float peak = largest[q];
        for (uint j = gl_SubgroupInvocationID; j < PAGE; j += THREADS / gl_NumSubgroups)
            peak = max(peak, scores[q * PAGE + j]);
        peak = subgroupMax(peak);
        float rescale = weight_of(largest[q], peak);
        largest[q] = peak;
        precise float total = totals[q] * rescale;
        totals[q] = total;
        sums[q][0] *= rescale;
        sums[q][1] *= rescale;
    }
    [[unroll]] for (uint k = 0; k < TURNS; k++) {
        uint j = THREAD / TEAM + k * TEAMS;
        // What is not yet written may be NaN, which a weight of 0 would not hide.
        if (!is_seen(page * PAGE + j))
            continue;
        vec4 low = widen_four(values[k], value_slots[k], 0);
        vec4 high = widen_four(values[k], value_slots[k], 1);
        [[unroll]] for (uint q = 0; q < HEADS; q++) {
            float weight = weight_of(scores[q * PAGE + j], largest[q]);
            precise float total = totals[q] + weight;
            totals[q] = total;
            sums[q][0] = fma(vec4(weight), low, sums[q][0]);
            sums[q][1] = fma(vec4(weight), high, sums[q][1]);
        }
    }
}

// Adds up the teams' sums for one head.
void store_partials(uint q) {
    if (q != 0)
        barrier();
    team_sums[2 * THREAD] = sums[q][0];
    team_sums[2 * THREAD + 1] = sums[q][1];
    if (THREAD % TEAM == 0)
        team_totals[THREAD / TEAM] = totals[q];
    barrier();
    if (THREAD >= VALUE_SIZE / 4 || first_head + q >= gqa_group)
        return;
    precise vec4 sum = vec4(0);
    precise float total = 0;
    [[unroll]] for (uint team = 0; team < TEAMS; team++) {
        sum += team_sums[2 * TEAM * team + THREAD];
        total += team_totals[team];
    }
    Partials partials = partials_of(query_head(q), GROUP.x);
    partials.at[THREAD] = sum;
    if (THREAD == 0)
        partials.at[VALUE_SIZE / 4] = vec4(largest[q], total, 0, 0);
}

// A page loads while the one before it is used, and the first while the heads are transformed.
void attend_to(uint first, uint last) {
    bool is_key = STORES && HEAD_SLOT == KEY_SLOT, is_value = STORES && HEAD_SLOT == VALUE_SLOT;
    head_source from = job.queries;
    if (is_key)
        from = job.keys;
    if (is_value)
        from = job.values;
    uint pairs = is_value ? 0 : job.rope.pairs;
    int position = ROW(index).position;
    load_head(from, is_key || is_value ? cache_head : query_head(HEAD_SLOT % HEADS), pairs);
    uint64_t keys = load_keys(first);
    load_values(first, keys);
    transform_head(from, pairs, HEAD_SLOT < HEADS ? job.scale : 1, index, position);
    [[unroll]] for (uint q = 0; q < HEADS; q++) {
        largest[q] = NO_SCORE;
        totals[q] = 0;
        sums[q][0] = sums[q][1] = vec4(0);
    }
    [[dont_unroll]] for (uint page = first; page <= last; page++) {
        if (STORES && page == seen.y / PAGE)
            store_own_position(keys);
        multiply_keys();
        if (page < last)
            keys = load_keys(page + 1);
        add_up_scores(page);
        add_values(page);
        if (page < last)
            load_values(page + 1, keys);
    }
    [[unroll]] for (uint q = 0; q < HEADS; q++)
        store_partials(q);
}

// Whether all other splits have stored their partial results. The count then returns to zero.
bool is_last_of(uint splits) {
    memoryBarrierBuffer();
    barrier();
    if (splits == 1)
        return true;
    if (THREAD == 0) {
        Words count = Words(job.base + (job.arrivals + 4 * query_head(0)));
        arrivals = atomicAdd(count.at[0], 1) + 1;
        if (arrivals == splits) {
            memoryBarrierBuffer();
            count.at[0] = 0;
        }
    }
    barrier();
    return arrivals == splits;
}

void main() {
    index = GROUP.z;
    gqa_group = job.heads / job.cache.heads;
    uint groups = divide_up(gqa_group, HEADS); // for each KV head
    cache_head = GROUP.y / groups;
    first_head = GROUP.y % groups * HEADS;
    pages = pages_of(index);
    seen = counted_by(index);
    uvec2 splits = splits_of(seen);
    if (GROUP.x >= splits.y)
        return;
    uint first = seen.x / PAGE + GROUP.x * splits.x, q = THREAD / MERGE_TEAM;
    if (STAGES != SPLITS_MERGE)
        attend_to(first, min(first + splits.x - 1, seen.y / PAGE));
    if (STAGES == SPLITS_ATTEND)
        return;
    if (STAGES == SPLITS_BOTH)
        if (!is_last_of(splits.y))
            return;
    merge(query_head(q), splits.y, first_head + q < gqa_group);
}

// Turns back the result of flash attention over a quantised cache, and drops its padding. A
// workgroup takes one head of one row.
#version 450
#define THREADS 64
#define JOB attend_job
#include "common.glsl"
#include "cache.glsl"

shared vec2 unturned[KEY_SIZE / 2];

#define UNTURNED(pair) unturned[pair]
#include "hadamard.glsl"

void main() {
    uint head = GROUP.y * job.heads + GROUP.x;
    for (uint pair = THREAD; pair < VALUE_SIZE / 2; pair += THREADS)
        unturned[pair] = AT(Floats2, job.partial)[head * (VALUE_SIZE / 2) + pair];
    barrier();
    for (uint pair = THREAD; pair < RESULT_SIZE / 2; pair += THREADS)
        AT(Floats2, job.result)[head * (RESULT_SIZE / 2) + pair] = turned_pair(pair);
}

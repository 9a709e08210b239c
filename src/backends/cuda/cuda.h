// The back end for NVIDIA GPUs from sm_75 on. docs/internals/cuda.md describes its layouts,
// and backends/gpu/gpu.h the host code that it shares with other GPUs.
//
// - cuda.c and memory.c open the GPU and manage memory, and pack.c lays weights out in tiles.
// - profile.c lets one GPU stand in for a lesser one.
// - plan.c lays out scratch memory, then loads each kernel and checks that it fits (preload.c).
// - step.c runs a step. It replays a CUDA graph for a shape that recurs, and otherwise calls
//   record*.c, which walks the program, fuses ops and launches kernels.
// - feeding.c orders the copies of experts that are not resident with the kernels that use them.
// - cpu_experts.c computes some of those on the CPU instead, with the same bits (host_product.c).
// - kernels/ is the only CUDA C++. The host code sees it through kernels/jobs.h.
#ifndef QUERN_BACKENDS_CUDA_CUDA_H
#define QUERN_BACKENDS_CUDA_CUDA_H

#include "backends/gpu/gpu.h"

// Fails with STATUS_DEVICE where there is no driver, no GPU, or none that this build has code for.
backend_opener cuda_open;

#endif

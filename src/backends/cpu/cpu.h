// The CPU back end: SIMD kernels, chosen at run time, on a pool of threads. See also
// docs/internals/cpu.md.
//
// At load, packing.c rewrites every weight encoding into one layout of 16-row panels, and
// features.c picks the fastest kernels that the processor has. plan.c then lays out all scratch
// memory in one mapping, so that a step allocates nothing. step.c runs the ops in order, each as a
// parallel loop: products.c has matrix products, attention.c attention over the pages of kv_page.c,
// mixture.c routing and experts, signals.c the audio tower's ops, and select.c top-k.
//
// Those files divide the work; kernels.h lists the kernels that do the arithmetic. Each is written
// once, in kernels/, over vectors of any width, and x86/, arm/ and portable.c supply the
// primitives. A row's bits never depend on the thread count or on the other rows of its batch.
#ifndef QUERN_BACKENDS_CPU_CPU_H
#define QUERN_BACKENDS_CPU_CPU_H

#include "program/backend.h"

// `kernels`, or else QUERN_CPU, may be "portable", "avx2", "avx512", "amx", "neon" or "i8mm". One
// that this machine lacks gives STATUS_UNSUPPORTED.
backend_opener cpu_open;

#endif

// AMX's instructions. A tile is named by a constant from 0 to 7. These are written out, since
// compilers' intrinsics do not all declare the memory that they touch.
#ifndef QUERN_BACKENDS_CPU_X86_TILES_H
#define QUERN_BACKENDS_CPU_X86_TILES_H

#include <stdint.h>

struct tile_shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

_Static_assert(sizeof(struct tile_shapes) == 64, "ldtilecfg reads 64 bytes");

#define TILES_OPEN(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(shapes))
#define TILES_CLOSE() __asm__ volatile("tilerelease" : :)
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define TILE_LOAD(tile, rows, stride)                                                              \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile                                            \
                     :                                                                             \
                     : "r"(rows), "r"((long)(stride))                                              \
                     : "memory")
#define TILE_STORE(tile, rows, stride)                                                             \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)"                                        \
                     :                                                                             \
                     : "r"(rows), "r"((long)(stride))                                              \
                     : "memory")
// sums += left * right, of signed bytes and of bfloat16.
#define TILE_DOT_BYTES(sums, left, right)                                                          \
    __asm__ volatile("tdpbssd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#define TILE_DOT_PAIRS(sums, left, right)                                                          \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

#endif

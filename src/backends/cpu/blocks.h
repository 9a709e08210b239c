// Activations, quantised to 8 bits in blocks of BLOCK columns: value = scale * level.
//
// Each part of a block has a plane of its own, so a product reads only those that its weights need.
// Tokens are taken PANEL at a time, and a plane holds such a panel as [columns / BLOCK][tokens].
// The last panel may have fewer tokens, and is not padded.
#ifndef QUERN_BACKENDS_CPU_BLOCKS_H
#define QUERN_BACKENDS_CPU_BLOCKS_H

#include "backends/cpu/packing.h"
#include "base/numbers.h"

// Of all the planes of a block. Matrix instructions may read up to PANEL blocks past the last.
enum { BLOCK_BYTES = 64 };

// The sums serve weights with offsets or a zero point; [0] is over the block, [1] and [2] over its
// halves.
struct blocks {
    int8_t (*levels)[BLOCK];
    float *scales;
    float *sums[3]; // scale * the sum of the levels
    uint32_t
        *starts[3]; // -8 * the sum of the levels, as the instruction set's dot product keeps it
    uint32_t *flat; // nonzero if vector codes could overflow a 16-bit sum with these levels
};

// Lays `count` blocks out in `space`, which is aligned to 64.
static inline struct blocks blocks_place(void *space, size_t count) {
    float *floats = (float *)space + count * BLOCK / sizeof(float);
    uint32_t *words = (uint32_t *)(floats + 4 * count);
    return (struct blocks){space,
                           floats,
                           {floats + count, floats + 2 * count, floats + 3 * count},
                           {words, words + count, words + 2 * count},
                           words + 3 * count};
}

// The index of a block of the panel whose first token is `first`, among `tokens` in all.
static inline size_t blocks_index(int tokens, int columns, int first, int block) {
    return (size_t)first * (size_t)(columns / BLOCK) +
           (size_t)block * (size_t)MIN(PANEL, tokens - first);
}

#endif

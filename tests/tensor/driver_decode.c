// decode NAME BITS GROUP SCALE_TYPE ROWS COLUMNS: a slab's planes in, float32 rows out.
#include "tensor/encoding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int number(const char *text) {
    return (int)strtol(text, NULL, 10);
}

static struct encoding parse_encoding(char **arguments) {
    for (int kind = 0; kind <= ENCODING_MLX_MXFP8; kind++) {
        struct encoding encoding = {.kind = kind};
        if (kind != ENCODING_MLX_AFFINE && !strcmp(encoding_name(encoding), arguments[1]))
            return encoding;
    }
    return (struct encoding){ENCODING_MLX_AFFINE, number(arguments[2]), number(arguments[3]),
                             .scale_type = number(arguments[4])};
}

int main(int count, char **arguments) {
    if (count != 7)
        return 2;
    struct slab slab = {parse_encoding(arguments), number(arguments[5]), number(arguments[6]), {0}};
    size_t bytes = slab_place(&slab, NULL);
    // One byte in, since planes need not be aligned.
    uint8_t *room = malloc(1 + bytes);
    float *values = calloc((size_t)slab.columns, sizeof *values);
    bool exact = room && values && fread(room + 1, 1, bytes, stdin) == bytes && getchar() == EOF;
    for (int row = 0; exact && row < slab.rows; row++) {
        slab_place(&slab, room + 1);
        slab_decode_row(&slab, row, values);
        fwrite(values, sizeof *values, (size_t)slab.columns, stdout);
    }
    free(room);
    free(values);
    return !exact;
}

// streamed PATH: checks that streaming the first layer's experts packs the bytes that loading does.
#include "backends/reference/reference.h"
#include "models/checkpoint.h"
#include "program/builder.h"
#include "runtime/experts/expert_reader.h"
#include "support/check.h"

#include <stdio.h>

enum { MATRIX_LIMIT = 1 << 16 };

static void compare(struct backend *backend, struct expert_reader *reader,
                    struct expert_slots *slots, int set, int32_t expert) {
    static _Alignas(256) uint8_t stored[MATRIX_LIMIT], loaded[MATRIX_LIMIT];
    const struct expert_set *experts = &slots->program->expert_sets[set];
    const struct matrix *parts = experts->experts[expert];
    struct error error;
    struct expert_read read;
    expert_slots_request(slots, set, &expert, 1);
    expert_reader_start(reader, slots, set, expert, &read);
    ASSERT_OK(expert_reader_drain(reader, &error));
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        const struct tensor *source = &parts[part].source;
        struct slab slab;
        ASSERT_OK(tensor_read(source, 0, source->rows, stored, &slab, &error));
        backend->functions->pack(backend, &slab, loaded);
        const char *slot = expert_slots_at(slots, set, expert)->slot;
        assert_memory_equal(slot + backend_expert_offset(backend, experts, part), loaded,
                            tensor_bytes(source, source->rows));
    }
    expert_slots_finish(slots, set, &expert, 1);
}

int main(int count, char **arguments) {
    if (count != 2)
        return 2;
    struct error error;
    struct checkpoint *checkpoint;
    struct backend *backend;
    struct expert_reader *reader;
    struct program program = {0};
    struct builder builder = {.program = &program, .error = &error};
    ASSERT_OK(checkpoint_open(arguments[1], &checkpoint, &error));
    int experts = checkpoint_config(checkpoint)->experts,
        set = builder_expert_set(&builder, experts);
    for (int i = 0; i < experts * EXPERT_PART_COUNT; i++) {
        struct tensor tensor;
        int expert = i / EXPERT_PART_COUNT, part = i % EXPERT_PART_COUNT;
        ASSERT_OK(checkpoint_expert(checkpoint, 0, expert, part, &tensor, &error));
        builder_expert(&builder, set, expert, part, &tensor);
    }
    struct pool *pool;
    ASSERT_OK(pool_open(1, &pool, &error));
    ASSERT_OK(reference_open(&(struct backend_options){.pool = pool}, &backend, &error));
    ASSERT_OK(expert_reader_open(backend, &program, true, &reader, &error));
    struct expert_slots slots;
    ASSERT_OK(expert_slots_init(&slots, backend, &program, TIER_HOST, &error));
    ASSERT_OK(expert_slots_resize(&slots, expert_slots_for_all(&program), &error));
    for (int expert = 0; expert < experts; expert++)
        compare(backend, reader, &slots, set, expert);
    printf("%d matrices\n", experts * EXPERT_PART_COUNT);
    expert_reader_close(reader);
    expert_slots_free(&slots);
    backend->functions->close(backend);
    pool_close(pool);
    program_free(&program);
    checkpoint_close(checkpoint);
    return 0;
}

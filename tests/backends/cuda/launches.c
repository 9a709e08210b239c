// cuda_launches MODEL...: plans each model and its towers, in every encoding, on a mock of every
// kind of GPU, and takes steps of each kind. Prints what fails, and any kernel that is left out.
#include "backends/cuda/cuda.h"
#include "backends/cuda/mock_runtime.h"
#include "backends/cuda/pack.h"
#include "backends/cuda/plan.h"
#include "base/numbers.h"
#include "models/models.h"
#include "support/check.h"
#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 4096, SEQUENCES = 64, CONTEXT = 1 << 17, ROW_LIMIT = 1 << 16 };
enum { TOWER_TOKENS = 1120, ANY_SIZE_TOKENS = 16000 };

struct step {
    int sequences, rows_each, first, outputs_each;
};

// Decoding alone and in company, drafts, the end of a prompt, and whole batches.
static const struct step text_steps[] = {
    {1, 1, 0, 1},         {1, 1, 700, 1},       {1, 1, CONTEXT - 1, 1},
    {2, 1, 3000, 1},      {1, 8, 100, 8},       {1, 9, 40000, 9},
    {33, 1, 256, 1},      {SEQUENCES, 1, 0, 1}, {1, 65, 0, 1},
    {SEQUENCES, 2, 9, 1}, {1, ROWS, 0, 0},      {1, ROWS, CONTEXT - ROWS, SEQUENCES}};

// The mock reads neither pages nor weights.
static void *nowhere[MAX(CONTEXT / PAGE_POSITIONS, ROWS + 1)];

static enum status take_step(struct backend *backend, struct plan *plan, struct step step,
                             double *op_seconds, struct error *error) {
    static int32_t tokens[ROW_LIMIT], positions[ROW_LIMIT], owners[ROW_LIMIT], outputs[ROW_LIMIT];
    static struct candidate picked[ANY_SIZE_TOKENS * CANDIDATE_LIMIT];
    static struct draw draws[ANY_SIZE_TOKENS];
    struct batch_sequence sequences[SEQUENCES];
    struct batch batch = {.tokens = tokens,
                          .positions = positions,
                          .last_visible = positions,
                          .row_sequences = owners,
                          .output_rows = outputs,
                          .sequence_count = step.sequences,
                          .sequences = sequences,
                          .candidates = 1,
                          .draws = draws,
                          .op_seconds = op_seconds};
    for (int s = 0; s < step.sequences; s++) {
        sequences[s] = (struct batch_sequence){
            batch.rows[ROWS_ALL], step.rows_each, {nowhere, nowhere, nowhere, nowhere}};
        for (int i = 0; i < step.rows_each; i++) {
            int row = batch.rows[ROWS_ALL]++;
            positions[row] = step.first + i;
            owners[row] = s;
            if (i >= step.rows_each - step.outputs_each)
                outputs[batch.rows[ROWS_OUTPUT]++] = row;
        }
    }
    enum status status = backend->functions->run(plan, &batch, picked, error);
    if (status != STATUS_OK)
        error_prefix(error, "%d rows", batch.rows[ROWS_ALL]);
    return status;
}

static void locate(void *context, int set, void **slots) {
}

// The mock runs no kernel, so no route arrives.
static void place(void *context, int set, const int32_t *experts, int count,
                  struct expert_costs costs, struct expert_placement *places) {
    abort();
}

static bool reserve(void *context, int set, int32_t expert, struct expert_placement *placement) {
    abort();
}

static enum status take_streamed_step(struct backend *backend, const struct program *program,
                                      struct error *error) {
    struct bindings bindings = {
        .matrices = nowhere,
        .feed = &(struct expert_feed){.locate = locate, .place = place, .reserve = reserve}};
    bool *integer = &((struct cuda_backend *)backend)->integer_experts;
    enum status status = STATUS_OK;
    for (int i = 0; i < 2 && status == STATUS_OK; i++) {
        *integer = i; // before the plan, whose temporaries depend on it
        struct plan *plan = NULL;
        status = backend->functions->plan(
            backend, program, &(struct plan_limits){{1, 1}, 1, CONTEXT}, &bindings, &plan, error);
        // Experts that are too wide for a miss handler come in waves, which this feed lacks.
        if (status == STATUS_OK && plan->misses)
            status = take_step(backend, plan, text_steps[0], NULL, error);
        backend->functions->free_plan(plan);
    }
    *integer = false;
    return status;
}

// `tower` is NULL for a text model.
static enum status take_steps(struct backend *backend, const struct program *program,
                              const struct tower *tower, struct error *error) {
    static void *const *slots[64];
    static double op_seconds[4096];
    for (size_t i = 0; i < COUNT_OF(slots); i++)
        slots[i] = nowhere;
    struct bindings bindings = {.matrices = nowhere, .expert_slots = slots};
    struct plan_limits limits = {{ROWS, SEQUENCES}, SEQUENCES, CONTEXT};
    int most = tower && tower->place_grid ? ANY_SIZE_TOKENS : TOWER_TOKENS;
    if (tower)
        limits = tower_limits(tower, most);
    struct plan *plan;
    TRY(backend->functions->plan(backend, program, &limits, &bindings, &plan, error));
    enum status status = STATUS_OK;
    for (size_t i = 0; !tower && i < COUNT_OF(text_steps) && status == STATUS_OK; i++)
        status = take_step(backend, plan, text_steps[i], i ? NULL : op_seconds, error);
    for (int tokens = most; tower && tokens && status == STATUS_OK; tokens /= 10) {
        struct step step = {1, tower_limits(tower, tokens).rows[ROWS_ALL], 0, tokens};
        status = take_step(backend, plan, step, NULL, error);
    }
    backend->functions->free_plan(plan);
    return status == STATUS_OK && program->expert_set_count
               ? take_streamed_step(backend, program, error)
               : status;
}

static void encode(struct matrix *matrix, struct encoding encoding) {
    bool divides = matrix->source.columns % encoding_block(encoding) == 0;
    matrix->encoding = divides ? encoding : matrix->source.encoding;
}

static void encode_all(struct program *program, struct encoding encoding) {
    for (int i = 0; i < program->matrix_count; i++)
        encode(&program->matrices[i], encoding);
    for (int set = 0; set < program->expert_set_count; set++)
        for (int expert = 0; expert < program->expert_sets[set].count; expert++)
            for (int part = 0; part < EXPERT_PART_COUNT; part++)
                encode(&program->expert_sets[set].experts[expert][part], encoding);
}

// Launches depend only on the kernel and on the sizes of a tile.
static bool repeats_a_format(const struct backend *backend, int index) {
    const struct gpu *gpu = &((const struct cuda_backend *)backend)->gpu;
    struct format own = cuda_format(gpu, rig_encodings[index]);
    for (int e = 0; e < index; e++) {
        struct format other = cuda_format(gpu, rig_encodings[e]);
        if (!memcmp(&own, &other, offsetof(struct format, offset_factor)) &&
            encoding_block(rig_encodings[e]) <= encoding_block(rig_encodings[index]))
            return true;
    }
    return false;
}

// The keys keep their columns, so that the layer's ops are still fused.
static void resize_keys(struct op_scan *scan, int size) {
    scan->key_heads = scan->key_heads * scan->key_size / size;
    scan->key_size = size;
}

// Returns on how many GPUs it fails, and frees the program.
static int check_program(const char *path, struct program *program, const struct tower *tower) {
    int failures = 0;
    for (int c = 0; c < capability_count; c++) {
        struct error error;
        struct backend *backend;
        mock_cuda_choose(&capabilities[c]);
        ASSERT_OK(cuda_open(&(struct backend_options){0}, &backend, &error));
        for (int e = 0; e < rig_encoding_count; e++) {
            if (repeats_a_format(backend, e))
                continue;
            encode_all(program, rig_encodings[e]);
            for (int i = 0; !tower && i < program->cache_count; i++) // each width of cache in turn
                program->caches[i].bits = program->caches[i].heads ? e % 3 * 4 : 0;
            for (struct op *op = program->ops; op < program->ops + program->op_count; op++)
                if (op->kind == OP_SCAN) // and each size of key, though releases have only 128
                    resize_keys(&op->scan, 128 >> e % 3);
            if (take_steps(backend, program, tower, &error) == STATUS_OK)
                continue;
            printf("%s in %s on %s: %s\n", path, encoding_name(rig_encodings[e]),
                   capabilities[c].name, error.message);
            failures++;
            break;
        }
        backend->functions->close(backend);
    }
    program_free(program);
    return failures;
}

static int check_model(const char *path) {
    struct error error;
    struct checkpoint *checkpoint;
    struct program program = {0};
    if (checkpoint_open(path, &checkpoint, &error) ||
        model_build(checkpoint, 0, &program, &error)) {
        printf("%s\n", error.message);
        return 1;
    }
    int failures = check_program(path, &program, NULL);
    for (int medium = 0; medium < MEDIUM_COUNT; medium++) {
        struct tower tower;
        if (checkpoint_tower(checkpoint, medium, &error) != STATUS_OK)
            continue;
        program = (struct program){0};
        ASSERT_OK(model_build_tower(checkpoint, medium, &program, &tower, &error));
        failures += check_program(path, &program, &tower);
    }
    checkpoint_close(checkpoint);
    return failures;
}

// Few models join rows, and only GPTQ with act-order permutes columns.
static int check_rare_ops(void) {
    struct rig rig;
    rig_open(&rig, 1);
    struct op_embed embed = {.matrix = rig_matrix(&rig, rig_encodings[0], 32, 5120), .scale = 1};
    int x = rig_op(&rig, (struct op){OP_EMBED, .in = NONE, .embed = embed});
    x = rig_op(&rig, (struct op){OP_PERMUTE, .in = x, .permute = {rig_vector(&rig, 5120, 0, 0)}});
    rig_export(&rig, rig_op(&rig, (struct op){OP_JOIN, .in = x, .join = {x}}));
    int failures = check_program("a permutation and a join", &rig.program, NULL);
    rig_close(&rig);
    return failures;
}

// Releases with sparse attention have only heads of 256.
static int check_sparse_heads(int size) {
    struct rig rig;
    rig_open(&rig, 1);
    struct op_embed embed = {.matrix = rig_matrix(&rig, rig_encodings[0], 32, size), .scale = 1};
    int x = rig_op(&rig, (struct op){OP_EMBED, .in = NONE, .embed = embed});
    int weight = rig_vector(&rig, size, 1, 0), rope = rig_rope(&rig, size / 8, 1);
    struct op_index index = {NONE, x, 4, 512, 1e-6f, weight, weight, rope};
    index.cache = builder_index_cache(&rig.builder, &index);
    int blocks = rig_op(&rig, (struct op){OP_INDEX, .in = x, .index = index});
    struct head_transform plain = {false, 0, NONE, NONE};
    int cache = builder_cache(&rig.builder, 1, size, 0);
    rig_op(&rig, (struct op){OP_STORE, .in = x, .store = {cache, x, plain, plain}});
    struct op_sparse_attend sparse = {{cache, 1, plain, 1, NONE}, blocks, index.block_size};
    rig_export(&rig, rig_op(&rig, (struct op){OP_SPARSE_ATTEND, .in = x, .sparse = sparse}));
    int failures = check_program("sparse attention", &rig.program, NULL);
    rig_close(&rig);
    return failures;
}

int main(int count, char **paths) {
    int failures = check_rare_ops();
    for (int size = 64; size <= HEAD_SIZE_LIMIT; size *= 2)
        failures += check_sparse_heads(size);
    for (int i = 1; i < count; i++)
        failures += check_model(paths[i]);
    if (mock_cuda_idle_kernel())
        printf("nothing launched %s\n", mock_cuda_idle_kernel());
    return failures || mock_cuda_idle_kernel();
}

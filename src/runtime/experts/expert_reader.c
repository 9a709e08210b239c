#include "runtime/experts/expert_reader.h"

#include "base/numbers.h"
#include "base/system.h"
#include "program/weights.h"
#include "tensor/gather.h"

#include <pthread.h>
#include <stdlib.h>

// Each thread reads one matrix, so this many keep a few megabytes in the disk's queue.
enum { READER_THREADS = 8 };

struct expert_reader {
    struct backend *backend;
    struct buffer direct_files; // of struct direct_file
    pthread_t threads[READER_THREADS];
    int thread_count;

    pthread_mutex_t mutex; // guards what follows, and the reads that have been started
    pthread_cond_t work, progress;
    struct expert_read *queue, **queue_end;
    int parts_left;     // of all reads
    struct error error; // its status is STATUS_OK until a read fails
    bool closing;
    double busy_since, busy_seconds, parts_timed; // the last two decay with each part
};

// A file of the checkpoint, opened a second time for direct I/O.
struct direct_file {
    const struct file *original;
    struct file uncached;
};

static struct direct_file *find_direct(const struct expert_reader *reader,
                                       const struct file *file) {
    struct direct_file *direct_files = (struct direct_file *)reader->direct_files.data;
    for (size_t i = 0; i < reader->direct_files.length / sizeof *direct_files; i++)
        if (direct_files[i].original == file)
            return &direct_files[i];
    return NULL;
}

// Direct I/O reads whole blocks, so each plane may need one more at either end. Ranges that have to
// be gathered come before their slab.
static size_t read_buffer_size(const struct tensor *source) {
    size_t size = tensor_bytes(source, source->rows) + PLANE_COUNT * 2 * FILE_BLOCK;
    for (int plane = 0;
         source->gathering.arrangement && !source->excerpt.run && plane < PLANE_COUNT; plane++)
        size += gather_range(source, plane, &(uint64_t){0});
    return size;
}

uint64_t expert_reader_size(const struct program *program) {
    size_t largest = 0;
    for (int set = 0; set < program->expert_set_count; set++)
        for (int part = 0; part < EXPERT_PART_COUNT; part++)
            largest =
                MAX(largest, read_buffer_size(&program->expert_sets[set].experts[0][part].source));
    return (uint64_t)READER_THREADS * 2 * ROUND_UP(largest, SYSTEM_HUGE_PAGE);
}

static enum status read_part(const struct expert_reader *reader, const struct matrix *matrix,
                             void *destination, struct packing_scratch *scratch,
                             struct error *error) {
    const struct tensor *source = &matrix->source;
    if (!source->rows) // the up of an ungated expert
        return STATUS_OK;
    struct slab rows = {source->encoding, source->rows, source->columns, {0}};
    TRY(packing_buffer_reserve(&scratch->read, read_buffer_size(source), error));
    uint8_t *at = scratch->read.data;
    if (source->excerpt.run) { // no one range of the file
        TRY(tensor_read(source, 0, source->rows, at, &rows, error));
        return weights_pack(reader->backend, matrix, &rows, destination, scratch, error);
    }
    struct plane_image images[PLANE_COUNT] = {0};
    for (int plane = 0; plane < PLANE_COUNT; plane++) {
        uint64_t offset = 0;
        size_t length = gather_range(source, plane, &offset);
        const struct file *file = source->planes[plane].file;
        if (!length)
            continue;
        const struct direct_file *direct = find_direct(reader, file);
        TRY(file_read_blocks(direct ? &direct->uncached : file, offset, at, length, error));
        rows.planes[plane] = at + offset % FILE_BLOCK;
        images[plane] = (struct plane_image){rows.planes[plane], offset};
        at += ROUND_UP(offset % FILE_BLOCK + length, FILE_BLOCK);
    }
    if (source->gathering.arrangement) {
        slab_place(&rows, at);
        TRY(gather_rows(source, 0, images, &rows, error));
    }
    return weights_pack(reader->backend, matrix, &rows, destination, scratch, error);
}

static void time_part(struct expert_reader *reader) {
    const double decay = 0.99, now = system_seconds();
    reader->busy_seconds = reader->busy_seconds * decay + (now - reader->busy_since);
    reader->parts_timed = reader->parts_timed * decay + 1;
    reader->busy_since = now;
}

// A reader thread. A failed part is never counted as done, so its expert is never delivered.
static void *work(void *context) {
    struct expert_reader *reader = context;
    struct packing_scratch scratch = {0};
    pthread_mutex_lock(&reader->mutex);
    while (!reader->closing) {
        struct expert_read *read = reader->queue;
        if (!read) {
            pthread_cond_wait(&reader->work, &reader->mutex);
            continue;
        }
        int part = read->parts_started++;
        if (read->parts_started == EXPERT_PART_COUNT && !(reader->queue = read->next))
            reader->queue_end = &reader->queue;
        pthread_mutex_unlock(&reader->mutex);
        struct error error;
        enum status status =
            read_part(reader, &read->parts[part], read->destinations[part], &scratch, &error);
        pthread_mutex_lock(&reader->mutex);
        time_part(reader);
        if (status == STATUS_OK)
            read->parts_left--;
        else if (reader->error.status == STATUS_OK)
            reader->error = error;
        if (--reader->parts_left == 0 || !read->parts_left || status != STATUS_OK)
            pthread_cond_signal(&reader->progress);
    }
    pthread_mutex_unlock(&reader->mutex);
    packing_scratch_free(&scratch);
    return NULL;
}

// A file that cannot be opened for direct I/O is read through the page cache.
static void open_direct(struct expert_reader *reader, const struct tensor *source) {
    for (int plane = 0; plane < PLANE_COUNT; plane++) {
        struct direct_file direct = {.original = source->planes[plane].file};
        if (!direct.original || find_direct(reader, direct.original))
            continue;
        struct direct_file *added = buffer_extend(&reader->direct_files, sizeof direct);
        if (added && file_open_uncached(direct.original, &direct.uncached))
            *added = direct;
        else if (added)
            buffer_truncate(&reader->direct_files, reader->direct_files.length - sizeof direct);
    }
}

enum status expert_reader_open(struct backend *backend, const struct program *program,
                               bool uncached, struct expert_reader **opened, struct error *error) {
    struct expert_reader *reader = calloc(1, sizeof *reader);
    if (!reader)
        return FAIL_MEMORY(error);
    reader->backend = backend;
    reader->queue_end = &reader->queue;
    pthread_mutex_init(&reader->mutex, NULL);
    pthread_cond_init(&reader->work, NULL);
    pthread_cond_init(&reader->progress, NULL);
    for (int set = 0; uncached && set < program->expert_set_count; set++)
        for (int expert = 0; expert < program->expert_sets[set].count; expert++)
            for (int part = 0; part < EXPERT_PART_COUNT; part++)
                open_direct(reader, &program->expert_sets[set].experts[expert][part].source);
    while (reader->thread_count < READER_THREADS &&
           system_start_thread(&reader->threads[reader->thread_count], work, reader) == 0)
        reader->thread_count++;
    if (reader->thread_count < READER_THREADS || reader->direct_files.failed) {
        expert_reader_close(reader);
        return FAIL(error, STATUS_MEMORY,
                    "out of memory: cannot start the threads that read experts");
    }
    *opened = reader;
    return STATUS_OK;
}

void expert_reader_close(struct expert_reader *reader) {
    if (!reader)
        return;
    pthread_mutex_lock(&reader->mutex);
    reader->closing = true;
    pthread_cond_broadcast(&reader->work);
    pthread_mutex_unlock(&reader->mutex);
    for (int i = 0; i < reader->thread_count; i++)
        pthread_join(reader->threads[i], NULL);
    for (size_t at = 0; at < reader->direct_files.length; at += sizeof(struct direct_file))
        file_close(&((struct direct_file *)(reader->direct_files.data + at))->uncached);
    buffer_free(&reader->direct_files);
    pthread_cond_destroy(&reader->progress);
    pthread_cond_destroy(&reader->work);
    pthread_mutex_destroy(&reader->mutex);
    free(reader);
}

void expert_reader_start(struct expert_reader *reader, struct expert_slots *slots, int set, int id,
                         struct expert_read *read) {
    const struct expert_set *experts = &slots->program->expert_sets[set];
    expert_slots_assign(slots, set, id);
    read->parts = experts->experts[id];
    for (int part = 0; part < EXPERT_PART_COUNT; part++) {
        const struct tensor *source = &read->parts[part].source;
        read->destinations[part] = expert_slots_at(slots, set, id)->slot +
                                   backend_expert_offset(slots->backend, experts, part);
        slots->counts.bytes += tensor_bytes(source, source->rows);
    }
    pthread_mutex_lock(&reader->mutex);
    if (!reader->parts_left)
        reader->busy_since = system_seconds();
    read->parts_started = 0;
    read->parts_left = EXPERT_PART_COUNT;
    read->next = NULL;
    *reader->queue_end = read;
    reader->queue_end = &read->next;
    reader->parts_left += EXPERT_PART_COUNT;
    pthread_mutex_unlock(&reader->mutex);
    for (int part = 0; part < EXPERT_PART_COUNT; part++)
        pthread_cond_signal(&reader->work);
}

double expert_reader_seconds(struct expert_reader *reader) {
    pthread_mutex_lock(&reader->mutex);
    double seconds = reader->parts_timed ? reader->busy_seconds / reader->parts_timed : 0;
    pthread_mutex_unlock(&reader->mutex);
    return seconds * EXPERT_PART_COUNT;
}

bool expert_reader_is_done(struct expert_reader *reader, const struct expert_read *read,
                           bool wait) {
    pthread_mutex_lock(&reader->mutex);
    while (wait && read->parts_left && reader->error.status == STATUS_OK)
        pthread_cond_wait(&reader->progress, &reader->mutex);
    bool done = !read->parts_left;
    pthread_mutex_unlock(&reader->mutex);
    return done;
}

enum status expert_reader_drain(struct expert_reader *reader, struct error *error) {
    pthread_mutex_lock(&reader->mutex);
    while (reader->parts_left)
        pthread_cond_wait(&reader->progress, &reader->mutex);
    enum status status = reader->error.status;
    if (status != STATUS_OK)
        *error = reader->error;
    reader->error.status = STATUS_OK;
    pthread_mutex_unlock(&reader->mutex);
    return status;
}

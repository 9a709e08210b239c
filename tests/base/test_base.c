#include "base/file.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "base/system.h"
#include "support/check.h"
#include "support/scratch.h"

#include <time.h>

static void messages_are_one_line_of_utf8(void **state) {
    (void)state;
    struct error error;
    error_set(&error, STATUS_FORMAT, "a\nb\x1b\xff é");
    error_prefix(&error, "file %d", 2);
    assert_string_equal(error.message, "file 2: a b ? é");
}

static void text_files_lose_their_byte_order_mark(void **state) {
    (void)state;
    static const struct {
        const char *bytes;
        size_t size;
    } files[] = {{"a\xf0\x9f\x98\x80", 5},
                 {"\xef\xbb\xbf\x61\xf0\x9f\x98\x80", 8},
                 {"\xff\xfe\x61\0\x3d\xd8\0\xde", 8},
                 {"\xfe\xff\0\x61\xd8\x3d\xde\0", 8}};
    struct scratch scratch;
    struct error error;
    scratch_open(&scratch);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const char *path = scratch_write(&scratch, "text", files[i].bytes, files[i].size);
        struct buffer text = {0};
        ASSERT_FAILS(file_read_text(path, 4, &text, &error), STATUS_FORMAT, "limit of 4");
        ASSERT_OK(file_read_text(path, 8, &text, &error));
        assert_string_equal(text.data, "a😀");
        buffer_free(&text);
    }
    scratch_close(&scratch);
}

static enum status decode(const char *bytes, size_t size, struct buffer *text,
                          struct error *error) {
    return file_decode_text("notes.txt", &(struct buffer){(char *)bytes, size, size, false}, text,
                            error);
}

static void text_in_another_encoding_is_refused_by_name(void **state) {
    (void)state;
    struct error error;
    struct buffer text = {0};
    ASSERT_OK(decode("\xff\xfe", 2, &text, &error));
    ASSERT_OK(decode("\xfe\xff\x65\xe5\x67\x2c", 6, &text, &error));
    assert_string_equal(text.data, "日本");
    ASSERT_FAILS(decode("a\ncaf\xe9", 6, &text, &error), STATUS_FORMAT,
                 "notes.txt is not UTF-8 at byte 5, on line 2");
    ASSERT_FAILS(decode("\xf4\x90\x80\x80", 4, &text, &error), STATUS_FORMAT, "notes.txt is not");
    // Half a unit, and each half of a surrogate pair alone.
    ASSERT_FAILS(decode("\xff\xfez", 3, &text, &error), STATUS_FORMAT, "notes.txt is damaged");
    ASSERT_FAILS(decode("\xff\xfe\x3d\xd8", 4, &text, &error), STATUS_FORMAT, "at byte 2");
    ASSERT_FAILS(decode("\xff\xfez\0\0\xdez\0", 8, &text, &error), STATUS_FORMAT, "at byte 4");
    buffer_free(&text);
}

static void bad_files_are_named(void **state) {
    (void)state;
    static const char pointer[] = "version https://git-lfs.github.com/spec/v1\n";
    struct scratch scratch;
    struct error error;
    struct file file;
    char bytes[8];
    scratch_open(&scratch);
    ASSERT_FAILS(file_open(&file, scratch_write(&scratch, "a", pointer, sizeof pointer), &error),
                 STATUS_FORMAT, "Git LFS pointer");
    ASSERT_FAILS(file_open(&file, scratch.folder, &error), STATUS_IO, "not a regular file");
    ASSERT_OK(file_open(&file, scratch_write(&scratch, "b", "1234", 4), &error));
    ASSERT_FAILS(file_read(&file, 0, bytes, 8, &error), STATUS_IO, "b is cut short");
    file_close(&file);
    scratch_close(&scratch);
}

static void json_must_be_one_whole_document(void **state) {
    (void)state;
    struct error error;
    json_object *root;
    ASSERT_OK(json_parse("12", 2, "text", &root, &error));
    assert_int_equal(json_object_get_int(root), 12);
    json_object_put(root);
    ASSERT_FAILS(json_parse("{}\n{}", 5, "text", &root, &error), STATUS_FORMAT, "line 2");
    ASSERT_FAILS(json_parse("{\"a\":", 5, "text", &root, &error), STATUS_FORMAT, "end of data");
    ASSERT_FAILS(json_parse("", 0, "text", &root, &error), STATUS_FORMAT, "not valid JSON");
}

static void count_visit(void *context, int task, int thread) {
    (void)thread;
    ((int *)context)[task]++;
}

static void pool_runs_each_task_once(void **state) {
    (void)state;
    struct error error;
    struct pool *pool;
    ASSERT_OK(pool_open(5, &pool, &error));
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        int visits[40] = {0}, count = (int)(random_next(&seed) % 41);
        pool_run(pool, count, count_visit, visits);
        for (int i = 0; i < 40; i++)
            assert_int_equal(visits[i], i < count);
    }
    pool_close(pool);
}

// The hints are long past, about to come, and so far off that threads must be woken before them.
static void pool_runs_whenever_it_expects_to(void **state) {
    (void)state;
    static const double offsets[] = {-1, 0, 0.001, 3600};
    struct error error;
    struct pool *pool;
    ASSERT_OK(pool_open(3, &pool, &error));
    int visits[8] = {0};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        pool_expect(pool, system_seconds() + offsets[i]);
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
        pool_run(pool, COUNT_OF(visits), count_visit, visits);
    }
    for (size_t i = 0; i < COUNT_OF(visits); i++)
        assert_int_equal(visits[i], COUNT_OF(offsets));
    pool_close(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_are_one_line_of_utf8),
        cmocka_unit_test(text_files_lose_their_byte_order_mark),
        cmocka_unit_test(text_in_another_encoding_is_refused_by_name),
        cmocka_unit_test(bad_files_are_named),
        cmocka_unit_test(json_must_be_one_whole_document),
        cmocka_unit_test(pool_runs_each_task_once),
        cmocka_unit_test(pool_runs_whenever_it_expects_to),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

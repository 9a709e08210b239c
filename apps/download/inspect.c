#include "download/inspect.h"

#include "base/file.h"
#include "base/json.h"
#include "store/print.h"
#include "store/snapshots.h"

#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TEXT_LIMIT = 256 << 20 };

static bool is_weights(const char *name) {
    return !fnmatch("*.safetensors", name, 0) || !fnmatch("*.gguf", name, FNM_CASEFOLD);
}

// Editors write through a link, so a changed blob that still reads as text or JSON is an edit.
static enum status is_edit(const char *name, const char *path, bool *edit, struct error *error) {
    *edit = false;
    if (is_weights(name))
        return STATUS_OK;
    struct buffer text = {0};
    json_object *root = NULL;
    enum status status = file_read_text(path, TEXT_LIMIT, &text, error);
    if (status == STATUS_OK && !fnmatch("*.json", name, 0))
        status = json_parse(text.data, text.length, path, &root, error);
    *edit = status == STATUS_OK && text.length && !memchr(text.data, 0, text.length);
    json_object_put(root);
    buffer_free(&text);
    return status == STATUS_FORMAT ? STATUS_OK : status;
}

static enum status inspect_blob(const struct listed_file *file, const char *blob, bool *usable,
                                struct error *error) {
    TRY(blob_verify(file, blob, usable, error));
    if (*usable || !file_exists(blob))
        return STATUS_OK;
    TRY(is_edit(file->path, blob, usable, error));
    if (*usable)
        print_line(stderr,
                   "Keeping %s, which differs from the hub's. For the original, delete %s and pull "
                   "again",
                   file->path, blob);
    return STATUS_OK;
}

static enum status inspect_placed(const struct listed_file *file, const char *path,
                                  struct error *error) {
    if (!file_exists(path) || file_is_folder(path))
        return FAIL(error, STATUS_IO,
                    "%s is in the way and leads to no file; move it, and pull again", path);
    bool intact;
    TRY(blob_verify(file, path, &intact, error));
    if (!intact)
        print_line(
            stderr,
            "Keeping %s, which differs from the hub's. For the original, delete it and pull again",
            path);
    return STATUS_OK;
}

// By the link's text, since the blob may be gone.
static bool links_to_blob(const char *path, const struct listed_file *file, const char *blob) {
    struct path target = {0};
    if (readlink(path, target.text, sizeof target.text - 1) < 0)
        return false;
    const char *name = strstr(target.text, "../blobs/");
    return path_same_file(path, blob) || (name && !strcmp(name + strlen("../blobs/"), file->hash));
}

enum status inspect_file(const struct download *download, const struct listed_file *file,
                         const char *path, enum condition *condition, struct error *error) {
    struct path blob;
    TRY(blob_path(download, file, "", &blob, error));
    struct stat info;
    bool taken = lstat(path, &info) == 0, usable;
    *condition = CONDITION_READY;
    if (taken && !links_to_blob(path, file, blob.text))
        return inspect_placed(file, path, error);
    TRY(inspect_blob(file, blob.text, &usable, error));
    *condition = !usable ? CONDITION_MISSING : taken ? CONDITION_READY : CONDITION_UNLINKED;
    return STATUS_OK;
}

static enum status inspect_snapshot(const struct download *download, const struct listing *files,
                                    struct error *error) {
    for (size_t f = 0; f < files->count; f++) {
        const struct listed_file *file = &files->files[f];
        // Any other name is a mirror's own tag, or the file is not a link.
        size_t digits = strlen(file->hash);
        if (!file->chosen ||
            !(digits == SHA256_DIGITS || (digits == SHA1_DIGITS && !is_weights(file->path))))
            continue;
        struct path blob;
        bool usable;
        TRY(blob_path(download, file, "", &blob, error));
        TRY(inspect_blob(file, blob.text, &usable, error));
        if (!usable)
            return FAIL(
                error, STATUS_FORMAT,
                "the cached %s is damaged or changed; pull again when the hub can be reached",
                file->path);
    }
    return STATUS_OK;
}

enum status inspect_model(const struct model_name *name, unsigned parts, struct error *error) {
    struct download download = {0};
    TRY(cache_repository(name, &download.repository, error));
    struct snapshots snapshots = {0};
    enum status status = snapshots_read(download.repository.folder.text, &snapshots, error);
    const char *gguf;
    struct snapshot *found =
        status == STATUS_OK ? snapshots_find(&snapshots, name, parts, &gguf) : NULL;
    if (found && gguf)
        listing_choose_towers(&found->files, gguf);
    if (found)
        status = inspect_snapshot(&download, &found->files, error);
    snapshots_free(&snapshots);
    return status;
}

#include "store/snapshots.h"

#include "base/file.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// A blob is named by the hub's hash of it; some mirrors give an MD5.
static bool is_blob_name(const char *name) {
    size_t length = strlen(name);
    return length >= 32 && length <= SHA256_DIGITS && strspn(name, "0123456789abcdef") == length;
}

static enum status read_blob_name(const char *repository, const struct snapshot *snapshot,
                                  struct listed_file *file, struct error *error) {
    struct path link, blob, target = {0};
    TRY(path_format(&link, error, "%s/%s", snapshot->folder.text, file->path));
    const char *slash = readlink(link.text, target.text, sizeof target.text - 1) > 0
                            ? strrchr(target.text, '/')
                            : NULL;
    if (!slash || !is_blob_name(slash + 1))
        return STATUS_OK;
    TRY(path_format(&blob, error, "%s/blobs%s", repository, slash));
    if (path_same_file(link.text, blob.text))
        memcpy(file->hash, slash + 1, strlen(slash));
    return STATUS_OK;
}

static enum status read_snapshot(const char *repository, const char *commit, const char *head,
                                 struct snapshot *snapshot, struct error *error) {
    TRY(path_format(&snapshot->folder, error, "%s/snapshots/%s", repository, commit));
    struct stat info;
    snapshot->rank = head && !strncmp(head, commit, strlen(commit)) ? LONG_MAX
                     : stat(snapshot->folder.text, &info) == 0      ? info.st_mtime
                                                                    : 0;
    TRY(path_list_tree(snapshot->folder.text, strlen(snapshot->folder.text) + 1, &snapshot->files,
                       error));
    for (size_t i = 0; i < snapshot->files.count; i++)
        TRY(read_blob_name(repository, snapshot, &snapshot->files.files[i], error));
    return STATUS_OK;
}

static int compare_snapshots(const void *left, const void *right) {
    const struct snapshot *a = left, *b = right;
    return (a->rank < b->rank) - (a->rank > b->rank);
}

enum status snapshots_read(const char *repository, struct snapshots *snapshots,
                           struct error *error) {
    struct path folder, reference;
    TRY(path_format(&folder, error, "%s/snapshots", repository));
    TRY(path_format(&reference, error, "%s/refs/main", repository));
    struct buffer head = {0};
    struct listing commits = {0};
    enum status status = file_read_text(reference.text, 256, &head, error);
    if (status != STATUS_MEMORY)
        status = path_list(folder.text, &commits, error);
    if (!(snapshots->items = calloc(commits.count + 1, sizeof *snapshots->items)))
        status = FAIL_MEMORY(error);
    for (size_t i = 0; status == STATUS_OK && i < commits.count; i++)
        status = read_snapshot(repository, commits.files[i].path, head.data,
                               &snapshots->items[snapshots->count++], error);
    if (status == STATUS_OK)
        qsort(snapshots->items, snapshots->count, sizeof *snapshots->items, compare_snapshots);
    listing_free(&commits);
    buffer_free(&head);
    return status;
}

void snapshots_free(struct snapshots *snapshots) {
    for (size_t i = 0; i < snapshots->count; i++)
        listing_free(&snapshots->items[i].files);
    free(snapshots->items);
}

bool snapshot_holds(struct snapshot *snapshot, const struct model_name *name, unsigned parts,
                    const char **gguf) {
    return listing_choose(&snapshot->files, name, parts, gguf, &(struct error){0}) == STATUS_OK;
}

struct snapshot *snapshots_find(struct snapshots *snapshots, const struct model_name *name,
                                unsigned parts, const char **gguf) {
    for (size_t i = 0; i < snapshots->count; i++)
        if (snapshot_holds(&snapshots->items[i], name, parts, gguf))
            return &snapshots->items[i];
    return NULL;
}

bool snapshots_link_to(const struct snapshots *snapshots, const char *blob) {
    for (size_t s = 0; s < snapshots->count; s++)
        for (size_t i = 0; i < snapshots->items[s].files.count; i++)
            if (!strcmp(blob, snapshots->items[s].files.files[i].hash))
                return true;
    return false;
}

enum status snapshots_list_blobs(const char *repository, const struct snapshots *snapshots,
                                 struct listing *blobs, struct error *error) {
    struct path folder;
    TRY(path_format(&folder, error, "%s/blobs/.", repository)); // it may be a link to another disk
    TRY(path_list_tree(folder.text, strlen(folder.text) + 1, blobs, error));
    for (size_t b = 0; b < blobs->count; b++) {
        struct listed_file *blob = &blobs->files[b];
        if (is_blob_name(blob->path) && !snapshots_link_to(snapshots, blob->path))
            snprintf(blob->hash, sizeof blob->hash, "%s", blob->path);
        blob->chosen =
            strlen(blob->hash) == SHA256_DIGITS || !fnmatch("*.incomplete", blob->path, 0);
    }
    return STATUS_OK;
}

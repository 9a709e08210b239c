// A removal first marks files in the snapshots, then deletes their links and the blobs that nothing
// else links to, and last the records that huggingface_hub would take for a corrupt cache.
#include "store/removal.h"

#include "base/file.h"
#include "store/cache.h"
#include "store/print.h"
#include "store/progress.h"
#include "store/snapshots.h"

#include <errno.h>
#include <ftw.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

struct removal {
    struct model_name name;
    const char *folder; // of the repository
    struct snapshots snapshots;
    struct listing blobs;
    uint64_t freed;
    size_t deleted;
};

// Removes a link, never what it leads to.
static enum status delete_file(struct removal *removal, const char *folder, const char *middle,
                               const char *name, struct error *error) {
    struct path path;
    TRY(path_format(&path, error, "%s/%s%s", folder, middle, name));
    struct stat info;
    if (lstat(path.text, &info) != 0 || unlink(path.text) != 0)
        return errno == ENOENT ? STATUS_OK : path_fail("remove", path.text, error);
    removal->freed += S_ISREG(info.st_mode) ? (uint64_t)info.st_size : 0;
    removal->deleted++;
    return STATUS_OK;
}

static int remove_if_empty(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)place;
    if (type == FTW_DP)
        rmdir(path);
    return 0;
}

// Removes the folders under and at `path` that hold no file.
static void prune(const char *path) {
    nftw(path, remove_if_empty, 8, FTW_DEPTH | FTW_PHYS);
}

// The snapshot that the list shows under this name. A looser tag counts only if there is none.
static struct snapshot *find_listed(struct removal *removal, const char **gguf) {
    struct snapshots *snapshots = &removal->snapshots;
    const struct model_name *name = &removal->name;
    for (size_t at = 0; at < snapshots->count; at++) {
        struct snapshot *s = &snapshots->items[at];
        if (!snapshot_holds(s, name, MODEL_WEIGHTS, gguf))
            continue;
        struct model_name shown = *name;
        for (size_t i = 0; *gguf && i < s->files.count; i++)
            if (s->files.files[i].path == *gguf)
                listing_tag(&s->files, &s->files.files[i], &shown);
        if (!strcasecmp(shown.tag, name->tag))
            return s;
    }
    return *name->tag ? snapshots_find(snapshots, name, MODEL_WEIGHTS, gguf) : NULL;
}

static bool marks_only_blobs_of(const struct listing *files, const struct listing *model) {
    for (size_t f = 0; f < files->count; f++) {
        const struct listed_file *file = &files->files[f];
        bool shared = false;
        for (size_t i = 0; file->chosen && *file->hash && i < model->count; i++)
            shared |= model->files[i].chosen && !strcmp(model->files[i].hash, file->hash);
        if (file->chosen && !shared)
            return false;
    }
    return true;
}

// A commit that changed only other files links to the same blobs, and would keep them all on disk.
static void mark_model(struct removal *removal) {
    const char *gguf = NULL;
    struct snapshot *listed = find_listed(removal, &gguf);
    struct model_name name = removal->name;
    if (listed && gguf) {
        snprintf(name.tag, sizeof name.tag, "%s", gguf);
        listing_choose_towers(&listed->files, gguf);
    }
    struct snapshots *snapshots = &removal->snapshots;
    for (size_t at = 0; at < snapshots->count; at++) {
        struct snapshot *s = &snapshots->items[at];
        if (s == listed)
            continue;
        bool holds = listed && snapshot_holds(s, &name, MODEL_WEIGHTS, &gguf);
        if (holds && gguf)
            listing_choose_towers(&s->files, gguf);
        if (!holds || !marks_only_blobs_of(&s->files, &listed->files))
            listing_choose_none(&s->files);
    }
    for (size_t i = 0; i < snapshots->count; i++)
        listing_spare_shared_towers(&snapshots->items[i].files, &name);
}

// Where there are no links, a download is a plain file in the snapshot.
static bool lacks_links(const char *folder) {
    struct path probe;
    if (path_format(&probe, &(struct error){0}, "%s/link.%ld", folder, (long)getpid()) != STATUS_OK)
        return false;
    if (symlink("blobs", probe.text) != 0)
        return path_links_unsupported(errno);
    unlink(probe.text);
    return false;
}

static enum status delete_marked(struct removal *removal, struct snapshot *snapshot,
                                 struct error *error) {
    const char *folder = snapshot->folder.text;
    const struct listing *files = &snapshot->files;
    bool changed = false;
    for (size_t f = 0; f < files->count; f++) {
        struct listed_file *file = &files->files[f];
        if (!file->chosen)
            continue;
        if (!*file->hash && !lacks_links(removal->folder)) {
            print_line(stderr, "Keeping %s/%s, which was placed or edited by hand", folder,
                       file->path);
            continue;
        }
        TRY(delete_file(removal, folder, "", file->path, error));
        changed = true;
        struct listed_file gone = *file;
        file->hash[0] = '\0';
        if (*gone.hash && !snapshots_link_to(&removal->snapshots, gone.hash))
            TRY(delete_file(removal, removal->folder, "blobs/", gone.hash, error));
    }
    if (changed)
        prune(folder);
    return STATUS_OK;
}

static bool names_commit(const char *reference, const char *commit) {
    struct buffer text = {0};
    bool names = file_read_text(reference, 256, &text, &(struct error){0}) == STATUS_OK &&
                 !strncmp(text.data, commit, strlen(commit));
    buffer_free(&text);
    return names;
}

// Deletes the refs to a snapshot that is gone, and huggingface_hub's notes of which files it has.
static enum status forget_commit(const char *folder, const char *commit, struct error *error) {
    struct path refs, absent, tree;
    TRY(path_format(&refs, error, "%s/refs", folder));
    TRY(path_format(&absent, error, "%s/.no_exist/%s", folder, commit));
    TRY(path_format(&tree, error, "%s/trees/%s.json", folder, commit));
    unlink(tree.text);
    struct listing records = {0};
    enum status status = path_list_tree(refs.text, 0, &records, error);
    size_t ref_count = records.count;
    if (status == STATUS_OK)
        status = path_list_tree(absent.text, 0, &records, error);
    for (size_t i = 0; status == STATUS_OK && i < records.count; i++) {
        const struct listed_file *record = &records.files[i];
        if ((i < ref_count ? names_commit(record->path, commit) : !record->size) &&
            unlink(record->path) != 0)
            status = path_fail("remove", record->path, error);
    }
    listing_free(&records);
    return status;
}

static enum status tidy(struct removal *removal, struct error *error) {
    bool empty = true;
    for (size_t i = 0; i < removal->snapshots.count; i++) {
        const char *snapshot = removal->snapshots.items[i].folder.text;
        if (file_exists(snapshot))
            empty = false;
        else
            TRY(forget_commit(removal->folder, strrchr(snapshot, '/') + 1, error));
    }
    if (!empty)
        return STATUS_OK;
    // The configs that an unfinished download had fetched go with the rest of it.
    for (size_t i = 0; !*removal->name.tag && i < removal->blobs.count; i++)
        if (*removal->blobs.files[i].hash)
            TRY(delete_file(removal, removal->folder, "blobs/", removal->blobs.files[i].path,
                            error));
    prune(removal->folder);
    // huggingface_hub expects this folder in every repository that remains.
    struct path snapshots;
    TRY(path_format(&snapshots, error, "%s/snapshots", removal->folder));
    mkdir(snapshots.text, 0777);
    return STATUS_OK;
}

// A name without a tag that the list does not show, such as a short one, means the only GGUF.
static enum status settle_name(struct removal *removal, const struct listing *models,
                               struct error *error) {
    struct model_name *name = &removal->name;
    size_t length = strlen(name->repository);
    for (size_t i = 0; i < models->count; i++)
        if (models->files[i].path[length] != ':')
            return STATUS_OK;
    if (*name->tag || !models->count)
        return STATUS_OK;
    if (models->count == 1) {
        snprintf(name->tag, sizeof name->tag, "%s", models->files[0].path + length + 1);
        return STATUS_OK;
    }
    error_set(error, STATUS_ARGUMENT, "the cache has several models of %s; choose from",
              name->repository);
    for (size_t i = 0; i < models->count; i++)
        error_set(error, STATUS_ARGUMENT, "%s %s", error->message, models->files[i].path + length);
    return STATUS_ARGUMENT;
}

static enum status delete_model(struct removal *removal, struct error *error) {
    TRY(snapshots_read(removal->folder, &removal->snapshots, error));
    TRY(snapshots_list_blobs(removal->folder, &removal->snapshots, &removal->blobs, error));
    mark_model(removal);
    bool found = false;
    for (size_t i = 0; i < removal->snapshots.count; i++) {
        for (size_t j = 0; j < removal->snapshots.items[i].files.count; j++)
            found |= removal->snapshots.items[i].files.files[j].chosen;
        TRY(delete_marked(removal, &removal->snapshots.items[i], error));
    }
    const struct model_name *name = &removal->name;
    for (size_t i = 0; !*name->tag && i < removal->blobs.count; i++)
        if (removal->blobs.files[i].chosen)
            TRY(delete_file(removal, removal->folder, "blobs/", removal->blobs.files[i].path,
                            error));
    if (removal->deleted)
        return tidy(removal, error);
    return FAIL(error, STATUS_ARGUMENT, "%s%s%s %s", name->repository, *name->tag ? ":" : "",
                name->tag,
                found ? "was not downloaded, so it is not deleted; delete its files yourself"
                      : "is not in the cache; see 'quern list'");
}

static enum status report_rest(const struct removal *removal, struct error *error) {
    struct listing models = {0}, files = {0};
    enum status status = cache_list_repository(removal->folder, removal->name, &models, error);
    for (size_t i = 0; i < models.count; i++)
        print_line(stderr, "Still in the cache: %s (%s)", models.files[i].path,
                   size_text(models.files[i].size).text);
    if (status == STATUS_OK && !models.count)
        status = path_list_tree(removal->folder, 0, &files, error);
    if (files.count)
        print_line(stderr, "Files that 'quern list' does not count remain in %s", removal->folder);
    listing_free(&models);
    listing_free(&files);
    return status;
}

enum status removal_run(const struct model_name *name, uint64_t *freed, struct error *error) {
    struct repository repository;
    TRY(cache_repository(name, &repository, error));
    struct removal removal = {.name = *name, .folder = repository.folder.text};
    struct listing models = {0};
    enum status status = cache_list_repository(removal.folder, *name, &models, error);
    if (status == STATUS_OK)
        status = settle_name(&removal, &models, error);
    if (status == STATUS_OK)
        status = delete_model(&removal, error);
    if (status == STATUS_OK)
        status = report_rest(&removal, error);
    *freed += removal.freed;
    listing_free(&models);
    listing_free(&removal.blobs);
    snapshots_free(&removal.snapshots);
    return status;
}

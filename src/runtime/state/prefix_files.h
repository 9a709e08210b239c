// A folder of KV pages, one file each, bounded in size. docs/internals/cache-folder.md gives the
// format.
#ifndef QUERN_RUNTIME_STATE_PREFIX_FILES_H
#define QUERN_RUNTIME_STATE_PREFIX_FILES_H

#include "base/digest.h"

struct prefix_files {
    int folder; // descriptor
    uint64_t limit, used;
};

// Makes the folder if need be. Several processes and models may share one.
enum status prefix_files_open(struct prefix_files *files, const char *path, uint64_t limit,
                              struct error *error);
void prefix_files_close(struct prefix_files *files);

bool prefix_files_has(const struct prefix_files *files, struct digest name);
// False unless the file is whole. One that is damaged is removed.
bool prefix_files_read(struct prefix_files *files, struct digest name, void *data, size_t size);
// The file appears whole or not at all. The least recently used files are evicted for it.
bool prefix_files_write(struct prefix_files *files, struct digest name, const void *data,
                        size_t size);
// Of files touched together, those with a higher `rank` count as more recent.
void prefix_files_touch(const struct prefix_files *files, struct digest name, int rank);

#endif

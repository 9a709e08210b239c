#include "server/page.h"

#include "base/file.h"
#include "base/numbers.h"
#include "store/paths.h"

#include <stdio.h>
#include <string.h>

#define PAGE_FILE(name, type, ...)                                                                 \
    {name, type, (const unsigned char[]){__VA_ARGS__},                                             \
     sizeof((const unsigned char[]){__VA_ARGS__})},

static const struct page_file {
    const char *name, *type;
    const unsigned char *bytes;
    size_t size;
} files[] = {
#include "page_files.inc"
};

enum { LIBRARY_LIMIT = 8 << 20 };

// The system's highlight.js and KaTeX are read for each request, so its updates take effect at
// once.
static const struct library_file {
    const char *name, *type, *path;
} libraries[] = {
    {"highlight.js", "text/javascript; charset=utf-8", "highlight.js/highlight.min.js"},
    {"katex.mjs", "text/javascript; charset=utf-8", "katex/katex.mjs"},
    {"katex.css", "text/css; charset=utf-8", "katex/katex.min.css"},
};

static bool is_font(const char *name) {
    int length = 0;
    sscanf(name, "KaTeX_%*40[A-Za-z0-9-].woff2%n", &length);
    return length && !name[length];
}

// The file's path is `start` and then `end`. False if it is not installed.
static bool serve_library(struct exchange *exchange, const char *type, const char *start,
                          const char *end) {
    const char *chosen = environment_text("QUERN_JAVASCRIPT_DIR");
    const char *folder = chosen ? chosen : QUERN_JAVASCRIPT_DIR;
    struct path path;
    struct error error;
    exchange->content_type = type;
    return path_format(&path, &error, "%s/%s%s", folder, start, end) == STATUS_OK &&
           file_read_all(path.text, LIBRARY_LIMIT, &exchange->out, &error) == STATUS_OK;
}

void page_serve(struct exchange *exchange) {
    const char *name = strrchr(exchange->path, '/') + 1;
    for (const struct page_file *file = files; file < files + COUNT_OF(files); file++) {
        if (strcmp(file->name, *name ? name : "index.html") != 0)
            continue;
        exchange->content_type = file->type;
        buffer_append(&exchange->out, file->bytes, file->size);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        if (!strcmp(libraries[i].name, name) &&
            serve_library(exchange, libraries[i].type, libraries[i].path, ""))
            return;
    if (is_font(name) && serve_library(exchange, "font/woff2", "katex/fonts/", name))
        return;
    exchange_refuse(exchange, HTTP_NOT_FOUND, "the page has no file \"%.80s\"", name);
}

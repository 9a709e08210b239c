#include "server/form.h"

#include "base/library.h"

#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { PART_LIMIT = 256, HEADER_LIMIT = 4096, BOUNDARY_LIMIT = 256 };

#define FUNCTIONS(F) F(MHD_create_post_processor) F(MHD_post_process) F(MHD_destroy_post_processor)

struct form {
    FUNCTIONS(LIBRARY_FIELD)
    struct fields *fields;
    const char *boundary; // as in Content-Type, without an opening quote
    int part_count;
    struct buffer name, value; // of the part being read
};

static enum status end_part(struct form *form, struct error *error) {
    TRY(buffer_check(&form->name, error));
    TRY(buffer_check(&form->value, error));
    json_object *root = form->fields->root;
    const char *name = form->name.data, *bytes = form->value.data;
    // A list is sent as NAME[], once for each item. No route reads more than the last.
    if (json_member(root, name) && !strstr(name, "[]"))
        return FAIL(error, STATUS_ARGUMENT, "the form has \"%s\" twice", name);
    // After a part that has headers and no body, libmicrohttpd takes the next part for its value.
    if (!strncmp(bytes, "--", 2) &&
        !strncmp(bytes + 2, form->boundary, strcspn(form->boundary, "\"")))
        return FAIL(error, STATUS_FORMAT, "the form's \"%s\" has no value; leave it out", name);
    json_object *value = json_object_new_string_len(bytes, (int)form->value.length);
    if (value && json_object_object_add(root, name, value) == 0)
        return STATUS_OK;
    json_object_put(value);
    return FAIL_MEMORY(error);
}

static enum status start_part(struct form *form, const char *name, struct error *error) {
    if (form->part_count)
        TRY(end_part(form, error));
    if (!name)
        return FAIL(error, STATUS_FORMAT,
                    "a part of the form has no name; write its header as "
                    "Content-Disposition: form-data; name=\"NAME\"");
    if (++form->part_count > PART_LIMIT)
        return FAIL(error, STATUS_ARGUMENT, "the form has more than %d parts", PART_LIMIT);
    buffer_truncate(&form->name, 0);
    buffer_truncate(&form->value, 0);
    buffer_append_text(&form->name, name);
    return STATUS_OK;
}

// Called for each piece of each part, and once for an empty part.
static enum MHD_Result on_piece(void *context, enum MHD_ValueKind kind, const char *name,
                                const char *file_name, const char *type, const char *encoding,
                                const char *bytes, uint64_t offset, size_t size) {
    (void)kind, (void)file_name, (void)type, (void)encoding;
    struct form *form = context;
    if (!offset && start_part(form, name, &form->fields->error) != STATUS_OK)
        return MHD_NO;
    buffer_append(&form->value, bytes, size);
    return MHD_YES;
}

// NULL unless the type is multipart, with a boundary of a length that libmicrohttpd takes. It would
// refuse any other without saying why.
static const char *find_boundary(const char *type) {
    static const char multipart[] = "multipart/form-data", key[] = "boundary=";
    const char *found =
        type && !strncasecmp(type, multipart, strlen(multipart)) ? strstr(type, key) : NULL;
    const char *boundary = found ? found + strlen(key) + (found[strlen(key)] == '"') : "";
    return strcspn(boundary, "\"") >= 2 && strlen(boundary) <= BOUNDARY_LIMIT ? boundary : NULL;
}

// libmicrohttpd reads a part's name only in quotes, and .NET sends it bare. So the body goes to the
// parser in pieces, with quotes around any bare name in the headers that follow a boundary.
static bool feed(const struct form *form, struct MHD_PostProcessor *parser, struct buffer body) {
    static const char key[] = "; name=";
    char mark[BOUNDARY_LIMIT + 8];
    size_t mark_length = (size_t)snprintf(mark, sizeof mark, "--%.*s\r\n",
                                          (int)strcspn(form->boundary, "\""), form->boundary);
    const char *fed = body.length ? body.data : "", *at = fed, *end = fed + body.length, *part;
    while (at < end && (part = memmem(at, (size_t)(end - at), mark, mark_length)) &&
           (at = memmem(part, (size_t)(end - part), "\r\n\r\n", 4))) {
        const char *name = memmem(part, (size_t)(at - part), key, strlen(key));
        if (!name || *(name += strlen(key)) == '"')
            continue;
        size_t length = strcspn(name, "; \r");
        if (!form->MHD_post_process(parser, fed, (size_t)(name - fed)) ||
            !form->MHD_post_process(parser, "\"", 1) ||
            !form->MHD_post_process(parser, name, length) ||
            !form->MHD_post_process(parser, "\"", 1))
            return false;
        fed = name + length;
    }
    return form->MHD_post_process(parser, fed, (size_t)(end - fed));
}

static enum status parse(struct form *form, const struct exchange *exchange, struct error *error) {
    if (!(form->boundary = find_boundary(exchange->body_type)))
        return FAIL(error, STATUS_ARGUMENT,
                    "the Content-Type must be multipart/form-data with a boundary of 2 to %d "
                    "characters, as curl -F sends it",
                    BOUNDARY_LIMIT);
    TRY(library_load("microhttpd", 12, FUNCTIONS(LIBRARY_NAME), form, "serve", error));
    if (!(form->fields->root = json_object_new_object()))
        return FAIL_MEMORY(error);
    struct MHD_PostProcessor *parser =
        form->MHD_create_post_processor(exchange->connection, HEADER_LIMIT, on_piece, form);
    if (!parser)
        return FAIL_MEMORY(error);
    bool read = feed(form, parser, exchange->body);
    bool ended = form->MHD_destroy_post_processor(parser);
    TRY(error->status);
    if (!read)
        return FAIL(error, STATUS_FORMAT,
                    "the form is malformed: only a line end may follow a boundary, the last one "
                    "too, and a header may have at most %d bytes",
                    HEADER_LIMIT);
    if (!ended)
        return FAIL(error, STATUS_FORMAT, "the form is cut short, or its lines do not end in CRLF");
    if (!form->part_count)
        return FAIL(error, STATUS_FORMAT,
                    "the form is empty, or the body lacks the boundary that Content-Type names; "
                    "the boundary must be that header's last parameter");
    return end_part(form, error);
}

void form_parse(struct fields *fields, const struct exchange *exchange) {
    struct form form = {.fields = fields};
    if (parse(&form, exchange, &fields->error) == STATUS_OK)
        fields->watched = fields->root;
    buffer_free(&form.name);
    buffer_free(&form.value);
}

void form_convert(struct fields *fields, const char *key) {
    const char *text = json_member_text(fields->root, key);
    if (!text)
        return;
    char *end;
    double number = strtod(text, &end);
    bool is_true = !strcasecmp(text, "true");
    if (!*text)
        json_object_object_del(fields->root, key);
    else if (is_true || !strcasecmp(text, "false"))
        json_object_object_add(fields->root, key, json_object_new_boolean(is_true));
    else if (!*end)
        json_object_object_add(fields->root, key, json_object_new_double(number));
}

// The commands that look after the model store.
#include "base/json.h"
#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/model.h"
#include "cli/streams.h"
#include "store/print.h"
#include "store/progress.h"
#include "store/store.h"

#include <stdio.h>
#include <string.h>

// A script needs the exact path.
static void print_path(const struct path *path) {
    output_text(stdout, path->text, strlen(path->text), false);
    putchar('\n');
}

enum status command_pull(const struct options *options, struct error *error) {
    struct path path;
    TRY(store_locate(options->model, MODEL_WHOLE, STORE_UP_TO_DATE, &path, error));
    print_path(&path);
    return STATUS_OK;
}

enum status command_path(const struct options *options, struct error *error) {
    struct path path;
    struct buffer text = {0};
    struct presets presets = {0};
    enum status status =
        store_locate_with_presets(options->model, MODEL_WHOLE, STORE_FETCH, &path, &text, error);
    if (status == STATUS_OK)
        status = presets_read(text.data, &presets, error);
    if (status == STATUS_OK && (presets.system || presets.messages || presets.parameters))
        model_print_warning("the system prompt, messages and parameters that are stored with this "
                            "name do not come with its path");
    if (status == STATUS_OK)
        print_path(&path);
    presets_free(&presets);
    buffer_free(&text);
    return status;
}

// All that the cache holds is listed, since it takes room that `quern rm` can free.
static bool is_listed(const struct stored_model *model) {
    return model->origin == ORIGIN_HUB || (!model->hidden && !model->fault);
}

static enum status print_json(const struct inventory *inventory, struct error *error) {
    json_object *array = json_object_new_array();
    for (size_t i = 0; i < inventory->count; i++) {
        const struct stored_model *model = &inventory->models[i];
        if (!is_listed(model))
            continue;
        json_object *item = json_object_new_object();
        json_object_object_add(item, "name", json_object_new_string(model->name));
        json_object_object_add(item, "bytes", json_object_new_uint64(model->bytes));
        if (model->origin != ORIGIN_HUB)
            json_object_object_add(item, "store",
                                   json_object_new_string(origin_name(model->origin)));
        json_object_array_add(array, item);
    }
    enum status status = output_json(array, JSON_C_TO_STRING_NOSLASHESCAPE, error);
    json_object_put(array);
    return status;
}

static void print_table(const struct inventory *inventory) {
    size_t width = 0;
    for (size_t i = 0; i < inventory->count; i++)
        if (is_listed(&inventory->models[i]))
            width = MAX(width, strlen(inventory->models[i].name));
    for (size_t i = 0; i < inventory->count; i++) {
        const struct stored_model *model = &inventory->models[i];
        const char *where = model->origin == ORIGIN_HUB       ? ""
                            : model->origin == ORIGIN_DERIVED ? model->source
                                                              : origin_name(model->origin);
        if (is_listed(model))
            print_line(stdout, "%-*s %9s%s%s", (int)width, model->name,
                       size_text(model->bytes).text, *where ? "  from " : "", where);
    }
    if (!width)
        fputs("No model is downloaded yet; 'quern pull --help' suggests some.\n", stderr);
}

enum status command_list(const struct options *options, struct error *error) {
    struct inventory inventory = {0};
    enum status status = inventory_read(&inventory, error);
    if (status == STATUS_OK && options->json)
        status = print_json(&inventory, error);
    else if (status == STATUS_OK)
        print_table(&inventory);
    for (size_t i = 0; status == STATUS_OK && i < inventory.count; i++) {
        const struct stored_model *model = &inventory.models[i];
        if (model->fault && model->origin != ORIGIN_HUB)
            print_line(stderr, "%s's %s cannot be used: %s", origin_name(model->origin),
                       model->name, model->fault);
    }
    inventory_free(&inventory);
    return status;
}

enum status command_rm(const struct options *options, struct error *error) {
    uint64_t freed = 0;
    TRY(store_remove(options->model, &freed, error));
    print_line(stdout, "Removed %s, which freed %s", options->model, size_text(freed).text);
    return STATUS_OK;
}

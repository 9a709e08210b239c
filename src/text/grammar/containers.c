// The shapes of arrays and objects.
#include "base/numbers.h"
#include "text/grammar/keys.h"
#include "text/grammar/rewriting.h"
#include "text/grammar/unique.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void add_term(struct terms *terms, json_object *schema) {
    assert(terms->count < TERM_LIMIT);
    if (schema)
        terms->schemas[terms->count++] = schema;
}

// Before draft 2020-12, "items" could be the list that "prefixItems" is now.
static json_object *leading_items(const json_object *schema) {
    json_object *items = json_member(schema, "items");
    return json_object_is_type(items, json_type_array) ? items : json_member(schema, "prefixItems");
}

static enum status item_rule(struct compiler *compiler, const struct terms *terms,
                             json_object *value, size_t index, uint32_t *rule) {
    struct terms item = {.types = TYPE_ANY, .has_value = value != NULL};
    if (value)
        item.value = json_object_array_get_idx(value, index);
    for (uint32_t i = 0; i < terms->count; i++) {
        json_object *leading = leading_items(terms->schemas[i]);
        json_object *rest = json_member(terms->schemas[i], "items");
        if (rest && rest == leading)
            rest = json_member(terms->schemas[i], "additionalItems");
        add_term(&item, index < json_list_length(leading)
                            ? json_object_array_get_idx(leading, index)
                            : rest);
    }
    return compiler_rule(compiler, &item, rule);
}

enum status shapes_add_array(struct compiler *compiler, const struct terms *terms,
                             json_object *value) {
    struct shape shape = {.kind = SHAPE_ARRAY, .item_count = (uint32_t)json_list_length(value)};
    TRY(compiler_counts(compiler, terms, "minItems", "maxItems", &shape));
    for (uint32_t i = 0; i < terms->count; i++) {
        json_object *checked;
        TRY(compiler_keyword(compiler, terms->schemas[i], "prefixItems", json_type_array,
                             &checked));
        shape.unique |= json_object_get_boolean(json_member(terms->schemas[i], "uniqueItems"));
        size_t leading = json_list_length(leading_items(terms->schemas[i]));
        if (!value)
            shape.item_count = MAX(shape.item_count, (uint32_t)leading);
    }
    bool repeats = false;
    if (shape.unique && value)
        TRY(unique_list_repeats(value, &repeats, compiler->budget.error));
    if (repeats)
        return STATUS_OK; // this listed value is not valid, so it gets no shape
    compiler->grammar->has_unique |= shape.unique;
    uint32_t *items = arena_alloc(compiler->budget.arena, shape.item_count, sizeof *items);
    if (!(shape.items = items))
        return FAIL_MEMORY(compiler->budget.error);
    for (uint32_t i = 0; i < shape.item_count; i++)
        TRY(item_rule(compiler, terms, value, i, &items[i]));
    if (value)
        shape.min = MAX(shape.min, shape.item_count);
    else
        TRY(item_rule(compiler, terms, NULL, shape.item_count, &shape.rest));
    return compiler_add_shape(compiler, &shape);
}

// The names of an object's properties, in the order met.
struct names {
    uint32_t count;
    const char *names[PROPERTY_LIMIT];
    bool required[PROPERTY_LIMIT];
    bool overflowed;
};

static void add_name(struct compiler *compiler, struct names *names, const char *name,
                     bool required) {
    uint32_t index = 0;
    while (index < names->count && strcmp(names->names[index], name) != 0)
        index++;
    compiler->budget.work_left -= 1 + index;
    names->overflowed |= index == PROPERTY_LIMIT;
    if (index == PROPERTY_LIMIT)
        return;
    names->count = MAX(names->count, index + 1);
    names->names[index] = name;
    names->required[index] |= required;
}

static void add_keys(struct compiler *compiler, struct names *names, json_object *object,
                     bool required) {
    if (!object)
        return;
    json_object_iter member;
    json_object_object_foreachC(object, member) add_name(compiler, names, member.key, required);
}

static enum status add_required(struct compiler *compiler, const json_object *schema,
                                struct names *names) {
    json_object *required;
    TRY(compiler_keyword(compiler, schema, "required", json_type_array, &required));
    for (size_t i = 0; i < json_list_length(required); i++) {
        json_object *name = json_object_array_get_idx(required, i);
        if (json_object_is_type(name, json_type_string))
            add_name(compiler, names, json_object_get_string(name), true);
        else
            TRY(compiler_unenforced(compiler, schema, "required",
                                    "it lists something that is not a name"));
    }
    return work_budget_spend(&compiler->budget, 1);
}

// Only "properties" gives an order, so its names come first.
static enum status list_names(struct compiler *compiler, const struct terms *terms,
                              json_object *value, struct names *names) {
    for (uint32_t i = 0; i < terms->count; i++) {
        json_object *properties;
        TRY(compiler_keyword(compiler, terms->schemas[i], "properties", json_type_object,
                             &properties));
        add_keys(compiler, names, properties, false);
    }
    add_keys(compiler, names, value, true);
    for (uint32_t i = 0; i < terms->count; i++)
        TRY(add_required(compiler, terms->schemas[i], names));
    return STATUS_OK;
}

// Whether a schema speaks of properties that it does not list, or may do so in a part that is
// skipped.
static bool may_allow_unlisted(const struct compiler *compiler, const json_object *schema) {
    static const char *const keywords[] = {"$ref",
                                           "if",
                                           "dependentSchemas",
                                           "dependencies",
                                           "$dynamicRef",
                                           "$recursiveRef",
                                           "patternProperties"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (omissions_has(&compiler->omissions, schema, keywords[i]))
            return true;
    const json_object *unevaluated = json_member(schema, "unevaluatedProperties");
    return json_member(schema, "additionalProperties") ||
           json_object_is_type(unevaluated, json_type_object) ||
           json_object_get_boolean(unevaluated);
}

// JSON Schema allows unlisted properties by default, but a schema that lists some rarely wants
// others, so none are generated.
static bool closed_by_default(const struct compiler *compiler, const struct terms *terms) {
    bool lists = false;
    for (uint32_t i = 0; i < terms->count; i++) {
        const json_object *schema = terms->schemas[i];
        if (may_allow_unlisted(compiler, schema))
            return false;
        // An empty list is a common way to write "any object", or for a tool "no parameters".
        const json_object *properties = json_member(schema, "properties");
        lists |= json_object_is_type(json_member(schema, "patternProperties"), json_type_object) &&
                 json_object_object_length(json_member(schema, "patternProperties"));
        lists |= json_object_is_type(properties, json_type_object) && !is_rewritten(schema) &&
                 (json_object_object_length(properties) ||
                  (compiler->is_arguments && schema == compiler->root));
    }
    return lists;
}

static enum status add_properties(struct compiler *compiler, const struct terms *terms,
                                  json_object *value, const struct names *names,
                                  const struct key_patterns *patterns, struct shape *shape) {
    struct word *words = arena_alloc(compiler->budget.arena, names->count, sizeof *words);
    if (!(shape->words = words))
        return FAIL_MEMORY(compiler->budget.error);
    for (uint32_t i = 0, earliest = 0; i < names->count; i++) {
        TRY(compiler_word(compiler, names->names[i], strlen(names->names[i]), &words[i]));
        TRY(keys_listed_rule(compiler, terms, patterns, value, names->names[i], &words[i]));
        words[i].order = (uint16_t)i;
        words[i].earliest = (uint16_t)earliest;
        words[i].required = names->required[i];
        earliest = names->required[i] ? i + 1 : earliest;
        shape->required_count += names->required[i];
    }
    shape->word_count = names->count;
    qsort(words, names->count, sizeof *words, word_compare);
    shape->closed = shape->min <= names->count && closed_by_default(compiler, terms);
    return value ? STATUS_OK : keys_add_unlisted(compiler, terms, patterns, names->names, shape);
}

// Combining schemas often gives an object that needs a property which it forbids.
static bool is_contradictory(const struct terms *terms, const struct names *names) {
    for (uint32_t i = 0; i < terms->count; i++) {
        const json_object *properties = json_member(terms->schemas[i], "properties");
        for (uint32_t j = 0; properties && j < names->count; j++) {
            json_object *own = names->required[j] ? json_member(properties, names->names[j]) : NULL;
            if (json_object_is_type(own, json_type_boolean) && !json_object_get_boolean(own))
                return true;
        }
    }
    return false;
}

enum status shapes_add_object(struct compiler *compiler, const struct terms *terms,
                              json_object *value) {
    struct shape shape = {.kind = SHAPE_OBJECT};
    struct names names = {0};
    TRY(compiler_counts(compiler, terms, "minProperties", "maxProperties", &shape));
    TRY(list_names(compiler, terms, value, &names));
    if (names.overflowed) {
        static const char *const keywords[] = {"properties", "required", "additionalProperties"};
        for (size_t i = 0; i < COUNT_OF(keywords); i++)
            TRY(compiler_unenforced_all(compiler, terms, keywords[i],
                                        "an object lists more than 256 properties"));
        if (value)
            return FAIL(compiler->budget.error, STATUS_ARGUMENT,
                        "a constant has more than 256 properties");
        return shapes_add_object(compiler, &(struct terms){0}, NULL);
    }
    if (is_contradictory(terms, &names))
        return STATUS_OK;
    struct key_patterns patterns;
    TRY(keys_read_patterns(compiler, terms, &patterns));
    // A few allowed names are as good as listed, and so cannot come twice.
    for (size_t i = 0;
         names.count + patterns.names.count <= PROPERTY_LIMIT + i && i < patterns.names.count; i++)
        if (json_object_is_type(patterns.names.items[i], json_type_string))
            add_name(compiler, &names, json_object_get_string(patterns.names.items[i]), false);
    TRY(add_properties(compiler, terms, value, &names, &patterns, &shape));
    // Unlisted names are not remembered, so one could be counted twice.
    if (shape.min > MAX(shape.required_count, 1)) {
        TRY(compiler_unenforced_all(compiler, terms, "minProperties",
                                    "it is above 1 and the number required"));
        shape.min = 1;
    }
    shape.min = MAX(shape.min, shape.required_count);
    return compiler_add_shape(compiler, &shape);
}

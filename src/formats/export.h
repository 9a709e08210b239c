// Writes float tensors as a quantised MLX folder or GGUF file.
//
// The caller first lists them in a plan, which gives each a name and an encoding; it may still
// change the encodings. export_lay_out then fixes every byte's place. An exporter carries the plan
// out. Whoever can round a matrix better than the exporter writes it first, straight into its
// place.
#ifndef QUERN_FORMATS_EXPORT_H
#define QUERN_FORMATS_EXPORT_H

#include "base/pool.h"
#include "formats/catalog.h"
#include "formats/fields.h"
#include "formats/gguf_keys.h"

struct export_options {
    bool is_gguf;
    int bits;
    int group; // for MLX
    // Called between batches of work, with bytes of the source. Nonzero cancels. May be NULL.
    int (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;
};

enum export_action {
    EXPORT_COPY,
    EXPORT_MOVE_CHANNELS,
    EXPORT_ADD_ONE,
    EXPORT_NEGATIVE_EXP,
    EXPORT_VECTORS, // these keep their numbers
    EXPORT_MATRIX,  // or a stack of them
    EXPORT_GIVEN,   // floats that no file holds
    EXPORT_REPACK,  // a stack in MXFP4, which keeps its codes and scales
};

// How the new file reorders a tensor. A zeroed struct keeps the order.
struct export_order {
    int interleaved_head; // as in `struct tensor`
    const int32_t *rows;  // NULL, or where each row goes; for a vector, each element
    int row_count;
    // NULL, or for each run of `column_run` columns in the new file, which of the source's it is.
    const int32_t *column_runs;
    int column_run;
};

// One tensor of the new file, with its scales and biases.
struct export_item {
    enum export_action action;
    const char *name;    // in the new file; for a matrix in MLX, without ".weight"
    struct entry source; // with its new shape
    // The source's rows, in parts of one shape. Not for EXPORT_COPY and EXPORT_GIVEN.
    const struct tensor *parts;
    int part_count;
    const float *given;
    struct export_order order;
    struct encoding target;
    bool continues;                // it is more rows of the tensor before it
    bool keeps_width;              // whatever size the file is to have
    uint64_t offsets[PLANE_COUNT]; // from the end of the head
    uint8_t *rounded;              // NULL, or for each row whether export_note_rounded has seen it
};

struct export_plan {
    const struct catalog *source;
    const struct export_options *options;
    struct arena arena;
    struct buffer list;
    struct export_item *items;
    size_t count;
    json_object *config;   // for MLX: the new config.json, which the caller may edit
    struct gguf_keys keys; // for GGUF: the metadata, which the caller fills in
    uint64_t source_bytes;
    // From export_lay_out: the file of weights is this head and then the data.
    struct buffer head;
    uint64_t data_bytes;
};

// Refuses a source that is GGUF or quantised. Free the plan whether or not this succeeds.
enum status export_start(struct export_plan *plan, const struct catalog *source,
                         const struct export_options *options, struct error *error);
void export_free(struct export_plan *plan);

// ---- Adding tensors to an MLX folder

// Names and arrays must last as long as the plan. A NULL name means that memory ran out.
// Adds a tensor that keeps its type.
enum status export_add_copy(struct export_plan *plan, const struct entry *entry, const char *name,
                            struct error *error);
// Adds a vector of floats, with 1 added to each.
enum status export_add_plus_one(struct export_plan *plan, const struct entry *entry,
                                const char *name, struct error *error);
// Adds a tensor, which is quantised if it is a matrix named "MODULE.weight". `bits` is 0, or a
// width that it keeps.
enum status export_add(struct export_plan *plan, const struct entry *entry, const char *name,
                       int bits, struct error *error);

// ---- To either format

// Adds vectors of one length and type as the tensor [count, columns]. MLX keeps that type.
enum status export_add_vectors(struct export_plan *plan, const struct tensor *vectors, int count,
                               const char *name, struct error *error);
// Adds matrices of one shape and type as the quantised tensor [count, rows, columns].
enum status export_add_stack(struct export_plan *plan, const struct tensor *matrices, int count,
                             const char *name, struct error *error);

// ---- To a GGUF file

struct export_form {
    // 0 for the options'. 32 is float32, which vectors and the taps of convolutions always are.
    int bits;
    bool keeps_width; // as in `struct export_item`
    struct export_order order;
    // For a vector: what becomes of each element, and 0 or the number of rows to fold it into.
    bool plus_one, negative_exp;
    int rows;
};

// Adds a vector, a matrix or a depthwise convolution of floats.
enum status export_add_to_gguf(struct export_plan *plan, const struct entry *entry,
                               const char *name, struct export_form form, struct error *error);
// Adds the rows of matrices of floats, which have one width, as one quantised matrix.
enum status export_add_joined(struct export_plan *plan, const struct tensor *matrices, int count,
                              const char *name, struct export_form form, struct error *error);
enum status export_add_floats(struct export_plan *plan, const float *values, int count,
                              const char *name, struct error *error);

// ---- Sizes

enum { EXPORT_CHOICE_LIMIT = 8 };

// The encodings that an item may be given; returns how many. That is 0 if it is to stay as it is.
int export_choices(const struct export_plan *plan, const struct export_item *item,
                   struct encoding choices[EXPORT_CHOICE_LIMIT]);
// The one that `bits` stands for, for a matrix of floats.
struct encoding export_encoding(const struct export_plan *plan, const struct tensor *matrix,
                                int bits);
// What an item would take in the file, with its padding.
uint64_t export_item_bytes(const struct export_plan *plan, const struct export_item *item,
                           struct encoding encoding);
// Call it again after changing a target, but not once anything is written.
enum status export_lay_out(struct export_plan *plan, struct error *error);
// An upper bound on all but the data, in all files, whatever the targets. Lay the plan out first.
enum status export_overhead(struct export_plan *plan, uint64_t *bytes, struct error *error);

// The item that holds all rows of a matrix of the source, or NULL; and in `*placed` that matrix as
// it will lie in `file`.
struct export_item *export_find(const struct export_plan *plan, const struct tensor *matrix,
                                const struct file *file, struct tensor *placed);
// The same for one part of an item.
struct tensor export_place(const struct export_plan *plan, const struct export_item *item, int part,
                           const struct file *file);

// Puts the columns of `count` rows, which have elements of `size` bytes, in an item's new order.
void export_order_columns(const struct export_item *item, void *rows, int count, size_t size);
// As tensor_read, for a matrix of an item, but with the columns in their new order.
enum status export_read_rows(const struct export_item *item, const struct tensor *matrix, int first,
                             int count, void *storage, struct slab *slab, struct error *error);

// ---- Writing

struct exporter;

// `path` must be absent, or for MLX an empty folder, with `bytes` free on its disk. The output
// appears whole or not at all. Close the exporter whether or not this succeeds.
enum status export_open(struct export_plan *plan, const char *path, uint64_t bytes,
                        struct pool *pool, struct exporter **exporter, struct error *error);
// The new file of weights, which can be read too.
const struct file *export_file(const struct exporter *exporter);
// An empty file on the output's disk, which is gone once it is closed.
enum status export_open_scratch(struct exporter *exporter, struct file *file, struct error *error);
// Writes rows of a placed matrix from `first` on. Safe from several threads at once.
enum status export_write_rows(const struct tensor *placed, int first, const struct slab *rows,
                              struct error *error);
// Says that a placed matrix is written. An item is left alone if all its rows are.
enum status export_note_rounded(struct export_plan *plan, struct export_item *item,
                                const struct tensor *placed, struct error *error);
// Tells the options' `progress`, and fails if that cancels.
enum status export_report(const struct export_plan *plan, uint64_t done, struct error *error);
// Writes all the rest, for MLX with the tokenizer's files. `*path` is then a whole model.
enum status export_finish(struct exporter *exporter, const char **path, struct error *error);
enum status export_commit(struct exporter *exporter, struct error *error);
void export_close(struct exporter *exporter);

#endif

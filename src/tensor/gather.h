// Reading a tensor whose file does not hold the planes of a slab: its scales serve blocks of rows,
// or its codes are transposed, as in FP8, GPTQ, AWQ and compressed-tensors checkpoints.
#ifndef QUERN_TENSOR_GATHER_H
#define QUERN_TENSOR_GATHER_H

#include "tensor/tensor.h"

// A range of a plane's file that is in memory already.
struct plane_image {
    const uint8_t *data;
    uint64_t offset;
};

// The part of its file that one plane of the whole tensor is gathered from. Returns its length.
size_t gather_range(const struct tensor *tensor, enum plane plane, uint64_t *offset);

// The tensor's encoding, with what its rows and columns share in the file. That no longer holds
// once rows are reordered, or sliced other than at a multiple of SHARING_ROWS.
struct encoding gather_shared_encoding(const struct tensor *tensor);

// Fills a slab, which has its shape and storage, with the rows from `first` on in the file's order.
// `images` is NULL, or holds each plane's gather_range.
enum status gather_rows(const struct tensor *tensor, int first, const struct plane_image *images,
                        const struct slab *slab, struct error *error);

// For act-order: reads each column's group, and lists the columns of one group after another.
// Fails unless every group has as many columns as it should.
enum status gather_column_order(const struct tensor *tensor, int32_t *order, struct error *error);
enum status gather_refuse_act_order(const struct tensor *tensor, struct error *error);

#endif

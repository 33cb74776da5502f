/* A slice of a stored tensor, as rows of contiguous bytes in the order of the result. */
#pragma once

#include "catalog/catalog.h"
#include "codec/arrangement.h"

struct selection_axis {
    uint64_t count, stride; /* the stride is in bytes */
};

struct selection {
    uint64_t offset; /* of the first row, in the object */
    uint64_t row_bytes, rows;
    size_t axis_count;
    struct selection_axis *axes; /* along which the rows lie, the fastest first */
};

/* Messages name neither the file nor the tensor. An empty selection has no rows. */
duct_status selection_make(const struct catalog_tensor *tensor, const duct_slice *slices,
                           size_t slice_count, struct arena *arena, struct selection *selection,
                           duct_error *error);

uint64_t selection_row_offset(const struct selection *selection, uint64_t row);

/* How the elements of a checked request, which has some, lie in its destination. Gives NULL if that
 * is dense. */
duct_status selection_scatter(const struct catalog_tensor *tensor, const duct_request *request,
                              struct arena *arena, const struct arrangement **scatter,
                              duct_error *error);

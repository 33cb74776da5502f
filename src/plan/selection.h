/* A slice of a stored tensor, as rows of contiguous bytes in the order of the result. */
#pragma once

#include "catalog/catalog.h"
#include "catalog/grid.h"
#include "transform/arrangement.h"
#include "transform/cast.h"

struct selection_axis {
    uint64_t count, stride; /* the stride is in bytes */
};

struct selection {
    uint64_t offset; /* of the first row, in the object */
    uint64_t row_bytes, rows;
    size_t axis_count;
    struct selection_axis *axes; /* along which the rows lie, the fastest first */
};

struct checked_request {
    struct selection selection;        /* an empty one has no rows */
    uint64_t nbytes;                   /* as stored */
    const struct arrangement *scatter; /* of the destination; NULL if that is dense */
};

/* Checks the request against the tensor. Messages name neither the file nor the tensor. */
duct_status selection_check(const struct catalog_tensor *tensor, const duct_request *request,
                            struct cast cast, struct arena *arena, struct checked_request *checked,
                            duct_error *error);

duct_status selection_check_slices(const duct_tensor *info, const duct_request *request,
                                   duct_error *error);

uint64_t selection_row_offset(const struct selection *selection, uint64_t row);

/* What a checked request takes of one axis. */
duct_slice selection_slice(const duct_tensor *info, const duct_request *request, size_t axis);
uint64_t selection_length(duct_slice slice);
struct grid_span selection_span(duct_slice slice, int64_t stride);

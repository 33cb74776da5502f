/* Requests with lists of indices. Messages name neither the file nor the tensor. */
#pragma once

#include "catalog/catalog.h"
#include "catalog/grid_lists.h"

/* By the tensor's axes. */
struct listed_request {
    const duct_index_list *lists[LIMIT_RANK]; /* NULL for a slice */
    uint32_t leaders[LIMIT_RANK];             /* the first axis of each list's group */
    duct_slice slices[LIMIT_RANK];            /* of an axis with a list, its first index */
    uint64_t shape[LIMIT_RANK];               /* of the destination, as are the strides */
    int64_t strides[LIMIT_RANK];
    uint64_t nbytes; /* as stored */
};

/* Checks all but the indices themselves. */
duct_status lists_check(const struct catalog_tensor *tensor, const duct_request *request,
                        struct cast cast, struct arena *arena, struct listed_request *listed,
                        duct_error *error);

/* Whether each point brings too few bytes to be worth a copy to a GPU, or a request of its own. */
bool lists_are_thin(const struct catalog_tensor *tensor, const struct listed_request *listed);

/* Index number `point` of the axis's list, counted from the axis's start. */
duct_status lists_index(const uint64_t *shape, const duct_index_list *list, uint64_t point,
                        uint64_t *index, duct_error *error);

/* Sets the spans and lists of a selection that has its grid. The request must not be empty. */
duct_status lists_select(const struct listed_request *listed, struct arena *arena,
                         struct grid_selection *selection, duct_error *error);

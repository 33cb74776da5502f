/* Reversing values in place, so that they can be copied to a destination whose strides are negative
 * as if they were positive. A GPU's copies cannot go backwards. */
#pragma once

#include "base/limits.h"
#include "transform/arrangement.h"

/* A box of the destination, with no negative stride. */
struct flipped {
    struct arrangement arrangement; /* points to the arrays below */
    int64_t place;                  /* of its first element, from the destination's */
    size_t length;
    uint64_t shape[LIMIT_RANK];
    int64_t strides[LIMIT_RANK];
};

bool flip_is_needed(const struct arrangement *destination);

/* `values` has `most` bytes of the destination's values, from byte `offset` on. Flips as many as
 * make one box. A part of an element is a box too. */
void flip_box(const struct arrangement *destination, uint64_t offset, unsigned char *values,
              size_t most, struct flipped *flipped);

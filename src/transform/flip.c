#include "transform/flip.h"

#include "base/arithmetic.h"

#include <string.h>

enum { SWAP_BYTES = 256 };

bool flip_is_needed(const struct arrangement *destination) {
    for (uint32_t axis = 0; axis < destination->rank; axis++)
        if (destination->strides[axis] < 0)
            return true;
    return false;
}

static inline void reverse(unsigned char *first, size_t width, size_t count) {
    unsigned char kept[SWAP_BYTES];
    for (unsigned char *last = first + (count - 1) * width; first < last;
         first += width, last -= width) {
        for (size_t done = 0, step; done < width; done += step) {
            memcpy(kept, first + done, step = smaller(width - done, SWAP_BYTES));
            memcpy(first + done, last + done, step);
            memcpy(last + done, kept, step);
        }
    }
}

/* A constant width turns the calls for each element into loads and stores. */
static void reverse_each(unsigned char *values, size_t length, size_t width, size_t count) {
    for (unsigned char *at = values; at < values + length; at += width * count) {
        switch (width) {
        case 1:
            reverse(at, 1, count);
            break;
        case 2:
            reverse(at, 2, count);
            break;
        case 4:
            reverse(at, 4, count);
            break;
        case 8:
            reverse(at, 8, count);
            break;
        default:
            reverse(at, width, count);
        }
    }
}

void flip_box(const struct arrangement *destination, uint64_t offset, unsigned char *values,
              size_t most, struct flipped *flipped) {
    size_t item_bytes = duct_dtype_size(destination->dtype), length = item_bytes;
    flipped->place = arrangement_rectangle(destination, offset, 1).place;
    flipped->arrangement = (struct arrangement){destination->dtype, 0, destination->rank,
                                                flipped->shape, flipped->strides};
    if (offset % item_bytes || most < item_bytes) {
        flipped->arrangement.rank = 0;
        flipped->length = smaller(item_bytes - offset % item_bytes, most);
        return;
    }
    bool is_whole = true; /* in all later axes */
    for (uint32_t axis = destination->rank; axis-- > 0; length *= flipped->shape[axis]) {
        uint64_t whole = destination->shape[axis];
        uint64_t count = is_whole ? smaller(whole - offset / length % whole, most / length) : 1;
        is_whole &= count == whole;
        flipped->shape[axis] = count;
    }
    flipped->length = length;
    for (uint32_t axis = 0; axis < destination->rank; axis++) {
        int64_t stride = destination->strides[axis];
        uint64_t count = flipped->shape[axis];
        length /= count;
        flipped->strides[axis] = stride < 0 ? -stride : stride;
        if (stride < 0 && count > 1) {
            reverse_each(values, flipped->length, length, count);
            flipped->place += (int64_t)(count - 1) * stride;
        }
    }
}

/* Codecs that only move bytes about. */
#include "transform/box.h"
#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"
#include "transform/chunk/planes.h"

#include <string.h>

static void interleave(unsigned char *restrict to, const unsigned char *restrict from, size_t count,
                       size_t width) {
    for (size_t index = 0; index < count; index++)
        for (size_t byte = 0; byte < width; byte++)
            to[index * width + byte] = from[byte * count + index];
}

/* What is left over after the last whole element stays where it is, as in HDF5. */
static codec_problem unshuffle(const struct stage *stage, struct decoding *decoding) {
    size_t length = decoding->input_bytes, width = stage->width, count = length / width;
    if (length > decoding->output_bytes)
        return CODEC_TOO_LONG;
    const unsigned char *planes[MOST_JOINED_PLANES];
    for (size_t byte = 0; byte < width && byte < MOST_JOINED_PLANES; byte++)
        planes[byte] = decoding->input + byte * count;
    if (width <= MOST_JOINED_PLANES)
        planes_join(decoding->output, planes, count, width);
    else
        interleave(decoding->output, decoding->input, count, width);
    memcpy(decoding->output + count * width, decoding->input + count * width, length % width);
    decoding->output_bytes = length;
    return NULL;
}

static inline void reverse_each(unsigned char *to, const unsigned char *from, size_t length,
                                size_t width) {
    for (size_t at = 0; at < length; at += width) {
        uint64_t number = 0;
        memcpy(&number, from + at, width);
        number = __builtin_bswap64(number) >> (64 - 8 * width);
        memcpy(to + at, &number, width);
    }
}

static codec_problem swap(const struct stage *stage, struct decoding *decoding) {
    if (stage->width == 2)
        reverse_each(decoding->output, decoding->input, decoding->output_bytes, 2);
    else if (stage->width == 4)
        reverse_each(decoding->output, decoding->input, decoding->output_bytes, 4);
    else
        reverse_each(decoding->output, decoding->input, decoding->output_bytes, 8);
    return NULL;
}

static codec_problem transpose(const struct stage *stage, struct decoding *decoding) {
    box_copy(stage->transposition, stage->width, decoding->output, decoding->input);
    return NULL;
}

static bool shuffle(const struct stage *stage, struct decoding *work) {
    size_t length = work->output_bytes = work->input_bytes, count = length / stage->width;
    size_t whole = count * stage->width;
    for (size_t byte = 0; count && byte < stage->width; byte++)
        packing_take_plane(work->output + byte * count, work->input + byte, count, stage->width);
    memcpy(work->output + whole, work->input + whole, length - whole);
    return true;
}

static bool swap_forwards(const struct stage *stage, struct decoding *work) {
    return !swap(stage, work);
}

static bool transpose_forwards(const struct stage *stage, struct decoding *work) {
    const struct box *back = stage->transposition;
    struct box box;
    box.rank = 0;
    for (uint32_t axis = 0; axis < back->rank; axis++)
        box_add_axis(&box, back->shape[axis], back->to_strides[axis], back->from_strides[axis]);
    box_copy(&box, stage->width, work->output, work->input);
    return true;
}

const struct codec shuffle_codec = {.name = "shuffle", .decode = unshuffle, .encode = shuffle};
const struct codec swap_codec = {.name = "big-endian", .decode = swap, .encode = swap_forwards};
const struct codec transpose_codec = {
    .name = "transpose", .decode = transpose, .encode = transpose_forwards};

/* Reads the frames that packing.c writes. */
#include "base/arithmetic.h"
#include "base/buffer_pool.h"
#include "base/bytes.h"
#include "transform/chunk/blosc_format.h"
#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"
#include "transform/chunk/planes.h"

#include <string.h>

enum { MOST_WIDTH = 4, MOST_BLOCK_BYTES = 1 << 20 };

struct frame {
    const unsigned char *start;
    size_t length, width;
    unsigned char *work; /* for one block's planes */
};

/* Gives the stream's bytes, which are in the frame if they are raw, and otherwise in `room`. NULL
 * if it is damaged. Moves `at` past it. */
static const unsigned char *read_stream(const struct frame *frame, size_t *at, unsigned char *room,
                                        size_t nbytes) {
    if (*at > frame->length - sizeof(uint32_t))
        return NULL;
    size_t length = number_at(frame->start + *at, sizeof(uint32_t));
    *at += sizeof(uint32_t);
    if (length > frame->length - *at)
        return NULL;
    struct decoding decoding = {frame->start + *at, length, room, nbytes};
    *at += length;
    if (length == nbytes)
        return decoding.input;
    return !zstd_codec.decode(NULL, &decoding) && decoding.output_bytes == nbytes ? room : NULL;
}

static bool read_block(const struct frame *frame, size_t at, unsigned char *to, size_t nbytes,
                       bool is_split) {
    size_t width = frame->width, count = nbytes / width;
    if (width == 1) {
        const unsigned char *found = read_stream(frame, &at, to, nbytes);
        if (found && found != to)
            memcpy(to, found, nbytes);
        return found != NULL;
    }
    const unsigned char *planes[MOST_WIDTH] = {0};
    for (size_t byte = 0; byte < width; byte++) {
        planes[byte] = is_split ? read_stream(frame, &at, frame->work + byte * count, count)
                       : byte   ? planes[0] + byte * count
                                : read_stream(frame, &at, frame->work, nbytes);
        if (!planes[byte])
            return false;
    }
    planes_join(to, planes, count, width);
    return true;
}

bool packing_try_decompress(void *to, const void *start) {
    const unsigned char *header = start;
    struct frame frame = {header, number_at(header + 12, 4), header[3], NULL};
    size_t nbytes = number_at(header + 4, 4), block_bytes = number_at(header + 8, 4);
    if (!zstd_codec.decode || header[0] != FORMAT_VERSION || header[1] != ZSTD_FORMAT_VERSION ||
        header[2] != (FLAG_ZSTD | FLAG_BYTE_SHUFFLE) ||
        (frame.width != 1 && frame.width != 2 && frame.width != MOST_WIDTH) ||
        nbytes % frame.width || block_bytes % frame.width ||
        block_bytes / frame.width < LEAST_SPLIT_ITEMS ||
        block_bytes > smaller(nbytes, MOST_BLOCK_BYTES) ||
        HEADER_BYTES + divide_up(nbytes, block_bytes) * sizeof(uint32_t) > frame.length)
        return false;
    struct pooled_buffer work = {0};
    bool is_sound = buffer_pool_take(&work, block_bytes);
    frame.work = work.data;
    const unsigned char *place = header + HEADER_BYTES;
    for (size_t done = 0; is_sound && done < nbytes; done += block_bytes, place += 4) {
        size_t length = smaller(block_bytes, nbytes - done);
        is_sound = read_block(&frame, number_at(place, 4), (unsigned char *)to + done, length,
                              length == block_bytes);
    }
    buffer_pool_return(&work);
    return is_sound;
}

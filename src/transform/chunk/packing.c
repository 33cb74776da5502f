#include "transform/chunk/packing.h"

#include "base/arithmetic.h"
#include "transform/chunk/blosc_format.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

/* Matches cannot leave their block, so data that repeats gets blocks of at least this size. */
enum { REPEATING_BLOCK_BYTES = 1 << 20 };
/* A chunk repeats if about 5% of it does. */
enum { CHUNK_STRETCHES = 64, LEAST_CHUNK_REPEATS = 3, PLANE_STRETCHES = 8 };
enum { VECTOR_ITEMS = 64, TRIAL_BYTES = 8 << 10 };

/* What each way must save over the simpler one, which decodes faster. A few similar rows of real
 * weights, or a short vector of them, do not reach the gain that matches need. */
#define LEAST_GAIN_OF_HUFFMAN 0.03
#define LEAST_GAIN_OF_MATCHES 0.04
#define LEAST_BYTES_SAVED_BY_MATCHES 128

struct frame {
    unsigned char *start, *end;
    unsigned char *work; /* for one plane's zstd frame */
    size_t item_bytes;
    bool has_repeats;
};

static void put_number(unsigned char *to, size_t number) {
    memcpy(to, &(uint32_t){(uint32_t)number}, sizeof(uint32_t));
}

enum { KEY_BYTES = 32, TABLE_BITS = 13 };

static size_t hash_at(const unsigned char *data) {
    uint64_t words[KEY_BYTES / 8];
    memcpy(words, data, sizeof words);
    uint64_t mixed = words[0] + 3 * words[1] + 5 * words[2] + 7 * words[3];
    return mixed * 0x9e3779b97f4a7c15 >> (64 - TABLE_BITS);
}

/* Looks at evenly spread stretches, and counts those that also occur earlier, at any distance. One
 * position in every `step` bytes is noted, so a repeated stretch of that length meets one. */
static size_t count_repeats(const unsigned char *data, size_t nbytes, size_t item_bytes,
                            size_t stretches) {
    size_t least_step = 127 * item_bytes;
    size_t step = least_step * divide_up(nbytes, least_step << (TABLE_BITS - 1));
    size_t spacing = round_down(nbytes / stretches, item_bytes);
    if (spacing < step + KEY_BYTES)
        return stretches; /* so little is soon compressed both ways */
    uint32_t table[1 << TABLE_BITS] = {0};
    size_t count = 0, noted = 0;
    for (size_t start = spacing; start < stretches * spacing; start += spacing) {
        for (; noted < start; noted += step)
            table[hash_at(data + noted)] = (uint32_t)noted;
        bool is_found = false;
        for (size_t at = start; !is_found && at < start + step; at += item_bytes)
            is_found = memcmp(data + at, data + table[hash_at(data + at)], KEY_BYTES) == 0;
        count += is_found;
    }
    return count;
}

/* The fraction that Huffman codes would leave, judged by a sample. */
static double huffman_fraction(const unsigned char *data, size_t nbytes) {
    uint32_t counts[256] = {0}, total = 0;
    for (size_t at = 0, step = nbytes / 4096 | 1; at < nbytes; at += step, total++)
        counts[data[at]]++;
    double bits = 0;
    for (size_t value = 0; value < 256; value++)
        if (counts[value])
            bits += counts[value] * fmax(1, log2((double)total / counts[value]));
    return bits / 8 / total;
}

/* A trial on a sample finds short matches, and count_repeats finds distant ones. */
static bool may_match(const struct frame *frame, const unsigned char *data, size_t nbytes,
                      double to_beat) {
    if (nbytes <= TRIAL_BYTES || count_repeats(data, nbytes, 1, PLANE_STRETCHES))
        return true;
    const unsigned char *middle = data + (nbytes - TRIAL_BYTES) / 2;
    return (double)zstd_compress(frame->work, middle, TRIAL_BYTES, ZSTD_WITH_MATCHES) <
           to_beat * (double)TRIAL_BYTES;
}

/* Leaves the frame in `work`. Returns its length, `nbytes` if the bytes are better left raw, or 0
 * for want of memory. */
static size_t compress_stream(const struct frame *frame, const unsigned char *data, size_t nbytes) {
    double huffman = huffman_fraction(data, nbytes);
    double to_beat = huffman * (1 - LEAST_GAIN_OF_MATCHES);
    if (frame->has_repeats || may_match(frame, data, nbytes, to_beat)) {
        size_t length = zstd_compress(frame->work, data, nbytes, ZSTD_WITH_MATCHES);
        if (!length || (double)length + LEAST_BYTES_SAVED_BY_MATCHES < to_beat * (double)nbytes)
            return length;
    }
    if (huffman > 1 - LEAST_GAIN_OF_HUFFMAN)
        return nbytes;
    size_t length = zstd_compress(frame->work, data, nbytes, ZSTD_LITERALS_ONLY);
    return (double)length < (1 - LEAST_GAIN_OF_HUFFMAN) * (double)nbytes ? length : nbytes;
}

/* The stream's raw bytes are already in place, after the room for its length. */
static bool end_stream(struct frame *frame, size_t nbytes) {
    unsigned char *data = frame->end + sizeof(uint32_t);
    size_t length = compress_stream(frame, data, nbytes);
    if (length < nbytes)
        memcpy(data, frame->work, length);
    put_number(frame->end, length);
    frame->end = data + length;
    return length != 0;
}

/* Narrowing whole elements, a fixed number of them, lets the compiler use vectors. */
#define DEFINE_TAKE_LOW_BYTES(name, type)                                                          \
    static void name(unsigned char *restrict to, const unsigned char *restrict from) {             \
        for (size_t index = 0; index < VECTOR_ITEMS; index++) {                                    \
            type item;                                                                             \
            memcpy(&item, from + index * sizeof item, sizeof item);                                \
            to[index] = (unsigned char)item;                                                       \
        }                                                                                          \
    }
DEFINE_TAKE_LOW_BYTES(take_low_of_2, uint16_t)
DEFINE_TAKE_LOW_BYTES(take_low_of_4, uint32_t)
DEFINE_TAKE_LOW_BYTES(take_low_of_8, uint64_t)

/* The last element is left to the plain loop, because `from` may point into the middle of the
 * first. */
void packing_take_plane(unsigned char *to, const unsigned char *from, size_t count, size_t width) {
    if (width == 1) {
        memcpy(to, from, count);
        return;
    }
    size_t index = 0;
    for (; (width == 2 || width == 4 || width == 8) && index + VECTOR_ITEMS < count;
         index += VECTOR_ITEMS) {
        if (width == 2)
            take_low_of_2(to + index, from + 2 * index);
        else if (width == 4)
            take_low_of_4(to + index, from + 4 * index);
        else
            take_low_of_8(to + index, from + 8 * index);
    }
    for (; index < count; index++)
        to[index] = from[index * width];
}

static bool add_block(struct frame *frame, const unsigned char *from, size_t nbytes,
                      bool is_split) {
    size_t width = frame->item_bytes, count = nbytes / width;
    for (size_t byte = 0; byte < width; byte++) {
        unsigned char *plane = frame->end + sizeof(uint32_t) + (is_split ? 0 : byte * count);
        packing_take_plane(plane, from + byte, count, width);
        if (is_split && !end_stream(frame, count))
            return false;
    }
    return is_split || end_stream(frame, nbytes);
}

/* Readers never split a short last block into planes, so the blocks are made equal, and leave only
 * a few elements for it. */
static size_t items_in_block(const struct frame *frame, size_t count) {
    size_t most = larger(PACKING_PLANE_BYTES,
                         frame->has_repeats ? REPEATING_BLOCK_BYTES / frame->item_bytes : 0);
    return count <= most ? count : round_down(count / divide_up(count, most), VECTOR_ITEMS);
}

/* Were no stream to shrink. Each has its length, and each block its offset. */
static size_t longest_frame(size_t nbytes) {
    return nbytes + nbytes / 1024 + 256;
}

size_t packing_room(size_t nbytes) {
    return longest_frame(nbytes) + zstd_room(smaller(nbytes, REPEATING_BLOCK_BYTES));
}

size_t packing_compress(void *to, const void *from, size_t nbytes, size_t item_bytes) {
    size_t repeats = count_repeats(from, nbytes, item_bytes, CHUNK_STRETCHES);
    struct frame frame = {.start = to,
                          .work = (unsigned char *)to + longest_frame(nbytes),
                          .item_bytes = item_bytes,
                          .has_repeats = repeats >= LEAST_CHUNK_REPEATS};
    size_t block_items = items_in_block(&frame, nbytes / item_bytes);
    size_t block_bytes = block_items * item_bytes, block_count = divide_up(nbytes, block_bytes);
    /* Versions of c-blosc differ on smaller blocks, unless the flag says that they are whole. */
    bool is_split = block_items >= LEAST_SPLIT_ITEMS;
    unsigned flags = FLAG_ZSTD | FLAG_BYTE_SHUFFLE | (is_split ? 0 : FLAG_UNSPLIT);
    frame.end = frame.start + HEADER_BYTES + block_count * sizeof(uint32_t);
    for (size_t block = 0; block < block_count; block++) {
        size_t offset = block * block_bytes, length = smaller(block_bytes, nbytes - offset);
        put_number(frame.start + HEADER_BYTES + block * sizeof(uint32_t),
                   (size_t)(frame.end - frame.start));
        if (!add_block(&frame, (const unsigned char *)from + offset, length,
                       is_split && length == block_bytes))
            return 0;
    }
    size_t length = (size_t)(frame.end - frame.start);
    if (length >= HEADER_BYTES + nbytes) {
        memcpy(frame.start + HEADER_BYTES, from, nbytes);
        length = HEADER_BYTES + nbytes;
        flags |= FLAG_COPIED;
    }
    const unsigned char head[] = {FORMAT_VERSION, ZSTD_FORMAT_VERSION, (unsigned char)flags,
                                  (unsigned char)item_bytes};
    memcpy(frame.start, head, sizeof head);
    put_number(frame.start + 4, nbytes);
    put_number(frame.start + 8, block_bytes);
    put_number(frame.start + 12, length);
    return length;
}

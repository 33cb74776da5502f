/* A thread walks the headers of a stream (RFC 8878) twice: to count its blocks, and to list them.
 * Where releases of libzstd differ, the strictest counts. */
#include "transform/gpu/kernels/decoding.h"

#define FRAME_MAGIC 0xfd2fb528u
#define SKIPPABLE_MAGIC 0x184d2a50u

enum {
    MOST_BLOCK_BYTES = 128 << 10,
    RAW_PART_BYTES = 64 << 10,
    /* A stream of very many small blocks would keep one thread busy for too long. */
    FREE_BLOCKS = 1024,
    LEAST_MEAN_BLOCK_BYTES = 256,
};

enum block_type { RAW_BLOCK, RLE_BLOCK, COMPRESSED_BLOCK };
enum literals_type { RAW_SECTION, RLE_SECTION, HUFFMAN_SECTION, TREELESS_SECTION };

struct header_walk {
    const unsigned char *stored;
    uint32_t at, end;
    uint32_t decoded_bytes;
    uint32_t least_decoded; /* so far. It is exact until there are sequences */
    uint32_t block_count, heap_bytes;
    bool has_huffman, has_sequences, has_checksum;
    /* Each block starts as a copy of the one before, whose tree and tables it may use. */
    struct coded_block block;
    /* Only in the second walk. */
    struct coded_block *list;
    unsigned char *output, *heap;
};

DEVICE bool read_plain_literals(struct header_walk *walk, uint32_t type, uint32_t format) {
    struct coded_block *block = &walk->block;
    uint32_t header_bytes = format == 1 ? 2 : format == 3 ? 3 : 1;
    uint32_t header = little_endian(walk->stored + walk->at, header_bytes);
    block->literals_kind = type == RAW_SECTION ? RAW_LITERALS : RLE_LITERALS;
    block->literal_count = header >> (header_bytes == 1 ? 3 : 4);
    block->literals_at = walk->at + header_bytes;
    block->literals_end = block->literals_at + (type == RAW_SECTION ? block->literal_count : 1);
    return block->literals_end < block->end;
}

DEVICE bool read_huffman_literals(struct header_walk *walk, uint32_t type, uint32_t format) {
    struct coded_block *block = &walk->block;
    if (block->end - walk->at < 5)
        return false;
    const unsigned char *header = walk->stored + walk->at;
    uint32_t header_bytes = format < 2 ? 3 : format + 2, size_bits = 4 * header_bytes - 2;
    uint64_t sizes = (little_endian(header, 4) | (uint64_t)header[4] << 32) >> 4;
    block->literals_kind = format ? FOUR_HUFFMAN : ONE_HUFFMAN;
    block->literal_count = low_bits((uint32_t)sizes, size_bits);
    block->literals_at = walk->at + header_bytes;
    block->literals_end = block->literals_at + low_bits((uint32_t)(sizes >> size_bits), size_bits);
    if (block->literals_end >= block->end)
        return false;
    if (type == HUFFMAN_SECTION) {
        uint32_t first = header[header_bytes];
        block->tree_at = block->literals_at;
        block->literals_at += 1 + (first < 128 ? first : (first - 126) / 2);
    }
    walk->has_huffman = true;
    return block->tree_at && block->literals_at < block->literals_end;
}

DEVICE bool read_sequences_header(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    const unsigned char *header = walk->stored + block->literals_end;
    uint32_t first = *header, left = block->end - block->literals_end;
    if (!first)
        return left == 1;
    uint32_t count_bytes = first < 128 ? 1 : first < 255 ? 2 : 3;
    if (left < count_bytes + 4) /* as libzstd 1.4.0 demands */
        return false;
    block->sequence_count = count_bytes == 1   ? first
                            : count_bytes == 2 ? (first - 128) << 8 | header[1]
                                               : little_endian(header + 1, 2) + 0x7f00;
    block->modes_at = block->literals_end + count_bytes;
    uint32_t modes = header[count_bytes];
    bool has_tables = true;
    UNROLLED
    for (uint32_t field = 0; field < SEQUENCE_FIELDS; field++) {
        if (mode_of_table(modes, field) != REPEATED_TABLE)
            block->tables_at[field] = block->modes_at;
        has_tables &= block->tables_at[field] != 0;
    }
    walk->has_sequences = true;
    return block->sequence_count && has_tables && modes % 4 == 0;
}

DEVICE bool read_block_header(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    if (walk->end - walk->at < 3)
        return false;
    uint32_t header = little_endian(walk->stored + walk->at, 3);
    uint32_t type = header >> 1 & 3, size = header >> 3;
    walk->at += 3;
    block->flags |= header & 1 ? ENDS_FRAME : 0;
    block->end = walk->at + (type == RLE_BLOCK ? 1 : size);
    block->sequence_count = 0;
    if (type > COMPRESSED_BLOCK || size > block->most_bytes || block->end > walk->end)
        return false;
    if (type != COMPRESSED_BLOCK) {
        block->literals_kind = type == RAW_BLOCK ? RAW_LITERALS : RLE_LITERALS;
        block->literal_count = size;
        block->literals_at = walk->at;
        return true;
    }
    if (size < 3 || size == MOST_BLOCK_BYTES) /* as libzstd before 1.5.4 demands */
        return false;
    uint32_t section = walk->stored[walk->at] & 3, format = walk->stored[walk->at] >> 2 & 3;
    return (section < HUFFMAN_SECTION ? read_plain_literals(walk, section, format)
                                      : read_huffman_literals(walk, section, format)) &&
           read_sequences_header(walk);
}

DEVICE unsigned char *reserve_for_block(struct header_walk *walk, uint32_t nbytes) {
    unsigned char *place = walk->heap ? walk->heap + walk->heap_bytes : 0;
    walk->heap_bytes += (nbytes + GPU_GRAIN - 1) / GPU_GRAIN * GPU_GRAIN;
    return place;
}

/* Chooses where its literals and sequences go. */
DEVICE bool add_block(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    uint32_t least = block->literal_count + 3 * block->sequence_count;
    if (least > block->most_bytes || least > walk->decoded_bytes - walk->least_decoded ||
        walk->block_count >= FREE_BLOCKS + walk->decoded_bytes / LEAST_MEAN_BLOCK_BYTES)
        return false;
    if (!walk->has_sequences) {
        block->flags |= IS_PLACED;
        block->literals = walk->output + walk->least_decoded;
    } else if (block->literals_kind == RAW_LITERALS) {
        block->literals_kind = NOTHING_TO_DECODE;
        block->literals = (unsigned char *)walk->stored + block->literals_at;
    } else {
        block->literals = reserve_for_block(walk, block->literal_count);
    }
    block->sequences = (uint64_t *)reserve_for_block(walk, 8 * block->sequence_count);
    block->decoded_bytes = block->literal_count;
    if (walk->list)
        walk->list[walk->block_count] = *block;
    walk->block_count++;
    walk->least_decoded += least;
    block->flags &= STATES_SIZE | STATES_CHECKSUM;
    return true;
}

DEVICE bool read_frame_header(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    const unsigned char *field = walk->stored + walk->at + 4;
    uint32_t descriptor = *field++, size_code = descriptor >> 6;
    bool is_one_segment = descriptor & 32;
    uint32_t dictionary_bytes = 1u << (descriptor & 3) >> 1;
    uint32_t size_bytes = size_code ? 1u << size_code : is_one_segment;
    walk->at += (is_one_segment ? 5 : 6) + dictionary_bytes + size_bytes;
    if (walk->at > walk->end || descriptor & 8)
        return false;
    uint32_t window = is_one_segment ? 0 : *field++, window_log = 10 + (window >> 3);
    if (window_log > 31 || little_endian(field, dictionary_bytes))
        return false;
    field += dictionary_bytes;
    block->frame_bytes = little_endian(field, size_bytes) + (size_bytes == 2 ? 256 : 0);
    uint32_t window_bytes = (8 + window % 8) << (window_log - 3);
    block->most_bytes =
        lesser_of(is_one_segment ? block->frame_bytes : window_bytes, MOST_BLOCK_BYTES);
    block->flags = STARTS_FRAME;
    block->flags |= size_bytes ? STATES_SIZE : 0;
    block->flags |= descriptor & 4 ? STATES_CHECKSUM : 0;
    block->tree_at = block->tables_at[0] = block->tables_at[1] = block->tables_at[2] = 0;
    return size_bytes < 8 || !little_endian(field + 4, 4);
}

DEVICE bool walk_frame(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    uint32_t start = walk->least_decoded;
    if (!read_frame_header(walk))
        return false;
    for (bool is_last = false; !is_last;) {
        if (!read_block_header(walk))
            return false;
        walk->at = block->end;
        is_last = block->flags & ENDS_FRAME;
        if (is_last && block->flags & STATES_CHECKSUM) {
            if (walk->end - walk->at < 4)
                return false;
            block->checksum = little_endian(walk->stored + walk->at, 4);
            walk->has_checksum = true;
            walk->at += 4;
        }
        if (!add_block(walk))
            return false;
    }
    return walk->has_sequences || !(block->flags & STATES_SIZE) ||
           walk->least_decoded - start == block->frame_bytes;
}

DEVICE bool walk_frames(struct header_walk *walk) {
    for (uint32_t skips = 0; walk->at < walk->end;) {
        if (walk->end - walk->at < 8)
            return false;
        uint32_t magic = little_endian(walk->stored + walk->at, 4);
        if (magic == FRAME_MAGIC) {
            if (!walk_frame(walk))
                return false;
            continue;
        }
        uint32_t length = little_endian(walk->stored + walk->at + 4, 4);
        if (magic >> 4 != SKIPPABLE_MAGIC >> 4 || length > walk->end - walk->at - 8 ||
            ++skips > FREE_BLOCKS + walk->block_count)
            return false;
        walk->at += 8 + length;
    }
    return walk->has_sequences || walk->least_decoded == walk->decoded_bytes;
}

/* In parts, so that several thread blocks copy it. */
DEVICE bool walk_raw(struct header_walk *walk) {
    struct coded_block *block = &walk->block;
    block->most_bytes = RAW_PART_BYTES;
    block->literals_kind = RAW_LITERALS;
    for (; block->literals_at < walk->end; block->literals_at += RAW_PART_BYTES) {
        block->literal_count = lesser_of(walk->end - block->literals_at, RAW_PART_BYTES);
        if (!add_block(walk))
            return false;
    }
    return true;
}

/* `walk` starts as zeros, but for its list and heap. */
DEVICE bool walk_stream(const struct gpu_work *work, const struct coded_stream *stream,
                        struct header_walk *walk) {
    walk->stored = walk->block.stored = IN_GLOBAL(const unsigned char, stream->stored);
    walk->block.chunk = stream->chunk;
    walk->end = stream->stored_bytes;
    walk->decoded_bytes = stream->end - stream->start;
    walk->output = work->chunks[stream->chunk].decoded + stream->start;
    return stream->kind == RAW_STREAM ? walk_raw(walk) : walk_frames(walk);
}

DEVICE void count_stream(const struct gpu_work *work, struct coded_stream *stream) {
    struct header_walk walk = {0};
    if (!walk_stream(work, stream, &walk)) {
        refuse_chunk(work, stream->chunk);
        stream->kind = NO_STREAM;
        return;
    }
    stream->block_count = walk.block_count;
    stream->heap_bytes = walk.heap_bytes;
    stream->blocks = (struct coded_block *)take_heap(work, stream->chunk,
                                                     walk.block_count * sizeof *stream->blocks);
    if (stream->blocks)
        atomic_add(counter_of(work, LISTED_BLOCKS), walk.block_count);
}

DEVICE void list_blocks_of(const struct gpu_work *work, struct coded_stream *stream) {
    struct header_walk walk = {0};
    walk.list = stream->blocks;
    if (stream->heap_bytes)
        walk.heap = (unsigned char *)take_heap(work, stream->chunk, stream->heap_bytes);
    if (!walk.list)
        return;
    if (stream->heap_bytes && !walk.heap) {
        for (uint32_t index = 0; index < stream->block_count; index++)
            walk.list[index] = walk.block; /* which is empty */
        return;
    }
    walk_stream(work, stream, &walk);
    if (walk.has_huffman)
        atomic_max(counter_of(work, HAS_HUFFMAN), 1);
    if (walk.has_sequences)
        atomic_max(counter_of(work, HAS_SEQUENCES), 1);
    if (walk.has_sequences || walk.has_checksum) {
        atomic_max(counter_of(work, HAS_ZSTD_TO_EXECUTE), 1);
        stream->kind = ZSTD_STREAM_TO_EXECUTE;
    }
}

DEVICE void walk_streams(const struct gpu_work *work, bool should_list) {
    uint32_t count = *counter_of(work, LISTED_STREAMS);
    EACH_THREAD(thread) {
        /* A warp's threads take turns where their streams differ, so few streams get few of them.
         */
        for (uint32_t index = thread * BLOCK_COUNT + BLOCK_INDEX; index < count;
             index += BLOCK_COUNT * LISTING_THREADS) {
            struct coded_stream *stream = listed_streams(work) + index;
            if (stream->kind != RAW_STREAM && stream->kind != ZSTD_STREAM)
                continue;
            if (should_list)
                list_blocks_of(work, stream);
            else
                count_stream(work, stream);
        }
    }
}

KERNEL(LISTING_THREADS) count_blocks(struct gpu_work work) {
    walk_streams(&work, false);
}

KERNEL(LISTING_THREADS) list_blocks(struct gpu_work work) {
    walk_streams(&work, true);
}

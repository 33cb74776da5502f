/* Cuts chunks into streams. A blosc chunk has one for each block, or for each byte of an element
 * if the block is split. The other codecs have one. */
#include "transform/gpu/kernels/decoding.h"

#include <stddef.h>

enum {
    CONTAINER_HEADER_BYTES = 16,
    CONTAINER_VERSION = 2,
    CONTAINER_CODEC_VERSION = 1,
    CONTAINER_LZ4 = 1,
    CONTAINER_ZSTD = 4,
    CONTAINER_MOST_SPLITS = 16,
    CONTAINER_LEAST_SPLIT_BYTES = 128,
    CONTAINER_LEAST_BLOCK_BYTES = 64, /* ours: c-blosc makes none so small, but of a tiny chunk */
};

enum container_flag {
    CONTAINER_BYTE_SHUFFLED = 1,
    CONTAINER_COPIED = 2,
    CONTAINER_BIT_SHUFFLED = 4,
    CONTAINER_RESERVED = 8,
    CONTAINER_UNSPLIT = 16,
};

struct chunk_parts {
    struct coded_stream *streams; /* NULL if the chunk is not to be decoded */
    uint32_t kind;
    uint32_t start, end;          /* of the stored bytes that count */
    uint32_t block_bytes, splits; /* 0 if those bytes are one stream */
};

DEVICE bool read_blosc_header(struct gpu_chunk *chunk, struct chunk_parts *parts) {
    const unsigned char *header = chunk->stored;
    if (chunk->stored_bytes < CONTAINER_HEADER_BYTES)
        return false;
    uint32_t flags = header[2], width = header[3], nbytes = little_endian(header + 4, 4);
    uint32_t block_bytes = little_endian(header + 8, 4), end = little_endian(header + 12, 4);
    if (header[0] != CONTAINER_VERSION || flags & CONTAINER_RESERVED || !width ||
        nbytes != chunk->decoded_bytes || !block_bytes || block_bytes > nbytes ||
        end < CONTAINER_HEADER_BYTES || end > chunk->stored_bytes)
        return false;
    parts->start = CONTAINER_HEADER_BYTES;
    parts->end = end;
    chunk->shuffle.kind = GPU_UNSHUFFLED;
    chunk->shuffle.width = width;
    chunk->shuffle.block_bytes = block_bytes;
    if (flags & CONTAINER_COPIED) {
        parts->kind = RAW_STREAM;
        return end - CONTAINER_HEADER_BYTES == nbytes;
    }
    if (flags & CONTAINER_BYTE_SHUFFLED && width > 1)
        chunk->shuffle.kind = GPU_BYTE_SHUFFLE;
    else if (flags & CONTAINER_BIT_SHUFFLED && block_bytes >= width)
        chunk->shuffle.kind = GPU_BIT_SHUFFLE;
    bool is_split = !(flags & CONTAINER_UNSPLIT) && width <= CONTAINER_MOST_SPLITS &&
                    block_bytes / width >= CONTAINER_LEAST_SPLIT_BYTES;
    uint32_t codec = flags >> 5, block_count = (nbytes - 1) / block_bytes + 1;
    parts->kind = codec == CONTAINER_LZ4 ? LZ4_STREAM : ZSTD_STREAM;
    parts->block_bytes = block_bytes;
    parts->splits = is_split ? width : 1;
    return (codec == CONTAINER_LZ4 || codec == CONTAINER_ZSTD) &&
           header[1] == CONTAINER_CODEC_VERSION && block_bytes % parts->splits == 0 &&
           block_count <= (end - CONTAINER_HEADER_BYTES) / 4 &&
           (block_bytes >= CONTAINER_LEAST_BLOCK_BYTES || block_count <= 2);
}

DEVICE bool read_chunk_header(struct gpu_chunk *chunk, struct chunk_parts *parts) {
    parts->kind = chunk->codec == GPU_LZ4 ? LZ4_STREAM : ZSTD_STREAM;
    parts->start = chunk->codec == GPU_LZ4 ? 4 : 0;
    parts->end = chunk->stored_bytes;
    parts->block_bytes = parts->splits = 0;
    /* Stored bytes may be a little more than the decoded ones. */
    if (chunk->decoded_bytes > GPU_MOST_CHUNK_BYTES || parts->end > 2 * GPU_MOST_CHUNK_BYTES)
        return false;
    if (chunk->codec == GPU_LZ4)
        return parts->end > 4 && little_endian(chunk->stored, 4) == chunk->decoded_bytes;
    return chunk->codec == GPU_ZSTD || read_blosc_header(chunk, parts);
}

DEVICE void list_stream(const struct gpu_work *work, struct coded_stream *stream, uint32_t chunk,
                        uint32_t kind, uint32_t at, uint32_t stored_bytes, uint32_t start,
                        uint32_t decoded_bytes) {
    stream->stored = work->chunks[chunk].stored + at;
    stream->kind = kind;
    stream->chunk = chunk;
    stream->stored_bytes = stored_bytes;
    stream->start = start;
    stream->end = start + decoded_bytes;
    if (kind == LZ4_STREAM)
        atomic_max(counter_of(work, HAS_LZ4), 1);
}

DEVICE void open_chunk(const struct gpu_work *work, uint32_t index, struct chunk_parts *parts) {
    struct gpu_chunk *chunk = &work->chunks[index];
    parts->streams = 0;
    if (chunk->codec == GPU_RAW || chunk->verdict)
        return;
    if (!read_chunk_header(chunk, parts)) {
        refuse_chunk(work, index);
        return;
    }
    uint32_t nbytes = chunk->decoded_bytes, count = 1;
    if (parts->splits)
        count = nbytes / parts->block_bytes * parts->splits + (nbytes % parts->block_bytes != 0);
    parts->streams = (struct coded_stream *)take_heap(work, index, count * sizeof *parts->streams);
    if (!parts->streams)
        return;
    atomic_add(counter_of(work, LISTED_STREAMS), count);
    if (!parts->splits)
        list_stream(work, parts->streams, index, parts->kind, parts->start,
                    parts->end - parts->start, 0, nbytes);
}

/* Streams may share stored bytes. One that is longer than what it decodes to is refused, which
 * bounds the work. c-blosc stores such a stream raw. */
DEVICE void list_blosc_block(const struct gpu_work *work, uint32_t index,
                             const struct chunk_parts *parts, uint32_t block) {
    const struct gpu_chunk *chunk = &work->chunks[index];
    uint32_t start = block * parts->block_bytes, left = chunk->decoded_bytes - start;
    uint32_t splits = left < parts->block_bytes ? 1 : parts->splits;
    uint32_t nbytes = lesser_of(left, parts->block_bytes) / splits;
    uint32_t at = little_endian(chunk->stored + CONTAINER_HEADER_BYTES + (size_t)4 * block, 4);
    struct coded_stream *stream = parts->streams + (size_t)block * parts->splits;
    for (uint32_t split = 0; split < splits; split++, stream++, start += nbytes) {
        uint32_t length = at <= parts->end - 4 ? little_endian(chunk->stored + at, 4) : 0;
        if (!length || length > nbytes || length > parts->end - 4 - at) {
            stream->kind = NO_STREAM;
            refuse_chunk(work, index);
            continue;
        }
        uint32_t kind = length == nbytes ? (uint32_t)RAW_STREAM : parts->kind;
        list_stream(work, stream, index, kind, at + 4, length, start, nbytes);
        at += 4 + length;
    }
}

KERNEL(LISTING_THREADS) list_streams(struct gpu_work work) {
    SHARED struct chunk_parts parts;
    for (uint32_t index = BLOCK_INDEX; index < work.chunk_count; index += BLOCK_COUNT) {
        EACH_THREAD(thread) {
            if (!thread)
                open_chunk(&work, index, &parts);
        }
        BARRIER();
        EACH_THREAD(thread) {
            if (!parts.streams || !parts.splits)
                continue;
            uint32_t count = (work.chunks[index].decoded_bytes - 1) / parts.block_bytes + 1;
            for (uint32_t block = thread; block < count; block += LISTING_THREADS)
                list_blosc_block(&work, index, &parts, block);
        }
        BARRIER();
    }
}

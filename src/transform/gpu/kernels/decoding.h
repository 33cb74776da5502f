/* What the decoders' kernels pass to each other. They run in this order:
 *
 *   list_streams     cuts the chunks into streams, which are independent
 *   count_blocks     checks the headers of zstd's frames and blocks
 *   list_blocks      describes each block so that it can be decoded apart from the others
 *   copy_blocks      for raw and repeated bytes
 *   decode_entropy   for Huffman-coded literals, and sequences
 *   execute_zstd     copies each stream's literals and matches, in order
 *   decode_lz4       parses and executes the LZ4 streams
 *
 * Each of the first three takes one kind of thing from the heap. So the heap holds an array of
 * streams, then one of blocks, and then literals and sequences. */
#pragma once

#include "transform/gpu/decode_shapes.h"
#include "transform/gpu/kernels/bits.h"

enum decoding_counter {
    LISTED_STREAMS,
    LISTED_BLOCKS,
    HAS_HUFFMAN,
    HAS_SEQUENCES,
    HAS_ZSTD_TO_EXECUTE,
    HAS_LZ4,
    NEXT_ENTROPY_JOB,
    NEXT_ZSTD_STREAM,
    NEXT_LZ4_STREAM,
};

enum stream_kind { NO_STREAM, RAW_STREAM, LZ4_STREAM, ZSTD_STREAM, ZSTD_STREAM_TO_EXECUTE };

struct __attribute__((aligned(GPU_GRAIN))) coded_stream {
    const unsigned char *stored;
    struct coded_block *blocks;
    uint32_t kind, chunk, stored_bytes;
    uint32_t start, end; /* among the chunk's decoded bytes */
    uint32_t block_count;
    uint32_t heap_bytes; /* of its literals and sequences */
};

enum literals_kind { NOTHING_TO_DECODE, RAW_LITERALS, RLE_LITERALS, ONE_HUFFMAN, FOUR_HUFFMAN };

enum block_flag {
    STARTS_FRAME = 1,
    ENDS_FRAME = 2,
    STATES_SIZE = 4,
    STATES_CHECKSUM = 8,
    IS_PLACED = 16, /* its literals are all of it, and go straight to the output */
};

enum sequence_field { LITERAL_LENGTHS, OFFSETS, MATCH_LENGTHS, SEQUENCE_FIELDS };
enum table_mode { PREDEFINED_TABLE, RLE_TABLE, DESCRIBED_TABLE, REPEATED_TABLE };

DEVICE uint32_t mode_of_table(uint32_t modes, uint32_t field) {
    return modes >> (6 - 2 * field) & 3;
}

/* A zstd block, or a part of a raw stream. Positions count from `stored`. */
struct __attribute__((aligned(GPU_GRAIN))) coded_block {
    const unsigned char *stored;
    unsigned char *literals; /* once decoded */
    uint64_t *sequences;
    uint32_t chunk, flags;
    uint32_t literals_kind, literal_count, literals_at, literals_end;
    uint32_t tree_at; /* perhaps in an earlier block */
    uint32_t sequence_count, modes_at, end;
    uint32_t tables_at[SEQUENCE_FIELDS]; /* the modes of the block that defines each table */
    uint32_t most_bytes;
    uint32_t frame_bytes, checksum;
    /* Decoding its sequences sets these. */
    uint32_t decoded_bytes, recent_offsets[3];
};

/* A decoded sequence has 64 bits: where in the block its literals end, where its match ends, and
 * its offset. An offset that repeats one from before the block is not known yet. It is written as
 * inherited_offset(), less the 1s that were taken from it. */
enum { SEQUENCE_END_BITS = 18, INHERITED_SHIFT = 20 };

DEVICE uint64_t pack_sequence(uint32_t literals_end, uint32_t end, uint32_t offset) {
    return literals_end | (uint64_t)end << SEQUENCE_END_BITS |
           (uint64_t)offset << 2 * SEQUENCE_END_BITS;
}

DEVICE uint32_t inherited_offset(uint32_t slot) {
    return GPU_MOST_CHUNK_BYTES + ((slot + 1) << INHERITED_SHIFT) - 1;
}

DEVICE uint32_t *counter_of(const struct gpu_work *work, enum decoding_counter counter) {
    return &work->progress->counters[counter];
}

DEVICE struct coded_stream *listed_streams(const struct gpu_work *work) {
    return (struct coded_stream *)work->heap;
}

DEVICE struct coded_block *listed_blocks(const struct gpu_work *work) {
    return (struct coded_block *)(listed_streams(work) + *counter_of(work, LISTED_STREAMS));
}

DEVICE void refuse_chunk(const struct gpu_work *work, uint32_t chunk) {
    atomic_max(&work->chunks[chunk].verdict, GPU_REFUSED);
}

/* Takes a multiple of GPU_GRAIN. Once one call has failed, so do all later ones. */
DEVICE void *take_heap(const struct gpu_work *work, uint32_t chunk, uint64_t nbytes) {
    uint64_t start = atomic_add_64(&work->progress->heap_demand, nbytes);
    if (start + nbytes <= work->heap_bytes)
        return work->heap + start;
    atomic_max(&work->chunks[chunk].verdict, GPU_NO_ROOM);
    return 0;
}

/* The next stream of that kind that no thread block has taken, or NULL. Only one thread reads the
 * verdict, because another thread block may be changing it. `taken` is shared. */
DEVICE const struct coded_stream *take_stream(const struct gpu_work *work, enum stream_kind kind,
                                              enum decoding_counter next, uint32_t *taken) {
    const struct coded_stream *streams = listed_streams(work);
    uint32_t count = *counter_of(work, LISTED_STREAMS);
    BARRIER();
    EACH_THREAD(thread) {
        if (thread)
            continue;
        uint32_t index;
        do
            index = atomic_add(counter_of(work, next), 1);
        while (index < count &&
               (streams[index].kind != kind || work->chunks[streams[index].chunk].verdict));
        *taken = index;
    }
    BARRIER();
    return *taken < count ? streams + *taken : 0;
}

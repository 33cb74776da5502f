/* A thread block goes through a stream's blocks in order. Only now are their positions known, and
 * the offsets that they inherit. */
#include "transform/gpu/kernels/decoding.h"
#include "transform/gpu/kernels/tiles.h"
#include "transform/gpu/kernels/xxh64.h"

/* As many as fit. They fill a tile if their mean length is 4.6 bytes. */
enum { BATCH_SEQUENCES = 1792 };

struct execution_memory {
    union {
        struct {
            struct tile_sequence sequences[BATCH_SEQUENCES];
            struct tile_cells cells;
        } tile;
        struct xxh_memory checksum;
    };
    struct tile_index index;
    uint32_t taken;
    bool has_bad_offset;
};

struct frame_state {
    uint32_t start, recent_offsets[3];
};

/* Gives 0, or more than any position, if too many 1s were taken. */
DEVICE uint32_t resolve_offset(const struct frame_state *frame, uint32_t offset) {
    uint32_t slot = (offset - GPU_MOST_CHUNK_BYTES) >> INHERITED_SHIFT;
    uint32_t inherited = slot == 0   ? frame->recent_offsets[0]
                         : slot == 1 ? frame->recent_offsets[1]
                                     : frame->recent_offsets[2];
    return slot < 3 ? inherited - (inherited_offset(slot) - offset) : offset;
}

/* The literals after the block's last sequence count as one more, which has no match. */
DEVICE void load_batch(const struct coded_block *block, const struct frame_state *frame,
                       uint32_t block_start, uint32_t first, struct execution_memory *memory,
                       uint32_t thread) {
    enum { SHARE = (BATCH_SEQUENCES + TILE_THREADS - 1) / TILE_THREADS };
    const uint64_t *packed = IN_GLOBAL(const uint64_t, block->sequences);
    uint32_t count = block->sequence_count;
    uint64_t rest = pack_sequence(block->literal_count, block->decoded_bytes, 0);
    uint64_t before[SHARE], own[SHARE];
    UNROLLED
    for (uint32_t each = 0; each < SHARE; each++) {
        uint32_t number = first + each * TILE_THREADS + thread;
        before[each] = number - 1 < count ? packed[number - 1] : 0;
        own[each] = number < count ? packed[number] : rest;
    }
    if (thread < BATCH_SEQUENCES / 4 && first + BATCH_SEQUENCES + 4 * thread < count)
        prefetch_global(&packed[first + BATCH_SEQUENCES + 4 * thread]);
    UNROLLED
    for (uint32_t each = 0; each < SHARE; each++) {
        uint32_t index = each * TILE_THREADS + thread;
        uint32_t literals_end = low_bits((uint32_t)own[each], SEQUENCE_END_BITS);
        uint32_t start = low_bits((uint32_t)(before[each] >> SEQUENCE_END_BITS), SEQUENCE_END_BITS);
        uint32_t end = low_bits((uint32_t)(own[each] >> SEQUENCE_END_BITS), SEQUENCE_END_BITS);
        uint32_t match_start = block_start + start + literals_end -
                               low_bits((uint32_t)before[each], SEQUENCE_END_BITS);
        uint32_t offset = resolve_offset(frame, (uint32_t)(own[each] >> 2 * SEQUENCE_END_BITS));
        if (first + index < count && offset - 1 >= match_start - frame->start)
            memory->has_bad_offset = true;
        if (index < BATCH_SEQUENCES)
            put_sequence(&memory->tile.sequences[index], match_start, block_start + end,
                         literals_end, offset);
    }
}

DEVICE bool execute_sequences(const struct coded_block *block, struct frame_state *frame,
                              unsigned char *output, uint32_t start,
                              struct execution_memory *memory) {
    struct tile_batch batch = {memory->tile.sequences,
                               &memory->index,
                               memory->tile.cells.cells,
                               block->literals,
                               output,
                               0,
                               0,
                               start};
    /* The end of a batch, if it would not fill a tile, is loaded again with the next. */
    for (uint32_t first = 0; batch.position - start < block->decoded_bytes;
         first += batch.current) {
        EACH_THREAD(thread) {
            load_batch(block, frame, start, first, memory, thread);
        }
        BARRIER();
        if (memory->has_bad_offset)
            return false;
        uint32_t left = block->sequence_count + 1 - first;
        batch.count = lesser_of(left, BATCH_SEQUENCES);
        batch.current = 0;
        execute_batch(&batch, left > BATCH_SEQUENCES ? TILE_BYTES : 0);
    }
    struct frame_state before = *frame;
    UNROLLED
    for (uint32_t slot = 0; slot < 3; slot++)
        frame->recent_offsets[slot] = resolve_offset(&before, block->recent_offsets[slot]);
    return true;
}

DEVICE void verify_checksum(const struct gpu_work *work, const struct coded_block *block,
                            const unsigned char *bytes, uint32_t length,
                            struct xxh_memory *memory) {
    xxh_sum(bytes, length, memory);
    EACH_THREAD(thread) {
        if (!thread && xxh_finish(memory->sums, bytes, length) != block->checksum)
            refuse_chunk(work, block->chunk);
    }
    BARRIER();
}

DEVICE bool execute_stream(const struct gpu_work *work, const struct coded_stream *stream,
                           struct execution_memory *memory) {
    unsigned char *output = work->chunks[stream->chunk].decoded;
    uint32_t position = stream->start;
    struct frame_state frame = {0, {0}};
    for (uint32_t index = 0; index < stream->block_count; index++) {
        const struct coded_block *block =
            IN_GLOBAL(const struct coded_block, stream->blocks + index);
        uint32_t flags = block->flags, length = block->decoded_bytes;
        if (flags & STARTS_FRAME) {
            struct frame_state fresh = {position, {1, 4, 8}};
            frame = fresh;
        }
        if (length > stream->end - position)
            return false;
        if (block->sequence_count) {
            if (!execute_sequences(block, &frame, output, position, memory))
                return false;
        } else if (!(flags & IS_PLACED)) {
            EACH_THREAD(thread) {
                copy_together(output + position, block->literals, length, thread, TILE_THREADS);
            }
            BARRIER();
        }
        position += length;
        if (flags & ENDS_FRAME && flags & STATES_SIZE &&
            position - frame.start != block->frame_bytes)
            return false;
        if (flags & ENDS_FRAME && flags & STATES_CHECKSUM)
            verify_checksum(work, block, output + frame.start, position - frame.start,
                            &memory->checksum);
    }
    return position == stream->end;
}

KERNEL(TILE_THREADS, TILE_BLOCKS) execute_zstd(struct gpu_work work) {
    SHARED struct execution_memory memory;
    if (!*counter_of(&work, HAS_ZSTD_TO_EXECUTE))
        return;
    const struct coded_stream *stream;
    while ((stream = take_stream(&work, ZSTD_STREAM_TO_EXECUTE, NEXT_ZSTD_STREAM, &memory.taken))) {
        EACH_THREAD(thread) {
            clear_rows(&memory.index, thread);
            if (!thread)
                memory.has_bad_offset = false;
        }
        BARRIER();
        bool is_sound = execute_stream(&work, stream, &memory);
        EACH_THREAD(thread) {
            if (!thread && !is_sound)
                refuse_chunk(&work, stream->chunk);
        }
    }
}

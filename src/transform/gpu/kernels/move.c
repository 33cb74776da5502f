/* A thread moves a group of elements at a time, as many as fill 16 bytes of the source. It reads
 * them together if they are neighbours there, and writes them together if they are to be. */
#include "transform/gpu/kernels/convert.h"
#include "transform/gpu/kernels/unshuffle.h"
#include "transform/gpu/slices.h"

struct element_place {
    uint64_t offset; /* modulo 2 to the 64th */
    bool starts_run; /* of `count` elements without gaps */
};

DEVICE struct element_place locate_element(const struct gpu_layout *layout, uint32_t element,
                                           uint32_t count, uint32_t item_bytes) {
    uint32_t last = layout->rank - 1;
    uint64_t rest = layout->start + element;
    struct element_place place = {0, count == 1 || layout->strides[last] == item_bytes};
    ROLLED
    for (uint32_t axis = last; axis; axis--) {
        uint64_t size = layout->shape[axis], outer = rest / size, index = rest - outer * size;
        place.starts_run &= axis != last || count <= size - index;
        place.offset += index * (uint64_t)layout->strides[axis];
        rest = outer;
    }
    place.offset += rest * (uint64_t)layout->strides[0];
    return place;
}

DEVICE quad read_group(const struct gpu_move *move, const struct shuffled_bytes *source,
                       uint32_t first, uint32_t count) {
    uint32_t item_bytes = move->conversion.item_bytes, nbytes = count * item_bytes;
    uint64_t low = 0, high = 0;
    struct element_place place = locate_element(&move->from_layout, first, count, item_bytes);
    quad bytes;
    if (place.starts_run && nbytes == QUAD_BYTES &&
        unshuffle_quad(source, move->from + place.offset, &bytes))
        return bytes;
    ROLLED
    for (uint32_t index = 0; index < nbytes; index++, place.offset++) {
        if (!place.starts_run && index && !(index & (item_bytes - 1)))
            place.offset = locate_element(&move->from_layout, ++first, 1, item_bytes).offset;
        uint64_t byte = (uint64_t)unshuffle_byte(source, move->from + place.offset)
                        << index % 8 * 8;
        low |= index < 8 ? byte : 0;
        high |= index < 8 ? 0 : byte;
    }
    return quad_of(low, high);
}

/* The first 1, 2, 4, 8 or 16 bytes, in the widest pieces that are aligned. */
DEVICE void store_first_bytes(uint64_t address, quad bytes, uint32_t nbytes) {
    uint32_t limits = (uint32_t)address | nbytes, step = limits & -limits;
    if (step == QUAD_BYTES) {
        AT_ADDRESS(quad, address) = bytes;
        return;
    }
    ROLLED
    for (uint32_t done = 0; done < nbytes; done += step) {
        uint64_t piece = (done < 8 ? quad_low(bytes) : quad_high(bytes)) >> done % 8 * 8;
        if (step == 8)
            AT_ADDRESS(uint64_t, address + done) = piece;
        else if (step == 4)
            AT_ADDRESS(uint32_t, address + done) = (uint32_t)piece;
        else if (step == 2)
            AT_ADDRESS(uint16_t, address + done) = (uint16_t)piece;
        else
            AT_ADDRESS(uint8_t, address + done) = (uint8_t)piece;
    }
}

/* These have 8 bytes at most, since one of 16 is a whole group. */
DEVICE uint64_t convert_from_group(const struct gpu_conversion *conversion, uint64_t low,
                                   uint64_t high, uint32_t index) {
    uint32_t item_bytes = conversion->item_bytes, start = index * item_bytes;
    uint64_t bits = (start < 8 ? low : high) >> start % 8 * 8;
    return convert_element(conversion, bits & UINT64_MAX >> (64 - 8 * item_bytes) % 64);
}

DEVICE void write_group(const struct gpu_move *move, quad bytes, uint32_t first, uint32_t count,
                        uint32_t to_bytes) {
    const struct gpu_conversion *conversion = &move->conversion;
    uint32_t item_bytes = conversion->item_bytes, nbytes = count * to_bytes;
    uint64_t to = (uintptr_t)move->to;
    struct element_place place = locate_element(&move->to_layout, first, count, to_bytes);
    if (place.starts_run && count * item_bytes == QUAD_BYTES && converts_by_quads(conversion)) {
        quad more = {0};
        if (has_cast(conversion))
            cast_quad(conversion, &bytes, &more);
        store_first_bytes(to + place.offset, bytes, nbytes > QUAD_BYTES ? nbytes / 2 : nbytes);
        if (nbytes > QUAD_BYTES)
            store_first_bytes(to + place.offset + QUAD_BYTES, more, QUAD_BYTES);
        return;
    }
    /* Neighbours are stored together, up to 16 bytes at a time. */
    uint32_t stored_bytes = !place.starts_run || count * item_bytes != QUAD_BYTES ? to_bytes
                            : nbytes < QUAD_BYTES                                 ? nbytes
                                                                                  : QUAD_BYTES;
    uint32_t held = 0;
    uint64_t low = 0, high = 0;
    ROLLED
    for (uint32_t index = 0; index < count; index++) {
        if (!place.starts_run && index)
            place.offset = locate_element(&move->to_layout, first + index, 1, to_bytes).offset;
        uint64_t bits = convert_from_group(conversion, quad_low(bytes), quad_high(bytes), index)
                        << held % 8 * 8;
        low |= held < 8 ? bits : 0;
        high |= held < 8 ? 0 : bits;
        if ((held += to_bytes) < stored_bytes)
            continue;
        store_first_bytes(to + place.offset, quad_of(low, high), stored_bytes);
        place.offset += stored_bytes;
        low = high = held = 0;
    }
}

/* How many elements the first group lacks, modulo its size, so that the others start where they are
 * fastest. */
DEVICE uint32_t group_phase(const struct gpu_move *move, const struct shuffled_bytes *source,
                            uint32_t to_bytes) {
    uint32_t item_bytes = move->conversion.item_bytes;
    const struct gpu_layout *to = &move->to_layout;
    if (source->shuffle.kind == GPU_BIT_SHUFFLE)
        return (uint32_t)(move->from +
                          locate_element(&move->from_layout, 0, 1, item_bytes).offset) /
               item_bytes;
    if (to->rank > 1)
        return (uint32_t)to->start;
    return (uint32_t)((uintptr_t)move->to + to->start * to_bytes) % QUAD_BYTES / to_bytes;
}

KERNEL(SLICE_THREADS) move_elements(struct gpu_work work) {
    SHARED struct gpu_move move;
    const struct gpu_move *listed = &work.moves[BLOCK_INDEX % work.move_count];
    uint32_t slice = BLOCK_INDEX / work.move_count, slices = BLOCK_COUNT / work.move_count;
    uint32_t group = QUAD_BYTES / listed->conversion.item_bytes;
    if ((uint64_t)slice * SLICE_THREADS * group >= (uint64_t)listed->count + group ||
        !listed->count)
        return;
    struct shuffled_bytes source = {0, 0, {GPU_UNSHUFFLED, 0, 0}};
    if (listed->chunk != GPU_NO_CHUNK) {
        const struct gpu_chunk *chunk = &work.chunks[listed->chunk];
        if (chunk->verdict != GPU_DECODED)
            return;
        source.address = (uintptr_t)chunk->decoded;
        source.nbytes = chunk->decoded_bytes;
        source.shuffle = chunk->shuffle;
    }
    EACH_THREAD(thread) {
        if (thread < sizeof move / sizeof(uint64_t))
            ((uint64_t *)&move)[thread] = ((const uint64_t *)listed)[thread];
    }
    BARRIER();
    /* NOLINTNEXTLINE(clang-analyzer-core.*): the analyser does not know that every thread runs */
    uint32_t to_bytes = GPU_CONVERTED_BYTES(&move.conversion);
    uint32_t phase = group_phase(&move, &source, to_bytes) & (group - 1);
    EACH_THREAD(thread) {
        int64_t start = ((int64_t)slice * SLICE_THREADS + thread) * group - phase;
        for (; start < move.count; start += (int64_t)slices * SLICE_THREADS * group) {
            uint32_t first = start < 0 ? 0 : (uint32_t)start;
            uint32_t count =
                (start + group < move.count ? (uint32_t)(start + group) : move.count) - first;
            quad bytes = read_group(&move, &source, first, count);
            write_group(&move, reverse_parts(bytes, move.conversion.swap_bytes), first, count,
                        to_bytes);
        }
    }
}

#include "gds/move.h"

#include "base/arithmetic.h"
#include "gds/registry.h"
#include "memory/cuda_place.h"

#include <errno.h>
#include <inttypes.h>

enum { MOST_IDLE_TRIES = 4 };

/* Until `needed` bytes have moved: a widened read may end early, with the file. After a short count
 * it goes on from an aligned place, as O_DIRECT demands. */
static bool move_all(const struct gds_block *block, struct gds_request request, size_t needed,
                     struct refusal *refusal) {
    for (int idle_tries = 0; idle_tries < MOST_IDLE_TRIES;) {
        ssize_t count = block->driver->move(&request, refusal);
        if (count < 0 && refusal->system_error != EINTR && refusal->system_error != EAGAIN)
            return false;
        if (count >= 0 && (size_t)count >= needed)
            return true;
        size_t step = count < 0 ? 0 : round_down((size_t)count, block->alignment);
        idle_tries = step ? 0 : idle_tries + 1;
        request.file_offset += step;
        request.region_offset += step;
        request.length -= step;
        needed -= step;
    }
    return REFUSE(refusal, OBSTACLE_IO_FAILED, "the driver stops short at byte %" PRIu64,
                  request.file_offset);
}

/* cuFile asks for the memory's context, and that of cudaMallocAsync or cuMemMap has none. */
static bool may_go_unenlisted(const struct gds_block *block, const unsigned char *data) {
    struct cuda_pointer pointer;
    return block->driver->takes_any_region && !cuda_describe(data, &pointer) && pointer.context &&
           !registry_overlaps(block->driver, data, block->length);
}

static bool move_in_place(const struct gds_block *block, struct refusal *refusal) {
    unsigned char *data = block->pieces[0].data;
    if (block->pieces[0].length != block->length ||
        (block->offset | block->length | (uintptr_t)data) % block->alignment)
        return false;
    struct gds_region region = {.base = data, .length = block->length};
    struct registration *registration =
        registry_borrow(block->driver, data, block->length, &region);
    if (!registration && !may_go_unenlisted(block, data))
        return false;
    struct gds_request request = {
        block->is_write, block->handle, block->offset, &region, (size_t)(data - region.base),
        block->length};
    bool has_moved = move_all(block, request, block->length, refusal);
    if (registration)
        registry_give_back(registration);
    return has_moved;
}

/* Between the bay, which holds the request's part of the file, and the pieces that lie there. */
static bool copy_pieces(const struct gds_block *block, const struct gds_request *request,
                        struct refusal *refusal) {
    struct copy copies[MOST_COPIES];
    size_t count = 0;
    for (const struct gds_piece *piece = block->pieces; piece < block->pieces + block->piece_count;
         piece++) {
        uint64_t first = block->offset + piece->offset, start = larger(first, request->file_offset);
        uint64_t end = smaller(first + piece->length, request->file_offset + request->length);
        if (start >= end)
            continue;
        unsigned char *theirs = piece->data + (start - first);
        unsigned char *ours =
            request->region->base + request->region_offset + (start - request->file_offset);
        copies[count++] = block->is_write
                              ? (struct copy){.to = ours, .from = theirs, .length = end - start}
                              : (struct copy){.to = theirs, .from = ours, .length = end - start};
    }
    const struct memory *memory = block->channel->place.memory;
    struct fence *fence = NULL;
    duct_error error;
    duct_status status =
        count ? memory->send(block->channel, copies, count, true, &fence, &error) : DUCT_OK;
    if (fence) {
        status = memory->wait(fence, &error);
        memory->release(fence);
    }
    return !status || REFUSE(refusal, OBSTACLE_IO_FAILED, "%s", error.message);
}

static bool move_through(const struct gds_region *bay, const struct gds_block *block,
                         struct refusal *refusal) {
    size_t skipped = round_up((uintptr_t)bay->base, block->alignment) - (uintptr_t)bay->base;
    size_t room = round_down(bay->length - skipped, block->alignment);
    uint64_t end = block->offset + block->length;
    bool has_moved = true;
    for (uint64_t at = round_down(block->offset, block->alignment); has_moved && at < end;
         at += room) {
        size_t needed = smaller(room, end - at);
        struct gds_request request = {
            block->is_write, block->handle, at, bay, skipped, round_up(needed, block->alignment)};
        has_moved = block->is_write ? copy_pieces(block, &request, refusal) &&
                                          move_all(block, request, needed, refusal)
                                    : move_all(block, request, needed, refusal) &&
                                          copy_pieces(block, &request, refusal);
    }
    return has_moved;
}

enum gds_passage gds_move(struct gds_ring *ring, const struct gds_block *block,
                          struct refusal *refusal) {
    gds_ring_sweep(ring, block->channel);
    /* After a failure the ring is tried too: the fault may lie with the caller's memory. */
    if (move_in_place(block, refusal))
        return GDS_IN_PLACE;
    struct bay *bay = gds_ring_take(ring, block->driver, &block->channel->place, refusal);
    if (!bay)
        return GDS_FAILED;
    bool has_moved = move_through(&bay->mapping.region, block, refusal);
    gds_ring_give_back(ring, bay);
    return has_moved ? GDS_THROUGH_RING : GDS_FAILED;
}

#include "engine/chunk_delivery.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "memory/pages.h"

void drop_hold_if_local(struct task *task) {
    if (!task->transfer.range.object->is_from_server)
        task_drop_hold(task);
}

static bool goes_straight(const struct chunk_delivery *chunks,
                          const struct grid_selection *selection) {
    return task_is_on_host(chunks->delivery.task) && !selection->cast.to;
}

static unsigned char *next_staged(const struct chunk_delivery *chunks) {
    return task_staged(chunks->delivery.task) + chunks->used_bytes;
}

/* How many stored bytes, in whole elements, the slot range can still take. */
static size_t room_for(const struct chunk_delivery *chunks,
                       const struct grid_selection *selection) {
    size_t left = chunks->delivery.task->slot_range.nbytes - chunks->used_bytes;
    return round_down(left / cast_growth(selection->cast), selection->grid->item_bytes);
}

static bool empty_slot(struct chunk_delivery *chunks) {
    bool is_sent = delivery_flush(&chunks->delivery);
    chunks->used_bytes = is_sent ? 0 : chunks->used_bytes;
    return is_sent;
}

unsigned char *chunk_delivery_offer(void *context, const struct grid_selection *selection,
                                    const struct grid_overlap *overlap) {
    struct chunk_delivery *chunks = context;
    if (!selection->data)
        return NULL;
    if (goes_straight(chunks, selection)) {
        if (!box_is_dense(&overlap->box, overlap->box.to_strides, selection->grid->item_bytes) ||
            !task_hold(chunks->delivery.task))
            return NULL;
        pages_prepare_block(selection->data + overlap->to, overlap->nbytes);
        return selection->data + overlap->to;
    }
    if (overlap->nbytes * cast_growth(selection->cast) > chunks->delivery.task->slot_range.nbytes)
        return NULL;
    return overlap->nbytes <= room_for(chunks, selection) || empty_slot(chunks)
               ? next_staged(chunks)
               : NULL;
}

static duct_dtype dtype_of_width(size_t width) {
    static const duct_dtype dtypes[] = {DUCT_UINT8, DUCT_UINT16, DUCT_UINT32, DUCT_UINT64,
                                        DUCT_COMPLEX128};
    return dtypes[__builtin_ctzl(width)];
}

static bool stage(struct chunk_delivery *chunks, const struct grid_selection *selection,
                  const struct grid_overlap *overlap, const unsigned char *from) {
    const struct box *box = &overlap->box;
    struct cast cast = selection->cast;
    size_t item_bytes = selection->grid->item_bytes;
    struct arrangement source = {dtype_of_width(item_bytes), 0, box->rank, box->shape,
                                 box->from_strides};
    struct arrangement sink = {cast.to ? cast.to : source.dtype, 0, box->rank, box->shape,
                               box->to_strides};
    bool is_staged = from == next_staged(chunks) && overlap->nbytes <= room_for(chunks, selection);
    for (uint64_t done = 0, length; done < overlap->nbytes; done += length) {
        if (!room_for(chunks, selection) && !empty_slot(chunks))
            return false;
        unsigned char *staged = next_staged(chunks);
        length = smaller(room_for(chunks, selection), overlap->nbytes - done);
        if (!is_staged)
            arrangement_read(&source, from, done, staged, length);
        struct packed_run run = {staged,
                                 length,
                                 cast,
                                 staged,
                                 selection->data + overlap->to,
                                 &sink,
                                 cast_bytes(cast, done)};
        chunks->used_bytes += cast_bytes(cast, length);
        if (!delivery_add(&chunks->delivery, run))
            return false;
    }
    return true;
}

/* Neighbouring tiles share all their huge pages, so each starts at another plane. memory/pages.c
 * says why. */
static void copy_staggered(const struct grid_overlap *overlap, size_t item_bytes, unsigned char *to,
                           const unsigned char *from) {
    const struct box *whole = &overlap->box;
    if (whole->rank < 3 || overlap->nbytes < MIB) {
        box_copy(whole, item_bytes, to, from);
        return;
    }
    struct box part = *whole;
    uint64_t first = ((uintptr_t)to * 0x9e3779b97f4a7c15 >> 40) % whole->shape[0];
    part.shape[0] -= first;
    box_copy(&part, item_bytes, to + (int64_t)first * whole->to_strides[0],
             from + (int64_t)first * whole->from_strides[0]);
    part.shape[0] = first;
    if (first)
        box_copy(&part, item_bytes, to, from);
}

duct_status chunk_delivery_take(void *context, const struct grid_selection *selection,
                                const struct grid_overlap *overlap, const unsigned char *from,
                                duct_error *error) {
    struct chunk_delivery *chunks = context;
    if (!selection->data)
        return DUCT_OK;
    if (!task_hold(chunks->delivery.task) ||
        (!goes_straight(chunks, selection) && !stage(chunks, selection, overlap, from)))
        return FAIL(error, DUCT_ERROR_CANCELLED, "the load has stopped");
    if (goes_straight(chunks, selection) && from != selection->data + overlap->to)
        copy_staggered(overlap, selection->grid->item_bytes, selection->data + overlap->to, from);
    if (!overlap->has_more)
        drop_hold_if_local(chunks->delivery.task);
    return DUCT_OK;
}

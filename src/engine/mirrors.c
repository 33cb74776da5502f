#include "engine/mirrors.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* Between two looks at whether the job was cancelled. */
#define MOST_SENT_BYTES (64 * MIB)

/* Whether the axes, in some order and direction, fill their reach. */
static bool has_no_gaps(const struct arrangement *destination, uint64_t nbytes) {
    uint64_t filled = duct_dtype_size(destination->dtype);
    for (uint32_t round = 0; round < destination->rank; round++)
        for (uint32_t axis = 0; axis < destination->rank; axis++)
            if (destination->shape[axis] > 1 &&
                (uint64_t)llabs(destination->strides[axis]) == filled)
                filled *= destination->shape[axis];
    return filled == nbytes;
}

struct mirror *mirror_add(struct mirror **list, const struct arrangement *destination,
                          duct_request *request) {
    size_t axis_bytes = destination->rank * sizeof(uint64_t);
    struct mirror *mirror = calloc(1, sizeof *mirror + 2 * axis_bytes);
    if (!mirror || !buffer_pool_take(&mirror->memory, request->nbytes)) {
        free(mirror);
        return NULL;
    }
    struct reach reach = {0};
    mirror->arrangement.dtype = destination->dtype;
    if (has_no_gaps(destination, request->nbytes)) {
        arrangement_reach(destination, &reach);
    } else {
        mirror->arrangement = (struct arrangement){
            destination->dtype, 0, destination->rank,
            memcpy(mirror->shape, destination->shape, axis_bytes),
            memcpy(mirror->shape + destination->rank, destination->strides, axis_bytes)};
        request->strides = NULL;
    }
    mirror->destination = (unsigned char *)request->data - reach.before;
    mirror->nbytes = request->nbytes;
    request->data = mirror->memory.data + reach.before;
    mirror->next = *list;
    return *list = mirror;
}

static struct copy next_copy(const struct mirror *mirror, uint64_t done) {
    struct rectangle rows = {(int64_t)done, smaller(mirror->nbytes - done, MOST_SENT_BYTES), 1, 0};
    if (mirror->arrangement.rank)
        rows = arrangement_rectangle(&mirror->arrangement, done, rows.row_bytes);
    return (struct copy){.to = mirror->destination + rows.place,
                         .from = mirror->memory.data + done,
                         .length = rows.row_bytes,
                         .more_rows = rows.count - 1,
                         .to_stride = rows.stride};
}

static duct_status copy_now(struct channel *channel, const struct copy *copies, size_t count,
                            duct_error *error) {
    const struct memory *memory = channel->place.memory;
    struct fence *fence = NULL;
    duct_status status = memory->send(channel, copies, count, false, &fence, error);
    if (status || !fence)
        return status;
    status = memory->wait(fence, true, error);
    memory->release(fence);
    return status;
}

duct_status mirrors_upload(const struct mirror *mirror, duct_future *future, duct_error *error) {
    duct_status status = DUCT_OK;
    future->holders++;
    for (uint64_t done = 0; !status && mirror;) {
        struct channel *channel = mirror->channel;
        struct copy copies[MOST_COPIES];
        size_t count = 0, nbytes = 0;
        while (mirror && mirror->channel == channel && count < MOST_COPIES &&
               nbytes < MOST_SENT_BYTES) {
            struct copy copy = copies[count++] = next_copy(mirror, done);
            nbytes += copy.length * (copy.more_rows + 1);
            done = (done + copy.length * (copy.more_rows + 1)) % mirror->nbytes;
            mirror = done ? mirror : mirror->next;
        }
        status = future->stopping ? FAIL(error, DUCT_ERROR_CANCELLED, "the load was cancelled")
                                  : copy_now(channel, copies, count, error);
    }
    future->holders--;
    return status;
}

void mirrors_free(struct mirror **list, const struct mirror *kept) {
    while (*list != kept) {
        struct mirror *mirror = *list;
        *list = mirror->next;
        buffer_pool_return(&mirror->memory);
        free(mirror);
    }
}

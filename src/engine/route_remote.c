/* Route `remote`, for ranges. A server wants requests far larger than a slot, so up to eight
 * transfers are coalesced. Each is a part of one request, and they use one slot in turn. */
#include "engine/route.h"

#include "base/error.h"

#include <string.h>

/* Between parts of one request. */
#define LONGEST_GAP (256 * KIB)

struct coalesced_request {
    struct store_sink sink;
    struct task *part, *stop; /* being filled; the first that is not of this request, or NULL */
    uint64_t start;           /* of the request */
    size_t done, piece; /* of that part: its bytes so far, and the piece that they have reached */
};

static uint64_t end_of(const struct task *part) {
    return part->transfer.range.offset + part->transfer.range.length;
}

/* Returns how many of the bytes it has put in place. */
static size_t fill_part(struct coalesced_request *request, const unsigned char *data,
                        size_t length) {
    const struct task *part = request->part;
    const struct piece *piece = &part->transfer.memory.pieces[request->piece];
    size_t end = part->in_place ? piece->offset + piece->row_bytes : part->transfer.range.length;
    length = smaller(length, end - request->done);
    memcpy(part->in_place ? piece->data + (request->done - piece->offset)
                          : task_staged(part) + request->done,
           data, length);
    request->piece += (request->done += length) == end;
    return length;
}

/* The last part is the task itself, which a worker finishes. */
static bool deliver_part(struct coalesced_request *request) {
    struct task *part = request->part;
    request->part = part->next_part;
    request->done = request->piece = 0;
    part->step = task_deliver;
    while (request->part && task_advance(part) == TASK_COPYING)
        continue;
    return !part->is_lost;
}

static bool take(struct store_sink *sink, uint64_t position, const unsigned char *data,
                 size_t length) {
    struct coalesced_request *request = (struct coalesced_request *)sink;
    position += request->start;
    for (size_t step; length && request->part != request->stop;
         position += step, data += step, length -= step) {
        uint64_t wanted = request->part->transfer.range.offset + request->done;
        step = position < wanted ? smaller(wanted - position, length)
                                 : fill_part(request, data, length);
        if (request->done == request->part->transfer.range.length && !deliver_part(request))
            return false;
    }
    return true;
}

static bool follows(const struct task *part, const struct task *before) {
    const struct range_end *range = &part->transfer.range;
    return range->object == before->transfer.range.object && range->offset >= end_of(before) &&
           range->offset - end_of(before) <= LONGEST_GAP;
}

static void run_requests(struct task *task) {
    struct coalesced_request request = {.sink = {take}, .part = task->first_part};
    while (request.part && !task->is_lost) {
        const struct task *last = request.part;
        while (last->next_part && follows(last->next_part, last))
            last = last->next_part;
        struct store_object *object = last->transfer.range.object;
        request.stop = last->next_part;
        request.start = request.part->transfer.range.offset;
        duct_error error;
        if (object->reader->stream(object, request.start, end_of(last) - request.start,
                                   &request.sink, &error))
            task_fail(task, &error);
    }
}

/* 16 MiB by default, which is where MinIO's cost for each request stops showing. Requests
 * get shorter towards the end of a job, so that all the connections finish together. A long job
 * keeps half that size, since many short requests would cost it more than they save. */
size_t route_remote_parts(const struct job *job, const struct transfer *transfer) {
    enum { MOST_PARTS = 8 };
    const duct_engine_options *settings = job->settings;
    uint64_t total = job->future->total_bytes, left = total - smaller(job->remote_bytes, total);
    if (transfer->range.length < settings->block_bytes / 4 ||
        (settings->decode_on == DUCT_DECODE_GPU && job->has_gpu && job->transformed_bytes))
        return 1;
    uint64_t round_bytes = (uint64_t)settings->queue_depth * settings->block_bytes;
    uint64_t least_parts = smaller(total / round_bytes / 4, MOST_PARTS / 2);
    return smaller(larger(2 * left / round_bytes, least_parts), MOST_PARTS);
}

enum task_state route_remote(struct task *task) {
    for (struct task *part = task->first_part; part; part = part->next_part) {
        part->slot_range = task->slot_range;
        part->in_place = task_can_skip_slot(part);
        part->way =
            (struct way){DUCT_ROUTE_REMOTE, REASON_URL, VIA_THREADS, DUCT_DMA_NO, part->way.side};
    }
    return task_wait_for_server(task, run_requests);
}

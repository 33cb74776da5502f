/* Delivering tensors in order while the next are being read, within a memory budget.
 *
 * The reading goes in waves, each a load of its own. So a wave is checked against a changed file
 * before any of it is delivered, and an idle stream holds nothing that a trim would wait for. */
#include "api/checkpoint.h"
#include "api/load.h"
#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "engine/future.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_BUDGET_BYTES (2048 * MIB)
/* Waves double from this, so that the first tensor comes soon. */
#define FIRST_WAVE_BYTES (32 * MIB)
#define STOP_POLL_SECONDS 0.02

enum {
    WAVES_IN_BUDGET = 4,
    /* One more than keeps the engine busy. Others would only delay the one that is needed next. */
    MOST_RUNNING_WAVES = 2
};

struct wave {
    duct_future *future;
    size_t end; /* one past its last request */
};

struct duct_stream {
    duct_checkpoint *checkpoint;
    duct_stream_options options;
    duct_request *requests;
    /* Counts of requests, in rising order. The budget covers those from `freed` to `started`. */
    size_t freed, delivered, arrived, started, count;
    struct wave *waves;
    size_t first_wave, end_wave; /* of those that have not been waited for */
    uint64_t held_bytes, unstarted_bytes, wave_bytes;
    double start_time;
    struct report report;
    duct_error failure;
};

/* With what an allocator may add: torch's rounds up to 512 bytes, and gives a large tensor a block
 * up to 1 MiB larger. */
static uint64_t cost_of(const duct_request *request) {
    return request->nbytes + 512 + (request->nbytes > MIB ? MIB : 0);
}

static duct_status import_requests(duct_stream *stream, const duct_request *requests,
                                   duct_error *error) {
    for (size_t index = 0; index < stream->count; index++) {
        duct_request *request = &stream->requests[index];
        *request = (duct_request)DUCT_REQUEST_INIT;
        const duct_tensor *tensor;
        duct_status status = sized_import(request, (const char *)requests + index * requests->size,
                                          "duct_request", error);
        if (!status)
            status = duct_checkpoint_find(stream->checkpoint, request->name, &tensor, error);
        if (status)
            return status;
        stream->unstarted_bytes += cost_of(request);
    }
    return DUCT_OK;
}

duct_status duct_stream_create(duct_checkpoint *checkpoint, const duct_request *requests,
                               size_t count, const duct_stream_options *given, duct_stream **result,
                               duct_error *error) {
    duct_stream_options options = DUCT_STREAM_OPTIONS_INIT;
    duct_status status = sized_import(&options, given, "duct_stream_options", error);
    if (status)
        return status;
    if (!options.allocate || !options.release || (count && !requests))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: a stream needs requests, and the callbacks `allocate` and `release`",
                    checkpoint->path);
    duct_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return FAIL_MEMORY(error, checkpoint->path);
    checkpoint->references++;
    stream->checkpoint = checkpoint;
    stream->options = options;
    if (!options.budget_bytes)
        stream->options.budget_bytes = DEFAULT_BUDGET_BYTES;
    stream->count = count;
    stream->requests = calloc(count + 1, sizeof *stream->requests);
    stream->waves = calloc(count + 1, sizeof *stream->waves);
    stream->wave_bytes = FIRST_WAVE_BYTES;
    stream->start_time = clock_now();
    status = stream->requests && stream->waves ? import_requests(stream, requests, error)
                                               : FAIL_MEMORY(error, checkpoint->path);
    if (status)
        duct_stream_destroy(stream);
    else
        *result = stream;
    return status;
}

static void release_requests(duct_stream *stream, size_t first, size_t end) {
    for (size_t index = first; index < end; index++)
        stream->options.release(stream->options.user, index, stream->requests[index].data);
}

static duct_status allocate_request(duct_stream *stream, size_t index, duct_error *error) {
    duct_request *request = &stream->requests[index];
    duct_status status =
        stream->options.allocate(stream->options.user, index, request->nbytes, &request->data);
    if (status)
        error_set(error, status, 0, "%s: tensor '%s': cannot allocate %" PRIu64 " bytes%s",
                  stream->checkpoint->path, request->name, request->nbytes,
                  status == DUCT_ERROR_MEMORY ? ": out of memory" : "");
    return status;
}

/* On failure nothing of the wave stays allocated. */
static duct_status start_wave(duct_stream *stream, size_t end, duct_error *error) {
    size_t first = stream->started, allocated = first;
    duct_status status = DUCT_OK;
    while (allocated < end && !(status = allocate_request(stream, allocated, error)))
        allocated++;
    duct_load_options options = {sizeof options, stream->options.route, stream->options.cache,
                                 stream->options.gds, .as_opened = DUCT_ON};
    duct_future *future = NULL;
    if (!status)
        status = load_async(stream->checkpoint, &stream->requests[first], end - first, &options,
                            true, &future, error);
    if (status) {
        release_requests(stream, first, allocated);
        return status;
    }
    stream->waves[stream->end_wave++] = (struct wave){future, end};
    stream->started = end;
    return DUCT_OK;
}

/* The end of the next wave, which is empty if it is better to wait for room. */
static size_t plan_wave(const duct_stream *stream, bool is_needed, uint64_t *nbytes) {
    uint64_t budget = stream->options.budget_bytes;
    uint64_t room = budget - smaller(stream->held_bytes, budget);
    uint64_t limit =
        smaller(smaller(stream->wave_bytes, budget / WAVES_IN_BUDGET), stream->unstarted_bytes);
    size_t end = stream->started;
    *nbytes = cost_of(&stream->requests[end]);
    if (!is_needed && room < larger(limit, *nbytes))
        return end;
    limit = smaller(limit, room);
    while (++end < stream->count && *nbytes + cost_of(&stream->requests[end]) <= limit)
        *nbytes += cost_of(&stream->requests[end]);
    return end;
}

static size_t running_waves(const duct_stream *stream) {
    size_t running = 0;
    for (size_t index = stream->first_wave; index < stream->end_wave; index++)
        running += !duct_future_poll(stream->waves[index].future, 0);
    return running;
}

static duct_status read_ahead(duct_stream *stream, duct_error *error) {
    while (stream->started < stream->count && running_waves(stream) < MOST_RUNNING_WAVES) {
        bool is_needed = stream->started == stream->delivered;
        uint64_t nbytes;
        size_t length = plan_wave(stream, is_needed, &nbytes) - stream->started;
        if (!length)
            break;
        duct_status status = start_wave(stream, stream->started + length, error);
        if (!status) {
            stream->unstarted_bytes -= nbytes;
            stream->held_bytes += nbytes;
            stream->wave_bytes = 2 * smaller(stream->wave_bytes, stream->options.budget_bytes / 2);
        } else if (status == DUCT_ERROR_MEMORY && (!is_needed || length > 1)) {
            stream->options.budget_bytes = (stream->held_bytes + nbytes) / 2;
        } else {
            return status;
        }
    }
    return DUCT_OK;
}

static void add_report(duct_stream *stream, const struct report *part) {
    report_add(&stream->report, part);
    report_close(&stream->report, clock_now() - stream->start_time, part->summary.pinned_bytes);
}

static duct_status await_wave(duct_stream *stream, duct_error *error) {
    const duct_stream_options *options = &stream->options;
    const struct wave *wave = &stream->waves[stream->first_wave];
    while (!duct_future_poll(wave->future, STOP_POLL_SECONDS))
        if (options->should_stop && options->should_stop(options->user))
            return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the stream was cancelled",
                        stream->checkpoint->path);
    duct_status status = duct_future_wait(wave->future, error);
    add_report(stream, &wave->future->report);
    duct_future_release(wave->future);
    stream->arrived = wave->end;
    stream->first_wave++;
    return status;
}

static duct_status advance(duct_stream *stream, duct_error *error) {
    /* A loop's variable holds a tensor until it has been given the next, so the last one counts. */
    while (stream->freed + 1 < stream->delivered)
        stream->held_bytes -= cost_of(&stream->requests[stream->freed++]);
    duct_status status = read_ahead(stream, error);
    if (status || stream->delivered < stream->arrived)
        return status;
    status = await_wave(stream, error);
    return status ? status : read_ahead(stream, error);
}

duct_status duct_stream_next(duct_stream *stream, const duct_request **request, duct_error *error) {
    *request = NULL;
    if (stream->failure.status)
        return fail_with(error, &stream->failure);
    if (stream->delivered == stream->count)
        return DUCT_OK;
    duct_error failure;
    if (advance(stream, &failure)) {
        stream->failure = failure;
        return fail_with(error, &failure);
    }
    *request = &stream->requests[stream->delivered++];
    return DUCT_OK;
}

const duct_report *duct_stream_report(const duct_stream *stream) {
    return &stream->report.summary;
}

void duct_stream_destroy(duct_stream *stream) {
    if (!stream)
        return;
    for (size_t index = stream->first_wave; index < stream->end_wave; index++)
        duct_future_cancel(stream->waves[index].future);
    for (size_t index = stream->first_wave; index < stream->end_wave; index++) {
        duct_future_abandon(stream->waves[index].future);
        duct_future_release(stream->waves[index].future);
    }
    release_requests(stream, stream->delivered, stream->started);
    duct_checkpoint_close(stream->checkpoint);
    free(stream->waves);
    free(stream->requests);
    free(stream);
}

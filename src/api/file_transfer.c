/* Reading and writing ranges of a raw file. */
#include "api/file.h"
#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings.h"
#include "engine/draft.h"
#include "engine/engine.h"
#include "plan/range_plan.h"
#include "plan/write_plan.h"
#include "store/local_io.h"
#include "store/page_cache.h"

#include <inttypes.h>
#include <stdlib.h>

/* Below this average, keeping a read's surroundings in the page cache costs more than the read. */
#define SCATTERED_BYTES (512 * KIB)
/* ext4 and XFS take writes that extend a file one at a time, so room is made first for a range of
 * several blocks. */
#define RESERVED_BYTES (4 * MIB)

/* What a job keeps until it ends. */
struct call {
    duct_file *file;
    bool is_write;
    uint64_t file_bytes;
    struct write_target target;
    struct range_plan *reads; /* the batch owns the one of these that is in use */
    struct write_plan *writes;
    size_t reservation_count;
    struct reservation {
        uint64_t offset, length;
    } reservations[];
};

static duct_status reserve(void *context, duct_error *error) {
    (void)error;
    const struct call *call = context;
    for (size_t index = 0; index < call->reservation_count; index++)
        local_reserve(call->file->local, call->reservations[index].offset,
                      call->reservations[index].length);
    return DUCT_OK;
}

static duct_status sync_file(void *context, duct_error *error) {
    return local_sync(((struct call *)context)->file->local, error);
}

static void end_call(void *context) {
    duct_file_close(((struct call *)context)->file);
    free(context);
}

static duct_status check_extent(const struct call *call, duct_range *range, bool may_cut,
                                duct_error *error) {
    uint64_t limit = call->is_write ? INT64_MAX - GIB : call->file_bytes;
    uint64_t room = limit - smaller(limit, range->offset);
    if (may_cut)
        range->nbytes = smaller(range->nbytes, room);
    if (range->nbytes <= room)
        return DUCT_OK;
    return FAIL(error, call->is_write ? DUCT_ERROR_ARGUMENT : DUCT_ERROR_IO,
                "%" PRIu64 " bytes at offset %" PRIu64 " pass the end of %s, at %" PRIu64,
                range->nbytes, range->offset, call->is_write ? "any file" : "the file", limit);
}

static duct_status add_range(struct call *call, struct draft *draft, const void *theirs,
                             uint64_t *length, duct_error *error) {
    struct local_file *local = call->file->local;
    duct_range range = DUCT_RANGE_INIT;
    struct channel *channel = NULL;
    duct_status status = sized_import(&range, theirs, "duct_range", error);
    if (!status)
        status = check_extent(call, &range, length != NULL, error);
    if (!status && range.nbytes)
        status = draft_reach(draft, range.data, range.memory, range.stream, &channel, error);
    if (status)
        return status;
    if (length)
        *length = range.nbytes;
    if (!call->is_write) {
        range_plan_add_raw(call->reads, &local->object, range.offset, range.nbytes, range.data,
                           channel);
        return DUCT_OK;
    }
    if (!local->lives_in_memory && range.nbytes >= RESERVED_BYTES &&
        range.offset + range.nbytes > call->file_bytes)
        call->reservations[call->reservation_count++] =
            (struct reservation){range.offset, range.nbytes};
    struct write_item item = {.target = &call->target,
                              .offset = range.offset,
                              .nbytes = range.nbytes,
                              .channel = channel,
                              .data = range.data};
    return write_plan_add(call->writes, &item, error);
}

/* No worker sees the job before its first batch, so its options may still change. */
static duct_status seal(const struct call *call, struct draft *draft, duct_error *error) {
    struct job_options *options = &draft->job->options;
    if (call->is_write) {
        options->before = call->reservation_count ? reserve : NULL;
        return write_plan_seal(call->writes, error);
    }
    range_plan_seal(call->reads);
    options->is_scattered =
        draft->batch->plan->nbytes < SCATTERED_BYTES * range_plan_run_count(call->reads);
    return DUCT_OK;
}

static duct_status submit(struct call *call, struct job *job, const duct_range *ranges,
                          size_t count, uint64_t *lengths, duct_error *error) {
    struct draft draft;
    struct plan *plan = call->is_write
                            ? write_plan_base(call->writes = write_plan_create())
                            : range_plan_base(call->reads = range_plan_create(count, NULL, NULL));
    duct_status status = draft_begin(&draft, job, plan, error);
    /* The caller's header, not ours, decides how far apart the ranges lie. */
    for (size_t index = 0; !status && index < count; index++) {
        status = add_range(call, &draft, (const char *)ranges + index * ranges->size,
                           lengths ? &lengths[index] : NULL, error);
        if (status && count > 1)
            error_prefix(error, "range %zu", index);
    }
    if (!status)
        status = seal(call, &draft, error);
    draft_end(&draft, status);
    return status;
}

static duct_status start_job(struct call *call, const duct_transfer_options *theirs,
                             struct job **job, duct_error *error) {
    duct_transfer_options ours = DUCT_TRANSFER_OPTIONS_INIT;
    duct_status status = sized_import(&ours, theirs, "duct_transfer_options", error);
    if (!status)
        status = settings_check_route(ours.route, ours.cache, error);
    if (!status)
        status = settings_check_switch(ours.durable, "durable", error);
    struct job_options options = {
        .kind = call->is_write ? JOB_WRITE : JOB_READ,
        .path = call->file->local->object.path,
        .route = ours.route,
        .cache = ours.cache,
        .after = call->is_write && ours.durable == DUCT_ON ? sync_file : NULL,
        .on_end = end_call,
        .context = call,
    };
    return status ? status : engine_start_job(call->file->engine, &options, job, error);
}

static duct_status begin_call(duct_file *file, bool is_write, size_t count, struct call **result,
                              duct_error *error) {
    uint64_t file_bytes = 0, extra_bytes = 0;
    duct_status status = file_check_access(file, is_write, error);
    if (!status)
        status = local_size(file->local, &file_bytes, error);
    if (status)
        return status;
    bool fits = checked_multiply(is_write ? count : 0, sizeof(struct reservation), &extra_bytes);
    struct call *call =
        fits && extra_bytes < PTRDIFF_MAX ? malloc(sizeof *call + extra_bytes) : NULL;
    if (!call)
        return FAIL_MEMORY(error, file->local->object.path);
    *call = (struct call){.file = file,
                          .is_write = is_write,
                          .file_bytes = file_bytes,
                          .target = {&file->local->object, file->local->write_grain}};
    if (!is_write)
        page_cache_cover(file->local, file_bytes);
    file->references++;
    *result = call;
    return DUCT_OK;
}

static duct_status transfer(duct_file *file, bool is_write, const duct_range *ranges, size_t count,
                            const duct_transfer_options *options, uint64_t *lengths,
                            duct_future **future, duct_error *error) {
    const char *path = file->local->object.path;
    if (count && !ranges)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the ranges are NULL", path);
    struct call *call = NULL;
    duct_status status = begin_call(file, is_write, count, &call, error);
    if (status)
        return status;
    struct job *job = NULL;
    duct_error failure;
    status = start_job(call, options, &job, &failure);
    if (!status)
        status = submit(call, job, ranges, count, lengths, &failure);
    if (!status) {
        *future = job->future;
        scheduler_close_job(job);
        return DUCT_OK;
    }
    error_prefix(&failure, "%s", path);
    if (job)
        abandon_job(job, &failure);
    else
        end_call(call);
    return fail_with(error, &failure);
}

duct_status duct_file_read_async(duct_file *file, const duct_range *ranges, size_t count,
                                 const duct_transfer_options *options, uint64_t *lengths,
                                 duct_future **future, duct_error *error) {
    return transfer(file, false, ranges, count, options, lengths, future, error);
}

duct_status duct_file_write_async(duct_file *file, const duct_range *ranges, size_t count,
                                  const duct_transfer_options *options, duct_future **future,
                                  duct_error *error) {
    return transfer(file, true, ranges, count, options, NULL, future, error);
}

duct_status duct_file_read(duct_file *file, const duct_range *ranges, size_t count,
                           const duct_transfer_options *options, uint64_t *lengths,
                           duct_error *error) {
    duct_future *future = NULL;
    duct_status status = transfer(file, false, ranges, count, options, lengths, &future, error);
    return await_and_release(status, future, error);
}

duct_status duct_file_write(duct_file *file, const duct_range *ranges, size_t count,
                            const duct_transfer_options *options, duct_error *error) {
    duct_future *future = NULL;
    duct_status status = transfer(file, true, ranges, count, options, NULL, &future, error);
    return await_and_release(status, future, error);
}

#include "decode/scratch.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/thread.h"
#include "decode/caches.h"
#include "transform/isal.h"

#include <inttypes.h>
#include <stdlib.h>

/* What may lie idle when another is filled. Views of one storage come one after the other. */
#define IDLE_BYTES (64 * MIB)
/* So much is read between two looks at whether to stop. */
#define READ_STEP_BYTES (16 * MIB)
enum { MOST_IDLE = 64 };

struct scratch *scratch_create(struct caches *caches, struct arena *arena,
                               struct store_object *object, uint64_t offset, uint64_t nbytes) {
    struct scratch *scratch = arena_allocate(arena, sizeof *scratch);
    if (scratch)
        *scratch = (struct scratch){.caches = caches_or_default(caches),
                                    .object = object,
                                    .offset = offset,
                                    .nbytes = nbytes};
    return scratch;
}

static void unlist(const struct scratch *scratch) {
    struct scratch **link = &scratch->caches->newest_scratch;
    while (*link != scratch)
        link = &(*link)->older;
    *link = scratch->older;
}

static void list_first(struct scratch *scratch) {
    scratch->older = scratch->caches->newest_scratch;
    scratch->caches->newest_scratch = scratch;
}

/* Gives the data of one that is idle beyond the budget, or NULL. */
static void *evict_one(struct caches *caches) {
    uint64_t idle_bytes = 0, idle_count = 0;
    void *data = NULL;
    monitor_lock(&caches->monitor);
    for (struct scratch *each = caches->newest_scratch; each && !data; each = each->older) {
        if (each->users ||
            ((idle_bytes += each->nbytes) <= IDLE_BYTES && ++idle_count <= MOST_IDLE))
            continue;
        unlist(each);
        data = each->data;
        each->data = NULL;
    }
    monitor_unlock(&caches->monitor);
    return data;
}

struct cursor {
    struct store_object *object;
    uint64_t offset;
    bool has_failed;
};

static duct_status read_on(void *context, void *data, size_t length, duct_error *error) {
    struct cursor *cursor = context;
    cursor->offset += length;
    duct_status status = store_read(cursor->object, cursor->offset - length, data, length, error);
    cursor->has_failed = status;
    return status;
}

static duct_status inflate(const struct scratch *scratch, struct inflation inflation,
                           duct_error *error) {
    struct cursor cursor = {scratch->object, scratch->offset, false};
    inflation.read = read_on;
    inflation.context = &cursor;
    inflation.stored_bytes = scratch->stored_bytes;
    duct_status status = inflate_into(&inflation, error);
    if (status && !cursor.has_failed)
        error_prefix(error, "%s", scratch->object->path);
    bool is_sound = inflation.is_filled && (inflation.wants_only_start || inflation.has_ended);
    if (status || is_sound)
        return status;
    return FAIL(error, DUCT_ERROR_FORMAT,
                "%s: '%s' is damaged: it does not inflate to its stated size",
                scratch->object->path, scratch->name);
}

duct_status scratch_peek(const struct scratch *scratch, void *data, size_t length,
                         duct_error *error) {
    return inflate(scratch,
                   (struct inflation){.data = data, .nbytes = length, .wants_only_start = true},
                   error);
}

static duct_status fail_cancelled(const struct scratch *scratch, duct_error *error) {
    return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the read was cancelled", scratch->object->path);
}

/* A remote read heeds a cancel by itself, and is faster whole. */
static duct_status read_stored(const struct scratch *scratch, unsigned char *data,
                               duct_error *error) {
    uint64_t step = scratch->object->kind == STORE_REMOTE ? scratch->nbytes : READ_STEP_BYTES;
    duct_status status = DUCT_OK;
    for (uint64_t done = 0; !status && done < scratch->nbytes; done += step)
        status = thread_should_stop()
                     ? fail_cancelled(scratch, error)
                     : store_read(scratch->object, scratch->offset + done, data + done,
                                  smaller(step, scratch->nbytes - done), error);
    return status;
}

static duct_status fill(const struct scratch *scratch, unsigned char **result, duct_error *error) {
    for (void *evicted; (evicted = evict_one(scratch->caches));)
        free(evicted);
    unsigned char *data = malloc(scratch->nbytes + 1);
    if (!data)
        return FAIL(error, DUCT_ERROR_MEMORY, "%s: out of host memory to decode %" PRIu64 " bytes",
                    scratch->object->path, scratch->nbytes);
    duct_status status =
        scratch->is_deflated
            ? inflate(scratch, (struct inflation){.data = data, .nbytes = scratch->nbytes}, error)
            : read_stored(scratch, data, error);
    if (!status && scratch->check)
        crc_check_add(scratch->check, scratch->is_deflated ? 0 : scratch->offset, data,
                      scratch->nbytes);
    if (status)
        free(data);
    else
        *result = data;
    return status;
}

static uint64_t *quota_of(const struct scratch *scratch) {
    struct caches *caches = scratch->caches;
    return scratch->is_for_chunks ? &caches->inflated_bytes : &caches->quota_bytes;
}

/* The thread that was filling one does not survive a fork. */
static bool must_wait(const struct scratch *scratch) {
    if (scratch->is_filling)
        return scratch->generation == process_generation();
    return !scratch->data && !quota_has_room(*quota_of(scratch), scratch->nbytes);
}

duct_status scratch_acquire(struct scratch *scratch, const unsigned char **data,
                            duct_error *error) {
    struct caches *caches = scratch->caches;
    monitor_lock(&caches->monitor);
    while (must_wait(scratch)) {
        if (!monitor_wait(&caches->monitor)) {
            monitor_unlock(&caches->monitor);
            return fail_cancelled(scratch, error);
        }
    }
    if (scratch->generation != process_generation())
        scratch->users = 0, scratch->is_filling = false;
    scratch->generation = process_generation();
    *quota_of(scratch) += scratch->users++ ? 0 : scratch->nbytes;
    duct_status status = DUCT_OK;
    if (scratch->data) {
        unlist(scratch);
    } else {
        scratch->is_filling = true;
        monitor_unlock(&caches->monitor);
        unsigned char *filled = NULL;
        status = fill(scratch, &filled, error);
        monitor_lock(&caches->monitor);
        scratch->is_filling = false;
        scratch->data = filled;
        monitor_wake(&caches->monitor);
    }
    if (!status)
        list_first(scratch);
    *data = scratch->data;
    monitor_unlock(&caches->monitor);
    if (status)
        scratch_release(scratch);
    return status;
}

void scratch_release(struct scratch *scratch) {
    struct caches *caches = scratch->caches;
    monitor_lock(&caches->monitor);
    if (!--scratch->users) {
        *quota_of(scratch) -= scratch->nbytes;
        monitor_wake(&caches->monitor);
    }
    monitor_unlock(&caches->monitor);
}

void scratch_drop(struct scratch *scratch) {
    monitor_lock(&scratch->caches->monitor);
    void *data = scratch->data;
    if (data)
        unlist(scratch);
    scratch->data = NULL;
    monitor_unlock(&scratch->caches->monitor);
    free(data);
}

#include "engine/dma_file.h"

#include <stdlib.h>
#include <sys/stat.h>

struct dma_file {
    struct local_attachment base;
    pthread_mutex_t mutex;
    struct volume volume;
    bool has_volume;
    dev_t device; /* of the volume */
    struct driver_state {
        bool is_attached;
        struct gds_handle handle;
        atomic_bool is_excluded;
        struct refusal refusal; /* constant once `is_excluded` is set */
    } drivers[GDS_DRIVER_COUNT];
};

static void release(struct local_attachment *attachment) {
    struct dma_file *known = (struct dma_file *)attachment;
    for (size_t index = 0; index < GDS_DRIVER_COUNT; index++) {
        if (known->drivers[index].is_attached && !gds_is_inherited()) {
            gds_drivers[index]->detach(&known->drivers[index].handle);
            gds_release(gds_drivers[index]);
        }
    }
    free(known);
}

/* NULL when out of memory. */
static struct dma_file *dma_file_of(const struct dma_use *use) {
    struct local_attachment *found = *use->attachment;
    struct dma_file *fresh = found ? NULL : calloc(1, sizeof *fresh);
    if (!fresh)
        return (struct dma_file *)found;
    fresh->base.release = release;
    pthread_mutex_init(&fresh->mutex, NULL);
    if (atomic_compare_exchange_strong(use->attachment, &found, &fresh->base))
        return fresh;
    free(fresh);
    return (struct dma_file *)found;
}

/* A file beyond the descriptor budget has no descriptor to stay attached by. */
static bool keeps_handle(const struct dma_use *use) {
    return use->file && use->file->buffered >= 0;
}

/* Needs the lock. The volume comes first, since a hopeless one is not worth opening the driver. */
static bool attach(const struct dma_use *use, struct dma_file *known, struct gds_handle *handle,
                   struct refusal *refusal) {
    struct driver_state *state = &known->drivers[gds_driver_index(use->driver)];
    struct stat about = {0};
    if (!use->file) /* a link may lead to another volume */
        fstat(handle->descriptor, &about);
    if (!known->has_volume || about.st_dev != known->device)
        volume_describe(handle->descriptor, &known->volume);
    known->device = about.st_dev;
    known->has_volume = true;
    if ((!use->is_forced && !use->driver->check_volume(&known->volume, refusal)) ||
        !gds_client_open(use->client, use->driver, use->is_forced, refusal))
        return false;
    if (state->is_attached) {
        *handle = state->handle;
        return true;
    }
    if (!use->driver->attach(handle, &known->volume, refusal))
        return false;
    if (keeps_handle(use)) {
        gds_retain(use->driver);
        state->handle = *handle;
        state->is_attached = true;
    }
    return true;
}

bool dma_file_borrow(const struct dma_use *use, struct gds_handle *handle,
                     struct refusal *refusal) {
    struct dma_file *known = dma_file_of(use);
    duct_error error = {.message = "out of host memory"};
    *handle = (struct gds_handle){.descriptor = use->descriptor};
    if (!known || (use->file && local_borrow(use->file, LOCAL_DIRECT, &handle->descriptor, &error)))
        return REFUSE(refusal, REFUSAL_IO_FAILED, "%s", error.message);
    pthread_mutex_lock(&known->mutex);
    bool is_attached = (use->is_forced || !dma_file_is_excluded(use, refusal)) &&
                       attach(use, known, handle, refusal);
    pthread_mutex_unlock(&known->mutex);
    if (!is_attached) {
        if (use->file)
            local_give_back(use->file, handle->descriptor);
        return false;
    }
    if (use->is_forced || !handle->no_dma_reason.code)
        return true;
    *refusal = handle->no_dma_reason;
    dma_file_give_back(use, handle);
    return false;
}

void dma_file_give_back(const struct dma_use *use, struct gds_handle *handle) {
    if (!keeps_handle(use))
        use->driver->detach(handle);
    if (use->file)
        local_give_back(use->file, handle->descriptor);
}

void dma_file_exclude(const struct dma_use *use, const struct refusal *refusal) {
    struct dma_file *known = dma_file_of(use);
    if (!known)
        return;
    struct driver_state *state = &known->drivers[gds_driver_index(use->driver)];
    pthread_mutex_lock(&known->mutex);
    if (!state->is_excluded)
        state->refusal = *refusal;
    state->is_excluded = true;
    pthread_mutex_unlock(&known->mutex);
}

bool dma_file_is_excluded(const struct dma_use *use, struct refusal *refusal) {
    const struct dma_file *known = (struct dma_file *)*use->attachment;
    size_t index = gds_driver_index(use->driver);
    bool is_excluded = known && known->drivers[index].is_excluded;
    if (is_excluded)
        *refusal = known->drivers[index].refusal;
    return is_excluded;
}

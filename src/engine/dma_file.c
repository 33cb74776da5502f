#include "engine/dma_file.h"

#include <stdlib.h>

struct dma_file {
    struct local_attachment base;
    pthread_mutex_t mutex;
    struct volume volume;
    bool has_volume;
    struct bond {
        bool is_attached;
        struct gds_handle handle;
        atomic_bool is_shunned;
        struct refusal refusal; /* fixed once it is */
    } bonds[GDS_DRIVER_COUNT];
};

static void release(struct local_attachment *attachment) {
    struct dma_file *known = (struct dma_file *)attachment;
    for (size_t index = 0; index < GDS_DRIVER_COUNT; index++) {
        if (known->bonds[index].is_attached && !gds_is_inherited()) {
            gds_drivers[index]->detach(&known->bonds[index].handle);
            gds_let_go(gds_drivers[index]);
        }
    }
    free(known);
}

/* NULL when out of memory. */
static struct dma_file *dma_file_of(struct local_file *file) {
    struct local_attachment *found = file->attachment;
    struct dma_file *fresh = found ? NULL : calloc(1, sizeof *fresh);
    if (!fresh)
        return (struct dma_file *)found;
    fresh->base.release = release;
    pthread_mutex_init(&fresh->mutex, NULL);
    if (atomic_compare_exchange_strong(&file->attachment, &found, &fresh->base))
        return fresh;
    free(fresh);
    return (struct dma_file *)found;
}

/* A file beyond the descriptor budget has no descriptor to stay attached by. */
static bool keeps_handle(const struct dma_use *use) {
    return use->file->buffered >= 0;
}

/* Needs the lock. The volume comes first, since a hopeless one is not worth opening the driver. */
static bool attach(const struct dma_use *use, struct dma_file *known, struct gds_handle *handle,
                   struct refusal *refusal) {
    struct bond *bond = &known->bonds[gds_driver_index(use->driver)];
    if (!known->has_volume)
        volume_describe(handle->descriptor, &known->volume);
    known->has_volume = true;
    if ((!use->is_forced && !use->driver->foresee_volume(&known->volume, refusal)) ||
        !gds_client_open(use->client, use->driver, use->is_forced, refusal))
        return false;
    if (bond->is_attached) {
        *handle = bond->handle;
        return true;
    }
    if (!use->driver->attach(handle, &known->volume, refusal))
        return false;
    if (keeps_handle(use)) {
        gds_hold_again(use->driver);
        bond->handle = *handle;
        bond->is_attached = true;
    }
    return true;
}

bool dma_file_borrow(const struct dma_use *use, struct gds_handle *handle,
                     struct refusal *refusal) {
    struct dma_file *known = dma_file_of(use->file);
    duct_error error = {.message = "out of host memory"};
    *handle = (struct gds_handle){0};
    if (!known || local_borrow(use->file, LOCAL_DIRECT, &handle->descriptor, &error))
        return REFUSE(refusal, OBSTACLE_IO_FAILED, "%s", error.message);
    pthread_mutex_lock(&known->mutex);
    bool is_attached = (use->is_forced || !dma_file_is_shunned(use, refusal)) &&
                       attach(use, known, handle, refusal);
    pthread_mutex_unlock(&known->mutex);
    if (!is_attached) {
        local_give_back(use->file, handle->descriptor);
        return false;
    }
    if (use->is_forced || !handle->doubt.obstacle)
        return true;
    *refusal = handle->doubt;
    dma_file_give_back(use, handle);
    return false;
}

void dma_file_give_back(const struct dma_use *use, struct gds_handle *handle) {
    if (!keeps_handle(use))
        use->driver->detach(handle);
    local_give_back(use->file, handle->descriptor);
}

void dma_file_shun(const struct dma_use *use, const struct refusal *refusal) {
    struct dma_file *known = dma_file_of(use->file);
    if (!known)
        return;
    struct bond *bond = &known->bonds[gds_driver_index(use->driver)];
    pthread_mutex_lock(&known->mutex);
    if (!bond->is_shunned)
        bond->refusal = *refusal;
    bond->is_shunned = true;
    pthread_mutex_unlock(&known->mutex);
}

bool dma_file_is_shunned(const struct dma_use *use, struct refusal *refusal) {
    const struct dma_file *known = (struct dma_file *)use->file->attachment;
    size_t index = gds_driver_index(use->driver);
    bool is_shunned = known && known->bonds[index].is_shunned;
    if (is_shunned)
        *refusal = known->bonds[index].refusal;
    return is_shunned;
}

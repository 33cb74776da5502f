/* A local file's handles in the GPUDirect Storage drivers, which stay open until the file
 * closes. */
#pragma once

#include "gds/client.h"
#include "store/local/file.h"

struct dma_use {
    struct gds_client *client;
    const struct gds_driver *driver;
    struct local_file *file; /* or NULL, for the file of a chunk, which is opened for each read */
    _Atomic(struct local_attachment *) *attachment; /* the file's, or one for all a job's chunks */
    int descriptor;                                 /* of a chunk's file */
    bool is_forced; /* or else only a handle that promises DMA will do */
};

/* Opens the driver if need be, so it may take seconds. Needs a current context. */
bool dma_file_borrow(const struct dma_use *use, struct gds_handle *handle, struct refusal *refusal);
void dma_file_give_back(const struct dma_use *use, struct gds_handle *handle);

/* Stops route `auto` from using this driver for this file. */
void dma_file_exclude(const struct dma_use *use, const struct refusal *refusal);

/* Never waits. */
bool dma_file_is_excluded(const struct dma_use *use, struct refusal *refusal);

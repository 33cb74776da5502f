/* A snapshot: the first half of a save's transfers, from the sources straight into memory that
 * stays put. It is a job of its own, so it waits for no disk, and its future says when the sources
 * are free. Messages of the functions here name no file. */
#pragma once

#include "engine/job.h"
#include "transform/checksum.h"

/* A source that is copied after the call has returned. Its CRC at the call shows any change. */
struct deferral {
    const char *label;
    struct checksum at_call;
    atomic_bool is_unsummed; /* the kernels could not run, so the call must wait for the copy */
};

/* Fails unless `crc` is the one at the call. */
duct_status deferral_check(const struct deferral *deferral, uint32_t crc, duct_error *error);

struct snapshot_copy {
    /* The source: `data`, or else an object and the host's channel. */
    struct channel *channel;
    const unsigned char *data;
    struct store_object *object;
    uint64_t position, nbytes;

    struct deferral *deferral; /* or NULL */
    uint64_t bytes_after;      /* of the source, if it is only summed */

    unsigned char *to;      /* NULL to take the deferral's CRC */
    struct pool_slab *slab; /* that holds `to`; NULL if that is on the source's GPU */
    struct channel *pinner; /* a GPU's channel through which to pin the slab, or NULL */
};

/* NULL when out of memory. */
struct plan *snapshot_plan_create(void);

duct_status snapshot_plan_add(struct plan *plan, struct snapshot_copy copy, duct_error *error);

/* Call after the last copy. The job is of the kind JOB_SNAPSHOT. */
duct_status snapshot_plan_seal(struct plan *plan, struct job *job, duct_error *error);

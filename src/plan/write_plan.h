/* Turns writes into transfers: in the files' order, neighbours merged, and cut so that each is
 * whole grains or lies within one. */
#pragma once

#include "engine/transfer.h"
#include "transform/checksum.h"

/* It need be filled in only by the time of the first transfer. */
struct write_target {
    struct store_object *object;
    size_t grain;
};

struct write_item {
    const struct write_target *target;
    uint64_t offset, nbytes;
    /* The source: `data`, or else an object and the host's channel. */
    struct channel *channel;
    const unsigned char *data;
    struct store_object *object;
    uint64_t position;
    struct checksum *checksum; /* or NULL */
    uint64_t bytes_after;      /* that the checksum also covers */
    struct deferral *deferral; /* or NULL. If it has one, it also has a checksum */
    bool is_stable;            /* the source stays as it is until the job ends */
};

/* Cuts the first `nbytes` off the item, and returns them. */
struct write_item write_item_split(struct write_item *item, uint64_t nbytes);

struct write_plan;

/* NULL when out of memory. */
struct write_plan *write_plan_create(void);
struct plan *write_plan_base(struct write_plan *plan);

/* Messages name no file. */
duct_status write_plan_add(struct write_plan *plan, const struct write_item *item,
                           duct_error *error);

/* Call after the last item. Fails if two overlap in their file. */
duct_status write_plan_seal(struct write_plan *plan, duct_error *error);

/* Orders items as they lie in the files, for qsort. */
int write_item_compare(const void *left, const void *right);

/* Of the items that are not stable. The two calls below count only these. */
uint64_t write_plan_unstable_bytes(const struct write_plan *plan);

/* `on_written` will run once every byte has been written. Call this before the plan starts. */
void write_plan_notify(struct write_plan *plan, void (*on_written)(void *context), void *context);

/* Waits until every byte has been written, or the job is stopping. False if the thread should stop
 * first. The thread must have a stop flag (see base/thread.h), or it would not notice the job's. */
bool write_plan_wait(struct write_plan *plan, const atomic_bool *job_is_stopping);

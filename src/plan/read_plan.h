/* What the plans of loads share: taking requests, and telling when each has arrived. */
#pragma once

#include "catalog/sharding.h"
#include "engine/transfer.h"

#include <stdatomic.h>

struct read_plan {
    struct plan base;
    /* Checks the request against the tensor. `channel` may be NULL if the destination is empty.
     * For thin lists it must be the host's. The cast stands for the request's `dtype`.
     * Messages name neither the file nor the tensor. */
    duct_status (*add)(struct read_plan *plan, const struct catalog_tensor *tensor,
                       const duct_request *request, struct cast cast, size_t index,
                       struct channel *channel, duct_error *error);
    /* Follows the last request. Announces the empty ones, and puts the rest in order. */
    void (*seal)(struct read_plan *plan);
    duct_tensor_callback *on_tensor;
    void *user;
    /* The shards that the requests need. The caller opens their archives before `seal`. */
    struct shard_read *shard_reads;
    size_t shard_read_count, shard_read_capacity;
    struct arena arena;
};

/* The index of a request that `on_tensor` is not to hear of. */
#define UNANNOUNCED SIZE_MAX

struct awaited {
    const struct catalog_tensor *tensor; /* NULL for a raw range */
    size_t index;
    atomic_uint_fast64_t missing_bytes;
    struct awaited *whole; /* of one shard or point: the request's, which counts in its place */
};

/* Announces the request if these were its last bytes. */
static inline void read_plan_count(const struct read_plan *plan, struct awaited *awaited,
                                   uint64_t nbytes) {
    awaited = awaited->whole ? awaited->whole : awaited;
    if (atomic_fetch_sub(&awaited->missing_bytes, nbytes) == nbytes && plan->on_tensor &&
        awaited->index != UNANNOUNCED)
        plan->on_tensor(plan->user, awaited->index, &awaited->tensor->info);
}

/* The `arrived` of a plan whose pieces have a `struct awaited` as their owner. */
static inline void read_plan_note_arrival(struct plan *plan, const struct transfer *transfer) {
    for (size_t index = 0; index < transfer->memory.count; index++) {
        const struct piece *piece = &transfer->memory.pieces[index];
        read_plan_count((struct read_plan *)plan, piece->owner, piece_bytes(piece));
    }
}

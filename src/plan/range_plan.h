/* Turns reads into transfers: in storage order, small neighbours merged, large tensors cut. */
#pragma once

#include "plan/read_plan.h"

/* For at most `capacity` requests; NULL when out of memory. */
struct read_plan *range_plan_create(size_t capacity);

/* A range of the plan's one raw file. */
void range_plan_add_raw(struct read_plan *reads, struct store_object *object, uint64_t offset,
                        uint64_t nbytes, void *data, struct channel *channel);

/* How many separate stretches of the file the sealed raw ranges make. */
uint64_t range_plan_run_count(const struct read_plan *reads);

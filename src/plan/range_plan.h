/* Turns reads into transfers: in storage order, small neighbours merged, large tensors cut. */
#pragma once

#include "catalog/catalog.h"
#include "engine/transfer.h"

struct range_plan;

/* For at most `capacity` requests. NULL when out of memory. */
struct range_plan *range_plan_create(size_t capacity, duct_tensor_callback *on_tensor, void *user);

struct plan *range_plan_base(struct range_plan *plan);

/* Checks the request against the tensor. `channel` may be NULL if the destination is empty.
 * Messages name neither the file nor the tensor. */
duct_status range_plan_add(struct range_plan *plan, const struct catalog_tensor *tensor,
                           const duct_request *request, size_t index, struct channel *channel,
                           duct_error *error);

/* A range of the plan's one raw file. */
void range_plan_add_raw(struct range_plan *plan, struct store_object *object, uint64_t offset,
                        uint64_t nbytes, void *data, struct channel *channel);

/* Call after the last request. Announces the empty ones, and puts the rest in order. */
void range_plan_seal(struct range_plan *plan);

/* How many separate stretches of the file the sealed raw ranges make. */
uint64_t range_plan_run_count(const struct range_plan *plan);

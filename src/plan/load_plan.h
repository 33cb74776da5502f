/* Turns requests into transfers: in storage order, small neighbours merged, large tensors cut. */
#pragma once

#include "catalog/catalog.h"
#include "engine/transfer.h"

struct load_plan;

/* For at most `capacity` requests. NULL when out of memory. */
struct load_plan *load_plan_create(size_t capacity, duct_tensor_callback *on_tensor, void *user);

struct plan *load_plan_base(struct load_plan *plan);

/* Checks the request against the tensor. `channel` may be NULL if the destination is empty.
 * Messages name neither the file nor the tensor. */
duct_status load_plan_add(struct load_plan *plan, const struct catalog_tensor *tensor,
                          const duct_request *request, size_t index, struct channel *channel,
                          duct_error *error);

/* Call after the last request. Announces the empty ones, and puts the rest in order. */
void load_plan_seal(struct load_plan *plan);

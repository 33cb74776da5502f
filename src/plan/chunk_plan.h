/* Turns reads of chunked tensors into transfers, on demand. Whatever a batch wants of one chunk
 * goes into one transfer, as do small neighbours in a shard. */
#pragma once

#include "catalog/catalog.h"
#include "engine/transfer.h"

struct chunk_plan;

/* These are as for a range_plan. A request without data only has its chunks checked. */
struct chunk_plan *chunk_plan_create(size_t capacity, duct_tensor_callback *on_tensor, void *user);
struct plan *chunk_plan_base(struct chunk_plan *plan);
duct_status chunk_plan_add(struct chunk_plan *plan, const struct catalog_tensor *tensor,
                           const duct_request *request, size_t index, struct channel *channel,
                           duct_error *error);
void chunk_plan_seal(struct chunk_plan *plan);

/* Turns reads of chunked tensors into transfers, on demand. Whatever a batch wants of one chunk
 * goes into one transfer, as do small neighbours in a shard. */
#pragma once

#include "plan/read_plan.h"

/* For at most `capacity` requests; NULL when out of memory. A request without data only has its
 * chunks checked. */
struct read_plan *chunk_plan_create(size_t capacity);

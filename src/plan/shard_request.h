/* What a request of a sharded tensor asks of each shard. */
#pragma once

#include "base/limits.h"
#include "catalog/sharding.h"
#include "transform/cast.h"

struct shard_request {
    duct_request request; /* as if the shard were a tensor; it points to the arrays below */
    duct_slice slices[LIMIT_RANK];
    int64_t strides[LIMIT_RANK];
};

/* The request must have been checked, and select something. False if none of it is in the shard. */
bool shard_request_make(const duct_tensor *info, const duct_request *request, struct cast cast,
                        const struct tensor_shard *shard, struct shard_request *result);

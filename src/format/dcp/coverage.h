#pragma once

#include "catalog/sharding.h"

/* Fails unless each element of the tensor lies in exactly one shard. It must have elements. The
 * work is taken from `steps_left`. Messages name neither the checkpoint nor the tensor. */
duct_status coverage_check(const struct sharding *sharding, uint64_t *steps_left,
                           duct_error *error);

/* A sharded tensor as one object that holds its values in C order, for conversions. Loads read the
 * shards themselves. */
#pragma once

#include "catalog/sharding.h"

/* If `is_checked`, reads fail once a CRC is found not to match. The object lives in the arena, and
 * needs no closing. NULL when out of memory. */
struct store_object *joined_view_create(struct arena *arena, const struct sharding *sharding,
                                        const duct_tensor *info, bool is_checked);

/* Stored elements, presented as an object that holds them in another dtype. */
#pragma once

#include "codec/cast.h"
#include "store/store.h"

/* The first element is at `start` in both. The object lives in the arena, and needs no closing.
 * NULL when out of memory. */
struct store_object *cast_view_create(struct arena *arena, struct store_object *source,
                                      uint64_t start, uint64_t nbytes, struct cast cast);

/* Stored elements, presented as an object that holds them in another dtype. */
#pragma once

#include "store/store.h"
#include "transform/masked_cast.h"

/* The first element is at `start` in both. The object lives in the arena, and needs no closing.
 * NULL when out of memory. With a `mask`, which must outlive it, the cast is masked_cast_elements,
 * and a value that is too large fails the read. */
struct store_object *cast_view_create(struct arena *arena, struct store_object *source,
                                      uint64_t start, uint64_t nbytes, struct cast cast,
                                      const struct mask *mask);

/* Casts elements that have been read by other means, as a read of the view would. */
duct_status cast_view_apply(const struct store_object *object, unsigned char *to,
                            const unsigned char *from, size_t count, duct_error *error);

/* Makes such a value fail the reads of a view without a mask too. Passes over any other object. */
void cast_view_refuse_overflow(struct store_object *object);

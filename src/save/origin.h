/* Where the elements of a tensor to be saved are. Messages name neither it nor a file. */
#pragma once

#include "base/arena.h"
#include "engine/batch_builder.h"

/* They are dense in memory, or in an object that gives them in C order. */
struct origin {
    struct channel *channel;
    const unsigned char *data;
    struct store_object *object;
    uint64_t position;
    /* With the dtype and the shape, tells which tensors have the same elements. */
    const void *identity;
    const int64_t *strides;
    struct deferral *deferral;   /* NULL if it is to be copied at once */
    struct chunked_array *array; /* that `object` is, or is a cast of; or NULL */
    const uint64_t *shard_shape; /* that the caller asks for, or NULL */
};

/* Checks the source's dtype and shape, and gives its size. */
duct_status origin_measure(const duct_source *source, uint64_t *nbytes, duct_error *error);

/* For a source that is not empty. Makes the builder wait for its stream. */
duct_status origin_find(struct batch_builder *builder, struct arena *arena,
                        const duct_source *source, struct origin *origin, duct_error *error);

/* Gives an origin that was found its deferral, if the source asks for one and can have it. */
duct_status origin_defer(struct arena *arena, const duct_source *source, struct origin *origin,
                         duct_error *error);

/* Closes what origin_find opened. Takes any origin. */
void origin_close(const struct origin *origin);

/* Host memory that stands in for a destination on a GPU, where that would be filled by many short
 * copies. The job's last step copies each over. */
#pragma once

#include "base/buffer_pool.h"
#include "engine/job.h"

/* A zeroed list is empty. */
struct mirror {
    struct mirror *next;
    struct channel *channel;
    const duct_tensor *tensor;
    size_t index; /* of its request */

    /* Its own. */
    struct pooled_buffer memory;
    unsigned char *destination;
    uint64_t nbytes;
    struct arrangement arrangement; /* of the destination */
    uint64_t shape[];               /* and then the strides */
};

/* Adds one to the list, and points the request to it. `destination` describes the request's, which
 * must not be empty. NULL when out of memory. */
struct mirror *mirror_add(struct mirror **list, const struct arrangement *destination,
                          duct_request *request);

/* Blocks until all have arrived. Comes after the job's transfers, and so after its streams. */
duct_status mirrors_upload(const struct mirror *list, duct_future *future, duct_error *error);

/* Frees those that were added after `kept`, which may be NULL. */
void mirrors_free(struct mirror **list, const struct mirror *kept);

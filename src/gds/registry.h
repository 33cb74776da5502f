/* The GPU buffers that the program has registered: process-wide, and counted. A driver enlists one
 * when it first moves a block of it. */
#pragma once

#include "gds/driver.h"

struct registration;

duct_status registry_add(void *data, uint64_t nbytes, duct_error *error);

/* Says whether `data` was registered. The last removal waits until all have been given back. */
bool registry_remove(const void *data);

/* The enlisted region that holds all of this memory, or NULL. Needs a hold and a context. */
struct registration *registry_borrow(const struct gds_driver *driver, const unsigned char *data,
                                     size_t length, struct gds_region *region);
void registry_give_back(struct registration *registration);

/* Whether the driver has enlisted any of this memory, and so would not take it as a stranger. */
bool registry_overlaps(const struct gds_driver *driver, const unsigned char *data, size_t length);

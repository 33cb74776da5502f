/* GPU memory that a driver has enlisted. It holds the driver open. */
#pragma once

#include "gds/driver.h"

struct gds_mapping {
    const struct gds_driver *driver; /* NULL while nothing is enlisted */
    struct gds_region region;
    unsigned long long allocation;
};

/* Enlists as much of the memory as the driver's alignment allows. Needs a hold and a context. */
bool gds_mapping_make(struct gds_mapping *mapping, const struct gds_driver *driver, void *data,
                      size_t length, struct refusal *refusal);

/* Whether its memory has been freed, also if another allocation has its address now. */
bool gds_mapping_is_stale(const struct gds_mapping *mapping);

void gds_mapping_undo(struct gds_mapping *mapping);

/* What gds_mapping_make would enlist, which may be nothing. */
struct gds_region gds_aligned_part(const struct gds_driver *driver, void *data, size_t length);

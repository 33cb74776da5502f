/* Storage-to-GPU DMA. A driver is a table of functions, and a line in driver.c. Functions that
 * return false fill in a refusal. */
#pragma once

#include "base/volume.h"
#include "gds/refusal.h"

#include <sys/types.h>
#include <tensorduct.h>

/* A descriptor opened with O_DIRECT, as a driver knows it. */
struct gds_handle {
    int descriptor;
    void *token;
    duct_dma dma;
    struct refusal doubt; /* why DMA is not expected, if it is not */
};

/* GPU memory within one allocation. */
struct gds_region {
    unsigned char *base;
    size_t length;
    int gpu;          /* as CUDA numbers them */
    int physical_gpu; /* the driver's own */
};

struct gds_request {
    bool is_write;
    const struct gds_handle *handle;
    uint64_t file_offset;
    const struct gds_region *region;
    size_t region_offset, length;
};

struct gds_driver {
    duct_route route;
    size_t region_alignment; /* of an enlisted region's base and length */
    bool takes_any_region;   /* also one that was not enlisted */
    bool delists_freed;      /* or else it must not be told of memory that is gone */

    /* Whether the machine, and a volume, could do DMA. These take microseconds and load nothing. */
    bool (*foresee)(struct refusal *refusal);
    bool (*foresee_volume)(const struct volume *volume, struct refusal *refusal);

    /* Called through the functions below, one at a time. */
    bool (*load)(struct refusal *refusal);
    bool (*open)(const duct_engine_options *settings, struct refusal *refusal);
    void (*close)(void);

    /* The rest need a hold on the driver, and a current context. */
    bool (*attach)(struct gds_handle *handle, const struct volume *volume, struct refusal *refusal);
    void (*detach)(struct gds_handle *handle);
    bool (*enlist)(struct gds_region *region, struct refusal *refusal);
    void (*delist)(const struct gds_region *region);
    /* Returns the bytes moved from the start of the request, perhaps too few, or else -1. */
    ssize_t (*move)(const struct gds_request *request, struct refusal *refusal);
};

enum { GDS_DRIVER_COUNT = 2 };

extern const struct gds_driver cufile_driver, fgds_driver;
extern const struct gds_driver *const gds_drivers[GDS_DRIVER_COUNT];

/* NULL for a route that is none of theirs. */
const struct gds_driver *gds_driver_of(duct_route route);
size_t gds_driver_index(const struct gds_driver *driver);

/* Finds the driver's library, without opening the driver. */
bool gds_load(const struct gds_driver *driver, struct refusal *refusal);

/* A driver is open while anyone in the process holds it, with the settings of the first. The
 * first needs a current context. */
bool gds_hold(const struct gds_driver *driver, const duct_engine_options *settings,
              struct refusal *refusal);
void gds_hold_again(const struct gds_driver *driver);
void gds_let_go(const struct gds_driver *driver);

/* Whether the drivers' state, locks included, is a parent process's. If not, it becomes ours. */
bool gds_is_inherited(void);

#pragma once

#include "catalog/catalog.h"

#include <stdatomic.h>

struct duct_checkpoint {
    atomic_int references; /* the caller's, and one for each load */
    duct_engine *engine;
    struct catalog catalog;
    size_t path_count; /* that were given */
    char path[];
};

/* Reads each Zarr node's own metadata in a bucket too, since the consolidated may be behind. */
duct_status checkpoint_open_for_writing(const char *path, const duct_open_options *options,
                                        duct_checkpoint **checkpoint, duct_error *error);

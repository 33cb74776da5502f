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

/* Sweeping the block size, the depth and the threads, one after the other. */
#pragma once

#include "diagnose/document.h"
#include "diagnose/rates.h"

/* Needs the pattern in the file. `route` is the one that bypasses the page cache, or DEFAULT. */
duct_status tune(const struct rig *rig, duct_route route, json_object *tuning, duct_error *error);

#pragma once

#include "catalog/catalog.h"

/* Keeps what lies in the part, and takes the prefix off its names. Fails, listing the parts that
 * exist, if no tensor does. Messages call the checkpoint `path`. */
duct_status format_take_part(struct catalog *catalog, const char *part, const char *path,
                             duct_error *error);

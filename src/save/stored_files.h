/* Finds out which files of a Zarr array exist, or which chunks a table has, so that a conversion
 * need not ask for the others. */
#pragma once

#include "catalog/catalog.h"
#include "decode/chunked_array.h"
#include "save/number_set.h"
#include "save/tiling.h"

/* Its groups are the array's files. */
struct tiling stored_files_tiling(const struct chunked_array *array);

/* Gives the numbers of those groups. It gives all if the store cannot be listed, or if there are
 * too few for that to pay. Free the set also after a failure. */
duct_status stored_files_list(const struct catalog *catalog, const struct chunked_array *array,
                              struct number_set *files, duct_error *error);

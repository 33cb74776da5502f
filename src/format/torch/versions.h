/* The versions of modules: a state_dict's attribute `_metadata`, from which load_state_dict decides
 * whether to migrate a module's values. They are held as the text of a JSON object, with an entry
 * for each module's path. Messages do not name the file. */
#pragma once

#include "base/bytes.h"
#include "catalog/catalog.h"
#include "format/torch/pickle.h"

/* Adds a state_dict's versions to the catalog. `prefix` is the state_dict's name in the pickle.
 * What JSON cannot hold is left out, and sets `not_carried`. `spent` counts the work for one
 * pickle, and starts at 0. */
duct_status versions_read(struct catalog *catalog, const char *prefix, struct pickle_value metadata,
                          size_t *spent, duct_error *error);

/* Keeps the versions of the modules in the part, under their paths within it. */
duct_status versions_take_part(struct catalog *catalog, const char *part, duct_error *error);

/* Appends the opcodes that make the dictionary. */
duct_status versions_pickle(const char *versions, struct bytes *out, duct_error *error);

/* Whether dropping the versions could change the values that a module loads. */
bool versions_matter(const struct catalog *catalog);

/* How the CF conventions, as xarray applies them, interpret the arrays of a Zarr store. Messages
 * name no file. */
#pragma once

#include "base/bytes.h"
#include "catalog/catalog.h"
#include "transform/masked_cast.h"

struct cf_variable {
    const char *attributes; /* the stored attributes, translated to version 3; or NULL */
    const char *encoding;   /* an attribute without which its values are misread; or NULL */
    bool must_stay_exact;   /* a coordinate, a time, or packed */
    struct mask mask;
};

/* Whether any of its arrays names its dimensions, as xarray needs. */
bool cf_is_dataset(const struct catalog *catalog);

/* Reads a float's _FillValue as xarray writes it in version 3. Accepts NULL. */
bool cf_parse_base64(const char *text, double *value);

/* Fills one variable for each tensor. The strings are in the arena or the catalog. */
duct_status cf_describe(const struct catalog *catalog, struct arena *arena,
                        struct cf_variable *variables, duct_error *error);

/* Prints a version 2 array's attributes, which may be NULL, except those that version 3 has
 * metadata fields for. If `key` is not NULL, it is set to `value`, which is JSON. */
void cf_print_for_version_3(struct bytes *text, const char *attributes, const char *key,
                            const char *value);

/* The documents of an array that is being created. Messages name no file. */
#pragma once

#include "base/bytes.h"

#include <tensorduct.h>

/* `attributes` gets version 2's second document, and is left empty in version 3. */
duct_status new_array_describe(const duct_array_options *options, bool is_v2,
                               struct bytes *document, struct bytes *attributes, duct_error *error);

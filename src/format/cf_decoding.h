/* What xarray's `mask_and_scale` makes of an array's attributes. Messages name no file. */
#pragma once

#include "catalog/catalog.h"
#include "transform/cast.h"

/* The cast that decodes the tensor to `to`. What it points to is in the arena. */
duct_status cf_decoding_cast(const struct catalog_tensor *tensor, duct_dtype to,
                             struct arena *arena, struct cast *cast, duct_error *error);

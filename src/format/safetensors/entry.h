/* One tensor's entry in a safetensors header. */
#pragma once

#include "catalog/catalog.h"
#include "format/json_members.h"

/* Fills the dtype, shapes and size, and the chunk's range counted from the start of the data.
 * Messages name neither the file nor the tensor. */
duct_status safetensors_read_entry(struct json_reader *reader, struct json_span text,
                                   struct arena *arena, struct catalog_tensor *tensor,
                                   duct_error *error);

/* Such as "BF16". NULL for a dtype that the format lacks. */
const char *safetensors_type_name(duct_dtype dtype);
bool safetensors_has_type(const char *name);

/* An index file: JSON whose "weight_map" says which file beside it holds each tensor. */
#pragma once

#include "format/format.h"

extern const struct format index_format;

/* Added to the name that a set has in place of a single file. */
#define INDEX_ENDING ".index.json"

/* Lists the files that an index names, without opening them. Free the listing also on failure. */
duct_status index_list_files(const char *path, struct store_listing *files, duct_error *error);

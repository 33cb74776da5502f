/* An index file: JSON whose "weight_map" says which file beside it holds each tensor. */
#pragma once

#include "format/format.h"
#include "format/shard_name.h"

extern const struct format index_format;

/* Appended to the single file's name to make the name of the index. */
#define INDEX_ENDING ".index.json"

/* Convert between a single file's name and its index's. index_whole returns any other name
 * unchanged. */
struct file_name index_name(const char *whole);
struct file_name index_whole(const char *name);

/* Lists the files that an index names, without opening them. Free the listing even on failure. */
duct_status index_list_files(struct remote *remote, const char *path, struct store_listing *files,
                             duct_error *error);

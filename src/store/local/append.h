/* Files on mounts that only append, such as mountpoint-s3 and HDFS. */
#pragma once

#include "store/local/temp_dir.h"
#include "store/part_stream.h"

/* Whether its file system refuses a write anywhere but at a file's end. */
bool temp_dir_only_appends(const struct temp_dir *temp_dir);

/* temp_dir_begin, for a part stream. */
duct_status temp_dir_begin_appending(const struct temp_dir *temp_dir, const char *file_name,
                                     struct part_sink **sink, duct_error *error);

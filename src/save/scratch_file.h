/* A file without a name, for values on their way to other chunks. */
#pragma once

#include "store/object.h"

/* It lies in `folder`, or in memory if that is NULL. It can be read and put to, and store_close
 * removes it. Messages name `path`, which must outlive it. */
duct_status scratch_file_open(const char *folder, const char *path, struct store_object **object,
                              duct_error *error);

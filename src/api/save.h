#pragma once

#include <tensorduct.h>

/* Also checks that the path is one that can be written. */
duct_status import_save_options(const char *path, const duct_save_options *theirs,
                                duct_save_options *ours, duct_error *error);

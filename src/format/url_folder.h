/* Opening a folder behind a URL in few round trips. */
#pragma once

#include "catalog/catalog.h"

/* Sets `is_found` if the folder holds a checkpoint, even a damaged one. */
duct_status url_folder_open(const char *url, struct catalog *catalog, bool *is_found,
                            duct_error *error);

/* A zip archive as a folder, whose members are located only when they are fetched. */
#pragma once

#include "format/zip/zip_reader.h"
#include "store/fetch.h"

/* A member's name without any "/" or "./" before it. */
const char *zip_member_path(const struct zip_member *member);

/* Archivers on Windows may separate folders with backslashes. */
#define ZIP_SEPARATORS "/\\"

/* Makes the catalog's folder of a listed archive that is a whole file. It holds the members whose
 * paths start with the first `root_length` bytes of `root`. Of several with one name, the last
 * counts. */
duct_status zip_folder_open(const struct zip *zip, const char *root, size_t root_length,
                            struct catalog *catalog, duct_error *error);

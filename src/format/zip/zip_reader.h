/* The members of a zip archive, which may lie inside a larger file. Messages name the file. */
#pragma once

#include "catalog/catalog.h"
#include "decode/scratch.h"

struct zip_member {
    const char *name;
    uint64_t offset; /* of its stored bytes, in the file; until it is located, of its header */
    uint64_t stored_bytes, nbytes;
    uint32_t crc32;
    bool is_deflated, is_link;
    /* zip_prepare sets the rest. */
    struct scratch *deflated; /* or NULL */
    struct chunk contents;    /* decoded */
    /* Both are NULL if the CRC is 0. Reading `checked_object` reads the contents and adds them to
     * the check. */
    struct crc_check *check;
    struct store_object *checked_object;
};

struct zip {
    struct zip_member
        *members; /* by name once prepared, and until then as the directory has them */
    size_t count;
    struct chunk archive;
    uint64_t directory_offset; /* from the archive's start */
    bool has_leftover;         /* the directory goes on after its last entry */
};

/* Whether these are the first bytes of an archive, which may be empty. */
bool zip_starts_with(const char *bytes, size_t length);

/* The number of threads that is worth starting for one small read of each member. */
unsigned zip_reading_threads(const struct store_object *file, size_t members);

/* Reads only the directory. The members are allocated in the catalog's arena. */
duct_status zip_list(struct chunk archive, struct catalog *catalog, struct zip *zip,
                     duct_error *error);

/* Locates every member of a listed archive, and records its byte range in the catalog. */
duct_status zip_prepare(struct zip *zip, struct catalog *catalog, duct_error *error);

/* Does both. */
duct_status zip_open(struct chunk archive, struct catalog *catalog, struct zip *zip,
                     duct_error *error);

/* Finds where the stored bytes of a listed member start, by its local header. They must end by
 * `end`. Both count from the archive's start. `header` is NULL, or has the bytes from the header
 * to `end`, which are then not read again. */
duct_status zip_locate(const struct zip *zip, const struct zip_member *member, const char *header,
                       uint64_t end, uint64_t *start, duct_error *error);

/* Reads a whole member and appends a NUL. The caller frees the text. A CRC mismatch does not fail
 * here: catalog_check_crcs reports it later. */
duct_status zip_read_text(const struct zip_member *member, char **text, duct_error *error);

/* Makes loads of the tensor count towards its member's CRC. The tensor's chunk must be final. False
 * when out of memory. */
bool zip_cover_tensor(const struct zip_member *member, struct catalog *catalog,
                      struct catalog_tensor *tensor);

const struct zip_member *zip_find(const struct zip *zip, const char *name);

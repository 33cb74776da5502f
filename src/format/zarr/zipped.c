#include "format/zarr/zipped.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "format/zarr/zarr.h"
#include "format/zip/zip_folder.h"

/* The start of a member's path, up to its last separator. */
struct parent {
    const char *path;
    size_t length;
};

/* Has no path unless the member is Zarr's metadata. */
static struct parent node_of(const struct zip_member *member) {
    static const char *const documents[] = {"zarr.json", ".zarray", ".zgroup", ".zmetadata"};
    const char *path = zip_member_path(member), *name = path;
    for (const char *separator; (separator = strpbrk(name, ZIP_SEPARATORS));)
        name = separator + 1;
    return is_among(name, documents, COUNT_OF(documents))
               ? (struct parent){path, (size_t)(name - path)}
               : (struct parent){0};
}

static bool lies_in(struct parent node, struct parent root) {
    for (size_t at = 0; at < root.length; at++)
        if (node.path[at] != root.path[at] &&
            !(strchr(ZIP_SEPARATORS, node.path[at]) && strchr(ZIP_SEPARATORS, root.path[at])))
            return false;
    return true;
}

/* An archiver puts the store's own folder, and perhaps those above it, before every name. */
duct_status zarr_read_zip(const struct zip *zip, struct catalog *catalog, bool *is_found,
                          duct_error *error) {
    struct parent root = {0};
    for (size_t index = 0; index < zip->count; index++) {
        struct parent node = node_of(&zip->members[index]);
        if (node.path && (!root.path || node.length < root.length))
            root = node;
    }
    *is_found = root.path;
    if (!root.path)
        return DUCT_OK;
    for (size_t index = 0; index < zip->count; index++) {
        struct parent node = node_of(&zip->members[index]);
        if (node.path && !lies_in(node, root))
            return FAIL(
                error, DUCT_ERROR_FORMAT,
                "%s: this zip archive holds several Zarr stores, such as '%.*s' and '%.*s', "
                "with no group above them; unpack it, or zip each alone",
                zip->archive.object->path, (int)root.length, root.path, (int)node.length,
                node.path);
    }
    duct_status status = zip_folder_open(zip, root.path, root.length, catalog, error);
    return status ? status : zarr_read(catalog, &(bool){false}, error);
}

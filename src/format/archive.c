#include "format/archive.h"

#include "base/error.h"
#include "format/numpy/numpy.h"
#include "format/torch/torch.h"
#include "format/zarr/zipped.h"

#include <string.h>

static duct_status read_archive(struct store_object *object, struct catalog *catalog,
                                duct_error *error) {
    /* A .distcp file with a single archive would pass for a whole checkpoint, so check the name. */
    const char *ending = strrchr(object->path, '.');
    if (ending && strcmp(ending, ".distcp") == 0)
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: this is one piece of a distributed checkpoint, whose .metadata file has "
                    "the names and shapes; open its folder",
                    object->path);
    struct zip zip;
    struct chunk whole = {object, 0, object->size};
    bool is_zarr = false;
    duct_status status = zip_list(whole, catalog, &zip, error);
    if (!status && !torch_wrote_zip(&zip))
        status = zarr_read_zip(&zip, catalog, &is_zarr, error);
    if (status || is_zarr || (status = zip_prepare(&zip, catalog, error)))
        return status;
    if (torch_wrote_zip(&zip))
        return torch_read_zip(whole, &zip, catalog, error);
    status = npz_read(object, &zip, catalog, error);
    if (status || catalog->count || catalog->node_count || !zip.count)
        return status;
    return FAIL(error, DUCT_ERROR_FORMAT,
                "%s: this zip archive has no data.pkl and no NumPy array, so neither torch.save "
                "nor numpy.savez wrote it, and no Zarr metadata; it holds '%s'",
                object->path, zip.members[0].name);
}

static bool recognises_archive(const struct file_head *head) {
    return zip_starts_with(head->bytes, head->length);
}

const struct format archive_format = {"zip", recognises_archive, read_archive};

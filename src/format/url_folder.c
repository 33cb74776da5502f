#include "format/url_folder.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/detect.h"
#include "format/folder.h"
#include "format/index.h"
#include "format/zarr/zarr.h"

#include <stdlib.h>

/* In order of precedence: Zarr's documents, and then the first two of the folder rules. No
 * other file in the folder can win over these. */
static const char *const names[] = {"zarr.json",         ".zmetadata",
                                    ".zarray",           ".zgroup",
                                    "model.safetensors", "model.safetensors.index.json"};
enum { NAMES = COUNT_OF(names), SINGLE = NAMES - 2, INDEX = NAMES - 1 };

struct probes {
    struct remote *remote;
    const char *folder;
    struct store_object *objects[NAMES];
    duct_error failures[NAMES];
};

/* S3 answers "forbidden" for a missing key if the caller may not list the bucket. */
static duct_status probe(void *context, size_t index, duct_error *error) {
    struct probes *probes = context;
    char *path = store_path_inside(probes->folder, names[index]);
    if (!path)
        return FAIL_MEMORY(error, probes->folder);
    duct_error *failure = &probes->failures[index];
    duct_status status = store_open(probes->remote, path, &probes->objects[index], failure);
    failure->status =
        status == DUCT_ERROR_NO_FILE || status == DUCT_ERROR_PERMISSION ? DUCT_OK : status;
    free(path);
    return DUCT_OK;
}

/* One name after another would take a round trip each. */
duct_status url_folder_open(const char *url, struct catalog *catalog, bool *is_found,
                            duct_error *error) {
    struct probes probes = {.remote = catalog->remote, .folder = url};
    duct_status status = thread_for_each(NAMES, NAMES, probe, &probes, error);
    size_t first = 0;
    while (first < NAMES && !probes.objects[first] && !probes.failures[first].status)
        first++;
    if (!status && first < NAMES && !probes.objects[first])
        status = fail_with(error, &probes.failures[first]);
    /* Only a listing can decide between a single file and an index beside it. */
    bool lacks_index = !probes.objects[INDEX] && !probes.failures[INDEX].status;
    bool is_model = !status && (first == INDEX || (first == SINGLE && lacks_index));
    for (size_t index = 0; index < NAMES; index++)
        if (!is_model || index != first)
            store_close(probes.objects[index]);
    *is_found = status || is_model;
    if (is_model) {
        status = format_read_object(probes.objects[first], &index_format, catalog, error);
        return status ? status : folder_note_model(url, catalog, error);
    }
    if (!status && first < SINGLE)
        status = zarr_open(url, catalog, is_found, error);
    return *is_found ? status : folder_open(url, catalog, is_found, error);
}

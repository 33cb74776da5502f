#include "format/open.h"

#include "base/error.h"
#include "base/thread.h"
#include "format/detect.h"
#include "format/folder.h"
#include "format/index.h"
#include "format/shard_set.h"
#include "format/url_folder.h"
#include "format/zarr/zarr.h"
#include "store/fetch.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A save may have replaced the single file by shards. Then their index is opened. */
static duct_status open_file_or_its_index(const char *path, struct catalog *catalog,
                                          duct_error *error) {
    char *index;
    if (asprintf(&index, "%s" INDEX_ENDING, path) < 0)
        return FAIL_MEMORY(error, path);
    duct_status status = format_open_file(path, &index_format, catalog, error);
    bool has_index = false;
    duct_status probed = status == DUCT_ERROR_NO_FILE
                             ? store_probe(catalog->remote, index, &has_index, error)
                             : DUCT_OK;
    if (probed || has_index)
        status = probed ? probed : format_open_file(index, &index_format, catalog, error);
    free(index);
    return status;
}

/* Sets `is_found` if the folder holds a checkpoint, even a damaged one. */
static duct_status open_folder(const char *path, struct catalog *catalog, bool *is_found,
                               duct_error *error) {
    if (store_is_url(path) && !strcasestr(path, ".zarr"))
        return url_folder_open(path, catalog, is_found, error);
    duct_status status = zarr_open(path, catalog, is_found, error);
    return *is_found ? status : folder_open(path, catalog, is_found, error);
}

/* A URL does not say whether it is a folder, so both are tried. A server may give any answer to the
 * wrong guess, so the first guess's error is kept unless the second guess finds something. */
static duct_status open_url(const char *url, struct catalog *catalog, duct_error *error) {
    bool is_found = false,
         is_likely_folder = strcasestr(url, ".zarr") && fnmatch("*.zip", url, FNM_CASEFOLD) != 0;
    duct_status status = is_likely_folder ? open_folder(url, catalog, &is_found, error)
                                          : open_file_or_its_index(url, catalog, error);
    if (is_found || (status != DUCT_ERROR_NO_FILE && status != DUCT_ERROR_PERMISSION &&
                     status != DUCT_ERROR_FORMAT))
        return status;
    duct_error second;
    if (!(is_likely_folder ? format_open_file(url, &index_format, catalog, &second)
                           : open_folder(url, catalog, &is_found, &second)))
        return DUCT_OK;
    return is_found ? fail_with(error, &second) : status;
}

static duct_status open_once(const char *path, struct catalog *catalog, duct_error *error) {
    if (store_is_folder(path))
        return open_folder(path, catalog, &(bool){false}, error);
    return store_is_url(path) ? open_url(path, catalog, error)
                              : open_file_or_its_index(path, catalog, error);
}

/* "org/name", where the name is not a file's. */
static bool looks_like_hub_name(const char *path) {
    if (fnmatch("[[:alnum:]]*([[:alnum:]._-])/+([[:alnum:]._-])?(@*)", path, FNM_EXTMATCH) != 0 ||
        fnmatch("*.@(safetensors|bin|pt|pth|ckpt|gguf|np[yz]|zarr|json)", path, FNM_EXTMATCH) == 0)
        return false;
    return !store_exists(path);
}

/* Also retries a missing file a few times: a save may have removed it between the listing and the
 * open, and nothing else would show that. */
duct_status format_open(const char *path, struct catalog *catalog, duct_error *error) {
    enum { TRIES_IF_REPLACED = 100, TRIES_IF_MISSING = 4, TRIES_IF_URL_IS_MISSING = 2 };
    int most_misses = store_is_url(path) ? TRIES_IF_URL_IS_MISSING : TRIES_IF_MISSING;
    duct_error failure;
    for (int tries = 1, misses = 0; open_once(path, catalog, &failure); tries++) {
        bool is_missing = failure.status == DUCT_ERROR_NO_FILE && !store_is_hub(path);
        bool tries_again = is_missing ? ++misses < most_misses
                                      : failure.system_error == ESTALE && tries < TRIES_IF_REPLACED;
        if (tries_again && !thread_should_stop())
            continue;
        if (!is_missing || !looks_like_hub_name(path))
            return fail_with(error, &failure);
        error_set(error, failure.status, failure.system_error,
                  "%s; for the Hugging Face hub, write hf://%s", failure.message, path);
        return failure.status;
    }
    return DUCT_OK;
}

static duct_status read_path(void *paths, size_t index, struct catalog *shard, duct_error *error) {
    duct_status status = format_open(((const char *const *)paths)[index], shard, error);
    return status || !shard->folder
               ? status
               : FAIL(error, DUCT_ERROR_ARGUMENT,
                      "%s: a Zarr folder cannot be opened together with other paths",
                      shard->folder->path);
}

duct_status format_open_paths(const char *const *paths, size_t count, struct catalog *catalog,
                              duct_error *error) {
    duct_status status =
        shard_set_join_files(*paths, count, read_path, (void *)paths, catalog, error);
    const struct catalog_tensor *const *twice = status ? NULL : catalog_find_duplicates(catalog);
    if (twice)
        status = FAIL(error, DUCT_ERROR_FORMAT, "%s: tensor '%s' is also in %s",
                      twice[0]->info.file, twice[0]->info.name, twice[1]->info.file);
    if (status)
        format_close(catalog);
    return status;
}

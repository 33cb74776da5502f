#include "format/foreign.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* Each place that is tried behind a URL takes a request. */
#define LONGEST_REMOTE_USER_BLOCK MIB

#define HDF5_SIGNATURE "\211HDF\r\n\032\n"
#define TO_NETCDF_4 "; make NetCDF-4 of it with `nccopy -k nc4`, or open it with xarray"

static duct_status fail_hdf5(const char *path, duct_error *error) {
    return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                "%s: this is an HDF5 or NetCDF-4 file; " READ_IN_PYTHON, path);
}

/* Version 1 starts with one of its few fields. Version 0 starts with any of Zarr's keys, whose
 * value is a reference or a document. */
static bool is_references(const struct file_head *head) {
    static const char *const starts[] = {"{\"refs\":{", "{\"templates\":{", "{\"gen\":["};
    static const char *const documents[] = {".zgroup", ".zarray", ".zattrs", "zarr.json"};
    char text[sizeof head->bytes + 1] = "", *end = text;
    const char *at = format_text_start(head->bytes, head->length);
    for (; at < head->bytes + head->length; at++)
        if (!strchr(" \t\r\n", *at) || !*at)
            *end++ = *at;
    if (strncmp(text, "{\"", 2) != 0 || strstr(text, "\"weight_map\""))
        return false;
    if (fnmatch("{\"version\":[0-9],*", text, 0) == 0)
        memmove(text + 1, strchr(text, ',') + 1, strlen(strchr(text, ',')));
    for (size_t index = 0; index < COUNT_OF(starts); index++)
        if (strncmp(text, starts[index], strlen(starts[index])) == 0)
            return true;
    char *key = text + 2, *key_end = text[1] ? strstr(key, "\":") : NULL;
    if (!key_end || key_end == key)
        return false;
    *key_end = '\0';
    const char *name = store_last_name(key);
    bool is_chunk = *name && !name[strspn(name, "0123456789.c")];
    return is_among(name, documents, COUNT_OF(documents)) ||
           (is_chunk && (key_end[2] == '"' || key_end[2] == '['));
}

static bool starts_with(const struct file_head *head, const char *start) {
    return head->length >= strlen(start) && memcmp(head->bytes, start, strlen(start)) == 0;
}

duct_status foreign_check_head(const char *path, const struct file_head *head, duct_error *error) {
    static const struct {
        const char *start, *description;
    } formats[] = {
        {"CDF\1", "a classic NetCDF file (CDF-1)" TO_NETCDF_4},
        {"CDF\2", "a classic NetCDF file (CDF-2, 64-bit offsets)" TO_NETCDF_4},
        {"CDF\5", "a classic NetCDF file (CDF-5, 64-bit data)" TO_NETCDF_4},
        {"\16\3\23\1", "an HDF4 file; make HDF5 of it with `h4toh5`"},
        {"GRIB", "a GRIB file; open it with xarray and cfgrib, and save that as Zarr"},
        {"PAR1", "a Parquet file. " PARQUET_REFERENCES},
        {"ICE\xf0\x9f\xa7\x8a"
         "CHUNK",
         "a file of an Icechunk repository; open that with icechunk, and copy it to plain Zarr"},
    };
    if (starts_with(head, HDF5_SIGNATURE))
        return fail_hdf5(path, error);
    if (is_references(head))
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "%s: this is a kerchunk references file; " READ_IN_PYTHON, path);
    for (size_t index = 0; index < COUNT_OF(formats); index++)
        if (starts_with(head, formats[index].start))
            return FAIL(error, DUCT_ERROR_FORMAT, "%s: this is %s", path,
                        formats[index].description);
    return DUCT_OK;
}

duct_status foreign_check_user_block(struct store_object *object, duct_error *error) {
    char found[sizeof HDF5_SIGNATURE - 1];
    uint64_t last = object->is_from_server ? LONGEST_REMOTE_USER_BLOCK : INT64_MAX;
    for (uint64_t offset = 512; offset <= last && offset + sizeof found <= object->size &&
                                !store_read(object, offset, found, sizeof found, NULL);
         offset *= 2)
        if (memcmp(found, HDF5_SIGNATURE, sizeof found) == 0)
            return fail_hdf5(object->path, error);
    return DUCT_OK;
}

static bool has_match(const struct store_listing *entries, const char *pattern) {
    for (size_t index = 0; index < entries->count; index++)
        if (fnmatch(pattern, entries->names[index], FNM_EXTMATCH) == 0)
            return true;
    return false;
}

duct_status foreign_check_folder(const char *path, const struct store_listing *entries,
                                 duct_error *error) {
    const char *description =
        has_match(entries, "snapshots") && has_match(entries, "@(repo|transactions|manifests)")
            ? "an Icechunk repository; open it with icechunk, and copy it to plain Zarr, as "
              "xarray's to_zarr does"
        : has_match(entries, "@(_CHECKPOINT_METADATA|_METADATA|manifest.ocdbt|ocdbt.process_0)")
            ? "an Orbax checkpoint; restore it with orbax.checkpoint, and save the arrays with "
              "tensorduct.save"
            : NULL;
    return description ? FAIL(error, DUCT_ERROR_FORMAT, "%s: this is %s", path, description)
                       : DUCT_OK;
}

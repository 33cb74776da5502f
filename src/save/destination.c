#include "save/destination.h"

#include "base/error.h"
#include "base/retry.h"
#include "format/index.h"
#include "format/safetensors/safetensors.h"
#include "format/writer_list.h"
#include "format/zarr/inventory.h"
#include "format/zarr/zarr.h"
#include "store/bucket.h"
#include "store/remote.h"
#include "store/url.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MOST_LINKS = 40 }; /* the kernel's own limit */

size_t destination_stem_length(const char *name) {
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        if (writer_for_ending(dot))
            return (size_t)(dot - name);
    return strlen(name);
}

static size_t length_without_slashes(const char *path) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    return length;
}

static bool ends_as_zarr(const char *path) {
    const char *ending = zarr_writer.endings[0];
    size_t length = length_without_slashes(path);
    return length > strlen(ending) &&
           strncasecmp(path + length - strlen(ending), ending, strlen(ending)) == 0;
}

static bool names_zarr(const char *path) {
    return ends_as_zarr(path) || (!store_is_url(path) && zarr_has_node(path));
}

const struct writer *destination_writer(const char *path) {
    struct file_path bare;
    if (store_is_url(path)) { /* without its query */
        struct url_part own = url_split(path).path;
        snprintf(bare.text, sizeof bare.text, "%.*s", (int)(own.text - path) + own.length, path);
        path = bare.text;
    }
    if (names_zarr(path))
        return &zarr_writer;
    struct file_name name = index_whole(store_last_name(path));
    return writer_for_ending(name.text + destination_stem_length(name.text));
}

/* Follows the last name's links, also to a file that is not there yet. Sets errno for NULL. */
static char *follow_links(const char *start) {
    char *path = strdup(start), target[PATH_MAX];
    for (int links = 0; path; links++) {
        ssize_t length = RETRY(readlink(path, target, sizeof target - 1));
        if (length < 0)
            break;
        target[length] = '\0';
        char *next = links == MOST_LINKS ? NULL
                     : *target == '/'    ? strdup(target)
                                         : store_path_beside(path, target);
        free(path);
        path = next;
        errno = links == MOST_LINKS ? ELOOP : ENOMEM;
    }
    return path;
}

static char *absolute_beside(const char *missing) {
    char *parent = store_path_beside(missing, "."),
         *resolved = parent ? RETRY_POINTER(realpath(parent, NULL)) : NULL;
    char *path = resolved ? store_path_inside(resolved, store_last_name(missing)) : NULL;
    free(parent);
    free(resolved);
    return path;
}

/* A folder that is missing gets the name that it will have once the save has made it. One that
 * cannot be resolved is left for the save to fail on. */
static char *absolute(const char *folder) {
    char *resolved = RETRY_POINTER(realpath(folder, NULL)),
         *bare = resolved ? NULL : strdup(folder);
    if (!bare)
        return resolved;
    size_t length = length_without_slashes(bare);
    bare[length > 2 && strncmp(bare + length - 2, "/.", 2) == 0 ? length - 2 : length] = '\0';
    bare[length_without_slashes(bare)] = '\0';
    resolved = absolute_beside(bare);
    if (!resolved)
        return bare;
    free(bare);
    return resolved;
}

static bool means_folder(const char *path, const duct_save_options *options) {
    if (options->replace_set == DUCT_OFF)
        return false;
    return !*store_last_name(path) || store_is_folder(path) ||
           (options->max_shard_bytes && !strchr(store_last_name(path), '.') && !store_exists(path));
}

static void name_file(const char *path, struct destination *destination) {
    const char *name = store_last_name(path);
    bool names_index = destination->replaces_set && strlen(name) <= NAME_MAX;
    size_t length = strlen(names_index ? index_whole(name).text : name);
    char *folder = store_path_beside(path, destination->remote ? "" : ".");
    destination->folder = !folder ? NULL : destination->remote ? strdup(folder) : absolute(folder);
    destination->name = strndup(name, length);
    destination->must_be_set = length < strlen(name);
    free(folder);
}

static duct_status find(const char *path, const duct_save_options *options,
                        const struct writer *writer, struct destination *destination,
                        duct_error *error) {
    if (!writer && names_zarr(path))
        writer = &zarr_writer;
    bool is_zarr = writer && writer->is_folder;
    *destination =
        (struct destination){.path = strdup(path),
                             .remote = destination->remote,
                             .makes_folder = !is_zarr && means_folder(path, options),
                             .replaces_set = !is_zarr && options->replace_set != DUCT_OFF};
    if (!writer && destination->makes_folder)
        writer = options->compress == DUCT_ON ? &zarr_writer : &safetensors_writer;
    if (!writer)
        writer = destination_writer(path);
    destination->replaces_set &= !(writer && writer->is_folder);
    if (!writer)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: the ending does not tell the format; use .safetensors, .zarr, or .pt, "
                    ".pth, .bin or .ckpt for torch, or name the format. %s",
                    path,
                    destination->remote
                        ? "For a model folder, end the URL with /"
                        : "A model folder must exist already, or be given with a final /");
    destination->writer = writer;
    char *bare = strndup(path, is_zarr ? length_without_slashes(path) : SIZE_MAX);
    char *target = !bare                                                     ? NULL
                   : options->follow_link == DUCT_ON && !destination->remote ? follow_links(bare)
                                                                             : strdup(bare);
    int number = bare && !target ? errno : ENOMEM;
    free(bare);
    if (target && destination->makes_folder)
        destination->folder =
            destination->remote ? store_path_inside(target, "") : absolute(target);
    else if (target)
        name_file(target, destination);
    free(target);
    if (destination->path && destination->folder && destination->makes_folder)
        return DUCT_OK;
    if (!destination->path || !destination->folder || !destination->name)
        return fail_errno(error, number, path, "cannot find its folder");
    return destination->name[strspn(destination->name, is_zarr ? "." : "")]
               ? DUCT_OK
               : fail_errno(error, EISDIR, path,
                            is_zarr ? "cannot replace a folder that is not named"
                                    : "cannot save a file there");
}

/* The remote reaches what lies beside a Zarr store only if its URL has no slash at the end. */
static duct_status reach(const char *given, const duct_save_options *options, bool is_zarr,
                         struct remote **remote, duct_error *error) {
    struct url_part own = url_split(given).path;
    int length = own.length;
    while (is_zarr && length && own.text[length - 1] == '/')
        length--;
    char *url;
    if (asprintf(&url, "%.*s%s", (int)(own.text - given) + length, given, own.text + own.length) <
        0)
        return fail_memory(error);
    duct_open_options access = {sizeof access, .storage_options = options->storage_options,
                                .on_expired = options->on_expired, .user = options->user};
    duct_status status = remote_create((const char *[]){url}, 1, &access, remote, error);
    free(url);
    return status;
}

static duct_status find_in_bucket(const char *given, const duct_save_options *options,
                                  const struct writer *writer, struct destination *destination,
                                  duct_error *error) {
    enum { MOST_URL_BYTES = 2048, MOST_NAME_BYTES = NAME_MAX };
    bool is_zarr = (writer ? writer : destination_writer(given)) == &zarr_writer;
    duct_status status = reach(given, options, is_zarr, &destination->remote, error);
    if (status)
        return status;
    const char *path = remote_path(destination->remote, 0);
    struct bytes location = {0};
    if (strlen(path) > MOST_URL_BYTES || strlen(store_last_name(path)) > MOST_NAME_BYTES)
        return fail_errno(error, ENAMETOOLONG, path, "cannot save there");
    if ((status = buckets.locate(destination->remote, path, &location, error)) ||
        (status = find(path, options, writer, destination, error))) {
        bytes_free(&location);
        return status;
    }
    location.length = 0;
    status =
        destination->makes_folder || url_split(path).path.length
            ? buckets.locate(destination->remote, destination->folder, &location, error)
            : FAIL(error, DUCT_ERROR_ARGUMENT, "%s: this names no place within the bucket", path);
    destination->location = location.data;
    return status;
}

duct_status destination_find(const char *path, const duct_save_options *options,
                             const struct writer *writer, struct destination *destination,
                             duct_error *error) {
    *destination = (struct destination){0};
    return (store_is_url(path) ? find_in_bucket : find)(path, options, writer, destination, error);
}

duct_status destination_check_for_model(const struct destination *destination,
                                        const duct_save_options *options, duct_error *error) {
    if (options->overwrite == DUCT_ON || !destination->writer->is_folder ||
        ends_as_zarr(destination->path) || !zarr_has_node(destination->path))
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "%s: this is a Zarr store, not a model folder; convert into a new folder, or ask "
                "to `overwrite`, which replaces its arrays and copies no configuration",
                destination->path);
}

bool destination_names_one_file(const struct destination *destination) {
    return !destination->makes_folder && !destination->must_be_set &&
           !index_is_preferred(destination->name);
}

void destination_keep_hidden_set(struct destination *destination) {
    if (destination->remote || !destination_names_one_file(destination))
        return;
    char *path = store_path_inside(destination->folder, destination->name);
    destination->replaces_set &= !(path && store_exists(path));
    free(path);
}

void destination_free(struct destination *destination) {
    free(destination->path);
    free(destination->folder);
    free(destination->name);
    free(destination->location);
    remote_destroy(destination->remote);
}

#include "api/checkpoint.h"

#include "api/sized.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "engine/engine.h"
#include "format/open.h"
#include "format/part.h"
#include "format/quantised.h"
#include "format/table/table.h"
#include "format/torch/parts.h"
#include "store/fetch.h"
#include "store/remote.h"
#include "transform/cast.h"

#include <stdlib.h>
#include <string.h>

struct parts {
    duct_part *all;
    size_t count;
};

/* `files` has the path of each run of parts in one file, as the same pointer. */
static duct_status read_parts(struct parts parts, const char *const *files, struct catalog *catalog,
                              duct_error *error) {
    for (size_t index = 0, file = 0; catalog->remote && index < parts.count; index++) {
        file += parts.all[index].path != files[file];
        parts.all[index].path = remote_path(catalog->remote, file);
    }
    return torch_parts_open(parts.all, parts.count, catalog, error);
}

static duct_status read_catalog(struct parts parts, const char *const *given, size_t count,
                                struct catalog *catalog, duct_error *error) {
    if (parts.all)
        return read_parts(parts, given, catalog, error);
    const char **paths = calloc(count, sizeof *paths);
    if (!paths)
        return fail_memory(error);
    for (size_t index = 0; index < count; index++)
        paths[index] = catalog->remote ? remote_path(catalog->remote, index) : given[index];
    duct_status status = count == 1 ? format_open(*paths, catalog, error)
                                    : format_open_paths(paths, count, catalog, error);
    if (!status && !quantised_mark(catalog)) {
        format_close(catalog);
        status = FAIL_MEMORY(error, *paths);
    }
    free(paths);
    return status;
}

static duct_status take_part(struct catalog *catalog, const char *path, duct_error *error) {
    duct_status status =
        catalog->part ? format_take_part(catalog, catalog->part, path, error) : DUCT_OK;
    catalog->part = NULL;
    if (status)
        format_close(catalog);
    return status;
}

/* Opening has read some members whole, such as a pickle. */
static duct_status check_crcs(duct_engine *engine, struct catalog *catalog, duct_error *error) {
    duct_engine_options settings;
    if (!catalog_check_crcs(catalog, NULL))
        return DUCT_OK;
    duct_status status = engine_settings(engine, &settings, error);
    if (!status && settings.checksums != DUCT_OFF)
        status = catalog_check_crcs(catalog, error);
    if (status)
        format_close(catalog);
    return status;
}

static duct_status open_checkpoint(struct parts parts, const char *const *paths, size_t count,
                                   bool is_for_writing, const duct_open_options *options,
                                   duct_checkpoint **result, duct_error *error) {
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    struct remote *remote = NULL;
    duct_status status = sized_import(&ours, options, "duct_open_options", error);
    if (status || (status = remote_create(paths, count, &ours, &remote, error)))
        return status;
    if (is_for_writing)
        remote_prefer_listing(remote);
    atomic_bool stopping = false;
    thread_set_stop_callback(&stopping, ours.should_stop, ours.user);
    if ((status = remote_pin_commits(remote, error))) {
        thread_set_stop_flag(NULL);
        remote_destroy(remote);
        return status;
    }
    const char *path = remote ? remote_path(remote, 0) : *paths;
    duct_checkpoint *checkpoint = calloc(1, sizeof *checkpoint + strlen(path) + 1);
    if (checkpoint)
        checkpoint->catalog = (struct catalog){.remote = remote,
                                               .caches = engine_caches(ours.engine),
                                               .part = ours.part && *ours.part ? ours.part : NULL};
    status = checkpoint ? read_catalog(parts, paths, count, &checkpoint->catalog, error)
                        : FAIL_MEMORY(error, path);
    thread_set_stop_flag(NULL);
    if (!status)
        status = check_crcs(ours.engine, &checkpoint->catalog, error);
    if (!status)
        status = take_part(&checkpoint->catalog, path, error);
    if (checkpoint && stopping) {
        format_close(&checkpoint->catalog);
        status = FAIL(error, DUCT_ERROR_CANCELLED, "%s: opening it was cancelled", path);
    }
    if (status) {
        remote_destroy(remote);
        free(checkpoint);
        return status;
    }
    checkpoint->references = 1;
    checkpoint->path_count = count;
    checkpoint->engine = engine_retain(ours.engine);
    memcpy(checkpoint->path, path, strlen(path) + 1);
    *result = checkpoint;
    return DUCT_OK;
}

duct_status checkpoint_open_for_writing(const char *path, const duct_open_options *options,
                                        duct_checkpoint **checkpoint, duct_error *error) {
    return open_checkpoint((struct parts){0}, &path, 1, true, options, checkpoint, error);
}

duct_status duct_checkpoint_open(const char *path, const duct_open_options *options,
                                 duct_checkpoint **checkpoint, duct_error *error) {
    return duct_checkpoint_open_files(&path, 1, options, checkpoint, error);
}

duct_status duct_checkpoint_open_files(const char *const *paths, size_t count,
                                       const duct_open_options *options,
                                       duct_checkpoint **checkpoint, duct_error *error) {
    if (!paths || !count)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "there are no files to open");
    for (size_t index = 0; index < count; index++)
        if (!paths[index] || !*paths[index])
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        count == 1 ? "the path is empty" : "the path of file %zu is empty", index);
    return open_checkpoint((struct parts){0}, paths, count, false, options, checkpoint, error);
}

duct_status duct_checkpoint_open_parts(const duct_part *parts, size_t count,
                                       const duct_open_options *options,
                                       duct_checkpoint **checkpoint, duct_error *error) {
    if (!parts || !count)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "there are no parts to open");
    duct_part *ours = calloc(count, sizeof *ours);
    const char **files = calloc(count, sizeof *files);
    size_t file_count = 0;
    duct_status status = ours && files ? DUCT_OK : fail_memory(error);
    for (size_t index = 0; !status && index < count; index++) {
        ours[index] = (duct_part)DUCT_PART_INIT;
        status = sized_import(&ours[index], (const char *)parts + index * parts->size, "duct_part",
                              error);
        if (!status && (!ours[index].path || !*ours[index].path))
            status = FAIL(error, DUCT_ERROR_ARGUMENT, "the path of part %zu is empty", index);
        if (status)
            break;
        if (!file_count || strcmp(ours[index].path, files[file_count - 1]) != 0)
            files[file_count++] = ours[index].path;
        ours[index].path = files[file_count - 1];
    }
    if (!status)
        status = open_checkpoint((struct parts){ours, count}, files, file_count, false, options,
                                 checkpoint, error);
    free(files);
    free(ours);
    return status;
}

void duct_checkpoint_close(duct_checkpoint *checkpoint) {
    if (!checkpoint || --checkpoint->references)
        return;
    format_close(&checkpoint->catalog);
    remote_destroy(checkpoint->catalog.remote);
    engine_release(checkpoint->engine);
    free(checkpoint);
}

const char *duct_checkpoint_path(const duct_checkpoint *checkpoint) {
    return checkpoint->path;
}

const char *duct_checkpoint_pinned_path(const duct_checkpoint *checkpoint, size_t index) {
    const struct remote *remote = checkpoint->catalog.remote;
    const char *path = remote && index < checkpoint->path_count ? remote_path(remote, index) : "";
    return store_is_hub(path) ? path : NULL;
}

const char *duct_checkpoint_format(const duct_checkpoint *checkpoint) {
    return checkpoint->catalog.format;
}

const char *duct_checkpoint_metadata(const duct_checkpoint *checkpoint) {
    return checkpoint->catalog.metadata;
}

static duct_status check_in_place(void *catalog, size_t index, duct_error *error) {
    struct store_object *object = ((const struct catalog *)catalog)->objects[index];
    if (!store_is_replaced(object))
        return DUCT_OK;
    return FAIL_REPLACED(error, "%s: it was removed or replaced after it was opened; open it again",
                         object->path);
}

duct_status duct_checkpoint_check_in_place(const duct_checkpoint *checkpoint, duct_error *error) {
    enum { REMOTE_THREADS = 16 };
    const struct catalog *catalog = &checkpoint->catalog;
    if (catalog->table)
        return table_check_in_place(catalog->table, error);
    return catalog->folder
               ? store_check_folder(catalog->folder, error)
               : thread_for_each(catalog->object_count, catalog->remote ? REMOTE_THREADS : 1,
                                 check_in_place, (void *)catalog, error);
}

const char *duct_checkpoint_module_versions(const duct_checkpoint *checkpoint) {
    return checkpoint->catalog.module_versions.data;
}

const char *duct_checkpoint_extras(const duct_checkpoint *checkpoint) {
    return checkpoint->catalog.not_carried;
}

size_t duct_checkpoint_count(const duct_checkpoint *checkpoint) {
    return checkpoint->catalog.count;
}

const duct_tensor *duct_checkpoint_tensor(const duct_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->catalog.count ? &checkpoint->catalog.tensors[index].info : NULL;
}

const duct_node *duct_checkpoint_node(const duct_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->catalog.node_count ? &checkpoint->catalog.nodes[index] : NULL;
}

duct_status duct_checkpoint_check_complete(const duct_checkpoint *checkpoint, duct_error *error) {
    return catalog_check_damage(&checkpoint->catalog, NULL, error);
}

const duct_document *duct_checkpoint_document(const duct_checkpoint *checkpoint, size_t index) {
    const struct catalog *catalog = &checkpoint->catalog;
    return index < catalog->document_count ? &catalog->documents[index] : NULL;
}

duct_status duct_checkpoint_read_key(const duct_checkpoint *checkpoint, const char *key,
                                     uint64_t offset, void *data, size_t nbytes,
                                     uint64_t *object_bytes, duct_error *error) {
    struct store_folder *folder = checkpoint->catalog.folder;
    if (!checkpoint->catalog.document_count || !key || !*key || store_name_leaves_folder(key) ||
        !data || !nbytes || offset > INT64_MAX)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: reading a key needs a Zarr store, a path within it, and room for a byte",
                    checkpoint->path);
    struct store_fetch fetch = {
        .key = key, .offset = offset, .length = nbytes, .data = data, .since = clock_now()};
    duct_status status = store_fetch(folder, &fetch, error);
    /* A folder that has been replaced lacks its objects too. */
    duct_status replaced =
        status == DUCT_ERROR_NO_FILE ? store_check_folder(folder, error) : DUCT_OK;
    *object_bytes = fetch.version.size;
    return replaced ? replaced : status;
}

duct_status duct_checkpoint_find(const duct_checkpoint *checkpoint, const char *name,
                                 const duct_tensor **tensor, duct_error *error) {
    if (!name)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: a tensor's name is NULL", checkpoint->path);
    const struct catalog_tensor *found = catalog_find(&checkpoint->catalog, name);
    if (!found && catalog_check_damage(&checkpoint->catalog, name, error))
        return DUCT_ERROR_FORMAT;
    const duct_node *node;
    for (size_t index = 0; !found && (node = duct_checkpoint_node(checkpoint, index)); index++)
        if (node->problem && strcmp(node->name, name) == 0)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED, "%s: the array '%s' cannot be read: %s",
                        checkpoint->path, name, node->problem);
    if (!found)
        return FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: there is no tensor '%s'", checkpoint->path,
                    name);
    *tensor = &found->info;
    return DUCT_OK;
}

duct_status duct_checkpoint_check_cast(const duct_checkpoint *checkpoint, duct_dtype dtype,
                                       duct_error *error) {
    struct cast cast;
    duct_status status = cast_make(DUCT_FLOAT32, dtype, &cast, error);
    if (status)
        error_prefix(error, "%s", checkpoint->path);
    for (size_t index = 0; !status && dtype && index < checkpoint->catalog.count; index++) {
        const duct_tensor *tensor = &checkpoint->catalog.tensors[index].info;
        if (tensor->no_cast_reason && tensor->dtype != dtype)
            status = FAIL(error, DUCT_ERROR_ARGUMENT,
                          "%s: tensor '%s' must stay %s, since %s; cast only those that have no "
                          "no_cast_reason",
                          tensor->file, tensor->name, duct_dtype_name(tensor->dtype),
                          tensor->no_cast_reason);
    }
    return status;
}

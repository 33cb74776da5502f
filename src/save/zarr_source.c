#include "save/zarr_source.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "decode/chunked_array.h"
#include "format/metadata.h"
#include "format/zarr/verbatim.h"
#include "save/sources.h"
#include "store/fetch.h"

#include <stdlib.h>
#include <string.h>

/* Each holds a chunk, and waits for a server or for the disk. */
enum { COPYING_THREADS = 8 };

static bool is_lone(const struct catalog *catalog) {
    return catalog->count == 1 && !*catalog->tensors->info.name;
}

static duct_status check_other_arrays(const struct save *save, const struct catalog *catalog,
                                      duct_error *error) {
    const struct zarr_verbatim *copy = catalog->verbatim;
    for (size_t index = catalog->node_count; index-- > 0;) {
        const duct_node *node = &catalog->nodes[index];
        bool is_copied = copy && copy->node == index;
        copy = is_copied ? copy->previous : copy;
        if (node->problem && !members_have(save, node->name) &&
            !(is_copied && save->destination.writer->is_folder))
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "'%s' of %s would be lost, since %s; %s, or save the tensors that a load "
                        "gives",
                        node->name, catalog->folder->path, node->problem,
                        is_copied ? "convert to Zarr" : "`save` what xarray reads of it in Python");
    }
    return DUCT_OK;
}

/* ---- To Zarr ---- */

static duct_status check_name(const struct catalog *catalog, const char *name, duct_error *error) {
    return !*name || zarr_keeps_path(name)
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_UNSUPPORTED,
                      "'%s' of %s would lose its name, which not every reader takes; rename it",
                      name, catalog->folder->path);
}

static duct_status check_for_zarr(const struct save *save, const struct catalog *catalog,
                                  duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < catalog->node_count; index++)
        status = check_name(catalog, catalog->nodes[index].name, error);
    for (size_t index = 0; !status && save->tree.is_dataset && index < catalog->count; index++) {
        const duct_tensor *info = &catalog->tensors[index].info;
        if (save->options.dtype == DUCT_BFLOAT16 && info->dtype != DUCT_BFLOAT16 &&
            dtype_is_castable(info->dtype) && !save->variables[index].must_stay_exact)
            return FAIL(
                error, DUCT_ERROR_UNSUPPORTED,
                "xarray could not open the dataset %s with '%s' as bfloat16; choose float16 "
                "or float32, or cast while loading",
                catalog->folder->path, info->name);
        status = check_name(catalog, info->name, error);
    }
    return status;
}

static duct_status warn_of_lost_masks(const struct save *save, const struct catalog *catalog,
                                      duct_error *error) {
    struct bytes text = {0};
    for (const struct zarr_verbatim *copy = catalog->verbatim; copy; copy = copy->previous)
        if (copy->loses_mask && !members_have(save, copy->name))
            bytes_print(&text, "%s'%s'", text.length ? ", " : "", copy->name);
    if (!text.length && !text.has_failed)
        return DUCT_OK;
    bytes_add_text(&text, ": xarray masks no byte strings in Zarr version 3, so it will show their "
                          "fill value where it showed NaN");
    save->job->future->warning = bytes_text(&text) ? strdup(text.data) : NULL;
    bytes_free(&text);
    return save->job->future->warning ? DUCT_OK : fail_memory(error);
}

/* ---- To a format whose tensors have only names ---- */

static duct_status check_for_files(const struct save *save, const struct catalog *catalog,
                                   duct_error *error) {
    for (size_t index = 0; index < catalog->count; index++)
        if (save->variables[index].encoding)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "the values of %s would be misread without its %s, which %s cannot hold; "
                        "convert to Zarr, or save what xarray decodes or what a load gives",
                        catalog->tensors[index].info.file, save->variables[index].encoding,
                        save->destination.writer->name);
    return DUCT_OK;
}

static void print_entry(struct bytes *text, const char *name, const char *attributes) {
    bytes_add_text(text, text->length ? "," : "{\"zarr_nodes\":{");
    bytes_add_json_string(text, name);
    bytes_print(text, ":{\"attributes\":%s", attributes ? attributes : "{}");
}

/* What the metadata does not have yet. */
static void print_nodes(struct bytes *text, const struct save *save,
                        const struct catalog *catalog) {
    for (const duct_node *node = catalog->nodes;
         node && node < catalog->nodes + catalog->node_count; node++) {
        if (!*node->name || !node->attributes)
            continue;
        print_entry(text, node->name, node->attributes);
        bytes_add_text(text, "}");
    }
    for (size_t index = 0; index < catalog->count; index++) {
        const duct_tensor *info = &catalog->tensors[index].info;
        const char *attributes = save->variables[index].attributes;
        if (!info->dimension_names && (is_lone(catalog) || !zarr_has_attributes(attributes)))
            continue;
        print_entry(text, info->name, attributes);
        zarr_print_dimension_names(text, info->rank, info->dimension_names);
        bytes_add_text(text, "}");
    }
    bytes_add_text(text, text->length ? "}}" : "");
}

/* Of a key in both, the first object's counts. That one may be NULL. */
static duct_status set_merged_metadata(struct save *save, const char *first, const char *second,
                                       duct_error *error) {
    struct metadata_builder builder = {.most_values =
                                           save->destination.writer->is_folder ? SIZE_MAX : 0};
    char *text = NULL;
    duct_status status = first ? metadata_add(&builder, first, error) : DUCT_OK;
    if (!status)
        status = metadata_add(&builder, second, error);
    if (!(status = metadata_finish(&builder, status, &text, error)))
        status = save_set_metadata(save, text, error);
    free(text);
    return status;
}

static duct_status keep_nodes(struct save *save, const struct catalog *catalog, duct_error *error) {
    struct bytes text = {0};
    print_nodes(&text, save, catalog);
    duct_status status = !bytes_text(&text) ? fail_memory(error)
                         : text.length ? set_merged_metadata(save, save->metadata, text.data, error)
                                       : DUCT_OK;
    bytes_free(&text);
    return status;
}

/* A lone array's attributes are the save's metadata. The caller's own cannot do without those that
 * decode the values. */
static duct_status keep_lone_attributes(struct save *save, duct_error *error) {
    const struct cf_variable *variable = save->variables;
    if (!variable->attributes || (save->options.metadata && !variable->encoding))
        return DUCT_OK;
    return set_merged_metadata(save, save->options.metadata, variable->attributes, error);
}

duct_status save_take_zarr(struct save *save, const struct catalog *catalog, duct_error *error) {
    save->variables = arena_allocate(&save->arena, catalog->count * sizeof *save->variables);
    save->tree.is_dataset = cf_is_dataset(catalog);
    save->tree.source = catalog;
    duct_status status = save->variables
                             ? cf_describe(catalog, &save->arena, save->variables, error)
                             : fail_memory(error);
    if (status || (status = check_other_arrays(save, catalog, error)))
        return status;
    if (!save->destination.writer->is_folder)
        return (status = check_for_files(save, catalog, error)) ? status
                                                                : keep_nodes(save, catalog, error);
    if (!(status = check_for_zarr(save, catalog, error)))
        status = warn_of_lost_masks(save, catalog, error);
    return status || !is_lone(catalog) ? status : keep_lone_attributes(save, error);
}

/* ---- Arrays that are copied as they are stored ---- */

struct copying {
    struct save *save;
    const struct zarr_verbatim *array;
    member_writer *write;
};

static duct_status fetch_chunk(const struct copying *copying, size_t chunk, char separator,
                               struct bytes *contents, duct_error *error) {
    struct store_folder *folder = copying->save->tree.source->folder;
    struct bytes key = {0};
    zarr_verbatim_print_key(copying->array, copying->array->stored_name, chunk,
                            copying->array->has_key_letter, separator, &key);
    struct store_document found = {0};
    duct_status status =
        bytes_text(&key)
            ? store_fetch_document(folder, key.data, LIMIT_CHUNK_BYTES,
                                   copying->save->job->start_time, &contents->data, &found, error)
            : FAIL_MEMORY(error, folder->path);
    contents->length = found.version.size;
    bytes_free(&key);
    return status;
}

static duct_status copy_chunk(void *context, size_t chunk, duct_error *error) {
    const struct copying *copying = context;
    if (thread_should_stop())
        return FAIL(error, DUCT_ERROR_CANCELLED, "%s: cancelled", copying->save->destination.path);
    struct bytes contents = {0}, name = {0};
    bool may_nest = copying->array->separator == SEPARATOR_UNKNOWN;
    duct_status status =
        fetch_chunk(copying, chunk, may_nest ? '.' : copying->array->separator, &contents, error);
    if (status == DUCT_ERROR_NO_FILE && may_nest)
        status = fetch_chunk(copying, chunk, '/', &contents, error);
    if (status)
        return status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
    zarr_verbatim_print_key(copying->array, copying->array->name, chunk, true, '.', &name);
    status = bytes_text(&name) ? copying->write(copying->save, name.data, &contents, error)
                               : FAIL_MEMORY(error, copying->save->destination.path);
    bytes_free(&name);
    bytes_free(&contents);
    return status;
}

duct_status save_copy_verbatim(struct save *save, member_writer *write, duct_error *error) {
    const struct catalog *source = save->tree.source;
    duct_status status = DUCT_OK;
    for (const struct zarr_verbatim *array = source ? source->verbatim : NULL; !status && array;
         array = array->previous) {
        if (members_have(save, array->name))
            continue;
        status = thread_for_each(array->chunk_count, COPYING_THREADS, copy_chunk,
                                 &(struct copying){save, array, write}, error);
        /* A missing chunk means the fill value only while the array is there. */
        if (!status)
            status = store_check_document(source->folder, array->metadata_key, error);
    }
    return status;
}

#include "save/save.h"
#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "decode/chunk_cache.h"
#include "decode/chunked_array.h"
#include "format/metadata.h"
#include "format/safetensors/entry.h"
#include "format/safetensors/safetensors.h"
#include "format/torch/torch.h"

#include <stdlib.h>
#include <string.h>

const char *duct_format_of_path(const char *path) {
    const struct writer *writer = path ? destination_writer(path) : NULL;
    return writer ? writer->name : NULL;
}

static duct_status import_options(const char *path, const duct_save_options *theirs,
                                  duct_save_options *ours, duct_error *error) {
    *ours = (duct_save_options)DUCT_SAVE_OPTIONS_INIT;
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    if (store_is_url(path))
        return store_refuse_url(path, "a URL can only be read; save to a local path", error);
    return sized_import(ours, theirs, "duct_save_options", error);
}

static duct_status add_sources(struct save *save, const duct_source *sources, size_t count,
                               duct_error *error) {
    if (count && !sources)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the sources are NULL");
    duct_status status = DUCT_OK;
    /* The caller's header, not ours, decides how far apart the sources lie. */
    for (size_t index = 0; !status && index < count; index++) {
        duct_source source = DUCT_SOURCE_INIT;
        status = sized_import(&source, (const char *)sources + index * sources->size, "duct_source",
                              error);
        if (!status)
            status = save_add_source(save, &source, error);
    }
    return status ? status : save_lay_out(save, error);
}

/* With `ends`, each source is a part. */
static duct_status start(const char *path, const duct_source *sources, size_t count,
                         const duct_save_options *options, uint64_t *ends, duct_future **future,
                         duct_error *error) {
    struct save *save;
    duct_error failure;
    if (options->dtype)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, "%s: only a conversion can cast", path);
    if (save_begin(path, options, ends ? &torch_parts_writer : NULL, count, &save, &failure))
        return fail_with(error, &failure);
    duct_status status = add_sources(save, sources, count, &failure);
    for (size_t index = 0; !status && ends && index < count; index++)
        ends[index] = save->tensors[index].part_end;
    return save_submit(save, status, &failure, future) ? fail_with(error, &failure) : DUCT_OK;
}

duct_status duct_save_async(const char *path, const duct_source *sources, size_t count,
                            const duct_save_options *options, duct_future **future,
                            duct_error *error) {
    duct_save_options ours;
    duct_status status = import_options(path, options, &ours, error);
    return status ? status : start(path, sources, count, &ours, NULL, future, error);
}

duct_status duct_save(const char *path, const duct_source *sources, size_t count,
                      const duct_save_options *options, duct_error *error) {
    duct_save_options ours;
    duct_future *future = NULL;
    duct_status status = import_options(path, options, &ours, error);
    ours.snapshot = DUCT_OFF;
    if (!status)
        status = start(path, sources, count, &ours, NULL, &future, error);
    return await_and_release(status, future, error);
}

duct_status duct_save_parts_async(const char *path, const duct_source *sources, size_t count,
                                  const duct_save_options *options, uint64_t *ends,
                                  duct_future **future, duct_error *error) {
    duct_save_options ours;
    duct_status status = import_options(path, options, &ours, error);
    if (!status && !ends)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: there is no room for the parts' ends", path);
    ours.replace_set = DUCT_OFF;
    return status ? status : start(path, sources, count, &ours, ends, future, error);
}

static void release_checkpoint(void *checkpoint) {
    duct_checkpoint_close(checkpoint);
}

/* A type that we deliver as plain integers must not pass for those in the new file. */
static bool would_lose_type(const struct catalog *catalog, const struct catalog_tensor *tensor,
                            const struct writer *writer) {
    const duct_tensor *info = &tensor->info;
    if (catalog->folder)
        return tensor->is_disguised;
    if (strcmp(catalog->format, torch_writer.name) == 0)
        return strcmp(info->stored_dtype, duct_dtype_name(info->dtype)) != 0;
    return strcmp(info->stored_dtype, safetensors_type_name(info->dtype)) != 0 &&
           writer != &safetensors_writer;
}

static duct_status keep_metadata(struct save *save, const struct catalog *catalog,
                                 duct_error *error) {
    const struct writer *writer = save->destination.writer;
    save->metadata = save->metadata ? save->metadata : catalog->metadata;
    /* transformers asks a safetensors file which framework it is from. */
    if (!save->metadata && strcmp(catalog->format, torch_writer.name) == 0 &&
        writer == &safetensors_writer)
        save->metadata = "{\"format\":\"pt\"}";
    if (!catalog->folder || writer->is_folder || !save->metadata)
        return DUCT_OK;
    struct bytes flat = {0};
    save->metadata = metadata_flatten(save->metadata, &flat)
                         ? arena_copy_text(&save->arena, flat.data, flat.length)
                         : NULL;
    bytes_free(&flat);
    return save->metadata ? DUCT_OK : FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
}

/* Chunks are read by their names, and arrays that cannot be read are not written. */
static duct_status check_in_place(const struct save *save, const struct catalog *catalog,
                                  duct_error *error) {
    char *path = store_path_inside(save->destination.folder, save->destination.name);
    bool is_replaced = !path || store_folder_lies_in(catalog->folder, path);
    free(path);
    if (is_replaced && save->options.atomic == DUCT_OFF)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "with `atomic` off, the source would be removed before it is read");
    for (size_t index = 0; is_replaced && index < catalog->node_count; index++)
        if (catalog->nodes[index].problem)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "replacing the source would lose its array '%s': %s",
                        catalog->nodes[index].name, catalog->nodes[index].problem);
    return DUCT_OK;
}

/* With less, each row of chunks would be decoded again for every index that it spans. */
static void make_room_for_rows(struct save *save, const struct catalog *catalog) {
    uint64_t row_bytes = 0, usual = save->job->settings->chunk_cache_bytes;
    for (size_t index = 0; index < catalog->count; index++)
        row_bytes = larger(row_bytes,
                           chunked_array_row_bytes(
                               (const struct chunked_array *)catalog->tensors[index].chunk.object));
    save->has_grown_cache = row_bytes > usual / 2;
    chunk_cache_set_budget(save->has_grown_cache
                               ? larger(usual, 2 * smaller(row_bytes, machine_free_memory("") / 4))
                               : usual);
}

static duct_status add_checkpoint(struct save *save, duct_checkpoint *checkpoint,
                                  duct_error *error) {
    const struct catalog *catalog = &checkpoint->catalog;
    checkpoint->references++;
    save->lender = checkpoint;
    save->release = release_checkpoint;
    save->tree.nodes = catalog->nodes;
    save->tree.node_count = catalog->node_count;
    duct_status status = keep_metadata(save, catalog, error);
    if (!status && catalog->folder) {
        make_room_for_rows(save, catalog);
        status = check_in_place(save, catalog, error);
    }
    for (size_t index = 0; !status && index < catalog->count; index++) {
        const struct catalog_tensor *tensor = &catalog->tensors[index];
        duct_tensor info = tensor->info;
        if (would_lose_type(catalog, tensor, save->destination.writer))
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "tensor '%s' of %s is %s, which would be lost", info.name, info.file,
                        info.stored_dtype);
        if (strcmp(catalog->format, safetensors_writer.name) != 0)
            info.stored_dtype = NULL;
        status = save_add_stored(save, &info, tensor->chunk.object, tensor->chunk.offset, error);
    }
    return status ? status : save_lay_out(save, error);
}

duct_status duct_convert_async(duct_checkpoint *checkpoint, const char *path,
                               const duct_save_options *options, duct_future **future,
                               duct_error *error) {
    duct_save_options ours;
    duct_status status = import_options(path, options, &ours, error);
    if (!status)
        status = duct_checkpoint_check_cast(checkpoint, ours.dtype, error);
    if (status)
        return status;
    ours.snapshot = DUCT_OFF;
    ours.pickle = NULL;
    ours.engine = ours.engine ? ours.engine : checkpoint->engine;
    struct save *save;
    duct_error failure;
    if (save_begin(path, &ours, NULL, checkpoint->catalog.count, &save, &failure) ||
        save_submit(save, add_checkpoint(save, checkpoint, &failure), &failure, future))
        return fail_with(error, &failure);
    return DUCT_OK;
}

#include "save/conversion.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/machine.h"
#include "decode/array_reader.h"
#include "decode/chunk_cache.h"
#include "format/gguf/tensors.h"
#include "format/metadata.h"
#include "format/safetensors/entry.h"
#include "format/safetensors/safetensors.h"
#include "format/torch/torch.h"
#include "save/bucket_source.h"
#include "save/in_place.h"
#include "save/layout.h"
#include "save/members.h"
#include "save/model_files.h"
#include "save/other_weights.h"
#include "save/sources.h"
#include "save/zarr_source.h"

#include <stdlib.h>
#include <string.h>

/* Quantised blocks are written as bytes, so the metadata says what they are. */
static duct_status add_ggml_types(struct metadata_builder *builder, const struct catalog *catalog,
                                  duct_error *error) {
    struct bytes entry = {0};
    for (size_t index = 0; index < catalog->count; index++) {
        const duct_tensor *info = &catalog->tensors[index].info;
        if (!gguf_type_is_quantised(info->stored_dtype))
            continue;
        bytes_add_text(&entry, entry.length ? "," : "{\"ggml_types\":{");
        bytes_add_json_string(&entry, info->name);
        bytes_print(&entry, ":\"%s\"", info->stored_dtype);
    }
    bytes_add_text(&entry, entry.length ? "}}" : "{}");
    duct_status status =
        bytes_text(&entry) ? metadata_add(builder, entry.data, error) : fail_memory(error);
    bytes_free(&entry);
    return status;
}

/* Only Zarr keeps values that are not strings. Very long ones, such as a tokenizer's vocabulary,
 * would be over its reader's limit.
 */
static duct_status keep_metadata(struct save *save, const struct catalog *catalog,
                                 duct_error *error) {
    const struct writer *writer = save->destination.writer;
    const char *source = save->metadata ? save->metadata : catalog->metadata;
    /* transformers asks a safetensors file which framework it is from. */
    bool is_torchs = strcmp(catalog->format, torch_writer.name) == 0 || catalog->sharding_count;
    if (!source && is_torchs && writer == &safetensors_writer)
        source = "{\"format\":\"pt\"}";
    if (!source)
        return DUCT_OK;
    struct metadata_builder builder = {.most_values = !writer->is_folder ? 0
                                                      : catalog->folder || save->metadata
                                                          ? SIZE_MAX
                                                          : LIMIT_JSON_VALUES};
    char *text = NULL;
    duct_status status = add_ggml_types(&builder, catalog, error);
    if (!status)
        status = metadata_add(&builder, source, error);
    status = metadata_finish(&builder, status, &text, error);
    if (!status)
        status = save_set_metadata(save, text, error);
    free(text);
    return status;
}

/* Grows the chunk cache to two rows of chunks. Otherwise each row would be decoded again for every
 * index that it spans. Zarr is written in tiles, which come back only to the indexes of shards. */
static void make_room_for_rows(struct save *save, const struct catalog *catalog) {
    bool is_tiled = save->destination.writer->is_folder;
    uint64_t row_bytes = is_tiled ? 8 * MIB : 0;
    for (size_t index = 0; !is_tiled && index < catalog->count; index++)
        row_bytes = larger(row_bytes,
                           chunked_array_row_bytes(
                               (const struct chunked_array *)catalog->tensors[index].chunk.object));
    save->reserved_cache_bytes = 2 * (int64_t)smaller(row_bytes, machine_free_memory("") / 4);
    save->reserved_cache = &caches_or_default(catalog->caches)->chunks;
    chunk_cache_reserve(save->reserved_cache, save->reserved_cache_bytes);
    chunk_cache_set_budget(save->reserved_cache, save->job->settings->chunk_cache_bytes);
}

static duct_status add_tensor(struct save *save, const struct catalog_tensor *tensor,
                              duct_error *error) {
    duct_tensor info = tensor->info;
    struct chunked_array *array =
        tensor->grid ? (struct chunked_array *)tensor->chunk.object : NULL;
    if (array)
        chunked_array_begin_conversion(array);
    bool is_time = array && tensor->is_disguised;
    bool keeps_type = save->destination.writer->is_folder
                          ? is_time
                          : save->destination.writer == &safetensors_writer &&
                                safetensors_has_type(info.stored_dtype);
    /* Version 2 may state no fill value, and its missing chunks still have values. */
    if (is_time)
        info.fill_value = chunked_array_coding(array)->fill;
    /* A type that we deliver as plain integers must not pass for those in the new file. */
    if (tensor->is_disguised && !keeps_type)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, "tensor '%s' of %s is %s, which would be lost%s",
                    info.name, info.file, info.stored_dtype, is_time ? "; convert to Zarr" : "");
    info.stored_dtype = keeps_type ? info.stored_dtype : NULL;
    bool is_checked = tensor->checked_object && save->job->settings->checksums != DUCT_OFF;
    struct origin *origin = &save->origins[save->count];
    duct_status status =
        save_add_stored(save, &info, is_checked ? tensor->checked_object : tensor->chunk.object,
                        tensor->chunk.offset, error);
    origin->array = array;
    return status;
}

duct_status conversion_add(struct save *save, const struct catalog *source, const char *source_path,
                           duct_error *error) {
    save->source = source;
    duct_status status = keep_metadata(save, source, error);
    if (!status && source->folder)
        status = save_take_zarr(save, source, error);
    if (!status && source->folder)
        make_room_for_rows(save, source);
    for (size_t index = 0; !status && index < source->count; index++)
        status = add_tensor(save, &source->tensors[index], error);
    if (!status)
        status = members_describe_tensors(save, error);
    if (!status)
        status = save_lay_out(save, error);
    if (!status && save->destination.makes_folder)
        status = model_files_read(save, error);
    if (!status)
        status = other_weights_check(save, error);
    if (!status)
        status = other_weights_warn(save, error);
    if (!status && save->destination.remote)
        return bucket_source_check(save, source, error);
    return status ? status : in_place_check(save, source, source_path, error);
}

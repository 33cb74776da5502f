#include "save/zarr_layout.h"

#include "base/error.h"
#include "decode/chunked_array.h"
#include "format/zarr/cut.h"
#include "save/rechunk.h"

#include <string.h>

static duct_status check_codecs(const struct zarr_tree *tree, duct_error *error) {
    duct_status status = codec_check_presence(&crc32c_codec, error);
    if (!status && tree->is_compressed)
        status = codec_check_presence(&blosc_codec, error);
    return status || !tree->is_compressed ? status : codec_check_presence(&zstd_codec, error);
}

/* Whether one of our saves wrote it, and not as a dataset. */
static bool is_checkpoint(const struct save *save) {
    struct store_folder *folder = save->source ? save->source->folder : NULL;
    return folder && !save->tree.is_dataset && store_recall_document(folder, "zarr.json").save_id;
}

static duct_status cut_converted(struct save *save, size_t index, bool is_of_checkpoint,
                                 struct zarr_cutting *cutting, duct_error *error) {
    struct zarr_array *array = &save->tree.arrays[index];
    const duct_tensor *stored = &save->source->tensors[index].info;
    const struct grid *grid = &save->origins[index].array->grid;
    const uint64_t *chunk = array->info->chunk_shape; /* the source's, or a member's */
    /* A cast would halve or double chunks that were made to fit a slot. */
    bool is_recut = is_of_checkpoint && stored->dtype != array->info->dtype && chunk &&
                    zarr_are_default_chunks(stored, chunk);
    bool keeps_chunks = chunk && !is_recut && grid->chunk_bytes <= LIMIT_CHUNK_BYTES;
    array->omits_fill = !is_of_checkpoint;
    return zarr_cut(array, keeps_chunks ? chunk : NULL,
                    keeps_chunks && grid->level_count > 1 ? grid->cells[0] : NULL, cutting,
                    &save->tree.arena, error);
}

static duct_status cut_arrays(struct save *save, duct_error *error) {
    struct zarr_cutting cutting = {.most_file_bytes = save->options.max_shard_bytes};
    duct_status status = zarr_cutting_parse(&cutting, save->options.chunks, save->options.shards,
                                            &save->arena, error);
    bool is_of_checkpoint = is_checkpoint(save);
    for (size_t index = 0; !status && index < save->count; index++) {
        struct zarr_array *array = &save->tree.arrays[index];
        const struct origin *origin = &save->origins[index];
        array->omits_fill = array->info->fill_value != NULL;
        status = origin->array ? cut_converted(save, index, is_of_checkpoint, &cutting, error)
                               : zarr_cut(array, array->info->chunk_shape, origin->shard_shape,
                                          &cutting, &save->tree.arena, error);
        if (status)
            error_prefix(error, "'%.400s'", array->info->name);
    }
    return status ? status : zarr_cutting_check_used(&cutting, error);
}

/* A checkpoint's tensor may lie under a substitute for its name. Other readers would miss a
 * dataset's array there. */
static duct_status check_paths(const struct zarr_tree *tree, duct_error *error) {
    for (size_t index = 0; index < tree->array_count; index++) {
        const struct zarr_array *array = &tree->arrays[index];
        if (array->info->dimension_names && strcmp(array->path, array->info->name) != 0)
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "'%.400s' would lose its name, which another node has or not every reader "
                        "takes; rename it",
                        array->info->name);
    }
    return DUCT_OK;
}

duct_status save_lay_out_zarr(struct save *save, duct_error *error) {
    struct zarr_tree *tree = &save->tree;
    tree->is_compressed = save->options.compress == DUCT_ON;
    tree->metadata = save->metadata;
    for (size_t index = 0; index < save->count; index++)
        tree->is_dataset |= save->tensors[index].info.dimension_names != NULL;
    duct_status status = check_codecs(tree, error);
    if (!status && !zarr_tree_make(tree, &save->files->outgoing))
        return fail_memory(error);
    if (!status)
        status = check_paths(tree, error);
    if (!status)
        status = cut_arrays(save, error);
    return status ? status : rechunk_plan(save, error);
}

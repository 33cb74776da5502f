#include "save/sources.h"

#include "base/error.h"
#include "base/limits.h"
#include "base/utf8.h"
#include "decode/cast_view.h"
#include "format/metadata.h"
#include "format/zarr/document.h"

#include <string.h>

static duct_status add_named(struct save *save, const duct_source *source, duct_error *error) {
    duct_tensor *info = &save->tensors[save->count].info;
    *info = (duct_tensor){.dtype = source->dtype, .rank = source->rank};
    duct_status status = origin_measure(source, &info->nbytes, error);
    if (status)
        return status;
    info->name = arena_copy_text(&save->arena, source->name, strlen(source->name));
    info->shape = arena_copy(&save->arena, source->shape, source->rank * sizeof(uint64_t));
    if (!info->name || !info->shape)
        return fail_memory(error);
    if (!info->nbytes)
        return DUCT_OK;
    const duct_save_options *options = &save->options;
    struct origin *origin = &save->origins[save->count];
    status = origin_find(&save->builder, &save->arena, source, origin, error);
    bool may_defer = options->copied && options->snapshot != DUCT_OFF &&
                     options->atomic != DUCT_OFF && !options->spare_bytes;
    if (!status && may_defer && (status = origin_defer(&save->arena, source, origin, error)))
        origin_close(origin);
    return status;
}

/* NULL stays NULL. Notes a lack of memory. */
static void *keep(struct save *save, const void *data, size_t nbytes, bool *has_memory) {
    void *copy = data ? arena_copy(&save->arena, data, nbytes) : NULL;
    *has_memory &= copy || !data;
    return copy;
}

static const char *keep_text(struct save *save, const char *text, bool *has_memory) {
    return keep(save, text, text ? strlen(text) + 1 : 0, has_memory);
}

static duct_status check_description(const duct_source *source, duct_error *error) {
    for (uint32_t axis = 0; axis < source->rank; axis++) {
        const char *name = source->dimension_names ? source->dimension_names[axis] : NULL;
        if (name && utf8_valid_length(name, strlen(name)) < strlen(name))
            return FAIL(error, DUCT_ERROR_ARGUMENT, "the name of a dimension is not UTF-8");
        uint64_t chunk = source->chunk_shape ? source->chunk_shape[axis] : 1;
        uint64_t shard = source->shard_shape ? source->shard_shape[axis] : chunk;
        if (!chunk || !shard || shard > INT64_MAX || shard % chunk ||
            (source->shard_shape && !source->chunk_shape))
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "its chunks must have positive lengths, and its shards whole chunks");
    }
    const char *text = source->attributes;
    json_object *attributes = NULL;
    duct_error failure;
    duct_status status = text ? zarr_parse_attributes((struct json_span){text, text + strlen(text)},
                                                      &attributes, &failure)
                              : DUCT_OK;
    if (status)
        return FAIL(error, status == DUCT_ERROR_FORMAT ? DUCT_ERROR_ARGUMENT : status,
                    "its attributes: %s", failure.message);
    status =
        text && !attributes ? FAIL(error, DUCT_ERROR_ARGUMENT, "its attributes are null") : DUCT_OK;
    json_object_put(attributes);
    return status;
}

/* What only Zarr can store of a source. */
static duct_status describe(struct save *save, size_t index, const duct_source *source,
                            duct_error *error) {
    if (!source->dimension_names && !source->attributes && !source->fill_value &&
        !source->chunk_shape && !source->shard_shape)
        return DUCT_OK;
    if (!save->destination.writer->is_folder)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "%s cannot hold its dimension names, attributes, fill value and chunks; end "
                    "the path in .zarr, or leave those out",
                    save->destination.writer->name);
    duct_status status = check_description(source, error);
    if (status)
        return status;
    duct_tensor *info = &save->tensors[index].info;
    size_t shape_bytes = source->rank * sizeof(uint64_t);
    bool has_memory = true;
    const char **names = keep(save, (const void *)source->dimension_names,
                              source->rank * sizeof *names, &has_memory);
    for (uint32_t axis = 0; names && axis < source->rank; axis++)
        names[axis] = keep_text(save, names[axis], &has_memory);
    info->dimension_names = names;
    info->attributes = keep_text(save, source->attributes, &has_memory);
    info->fill_value = keep(save, source->fill_value, duct_dtype_size(source->dtype), &has_memory);
    info->chunk_shape = keep(save, source->chunk_shape, shape_bytes, &has_memory);
    save->origins[index].shard_shape = keep(save, source->shard_shape, shape_bytes, &has_memory);
    return has_memory ? DUCT_OK : fail_memory(error);
}

duct_status save_add_source(struct save *save, const duct_source *source, duct_error *error) {
    size_t length = source->name ? strlen(source->name) : 0;
    if (!source->name || utf8_valid_length(source->name, length) < length)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the name of source %zu is NULL or not UTF-8",
                    save->count);
    if (length > LIMIT_NAME_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT, "a name is over the limit of %d bytes",
                    LIMIT_NAME_BYTES);
    duct_status status = add_named(save, source, error);
    if (!status)
        status = describe(save, save->count++, source, error);
    return WITH_PREFIX(status, error, "tensor '%.400s'", source->name);
}

/* `mask` may be NULL. */
static duct_status cast_stored(struct save *save, struct cast cast, const struct mask *mask,
                               duct_tensor *saved, struct origin *origin, duct_error *error) {
    uint64_t nbytes = saved->nbytes;
    if (nbytes > INT64_MAX / cast_growth(cast))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "tensor '%s' is too large to be cast", saved->name);
    void *fill = saved->fill_value ? arena_allocate(&save->arena, sizeof(double)) : NULL;
    if (fill && mask)
        masked_cast_elements(cast, mask, fill, saved->fill_value, 1);
    else if (fill)
        cast_elements(cast, fill, saved->fill_value, 1);
    if (nbytes)
        origin->object =
            cast_view_create(&save->arena, origin->object, origin->position, nbytes, cast, mask);
    if ((saved->fill_value && !fill) || (nbytes && !origin->object))
        return fail_memory(error);
    saved->dtype = cast.to;
    saved->stored_dtype = NULL;
    saved->fill_value = fill;
    saved->nbytes = cast_bytes(cast, nbytes);
    return DUCT_OK;
}

duct_status save_add_stored(struct save *save, const duct_tensor *info, struct store_object *object,
                            uint64_t position, duct_error *error) {
    const struct cf_variable *variable = save->variables ? &save->variables[save->count] : NULL;
    duct_tensor *saved = &save->tensors[save->count].info;
    struct origin *origin = &save->origins[save->count++];
    *saved = *info;
    saved->attributes = variable ? variable->attributes : info->attributes;
    *origin = (struct origin){
        .channel = save->host, .object = object, .position = position, .identity = object};
    struct cast cast = {info->dtype, save->options.dtype, NULL};
    if (!cast.to || cast.to == cast.from || !dtype_is_castable(cast.from) || info->no_cast_reason ||
        (variable && variable->must_stay_exact))
        return DUCT_OK;
    /* A model's casts are torch's, which let an attention mask overflow. */
    bool is_data = variable && (save->tree.is_dataset || variable->mask.count);
    return cast_stored(save, cast, is_data && !cast_is_exact(cast) ? &variable->mask : NULL, saved,
                       origin, error);
}

/* Zarr's attributes may be any JSON. */
duct_status save_set_metadata(struct save *save, const char *text, duct_error *error) {
    duct_error failure;
    json_object *attributes = NULL;
    duct_status status = save->destination.writer->is_folder && *text == '{'
                             ? zarr_parse_attributes((struct json_span){text, text + strlen(text)},
                                                     &attributes, &failure)
                             : metadata_check(text, &failure);
    json_object_put(attributes);
    if (status)
        return FAIL(error, status == DUCT_ERROR_FORMAT ? DUCT_ERROR_ARGUMENT : status,
                    "the metadata: %s", failure.message);
    save->metadata = arena_copy_text(&save->arena, text, strlen(text));
    return save->metadata ? DUCT_OK : fail_memory(error);
}

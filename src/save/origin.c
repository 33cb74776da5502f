#include "save/origin.h"

#include "base/error.h"
#include "base/settings.h"
#include "engine/route_snapshot.h"
#include "transform/crc_check.h"

#include "base/limits.h"
#include "decode/view.h"
#include <string.h>

#include <inttypes.h>
#include <string.h>

/* GPU memory as an object, so that a view can gather from it on the host. */
struct device_range {
    struct store_object object;
    struct place place;
    const unsigned char *data;
};

static duct_status read_device(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    const struct device_range *range = (const struct device_range *)object;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; offset += parts[index++].iov_len)
        status = range->place.memory->copy(&range->place,
                                           &(struct copy){.to = parts[index].iov_base,
                                                          .from = range->data + offset,
                                                          .length = parts[index].iov_len},
                                           error);
    return WITH_PREFIX(status, error, "%s", object->path);
}

static const struct store_reader device_reader = {.read = read_device};

static struct store_object *view_of_source(struct arena *arena, const char *path,
                                           const struct origin *origin,
                                           const struct arrangement *arrangement,
                                           struct reach reach) {
    if (origin->channel->place.memory->is_addressable)
        return view_of_memory(arena, path, origin->data, arrangement);
    struct device_range *range = arena_allocate(arena, sizeof *range);
    if (!range)
        return NULL;
    *range = (struct device_range){{.reader = &device_reader, .path = path, .size = reach.nbytes},
                                   origin->channel->place,
                                   origin->data - reach.before};
    return view_of_scratch(arena, scratch_create(NULL, arena, &range->object, 0, reach.nbytes),
                           reach.before, arrangement);
}

static struct arrangement arrangement_of(const duct_source *source) {
    return (struct arrangement){source->dtype, 0, source->rank, source->shape, source->strides};
}

duct_status origin_measure(const duct_source *source, uint64_t *nbytes, duct_error *error) {
    struct arrangement arrangement = arrangement_of(source);
    if (!duct_dtype_size(source->dtype))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%d is no dtype", (int)source->dtype);
    if (source->rank > LIMIT_RANK)
        return FAIL(error, DUCT_ERROR_LIMIT, "its %" PRIu32 " axes are over the limit of %d",
                    source->rank, LIMIT_RANK);
    if (source->rank && !source->shape)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "its shape is NULL");
    if (!arrangement_bytes(&arrangement, nbytes))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the size of its shape overflows 64 bits");
    return DUCT_OK;
}

duct_status origin_find(struct batch_builder *builder, struct arena *arena,
                        const duct_source *source, struct origin *origin, duct_error *error) {
    struct arrangement arrangement = arrangement_of(source);
    *origin = (struct origin){.data = source->data, .identity = source->data};
    duct_status status = batch_add_memory(builder, source->data, source->memory, source->stream,
                                          &origin->channel, error);
    if (status || !source->strides || arrangement_is_plain(&arrangement))
        return status;
    struct reach reach;
    if (!arrangement_reach(&arrangement, &reach))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "its strides overflow 64 bits");
    struct origin in_memory = *origin;
    if ((status = batch_add_host(builder, &origin->channel, error)))
        return status;
    origin->data = NULL;
    if ((origin->strides = arena_copy(arena, source->strides, source->rank * sizeof(int64_t))))
        origin->object =
            view_of_source(arena, builder->job->options.path, &in_memory, &arrangement, reach);
    return origin->object ? DUCT_OK : fail_memory(error);
}

/* An origin without strides only borrows its object. */
duct_status origin_defer(struct arena *arena, const duct_source *source, struct origin *origin,
                         duct_error *error) {
    duct_status status = settings_check_switch(source->defer, "defer", error);
    if (status || source->defer != DUCT_ON || !origin->data ||
        origin->channel->place.memory->is_addressable || !crc_check_is_possible())
        return status;
    const char *label = source->label ? source->label : source->name ? source->name : "";
    if (!(label = arena_copy_text(arena, label, strlen(label))) ||
        !(origin->deferral = arena_allocate(arena, sizeof *origin->deferral)))
        return fail_memory(error);
    *origin->deferral = (struct deferral){.label = label};
    return DUCT_OK;
}

void origin_close(const struct origin *origin) {
    if (origin->strides)
        store_close(origin->object);
}

#include "format/dcp/joined_view.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/dcp/archives.h"
#include "store/object.h"
#include "transform/arrangement.h"

#include <stdlib.h>
#include <string.h>

struct joined_view {
    struct store_object object;
    const struct sharding *sharding;
    bool is_checked;
};

/* A range of the tensor's bytes, and where they go. */
struct wanted {
    uint64_t offset, end;
    unsigned char *to;
    uint32_t rank;
    int64_t strides[LIMIT_RANK]; /* of the whole tensor */
};

/* How many of the shard's bytes come before byte `offset` of the tensor. Both are in C order, so a
 * range of the tensor takes one range of each shard. */
static uint64_t bytes_before(const struct tensor_shard *shard, const struct wanted *wanted,
                             uint64_t offset) {
    const int64_t *strides = wanted->strides;
    uint64_t count = 0;
    bool is_inside = true;
    for (uint32_t axis = 0; axis < wanted->rank; axis++) {
        uint64_t index = offset / (uint64_t)strides[axis], start = shard->start[axis];
        count *= shard->shape[axis];
        if (is_inside && index > start)
            count += smaller(index - start, shard->shape[axis]);
        is_inside &= index >= start && index - start < shard->shape[axis];
        offset %= (uint64_t)strides[axis];
    }
    return count * duct_dtype_size(shard->sharding->dtype) + (is_inside ? offset : 0);
}

static duct_status read_values(const struct joined_view *view, struct tensor_shard *shard,
                               uint64_t offset, void *to, size_t length, duct_error *error) {
    duct_status status = dcp_open_archive(shard, error);
    if (status)
        return status;
    const struct shard_contents *contents = shard->contents;
    const struct catalog_tensor *tensor = contents->tensor;
    if (view->is_checked && (status = catalog_check_crcs(&contents->catalog, error)))
        return status;
    return store_read(view->is_checked && tensor->check ? tensor->checked_object
                                                        : tensor->chunk.object,
                      tensor->chunk.offset + offset, to, length, error);
}

static duct_status read_shard(const struct joined_view *view, struct tensor_shard *shard,
                              const struct wanted *wanted, duct_error *error) {
    const struct sharding *sharding = view->sharding;
    uint64_t first = bytes_before(shard, wanted, wanted->offset);
    size_t length = bytes_before(shard, wanted, wanted->end) - first;
    if (!length)
        return DUCT_OK;
    int64_t origin = -(int64_t)wanted->offset;
    for (uint32_t axis = 0; axis < sharding->rank; axis++)
        origin += (int64_t)shard->start[axis] * wanted->strides[axis];
    struct arrangement box = {sharding->dtype, 0, sharding->rank, shard->shape, wanted->strides};
    if (arrangement_is_plain(&box))
        return read_values(view, shard, first, wanted->to + (origin + (int64_t)first), length,
                           error);
    unsigned char *values = malloc(length);
    duct_status status = values ? read_values(view, shard, first, values, length, error)
                                : FAIL_MEMORY(error, view->object.path);
    for (size_t done = 0; !status && done < length;) {
        struct rectangle rows = arrangement_rectangle(&box, first + done, length - done);
        for (size_t row = 0; row < rows.count; row++, done += rows.row_bytes)
            memcpy(wanted->to + (origin + rows.place + (int64_t)row * rows.stride), values + done,
                   rows.row_bytes);
    }
    free(values);
    return status;
}

static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    const struct joined_view *view = (const struct joined_view *)object;
    const struct sharding *sharding = view->sharding;
    struct wanted wanted = {
        .offset = offset, .end = offset + length, .to = to, .rank = sharding->rank};
    uint64_t row_bytes = duct_dtype_size(sharding->dtype);
    for (uint32_t axis = wanted.rank; axis-- > 0; row_bytes *= axis ? sharding->shape[axis] : 1)
        wanted.strides[axis] = (int64_t)row_bytes;
    struct shard_range range =
        sharding_find_rows(sharding, offset / row_bytes, wanted.end / row_bytes + 1);
    duct_status status = DUCT_OK;
    for (struct tensor_shard *shard = range.first; !status && shard < range.end; shard++)
        status = read_shard(view, shard, &wanted, error);
    return status;
}

static duct_status read_joined(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

static duct_status check_files(struct store_object *object, duct_error *error) {
    const struct sharding *sharding = ((const struct joined_view *)object)->sharding;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < sharding->count; index++)
        status = store_check_unchanged(sharding->shards[index].archive.object, error);
    return status;
}

static const struct store_reader joined_reader = {.read = read_joined,
                                                  .check_unchanged = check_files};

struct store_object *joined_view_create(struct arena *arena, const struct sharding *sharding,
                                        const duct_tensor *info, bool is_checked) {
    struct joined_view view = {
        store_view_of(sharding->shards->archive.object, &joined_reader, info->nbytes), sharding,
        is_checked};
    view.object.path = info->file;
    return arena_copy(arena, &view, sizeof view);
}

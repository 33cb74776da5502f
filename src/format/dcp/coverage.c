/* The shards' edges cut an axis into intervals. The shards that cross an interval must cover the
 * remaining axes, which is the same question with one axis less. In a grid, each shard is visited
 * once for each axis. */
#include "format/dcp/coverage.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/dcp/metadata.h"
#include "store/path.h"

#include <stdlib.h>

struct sweep {
    const struct sharding *sharding;
    uint64_t element[LIMIT_RANK];
    uint64_t steps_left;
    duct_error *error;
};

/* A shard along one axis. */
struct interval {
    uint64_t start, stop;
    const struct tensor_shard *shard;
};

static int compare_starts(const void *left, const void *right) {
    return compare_numbers(((const struct interval *)left)->start,
                           ((const struct interval *)right)->start);
}

static duct_status check_element(const struct sweep *sweep, const struct interval *holders,
                                 size_t count) {
    uint32_t rank = sweep->sharding->rank;
    if (count == 1)
        return DUCT_OK;
    if (!count)
        return FAIL(sweep->error, DUCT_ERROR_FORMAT, "its shards leave a gap at %s",
                    dcp_indices_text(sweep->element, rank).text);
    const struct tensor_shard *one = holders[0].shard, *other = holders[1].shard;
    return FAIL(sweep->error, DUCT_ERROR_FORMAT, "its shards at %s in %s and at %s in %s overlap",
                dcp_indices_text(one->start, rank).text, store_last_name(one->archive.object->path),
                dcp_indices_text(other->start, rank).text,
                store_last_name(other->archive.object->path));
}

static duct_status check_axes(struct sweep *sweep, uint32_t axis, const struct interval *given,
                              size_t count);

/* The intervals that cross the current index are kept at the front of `all`. */
static duct_status sweep_axis(struct sweep *sweep, uint32_t axis, struct interval *all,
                              size_t count) {
    duct_status status = DUCT_OK;
    size_t crossing = 0, next = 0;
    for (uint64_t index = 0, stop; !status && index < sweep->sharding->shape[axis]; index = stop) {
        while (next < count && all[next].start == index)
            all[crossing++] = all[next++];
        stop = next < count ? all[next].start : sweep->sharding->shape[axis];
        size_t kept = 0;
        for (size_t each = 0; each < crossing; each++)
            if (all[each].stop > index) {
                stop = smaller(stop, all[each].stop);
                all[kept++] = all[each];
            }
        sweep->element[axis] = index;
        status = check_axes(sweep, axis + 1, all, crossing = kept);
    }
    return status;
}

static duct_status check_axes(struct sweep *sweep, uint32_t axis, const struct interval *given,
                              size_t count) {
    if (axis == sweep->sharding->rank)
        return check_element(sweep, given, count);
    if (count > sweep->steps_left)
        return FAIL(sweep->error, DUCT_ERROR_LIMIT,
                    "its shards are too irregular to be checked within the limit");
    sweep->steps_left -= count;
    struct interval *all = calloc(count + 1, sizeof *all);
    if (!all)
        return fail_memory(sweep->error);
    for (size_t index = 0; index < count; index++) {
        const struct tensor_shard *shard = given[index].shard;
        all[index] =
            (struct interval){shard->start[axis], shard->start[axis] + shard->shape[axis], shard};
    }
    qsort(all, count, sizeof *all, compare_starts);
    duct_status status = sweep_axis(sweep, axis, all, count);
    free(all);
    return status;
}

duct_status coverage_check(const struct sharding *sharding, uint64_t *steps_left,
                           duct_error *error) {
    struct interval *all = calloc(sharding->count + 1, sizeof *all);
    if (!all)
        return fail_memory(error);
    for (size_t index = 0; index < sharding->count; index++)
        all[index].shard = &sharding->shards[index];
    struct sweep sweep = {.sharding = sharding, .steps_left = *steps_left, .error = error};
    duct_status status = check_axes(&sweep, 0, all, sharding->count);
    *steps_left = sweep.steps_left;
    free(all);
    return status;
}

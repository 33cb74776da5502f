#include "update/new_elements.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/zarr/document.h"
#include "format/zarr/types.h"
#include "update/file_change.h"
#include "update/values.h"

#include <math.h>

/* Each thread holds a file. */
#define MARKING_BYTES GIB
enum { MARKING_THREADS = 16 };

struct marking {
    const struct target *target;
    struct mutable_folder folder;
    const unsigned char *missing;
    uint64_t start[LIMIT_RANK], end[LIMIT_RANK];
    uint64_t ones[LIMIT_RANK], unbounded[LIMIT_RANK];
};

static uint64_t files_across(const struct marking *marking, uint32_t axis) {
    uint64_t length = marking->target->array->grid.cells[0][axis];
    return marking->end[axis] > marking->start[axis]
               ? divide_up(marking->end[axis], length) - marking->start[axis] / length
               : 0;
}

/* Returns false when out of memory. */
static bool add_patch(const struct marking *marking, struct file_change *change, size_t place) {
    const struct grid *grid = &marking->target->array->grid;
    const uint64_t *chunk_shape = grid->cells[grid->level_count - 1];
    uint64_t bounds[2 * LIMIT_RANK], nbytes = grid->item_bytes, rest = place;
    for (uint32_t axis = grid->rank; axis-- > 0;) {
        uint64_t across = grid->cells[0][axis] / chunk_shape[axis];
        uint64_t origin = change->origin[axis] + rest % across * chunk_shape[axis];
        uint64_t first = larger(origin, marking->start[axis]);
        uint64_t end = smaller(origin + chunk_shape[axis], marking->end[axis]);
        if (end <= first)
            return true;
        rest /= across;
        bounds[axis] = first - origin;
        nbytes *= bounds[grid->rank + axis] = end - first;
    }
    size_t bounds_bytes = 2 * sizeof *bounds * grid->rank;
    struct chunk_change *patch = malloc(sizeof *patch + bounds_bytes);
    if (!patch)
        return false;
    *patch = (struct chunk_change){
        .next = change->chunks, .place = place, .is_patch = true, .nbytes = nbytes};
    change->chunks = patch;
    memcpy(patch->bounds, bounds, bounds_bytes);
    if (!buffer_pool_take(&patch->memory, nbytes))
        return false;
    struct box box;
    box.rank = 0;
    box_add_axis(&box, nbytes / grid->item_bytes, 0, (int64_t)grid->item_bytes);
    box_copy(&box, grid->item_bytes, patch->memory.data, marking->missing);
    return true;
}

static duct_status mark_file(void *context, size_t number, duct_error *error) {
    struct marking *marking = context;
    const struct target *target = marking->target;
    const struct grid *grid = &target->array->grid;
    if (thread_should_stop())
        return FAIL(error, DUCT_ERROR_CANCELLED, "%s: resizing it was cancelled", target->path);
    struct file_change *change = file_change_create(grid->rank);
    if (!change)
        return FAIL_MEMORY(error, target->path);
    change->steps = marking->ones;
    change->kept_shape = marking->unbounded; /* so the commit fails if another has resized it */
    for (uint32_t axis = grid->rank; axis-- > 0;) {
        uint64_t length = grid->cells[0][axis], across = larger(files_across(marking, axis), 1);
        change->origin[axis] = (marking->start[axis] / length + number % across) * length;
        number /= across;
    }
    bool is_made = true;
    for (size_t place = 0; is_made && place < grid->chunks_in_cell[0]; place++)
        is_made = add_patch(marking, change, place);
    duct_status status = is_made
                             ? file_changes_commit(target, &marking->folder, &change, 1, 1, error)
                             : FAIL_MEMORY(error, target->path);
    file_change_free(change);
    return status;
}

/* What is new along one axis, and not along an earlier one. */
static duct_status mark_along(struct marking *marking, const uint64_t *shape, uint32_t grown,
                              duct_error *error) {
    const struct target *target = marking->target;
    const uint64_t *old = target->info->shape;
    uint64_t count = 1, threads = larger(MARKING_BYTES / target->array->codings[0]->nbytes, 1);
    for (uint32_t axis = 0; axis < target->info->rank; axis++) {
        marking->start[axis] = axis == grown ? old[axis] : 0;
        marking->end[axis] = axis < grown ? smaller(old[axis], shape[axis]) : shape[axis];
        marking->ones[axis] = 1;
        marking->unbounded[axis] = UINT64_MAX;
        count *= files_across(marking, axis);
    }
    duct_status status = count ? mutable_folder_prepare(&marking->folder, false, error) : DUCT_OK;
    return status || !count ? status
                            : thread_for_each(count, (unsigned)smaller(threads, MARKING_THREADS),
                                              mark_file, marking, error);
}

/* xarray gives other dates to cftime, which has no NaT. */
static bool can_be_not_a_time(const char *epoch, const char *calendar) {
    enum { FIRST_YEAR = 1678, LAST_YEAR = 2261 }; /* of NumPy's nanoseconds */
    long year = strtol(epoch, NULL, 10);
    return year >= FIRST_YEAR && year <= LAST_YEAR &&
           (!calendar || !strcasecmp(calendar, "standard") || !strcasecmp(calendar, "gregorian") ||
            !strcasecmp(calendar, "proleptic_gregorian"));
}

/* For times with no _FillValue. Their fill value would be a wrong date or, as netCDF's default, one
 * for which xarray refuses the whole store. They get NaT if there is one, and otherwise zero. */
static duct_status find_blank_time(const duct_tensor *info, unsigned char *blank, bool *is_time,
                                   duct_error *error) {
    const char *text = info->attributes;
    json_object *attributes = NULL;
    duct_status status = zarr_parse_attributes(
        (struct json_span){text, text ? text + strlen(text) : NULL}, &attributes, error);
    const char *units = zarr_text(zarr_field(attributes, "units"));
    const char *since = units ? strstr(units, " since ") : NULL;
    const char *dtype = zarr_text(zarr_field(attributes, "dtype"));
    *is_time = since || (units && dtype && strstr(dtype, "timedelta64"));
    if (since ? can_be_not_a_time(since + strlen(" since "),
                                  zarr_text(zarr_field(attributes, "calendar")))
              : *is_time) {
        if (info->dtype == DUCT_INT64)
            memcpy(blank, &(int64_t){INT64_MIN}, sizeof(int64_t));
        else if (info->dtype == DUCT_FLOAT64)
            memcpy(blank, &(double){NAN}, sizeof(double));
        else if (info->dtype == DUCT_FLOAT32)
            memcpy(blank, &(float){NAN}, sizeof(float));
    }
    json_object_put(attributes);
    return status;
}

duct_status new_elements_mark(const struct target *target, const uint64_t *shape,
                              duct_error *error) {
    struct value_conversion conversion;
    duct_status status = value_conversion_make(target->info, target->is_v2, DUCT_FLOAT64, DUCT_ON,
                                               &conversion, NULL);
    const unsigned char *fill = chunked_array_coding(target->array)->fill;
    unsigned char blank_time[sizeof(int64_t)] = {0};
    bool is_needed = false;
    if (!status && conversion.missing_count) {
        is_needed = !value_is_missing(&conversion, fill);
    } else if (!status && target->array->grid.item_bytes <= sizeof blank_time) {
        status = find_blank_time(target->info, blank_time, &is_needed, NULL);
        is_needed = is_needed && memcmp(fill, blank_time, target->array->grid.item_bytes) != 0;
    }
    if (status == DUCT_ERROR_MEMORY)
        return FAIL_MEMORY(error, target->path);
    if (status || !is_needed)
        return DUCT_OK;
    uint64_t nbytes = target->array->grid.item_bytes;
    for (uint32_t axis = 0; axis < target->info->rank; axis++)
        if (!checked_multiply(nbytes, shape[axis], &nbytes))
            return DUCT_OK; /* the shape is going to be refused */
    struct marking marking = {
        .target = target, .missing = conversion.missing_count ? conversion.missing[0] : blank_time};
    status = site_open(target->site, target->path, &marking.folder, error);
    for (uint32_t axis = 0; !status && axis < target->info->rank; axis++)
        status = mark_along(&marking, shape, axis, error);
    if (!status)
        status = mutable_folder_sync(&marking.folder, error);
    mutable_folder_close(&marking.folder);
    return status;
}

#include "plan/selection.h"

#include "base/error.h"

#include <inttypes.h>

static duct_status check_slices(const duct_tensor *info, const duct_slice *slices, size_t count,
                                duct_error *error) {
    if (count > info->rank || (count && !slices))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%zu slices were given for its %" PRIu32 " axes",
                    count, info->rank);
    for (size_t axis = 0; axis < count; axis++) {
        duct_slice slice = slices[axis];
        if (!slice.step || slice.start > slice.stop || slice.stop > info->shape[axis])
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "the slice %" PRIu64 ":%" PRIu64 ":%" PRIu64
                        " does not fit axis %zu, of length %" PRIu64,
                        slice.start, slice.stop, slice.step, axis, info->shape[axis]);
    }
    return DUCT_OK;
}

/* Folds the axis into the row, or into the axis before it, wherever the bytes simply go on. */
static void add_axis(struct selection *selection, struct selection_axis axis) {
    if (!selection->axis_count && axis.stride == selection->row_bytes) {
        selection->row_bytes *= axis.count;
        return;
    }
    struct selection_axis *next = selection->axes + selection->axis_count;
    if (selection->axis_count && axis.stride == next[-1].stride * next[-1].count) {
        next[-1].count *= axis.count;
    } else {
        *next = axis;
        selection->axis_count++;
    }
    selection->rows *= axis.count;
}

duct_status selection_make(const struct catalog_tensor *tensor, const duct_slice *slices,
                           size_t slice_count, struct arena *arena, struct selection *selection,
                           duct_error *error) {
    const duct_tensor *info = &tensor->info;
    duct_status status = check_slices(info, slices, slice_count, error);
    if (status)
        return status;
    uint64_t stride = duct_dtype_size(info->dtype);
    *selection = (struct selection){
        .offset = tensor->chunk.offset,
        .row_bytes = stride,
        .rows = 1,
        .axes = arena_allocate(arena, slice_count * sizeof *selection->axes),
    };
    if (!selection->axes)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    for (size_t axis = info->rank; axis-- > 0; stride *= info->shape[axis]) {
        duct_slice slice =
            axis < slice_count ? slices[axis] : (duct_slice){0, info->shape[axis], 1};
        if (slice.start == slice.stop) {
            selection->rows = 0;
            break;
        }
        uint64_t count = (slice.stop - slice.start - 1) / slice.step + 1;
        selection->offset += slice.start * stride;
        if (count > 1)
            add_axis(selection, (struct selection_axis){count, slice.step * stride});
    }
    return DUCT_OK;
}

uint64_t selection_row_offset(const struct selection *selection, uint64_t row) {
    uint64_t offset = selection->offset;
    for (size_t axis = 0; axis < selection->axis_count; axis++) {
        offset += row % selection->axes[axis].count * selection->axes[axis].stride;
        row /= selection->axes[axis].count;
    }
    return offset;
}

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

static duct_slice slice_of_axis(const duct_tensor *info, const duct_slice *slices, size_t count,
                                size_t axis) {
    return axis < count ? slices[axis] : (duct_slice){0, info->shape[axis], 1};
}

static uint64_t length_of(duct_slice slice) {
    return slice.start == slice.stop ? 0 : (slice.stop - slice.start - 1) / slice.step + 1;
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
        duct_slice slice = slice_of_axis(info, slices, slice_count, axis);
        uint64_t count = length_of(slice);
        if (!count) {
            selection->rows = 0;
            break;
        }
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

struct scatter {
    struct arrangement arrangement;
    uint64_t shape[]; /* and then the strides */
};

/* Axes are joined where they can be, since each makes more copies. */
static void add_scatter_axis(struct scatter *scatter, int64_t *strides, uint64_t length,
                             int64_t stride) {
    uint32_t *rank = &scatter->arrangement.rank;
    if (*rank && (uint64_t)strides[*rank - 1] == length * (uint64_t)stride)
        length *= scatter->shape[--*rank];
    scatter->shape[*rank] = length;
    strides[(*rank)++] = stride;
}

duct_status selection_scatter(const struct catalog_tensor *tensor, const duct_request *request,
                              struct arena *arena, const struct arrangement **result,
                              duct_error *error) {
    const duct_tensor *info = &tensor->info;
    *result = NULL;
    if (!request->strides)
        return DUCT_OK;
    struct scatter *scatter =
        arena_allocate(arena, sizeof *scatter + 2 * sizeof(uint64_t) * info->rank);
    if (!scatter)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    int64_t *strides = (int64_t *)(scatter->shape + info->rank);
    scatter->arrangement = (struct arrangement){request->dtype ? request->dtype : info->dtype, 0, 0,
                                                scatter->shape, strides};
    for (uint32_t axis = 0; axis < info->rank; axis++) {
        uint64_t length =
            length_of(slice_of_axis(info, request->slices, request->slice_count, axis));
        if (length > 1 && !request->strides[axis])
            return FAIL(error, DUCT_ERROR_ARGUMENT, "the destination's elements share memory");
        if (length > 1)
            add_scatter_axis(scatter, strides, length, request->strides[axis]);
    }
    if (!arrangement_reach(&scatter->arrangement, &(struct reach){0}))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the destination's strides overflow 64 bits");
    *result = arrangement_is_plain(&scatter->arrangement) ? NULL : &scatter->arrangement;
    return DUCT_OK;
}

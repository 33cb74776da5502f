#include "plan/selection.h"

#include "base/error.h"

#include <inttypes.h>

duct_status selection_check_slices(const duct_tensor *info, const duct_request *request,
                                   duct_error *error) {
    const duct_slice *slices = request->slices;
    size_t count = request->slice_count;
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

duct_slice selection_slice(const duct_tensor *info, const duct_request *request, size_t axis) {
    return axis < request->slice_count ? request->slices[axis]
                                       : (duct_slice){0, info->shape[axis], 1};
}

uint64_t selection_length(duct_slice slice) {
    return slice.start == slice.stop ? 0 : (slice.stop - slice.start - 1) / slice.step + 1;
}

struct grid_span selection_span(duct_slice slice, int64_t stride) {
    uint64_t count = selection_length(slice);
    return (struct grid_span){slice.start, count > 1 ? slice.step : 1, count, stride};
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

static duct_status find_rows(const struct catalog_tensor *tensor, const duct_request *request,
                             struct arena *arena, struct selection *selection, duct_error *error) {
    const duct_tensor *info = &tensor->info;
    duct_status status = selection_check_slices(info, request, error);
    if (status)
        return status;
    uint64_t stride = duct_dtype_size(info->dtype);
    *selection = (struct selection){
        .offset = tensor->chunk.offset,
        .row_bytes = stride,
        .rows = 1,
        .axes = arena_allocate(arena, request->slice_count * sizeof *selection->axes),
    };
    if (!selection->axes)
        return fail_memory(error);
    for (size_t axis = info->rank; axis-- > 0; stride *= info->shape[axis]) {
        duct_slice slice = selection_slice(info, request, axis);
        uint64_t count = selection_length(slice);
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

static duct_status find_scatter(const struct catalog_tensor *tensor, const duct_request *request,
                                struct cast cast, struct arena *arena,
                                const struct arrangement **result, duct_error *error) {
    const duct_tensor *info = &tensor->info;
    *result = NULL;
    if (!request->strides)
        return DUCT_OK;
    struct scatter *scatter =
        arena_allocate(arena, sizeof *scatter + 2 * sizeof(uint64_t) * info->rank);
    if (!scatter)
        return fail_memory(error);
    int64_t *strides = (int64_t *)(scatter->shape + info->rank);
    scatter->arrangement =
        (struct arrangement){cast.to ? cast.to : info->dtype, 0, 0, scatter->shape, strides};
    for (uint32_t axis = 0; axis < info->rank; axis++) {
        uint64_t length = selection_length(selection_slice(info, request, axis));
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

duct_status selection_check(const struct catalog_tensor *tensor, const duct_request *request,
                            struct cast cast, struct arena *arena, struct checked_request *checked,
                            duct_error *error) {
    *checked = (struct checked_request){0};
    duct_status status = find_rows(tensor, request, arena, &checked->selection, error);
    if (status)
        return status;
    uint64_t nbytes = checked->nbytes = checked->selection.rows * checked->selection.row_bytes;
    if (nbytes > INT64_MAX / cast_growth(cast))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "it is too large to be cast");
    if (request->nbytes != cast_bytes(cast, nbytes))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "it needs %" PRIu64 " bytes, but the destination has %" PRIu64,
                    cast_bytes(cast, nbytes), request->nbytes);
    return nbytes ? find_scatter(tensor, request, cast, arena, &checked->scatter, error) : DUCT_OK;
}

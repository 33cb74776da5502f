#include "plan/lists.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "plan/selection.h"

#include <inttypes.h>

/* A copy to a GPU takes the driver a few microseconds, in which the host could gather this much. */
#define LEAST_POINT_BYTES (16 * KIB)

static duct_status add_list(const duct_tensor *info, const duct_request *request, size_t number,
                            struct listed_request *listed, duct_error *error) {
    const duct_index_list *list = &request->lists[number], *leader = request->lists;
    if (list->axis >= info->rank || (number && list->axis <= list[-1].axis))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the lists' axes must ascend, and be among its %" PRIu32, info->rank);
    while (leader->group != list->group)
        leader++;
    if (list->count != leader->count || (list->count && !list->indices))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the list for axis %" PRIu32 " is NULL, or not as long as its group's first",
                    list->axis);
    listed->lists[list->axis] = list;
    listed->leaders[list->axis] = leader->axis;
    listed->slices[list->axis] = (duct_slice){0, 1, 1};
    listed->shape[list->axis] = list == leader ? list->count : 1;
    return DUCT_OK;
}

duct_status lists_check(const struct catalog_tensor *tensor, const duct_request *request,
                        struct cast cast, struct arena *arena, struct listed_request *listed,
                        duct_error *error) {
    const duct_tensor *info = &tensor->info;
    duct_status status = request->lists ? selection_check_slices(info, request, error)
                                        : FAIL(error, DUCT_ERROR_ARGUMENT, "the lists are NULL");
    for (uint32_t axis = 0; !status && axis < info->rank; axis++) {
        listed->lists[axis] = NULL;
        listed->slices[axis] = selection_slice(info, request, axis);
        listed->shape[axis] = selection_length(listed->slices[axis]);
    }
    for (size_t number = 0; !status && number < request->list_count; number++)
        status = add_list(info, request, number, listed, error);
    if (status)
        return status;
    struct arrangement values = {info->dtype, 0, info->rank, listed->shape, NULL};
    if (!arrangement_bytes(&values, &listed->nbytes))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the lists select over 2^63 bytes");
    uint64_t dense_stride = cast_bytes(cast, duct_dtype_size(info->dtype));
    for (uint32_t axis = info->rank; axis-- > 0; dense_stride *= listed->shape[axis])
        listed->strides[axis] = request->strides ? request->strides[axis] : (int64_t)dense_stride;
    /* The destination is checked as that of a whole tensor of the selection's shape. */
    struct catalog_tensor selected = {
        .info = {.dtype = info->dtype, .rank = info->rank, .shape = listed->shape}};
    duct_request whole = {.nbytes = request->nbytes, .strides = request->strides};
    struct checked_request checked;
    return selection_check(&selected, &whole, cast, arena, &checked, error);
}

bool lists_are_thin(const struct catalog_tensor *tensor, const struct listed_request *listed) {
    const struct grid *grid = tensor->grid;
    uint64_t nbytes = duct_dtype_size(tensor->info.dtype);
    for (uint32_t axis = tensor->info.rank - 1; !listed->lists[axis]; axis--) {
        uint64_t length = grid ? grid->cells[grid->level_count - 1][axis] : UINT64_MAX;
        nbytes *= smaller(listed->shape[axis], divide_up(length, listed->slices[axis].step));
    }
    return nbytes < LEAST_POINT_BYTES;
}

duct_status lists_index(const uint64_t *shape, const duct_index_list *list, uint64_t point,
                        uint64_t *index, duct_error *error) {
    int64_t given = list->indices[point];
    *index = (uint64_t)given + (given < 0 ? shape[list->axis] : 0);
    if (*index < shape[list->axis])
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "index %" PRId64 " is out of bounds for axis %" PRIu32 ", of length %" PRIu64,
                given, list->axis, shape[list->axis]);
}

static duct_status sort_points(const struct listed_request *listed, const struct grid *grid,
                               struct arena *arena, struct grid_list *list, duct_error *error) {
    if (!grid_list_has_keys(grid, list))
        return FAIL(error, DUCT_ERROR_LIMIT, "it has too many elements to be read by points");
    struct keyed *points = list->count < PTRDIFF_MAX / sizeof *points
                               ? arena_allocate(arena, list->count * sizeof *points)
                               : NULL;
    if (!points)
        return fail_memory(error);
    uint64_t position[LIMIT_RANK];
    for (size_t point = 0; point < list->count; point++) {
        for (const uint32_t *axis = list->axes; axis < list->axes + list->axis_count; axis++) {
            duct_status status =
                lists_index(grid->shape, listed->lists[*axis], point, &position[*axis], error);
            if (status)
                return status;
        }
        points[point] = (struct keyed){grid_list_key(grid, list, position), point};
    }
    list->points = points;
    return radix_sort(points, list->count) ? DUCT_OK : fail_memory(error);
}

duct_status lists_select(const struct listed_request *listed, struct arena *arena,
                         struct grid_selection *selection, duct_error *error) {
    uint32_t rank = selection->grid->rank;
    struct grid_span *spans = arena_allocate(arena, rank * sizeof *spans);
    struct grid_list *lists = arena_allocate(arena, rank * sizeof *lists);
    uint32_t *axes = arena_allocate(arena, rank * sizeof *axes);
    duct_status status = spans && lists && axes ? DUCT_OK : fail_memory(error);
    selection->spans = spans;
    selection->lists = lists;
    selection->list_count = 0;
    for (uint32_t axis = 0; !status && axis < rank; axis++) {
        spans[axis] = selection_span(listed->slices[axis], listed->strides[axis]);
        if (!listed->lists[axis] || listed->leaders[axis] != axis)
            continue;
        struct grid_list *list = &lists[selection->list_count++];
        *list = (struct grid_list){
            .axes = axes, .stride = listed->strides[axis], .count = listed->shape[axis]};
        for (uint32_t member = axis; member < rank; member++)
            if (listed->lists[member] && listed->leaders[member] == axis)
                axes[list->axis_count++] = member;
        axes += list->axis_count;
        status = sort_points(listed, selection->grid, arena, list, error);
    }
    return status;
}

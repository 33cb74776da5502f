#include "plan/listed_slabs.h"

#include "base/error.h"
#include "engine/transfer.h"

struct slab_grid {
    struct grid grid;
    struct grid_selection selection;
    uint64_t slab[];
};

static struct listed_slab describe(struct chunk_use use, const int64_t *strides) {
    const struct grid *grid = use.selection->grid;
    struct used_part used = listed_part(&use, strides, NULL);
    uint64_t origin[LIMIT_RANK];
    grid_origin(grid, use.number, origin);
    for (uint32_t axis = 0; axis < grid->rank; axis++)
        used.start += origin[axis] * (uint64_t)strides[axis];
    return (struct listed_slab){use, used.start, used.length, used.selected_bytes};
}

duct_status listed_slabs_find(const duct_tensor *info, const struct listed_request *listed,
                              struct grid_selection selection, struct arena *arena,
                              const struct listed_slab **slabs, uint64_t *count,
                              duct_error *error) {
    if (!info->nbytes)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "a list indexes an axis of length 0");
    struct slab_grid *own = arena_allocate(arena, sizeof *own + info->rank * sizeof *own->slab);
    if (!own)
        return fail_memory(error);
    own->grid = (struct grid){.rank = info->rank,
                              .level_count = 1,
                              .shape = info->shape,
                              .cells = {own->slab},
                              .item_bytes = duct_dtype_size(info->dtype)};
    grid_slab_shape(info->rank, info->shape, own->grid.item_bytes, SLOT_GRAIN, own->slab);
    own->selection = selection;
    own->selection.grid = &own->grid;
    duct_status status = lists_select(listed, arena, &own->selection, error);
    if (status)
        return status;
    const struct keyed *touched = grid_touched_chunks(&own->selection, arena, count);
    struct listed_slab *found = touched ? arena_allocate(arena, *count * sizeof *found) : NULL;
    if (!found)
        return fail_memory(error);
    int64_t strides[LIMIT_RANK];
    grid_plain_strides(&own->grid, strides);
    for (size_t index = 0; index < *count; index++)
        found[index] = describe((struct chunk_use){touched[index].key, &own->selection}, strides);
    *slabs = found;
    return DUCT_OK;
}

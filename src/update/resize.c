/* What lies past an array's end is cleared after it shrinks, for the sake of other writers that may
 * grow it. It is also cleared before it grows, since a crash or another writer may have left some.
 */
#include "update/resize.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/zarr/keys.h"
#include "format/zarr/write.h"
#include "store/local/move.h"
#include "update/file_change.h"
#include "update/new_elements.h"

/* Each thread that trims holds a file. */
#define TRIMMING_BYTES GIB
enum { CLEARING_THREADS = 16, FILES_AT_ONCE = MOST_FILES_IN_COMMIT };
/* So many files are listed in the time that asking for one takes. */
enum { LISTED_IN_FOLDER = 16, LISTED_IN_BUCKET = 100 };
/* A sparse array may have far fewer files than its shape has room for. */
#define MOST_ASKED_FILES 1e5

struct clearing {
    const struct target *target;
    uint64_t kept_shape[LIMIT_RANK];
    struct mutable_folder folder;
    struct store_listing keys;
};

/* Whether the file has anything outside the kept shape. */
static bool describe_change(const struct clearing *clearing, const char *key,
                            struct file_change *change) {
    const struct grid *grid = &clearing->target->array->grid;
    if (!target_parse_key(clearing->target, key, change->origin))
        return false;
    bool is_cut = false;
    change->is_whole = false;
    change->kept_shape = clearing->kept_shape;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        uint64_t end = clearing->kept_shape[axis];
        change->is_whole |= change->origin[axis] >= end;
        is_cut |= end - smaller(change->origin[axis], end) < grid->cells[0][axis];
    }
    return is_cut;
}

/* Removals go together. A file that is trimmed goes alone, to bound the memory. */
static duct_status clear_some(void *context, size_t number, duct_error *error) {
    struct clearing *clearing = context;
    const struct target *target = clearing->target;
    struct file_change *changes[FILES_AT_ONCE] = {0};
    size_t count = 0, end = smaller((number + 1) * FILES_AT_ONCE, clearing->keys.count);
    duct_status status = thread_should_stop() ? FAIL(error, DUCT_ERROR_CANCELLED,
                                                     "%s: resizing it was cancelled", target->path)
                                              : DUCT_OK;
    for (size_t index = number * FILES_AT_ONCE; !status && index < end; index++) {
        struct file_change **change = &changes[count];
        if (!*change && !(*change = file_change_create(target->info->rank)))
            status = FAIL_MEMORY(error, target->path);
        else if (!describe_change(clearing, clearing->keys.names[index], *change))
            continue;
        else if ((*change)->is_whole)
            count++;
        else
            status = file_changes_commit(target, &clearing->folder, change, 1, 1, error);
    }
    if (!status && count)
        status = file_changes_commit(target, &clearing->folder, changes, count, 1, error);
    for (size_t index = 0; index < FILES_AT_ONCE; index++)
        file_change_free(changes[index]);
    return status;
}

/* The files that an array of `shape` has, from the one with element `start` of `along`. */
static double count_files(const struct grid *grid, const uint64_t *shape, uint32_t along,
                          uint64_t start) {
    double count = 1;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        uint64_t length = grid->cells[0][axis];
        uint64_t across = divide_up(shape[axis], length) - (axis == along ? start / length : 0);
        count *= (double)across;
    }
    return count;
}

/* An append then takes no longer as the array grows. Returns false when out of memory. */
static bool name_files(const struct target *target, const uint64_t *shape, uint32_t along,
                       struct store_listing *keys) {
    const struct grid *grid = &target->array->grid;
    uint64_t start = target->info->shape[along], origin[LIMIT_RANK];
    size_t count = (size_t)count_files(grid, shape, along, start);
    bool is_done = true;
    for (size_t number = 0; is_done && number < count; number++) {
        for (uint64_t axis = grid->rank, rest = number; axis-- > 0;) {
            uint64_t length = grid->cells[0][axis], first = axis == along ? start / length : 0;
            uint64_t across = divide_up(shape[axis], length) - first;
            origin[axis] = (first + rest % across) * length;
            rest /= across;
        }
        char key[ZARR_CHUNK_NAME_BYTES];
        target_key(target, origin, key);
        is_done = store_listing_add(keys, key);
    }
    return is_done;
}

/* `axes` has a bit for each axis past whose end nothing is to remain: within the `grown` shape, if
 * there is one, and then `axes` has a single bit. */
static duct_status clear_past_end(const struct target *target, uint64_t axes, const uint64_t *grown,
                                  duct_error *error) {
    if (!axes)
        return DUCT_OK;
    struct clearing clearing = {.target = target};
    for (uint32_t axis = 0; axis < target->info->rank; axis++)
        clearing.kept_shape[axis] = axes >> axis & 1 ? target->info->shape[axis] : UINT64_MAX;
    uint64_t threads = larger(TRIMMING_BYTES / target->array->codings[0]->nbytes, 1);
    duct_status status = site_open(target->site, target->path, &clearing.folder, error);
    if (!status && !grown)
        status = mutable_folder_list(&clearing.folder, true, &clearing.keys, error);
    else if (!status && !name_files(target, grown, (uint32_t)__builtin_ctzll(axes), &clearing.keys))
        status = FAIL_MEMORY(error, target->path);
    if (!status)
        status = mutable_folder_prepare(&clearing.folder, false, error);
    if (!status)
        status = thread_for_each(divide_up(clearing.keys.count, FILES_AT_ONCE),
                                 (unsigned)smaller(threads, CLEARING_THREADS), clear_some,
                                 &clearing, error);
    if (!status)
        status = mutable_folder_sync(&clearing.folder, error);
    store_listing_free(&clearing.keys);
    mutable_folder_close(&clearing.folder);
    return status;
}

/* Asks for each file of the new part if they are few, and otherwise lists all. Updates `ends`. */
static duct_status clear_new_part(const struct target *target, const uint64_t *shape,
                                  uint64_t *ends, duct_error *error) {
    const struct grid *grid = &target->array->grid;
    const uint64_t *old = target->info->shape;
    double listing =
        count_files(grid, old, 0, 0) / (target->site.remote ? LISTED_IN_BUCKET : LISTED_IN_FOLDER);
    duct_status status = DUCT_OK;
    for (uint32_t axis = 0; !status && axis < grid->rank; axis++) {
        if (shape[axis] <= larger(old[axis], ends[axis]))
            continue;
        double count = count_files(grid, shape, axis, old[axis]);
        bool asks = count < listing && count <= MOST_ASKED_FILES;
        status = clear_past_end(target, (uint64_t)1 << axis, asks ? shape : NULL, error);
        ends[axis] =
            asks ? divide_up(shape[axis], grid->cells[0][axis]) * grid->cells[0][axis] : UINT64_MAX;
    }
    return status;
}

struct reshaping {
    const struct target *target;
    struct bytes shape;
};

static duct_status set_shape(void *context, struct mutable_folder *folder, struct json_span old,
                             struct bytes *text, duct_error *error) {
    const struct reshaping *reshaping = context;
    const struct target *target = reshaping->target;
    duct_status status = target_check_text(target, folder, old, error);
    if (!status &&
        (status = zarr_set_member(old, "shape", span_of_bytes(&reshaping->shape), text, error)))
        error_prefix(error, "%s", target->path);
    struct target *readable = NULL;
    if (!status)
        status = target_parse(target->site, target->path, target->is_v2, span_of_bytes(text),
                              (struct json_span){0}, &readable, error);
    target_release(readable);
    return status;
}

static duct_status write_shape(const struct hierarchy *hierarchy, const struct target *target,
                               const uint64_t *shape, struct target **resized, duct_error *error) {
    struct reshaping reshaping = {.target = target};
    zarr_print_numbers(&reshaping.shape, shape, target->info->rank);
    int lock = -1;
    duct_status status = reshaping.shape.has_failed ? FAIL_MEMORY(error, target->path)
                                                    : hierarchy_lock(hierarchy, &lock, error);
    if (!status)
        status = document_edit(target->site, target->path, array_document_name(target->is_v2),
                               set_shape, &reshaping, error);
    if (!status && !(status = target_reload(target, resized, error)))
        status = hierarchy_consolidate(hierarchy, target->path, target->is_v2, error);
    folder_unlock(lock);
    bytes_free(&reshaping.shape);
    return status;
}

duct_status target_resize(const struct hierarchy *hierarchy, const struct target *target,
                          const uint64_t *shape, struct target **resized, duct_error *error) {
    uint64_t growing = 0, shrinking = 0;
    for (uint32_t axis = 0; axis < target->info->rank; axis++) {
        growing |= (uint64_t)(shape[axis] > target->info->shape[axis]) << axis;
        shrinking |= (uint64_t)(shape[axis] < target->info->shape[axis]) << axis;
    }
    uint64_t ends[LIMIT_RANK];
    memcpy(ends, target->clean_ends, sizeof ends);
    duct_status status = target_check_writable(target, error);
    if (!status)
        status = clear_new_part(target, shape, ends, error);
    if (!status && growing)
        status = new_elements_mark(target, shape, error);
    if (!status)
        status = write_shape(hierarchy, target, shape, resized, error);
    if (!status)
        status = clear_past_end(*resized, shrinking, NULL, error);
    for (uint32_t axis = 0; *resized && axis < target->info->rank; axis++)
        (*resized)->clean_ends[axis] = status ? 0 : shrinking >> axis & 1 ? UINT64_MAX : ends[axis];
    return status;
}

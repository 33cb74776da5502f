#include "save/stored_files.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "catalog/chunk_table.h"
#include "format/zarr/keys.h"
#include "store/bucket.h"
#include "store/remote.h"
#include "store/store.h"

#include <string.h>

enum { LEAST_LISTED_FILES = 16 };

struct walk {
    struct tiling tiling;
    struct number_set *files;
    const char *root; /* the array's folder, with a final slash */
    bool has_document;
};

struct tiling stored_files_tiling(const struct chunked_array *array) {
    const struct grid *grid = &array->grid;
    return (struct tiling){grid->rank, grid->shape, grid->cells[0], grid->cells[0]};
}

/* Reads a key in any of Zarr's styles, or the start of one. Returns how many indices it has, or -1.
 * A stray file that passes for a chunk only costs a look for the real one. */
static int parse_key(const struct tiling *tiling, const char *key, uint64_t *position) {
    key += *key == 'c' ? 1 + (key[1] == '.' || key[1] == '/') : 0;
    uint32_t axis = 0;
    for (char *end; *key; key = end + (*end != '\0'), axis++) {
        uint64_t index = strtoull(key, &end, 10);
        if (axis == tiling->rank || end == key || !strchr("./", *end) ||
            index >= divide_up(tiling->shape[axis], tiling->group[axis]))
            return -1;
        position[axis] = index * tiling->group[axis];
    }
    return (int)axis;
}

/* `is_partial` says that the key may be a folder of chunks. */
static duct_status note_key(struct walk *walk, const char *key, bool *is_partial,
                            duct_error *error) {
    uint64_t position[LIMIT_RANK];
    int count = parse_key(&walk->tiling, key, position);
    walk->has_document |= strcmp(key, "zarr.json") == 0 || strcmp(key, ".zarray") == 0;
    *is_partial = count >= 0 && count < (int)walk->tiling.rank;
    return count < (int)walk->tiling.rank ||
                   number_set_add(walk->files, tiling_group_at(&walk->tiling, position))
               ? DUCT_OK
               : FAIL_MEMORY(error, walk->root);
}

static duct_status list_local(struct walk *walk, const char *path, duct_error *error) {
    if (thread_should_stop())
        return FAIL(error, DUCT_ERROR_CANCELLED, "%s: cancelled", walk->root);
    struct store_listing listing;
    duct_status status = store_list(NULL, path, &listing, error);
    for (size_t index = 0; !status && index < listing.count; index++) {
        char *inner = store_path_inside(path, listing.names[index]);
        bool is_partial = false;
        status = inner ? note_key(walk, inner + strlen(walk->root), &is_partial, error)
                       : FAIL_MEMORY(error, path);
        if (!status && is_partial)
            status = list_local(walk, inner, error);
        free(inner);
    }
    store_listing_free(&listing);
    return status;
}

static duct_status list_bucket(struct walk *walk, struct remote *remote, duct_error *error) {
    struct bucket_listing listing = {0};
    duct_status status = buckets.list(remote, walk->root, LIST_TREE, &listing, error);
    for (size_t index = 0; !status && index < listing.count; index++)
        status = note_key(walk, listing.entries[index].name, &(bool){false}, error);
    bucket_listing_free(&listing);
    return status;
}

/* A zip file in a bucket passes for one, but its listing lacks the document. */
static bool can_list(const struct store_folder *folder) {
    return store_folder_location(folder) || (folder->is_remote && remote_is_bucket(folder->path));
}

/* For the caller to free. */
static char *folder_of(const struct chunked_array *array) {
    const char *location = store_folder_location(array->folder);
    return store_path_inside(location ? location : array->folder->path,
                             ((const struct zarr_keys *)array->locator)->prefix);
}

static duct_status list_table(const struct chunked_array *array, struct number_set *files,
                              duct_error *error) {
    duct_status status = chunk_table_fill(array->grid.table, error);
    const struct chunk_list *list = array->grid.table->list;
    for (size_t index = 0; !status && index < list->count; index++)
        if (!number_set_add(files, list->entries[index].number))
            status = FAIL_MEMORY(error, array->object.path);
    return status;
}

duct_status stored_files_list(const struct catalog *catalog, const struct chunked_array *array,
                              struct number_set *files, duct_error *error) {
    if (array->grid.table)
        return list_table(array, files, error);
    struct walk walk = {.tiling = stored_files_tiling(array), .files = files};
    uint64_t count = tiling_group_count(&walk.tiling);
    duct_status status = DUCT_OK;
    if (count >= LEAST_LISTED_FILES && can_list(array->folder)) {
        char *root = folder_of(array);
        walk.root = root;
        status = !root                      ? FAIL_MEMORY(error, array->folder->path)
                 : array->folder->is_remote ? list_bucket(&walk, catalog->remote, error)
                                            : list_local(&walk, root, error);
        free(root);
    }
    if (status == DUCT_ERROR_MEMORY || status == DUCT_ERROR_CANCELLED)
        return status;
    /* A listing that lacks the array's own document is not of the place where its chunks are. */
    if (!status && walk.has_document) {
        number_set_sort(files);
        return store_check_folder(array->folder, error);
    }
    number_set_free(files);
    *files = (struct number_set){.has_all = true, .count = count};
    return DUCT_OK;
}

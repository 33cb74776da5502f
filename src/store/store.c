#include "store/store.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "store/local.h"

#include <stdio.h>

/* The last takes whatever the others do not claim. */
static const struct store *const stores[] = {&local_store};

static const struct store *store_for(const char *path) {
    for (size_t index = 0; index + 1 != COUNT_OF(stores); index++)
        if (stores[index]->claims(path))
            return stores[index];
    return stores[COUNT_OF(stores) - 1];
}

bool store_exists(const char *path) {
    return store_for(path)->exists(path);
}

bool store_is_folder(const char *path) {
    return store_for(path)->is_folder(path);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

duct_status store_list(const char *folder, struct store_listing *listing, duct_error *error) {
    *listing = (struct store_listing){0};
    duct_status status = store_for(folder)->list(folder, listing, error);
    store_listing_sort(listing);
    return status;
}

bool store_listing_add(struct store_listing *listing, const char *name) {
    const char *copy = arena_copy_text(&listing->arena, name, strlen(name));
    if (!copy ||
        !array_reserve(&listing->names, &listing->capacity, listing->count + 1, sizeof copy))
        return false;
    listing->names[listing->count++] = copy;
    return true;
}

void store_listing_sort(struct store_listing *listing) {
    if (listing->count)
        qsort(listing->names, listing->count, sizeof *listing->names, compare_names);
}

bool store_listing_has(const struct store_listing *listing, const char *name) {
    return listing->count &&
           bsearch(&name, listing->names, listing->count, sizeof name, compare_names);
}

void store_listing_free(struct store_listing *listing) {
    free(listing->names);
    arena_free(&listing->arena);
    *listing = (struct store_listing){0};
}

duct_status store_open(const char *path, struct store_object **object, duct_error *error) {
    return store_for(path)->open(path, object, error);
}

duct_status store_read(struct store_object *object, uint64_t offset, void *data, size_t length,
                       duct_error *error) {
    return object->store->read(object, offset, &(struct iovec){data, length}, 1, error);
}

duct_status store_read_text(struct store_object *object, uint64_t offset, size_t length,
                            char **text, duct_error *error) {
    char *bytes = malloc(length + 1);
    if (!bytes)
        return FAIL_MEMORY(error, object->path);
    duct_status status = store_read(object, offset, bytes, length, error);
    if (status) {
        free(bytes);
        return status;
    }
    bytes[length] = '\0';
    *text = bytes;
    return DUCT_OK;
}

void store_close(struct store_object *object) {
    if (object)
        object->store->close(object);
}

static char *join(const char *folder, size_t length, const char *name) {
    const char *slash = length && folder[length - 1] != '/' ? "/" : "";
    char *path;
    return asprintf(&path, "%.*s%s%s", (int)length, folder, slash, name) < 0 ? NULL : path;
}

char *store_path_inside(const char *folder, const char *name) {
    return join(folder, strlen(folder), name);
}

char *store_path_beside(const char *file, const char *name) {
    const char *slash = strrchr(file, '/');
    return join(file, slash ? (size_t)(slash - file) + 1 : 0, name);
}

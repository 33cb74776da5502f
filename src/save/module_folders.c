#include "save/module_folders.h"

#include "base/bytes.h"
#include "base/error.h"
#include "base/retry.h"
#include "store/remote.h"

#include <json.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* json-c's tree is far larger than its text. Real lists take under a kilobyte. */
enum { MOST_MODULES_BYTES = 1 << 20 };

/* A link could lead out of the model's folder, or in a circle. */
static bool is_real_folder(const struct module_walk *walk, const char *path) {
    if (store_is_url(path))
        return store_is_known_folder(walk->remote, path);
    struct stat about;
    return RETRY(lstat(path, &about)) == 0 && S_ISDIR(about.st_mode);
}

duct_status module_folders_add(struct module_walk *walk, const char *name, duct_error *error) {
    struct store_listing entries = {0};
    char *path = store_path_inside(walk->model_folder, name);
    duct_status status =
        path ? store_list(walk->remote, path, &entries, error) : fail_memory(error);
    for (size_t index = 0; !status && index < entries.count; index++) {
        if (*entries.names[index] == '.')
            continue;
        char *inner = store_path_inside(name, entries.names[index]);
        char *whole = store_path_inside(path, entries.names[index]);
        if (inner && whole && is_real_folder(walk, whole))
            status = module_folders_add(walk, inner, error);
        else if (!inner || !whole ||
                 (!store_is_folder(whole) && !store_listing_add(&walk->files, inner)))
            status = fail_memory(error);
        free(inner);
        free(whole);
    }
    store_listing_free(&entries);
    free(path);
    return status;
}

/* A bucket has no links, and lists nothing for a name that is no folder. */
static bool may_enter(const struct module_walk *walk, const char *path) {
    return (store_is_url(path) && remote_is_bucket(path)) || is_real_folder(walk, path);
}

/* Adds nothing unless `given` leads to a folder inside the model's. */
static duct_status add_module(struct module_walk *walk, const char *given, duct_error *error) {
    struct bytes path = {0};
    bytes_add_text(&path, walk->model_folder);
    path.length -= path.length > 1 && path.data[path.length - 1] == '/';
    size_t name_start = path.length + 1;
    bool is_inside = *given != '/';
    for (size_t length; is_inside && *given; given += length + (given[length] == '/')) {
        length = strcspn(given, "/");
        if (!length || (length == 1 && *given == '.'))
            continue;
        bytes_add_text(&path, "/");
        bytes_add(&path, given, length);
        is_inside = *given != '.' && bytes_text(&path) &&
                    (walk->follows_links ? store_is_folder(path.data) : may_enter(walk, path.data));
    }
    duct_status status = path.has_failed ? fail_memory(error) : DUCT_OK;
    if (!status && is_inside && path.length > name_start)
        status = module_folders_add(walk, path.data + name_start, error);
    bytes_free(&path);
    return status;
}

/* The list is [{"path": "1_Pooling", ...}, ...]. */
duct_status module_folders_add_listed(struct module_walk *walk, const char *text, size_t length,
                                      duct_error *error) {
    json_object *modules = length <= MOST_MODULES_BYTES ? json_tokener_parse(text) : NULL;
    size_t count =
        json_object_is_type(modules, json_type_array) ? json_object_array_length(modules) : 0;
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; index++) {
        json_object *path =
            json_object_object_get(json_object_array_get_idx(modules, index), "path");
        if (json_object_is_type(path, json_type_string))
            status = add_module(walk, json_object_get_string(path), error);
    }
    json_object_put(modules);
    return status;
}

#include "save/old_folder.h"

#include "base/error.h"
#include "base/system_file.h"
#include "format/zarr/inventory.h"
#include "save/commit.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct examination {
    const struct save *save;
    const char *root;
    bool keeps_files, has_files;
    struct store_listing groups, arrays, named_nodes; /* the new folder's paths */
};

static bool names_dimensions(const struct zarr_tree *tree, size_t node) {
    if (zarr_tree_is_group(tree, node)) {
        const char *attributes = tree->groups[node].attributes;
        return attributes && strstr(attributes, "\"multiscales\"");
    }
    return node < tree->group_count
               ? strstr(tree->groups[node].document, "\"dimension_names\"") != NULL
               : tree->arrays[node - tree->group_count].info->dimension_names != NULL;
}

static bool list_new_nodes(struct examination *examination) {
    const struct zarr_tree *tree = &examination->save->tree;
    bool has_memory = true;
    for (size_t node = 0; has_memory && node < tree->group_count + tree->array_count; node++) {
        const char *path = zarr_tree_path(tree, node);
        bool is_group = zarr_tree_is_group(tree, node);
        has_memory =
            store_listing_add(is_group ? &examination->groups : &examination->arrays, path);
        if (has_memory && names_dimensions(tree, node))
            has_memory = store_listing_add(&examination->named_nodes, path);
    }
    store_listing_sort(&examination->groups);
    store_listing_sort(&examination->arrays);
    store_listing_sort(&examination->named_nodes);
    return has_memory;
}

static void examination_free(struct examination *examination) {
    store_listing_free(&examination->groups);
    store_listing_free(&examination->arrays);
    store_listing_free(&examination->named_nodes);
}

static bool is_name_taken(const struct examination *examination, const char *within) {
    const char *slash = strrchr(within, '/'), *name = slash ? slash + 1 : within;
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s", slash ? (int)(slash - within) : 0, within);
    return store_listing_has(&examination->groups, within) ||
           store_listing_has(&examination->arrays, within) ||
           (*name == 'c' && zarr_is_chunk_name(name) &&
            store_listing_has(&examination->arrays, parent));
}

static bool is_empty_folder(const char *path) {
    struct stat about;
    struct store_listing names = {0};
    bool is_empty = lstat(path, &about) == 0 && S_ISDIR(about.st_mode) &&
                    !store_list(NULL, path, &names, NULL) && !names.count;
    store_listing_free(&names);
    return is_empty;
}

static duct_status fail_to_keep(const char *path, int number, duct_error *error) {
    return fail_errno(error, number, path, "cannot keep this, which is no part of the arrays");
}

/* Makes the folder `within` of the new tree, if it is not there, like that of the old. */
static int copy_folder(const struct examination *examination, const char *new_root,
                       const char *within) {
    char *path = store_path_inside(new_root, within);
    int number = !path ? ENOMEM : mkdir(path, S_IRWXU) != 0 ? errno : 0;
    free(path);
    if (number)
        return number == EEXIST ? 0 : number;
    struct permissions permissions = {0};
    number = permissions_read(examination->root, within, &permissions);
    permissions.mode |= S_IRWXU; /* it has yet to be filled */
    if (!number)
        number = permissions_apply(&permissions, new_root, within);
    permissions_free(&permissions);
    return number;
}

static duct_status link_tree(const struct examination *examination, const char *new_root,
                             const char *within, duct_error *error) {
    char *from = store_path_inside(examination->root, within),
         *to = store_path_inside(new_root, within);
    struct stat about = {0};
    struct store_listing names = {0};
    int number = !from || !to               ? ENOMEM
                 : lstat(from, &about) != 0 ? errno
                 : S_ISDIR(about.st_mode)   ? copy_folder(examination, new_root, within)
                 : linkat(AT_FDCWD, from, AT_FDCWD, to, 0) != 0 ? errno
                                                                : 0;
    duct_status status = number ? fail_to_keep(from ? from : within, number, error)
                         : S_ISDIR(about.st_mode) ? store_list(NULL, from, &names, error)
                                                  : DUCT_OK;
    for (size_t index = 0; !status && index < names.count; index++) {
        char *inner = store_path_inside(within, names.names[index]);
        status = inner ? link_tree(examination, new_root, inner, error) : FAIL_MEMORY(error, from);
        free(inner);
    }
    if (!status && S_ISDIR(about.st_mode))
        status = commit_sync_folder(examination->save, to, error);
    store_listing_free(&names);
    free(from);
    free(to);
    return status;
}

/* The folders that it lies in may be those of nodes that the new tree lacks. */
static duct_status keep_other(const struct examination *examination, const char *within,
                              duct_error *error) {
    char new_root[PATH_MAX], parent[2 * PATH_MAX];
    snprintf(new_root, sizeof new_root, "%s/" TEMP_DIR_ENTRY, examination->save->temp_dir.path);
    int number = 0;
    for (const char *slash = within; !number && (slash = strchr(slash, '/')); slash++) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - within), within);
        number = copy_folder(examination, new_root, parent);
    }
    duct_status status = number ? fail_to_keep(within, number, error)
                                : link_tree(examination, new_root, within, error);
    snprintf(parent, sizeof parent, "%s/%s", new_root, within);
    for (char *slash; !status && (slash = strrchr(parent + strlen(new_root), '/'));) {
        *slash = '\0';
        status = commit_sync_folder(examination->save, parent, error);
    }
    return status;
}

/* Its owner may have protected a node, or its metadata. A link goes, whatever it leads to. */
static bool is_writable(enum zarr_finding finding, const char *path) {
    if (finding == FOUND_OWN_FILE && zarr_is_chunk_name(strrchr(path, '/') + 1))
        return true;
    struct stat about;
    return faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0 ||
           (lstat(path, &about) == 0 && S_ISLNK(about.st_mode));
}

static duct_status check_named(const struct examination *examination, const char *path,
                               const char *within, duct_error *error) {
    if (store_listing_has(&examination->named_nodes, within))
        return DUCT_OK;
    error_set(error, error_status_of_errno(EEXIST), EEXIST,
              "it holds a dataset, in which %s has dimension names and would be lost; save to "
              "another path, or ask to `overwrite`",
              path);
    return error->status;
}

static duct_status examine_finding(void *context, enum zarr_finding finding, const char *path,
                                   const char *within, duct_error *error) {
    struct examination *examination = context;
    if ((finding == FOUND_NAMED_ARRAY || finding == FOUND_IMAGE) &&
        examination->save->options.overwrite != DUCT_ON &&
        check_named(examination, path, within, error))
        return error->status;
    if (finding != FOUND_OTHER)
        return finding == FOUND_END || is_writable(finding, path)
                   ? DUCT_OK
                   : fail_errno(error, errno, path, "cannot replace it");
    if (is_name_taken(examination, within))
        return is_empty_folder(path)
                   ? DUCT_OK
                   : fail_errno(error, EEXIST, path,
                                "this is not Zarr, and the save needs its name; move it away");
    examination->has_files = true;
    return examination->keeps_files ? keep_other(examination, within, error) : DUCT_OK;
}

static duct_status examine_zarr(const struct save *save, const char *root, bool keeps_files,
                                enum old_folder *old, duct_error *error) {
    struct examination examination = {.save = save, .root = root, .keeps_files = keeps_files};
    duct_status status = list_new_nodes(&examination)
                             ? zarr_inventory(root, examine_finding, &examination, error)
                             : fail_memory(error);
    if (status)
        error_prefix(error, "%s", save->destination.path);
    *old = examination.has_files ? OLD_ZARR_WITH_FILES : OLD_ZARR;
    examination_free(&examination);
    return status;
}

duct_status old_folder_check_dataset(const struct save *save, const struct catalog *old,
                                     duct_error *error) {
    struct examination examination = {.save = save};
    duct_status status = list_new_nodes(&examination) ? DUCT_OK : fail_memory(error);
    for (size_t index = 0; !status && index < old->count; index++) {
        const duct_tensor *info = &old->tensors[index].info;
        if (info->dimension_names)
            status = check_named(&examination, info->file, info->name, error);
    }
    for (size_t index = 0; !status && index < old->node_count; index++) {
        const duct_node *node = &old->nodes[index];
        if (node->attributes && strstr(node->attributes, "\"multiscales\""))
            status =
                check_named(&examination, *node->name ? node->name : "the root", node->name, error);
    }
    examination_free(&examination);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}

static duct_status examine(const struct save *save, const char *root, bool keeps_files,
                           enum old_folder *old, duct_error *error) {
    const char *name = save->destination.path;
    struct stat about;
    *old = OLD_NONE;
    if (lstat(root, &about) != 0)
        return errno == ENOENT ? DUCT_OK : fail_errno(error, errno, name, "cannot save there");
    *old = S_ISLNK(about.st_mode) ? OLD_LINK : OLD_EMPTY;
    if (S_ISLNK(about.st_mode))
        return DUCT_OK;
    if (!S_ISDIR(about.st_mode))
        return fail_errno(error, EEXIST, name, "cannot save a Zarr folder over a file");
    if (faccessat(AT_FDCWD, root, R_OK | W_OK | X_OK, AT_EACCESS) != 0)
        return fail_errno(error, errno, name, "cannot replace it");
    if (zarr_has_node(root))
        return examine_zarr(save, root, keeps_files, old, error);
    return is_empty_folder(root)
               ? DUCT_OK
               : fail_errno(error, EEXIST, name,
                            "the folder holds something other than Zarr, so it is not replaced");
}

duct_status old_folder_examine(const struct save *save, bool keeps_files, enum old_folder *old,
                               duct_error *error) {
    char *root = store_path_inside(save->destination.folder, save->destination.name);
    duct_status status = root ? examine(save, root, keeps_files, old, error)
                              : FAIL_MEMORY(error, save->destination.path);
    free(root);
    return status;
}

/* A root may be a mount point. */
static int end_folder(const char *folder, bool keeps_mark) {
    if (keeps_mark && system_list(NULL, NULL, "%s", folder) > 1)
        return 0;
    int number = zarr_unmark(folder);
    return number || rmdir(folder) == 0 || errno == ENOTEMPTY || errno == ENOENT || errno == EBUSY
               ? number
               : errno;
}

static duct_status clear_finding(void *context, enum zarr_finding finding, const char *path,
                                 const char *within, duct_error *error) {
    const bool *marks_all = context;
    int number = finding == FOUND_OTHER ? 0
                 : finding == FOUND_END ? end_folder(path, !*within || *marks_all)
                 : finding != FOUND_OWN_FILE
                     ? zarr_mark_unfinished(path, finding == FOUND_GROUP || finding == FOUND_IMAGE)
                 : unlink(path) != 0 ? errno
                                     : 0;
    return number ? fail_errno(error, number, path, "cannot remove the old checkpoint") : DUCT_OK;
}

duct_status old_folder_clear(const struct save *save, bool marks_all, duct_error *error) {
    char *root = store_path_inside(save->destination.folder, save->destination.name);
    struct stat about;
    duct_status status = DUCT_OK;
    if (!root)
        status = fail_memory(error);
    else if (lstat(root, &about) == 0 && S_ISLNK(about.st_mode))
        status = clear_finding(&marks_all, FOUND_OWN_FILE, root, "", error);
    else if (zarr_has_node(root))
        status = zarr_inventory(root, clear_finding, &marks_all, error);
    if (status)
        error_prefix(error, "%s", save->destination.path);
    free(root);
    return status;
}

/* Chooses the paths of a save's arrays. */
#include "base/arithmetic.h"
#include "base/array.h"
#include "format/zarr/verbatim.h"
#include "format/zarr/write.h"
#include "format/zarr/zarr.h"

#include <stdio.h>

enum { MOST_NAME_BYTES = 255 };

/* Places the tensors end to end. The object that is written to splits them into chunks. */
static void frame_tensors(const struct outgoing_file *file, struct frame *frame) {
    for (size_t index = 0; index < file->count; index++)
        frame_leave_room(frame, &file->tensors[index]);
}

const struct writer zarr_writer = {.name = "zarr",
                                   .endings = (const char *const[]){".zarr", NULL},
                                   .is_folder = true,
                                   .frame = frame_tensors};

/* Rejects names that Zarr forbids, that readers would misinterpret, or that a file system may
 * refuse. Zarr reserves two leading underscores, but xarray stores an unnamed array under such a
 * name. */
static bool is_fit_name(const char *name, size_t length, bool is_dataset) {
    for (size_t index = 0; index < length; index++)
        if ((unsigned char)name[index] < ' ' || name[index] == '\\')
            return false;
    static const char lock[] = ".__lock"; /* tensorstore's lock files */
    size_t stem = length - smaller(length, strlen(lock));
    return length && strncmp(name + stem, lock, strlen(lock)) != 0 && length <= MOST_NAME_BYTES &&
           *name != '.' && (is_dataset || strncmp(name, "__", 2) != 0) &&
           !(length == strlen("zarr.json") && strncmp(name, "zarr.json", length) == 0) &&
           !(length == strlen("lost+found") && strncmp(name, "lost+found", length) == 0);
}

static bool is_fit_path(const char *path, bool is_dataset) {
    for (const char *name = path;; name++) {
        size_t length = strcspn(name, "/");
        if (!is_fit_name(name, length, is_dataset))
            return false;
        if (!*(name += length))
            return name - path <= LIMIT_ZARR_PATH_BYTES;
    }
}

bool zarr_keeps_path(const char *path) {
    return is_fit_path(path, true);
}

static int compare_paths(const void *left, const void *right) {
    return strcmp(((const struct zarr_group *)left)->path,
                  ((const struct zarr_group *)right)->path);
}

static bool add_group(struct zarr_tree *tree, struct zarr_group group, size_t path_length) {
    group.path = arena_copy_text(&tree->arena, group.path, path_length);
    if (!group.path ||
        !array_reserve(&tree->groups, &tree->group_capacity, tree->group_count + 1, sizeof group))
        return false;
    tree->groups[tree->group_count++] = group;
    return true;
}

static bool add_parents(struct zarr_tree *tree, const char *path) {
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++)
        if (!add_group(tree, (struct zarr_group){.path = path}, (size_t)(slash - path)))
            return false;
    return true;
}

static bool add_with_parents(struct zarr_tree *tree, struct zarr_group group) {
    return add_parents(tree, group.path) && add_group(tree, group, strlen(group.path));
}

static bool add_source_nodes(struct zarr_tree *tree) {
    const struct catalog *source = tree->source;
    bool is_valid = true;
    for (size_t index = 0; is_valid && index < source->node_count; index++) {
        const duct_node *node = &source->nodes[index];
        if (!node->problem && *node->name)
            is_valid =
                add_with_parents(tree, (struct zarr_group){node->name, node->attributes, NULL});
    }
    for (const struct zarr_verbatim *copy = source->verbatim; is_valid && copy;
         copy = copy->previous)
        is_valid = add_with_parents(tree, (struct zarr_group){copy->name, NULL, copy->document});
    return is_valid;
}

static bool find_groups(struct zarr_tree *tree) {
    bool is_valid = add_group(tree, (struct zarr_group){"", tree->metadata, NULL}, 0);
    for (size_t index = 0; is_valid && index < tree->array_count; index++)
        if (is_fit_path(tree->arrays[index].info->name, tree->is_dataset))
            is_valid = add_parents(tree, tree->arrays[index].info->name);
    for (size_t index = 0; is_valid && index < tree->given_count; index++)
        is_valid = add_with_parents(tree, (struct zarr_group){.path = tree->given[index].path});
    if (!is_valid || (tree->source && !add_source_nodes(tree)))
        return false;
    qsort(tree->groups, tree->group_count, sizeof *tree->groups, compare_paths);
    size_t kept = 1;
    for (const struct zarr_group *group = tree->groups + 1;
         group < tree->groups + tree->group_count; group++) {
        if (compare_paths(group, &tree->groups[kept - 1]))
            tree->groups[kept++] = *group;
        else if (group->attributes || group->document)
            tree->groups[kept - 1] = *group;
    }
    tree->group_count = kept;
    for (const struct zarr_group *given = tree->given;
         given && given < tree->given + tree->given_count; given++)
        *(struct zarr_group *)bsearch(given, tree->groups, kept, sizeof *given, compare_paths) =
            *given;
    return true;
}

/* A name that cannot be a path gets a substitute, and is kept in the attributes. So does a name
 * that looks like a substitute, which keeps the paths unique. A dataset needs no substitutes. */
static const char *path_for(struct zarr_tree *tree, size_t index) {
    static const char stand_in[] = "tensorduct-";
    struct zarr_group wanted = {.path = tree->arrays[index].info->name};
    if (is_fit_path(wanted.path, tree->is_dataset) &&
        (tree->is_dataset || strncmp(wanted.path, stand_in, strlen(stand_in)) != 0) &&
        !bsearch(&wanted, tree->groups, tree->group_count, sizeof wanted, compare_paths))
        return wanted.path;
    char made[64];
    wanted.path = made;
    for (size_t number = index;; number += tree->array_count) {
        snprintf(made, sizeof made, "%s%zu", stand_in, number);
        if (!bsearch(&wanted, tree->groups, tree->group_count, sizeof wanted, compare_paths))
            return arena_copy_text(&tree->arena, made, strlen(made));
    }
}

bool zarr_tree_make(struct zarr_tree *tree, const struct outgoing_file *file) {
    tree->arrays = calloc(file->count + 1, sizeof *tree->arrays);
    if (!tree->arrays)
        return false;
    tree->array_count = file->count;
    for (size_t index = 0; index < file->count; index++)
        tree->arrays[index] = (struct zarr_array){.info = &file->tensors[index].info, .path = ""};
    bool is_lone = file->count == 1 && !*file->tensors->info.name && !tree->given_count;
    bool is_valid = is_lone || find_groups(tree);
    for (size_t index = 0; is_valid && !is_lone && index < file->count; index++)
        is_valid = (tree->arrays[index].path = path_for(tree, index)) != NULL;
    return is_valid;
}

void zarr_tree_free(struct zarr_tree *tree) {
    free(tree->arrays);
    free(tree->groups);
    arena_free(&tree->arena);
}

const char *zarr_tree_path(const struct zarr_tree *tree, size_t node) {
    return node < tree->group_count ? tree->groups[node].path
                                    : tree->arrays[node - tree->group_count].path;
}

bool zarr_tree_is_group(const struct zarr_tree *tree, size_t node) {
    return node < tree->group_count && !tree->groups[node].document;
}

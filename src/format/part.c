#include "format/part.h"

#include "base/error.h"
#include "catalog/part.h"
#include "format/format.h"
#include "format/torch/versions.h"
#include "format/zarr/verbatim.h"

#include <stdlib.h>
#include <string.h>

/* Lists the parts that start with the first `length` bytes of `part`, one level deep. */
static void list_parts(const struct catalog *catalog, const char *part, size_t length,
                       struct bytes *list) {
    enum { MOST_LISTED = 12 };
    const char *last = NULL;
    for (size_t index = 0, count = 0; index < catalog->count && count <= MOST_LISTED; index++) {
        const char *name = catalog->by_name[index]->info.name;
        if (strncmp(name, part, length) != 0)
            continue;
        size_t own = length + strcspn(name + length, "./");
        if (!own || !name[own] || (last && strncmp(name, last, own + 1) == 0))
            continue;
        if (count++ < MOST_LISTED)
            bytes_print(list, "%s'%.*s'", last ? ", " : "", (int)own, name);
        else
            bytes_add_text(list, ", ...");
        last = name;
    }
}

/* Lists the parts at the deepest level that the caller had right. */
static duct_status fail_no_part(const struct catalog *catalog, const char *part, const char *path,
                                duct_error *error) {
    struct bytes list = {0};
    for (size_t length = part_length(part) + 1; !list.length && length-- > 0;)
        if (!length || strchr("./", part[length - 1]))
            list_parts(catalog, part, length, &list);
    duct_status status =
        !bytes_text(&list)
            ? FAIL_MEMORY(error, path)
            : FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: no tensor lies in the part '%s'; %s%s", path,
                   part, list.length ? "there are " : "no name has a prefix",
                   list.length ? list.data : "");
    bytes_free(&list);
    return status;
}

static void keep_tensors(struct catalog *catalog, const char *part) {
    size_t kept = 0;
    for (size_t index = 0; index < catalog->count; index++) {
        struct catalog_tensor tensor = catalog->tensors[index];
        if ((tensor.info.name = part_inner_name(part, tensor.info.name)))
            catalog->tensors[kept++] = tensor;
    }
    catalog->has_other_parts |= kept < catalog->count;
    catalog->count = kept;
}

/* A Zarr group that is the part becomes the root, as if its own folder had been opened. */
static bool move_root(struct catalog *catalog, const char *part) {
    size_t length = part_length(part);
    const duct_node *group = NULL;
    for (size_t index = 0; index < catalog->node_count; index++) {
        const duct_node *node = &catalog->nodes[index];
        if (!node->problem && strncmp(node->name, part, length) == 0 && !node->name[length])
            group = node;
    }
    if (!group)
        return true;
    for (size_t index = 0; index < catalog->node_count; index++)
        if (!*catalog->nodes[index].name)
            catalog->nodes[index].attributes = group->attributes;
    free(catalog->metadata);
    catalog->metadata = group->attributes ? strdup(group->attributes) : NULL;
    return catalog->metadata || !group->attributes;
}

/* NULL if the node goes. */
static const char *new_name(const duct_node *node, const char *part) {
    return !*node->name && !node->problem ? node->name : part_inner_name(part, node->name);
}

/* The arrays that a conversion copies know their nodes by number, and are listed last first. */
static void keep_copies(struct catalog *catalog, const char *part, size_t kept) {
    struct zarr_verbatim **link = &catalog->verbatim;
    for (size_t index = catalog->node_count; *link && index-- > 0;) {
        struct zarr_verbatim *copy = *link;
        const char *name = new_name(&catalog->nodes[index], part);
        kept -= name != NULL;
        if (copy->node == index && name) {
            copy->node = kept;
            copy->name = name;
            link = &copy->previous;
        } else if (copy->node == index) {
            *link = copy->previous;
        }
    }
}

static void keep_nodes(struct catalog *catalog, const char *part) {
    size_t kept = 0;
    for (size_t index = 0; index < catalog->node_count; index++)
        kept += new_name(&catalog->nodes[index], part) != NULL;
    keep_copies(catalog, part, kept);
    catalog->has_other_parts |= kept < catalog->node_count;
    kept = 0;
    for (size_t index = 0; index < catalog->node_count; index++) {
        duct_node node = catalog->nodes[index];
        if ((node.name = new_name(&node, part)))
            catalog->nodes[kept++] = node;
    }
    catalog->node_count = kept;
}

duct_status format_take_part(struct catalog *catalog, const char *part, const char *path,
                             duct_error *error) {
    bool is_found = false;
    for (size_t index = 0; !is_found && index < catalog->count; index++)
        is_found = part_inner_name(part, catalog->tensors[index].info.name);
    for (size_t index = 0; !is_found && index < catalog->node_count; index++)
        is_found =
            catalog->nodes[index].is_damaged && part_inner_name(part, catalog->nodes[index].name);
    if (!is_found)
        return catalog_check_damage(catalog, part, error)
                   ? DUCT_ERROR_FORMAT
                   : fail_no_part(catalog, part, path, error);
    /* Nothing says which part those extras belong to. */
    catalog->has_other_parts = catalog->not_carried;
    catalog->not_carried = NULL;
    keep_tensors(catalog, part);
    if (!move_root(catalog, part))
        return FAIL_MEMORY(error, path);
    keep_nodes(catalog, part);
    duct_status status = versions_take_part(catalog, part, error);
    return status ? WITH_PREFIX(status, error, "%s", path)
                  : format_index_distinct(catalog, path, error);
}

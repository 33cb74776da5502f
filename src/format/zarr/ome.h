/* The members that the attributes of an OME-Zarr group name. */
#pragma once

#include <json.h>
#include <tensorduct.h>

/* `path` leads from the group, or with `is_beside` from its parent. If `is_named`, the attributes
 * say that it exists. Otherwise OME-Zarr only reserves the name. */
struct ome_member {
    const char *path;
    bool is_named, is_beside;
    bool is_numbered; /* if it exists, so may the one with the next number */
};

typedef duct_status ome_visitor(void *context, struct ome_member member, duct_error *error);

/* `attributes` may be NULL. A path may come more than once. */
duct_status ome_each_member(json_object *attributes, ome_visitor *visit, void *context,
                            duct_error *error);

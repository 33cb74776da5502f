#include "format/zarr/ome.h"

#include "format/zarr/document.h"

struct visit {
    ome_visitor *visit;
    void *context;
    duct_error *error;
    duct_status status;
};

static size_t length_of(json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

static void visit_one(struct visit *visit, struct ome_member member) {
    if (!visit->status && member.path)
        visit->status = visit->visit(visit->context, member, visit->error);
}

/* Each item is a path, or an object with one. */
static void visit_list(struct visit *visit, json_object *list, bool is_beside) {
    for (size_t index = 0; index < length_of(list); index++) {
        json_object *item = json_object_array_get_idx(list, index);
        const char *path = zarr_text(item) ? zarr_text(item) : zarr_text(zarr_field(item, "path"));
        visit_one(visit, (struct ome_member){path, .is_named = true, .is_beside = is_beside});
    }
}

duct_status ome_each_member(json_object *attributes, ome_visitor *visitor, void *context,
                            duct_error *error) {
    struct visit visit = {visitor, context, error, DUCT_OK};
    /* Version 0.5 moved everything under "ome". */
    json_object *ome = zarr_field(attributes, "ome") ? zarr_field(attributes, "ome") : attributes;
    json_object *images = zarr_field(ome, "multiscales");
    for (size_t index = 0; index < length_of(images); index++)
        visit_list(&visit, zarr_field(json_object_array_get_idx(images, index), "datasets"), false);
    if (length_of(images) && !zarr_field(ome, "image-label"))
        visit_one(&visit, (struct ome_member){.path = "labels"});
    visit_list(&visit, zarr_field(ome, "labels"), false);
    visit_list(&visit, zarr_field(zarr_field(ome, "plate"), "wells"), false);
    visit_list(&visit, zarr_field(zarr_field(ome, "well"), "images"), false);
    visit_list(&visit, zarr_field(ome, "series"), true);
    if (zarr_field(ome, "bioformats2raw.layout")) {
        visit_one(&visit, (struct ome_member){.path = "OME"});
        if (!zarr_field(ome, "plate"))
            visit_one(&visit, (struct ome_member){.path = "0", .is_numbered = true});
    }
    return visit.status;
}

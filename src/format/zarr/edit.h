/* Changing some members of a JSON object. The others keep their text, so no unknown field is lost,
 * and no number loses a digit. Messages name no file. */
#pragma once

#include "base/bytes.h"
#include "format/json_members.h"

struct zarr_edit {
    const char *key;
    struct json_span value; /* with a NULL start to remove the member */
};

struct zarr_edits {
    struct json_span merged; /* an object whose members are set first; or with a NULL start */
    const struct zarr_edit *all;
    size_t count;
    /* The keys are of consolidated metadata. They are sorted, since zarr-python loses members
     * unless those of each group are listed together. */
    bool are_paths;
};

/* Adds the new object to `text`. An `object` with a NULL start is empty. */
duct_status zarr_edit_object(struct json_span object, const struct zarr_edits *edits,
                             struct bytes *text, duct_error *error);

/* The same for one member, whose value is given, or is itself edited. */
duct_status zarr_set_member(struct json_span object, const char *key, struct json_span value,
                            struct bytes *text, duct_error *error);
duct_status zarr_edit_member(struct json_span object, const char *key,
                             const struct zarr_edits *edits, struct bytes *text, duct_error *error);

static inline struct json_span span_of_bytes(const struct bytes *text) {
    return (struct json_span){text->data, text->data ? text->data + text->length : NULL};
}

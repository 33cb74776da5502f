#include "save/zarr_documents.h"

#include "base/error.h"
#include "base/limits.h"
#include "format/zarr/reconsolidate.h"
#include "store/save_id.h"

/* A root whose consolidated metadata would be over a reader's limit goes without. */
duct_status save_print_document(const struct save *save, size_t node, struct bytes *text,
                                duct_error *error) {
    zarr_tree_document(&save->tree, node, text);
    duct_status status = DUCT_OK;
    if (text->length + SAVE_ID_BYTES > LIMIT_HEADER_BYTES && !text->has_failed) {
        struct bytes whole = *text;
        *text = (struct bytes){0};
        status = zarr_unconsolidate((struct json_span){whole.data, whole.data + whole.length}, text,
                                    error);
        bytes_free(&whole);
    }
    save_id_add(text);
    return WITH_PREFIX(status, error, "%s", save->destination.path);
}

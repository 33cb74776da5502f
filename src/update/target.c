#include "update/target.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/digest.h"
#include "base/error.h"
#include "format/zarr/document.h"
#include "format/zarr/keys.h"
#include "format/zarr/node.h"
#include "format/zarr/types.h"
#include "store/save_id.h"
#include "transform/isal.h"

#define DIGITS "0123456789"

duct_status site_open(struct site site, const char *path, struct mutable_folder *folder,
                      duct_error *error) {
    *folder = (struct mutable_folder){.remote = site.remote,
                                      .path = path,
                                      .is_durable = site.is_durable,
                                      .crc32c = isal_check("", NULL) ? NULL : crc32c_of_pieces};
    return mutable_folder_open(folder, error);
}

struct target *target_retain(struct target *target) {
    target->references++;
    return target;
}

void target_release(struct target *target) {
    if (!target || --target->references)
        return;
    catalog_free(&target->catalog);
    free(target);
}

duct_status target_fail_replaced(const char *path, duct_error *error) {
    return FAIL_REPLACED(
        error, "%s: it was removed, replaced or reshaped after it was opened; open it again", path);
}

duct_status target_parse(struct site site, const char *path, bool is_v2, struct json_span document,
                         struct json_span attributes, struct target **result, duct_error *error) {
    struct target *target = calloc(1, sizeof *target + strlen(path) + 1);
    if (!target)
        return FAIL_MEMORY(error, path);
    target->references = 1;
    target->site = site;
    target->is_v2 = is_v2;
    target->named.path = memcpy(target->path, path, strlen(path) + 1);
    target->catalog.folder = &target->named;
    struct zarr_node node = {.name = "",
                             .metadata_key = array_document_name(is_v2),
                             .kind = is_v2 ? NODE_V2_ARRAY : NODE_V3,
                             .document = document,
                             .attributes = attributes};
    duct_status status = zarr_node_add(&node, &target->catalog, &(bool){false}, error);
    if (!status && !target->catalog.count)
        status = target_fail_replaced(path, error);
    if (status) {
        target_release(target);
        return status;
    }
    size_t length = (size_t)(document.end - document.start);
    target->info = &target->catalog.tensors->info;
    target->array = (const struct chunked_array *)target->catalog.tensors->chunk.object;
    const struct zarr_keys *keys = (const struct zarr_keys *)target->array->locator;
    target->has_key_letter = keys->has_letter;
    target->separator = keys->separator;
    target->save_id = save_id_of(document.start, length);
    target->digest = digest_of(document.start, length);
    *result = target;
    return DUCT_OK;
}

/* An old array may have nested folders without saying so. Their names are plain numbers. */
static duct_status find_separator(struct target *target, struct mutable_folder *folder,
                                  duct_error *error) {
    struct store_listing names = {0};
    duct_status status = mutable_folder_list(folder, false, &names, error);
    target->separator = '.';
    for (size_t index = 0; index < names.count; index++) {
        size_t length = strspn(names.names[index], DIGITS);
        if (length && strchr("/", names.names[index][length]))
            target->separator = '/';
    }
    store_listing_free(&names);
    return status;
}

static duct_status locate(struct target *target, struct mutable_folder *folder, duct_error *error) {
    target->location = target->identity = mutable_folder_identity(folder);
    if (!folder->remote)
        return DUCT_OK;
    struct bytes location = {0};
    duct_status status = buckets.locate(folder->remote, target->path, &location, error);
    if (!status && location.has_failed)
        status = FAIL_MEMORY(error, target->path);
    if (!status)
        target->location = digest_of(location.data, location.length);
    bytes_free(&location);
    return status;
}

duct_status target_load(struct site site, const char *path, bool is_v2, struct target **result,
                        duct_error *error) {
    struct mutable_folder folder;
    struct old_object document = {0}, attributes = {0};
    struct target *target = NULL;
    duct_status status = site_open(site, path, &folder, error);
    if (!status)
        status = mutable_folder_read(&folder, array_document_name(is_v2), LIMIT_HEADER_BYTES,
                                     &document, error);
    if (!status && !document.is_there)
        status = target_fail_replaced(path, error);
    if (!status && is_v2)
        status = mutable_folder_read(&folder, ".zattrs", LIMIT_HEADER_BYTES, &attributes, error);
    if (!status)
        status = target_parse(site, path, is_v2, text_of_object(&document),
                              text_of_object(&attributes), &target, error);
    if (!status && target->separator == SEPARATOR_UNKNOWN)
        status = find_separator(target, &folder, error);
    if (!status)
        status = locate(target, &folder, error);
    if (status)
        target_release(target);
    else
        *result = target;
    old_object_release(&document);
    old_object_release(&attributes);
    mutable_folder_close(&folder);
    return status;
}

duct_status target_reload(const struct target *old, struct target **target, duct_error *error) {
    duct_status status = target_load(old->site, old->path, old->is_v2, target, error);
    if (!status) {
        (*target)->is_swept = old->is_swept;
        memcpy((*target)->clean_ends, old->clean_ends, sizeof old->clean_ends);
    }
    return status;
}

duct_status target_check_writable(const struct target *target, duct_error *error) {
    const struct chunked_array *array = target->array;
    duct_status status = coding_check_encoders(array->codings[0], error);
    if (!status && array->grid.chunks_in_cell[0] > LIMIT_SHARD_INDEX_BYTES / sizeof(struct iovec))
        status = FAIL(error, DUCT_ERROR_LIMIT, "its shards have too many chunks to be written");
    if (!status && array->grid.chunk_bytes > LIMIT_CHUNK_BYTES)
        status = FAIL(error, DUCT_ERROR_LIMIT, "its chunks are over the limit of %d bytes",
                      LIMIT_CHUNK_BYTES);
    return WITH_PREFIX(status, error, "%s", target->path);
}

bool arrays_are_alike(const struct chunked_array *first, const struct chunked_array *second) {
    return first->layout == second->layout && first->grid.rank == second->grid.rank &&
           memcmp(first->grid.shape, second->grid.shape, first->grid.rank * sizeof(uint64_t)) == 0;
}

duct_status target_check_text(const struct target *target, const struct mutable_folder *folder,
                              struct json_span document, duct_error *error) {
    if (!document.start || mutable_folder_identity(folder) != target->identity)
        return target_fail_replaced(target->path, error);
    if (digest_of(document.start, (size_t)(document.end - document.start)) == target->digest)
        return DUCT_OK;
    struct target *now = NULL;
    duct_status status = target_parse(target->site, target->path, target->is_v2, document,
                                      (struct json_span){0}, &now, error);
    if (!status && (!arrays_are_alike(target->array, now->array) ||
                    (now->save_id && now->save_id != target->save_id)))
        status = target_fail_replaced(target->path, error);
    target_release(now);
    return status;
}

duct_status target_check_encoding(const struct target *target, struct json_span attributes,
                                  bool masks, duct_error *error) {
    static const char *const keys[] = {"units",      "calendar",      "scale_factor", "add_offset",
                                       "_FillValue", "missing_value", "_Unsigned"};
    enum { FIRST_OF_PACKING = 2, FIRST_OF_MASK = 4 };
    const char *text = target->info->attributes;
    json_object *own = NULL, *other = NULL;
    duct_status status = zarr_parse_attributes(
        (struct json_span){text, text ? text + strlen(text) : NULL}, &own, error);
    if (!status)
        status = zarr_parse_attributes(attributes, &other, error);
    const char *units = zarr_text(zarr_field(own, "units"));
    bool is_time = units && (strstr(units, " since ") || zarr_field(own, "dtype"));
    status = WITH_PREFIX(status, error, "%s", target->path);
    for (size_t index = is_time ? 0 : FIRST_OF_PACKING;
         !status && index < (masks ? COUNT_OF(keys) : FIRST_OF_MASK); index++)
        if (!json_object_equal(zarr_field(own, keys[index]), zarr_field(other, keys[index])))
            status =
                FAIL_REPLACED(error, "%s: its %s was changed after it was opened; open it again",
                              target->path, keys[index]);
    json_object_put(own);
    json_object_put(other);
    return status;
}

duct_status target_check_for_write(const struct target *target, struct mutable_folder *folder,
                                   bool masks, duct_error *error) {
    struct old_object document = {0}, attributes = {0};
    duct_status status = mutable_folder_read(folder, array_document_name(target->is_v2),
                                             LIMIT_HEADER_BYTES, &document, error);
    if (!status)
        status = target_check_text(target, folder, text_of_object(&document), error);
    struct json_span text = {0};
    if (!status && target->is_v2) {
        status = mutable_folder_read(folder, ".zattrs", LIMIT_HEADER_BYTES, &attributes, error);
        text = text_of_object(&attributes);
    } else if (!status) {
        status = zarr_find_member(text_of_object(&document), "attributes", &text, error);
        status = WITH_PREFIX(status, error, "%s", target->path);
    }
    const char *own = target->info->attributes;
    size_t length = (size_t)(text.end - text.start);
    if (!status &&
        !(own && text.start && strlen(own) == length && !memcmp(own, text.start, length)))
        status = target_check_encoding(target, text, masks, error);
    old_object_release(&document);
    old_object_release(&attributes);
    return status;
}

duct_status target_check(const struct target *target, duct_error *error) {
    struct mutable_folder folder;
    struct old_object document = {0};
    duct_status status = site_open(target->site, target->path, &folder, error);
    if (!status)
        status = mutable_folder_read(&folder, array_document_name(target->is_v2),
                                     LIMIT_HEADER_BYTES, &document, error);
    if (!status)
        status = target_check_text(target, &folder, text_of_object(&document), error);
    old_object_release(&document);
    mutable_folder_close(&folder);
    return status;
}

void target_key(const struct target *target, const uint64_t *origin, char *key) {
    const struct grid *grid = &target->array->grid;
    uint64_t indices[LIMIT_RANK] = {0};
    for (uint32_t axis = 0; axis < grid->rank; axis++)
        indices[axis] = origin[axis] / grid->cells[0][axis];
    zarr_chunk_name(key, target->has_key_letter, target->separator, grid->rank, indices);
}

bool target_parse_key(const struct target *target, const char *key, uint64_t *origin) {
    const struct grid *grid = &target->array->grid;
    const char *rest = key;
    for (uint32_t axis = 0; axis < grid->rank; axis++) {
        rest += strcspn(rest, DIGITS);
        if (!checked_multiply(strtoull(rest, NULL, 10), grid->cells[0][axis], &origin[axis]))
            return false;
        rest += strspn(rest, DIGITS);
    }
    char expected[ZARR_CHUNK_NAME_BYTES];
    target_key(target, origin, expected);
    return strcmp(key, expected) == 0;
}

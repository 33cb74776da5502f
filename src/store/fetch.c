#include "store/fetch.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Nearly all metadata is smaller, and takes one request. */
#define FIRST_TEXT_BYTES (MIB - 1)

void store_close_folder(struct store_folder *folder) {
    if (folder)
        folder->store->close_folder(folder);
}

void store_name_key(const struct store_folder *folder, const char *key, duct_error *error) {
    size_t length = strlen(folder->path);
    error_prefix(error, "%s%s%s", folder->path, folder->path[length - 1] == '/' ? "" : "/", key);
}

duct_status store_fetch(struct store_folder *folder, struct store_fetch *fetch, duct_error *error) {
    duct_status status = folder->store->fetch(folder, fetch, error);
    if (status)
        store_name_key(folder, fetch->key, error);
    return status;
}

duct_status store_meet_version(struct store_version *expected, struct store_version found,
                               duct_error *error) {
    if (expected->is_known && (expected->size != found.size || expected->mark != found.mark))
        return FAIL(error, DUCT_ERROR_IO, "it changed while it was being read");
    *expected = found;
    return DUCT_OK;
}

static duct_status fetch_more(struct store_folder *folder, struct store_fetch *fetch,
                              uint64_t length, char **text, duct_error *error) {
    char *grown = realloc(*text, fetch->offset + length + 1);
    if (!grown)
        return FAIL_MEMORY(error, folder->path);
    *text = grown;
    fetch->data = (unsigned char *)grown + fetch->offset;
    fetch->length = length;
    return store_fetch(folder, fetch, error);
}

duct_status store_fetch_text(struct store_folder *folder, const char *key, uint64_t most_bytes,
                             char **text, size_t *length, duct_error *error) {
    struct store_fetch fetch = {.key = key};
    *text = NULL;
    duct_status status = fetch_more(folder, &fetch, FIRST_TEXT_BYTES, text, error);
    *length = fetch.version.size;
    if (!status && *length > most_bytes) {
        status = FAIL(error, DUCT_ERROR_LIMIT, "its %zu bytes are over the limit of %" PRIu64,
                      *length, most_bytes);
        store_name_key(folder, key, error);
    }
    fetch.offset = FIRST_TEXT_BYTES;
    if (!status && *length > fetch.offset)
        status = fetch_more(folder, &fetch, *length - fetch.offset, text, error);
    if (!status) {
        (*text)[*length] = '\0';
        char *smaller_text = realloc(*text, *length + 1);
        *text = smaller_text ? smaller_text : *text;
        return DUCT_OK;
    }
    free(*text);
    *text = NULL;
    return status;
}

duct_status store_check_folder(struct store_folder *folder, const char *witness,
                               duct_error *error) {
    unsigned char byte;
    struct store_fetch fetch = {.key = witness, .length = 1, .data = &byte};
    bool (*is_in_place)(struct store_folder *) = folder->store->is_in_place;
    duct_status status = is_in_place && !is_in_place(folder) ? DUCT_ERROR_NO_FILE
                         : witness                           ? store_fetch(folder, &fetch, error)
                                                             : DUCT_OK;
    if (status != DUCT_ERROR_NO_FILE)
        return status;
    return FAIL(error, DUCT_ERROR_IO, "%s: it was removed or replaced after it was opened",
                folder->path);
}

#include "store/fetch.h"

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/monitor.h"
#include "store/save_id.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Nearly all metadata is smaller, and takes one request. A second read of a file costs less than
 * mapping that much memory. */
#define FIRST_REMOTE_BYTES (MIB - 1)
#define FIRST_LOCAL_BYTES (4 * KIB)

void store_close_folder(struct store_folder *folder) {
    if (!folder)
        return;
    tdestroy(folder->documents, free);
    folder->names->close_folder(folder);
}

void store_name_key(const struct store_folder *folder, const char *key, duct_error *error) {
    size_t length = strlen(folder->path);
    error_prefix(error, "%s%s%s", folder->path, folder->path[length - 1] == '/' ? "" : "/", key);
}

duct_status store_fetch(struct store_folder *folder, struct store_fetch *fetch, duct_error *error) {
    duct_status status = folder->names->fetch(folder, fetch, error);
    if (status)
        store_name_key(folder, fetch->key, error);
    return status;
}

duct_status store_finish_fetch(struct store_folder *folder, struct store_fetch *fetch,
                               duct_error *error) {
    duct_status status = folder->names->finish_fetch(fetch, error);
    if (status)
        store_name_key(folder, fetch->key, error);
    return status;
}

duct_status store_is_current(struct store_folder *folder, const char *key,
                             const struct store_version *version, bool *is_current,
                             duct_error *error) {
    *is_current = false;
    duct_status status = version->is_settled
                             ? folder->names->is_current(folder, key, version, is_current, error)
                             : DUCT_OK;
    if (status)
        store_name_key(folder, key, error);
    return status;
}

duct_status store_meet_version(struct store_version *expected, struct store_version found,
                               duct_error *error) {
    if (!expected->is_known)
        *expected = found;
    expected->is_outdated = !store_is_same_version(expected, &found);
    return expected->is_outdated ? FAIL_REPLACED(error, "it changed while it was being read")
                                 : DUCT_OK;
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

duct_status store_fetch_document(struct store_folder *folder, const char *key, uint64_t most_bytes,
                                 double since, char **text, struct store_document *document,
                                 duct_error *error) {
    struct store_fetch fetch = {.key = key, .since = since};
    size_t first_bytes = folder->is_remote ? FIRST_REMOTE_BYTES : FIRST_LOCAL_BYTES;
    *text = NULL;
    duct_status status = fetch_more(folder, &fetch, first_bytes, text, error);
    size_t length = fetch.version.size;
    if (!status && length > most_bytes) {
        status = FAIL(error, DUCT_ERROR_LIMIT, "its %zu bytes are over the limit of %" PRIu64,
                      length, most_bytes);
        store_name_key(folder, key, error);
    }
    fetch.offset = first_bytes;
    if (!status && length > fetch.offset)
        status = fetch_more(folder, &fetch, length - fetch.offset, text, error);
    if (!status) {
        (*text)[length] = '\0';
        char *smaller_text = realloc(*text, length + 1);
        *text = smaller_text ? smaller_text : *text;
        *document = (struct store_document){fetch.version, digest_of(*text, length),
                                            save_id_of(*text, length)};
        return DUCT_OK;
    }
    free(*text);
    *text = NULL;
    return status;
}

struct note {
    const char *key;
    struct store_document document;
};

static int compare_notes(const void *left, const void *right) {
    return strcmp(((const struct note *)left)->key, ((const struct note *)right)->key);
}

static bool add_note(struct store_folder *folder, const char *key,
                     const struct store_document *document) {
    struct note *note = malloc(sizeof *note + strlen(key) + 1);
    if (!note)
        return false;
    *note = (struct note){memcpy(note + 1, key, strlen(key) + 1), *document};
    process_lock();
    struct note **kept = tsearch(note, &folder->documents, compare_notes);
    bool is_new = kept && *kept == note;
    process_unlock();
    if (!is_new)
        free(note);
    return kept != NULL;
}

duct_status store_fetch_text(struct store_folder *folder, const char *key, uint64_t most_bytes,
                             char **text, size_t *length, duct_error *error) {
    struct store_document document = {0};
    duct_status status = store_fetch_document(folder, key, most_bytes, 0, text, &document, error);
    *length = document.version.size;
    if (status || add_note(folder, key, &document))
        return status;
    free(*text);
    *text = NULL;
    return FAIL_MEMORY(error, folder->path);
}

struct store_document store_recall_document(struct store_folder *folder, const char *key) {
    struct note **note = tfind(&(struct note){.key = key}, &folder->documents, compare_notes);
    return note ? (*note)->document : (struct store_document){0};
}

duct_status store_check_document(struct store_folder *folder, const char *key, duct_error *error) {
    struct store_document noted = store_recall_document(folder, key), found = noted;
    bool is_current = folder->is_immutable;
    char *text = NULL;
    duct_status status = store_check_folder(folder, error);
    if (!status && !is_current)
        status = store_is_current(folder, key, &noted.version, &is_current, error);
    if (!status && !is_current)
        status = store_fetch_document(folder, key, LIMIT_HEADER_BYTES, clock_now(), &text, &found,
                                      error);
    free(text);
    return status == DUCT_ERROR_NO_FILE || (!status && found.digest != noted.digest)
               ? store_fail_replaced(folder, error)
               : status;
}

duct_status store_check_folder(struct store_folder *folder, duct_error *error) {
    bool (*is_in_place)(struct store_folder *) = folder->names->is_in_place;
    return !is_in_place || is_in_place(folder) ? DUCT_OK : store_fail_replaced(folder, error);
}

duct_status store_fail_replaced(const struct store_folder *folder, duct_error *error) {
    return FAIL_REPLACED(error, "%s: it was removed or replaced after it was opened; open it again",
                         folder->path);
}

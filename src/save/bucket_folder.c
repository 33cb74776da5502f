/* The output of a Zarr store in a bucket. Its objects have fixed names, so a save first claims the
 * place by a root zarr.json that no reader takes. The real one commits the save, on condition that
 * the claim is still this save's. */
#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/open.h"
#include "format/shard_name.h"
#include "format/zarr/inventory.h"
#include "save/chunk_sink.h"
#include "save/old_folder.h"
#include "save/output.h"
#include "save/uploads.h"
#include "save/zarr_documents.h"
#include "save/zarr_source.h"
#include "store/save_id.h"

#include <math.h>
#include <stdio.h>

#define ROOT "zarr.json"
#define CLAIM "{\"tensorduct\": \"a save is writing this store, or has died doing so\"}"
enum { WRITING_THREADS = 16 };

static const char *const documents[] = {ROOT, ".zgroup", ".zarray", ".zmetadata", ".zattrs"};
enum { NODE_DOCUMENTS = 3 };

static struct file_path path_of(const struct save *save, const char *name) {
    struct file_path path;
    snprintf(path.text, sizeof path.text, "%s%s/%s", save->destination.folder,
             save->destination.name, name);
    return path;
}

static duct_status refuse(const struct save *save, const char *why, duct_error *error) {
    error_set(error, error_status_of_errno(EEXIST), EEXIST, "%s: %s", save->destination.path, why);
    return error_status_of_errno(EEXIST);
}

/* A group's consolidated metadata would go stale. */
static duct_status check_parent(const struct save *save, duct_error *error) {
    const struct destination *destination = &save->destination;
    struct bucket_version version = {0};
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < NODE_DOCUMENTS; index++) {
        char *path = store_path_inside(destination->folder, documents[index]);
        status = path ? buckets.stat(destination->remote, path, &version, error)
                      : FAIL_MEMORY(error, destination->path);
        free(path);
        if (!status && version.state == VERSION_PRESENT)
            return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                        "%s: it lies in a Zarr store, and in a bucket only a whole store can be "
                        "saved",
                        destination->path);
    }
    return status;
}

/* What lies in the place, by whose it is. */
struct contents {
    struct store_listing all, chunks, documents; /* without the root's zarr.json */
    double age;                                  /* of the newest */
};

static bool has_document(const struct contents *contents, const char *name, size_t folder_length,
                         const char *document) {
    struct file_path path;
    snprintf(path.text, sizeof path.text, "%.*s%s", (int)folder_length, name, document);
    return store_listing_has(&contents->all, path.text);
}

/* A save writes the chunks of an array before its document. */
static bool is_chunk(const struct contents *contents, const char *name, bool is_unfinished) {
    struct file_path rest;
    snprintf(rest.text, sizeof rest.text, "%s", name);
    for (char *last; zarr_is_chunk_name(last = (char *)store_last_name(rest.text));
         last[-1] = '\0') {
        size_t length = (size_t)(last - rest.text);
        if (*last == 'c' ? is_unfinished || has_document(contents, name, length, ROOT)
                         : has_document(contents, name, length, ".zarray"))
            return true;
        if (!length)
            break;
    }
    return false;
}

static duct_status list_contents(const struct save *save, bool is_unfinished,
                                 struct contents *contents, duct_error *error) {
    *contents = (struct contents){.age = INFINITY};
    struct bucket_listing found;
    duct_status status =
        buckets.list(save->destination.remote, path_of(save, "").text, LIST_TREE, &found, error);
    bool has_memory = true;
    for (size_t index = 0; has_memory && index < found.count; index++) {
        const struct bucket_entry *entry = &found.entries[index];
        has_memory =
            !*store_last_name(entry->name) || store_listing_add(&contents->all, entry->name);
        contents->age = fmin(contents->age, entry->age);
    }
    bucket_listing_free(&found);
    store_listing_sort(&contents->all);
    for (size_t index = 0; has_memory && index < contents->all.count; index++) {
        const char *name = contents->all.names[index];
        if (is_among(store_last_name(name), documents, COUNT_OF(documents)))
            has_memory = strcmp(name, ROOT) == 0 || store_listing_add(&contents->documents, name);
        else if (is_chunk(contents, name, is_unfinished))
            has_memory = store_listing_add(&contents->chunks, name);
    }
    return status || has_memory ? status : FAIL_MEMORY(error, save->destination.path);
}

static void contents_free(struct contents *contents) {
    store_listing_free(&contents->all);
    store_listing_free(&contents->chunks);
    store_listing_free(&contents->documents);
}

/* The documents go last, since they show which objects are chunks. */
static duct_status remove_contents(struct save *save, const struct contents *contents,
                                   duct_error *error) {
    struct file_path folder = path_of(save, "");
    struct bucket_listing uploads;
    buckets.list(save->destination.remote, folder.text, LIST_UPLOADS, &uploads, NULL);
    for (size_t index = 0; index < uploads.count; index++)
        if (is_chunk(contents, uploads.entries[index].name, true))
            uploads_abort(save, folder.text, &uploads.entries[index]);
    bucket_listing_free(&uploads);
    duct_status status = uploads_remove_all(save, folder.text, &contents->chunks, error);
    return status ? status : uploads_remove_all(save, folder.text, &contents->documents, error);
}

/* A store that is damaged may be replaced too. */
static duct_status check_dataset(const struct save *save, duct_error *error) {
    struct catalog old = {.remote = save->destination.remote};
    duct_status status = format_open(path_of(save, "").text, &old, error);
    if (!status)
        status = old_folder_check_dataset(save, &old, error);
    else if (status != DUCT_ERROR_MEMORY && status != DUCT_ERROR_IO &&
             status != DUCT_ERROR_CANCELLED)
        status = DUCT_OK;
    format_close(&old);
    return status;
}

static duct_status check_contents(const struct save *save, const struct contents *contents,
                                  bool is_unfinished, duct_error *error) {
    bool is_atomic = save->options.atomic != DUCT_OFF, is_zarr = false;
    if (is_unfinished && is_atomic && contents->age < DEAD_SECONDS)
        return refuse(save,
                      "another save is writing this store, or has died within the last hour; turn "
                      "`atomic` off to take its place",
                      error);
    if (is_unfinished || !contents->all.count)
        return DUCT_OK;
    for (size_t index = 0; index < NODE_DOCUMENTS; index++)
        is_zarr |= store_listing_has(&contents->all, documents[index]);
    if (!is_zarr)
        return refuse(save, "it holds something other than Zarr, so it is not replaced", error);
    if (is_atomic)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "%s: a bucket cannot replace a Zarr store in one step; save under a new name, "
                    "or turn `atomic` off to remove the old one first",
                    save->destination.path);
    return save->options.overwrite == DUCT_ON ? DUCT_OK : check_dataset(save, error);
}

static duct_status claim(struct save *save, const struct bucket_version *root, duct_error *error) {
    struct bytes text = {0};
    bytes_add_text(&text, CLAIM);
    save_id_add(&text);
    struct bucket_commit commit = {.condition = *root};
    duct_status status =
        buckets.put(save->destination.remote, path_of(save, ROOT).text, &text, &commit, error);
    bytes_free(&text);
    if (!status)
        save->commit.condition = commit.result;
    return status;
}

/* No real root is as short as a claim. */
static duct_status take_place(struct save *save, duct_error *error) {
    struct bucket_version root;
    struct contents contents = {0};
    duct_status status =
        buckets.stat(save->destination.remote, path_of(save, ROOT).text, &root, error);
    bool is_unfinished = !status && *root.writer && root.size == strlen(CLAIM) + SAVE_ID_BYTES;
    if (!status)
        status = list_contents(save, is_unfinished, &contents, error);
    if (!status)
        status = check_contents(save, &contents, is_unfinished, error);
    if (!status)
        status = claim(save, &root, error);
    /* A writer whose claim we have taken may have written more by now. */
    if (!status && is_unfinished) {
        contents_free(&contents);
        status = list_contents(save, true, &contents, error);
    }
    if (!status && contents.all.count)
        status = remove_contents(save, &contents, error);
    contents_free(&contents);
    return status;
}

/* No object may be replaced, so that a writer who has lost the claim spoils nothing. */
static duct_status begin_shard(struct save *save, const char *name, uint64_t most_bytes,
                               struct store_object **object, duct_error *error) {
    struct bucket_upload_options options = {.most_bytes = most_bytes, .must_be_new = true};
    struct part_sink *sink = NULL;
    duct_status status =
        uploads_begin_object(save, path_of(save, name).text, options, &sink, error);
    if (!status && !(*object = part_stream_create(&save->uploads, sink, STREAM_SIZE_UNKNOWN)))
        return FAIL_MEMORY(error, save->destination.path);
    return status;
}

static duct_status write_member(const struct save *save, const char *name,
                                const struct bytes *contents, duct_error *error) {
    return buckets.put(save->destination.remote, path_of(save, name).text, contents,
                       &(struct bucket_commit){.condition.state = VERSION_ABSENT}, error);
}

static duct_status begin(struct save *save, duct_error *error) {
    uploads_start(save);
    duct_status status = check_parent(save, error);
    if (status || (status = take_place(save, error)))
        return status;
    return chunk_sink_begin(save, begin_shard, error);
}

static duct_status write_document(void *context, size_t index, duct_error *error) {
    const struct save *save = context;
    struct bytes text = {0};
    duct_status status = save_print_document(save, index + 1, &text, error);
    if (!status)
        status = write_member(save, file_path(zarr_tree_path(&save->tree, index + 1), ROOT).text,
                              &text, error);
    bytes_free(&text);
    return status;
}

static duct_status finish(struct save *save, duct_error *error) {
    duct_status status = save_copy_verbatim(save, write_member, error);
    if (status || (status = uploads_wait(save, error)))
        return status;
    return thread_for_each(save->tree.group_count + save->tree.array_count - 1, WRITING_THREADS,
                           write_document, save, error);
}

static duct_status check_claim(const struct save *save, duct_error *error) {
    struct bucket_version root;
    duct_status status =
        buckets.stat(save->destination.remote, path_of(save, ROOT).text, &root, error);
    return status || (root.state && bucket_versions_agree(&root, &save->commit.condition))
               ? status
               : FAIL_REPLACED(error, "%s: another writer has taken its place",
                               save->destination.path);
}

static duct_status publish(struct save *save, duct_error *error) {
    struct bytes text = {0};
    duct_status status = check_claim(save, error); /* for a server that ignores conditions */
    if (!status)
        status = save_print_document(save, 0, &text, error);
    if (!status)
        status = buckets.put(save->destination.remote, path_of(save, ROOT).text, &text,
                             &save->commit, error);
    save->has_committed = !status;
    bytes_free(&text);
    return status;
}

static void clean_up(struct save *save) {
    if (save->has_committed || save->commit.is_in_doubt || !save->commit.condition.state)
        return;
    struct contents contents;
    if (!list_contents(save, true, &contents, NULL) && !check_claim(save, NULL) &&
        !remove_contents(save, &contents, NULL))
        buckets.remove(save->destination.remote, path_of(save, ROOT).text, &save->commit.condition,
                       NULL);
    contents_free(&contents);
}

const struct save_output bucket_folder_output = {
    .begin = begin, .finish = finish, .publish = publish, .clean_up = clean_up};

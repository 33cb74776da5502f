/* The output of a Zarr store in a bucket. Its objects have fixed names, so a save first claims the
 * place by a root zarr.json that no reader takes. The real one commits the save, on condition that
 * the claim is still this save's.
 *
 * Not every server takes a condition for a removal, and a missing chunk reads as zeros. So a save
 * removes objects only under a second kind of claim, which others do not take while it is fresh. */
#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/thread.h"
#include "format/open.h"
#include "format/shard_name.h"
#include "format/zarr/inventory.h"
#include "save/chunk_sink.h"
#include "save/members.h"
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
#define REMOVING_CLAIM "{\"tensorduct\": \"a save is removing this store\"}"
#define REMOVING_SECONDS 600.0
enum { WRITING_THREADS = 16, REMOVALS_PER_CLAIM = 1024 };

static const char *const documents[] = {ROOT, ".zgroup", ".zarray", ".zmetadata", ".zattrs"};
enum { NODE_DOCUMENTS = 3 };

/* Empty, which no request takes, if it is far too long for any service. */
static struct file_path path_of(const struct save *save, const char *name) {
    struct file_path path;
    if (snprintf(path.text, sizeof path.text, "%s%s/%s", save->destination.folder,
                 save->destination.name, name) >= (int)sizeof path.text)
        *path.text = '\0';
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
    struct store_listing plain_folders;          /* that hold other stores */
    double age;                                  /* of the newest */
};

static bool has_document(const struct contents *contents, const char *name, size_t folder_length,
                         const char *document) {
    struct file_path path;
    snprintf(path.text, sizeof path.text, "%.*s%s", (int)folder_length, name, document);
    return store_listing_has(&contents->all, path.text);
}

static bool is_node(const struct contents *contents, const char *name, size_t folder_length) {
    for (size_t index = 0; index < NODE_DOCUMENTS; index++)
        if (has_document(contents, name, folder_length, documents[index]))
            return true;
    return false;
}

/* A node in a folder that is no node starts another store. Returns the length of that folder's
 * path, or 0. A save writes documents from the top and removes them from the bottom, so its own
 * never look like that. */
static size_t plain_folder_above(const struct contents *contents, const char *name) {
    size_t plain = 0;
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++) {
        if (!is_node(contents, name, (size_t)(slash - name) + 1))
            plain = (size_t)(slash - name);
        else if (plain)
            return plain;
    }
    return 0;
}

static size_t depth_of(const char *name) {
    size_t depth = 0;
    for (; *name; name++)
        depth += *name == '/';
    return depth;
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
        struct file_path plain;
        snprintf(plain.text, sizeof plain.text, "%.*s", (int)plain_folder_above(contents, name),
                 name);
        if (*plain.text)
            has_memory = store_listing_add(&contents->plain_folders, plain.text);
        else if (is_among(store_last_name(name), documents, COUNT_OF(documents)))
            has_memory = strcmp(name, ROOT) == 0 || store_listing_add(&contents->documents, name);
        else if (is_chunk(contents, name, is_unfinished))
            has_memory = store_listing_add(&contents->chunks, name);
    }
    store_listing_sort(&contents->plain_folders);
    return status || has_memory ? status : FAIL_MEMORY(error, save->destination.path);
}

static void contents_free(struct contents *contents) {
    store_listing_free(&contents->all);
    store_listing_free(&contents->chunks);
    store_listing_free(&contents->documents);
    store_listing_free(&contents->plain_folders);
}

static duct_status claim(struct save *save, const char *kind, struct bucket_version root,
                         duct_error *error) {
    struct bytes text = {0};
    bytes_add_text(&text, kind);
    save_id_add(&text);
    struct bucket_commit commit = {.condition = root};
    duct_status status =
        buckets.put(save->destination.remote, path_of(save, ROOT).text, &text, &commit, error);
    bytes_free(&text);
    if (!status)
        save->commit.condition = commit.result;
    return status;
}

/* No real root is as short as a claim. */
static bool is_claim(const struct bucket_version *root, const char *kind) {
    return *root->writer && root->size == strlen(kind) + SAVE_ID_BYTES;
}

static duct_status find_root(const struct save *save, struct bucket_version *root,
                             duct_error *error) {
    struct file_path path = path_of(save, ROOT);
    duct_status status = buckets.stat(save->destination.remote, path.text, root, error);
    return status || root->state
               ? status
               : FAIL(error, DUCT_ERROR_PERMISSION,
                      "%s: the server refuses the credentials, or they may not read and list",
                      save->destination.path);
}

static duct_status check_claim(const struct save *save, duct_error *error) {
    struct bucket_version root;
    duct_status status = find_root(save, &root, error);
    return status || bucket_versions_agree(&root, &save->commit.condition)
               ? status
               : FAIL_REPLACED(error, "%s: another writer has taken its place",
                               save->destination.path);
}

/* It looks first, for a server that ignores conditions. */
static duct_status renew_claim(struct save *save, const char *kind, duct_error *error) {
    duct_status status = check_claim(save, error);
    return status ? status : claim(save, kind, save->commit.condition, error);
}

/* For a save that has stalled until its claim was taken. What it has removed since may have been
 * the other writer's, whose store must then not load. */
static void withdraw_if_broken(struct save *save, const struct store_listing *removed) {
    struct bucket_version root, found = {.state = VERSION_PRESENT};
    for (size_t index = 0; found.state == VERSION_PRESENT && index < removed->count; index++)
        buckets.stat(save->destination.remote, path_of(save, removed->names[index]).text, &found,
                     NULL);
    struct bucket_version own = save->commit.condition;
    if (found.state != VERSION_PRESENT && !find_root(save, &root, NULL) &&
        root.state == VERSION_PRESENT && !is_claim(&root, REMOVING_CLAIM))
        claim(save, CLAIM, root, NULL);
    save->commit.condition = own;
}

static duct_status remove_names(struct save *save, const struct store_listing *names,
                                duct_error *error) {
    for (size_t first = 0; first < names->count; first += REMOVALS_PER_CLAIM) {
        struct store_listing some = {.names = names->names + first,
                                     .count = smaller(REMOVALS_PER_CLAIM, names->count - first)};
        duct_status status = uploads_remove_all(save, path_of(save, "").text, &some, error);
        duct_error failure;
        if (renew_claim(save, REMOVING_CLAIM, &failure)) {
            if (failure.system_error == ESTALE)
                withdraw_if_broken(save, &some);
            return status ? status : fail_with(error, &failure);
        }
        if (status)
            return status;
    }
    return DUCT_OK;
}

static duct_status remove_documents(struct save *save, const struct store_listing *all,
                                    duct_error *error) {
    size_t depths = 0;
    for (size_t index = 0; index < all->count; index++)
        depths = larger(depths, depth_of(all->names[index]) + 1);
    duct_status status = DUCT_OK;
    while (!status && depths--) {
        struct store_listing level = {0};
        for (size_t index = 0; !status && index < all->count; index++)
            if (depth_of(all->names[index]) == depths &&
                !store_listing_add(&level, all->names[index]))
                status = FAIL_MEMORY(error, save->destination.path);
        if (!status)
            status = remove_names(save, &level, error);
        store_listing_free(&level);
    }
    return status;
}

/* Needs the claim for removing. The documents go last, since they show which objects are chunks. */
static duct_status remove_contents(struct save *save, const struct contents *contents,
                                   duct_error *error) {
    struct file_path folder = path_of(save, "");
    struct bucket_listing uploads;
    buckets.list(save->destination.remote, folder.text, LIST_UPLOADS, &uploads, NULL);
    for (size_t index = 0; index < uploads.count; index++)
        if (is_chunk(contents, uploads.entries[index].name, true) &&
            !plain_folder_above(contents, uploads.entries[index].name))
            uploads_abort(save, folder.text, &uploads.entries[index]);
    bucket_listing_free(&uploads);
    duct_status status = remove_names(save, &contents->chunks, error);
    return status ? status : remove_documents(save, &contents->documents, error);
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

static size_t node_count(const struct save *save) {
    return save->tree.group_count + save->tree.array_count;
}

static duct_status check_names(const struct save *save, const struct contents *contents,
                               duct_error *error) {
    struct bytes location = {0};
    duct_status status = DUCT_OK;
    for (size_t node = 1; !status && node < node_count(save); node++) {
        const char *name = zarr_tree_path(&save->tree, node);
        location.length = 0;
        status =
            store_listing_has(&contents->plain_folders, name)
                ? refuse(save,
                         "it holds another Zarr store, in a folder whose name the new one "
                         "needs; move that away",
                         error)
                : buckets.locate(save->destination.remote,
                                 path_of(save, file_path(name, ROOT).text).text, &location, error);
    }
    bytes_free(&location);
    return status;
}

static duct_status take_place(struct save *save, duct_error *error) {
    struct bucket_version root;
    struct contents contents = {0};
    duct_status status = find_root(save, &root, error);
    bool is_removing = !status && is_claim(&root, REMOVING_CLAIM);
    bool is_unfinished = is_removing || (!status && is_claim(&root, CLAIM));
    if (!status)
        status = list_contents(save, is_unfinished, &contents, error);
    if (!status && is_removing && contents.age < REMOVING_SECONDS)
        status = refuse(save,
                        "another save is removing this store, or has died doing so within the "
                        "last ten minutes; try again later",
                        error);
    if (!status)
        status = check_contents(save, &contents, is_unfinished, error);
    if (!status)
        status = check_names(save, &contents, error);
    bool removes = is_unfinished || contents.all.count;
    if (!status)
        status = claim(save, removes ? REMOVING_CLAIM : CLAIM, root, error);
    /* A writer whose claim we have taken may have written more by now. */
    if (!status && is_unfinished) {
        contents_free(&contents);
        status = list_contents(save, true, &contents, error);
    }
    if (!status && removes && !(status = remove_contents(save, &contents, error)))
        status = renew_claim(save, CLAIM, error);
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

struct level {
    const struct save *save;
    size_t depth;
};

static duct_status write_document(void *context, size_t index, duct_error *error) {
    const struct level *level = context;
    const struct save *save = level->save;
    const char *name = zarr_tree_path(&save->tree, index + 1);
    if (depth_of(name) != level->depth)
        return DUCT_OK;
    struct bytes text = {0};
    duct_status status = save_print_document(save, index + 1, &text, error);
    if (!status)
        status = write_member(save, file_path(name, ROOT).text, &text, error);
    bytes_free(&text);
    return status;
}

/* A save that has lost its claim must add no node to the winner's store. */
static duct_status finish(struct save *save, duct_error *error) {
    duct_status status = save_copy_verbatim(save, write_member, error);
    if (!status)
        status = members_write(save, write_member, error);
    if (status || (status = uploads_wait(save, error)))
        return status;
    size_t depths = 0;
    for (size_t node = 1; node < node_count(save); node++)
        depths = larger(depths, depth_of(zarr_tree_path(&save->tree, node)) + 1);
    for (size_t depth = 0; !status && depth < depths; depth++)
        if (!(status = check_claim(save, error)))
            status = thread_for_each(node_count(save) - 1, WRITING_THREADS, write_document,
                                     &(struct level){save, depth}, error);
    return status;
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
    if (renew_claim(save, REMOVING_CLAIM, NULL))
        return;
    struct contents contents;
    if (list_contents(save, true, &contents, NULL) || remove_contents(save, &contents, NULL) ||
        buckets.remove(save->destination.remote, path_of(save, ROOT).text, &save->commit.condition,
                       NULL))
        renew_claim(save, CLAIM, NULL); /* so that the next save need not wait */
    contents_free(&contents);
}

const struct save_output bucket_folder_output = {
    .begin = begin, .finish = finish, .publish = publish, .clean_up = clean_up};

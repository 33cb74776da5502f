/* duct_store: a Zarr hierarchy that is open for writing. */
#include "api/checkpoint.h"
#include "api/sized.h"
#include "base/arithmetic.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/monitor.h"
#include "base/settings.h"
#include "base/thread.h"
#include "decode/metadata_watch.h"
#include "engine/batch_builder.h"
#include "format/zarr/keys.h"
#include "format/zarr/write.h"
#include "store/remote.h"
#include "store/url.h"
#include "update/create.h"
#include "update/mend.h"
#include "update/order.h"
#include "update/remove.h"
#include "update/resize.h"
#include "update/write.h"

#include <inttypes.h>
#include <limits.h>
#include <search.h>

#define ONLY_ZARR "only Zarr in a folder or a bucket can be opened for writing"

struct known_array {
    const char *name;
    struct target *target;
};

struct duct_store {
    atomic_int references; /* the caller's, and one for each write */
    struct hierarchy hierarchy;
    duct_open_options options; /* these two are for opening it again */
    const char *path;
    duct_checkpoint *as_opened;
    struct arena arena;

    /* Under the process lock. */
    void *arrays; /* a search tree of those that have been used */
    duct_checkpoint *latest;
    uint64_t changes, changes_in_latest;
};

static void free_known(void *known) {
    target_release(((struct known_array *)known)->target);
    free(known);
}

void duct_store_close(duct_store *store) {
    if (!store || --store->references)
        return;
    tdestroy(store->arrays, free_known);
    duct_checkpoint_close(store->latest);
    duct_checkpoint_close(store->as_opened);
    remote_destroy(store->hierarchy.site.remote);
    arena_free(&store->arena);
    free(store);
}

static void release_store(void *store) {
    duct_store_close(store);
}

static void begin_call(const duct_store *store, atomic_bool *stopping) {
    thread_set_stop_callback(stopping, store->options.should_stop, store->options.user);
}

static duct_status end_call(duct_status status) {
    thread_set_stop_flag(NULL);
    return status;
}

/* ---- Opening ---- */

static duct_status set_root(duct_store *store, const char *path, duct_error *error) {
    store->hierarchy.root = arena_copy_text(&store->arena, path, strlen(path));
    return store->hierarchy.root ? DUCT_OK : FAIL_MEMORY(error, path);
}

/* A remote reaches only the URLs that it is made for, and groups above the store may have to be
 * updated. So this lists the URL without a final slash, and then each above it, with its query. */
static bool list_urls_up(const char *url, struct store_listing *urls) {
    struct url_part path = url_split(url).path;
    const char *end = path.text + path.length, *query = end;
    bool is_done = true;
    while (is_done && end) {
        while (end > path.text && end[-1] == '/')
            end--;
        struct bytes text = {0};
        bytes_print(&text, "%.*s%s", (int)(end - url), url, query);
        is_done = bytes_text(&text) && store_listing_add(urls, text.data);
        bytes_free(&text);
        end = memrchr(path.text, '/', (size_t)(end - path.text));
    }
    return is_done;
}

static duct_status reach_bucket(duct_store *store, duct_error *error) {
    if (store_is_hub(store->path))
        return store_refuse_url(store->path, HUB_IS_READ_ONLY, error);
    struct store_listing urls = {0};
    struct remote **remote = &store->hierarchy.site.remote;
    struct bytes location = {0};
    duct_status status = list_urls_up(store->path, &urls)
                             ? remote_create(urls.names, urls.count, &store->options, remote, error)
                             : fail_memory(error);
    store_listing_free(&urls);
    if (!status && !(status = set_root(store, remote_path(*remote, 0), error)))
        status = buckets.locate(*remote, store->hierarchy.root, &location, error);
    bytes_free(&location);
    return status;
}

static duct_status reach_folder(duct_store *store, bool may_create, duct_error *error) {
    char resolved[PATH_MAX];
    duct_status status =
        may_create ? mutable_folder_make(store->path, store->hierarchy.site.is_durable, error)
                   : DUCT_OK;
    if (!status && !realpath(store->path, resolved))
        status = fail_errno(error, errno, store->path, "cannot open");
    if (!status && !store_is_folder(resolved))
        status = FAIL(error, DUCT_ERROR_UNSUPPORTED, "%s: " ONLY_ZARR, store->path);
    if (!status && !(status = set_root(store, resolved, error)))
        store->path = store->hierarchy.root;
    return status;
}

/* A new store would not be what such a name promises. */
static bool names_other_format(const char *path) {
    static const char *const endings[] = {".zip", ".nc", ".nc4", ".h5", ".hdf5", ".npy", ".npz"};
    const char *format = duct_format_of_path(path), *ending = strrchr(path, '.');
    return format ? strcmp(format, "zarr") != 0
                  : ending && is_among(ending, endings, COUNT_OF(endings));
}

static duct_status open_root(duct_store *store, bool may_create, duct_error *error) {
    if (may_create && names_other_format(store->path))
        return store_refuse_url(store->path, ONLY_ZARR, error);
    atomic_bool stopping = false;
    begin_call(store, &stopping);
    duct_status status = store_is_url(store->path) ? reach_bucket(store, error)
                                                   : reach_folder(store, may_create, error);
    if (!status && may_create)
        status = hierarchy_make_root(&store->hierarchy, error);
    if (end_call(status) || (status = checkpoint_open_for_writing(store->path, &store->options,
                                                                  &store->as_opened, error)))
        return status;
    const struct catalog *catalog = &store->as_opened->catalog;
    const char *root = store->hierarchy.root;
    if (strcmp(catalog->format, "zarr") != 0 || !catalog->folder || !catalog->folder->names->open)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED, "%s: " ONLY_ZARR, root);
    if (catalog->folder->is_immutable)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: a store that is written cannot have the storage option 'immutable'", root);
    store->latest = store->as_opened;
    store->latest->references++;
    begin_call(store, &stopping);
    return end_call(hierarchy_mend(&store->hierarchy, catalog, error));
}

duct_status duct_store_open(const char *path, unsigned flags, const duct_open_options *options,
                            duct_store **result, duct_error *error) {
    duct_open_options ours = DUCT_OPEN_OPTIONS_INIT;
    duct_status status = sized_import(&ours, options, "duct_open_options", error);
    if (status)
        return status;
    if (!path || !*path)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the path is empty");
    if (flags & ~(unsigned)(DUCT_STORE_CREATE | DUCT_STORE_NO_SYNC))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%#x are no flags of a store", flags);
    if (ours.part && *ours.part)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a part cannot be opened for writing; open its group's path");
    duct_store *store = calloc(1, sizeof *store);
    if (!store)
        return fail_memory(error);
    store->references = 1;
    store->hierarchy.site.is_durable = !(flags & DUCT_STORE_NO_SYNC);
    store->options = ours;
    store->options.part = NULL;
    const char *text = ours.storage_options;
    if (text)
        store->options.storage_options = arena_copy_text(&store->arena, text, strlen(text));
    store->path = arena_copy_text(&store->arena, path, strlen(path));
    status = store->path && (!text || store->options.storage_options)
                 ? open_root(store, flags & DUCT_STORE_CREATE, error)
                 : fail_memory(error);
    if (status)
        duct_store_close(store);
    else
        *result = store;
    return status;
}

duct_status duct_store_checkpoint(duct_store *store, duct_checkpoint **result, duct_error *error) {
    process_lock();
    uint64_t changes = store->changes;
    duct_checkpoint *checkpoint = changes == store->changes_in_latest ? store->latest : NULL;
    if (checkpoint)
        checkpoint->references++;
    process_unlock();
    if (!checkpoint) {
        duct_status status =
            checkpoint_open_for_writing(store->path, &store->options, &checkpoint, error);
        if (status)
            return status;
        duct_checkpoint *replaced = NULL;
        process_lock();
        if (changes > store->changes_in_latest) {
            replaced = store->latest;
            store->latest = checkpoint;
            store->changes_in_latest = changes;
            checkpoint->references++;
        }
        process_unlock();
        duct_checkpoint_close(replaced);
    }
    *result = checkpoint;
    return DUCT_OK;
}

/* ---- The arrays that have been used ---- */

static int compare_known(const void *left, const void *right) {
    return strcmp(((const struct known_array *)left)->name,
                  ((const struct known_array *)right)->name);
}

/* Retained, or NULL. */
static struct target *recall(duct_store *store, const char *name) {
    process_lock();
    struct known_array **known =
        tfind(&(struct known_array){.name = name}, &store->arrays, compare_known);
    struct target *target = known ? target_retain((*known)->target) : NULL;
    process_unlock();
    return target;
}

/* Takes the target. */
static duct_status remember(duct_store *store, const char *name, struct target *target,
                            bool replaces, duct_error *error) {
    struct known_array *made = malloc(sizeof *made + strlen(name) + 1), **known = NULL;
    if (!made) {
        target_release(target);
        return FAIL_MEMORY(error, store->hierarchy.root);
    }
    *made = (struct known_array){memcpy(made + 1, name, strlen(name) + 1), target};
    process_lock();
    known = tsearch(made, &store->arrays, compare_known);
    bool is_kept = known && *known == made;
    if (known && !is_kept && replaces) {
        made->target = (*known)->target;
        (*known)->target = target;
    }
    process_unlock();
    if (!is_kept)
        free_known(made);
    return known ? DUCT_OK : FAIL_MEMORY(error, store->hierarchy.root);
}

/* After an attempt to change metadata, which gave `status`, and perhaps a new target. */
static duct_status note_change(duct_store *store, const char *name, struct target *target,
                               duct_status status, duct_error *error) {
    duct_status noted =
        target ? remember(store, name, target, true, status ? NULL : error) : DUCT_OK;
    process_lock();
    store->changes++;
    process_unlock();
    return status ? status : noted;
}

/* A server does not show a replacement, unless it has brought a new id. */
static duct_status check_as_opened(const struct chunked_array *array, duct_error *error) {
    if (!array->folder->is_remote)
        return metadata_watch_check(array, SINCE_OPENING, clock_now(), error);
    struct store_document now;
    char *text = NULL;
    duct_status status = store_fetch_document(array->folder, array->metadata_key,
                                              LIMIT_HEADER_BYTES, clock_now(), &text, &now, error);
    free(text);
    return !status && now.save_id &&
                   now.save_id != store_recall_document(array->folder, array->metadata_key).save_id
               ? target_fail_replaced(array->object.path, error)
               : status;
}

/* Its path within the store: empty, or with a final slash. */
static const char *prefix_of(const struct catalog_tensor *tensor) {
    const struct chunked_array *array = (const struct chunked_array *)tensor->chunk.object;
    return ((const struct zarr_keys *)array->locator)->prefix;
}

/* The array's own document is read, since the store may have been opened by consolidated ones. */
static duct_status load_listed(duct_store *store, const duct_checkpoint *checkpoint,
                               const char *name, duct_error *error) {
    const duct_tensor *info = NULL;
    duct_status status = duct_checkpoint_find(checkpoint, name, &info, error);
    if (status)
        return status;
    const struct catalog_tensor *tensor = (const struct catalog_tensor *)info;
    const struct chunked_array *array = (const struct chunked_array *)tensor->chunk.object;
    char *path = store_path_inside(store->hierarchy.root, prefix_of(tensor));
    if (!path)
        return FAIL_MEMORY(error, store->hierarchy.root);
    path[strlen(path) - 1] = '\0';
    struct target *target = NULL;
    status = target_load(store->hierarchy.site, path, tensor->is_zarr_v2, &target, error);
    const char *text = info->attributes;
    if (!status && !arrays_are_alike(array, target->array))
        status = target_fail_replaced(path, error);
    if (!status)
        status = target_check_encoding(
            target, (struct json_span){text, text ? text + strlen(text) : NULL}, false, error);
    if (!status)
        status = check_as_opened(array, error);
    free(path);
    if (!status)
        return remember(store, name, target, false, error);
    target_release(target);
    return status;
}

static duct_status find_target(duct_store *store, const char *name, struct target **target,
                               duct_error *error) {
    if (!name)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: an array's name is NULL",
                    store->hierarchy.root);
    if ((*target = recall(store, name))) {
        if (!(*target)->is_removed)
            return DUCT_OK;
        target_release(*target);
        *target = NULL;
        return FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: the array '%s' has been removed",
                    store->hierarchy.root, name);
    }
    process_lock();
    duct_checkpoint *checkpoint =
        catalog_find(&store->as_opened->catalog, name) ? store->as_opened : store->latest;
    checkpoint->references++;
    process_unlock();
    duct_error failure = {0};
    duct_status status = load_listed(store, checkpoint, name, &failure);
    duct_checkpoint_close(checkpoint);
    /* Another thread may have resized it meanwhile, and then it is known. */
    if ((*target = recall(store, name)))
        return DUCT_OK;
    fail_with(error, &failure);
    return status ? status : DUCT_ERROR_MEMORY;
}

/* Gives the array as it is once the turn has come. */
static duct_status await_turn(duct_store *store, const char *name, struct turn *turn,
                              struct target **target, duct_error *error) {
    duct_status status = find_target(store, name, target, error);
    if (status)
        return status;
    turn->location = (*target)->location;
    target_release(*target);
    if ((status = turn_enter(turn, error)))
        return WITH_PREFIX(status, error, "%s", store->hierarchy.root);
    *target = recall(store, name);
    return DUCT_OK;
}

/* ---- Metadata ---- */

/* Before an array is removed. `target` stays NULL for one that cannot have been written to. */
static duct_status await_writes(duct_store *store, const char *name, bool may_be_stale,
                                struct turn *turn, struct target **target, duct_error *error) {
    *turn = (struct turn){.kind = TURN_RESIZE};
    duct_error failure;
    duct_status status = await_turn(store, name, turn, target, &failure);
    if (status)
        *target = NULL;
    return status == DUCT_ERROR_CANCELLED || status == DUCT_ERROR_MEMORY ||
                   status == DUCT_ERROR_ARGUMENT ||
                   (status && !may_be_stale && failure.system_error == ESTALE)
               ? fail_with(error, &failure)
               : DUCT_OK;
}

static void let_writes_go_on(struct turn *turn, struct target *target) {
    if (target)
        turn_leave(turn);
    target_release(target);
}

/* For free(). */
static duct_status path_of_member(const duct_store *store, const char *name, char **path,
                                  duct_error *error) {
    const char *root = store->hierarchy.root;
    if (!name || store_name_leaves_folder(name) || !*name || !zarr_keeps_path(name))
        return FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: it has no member '%s'", root,
                    name ? name : "");
    return (*path = store_path_inside(root, name)) ? DUCT_OK : FAIL_MEMORY(error, root);
}

static duct_status create_node(duct_store *store, const char *name,
                               const duct_array_options *options, duct_error *error) {
    if (!name)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: the name is NULL", store->hierarchy.root);
    /* A save stores a tensor under another path if Zarr forbids its name. */
    const struct catalog_tensor *saved = catalog_find(&store->as_opened->catalog, name);
    if (saved && *name &&
        (strlen(prefix_of(saved)) != strlen(name) + 1 ||
         strncmp(prefix_of(saved), name, strlen(name)) != 0)) {
        error_set(error, DUCT_ERROR_IO, EEXIST, "%s: it has the name '%s' already",
                  saved->info.file, name);
        return DUCT_ERROR_IO;
    }
    atomic_bool stopping = false;
    struct turn turn;
    struct target *target = NULL, *old = NULL;
    begin_call(store, &stopping);
    duct_status status = options && options->overwrite
                             ? await_writes(store, name, true, &turn, &old, error)
                             : DUCT_OK;
    if (!status)
        status = hierarchy_create(&store->hierarchy, name, options, &target, error);
    status = note_change(store, name, target, status, error);
    let_writes_go_on(&turn, old);
    return end_call(status);
}

duct_status duct_store_remove_array(duct_store *store, const char *name, duct_error *error) {
    atomic_bool stopping = false;
    struct turn turn;
    struct target *target = NULL;
    char *path = NULL;
    begin_call(store, &stopping);
    duct_status status = await_writes(store, name, false, &turn, &target, error);
    if (!status && !(target && *name))
        status = path_of_member(store, name, &path, error);
    if (!status)
        status = hierarchy_lock_and_remove(&store->hierarchy, target ? target->path : path, target,
                                           error);
    if (!status && target)
        target->is_removed = true;
    status = note_change(store, name, NULL, status, error);
    let_writes_go_on(&turn, target);
    free(path);
    return end_call(status);
}

duct_status duct_store_replace_key(duct_store *store, const char *name, const char *key,
                                   const void *old, size_t old_bytes, const void *data,
                                   size_t nbytes, duct_error *error) {
    if (!key || !*key || store_name_leaves_folder(key) || !data || !nbytes || (old_bytes && !old))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "%s: it needs a key within the array, and bytes",
                    store->hierarchy.root);
    atomic_bool stopping = false;
    char *path = NULL;
    begin_call(store, &stopping);
    duct_status status = path_of_member(store, name, &path, error);
    if (!status)
        status =
            node_replace_key(&store->hierarchy, path, key,
                             (struct json_span){old, old ? (const char *)old + old_bytes : NULL},
                             (struct json_span){data, (const char *)data + nbytes}, error);
    free(path);
    return end_call(note_change(store, name, NULL, status, error));
}

duct_status duct_store_create_array(duct_store *store, const char *name,
                                    const duct_array_options *options, duct_error *error) {
    duct_array_options ours = DUCT_ARRAY_OPTIONS_INIT;
    duct_status status = sized_import(&ours, options, "duct_array_options", error);
    return status ? status : create_node(store, name, &ours, error);
}

duct_status duct_store_create_group(duct_store *store, const char *name, duct_error *error) {
    return create_node(store, name, NULL, error);
}

duct_status duct_store_shape(duct_store *store, const char *name, uint64_t shape[DUCT_MOST_AXES],
                             uint32_t *rank, duct_error *error) {
    _Static_assert(DUCT_MOST_AXES == LIMIT_RANK, "every shape fits");
    atomic_bool stopping = false;
    struct target *target = NULL;
    begin_call(store, &stopping);
    duct_status status = find_target(store, name, &target, error);
    if (!status)
        memcpy(shape, target->info->shape, (*rank = target->info->rank) * sizeof *shape);
    target_release(target);
    return end_call(status);
}

duct_status duct_store_resize(duct_store *store, const char *name, const uint64_t *shape,
                              uint32_t rank, duct_error *error) {
    atomic_bool stopping = false;
    struct turn turn = {.kind = TURN_RESIZE};
    struct target *target = NULL, *resized = NULL;
    begin_call(store, &stopping);
    duct_status status = await_turn(store, name, &turn, &target, error);
    if (status)
        return end_call(status);
    status = rank == target->info->rank && (shape || !rank)
                 ? target_resize(&store->hierarchy, target, shape, &resized, error)
                 : FAIL(error, DUCT_ERROR_ARGUMENT,
                        "%s: it has %" PRIu32 " axes, but the new shape has %" PRIu32, target->path,
                        target->info->rank, shape ? rank : 0);
    status = note_change(store, name, resized, status, error);
    turn_leave(&turn);
    target_release(target);
    return end_call(status);
}

static duct_status set_other_attributes(duct_store *store, const char *name,
                                        const struct zarr_edits *edits, duct_error *error) {
    const char *root = store->hierarchy.root;
    if (store_name_leaves_folder(name) || (*name && !zarr_keeps_path(name)))
        return FAIL(error, DUCT_ERROR_NO_TENSOR, "%s: there is no array or group '%s'", root, name);
    char *path = *name ? store_path_inside(root, name) : strdup(root);
    duct_status status = path ? node_set_attributes(&store->hierarchy, path, NULL, edits, error)
                              : FAIL_MEMORY(error, root);
    free(path);
    return note_change(store, name, NULL, status, error);
}

static duct_status set_attributes(duct_store *store, const char *name,
                                  const struct zarr_edits *edits, duct_error *error) {
    struct turn turn = {.kind = TURN_ATTRIBUTES};
    struct target *target = NULL, *changed = NULL;
    duct_error failure;
    duct_status status = await_turn(store, name, &turn, &target, &failure);
    if (status == DUCT_ERROR_NO_TENSOR || status == DUCT_ERROR_UNSUPPORTED)
        return set_other_attributes(store, name, edits, error);
    if (status)
        return fail_with(error, &failure);
    status = node_set_attributes(&store->hierarchy, target->path, target, edits, error);
    /* They say how values are encoded, and may have been stored even after a failure. */
    duct_status reloaded = target_reload(target, &changed, status ? NULL : error);
    if (changed && !arrays_are_alike(target->array, changed->array)) {
        target_release(changed);
        changed = NULL;
    }
    status = note_change(store, name, changed, status ? status : reloaded, error);
    turn_leave(&turn);
    target_release(target);
    return status;
}

duct_status duct_store_set_attributes(duct_store *store, const char *name, const char *attributes,
                                      const char *const *removed, size_t removed_count,
                                      duct_error *error) {
    struct zarr_edit *removals = calloc(removed_count + 1, sizeof *removals);
    struct zarr_edits edits = {.all = removals, .count = removed_count};
    duct_status status =
        removals ? attributes_check(attributes, &edits.merged, error) : fail_memory(error);
    for (size_t index = 0; !status && index < removed_count; index++)
        if (!removed || !(removals[index].key = removed[index]))
            status = FAIL(error, DUCT_ERROR_ARGUMENT, "the name of an attribute is NULL");
    atomic_bool stopping = false;
    begin_call(store, &stopping);
    if (status)
        error_prefix(error, "%s", store->hierarchy.root);
    else
        status = set_attributes(store, name, &edits, error);
    free(removals);
    return end_call(status);
}

/* ---- Writing ---- */

/* The array may have been resized while the write waited for its place. */
static duct_status create_write(duct_store *store, const duct_region *region, duct_switch encode,
                                struct write **write, duct_error *error) {
    for (;;) {
        struct target *target = NULL;
        duct_status status = find_target(store, region->name, &target, error);
        if (!status)
            status = write_create(target, region, encode, write, error);
        struct target *now = status ? NULL : recall(store, region->name);
        bool is_current = now == target;
        target_release(now);
        target_release(target);
        if (status || is_current)
            return status;
        write_discard(*write);
    }
}

static duct_status start_write(duct_store *store, const duct_region *given,
                               const duct_write_options *options, bool may_snapshot,
                               duct_future **future, duct_error *error) {
    duct_region region = DUCT_REGION_INIT;
    duct_write_options ours = DUCT_WRITE_OPTIONS_INIT;
    duct_status status = sized_import(&region, given, "duct_region", error);
    if (status || (status = sized_import(&ours, options, "duct_write_options", error)) ||
        (status = settings_check_switch(ours.encode, "encode", error)) ||
        (status = settings_check_switch(ours.snapshot, "snapshot", error)))
        return status;
    atomic_bool stopping = false;
    struct write *write = NULL;
    begin_call(store, &stopping);
    if ((status = create_write(store, &region, ours.encode, &write, error)))
        return end_call(status);
    store->references++;
    struct write_start start = {.engine = store->options.engine,
                                .waits_for_source = may_snapshot && ours.snapshot != DUCT_OFF,
                                .on_end = release_store,
                                .owner = store};
    return end_call(write_start(write, &start, future, error));
}

duct_status duct_store_write_async(duct_store *store, const duct_region *region,
                                   const duct_write_options *options, duct_future **future,
                                   duct_error *error) {
    return start_write(store, region, options, true, future, error);
}

duct_status duct_store_write(duct_store *store, const duct_region *region,
                             const duct_write_options *options, duct_error *error) {
    duct_future *future = NULL;
    duct_status status = start_write(store, region, options, false, &future, error);
    return await_and_release(status, future, error);
}

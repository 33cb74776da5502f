#include "decode/metadata_watch.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/monitor.h"
#include "base/thread.h"
#include "decode/chunked_array.h"

#include <sched.h>
#include <stdlib.h>

/* A local check is over within the yields, sooner than a sleeper would wake. */
enum { MOST_YIELDS = 20, REMOTE_THREADS = 16 };

void metadata_watch_begin(struct metadata_watch *watch) {
    struct store_folder *folder = watch->folder;
    watch->seen = store_recall_document(folder, watch->key);
    watch->replaced_after = -1;
    if (folder->names->identify_parent)
        watch->parent = folder->names->identify_parent(folder, watch->key);
}

/* Appending to an array, or setting an attribute, rewrites the document too. Our own saves bring a
 * new id. Other writers' replacements bring a new folder, which a server does not show, so there
 * only growth passes for an update. */
static bool is_replacement(struct metadata_watch *watch, const struct store_document *found,
                           uint64_t nbytes) {
    const struct store_document *seen = &watch->seen;
    struct store_folder *folder = watch->folder;
    bool is_new_save = found->save_id && found->save_id != seen->save_id;
    if (folder->names->identify_parent) {
        uint64_t before = watch->parent;
        watch->parent = folder->names->identify_parent(folder, watch->key);
        return is_new_save || watch->parent != before;
    }
    /* A server that makes its answers up may date each of them anew. */
    bool has_new_mark = seen->version.is_settled && found->version.mark != seen->version.mark;
    bool is_rewritten = found->digest != seen->digest || has_new_mark;
    return is_new_save || (is_rewritten && nbytes <= watch->nbytes);
}

static duct_status look_again(struct metadata_watch *watch, double now, duct_error *error) {
    struct store_document found;
    char *text;
    duct_status status = store_fetch_document(watch->folder, watch->key, LIMIT_HEADER_BYTES, now,
                                              &text, &found, error);
    if (status)
        return status == DUCT_ERROR_NO_FILE ? store_fail_replaced(watch->folder, error) : status;
    uint64_t nbytes = watch->nbytes;
    if (found.digest != watch->seen.digest)
        status = watch->reread(watch, text, found.version.size, &nbytes, error);
    free(text);
    if (status) {
        watch->seen.version.is_settled = false;
        return status;
    }
    if (is_replacement(watch, &found, nbytes))
        watch->replaced_after = watch->checked;
    watch->seen = found;
    watch->nbytes = nbytes;
    return DUCT_OK;
}

static duct_status refresh(struct metadata_watch *watch, duct_error *error) {
    struct store_folder *folder = watch->folder;
    double now = clock_now();
    bool is_current;
    duct_status status =
        store_is_current(folder, watch->key, &watch->seen.version, &is_current, error);
    if (!status && !is_current)
        status = look_again(watch, now, error);
    if (!status)
        watch->checked = now;
    return status;
}

static bool await_checker(struct metadata_watch *watch, struct monitor *monitor, unsigned ours) {
    for (unsigned yields = 0; yields < MOST_YIELDS && watch->checker == ours; yields++)
        sched_yield();
    bool may_go_on = true;
    monitor_lock(monitor);
    if (watch->checker == ours)
        may_go_on = monitor_wait(monitor);
    monitor_unlock(monitor);
    return may_go_on;
}

/* Those who ask together share one check. */
static duct_status refresh_since(const struct chunked_array *array, double since,
                                 duct_error *error) {
    struct metadata_watch *watch = array->watch;
    struct monitor *monitor = &array->caches->monitor;
    unsigned ours = process_generation() + 1;
    while (watch->checked < since) {
        if (atomic_exchange(&watch->checker, ours) != ours) {
            duct_status status = watch->checked < since ? refresh(watch, error) : DUCT_OK;
            monitor_lock(monitor);
            watch->checker = 0;
            monitor_wake(monitor);
            monitor_unlock(monitor);
            return status;
        }
        if (!await_checker(watch, monitor, ours))
            return FAIL(error, DUCT_ERROR_CANCELLED, "%s: the read was cancelled",
                        watch->folder->path);
    }
    return DUCT_OK;
}

duct_status metadata_watch_check(const struct chunked_array *array, double start, double since,
                                 duct_error *error) {
    if (array->folder->is_immutable || array->grid.table)
        return DUCT_OK;
    duct_status status = refresh_since(array, since, error);
    if (!status && array->is_outdated)
        return FAIL_REPLACED(
            error,
            "%s: it was removed or replaced after it was opened: its shape, chunks, type "
            "or codecs are no longer the same; open it again",
            array->object.path);
    if (!status && array->watch->replaced_after >= start)
        return FAIL_REPLACED(
            error, "%s: it was removed or replaced %s", array->object.path,
            start > SINCE_OPENING
                ? "while it was being read; read it again"
                : "while it was being read, or since it was opened; open it again");
    return status;
}

/* Transfers come array by array, so few are listed twice. */
duct_status watch_list_add(struct watch_list *list, const struct chunked_array *array,
                           duct_error *error) {
    pthread_mutex_lock(&list->mutex);
    bool is_listed = list->count && list->arrays[list->count - 1] == array;
    if (!is_listed && (is_listed = array_reserve(&list->arrays, &list->capacity, list->count + 1,
                                                 sizeof(struct chunked_array *))))
        list->arrays[list->count++] = array;
    pthread_mutex_unlock(&list->mutex);
    return is_listed ? DUCT_OK : FAIL_MEMORY(error, array->object.path);
}

struct last_check {
    const struct chunked_array **arrays;
    double start, end;
};

static duct_status check_one(void *context, size_t index, duct_error *error) {
    const struct last_check *check = context;
    return metadata_watch_check(check->arrays[index], check->start, check->end, error);
}

duct_status watch_list_check(struct watch_list *list, double start, duct_error *error) {
    pthread_mutex_lock(&list->mutex);
    struct last_check check = {list->arrays, start, clock_now()};
    size_t count = list->count;
    list->arrays = NULL;
    list->count = list->capacity = 0;
    pthread_mutex_unlock(&list->mutex);
    const struct chunked_array **arrays = check.arrays;
    bool asks_often =
        count && arrays[0]->folder->is_remote && arrays[0]->watch != arrays[count - 1]->watch;
    duct_status status =
        thread_for_each(count, asks_often ? REMOTE_THREADS : 1, check_one, &check, error);
    free(arrays);
    return status;
}

void watch_list_free(struct watch_list *list) {
    pthread_mutex_destroy(&list->mutex);
    free(list->arrays);
}

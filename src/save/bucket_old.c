#include "save/bucket_old.h"

#include "base/error.h"
#include "base/thread.h"
#include "format/index.h"
#include "save/uploads.h"

struct examination {
    const struct save *save;
    struct bucket_old *old;
};

static void add_entry(const struct save *save, const char *whole, bool is_index,
                      struct bucket_old *old) {
    if (is_index && !save->destination.replaces_set)
        return;
    if (whole == save->destination.name && is_index == save->is_set)
        old->own = old->count;
    const char *folder = save->destination.folder;
    old->entries[old->count++] = (struct bucket_old_entry){
        .whole = whole,
        .path = store_path_inside(folder, is_index ? index_name(whole).text : whole),
        .is_index = is_index};
}

static void add_checkpoint(const struct save *save, const char *whole, struct bucket_old *old) {
    add_entry(save, whole, !index_is_preferred(whole), old);
    add_entry(save, whole, index_is_preferred(whole), old);
}

/* An index may also name files that belong to something else. Those stay, as do the shards of an
 * index that cannot be read. */
static duct_status find_shards(struct remote *remote, struct bucket_old_entry *entry,
                               duct_error *error) {
    struct store_listing named;
    duct_status status = index_list_files(remote, entry->path, &named, error);
    for (size_t index = 0; !status && index < named.count; index++)
        if (shard_name_is_of(named.names[index], entry->whole) &&
            !store_listing_add(&entry->shards, named.names[index]))
            status = FAIL_MEMORY(error, entry->path);
    store_listing_free(&named);
    entry->has_unknown_shards = status;
    return status == DUCT_ERROR_MEMORY || status == DUCT_ERROR_IO || status == DUCT_ERROR_CANCELLED
               ? status
               : DUCT_OK;
}

/* A save needs no permission to list. MinIO lists the uploads of one whole name only. */
static void list_own_names(const struct save *save, enum bucket_scope scope,
                           struct bucket_old *old) {
    const struct destination *destination = &save->destination;
    bool is_of_uploads = scope == LIST_UPLOADS;
    struct file_name start = file_name_of(destination->name);
    if (!is_of_uploads || save->is_set)
        start.text[destination_stem_length(start.text)] = '\0';
    struct bucket_listing *listing = is_of_uploads ? &old->uploads : &old->objects;
    char *prefix = store_path_inside(destination->folder, start.text);
    bool is_listed = prefix && !buckets.list(destination->remote, prefix, scope, listing, NULL);
    if (!is_listed)
        bucket_listing_free(listing);
    if (!is_of_uploads)
        old->has_objects = is_listed;
    free(prefix);
}

/* The caller never named the index, so the message names the caller's URL. */
static duct_status stat_entry(const struct save *save, struct bucket_old_entry *entry,
                              duct_error *error) {
    duct_error failure;
    duct_status status =
        buckets.stat(save->destination.remote, entry->path, &entry->version, &failure);
    size_t length = strlen(entry->path);
    if (!status || strncmp(failure.message, entry->path, length) != 0)
        return status ? fail_with(error, &failure) : DUCT_OK;
    error_set(error, status, failure.system_error, "%s%s", save->destination.path,
              failure.message + length);
    return status;
}

static duct_status examine_one(void *context, size_t index, duct_error *error) {
    const struct save *save = ((struct examination *)context)->save;
    struct bucket_old *old = ((struct examination *)context)->old;
    if (index >= old->count) {
        list_own_names(save, index == old->count ? LIST_UPLOADS : LIST_FOLDER, old);
        return DUCT_OK;
    }
    struct bucket_old_entry *entry = &old->entries[index];
    return entry->path ? stat_entry(save, entry, error)
                       : FAIL_MEMORY(error, save->destination.path);
}

duct_status bucket_old_examine(const struct save *save, bool is_thorough, struct bucket_old *old,
                               duct_error *error) {
    const struct destination *destination = &save->destination;
    *old = (struct bucket_old){0};
    add_checkpoint(save, destination->name, old);
    if (destination->preferred_name)
        add_checkpoint(save, destination->preferred_name, old);
    size_t count = old->count + (is_thorough ? 1U + destination->replaces_set : 0);
    duct_status status = thread_for_each(count, (unsigned)count, examine_one,
                                         &(struct examination){save, old}, error);
    old->leaves_set =
        !destination->replaces_set || (!save->is_set && destination_names_one_file(destination) &&
                                       old->entries[old->own].version.state == VERSION_PRESENT);
    for (struct bucket_old_entry *entry = old->entries;
         !status && is_thorough && !old->leaves_set && entry < old->entries + old->count; entry++)
        if (entry->is_index && entry->version.state == VERSION_PRESENT)
            status = find_shards(destination->remote, entry, error);
    return status;
}

/* An entry that another writer has changed stays, and fails with ESTALE. */
static duct_status remove_entry(const struct save *save, const struct bucket_old_entry *entry,
                                duct_error *error) {
    struct bucket_version now;
    duct_status status = buckets.stat(save->destination.remote, entry->path, &now, error);
    if (!now.state) /* without permission to read, only removing it makes sure */
        now = entry->version;
    if (status || now.state == VERSION_ABSENT)
        return status;
    return bucket_versions_agree(&entry->version, &now)
               ? buckets.remove(save->destination.remote, entry->path, &now, error)
               : FAIL_REPLACED(error, "%s: another writer has changed it meanwhile", entry->path);
}

/* In an order that never uncovers an older checkpoint. */
duct_status bucket_old_remove(struct save *save, struct bucket_old *old, duct_error *error) {
    duct_status status = DUCT_OK;
    duct_error failure;
    for (size_t index = 0; !status && index < old->count; index++) {
        const struct bucket_old_entry *entry = &old->entries[index];
        bool is_old = entry->version.state == VERSION_PRESENT;
        if (index != old->own && (is_old || index > old->own) &&
            !(entry->is_index && old->leaves_set))
            status = remove_entry(save, entry, &failure);
        /* Readers take ours before the other writer's, so this save has not lost. */
        if (status && failure.system_error == ESTALE && index < old->own) {
            old->leaves_set = true;
            status = DUCT_OK;
        }
    }
    if (status)
        return fail_with(error, &failure);
    for (size_t index = 0; !status && index < old->count; index++)
        status =
            uploads_remove_all(save, save->destination.folder, &old->entries[index].shards, error);
    return status;
}

void bucket_old_explain(const struct save *save, const struct bucket_old *old, duct_error *error) {
    const char *outcome = "the new checkpoint is live, but parts of the old one remain";
    for (size_t index = old->own + 1; index < old->count; index++) {
        const struct bucket_old_entry *entry = &old->entries[index];
        struct bucket_version now = {0};
        if (entry->version.state == VERSION_ABSENT || (entry->is_index && old->leaves_set))
            continue;
        if (buckets.stat(save->destination.remote, entry->path, &now, NULL) || !now.state) {
            outcome = "the new checkpoint may not be live, since readers would prefer an old file";
        } else if (now.state == VERSION_PRESENT) {
            outcome = "the new checkpoint is not live, since readers prefer an old file";
            break;
        }
    }
    error_prefix(error, "%s: %s", save->destination.path, outcome);
}

/* SeaweedFS dates no upload. Its writer has lost to our commit, dead or not. */
static bool is_dead(const struct bucket_entry *found) {
    return found->age >= DEAD_SECONDS || (found->upload_id && !found->is_dated);
}

static bool is_dead_shard(const struct save *save, const struct bucket_entry *found) {
    const char *whole = save->destination.name;
    size_t stem_length = destination_stem_length(whole);
    if (!is_dead(found) || !shard_name_is_of(found->name, whole) ||
        strncmp(found->name + stem_length, "-v", 2) != 0)
        return false;
    unsigned long edition = strtoul(found->name + stem_length + 2, NULL, 10);
    return edition >= FIRST_RANDOM_EDITION && edition != save->edition;
}

/* Whether no index can name a shard that was listed, now or later. A file that readers pass over
 * for an index does not keep another writer from committing one. */
static bool may_clear_shards(const struct save *save, const struct bucket_old *old) {
    for (size_t index = 0; index < old->count; index++)
        if (!old->entries[index].version.state || old->entries[index].has_unknown_shards)
            return false;
    return !old->leaves_set && (save->is_set || !index_is_preferred(save->destination.name));
}

void bucket_old_clear_leftovers(struct save *save, const struct bucket_old *old) {
    const char *folder = save->destination.folder;
    if (commit_order_has_company(&save->order))
        return;
    for (size_t index = 0; index < old->uploads.count; index++) {
        const struct bucket_entry *upload = &old->uploads.entries[index];
        if (is_dead_shard(save, upload) ||
            (is_dead(upload) && strcmp(upload->name, save->destination.name) == 0))
            uploads_abort(save, folder, upload);
    }
    struct store_listing dead = {0};
    for (size_t index = 0; may_clear_shards(save, old) && index < old->objects.count; index++)
        if (is_dead_shard(save, &old->objects.entries[index]))
            store_listing_add(&dead, old->objects.entries[index].name);
    uploads_remove_all(save, folder, &dead, NULL);
    store_listing_free(&dead);
}

void bucket_old_free(struct bucket_old *old) {
    for (size_t index = 0; index < old->count; index++) {
        free(old->entries[index].path);
        store_listing_free(&old->entries[index].shards);
    }
    bucket_listing_free(&old->objects);
    bucket_listing_free(&old->uploads);
}

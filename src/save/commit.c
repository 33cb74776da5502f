#include "save/commit.h"

#include "base/clock.h"
#include "base/error.h"
#include "format/index.h"
#include "format/shard_name.h"
#include "store/local_io.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A lock held longer than this is no commit's, but another program's. */
#define LOCK_SECONDS 10.0
#define LOCK_POLL_SECONDS 1e-3

struct workshop_name commit_file_name(const struct save *save, size_t index) {
    struct workshop_name name = {WORKSHOP_ENTRY};
    if (save->is_set)
        snprintf(name.text, sizeof name.text, "%zu", index);
    return name;
}

static struct file_name entry_name(const struct save *save, bool is_index) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "%s%s", save->destination.name,
             is_index ? INDEX_ENDING : "");
    return name;
}

static struct file_name shard_name(const struct save *save, unsigned edition, size_t index) {
    const char *whole = save->destination.name;
    return shard_name_make(whole, destination_stem_length(whole), edition, index, save->file_count);
}

static bool is_in_folder(const struct save *save, const char *name) {
    struct stat about;
    return fstatat(save->workshop.folder, name, &about, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool is_same_name(const void *name, const char *other) {
    return strcmp(name, other) == 0;
}

/* An index may also name files that belong to something else. Those stay, as do the shards of an
 * index that cannot be read. */
static duct_status list_old_shards(const struct save *save, struct store_listing *shards,
                                   duct_error *error) {
    char *index = store_path_inside(save->destination.folder, entry_name(save, true).text);
    duct_error failure;
    duct_status status = index ? index_list_files(index, shards, &failure)
                               : FAIL_MEMORY(&failure, save->destination.path);
    free(index);
    size_t kept = 0;
    for (size_t at = 0; !status && at < shards->count; at++)
        if (shard_name_has_whole(shards->names[at], is_same_name, save->destination.name))
            shards->names[kept++] = shards->names[at];
    shards->count = kept;
    return status == DUCT_ERROR_MEMORY || status == DUCT_ERROR_IO ? fail_with(error, &failure)
                                                                  : DUCT_OK;
}

/* A rename would replace a device, or a file that its owner has protected. */
static duct_status check_replaceable(const struct save *save, bool is_index, duct_error *error) {
    const char *path = save->destination.path;
    struct file_name name = entry_name(save, is_index);
    struct stat about;
    if (fstatat(save->workshop.folder, name.text, &about, AT_SYMLINK_NOFOLLOW) != 0) {
        bool is_free = errno == ENOENT || (errno == ENAMETOOLONG && is_index && !save->is_set);
        return is_free ? DUCT_OK : fail_errno(error, errno, path, "cannot save there");
    }
    if (S_ISDIR(about.st_mode))
        return fail_errno(error, EISDIR, path, "cannot save a file there");
    if (S_ISLNK(about.st_mode))
        return DUCT_OK;
    if (!S_ISREG(about.st_mode))
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "%s: this is a pipe or a device, not a regular file", path);
    return faccessat(save->workshop.folder, name.text, W_OK, AT_EACCESS) == 0
               ? DUCT_OK
               : fail_errno(error, errno, path, "cannot replace it");
}

static duct_status remove_file(const struct save *save, const char *name, duct_error *error) {
    return unlinkat(save->workshop.folder, name, 0) == 0 || errno == ENOENT
               ? DUCT_OK
               : fail_errno(error, errno, save->destination.path,
                            "cannot remove the old checkpoint");
}

static bool has_old_set(const struct save *save) {
    return save->destination.replaces_set && is_in_folder(save, entry_name(save, true).text);
}

static duct_status remove_old(const struct save *save, duct_error *error) {
    duct_status status = remove_file(save, save->destination.name, error);
    if (status || !has_old_set(save))
        return status;
    struct store_listing shards = {0};
    status = list_old_shards(save, &shards, error);
    if (!status)
        status = remove_file(save, entry_name(save, true).text, error);
    for (size_t index = 0; !status && index < shards.count; index++)
        status = remove_file(save, shards.names[index], error);
    store_listing_free(&shards);
    return status;
}

duct_status commit_sync_folder(const struct save *save, const char *folder, duct_error *error) {
    int number = save->workshop.is_durable ? local_sync_folder(folder) : 0;
    return number ? fail_errno(error, number, save->destination.path, "cannot sync its folder")
                  : DUCT_OK;
}

static duct_status make_folder(const struct save *save, duct_error *error) {
    const struct destination *destination = &save->destination;
    if (mkdir(destination->folder, 0777) != 0)
        return errno == EEXIST
                   ? DUCT_OK
                   : fail_errno(error, errno, destination->path, "cannot make the folder");
    char *parent = store_path_inside(destination->folder, "..");
    duct_status status =
        parent ? commit_sync_folder(save, parent, error) : FAIL_MEMORY(error, destination->path);
    free(parent);
    return status;
}

duct_status commit_prepare(struct save *save, duct_error *error) {
    duct_status status = save->destination.makes_folder ? make_folder(save, error) : DUCT_OK;
    if (!status)
        status = workshop_open(&save->workshop, error);
    if (!status)
        status = check_replaceable(save, false, error);
    if (!status && save->destination.replaces_set)
        status = check_replaceable(save, true, error);
    if (!status && save->options.atomic == DUCT_OFF && turn_begin_commit(&save->turn)) {
        status = remove_old(save, error);
        turn_end_commit(&save->turn, false);
    }
    return status;
}

static unsigned free_edition(const struct save *save) {
    unsigned edition = 1;
    for (size_t index = 0; index < save->file_count;) {
        bool is_taken = is_in_folder(save, shard_name(save, edition, index).text);
        edition += is_taken;
        index = is_taken ? 0 : index + 1;
    }
    return edition;
}

static duct_status write_index(struct save *save, unsigned edition, duct_error *error) {
    uint64_t total = 0;
    for (size_t index = 0; index < save->count; index++)
        total += save->tensors[index].info.nbytes;
    struct bytes text = {0};
    bytes_print(&text, "{\n  \"metadata\": {\"total_size\": %" PRIu64 "},\n  \"weight_map\": {",
                total);
    for (size_t number = 0; number < save->file_count; number++) {
        const struct outgoing_file *file = &save->files[number].outgoing;
        struct file_name shard = shard_name(save, edition, number);
        for (size_t index = 0; index < file->count; index++) {
            bytes_add_text(&text, number || index ? ",\n    " : "\n    ");
            bytes_add_json_string(&text, file->tensors[index].info.name);
            bytes_add_text(&text, ": ");
            bytes_add_json_string(&text, shard.text);
        }
    }
    bytes_add_text(&text, "\n  }\n}\n");
    duct_status status = workshop_write(&save->workshop, WORKSHOP_ENTRY, &text, error);
    bytes_free(&text);
    return status;
}

static duct_status write_journal(struct save *save, unsigned edition, duct_error *error) {
    struct workshop *workshop = &save->workshop;
    struct store_listing old = {0};
    duct_status status = workshop_note(workshop, JOURNAL_ENTRY, WORKSHOP_ENTRY,
                                       entry_name(save, save->is_set).text, error);
    for (size_t index = 0; !status && save->is_set && index < save->file_count; index++)
        status = workshop_note(workshop, JOURNAL_NEW, commit_file_name(save, index).text,
                               shard_name(save, edition, index).text, error);
    if (!status)
        status = workshop_note(workshop, JOURNAL_OLD_ENTRY, NULL,
                               entry_name(save, !save->is_set).text, error);
    if (!status && has_old_set(save))
        status = list_old_shards(save, &old, error);
    for (size_t index = 0; !status && index < old.count; index++)
        status = workshop_note(workshop, JOURNAL_OLD, NULL, old.names[index], error);
    store_listing_free(&old);
    return status ? status : workshop_write(workshop, WORKSHOP_JOURNAL, &workshop->journal, error);
}

static duct_status move_out(const struct save *save, const char *file_name, const char *name,
                            duct_error *error) {
    return renameat(save->workshop.descriptor, file_name, save->workshop.folder, name) == 0
               ? DUCT_OK
               : fail_errno(error, errno, save->destination.path,
                            "cannot put the new file in place");
}

/* The shards get names that nothing has, so the old set stays whole until its index goes. */
static duct_status place_shards(struct save *save, duct_error *error) {
    unsigned edition = save->is_set ? free_edition(save) : 0;
    duct_status status = save->is_set ? write_index(save, edition, error) : DUCT_OK;
    if (!status)
        status = write_journal(save, edition, error);
    for (size_t index = 0; !status && save->is_set && index < save->file_count; index++)
        status = move_out(save, commit_file_name(save, index).text,
                          shard_name(save, edition, index).text, error);
    return status ? status : commit_sync_folder(save, save->destination.folder, error);
}

/* Keeps this machine's other processes from choosing the same names. -1 if it cannot be had. */
static int lock_folder(const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    double deadline = clock_now() + LOCK_SECONDS;
    while (folder >= 0 && flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           clock_now() < deadline)
        clock_sleep(LOCK_POLL_SECONDS);
    return folder;
}

duct_status commit(struct save *save, duct_error *error) {
    if (!turn_begin_commit(&save->turn))
        return DUCT_OK;
    bool involves_set = save->is_set || has_old_set(save);
    int lock = involves_set ? lock_folder(save->destination.folder) : -1;
    duct_status status = involves_set ? place_shards(save, error) : DUCT_OK;
    if (!status)
        status = move_out(save, WORKSHOP_ENTRY, entry_name(save, save->is_set).text, error);
    bool has_committed = !status;
    if (!status)
        status = involves_set ? workshop_close(&save->workshop, error)
                              : commit_sync_folder(save, save->destination.folder, error);
    if (lock >= 0) {
        flock(lock, LOCK_UN);
        close(lock);
    }
    turn_end_commit(&save->turn, has_committed);
    return status;
}

#include "store/local/temp_dir.h"

#include "base/error.h"
#include "base/system_file.h"
#include "store/local/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A temporary directory is ".tensorduct-BOOT-UNIQUE.tmp". A lock on a folder is seen only on the
 * machine that took it, so one from another boot must also have been idle for a while. */
#define PREFIX ".tensorduct-"
#define ENDING ".tmp"
enum { BOOT_LETTERS = 8, IDLE_SECONDS = 3600, IDENTITY_BYTES = 96, MOST_TRIES = 100 };

static int open_folder(int parent, const char *name) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

/* What a rename keeps, and a later file of the same name does not share. Returns an errno. */
static int identify(int folder, const char *name, char identity[IDENTITY_BYTES]) {
    struct stat about;
    if (fstatat(folder, name, &about, AT_SYMLINK_NOFOLLOW) != 0)
        return errno;
    snprintf(identity, IDENTITY_BYTES, "%ju,%jd,%jd.%ld", (uintmax_t)about.st_ino,
             (intmax_t)about.st_size, (intmax_t)about.st_mtim.tv_sec, about.st_mtim.tv_nsec);
    return 0;
}

/* A record is its role, an identity, a slash, a name and a NUL. Gives the name if that file is
 * still there, and else NULL. Returns an errno if that cannot be told. */
static int find_record(const struct temp_dir *temp_dir, const char *record, const char **name) {
    const char *slash = strchr(record, '/');
    char identity[IDENTITY_BYTES];
    int number =
        slash && !strchr(slash + 1, '/') ? identify(temp_dir->folder, slash + 1, identity) : ENOENT;
    bool is_same = !number && strlen(identity) == (size_t)(slash - record - 1) &&
                   strncmp(identity, record + 1, strlen(identity)) == 0;
    *name = is_same ? slash + 1 : NULL;
    return number == ENOENT ? 0 : number;
}

static int sync_folder(const struct temp_dir *temp_dir, const char *path) {
    return temp_dir->is_durable ? store_sync_folder(path) : 0;
}

/* The next file of that role that is still there, from `record` on. */
static int find_next(const struct temp_dir *temp_dir, enum journal_role role, const char **record,
                     const char **name) {
    const char *end = temp_dir->journal.data + temp_dir->journal.length;
    int number = 0;
    for (*name = NULL; !number && !*name && *record < end; *record += strlen(*record) + 1)
        number = **record == (char)role ? find_record(temp_dir, *record, name) : 0;
    return number;
}

static int find_first(const struct temp_dir *temp_dir, enum journal_role role, const char **name) {
    return find_next(temp_dir, role, &(const char *){temp_dir->journal.data}, name);
}

static int remove_noted(const struct temp_dir *temp_dir, enum journal_role role) {
    const char *record = temp_dir->journal.data, *name;
    int number;
    while (!(number = find_next(temp_dir, role, &record, &name)) && name)
        if (unlinkat(temp_dir->folder, name, 0) != 0 && errno != ENOENT)
            return errno;
    return number;
}

/* Each step is on the disk before the next relies on it. */
static int sync_and_remove(const struct temp_dir *temp_dir, enum journal_role role) {
    int number = sync_folder(temp_dir, temp_dir->folder_path);
    return number ? number : remove_noted(temp_dir, role);
}

/* Back into the temporary directory, where its presence says that the save has not committed. */
static int withdraw_entry(const struct temp_dir *temp_dir, const char *name) {
    return renameat(temp_dir->folder, name, temp_dir->descriptor, TEMP_DIR_ENTRY) == 0
               ? sync_and_remove(temp_dir, JOURNAL_NEW)
               : errno;
}

/* Old files are removed only once the new ones are surely in place. If the entry is in neither
 * place, something else has replaced it since, and nothing can be known to be unused. */
static int follow_journal(const struct temp_dir *temp_dir) {
    char identity[IDENTITY_BYTES];
    int number = identify(temp_dir->descriptor, TEMP_DIR_ENTRY, identity);
    if (number != ENOENT)
        return number ? number : remove_noted(temp_dir, JOURNAL_NEW);
    const char *entry, *old;
    if ((number = find_first(temp_dir, JOURNAL_ENTRY, &entry)) || !entry)
        return number;
    if ((number = find_first(temp_dir, JOURNAL_PREFERRED, &old)) || old)
        return number ? number : withdraw_entry(temp_dir, entry);
    if (!(number = find_first(temp_dir, JOURNAL_OLD_ENTRY, &old)) && old)
        number = sync_and_remove(temp_dir, JOURNAL_OLD_ENTRY);
    return number ? number : sync_and_remove(temp_dir, JOURNAL_OLD);
}

duct_status temp_dir_remove_old_entries(const struct temp_dir *temp_dir, duct_error *error) {
    int number = sync_and_remove(temp_dir, JOURNAL_OLD_ENTRY);
    return number ? fail_errno(error, number, temp_dir->name, "cannot remove the old checkpoint")
                  : DUCT_OK;
}

/* Links are removed, never followed. A folder that its owner had made read-only goes too. */
static void remove_tree(int parent, const char *name) {
    if (unlinkat(parent, name, 0) == 0 || (errno != EISDIR && errno != EPERM))
        return;
    int folder = open_folder(parent, name);
    DIR *listing = folder < 0 ? NULL : fdopendir(folder);
    if (listing) {
        fchmod(folder, S_IRWXU);
        for (const struct dirent *entry; (entry = readdir(listing));)
            if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
                remove_tree(folder, entry->d_name);
        closedir(listing);
    } else if (folder >= 0) {
        close(folder);
    }
    unlinkat(parent, name, AT_REMOVEDIR);
}

void temp_dir_remove(const struct temp_dir *temp_dir, const char *name) {
    remove_tree(temp_dir->descriptor, name);
}

static void remove_file(void *temp_dir, const char *name) {
    temp_dir_remove(temp_dir, name);
}

/* The lock is released explicitly, since a forked child may share the descriptor. */
static void release(struct temp_dir *temp_dir) {
    if (temp_dir->descriptor >= 0) {
        flock(temp_dir->descriptor, LOCK_UN);
        close(temp_dir->descriptor);
    }
    free(temp_dir->path);
    bytes_free(&temp_dir->journal);
    temp_dir->descriptor = -1;
    temp_dir->path = NULL;
}

/* The journal goes before the entry, whose absence it would misread. */
static int clean_up(struct temp_dir *temp_dir) {
    int number = temp_dir->journal.length ? follow_journal(temp_dir) : 0;
    if (!number && unlinkat(temp_dir->descriptor, TEMP_DIR_JOURNAL, 0) != 0 && errno != ENOENT)
        number = errno;
    if (number)
        return number;
    system_list(remove_file, temp_dir, "%s", temp_dir->path);
    rmdir(temp_dir->path);
    return 0;
}

static bool read_journal(struct temp_dir *temp_dir) {
    duct_status status = store_read_small(NULL, temp_dir->path, TEMP_DIR_JOURNAL, SIZE_MAX - 1,
                                          &temp_dir->journal.data, &temp_dir->journal.length, NULL);
    return !status || status == DUCT_ERROR_NO_FILE;
}

struct last_change {
    int folder;
    time_t latest;
};

static void note_change(void *context, const char *name) {
    struct last_change *change = context;
    struct stat about;
    if (fstatat(change->folder, name, &about, AT_SYMLINK_NOFOLLOW) == 0 &&
        about.st_mtime > change->latest)
        change->latest = about.st_mtime;
}

/* Takes its lock. Another user's journal could name files that only we may remove. */
static bool is_abandoned(const struct temp_dir *found, bool is_of_this_boot) {
    struct stat about;
    if (fstat(found->descriptor, &about) != 0 || about.st_uid != geteuid())
        return false;
    bool is_locked = flock(found->descriptor, LOCK_EX | LOCK_NB) == 0;
    if (is_locked ? is_of_this_boot : errno == EWOULDBLOCK)
        return is_locked;
    struct last_change change = {found->descriptor, about.st_mtime};
    system_list(note_change, &change, "%s", found->path);
    return time(NULL) - change.latest > IDLE_SECONDS;
}

bool temp_dir_has_name(const char *name) {
    return fnmatch(PREFIX "*" ENDING, name, 0) == 0;
}

struct sweep {
    const struct temp_dir *own;
    char boot[SYSTEM_TEXT_BYTES];
};

static void sweep_one(void *context, const char *name) {
    const struct sweep *sweep = context;
    if (!temp_dir_has_name(name))
        return;
    struct temp_dir found = {.folder_path = sweep->own->folder_path,
                             .path = store_path_inside(sweep->own->folder_path, name),
                             .folder = sweep->own->folder,
                             .descriptor = open_folder(sweep->own->folder, name),
                             .is_durable = true};
    bool is_of_this_boot =
        *sweep->boot && strncmp(name + strlen(PREFIX), sweep->boot, BOOT_LETTERS) == 0;
    if (found.path && found.descriptor >= 0 && is_abandoned(&found, is_of_this_boot) &&
        read_journal(&found))
        clean_up(&found);
    release(&found);
}

/* Returns an errno: EEXIST to try again. Another sweep may take it before it is locked. */
static int make_and_lock(struct temp_dir *temp_dir, const char *boot) {
    static atomic_uint serial;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    release(temp_dir);
    if (asprintf(&temp_dir->path, "%s/" PREFIX "%.*s-%x-%lx-%x" ENDING, temp_dir->folder_path,
                 BOOT_LETTERS, boot, (unsigned)getpid(), now.tv_nsec, serial++) < 0) {
        temp_dir->path = NULL;
        return ENOMEM;
    }
    /* Private, since its files get the old ones' permissions only when they are finished. */
    if (mkdir(temp_dir->path, S_IRWXU) != 0)
        return errno;
    temp_dir->descriptor = open_folder(AT_FDCWD, temp_dir->path);
    if (temp_dir->descriptor < 0) {
        int number = errno;
        rmdir(temp_dir->path);
        return number == ENOENT ? EEXIST : number;
    }
    bool is_taken = flock(temp_dir->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    return is_taken || !store_exists(temp_dir->path) ? EEXIST : 0;
}

duct_status temp_dir_open(struct temp_dir *temp_dir, duct_error *error) {
    temp_dir->folder = open(temp_dir->folder_path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (temp_dir->folder < 0)
        return fail_errno(error, errno, temp_dir->name, "cannot open its folder");
    struct sweep sweep = {.own = temp_dir};
    system_line(sweep.boot, "/proc/sys/kernel/random/boot_id");
    if (!temp_dir->skips_sweep)
        system_list(sweep_one, &sweep, "%s", temp_dir->folder_path);
    int number = EEXIST;
    for (int tries = 0; number == EEXIST && tries < MOST_TRIES; tries++)
        number = make_and_lock(temp_dir, sweep.boot);
    if (!number)
        return DUCT_OK;
    release(temp_dir);
    return fail_errno(error, number, temp_dir->name, "cannot make a temporary folder beside it");
}

duct_status temp_dir_begin(const struct temp_dir *temp_dir, const char *file_name, uint64_t nbytes,
                           bool drops_cache, struct store_object **object, duct_error *error) {
    struct store_write_options options = {temp_dir->name, nbytes, temp_dir->is_durable,
                                          drops_cache};
    char *path = store_path_inside(temp_dir->path, file_name);
    duct_status status = path ? store_begin(NULL, path, &options, object, error)
                              : FAIL_MEMORY(error, temp_dir->name);
    free(path);
    return status;
}

duct_status temp_dir_write(const struct temp_dir *temp_dir, const char *file_name,
                           const struct bytes *contents, duct_error *error) {
    struct store_object *file = NULL;
    duct_status status = contents->has_failed
                             ? FAIL_MEMORY(error, temp_dir->name)
                             : temp_dir_begin(temp_dir, file_name, 0, false, &file, error);
    if (status)
        return status;
    status = store_put(file, 0, contents->data, contents->length, error);
    if (!status)
        status = store_commit(file, error);
    char *folder = store_path_beside(local_file_of(file)->absolute_path, ".");
    store_close(file);
    int number = status ? 0 : folder ? sync_folder(temp_dir, folder) : ENOMEM;
    free(folder);
    return number ? fail_errno(error, number, temp_dir->name, "cannot sync") : status;
}

duct_status temp_dir_note(struct temp_dir *temp_dir, enum journal_role role, const char *file_name,
                          const char *name, duct_error *error) {
    char identity[IDENTITY_BYTES];
    int number = file_name ? identify(temp_dir->descriptor, file_name, identity)
                           : identify(temp_dir->folder, name, identity);
    if (!number)
        bytes_print(&temp_dir->journal, "%c%s/%s%c", role, identity, name, '\0');
    if (!number || (number == ENOENT && !file_name))
        return DUCT_OK;
    return fail_errno(error, number, temp_dir->name, "cannot examine its files");
}

duct_status temp_dir_close(struct temp_dir *temp_dir, duct_error *error) {
    int number = temp_dir->descriptor >= 0 ? clean_up(temp_dir) : 0;
    release(temp_dir);
    if (temp_dir->folder >= 0)
        close(temp_dir->folder);
    temp_dir->folder = -1;
    return number
               ? fail_errno(error, number, temp_dir->name, "cannot clear away the old checkpoint")
               : DUCT_OK;
}

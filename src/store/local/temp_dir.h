/* The hidden folder in which a save makes its files, beside where they will go. A running save
 * holds a lock on it, so the next save can tell which ones were left by a crash. */
#pragma once

#include "base/bytes.h"
#include "store/store.h"

/* The file or folder whose rename commits the save. Shards are called by their numbers. */
#define TEMP_DIR_ENTRY "entry"
#define TEMP_DIR_JOURNAL "journal"

/* Both descriptors are -1 until it is open. */
struct temp_dir {
    const char *name; /* the save's path, for messages */
    const char *folder_path;
    char *path;
    int folder, descriptor;
    bool is_durable;
    bool skips_sweep; /* for what crashes left, which takes a listing of the folder */
    struct bytes journal;
};

/* Needs `name`, `folder_path` and `is_durable`. First removes what crashed saves left in the
 * folder. Close it also on failure.
 */
duct_status temp_dir_open(struct temp_dir *temp_dir, duct_error *error);

/* Whether a name in a folder is some save's temporary directory. */
bool temp_dir_has_name(const char *name);

/* store_begin for a file in it. */
duct_status temp_dir_begin(const struct temp_dir *temp_dir, const char *file_name, uint64_t nbytes,
                           bool drops_cache, struct store_object **object, duct_error *error);

/* Writes and commits a small file. */
duct_status temp_dir_write(const struct temp_dir *temp_dir, const char *file_name,
                           const struct bytes *contents, duct_error *error);

/* Removes a file, or a folder with all in it, as far as it can. */
void temp_dir_remove(const struct temp_dir *temp_dir, const char *name);

/* A set cannot change in one step, so a journal says which files of the folder must go. */
enum journal_role {
    JOURNAL_ENTRY = 'E',     /* first; the save has committed once this is in the folder */
    JOURNAL_PREFERRED = 'P', /* an old entry that readers prefer; it must be gone too */
    JOURNAL_NEW = 'N',       /* removed if the save has not committed */
    JOURNAL_OLD_ENTRY = 'X', /* removed if it has, in the order noted */
    JOURNAL_OLD = 'O',       /* removed after those */
};

/* Notes the folder's file `name`, or the temporary directory's `file_name` that is to get that
 * name. */
duct_status temp_dir_note(struct temp_dir *temp_dir, enum journal_role role, const char *file_name,
                          const char *name, duct_error *error);

/* Commits an entry that is in the folder, but behind a preferred one. */
duct_status temp_dir_remove_old_entries(const struct temp_dir *temp_dir, duct_error *error);

/* Removes what the journal says, and then the temporary directory. What cannot be removed is left
 * for the next save. */
duct_status temp_dir_close(struct temp_dir *temp_dir, duct_error *error);

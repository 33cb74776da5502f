/* What a save of files finds in a bucket: the checkpoint that it replaces, and what dead saves have
 * left. */
#pragma once

#include "format/shard_name.h"
#include "save/state.h"
#include "store/bucket.h"

/* New shards get a random edition of at least this, which shows that a save has named them. */
enum { FIRST_RANDOM_EDITION = 1000000000 };

/* A single file or an index that a reader could take. */
struct bucket_old_entry {
    const char *whole;
    char *path;
    bool is_index;
    struct bucket_version version;
    struct store_listing shards; /* that an index names */
    bool has_unknown_shards;
};

struct bucket_old {
    struct bucket_old_entry entries[4]; /* of any two, a reader takes the later */
    size_t count, own;                  /* the save writes that one */
    bool leaves_set;                    /* a set of the same name is another checkpoint */
    /* Whose names start as the save's. Empty unless they may be listed. */
    struct bucket_listing objects, uploads;
    bool has_objects;
};

/* Finds the entries' versions, and with `is_thorough` all else. Free it also after a failure. */
duct_status bucket_old_examine(const struct save *save, bool is_thorough, struct bucket_old *old,
                               duct_error *error);

/* After the commit, removes the other entries and the old shards. It fails if readers will not take
 * the new checkpoint. */
duct_status bucket_old_remove(struct save *save, struct bucket_old *old, duct_error *error);

/* After that, removes what dead saves have left, as far as it can. Their writers, if they live,
 * can no longer commit: `old` was listed before our commit, which has changed a version that they
 * depend on. */
void bucket_old_clear_leftovers(struct save *save, const struct bucket_old *old);

void bucket_old_free(struct bucket_old *old);

/* After a failure of bucket_old_remove, adds which checkpoint readers now get. */
void bucket_old_explain(const struct save *save, const struct bucket_old *old, duct_error *error);

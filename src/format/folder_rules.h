/* Which files of a model folder make its checkpoint, by their names. docs/folders.md states the
 * rules. */
#pragma once

#include "store/store.h"

struct folder_choice {
    enum folder_taking {
        ONE_FILE,     /* several matches are an error */
        NUMBERED_SET, /* which must be complete */
        ALL_FILES,
        ZARR_FOLDER,
        DISTRIBUTED,
    } takes;
    struct store_listing files; /* empty if the folder has no checkpoint */
};

/* False when out of memory. Free the files in either case. */
bool folder_choose(const struct store_listing *entries, struct folder_choice *choice);

/* The names to try on a server that cannot list, most likely first. NULL past the last. */
const char *folder_usual_name(size_t number);

/* Whether a file holds a trainer's state, such as optimizer.pt, and not weights. */
bool folder_is_training_state(const char *name);

/* Whether this is a model's folder in the Hugging Face cache, which contains snapshots. */
bool folder_is_cache(const struct store_listing *entries);

/* A file that a chunk table points into. The table's offsets belong to one version of it, which is
 * the first that is seen, and every later access fails if it finds another. A file is opened anew
 * for each fetch, so a table may name any number. Threads may share one. Messages name the file. */
#pragma once

#include "store/fetch.h"

#include <stdatomic.h>

struct table_file {
    const char *path;  /* without a URL's secrets */
    const char *given; /* with them; for a local file, its absolute path */
    /* A URL is reached by a remote that files share, or else by one made from the options. */
    struct remote *shared_remote;
    bool owns_shared_remote;
    const duct_open_options *options;
    struct store_folder *local; /* any local folder, since the key is an absolute path */

    _Atomic(struct file_access *) access; /* made on first use */
    struct store_version version;         /* under the process lock */
    _Atomic double checked;               /* it was unchanged at this clock_now(), or after */
};

/* Opens it as an object too, for plain ranges, and settles its version. It must not be in use yet.
 * The object is the file's. */
duct_status table_file_open(struct table_file *file, struct store_object **object,
                            duct_error *error);

/* Settles a local file's version now, if it can be opened. */
void table_file_note_version(struct table_file *file);

/* As store_fetch, except that it sets the key and the version. */
duct_status table_file_fetch(struct table_file *file, struct store_fetch *fetch, duct_error *error);
duct_status table_file_finish_fetch(struct table_file *file, struct store_fetch *fetch,
                                    duct_error *error);

/* Fails unless it was still of its version at `since`, or later. May ask a server. */
duct_status table_file_confirm(struct table_file *file, double since, duct_error *error);

void table_file_close(struct table_file *file);

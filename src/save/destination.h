/* What a save's path means: a folder, a name in it, and a format. docs/saving.md has the
 * rules. */
#pragma once

#include "format/library_names.h"
#include "format/writer.h"

struct destination {
    char *path;   /* as the caller wrote it, for messages */
    char *folder; /* absolute, since the working directory may change during the save */
    char *name;   /* of the single file; a set's index adds its ending to this */
    /* In a bucket; else NULL. The folder is then a URL that ends with a slash, and `location` is
     * what buckets.locate makes of it. */
    struct remote *remote;
    char *location;
    const struct writer *writer;
    bool makes_folder, must_be_set, replaces_set;
    /* For a path that is a model folder; else NULL. */
    const struct library_names *library;
    bool has_config;
    /* A conversion's source: whether it is no model folder, and whether it is one part of more. */
    bool has_bare_source, has_partial_source;
    bool replaces_zarr;          /* its compressed weights, which are the conversion's source */
    const char *preferred_name;  /* of a checkpoint that readers would take in place of ours */
    const char *superseded_name; /* of a file that stays, but that they will no longer take */
};

/* `writer` is NULL unless the caller has chosen. For a model folder it leaves the name to
 * model_folder_name. Free the destination also after a failure. */
duct_status destination_find(const char *path, const duct_save_options *options,
                             const struct writer *writer, struct destination *destination,
                             duct_error *error);
void destination_free(struct destination *destination);

/* For a conversion of a model folder: refuses a Zarr store whose name does not show that it is one.
 */
duct_status destination_check_for_model(const struct destination *destination,
                                        const duct_save_options *options, duct_error *error);

/* Whether the path names a file that readers prefer to a set of the same name. */
bool destination_names_one_file(const struct destination *destination);

/* For a save of one local file. If the path names a file that is there, that is its checkpoint, and
 * a set of the same name beside it is another. */
void destination_keep_hidden_set(struct destination *destination);

/* By the path, or the Zarr folder that is there. NULL if that does not tell. */
const struct writer *destination_writer(const char *path);

/* How much of a file's name comes before its ending. */
size_t destination_stem_length(const char *name);

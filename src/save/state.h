/* What the steps of one save share. */
#pragma once

#include "base/arena.h"
#include "engine/batch_builder.h"
#include "format/zarr/cf.h"
#include "format/zarr/write.h"
#include "plan/write_plan.h"
#include "save/commit_order.h"
#include "save/origin.h"
#include "store/bucket.h"
#include "store/local/permissions.h"
#include "store/local/temp_dir.h"
#include "transform/arrangement.h"

struct save_file {
    struct outgoing_file outgoing;
    uint64_t nbytes;
    struct write_target target;
    struct store_object *stream; /* the part stream behind the target; or NULL */
};

struct save {
    duct_save_options options; /* its pointers last only for the call */
    struct destination destination;
    const struct save_output *output;
    struct arena arena;
    const char *metadata, *module_versions;
    struct bytes pickle;
    bool has_unique_names;

    struct outgoing_tensor *tensors;
    struct origin *origins; /* of each tensor */
    size_t count;
    const struct catalog *source; /* of a conversion; else NULL */
    void (*release_source)(void *owner);
    void *source_owner;
    struct cf_variable *variables; /* of each tensor of a Zarr source, or NULL */
    bool has_made_folder;
    struct model_file *model_files; /* a list */
    struct chunk_cache *reserved_cache;
    int64_t reserved_cache_bytes; /* of chunks, for the length of a conversion */

    struct save_file *files;
    size_t file_count;
    bool is_set;
    struct zarr_tree tree; /* of a folder, which is its one file */
    duct_member *members;  /* the chunks among the caller's */
    size_t member_count;
    struct rechunk *rechunk;     /* or NULL */
    struct store_object *staged; /* its scratch file for the arrays that are ZARR_STAGED */

    /* Of what it replaces. */
    struct permissions tensor_permissions, index_permissions;
    struct node_permissions *node_permissions;
    bool is_in_place;            /* a conversion, and this is its source */
    uint64_t source_fingerprint; /* of those files, at its start */
    bool has_other_files;        /* in the old Zarr folder */

    struct job *job;
    struct batch_builder builder; /* of what is written from where it lies */
    struct write_plan *plan;
    struct channel *host;
    struct slab_lease snapshot;
    atomic_uint
        feeders; /* who may add to the job: the caller, and the copies of deferred sources */
    _Atomic(duct_future *)
        copied;          /* resolves when no deferred source is needed any more; or NULL */
    atomic_uint readers; /* of those: the copies, and the direct writes */
    struct temp_dir temp_dir;
    struct commit_order order;

    struct upload_group uploads; /* without a queue until uploads_start */
    _Atomic double clean_up_deadline;

    /* In a bucket. */
    struct bucket_version old_versions[4]; /* at the start, of the entries in bucket_old.h */
    struct bucket_commit commit;
    const char *guard_name, *guard_version; /* the options', or NULL */
    unsigned edition;                       /* of the shards' names */
    bool has_committed;
};

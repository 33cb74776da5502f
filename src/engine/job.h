/* One load, save, read or write: a queue of plans with one future. One thread feeds it while the
 * workers run it. */
#pragma once

#include "base/queue.h"
#include "base/thread_pool.h"
#include "decode/metadata_watch.h"
#include "engine/cache_policy.h"
#include "engine/future.h"
#include "engine/transfer.h"
#include "memory/memory.h"
#include "memory/slab_pool.h"
#include "store/part_stream.h"

enum job_kind { JOB_LOAD, JOB_VERIFY, JOB_READ, JOB_WRITE, JOB_SAVE, JOB_SNAPSHOT };

/* Work of a job's own that may wait for the disk. */
typedef duct_status job_step(void *context, duct_error *error);

struct job_options {
    enum job_kind kind;
    const char *path; /* for messages; valid until on_end */
    duct_route route;
    duct_cache cache;
    duct_gds gds;
    uint64_t stored_bytes;
    bool is_scattered;               /* small ranges, far apart */
    bool is_as_opened, is_read_once; /* see duct_load_options */
    job_step *before, *after;        /* the first transfer; the last, if all went well. Or NULL */
    void (*on_end)(void *context);   /* runs last before the future resolves. Or NULL */
    void *context;
    const struct own_route *own_route; /* or NULL */
};

/* What a batch waits for on one of the caller's streams. */
struct gate {
    struct channel *channel;
    void *stream;
    struct fence *fence; /* NULL once open */
};

/* A plan, held back until the work queued on the caller's streams before it has run. */
struct batch {
    struct link link;
    struct plan *plan;
    struct gate *gates;
    size_t gate_count, gate_capacity;
};

/* A stretch of a file that is taken to be outside the page cache without asking. */
struct cold_stretch {
    const struct store_object *object;
    uint64_t start, end;
};

struct job {
    struct link link;           /* under the scheduler's lock */
    struct job_options options; /* with the engine's route, cache and gds filled in */
    const duct_engine_options *settings;
    struct scheduler *scheduler;
    struct slab_pool *snapshots; /* the scheduler's; it outlasts on_end */
    duct_future *future;
    double start_time;
    struct cache_policy policy;
    atomic_bool has_warned;
    /* Its latest transfer went from the page cache to a GPU; at first, the previous job's did. */
    atomic_bool is_warm;
    atomic_bool is_copy_bound; /* that transfer was also dense and of one tensor */
    atomic_bool is_queueing;   /* its latest range went to io_uring */
    atomic_bool is_brief;      /* a small read to a GPU, for which threads spin and do not sleep */
    /* Of chunks: whether any fetch has waited for a disk, and how many have not since the last. */
    atomic_bool has_met_disk;
    atomic_uint warm_fetches;
    atomic_uint_fast64_t fetched_chunk_bytes;
    struct watch_list watches;
    _Atomic(struct local_attachment *) chunk_dma; /* what the DMA drivers know of their files */
    atomic_uint_fast64_t transformed_bytes, chunk_bytes; /* of all its plans */
    atomic_bool has_joined_batches;                      /* of any GPU */
    atomic_bool has_chosen_gpu;                          /* for stages, by itself */

    pthread_mutex_t stretch_mutex;
    struct cold_stretch cold;

    /* The feeding thread's. */
    struct channel **channels;
    size_t channel_count, channel_capacity;
    size_t snapshot_depth; /* the most transfers of a snapshot in flight */
    bool has_gpu;
    int numa_node; /* of its first GPU, or -1 */

    /* Under the scheduler's lock. */
    struct queue waiting, started; /* batches; the first waiting one may be partly run */
    atomic_bool is_closed;         /* no more batches will come */
    bool is_queued, is_taken;      /* taken: being polled, or in a blocking step */
    bool first_is_open;
    struct upload_group *uploads; /* or NULL */
    job_step *clean_up;           /* runs last, whatever the outcome; or NULL */
    job_step *blocking_step;
    struct pool_work work;
    double next_poll, poll_interval;
    size_t in_flight, staged_bytes;
    uint64_t spanned_bytes;        /* of all its plans */
    uint64_t remote_bytes;         /* that have been asked for */
    struct store_object **objects; /* those used, perhaps repeated */
    size_t object_count, object_capacity;
};

static inline bool job_is_write(const struct job *job) {
    return job->options.kind == JOB_WRITE || job->options.kind == JOB_SAVE ||
           job->options.kind == JOB_SNAPSHOT;
}

struct job *job_create(const struct job_options *options, const duct_engine_options *settings,
                       unsigned cpus);

duct_status job_channel(struct job *job, const struct place *place, struct channel **channel,
                        duct_error *error);

/* Logs, once, that memory could not be pinned. */
void job_warn_of_pinning(struct job *job, const duct_error *error);

/* Remembers that the job has used an object. */
void job_note_object(struct job *job, struct store_object *object);

/* Resolves the future and frees the job, once nothing is in flight. */
void job_finish(struct job *job, uint64_t pinned_bytes);

/* Makes the batch wait for what is queued on `stream` now. */
duct_status batch_wait_for(struct batch *batch, struct channel *channel, void *stream,
                           duct_error *error);

/* Makes the batch wait for the same streams as another. */
duct_status batch_wait_like(struct batch *batch, const struct batch *other, duct_error *error);

/* Opens the gates whose work has run, and says whether all are open. */
duct_status batch_poll(struct batch *batch, bool *is_open, duct_error *error);

bool batch_is_open(const struct batch *batch);
void batch_destroy(struct batch *batch);

/* An object that takes its bytes in any order, and sends them on in equal parts, each as soon as it
 * is full. No `put` waits: the engine asks upload_group_has_room before it starts a transfer. */
#pragma once

#include "base/thread_pool.h"
#include "store/object.h"

#include <pthread.h>
#include <stdatomic.h>

struct part_body {
    struct iovec *pieces;
    size_t count;
};

/* Where the parts go. Its functions may wait, and heed thread_should_stop. */
struct part_sink {
    /* Parts count from 0. Several threads call it at once, unless the sink needs order. */
    duct_status (*send)(struct part_sink *sink, size_t number, struct part_body body,
                        duct_error *error);
    /* Makes the object of the parts. If it is too small for parts, `whole` has all its bytes. */
    duct_status (*finish)(struct part_sink *sink, const struct part_body *whole, duct_error *error);
    /* Frees it, and first discards the parts of an unfinished object. */
    void (*close)(struct part_sink *sink);
    const char *path; /* for messages */
    uint64_t part_bytes;
    bool needs_order, is_remote;
};

/* What all the uploads of an engine share. */
struct upload_queue {
    struct thread_pool *threads;
    uint64_t most_bytes;
    atomic_uint_fast64_t held_bytes; /* that have been put, and not sent */
};

/* The streams of one save. The owner fills in the first fields. */
struct upload_group {
    struct upload_queue *queue;
    atomic_bool *stopping;
    /* Runs on a thread of the queue when it has ended some work. `failure` may be NULL; if it is
     * not, the call must set `stopping`. */
    void (*on_sent)(void *context, const duct_error *failure);
    void *context;

    pthread_mutex_t mutex;
    pthread_cond_t is_idle;
    atomic_size_t sending; /* work that the queue's threads have yet to end */
    struct part_stream *streams;
};

void upload_group_init(struct upload_group *group);

/* Whether more may be put, given that `coming_bytes` are on their way already. With nothing coming
 * and nothing being sent it always may, so a group cannot be starved or wait for itself. */
bool upload_group_has_room(const struct upload_group *group, uint64_t coming_bytes);

/* Waits for all that is being sent. False if the group is stopping. */
bool upload_group_wait(struct upload_group *group);

/* Waits likewise, and aborts the unfinished objects. Close the streams first. */
void upload_group_close(struct upload_group *group);

#define STREAM_SIZE_UNKNOWN UINT64_MAX

/* Takes the sink, also on failure. Its `commit` returns at once, and upload_group_wait tells the
 * outcome. NULL when out of memory. */
struct store_object *part_stream_create(struct upload_group *group, struct part_sink *sink,
                                        uint64_t size);

/* In place of store_commit, once all is put and the group has been waited for: makes the object on
 * the calling thread. The stream must have a known size. */
duct_status part_stream_finish(struct store_object *stream, duct_error *error);

/* One open object, and the tables of functions that read and write it. */
#pragma once

#include <sys/uio.h>
#include <tensorduct.h>

enum store_kind {
    STORE_VIEW,       /* computes its bytes from memory or another object, or encodes them */
    STORE_LOCAL_FILE, /* a `struct local_file` */
    STORE_REMOTE,     /* on a server; its reader has `stream` */
    STORE_STREAM,     /* written in parts; its `put` never waits */
    STORE_CHUNKS,     /* a `struct chunked_array`, whose chunks are located one by one */
};

/* An open file, or what stands for one. Threads may use one at the same time. */
struct store_object {
    enum store_kind kind;
    bool is_from_server;               /* it is remote, or a view of a remote object */
    const struct store_reader *reader; /* NULL if it is only written */
    const struct store_writer *writer; /* NULL if it is only read */
    const char *path;                  /* as the caller wrote it, for messages */
    uint64_t size;
    size_t write_grain; /* whole multiples of this may be written past the page cache */
};

/* The same for two objects only if they are one file. */
struct store_identity {
    uint64_t device, inode;
};

/* Takes the bytes of a range as they come, at positions counted from its start. They come in order,
 * but may start over. False stops the reading. */
struct store_sink {
    bool (*take)(struct store_sink *sink, uint64_t position, const unsigned char *data,
                 size_t length);
};

struct store_reader {
    /* Fills all the parts, or fails. May change `parts`. */
    duct_status (*read)(struct store_object *object, uint64_t offset, struct iovec *parts,
                        size_t count, duct_error *error);

    /* The rest may be NULL. */

    /* Reads a range in one request. */
    duct_status (*stream)(struct store_object *object, uint64_t offset, uint64_t length,
                          struct store_sink *sink, duct_error *error);
    duct_status (*check_unchanged)(struct store_object *object, duct_error *error);
    bool (*is_replaced)(struct store_object *object);
    struct store_identity (*identify)(struct store_object *object);
    void (*close)(struct store_object *object);
};

/* A new object's life is `begin` in its namespace, `put`, `commit` and `close`. */
struct store_writer {
    /* Writes all the parts, or fails. May change `parts`. Ranges come in any order, from several
     * threads. */
    duct_status (*put)(struct store_object *object, uint64_t offset, struct iovec *parts,
                       size_t count, duct_error *error);
    /* The same, but it may go on reading the parts' memory until it is closed. May be NULL. */
    duct_status (*lend)(struct store_object *object, uint64_t offset, struct iovec *parts,
                        size_t count, duct_error *error);
    /* Succeeds only if every byte is stored. NULL in a view, which commits the objects behind it.
     */
    duct_status (*commit)(struct store_object *object, duct_error *error);
    /* Frees it. Before `commit`, this aborts the write. */
    void (*close)(struct store_object *object);
    /* A hint that a written range need not stay cached. May be NULL. */
    void (*evict)(struct store_object *object, uint64_t offset, uint64_t length);
};

typedef duct_status store_part_mover(struct store_object *object, uint64_t offset,
                                     unsigned char *data, size_t length, duct_error *error);

/* The `read` or `put` of an object that takes one part at a time. */
duct_status store_each_part(store_part_mover *move, struct store_object *object, uint64_t offset,
                            const struct iovec *parts, size_t count, duct_error *error);

uint64_t store_length_of(const struct iovec *parts, size_t count);

/* The start of a view that reads from `source`. */
struct store_object store_view_of(const struct store_object *source,
                                  const struct store_reader *reader, uint64_t size);

duct_status store_read(struct store_object *object, uint64_t offset, void *data, size_t length,
                       duct_error *error);

/* Reads a range into new memory, with a terminator, for the caller to free. */
duct_status store_read_text(struct store_object *object, uint64_t offset, size_t length,
                            char **text, duct_error *error);

/* Fails if the object was written to since it was opened. */
duct_status store_check_unchanged(struct store_object *object, duct_error *error);

/* Whether its path is known to lead to another object by now, or to none. */
bool store_is_replaced(struct store_object *object);

duct_status store_put(struct store_object *object, uint64_t offset, const void *data, size_t length,
                      duct_error *error);

/* Completes an object from store_begin, which then takes no more bytes. */
duct_status store_commit(struct store_object *object, duct_error *error);

/* Takes NULL. It aborts an object that was begun and not committed. */
void store_close(struct store_object *object);

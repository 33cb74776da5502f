/* Where tensors live. A kind of memory is a table of functions, and a line in memory.c. */
#pragma once

#include <tensorduct.h>

/* Host memory, or one CUDA context. */
struct place {
    const struct memory *memory;
    void *context;
    int device;
};

/* One job's way into a place. Only pinning and a stream outlive it, and both are checked before
 * they are used again, so a caller may destroy or reset a context between loads. Threads may share
 * it. */
struct channel {
    struct place place;
    uint64_t serial;         /* never 0, never repeated */
    int numa_node;           /* or -1 */
    bool shares_host_memory; /* a GPU with no memory of its own */
    bool has_pcie_5;         /* the GPU, though perhaps not its slot */
};

/* A point in a queue of device work. */
struct fence {
    struct channel *channel;
};

struct copy {
    void *to;
    const void *from;
    size_t length;
    /* Only for `send` from the host: further rows of that length, back to back at `from`. */
    size_t more_rows;
    ptrdiff_t to_stride;
    /* From the place to the host, and an error if the source has been freed by now. */
    bool may_be_freed;
};

enum { MOST_COPIES = 256 };

struct memory {
    bool is_addressable; /* by the CPU, so a read can go straight into it */

    /* `is_sink`: the job fills this memory, and does not read it. */
    duct_status (*open)(const struct place *place, bool is_sink, struct channel **channel,
                        duct_error *error);
    void (*close)(struct channel *channel); /* after all its fences are released */

    /* Fences what is queued on a caller's stream. Gives NULL if there is nothing to wait for. */
    duct_status (*mark)(struct channel *channel, void *stream, struct fence **fence,
                        duct_error *error);
    /* Queues copies into, out of or within the place. Gives NULL if they are done; otherwise the
     * fence must be waited for, since they may not start before that. After a failure none runs. */
    duct_status (*send)(struct channel *channel, const struct copy *copies, size_t count,
                        bool pinned, struct fence **fence, duct_error *error);

    /* Only for a memory that gives fences: `poll` takes those of `mark`, and the next two those of
     * `send`. Errors are left to `wait`, and a failed wait still leaves no copy running. */
    duct_status (*poll)(struct fence *fence, bool *passed, duct_error *error);
    bool (*has_arrived)(struct fence *fence);
    duct_status (*wait)(struct fence *fence, bool should_spin, duct_error *error);
    void (*release)(struct fence *fence);

    /* NULL if addressable. Pinning what is pinned, and unpinning what is not, do nothing. */
    duct_status (*pin)(struct channel *channel, void *data, size_t length, duct_error *error);
    void (*unpin)(void *data);

    /* For duct_buffer. `copy` goes either way between the place and the host, and blocks. */
    duct_status (*allocate)(const struct place *place, bool pinned, size_t length, void **data,
                            duct_error *error);
    void (*free)(const struct place *place, bool pinned, void *data);
    duct_status (*copy)(const struct place *place, const struct copy *copy, duct_error *error);
};

extern const struct memory host_memory, cuda_memory;

struct location {
    struct place place;
    /* Whose streams may be using the memory. For pinned host memory that is not its place. */
    struct place streams;
};

void channel_init(struct channel *channel, const struct place *place);

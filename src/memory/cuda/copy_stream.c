#include "memory/cuda/copy_stream.h"

#include "base/machine.h"
#include "base/monitor.h"
#include "memory/cuda/place.h"

#include <stdlib.h>
#include <sys/mman.h>

struct copy_stream {
    struct copy_stream *next;
    void *context;
    size_t users;
    bool is_shared;
    unsigned generation;
    pthread_mutex_t module_mutex; /* apart, so that no copy waits for the driver's compiler */
    struct module *module;
    pthread_mutex_t mutex; /* for the rest */
    cuda_stream stream;
    /* The caller may destroy or reset the context between jobs, and the stream with it. That also
     * unpins this page, which is safe to ask about. NULL if the stream is not to be kept. */
    void *pinned_page;
};

/* Under the process's lock, as are their counts of users. */
static struct copy_stream *shared_streams;

/* A forked child cannot use its parent's contexts. */
static struct copy_stream **first_link(void) {
    if (shared_streams && shared_streams->generation != process_generation())
        shared_streams = NULL;
    return &shared_streams;
}

/* The link to the context's shared stream, or the one that ends the list. */
static struct copy_stream **link_to(const void *context) {
    struct copy_stream **link = first_link();
    while (*link && (*link)->context != context)
        link = &(*link)->next;
    return link;
}

struct copy_stream *copy_stream_join(void *context, bool is_shared) {
    struct copy_stream *fresh = malloc(sizeof *fresh), *copier = fresh;
    if (!fresh)
        return NULL;
    *fresh = (struct copy_stream){.context = context,
                                  .is_shared = is_shared,
                                  .generation = process_generation(),
                                  .module_mutex = PTHREAD_MUTEX_INITIALIZER,
                                  .mutex = PTHREAD_MUTEX_INITIALIZER};
    process_lock();
    if (is_shared) {
        struct copy_stream **link = link_to(context);
        copier = *link = *link ? *link : fresh;
    }
    copier->users++;
    process_unlock();
    if (copier != fresh)
        free(fresh);
    return copier;
}

static void *pin_a_page(void) {
    size_t length = machine_page_bytes();
    void *page = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return NULL;
    if (!cuda.host_register(page, length, CUDA_HOST_PORTABLE))
        return page;
    munmap(page, length);
    return NULL;
}

static cuda_result forget_if_gone(struct copy_stream *copier) {
    struct cuda_pointer pointer;
    if (!copier->pinned_page)
        return 0;
    cuda_result result = cuda_describe(copier->pinned_page, &pointer);
    if (result || pointer.memory_type == CUDA_MEMORY_HOST)
        return result;
    munmap(copier->pinned_page, machine_page_bytes());
    copier->pinned_page = NULL;
    copier->stream = NULL;
    module_destroy(copier->module, NULL);
    copier->module = NULL;
    return 0;
}

cuda_result copy_stream_get(struct copy_stream *copier, cuda_stream *stream) {
    pthread_mutex_lock(&copier->mutex);
    cuda_result result = forget_if_gone(copier);
    if (!result && !copier->stream) {
        /* Non-blocking, or the legacy default stream's kernels and our copies would take turns. */
        result = cuda.stream_create(stream, CUDA_STREAM_NON_BLOCKING);
        copier->stream = result ? NULL : *stream;
        if (!result && copier->is_shared)
            copier->pinned_page = pin_a_page();
    }
    *stream = result ? NULL : copier->stream;
    pthread_mutex_unlock(&copier->mutex);
    return result;
}

duct_status copy_stream_module(struct copy_stream *copier, const struct module **module,
                               duct_error *error) {
    pthread_mutex_lock(&copier->module_mutex);
    /* This also drops the kernels of a context that has ended. */
    cuda_result result = copy_stream_get(copier, &(cuda_stream){NULL});
    duct_status status = cuda_check(result, "create a CUDA stream", error);
    if (!status && !copier->module)
        status = module_load(&copier->module, error);
    *module = status ? NULL : copier->module;
    pthread_mutex_unlock(&copier->module_mutex);
    return status;
}

static void destroy(struct copy_stream *copier) {
    cuda_ignore_captures();
    bool is_alive = !forget_if_gone(copier) && copier->stream;
    module_destroy(copier->module, is_alive ? copier->context : NULL);
    if (is_alive)
        cuda.stream_destroy(copier->stream);
    if (copier->pinned_page) {
        cuda_unpin(copier->pinned_page);
        munmap(copier->pinned_page, machine_page_bytes());
    }
    pthread_mutex_destroy(&copier->module_mutex);
    pthread_mutex_destroy(&copier->mutex);
    free(copier);
}

void copy_stream_leave(struct copy_stream *copier) {
    process_lock();
    bool should_destroy = !--copier->users && !copier->pinned_page;
    struct copy_stream **link = link_to(copier->context);
    if (should_destroy && *link == copier)
        *link = copier->next;
    process_unlock();
    if (should_destroy)
        destroy(copier);
}

static struct copy_stream *take_unused(void) {
    process_lock();
    struct copy_stream **link = first_link();
    while (*link && (*link)->users)
        link = &(*link)->next;
    struct copy_stream *copier = *link;
    if (copier)
        *link = copier->next;
    process_unlock();
    return copier;
}

void copy_stream_trim(void) {
    for (struct copy_stream *copier; (copier = take_unused());)
        destroy(copier);
}

#include "store/page_cache.h"

#include "base/arithmetic.h"
#include "base/clock.h"

#include <errno.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux 5.14 */
#endif

/* The size of a huge page where pages are 4 KiB. */
#define FILL_BYTES (2 * MIB)

enum { MINCORE_SAMPLES = 4, TRIAL_SAMPLES = 2 };

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static void *map_range(int descriptor, uint64_t offset, size_t length) {
    void *view = mmap(NULL, length, PROT_READ, MAP_PRIVATE, descriptor, (off_t)offset);
    return view == MAP_FAILED ? NULL : view;
}

static bool mincore_says_resident(void *page) {
    unsigned char state = 1;
    mincore(page, 1, &state);
    return state & 1;
}

/* To a user who may not write the file, mincore calls every page resident; gVisor says so to all.
 * A page far beyond the end shows it. (cachestat is no help: it refuses the same users, and on
 * overlayfs it describes the wrong inode.) */
static bool mincore_tells_the_truth(int descriptor, uint64_t size) {
    void *beyond = map_range(descriptor, round_up(size, GIB) + GIB, 1);
    if (!beyond)
        return false;
    bool truthful = !mincore_says_resident(beyond);
    munmap(beyond, 1);
    return truthful;
}

void page_cache_attach(struct local_file *file, int descriptor) {
    struct statfs system;
    file->lives_in_memory = fstatfs(descriptor, &system) == 0 &&
                            (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
    if (!file->lives_in_memory)
        file->view = map_range(descriptor, 0, file->object.size);
    file->mincore_is_truthful =
        file->view && mincore_tells_the_truth(descriptor, file->object.size);
}

void page_cache_detach(struct local_file *file) {
    if (file->view)
        munmap(file->view, file->object.size);
}

static enum residency ask_mincore(struct local_file *file, uint64_t offset, size_t length) {
    for (size_t sample = 0; sample < MINCORE_SAMPLES; sample++) {
        uint64_t at = offset + (length - 1) * sample / (MINCORE_SAMPLES - 1);
        if (!mincore_says_resident((char *)file->view + round_down(at, page_bytes())))
            return ABSENT;
    }
    return RESIDENT;
}

/* Rises when the thread starts a disk read, or waits for a server. */
static long storage_accesses(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_inblock + usage.ru_nvcsw;
}

static bool byte_is_cached(int descriptor, uint64_t offset) {
    char byte;
    long before = storage_accesses();
    ssize_t count = preadv2(descriptor, &(struct iovec){&byte, 1}, 1, (off_t)offset, RWF_NOWAIT);
    if (count < 0 && errno != EAGAIN) /* overlayfs, NFS and FUSE have no RWF_NOWAIT */
        count = pread(descriptor, &byte, 1, (off_t)offset);
    return count == 1 && storage_accesses() == before;
}

static enum residency ask_by_reading(struct local_file *file, uint64_t offset, size_t length) {
    int descriptor;
    if (local_borrow(file, LOCAL_BUFFERED, &descriptor, NULL))
        return ABSENT;
    /* A trial caches the page that it reads, so the next load must try other pages. */
    uint64_t seed = (uint64_t)(clock_now() * 1e9);
    bool resident = true;
    for (int sample = 0; resident && sample < TRIAL_SAMPLES; sample++) {
        seed *= 0x9e3779b97f4a7c15; /* 2^64 over the golden ratio scatters the high bits */
        resident = byte_is_cached(descriptor, offset + (seed >> 32) % length);
    }
    local_give_back(file, descriptor);
    return resident ? RESIDENT : ABSENT_BY_TRIAL;
}

enum residency page_cache_residency(struct local_file *file, uint64_t offset, size_t length) {
    if (file->lives_in_memory)
        return RESIDENT;
    return file->mincore_is_truthful ? ask_mincore(file, offset, length)
                                     : ask_by_reading(file, offset, length);
}

/* A fault in a MADV_HUGEPAGE mapping reads a whole huge page in one request, whatever the order of
 * the readers. Against plain reads that takes a fifth of the CPU time and leaves large folios,
 * which make the next load half as fast again. POPULATE_READ reports errors without SIGBUS. */
bool page_cache_fill(struct local_file *file, uint64_t offset, size_t length) {
    if (!file->view)
        return false;
    /* Not at opening: khugepaged reads such a mapping in by itself, which `bypass` must not.
     * Without the first advice, the second would read one page at a time. */
    if (!file->view_is_advised && madvise(file->view, file->object.size, MADV_HUGEPAGE) == 0)
        madvise(file->view, file->object.size, MADV_RANDOM);
    file->view_is_advised = true;
    uint64_t start = round_down(offset, FILL_BYTES);
    size_t span = smaller(round_up(offset + length, FILL_BYTES), file->object.size) - start;
    bool filled = madvise((char *)file->view + start, span, MADV_POPULATE_READ) == 0;
    /* Unmaps the pages, which stay cached. A munmap would stall the other readers, and the disk. */
    madvise((char *)file->view + start, span, MADV_DONTNEED);
    return filled;
}

#include "base/huge_pages.h"

#include "base/machine.h"

#include <stdlib.h>
#include <sys/mman.h>

void *huge_pages_allocate(size_t nbytes) {
    void *data = NULL;
    bool is_huge = nbytes >= HUGE_PAGE_BYTES;
    if (posix_memalign(&data, is_huge ? HUGE_PAGE_BYTES : machine_page_bytes(), nbytes) != 0)
        return NULL;
    if (is_huge)
        madvise(data, round_down(nbytes, HUGE_PAGE_BYTES), MADV_HUGEPAGE);
    return data;
}

#include "memory/pages.h"

#include "base/arithmetic.h"
#include "base/huge_pages.h"
#include "base/machine.h"

#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif

void pages_populate(void *data, size_t length) {
    size_t head = (uintptr_t)data % machine_page_bytes();
    madvise((char *)data - head, head + length, MADV_POPULATE_WRITE);
}

/* Neighbouring blocks share a huge page, and threads that touch a fresh one together each clear a
 * page of their own, of which one is kept. So each clears the page of its last byte first. By then
 * the block before it, which started earlier, has cleared the one that they share. */
void pages_prepare_block(void *data, size_t length) {
    if (length >= HUGE_PAGE_BYTES / 2)
        pages_populate((char *)data + length - 1, 1);
}

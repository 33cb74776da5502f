/* What the cuFile and FGDS doubles share. Both move bytes as DMA would: at once, behind the back of
 * every stream. A misuse that the real library might survive aborts. */
#pragma once

#include "cuda_double.h"
#include "gds_controls.h"

#include <sys/types.h>

extern struct gds_double_controls gds_double_controls;

#pragma GCC visibility push(hidden)

_Noreturn void gds_misuse(const char *what);
bool has_fault(const char *name);

/* Whether this call is to fail. Hangs or crashes if that is the fault. */
bool begin_gds_call(void);

struct registered {
    uintptr_t base;
    size_t length;
    unsigned long long allocation;
    int gpu;
};

/* What the driver says of an address. `allocation` is 0 if it is not GPU memory. */
struct registered describe_memory(const void *data, size_t length, cuda_context *context);

/* Returns false beyond the budget. */
bool add_registered(struct registered region);
void forget_freed_regions(void);
bool remove_registered(const void *base);

/* The region that holds the address. Aborts if its memory has been freed. */
bool find_registered(const void *address, struct registered *region);

/* Returns the count, which may be short, or -1 with errno. */
ssize_t move_bytes(bool is_write, int descriptor, uintptr_t address, size_t length, off_t offset);

#pragma GCC visibility pop

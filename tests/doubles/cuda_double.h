/* A strict stand-in for libcuda with two GPUs. Device memory faults when the CPU touches it, copies
 * and kernels run late on another thread, and a misuse that the real driver might survive aborts.
 */
#pragma once

#include "cuda_controls.h"
#include "memory/cuda/driver.h"

#include <pthread.h>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, length) ((void)(start), (void)(length))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

#define DEVICE_BYTES ((size_t)4 << 30)

enum {
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ALREADY_REGISTERED = 712,
    NOT_SUPPORTED = 801,
    UNKNOWN_ERROR = 999,
};

struct CUctx_st {
    int device;
    atomic_bool is_alive;
    cuda_stream default_stream; /* made on first use */
};

extern struct cuda_double_controls cuda_double_controls;

/* Guards all of the double's state. */
extern pthread_mutex_t double_mutex;

#pragma GCC visibility push(hidden)

_Noreturn void misuse(const char *what);

/* What a call must return at once: for a driver not started, or an injected fault. Else 0. */
cuda_result begin_call(void);

/* Also demands a current context. */
cuda_result begin_in_context(void);

cuda_context current_context(void);
void forget_memory_of(cuda_context context);
void close_streams_of(cuda_context context);
void unload_modules_of(cuda_context context);

/* Where the bytes of a range within one allocation really are, or NULL. Needs the lock. */
unsigned char *device_bytes(cuda_address address, size_t length, int *device);
bool is_pinned(const void *data, size_t length);

/* For AddressSanitizer, in a build that has it. Needs the lock. */
void poison_device_memory(bool is_poisoned);

#pragma GCC visibility pop

#define DOUBLE_DECLARE(name, symbol, arguments) cuda_result symbol arguments;
CUDA_REQUIRED_FUNCTIONS(DOUBLE_DECLARE)
CUDA_OPTIONAL_FUNCTIONS(DOUBLE_DECLARE)
cuda_result cuLaunchHostFunc(cuda_stream stream, void (*function)(void *), void *argument);
cuda_result cuMemGetAddressRange_v2(cuda_address *start, size_t *length, cuda_address address);

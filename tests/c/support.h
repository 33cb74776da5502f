/* What the C tests share: sample files with known bytes, and short ways to load them. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/arithmetic.h"

#include <tensorduct.h>

/* Turns ThreadSanitizer off, for single-threaded loops over bytes, which it slows down most. */
#define UNWATCHED __attribute__((no_sanitize("thread")))

/* True under ThreadSanitizer or qemu, where a test takes eight times as long. The longest tests
 * then draw fewer random cases. */
bool runs_slowly(void);

extern duct_error last_error;

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != DUCT_OK)                                                                     \
            fail_msg("%s: %s", #call, last_error.message);                                         \
    } while (0)

void assert_failure(duct_status found, duct_status expected, const char *file, const char *cause);

/* Group set-up and tear-down: work in a new folder under the current one, and so on a real disk. */
int enter_scratch(void **state);
int leave_scratch(void **state);

/* Seeded, so every run is the same. */
uint64_t random_below(uint64_t limit);

/* Fails call `nth`, for every N: loop while the sweep goes on, and note each run. The number of
 * calls depends on thread timing, so the sweep ends only after several runs in a row never reach
 * call N. */
struct sweep {
    long nth, misses;
};
bool sweep_goes_on(const struct sweep *sweep);
/* Passes over fewer than `stride` calls, at random, and none with TENSORDUCT_TEST_EVERY_CALL. */
void sweep_skip(struct sweep *sweep, unsigned stride);
void sweep_note(struct sweep *sweep, bool was_reached);

/* The caller frees the result. */
unsigned char *random_bytes(size_t nbytes);

struct sample_tensor {
    size_t item_bytes; /* 1, 2, 4 or 8 */
    uint64_t shape[3];
    const char *type; /* as safetensors names it; NULL for an unsigned integer */
};

/* A safetensors file of random bytes. Tensor N is named "tN". */
struct sample {
    const char *path;
    size_t count;
    uint64_t *offsets; /* into `data`; one more than `count` */
    char (*names)[24];
    unsigned char *data;
};

/* The data starts `misalignment` bytes after a multiple of 4096. */
struct sample sample_write(const char *path, const struct sample_tensor *tensors, size_t count,
                           size_t misalignment);
struct sample sample_of_bytes(const char *path, size_t count, uint64_t bytes_each);
uint64_t sample_bytes(const struct sample *sample);

/* Requests that put all of the data at `destination`. The caller frees them. */
duct_request *sample_requests(const struct sample *sample, void *destination);

/* Opens the sample, and starts loading all of it. */
duct_future *sample_start(const struct sample *sample, duct_engine *runner, void *destination,
                          const duct_load_options *options);

/* Waits, and releases the future. */
duct_status finish(duct_future *future);

void assert_buffer_holds(const duct_buffer *holder, size_t offset, const unsigned char *expected,
                         size_t nbytes);
void assert_holds_sample(const duct_buffer *holder, const struct sample *sample);
void sample_free(struct sample *sample);

void write_text(const char *path, const char *text);
duct_buffer *buffer_of(duct_memory memory, uint64_t nbytes);

/* With blocks of 128 KiB, so that small files make many transfers. */
duct_engine_options small_blocks(uint32_t threads, uint64_t slots);
duct_engine *engine_with(duct_engine_options options);
duct_checkpoint *open_on(duct_engine *runner, const char *path);

/* What most tests start from: a sample named "model", an engine, and a buffer that fits it. */
extern struct sample model;
extern uint64_t total;
extern duct_engine *engine;
extern duct_buffer *buffer;
int fixture_begin(size_t tensors, uint64_t bytes_each, duct_engine_options options,
                  duct_memory memory);
int fixture_end(void **state);

/* `word` is a route, a reason code or a `via`. */
bool reason_has(const duct_reason *reason, const char *word);
uint64_t bytes_with(const duct_future *future, const char *word);

/* Aborts if it cannot. */
int open_to_read(const char *path);

/* Drops the file from the page cache, or skips the test if this file system cannot. */
void evict(const char *path);
double cached_share(const char *path);

/* The kernel may drop pages at any time, so a file that was kept need not be whole. */
#define KEPT_SHARE 0.9

/* Skips the test in a build without ISA-L. */
void need_isal(void);

size_t count_entries(const char *folder);

/* Skips the test under qemu, which has no seccomp or io_uring, and crashes when the child of a
 * threaded process starts a thread. */
void need_real_kernel(void);

/* Skips the test under ThreadSanitizer, which cannot start threads in a threaded process's child.
 */
void need_threads_after_fork(void);

/* Runs `body` in a forked child, where a failed assertion aborts, and asserts that it succeeds. */
void assert_in_child(void (*body)(void *context), void *context);

/* Makes a system call fail, as a container's filter does, if its third argument has all `flags`. */
void block_system_call(unsigned number, unsigned flags, unsigned failure);

#include "support.h"

#include "transform/isal.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

duct_error last_error;
static char scratch[] = "scratch-XXXXXX";

/* The default engine's threads outlive main, and a child of a threaded process starts its own.
 * Marking shadow memory against huge pages costs a third of the time. */
const char *__tsan_default_options(void) { /* NOLINT(bugprone-reserved-identifier) */
    return "die_after_fork=0:halt_on_error=1:no_huge_pages_for_shadow=0";
}

bool runs_slowly(void) {
#ifdef __SANITIZE_THREAD__
    return true;
#else
    return getenv("TENSORDUCT_TEST_EMULATED");
#endif
}

void assert_failure(duct_status found, duct_status expected, const char *file, const char *cause) {
    assert_int_equal(found, expected);
    assert_int_equal(last_error.status, expected);
    if (!strstr(last_error.message, file) || !strstr(last_error.message, cause))
        fail_msg("\"%s\" lacks \"%s\" or \"%s\"", last_error.message, file, cause);
}

int enter_scratch(void **state) {
    (void)state;
    memset(strchr(scratch, '-') + 1, 'X', 6); /* a suite may have several groups */
    return !mkdtemp(scratch) || chmod(scratch, 0755) || chdir(scratch);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

int leave_scratch(void **state) {
    (void)state;
    duct_engine_trim(NULL);
    return chdir("..") || nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

UNWATCHED uint64_t random_below(uint64_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state ^ state >> 29) / 8 % limit;
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory)
        abort();
    return memory;
}

static FILE *create(const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file)
        abort();
    return file;
}

bool sweep_goes_on(const struct sweep *sweep) {
    return sweep->misses < 5;
}

void sweep_note(struct sweep *sweep, bool was_reached) {
    sweep->nth += was_reached;
    sweep->misses = was_reached ? 0 : sweep->misses + 1;
}

void sweep_skip(struct sweep *sweep, unsigned stride) {
    if (!sweep->misses && !getenv("TENSORDUCT_TEST_EVERY_CALL"))
        sweep->nth += (long)random_below(runs_slowly() ? 4 * stride : stride);
}

UNWATCHED unsigned char *random_bytes(size_t nbytes) {
    uint32_t *words = allocate(nbytes / 4, 4);
    for (size_t index = 0; index <= nbytes / 4; index++)
        words[index] = (uint32_t)random_below(UINT32_MAX);
    return (unsigned char *)words;
}

struct sample sample_write(const char *path, const struct sample_tensor *tensors, size_t count,
                           size_t misalignment) {
    struct sample sample = {path, count, allocate(count, sizeof(uint64_t)),
                            allocate(count, sizeof *sample.names), NULL};
    FILE *file = create(path);
    fputs("12345678{", file);
    for (size_t index = 0; index < count; index++) {
        const uint64_t *shape = tensors[index].shape, start = sample.offsets[index];
        sample.offsets[index + 1] =
            start + tensors[index].item_bytes * shape[0] * shape[1] * shape[2];
        snprintf(sample.names[index], sizeof *sample.names, "t%zu", index);
        char unsigned_type[24];
        snprintf(unsigned_type, sizeof unsigned_type, "U%zu", 8 * tensors[index].item_bytes);
        fprintf(file,
                "%s\"t%zu\":{\"dtype\":\"%s\",\"shape\":[%" PRIu64 ",%" PRIu64 ",%" PRIu64
                "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}",
                index ? "," : "", index, tensors[index].type ? tensors[index].type : unsigned_type,
                shape[0], shape[1], shape[2], start, sample.offsets[index + 1]);
    }
    fprintf(file, "%-*s", (int)(4096 - (size_t)ftell(file) % 4096 + misalignment), "}");
    uint64_t header_bytes = (uint64_t)ftell(file) - 8, nbytes = sample_bytes(&sample);
    sample.data = random_bytes(nbytes);
    assert_int_equal(fwrite(sample.data, 1, nbytes, file), nbytes);
    assert_int_equal(fseek(file, 0, SEEK_SET), 0);
    assert_int_equal(fwrite(&header_bytes, 8, 1, file), 1);
    assert_int_equal(fclose(file), 0);
    assert_int_equal(chmod(path, 0644), 0);
    return sample;
}

struct sample sample_of_bytes(const char *path, size_t count, uint64_t bytes_each) {
    struct sample_tensor *tensors = allocate(count, sizeof *tensors);
    for (size_t index = 0; index < count; index++)
        tensors[index] = (struct sample_tensor){1, {1, 1, bytes_each}, NULL};
    struct sample sample = sample_write(path, tensors, count, 8);
    free(tensors);
    return sample;
}

uint64_t sample_bytes(const struct sample *sample) {
    return sample->offsets[sample->count];
}

duct_request *sample_requests(const struct sample *sample, void *destination) {
    duct_request *requests = allocate(sample->count, sizeof *requests);
    for (size_t index = 0; index < sample->count; index++)
        requests[index] =
            (duct_request){.size = sizeof *requests,
                           .name = sample->names[index],
                           .data = (char *)destination + sample->offsets[index],
                           .nbytes = sample->offsets[index + 1] - sample->offsets[index]};
    return requests;
}

duct_future *sample_start(const struct sample *sample, duct_engine *runner, void *destination,
                          const duct_load_options *options) {
    duct_checkpoint *checkpoint = open_on(runner, sample->path);
    duct_request *requests = sample_requests(sample, destination);
    duct_future *future = NULL;
    assert_ok(duct_load_async(checkpoint, requests, sample->count, options, &future, &last_error));
    free(requests);
    duct_checkpoint_close(checkpoint);
    return future;
}

duct_status finish(duct_future *future) {
    duct_status status = duct_future_wait(future, &last_error);
    duct_future_release(future);
    return status;
}

void assert_buffer_holds(const duct_buffer *holder, size_t offset, const unsigned char *expected,
                         size_t nbytes) {
    unsigned char *found = allocate(nbytes, 1);
    assert_ok(duct_buffer_read(holder, offset, found, nbytes, &last_error));
    assert_true(memcmp(found, expected, nbytes) == 0);
    free(found);
}

void assert_holds_sample(const duct_buffer *holder, const struct sample *sample) {
    assert_buffer_holds(holder, 0, sample->data, sample_bytes(sample));
}

void sample_free(struct sample *sample) {
    unlink(sample->path);
    free(sample->offsets);
    free(sample->names);
    free(sample->data);
}

void write_text(const char *path, const char *text) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char *folder = strndup(path, (size_t)(slash - path));
        mkdir(folder, 0755);
        free(folder);
    }
    FILE *file = create(path);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

duct_buffer *buffer_of(duct_memory memory, uint64_t nbytes) {
    duct_buffer *holder = NULL;
    void *zeros = allocate(nbytes, 1);
    assert_ok(duct_buffer_create(memory, 0, nbytes, &holder, &last_error));
    assert_ok(duct_buffer_write(holder, 0, zeros, nbytes, &last_error));
    free(zeros);
    return holder;
}

duct_engine_options small_blocks(uint32_t threads, uint64_t slots) {
    return (duct_engine_options){.size = sizeof(duct_engine_options),
                                 .block_bytes = 128 * KIB,
                                 .staging_bytes = slots * 128 * KIB,
                                 .threads = threads};
}

duct_engine *engine_with(duct_engine_options options) {
    duct_engine *runner = NULL;
    assert_ok(duct_engine_create(&options, &runner, &last_error));
    return runner;
}

duct_checkpoint *open_on(duct_engine *runner, const char *path) {
    duct_checkpoint *checkpoint = NULL;
    assert_ok(duct_checkpoint_open(
        path, &(duct_open_options){sizeof(duct_open_options), .engine = runner}, &checkpoint,
        &last_error));
    return checkpoint;
}

struct sample model;
uint64_t total;
duct_engine *engine;
duct_buffer *buffer;

int fixture_begin(size_t tensors, uint64_t bytes_each, duct_engine_options options,
                  duct_memory memory) {
    model = sample_of_bytes("model", tensors, bytes_each);
    total = sample_bytes(&model);
    engine = engine_with(options);
    buffer = buffer_of(memory, total);
    return 0;
}

int fixture_end(void **state) {
    (void)state;
    duct_engine_destroy(engine);
    duct_buffer_destroy(buffer);
    sample_free(&model);
    return 0;
}

bool reason_has(const duct_reason *reason, const char *word) {
    return !strcmp(reason->code, word) || !strcmp(reason->via, word) ||
           !strcmp(duct_route_name(reason->route), word);
}

uint64_t bytes_with(const duct_future *future, const char *word) {
    const duct_report *report = duct_future_report(future);
    uint64_t nbytes = 0;
    for (size_t index = 0; index < report->reason_count; index++)
        nbytes += reason_has(report->reasons[index], word) ? report->reasons[index]->bytes : 0;
    return nbytes;
}

int open_to_read(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        abort();
    return descriptor;
}

double cached_share(const char *path) {
    int descriptor = open_to_read(path);
    size_t size = (size_t)lseek(descriptor, 0, SEEK_END), page = (size_t)sysconf(_SC_PAGESIZE);
    size_t pages = round_up(size, page) / page, cached = 0;
    unsigned char *states = allocate(pages, 1);
    void *view = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    assert_int_equal(mincore(view, size, states), 0);
    for (size_t index = 0; index < pages; index++)
        cached += states[index] & 1;
    munmap(view, size);
    free(states);
    close(descriptor);
    return (double)cached / (double)pages;
}

void evict(const char *path) {
    int descriptor = open_to_read(path);
    fsync(descriptor);
    /* Pages under readahead stay until it ends. */
    for (int tries = 0; tries < 20 && cached_share(path) > 0; tries++)
        if (posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED) == 0 && tries)
            usleep(10000);
    close(descriptor);
    if (cached_share(path) > 0)
        skip();
}

size_t count_entries(const char *folder) {
    DIR *directory = opendir(folder);
    size_t count = 0;
    while (directory && readdir(directory))
        count++;
    if (directory)
        closedir(directory);
    return count;
}

enum { SKIPPED = 77 };
static bool is_child;

void need_real_kernel(void) {
    if (!getenv("TENSORDUCT_TEST_EMULATED"))
        return;
    if (is_child)
        _exit(SKIPPED);
    skip();
}

void need_threads_after_fork(void) {
#ifdef __SANITIZE_THREAD__
    skip();
#endif
}

void assert_in_child(void (*body)(void *context), void *context) {
    enum { ENTRIES_OF_ONE_THREAD = 4 }; /* with ".", ".." and qemu's own */
    if (count_entries("/proc/self/task") > ENTRIES_OF_ONE_THREAD)
        need_real_kernel();
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        is_child = true;
        alarm(60);
        body(context);
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        need_real_kernel();
    assert_int_equal(status, 0);
}

void block_system_call(unsigned number, unsigned flags, unsigned failure) {
    need_real_kernel();
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, flags),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, flags, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | failure),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT_OF(rules), rules};
    assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    assert_int_equal(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program), 0);
}

void need_isal(void) {
    if (isal_check("", NULL))
        skip();
}

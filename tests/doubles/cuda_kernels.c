/* Modules and launches. A kernel runs on the host, with the pointers in its work turned to where
 * the bytes really are. AddressSanitizer then lets it reach only what work.h allows. */
#include "cuda_double.h"
#include "host_kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUfunc_st {
    cuda_function next;
    cuda_module module;
    uint32_t most_threads;
    char name[];
};

struct CUmod_st {
    cuda_module next;
    cuda_context context;
    const char *ptx; /* NULL once it is unloaded */
    cuda_function functions;
};

static cuda_module all_modules; /* also the unloaded ones, so that a later use is noticed */

/* NOLINTBEGIN(readability-non-const-parameter): the driver's signature */
cuda_result cuModuleLoadDataEx(cuda_module *module, const void *image, unsigned count,
                               unsigned *options, void **values) {
    if (count > 1 || (count && (*options != CUDA_JIT_THREADS || !*values)))
        misuse("an unknown option of the compiler");
    cuda_result result = begin_in_context();
    if (result || cuda_double_controls.refuse_ptx || !strstr(image, ".target sm_75"))
        return result ? result : CUDA_INVALID_PTX;
    if (!(*module = malloc(sizeof **module)))
        misuse("out of host memory");
    pthread_mutex_lock(&double_mutex);
    **module = (struct CUmod_st){.next = all_modules, .context = current_context(), .ptx = image};
    all_modules = *module;
    pthread_mutex_unlock(&double_mutex);
    cuda_double_controls.modules++;
    cuda_double_controls.module_loads++;
    return 0;
}
/* NOLINTEND(readability-non-const-parameter) */

static void check_module(cuda_module module) {
    if (!module->ptx || module->context != current_context())
        misuse("used a module that was unloaded, or outside its context");
}

cuda_result cuModuleUnload(cuda_module module) {
    pthread_mutex_lock(&double_mutex);
    check_module(module);
    module->ptx = NULL;
    pthread_mutex_unlock(&double_mutex);
    cuda_double_controls.modules--;
    return 0;
}

void unload_modules_of(cuda_context context) {
    pthread_mutex_lock(&double_mutex);
    for (cuda_module module = all_modules; module; module = module->next)
        if (module->context == context && module->ptx) {
            module->ptx = NULL;
            cuda_double_controls.modules--;
        }
    pthread_mutex_unlock(&double_mutex);
}

cuda_result cuModuleGetFunction(cuda_function *function, cuda_module module, const char *name) {
    static const char bound[] = ".maxntid ";
    cuda_result result = begin_in_context();
    if (result)
        return result;
    check_module(module);
    char heading[128];
    snprintf(heading, sizeof heading, ".entry %s(", name);
    const char *entry = strstr(module->ptx, heading);
    if (!entry || !(entry = strstr(entry, bound)))
        return NOT_FOUND;
    if (!(*function = malloc(sizeof **function + strlen(name) + 1)))
        misuse("out of host memory");
    **function = (struct CUfunc_st){module->functions, module,
                                    (uint32_t)strtoul(entry + strlen(bound), NULL, 10)};
    memcpy((*function)->name, name, strlen(name) + 1);
    module->functions = *function;
    return 0;
}

struct running {
    struct gpu_launch launch;
    struct gpu_work work;
    int device;
};

/* Where the bytes at `base` really are, given that those from `low` to `high` around it are used.
 * The kernel may then reach them, and as much around them as rounding to `grain` gives. */
static void *admit(const struct running *running, const void *base, int64_t low, int64_t high,
                   uintptr_t grain) {
    if (low == high)
        return NULL;
    int device = -1;
    uintptr_t first = (uintptr_t)base + (uintptr_t)low, length = (uintptr_t)(high - low);
    uintptr_t real = (uintptr_t)device_bytes(first, 1, &device);
    if (device != running->device ||
        (uintptr_t)device_bytes(first + length - 1, 1, &device) != real + length - 1)
        misuse("a kernel's work lies outside the memory of its GPU");
    uintptr_t start = real / grain * grain, end = (real + length + grain - 1) / grain * grain;
    ASAN_UNPOISON_MEMORY_REGION((void *)start, end - start);
    return (void *)(real - (uintptr_t)low);
}

/* From the first to the last byte of those elements. */
static void find_extent(const struct gpu_layout *layout, uint32_t count, uint32_t item_bytes,
                        int64_t *low, int64_t *high) {
    *low = count ? INT64_MAX : 0;
    *high = count ? INT64_MIN : 0;
    uint32_t last = layout->rank - 1;
    for (uint64_t index = layout->start, end = index + count; index < end;) {
        int64_t offset = 0;
        uint64_t rest = index, run = layout->shape[last] - index % layout->shape[last];
        for (uint32_t axis = layout->rank; axis--; rest /= layout->shape[axis])
            offset += (int64_t)(rest % layout->shape[axis]) * layout->strides[axis];
        if (rest)
            misuse("a move goes past the end of its layout");
        run = run < end - index ? run : end - index;
        int64_t span = (int64_t)(run - 1) * layout->strides[last];
        int64_t first = offset + (span < 0 ? span : 0), after = first + llabs(span) + item_bytes;
        *low = first < *low ? first : *low;
        *high = after > *high ? after : *high;
        index += run;
    }
}

static void admit_move(const struct running *running, struct gpu_move *move) {
    const struct gpu_conversion *conversion = &move->conversion;
    int64_t low, high;
    find_extent(&move->to_layout, move->count, GPU_CONVERTED_BYTES(conversion), &low, &high);
    move->to = admit(running, move->to, low, high, 1);
    find_extent(&move->from_layout, move->count, conversion->item_bytes, &low, &high);
    if (move->chunk == GPU_NO_CHUNK)
        move->from = (uintptr_t)admit(running, (void *)(uintptr_t)move->from, low, high, 1);
    else if ((uint32_t)move->chunk >= running->work.chunk_count || (int64_t)move->from + low < 0 ||
             (int64_t)move->from + high > running->work.chunks[move->chunk].decoded_bytes)
        misuse("a move reads outside its chunk");
}

static void admit_chunk(const struct running *running, struct gpu_chunk *chunk) {
    if (chunk->codec != GPU_RAW && (uintptr_t)chunk->decoded % GPU_GRAIN)
        misuse("a chunk would be decoded to a misaligned place");
    chunk->stored = admit(running, chunk->stored, 0, chunk->stored_bytes, GPU_GRAIN);
    chunk->decoded = admit(running, chunk->decoded, 0, chunk->decoded_bytes, GPU_GRAIN);
}

/* Turns a list's own address, and returns a copy of it as it was. */
static void *admit_list(const struct running *running, void *pointer, size_t nbytes) {
    void *list, *copy = malloc(nbytes + 1);
    if (!copy)
        misuse("out of host memory");
    memcpy(&list, pointer, sizeof list);
    if ((list = admit(running, list, 0, (int64_t)nbytes, 1)))
        memcpy(copy, list, nbytes);
    memcpy(pointer, &list, sizeof list);
    return copy;
}

static void run_kernel(void *argument) {
    static uint32_t seed;
    struct running *running = argument;
    struct gpu_work *work = &running->work;
    pthread_mutex_lock(&double_mutex);
    poison_device_memory(true);
    struct gpu_sum *sums = admit_list(running, &work->sums, work->sum_count * sizeof *sums);
    struct gpu_chunk *chunks =
        admit_list(running, &work->chunks, work->chunk_count * sizeof *chunks);
    struct gpu_move *moves = admit_list(running, &work->moves, work->move_count * sizeof *moves);
    work->progress = admit(running, work->progress, 0, sizeof *work->progress, 1);
    work->heap = admit(running, work->heap, 0, (int64_t)work->heap_bytes, GPU_GRAIN);
    for (uint32_t index = 0; index < work->sum_count; index++) {
        struct gpu_sum *sum = &work->sums[index];
        sum->data = admit(running, sum->data, 0, sum->length, 1);
        sum->stated = admit(running, sum->stated, 0, sum->stated ? 4 : 0, 1);
    }
    for (uint32_t index = 0; index < work->chunk_count; index++)
        admit_chunk(running, &work->chunks[index]);
    for (uint32_t index = 0; index < work->move_count; index++)
        admit_move(running, (struct gpu_move *)&work->moves[index]);

    host_launch(&running->launch, work, seed++);

    poison_device_memory(false);
    for (uint32_t index = 0; index < work->sum_count; index++) {
        work->sums[index].data = sums[index].data;
        work->sums[index].stated = sums[index].stated;
    }
    for (uint32_t index = 0; index < work->chunk_count; index++) {
        work->chunks[index].stored = chunks[index].stored;
        work->chunks[index].decoded = chunks[index].decoded;
    }
    if (work->move_count)
        memcpy((void *)work->moves, moves, work->move_count * sizeof *moves);
    pthread_mutex_unlock(&double_mutex);
    free(sums);
    free(chunks);
    free(moves);
    free(running);
}

cuda_result cuLaunchKernel(cuda_function function, unsigned blocks, unsigned blocks_y,
                           unsigned blocks_z, unsigned threads, unsigned threads_y,
                           unsigned threads_z, unsigned shared_bytes, cuda_stream stream,
                           void **arguments, void **extra) {
    if (!function || blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes || extra ||
        threads > function->most_threads || (uintptr_t)stream <= CUDA_STREAM_PER_THREAD_HANDLE)
        misuse("a launch of no kernel, of a wrong shape, or on a default stream");
    check_module(function->module);
    struct running *running = malloc(sizeof *running);
    if (!running)
        misuse("out of host memory");
    *running = (struct running){{function->name, blocks, threads},
                                *(struct gpu_work *)arguments[0],
                                current_context()->device};
    cuda_result result = cuLaunchHostFunc(stream, run_kernel, running);
    if (result)
        free(running);
    cuda_double_controls.launches += !result;
    return result;
}

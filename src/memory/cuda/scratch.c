#include "memory/cuda/scratch.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "memory/cuda/copy_stream.h"
#include "memory/cuda/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Turing, for which the kernels are compiled. */
enum { LEAST_CAPABILITY = 75 };

/* A pageable copy of this size passes the bulk copies of other streams. One of 200 KB waits behind
 * them all (seen on an H200). */
enum { MOST_LIST_COPY_BYTES = 60000 };

struct gpu_scratch {
    void *context;
    int device;
    uint32_t processors;
    struct copy_stream *module_owner;
    const struct module *module;
    cuda_stream stream;
    cuda_event event;
    cuda_address data;
    size_t nbytes;
    bool is_mapped;
    unsigned char *lists; /* in host memory, as they lie in the heap */
    size_t list_capacity;
};

bool gpu_has_kernels(void) {
    return kernels_ptx[0];
}

static duct_status check_software(duct_error *error) {
    if (!gpu_has_kernels())
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "this build has no GPU kernels: install clang, and build again");
#define NEED(name, symbol, arguments) !cuda.name ? #symbol:
    const char *missing = CUDA_KERNEL_FUNCTIONS(NEED) NULL;
    if (missing)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "the CUDA driver is too old for the GPU kernels: it lacks %s", missing);
    return DUCT_OK;
}

static duct_status survey_gpu(struct gpu_scratch *scratch, int gpu, duct_error *error) {
    int major = 0, minor = 0, can_map = 0, processors = 0;
    const unsigned questions[] = {CUDA_DEVICE_CAPABILITY_MAJOR, CUDA_DEVICE_CAPABILITY_MINOR,
                                  CUDA_DEVICE_HAS_MAPPING, CUDA_DEVICE_PROCESSORS};
    int *answers[] = {&major, &minor, &can_map, &processors};
    cuda_result result = cuda.device_get(&scratch->device, gpu);
    for (size_t index = 0; !result && index < COUNT_OF(questions); index++)
        result = cuda.device_attribute(answers[index], questions[index], scratch->device);
    if (result)
        return cuda_check(result, "ask what the GPU can do", error);
    if (major * 10 + minor < LEAST_CAPABILITY)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "GPU %d has compute capability %d.%d, and the kernels need %d.%d", gpu, major,
                    minor, LEAST_CAPABILITY / 10, LEAST_CAPABILITY % 10);
    if (!can_map)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "GPU %d has no virtual memory management, which the kernels need", gpu);
    scratch->processors = (uint32_t)processors;
    return DUCT_OK;
}

/* Of the highest priority, so that the program's own kernels do not stall the link. */
static cuda_result open_stream(struct gpu_scratch *scratch) {
    int lowest = 0, highest = 0;
    cuda_stream stream = NULL;
    cuda_event event = NULL;
    cuda_result result = cuda.priority_range(&lowest, &highest);
    if (result || (result = cuda.stream_create_at(&stream, CUDA_STREAM_NON_BLOCKING, highest)))
        return result;
    scratch->stream = stream;
    result = cuda.event_create(&event, CUDA_EVENT_DISABLE_TIMING | CUDA_EVENT_BLOCKING_SYNC);
    scratch->event = result ? NULL : event;
    return result;
}

/* The mapping keeps the memory alive. */
static cuda_result map_new_memory(struct gpu_scratch *scratch) {
    struct cuda_allocation_properties properties = {.allocation_type = CUDA_ALLOCATION_PINNED,
                                                    .location_type = CUDA_LOCATION_DEVICE,
                                                    .device = scratch->device};
    cuda_allocation allocation = 0;
    cuda_result result = cuda.allocation_create(&allocation, scratch->nbytes, &properties, 0);
    if (result)
        return result;
    result = cuda.map(scratch->data, scratch->nbytes, 0, allocation, 0);
    cuda.allocation_release(allocation);
    scratch->is_mapped = !result;
    struct cuda_access access = {CUDA_LOCATION_DEVICE, scratch->device, CUDA_ACCESS_READ_WRITE};
    return result ? result : cuda.set_access(scratch->data, scratch->nbytes, &access, 1);
}

/* Not by cuMemAlloc, since cuMemFree waits for the whole GPU. Nor from a pool, since a process's
 * first takes 10 to 40 ms. */
static duct_status allocate(struct gpu_scratch *scratch, size_t nbytes, duct_error *error) {
    cuda_address data = 0;
    cuda_result result = cuda.address_reserve(&data, nbytes, 0, 0, 0);
    if (!result) {
        scratch->data = data;
        scratch->nbytes = nbytes;
        result = map_new_memory(scratch);
    }
    char action[96];
    snprintf(action, sizeof action, "allocate %zu bytes of scratch memory on GPU %d", nbytes,
             scratch->device);
    return cuda_check(result, action, error);
}

static duct_status prepare(struct gpu_scratch *scratch, size_t nbytes, duct_error *error) {
    if (!(scratch->module_owner = copy_stream_join(scratch->context, true)))
        return fail_memory(error);
    duct_status status = cuda_enter(scratch->context, error);
    if (status)
        return status;
    status = copy_stream_module(scratch->module_owner, &scratch->module, error);
    if (!status)
        status = cuda_check(open_stream(scratch), "create a CUDA stream", error);
    if (!status)
        status = allocate(scratch, round_up(nbytes, GPU_SCRATCH_GRAIN), error);
    cuda_leave();
    return status;
}

duct_status gpu_scratch_create(struct channel *channel, size_t nbytes, struct gpu_scratch **result,
                               duct_error *error) {
    duct_status status = check_software(error);
    if (status)
        return status;
    struct gpu_scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch)
        return fail_memory(error);
    scratch->context = channel->place.context;
    status = survey_gpu(scratch, channel->place.device, error);
    if (!status)
        status = prepare(scratch, nbytes, error);
    if (status)
        gpu_scratch_destroy(scratch);
    else
        *result = scratch;
    return status;
}

void gpu_scratch_destroy(struct gpu_scratch *scratch) {
    if (!scratch)
        return;
    bool has_entered = scratch->stream && !cuda_enter(scratch->context, NULL);
    if (scratch->is_mapped)
        cuda.unmap(scratch->data, scratch->nbytes);
    if (scratch->data)
        cuda.address_free(scratch->data, scratch->nbytes);
    if (scratch->event)
        cuda.event_destroy(scratch->event);
    if (scratch->stream)
        cuda.stream_destroy(scratch->stream);
    if (has_entered)
        cuda_leave();
    if (scratch->module_owner)
        copy_stream_leave(scratch->module_owner);
    free(scratch->lists);
    free(scratch);
}

unsigned char *gpu_scratch_data(const struct gpu_scratch *scratch) {
    return (unsigned char *)(uintptr_t)scratch->data;
}

static size_t list_bytes(const struct gpu_work *work) {
    return gpu_work_list_bytes(work->sum_count, work->chunk_count, work->move_count);
}

/* The same work with its lists at `lists`, and without the part of the heap that they take. Those
 * that get results come first. */
static struct gpu_work with_lists_at(const struct gpu_work *work, void *lists) {
    struct gpu_work placed = *work;
    placed.progress = lists;
    placed.sums = (struct gpu_sum *)(placed.progress + 1);
    placed.chunks = (struct gpu_chunk *)(placed.sums + work->sum_count);
    placed.moves = (struct gpu_move *)(placed.chunks + work->chunk_count);
    placed.heap += list_bytes(work);
    placed.heap_bytes -= list_bytes(work);
    return placed;
}

static void copy_results(const struct gpu_work *to, const struct gpu_work *from) {
    if (to->progress && from->progress)
        *to->progress = *from->progress;
    if (from->sum_count)
        memcpy(to->sums, from->sums, from->sum_count * sizeof *from->sums);
    if (from->chunk_count)
        memcpy(to->chunks, from->chunks, from->chunk_count * sizeof *from->chunks);
}

static cuda_result launch_kernels(const struct gpu_scratch *scratch, const struct gpu_work *on_host,
                                  struct gpu_work on_gpu) {
    struct gpu_launch launches[MOST_LAUNCHES];
    size_t count = gpu_sum_launches(on_host, scratch->processors, launches);
    count += gpu_decode_launches(on_host, scratch->processors, launches + count);
    count += gpu_move_launches(on_host, scratch->processors, launches + count);
    cuda_result result = 0;
    for (const struct gpu_launch *each = launches; !result && each < launches + count; each++)
        result = cuda.launch(module_kernel(scratch->module, each->kernel), each->blocks, 1, 1,
                             each->threads, 1, 1, 0, scratch->stream, (void *[]){&on_gpu}, NULL);
    return result;
}

/* The results are fetched only after the wait, because a copy to pageable memory spins. */
static cuda_result run_in_context(const struct gpu_scratch *scratch, const struct gpu_work *on_host,
                                  unsigned char *heap, const struct gpu_work *on_gpu) {
    uintptr_t lists = (uintptr_t)scratch->lists;
    bool has_results = on_host->sum_count || on_host->chunk_count;
    size_t nbytes = list_bytes(on_host);
    cuda_result result = 0;
    for (size_t done = 0; !result && done < nbytes; done += MOST_LIST_COPY_BYTES)
        result = cuda.copy_async((uintptr_t)heap + done, lists + done,
                                 smaller(nbytes - done, MOST_LIST_COPY_BYTES), scratch->stream);
    if (!result)
        result = launch_kernels(scratch, on_host, *on_gpu);
    if (!result)
        result = cuda.event_record(scratch->event, scratch->stream);
    if (!result)
        result = cuda.event_synchronize(scratch->event);
    if (!result && !has_results)
        return 0;
    if (!result)
        result = cuda.copy_async(lists, (uintptr_t)heap, (uintptr_t)on_host->moves - lists,
                                 scratch->stream);
    cuda_result waited = cuda.stream_synchronize(scratch->stream);
    return result ? result : waited;
}

duct_status gpu_scratch_run(struct gpu_scratch *scratch, const struct gpu_work *work,
                            duct_error *error) {
    size_t nbytes = list_bytes(work);
    if (nbytes > work->heap_bytes)
        return FAIL(error, DUCT_ERROR_MEMORY, "the GPU's scratch memory cannot hold its work");
    if (nbytes > scratch->list_capacity) {
        free(scratch->lists);
        scratch->lists = calloc(2, nbytes);
        scratch->list_capacity = scratch->lists ? 2 * nbytes : 0;
    }
    if (!scratch->lists)
        return fail_memory(error);
    struct gpu_work on_host = with_lists_at(work, scratch->lists);
    struct gpu_work on_gpu = with_lists_at(work, work->heap);
    copy_results(&on_host, work);
    *on_host.progress = (struct gpu_progress){0};
    if (work->move_count)
        memcpy((void *)on_host.moves, work->moves, work->move_count * sizeof *work->moves);
    duct_status status = cuda_enter(scratch->context, error);
    if (status)
        return status;
    cuda_result result = run_in_context(scratch, &on_host, work->heap, &on_gpu);
    cuda_leave();
    if (!result)
        copy_results(work, &on_host);
    return cuda_check(result, "run the GPU kernels", error);
}

duct_status gpu_free_bytes(struct channel *channel, size_t *nbytes, duct_error *error) {
    duct_status status = cuda_enter(channel->place.context, error);
    if (status)
        return status;
    cuda_result result = cuda.free_memory(nbytes, &(size_t){0});
    cuda_leave();
    return cuda_check(result, "ask for the GPU's free memory", error);
}

#include "memory/cuda/place.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"

#include <limits.h>
#include <stdatomic.h>

enum { MOST_GPUS = 256, HOPPER = 9 };

static struct {
    atomic_bool primary_retained, surveyed;
    atomic_int numa_node;
} gpus[MOST_GPUS];

cuda_result cuda_describe(const void *data, struct cuda_pointer *pointer) {
    *pointer = (struct cuda_pointer){0};
    unsigned questions[] = {CUDA_POINTER_CONTEXT, CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_DEVICE,
                            CUDA_POINTER_BUFFER_ID};
    void *answers[] = {&pointer->context, &pointer->memory_type, &pointer->device,
                       &pointer->allocation};
    return cuda.pointer_attributes(COUNT_OF(questions), questions, answers, (uintptr_t)data);
}

void cuda_unpin(void *data) {
    struct cuda_pointer pointer;
    if (cuda_describe(data, &pointer) || pointer.memory_type != CUDA_MEMORY_HOST ||
        cuda_enter(pointer.context, NULL))
        return;
    cuda.host_unregister(data);
    cuda_leave();
}

static duct_status find_device(int gpu, int *device, duct_error *error) {
    int count = 0;
    duct_status status = cuda_driver_open(error);
    if (!status)
        status = cuda_check(cuda.init(0), "start the CUDA driver", error);
    if (!status)
        status = cuda_check(cuda.device_count(&count), "count the GPUs", error);
    if (!status && (gpu < 0 || gpu >= count || gpu >= MOST_GPUS))
        status =
            FAIL(error, DUCT_ERROR_DEVICE, "there is no GPU %d: this process sees %d", gpu, count);
    return status ? status : cuda_check(cuda.device_get(device, gpu), "find the GPU", error);
}

/* One reference is kept for good, since making a context takes hundreds of milliseconds. It is
 * taken anew each time, because that is what revives a context after cudaDeviceReset. */
duct_status cuda_primary_place(int gpu, struct place *place, duct_error *error) {
    int device = 0;
    cuda_context context = NULL;
    if (gpu == DUCT_GPU_CURRENT && (cuda_driver_open(NULL) || cuda.context_device(&gpu)))
        gpu = 0;
    duct_status status = find_device(gpu, &device, error);
    if (!status)
        status = cuda_check(cuda.primary_retain(&context, device), "open the GPU", error);
    if (status)
        return status;
    if (atomic_exchange(&gpus[gpu].primary_retained, true))
        cuda.primary_release(device);
    *place = (struct place){&cuda_memory, context, gpu};
    return DUCT_OK;
}

bool cuda_enter_any(void *context, int gpu) {
    struct place place = {.context = context};
    return (context || !cuda_primary_place(gpu, &place, NULL)) && !cuda_enter(place.context, NULL);
}

duct_status cuda_stream_context(void *stream, void *otherwise, void **context, duct_error *error) {
    cuda_context own = otherwise;
    cuda_result result =
        (uintptr_t)stream > CUDA_STREAM_PER_THREAD_HANDLE ? cuda.stream_context(stream, &own) : 0;
    *context = own;
    return cuda_check(result, "use the stream", error);
}

static bool context_is_on(void *context, int gpu) {
    int device = -1, wanted = -2;
    if (!context || cuda_enter(context, NULL))
        return false;
    cuda.context_device(&device);
    cuda_leave();
    cuda.device_get(&wanted, gpu);
    return device == wanted;
}

/* Memory from cudaMallocAsync or cuMemMap belongs to a GPU, not to a context. */
static duct_status choose_context(int gpu, void *stream, struct place *place, duct_error *error) {
    cuda_context current = NULL;
    void *context;
    cuda.context_current(&current);
    duct_status status = cuda_stream_context(stream, current, &context, error);
    if (status)
        return status;
    if (!context_is_on(context, gpu))
        return cuda_primary_place(gpu, place, error);
    *place = (struct place){&cuda_memory, context, gpu};
    return DUCT_OK;
}

/* Pinned memory serves every GPU, so the default stream meant is the current context's. */
static struct place pinned_place(struct place pinner) {
    cuda_context current = NULL;
    int device = 0;
    if (!cuda.context_current(&current) && current && !cuda.context_device(&device))
        return (struct place){&cuda_memory, current, device};
    return pinner.context ? pinner : (struct place){.memory = &host_memory};
}

duct_status cuda_locate(const void *data, void *stream, struct location *location,
                        duct_error *error) {
    duct_status status = cuda_driver_open(error);
    if (status)
        return status;
    struct cuda_pointer pointer;
    cuda_result result = cuda_describe(data, &pointer);
    /* A driver that was never started, or was inherited through fork, owns no memory. */
    if (result == CUDA_NOT_INITIALIZED || result == CUDA_DEINITIALIZED ||
        result == CUDA_NO_DEVICE || result == CUDA_STUB_LIBRARY)
        return DUCT_OK;
    if (result ||
        (pointer.memory_type != CUDA_MEMORY_DEVICE && pointer.memory_type != CUDA_MEMORY_HOST))
        return cuda_check(result, "identify the memory", error);
    struct place place = {&cuda_memory, pointer.context, pointer.device};
    if (pointer.memory_type == CUDA_MEMORY_HOST) {
        location->streams = pinned_place(place);
        return DUCT_OK;
    }
    if (!pointer.context)
        status = choose_context(pointer.device, stream, &place, error);
    *location = (struct location){place, place};
    return status;
}

duct_status cuda_gpu_name(int gpu, char *name, size_t capacity, duct_error *error) {
    int device = 0;
    duct_status status = find_device(gpu, &device, error);
    if (status)
        return status;
    status = cuda_check(cuda.device_name(name, (int)smaller(capacity, INT_MAX), device),
                        "name the GPU", error);
    name[capacity - 1] = '\0';
    return status;
}

void cuda_survey(struct channel *channel) {
    int gpu = channel->place.device, device, integrated = 0, generation = 0;
    if (gpu < 0 || gpu >= MOST_GPUS || cuda.device_get(&device, gpu))
        return;
    cuda.device_attribute(&integrated, CUDA_DEVICE_INTEGRATED, device);
    channel->shares_host_memory = integrated;
    cuda.device_attribute(&generation, CUDA_DEVICE_CAPABILITY_MAJOR, device);
    channel->has_pcie_5 = generation >= HOPPER;
    char bus_id[32];
    if (!gpus[gpu].surveyed) {
        bool on_bus = cuda.device_bus_id(bus_id, sizeof bus_id, device) == 0;
        gpus[gpu].numa_node = on_bus ? machine_pci_node("", bus_id) : -1;
        gpus[gpu].surveyed = true;
    }
    channel->numa_node = gpus[gpu].numa_node;
}

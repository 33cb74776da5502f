#include "cuda_double.h"

#include "base/arithmetic.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256, GRAIN = 16 };

enum { MAPPING_GRAIN = 2 << 20 };

/* Of cuMemCreate. Only its size counts until it is mapped. */
struct allocation {
    size_t length;
};

static struct region {
    struct region *next;
    uintptr_t start;
    size_t length;
    unsigned char *shadow; /* NULL for pinned host memory */
    cuda_context context;  /* NULL for stream-ordered memory, as in the real driver */
    int device;
    unsigned long long serial;
    bool is_mapping; /* by cuMemMap, so its addresses outlast it */
    bool is_pending; /* mapped, but not yet given access */
    void *block;     /* to free with it: the shadow, which a pair shares */
} *regions;

static struct region *region_of(uintptr_t address, size_t length) {
    for (struct region *region = regions; region; region = region->next)
        if (address >= region->start && address + length <= region->start + region->length)
            return region;
    return NULL;
}

unsigned char *device_bytes(cuda_address address, size_t length, int *device) {
    struct region *region = region_of(address, length);
    if (!region || !region->shadow || region->is_pending)
        return NULL;
    *device = region->device;
    return region->shadow + (address - region->start);
}

bool is_pinned(const void *data, size_t length) {
    struct region *region = region_of((uintptr_t)data, length);
    return region && !region->shadow;
}

/* Kernels may read up to the next multiple of the grain. */
static size_t shadow_bytes(size_t length) {
    return (length + GRAIN - 1) / GRAIN * GRAIN;
}

void poison_device_memory(bool is_poisoned) {
    for (struct region *region = regions; region; region = region->next) {
        if (region->shadow)
            ASAN_POISON_MEMORY_REGION(region->shadow, shadow_bytes(region->length));
        if (region->shadow && !is_poisoned)
            ASAN_UNPOISON_MEMORY_REGION(region->shadow, region->length);
    }
}

static struct region *add_region(void *start, size_t length, void *shadow, cuda_context context) {
    struct region *region = malloc(sizeof *region);
    if (!region)
        misuse("out of host memory");
    pthread_mutex_lock(&double_mutex);
    static unsigned long long serials;
    *region = (struct region){.next = regions,
                              .start = (uintptr_t)start,
                              .length = length,
                              .shadow = shadow,
                              .block = shadow,
                              .context = context,
                              .device = current_context()->device,
                              .serial = ++serials};
    regions = region;
    pthread_mutex_unlock(&double_mutex);
    *(shadow ? &cuda_double_controls.device_bytes : &cuda_double_controls.pinned_bytes) +=
        (long)length;
    return region;
}

/* Removes the region at `start`, or every one of `context`. */
static cuda_result remove_regions(uintptr_t start, cuda_context context) {
    cuda_result result = INVALID_VALUE;
    pthread_mutex_lock(&double_mutex);
    for (struct region **link = &regions, *region; (region = *link);) {
        if (context ? region->context != context : region->start != start) {
            link = &region->next;
            continue;
        }
        *link = region->next;
        if (region->shadow && !region->is_mapping)
            munmap((void *)region->start, region->length);
        *(region->shadow ? &cuda_double_controls.device_bytes
                         : &cuda_double_controls.pinned_bytes) -= (long)region->length;
        free(region->block);
        free(region);
        result = 0;
    }
    pthread_mutex_unlock(&double_mutex);
    return result;
}

void forget_memory_of(cuda_context context) {
    remove_regions(0, context);
}

static bool has_room_for(size_t length) {
    long limit = cuda_double_controls.device_limit;
    return length <= DEVICE_BYTES &&
           (!limit || cuda_double_controls.device_bytes + (long)length <= limit);
}

static cuda_result allocate(cuda_address *address, size_t length, cuda_context context) {
    cuda_result result = begin_in_context();
    if (result || !length || !has_room_for(length))
        return result ? result : length ? CUDA_OUT_OF_MEMORY : INVALID_VALUE;
    void *forbidden = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *shadow = NULL;
    if (forbidden == MAP_FAILED || posix_memalign(&shadow, ALIGNMENT, shadow_bytes(length)))
        misuse("out of host memory");
    add_region(forbidden, length, memset(shadow, 0xdd, length), context);
    *address = (uintptr_t)forbidden;
    return 0;
}

cuda_result cuMemAlloc_v2(cuda_address *address, size_t length) {
    return allocate(address, length, current_context());
}

cuda_result cuMemAllocAsync(cuda_address *address, size_t length, cuda_stream stream) {
    (void)stream;
    return allocate(address, length, NULL);
}

cuda_result cuMemFree_v2(cuda_address address) {
    return remove_regions(address, NULL);
}

cuda_result cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    long limit = cuda_double_controls.device_limit;
    long left = (limit ? limit : (long)DEVICE_BYTES) - cuda_double_controls.device_bytes;
    *free_bytes = left > 0 ? (size_t)left : 0;
    *total = DEVICE_BYTES;
    return begin_in_context();
}

static cuda_result begin_mapping_call(size_t length) {
    cuda_result result = begin_in_context();
    return result                                ? result
           : cuda_double_controls.refuse_mapping ? NOT_SUPPORTED
           : !length || length % MAPPING_GRAIN   ? INVALID_VALUE
                                                 : 0;
}

cuda_result cuMemAddressReserve(cuda_address *address, size_t length, size_t alignment,
                                cuda_address wanted, unsigned long long flags) {
    cuda_result result = begin_mapping_call(length);
    if (result || alignment || wanted || flags)
        return result ? result : INVALID_VALUE;
    void *forbidden = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (forbidden == MAP_FAILED)
        return CUDA_OUT_OF_MEMORY;
    *address = (uintptr_t)forbidden;
    cuda_double_controls.reservations++;
    return 0;
}

static struct region *mapping_at(cuda_address address, size_t length) {
    pthread_mutex_lock(&double_mutex);
    struct region *region = region_of(address, length);
    pthread_mutex_unlock(&double_mutex);
    if (region && (!region->is_mapping || region->length != length))
        misuse("the range is not one whole mapping");
    return region;
}

cuda_result cuMemAddressFree(cuda_address address, size_t length) {
    if (mapping_at(address, length))
        misuse("addresses were freed while they were mapped");
    cuda_double_controls.reservations--;
    return munmap((void *)(uintptr_t)address, length) ? INVALID_VALUE : 0;
}

cuda_result cuMemCreate(cuda_allocation *handle, size_t length,
                        const struct cuda_allocation_properties *properties,
                        unsigned long long flags) {
    cuda_result result = begin_mapping_call(length);
    if (result || !has_room_for(length))
        return result ? result : CUDA_OUT_OF_MEMORY;
    struct cuda_allocation_properties usual = {.allocation_type = CUDA_ALLOCATION_PINNED,
                                               .location_type = CUDA_LOCATION_DEVICE,
                                               .device = current_context()->device};
    if (flags || memcmp(properties, &usual, sizeof usual) != 0)
        misuse("memory of another kind, or on another GPU");
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        misuse("out of host memory");
    allocation->length = length;
    *handle = (uintptr_t)allocation;
    return 0;
}

cuda_result cuMemRelease(cuda_allocation handle) {
    free((void *)(uintptr_t)handle);
    return 0;
}

static void fill_with_noise(unsigned char *bytes, size_t length) {
    enum { PERIOD = 4099 };
    for (size_t index = 0; index < PERIOD; index++)
        bytes[index] = (unsigned char)((index + length) * index * 2654435761U >> 13);
    for (size_t done = PERIOD; done < length; done *= 2)
        memcpy(bytes + done, bytes, smaller(done, length - done));
}

cuda_result cuMemMap(cuda_address address, size_t length, size_t offset, cuda_allocation handle,
                     unsigned long long flags) {
    cuda_result result = begin_mapping_call(length);
    if (result || offset || flags || length != ((struct allocation *)(uintptr_t)handle)->length ||
        mapping_at(address, length))
        return result ? result : INVALID_VALUE;
    void *shadow = NULL;
    if (posix_memalign(&shadow, ALIGNMENT, length))
        misuse("out of host memory");
    fill_with_noise(shadow, length);
    struct region *region = add_region((void *)(uintptr_t)address, length, shadow, NULL);
    pthread_mutex_lock(&double_mutex);
    region->is_mapping = region->is_pending = true;
    pthread_mutex_unlock(&double_mutex);
    return 0;
}

cuda_result cuMemSetAccess(cuda_address address, size_t length, const struct cuda_access *access,
                           size_t count) {
    cuda_result result = begin_mapping_call(length);
    struct region *region = mapping_at(address, length);
    if (result || !region || count != 1 || access->location_type != CUDA_LOCATION_DEVICE)
        return result ? result : INVALID_VALUE;
    pthread_mutex_lock(&double_mutex);
    region->is_pending =
        access->device != region->device || access->flags != CUDA_ACCESS_READ_WRITE;
    pthread_mutex_unlock(&double_mutex);
    return 0;
}

cuda_result cuMemUnmap(cuda_address address, size_t length) {
    return mapping_at(address, length) ? remove_regions(address, NULL) : INVALID_VALUE;
}

cuda_result cuMemHostRegister_v2(void *data, size_t length, unsigned flags) {
    cuda_result result = begin_in_context();
    if (result || cuda_double_controls.refuse_pinning)
        return result ? result : CUDA_OUT_OF_MEMORY;
    pthread_mutex_lock(&double_mutex);
    bool taken = region_of((uintptr_t)data, 1) || region_of((uintptr_t)data + length - 1, 1);
    pthread_mutex_unlock(&double_mutex);
    if (taken || !flags)
        return taken ? ALREADY_REGISTERED : INVALID_VALUE;
    add_region(data, length, NULL, current_context());
    return 0;
}

cuda_result cuMemHostUnregister(void *data) {
    return current_context() ? remove_regions((uintptr_t)data, NULL) : INVALID_CONTEXT;
}

cuda_result cuMemHostAlloc(void **data, size_t length, unsigned flags) {
    if (posix_memalign(data, 4096, length))
        return CUDA_OUT_OF_MEMORY;
    cuda_result result = cuMemHostRegister_v2(*data, length, flags);
    if (result)
        free(*data);
    return result;
}

cuda_result cuMemFreeHost(void *data) {
    cuda_result result = cuMemHostUnregister(data);
    free(data);
    return result;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the driver's signature */
cuda_result cuPointerGetAttributes(unsigned count, unsigned *questions, void **answers,
                                   cuda_address address) {
    cuda_result result = begin_call();
    if (result)
        return result;
    pthread_mutex_lock(&double_mutex);
    const struct region *region = region_of(address, 1);
    unsigned type = !region ? 0 : region->shadow ? CUDA_MEMORY_DEVICE : CUDA_MEMORY_HOST;
    for (unsigned index = 0; index < count; index++) {
        if (questions[index] == CUDA_POINTER_CONTEXT)
            *(cuda_context *)answers[index] = region ? region->context : NULL;
        else if (questions[index] == CUDA_POINTER_MEMORY_TYPE)
            *(unsigned *)answers[index] = type;
        else if (questions[index] == CUDA_POINTER_DEVICE)
            *(int *)answers[index] = region ? region->device : -2;
        else if (questions[index] == CUDA_POINTER_BUFFER_ID)
            *(unsigned long long *)answers[index] = region ? region->serial : 0;
        else
            result = INVALID_VALUE;
    }
    pthread_mutex_unlock(&double_mutex);
    return result;
}

cuda_result cuMemGetAddressRange_v2(cuda_address *start, size_t *length, cuda_address address) {
    pthread_mutex_lock(&double_mutex);
    const struct region *region = region_of(address, 1);
    if (region && start)
        *start = region->start;
    if (region && length)
        *length = region->length;
    pthread_mutex_unlock(&double_mutex);
    return region ? 0 : INVALID_VALUE;
}

/* Two allocations back to back, with no context, as in one of PyTorch's expandable segments. */
cuda_result cuda_double_allocate_pair(cuda_address *address, size_t length_each) {
    unsigned char *forbidden =
        mmap(NULL, 2 * length_each, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char *shadow = calloc(2, length_each);
    add_region(forbidden, length_each, shadow, NULL)->block = NULL;
    add_region(forbidden + length_each, length_each, shadow + length_each, NULL)->block = shadow;
    *address = (uintptr_t)forbidden;
    return 0;
}

/* Waits for no stream, so it shows whether a copy that was said to be done really is. */
cuda_result cuMemcpy(cuda_address to, cuda_address from, size_t length) {
    cuda_result result = begin_in_context();
    if (result)
        return result;
    int device;
    pthread_mutex_lock(&double_mutex);
    void *target = device_bytes(to, length, &device), *source = device_bytes(from, length, &device);
    memcpy(target ? target : (void *)(uintptr_t)to, source ? source : (void *)(uintptr_t)from,
           length);
    pthread_mutex_unlock(&double_mutex);
    return 0;
}

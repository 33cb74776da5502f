#include "base/arithmetic.h"
#include "base/error.h"
#include "memory/memory.h"

#include <inttypes.h>
#include <stdlib.h>

struct duct_buffer {
    struct place place;
    bool pinned;
    uint64_t nbytes;
    void *data;
};

duct_status duct_gpu_name(int gpu, char *name, size_t capacity, duct_error *error) {
    if (!name || !capacity)
        return FAIL(error, DUCT_ERROR_ARGUMENT, "there is no room for the GPU's name");
    return memory_gpu_name(gpu, name, capacity, error);
}

duct_status duct_buffer_create(duct_memory memory, int gpu, uint64_t nbytes, duct_buffer **result,
                               duct_error *error) {
    duct_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    *buffer = (duct_buffer){.pinned = memory == DUCT_MEMORY_PINNED, .nbytes = nbytes};
    duct_status status = memory_place_for(memory, gpu, &buffer->place, error);
    if (!status)
        status = buffer->place.memory->allocate(&buffer->place, buffer->pinned, larger(nbytes, 1),
                                                &buffer->data, error);
    if (status)
        free(buffer);
    else
        *result = buffer;
    return status;
}

void *duct_buffer_data(const duct_buffer *buffer) {
    return buffer->data;
}

static duct_status check_range(const duct_buffer *buffer, uint64_t offset, uint64_t nbytes,
                               duct_error *error) {
    if (offset <= buffer->nbytes && nbytes <= buffer->nbytes - offset)
        return DUCT_OK;
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "%" PRIu64 " bytes at offset %" PRIu64 " do not fit a buffer of %" PRIu64, nbytes,
                offset, buffer->nbytes);
}

duct_status duct_buffer_read(const duct_buffer *buffer, uint64_t offset, void *host,
                             uint64_t nbytes, duct_error *error) {
    duct_status status = check_range(buffer, offset, nbytes, error);
    if (status || !nbytes)
        return status;
    struct copy copy = {host, (char *)buffer->data + offset, nbytes};
    return buffer->place.memory->copy(&buffer->place, &copy, error);
}

duct_status duct_buffer_write(duct_buffer *buffer, uint64_t offset, const void *host,
                              uint64_t nbytes, duct_error *error) {
    duct_status status = check_range(buffer, offset, nbytes, error);
    if (status || !nbytes)
        return status;
    struct copy copy = {(char *)buffer->data + offset, host, nbytes};
    return buffer->place.memory->copy(&buffer->place, &copy, error);
}

void duct_buffer_destroy(duct_buffer *buffer) {
    if (buffer)
        buffer->place.memory->free(&buffer->place, buffer->pinned, buffer->data);
    free(buffer);
}

/* What only NVIDIA's libcufile asks of the driver, so that the real library can run its
 * compatibility mode on the double. */
#include "cuda_double.h"
#include "pretended.h"

#include <string.h>

cuda_result cuGetErrorName(cuda_result result, const char **name) {
    return cuGetErrorString(result, name);
}

cuda_result cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
    memset(uuid, device + 1, 16);
    return 0;
}

cuda_result cuDeviceGetUuid(unsigned char uuid[16], int device) {
    return cuDeviceGetUuid_v2(uuid, device);
}

cuda_result cuPointerGetAttribute(void *answer, unsigned question, cuda_address address) {
    enum { IS_MANAGED = 8 };
    if (cuMemGetAddressRange_v2(NULL, NULL, address))
        return INVALID_VALUE;
    if (question == CUDA_POINTER_TAKES_RDMA) {
        *(unsigned *)answer = !cuda_double_controls.refuse_rdma;
        return 0;
    }
    if (question != IS_MANAGED)
        return cuPointerGetAttributes(1, &question, &answer, address);
    *(bool *)answer = false;
    return 0;
}

cuda_result cuPointerSetAttribute(const void *value, unsigned attribute, cuda_address address) {
    (void)value, (void)attribute;
    return cuMemGetAddressRange_v2(NULL, NULL, address);
}

static cuda_result map_for_peers(cuda_address *mapped, cuda_address address) {
    *mapped = address;
    return 0;
}

static cuda_result unmap_for_peers(void) {
    return 0;
}

/* libcufile asks for the driver's private tables, and manages without them. It finds P2PDMA
 * possible if this one maps a page; no transfer can use the mapping here. */
cuda_result cuGetExportTable(const void **table, const void *name) {
    static const struct {
        size_t size;
        void *before[2];
        cuda_result (*map)(cuda_address *, cuda_address);
        cuda_result (*unmap)(void);
        void *after[11];
    } for_peers = {.size = sizeof for_peers, .map = map_for_peers, .unmap = unmap_for_peers};
    if (!machine_has("p2pdma") || memcmp(name, "\xb7\xf6\xf3\x46", 4) != 0)
        return INVALID_VALUE;
    *table = &for_peers;
    return 0;
}

/* The double tells the direction from the addresses. */
#define COPY(symbol)                                                                               \
    cuda_result symbol##_v2(cuda_address to, cuda_address from, size_t length) {                   \
        return cuMemcpy(to, from, length);                                                         \
    }                                                                                              \
    cuda_result symbol##Async_v2(cuda_address to, cuda_address from, size_t length,                \
                                 cuda_stream stream) {                                             \
        return cuMemcpyAsync(to, from, length, stream);                                            \
    }
COPY(cuMemcpyHtoD)
COPY(cuMemcpyDtoD)

cuda_result cuMemcpyDtoH_v2(cuda_address to, cuda_address from, size_t length) {
    return cuMemcpy(to, from, length);
}

/* Looked up, but not called in that mode. */
#define UNCALLED(symbol)                                                                           \
    cuda_result symbol(void) {                                                                     \
        misuse(#symbol " is not modelled");                                                        \
    }
UNCALLED(cuStreamWaitEvent)
UNCALLED(cuIpcGetEventHandle)
UNCALLED(cuIpcOpenEventHandle)
UNCALLED(cuIpcOpenMemHandle_v2)
UNCALLED(cuIpcCloseMemHandle)
UNCALLED(cuIpcGetMemHandle)
UNCALLED(cuDeviceCanAccessPeer)
UNCALLED(cuStreamWaitValue32_v2)
UNCALLED(cuStreamWriteValue32_v2)
UNCALLED(cuMemcpyPeer)
UNCALLED(cuMemcpyPeerAsync)
UNCALLED(cuMemHostGetDevicePointer_v2)
UNCALLED(cuMemsetD8_v2)
UNCALLED(cuCtxEnablePeerAccess)
UNCALLED(cuEventElapsedTime)
UNCALLED(cuMemAllocHost_v2)
UNCALLED(cuMemAllocManaged)
/* Version 1.15 asks for these by their old names. */
UNCALLED(cuStreamWaitValue32)
UNCALLED(cuStreamWriteValue32)

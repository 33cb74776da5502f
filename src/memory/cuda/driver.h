/* The part of the CUDA driver that we call, opened at run time. tests/c/cuda_declarations.c checks
 * it against the toolkit's header. */
#pragma once

#include <tensorduct.h>

typedef unsigned cuda_result;
typedef unsigned long long cuda_address;
typedef struct CUctx_st *cuda_context;
typedef struct CUstream_st *cuda_stream;
typedef struct CUevent_st *cuda_event;
typedef struct CUmod_st *cuda_module;
typedef struct CUfunc_st *cuda_function;
typedef unsigned long long cuda_allocation;

enum {
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
    CUDA_DEINITIALIZED = 4,
    CUDA_STUB_LIBRARY = 34,
    CUDA_NO_DEVICE = 100,
    CUDA_INVALID_PTX = 218,
    CUDA_JIT_DISABLED = 223,
    CUDA_NOT_READY = 600,

    CUDA_POINTER_CONTEXT = 1,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_BUFFER_ID = 7,
    CUDA_POINTER_DEVICE = 9,
    CUDA_POINTER_TAKES_RDMA = 15,
    CUDA_CAPTURE_RELAXED = 2,
    CUDA_MEMORY_HOST = 1,
    CUDA_MEMORY_DEVICE = 2,
    CUDA_DEVICE_PROCESSORS = 16,
    CUDA_DEVICE_INTEGRATED = 18,
    CUDA_DEVICE_CAPABILITY_MAJOR = 75,
    CUDA_DEVICE_CAPABILITY_MINOR = 76,
    CUDA_DEVICE_HAS_MAPPING = 102,
    CUDA_DEVICE_PEER_DMA = 116,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_STREAM_PER_THREAD_HANDLE = 2, /* the highest of the handles that name no one stream */
    CUDA_EVENT_BLOCKING_SYNC = 1,
    CUDA_EVENT_DISABLE_TIMING = 2,
    CUDA_HOST_PORTABLE = 1,
    CUDA_SOURCE_IN_STREAM_ORDER = 1,
    CUDA_ALLOCATION_PINNED = 1,
    CUDA_LOCATION_DEVICE = 1,
    CUDA_ACCESS_READ_WRITE = 3,
    CUDA_JIT_THREADS = 34, /* from CUDA 13.0 */
};

struct cuda_copy_attributes {
    unsigned source_order;
    int source_hint[2], destination_hint[2];
    unsigned flags;
};

struct cuda_rows_end {
    size_t first_byte, first_row;
    unsigned memory_type;
    const void *host;
    cuda_address device;
    void *array;
    size_t pitch;
};

struct cuda_rows {
    struct cuda_rows_end from, to;
    size_t row_bytes, count;
};

struct cuda_access {
    unsigned location_type;
    int device;
    unsigned flags;
};

struct cuda_allocation_properties {
    unsigned allocation_type, handle_types, location_type;
    int device;
    uint64_t unused[2];
};

/* The header's own types for the arguments that are enums or structs there. */
#ifndef CUDA_TYPE
#define CUDA_TYPE(ours, theirs) ours
#endif

#define CUDA_REQUIRED_FUNCTIONS(X)                                                                 \
    X(init, cuInit, (unsigned))                                                                    \
    X(version, cuDriverGetVersion, (int *))                                                        \
    X(error_string, cuGetErrorString, (cuda_result, const char **))                                \
    X(device_count, cuDeviceGetCount, (int *))                                                     \
    X(device_get, cuDeviceGet, (int *, int))                                                       \
    X(device_name, cuDeviceGetName, (char *, int, int))                                            \
    X(device_memory, cuDeviceTotalMem_v2, (size_t *, int))                                         \
    X(device_attribute, cuDeviceGetAttribute, (int *, unsigned, int))                              \
    X(device_bus_id, cuDeviceGetPCIBusId, (char *, int, int))                                      \
    X(primary_retain, cuDevicePrimaryCtxRetain, (cuda_context *, int))                             \
    X(primary_release, cuDevicePrimaryCtxRelease_v2, (int))                                        \
    X(context_push, cuCtxPushCurrent_v2, (cuda_context))                                           \
    X(context_pop, cuCtxPopCurrent_v2, (cuda_context *))                                           \
    X(context_current, cuCtxGetCurrent, (cuda_context *))                                          \
    X(context_device, cuCtxGetDevice, (int *))                                                     \
    X(pointer_attributes, cuPointerGetAttributes, (unsigned, unsigned *, void **, cuda_address))   \
    X(pointer_attribute, cuPointerGetAttribute, (void *, unsigned, cuda_address))                  \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (unsigned *))                      \
    X(stream_create, cuStreamCreate, (cuda_stream *, unsigned))                                    \
    X(stream_destroy, cuStreamDestroy_v2, (cuda_stream))                                           \
    X(stream_context, cuStreamGetCtx, (cuda_stream, cuda_context *))                               \
    X(stream_query, cuStreamQuery, (cuda_stream))                                                  \
    X(stream_synchronize, cuStreamSynchronize, (cuda_stream))                                      \
    X(event_create, cuEventCreate, (cuda_event *, unsigned))                                       \
    X(event_destroy, cuEventDestroy_v2, (cuda_event))                                              \
    X(event_record, cuEventRecord, (cuda_event, cuda_stream))                                      \
    X(event_query, cuEventQuery, (cuda_event))                                                     \
    X(event_synchronize, cuEventSynchronize, (cuda_event))                                         \
    X(free_memory, cuMemGetInfo_v2, (size_t *, size_t *))                                          \
    X(allocate, cuMemAlloc_v2, (cuda_address *, size_t))                                           \
    X(free, cuMemFree_v2, (cuda_address))                                                          \
    X(host_allocate, cuMemHostAlloc, (void **, size_t, unsigned))                                  \
    X(host_free, cuMemFreeHost, (void *))                                                          \
    X(host_register, cuMemHostRegister_v2, (void *, size_t, unsigned))                             \
    X(host_unregister, cuMemHostUnregister, (void *))                                              \
    X(copy, cuMemcpy, (cuda_address, cuda_address, size_t))                                        \
    X(copy_rows, cuMemcpy2DAsync_v2,                                                               \
      (const CUDA_TYPE(struct cuda_rows, CUDA_MEMCPY2D) *, cuda_stream))                           \
    X(copy_to_host, cuMemcpyDtoHAsync_v2, (void *, cuda_address, size_t, cuda_stream))             \
    X(copy_async, cuMemcpyAsync, (cuda_address, cuda_address, size_t, cuda_stream))

#define CUDA_BATCH_ARGUMENTS                                                                       \
    cuda_address *, cuda_address *, size_t *, size_t,                                              \
        CUDA_TYPE(struct cuda_copy_attributes, CUmemcpyAttributes) *, size_t *, size_t

/* Only the kernels need these. */
#define CUDA_KERNEL_FUNCTIONS(X)                                                                   \
    X(module_load, cuModuleLoadDataEx,                                                             \
      (cuda_module *, const void *, unsigned, unsigned *, void **))                                \
    X(module_unload, cuModuleUnload, (cuda_module))                                                \
    X(module_function, cuModuleGetFunction, (cuda_function *, cuda_module, const char *))          \
    X(launch, cuLaunchKernel,                                                                      \
      (cuda_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,        \
       cuda_stream, void **, void **))                                                             \
    X(priority_range, cuCtxGetStreamPriorityRange, (int *, int *))                                 \
    X(stream_create_at, cuStreamCreateWithPriority, (cuda_stream *, unsigned, int))                \
    X(allocation_create, cuMemCreate,                                                              \
      (cuda_allocation *, size_t,                                                                  \
       const CUDA_TYPE(struct cuda_allocation_properties, CUmemAllocationProp) *,                  \
       unsigned long long))                                                                        \
    X(allocation_release, cuMemRelease, (cuda_allocation))                                         \
    X(address_reserve, cuMemAddressReserve,                                                        \
      (cuda_address *, size_t, size_t, cuda_address, unsigned long long))                          \
    X(address_free, cuMemAddressFree, (cuda_address, size_t))                                      \
    X(map, cuMemMap, (cuda_address, size_t, size_t, cuda_allocation, unsigned long long))          \
    X(unmap, cuMemUnmap, (cuda_address, size_t))                                                   \
    X(set_access, cuMemSetAccess,                                                                  \
      (cuda_address, size_t, const CUDA_TYPE(struct cuda_access, CUmemAccessDesc) *, size_t))

/* Batches came with CUDA 13.0 and 12.8. */
#define CUDA_OPTIONAL_FUNCTIONS(X)                                                                 \
    CUDA_KERNEL_FUNCTIONS(X)                                                                       \
    X(copy_batch, cuMemcpyBatchAsync_v2, (CUDA_BATCH_ARGUMENTS, cuda_stream))                      \
    X(copy_batch_12, cuMemcpyBatchAsync, (CUDA_BATCH_ARGUMENTS, size_t *, cuda_stream))

struct cuda_driver {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators */
#define CUDA_DECLARE(name, symbol, arguments) cuda_result(*name) arguments;
    CUDA_REQUIRED_FUNCTIONS(CUDA_DECLARE)
    CUDA_OPTIONAL_FUNCTIONS(CUDA_DECLARE)
};

/* Filled once cuda_driver_open has succeeded. */
extern struct cuda_driver cuda;

/* Does not call cuInit, so that a process that never uses a GPU can still fork and use one. */
duct_status cuda_driver_open(duct_error *error);

bool cuda_driver_is_in_process(void);

/* DUCT_OK for a result of 0; otherwise "cannot <action>: <the driver's words>". */
duct_status cuda_check(cuda_result result, const char *action, duct_error *error);

/* While the program captures a graph, as torch.cuda.graph does, another thread's calls would spoil
 * it. An engine's thread calls this first, and is then exempt. */
void cuda_ignore_captures(void);

/* Make a context current for a while, leaving the caller's own as it was. */
duct_status cuda_enter(void *context, duct_error *error);
void cuda_leave(void);

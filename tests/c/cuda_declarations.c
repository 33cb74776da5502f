/* Compiles only if our CUDA declarations agree with the toolkit's header. */
#include <cuda.h>

#define CUDA_TYPE(ours, theirs) theirs
#include "memory/cuda/driver.h"

#define SAME_SIGNATURE(name, symbol, arguments)                                                    \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&(symbol)), __typeof__(cuda.name)),     \
                   #symbol);
CUDA_REQUIRED_FUNCTIONS(SAME_SIGNATURE)
CUDA_KERNEL_FUNCTIONS(SAME_SIGNATURE)
#if CUDA_VERSION >= 13000
SAME_SIGNATURE(copy_batch, cuMemcpyBatchAsync_v2, ())
#elif CUDA_VERSION >= 12080
SAME_SIGNATURE(copy_batch_12, cuMemcpyBatchAsync, ())
#endif

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
SAME(CUDA_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
SAME(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(CUDA_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME(CUDA_DEINITIALIZED, CUDA_ERROR_DEINITIALIZED);
SAME(CUDA_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY);
SAME(CUDA_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
SAME(CUDA_INVALID_PTX, CUDA_ERROR_INVALID_PTX);
SAME(CUDA_JIT_DISABLED, CUDA_ERROR_JIT_COMPILATION_DISABLED);
SAME(CUDA_NOT_READY, CUDA_ERROR_NOT_READY);
SAME(CUDA_POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT);
SAME(CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(CUDA_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(CUDA_POINTER_TAKES_RDMA, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE);
SAME(CUDA_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID);
SAME(CUDA_DEVICE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(CUDA_DEVICE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(CUDA_DEVICE_PEER_DMA, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
SAME(CUDA_DEVICE_PROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(CUDA_DEVICE_HAS_MAPPING, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
SAME(CUDA_MEMORY_HOST, CU_MEMORYTYPE_HOST);
SAME(CUDA_MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE);
SAME(CUDA_DEVICE_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
SAME(CUDA_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(CUDA_STREAM_PER_THREAD_HANDLE, CU_STREAM_PER_THREAD);
SAME(CUDA_EVENT_BLOCKING_SYNC, CU_EVENT_BLOCKING_SYNC);
SAME(CUDA_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(CUDA_HOST_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE);
SAME(CUDA_HOST_PORTABLE, CU_MEMHOSTALLOC_PORTABLE);
SAME(CUDA_ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(CUDA_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(sizeof(struct cuda_access), sizeof(CUmemAccessDesc));
SAME(offsetof(struct cuda_access, flags), offsetof(CUmemAccessDesc, flags));
#if CUDA_VERSION >= 13000
SAME(CUDA_JIT_THREADS, CU_JIT_SPLIT_COMPILE);
#endif
SAME(CUDA_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);

SAME(sizeof(struct cuda_allocation_properties), sizeof(CUmemAllocationProp));
SAME(offsetof(struct cuda_allocation_properties, allocation_type),
     offsetof(CUmemAllocationProp, type));
SAME(offsetof(struct cuda_allocation_properties, location_type),
     offsetof(CUmemAllocationProp, location.type));
SAME(offsetof(struct cuda_allocation_properties, device),
     offsetof(CUmemAllocationProp, location.id));

#define SAME_PLACE(ours, theirs)                                                                   \
    SAME(offsetof(struct cuda_rows, ours), offsetof(CUDA_MEMCPY2D, theirs))
SAME(sizeof(struct cuda_rows), sizeof(CUDA_MEMCPY2D));
SAME_PLACE(from.memory_type, srcMemoryType);
SAME_PLACE(from.host, srcHost);
SAME_PLACE(from.pitch, srcPitch);
SAME_PLACE(to.memory_type, dstMemoryType);
SAME_PLACE(to.device, dstDevice);
SAME_PLACE(to.pitch, dstPitch);
SAME_PLACE(row_bytes, WidthInBytes);
SAME_PLACE(count, Height);

#if CUDA_VERSION >= 12080
SAME(CUDA_SOURCE_IN_STREAM_ORDER, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
SAME(sizeof(struct cuda_copy_attributes), sizeof(CUmemcpyAttributes));
SAME(offsetof(struct cuda_copy_attributes, source_order),
     offsetof(CUmemcpyAttributes, srcAccessOrder));
SAME(offsetof(struct cuda_copy_attributes, flags), offsetof(CUmemcpyAttributes, flags));
#endif

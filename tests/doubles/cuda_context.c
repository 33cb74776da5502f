#include "cuda_double.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { GPUS = 2, MOST_CONTEXTS = 64, DEEPEST_STACK = 8 };

struct cuda_double_controls cuda_double_controls;
pthread_mutex_t double_mutex = PTHREAD_MUTEX_INITIALIZER;

static atomic_int started_by; /* a forked child inherits a driver that it cannot use */
static struct CUctx_st contexts[MOST_CONTEXTS]; /* the primary ones first */
static atomic_int context_count = GPUS, retained[GPUS];
static _Thread_local cuda_context stack[DEEPEST_STACK];
static _Thread_local int depth;

void misuse(const char *what) {
    fprintf(stderr, "CUDA double: %s\n", what);
    abort();
}

cuda_result begin_call(void) {
    if (started_by != getpid())
        return CUDA_NOT_INITIALIZED;
    return ++cuda_double_controls.calls == cuda_double_controls.failing_call ? UNKNOWN_ERROR : 0;
}

cuda_context current_context(void) {
    return depth ? stack[depth - 1] : NULL;
}

cuda_result begin_in_context(void) {
    cuda_result result = begin_call();
    return result || (depth && current_context()->is_alive) ? result : INVALID_CONTEXT;
}

cuda_result cuInit(unsigned flags) {
    atomic_compare_exchange_strong(&started_by, &(int){0}, getpid());
    return flags ? INVALID_VALUE : begin_call();
}

cuda_result cuGetErrorString(cuda_result result, const char **text) {
    *text = result == CUDA_OUT_OF_MEMORY ? "out of memory" : "refused by the double";
    return 0;
}

cuda_result cuDeviceGetCount(int *count) {
    *count = GPUS;
    return begin_call();
}

cuda_result cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < 0 || ordinal >= GPUS ? INVALID_DEVICE : begin_call();
}

cuda_result cuDeviceGetName(char *name, int capacity, int device) {
    snprintf(name, (size_t)capacity, "CUDA test double %d", device);
    return begin_call();
}

cuda_result cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

cuda_result cuDeviceTotalMem_v2(size_t *nbytes, int device) {
    *nbytes = DEVICE_BYTES;
    return device >= GPUS ? INVALID_DEVICE : begin_call();
}

cuda_result cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    enum { PCI_BUS = 33, PCI_DOMAIN = 50, PROCESSORS = 2 };
    int capability = cuda_double_controls.capability ? cuda_double_controls.capability : 90;
    *value = attribute == CUDA_DEVICE_INTEGRATED         ? cuda_double_controls.integrated
             : attribute == CUDA_DEVICE_CAPABILITY_MAJOR ? capability / 10
             : attribute == CUDA_DEVICE_CAPABILITY_MINOR ? capability % 10
             : attribute == CUDA_DEVICE_PROCESSORS       ? PROCESSORS
             : attribute == CUDA_DEVICE_HAS_MAPPING      ? !cuda_double_controls.refuse_mapping
             : attribute == PCI_BUS                      ? device
             : attribute == PCI_DOMAIN                   ? 0xffff
                                                         : attribute == CUDA_DEVICE_PEER_DMA;
    return device >= GPUS ? INVALID_DEVICE : begin_call();
}

cuda_result cuDeviceGetPCIBusId(char *id, int capacity, int device) {
    snprintf(id, (size_t)capacity, "FFFF:%02X:00.0", (unsigned)device);
    return begin_call();
}

cuda_result cuDevicePrimaryCtxRetain(cuda_context *context, int device) {
    cuda_result result = begin_call();
    if (result)
        return result;
    *context = &contexts[device];
    if (!retained[device]++)
        contexts[device].device = device;
    contexts[device].is_alive = true;
    return 0;
}

static void end_context(cuda_context context) {
    context->is_alive = false;
    close_streams_of(context);
    unload_modules_of(context);
    forget_memory_of(context);
}

cuda_result cuDevicePrimaryCtxRelease_v2(int device) {
    if (!--retained[device])
        end_context(&contexts[device]);
    return 0;
}

cuda_result cuDevicePrimaryCtxReset_v2(int device) {
    end_context(&contexts[device]);
    return 0;
}

cuda_result cuCtxPushCurrent_v2(cuda_context context) {
    if (!context)
        return INVALID_CONTEXT;
    if (!context->is_alive || depth == DEEPEST_STACK)
        misuse("pushed a destroyed context, or never popped");
    cuda_result result = begin_call();
    if (!result)
        stack[depth++] = context;
    return result;
}

cuda_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    static _Thread_local unsigned current;
    unsigned previous = current;
    current = *mode;
    *mode = previous;
    return 0;
}

cuda_result cuCtxPopCurrent_v2(cuda_context *context) {
    if (!depth)
        misuse("popped an empty context stack");
    *context = stack[--depth];
    return 0;
}

cuda_result cuCtxSetCurrent(cuda_context context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : 0;
}

cuda_result cuCtxCreate_v2(cuda_context *context, unsigned flags, int device) {
    if (flags || context_count == MOST_CONTEXTS)
        return INVALID_VALUE;
    *context = &contexts[context_count++];
    (*context)->device = device;
    (*context)->is_alive = true;
    return cuCtxPushCurrent_v2(*context);
}

cuda_result cuCtxDestroy_v2(cuda_context context) {
    if (!context)
        return INVALID_VALUE;
    depth -= current_context() == context;
    end_context(context);
    return 0;
}

cuda_result cuCtxGetCurrent(cuda_context *context) {
    *context = current_context();
    return 0;
}

cuda_result cuCtxGetDevice(int *device) {
    cuda_result result = begin_in_context();
    if (!result)
        *device = current_context()->device;
    return result;
}

#include "support_gpu.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct caller_functions caller;
struct cuda_double_controls *controls;

static void find(void *library, const char *symbol, void *function) {
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
}

bool has_gpu(void) {
    char name[128];
    duct_error error;
    if (duct_gpu_name(0, name, sizeof name, &error)) {
        if (!getenv("TENSORDUCT_TEST_NEED_GPU"))
            return false;
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    find(library, "cuCtxCreate_v2", &caller.context_create);
    find(library, "cuCtxDestroy_v2", &caller.context_destroy);
    find(library, "cuDevicePrimaryCtxReset_v2", &caller.primary_reset);
    find(library, "cuMemAllocAsync", &caller.allocate_async);
    find(library, "cuMemsetD8Async", &caller.fill_async);
    find(library, "cuLaunchHostFunc", &caller.launch_host);
    find(library, "cuda_double_allocate_pair", &caller.allocate_pair);
    controls = dlsym(library, "cuda_double_controls");
    return true;
}

cuda_context enter_primary(int gpu) {
    cuda_context context = NULL;
    assert_cuda(cuda.primary_retain(&context, gpu));
    assert_cuda(cuda.context_push(context));
    return context;
}

void wait_for_post(void *semaphore) {
    enum { MOST_SECONDS = 60 };
    if (sem_timedwait(semaphore, &(struct timespec){.tv_sec = time(NULL) + MOST_SECONDS}) != 0) {
        fputs("the test never released its stream, so something waits for it\n", stderr);
        abort();
    }
}

#include "memory/cuda/module.h"

#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef DUCT_PTX_FILE
/* NOLINTNEXTLINE(portability-no-assembler): it holds no instruction */
__asm__(".pushsection .rodata\n"
        ".global kernels_ptx\n"
        ".hidden kernels_ptx\n"
        "kernels_ptx:\n"
        ".incbin \"" DUCT_PTX_FILE "\"\n"
        ".byte 0\n"
        ".popsection");
#else
const char kernels_ptx[] = "";
#endif

enum { COMPILING_THREADS = 6 };

struct module {
    cuda_module handle;
    size_t count;
    struct kernel {
        char name[64];
        cuda_function function;
    } kernels[];
};

/* Where the next kernel's name starts, or NULL. */
static const char *next_name(const char *ptx) {
    static const char keyword[] = ".entry ";
    const char *found = strstr(ptx, keyword);
    return found ? found + strlen(keyword) : NULL;
}

/* The driver may load a kernel only when asked for it, and wait for other streams then. So all are
 * asked for at once. */
static cuda_result find_kernels(struct module *module) {
    cuda_result result = 0;
    for (const char *name = kernels_ptx; !result && (name = next_name(name));) {
        struct kernel *kernel = &module->kernels[module->count++];
        snprintf(kernel->name, sizeof kernel->name, "%.*s", (int)strcspn(name, "("), name);
        result = cuda.module_function(&kernel->function, module->handle, kernel->name);
    }
    return result;
}

/* Unless the driver has cached the result, this takes over a second on one thread. */
static cuda_result compile(struct module *module) {
    int version = 0;
    cuda.version(&version);
    return cuda.module_load(&module->handle, kernels_ptx, version >= 13000,
                            &(unsigned){CUDA_JIT_THREADS},
                            &(void *){(void *)(uintptr_t)COMPILING_THREADS});
}

duct_status module_load(struct module **loaded, duct_error *error) {
    size_t count = 0;
    for (const char *name = kernels_ptx; (name = next_name(name));)
        count++;
    struct module *module = calloc(1, sizeof *module + count * sizeof *module->kernels);
    if (!module)
        return fail_memory(error);
    cuda_result result = compile(module);
    if (!result && (result = find_kernels(module)))
        cuda.module_unload(module->handle);
    if (result)
        free(module);
    else
        *loaded = module;
    if (result >= CUDA_INVALID_PTX && result <= CUDA_JIT_DISABLED)
        return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                    "the CUDA driver cannot compile the GPU kernels (CUDA error %u)", result);
    return cuda_check(result, "load the GPU kernels", error);
}

cuda_function module_kernel(const struct module *module, const char *name) {
    for (size_t index = 0; index < module->count; index++)
        if (strcmp(module->kernels[index].name, name) == 0)
            return module->kernels[index].function;
    return NULL;
}

void module_destroy(struct module *module, void *context) {
    if (module && context && !cuda_enter(context, NULL)) {
        cuda.module_unload(module->handle);
        cuda_leave();
    }
    free(module);
}

#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

const char *library_bind(void *library, const struct library_function *functions, size_t count,
                         void *table) {
    for (size_t index = 0; index < count; index++) {
        void *function = dlsym(library, functions[index].symbol);
        if (!function && functions[index].is_required)
            return functions[index].symbol;
        memcpy((char *)table + functions[index].offset, &function, sizeof function);
    }
    return NULL;
}

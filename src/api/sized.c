#include "api/sized.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <string.h>

duct_status sized_import(void *ours, const void *theirs, const char *type, duct_error *error) {
    enum { LONGEST = 4096 };
    if (!theirs)
        return DUCT_OK;
    size_t our_size = *(size_t *)ours, their_size = *(const size_t *)theirs;
    if (their_size < sizeof(size_t) || their_size > LONGEST || their_size % sizeof(size_t))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "a %s was not begun from its _INIT macro", type);
    for (size_t at = our_size; at < their_size; at++)
        if (((const char *)theirs)[at])
            return FAIL(error, DUCT_ERROR_ARGUMENT, "a %s uses a field unknown to tensorduct %s",
                        type, DUCT_VERSION);
    memcpy(ours, theirs, smaller(our_size, their_size));
    *(size_t *)ours = our_size;
    return DUCT_OK;
}

/* Built in place of isal.c where there is no ISA-L. */
#include "base/error.h"
#include "codec/isal.h"

#include <stdlib.h>

duct_status isal_check(const char *purpose, duct_error *error) {
    return FAIL(error, DUCT_ERROR_UNSUPPORTED,
                "%s needs ISA-L; install libisal-dev and build tensorduct again", purpose);
}

uint32_t crc32_of(const void *data, size_t length) {
    (void)data, (void)length;
    abort();
}

uint32_t crc32c_of(const void *data, size_t length) {
    return crc32_of(data, length);
}

duct_status inflate_all(inflate_reader *read, void *context, uint64_t stored_bytes, void *data,
                        uint64_t nbytes, bool *is_sound, duct_error *error) {
    (void)read, (void)context, (void)stored_bytes, (void)data, (void)nbytes;
    *is_sound = false;
    return isal_check("deflated data", error);
}

/* Built in place of isal.c where there is no ISA-L. */
#include "base/error.h"
#include "transform/isal.h"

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

uint32_t crc32c_of_pieces(const struct iovec *pieces, size_t count) {
    return crc32_of(pieces, count);
}

duct_status inflate_into(struct inflation *inflation, duct_error *error) {
    (void)inflation;
    return isal_check("deflated data", error);
}

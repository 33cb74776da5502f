/* What stands in for each with_*.c whose library this build lacks. */
#include "transform/chunk/coding.h"
#include "transform/chunk/packing.h"

#include <stdlib.h>

#define ABSENT(title, package) {.name = (title), .missing_package = (package)}

#ifdef DUCT_LACKS_ISAL
const struct codec gzip_codec = ABSENT("gzip", "libisal-dev");
const struct codec zlib_codec = ABSENT("zlib", "libisal-dev");
const struct codec adler32_codec = ABSENT("adler32", "libisal-dev");
const struct codec crc32_codec = ABSENT("crc32", "libisal-dev");
const struct codec crc32c_codec = ABSENT("crc32c", "libisal-dev");
#endif

#ifdef DUCT_LACKS_ZSTD
const struct codec zstd_codec = ABSENT("zstd", "libzstd-dev");

size_t zstd_compress(void *to, const void *from, size_t nbytes, enum zstd_style style) {
    (void)to, (void)from, (void)nbytes, (void)style;
    abort();
}
#endif

#ifdef DUCT_LACKS_LZ4
const struct codec lz4_codec = ABSENT("lz4", "liblz4-dev");
const struct codec hdf5_lz4_codec = ABSENT("hdf5_lz4", "liblz4-dev");
#endif

#ifdef DUCT_LACKS_BZIP2
const struct codec bzip2_codec = ABSENT("bz2", "libbz2-dev");
#endif

#ifdef DUCT_LACKS_LZMA
const struct codec lzma_codec = ABSENT("lzma", "liblzma-dev");
#endif

#ifdef DUCT_LACKS_BLOSC
const struct codec blosc_codec = ABSENT("blosc", "libblosc-dev");
#endif

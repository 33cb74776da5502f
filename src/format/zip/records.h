/* The fixed numbers of the zip format. */
#pragma once

enum {
    ZIP_LOCAL_SIGNATURE = 0x04034b50,
    ZIP_CENTRAL_SIGNATURE = 0x02014b50,
    ZIP_END_SIGNATURE = 0x06054b50,
    ZIP64_END_SIGNATURE = 0x06064b50,
    ZIP64_LOCATOR_SIGNATURE = 0x07064b50,

    ZIP_LOCAL_BYTES = 30,
    ZIP_CENTRAL_BYTES = 46,
    ZIP_END_BYTES = 22,
    ZIP64_END_BYTES = 56,
    ZIP64_LOCATOR_BYTES = 20,
    ZIP_EXTRA_HEAD_BYTES = 4, /* an extra field's tag and length */

    ZIP64_EXTRA_TAG = 1,
    ZIP_STORED = 0,
    ZIP_DEFLATED = 8,
    ZIP_IS_ENCRYPTED = 1 << 0,
    ZIP_NAME_IS_UTF8 = 1 << 11,
};

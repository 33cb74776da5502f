/* An input is the pickle of a torch.save archive that is sound otherwise. */
#include "exercise.h"

#include "base/bytes.h"
#include "format/zip/records.h"

#include <string.h>

enum { STORAGES = 4, STORAGE_BYTES = 512 };

/* What a local header and the directory both say. */
static void add_sizes(struct bytes *to, const char *name, size_t length) {
    bytes_add_number(to, length, 4);
    bytes_add_number(to, length, 4);
    bytes_add_number(to, strlen(name), 4);
}

static void add_member(struct bytes *zip, struct bytes *directory, const char *name,
                       const void *data, size_t length) {
    bytes_add_number(directory, ZIP_CENTRAL_SIGNATURE, 4);
    bytes_add_repeated(directory, 0, 16);
    add_sizes(directory, name, length);
    bytes_add_repeated(directory, 0, 10);
    bytes_add_number(directory, zip->length, 4);
    bytes_add_text(directory, name);
    bytes_add_number(zip, ZIP_LOCAL_SIGNATURE, 4);
    bytes_add_repeated(zip, 0, 14);
    add_sizes(zip, name, length);
    bytes_add_text(zip, name);
    bytes_add(zip, data, length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct bytes zip = {0}, directory = {0};
    unsigned char storage[STORAGE_BYTES];
    for (size_t at = 0; at < sizeof storage; at++)
        storage[at] = (unsigned char)(at % 251);
    add_member(&zip, &directory, "a/data.pkl", data, size);
    for (char name[] = "a/data/0"; name[sizeof name - 2] < '0' + STORAGES; name[sizeof name - 2]++)
        add_member(&zip, &directory, name, storage, sizeof storage);
    size_t directory_offset = zip.length;
    bytes_add(&zip, directory.data, directory.length);
    bytes_add_number(&zip, ZIP_END_SIGNATURE, 8);
    bytes_add_number(&zip, STORAGES + 1, 2);
    bytes_add_number(&zip, STORAGES + 1, 2);
    bytes_add_number(&zip, directory.length, 4);
    bytes_add_number(&zip, directory_offset, 6);
    write_input("file", zip.data, zip.length);
    exercise("file");
    bytes_free(&zip);
    bytes_free(&directory);
    return 0;
}

#include "store/object.h"

#include "base/error.h"

#include <stdlib.h>

duct_status store_each_part(store_part_mover *move, struct store_object *object, uint64_t offset,
                            const struct iovec *parts, size_t count, duct_error *error) {
    duct_status status = DUCT_OK;
    for (size_t index = 0; !status && index < count; offset += parts[index++].iov_len)
        status = move(object, offset, parts[index].iov_base, parts[index].iov_len, error);
    return status;
}

uint64_t store_length_of(const struct iovec *parts, size_t count) {
    uint64_t length = 0;
    while (count--)
        length += parts[count].iov_len;
    return length;
}

struct store_object store_view_of(const struct store_object *source,
                                  const struct store_reader *reader, uint64_t size) {
    return (struct store_object){.is_from_server = source->is_from_server,
                                 .reader = reader,
                                 .path = source->path,
                                 .size = size};
}

duct_status store_read(struct store_object *object, uint64_t offset, void *data, size_t length,
                       duct_error *error) {
    return object->reader->read(object, offset, &(struct iovec){data, length}, 1, error);
}

duct_status store_read_text(struct store_object *object, uint64_t offset, size_t length,
                            char **text, duct_error *error) {
    char *bytes = malloc(length + 1);
    if (!bytes)
        return FAIL_MEMORY(error, object->path);
    duct_status status = store_read(object, offset, bytes, length, error);
    if (status) {
        free(bytes);
        return status;
    }
    bytes[length] = '\0';
    *text = bytes;
    return DUCT_OK;
}

duct_status store_check_unchanged(struct store_object *object, duct_error *error) {
    const struct store_reader *reader = object->reader;
    return reader && reader->check_unchanged ? reader->check_unchanged(object, error) : DUCT_OK;
}

bool store_is_replaced(struct store_object *object) {
    return object->reader->is_replaced && object->reader->is_replaced(object);
}

duct_status store_put(struct store_object *object, uint64_t offset, const void *data, size_t length,
                      duct_error *error) {
    return object->writer->put(object, offset, &(struct iovec){(void *)data, length}, 1, error);
}

duct_status store_commit(struct store_object *object, duct_error *error) {
    return object->writer->commit(object, error);
}

void store_close(struct store_object *object) {
    if (object && object->writer)
        object->writer->close(object);
    else if (object && object->reader->close)
        object->reader->close(object);
}

#include "decode/cast_view.h"

#include "base/arithmetic.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { STRIP_ELEMENTS = 1 << 17 };

struct cast_view {
    struct store_object object, *source;
    uint64_t start;
    struct cast cast;
};

/* The range may cut elements at both ends. */
static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    const struct cast_view *view = (const struct cast_view *)object;
    offset -= view->start;
    size_t from_bytes = duct_dtype_size(view->cast.from), to_bytes = duct_dtype_size(view->cast.to);
    size_t most = smaller(length / to_bytes + 2, STRIP_ELEMENTS);
    unsigned char *strip = malloc(most * larger(from_bytes, to_bytes));
    duct_status status = strip ? DUCT_OK : FAIL_MEMORY(error, view->object.path);
    while (!status && length) {
        size_t within = offset % to_bytes;
        size_t count = smaller((within + length + to_bytes - 1) / to_bytes, most);
        size_t taken = smaller(count * to_bytes - within, length);
        status = store_read(view->source, view->start + offset / to_bytes * from_bytes, strip,
                            count * from_bytes, error);
        if (!status) {
            cast_elements(view->cast, strip, strip, count);
            memcpy(to, strip + within, taken);
        }
        offset += taken, to += taken, length -= taken;
    }
    free(strip);
    return status;
}

static duct_status read_cast(struct store_object *object, uint64_t offset, struct iovec *parts,
                             size_t count, duct_error *error) {
    return store_each_part(read_part, object, offset, parts, count, error);
}

static duct_status check_source(struct store_object *object, duct_error *error) {
    struct store_object *source = ((struct cast_view *)object)->source;
    return source->store->check_unchanged(source, error);
}

static const struct store cast_store = {.read = read_cast, .check_unchanged = check_source};

struct store_object *cast_view_create(struct arena *arena, struct store_object *source,
                                      uint64_t start, uint64_t nbytes, struct cast cast) {
    struct cast_view *view = arena_allocate(arena, sizeof *view);
    if (!view)
        return NULL;
    *view = (struct cast_view){
        {&cast_store, source->path, start + cast_bytes(cast, nbytes)}, source, start, cast};
    return &view->object;
}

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
    const struct mask *mask;
};

static duct_status cast_strip(const struct cast_view *view, unsigned char *to,
                              const unsigned char *from, size_t count, duct_error *error) {
    struct cast cast = view->cast;
    if (!view->mask) {
        cast_elements(cast, to, from, count);
        return DUCT_OK;
    }
    size_t done = masked_cast_elements(cast, view->mask, to, from, count);
    return done == count ? DUCT_OK
                         : FAIL(error, DUCT_ERROR_ARGUMENT,
                                "%s: its value %g is too large for %s; choose a wider dtype",
                                view->object.path,
                                cast_to_double(cast.from, from + done * duct_dtype_size(cast.from)),
                                duct_dtype_name(cast.to));
}

/* The range may cut elements at both ends. */
static duct_status read_part(struct store_object *object, uint64_t offset, unsigned char *to,
                             size_t length, duct_error *error) {
    const struct cast_view *view = (const struct cast_view *)object;
    offset -= view->start;
    size_t from_bytes = duct_dtype_size(view->cast.from), to_bytes = duct_dtype_size(view->cast.to);
    size_t most = smaller(length / to_bytes + 2, STRIP_ELEMENTS);
    /* A masked cast looks at the stored values again, so it does not work in place. */
    size_t results_at = view->mask ? most * from_bytes : 0;
    unsigned char *strip = malloc(results_at + most * larger(from_bytes, to_bytes));
    duct_status status = strip ? DUCT_OK : FAIL_MEMORY(error, view->object.path);
    while (!status && length) {
        size_t within = offset % to_bytes;
        size_t count = smaller((within + length + to_bytes - 1) / to_bytes, most);
        size_t taken = smaller(count * to_bytes - within, length);
        status = store_read(view->source, view->start + offset / to_bytes * from_bytes, strip,
                            count * from_bytes, error);
        if (!status && !(status = cast_strip(view, strip + results_at, strip, count, error)))
            memcpy(to, strip + results_at + within, taken);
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
    return store_check_unchanged(source, error);
}

static const struct store_reader cast_reader = {.read = read_cast, .check_unchanged = check_source};

struct store_object *cast_view_create(struct arena *arena, struct store_object *source,
                                      uint64_t start, uint64_t nbytes, struct cast cast,
                                      const struct mask *mask) {
    struct cast_view *view = arena_allocate(arena, sizeof *view);
    if (!view)
        return NULL;
    *view =
        (struct cast_view){store_view_of(source, &cast_reader, start + cast_bytes(cast, nbytes)),
                           source, start, cast, mask};
    return &view->object;
}

duct_status cast_view_apply(const struct store_object *object, unsigned char *to,
                            const unsigned char *from, size_t count, duct_error *error) {
    return cast_strip((const struct cast_view *)object, to, from, count, error);
}

void cast_view_refuse_overflow(struct store_object *object) {
    static const struct mask none;
    struct cast_view *view = (struct cast_view *)object;
    if (object && object->reader == &cast_reader && !view->mask && !cast_is_exact(view->cast))
        view->mask = &none;
}

/* Parses a pickle into plain values. It imports nothing and calls nothing: a call is only recorded.
 * Messages do not name the file. */
#pragma once

#include "base/arena.h"

#include <tensorduct.h>

enum pickle_kind {
    PICKLE_NONE,
    PICKLE_BOOL,
    PICKLE_INTEGER,
    PICKLE_FLOAT,
    PICKLE_TEXT,  /* str or bytes, without a NUL; it points into the input */
    PICKLE_OTHER, /* a huge integer, or a registered extension */
    PICKLE_COPY,  /* like TEXT, but a later step has copied it out of the input */
    /* These have a `list`. */
    PICKLE_SEQUENCE,   /* a list, tuple or set */
    PICKLE_DICT,       /* keys and values in turn */
    PICKLE_GLOBAL,     /* a module's name and an attribute's */
    PICKLE_PERSISTENT, /* its identifier alone */
    PICKLE_OBJECT,
};

struct pickle_value {
    enum pickle_kind kind;
    uint32_t length; /* of a text */
    union {
        int64_t integer;
        double real;
        const char *text;
        struct pickle_list *list;
        struct pickle_object *object;
    };
};

/* Several values may share one list, and a list may contain itself. */
struct pickle_list {
    struct pickle_value *values;
    uint32_t count, capacity;
    unsigned marks; /* starts at 0; for the code that walks the values */
};

/* The object that calling `callable` would make, and the changes that the pickle then makes to
 * it. */
struct pickle_object {
    struct pickle_list items; /* appended. First, so that `list` serves for an object too */
    struct pickle_list pairs; /* set by key */
    struct pickle_value callable, arguments, state;
};

struct pickle {
    struct pickle_value root;
    size_t length;
    uint64_t needed_bytes; /* if the input was too short, the least length needed; else 0 */
    struct pickle_list persistents; /* every persistent identifier */
};

duct_status pickle_read(const char *bytes, size_t length, struct arena *arena,
                        struct pickle *pickle, duct_error *error);

/* The same, with another limit than LIMIT_PICKLE_MEMORY. */
duct_status pickle_read_within(const char *bytes, size_t length, size_t most_memory,
                               struct arena *arena, struct pickle *pickle, duct_error *error);

bool pickle_text_is(struct pickle_value value, const char *text);

/* Item `index` of a sequence, or else None. */
struct pickle_value pickle_item(struct pickle_value sequence, size_t index);

/* A dictionary's value for a text key, or else None. */
struct pickle_value pickle_lookup(struct pickle_value dict, const char *key);

/* Unwraps a torch.Size, which is pickled as a call with a tuple. Returns any other value
 * unchanged. */
struct pickle_value pickle_plain_tuple(struct pickle_value value);

/* The attribute's name, if `value` is a global of `module` or of a submodule. Otherwise None. */
struct pickle_value pickle_global_in(struct pickle_value value, const char *module);

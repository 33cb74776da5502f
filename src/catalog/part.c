#include "catalog/part.h"

#include <stdbool.h>
#include <string.h>

static bool is_separator(char letter) {
    return letter == '.' || letter == '/';
}

size_t part_length(const char *part) {
    size_t length = strlen(part);
    return length - (length && is_separator(part[length - 1]));
}

const char *part_inner_name(const char *part, const char *name) {
    if (!part)
        return name;
    size_t length = part_length(part);
    return strncmp(name, part, strlen(part)) == 0 && is_separator(name[length]) ? name + length + 1
                                                                                : NULL;
}

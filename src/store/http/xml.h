/* The XML that services answer in. */
#pragma once

#include <stddef.h>

struct xml_element {
    const char *root, *parent, *name; /* `parent` is "" for the root */
    const char *text;                 /* after its last child */
};

enum xml_outcome { XML_IS_WHOLE, XML_IS_BROKEN, XML_LACKS_MEMORY };

/* Calls `take` at the end of each element, up to any fault in the text. */
enum xml_outcome xml_read(const char *text, void (*take)(void *context, struct xml_element element),
                          void *context);

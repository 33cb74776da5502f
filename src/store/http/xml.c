#include "store/http/xml.h"

#include "base/arithmetic.h"
#include "base/bytes.h"

#include <expat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEPTH = 8, MOST_NAME_BYTES = 48 };

struct reading {
    XML_Parser parser;
    void (*take)(void *context, struct xml_element element);
    void *context;
    size_t depth;
    char names[MOST_DEPTH][MOST_NAME_BYTES];
    struct bytes text;
};

static void on_start(void *context, const char *name, const char **attributes) {
    (void)attributes;
    struct reading *reading = context;
    if (reading->depth < MOST_DEPTH)
        snprintf(reading->names[reading->depth], MOST_NAME_BYTES, "%s", name);
    reading->depth++;
    reading->text.length = 0;
}

static void on_text(void *context, const char *text, int length) {
    bytes_add(&((struct reading *)context)->text, text, (size_t)length);
}

static void on_end(void *context, const char *name) {
    struct reading *reading = context;
    size_t depth = --reading->depth;
    if (depth < MOST_DEPTH && bytes_text(&reading->text))
        reading->take(reading->context, (struct xml_element){reading->names[0],
                                                             depth ? reading->names[depth - 1] : "",
                                                             name, reading->text.data});
    reading->text.length = 0;
}

/* No service sends one, and its entities could fill the memory. */
static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset) {
    (void)name, (void)system, (void)public, (void)has_subset;
    XML_StopParser(((struct reading *)context)->parser, XML_FALSE);
}

/* S3 writes a key's control codes as references that XML forbids. One such key must not hide the
 * rest of a folder, so the reference is passed on as text. */
static const char *forbidden_reference_in(const char *text) {
    for (; (text = strstr(text, "&#")); text++) {
        unsigned long code = strtoul(text + 2 + (text[2] == 'x'), NULL, text[2] == 'x' ? 16 : 10);
        if (code < ' ' && code != '\t' && code != '\n' && code != '\r')
            break;
    }
    return text;
}

static bool parse(XML_Parser parser, const char *text) {
    for (const char *reference; (reference = forbidden_reference_in(text)); text = reference + 1)
        if (!XML_Parse(parser, text, (int)(reference - text), false) ||
            !XML_Parse(parser, "&amp;", (int)strlen("&amp;"), false))
            return false;
    return XML_Parse(parser, text, (int)strlen(text), true);
}

enum xml_outcome xml_read(const char *text, void (*take)(void *context, struct xml_element element),
                          void *context) {
    struct reading reading = {XML_ParserCreate(NULL), take, context, .depth = 0};
    if (!reading.parser)
        return XML_LACKS_MEMORY;
    XML_SetUserData(reading.parser, &reading);
    XML_SetElementHandler(reading.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reading.parser, on_text);
    XML_SetStartDoctypeDeclHandler(reading.parser, on_doctype);
    /* S3 sends spaces while it completes an upload. */
    bool is_whole = parse(reading.parser, text + strspn(text, " \r\n"));
    bool lacks_memory =
        reading.text.has_failed || XML_GetErrorCode(reading.parser) == XML_ERROR_NO_MEMORY;
    XML_ParserFree(reading.parser);
    bytes_free(&reading.text);
    return lacks_memory ? XML_LACKS_MEMORY : is_whole ? XML_IS_WHOLE : XML_IS_BROKEN;
}

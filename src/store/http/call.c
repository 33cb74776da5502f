#include "store/http/call.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "store/http/xml.h"

#include <string.h>

/* A page of a listing has a few thousand names. */
#define MOST_ANSWER_BYTES (64 * MIB)

static duct_status begin(struct receiver *base, const struct response *response,
                         duct_error *error) {
    (void)error;
    ((struct call *)base)->text.length = 0;
    base->has_enough = *base->range && response->status != 206;
    return DUCT_OK;
}

static duct_status take(struct receiver *base, const char *data, size_t length, duct_error *error) {
    struct bytes *text = &((struct call *)base)->text;
    bytes_add(text, data, length);
    return text->length <= MOST_ANSWER_BYTES
               ? DUCT_OK
               : FAIL(error, DUCT_ERROR_LIMIT, "the server's answer is too long");
}

static void note_error(void *is_error, struct xml_element element) {
    *(bool *)is_error = strcmp(element.root, "Error") == 0;
}

/* An error inside a 200 is given the status that it would have had. */
static duct_status end(struct receiver *base, duct_error *error) {
    struct call *call = (struct call *)base;
    bool is_error = false;
    enum xml_outcome outcome = !bytes_text(&call->text) ? XML_LACKS_MEMORY
                               : call->expects_xml
                                   ? xml_read(call->text.data, note_error, &is_error)
                                   : XML_IS_WHOLE;
    base->late_error = is_error ? call->text.data : NULL;
    base->wants_more = outcome == XML_IS_BROKEN;
    return outcome == XML_LACKS_MEMORY ? fail_memory(error) : DUCT_OK;
}

duct_status call_run(struct remote *remote, const char *path, struct call *call,
                     duct_error *error) {
    call->base.begin = begin;
    call->base.take = take;
    call->base.end = end;
    call->base.last_response = &call->response;
    call->response.status = 0;
    return request_run(
        &(struct request){
            .remote = remote, .path = path, .operation = &call->operation, .receiver = &call->base},
        error);
}

bool call_got(const struct call *call, unsigned status, const char *code) {
    return (status && call->response.status == status) || strcmp(call->response.code, code) == 0;
}

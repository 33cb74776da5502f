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
    ((struct call *)base)->answer = response;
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

struct findings {
    bool is_error, has_tag;
};

static void note_element(void *context, struct xml_element element) {
    struct findings *found = context;
    found->is_error = strcmp(element.root, "Error") == 0;
    found->has_tag |= strcmp(element.name, "ETag") == 0 && *element.text;
}

/* Any write may be answered by a 200 with an error inside, which is given the status that it would
 * have had. An answer that does not confirm the write counts as cut short. */
static duct_status end(struct receiver *base, duct_error *error) {
    struct call *call = (struct call *)base;
    const struct response *response = call->answer;
    bool is_write = call->operation.method && strcmp(call->operation.method, "HEAD") != 0;
    struct findings found = {.has_tag = !call->expects_xml && response->tag};
    enum xml_outcome outcome = !bytes_text(&call->text) ? XML_LACKS_MEMORY
                               : call->expects_xml || (is_write && call->text.length)
                                   ? xml_read(call->text.data, note_element, &found)
                                   : XML_IS_WHOLE;
    base->late_error = found.is_error ? call->text.data : NULL;
    base->wants_more = (call->expects_xml && outcome == XML_IS_BROKEN) ||
                       (call->expects_tag && !found.has_tag && response->status < 206) ||
                       (is_write && response->status != 200 && !response->is_accepted);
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

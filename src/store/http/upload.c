/* An object in parts: a multipart upload of S3 or Google, or the blocks of an Azure blob. */
#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "store/http/bucket.h"
#include "store/http/xml.h"

#include <inttypes.h>
#include <stdio.h>

/* The limits of S3 and Google. Azure takes more parts, of at most 4,000 MiB. */
#define LEAST_PART_BYTES (5 * MIB)
#define MOST_PART_BYTES (4000 * MIB)
enum { MOST_PARTS = 10000 };
/* All of a blob's block ids must have one length. With the writer's id, these digits make 44
 * letters, which are base64 as they stand. */
#define BLOCK_ID "%s%012zu"

struct sent_part {
    char tag[MOST_TAG_BYTES];
    struct body_checksum checksum;
};

struct upload {
    struct part_sink sink;
    struct object_write write;
    struct bucket_commit as_new;
    pthread_mutex_t mutex;
    /* The first part starts the upload, and the others wait for that. */
    bool has_started, uses_crc, is_finished;
    duct_error start_failure;
    struct bytes id; /* the server's */
    struct sent_part *parts;
    size_t count, capacity;
    char path[];
};

static const char *add_upload_id(struct bytes *query, const char *id) {
    bytes_add_text(query, "uploadId=");
    url_encode(query, id, strlen(id), "");
    return bytes_text(query);
}

duct_status bucket_abort_upload(struct remote *remote, const char *path, const char *upload_id,
                                duct_error *error) {
    struct bytes query = {0};
    struct call call = {
        .operation = {.method = "DELETE", .query = add_upload_id(&query, upload_id)}};
    duct_status status =
        call.operation.query ? call_run(remote, path, &call, error) : fail_memory(error);
    bytes_free(&call.text);
    bytes_free(&query);
    status = status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
    return WITH_PREFIX(status, error, "%s: cannot abort its upload", path);
}

static void abort_upload(struct upload *upload) {
    if (upload->id.length && !upload->id.has_failed)
        bucket_abort_upload(upload->write.remote, upload->path, upload->id.data, NULL);
    bytes_free(&upload->id);
}

static void take_id(void *id, struct xml_element element) {
    if (strcmp(element.name, "UploadId") == 0)
        bytes_add_text(id, element.text);
}

static duct_status ask_for_id(struct upload *upload, const char *crc_request, struct call *call,
                              duct_error *error) {
    const struct object_write *write = &upload->write;
    struct bytes headers = {0};
    bytes_print(&headers, "%s%s%s\n", crc_request, write->dialect->writer_header, write->id);
    *call = (struct call){.operation = {.method = "POST",
                                        .query = "uploads=",
                                        .headers = bytes_text(&headers),
                                        .makes_object = true},
                          .expects_xml = true};
    duct_status status = call->operation.headers ? call_run(write->remote, write->path, call, error)
                                                 : fail_memory(error);
    if (!status && (xml_read(call->text.data, take_id, &upload->id) || !bytes_text(&upload->id)))
        status = fail_memory(error);
    if (!status && !upload->id.length)
        status = FAIL(error, DUCT_ERROR_IO, "the server's answer names no upload");
    bytes_free(&call->text);
    bytes_free(&headers);
    return status;
}

/* An S3 server that verifies CRCs repeats the request for them. Others ignore or refuse it, and
 * get MD5 from then on. */
static duct_status start(struct upload *upload, duct_error *error) {
    const struct object_write *write = &upload->write;
    const char *crc_request = write->dialect->crc_request;
    upload->uses_crc = write->crc32c && write->dialect->crc_header &&
                       (!crc_request || write->remote->verifies_crcs != DUCT_OFF);
    if (!write->dialect->has_upload_ids)
        return DUCT_OK;
    struct call call;
    if (upload->uses_crc && crc_request) {
        duct_status status = ask_for_id(upload, crc_request, &call, error);
        if (status && call.response.status != 400 && call.response.status != 501)
            return status;
        upload->uses_crc = !status && call.response.has_checksum_algorithm;
        write->remote->verifies_crcs = upload->uses_crc ? DUCT_ON : DUCT_OFF;
        if (upload->uses_crc)
            return DUCT_OK;
        abort_upload(upload);
    }
    return ask_for_id(upload, "", &call, error);
}

static duct_status start_once(struct upload *upload, duct_error *error) {
    pthread_mutex_lock(&upload->mutex);
    if (!upload->has_started && !start(upload, &upload->start_failure))
        upload->start_failure.status = DUCT_OK;
    upload->has_started = true;
    pthread_mutex_unlock(&upload->mutex);
    return upload->start_failure.status ? fail_with(error, &upload->start_failure) : DUCT_OK;
}

static duct_status explain(const struct call *call, duct_status status, duct_error *error) {
    if (status && (call_got(call, 0, "NoSuchUpload") || call_got(call, 0, "InvalidBlockList")))
        return FAIL_REPLACED(error, "another writer has replaced it, or cleared this upload");
    return status;
}

static duct_status note_part(struct upload *upload, size_t number, const struct sent_part *part,
                             duct_error *error) {
    if (upload->write.dialect->has_upload_ids && (!*part->tag || strpbrk(part->tag, "<&")))
        return FAIL(error, DUCT_ERROR_IO, "the server gives a part no usable ETag");
    pthread_mutex_lock(&upload->mutex);
    bool has_room = array_reserve(&upload->parts, &upload->capacity, number + 1, sizeof *part);
    if (has_room)
        upload->parts[number] = *part;
    upload->count += has_room;
    pthread_mutex_unlock(&upload->mutex);
    return has_room ? DUCT_OK : fail_memory(error);
}

static duct_status put_part(struct upload *upload, size_t number, struct part_body body,
                            duct_error *error) {
    const struct object_write *write = &upload->write;
    struct bytes query = {0}, headers = {0};
    if (write->dialect->has_upload_ids) {
        bytes_print(&query, "partNumber=%zu&", number + 1);
        add_upload_id(&query, upload->id.data);
    } else {
        bytes_print(&query, "blockid=" BLOCK_ID "&comp=block", write->id, number);
    }
    struct sent_part part;
    duct_status status = bytes_text(&query) ? object_write_sum(write, body, upload->uses_crc,
                                                               &part.checksum, &headers, error)
                                            : fail_memory(error);
    struct call call = {
        .operation = {.method = "PUT", .query = query.data, .headers = headers.data, .body = body}};
    if (!status)
        status = explain(&call, call_run(write->remote, write->path, &call, error), error);
    memcpy(part.tag, call.response.tag_text, sizeof part.tag);
    bytes_free(&call.text);
    bytes_free(&headers);
    bytes_free(&query);
    return status ? status : note_part(upload, number, &part, error);
}

static duct_status send_part(struct part_sink *sink, size_t number, struct part_body body,
                             duct_error *error) {
    struct upload *upload = (struct upload *)sink;
    duct_status status = start_once(upload, error);
    if (!status)
        status = put_part(upload, number, body, error);
    return WITH_PREFIX(status, error, "%s", upload->path);
}

static void print_parts(const struct upload *upload, struct bytes *text) {
    bytes_add_text(text, "<CompleteMultipartUpload>");
    for (size_t number = 0; number < upload->count; number++) {
        const struct sent_part *part = &upload->parts[number];
        bytes_print(text, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag>", number + 1,
                    part->tag);
        if (upload->uses_crc && upload->write.dialect->crc_request)
            bytes_print(text, "<ChecksumCRC32C>%s</ChecksumCRC32C>", part->checksum.text);
        bytes_add_text(text, "</Part>");
    }
    bytes_add_text(text, "</CompleteMultipartUpload>");
}

static void print_blocks(const struct upload *upload, struct bytes *text) {
    bytes_add_text(text, "<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>");
    for (size_t number = 0; number < upload->count; number++)
        bytes_print(text, "<Latest>" BLOCK_ID "</Latest>", upload->write.id, number);
    bytes_add_text(text, "</BlockList>");
}

static duct_status complete(struct upload *upload, duct_error *error) {
    const struct object_write *write = &upload->write;
    bool has_id = write->dialect->has_upload_ids;
    struct bytes text = {0}, query = {0}, headers = {0};
    (has_id ? print_parts : print_blocks)(upload, &text);
    if (has_id)
        bytes_add_text(&headers, "Content-Type: application/xml\n");
    else
        bytes_print(&headers, "%s%s\n", write->dialect->writer_header, write->id);
    struct call call = {
        .operation = {.method = has_id ? "POST" : "PUT",
                      .query = has_id ? add_upload_id(&query, upload->id.data) : "comp=blocklist",
                      .body = {&(struct iovec){text.data, text.length}, 1},
                      .is_slow = true},
        .expects_xml = has_id};
    duct_status status =
        text.has_failed || query.has_failed
            ? fail_memory(error)
            : explain(&call, object_write_commit(write, &call, &headers, error), error);
    bytes_free(&headers);
    bytes_free(&query);
    bytes_free(&text);
    return status;
}

static duct_status finish(struct part_sink *sink, const struct part_body *whole,
                          duct_error *error) {
    struct upload *upload = (struct upload *)sink;
    duct_status status =
        whole ? object_write_whole(&upload->write, *whole, error) : complete(upload, error);
    upload->is_finished = !status;
    return WITH_PREFIX(status, error, "%s", upload->path);
}

/* Azure has no abort. It drops unused blocks at the blob's next commit, or after a week. */
static void close_upload(struct part_sink *sink) {
    struct upload *upload = (struct upload *)sink;
    if (!upload->is_finished)
        abort_upload(upload);
    pthread_mutex_destroy(&upload->mutex);
    bytes_free(&upload->id);
    free(upload->parts);
    free(upload);
}

duct_status bucket_begin_upload(struct remote *remote, const char *path,
                                const struct bucket_upload_options *options,
                                struct part_sink **sink, duct_error *error) {
    uint64_t part_bytes = larger(larger(options->part_bytes, LEAST_PART_BYTES),
                                 round_up(options->most_bytes / MOST_PARTS + 1, MIB));
    if (part_bytes > MOST_PART_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "%s: it is too large for one object; save it in shards", path);
    struct upload *upload = calloc(1, sizeof *upload + strlen(path) + 1);
    if (!upload)
        return FAIL_MEMORY(error, path);
    memcpy(upload->path, path, strlen(path) + 1);
    upload->sink = (struct part_sink){.send = send_part,
                                      .finish = finish,
                                      .close = close_upload,
                                      .path = upload->path,
                                      .part_bytes = part_bytes,
                                      .is_remote = true};
    upload->write =
        (struct object_write){.remote = remote,
                              .path = upload->path,
                              .crc32c = options->crc32c,
                              .commit = options->must_be_new ? &upload->as_new : options->commit};
    upload->as_new.condition.state = VERSION_ABSENT;
    pthread_mutex_init(&upload->mutex, NULL);
    duct_status status = object_write_begin(&upload->write, error);
    if (status)
        close_upload(&upload->sink);
    else
        *sink = &upload->sink;
    return WITH_PREFIX(status, error, "%s", path);
}

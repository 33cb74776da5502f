/* Whole objects: their versions, conditional writes, and removal. */
#include "store/http/bucket.h"

#include "base/error.h"
#include "base/retry.h"
#include "store/http/listing.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/random.h>

static const struct upload_dialect *dialect_of(const char *path) {
    struct url url = url_split(path);
    return service_of(&url)->upload;
}

/* Servers and proxies may drop such segments from an object's URL, but not from a listing's prefix.
 * A folder's URL may end with one slash. */
static duct_status check_key(const char *path, duct_error *error) {
    struct url url = url_split(path);
    struct bytes key = {0};
    if (url_is_web(&url))
        url_decode(&key, url.path.text, (size_t)url.path.length);
    else
        bytes_add(&key, url.path.text, (size_t)url.path.length);
    if (!url_part_ends_with(url.path, "/"))
        bytes_add_text(&key, "/");
    duct_status status = bytes_text(&key) ? DUCT_OK : fail_memory(error);
    if (!status && (strstr(key.data, "//") || strstr(key.data, "/./") || strstr(key.data, "/../")))
        status = FAIL(error, DUCT_ERROR_ARGUMENT,
                      "the key has a doubled slash, or a '.' or '..' segment, which servers may "
                      "store under one name and list under another");
    bytes_free(&key);
    return status;
}

static duct_status locate(struct remote *remote, const char *path, struct bytes *location,
                          duct_error *error) {
    size_t shared;
    const struct given_path *given = remote_find_given(remote, path, &shared);
    struct url url = url_split(path);
    duct_status status = given && (dialect_of(path) || url_is_web(&url))
                             ? address_locate(remote->options, given, shared, path, location, error)
                             : DUCT_OK;
    if (!status && (!given || !dialect_of(path)))
        return store_refuse_url(
            path, "a URL can only be read, unless it is of S3, Google Cloud Storage or Azure",
            error);
    if (!status)
        status = check_key(path, error);
    return WITH_PREFIX(status, error, "%s", path);
}

static struct bucket_version version_in(const struct response *response, const char *path) {
    struct bucket_version version = {.size = response->status == 206 ? response->total
                                                                     : response->length};
    const struct upload_dialect *dialect = dialect_of(path);
    version.mark = response->tag;
    if (dialect)
        snprintf(version.tag, sizeof version.tag, "%s",
                 dialect->has_generations ? response->generation : response->tag_text);
    else /* a web server may give no ETag */
        snprintf(version.tag, sizeof version.tag, "%" PRIx64,
                 response->tag ? response->tag : response->modified);
    memcpy(version.writer, response->writer, sizeof version.writer);
    version.state = VERSION_PRESENT;
    return version;
}

/* A refused HEAD would not say why, so it is only for an empty object, which has no first byte. */
static duct_status find_version(struct remote *remote, const char *path,
                                struct bucket_version *version, duct_error *error) {
    struct call call = {.base.range = "0-0", .expects_tag = dialect_of(path) != NULL};
    duct_status status = call_run(remote, path, &call, error);
    if (!status && call.response.status == 416) {
        *call.base.range = '\0';
        call.operation.method = "HEAD";
        status = call_run(remote, path, &call, error);
    }
    bytes_free(&call.text);
    bool is_absent = status == DUCT_ERROR_NO_FILE && !call_got(&call, 0, "NoSuchBucket") &&
                     !call_got(&call, 0, "ContainerNotFound");
    *version = !status ? version_in(&call.response, path)
                       : (struct bucket_version){.state = is_absent ? VERSION_ABSENT : 0};
    return is_absent || (status == DUCT_ERROR_PERMISSION && call.response.status == 403) ? DUCT_OK
                                                                                         : status;
}

static duct_status stat_object(struct remote *remote, const char *path,
                               struct bucket_version *version, duct_error *error) {
    duct_status status = find_version(remote, path, version, error);
    return WITH_PREFIX(status, error, "%s", path);
}

static duct_status fail_overtaken(duct_error *error) {
    return FAIL_REPLACED(error, "another writer has changed it meanwhile");
}

/* Some S3 servers refuse conditions that they lack. */
static duct_status run_on_condition(struct remote *remote, const char *path, struct call *call,
                                    struct bytes *headers, const struct bucket_version *condition,
                                    duct_error *error) {
    const struct upload_dialect *dialect = dialect_of(path);
    size_t length = headers->length;
    if (condition && condition->state == VERSION_ABSENT)
        bytes_print(headers, "%s\n", dialect->if_absent);
    else if (condition && *condition->tag)
        bytes_print(headers, "%s%s\n", dialect->if_version, condition->tag);
    if (!(call->operation.headers = bytes_text(headers)))
        return fail_memory(error);
    duct_status status = call_run(remote, path, call, error);
    if (!status || headers->length == length || !call_got(call, 501, "NotImplemented"))
        return status;
    headers->data[length] = '\0';
    return call_run(remote, path, call, error);
}

static bool is_overtaken(const struct call *call) {
    return call_got(call, 412, "ConditionalRequestConflict") ||
           call_got(call, 412, "BlobAlreadyExists") || call_got(call, 412, "NoSuchKey");
}

static duct_status check_by_looking(const struct object_write *write,
                                    const struct bucket_version *condition, duct_error *error) {
    struct bucket_version now = {0};
    duct_status status =
        condition->state ? find_version(write->remote, write->path, &now, error) : DUCT_OK;
    return status || bucket_versions_agree(condition, &now) ? status : fail_overtaken(error);
}

duct_status object_write_commit(const struct object_write *write, struct call *call,
                                struct bytes *headers, duct_error *error) {
    struct bucket_commit unconditional = {0},
                         *commit = write->commit ? write->commit : &unconditional;
    bool has_condition = !call->expects_xml || !write->dialect->completes_unconditionally;
    duct_status status =
        has_condition ? DUCT_OK : check_by_looking(write, &commit->condition, error);
    if (status)
        return status;
    call->expects_tag = true;
    status = run_on_condition(write->remote, write->path, call, headers,
                              has_condition ? &commit->condition : NULL, error);
    bytes_free(&call->text);
    commit->result = version_in(&call->response, write->path);
    memcpy(commit->result.writer, write->id, sizeof write->id);
    commit->is_in_doubt = false;
    if (!status)
        return DUCT_OK;
    /* An attempt whose answer was lost may have won, and made the next one fail. libcurl repeats
     * some by itself, so any failure may be of this kind. */
    bool is_found = !find_version(write->remote, write->path, &commit->result, NULL);
    if (is_found && strcmp(commit->result.writer, write->id) == 0)
        return DUCT_OK;
    bool has_changed = is_found && !bucket_versions_agree(&commit->condition, &commit->result);
    /* Only another id proves a loss, since a server may drop metadata. */
    commit->is_in_doubt =
        !(has_changed && *commit->result.writer) && (call->base.is_in_doubt || is_overtaken(call));
    return has_changed || is_overtaken(call) ? fail_overtaken(error) : status;
}

duct_status object_write_begin(struct object_write *write, duct_error *error) {
    uint64_t numbers[2];
    if (RETRY(getrandom(numbers, sizeof numbers, 0)) != sizeof numbers)
        return fail_errno(error, errno, "cannot get random numbers", NULL);
    snprintf(write->id, sizeof write->id, "%016" PRIx64 "%016" PRIx64, numbers[0], numbers[1]);
    write->dialect = dialect_of(write->path);
    return check_key(write->path, error);
}

static bool md5_of(struct part_body body, unsigned char *digest, unsigned *length) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool is_done = context && EVP_DigestInit_ex(context, EVP_md5(), NULL);
    for (size_t index = 0; is_done && index < body.count; index++)
        is_done =
            EVP_DigestUpdate(context, body.pieces[index].iov_base, body.pieces[index].iov_len);
    is_done = is_done && EVP_DigestFinal_ex(context, digest, length);
    EVP_MD_CTX_free(context);
    return is_done;
}

duct_status object_write_sum(const struct object_write *write, struct part_body body, bool is_crc,
                             struct body_checksum *checksum, struct bytes *headers,
                             duct_error *error) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = sizeof(uint32_t);
    if (is_crc)
        memcpy(digest, &(uint32_t){htonl(write->crc32c(body.pieces, body.count))}, length);
    else if (!md5_of(body, digest, &length))
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory, or OpenSSL refuses MD5");
    EVP_EncodeBlock((unsigned char *)checksum->text, digest, (int)length);
    bytes_print(headers, "%s%s\n",
                is_crc ? write->dialect->crc_header : "Content-MD5: ", checksum->text);
    return bytes_text(headers) ? DUCT_OK : fail_memory(error);
}

duct_status object_write_whole(const struct object_write *write, struct part_body body,
                               duct_error *error) {
    const struct upload_dialect *dialect = write->dialect;
    bool is_crc = write->crc32c && dialect->crc_header &&
                  (!dialect->crc_request || write->remote->verifies_crcs == DUCT_ON);
    struct call call = {.operation = {.method = "PUT", .body = body, .makes_object = true}};
    struct bytes headers = {0};
    bytes_print(&headers, "%s%s%s\n", dialect->put_headers, dialect->writer_header, write->id);
    duct_status status =
        object_write_sum(write, body, is_crc, &(struct body_checksum){0}, &headers, error);
    if (!status)
        status = object_write_commit(write, &call, &headers, error);
    bytes_free(&headers);
    return status;
}

static duct_status put(struct remote *remote, const char *path, const struct bytes *contents,
                       struct bucket_commit *commit, duct_error *error) {
    struct object_write write = {.remote = remote, .path = path, .commit = commit};
    struct iovec all = {contents->data, contents->length};
    duct_status status =
        contents->has_failed ? fail_memory(error) : object_write_begin(&write, error);
    if (!status)
        status = object_write_whole(&write, (struct part_body){&all, all.iov_len > 0}, error);
    return WITH_PREFIX(status, error, "%s", path);
}

static duct_status remove_object(struct remote *remote, const char *path,
                                 const struct bucket_version *condition, duct_error *error) {
    struct call call = {.operation.method = "DELETE"};
    struct bytes headers = {0};
    duct_status status = run_on_condition(remote, path, &call, &headers, condition, error);
    bytes_free(&call.text);
    bytes_free(&headers);
    struct bucket_version now;
    /* Where nothing is left, a repeated request fails its condition too. */
    if (status && call.response.status == 412)
        status = !find_version(remote, path, &now, NULL) && now.state == VERSION_ABSENT
                     ? DUCT_OK
                     : fail_overtaken(error);
    /* The services answer 202 or 204, so a 200 may be from something in between. */
    if (!status && call.response.status == 200 &&
        !(status = find_version(remote, path, &now, error)) && now.state != VERSION_ABSENT)
        status = FAIL(error, DUCT_ERROR_IO, "the server's answer does not confirm it");
    status = status == DUCT_ERROR_NO_FILE ? DUCT_OK : status;
    return WITH_PREFIX(status, error, "%s: cannot remove it", path);
}

const struct bucket_store buckets = {
    .locate = locate,
    .stat = stat_object,
    .list = remote_list_prefix,
    .put = put,
    .remove = remove_object,
    .abort_upload = bucket_abort_upload,
    .begin_upload = bucket_begin_upload,
};

#include "store/services/signature.h"

#include "base/arithmetic.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define ALGORITHM "AWS4-HMAC-SHA256"
#define EMPTY_BODY_HASH "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
enum { DIGEST_BYTES = 32, DATE_LETTERS = 8 };

static void add_hex(struct bytes *to, const unsigned char digest[DIGEST_BYTES]) {
    for (size_t index = 0; index < DIGEST_BYTES; index++) {
        const char *digits = "0123456789abcdef";
        bytes_add(to, (char[]){digits[digest[index] >> 4], digits[digest[index] & 15]}, 2);
    }
}

/* Replaces the key by its code for the text. */
static void chain(struct bytes *key, const char *text, size_t length) {
    unsigned char digest[DIGEST_BYTES];
    if (key->has_failed || !HMAC(EVP_sha256(), key->data, (int)key->length,
                                 (const unsigned char *)text, length, digest, NULL)) {
        key->has_failed = true;
        return;
    }
    key->length = 0;
    bytes_add(key, digest, sizeof digest);
}

/* A body has a checksum of its own among the signed headers, which costs far less than SHA-256. */
static const char *body_hash_of(const struct operation *operation) {
    return operation->body.count ? "UNSIGNED-PAYLOAD" : EMPTY_BODY_HASH;
}

static void add_request_hash(struct bytes *to, const struct operation *operation,
                             const struct url *url, const struct bytes *lines, const char *names) {
    struct bytes request = {0};
    unsigned char digest[DIGEST_BYTES] = {0};
    bytes_print(&request, "%s\n%.*s\n%.*s\n%.*s\n%s\n%s",
                operation->method ? operation->method : "GET",
                url->path.length ? url->path.length : 1, url->path.length ? url->path.text : "/",
                url->query.length, url->query.text, (int)lines->length, lines->data, names,
                body_hash_of(operation));
    to->has_failed |= request.has_failed ||
                      !EVP_Digest(request.data, request.length, digest, NULL, EVP_sha256(), NULL);
    add_hex(to, digest);
    bytes_free(&request);
}

static int compare_lines(const void *left, const void *right) {
    const char *first = *(const char *const *)left, *second = *(const char *const *)right;
    for (; *first == *second && *first != ':'; second++)
        first++;
    return (*first == ':' ? 0 : *first) - (*second == ':' ? 0 : *second);
}

/* With its name in lower case, and no space but single ones within its value. */
static void add_canonical(struct bytes *lines, const char *line) {
    for (; *line != ':'; line++)
        bytes_add_number(lines, (uint64_t)tolower((unsigned char)*line), 1);
    bytes_add_text(lines, ":");
    const char *gap = "";
    for (line++; *(line += strspn(line, " \t")) != '\n'; gap = " ") {
        size_t length = strcspn(line, " \t\n");
        bytes_print(lines, "%s%.*s", gap, (int)length, line);
        line += length;
    }
    bytes_add_text(lines, "\n");
}

/* S3 refuses some of these in a request that does not make an object. */
static bool sets_property(const char *line) {
    static const char *const starts[] = {"x-amz-acl:",
                                         "x-amz-grant-",
                                         "x-amz-meta-",
                                         "x-amz-object-lock-",
                                         "x-amz-storage-class:",
                                         "x-amz-tagging:",
                                         "x-amz-server-side-encryption"};
    const char *own_key = "x-amz-server-side-encryption-customer-";
    for (size_t index = 0; index < COUNT_OF(starts); index++)
        if (strncasecmp(line, starts[index], strlen(starts[index])) == 0)
            return strncasecmp(line, own_key, strlen(own_key)) != 0;
    return false;
}

/* S3 wants all of its own headers signed. The user's others go to `headers` as they are. */
static void sort_out(const struct target *target, struct bytes *lines, struct bytes *headers) {
    const char *own = target->operation->headers, *given = target->options->headers;
    for (; own && *own; own = strchr(own, '\n') + 1)
        add_canonical(lines, own);
    for (const char *end; given && (end = strchr(given, '\n')); given = end + 1)
        if (strncasecmp(given, "x-amz-", strlen("x-amz-")) != 0)
            bytes_add(headers, given, (size_t)(end - given) + 1);
        else if (target->operation->makes_object || !sets_property(given))
            add_canonical(lines, given);
}

static void sort_lines(struct bytes *lines, struct bytes *names) {
    struct bytes starts = {0}, sorted = {0};
    for (const char *line = bytes_text(lines); line && *line; line = strchr(line, '\n') + 1)
        bytes_add(&starts, &line, sizeof line);
    const char **all = (const char **)starts.data;
    size_t count = starts.length / sizeof *all;
    if (count)
        qsort(all, count, sizeof *all, compare_lines);
    for (size_t index = 0; index < count; index++) {
        bytes_add(&sorted, all[index], strcspn(all[index], "\n") + 1);
        bytes_print(names, "%s%.*s", index ? ";" : "", (int)strcspn(all[index], ":"), all[index]);
    }
    sorted.has_failed |= lines->has_failed || starts.has_failed || !bytes_text(names);
    bytes_free(&starts);
    bytes_free(lines);
    *lines = sorted;
}

void signature_add(const struct target *target, const char *address, time_t now,
                   struct bytes *headers) {
    const struct storage_options *options = target->options;
    const char *region = target->region;
    struct url url = url_split(address);
    struct tm parts;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", gmtime_r(&now, &parts));
    struct bytes lines = {0}, names = {0}, text = {0}, key = {0};
    bytes_print(&lines, "host:%.*s\nx-amz-content-sha256:%s\nx-amz-date:%s\n%s", url.host.length,
                url.host.text, body_hash_of(target->operation), stamp,
                options->requester_pays ? "x-amz-request-payer:requester\n" : "");
    if (options->aws_token)
        bytes_print(&lines, "x-amz-security-token:%s\n", options->aws_token);
    sort_out(target, &lines, headers);
    sort_lines(&lines, &names);
    bytes_print(&text, ALGORITHM "\n%s\n%.8s/%s/s3/aws4_request\n", stamp, stamp, region);
    if (!lines.has_failed)
        add_request_hash(&text, target->operation, &url, &lines, names.data);
    bytes_print(&key, "AWS4%s", options->secret);
    key.has_failed |= lines.has_failed || text.has_failed;
    chain(&key, stamp, DATE_LETTERS);
    chain(&key, region, strlen(region));
    chain(&key, "s3", strlen("s3"));
    chain(&key, "aws4_request", strlen("aws4_request"));
    chain(&key, text.data, text.length);
    if (!(headers->has_failed |= key.has_failed)) {
        bytes_add(headers, lines.data, lines.length);
        bytes_print(headers,
                    "Authorization: " ALGORITHM " Credential=%s/%.8s/%s/s3/aws4_request, "
                    "SignedHeaders=%s, Signature=",
                    options->key, stamp, region, names.data);
        add_hex(headers, (const unsigned char *)key.data);
        bytes_add_text(headers, "\n");
    }
    bytes_free(&lines);
    bytes_free(&names);
    bytes_free(&text);
    bytes_free(&key);
}

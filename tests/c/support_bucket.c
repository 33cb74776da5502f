#include "support_bucket.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "store/url.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A file starts with its writer's id. Its name is the key with a tilde for each slash, and a part's
 * is hidden. */
enum { ID_BYTES = 32, MOST_PARTS = 4 };

struct name {
    char text[256];
};

static struct name name_of(const char *key, size_t length, const char *before, int part) {
    struct bytes plain = {0};
    struct name name;
    url_decode(&plain, key, length);
    snprintf(name.text, sizeof name.text, *before ? "bucket/%s%s%d" : "bucket/%s%s", before,
             bytes_text(&plain), part);
    for (char *slash = name.text + strlen("bucket/"); (slash = strchr(slash, '/'));)
        *slash = '~';
    bytes_free(&plain);
    return name;
}

static bool add_file(const char *path, size_t skipped, struct bytes *to) {
    char block[65536];
    int file = open(path, O_RDONLY);
    for (ssize_t count; (count = pread(file, block, sizeof block, (off_t)skipped)) > 0;
         skipped += (size_t)count)
        bytes_add(to, block, (size_t)count);
    return file >= 0 && close(file) == 0;
}

static void write_file(const char *path, const struct bytes *contents) {
    FILE *file = fopen(path, "w");
    if (!file || fwrite(contents->data, 1, contents->length, file) != contents->length)
        abort();
    fclose(file);
}

static bool reply(int line, int status, const char *headers, const char *body, size_t length) {
    dprintf(line, "HTTP/1.1 %d \r\nETag: \"0\"\r\n%sContent-Length: %zu\r\n\r\n", status, headers,
            length);
    return write(line, body, length) == (ssize_t)length;
}

static bool list(int line, const char *prefix) {
    struct name start = name_of(prefix, strcspn(prefix, "& "), "", 0);
    const char *own = start.text + strlen("bucket/");
    struct bytes text = {0};
    bytes_print(&text, "<ListBucketResult><Prefix>%s</Prefix>", own);
    DIR *folder = opendir("bucket");
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (*entry->d_name != '.' && strncmp(entry->d_name, own, strlen(own)) == 0)
            bytes_print(&text, "<Contents><Key>%s</Key></Contents>", entry->d_name);
    bytes_add_text(&text, "</ListBucketResult>");
    for (char *tilde = text.data;
         (tilde = memchr(tilde, '~', text.length - (size_t)(tilde - text.data)));)
        *tilde = '/';
    if (folder)
        closedir(folder);
    bool is_sent = reply(line, 200, "", text.data, text.length);
    bytes_free(&text);
    return is_sent;
}

static bool get(int line, const char *path, const char *range) {
    struct bytes file = {0};
    if (!add_file(path, 0, &file))
        return reply(line, 404, "", "", 0);
    char *rest, headers[200];
    size_t size = file.length - ID_BYTES;
    long first = strtol(range ? range + strlen("Range: bytes=") : "0-999999999", &rest, 10);
    size_t start = first < 0 ? size - smaller(size, (size_t)-first) : (size_t)first;
    size_t end = first < 0 ? size : smaller(size, strtoul(rest + 1, NULL, 10) + 1);
    snprintf(headers, sizeof headers,
             "x-amz-meta-tensorduct: %.32s\r\nContent-Range: bytes %zu-%zu/%zu\r\n", file.data,
             start, end - 1, size);
    bool is_sent = reply(line, 206, headers, file.data + ID_BYTES + start, end - start);
    bytes_free(&file);
    return is_sent;
}

/* With the writer's id before it, if the request has one. */
static bool read_body(int line, const char *request, size_t length, struct bytes *body) {
    const char *id = strstr(request, "meta-tensorduct:"),
               *size = strstr(request, "Content-Length:");
    const char *start = strstr(request, "\r\n\r\n") + strlen("\r\n\r\n");
    bytes_add(body, id ? strchr(id, ':') + 1 : "", id ? ID_BYTES : 0);
    size_t end = body->length + (size ? strtoul(strchr(size, ':') + 1, NULL, 10) : 0);
    bytes_add(body, start, length - (size_t)(start - request));
    char block[65536];
    for (ssize_t count; body->length < end && (count = read(line, block, sizeof block)) > 0;)
        bytes_add(body, block, (size_t)count);
    return body->length == end;
}

static bool change(int line, const char *request, const char *key, struct bytes *body) {
    static const char started[] = "<Result><UploadId>1</UploadId><ETag>0</ETag></Result>";
    size_t length = strcspn(key, "? ");
    const char *query = key + length;
    bool is_of_upload = strncmp(query, "?uploadId=", strlen("?uploadId=")) == 0;
    if (is_of_upload)
        body->length = 0;
    for (int part = 0; is_of_upload && part < MOST_PARTS; part++) {
        add_file(name_of(key, length, ".", part).text, 0, body);
        unlink(name_of(key, length, ".", part).text);
    }
    const char *number = strchr(query, '=');
    struct name name = *query == '?' && !is_of_upload
                           ? name_of(key, length, ".", (int)strtol(number + 1, NULL, 10))
                           : name_of(key, length, "", 0);
    if (*request != 'D')
        write_file(name.text, body);
    else if (!is_of_upload)
        unlink(name.text);
    return reply(line, 200, "x-amz-checksum-algorithm: CRC32C\r\n", started, strlen(started));
}

bool bucket_answer(int line, char *request, size_t length) {
    const char *key = strstr(request, " /bucket/") + strlen(" /bucket/");
    if (*request == 'G' && *key == '?')
        return list(line, strstr(key, "prefix=") + strlen("prefix="));
    if (*request == 'G')
        return get(line, name_of(key, strcspn(key, " "), "", 0).text, strstr(request, "Range: "));
    struct bytes body = {0};
    bool goes_on = read_body(line, request, length, &body) && change(line, request, key, &body);
    bytes_free(&body);
    return goes_on;
}

void empty_bucket(void) {
    mkdir("bucket", 0777);
    DIR *folder = opendir("bucket");
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    if (folder)
        closedir(folder);
}

void use_bucket(const char *url) {
    unsetenv("TENSORDUCT_STORAGE_OPTIONS");
    if (!url)
        return;
    char options[200];
    snprintf(options, sizeof options,
             "{\"endpoint_url\":\"%s\",\"key\":\"k\",\"secret\":\"s\",\"retries\":0}", url);
    setenv("TENSORDUCT_STORAGE_OPTIONS", options, 1);
    empty_bucket();
}

/* What the writes of whole objects and of parts share. Messages name no file. */
#pragma once

#include "store/bucket.h"
#include "store/http/call.h"

/* One object on its way. */
struct object_write {
    struct remote *remote;
    const char *path;
    const struct upload_dialect *dialect;
    /* Goes into the object's metadata, where it shows who has won if an answer is lost. */
    char id[WRITER_ID_BYTES];
    uint32_t (*crc32c)(const struct iovec *pieces, size_t count); /* or NULL */
    struct bucket_commit *commit;                                 /* or NULL */
};

/* Fills in the dialect and the id. */
duct_status object_write_begin(struct object_write *write, duct_error *error);

struct body_checksum {
    char text[28]; /* in base64 */
};

/* Adds a header with the body's CRC-32C or MD5. */
duct_status object_write_sum(const struct object_write *write, struct part_body body, bool is_crc,
                             struct body_checksum *checksum, struct bytes *headers,
                             duct_error *error);

/* Runs the call that makes the object appear, under its condition, which it adds to `headers`. */
duct_status object_write_commit(const struct object_write *write, struct call *call,
                                struct bytes *headers, duct_error *error);

/* Writes the object by one request. */
duct_status object_write_whole(const struct object_write *write, struct part_body body,
                               duct_error *error);

/* These are in `buckets` too, and their messages name the file. */
duct_status bucket_abort_upload(struct remote *remote, const char *path, const char *upload_id,
                                duct_error *error);
duct_status bucket_begin_upload(struct remote *remote, const char *path,
                                const struct bucket_upload_options *options,
                                struct part_sink **sink, duct_error *error);

/* Amazon S3, and servers that speak its protocol. */
#include "base/error.h"
#include "store/services/aws_settings.h"
#include "store/services/service.h"
#include "store/services/signature.h"

#include <string.h>

static duct_status complete_options(struct storage_options *options, duct_error *error) {
    const char *style = options->addressing_style;
    if (style && strcmp(style, "auto") != 0 && strcmp(style, "virtual") != 0 &&
        strcmp(style, "path") != 0)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the storage option 'addressing_style' must be auto, virtual or path");
    if (options->aws_token && !options->key && !options->is_from_environment)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "a session token among the storage options needs its 'key' and 'secret'");
    duct_status status = aws_settings_complete(options, error);
    if (!status && options->requester_pays && (options->is_anonymous || !options->key) &&
        !options->is_from_environment)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the storage option 'requester_pays' needs an access key, to say who pays");
    return status;
}

/* A name with dots or capitals cannot be part of a host that a certificate covers. */
static duct_status add_base(const struct target *target, struct bytes *url, duct_error *error) {
    (void)error;
    const struct storage_options *options = target->options;
    struct url_part bucket = target->url.host;
    const char *style = options->addressing_style ? options->addressing_style : "auto";
    bool is_in_host =
        strspn(bucket.text, "abcdefghijklmnopqrstuvwxyz0123456789-") >= (size_t)bucket.length &&
        (options->aws_endpoint_url ? strcmp(style, "virtual") == 0 : strcmp(style, "path") != 0);
    struct bytes endpoint = {0};
    if (options->aws_endpoint_url)
        service_add_endpoint(&endpoint, options->aws_endpoint_url);
    else
        bytes_print(&endpoint, "http%s://s3.%s.amazonaws.com%s",
                    options->use_ssl == DUCT_OFF ? "" : "s", target->region,
                    strncmp(target->region, "cn-", 3) == 0 ? ".cn" : "");
    const char *text = bytes_text(&endpoint), *marks = text ? strstr(text, "://") : NULL;
    if (marks && is_in_host) {
        bytes_print(url, "%.*s://%.*s.%s", (int)(marks - text), text, bucket.length, bucket.text,
                    marks + strlen("://"));
    } else {
        bytes_add(url, text, text ? endpoint.length : 0);
        service_add_bucket(url, bucket);
    }
    url->has_failed |= !text;
    bytes_free(&endpoint);
    return DUCT_OK;
}

static void authorize(const struct target *target, struct address *address) {
    const struct storage_options *options = target->options;
    if (options->key && !options->is_anonymous)
        signature_add(target, address->url.data, time(NULL), &address->headers);
    else
        service_add_headers(target, &address->headers);
}

/* The parameters are in the order of their names, as the signature needs them. */
const struct listing_dialect s3_listing = {
    .query_start = "/?",
    .page_parameter = "continuation-token=",
    .before_prefix = "list-type=2&",
};

static const struct upload_dialect upload = {
    .has_upload_ids = true,
    .if_absent = "If-None-Match: *",
    .if_version = "If-Match: ",
    .writer_header = "x-amz-meta-tensorduct: ",
    .put_headers = "",
    .crc_header = "x-amz-checksum-crc32c: ",
    .crc_request = "x-amz-checksum-algorithm: CRC32C\n",
};

const struct service s3_service = {
    .bit = SERVICE_S3,
    .name = "S3",
    .schemes = {"s3"},
    .has_regions = true,
    .listing = &s3_listing,
    .upload = &upload,
    .complete_options = complete_options,
    .add_base = add_base,
    .authorize = authorize,
};

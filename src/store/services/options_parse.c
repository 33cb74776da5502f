#include "store/services/options_parse.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/settings.h"
#include "store/services/credentials.h"
#include "store/services/service.h"

#include <json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_TIMEOUT_SECONDS 30.0
enum { DEFAULT_RETRIES = 8, MOST_RETRIES = 1000 };

enum kind {
    TEXT,
    TEXT_OR_TRUE,
    SIGNATURE,
    FLAG,
    FLAG_OR_PROJECT,
    SWITCH,
    SECONDS,
    TIME,
    COUNT,
    ATTEMPTS,
    PROXIES,
    ONLY_FALSE,
    ONLY_V4,
    FOR_PYTHON, /* which gives it to its cloud's library, and takes it out */
    HEADERS,
    S3_PARAMETERS,
    NESTED,
    UNNEEDED
};

enum { ANY_SERVICE = SERVICE_WEB | SERVICE_S3 | SERVICE_GOOGLE | SERVICE_AZURE };

/* The names are those of fsspec's file systems and of boto3. */
#define FIELD(name) offsetof(struct storage_options, name)
static const struct key {
    const char *name;
    enum kind kind;
    unsigned services; /* that can honour it */
    size_t field;
} keys[] = {
    {"key", TEXT, SERVICE_S3, FIELD(key)},
    {"aws_access_key_id", TEXT, SERVICE_S3, FIELD(key)},
    {"secret", TEXT, SERVICE_S3, FIELD(secret)},
    {"aws_secret_access_key", TEXT, SERVICE_S3, FIELD(secret)},
    {"aws_session_token", TEXT, SERVICE_S3, FIELD(aws_token)},
    {"profile", TEXT, SERVICE_S3, FIELD(profile)},
    {"profile_name", TEXT, SERVICE_S3, FIELD(profile)},
    {"username", TEXT, SERVICE_S3, FIELD(key)},
    {"password", TEXT, SERVICE_S3, FIELD(secret)},
    {"use_ssl", SWITCH, SERVICE_S3, FIELD(use_ssl)},
    {"s3_additional_kwargs", S3_PARAMETERS, SERVICE_S3, 0},
    {"signature_version", ONLY_V4, SERVICE_S3, 0},
    {"region", TEXT, SERVICE_S3, FIELD(region)},
    {"region_name", TEXT, SERVICE_S3, FIELD(region)},
    {"addressing_style", TEXT, SERVICE_S3, FIELD(addressing_style)},
    {"token", TEXT, SERVICE_S3 | SERVICE_GOOGLE, FIELD(token)},
    {"requester_pays", FLAG_OR_PROJECT, SERVICE_S3 | SERVICE_GOOGLE, FIELD(requester_pays)},
    {"project", TEXT, SERVICE_GOOGLE, FIELD(project)},
    {"access_token", TEXT, SERVICE_GOOGLE, FIELD(google_token)},
    {"access", UNNEEDED, SERVICE_GOOGLE, 0},
    {"bearer_token", TEXT, SERVICE_AZURE, FIELD(azure_token)},
    {"account_key", FOR_PYTHON, SERVICE_AZURE, 0},
    {"account_host", FOR_PYTHON, SERVICE_AZURE, 0},
    {"connection_string", FOR_PYTHON, SERVICE_AZURE, 0},
    {"tenant_id", FOR_PYTHON, SERVICE_AZURE, 0},
    {"client_id", FOR_PYTHON, SERVICE_AZURE, 0},
    {"client_secret", FOR_PYTHON, SERVICE_AZURE, 0},
    {"account_name", TEXT, SERVICE_AZURE | SERVICE_WEB, FIELD(account_name)},
    {"sas_token", SIGNATURE, SERVICE_AZURE | SERVICE_WEB, FIELD(sas_token)},
    {"credential", SIGNATURE, SERVICE_AZURE | SERVICE_WEB, FIELD(sas_token)},
    {"endpoint_url", TEXT, ANY_SERVICE, FIELD(endpoint_url)},
    {"anon", FLAG, ANY_SERVICE, FIELD(is_anonymous)},
    {"headers", HEADERS, ANY_SERVICE, FIELD(headers)},
    {"ca_bundle", TEXT, ANY_SERVICE, FIELD(ca_bundle)},
    {"verify", TEXT_OR_TRUE, ANY_SERVICE, FIELD(ca_bundle)},
    {"proxy", TEXT, ANY_SERVICE, FIELD(proxy)},
    {"timeout", SECONDS, ANY_SERVICE, FIELD(timeout_seconds)},
    {"connect_timeout", SECONDS, ANY_SERVICE, FIELD(timeout_seconds)},
    {"connection_timeout", SECONDS, ANY_SERVICE, FIELD(timeout_seconds)},
    {"read_timeout", SECONDS, ANY_SERVICE, FIELD(timeout_seconds)},
    {"requests_timeout", SECONDS, ANY_SERVICE, FIELD(timeout_seconds)},
    {"proxies", PROXIES, ANY_SERVICE, FIELD(proxy)},
    {"expires", TIME, ANY_SERVICE, FIELD(expires)},
    {"version_aware", ONLY_FALSE, ANY_SERVICE, 0},
    {"use_accelerate_endpoint", ONLY_FALSE, SERVICE_S3, 0},
    {"use_dualstack_endpoint", ONLY_FALSE, SERVICE_S3, 0},
    {"use_fips_endpoint", ONLY_FALSE, SERVICE_S3, 0},
    {"max_attempts", COUNT, ANY_SERVICE, FIELD(retries)},
    {"total_max_attempts", ATTEMPTS, ANY_SERVICE, FIELD(retries)},
    {"retries", COUNT, ANY_SERVICE, FIELD(retries)},
    {"immutable", FLAG, ANY_SERVICE, FIELD(is_immutable)},
    {"consolidated", SWITCH, ANY_SERVICE, FIELD(consolidated)},
    {"trusted_hosts", UNNEEDED, ANY_SERVICE, 0}, /* for Python, of kerchunk's references */
    {"client_kwargs", NESTED, ANY_SERVICE, 0},
    {"config_kwargs", NESTED, ANY_SERVICE, 0},
    {"s3", NESTED, ANY_SERVICE, 0},
    /* Set by the Python package, which has read the variable and asked the libraries. */
    {"_from_environment", UNNEEDED, ANY_SERVICE, 0},
    {"_key_found", FLAG, ANY_SERVICE, FIELD(is_key_found)},
    {"_searched", FLAG, ANY_SERVICE, FIELD(is_searched)},
};

/* These tune how fsspec and botocore cache, connect and check, and change no result. */
static const char *const unneeded[] = {"assume_container_exists",
                                       "asynchronous",
                                       "block_size",
                                       "blocksize",
                                       "cache_regions",
                                       "cache_timeout",
                                       "cache_type",
                                       "consistency",
                                       "default_block_size",
                                       "default_cache_type",
                                       "default_fill_cache",
                                       "default_location",
                                       "fixed_upload_size",
                                       "listings_expiry_time",
                                       "max_concurrency",
                                       "max_paths",
                                       "max_pool_connections",
                                       "skip_instance_cache",
                                       "tcp_keepalive",
                                       "use_listings_cache",
                                       "connector_args",
                                       "defaults_mode",
                                       "disable_request_compression",
                                       "inject_host_prefix",
                                       "parameter_validation",
                                       "payload_signing_enabled",
                                       "request_checksum_calculation",
                                       "request_min_compression_size_bytes",
                                       "response_checksum_validation",
                                       "user_agent",
                                       "user_agent_appid",
                                       "user_agent_extra"};

static duct_status fail_type(const char *name, const char *wanted, duct_error *error) {
    return FAIL(error, DUCT_ERROR_ARGUMENT, "the storage option '%s' must be %s", name, wanted);
}

static duct_status keep_text(struct storage_options *options, const char **field, const char *text,
                             duct_error *error) {
    *field = text ? arena_copy_text(&options->arena, text, strlen(text)) : NULL;
    return *field ? DUCT_OK : fail_memory(error);
}

/* A line break would start another header. */
static const char *line_of(json_object *value) {
    const char *text = json_object_get_string(value);
    return json_object_is_type(value, json_type_string) && !strpbrk(text, "\r\n") ? text : NULL;
}

static duct_status take_headers(struct storage_options *options, json_object *headers,
                                duct_error *error) {
    if (!json_object_is_type(headers, json_type_object))
        return fail_type("headers", "a mapping", error);
    struct bytes lines = {0};
    bytes_add_text(&lines, options->headers ? options->headers : "");
    duct_status status = DUCT_OK;
    struct json_object_iter entry;
    json_object_object_foreachC(headers, entry) {
        if (!line_of(entry.val) || strpbrk(entry.key, ": \r\n"))
            status = fail_type("headers", "a mapping of names to lines of text", error);
        else
            bytes_print(&lines, "%s: %s\n", entry.key, line_of(entry.val));
    }
    if (!status)
        status = keep_text(options, &options->headers, bytes_text(&lines), error);
    bytes_free(&lines);
    return status;
}

/* s3fs passes these to botocore, which sends them as headers. */
static duct_status take_s3_parameters(struct storage_options *options, json_object *parameters,
                                      duct_error *error) {
    static const char *const names[][2] = {
        {"ACL", "x-amz-acl"},
        {"BucketKeyEnabled", "x-amz-server-side-encryption-bucket-key-enabled"},
        {"ExpectedBucketOwner", "x-amz-expected-bucket-owner"},
        {"SSEKMSKeyId", "x-amz-server-side-encryption-aws-kms-key-id"},
        {"ServerSideEncryption", "x-amz-server-side-encryption"},
        {"StorageClass", "x-amz-storage-class"},
        {"Tagging", "x-amz-tagging"}};
    struct bytes lines = {0};
    bytes_add_text(&lines, options->headers ? options->headers : "");
    int count = 0;
    for (size_t index = 0; index < COUNT_OF(names); index++) {
        json_object *value = json_object_object_get(parameters, names[index][0]);
        if (line_of(value) || json_object_is_type(value, json_type_boolean)) {
            bytes_print(&lines, "%s: %s\n", names[index][1], json_object_get_string(value));
            count++;
        }
    }
    duct_status status =
        json_object_is_type(parameters, json_type_object) &&
                count == json_object_object_length(parameters)
            ? keep_text(options, &options->headers, bytes_text(&lines), error)
            : fail_type(
                  "s3_additional_kwargs",
                  "a mapping of ACL, BucketKeyEnabled, ExpectedBucketOwner, SSEKMSKeyId, "
                  "ServerSideEncryption, StorageClass or Tagging; give any other in 'headers'",
                  error);
    bytes_free(&lines);
    return status;
}

/* botocore has one for each scheme. */
static duct_status take_proxies(struct storage_options *options, json_object *proxies,
                                duct_error *error) {
    json_object *secure = json_object_object_get(proxies, "https");
    json_object *plain = json_object_object_get(proxies, "http");
    if (!json_object_is_type(proxies, json_type_object) ||
        (plain && !json_object_equal(plain, secure)) || (secure && !line_of(secure)))
        return fail_type("proxies", "a mapping with a proxy for 'https', and no other for 'http'",
                         error);
    return keep_text(options, &options->proxy, secure ? line_of(secure) : "", error);
}

static duct_status take_number(void *field, const struct key *key, json_object *value,
                               duct_error *error) {
    bool is_whole = json_object_is_type(value, json_type_int);
    double number = is_whole || json_object_is_type(value, json_type_double)
                        ? json_object_get_double(value)
                        : -1;
    switch (key->kind) {
    case SECONDS: /* one limit serves for connecting and for reading, so the longest holds */
        *(double *)field = fmax(*(double *)field, number);
        return number > 0 ? DUCT_OK : fail_type(key->name, "a positive number of seconds", error);
    case TIME:
        *(double *)field = number;
        return number > 0 || (line_of(value) && storage_options_read_time(line_of(value), field))
                   ? DUCT_OK
                   : fail_type(key->name, "a time in ISO 8601, or in seconds since 1970", error);
    default:
        if (!is_whole || number < 0 || number > (double)MOST_RETRIES)
            return fail_type(key->name, "a whole number from 0 to 1000", error);
        *(unsigned *)field = (unsigned)number - (key->kind == ATTEMPTS && number > 0);
        return DUCT_OK;
    }
}

static duct_status take(struct storage_options *options, const struct key *key, json_object *value,
                        duct_error *error) {
    void *field = (char *)options + key->field;
    if (key->kind == TEXT_OR_TRUE && json_object_is_type(value, json_type_boolean))
        return json_object_get_boolean(value)
                   ? DUCT_OK
                   : fail_type(key->name,
                               "true, or a file of trusted certificates; checking them cannot be "
                               "turned off",
                               error);
    /* An account's key must never be put into a URL. */
    if (key->kind == SIGNATURE && line_of(value) && *line_of(value) &&
        !url_has_azure_signature(line_of(value)))
        return fail_type(
            key->name,
            "a SAS token; an account's key cannot be used, except from Python with an Azure URL",
            error);
    switch (key->kind) {
    case TEXT:
    case TEXT_OR_TRUE:
    case SIGNATURE:
        if (!line_of(value))
            return fail_type(key->name, "one line of text", error);
        return *line_of(value) ? keep_text(options, field, line_of(value), error) : DUCT_OK;
    case FLAG:
    case FLAG_OR_PROJECT:
    case SWITCH:
        if (key->kind == SWITCH)
            *(duct_switch *)field = json_object_get_boolean(value) ? DUCT_ON : DUCT_OFF;
        else
            *(bool *)field = json_object_get_boolean(value);
        if (key->kind == FLAG_OR_PROJECT && line_of(value) && *line_of(value))
            return keep_text(options, &options->project, line_of(value), error);
        return json_object_is_type(value, json_type_boolean)
                   ? DUCT_OK
                   : fail_type(key->name, "true or false", error);
    case SECONDS:
    case TIME:
    case COUNT:
    case ATTEMPTS:
        return take_number(field, key, value, error);
    case PROXIES:
        return take_proxies(options, value, error);
    case ONLY_FALSE:
        return json_object_get_boolean(value) ? fail_type(key->name, "false", error) : DUCT_OK;
    case ONLY_V4:
        return line_of(value) && (!strcmp(line_of(value), "s3v4") || !strcmp(line_of(value), "v4"))
                   ? DUCT_OK
                   : fail_type(key->name, "s3v4", error);
    case HEADERS:
        return take_headers(options, value, error);
    default:
        return DUCT_OK;
    }
}

static duct_status check_service(struct storage_options *options, const struct key *key,
                                 unsigned services, duct_error *error) {
    unsigned owner = key->services & ~(unsigned)SERVICE_WEB;
    options->owners |= owner & (owner - 1) ? 0 : owner;
    if (key->kind == FOR_PYTHON && key->services & services)
        return FAIL(error, DUCT_ERROR_ARGUMENT,
                    "the storage option '%s' can be used only from Python; give 'sas_token' or "
                    "'bearer_token' instead",
                    key->name);
    if (key->services & services || options->is_from_environment)
        return DUCT_OK;
    char names[128] = "";
    for (const struct service *const *service = all_services; *service; service++)
        if (owner & (*service)->bit)
            snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
                     *names ? " and " : "", (*service)->name);
    return FAIL(error, DUCT_ERROR_ARGUMENT,
                "the storage option '%s' is only for %s, and cannot be used with this URL%s",
                key->name, names,
                key->field == FIELD(token) ? "; give a bearer token in 'headers'" : "");
}

static duct_status take_all(struct storage_options *options, json_object *object, unsigned services,
                            duct_error *error) {
    if (!json_object_is_type(object, json_type_object))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the storage options must be a JSON object");
    struct json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        const struct key *key = keys;
        while (key < keys + COUNT_OF(keys) && strcmp(key->name, entry.key) != 0)
            key++;
        if (!entry.val || is_among(entry.key, unneeded, COUNT_OF(unneeded)))
            continue;
        if (key == keys + COUNT_OF(keys))
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "'%.40s' is no storage option; there are key, secret, token, profile, "
                        "region, endpoint_url, addressing_style, anon, requester_pays, "
                        "project, account_name, sas_token, bearer_token, expires, headers, "
                        "ca_bundle, proxy, timeout, "
                        "retries, immutable and consolidated",
                        entry.key);
        bool is_botocores =
            strcmp(key->name, "retries") == 0 && json_object_is_type(entry.val, json_type_object);
        if (is_botocores)
            json_object_object_del(entry.val, "mode"); /* of its pauses */
        duct_status status = key->kind == NESTED || is_botocores
                                 ? take_all(options, entry.val, services, error)
                                 : take(options, key, entry.val, error);
        if (!status && json_object_get_boolean(entry.val)) /* neither false nor empty */
            status = check_service(options, key, services, error);
        if (!status && key->kind == S3_PARAMETERS && services & SERVICE_S3)
            status = take_s3_parameters(options, entry.val, error);
        if (status)
            return status;
    }
    return DUCT_OK;
}

/* Such options say nothing of how to reach it, so they add to those of the environment. */
static bool only_describes_store(json_object *given) {
    int count = json_object_object_get_ex(given, "immutable", NULL) +
                json_object_object_get_ex(given, "consolidated", NULL);
    return count && count == json_object_object_length(given);
}

static duct_status take_text(struct storage_options *options, const char *json, unsigned services,
                             duct_error *error) {
    json_object *given = json_tokener_parse(json ? json : "{}");
    options->is_from_environment = !json || only_describes_store(given);
    const char *text =
        options->is_from_environment ? from_environment("TENSORDUCT_STORAGE_OPTIONS") : NULL;
    options->is_from_environment |= json_object_object_get_ex(given, "_from_environment", NULL);
    json_object *common = json_tokener_parse(text ? text : "{}");
    duct_status status = take_all(options, common, services, error);
    if (!status)
        status = take_all(options, given, services, error);
    json_object_put(common);
    json_object_put(given);
    return status;
}

/* Fresh credentials for a server of one's own must not go to the cloud for want of its name. */
static void keep_destination(struct storage_options *options, const struct storage_options *old) {
    options->endpoint_url = options->endpoint_url ? options->endpoint_url : old->endpoint_url;
    options->account_name = options->account_name ? options->account_name : old->account_name;
}

duct_status storage_options_make(const char *json, unsigned services,
                                 const struct storage_options *renewed,
                                 struct storage_options **result, duct_error *error) {
    struct storage_options *options = malloc(sizeof *options);
    if (!options)
        return fail_memory(error);
    *options = (struct storage_options){.retries = DEFAULT_RETRIES};
    duct_status status = take_text(options, json, services, error);
    if (options->timeout_seconds <= 0)
        options->timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
    if (renewed)
        keep_destination(options, renewed);
    if (!status)
        status = options_assign(options, services, error);
    if (status)
        storage_options_free(options);
    else
        *result = options;
    return status;
}

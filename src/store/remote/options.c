#include "store/remote/options.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/settings.h"
#include "store/remote/aws_settings.h"
#include "store/url.h"

#include <json.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_TIMEOUT_SECONDS 30.0
enum { DEFAULT_RETRIES = 8, MOST_RETRIES = 1000 };

enum kind { TEXT, TEXT_OR_TRUE, SIGNATURE, FLAG, SECONDS, COUNT, HEADERS, NESTED, IGNORED };

/* The names are those of fsspec's file systems and of boto3. */
#define FIELD(name) offsetof(struct storage_options, name)
static const struct key {
    const char *name;
    enum kind kind;
    size_t field;
} keys[] = {
    {"key", TEXT, FIELD(key)},
    {"aws_access_key_id", TEXT, FIELD(key)},
    {"secret", TEXT, FIELD(secret)},
    {"aws_secret_access_key", TEXT, FIELD(secret)},
    {"token", TEXT, FIELD(token)},
    {"aws_session_token", TEXT, FIELD(token)},
    {"profile", TEXT, FIELD(profile)},
    {"region", TEXT, FIELD(region)},
    {"region_name", TEXT, FIELD(region)},
    {"endpoint_url", TEXT, FIELD(endpoint_url)},
    {"addressing_style", TEXT, FIELD(addressing_style)},
    {"anon", FLAG, FIELD(is_anonymous)},
    {"requester_pays", FLAG, FIELD(requester_pays)},
    {"account_name", TEXT, FIELD(account_name)},
    {"sas_token", SIGNATURE, FIELD(sas_token)},
    {"credential", SIGNATURE, FIELD(sas_token)},
    {"headers", HEADERS, FIELD(headers)},
    {"ca_bundle", TEXT, FIELD(ca_bundle)},
    {"verify", TEXT_OR_TRUE, FIELD(ca_bundle)},
    {"proxy", TEXT, FIELD(proxy)},
    {"timeout", SECONDS, FIELD(timeout_seconds)},
    {"retries", COUNT, FIELD(retries)},
    {"client_kwargs", NESTED, 0},
    {"config_kwargs", NESTED, 0},
    {"s3", NESTED, 0},
    {"asynchronous", IGNORED, 0},
    {"default_cache_type", IGNORED, 0},
    {"default_fill_cache", IGNORED, 0},
    {"skip_instance_cache", IGNORED, 0},
    {"use_listings_cache", IGNORED, 0},
};

static duct_status take_all(struct storage_options *options, json_object *object,
                            duct_error *error);

static duct_status fail_type(const char *name, const char *wanted, duct_error *error) {
    return FAIL(error, DUCT_ERROR_ARGUMENT, "the storage option '%s' must be %s", name, wanted);
}

static duct_status keep_text(struct storage_options *options, const char **field, const char *text,
                             duct_error *error) {
    *field = text ? arena_copy_text(&options->arena, text, strlen(text)) : NULL;
    return *field ? DUCT_OK : FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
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

static duct_status take(struct storage_options *options, const struct key *key, json_object *value,
                        duct_error *error) {
    void *field = (char *)options + key->field;
    bool is_whole = json_object_is_type(value, json_type_int);
    double number = is_whole || json_object_is_type(value, json_type_double)
                        ? json_object_get_double(value)
                        : -1;
    if (key->kind == TEXT_OR_TRUE && json_object_is_type(value, json_type_boolean) &&
        json_object_get_boolean(value))
        return DUCT_OK;
    /* An account's key must never be put into a URL. */
    if (key->kind == SIGNATURE && line_of(value) && *line_of(value) &&
        !url_has_azure_signature(line_of(value)))
        return fail_type(key->name, "a SAS token; an account's key cannot be used", error);
    switch (key->kind) {
    case TEXT:
    case TEXT_OR_TRUE:
    case SIGNATURE:
        if (!line_of(value))
            return fail_type(key->name, "one line of text", error);
        return *line_of(value) ? keep_text(options, field, line_of(value), error) : DUCT_OK;
    case FLAG:
        *(bool *)field = json_object_get_boolean(value);
        return json_object_is_type(value, json_type_boolean)
                   ? DUCT_OK
                   : fail_type(key->name, "true or false", error);
    case SECONDS:
        *(double *)field = number;
        return number > 0 ? DUCT_OK : fail_type(key->name, "a positive number of seconds", error);
    case COUNT:
        if (!is_whole || number < 0 || number > (double)MOST_RETRIES)
            return fail_type(key->name, "a whole number from 0 to 1000", error);
        *(unsigned *)field = (unsigned)number;
        return DUCT_OK;
    case HEADERS:
        return take_headers(options, value, error);
    default:
        return key->kind == NESTED ? take_all(options, value, error) : DUCT_OK;
    }
}

static duct_status take_all(struct storage_options *options, json_object *object,
                            duct_error *error) {
    if (!json_object_is_type(object, json_type_object))
        return FAIL(error, DUCT_ERROR_ARGUMENT, "the storage options must be a JSON object");
    struct json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        const struct key *key = keys;
        while (key < keys + COUNT_OF(keys) && strcmp(key->name, entry.key) != 0)
            key++;
        if (!entry.val)
            continue;
        if (key == keys + COUNT_OF(keys))
            return FAIL(error, DUCT_ERROR_ARGUMENT,
                        "'%.40s' is no storage option; there are key, secret, token, profile, "
                        "region, endpoint_url, addressing_style, anon, requester_pays, "
                        "account_name, sas_token, "
                        "headers, ca_bundle, proxy, timeout and retries",
                        entry.key);
        duct_status status = take(options, key, entry.val, error);
        if (status)
            return status;
    }
    return DUCT_OK;
}

duct_status storage_options_make(const char *json, bool is_for_s3, struct storage_options **result,
                                 duct_error *error) {
    struct storage_options *options = malloc(sizeof *options);
    if (!options)
        return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
    *options = (struct storage_options){.timeout_seconds = DEFAULT_TIMEOUT_SECONDS,
                                        .retries = DEFAULT_RETRIES};
    json = json ? json : from_environment("TENSORDUCT_STORAGE_OPTIONS");
    json_object *object = json_tokener_parse(json ? json : "{}");
    duct_status status = take_all(options, object, error);
    json_object_put(object);
    if (!status && is_for_s3)
        status = aws_settings_complete(options, error);
    if (status)
        storage_options_free(options);
    else
        *result = options;
    return status;
}

bool storage_options_have_same_secrets(const struct storage_options *first,
                                       const struct storage_options *second) {
    const char *const pairs[][2] = {{first->key, second->key},
                                    {first->secret, second->secret},
                                    {first->token, second->token},
                                    {first->aws_token, second->aws_token},
                                    {first->sas_token, second->sas_token},
                                    {first->headers, second->headers}};
    for (size_t index = 0; index < COUNT_OF(pairs); index++)
        if (strcmp(pairs[index][0] ? pairs[index][0] : "",
                   pairs[index][1] ? pairs[index][1] : "") != 0)
            return false;
    return true;
}

void storage_options_free(struct storage_options *options) {
    for (struct storage_options *replaced; options; options = replaced) {
        replaced = options->replaced;
        arena_free(&options->arena);
        free(options);
    }
}

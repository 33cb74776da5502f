#include "store/services/azure.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings.h"
#include "store/path.h"
#include "store/services/credentials.h"

#include <string.h>
#include <strings.h>
#include <time.h>

#define AZURE_BLOB_HOST ".blob.core.windows.net"
/* Without one, Azure answers as in 2009, when ranges and ETags were not yet as HTTP has them. */
#define AZURE_VERSION "2021-08-06"

/* A whole host may be in another of Azure's clouds, where the same account name is somebody else.
 */
static void add_account(struct bytes *url, const char *name) {
    int length = (int)strcspn(name, "/?#@"), account = (int)strcspn(name, "./?#@:");
    if (name[account] != '.')
        bytes_print(url, "https://%.*s" AZURE_BLOB_HOST, account, name);
    else if (strncasecmp(name + account, ".dfs.", 5) == 0)
        bytes_print(url, "https://%.*s.blob.%.*s", account, name, length - account - 5,
                    name + account + 5);
    else
        bytes_print(url, "https://%.*s", length, name);
}

static const char *account_of_environment(void) {
    const char *name = from_environment("AZURE_STORAGE_ACCOUNT_NAME");
    return name ? name : from_environment("AZURE_STORAGE_ACCOUNT");
}

/* The host is "container", or "container@account.dfs.core.windows.net". */
static duct_status add_base(const struct target *target, struct bytes *url, duct_error *error) {
    struct url_part container = target->url.host;
    const char *at = memchr(container.text, '@', (size_t)container.length);
    const char *name = at ? at + 1 : target->options->account_name;
    name = name ? name : account_of_environment();
    if (at)
        container.length = (int)(at - container.text);
    if (target->options->endpoint_url)
        service_add_endpoint(url, target->options->endpoint_url);
    else if (name)
        add_account(url, name);
    else
        return FAIL(error, DUCT_ERROR_ARGUMENT, "this needs the storage option 'account_name'");
    service_add_bucket(url, container);
    return DUCT_OK;
}

/* These choose among a blob's versions, and are no part of a token. */
static void add_version(struct bytes *url, const char *query) {
    for (size_t length; *query; query += length + (query[length] == '&')) {
        length = strcspn(query, "&");
        if (!strncasecmp(query, "versionid=", strlen("versionid=")) ||
            !strncasecmp(query, "snapshot=", strlen("snapshot=")))
            service_add_query(url, query, length);
    }
}

static bool is_host_of_azure(struct url_part host) {
    return url_part_ends_with(host, ".core.windows.net") ||
           url_part_ends_with(host, ".core.chinacloudapi.cn") ||
           url_part_ends_with(host, ".core.usgovcloudapi.net");
}

/* Whether an Azure URL may get a token of `account`, which is NULL if that is not known. The URL
 * may name any host, and a token from the environment was not given with that in mind. */
static bool is_in_account(const struct storage_options *options, const struct url *url,
                          const char *account, bool is_from_environment) {
    const char *at = memchr(url->host.text, '@', (size_t)url->host.length);
    const char *name = at ? at + 1 : url_is_web(url) ? url->host.text : options->account_name;
    if (!name)
        return true;
    struct url_part host = {name, (int)strcspn(name, "/?#@")};
    size_t length = strcspn(name, "./?#@:");
    if (account && (strcspn(account, ".") != length || strncasecmp(account, name, length) != 0))
        return false;
    return !is_from_environment || name == options->account_name || name[length] != '.' ||
           is_host_of_azure(host);
}

bool azure_takes_sas_token(const struct storage_options *options, const struct given_path *given) {
    struct url url = url_split(given->path);
    const char *endpoint = options->endpoint_url;
    if (service_of(&url) == &azure_service)
        return is_in_account(options, &url, options->account_name, options->is_from_environment);
    if (!url_is_web(&url))
        return false;
    if (endpoint && store_is_url(endpoint) && url_has_same_host(endpoint, given->path))
        return options->owners == SERVICE_AZURE;
    return !options->is_from_environment && url_has_azure_signature(given->query);
}

static bool looks_secret(const char *query) {
    return strcasestr(query, "sig") || strcasestr(query, "token") || strcasestr(query, "key") ||
           strcasestr(query, "auth");
}

/* A token among the options may be a renewal of the URL's own. */
void azure_add_queries(const struct target *target, const char *fallback, struct address *address) {
    const char *own = target->given->query, *token = target->options->sas_token;
    if (!token || !azure_takes_sas_token(target->options, target->given))
        token = fallback;
    token = token && *token == '?' ? token + 1 : token;
    if (token && url_has_azure_signature(own))
        add_version(&address->url, own);
    else
        service_add_query(&address->url, own, strlen(own));
    service_add_query(&address->url, token, token ? strlen(token) : 0);
    address->secret_query = token ? token : looks_secret(own) ? own : NULL;
}

/* NULL if there is none for this URL. */
static const char *sas_of_environment(const struct storage_options *options,
                                      const struct given_path *given, const struct url *url) {
    return !*given->query && !options->is_anonymous && !options->azure_token &&
                   is_in_account(options, url, account_of_environment(), true)
               ? from_environment("AZURE_STORAGE_SAS_TOKEN")
               : NULL;
}

/* Such a token is good for all of its owner's accounts, so only Azure may see it, and only by TLS,
 * unless the options name another server. */
static bool may_get_bearer_token(const struct storage_options *options,
                                 const struct given_path *given, const struct url *url) {
    return service_of(url) == &azure_service && !url_part_is(url->scheme, "http") &&
           is_in_account(options, url, NULL, true) && !url_has_azure_signature(given->query) &&
           !(options->sas_token && azure_takes_sas_token(options, given));
}

/* The name of a variable that sets up an identity for this URL; or NULL. */
static const char *identity_of_environment(const struct storage_options *options,
                                           const struct url *url) {
    static const char *const variables[] = {"AZURE_STORAGE_ACCOUNT_KEY",
                                            "AZURE_STORAGE_CONNECTION_STRING",
                                            "AZURE_STORAGE_CLIENT_SECRET",
                                            "AZURE_CLIENT_SECRET",
                                            "AZURE_CLIENT_CERTIFICATE_PATH",
                                            "AZURE_FEDERATED_TOKEN_FILE",
                                            "IDENTITY_ENDPOINT",
                                            "MSI_ENDPOINT"};
    enum { FOR_ONE_ACCOUNT = 2 };
    size_t first =
        is_in_account(options, url, account_of_environment(), true) ? 0 : FOR_ONE_ACCOUNT;
    for (size_t index = first; index < COUNT_OF(variables); index++)
        if (from_environment(variables[index]))
            return variables[index];
    return NULL;
}

duct_status azure_check_identity(const struct storage_options *options,
                                 const struct given_path *given, duct_error *error) {
    struct url url = url_split(given->path);
    if (service_of(&url) != &azure_service || url_has_azure_signature(given->query))
        return DUCT_OK;
    if (!may_get_bearer_token(options, given, &url))
        return options->azure_token && !options->sas_token && !options->is_from_environment
                   ? FAIL(error, DUCT_ERROR_ARGUMENT,
                          "a bearer token is sent only to Azure's hosts by HTTPS, or to the "
                          "storage option 'endpoint_url'")
                   : DUCT_OK;
    const char *variable = identity_of_environment(options, &url);
    if (!variable || options->azure_token || options->is_anonymous || options->is_searched ||
        credentials_are_in_headers(options) || sas_of_environment(options, given, &url))
        return DUCT_OK;
    return credentials_fail_without_library(
        variable, "azure", "give the storage option 'sas_token' or 'bearer_token'", error);
}

/* Azure wants a date with it. strftime would follow the program's locale. */
static void add_bearer_token(const char *token, struct bytes *headers) {
    static const char days[][4] = {"Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"};
    static const char months[][4] = {"Jan", "Feb", "Mar", "Apr", "May", "Jun",
                                     "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"};
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    bytes_print(headers, "Authorization: Bearer %s\nx-ms-date: %s, %02d %s %d %02d:%02d:%02d GMT\n",
                token, days[now.tm_wday], now.tm_mday, months[now.tm_mon], now.tm_year + 1900,
                now.tm_hour, now.tm_min, now.tm_sec);
}

static void authorize(const struct target *target, struct address *address) {
    const struct storage_options *options = target->options;
    azure_add_queries(target, sas_of_environment(options, target->given, &target->url), address);
    if (options->azure_token && may_get_bearer_token(options, target->given, &target->url))
        add_bearer_token(options->azure_token, &address->headers);
    service_add_headers(target, &address->headers);
    bytes_add_text(&address->headers, "x-ms-version: " AZURE_VERSION "\n");
}

static const struct listing_dialect listing = {
    .query_start = "?comp=list&restype=container&",
    .page_parameter = "marker=",
    .before_prefix = "",
};

/* Azure's only CRC is one of 64 bits that ISA-L has from 2.31 on, so blocks carry MD5. */
static const struct upload_dialect upload = {
    .if_absent = "If-None-Match: *",
    .if_version = "If-Match: ",
    .writer_header = "x-ms-meta-tensorduct: ",
    .put_headers = "x-ms-blob-type: BlockBlob\n",
};

const struct service azure_service = {
    .bit = SERVICE_AZURE,
    .name = "Azure",
    .schemes = {"az", "abfs", "abfss"},
    .web_host_ending = AZURE_BLOB_HOST,
    .lacks_suffix_ranges = true,
    .listing = &listing,
    .upload = &upload,
    .add_base = add_base,
    .authorize = authorize,
};

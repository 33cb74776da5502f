/* The URLs of cloud requests, and the parsing of listings. No connection is made. */
#include "support.h"

#include "store/http/context.h"
#include "store/http/listing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `name` is added to the path that is opened. */
static void assert_address(const char *given, const char *options, const char *name,
                           const char *page, const char *expected) {
    struct remote *remote = NULL;
    duct_open_options open_options = {sizeof open_options, .storage_options = options};
    assert_ok(remote_create(&given, 1, &open_options, &remote, &last_error));
    char *path =
        name ? store_path_inside(remote_path(remote, 0), name) : strdup(remote_path(remote, 0));
    struct address address;
    assert_ok(remote_address(remote, remote->options, path, &(struct operation){.page = page},
                             &address, &last_error));
    assert_null(strstr(path, "hidden"));
    assert_string_equal(address.url.data, expected);
    address_free(&address);
    free(path);
    remote_destroy(remote);
}

static void s3_and_google(void **state) {
    (void)state;
    assert_address("s3://b-1/a b/c?#%.bin", "{}", NULL, NULL,
                   "https://b-1.s3.us-east-1.amazonaws.com/a%20b/c%3F%23%25.bin");
    assert_address("s3://b.c/x", "{\"region\":\"cn-north-1\"}", "é", NULL,
                   "https://s3.cn-north-1.amazonaws.com.cn/b.c/x/%C3%A9");
    assert_address("s3://b", "{}", NULL, "",
                   "https://b.s3.us-east-1.amazonaws.com/?delimiter=%2F&list-type=2&prefix=");
    assert_address("s3://b/x y", "{\"endpoint_url\":\"store:9000/\"}", NULL, "1+/=",
                   "https://store:9000/b/"
                   "?continuation-token=1%2B%2F%3D&delimiter=%2F&list-type=2&prefix=x%20y%2F");
    assert_address(
        "s3://b/x",
        "{\"endpoint_url\":\"http://"
        "store:9\",\"config_kwargs\":{\"s3\":{\"addressing_style\":\"virtual\"}},\"verify\":true}",
        NULL, NULL, "http://b.store:9/x");
    assert_address("s3://b/x", "{\"addressing_style\":\"path\"}", NULL, NULL,
                   "https://s3.us-east-1.amazonaws.com/b/x");
    assert_address("gs://b/x/", "{}", "0.0", NULL, "https://storage.googleapis.com/b/x/0.0");
}

static void azure_and_the_web(void **state) {
    (void)state;
    assert_address("abfs://c/x.zarr", "{\"account_name\":\"a\",\"credential\":\"?sig=hidden\"}",
                   "0", NULL, "https://a.blob.core.windows.net/c/x.zarr/0?sig=hidden");
    assert_address("abfss://c@a.dfs.core.windows.net/x", "{}", NULL, NULL,
                   "https://a.blob.core.windows.net/c/x");
    assert_address("https://a.blob.core.windows.net/c/x%20y?sig=hidden%2B", "{}", "g", "m",
                   "https://a.blob.core.windows.net/c?comp=list&restype=container&marker=m&"
                   "delimiter=%2F&prefix=x%20y%2Fg%2F&sig=hidden%2B");
    assert_address("https://a.blob.core.windows.net/c/x?sig=hidden", "{\"sas_token\":\"sig=new\"}",
                   NULL, NULL, "https://a.blob.core.windows.net/c/x?sig=new");
    assert_address("HTTP://me:hidden@site:81/a%20b c?k=hidden#part", "{}", "%20", NULL,
                   "HTTP://site:81/a%20b%20c/%2520?k=hidden");
    assert_address("abfs://c@a.dfs.core.chinacloudapi.cn/x", "{}", NULL, NULL,
                   "https://a.blob.core.chinacloudapi.cn/c/x");
    assert_address("az://c@a/x?versionid=1&sv=1&sig=hidden&snapshot=2",
                   "{\"sas_token\":\"sig=new\"}", NULL, NULL,
                   "https://a.blob.core.windows.net/c/x?versionid=1&snapshot=2&sig=new");
}

/* Asserts which credentials would be sent, or "" for none. Each credential contains "secret". */
static void assert_sent(const char *given, const char *options, const char *expected) {
    struct remote *remote = NULL;
    duct_open_options open_options = {sizeof open_options, .storage_options = options};
    assert_ok(remote_create(&given, 1, &open_options, &remote, &last_error));
    struct address address;
    assert_ok(remote_address(remote, remote->options, remote_path(remote, 0), NULL, &address,
                             &last_error));
    struct bytes all = {0}, sent = {0};
    bytes_print(&all, "%s\n%s", address.url.data, address.headers.data);
    for (const char *at = bytes_text(&all); (at = strstr(at, "secret-")); at++)
        bytes_print(&sent, "%.*s ", (int)strcspn(at + strlen("secret-"), "/&\n"),
                    at + strlen("secret-"));
    assert_string_equal(bytes_text(&sent), expected);
    bytes_free(&all);
    bytes_free(&sent);
    address_free(&address);
    remote_destroy(remote);
}

static void assert_refused(const char *const *given, size_t count, const char *options,
                           const char *words) {
    struct remote *remote = NULL;
    duct_open_options open_options = {sizeof open_options, .storage_options = options};
    assert_int_equal(remote_create(given, count, &open_options, &remote, &last_error),
                     DUCT_ERROR_ARGUMENT);
    assert_non_null(strstr(last_error.message, words));
    assert_null(strstr(last_error.message, "secret-"));
}

#define AWS_KEY "\"key\":\"secret-key\",\"secret\":\"s\""
#define SAS "\"sas_token\":\"sig=secret-sas\""

static void variables_reach_only_their_own_service(void **state) {
    (void)state;
    setenv("AWS_ACCESS_KEY_ID", "secret-key", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "s", 1);
    setenv("AWS_SESSION_TOKEN", "secret-session", 1);
    setenv("AZURE_STORAGE_SAS_TOKEN", "sig=secret-sas", 1);
    assert_sent("s3://b/x", NULL, "session key ");
    assert_sent("gs://b/x", NULL, "");
    assert_sent("https://site/x", NULL, "");
    assert_sent("az://c@other/x", NULL, "sas ");
    assert_sent("abfs://c@ours.dfs.site.example/x", NULL, "");
    setenv("AZURE_STORAGE_ACCOUNT", "ours", 1);
    assert_sent("az://c/x", NULL, "sas ");
    assert_sent("abfs://c@ours.dfs.core.windows.net/x", NULL, "sas ");
    assert_sent("az://c@other/x", NULL, "");
    assert_sent("az://c/x", "{\"account_name\":\"other\"}", "");
    assert_sent("https://other.blob.core.windows.net/c/x", NULL, "");
    clearenv();
}

static void common_options_reach_only_their_own_service(void **state) {
    (void)state;
    const char *name = "TENSORDUCT_STORAGE_OPTIONS";
    setenv(name, "{" AWS_KEY ",\"token\":\"secret-session\",\"account_name\":\"ours\"," SAS "}", 1);
    assert_sent("s3://b/x", NULL, "session key ");
    assert_sent("s3://b/x", "{\"immutable\":true}", "session key ");
    assert_sent("s3://b/x", "{}", "");
    assert_sent("gs://b/x", NULL, "");
    assert_sent("az://c/x", NULL, "sas ");
    assert_sent("az://c@other/x", NULL, "");
    assert_sent("https://site/x?sig=own", NULL, "");
    setenv(name, "{" AWS_KEY ",\"token\":\"ya29.secret-google\"}", 1);
    assert_sent("s3://b/x", NULL, "key ");
    assert_sent("gs://b/x", NULL, "google ");
    setenv(name, "{" AWS_KEY ",\"endpoint_url\":\"https://site\"," SAS "}", 1);
    assert_sent("https://site/x", NULL, "");
    assert_refused(&(const char *){"az://c/x"}, 1, NULL, "more than one service");
    clearenv();
}

static void given_options_are_honoured_or_refused(void **state) {
    (void)state;
    assert_sent("gs://b/x", "{\"token\":\"secret-google\",\"requester_pays\":\"secret-project\"}",
                "google project ");
    assert_sent("https://site/x?sig=old", "{" SAS "}", "sas ");
    assert_sent("https://site/x", "{\"requester_pays\":false,\"key\":\"\",\"token\":null}", "");
    static const char *const cases[][3] = {
        {"gs://b/x", "{\"aws_session_token\":\"secret-1\"}", "only for S3"},
        {"gs://b/x", "{" AWS_KEY ",\"token\":\"secret-1\"}", "only for S3"},
        {"gs://b/x", "{\"token\":\"IQoJ/secret-+=\"}", "OAuth access token"},
        {"gs://b/x", "{\"token\":\"/keys/secret-1\"}", "OAuth access token"},
        {"gs://b/x", "{\"token\":\"secret-1.json\"}", "OAuth access token"},
        {"gs://b/x", "{\"token\":\"google_default\"}", "OAuth access token"},
        {"gs://b/x", "{\"requester_pays\":true}", "'project'"},
        {"gs://b/x", "{" SAS "}", "only for Azure"},
        {"s3://b/x", "{" AWS_KEY ",\"token\":\"ya29.secret-1\"}", "session token"},
        {"s3://b/x", "{\"aws_session_token\":\"secret-1\"}", "needs its 'key'"},
        {"s3://b/x", "{\"requester_pays\":true}", "needs an access key"},
        {"s3://b/x", "{\"addressing_style\":\"host\"}", "auto, virtual or path"},
        {"az://c/x", "{\"token\":\"secret-1\"}", "in 'headers'"},
        {"az://c@other/x", "{\"account_name\":\"ours\"," SAS "}", "not for this URL"},
        {"https://site/x?k=1", "{" SAS "}", "not for this URL"},
        {"https://site/x", "{\"endpoint_url\":\"https://other\"}", "its own server"},
    };
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        assert_refused(cases[index], 1, cases[index][1], cases[index][2]);
    assert_refused((const char *[]){"s3://b/x", "gs://b/x"}, 2, "{\"endpoint_url\":\"site\"}",
                   "more than one service");
}

static void a_bearer_token_reaches_only_azure(void **state) {
    (void)state;
    const char *options = "{\"bearer_token\":\"secret-bearer\"}";
    assert_sent("az://c@a/x", options, "bearer ");
    assert_sent("https://a.blob.core.windows.net/c/x", options, "bearer ");
    assert_sent("az://c@a/x?sig=secret-own", options, "own ");
    const char *const others[] = {"abfs://c@a.dfs.site.example/x",
                                  "http://a.blob.core.windows.net/c/x"};
    assert_refused(&others[0], 1, options, "only to Azure's hosts");
    assert_refused(&others[1], 1, options, "only to Azure's hosts");
    setenv("TENSORDUCT_STORAGE_OPTIONS", options, 1);
    assert_sent(others[0], NULL, "");
    assert_sent(others[1], NULL, "");
    assert_sent("https://site/x", NULL, "");
    assert_sent("gs://b/x", NULL, "");
    clearenv();
}

static void expiry_times_are_read_in_any_zone(void **state) {
    (void)state;
    static const char *const same[] = {"2030-01-01T00:00:00Z", "2030-01-01 00:00:00",
                                       "2030-01-01T00:00:00UTC", "2030-01-01T05:30:00.25+05:30",
                                       "2029-12-31T23:00:00-0100"};
    double seconds;
    for (size_t index = 0; index < sizeof same / sizeof *same; index++) {
        assert_true(storage_options_read_time(same[index], &seconds));
        assert_int_equal((long)seconds, 1893456000);
    }
    assert_false(storage_options_read_time("2030-01-01", &seconds));
}

static bool give_only_a_key(void *user, char *options, size_t capacity) {
    (void)user;
    return snprintf(options, capacity, "{\"key\":\"fresh\",\"secret\":\"s\"}") > 0;
}

static void renewed_credentials_go_where_the_old_ones_went(void **state) {
    (void)state;
    struct remote *remote = NULL;
    duct_open_options options = {sizeof options,
                                 .storage_options = "{" AWS_KEY ",\"endpoint_url\":\"site\"}",
                                 .on_expired = give_only_a_key};
    assert_ok(remote_create(&(const char *){"s3://b/x"}, 1, &options, &remote, &last_error));
    assert_true(remote_renew(remote, remote->options));
    struct address address;
    assert_ok(remote_address(remote, remote->options, "s3://b/x", NULL, &address, &last_error));
    assert_string_equal(address.url.data, "https://site/b/x");
    assert_non_null(strstr(address.headers.data, "Credential=fresh/"));
    address_free(&address);
    remote_destroy(remote);
}

static void assert_page(const char *text, const char *names, const char *next) {
    struct store_listing listing = {0};
    struct bytes token = {0}, found = {0};
    assert_true(listing_take_page(text, &listing, &token));
    for (size_t index = 0; index < listing.count; index++)
        bytes_print(&found, "%s|", listing.names[index]);
    assert_string_equal(bytes_text(&found), names);
    assert_string_equal(bytes_text(&token), next);
    bytes_free(&found);
    bytes_free(&token);
    store_listing_free(&listing);
}

static void listings(void **state) {
    (void)state;
    assert_page(
        "<ListBucketResult><CommonPrefixes><Prefix>p&amp;/g/</Prefix></CommonPrefixes>"
        "<Contents><Key>p&amp;/</Key></Contents><Contents><Key>p&amp;/&#34;&#xe9;&#x20AC;</Key>"
        "</Contents><Prefix>p&amp;/</Prefix><NextContinuationToken>t&lt;</NextContinuationToken>"
        "</ListBucketResult>",
        "g|\"é€|", "t<");
    assert_page("<ListBucketResult><Prefix/><CommonPrefixes><Prefix>g/</Prefix></CommonPrefixes>"
                "<CommonPrefixes><Prefix>h/</Prefix></CommonPrefixes></ListBucketResult>",
                "g|h|", "");
    assert_page("<EnumerationResults><Blobs><Blob><Name>a</Name></Blob><Blob><Name>../b</Name></"
                "Blob></Blobs><NextMarker/>"
                "</EnumerationResults>",
                "a|", "");
    struct bytes token = {0};
    assert_false(
        listing_take_page("<ListBucketResult><Contents>", &(struct store_listing){0}, &token));
    assert_false(
        listing_take_page("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
                          &(struct store_listing){0}, &token));
    bytes_free(&token);
}

int main(void) {
    clearenv();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(s3_and_google),
        cmocka_unit_test(azure_and_the_web),
        cmocka_unit_test(variables_reach_only_their_own_service),
        cmocka_unit_test(common_options_reach_only_their_own_service),
        cmocka_unit_test(given_options_are_honoured_or_refused),
        cmocka_unit_test(a_bearer_token_reaches_only_azure),
        cmocka_unit_test(expiry_times_are_read_in_any_zone),
        cmocka_unit_test(renewed_credentials_go_where_the_old_ones_went),
        cmocka_unit_test(listings)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

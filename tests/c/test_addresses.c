/* The URLs that the clouds would be asked for, and their listings. Nothing is connected to. */
#include "support.h"

#include "store/remote/address.h"
#include "store/remote/listing.h"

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
    assert_ok(address_make(remote, remote->options, path, page, &address, &last_error));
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
    assert_address("https://site/x?k=1", "{\"sas_token\":\"sig=not-for-this-site\"}", NULL, NULL,
                   "https://site/x?k=1");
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
        "\"é€|g|", "t<");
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
}

int main(void) {
    clearenv();
    const struct CMUnitTest tests[] = {cmocka_unit_test(s3_and_google),
                                       cmocka_unit_test(azure_and_the_web),
                                       cmocka_unit_test(listings)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

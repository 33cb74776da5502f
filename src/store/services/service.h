/* A service is a kind of server: how its URLs are made, signed and listed. To add one, write a
 * `struct service` and list it in service.c. Messages name no file. */
#pragma once

#include "store/services/options.h"
#include "store/url.h"

enum { REGION_BYTES = 40 };

/* One of the paths that the caller gave. */
struct given_path {
    const char *path;           /* without the secrets: */
    const char *user, *query;   /* "" if there is none */
    char region[REGION_BYTES];  /* that the server has told us of; under the process lock */
    struct hub_repository *hub; /* of an hf:// URL; paths may share one */
};

/* What an address is made from. */
struct target {
    const struct storage_options *options;
    const struct given_path *given;
    struct url url; /* of the given path */
    char region[REGION_BYTES];
};

/* Free its texts also after a failure. They are terminated. */
struct address {
    struct bytes url;
    struct bytes headers;      /* lines, each ended by a line feed; for this URL's host only */
    char region[REGION_BYTES]; /* S3's, which a server may correct; or empty */
    const char *secret_query;  /* what the URL's query has of credentials; or NULL */
};

/* The query that lists a folder, and the XML tags of the answer. */
struct listing_dialect {
    const char *query_start, *page_parameter, *before_prefix;
    const char *end_tag, *next_page_tag;
    const char *object_tag, *object_name_tag, *folder_tag, *folder_name_tag;
};

struct service {
    enum service_bit bit;
    const char *name;
    const char *schemes[4];      /* up to a NULL */
    const char *web_host_ending; /* of http and https URLs that are its too; or NULL */
    bool has_regions, lacks_suffix_ranges;
    const struct listing_dialect *listing; /* NULL if it cannot list */

    /* Checks the options, and fills in its defaults. May be NULL. */
    duct_status (*complete_options)(struct storage_options *options, duct_error *error);
    /* The URL of the bucket or the container. Not called for http and https URLs. */
    duct_status (*add_base)(const struct target *target, struct bytes *url, duct_error *error);
    /* In place of that, the whole URL of a path or of a page of its listing. May be NULL. */
    duct_status (*add_url)(const struct target *target, const char *path, const char *page,
                           struct bytes *url, duct_error *error);
    /* Adds the credentials and headers to an address whose URL is otherwise complete. */
    void (*authorize)(const struct target *target, struct address *address);
};

extern const struct service azure_service, google_service, hub_service, s3_service, web_service;
extern const struct service *const all_services[]; /* up to a NULL */
extern const struct listing_dialect s3_listing;

/* NULL if there is none. */
const struct service *service_of(const struct url *url);

/* The rest is for the services. */

/* What may stand in a URL that somebody has encoded already. */
#define ENCODED_URL_LETTERS "/%!$&'()*+,;=:@?"

void service_add_endpoint(struct bytes *url, const char *endpoint);
void service_add_bucket(struct bytes *url, struct url_part bucket);
void service_add_query(struct bytes *url, const char *query, size_t length);

/* Those of the options, and the password of a web URL. */
void service_add_headers(const struct target *target, struct bytes *headers);

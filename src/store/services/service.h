/* A service is a kind of server: how its URLs are made, signed, listed and written. To add one,
 * write a `struct service` and list it in service.c. Messages name no file. */
#pragma once

#include "store/bucket.h"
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

/* What is asked of a path. A zeroed one gets the object. */
struct operation {
    const char *method;  /* NULL for GET */
    const char *query;   /* encoded, with its parameters in order; or NULL */
    const char *headers; /* lines, each ended by a line feed; or NULL */
    struct part_body body;
    bool makes_object; /* or starts its upload, and so sets its properties */
    bool is_slow;      /* the server may take minutes to answer */

    /* With a `page`, which is "" for the first, it lists the folder that the path names. */
    const char *page, *upload_page;
    enum bucket_scope scope;
    bool is_prefix; /* the path is only the start of the names */
};

/* What an address is made from. */
struct target {
    const struct storage_options *options;
    const struct given_path *given;
    const struct operation *operation;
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

/* The query that lists a folder. */
struct listing_dialect {
    const char *query_start, *page_parameter, *before_prefix;
};

/* Headers are given up to where their values start. */
struct upload_dialect {
    bool has_upload_ids;  /* as S3's multipart uploads; otherwise it has Azure's blocks */
    bool has_generations; /* which take the place of ETags in conditions */
    bool completes_unconditionally;
    const char *if_absent; /* a whole header */
    const char *if_version, *writer_header;
    const char *put_headers; /* whole lines, for an object in one request */
    const char *crc_header;  /* for CRC-32C; or NULL */
    const char *crc_request; /* a whole line with which an upload must announce CRCs; or NULL */
};

struct service {
    enum service_bit bit;
    const char *name;
    const char *schemes[4];      /* up to a NULL */
    const char *web_host_ending; /* of http and https URLs that are its too; or NULL */
    bool has_regions, lacks_suffix_ranges;
    const struct listing_dialect *listing; /* NULL if it cannot list */
    const struct upload_dialect *upload;   /* NULL if it cannot be written */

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

/* Those of the options and the operation, and the password of a web URL. */
void service_add_headers(const struct target *target, struct bytes *headers);

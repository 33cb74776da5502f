#include "store/path.h"

#include "base/error.h"
#include "base/retry.h"
#include "store/url.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

bool store_is_url(const char *path) {
    size_t length = strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
    return length && strncmp(path + length, "://", 3) == 0;
}

bool store_is_hub(const char *path) {
    return strncasecmp(path, "hf://", strlen("hf://")) == 0;
}

char *store_path_to_show(const char *path) {
    if (!store_is_url(path) || store_is_hub(path))
        return strdup(path);
    struct url url = url_split(path);
    char *shown;
    return asprintf(&shown, "%.*s://%.*s%.*s", url.scheme.length, url.scheme.text, url.host.length,
                    url.host.text, url.path.length, url.path.text) < 0
               ? NULL
               : shown;
}

duct_status store_refuse_url(const char *url, const char *why, duct_error *error) {
    char *shown = store_path_to_show(url);
    error_set(error, DUCT_ERROR_UNSUPPORTED, 0, "%s: %s", shown ? shown : "a URL", why);
    free(shown);
    return DUCT_ERROR_UNSUPPORTED;
}

bool store_exists(const char *path) {
    struct stat about;
    return RETRY(lstat(path, &about)) == 0;
}

bool store_exists_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && store_exists(path);
}

static char *join(const char *folder, size_t length, const char *name) {
    const char *slash = length && folder[length - 1] != '/' ? "/" : "";
    char *path;
    return asprintf(&path, "%.*s%s%s", (int)length, folder, slash, name) < 0 ? NULL : path;
}

char *store_path_inside(const char *folder, const char *name) {
    return join(folder, strlen(folder), name);
}

char *store_path_beside(const char *file, const char *name) {
    const char *slash = strrchr(file, '/');
    return join(file, slash ? (size_t)(slash - file) + 1 : 0, name);
}

const char *store_last_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool store_name_leaves_folder(const char *name) {
    for (const char *part = name; *part; part += strcspn(part, "/"), part += *part == '/')
        if (strncmp(part, "..", 2) == 0 && (part[2] == '/' || !part[2]))
            return true;
    return name[0] == '/' || store_is_url(name);
}

#include "gds/cufile_config.h"

#include "base/settings.h"
#include "base/system_file.h"

#include <json.h>
#include <stdlib.h>
#include <strings.h>

static json_object *member(json_object *root, const char *section, const char *key) {
    return json_object_object_get(json_object_object_get(root, section), key);
}

/* The environment wins, as it does for cuFile. */
static bool is_on(const char *variable, json_object *value) {
    const char *text = from_environment(variable);
    if (text)
        return !strcasecmp(text, "true") || !strcasecmp(text, "1");
    return json_object_get_boolean(value);
}

void cufile_config_read(struct cufile_config *config) {
    const char *path = getenv("CUFILE_ENV_PATH_JSON");
    if (!path || !system_has("%s", path))
        path = system_has("/etc/cufile.json") ? "/etc/cufile.json" : NULL;
    json_object *root = path ? json_object_from_file(path) : NULL; /* which allows its comments */
    *config = (struct cufile_config){
        .path = path,
        .is_malformed = path && !root,
        .uses_p2pdma = is_on("CUFILE_USE_PCIP2PDMA", member(root, "properties", "use_pci_p2pdma")),
        .forces_compatibility =
            is_on("CUFILE_FORCE_COMPAT_MODE", member(root, "properties", "force_compat_mode")),
        .sets_log = getenv("CUFILE_LOGFILE_PATH") || member(root, "logging", "dir"),
        .sets_queue_depth = member(root, "execution", "max_io_queue_depth"),
        .sets_threads = member(root, "execution", "max_io_threads"),
        .sets_direct_io_size = member(root, "properties", "max_direct_io_size_kb"),
    };
    json_object_put(root);
}

#include "format/zarr/inventory.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/retry.h"
#include "format/zarr/document.h"
#include "format/zarr/zarr.h"
#include "store/local/temp_dir.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct inventory {
    char path[PATH_MAX];
    size_t root_length;
    zarr_finder *visit;
    void *context;
    duct_error *error;
};

/* An array's chunks are named like "c.0", like "0", or in an unknown way. */
enum folder_kind { OF_GROUP, OF_LETTERED_ARRAY, OF_NUMBERED_ARRAY, OF_ARRAY, OF_CHUNKS };

/* In the order of removal, which never exposes other metadata, or leaves an array without its
 * own. */
static const char *const documents[] = {".zmetadata", ".zgroup", ".zarray", "zarr.json", ".zattrs"};
static const char *const marks[] = {[false] = ".tensorduct-unfinished-array",
                                    [true] = ".tensorduct-unfinished-group"};

bool zarr_is_chunk_name(const char *name) {
    const char *numbers = name + (strncmp(name, "c.", 2) == 0 ? 2 : 0);
    return strcmp(name, "c") == 0 ||
           (*numbers >= '0' && *numbers <= '9' && !numbers[strspn(numbers, "0123456789.")]);
}

static int remove_files(const char *folder, const char *const *names, size_t count) {
    for (size_t index = 0; index < count; index++) {
        char path[PATH_MAX + NAME_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, names[index]);
        if (store_exists(path) && unlink(path) != 0 && errno != ENOENT)
            return errno;
    }
    return 0;
}

bool zarr_has_node(const char *folder) {
    return zarr_is_at(folder) || store_exists_in(folder, marks[true]) ||
           store_exists_in(folder, marks[false]);
}

int zarr_mark_unfinished(const char *folder, bool is_group) {
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, marks[is_group]);
    int mark = store_exists(path) ? -2 : open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (mark == -1 || (mark >= 0 && close(mark) != 0))
        return errno;
    int number = remove_files(folder, &marks[!is_group], 1);
    return number ? number : remove_files(folder, documents, COUNT_OF(documents));
}

int zarr_unmark(const char *folder) {
    return remove_files(folder, marks, COUNT_OF(marks));
}

static duct_status report(struct inventory *inventory, enum zarr_finding finding) {
    const char *within = inventory->path + inventory->root_length;
    return inventory->visit(inventory->context, finding, inventory->path, within + (*within == '/'),
                            inventory->error);
}

/* A document that is missing or damaged has no members. */
static duct_status read_document(struct inventory *inventory, const char *name,
                                 struct json_span *text) {
    char *bytes = NULL;
    size_t length = 0;
    duct_status status = store_read_small(NULL, inventory->path, name, LIMIT_HEADER_BYTES, &bytes,
                                          &length, inventory->error);
    *text = (struct json_span){bytes, bytes ? bytes + length : NULL};
    return status == DUCT_ERROR_NO_FILE || status == DUCT_ERROR_LIMIT ? DUCT_OK : status;
}

static bool member_holds(struct json_span document, const char *key, const char *text) {
    struct json_span value = {0};
    return document.start && !zarr_find_member(document, key, &value, NULL) && value.start &&
           memmem(value.start, (size_t)(value.end - value.start), text, strlen(text));
}

static duct_status identify_node(struct inventory *inventory, enum zarr_finding *finding,
                                 enum folder_kind *kind) {
    struct json_span document, attributes = {0};
    duct_status status = read_document(inventory, "zarr.json", &document);
    if (!status && !document.start)
        status = read_document(inventory, ".zattrs", &attributes);
    bool is_group = document.start ? member_holds(document, "node_type", "group")
                                   : store_exists_in(inventory->path, ".zgroup") ||
                                         store_exists_in(inventory->path, marks[true]);
    bool has_names = member_holds(document, "dimension_names", "\"") ||
                     member_holds(attributes, "_ARRAY_DIMENSIONS", "\"");
    bool is_image = member_holds(document, "attributes", "\"multiscales\"") ||
                    member_holds(attributes, "multiscales", "[");
    *finding = is_group    ? (is_image ? FOUND_IMAGE : FOUND_GROUP)
               : has_names ? FOUND_NAMED_ARRAY
                           : FOUND_ARRAY;
    *kind = is_group                                                         ? OF_GROUP
            : member_holds(document, "chunk_key_encoding", "default")        ? OF_LETTERED_ARRAY
            : !document.start && store_exists_in(inventory->path, ".zarray") ? OF_NUMBERED_ARRAY
                                                                             : OF_ARRAY;
    free((char *)document.start);
    free((char *)attributes.start);
    return status;
}

static duct_status walk_folder(struct inventory *inventory, enum folder_kind kind);

static duct_status walk_node(struct inventory *inventory) {
    enum zarr_finding finding;
    enum folder_kind kind;
    duct_status status = identify_node(inventory, &finding, &kind);
    if (!status)
        status = report(inventory, finding);
    return status ? status : walk_folder(inventory, kind);
}

static duct_status walk_entry(struct inventory *inventory, enum folder_kind kind,
                              const struct dirent *entry) {
    struct stat about;
    bool is_folder = entry->d_type == DT_DIR ||
                     (entry->d_type == DT_UNKNOWN && RETRY(lstat(inventory->path, &about)) == 0 &&
                      S_ISDIR(about.st_mode));
    if (kind != OF_CHUNKS && entry->d_type != DT_REG && zarr_has_node(inventory->path))
        return is_folder ? walk_node(inventory) : report(inventory, FOUND_OWN_FILE);
    if (kind != OF_GROUP &&
        kind != (*entry->d_name == 'c' ? OF_NUMBERED_ARRAY : OF_LETTERED_ARRAY) &&
        zarr_is_chunk_name(entry->d_name))
        return is_folder ? walk_folder(inventory, OF_CHUNKS) : report(inventory, FOUND_OWN_FILE);
    if (kind != OF_CHUNKS && !is_folder && is_among(entry->d_name, documents, COUNT_OF(documents)))
        return report(inventory, FOUND_OWN_FILE);
    return report(inventory, FOUND_OTHER);
}

static bool is_passed_over(const char *name) {
    return !strcmp(name, ".") || !strcmp(name, "..") || temp_dir_has_name(name) ||
           is_among(name, marks, COUNT_OF(marks));
}

static duct_status walk_folder(struct inventory *inventory, enum folder_kind kind) {
    char *path = inventory->path;
    size_t length = strlen(path), room = sizeof inventory->path - length;
    DIR *folder = RETRY_POINTER(opendir(path));
    if (!folder)
        return fail_errno(inventory->error, errno, path, "cannot list");
    duct_status status = DUCT_OK;
    for (const struct dirent *entry; !status && (errno = 0, entry = readdir(folder));) {
        if (is_passed_over(entry->d_name))
            continue;
        status = (size_t)snprintf(path + length, room, "/%s", entry->d_name) < room
                     ? walk_entry(inventory, kind, entry)
                     : fail_errno(inventory->error, ENAMETOOLONG, path, "cannot list");
        path[length] = '\0';
    }
    if (!status && errno)
        status = fail_errno(inventory->error, errno, path, "cannot list");
    closedir(folder);
    return status ? status : report(inventory, FOUND_END);
}

duct_status zarr_inventory(const char *root, zarr_finder *visit, void *context, duct_error *error) {
    struct inventory inventory = {
        .root_length = strlen(root), .visit = visit, .context = context, .error = error};
    if (snprintf(inventory.path, sizeof inventory.path, "%s", root) >= PATH_MAX)
        return fail_errno(error, ENAMETOOLONG, root, "cannot list");
    return walk_node(&inventory);
}

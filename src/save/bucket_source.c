#include "save/bucket_source.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "format/index.h"
#include "format/table/table.h"
#include "store/bucket.h"
#include "store/fetch.h"
#include "store/url.h"

static bool is_of(const char *name, const char *whole, bool replaces_set) {
    return whole && (strcmp(name, whole) == 0 ||
                     (replaces_set && (strcmp(name, index_name(whole).text) == 0 ||
                                       shard_name_is_of(name, whole))));
}

static bool lies_in(const char *path, const char *folder) {
    size_t length = strlen(folder);
    length -= length && folder[length - 1] == '/';
    return strncmp(path, folder, length) == 0 && strchr("/", path[length]);
}

static bool overlaps(const char *first, const char *second) {
    return lies_in(first, second) || lies_in(second, first);
}

/* Also for a URL that can only be read, which may be another way to the same object. */
static const char *locate(struct remote *remote, const char *path, struct bytes *location) {
    location->length = 0;
    location->has_failed |= buckets.locate(remote, path, location, NULL) == DUCT_ERROR_MEMORY;
    return bytes_text(location);
}

/* What a URL says of a place, whichever server it is sent to: "/bucket/key", or a web URL's path.
 * Segments that a server may drop are dropped. */
static struct file_path key_of(const char *path, bool *lacks_memory) {
    struct url url = url_split(path);
    struct bytes text = {0};
    if (url_is_web(&url))
        url_decode(&text, url.path.text, (size_t)url.path.length);
    else
        bytes_print(&text, "%.*s%.*s", (int)strcspn(url.host.text, "@/?"), url.host.text,
                    url.path.length, url.path.text);
    struct file_path key = {""};
    *lacks_memory |= !bytes_text(&text);
    for (char *rest = text.has_failed ? NULL : text.data, *part; (part = strsep(&rest, "/"));) {
        size_t length = strlen(key.text);
        if (strcmp(part, "..") == 0 && length)
            *strrchr(key.text, '/') = '\0';
        else if (*part && strcmp(part, ".") != 0)
            snprintf(key.text + length, sizeof key.text - length, "/%s", part);
    }
    bytes_free(&text);
    return key;
}

static bool is_web(const char *path) {
    struct url url = url_split(path);
    return url_is_web(&url);
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) &&
           strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}

struct comparison {
    const struct save *save;
    const struct catalog *source;
    struct bytes location;
    duct_status status;
    duct_error *error;
};

/* One server may have many names. So an object is the source's if it has the same bucket and key,
 * and its ETag is not known to differ. A web URL may lack the bucket, or have more before it. */
static bool is_same_object(struct comparison *with, const char *from, const char *to) {
    bool *lacks_memory = &with->location.has_failed;
    struct file_path first = key_of(from, lacks_memory), second = key_of(to, lacks_memory);
    bool is_alike = is_web(from) || is_web(to)
                        ? ends_with(first.text, second.text) || ends_with(second.text, first.text)
                        : strcmp(first.text, second.text) == 0;
    struct bucket_version old, read;
    if (with->status || !is_alike || store_is_hub(from) ||
        (with->status = buckets.stat(with->save->destination.remote, to, &old, with->error)) ||
        old.state == VERSION_ABSENT ||
        (with->status = buckets.stat(with->source->remote, from, &read, with->error)))
        return false;
    return read.state != VERSION_ABSENT && (!old.mark || !read.mark || old.mark == read.mark);
}

static bool has_file_of(struct comparison *with) {
    const struct destination *destination = &with->save->destination;
    struct bytes *location = &with->location;
    size_t folder_length = strlen(destination->location);
    for (size_t index = 0; index < with->source->object_count; index++) {
        const char *path = with->source->objects[index]->path, *name = store_last_name(path);
        if (!store_is_url(path) || !(is_of(name, destination->name, destination->replaces_set) ||
                                     is_of(name, destination->preferred_name, true)))
            continue;
        if (locate(with->source->remote, path, location) &&
            store_last_name(location->data) == location->data + folder_length &&
            strncmp(location->data, destination->location, folder_length) == 0)
            return true;
        struct file_path target;
        snprintf(target.text, sizeof target.text, "%s%s", destination->folder, name);
        if (is_same_object(with, path, target.text))
            return true;
    }
    return false;
}

/* Whether the source is the store at `to` or a node in it, by their documents. */
static bool has_node_of(struct comparison *with, const char *from, const char *to) {
    static const char *const documents[] = {"zarr.json", ".zarray", ".zgroup"};
    struct file_path key = key_of(from, &with->location.has_failed);
    for (const char *within = key.text; within;
         within = *within ? strchrnul(within + 1, '/') : NULL)
        for (size_t index = 0; index < COUNT_OF(documents); index++) {
            char *first = store_path_inside(from, documents[index]);
            struct bytes second = {0};
            bytes_print(&second, "%s%s/%s", to, within, documents[index]);
            with->location.has_failed |= !first || !bytes_text(&second);
            bool is_same = !with->location.has_failed && is_same_object(with, first, second.data);
            bytes_free(&second);
            free(first);
            if (is_same)
                return true;
        }
    return false;
}

/* Only with `atomic` off is a store removed. */
static bool is_store_of(struct comparison *with) {
    const struct destination *destination = &with->save->destination;
    const char *from = with->source->folder->path;
    struct bytes target = {0}, path = {0}, *location = &with->location;
    bytes_print(&path, "%s%s", destination->folder, destination->name);
    bool is_source =
        bytes_text(&path) && locate(destination->remote, path.data, &target) &&
        locate(with->source->remote, from, location) &&
        ((location->length && overlaps(location->data, target.data)) ||
         (with->save->options.atomic == DUCT_OFF && has_node_of(with, from, path.data)));
    location->has_failed |= path.has_failed || target.has_failed;
    bytes_free(&target);
    bytes_free(&path);
    return is_source;
}

/* A table's files may be on servers that its own options do not reach, so only keys are compared.
 */
static bool has_table_file(struct comparison *with) {
    const struct destination *destination = &with->save->destination;
    const struct table *table = with->source->table;
    struct file_path url = file_path(destination->folder, destination->name);
    struct file_path target = key_of(url.text, &with->location.has_failed);
    for (size_t index = 0; index < table->file_count; index++) {
        const char *path = table->files[index]->path;
        if (store_is_url(path) &&
            lies_in(key_of(path, &with->location.has_failed).text, target.text))
            return true;
    }
    return false;
}

duct_status bucket_source_check(const struct save *save, const struct catalog *source,
                                duct_error *error) {
    if (!source->remote && !source->table)
        return DUCT_OK;
    struct comparison with = {.save = save, .source = source, .error = error};
    bool is_source = source->table ? has_table_file(&with)
                     : save->destination.writer->is_folder
                         ? source->folder && source->folder->is_remote && is_store_of(&with)
                         : has_file_of(&with);
    duct_status status = with.location.has_failed ? fail_memory(error) : with.status;
    bytes_free(&with.location);
    return is_source && !status
               ? FAIL(error, DUCT_ERROR_ARGUMENT,
                      "it would replace its source, which a conversion in a bucket never does; "
                      "convert it to another path")
               : status;
}

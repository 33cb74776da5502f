#include "format/zip/zip_folder.h"

#include "base/arithmetic.h"
#include "base/array.h"
#include "base/buffer_pool.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"
#include "decode/caches.h"
#include "store/http/context.h"
#include "store/local/page_cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One connection to a cloud carries under 100 MB/s, so a large range comes in parts. */
#define REMOTE_PART_BYTES (8 * MIB)
/* Filling the page cache reads whole huge pages, which a smaller range would not repay. */
#define LEAST_FILLED_BYTES (512 * KIB)
/* A header and a descriptor of up to this size come in the same request as their member. */
#define MOST_FRAME_BYTES (8 * KIB)
/* So much of a deflated member's start is inflated without the rest, which may be far too large. */
#define MOST_PEEKED_BYTES MIB
enum { PART_THREADS = 8 };

/* What a member needs if it is read in parts. */
struct partial_read {
    struct crc_check check;
    struct scratch inflated;
};

struct entry {
    const char *key;
    const struct zip_member *member;
    uint64_t end;           /* where the next member, or the directory, starts */
    _Atomic uint64_t start; /* of its stored bytes; 0 until its header has been read */
    _Atomic(struct partial_read *) partial;
    atomic_bool is_damaged;
};

/* It lives in the catalog's arena, and the file is among the catalog's objects. */
struct zip_folder {
    struct store_folder base;
    struct zip zip;
    struct store_object *file;
    struct caches *caches;
    struct entry *entries; /* by key. Of several with one key, the first counts */
    size_t count;
    bool has_links;
};

/* The first entry whose key is not less than `key`, or the end. */
static struct entry *first_from(const struct zip_folder *folder, const char *key) {
    size_t low = 0;
    for (size_t high = folder->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(folder->entries[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return folder->entries + low;
}

static struct entry *find_entry(const struct zip_folder *folder, const char *key) {
    struct entry *entry = first_from(folder, key);
    return entry < folder->entries + folder->count && !strcmp(entry->key, key) ? entry : NULL;
}

/* `zip -y` stores a link in place of the data, which must not pass for a missing chunk. */
static bool is_behind_link(const struct zip_folder *folder, const char *key) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", key);
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        const struct entry *entry = find_entry(folder, path);
        if (entry)
            return entry->member->is_link;
    }
    return false;
}

struct range {
    struct store_object *file;
    uint64_t offset, length;
    unsigned char *data;
};

static duct_status read_remote_part(void *context, size_t index, duct_error *error) {
    const struct range *range = context;
    uint64_t done = index * REMOTE_PART_BYTES;
    return store_read(range->file, range->offset + done, range->data + done,
                      smaller(REMOTE_PART_BYTES, range->length - done), error);
}

static duct_status read_range(struct range range, duct_error *error) {
    return range.file->kind == STORE_REMOTE
               ? thread_for_each(divide_up(range.length, REMOTE_PART_BYTES), PART_THREADS,
                                 read_remote_part, &range, error)
               : store_read(range.file, range.offset, range.data, range.length, error);
}

static duct_status locate(const struct zip_folder *folder, struct entry *entry, const char *header,
                          duct_error *error) {
    uint64_t start = entry->start;
    duct_status status =
        start ? DUCT_OK
              : zip_locate(&folder->zip, entry->member, header, entry->end, &start, error);
    if (!status)
        entry->start = start;
    return status;
}

/* The directory has no checksum, so a member that seems missing may be there under a damaged name.
 * Its local header then has the true one. These are the members whose headers are to be read. */
struct suspects {
    const struct zip_folder *folder;
    struct entry **all;
    size_t count, capacity;
    bool lacks_memory;
};

static void suspect(struct suspects *suspects, struct entry *entry) {
    if (entry->start)
        return;
    if (array_reserve(&suspects->all, &suspects->capacity, suspects->count + 1, sizeof(void *)))
        suspects->all[suspects->count++] = entry;
    else
        suspects->lacks_memory = true;
}

static duct_status check_suspect(void *context, size_t index, duct_error *error) {
    const struct suspects *suspects = context;
    return locate(suspects->folder, suspects->all[index], NULL, error);
}

/* Frees the list. */
static duct_status check_suspects(struct suspects *suspects, duct_error *error) {
    struct store_object *file = suspects->folder->file;
    unsigned threads = (unsigned)smaller(zip_reading_threads(file, suspects->count), PART_THREADS);
    duct_status status = suspects->lacks_memory ? FAIL_MEMORY(error, file->path)
                                                : thread_for_each(suspects->count, threads,
                                                                  check_suspect, suspects, error);
    free(suspects->all);
    return status;
}

static size_t shared_length(const char *first, const char *second) {
    size_t length = 0;
    while (first[length] && first[length] == second[length])
        length++;
    return length;
}

/* Checks the members whose names are one bit away from a missing key. A name starts like the key
 * for no longer than one of the two entries beside the key's place does. */
static duct_status check_missing(const struct zip_folder *folder, const char *key,
                                 duct_error *error) {
    struct entry *end = folder->entries + folder->count, *next = first_from(folder, key);
    size_t most = larger(next < end ? shared_length(key, next->key) : 0,
                         next > folder->entries ? shared_length(key, next[-1].key) : 0);
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s", key);
    struct suspects suspects = {.folder = folder};
    for (size_t at = 0; at <= most && name[at]; at++) {
        for (unsigned bit = 0; bit < CHAR_BIT; bit++) {
            name[at] = (char)(key[at] ^ 1 << bit);
            for (struct entry *entry = first_from(folder, name);
                 entry < end && !strcmp(entry->key, name); entry++)
                suspect(&suspects, entry);
        }
        name[at] = key[at];
    }
    return check_suspects(&suspects, error);
}

static struct crc_check check_of(const struct zip_folder *folder, const struct entry *entry) {
    const struct zip_member *member = entry->member;
    return (struct crc_check){.path = folder->file->path,
                              .name = member->name,
                              .end = member->nbytes,
                              .stated = member->crc32};
}

static struct scratch scratch_of(const struct zip_folder *folder, const struct entry *entry) {
    return (struct scratch){.caches = folder->caches,
                            .object = folder->file,
                            .offset = entry->start,
                            .stored_bytes = entry->member->stored_bytes,
                            .nbytes = entry->member->nbytes,
                            .is_deflated = true,
                            .is_for_chunks = true,
                            .name = entry->member->name};
}

/* Some of the file's bytes, in memory. */
struct window {
    struct store_object base;
    uint64_t offset;
    struct pooled_buffer buffer;
};

static duct_status copy_part(struct store_object *object, uint64_t offset, unsigned char *data,
                             size_t length, duct_error *error) {
    (void)error;
    const struct window *window = (struct window *)object;
    memcpy(data, window->buffer.data + (offset - window->offset), length);
    return DUCT_OK;
}

static duct_status read_window(struct store_object *object, uint64_t offset, struct iovec *parts,
                               size_t count, duct_error *error) {
    return store_each_part(copy_part, object, offset, parts, count, error);
}

/* From a server, one request brings both the header and the data. */
static duct_status fill_window(const struct zip_folder *folder, const struct entry *entry,
                               struct window *window, duct_error *error) {
    static const struct store_reader reader = {.read = read_window};
    const struct zip_member *member = entry->member;
    uint64_t length = entry->end - member->offset;
    if (!folder->base.is_remote || (entry->start && !member->is_deflated) ||
        length <= member->stored_bytes || length - member->stored_bytes > MOST_FRAME_BYTES)
        return DUCT_OK;
    if (!buffer_pool_take(&window->buffer, length))
        return fail_memory(error);
    window->base = store_view_of(folder->file, &reader, entry->end);
    window->offset = member->offset;
    return read_range((struct range){folder->file, member->offset, length, window->buffer.data},
                      error);
}

static duct_status read_whole(const struct zip_folder *folder, struct entry *entry,
                              unsigned char *data, duct_error *error) {
    const struct zip_member *member = entry->member;
    struct window window = {0};
    duct_status status = fill_window(folder, entry, &window, error);
    if (!status)
        status = locate(folder, entry, (char *)window.buffer.data, error);
    struct scratch stored = scratch_of(folder, entry);
    stored.object = window.buffer.data ? &window.base : folder->file;
    if (!status)
        status = member->is_deflated
                     ? scratch_peek(&stored, data, member->nbytes, error)
                     : read_range((struct range){stored.object, entry->start, member->nbytes, data},
                                  error);
    buffer_pool_return(&window.buffer);
    if (!status && member->crc32) {
        struct crc_check check = check_of(folder, entry);
        crc_check_add(&check, 0, data, member->nbytes);
        if (check.is_damaged)
            entry->is_damaged = true;
    }
    return status;
}

/* NULL when out of memory. */
static struct partial_read *partial_read_of(const struct zip_folder *folder, struct entry *entry) {
    struct partial_read *kept = entry->partial, *made = kept ? NULL : malloc(sizeof *made);
    if (!made)
        return kept;
    *made = (struct partial_read){check_of(folder, entry), scratch_of(folder, entry)};
    made->inflated.check = entry->member->crc32 ? &made->check : NULL;
    if (atomic_compare_exchange_strong(&entry->partial, &kept, made))
        return made;
    free(made);
    return kept;
}

static duct_status inflate_part(struct scratch *inflated, struct range range, duct_error *error) {
    if (!range.offset && range.length <= MOST_PEEKED_BYTES)
        return scratch_peek(inflated, range.data, range.length, error);
    if (inflated->nbytes > LIMIT_CHUNK_BYTES)
        return FAIL(error, DUCT_ERROR_LIMIT,
                    "it is deflated, and its %" PRIu64 " bytes are over the limit of %d; unpack "
                    "the archive, or make it with `zip -0`",
                    inflated->nbytes, LIMIT_CHUNK_BYTES);
    const unsigned char *all;
    duct_status status = scratch_acquire(inflated, &all, error);
    if (status)
        return status;
    memcpy(range.data, all + range.offset, range.length);
    scratch_release(inflated);
    return DUCT_OK;
}

/* The range counts from the start of the member's contents. */
static duct_status read_part(const struct zip_folder *folder, struct entry *entry,
                             struct range range, duct_error *error) {
    duct_status status = locate(folder, entry, NULL, error);
    if (status)
        return status;
    struct partial_read *partial = partial_read_of(folder, entry);
    if (!partial)
        return fail_memory(error);
    if (entry->member->is_deflated) {
        status = inflate_part(&partial->inflated, range, error);
    } else {
        status = read_range(
            (struct range){range.file, entry->start + range.offset, range.length, range.data},
            error);
        if (!status && entry->member->crc32)
            crc_check_add(&partial->check, range.offset, range.data, range.length);
    }
    if (partial->check.is_damaged)
        entry->is_damaged = true;
    return !status && partial->check.lacks_memory ? fail_memory(error) : status;
}

static duct_status read_entry(const struct zip_folder *folder, struct entry *entry,
                              const struct store_fetch *fetch, duct_error *error) {
    const struct zip_member *member = entry->member;
    uint64_t size = member->nbytes;
    if (!fetch->data || (fetch->part == FETCH_WHOLE && size > fetch->length) ||
        (fetch->part == FETCH_TAIL && size < fetch->length))
        return DUCT_OK;
    uint64_t offset = fetch->part == FETCH_TAIL ? size - fetch->length : fetch->offset;
    uint64_t length = smaller(fetch->length, size - smaller(offset, size));
    if (!length)
        return DUCT_OK;
    if (fetch->is_likely_cold && folder->file->kind == STORE_LOCAL_FILE && !member->is_deflated &&
        length >= LEAST_FILLED_BYTES && size <= entry->end - member->offset)
        page_cache_fill(local_file_of(folder->file), member->offset + offset, length);
    return length == size
               ? read_whole(folder, entry, fetch->data, error)
               : read_part(folder, entry, (struct range){folder->file, offset, length, fetch->data},
                           error);
}

/* The caller puts the file's path and the key before a message. */
static duct_status without_path(const struct zip_folder *folder, const duct_error *failure,
                                duct_error *error) {
    size_t length = strlen(folder->file->path);
    bool has_path = !strncmp(failure->message, folder->file->path, length) &&
                    !strncmp(failure->message + length, ": ", 2);
    error_set(error, failure->status, failure->system_error, "%s",
              failure->message + (has_path ? length + 2 : 0));
    return failure->status;
}

static duct_status fetch_member(struct store_folder *base, struct store_fetch *fetch,
                                duct_error *error) {
    const struct zip_folder *folder = (struct zip_folder *)base;
    if (folder->has_links && is_behind_link(folder, fetch->key))
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "the archive holds a symbolic link in its place; zip the store without `-y`");
    struct entry *entry = find_entry(folder, fetch->key);
    duct_error failure;
    if (!entry)
        return check_missing(folder, fetch->key, &failure)
                   ? without_path(folder, &failure, error)
                   : FAIL(error, DUCT_ERROR_NO_FILE, "the archive has no such member");
    fetch->version = (struct store_version){.size = entry->member->nbytes,
                                            .mark = entry->member->offset,
                                            .is_known = true,
                                            .is_settled = true};
    bool has_no_server =
        folder->file->kind == STORE_LOCAL_FILE && local_file_of(folder->file)->opens_cheaply;
    long accesses = page_cache_storage_accesses(has_no_server);
    duct_status status = read_entry(folder, entry, fetch, &failure);
    fetch->has_waited = base->is_remote || page_cache_storage_accesses(has_no_server) != accesses;
    /* A change to the file is the better explanation of any damage. */
    if (store_check_unchanged(folder->file, &failure) || status)
        return without_path(folder, &failure, error);
    return entry->is_damaged && !fetch->skips_checksums
               ? FAIL(error, DUCT_ERROR_FORMAT, "it is damaged: its CRC-32 does not match")
               : DUCT_OK;
}

/* An open file keeps its members, whatever takes its name. What was cached of a damaged member is
 * not used, so that a later read finds the damage too. */
static duct_status is_member_current(struct store_folder *base, const char *key,
                                     const struct store_version *version, bool *is_current,
                                     duct_error *error) {
    (void)version, (void)error;
    const struct zip_folder *folder = (struct zip_folder *)base;
    const struct entry *entry = find_entry(folder, key);
    *is_current = entry && !entry->is_damaged && !store_check_unchanged(folder->file, NULL);
    return DUCT_OK;
}

static bool is_file_in_place(struct store_folder *base) {
    return base->is_remote || !store_is_replaced(((struct zip_folder *)base)->file);
}

/* Takes a search for each name, however many members lie under it. */
static duct_status list_members(struct store_folder *base, const char *inner,
                                struct store_listing *listing, duct_error *error) {
    const struct zip_folder *folder = (struct zip_folder *)base;
    struct bytes path = {0};
    bytes_print(&path, "%s%s", inner, *inner ? "/" : "");
    size_t length = path.length;
    const struct entry *entry = bytes_text(&path) ? first_from(folder, path.data) : NULL;
    while (entry && entry < folder->entries + folder->count &&
           !strncmp(entry->key, path.data, length)) {
        size_t name_length = strcspn(entry->key + length, "/");
        bool is_folder = entry->key[length + name_length];
        path.length = length;
        bytes_add(&path, entry->key + length, name_length);
        bool has_memory =
            bytes_text(&path) && (!name_length || (!is_folder && !entry->member->is_link) ||
                                  store_listing_add(listing, path.data + length));
        bytes_add(&path, &(char){'/' + 1}, 1);
        entry = !has_memory || !bytes_text(&path) ? NULL
                : is_folder                       ? first_from(folder, path.data)
                                                  : entry + 1;
    }
    bytes_free(&path);
    return entry ? DUCT_OK : FAIL_MEMORY(error, base->path);
}

static void close_folder(struct store_folder *base) {
    const struct zip_folder *folder = (struct zip_folder *)base;
    for (size_t index = 0; index < folder->count; index++) {
        struct partial_read *partial = folder->entries[index].partial;
        if (!partial)
            continue;
        scratch_drop(&partial->inflated);
        crc_check_free(&partial->check);
        free(partial);
    }
}

static const struct store_namespace zip_namespace = {
    .list_inside = list_members,
    .fetch = fetch_member,
    .is_current = is_member_current,
    .is_in_place = is_file_in_place,
    .close_folder = close_folder,
};

const char *zip_member_path(const struct zip_member *member) {
    const char *path = member->name;
    while (strspn(path + (*path == '.'), ZIP_SEPARATORS))
        path += 1 + (*path == '.');
    return path;
}

static int compare_offsets(const void *left, const void *right) {
    return compare_numbers(((const struct entry *)left)->member->offset,
                           ((const struct entry *)right)->member->offset);
}

/* Of equal keys, the one that is later in the directory comes first. No key comes last. */
static int compare_keys(const void *left, const void *right) {
    const struct entry *first = left, *second = right;
    if (!first->key || !second->key)
        return !first->key - !second->key;
    int order = strcmp(first->key, second->key);
    return order ? order : compare_numbers((uintptr_t)second->member, (uintptr_t)first->member);
}

/* NULL when out of memory. */
static const char *with_slashes(const char *path, struct arena *arena) {
    if (!strchr(path, '\\'))
        return path;
    char *copy = arena_copy_text(arena, path, strlen(path));
    for (char *at = copy; at && (at = strchr(at, '\\'));)
        *at = '/';
    return copy;
}

/* Whether a last name would be a chunk's, but for one or two bytes. */
static bool is_nearly_chunk_name(const char *name) {
    size_t others = 0;
    for (const char *at = name; *at; at++)
        others += !strchr("c0123456789.", *at);
    return others == 1 || others == 2;
}

static bool is_nearly_inside(const char *path, const char *root, size_t root_length) {
    size_t shared = shared_length(path, root);
    return shared < root_length && path[shared] &&
           !strncmp(path + shared + 1, root + shared + 1, root_length - shared - 1);
}

/* Entries that are nearly inside the root are kept after the others, up to `all_count`. */
static bool make_entries(struct zip_folder *folder, const char *root, size_t root_length,
                         struct arena *arena, size_t *all_count) {
    const struct zip *zip = &folder->zip;
    struct entry *entries = folder->entries = arena_allocate(arena, zip->count * sizeof *entries);
    if (!entries || !(root = with_slashes(root, arena)))
        return false;
    for (size_t index = 0; index < zip->count; index++)
        entries[index] = (struct entry){.member = &zip->members[index]};
    qsort(entries, zip->count, sizeof *entries, compare_offsets);
    size_t count = 0;
    for (size_t index = 0; index < zip->count; index++) {
        const struct zip_member *member = entries[index].member;
        const char *path = with_slashes(zip_member_path(member), arena);
        if (!path)
            return false;
        uint64_t next = index + 1 < zip->count ? entries[index + 1].member->offset : UINT64_MAX;
        uint64_t end = larger(smaller(next, zip->directory_offset), member->offset);
        /* A member that starts in the directory or beyond gets no room, and so does not fit. */
        if (!strncmp(path, root, root_length))
            entries[count++] =
                (struct entry){.key = path + root_length, .member = member, .end = end};
        else if (is_nearly_inside(path, root, root_length))
            entries[count++] = (struct entry){.member = member, .end = end};
        folder->has_links |= member->is_link;
    }
    qsort(entries, count, sizeof *entries, compare_keys);
    while (folder->count < count && entries[folder->count].key)
        folder->count++;
    *all_count = count;
    return true;
}

duct_status zip_folder_open(const struct zip *zip, const char *root, size_t root_length,
                            struct catalog *catalog, duct_error *error) {
    struct store_object *file = zip->archive.object;
    struct zip_folder *folder = arena_allocate(&catalog->arena, sizeof *folder);
    if (!folder)
        return FAIL_MEMORY(error, file->path);
    *folder = (struct zip_folder){
        .base = {.names = &zip_namespace, .path = file->path, .is_remote = file->is_from_server},
        .zip = *zip,
        .file = file,
        .caches = caches_or_default(catalog->caches)};
    if (file->is_from_server)
        folder->base.consolidated = catalog->remote->options->consolidated;
    /* What is left over may be the rest of the last name. */
    duct_status status = zip->has_leftover && zip->count
                             ? zip_locate(zip, &zip->members[zip->count - 1], NULL,
                                          zip->directory_offset, &(uint64_t){0}, error)
                             : DUCT_OK;
    if (status)
        return status;
    size_t all_count;
    if (!make_entries(folder, root, root_length, &catalog->arena, &all_count))
        return FAIL_MEMORY(error, file->path);
    catalog->folder = &folder->base;
    struct suspects strays = {.folder = folder};
    for (struct entry *entry = folder->entries; entry < folder->entries + all_count; entry++)
        if (!entry->key || is_nearly_chunk_name(store_last_name(entry->key)))
            suspect(&strays, entry);
    return check_suspects(&strays, error);
}

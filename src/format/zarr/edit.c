#include "format/zarr/edit.h"

#include "base/arena.h"
#include "base/array.h"
#include "base/error.h"
#include "format/json_string.h"
#include "format/zarr/document.h"

struct kept_member {
    const char *key; /* it may hold a NUL */
    size_t key_bytes;
    struct json_span value;
};

struct kept_members {
    struct kept_member *all;
    size_t count, capacity, old_count;
    bool are_paths;
    struct arena arena;
};

/* Some writers start each path with a slash. */
static bool has_key(const struct kept_members *members, const struct kept_member *member,
                    struct json_text key) {
    size_t skipped = members->are_paths && *member->key == '/';
    return member->key_bytes - skipped == key.length &&
           memcmp(member->key + skipped, key.bytes, key.length) == 0;
}

static duct_status set_member(void *context, const struct json_member *member, duct_error *error) {
    struct kept_members *members = context;
    bool is_found = false;
    for (size_t index = 0; index < members->old_count; index++) {
        if (has_key(members, &members->all[index], member->key)) {
            members->all[index].value = member->value;
            is_found = true;
        }
    }
    if (is_found)
        return DUCT_OK;
    struct json_text key = member->key;
    struct kept_member kept = {
        arena_copy_text(&members->arena, key.length ? key.bytes : "", key.length), key.length,
        member->value};
    if (!kept.key ||
        !array_reserve(&members->all, &members->capacity, members->count + 1, sizeof kept))
        return fail_memory(error);
    members->all[members->count++] = kept;
    return DUCT_OK;
}

static int compare_keys(const void *left, const void *right) {
    return strcmp(((const struct kept_member *)left)->key,
                  ((const struct kept_member *)right)->key);
}

static void print_members(const struct kept_members *members, struct bytes *text) {
    bytes_add_text(text, "{");
    for (size_t index = 0, printed = 0; index < members->count; index++) {
        const struct kept_member *member = &members->all[index];
        if (!member->value.start)
            continue;
        bytes_add_text(text, !printed++ ? "" : members->are_paths ? ",\n" : ",");
        bytes_add_json_text(text, member->key, member->key_bytes);
        bytes_add_text(text, ":");
        bytes_add(text, member->value.start, (size_t)(member->value.end - member->value.start));
    }
    bytes_add_text(text, "}");
}

duct_status zarr_edit_object(struct json_span object, const struct zarr_edits *edits,
                             struct bytes *text, duct_error *error) {
    struct kept_members members = {.are_paths = edits->are_paths};
    duct_status status =
        object.start ? zarr_each_member(object, set_member, &members, error) : DUCT_OK;
    members.old_count = members.count;
    if (!status && edits->merged.start)
        status = zarr_each_member(edits->merged, set_member, &members, error);
    members.old_count = members.count;
    for (size_t index = 0; !status && index < edits->count; index++) {
        const struct zarr_edit *edit = &edits->all[index];
        status = set_member(&members,
                            &(struct json_member){.key = {edit->key, strlen(edit->key), NULL},
                                                  .value = edit->value},
                            error);
    }
    if (members.are_paths && members.count)
        qsort(members.all, members.count, sizeof *members.all, compare_keys);
    print_members(&members, text);
    free(members.all);
    arena_free(&members.arena);
    return status || !text->has_failed ? status : fail_memory(error);
}

duct_status zarr_set_member(struct json_span object, const char *key, struct json_span value,
                            struct bytes *text, duct_error *error) {
    return zarr_edit_object(
        object, &(struct zarr_edits){.all = &(struct zarr_edit){key, value}, .count = 1}, text,
        error);
}

duct_status zarr_edit_member(struct json_span object, const char *key,
                             const struct zarr_edits *edits, struct bytes *text,
                             duct_error *error) {
    struct json_span old;
    struct bytes value = {0};
    duct_status status = zarr_find_member(object, key, &old, error);
    if (!status && !(status = zarr_edit_object(old, edits, &value, error)))
        status = zarr_set_member(object, key, span_of_bytes(&value), text, error);
    bytes_free(&value);
    return status;
}

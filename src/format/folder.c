#include "format/folder.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/retry.h"
#include "format/dcp/dcp.h"
#include "format/detect.h"
#include "format/folder_rules.h"
#include "format/foreign.h"
#include "format/index.h"
#include "format/zarr/zarr.h"
#include "store/remote.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static duct_status fail_with_choices(const char *folder, const char *problem,
                                     const struct store_listing *choices, duct_error *error) {
    enum { MOST_LISTED = 12 };
    char list[sizeof error->message] = "";
    size_t used = 0;
    for (size_t index = 0; index < smaller(choices->count, MOST_LISTED) && used < sizeof list;
         index++)
        used += (size_t)snprintf(list + used, sizeof list - used, "%s%s", index ? ", " : "",
                                 choices->names[index]);
    return FAIL(error, DUCT_ERROR_FORMAT, "%s: %s: %s%s", folder, problem,
                choices->count ? list : "nothing", choices->count > MOST_LISTED ? ", ..." : "");
}

static duct_status fail_ambiguous(const char *folder, const struct store_listing *choices,
                                  duct_error *error) {
    return fail_with_choices(folder, "the folder holds several checkpoints; name one of", choices,
                             error);
}

/* For "model-00002-of-00005.safetensors": the position and width of 00002, and the total 5. */
struct numbering {
    int start, width;
    unsigned long total;
};

static struct numbering numbering_of(const char *name) {
    const char *of = name; /* the rule's pattern guarantees a match */
    for (const char *at = name; (at = strcasestr(at, "-of-")); at++)
        of = at;
    const char *digits = of;
    while (digits > name && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    return (struct numbering){(int)(digits - name), (int)(of - digits),
                              strtoul(of + strlen("-of-"), NULL, 10)};
}

/* Without an index, only the shards' numbers can show that a download is incomplete. */
static duct_status check_numbered_set(const char *folder, const struct store_listing *files,
                                      duct_error *error) {
    const char *first = files->names[0];
    struct numbering set = numbering_of(first);
    const char *ending = first + set.start + set.width;
    int width = set.width;
    for (size_t index = 1; index < files->count; index++) {
        const char *name = files->names[index];
        struct numbering own = numbering_of(name);
        if (own.start != set.start || strncmp(name, first, (size_t)set.start) != 0 ||
            strcmp(name + own.start + own.width, ending) != 0)
            return fail_ambiguous(folder, files, error);
        width = own.width < width ? own.width : width;
    }
    if (files->count >= set.total)
        return DUCT_OK;
    char name[512];
    unsigned long number = strtoul(first + set.start, NULL, 10) == 0 ? 0 : 1;
    do
        snprintf(name, sizeof name, "%.*s%0*lu%s", set.start, first, width, number++, ending);
    while (store_listing_has(files, name));
    return FAIL(error, DUCT_ERROR_NO_FILE, "%s: a shard is missing: %s", folder, name);
}

static duct_status open_all(const char *folder, const struct store_listing *files,
                            struct catalog *catalog, duct_error *error) {
    char *inside = store_path_inside(folder, "");
    duct_status status =
        inside ? format_open_shards(inside, files, catalog, error) : FAIL_MEMORY(error, folder);
    free(inside);
    if (!status && catalog_find_duplicates(catalog))
        status = fail_ambiguous(folder, files, error);
    if (status)
        format_close(catalog);
    return status;
}

static duct_status open_inside(const char *folder, const struct folder_choice *choice,
                               struct catalog *catalog, duct_error *error) {
    char *path = store_path_inside(folder, choice->files.names[0]);
    if (!path)
        return FAIL_MEMORY(error, folder);
    duct_status status = choice->takes == ZARR_FOLDER
                             ? zarr_open(path, catalog, &(bool){false}, error)
                             : format_open_file(path, &index_format, catalog, error);
    free(path);
    return status;
}

/* Absolute, since the working directory may change before a conversion. */
duct_status folder_note_model(const char *folder, struct catalog *catalog, duct_error *error) {
    if (store_is_url(folder) && !store_is_hub(folder) && !remote_is_bucket(folder))
        return DUCT_OK;
    char *absolute = store_is_url(folder) ? strdup(folder) : RETRY_POINTER(realpath(folder, NULL));
    const char *known = absolute ? absolute : folder;
    bool lacks_memory = !absolute && errno == ENOMEM;
    catalog->model_folder = arena_copy_text(&catalog->arena, known, strlen(known));
    free(absolute);
    if (catalog->model_folder && !lacks_memory)
        return DUCT_OK;
    format_close(catalog);
    return FAIL_MEMORY(error, folder);
}

static duct_status fail_without_choice(const char *folder, const struct store_listing *entries,
                                       duct_error *error) {
    struct store_listing steps = {0};
    bool has_memory = true;
    for (size_t index = 0; has_memory && index < entries->count; index++)
        if (fnmatch("@(step|checkpoint)-+([0-9])", entries->names[index], FNM_EXTMATCH) == 0)
            has_memory = store_listing_add(&steps, entries->names[index]);
    duct_status status;
    if (!has_memory)
        status = FAIL_MEMORY(error, folder);
    else if (steps.count > 1)
        status = fail_ambiguous(folder, &steps, error);
    else if (steps.count)
        status =
            fail_with_choices(folder, "the checkpoint is one folder down; name it", &steps, error);
    else
        status =
            fail_with_choices(folder, "the folder has no checkpoint; it holds", entries, error);
    store_listing_free(&steps);
    return status;
}

static duct_status open_choice(const char *folder, const struct store_listing *entries,
                               const struct folder_choice *choice, struct catalog *catalog,
                               duct_error *error) {
    const struct store_listing *files = &choice->files;
    if (!files->count && store_listing_has(entries, "model_index.json"))
        return FAIL(error, DUCT_ERROR_FORMAT,
                    "%s: this is a diffusers pipeline; name the folder of one of its parts",
                    folder);
    if (!files->count)
        return foreign_check_folder(folder, entries, error)
                   ? DUCT_ERROR_FORMAT
                   : fail_without_choice(folder, entries, error);
    if (choice->takes == DISTRIBUTED)
        return dcp_open_folder(folder, entries, files, catalog, error);
    if (choice->takes == ONE_FILE || choice->takes == ZARR_FOLDER)
        return files->count > 1 ? fail_ambiguous(folder, files, error)
                                : open_inside(folder, choice, catalog, error);
    duct_status status =
        choice->takes == NUMBERED_SET ? check_numbered_set(folder, files, error) : DUCT_OK;
    return status ? status : open_all(folder, files, catalog, error);
}

/* Lists the folder again. A listing is not atomic, so it may miss both a file that is being removed
 * and its replacement. */
static duct_status check_choice(const char *folder, const struct store_listing *chosen,
                                duct_error *error) {
    struct store_listing entries;
    struct folder_choice now = {0};
    duct_status status = store_list(NULL, folder, &entries, error);
    if (!status && !folder_choose(&entries, &now))
        status = FAIL_MEMORY(error, folder);
    bool is_same = now.files.count == chosen->count;
    for (size_t index = 0; is_same && index < chosen->count; index++)
        is_same = strcmp(now.files.names[index], chosen->names[index]) == 0;
    store_listing_free(&now.files);
    store_listing_free(&entries);
    return status || is_same ? status : format_fail_replaced(folder, error);
}

static duct_status open_by_rules(const char *folder, const struct store_listing *entries,
                                 struct catalog *catalog, duct_error *error) {
    struct folder_choice choice;
    bool has_chosen = folder_choose(entries, &choice);
    duct_status status = has_chosen ? open_choice(folder, entries, &choice, catalog, error)
                                    : FAIL_MEMORY(error, folder);
    duct_status checked =
        has_chosen && !store_is_url(folder) ? check_choice(folder, &choice.files, error) : DUCT_OK;
    if (checked)
        format_close(catalog);
    store_listing_free(&choice.files);
    return checked ? checked : status;
}

/* The commit in refs/main, or "" if the model was only fetched by another revision. */
static void read_main_commit(struct remote *remote, const char *folder, char *commit,
                             size_t capacity) {
    struct store_object *reference = NULL;
    char *path = store_path_inside(folder, "refs/main");
    memset(commit, 0, capacity);
    if (path && store_open(remote, path, &reference, NULL) == DUCT_OK)
        store_read(reference, 0, commit, smaller(reference->size, capacity - 1), NULL);
    commit[strcspn(commit, " \r\n")] = '\0';
    store_close(reference);
    free(path);
}

/* A model's folder in the Hugging Face cache resolves to its main snapshot, or its only one. */
static duct_status find_snapshot(struct remote *remote, const char *folder, char **snapshot,
                                 duct_error *error) {
    char commit[128];
    read_main_commit(remote, folder, commit, sizeof commit);
    struct store_listing commits = {0};
    char *snapshots = store_path_inside(folder, "snapshots");
    duct_status status =
        snapshots ? store_list(remote, snapshots, &commits, error) : FAIL_MEMORY(error, folder);
    if (!status && commits.count != 1 && !store_listing_has(&commits, commit))
        status = fail_with_choices(snapshots, "no snapshot is the main one; name one of", &commits,
                                   error);
    if (!status) {
        *snapshot = store_path_inside(snapshots, commits.count == 1 ? commits.names[0] : commit);
        if (!*snapshot)
            status = FAIL_MEMORY(error, folder);
    }
    store_listing_free(&commits);
    free(snapshots);
    return status;
}

/* If the server refuses to list the folder, tries the usual file names. If none exists, returns the
 * listing's error. */
static duct_status list_or_guess(struct remote *remote, const char *path,
                                 struct store_listing *entries, duct_error *error) {
    duct_status status = store_list(remote, path, entries, error);
    if (!store_is_url(path) ||
        (status != DUCT_ERROR_UNSUPPORTED && status != DUCT_ERROR_PERMISSION))
        return status;
    const char *name;
    for (size_t number = 0; (name = folder_usual_name(number)); number++) {
        char *file = store_path_inside(path, name);
        bool is_there = false;
        duct_status probed =
            file ? store_probe(remote, file, &is_there, error) : FAIL_MEMORY(error, path);
        free(file);
        if (probed)
            return probed;
        struct file_name entry = file_name_of(name);
        entry.text[strcspn(entry.text, "/")] = '\0';
        if (is_there)
            return store_listing_add(entries, entry.text) ? DUCT_OK : FAIL_MEMORY(error, path);
    }
    if (status == DUCT_ERROR_UNSUPPORTED && store_is_hub(path)) /* offline, as it has said */
        return error ? (error->status = DUCT_ERROR_NO_FILE) : DUCT_ERROR_NO_FILE;
    return status == DUCT_ERROR_PERMISSION
               ? status
               : FAIL(error, DUCT_ERROR_NO_FILE,
                      "%s: not found: the server gives no Zarr metadata there, and no model file "
                      "of a usual name",
                      path);
}

duct_status folder_open(const char *path, struct catalog *catalog, bool *is_found,
                        duct_error *error) {
    struct store_listing entries;
    char *snapshot = NULL;
    duct_status status = list_or_guess(catalog->remote, path, &entries, error);
    *is_found = entries.count > 0 || status == DUCT_ERROR_IO || status == DUCT_ERROR_MEMORY;
    if (!status && !*is_found && store_is_url(path))
        status = FAIL(error, DUCT_ERROR_NO_FILE, "%s: not found: there is nothing under this name",
                      path);
    if (!status && folder_is_cache(&entries)) {
        store_listing_free(&entries);
        status = find_snapshot(catalog->remote, path, &snapshot, error);
        if (!status)
            status = store_list(catalog->remote, snapshot, &entries, error);
    }
    if (!status)
        status = open_by_rules(snapshot ? snapshot : path, &entries, catalog, error);
    if (!status)
        status = folder_note_model(snapshot ? snapshot : path, catalog, error);
    store_listing_free(&entries);
    free(snapshot);
    return status;
}

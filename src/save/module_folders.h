/* The subfolders that belong to a model, such as the modules of sentence-transformers. */
#pragma once

#include "store/store.h"

#define MODULES_LIST "modules.json"

struct module_walk {
    const char *model_folder;
    struct remote *remote;      /* if that is a URL */
    bool follows_links;         /* in the paths of the list */
    struct store_listing files; /* found so far, relative to the model's folder; free it */
};

/* Adds the files below one subfolder, without hidden ones or those in linked folders. */
duct_status module_folders_add(struct module_walk *walk, const char *name, duct_error *error);

/* The same for each subfolder that the text of a modules.json names. */
duct_status module_folders_add_listed(struct module_walk *walk, const char *text, size_t length,
                                      duct_error *error);

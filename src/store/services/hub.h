/* A repository of the Hugging Face hub, with huggingface_hub's names and variables. Messages name
 * no file. */
#pragma once

#include "store/listing.h"
#include "store/services/service.h"

enum { COMMIT_LETTERS = 40 };

/* Its texts lie in an arena. Once it has a commit, only `folders` changes. */
struct hub_repository {
    const char *kind, *name, *revision; /* such as "models", "org/name" and "main" */
    const char *endpoint, *token;       /* the token may be NULL */
    const char *cache;                  /* this repository's folder; or NULL */
    const char *offline_reason;         /* NULL if the hub may be asked */

    char commit[COMMIT_LETTERS + 1]; /* empty until it is resolved */
    const char *root;                /* "hf://org/name@commit/" */
    bool has_all_files;
    struct store_listing files;   /* whole paths, if all are known */
    struct store_listing folders; /* otherwise, those seen in listings; under the process lock */
};

/* Takes the URL apart, and reads the variables. `inner` is the rest of the URL. */
duct_status hub_parse(const char *url, struct arena *arena, struct hub_repository *hub,
                      const char **inner, duct_error *error);

/* Fails with DUCT_ERROR_MEMORY, or with DUCT_ERROR_FORMAT if the text is no commit's hash. */
duct_status hub_set_commit(struct hub_repository *hub, const char *text, struct arena *arena);

/* Says what to do about a refusal, by its status and X-Error-Code. DUCT_OK for other answers. */
duct_status hub_explain(const struct hub_repository *hub, unsigned status, const char *code,
                        duct_error *error);

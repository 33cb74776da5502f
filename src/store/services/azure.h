/* Azure's credentials. A plain web URL may carry a shared access signature too. */
#pragma once

#include "store/services/service.h"

/* Whether the options' SAS token is for this path. */
bool azure_takes_sas_token(const struct storage_options *options, const struct given_path *given);

/* Fails if the URL is Azure's and would not be opened with the identity that was set up for it. */
duct_status azure_check_identity(const struct storage_options *options,
                                 const struct given_path *given, duct_error *error);

/* Adds the given path's own query, and the options' token or else `fallback`, which may be NULL. */
void azure_add_queries(const struct target *target, const char *fallback, struct address *address);

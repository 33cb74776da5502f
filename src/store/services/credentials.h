/* Deciding which service each credential among the storage options belongs to. Messages name no
 * file, and no value. */
#pragma once

#include "store/services/options.h"

/* Completes options that have been read, for URLs of these services. Fails if one cannot be
 * honoured, or if it is not clear where a credential would go. */
duct_status options_assign(struct storage_options *options, unsigned services, duct_error *error);

/* Whether the option `headers` has credentials of its own. */
bool credentials_are_in_headers(const struct storage_options *options);

/* For an identity that is configured, but that only its cloud's library can use. `extra` is that of
 * the Python package, and `remedy` is the way without it. */
duct_status credentials_fail_without_library(const char *identity, const char *extra,
                                             const char *remedy, duct_error *error);

/* A profile's credential_process: a command that prints credentials as JSON. */
#pragma once

#include "store/services/options.h"

/* Runs it without a shell, and sets the options' key, secret, session token and expiry. */
duct_status aws_process_run(const char *command, struct storage_options *options,
                            duct_error *error);

/* Splits `text` in place as Python's shlex does, into words that each end with a NUL. Returns how
 * many there are, or 0 if a quote is not closed. */
size_t aws_split_words(char *text);

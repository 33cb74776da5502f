/* What AWS's tools take from the environment and from their two files. */
#pragma once

#include "store/services/options.h"

/* Fills in what the options leave open. With no identity anywhere, requests are anonymous. It may
 * run the profile's credential_process. */
duct_status aws_settings_complete(struct storage_options *options, duct_error *error);

/* The folders that torch.distributed.checkpoint writes: a pickle that lists each tensor's shards,
 * and files that hold the shards' archives end to end. */
#pragma once

#include "format/format.h"

#define DCP_METADATA ".metadata"

/* Recognises the pickle. */
extern const struct format dcp_format;

/* `names` are its one .metadata file, or one for each rank, or else the data files of a save that
 * has written neither. `entries` is all that the folder holds. */
duct_status dcp_open_folder(const char *folder, const struct store_listing *entries,
                            const struct store_listing *names, struct catalog *catalog,
                            duct_error *error);

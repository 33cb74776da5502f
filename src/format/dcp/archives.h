/* Each shard is a torch.save archive. There may be millions, so the headers of one are read only
 * when it is first needed. Threads may open the same shard at once. */
#pragma once

#include "catalog/sharding.h"

/* Sets the shard's `contents`. */
duct_status dcp_open_archive(struct tensor_shard *shard, duct_error *error);

/* The same for several, in parallel. */
duct_status dcp_open_archives(const struct shard_read *reads, size_t count, duct_error *error);

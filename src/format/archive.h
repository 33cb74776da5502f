/* A zip file from torch.save or numpy.savez, or a zipped Zarr store. Only its central directory
 * shows which it is. */
#pragma once

#include "format/format.h"

extern const struct format archive_format;

/* A zip file, which torch.save or numpy.savez wrote. Only its directory tells which. */
#pragma once

#include "format/format.h"

extern const struct format archive_format;

/* Which files of a model folder make its checkpoint. docs/formats.md states the rules. */
#pragma once

#include "format/format.h"

duct_status folder_open(const char *path, struct catalog *catalog, duct_error *error);

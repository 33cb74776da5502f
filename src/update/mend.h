/* Consolidated metadata falls behind if a writer fails between a node's document and its groups'.
 */
#pragma once

#include "update/documents.h"

/* Consolidates again each node that the root or a group above it lacks, or lists with another shape
 * or other attributes. `catalog` has the nodes' own documents. What is damaged, or may not be
 * written, is left alone. */
duct_status hierarchy_mend(const struct hierarchy *hierarchy, const struct catalog *catalog,
                           duct_error *error);

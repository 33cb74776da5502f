/* AWS Signature Version 4, for S3. libcurl's own has changed how it encodes paths twice
 * since 8.0, and before 8.3 did not sort queries. */
#pragma once

#include "store/services/service.h"

#include <time.h>

/* Adds header lines, those of the options and the operation too. The URL must be encoded as S3 does
 * it, with its query in order. */
void signature_add(const struct target *target, const char *url, time_t now, struct bytes *headers);

/* Enough of S3 for a save, over the folder "bucket". It checks neither signatures nor conditions.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Answers a request for "/bucket/...", of which `length` bytes have been read. */
bool bucket_answer(int line, char *request, size_t length);

/* Makes the folder if it is missing. */
void empty_bucket(void);

/* Sends "s3://bucket/" to the server at this URL, by the environment. NULL undoes that. */
void use_bucket(const char *url);

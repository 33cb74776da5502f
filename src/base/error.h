/* Filling a duct_error. Each macro evaluates to the status, so `return FAIL(...)` reads well. */
#pragma once

#include <errno.h>
#include <tensorduct.h>

/* Control codes are escaped. A long message loses its middle, so that the cause survives. */
__attribute__((format(printf, 4, 5))) void error_set(duct_error *error, duct_status status,
                                                     int system_error, const char *format, ...);

/* Puts "<formatted>: " before the message. */
__attribute__((format(printf, 2, 3))) void error_prefix(duct_error *error, const char *format, ...);

/* "<path>: <action>: <strerror>", with the status that fits. `action` may be NULL. */
void error_set_errno(duct_error *error, int number, const char *path, const char *action);

duct_status error_status_of_errno(int number);

#define FAIL(error, status, ...) (error_set(error, status, 0, __VA_ARGS__), (duct_status)(status))
/* For data that a writer has replaced. ESTALE tells the caller that a retry may succeed. */
#define FAIL_REPLACED(error, ...)                                                                  \
    (error_set(error, DUCT_ERROR_IO, ESTALE, __VA_ARGS__), (duct_status)DUCT_ERROR_IO)
#define FAIL_MEMORY(error, path) FAIL(error, DUCT_ERROR_MEMORY, "%s: out of host memory", path)

/* Evaluates to `status`, which must be a variable. A failure's message gets error_prefix. */
#define WITH_PREFIX(status, error, ...)                                                            \
    ((status) ? (error_prefix(error, __VA_ARGS__), (status)) : DUCT_OK)

/* For a message that names no file. */
static inline duct_status fail_memory(duct_error *error) {
    return FAIL(error, DUCT_ERROR_MEMORY, "out of host memory");
}

/* Copies a saved error to `error`, and returns its status. */
static inline duct_status fail_with(duct_error *error, const duct_error *failure) {
    if (error)
        *error = *failure;
    return failure->status;
}

static inline duct_status fail_errno(duct_error *error, int number, const char *path,
                                     const char *action) {
    error_set_errno(error, number, path, action);
    duct_status status = error_status_of_errno(number);
    return status ? status : DUCT_ERROR_IO;
}

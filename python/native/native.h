/* tensorduct._native: the C library for the Python package. _native.pyi describes the functions. */
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030a0000
#include <Python.h>

#include <tensorduct.h>

/* The duct_status of a call that may block, made without the GIL. */
#define WITHOUT_GIL(call)                                                                          \
    __extension__({                                                                                \
        PyThreadState *released = PyEval_SaveThread();                                             \
        duct_status outcome = (call);                                                              \
        PyEval_RestoreThread(released);                                                            \
        outcome;                                                                                   \
    })

/* Raises the exception for the error, and returns NULL. */
PyObject *raise_error(const duct_error *error);

/* A duct_stop_callback for a thread that has released the GIL. Leaves the exception set. */
bool has_signal_raised(void *user);

PyObject *tuple_of_numbers(const uint64_t *numbers, size_t count);

/* NULL, with an exception, for another object. */
duct_checkpoint *checkpoint_of(PyObject *capsule);
duct_future *future_of(PyObject *job);

/* The outcome of opening: a capsule that keeps `owner` alive, or an exception. */
PyObject *wrap_checkpoint(duct_status status, duct_checkpoint *checkpoint, PyObject *owner,
                          const duct_error *error);

/* Takes the future, also if it fails, and keeps `owners` until nothing is in flight. */
PyObject *job_of_future(duct_future *future, PyObject *owners);

/* None is DEFAULT. */
bool parse_route_and_cache(const char *route_name, const char *cache_name, duct_route *route,
                           duct_cache *cache);

/* None is DUCT_AS_STORED, or DUCT_GDS_DEFAULT. */
bool parse_dtype(const char *name, duct_dtype *dtype);
bool parse_gds(const char *name, duct_gds *gds);

/* The one argument is an EngineOptions. */
bool parse_settings(PyObject *arguments, duct_engine_options *settings);

/* Its user is a function that returns the options as JSON in bytes. */
duct_credentials_callback renew_credentials;

/* A Request. The pointers lead into `row`, and the memory's owner is appended to `owners`. */
bool parse_request(PyObject *row, PyObject *owners, duct_request *request);

/* None for NULL. */
PyObject *fields_of_report(const duct_report *report);

/* An offset and a Span. */
bool parse_range(PyObject *row, duct_range *range);

extern PyMethodDef bucket_functions[], checkpoint_functions[], credentials_functions[],
    file_functions[], index_functions[], job_functions[], notice_functions[], memory_functions[],
    queue_functions[], save_functions[], store_functions[], stream_functions[], table_functions[];

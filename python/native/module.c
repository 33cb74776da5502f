/* The module itself, errors, and the default engine's settings. */
#include "native.h"

PyObject *raise_error(const duct_error *error) {
    PyObject *errors = PyImport_ImportModule("tensorduct._errors");
    PyObject *exception =
        errors ? PyObject_CallMethod(errors, "from_status", "iiy", (int)error->status,
                                     error->system_error, error->message)
               : NULL;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(errors);
    return NULL;
}

bool has_signal_raised(void *Py_UNUSED(user)) {
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return has_raised;
}

PyObject *tuple_of_numbers(const uint64_t *numbers, size_t count) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t index = 0; tuple && index < count; index++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[index]);
        if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)index, number) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

bool parse_route_and_cache(const char *route_name, const char *cache_name, duct_route *route,
                           duct_cache *cache) {
    duct_error error;
    bool failed = (route_name && duct_route_parse(route_name, route, &error)) ||
                  (cache_name && duct_cache_parse(cache_name, cache, &error));
    return !failed || raise_error(&error);
}

bool parse_dtype(const char *name, duct_dtype *dtype) {
    duct_error error;
    return !name || !duct_dtype_parse(name, dtype, &error) || raise_error(&error);
}

bool parse_gds(const char *name, duct_gds *gds) {
    duct_error error;
    return !name || !duct_gds_parse(name, gds, &error) || raise_error(&error);
}

static PyObject *check_route(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *route, *cache;
    if (!PyArg_ParseTuple(arguments, "zz", &route, &cache) ||
        !parse_route_and_cache(route, cache, &(duct_route){0}, &(duct_cache){0}))
        return NULL;
    Py_RETURN_NONE;
}

bool parse_settings(PyObject *arguments, duct_engine_options *settings) {
    *settings = (duct_engine_options)DUCT_ENGINE_OPTIONS_INIT;
    const char *route, *cache, *gds;
    if (!PyArg_ParseTuple(arguments, "(kkIIzzIIzkIkIIkk)", &settings->staging_bytes,
                          &settings->block_bytes, &settings->threads, &settings->queue_depth,
                          &route, &cache, &settings->io_uring, &settings->log, &gds,
                          &settings->gds_threshold_bytes, &settings->local_ranks,
                          &settings->chunk_cache_bytes, &settings->checksums, &settings->decode_on,
                          &settings->gpu_scratch_bytes, &settings->upload_bytes) ||
        !parse_route_and_cache(route, cache, &settings->route, &settings->cache))
        return false;
    return parse_gds(gds, &settings->gds);
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_engine_options options;
    if (!parse_settings(arguments, &options))
        return NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_engine_configure(NULL, &options, &error));
    return status ? raise_error(&error) : Py_BuildValue("");
}

static PyObject *settings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    duct_engine_options options = DUCT_ENGINE_OPTIONS_INIT;
    duct_error error;
    if (duct_engine_settings(NULL, &options, &error))
        return raise_error(&error);
    return Py_BuildValue("kkIIssIIskIkIIkk", options.staging_bytes, options.block_bytes,
                         options.threads, options.queue_depth, duct_route_name(options.route),
                         duct_cache_name(options.cache), options.io_uring, options.log,
                         duct_gds_name(options.gds), options.gds_threshold_bytes,
                         options.local_ranks, options.chunk_cache_bytes, options.checksums,
                         options.decode_on, options.gpu_scratch_bytes, options.upload_bytes);
}

static PyObject *trim(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyThreadState *thread = PyEval_SaveThread();
    duct_engine_trim(NULL);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyMethodDef engine_functions[] = {
    {"check_route", check_route, METH_VARARGS, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {"settings", settings, METH_NOARGS, NULL},
    {"trim", trim, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorduct._native",
                                     .m_size = -1, .m_methods = engine_functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, bucket_functions) ||
                   PyModule_AddFunctions(module, checkpoint_functions) ||
                   PyModule_AddFunctions(module, credentials_functions) ||
                   PyModule_AddFunctions(module, file_functions) ||
                   PyModule_AddFunctions(module, index_functions) ||
                   PyModule_AddFunctions(module, job_functions) ||
                   PyModule_AddFunctions(module, notice_functions) ||
                   PyModule_AddFunctions(module, memory_functions) ||
                   PyModule_AddFunctions(module, queue_functions) ||
                   PyModule_AddFunctions(module, save_functions) ||
                   PyModule_AddFunctions(module, store_functions) ||
                   PyModule_AddFunctions(module, stream_functions) ||
                   PyModule_AddFunctions(module, table_functions) ||
                   PyModule_AddStringConstant(module, "version", duct_version())))
        Py_CLEAR(module);
    return module;
}

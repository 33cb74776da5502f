/* Making a checkpoint from a table of chunks. */
#include "native.h"

#include <stdio.h>

static const char capsule_name[] = "tensorduct.table";

static duct_table *table_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, capsule_name);
}

/* Its context is a list of the functions that renew its credentials. */
static void close_table(PyObject *capsule) {
    duct_table_close(table_of(capsule));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static void take_renewal(duct_open_options *options, PyObject *renew) {
    options->on_expired = renew == Py_None ? NULL : renew_credentials;
    options->user = renew;
}

static PyObject *none_or_raise(duct_status status, const duct_error *error) {
    return PyErr_Occurred() ? NULL : status ? raise_error(error) : Py_BuildValue("");
}

static PyObject *table_create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    PyObject *renew;
    duct_open_options options = {sizeof options, .should_stop = has_signal_raised};
    if (!PyArg_ParseTuple(arguments, "yzzO", &path, &options.part, &options.storage_options,
                          &renew))
        return NULL;
    take_renewal(&options, renew);
    duct_table *table = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_table_create(path, &options, &table, &error));
    PyObject *renewals = PyErr_Occurred() ? NULL
                         : status         ? raise_error(&error)
                                          : Py_BuildValue("[O]", renew);
    PyObject *capsule = renewals ? PyCapsule_New(table, capsule_name, close_table) : NULL;
    if (!capsule) {
        duct_table_close(table);
        Py_XDECREF(renewals);
        return NULL;
    }
    PyCapsule_SetContext(capsule, renewals);
    return Py_BuildValue("NNk", capsule, PyUnicode_DecodeFSDefault(duct_table_path(table)),
                         duct_table_size(table));
}

static PyObject *table_read(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *data;
    uint64_t offset;
    Py_ssize_t nbytes;
    duct_table *table;
    if (!PyArg_ParseTuple(arguments, "Okn", &capsule, &offset, &nbytes) ||
        !(table = table_of(capsule)) || !(data = PyBytes_FromStringAndSize(NULL, nbytes)))
        return NULL;
    char *place = PyBytes_AsString(data);
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_table_read(table, offset, place, (uint64_t)nbytes, &error));
    if (!status && !PyErr_Occurred())
        return data;
    Py_DECREF(data);
    return none_or_raise(status, &error);
}

static PyObject *table_add_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *rows, *renew;
    duct_open_options options = DUCT_OPEN_OPTIONS_INIT;
    duct_table *table;
    if (!PyArg_ParseTuple(arguments, "OO!zO", &capsule, &PyTuple_Type, &rows,
                          &options.storage_options, &renew) ||
        !(table = table_of(capsule)) || PyList_Append(PyCapsule_GetContext(capsule), renew) != 0)
        return NULL;
    take_renewal(&options, renew);
    size_t count = (size_t)PyTuple_Size(rows);
    const char **paths = PyMem_Calloc(count, sizeof *paths);
    if (!paths)
        return PyErr_NoMemory();
    bool parsed = true;
    for (size_t index = 0; parsed && index < count; index++)
        parsed = PyArg_Parse(PyTuple_GetItem(rows, (Py_ssize_t)index), "y", &paths[index]);
    duct_error error;
    duct_status status =
        WITHOUT_GIL(parsed ? duct_table_add_files(table, paths, count, &options, &error) : DUCT_OK);
    PyMem_Free(paths);
    return none_or_raise(status, &error);
}

static PyObject *table_add_node(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    duct_table_node node = DUCT_TABLE_NODE_INIT;
    int is_contiguous;
    duct_table *table;
    if (!PyArg_ParseTuple(arguments, "Oszzzzp", &capsule, &node.name, &node.metadata,
                          &node.attributes, &node.attribute_types, &node.problem, &is_contiguous) ||
        !(table = table_of(capsule)))
        return NULL;
    node.is_contiguous = is_contiguous;
    duct_error error;
    return none_or_raise(duct_table_add_node(table, &node, &error), &error);
}

static PyObject *table_set_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *chunks, *data;
    Py_ssize_t node, chunk_bytes, data_bytes;
    duct_table *table;
    if (!PyArg_ParseTuple(arguments, "Ony#y#", &capsule, &node, &chunks, &chunk_bytes, &data,
                          &data_bytes) ||
        !(table = table_of(capsule)))
        return NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_table_set_chunks(
        table, (size_t)node, (const void *)chunks, (size_t)chunk_bytes / sizeof(duct_chunk), data,
        (size_t)data_bytes, &error));
    return none_or_raise(status, &error);
}

/* `function` returns None, or the fields of a duct_error. Only a signal's handler raises in it. */
static bool list_chunks(void *function, duct_table *Py_UNUSED(table), size_t node,
                        duct_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(function, "n", (Py_ssize_t)node);
    bool is_listed = result == Py_None;
    int status = DUCT_ERROR_CANCELLED;
    const char *message = "listing its chunks was interrupted";
    if (!is_listed &&
        !(result && PyArg_ParseTuple(result, "iiy", &status, &error->system_error, &message))) {
        if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
            PyErr_SetInterrupt();
        PyErr_Clear();
    }
    error->status = (duct_status)status;
    snprintf(error->message, sizeof error->message, "%s", message);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return is_listed;
}

static PyObject *open_table(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *function;
    const char *format;
    duct_table *table;
    if (!PyArg_ParseTuple(arguments, "OsO", &capsule, &format, &function) ||
        !(table = table_of(capsule)))
        return NULL;
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(
        duct_checkpoint_open_table(table, format, list_chunks, function, &checkpoint, &error));
    return wrap_checkpoint(status, checkpoint, arguments, &error);
}

PyMethodDef table_functions[] = {
    {"table_create", table_create, METH_VARARGS, NULL},
    {"table_read", table_read, METH_VARARGS, NULL},
    {"table_add_files", table_add_files, METH_VARARGS, NULL},
    {"table_add_node", table_add_node, METH_VARARGS, NULL},
    {"table_set_chunks", table_set_chunks, METH_VARARGS, NULL},
    {"open_table", open_table, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* duct_bucket. A bucket closes when its capsule goes. */
#include "native.h"

static const char capsule_name[] = "tensorduct.bucket";

/* Its context is the function that renews its credentials. */
static void close_bucket(PyObject *capsule) {
    duct_bucket_close(PyCapsule_GetPointer(capsule, capsule_name));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static int parse_bucket(PyObject *capsule, void *bucket) {
    return (*(duct_bucket **)bucket = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

/* A signal's handler may have raised meanwhile. */
static bool has_succeeded(duct_status status, const duct_error *error) {
    return !PyErr_Occurred() && (!status || raise_error(error));
}

static PyObject *open_bucket(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *url;
    PyObject *renew;
    duct_open_options options = {sizeof options, .should_stop = has_signal_raised};
    if (!PyArg_ParseTuple(arguments, "yzO", &url, &options.storage_options, &renew))
        return NULL;
    options.on_expired = renew == Py_None ? NULL : renew_credentials;
    options.user = renew;
    duct_bucket *bucket = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_bucket_open(url, &options, &bucket, &error));
    PyObject *capsule =
        has_succeeded(status, &error) ? PyCapsule_New(bucket, capsule_name, close_bucket) : NULL;
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(renew));
    else
        duct_bucket_close(bucket);
    return capsule;
}

static void add_row(void *list, const char *name, const char *upload, double age_seconds) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *row = PyErr_Occurred() ? NULL : Py_BuildValue("yyd", name, upload, age_seconds);
    if (row)
        PyList_Append(list, row);
    Py_XDECREF(row);
    PyGILState_Release(state);
}

static PyObject *list_objects(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    const char *folder;
    int lists_uploads;
    PyObject *list;
    if (!PyArg_ParseTuple(arguments, "O&yp", parse_bucket, &bucket, &folder, &lists_uploads) ||
        !(list = PyList_New(0)))
        return NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_bucket_list(bucket, folder, lists_uploads, add_row, list, &error));
    if (!has_succeeded(status, &error))
        Py_CLEAR(list);
    return list;
}

static PyObject *version_of(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O&y", parse_bucket, &bucket, &name))
        return NULL;
    char version[DUCT_BUCKET_VERSION_BYTES];
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_bucket_version(bucket, name, version, &error));
    return has_succeeded(status, &error) ? PyBytes_FromString(version) : NULL;
}

static PyObject *read_range(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    const char *name;
    uint64_t offset, object_bytes = 0;
    Py_ssize_t nbytes;
    PyObject *data;
    if (!PyArg_ParseTuple(arguments, "O&ykn", parse_bucket, &bucket, &name, &offset, &nbytes) ||
        !(data = PyBytes_FromStringAndSize(NULL, nbytes)))
        return NULL;
    char *to = PyBytes_AsString(data);
    duct_error error;
    duct_status status = WITHOUT_GIL(
        duct_bucket_read(bucket, name, offset, to, (size_t)nbytes, &object_bytes, &error));
    PyObject *result =
        has_succeeded(status, &error) ? Py_BuildValue("Ok", data, object_bytes) : NULL;
    Py_DECREF(data);
    return result;
}

static PyObject *write_object(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    const char *name, *data, *version;
    Py_ssize_t nbytes, version_bytes;
    if (!PyArg_ParseTuple(arguments, "O&yy#z#", parse_bucket, &bucket, &name, &data, &nbytes,
                          &version, &version_bytes))
        return NULL;
    duct_error error;
    duct_status status =
        WITHOUT_GIL(duct_bucket_write(bucket, name, data, (size_t)nbytes, version, &error));
    return has_succeeded(status, &error) ? Py_BuildValue("") : NULL;
}

static PyObject *copy_object(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    const char *from, *to;
    if (!PyArg_ParseTuple(arguments, "O&yy", parse_bucket, &bucket, &from, &to))
        return NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_bucket_copy(bucket, from, to, &error));
    return has_succeeded(status, &error) ? Py_BuildValue("") : NULL;
}

static PyObject *remove_objects(PyObject *Py_UNUSED(module), PyObject *arguments) {
    duct_bucket *bucket;
    PyObject *rows;
    if (!PyArg_ParseTuple(arguments, "O&O!", parse_bucket, &bucket, &PyTuple_Type, &rows))
        return NULL;
    Py_ssize_t count = PyTuple_Size(rows), upload_bytes;
    const char **names = PyMem_Calloc(2 * (size_t)count + 1, sizeof *names);
    if (!names)
        return PyErr_NoMemory();
    bool parsed = true;
    for (Py_ssize_t index = 0; parsed && index < count; index++)
        parsed = PyArg_ParseTuple(PyTuple_GetItem(rows, index), "yz#", &names[index],
                                  &names[count + index], &upload_bytes);
    duct_error error;
    duct_status status = WITHOUT_GIL(
        parsed ? duct_bucket_remove(bucket, names, names + count, (size_t)count, &error) : DUCT_OK);
    PyMem_Free(names);
    return has_succeeded(status, &error) ? Py_BuildValue("") : NULL;
}

PyMethodDef bucket_functions[] = {
    {"bucket_open", open_bucket, METH_VARARGS, NULL},
    {"bucket_list", list_objects, METH_VARARGS, NULL},
    {"bucket_version", version_of, METH_VARARGS, NULL},
    {"bucket_read", read_range, METH_VARARGS, NULL},
    {"bucket_write", write_object, METH_VARARGS, NULL},
    {"bucket_copy", copy_object, METH_VARARGS, NULL},
    {"bucket_remove", remove_objects, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

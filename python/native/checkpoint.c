/* Opening and listing. A checkpoint closes when its capsule goes, so no thread can lose it
 * mid-call. */
#include "native.h"

static const char capsule_name[] = "tensorduct.checkpoint";

duct_checkpoint *checkpoint_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, capsule_name);
}

/* Its context keeps its callbacks alive. Jobs hold the capsule for that. */
static void close_checkpoint(PyObject *capsule) {
    duct_checkpoint_close(checkpoint_of(capsule));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

PyObject *wrap_checkpoint(duct_status status, duct_checkpoint *checkpoint, PyObject *owner,
                          const duct_error *error) {
    PyObject *capsule = PyErr_Occurred() ? NULL
                        : status ? raise_error(error)
                                 : PyCapsule_New(checkpoint, capsule_name, close_checkpoint);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(owner));
    else
        duct_checkpoint_close(checkpoint);
    return capsule;
}

static PyObject *open_checkpoint(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *rows, *renew;
    duct_open_options options = DUCT_OPEN_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "O!zzO", &PyTuple_Type, &rows, &options.part,
                          &options.storage_options, &renew))
        return NULL;
    options.on_expired = renew == Py_None ? NULL : renew_credentials;
    options.user = renew;
    options.should_stop = has_signal_raised;
    size_t count = (size_t)PyTuple_Size(rows);
    const char **paths = PyMem_Calloc(count, sizeof *paths);
    if (!paths)
        return PyErr_NoMemory();
    bool parsed = true;
    for (size_t index = 0; parsed && index < count; index++)
        parsed = PyArg_Parse(PyTuple_GetItem(rows, (Py_ssize_t)index), "y", &paths[index]);
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(
        parsed ? duct_checkpoint_open_files(paths, count, &options, &checkpoint, &error) : DUCT_OK);
    PyMem_Free(paths);
    return parsed ? wrap_checkpoint(status, checkpoint, renew, &error) : NULL;
}

static PyObject *open_parts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *rows, *renew;
    duct_open_options options = {sizeof options, .should_stop = has_signal_raised};
    if (!PyArg_ParseTuple(arguments, "O!zO", &PyTuple_Type, &rows, &options.storage_options,
                          &renew))
        return NULL;
    options.on_expired = renew == Py_None ? NULL : renew_credentials;
    options.user = renew;
    Py_ssize_t count = PyTuple_Size(rows);
    duct_part *parts = PyMem_Calloc((size_t)count, sizeof *parts);
    if (!parts)
        return PyErr_NoMemory();
    bool parsed = true;
    for (duct_part *part = parts; parsed && part < parts + count; part++) {
        *part = (duct_part)DUCT_PART_INIT;
        parsed = PyArg_ParseTuple(PyTuple_GetItem(rows, part - parts), "ykkz", &part->path,
                                  &part->offset, &part->nbytes, &part->name);
        part->storages = part->name ? DUCT_OFF : DUCT_ON;
    }
    duct_checkpoint *checkpoint = NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(
        parsed ? duct_checkpoint_open_parts(parts, (size_t)count, &options, &checkpoint, &error)
               : DUCT_OK);
    PyMem_Free(parts);
    return parsed ? wrap_checkpoint(status, checkpoint, renew, &error) : NULL;
}

static PyObject *summary(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    if (!checkpoint)
        return NULL;
    return Py_BuildValue("Nsz", PyUnicode_DecodeFSDefault(duct_checkpoint_path(checkpoint)),
                         duct_checkpoint_format(checkpoint), duct_checkpoint_metadata(checkpoint));
}

static PyObject *pinned_path(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    Py_ssize_t index;
    duct_checkpoint *checkpoint =
        PyArg_ParseTuple(arguments, "On", &capsule, &index) ? checkpoint_of(capsule) : NULL;
    if (!checkpoint)
        return NULL;
    const char *path = duct_checkpoint_pinned_path(checkpoint, (size_t)index);
    return PyUnicode_DecodeFSDefault(path ? path : "");
}

static PyObject *check_in_place(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    if (!checkpoint)
        return NULL;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_checkpoint_check_in_place(checkpoint, &error));
    return status ? raise_error(&error) : Py_BuildValue("");
}

static PyObject *module_versions(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    return checkpoint ? Py_BuildValue("z", duct_checkpoint_module_versions(checkpoint)) : NULL;
}

static PyObject *checksum_count(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    return checkpoint ? PyLong_FromSize_t(duct_checkpoint_checksum_count(checkpoint)) : NULL;
}

static PyObject *entries(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    PyObject *table = checkpoint ? PyDict_New() : NULL;
    for (size_t index = 0; table && index < duct_checkpoint_count(checkpoint); index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(checkpoint, index);
        PyObject *entry =
            Py_BuildValue("ssNk", tensor->name, duct_dtype_name(tensor->dtype),
                          tuple_of_numbers(tensor->shape, tensor->rank), tensor->nbytes);
        if (!entry || PyDict_SetItem(table, PyTuple_GetItem(entry, 0), entry) != 0)
            Py_CLEAR(table);
        Py_XDECREF(entry);
    }
    return table;
}

static PyObject *nodes(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    PyObject *list = checkpoint ? PyList_New(0) : NULL;
    const duct_node *node;
    for (size_t index = 0; list && (node = duct_checkpoint_node(checkpoint, index)); index++) {
        PyObject *row = Py_BuildValue("szy", node->name, node->attributes, node->problem);
        if (!row || PyList_Append(list, row) != 0)
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

static PyObject *check_complete(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    duct_error error;
    if (!checkpoint)
        return NULL;
    return duct_checkpoint_check_complete(checkpoint, &error) ? raise_error(&error)
                                                              : Py_BuildValue("");
}

static PyObject *documents(PyObject *Py_UNUSED(module), PyObject *capsule) {
    duct_checkpoint *checkpoint = checkpoint_of(capsule);
    PyObject *table = checkpoint ? PyDict_New() : NULL;
    const duct_document *document;
    for (size_t index = 0; table && (document = duct_checkpoint_document(checkpoint, index));
         index++) {
        PyObject *text = PyBytes_FromString(document->text);
        if (!text || PyDict_SetItemString(table, document->key, text) != 0)
            Py_CLEAR(table);
        Py_XDECREF(text);
    }
    return table;
}

static PyObject *read_key(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *key;
    unsigned long long offset, address, nbytes;
    duct_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "OsKKK", &capsule, &key, &offset, &address, &nbytes) ||
        !(checkpoint = checkpoint_of(capsule)))
        return NULL;
    uint64_t size = 0;
    duct_error error;
    duct_status status = WITHOUT_GIL(duct_checkpoint_read_key(
        checkpoint, key, offset, (void *)(uintptr_t)address, nbytes, &size, &error));
    return status ? raise_error(&error) : PyLong_FromUnsignedLongLong(size);
}

static PyObject *dimension_names_of(const duct_tensor *tensor) {
    PyObject *names = tensor->dimension_names ? PyTuple_New(tensor->rank) : Py_NewRef(Py_None);
    for (uint32_t axis = 0; names && tensor->dimension_names && axis < tensor->rank; axis++) {
        PyObject *name = Py_BuildValue("z", tensor->dimension_names[axis]);
        if (!name || PyTuple_SetItem(names, axis, name) != 0)
            Py_CLEAR(names);
    }
    return names;
}

/* The arguments are a checkpoint and a name. */
static const duct_tensor *named_tensor(PyObject *arguments) {
    PyObject *capsule;
    const char *name;
    duct_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "Os", &capsule, &name) ||
        !(checkpoint = checkpoint_of(capsule)))
        return NULL;
    const duct_tensor *tensor;
    duct_error error;
    if (!duct_checkpoint_find(checkpoint, name, &tensor, &error))
        return tensor;
    raise_error(&error);
    return NULL;
}

static PyObject *storage(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const duct_tensor *tensor = named_tensor(arguments);
    if (!tensor)
        return NULL;
    return Py_BuildValue("sNNkNzNNy#z", tensor->stored_dtype,
                         tuple_of_numbers(tensor->stored_shape, tensor->stored_rank),
                         PyUnicode_DecodeFSDefault(tensor->file), tensor->offset,
                         PyBool_FromLong(tensor->is_plain), tensor->stored_device,
                         tensor->chunk_shape ? tuple_of_numbers(tensor->chunk_shape, tensor->rank)
                                             : Py_NewRef(Py_None),
                         dimension_names_of(tensor), tensor->fill_value,
                         (Py_ssize_t)duct_dtype_size(tensor->dtype), tensor->attributes);
}

static PyObject *no_cast_reason(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const duct_tensor *tensor = named_tensor(arguments);
    return tensor ? Py_BuildValue("z", tensor->no_cast_reason) : NULL;
}

/* Of a tensor, a group or an omitted array. */
static PyObject *attribute_types(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *name;
    duct_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "Os", &capsule, &name) ||
        !(checkpoint = checkpoint_of(capsule)))
        return NULL;
    const duct_tensor *tensor;
    if (!duct_checkpoint_find(checkpoint, name, &tensor, NULL))
        return Py_BuildValue("z", tensor->attribute_types);
    const duct_node *node;
    for (size_t index = 0; (node = duct_checkpoint_node(checkpoint, index)); index++)
        if (strcmp(node->name, name) == 0)
            return Py_BuildValue("z", node->attribute_types);
    Py_RETURN_NONE;
}

PyMethodDef checkpoint_functions[] = {
    {"attribute_types", attribute_types, METH_VARARGS, NULL},
    {"open", open_checkpoint, METH_VARARGS, NULL},
    {"open_parts", open_parts, METH_VARARGS, NULL},
    {"summary", summary, METH_O, NULL},
    {"pinned_path", pinned_path, METH_VARARGS, NULL},
    {"check_in_place", check_in_place, METH_O, NULL},
    {"module_versions", module_versions, METH_O, NULL},
    {"checksum_count", checksum_count, METH_O, NULL},
    {"entries", entries, METH_O, NULL},
    {"nodes", nodes, METH_O, NULL},
    {"check_complete", check_complete, METH_O, NULL},
    {"documents", documents, METH_O, NULL},
    {"read_key", read_key, METH_VARARGS, NULL},
    {"storage", storage, METH_VARARGS, NULL},
    {"no_cast_reason", no_cast_reason, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

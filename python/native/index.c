/* The usual index of a patch, packed here since a training batch has many. */
#include "native.h"

enum { MOST_AXES = 64 };

/* These two return false, with no exception, for what Python must look at. */

static bool take_slice(PyObject *part, Py_ssize_t length, duct_slice *slice, uint64_t *count) {
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(part, &start, &stop, &step) || step < 0) {
        PyErr_Clear();
        return false;
    }
    *count = (uint64_t)PySlice_AdjustIndices(length, &start, &stop, step);
    *slice = *count ? (duct_slice){(uint64_t)start, (uint64_t)stop, (uint64_t)step}
                    : (duct_slice){0, 0, 1};
    return true;
}

static bool take_position(PyObject *part, PyTypeObject *integer, Py_ssize_t length,
                          duct_slice *slice) {
    if (!PyLong_CheckExact(part) && (PyBool_Check(part) || !PyObject_TypeCheck(part, integer)))
        return false;
    Py_ssize_t position = PyNumber_AsSsize_t(part, NULL);
    if (PyErr_Occurred() || position < -length || position >= length) {
        PyErr_Clear();
        return false;
    }
    position += position < 0 ? length : 0;
    *slice = (duct_slice){(uint64_t)position, (uint64_t)position + 1, 1};
    return true;
}

static PyObject *pack_index(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *shape, *index;
    PyTypeObject *integer;
    if (!PyArg_ParseTuple(arguments, "O!OO!", &PyTuple_Type, &shape, &index, &PyType_Type,
                          &integer))
        return NULL;
    bool is_tuple = PyTuple_Check(index);
    Py_ssize_t rank = PyTuple_Size(shape), count = is_tuple ? PyTuple_Size(index) : 1;
    duct_slice slices[MOST_AXES];
    uint64_t lengths[MOST_AXES];
    size_t kept = 0;
    if (count > rank || rank > MOST_AXES)
        Py_RETURN_NONE;
    for (Py_ssize_t axis = 0; axis < rank; axis++) {
        Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        if (length < 0)
            return NULL;
        PyObject *part = axis >= count ? NULL : is_tuple ? PyTuple_GetItem(index, axis) : index;
        if (!part)
            slices[axis] = (duct_slice){0, lengths[kept++] = (uint64_t)length, 1};
        else if (PySlice_Check(part) ? !take_slice(part, length, &slices[axis], &lengths[kept++])
                                     : !take_position(part, integer, length, &slices[axis]))
            Py_RETURN_NONE;
    }
    return Py_BuildValue("Ny#", tuple_of_numbers(lengths, kept), (const char *)slices,
                         rank * (Py_ssize_t)sizeof *slices);
}

PyMethodDef index_functions[] = {
    {"pack_index", pack_index, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

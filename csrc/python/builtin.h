// Creates builtin functions, whose calls cost less than cffi's.
#pragma once

#include <Python.h>
#include <stdbool.h>

// Stores the function of `definition` in `dict`, under its name. Requires the GIL.
static inline bool fx_py_add_builtin(uintptr_t dict, PyMethodDef *definition) {
    PyObject *function = PyCFunction_New(definition, NULL);
    const bool is_added =
        function && PyDict_SetItemString((PyObject *)dict, definition->ml_name, function) == 0;
    Py_XDECREF(function);
    return is_added;
}

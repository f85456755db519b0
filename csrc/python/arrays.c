#define FX_IMPORTS_NUMPY
#include "arrays.h"

PyArray_Descr *fx_py_dtypes[FX_TYPE_COUNT];

bool fx_py_import_numpy_api(uintptr_t bfloat16_dtype) {
    PyGILState_STATE gil = PyGILState_Ensure();
    bool imported = PyArray_ImportNumPyAPI() == 0 && PyUFunc_ImportUFuncAPI() == 0;
    if (imported) {
        fx_py_dtypes[FX_FLOAT32] = PyArray_DescrFromType(NPY_FLOAT);
        fx_py_dtypes[FX_FLOAT64] = PyArray_DescrFromType(NPY_DOUBLE);
        fx_py_dtypes[FX_FLOAT16] = PyArray_DescrFromType(NPY_HALF);
        fx_py_dtypes[FX_BFLOAT16] = (PyArray_Descr *)Py_NewRef((PyObject *)bfloat16_dtype);
    } else {
        PyErr_Print();
    }
    PyGILState_Release(gil);
    return imported;
}

fx_type fx_py_get_type(const PyArray_Descr *dtype) {
    fx_type type = 0;
    while (type < FX_TYPE_COUNT && fx_py_dtypes[type]->type_num != dtype->type_num) type++;
    return type;
}

fx_array fx_py_get_array_view(uintptr_t id) {
    if ((PyObject *)id == Py_None) return (fx_array){0};
    PyArrayObject *array = (PyArrayObject *)id;
    return (fx_array){.data = PyArray_BYTES(array),
                      .type = fx_py_get_type(PyArray_DESCR(array)),
                      .ndim = PyArray_NDIM(array),
                      .shape = PyArray_DIMS(array),
                      .strides = PyArray_STRIDES(array)};
}

bool fx_py_is_float_array(PyArrayObject *array) {
    return PyArray_Check((PyObject *)array) &&
           fx_py_get_type(PyArray_DESCR(array)) != FX_TYPE_COUNT && PyArray_ISBEHAVED_RO(array);
}

bool fx_py_is_plain_output(PyArrayObject *array) {
    return PyArray_CheckExact((PyObject *)array) && PyArray_ISWRITEABLE(array) &&
           PyArray_ISONESEGMENT(array);
}

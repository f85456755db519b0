// Reads numpy arrays. None of this needs the GIL.
#pragma once

#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL fx_numpy_array_api
#define PY_UFUNC_UNIQUE_SYMBOL fx_numpy_ufunc_api
#ifndef FX_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include "glue.h"

extern PyArray_Descr *fx_py_dtypes[FX_TYPE_COUNT];

// FX_TYPE_COUNT if it is none of the float types.
fx_type fx_py_get_type(const PyArray_Descr *dtype);

// Whether `array`, which may be any object, is an aligned, native-order ndarray of a float type.
bool fx_py_is_float_array(PyArrayObject *array);

// Whether the ndarray `array` is writable with no further check: contiguous, and not of a
// subclass, which may have a mask.
bool fx_py_is_plain_output(PyArrayObject *array);

// Takes the id of an ndarray, or of None.
fx_array fx_py_get_array_view(uintptr_t id);

// Shared by ufuncs.c and ufunc_call.c.
#pragma once

#include "arrays.h"

// `ufunc` must have been created by fx_py_add_ufunc.
fx_function fx_py_get_function(PyObject *ufunc);

// Integers go to the narrowest float type that numpy would use. FX_TYPE_COUNT if there is none.
fx_type fx_py_get_result_type(PyArray_DTypeMeta *input_class);

// Replaces the ufunc's vectorcall. False with an exception set on failure.
bool fx_py_wrap_call(PyObject *ufunc);

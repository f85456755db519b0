// Wraps numpy's ufunc call: small calls bypass its dispatch, and `out` selects the loop.
#include "ufuncs.h"

#include <numpy/npy_math.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "runtime/tuning.h"

typedef PyObject *vectorcall(PyObject *ufunc, PyObject *const *args, size_t nargsf,
                             PyObject *kwnames);
static vectorcall *numpy_call;
static PyObject *out_name, *dtype_names; // "out" and ("dtype",)

enum { MAX_ARGUMENTS = 9 }; // x, out, where, casting, order, subok, signature and dtype twice

static bool is_named(PyObject *name, const char *expected) {
    return PyUnicode_CompareWithASCIIString(name, expected) == 0;
}

// Whether numpy passes the call to this object's own __array_ufunc__.
static bool overrides_ufuncs(PyObject *object) {
    if (PyArray_CheckExact(object)) return false;
    PyObject *method, *ndarray_method = NULL;
    if (PyObject_GetOptionalAttrString((PyObject *)Py_TYPE(object), "__array_ufunc__", &method) > 0)
        ndarray_method = PyObject_GetAttrString((PyObject *)&PyArray_Type, "__array_ufunc__");
    PyErr_Clear();
    bool overrides = method != ndarray_method;
    Py_XDECREF(method);
    Py_XDECREF(ndarray_method);
    return overrides;
}

// The result type that fills `out` with the least error. FX_TYPE_COUNT if it holds no floats.
static fx_type get_output_type(PyArrayObject *out) {
    switch (PyArray_TYPE(out)) {
    case NPY_CFLOAT: return FX_FLOAT32;
    case NPY_CDOUBLE:
    case NPY_LONGDOUBLE:
    case NPY_CLONGDOUBLE: return FX_FLOAT64;
    default: return fx_py_get_type(PyArray_DESCR(out));
    }
}

// Whether `casting` allows x's default result type to be stored in `out`. numpy reports any error.
static bool is_cast_allowed(PyObject *x, PyArrayObject *out, PyObject *casting) {
    NPY_CASTING rule;
    PyArray_Descr *dtype =
        PyArray_CastingConverter(casting, &rule) ? PyArray_DescrFromObject(x, NULL) : NULL;
    fx_type type = fx_py_get_result_type(dtype ? NPY_DTYPE(dtype) : NULL);
    Py_XDECREF((PyObject *)dtype);
    if (type == FX_TYPE_COUNT) return false;
    return rule >= NPY_SAME_KIND_CASTING ||
           PyArray_CanCastTypeTo(fx_py_dtypes[type], PyArray_DESCR(out), rule);
}

// The `dtype` that a call's `out` implies, or NULL if the call needs none.
static PyArray_Descr *infer_dtype(PyObject *const *args, Py_ssize_t positional_count,
                                  PyObject *kwnames) {
    Py_ssize_t name_count = kwnames ? PyTuple_Size(kwnames) : 0;
    if (positional_count < 1 || positional_count + name_count >= MAX_ARGUMENTS) return NULL;
    PyObject *x = args[0], *out = positional_count == 2 ? args[1] : NULL;
    PyObject *where = NULL, *casting = NULL;
    for (Py_ssize_t i = 0; i < name_count; i++) {
        PyObject *name = PyTuple_GetItem(kwnames, i), *value = args[positional_count + i];
        if (name == out_name || is_named(name, "out"))
            out = PyTuple_CheckExact(value) && PyTuple_Size(value) == 1 ? PyTuple_GetItem(value, 0)
                                                                        : value;
        else if (is_named(name, "where")) where = value;
        else if (is_named(name, "casting")) casting = value;
        else if (is_named(name, "dtype") ? value != Py_None
                                         : !is_named(name, "order") && !is_named(name, "subok"))
            return NULL;
    }
    if (!out || !PyArray_Check(out)) return NULL;
    if (PyArray_Check(x) && PyArray_TYPE((PyArrayObject *)x) == PyArray_TYPE((PyArrayObject *)out))
        return NULL;
    fx_type type = get_output_type((PyArrayObject *)out);
    if (type == FX_TYPE_COUNT) return NULL;
    // An override gets the caller's arguments unchanged, and calls again with plain arrays.
    if (overrides_ufuncs(x) || overrides_ufuncs(out) || (where && overrides_ufuncs(where)))
        return NULL;
    return !casting || is_cast_allowed(x, (PyArrayObject *)out, casting) ? fx_py_dtypes[type]
                                                                         : NULL;
}

// FX_TYPE_COUNT unless `object` is an exact ndarray of floats with native byte order and `flags`.
static fx_type get_direct_type(PyObject *object, int flags) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object) || !PyArray_CHKFLAGS(array, flags)) return FX_TYPE_COUNT;
    fx_type type = fx_py_get_type(PyArray_DESCR(array));
    return type < FX_TYPE_COUNT && PyArray_DESCR(array) == fx_py_dtypes[type] ? type
                                                                              : FX_TYPE_COUNT;
}

// Whether f(x) or f(x, out) is one small contiguous range that needs no cast, broadcast or copy.
static bool can_call_directly(PyArrayObject *x, PyArrayObject *out) {
    fx_type type = get_direct_type((PyObject *)x, NPY_ARRAY_CARRAY_RO);
    if (type == FX_TYPE_COUNT || PyArray_NDIM(x) == 0) return false;
    npy_intp count = PyArray_SIZE(x);
    if (count == 0 || count > FX_MAP_DIRECT_CALL_ELEMENTS) return false;
    if (!out) return true;
    if (get_direct_type((PyObject *)out, NPY_ARRAY_CARRAY) != type || !PyArray_SAMESHAPE(x, out))
        return false;
    intptr_t distance = (intptr_t)PyArray_DATA(out) - (intptr_t)PyArray_DATA(x);
    return distance == 0 || llabs(distance) >= count * fx_get_type_size(type);
}

// numpy's dispatch and its two reads of the floating-point flags take longer than a small kernel.
static PyObject *call_directly(PyObject *ufunc, PyArrayObject *x, PyArrayObject *out) {
    if (out && PyArray_FailUnlessWriteable(out, "output array") < 0) return NULL;
    PyObject *result =
        out ? Py_NewRef((PyObject *)out) : PyArray_NewLikeArray(x, NPY_CORDER, NULL, 0);
    if (!result) return NULL;
    fx_type type = fx_py_get_type(PyArray_DESCR(x));
    fx_range_errors errors =
        fx_map(fx_py_get_function(ufunc), type, PyArray_BYTES(x), fx_get_type_size(type), type,
               PyArray_BYTES((PyArrayObject *)result), fx_get_type_size(type), PyArray_SIZE(x));
    int flags = (errors & FX_OVERFLOW ? NPY_FPE_OVERFLOW : 0) |
                (errors & FX_UNDERFLOW ? NPY_FPE_UNDERFLOW : 0);
    if (flags && PyUFunc_GiveFloatingpointErrors(((PyUFuncObject *)ufunc)->name, flags) < 0)
        Py_CLEAR(result);
    return result;
}

// numpy chooses a loop without looking at `out`, and then casts. Adding dtype=out.dtype makes a
// narrower `out` one fused pass, and gives a wider one its full precision.
static PyObject *call_with_inferred_dtype(PyObject *ufunc, PyObject *const *args, size_t nargsf,
                                          PyObject *kwnames) {
    Py_ssize_t positional_count = PyVectorcall_NARGS(nargsf);
    bool may_have_out = kwnames || positional_count > 1;
    PyArray_Descr *dtype = may_have_out ? infer_dtype(args, positional_count, kwnames) : NULL;
    if (!dtype) return numpy_call(ufunc, args, nargsf, kwnames);

    Py_ssize_t name_count = kwnames ? PyTuple_Size(kwnames) : 0, dtype_index = 0;
    while (dtype_index < name_count && !is_named(PyTuple_GetItem(kwnames, dtype_index), "dtype"))
        dtype_index++;
    PyObject *new_args[MAX_ARGUMENTS];
    memcpy(new_args, args, (positional_count + name_count) * sizeof *args);
    new_args[positional_count + dtype_index] = (PyObject *)dtype;
    PyObject *new_kwnames = !kwnames                   ? Py_NewRef(dtype_names)
                            : dtype_index < name_count ? Py_NewRef(kwnames)
                                                       : PySequence_Concat(kwnames, dtype_names);
    PyObject *result =
        new_kwnames ? numpy_call(ufunc, new_args, positional_count, new_kwnames) : NULL;
    Py_XDECREF(new_kwnames);
    return result;
}

static PyObject *call_ufunc(PyObject *ufunc, PyObject *const *args, size_t nargsf,
                            PyObject *kwnames) {
    Py_ssize_t positional_count = PyVectorcall_NARGS(nargsf);
    bool has_only_out = kwnames ? positional_count == 1 && PyTuple_Size(kwnames) == 1 &&
                                      PyTuple_GetItem(kwnames, 0) == out_name
                                : positional_count == 2;
    if (has_only_out || (!kwnames && positional_count == 1)) {
        PyArrayObject *x = (PyArrayObject *)args[0],
                      *out = has_only_out ? (PyArrayObject *)args[1] : NULL;
        if (can_call_directly(x, out)) return call_directly(ufunc, x, out);
    }
    return call_with_inferred_dtype(ufunc, args, nargsf, kwnames);
}

bool fx_py_wrap_call(PyObject *ufunc) {
    if (!dtype_names) dtype_names = Py_BuildValue("(N)", PyUnicode_InternFromString("dtype"));
    if (!out_name) out_name = PyUnicode_InternFromString("out");
    if (!dtype_names || !out_name) return false;
    numpy_call = (vectorcall *)((PyUFuncObject *)ufunc)->vectorcall;
    ((PyUFuncObject *)ufunc)->vectorcall = (void *)call_ufunc;
    return true;
}

// Passes numpy arrays to the reductions.
#include "arrays.h"
#include "base/dtype.h"
#include "builtin.h"

// Whether every byte of `low` precedes every byte of `high`. They must have the same shape.
static bool ends_before(const fx_array *low, const fx_array *high) {
    intptr_t gap = (intptr_t)high->data - (intptr_t)low->data;
    for (int i = 0; i < low->ndim; i++)
        gap -= (low->shape[i] - 1) * (fx_max(low->strides[i], 0) - fx_min(high->strides[i], 0));
    return gap >= fx_get_type_size(low->type);
}

// Whether the kernels can write `out` while they read `x`.
static bool is_valid_output(const fx_array *out, const fx_array *x) {
    if (out->ndim != x->ndim) return false;
    bool is_same_view = out->data == x->data && out->type == x->type, is_empty = false;
    for (int i = 0; i < x->ndim; i++) {
        if (out->shape[i] != x->shape[i]) return false;
        is_same_view &= out->strides[i] == x->strides[i];
        is_empty |= x->shape[i] == 0;
    }
    return is_same_view || is_empty || ends_before(out, x) || ends_before(x, out);
}

fx_status fx_py_normalize(fx_reduction function, uint64_t axes, uintptr_t x, uintptr_t out) {
    if (!fx_py_is_float_array((PyArrayObject *)x) || !fx_py_is_float_array((PyArrayObject *)out))
        return FX_DECLINED;
    const fx_array input = fx_py_get_array_view(x), output = fx_py_get_array_view(out),
                   absent = {0};
    if (!is_valid_output(&output, &input)) return FX_DECLINED;
    return fx_reduce(function, axes, &input, &absent, &output, &absent);
}

// Sets the bit of `axis` in *axes. False unless `axis` is an int in range whose bit was clear.
static bool add_axis(PyObject *axis, int ndim, uint64_t *axes) {
    if (!PyLong_CheckExact(axis)) return false;
    int overflow;
    const long index = PyLong_AsLongAndOverflow(axis, &overflow);
    if (overflow || index < -ndim || index >= ndim) return false;
    const uint64_t bit = (uint64_t)1 << (index < 0 ? index + ndim : index);
    if (*axes & bit) return false;
    *axes |= bit;
    return true;
}

// False unless `axis` is None, a valid int or a valid tuple of ints. It raises no exception.
static bool parse_axes(PyObject *axis, int ndim, uint64_t *axes) {
    *axes = axis == Py_None ? UINT64_MAX : 0;
    if (!PyTuple_CheckExact(axis)) return axis == Py_None || add_axis(axis, ndim, axes);
    for (Py_ssize_t i = 0; i < PyTuple_Size(axis); i++)
        if (!add_axis(PyTuple_GetItem(axis, i), ndim, axes)) return false;
    return true;
}

// try_normalize(function, x, axis, out). On failure `out` is unchanged, so the general path can
// repeat the call and raise the exception.
static PyObject *try_normalize(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4 || !PyArray_CheckExact(arguments[1])) return Py_NewRef(Py_None);
    const fx_reduction function = (fx_reduction)PyLong_AsLong(arguments[0]);
    PyArrayObject *x = (PyArrayObject *)arguments[1];
    PyObject *out = arguments[3];
    uint64_t axes;
    if (!fx_py_is_float_array(x) || !PyArray_NDIM(x) ||
        !parse_axes(arguments[2], PyArray_NDIM(x), &axes) ||
        (out != Py_None && !fx_py_is_plain_output((PyArrayObject *)out)))
        return Py_NewRef(Py_None);
    out = out == Py_None ? PyArray_NewLikeArray(x, NPY_KEEPORDER, NULL, 0) : Py_NewRef(out);
    if (!out) return NULL;

    NPY_BEGIN_THREADS_DEF
    NPY_BEGIN_THREADS_THRESHOLDED(PyArray_SIZE(x))
    const fx_status status = fx_py_normalize(function, axes, (uintptr_t)x, (uintptr_t)out);
    NPY_END_THREADS;
    if (status == FX_OK) return out;
    Py_DECREF(out);
    return Py_NewRef(Py_None);
}

bool fx_py_add_reductions(uintptr_t dict) {
    static PyMethodDef definition = {"try_normalize", (PyCFunction)(void (*)(void))try_normalize,
                                     METH_FASTCALL, NULL};
    PyGILState_STATE gil = PyGILState_Ensure();
    const bool is_added = fx_py_add_builtin(dict, &definition);
    if (!is_added) PyErr_Print();
    PyGILState_Release(gil);
    return is_added;
}

fx_status fx_py_logsumexp(uint64_t axes, uintptr_t a, uintptr_t b, uintptr_t out, uintptr_t signs) {
    const fx_array arrays[] = {fx_py_get_array_view(a), fx_py_get_array_view(b),
                               fx_py_get_array_view(out), fx_py_get_array_view(signs)};
    return fx_reduce(FX_LOGSUMEXP, axes, arrays, arrays + 1, arrays + 2, arrays + 3);
}

// Attention's numpy front end: reads arrays, and allocates or checks the results.
#include "arrays.h"
#include "attention_backward.h"

typedef struct {
    fx_py_call base;
    PyArrayObject *q;    // after conversion
    PyObject *out;       // the argument, or NULL
    bool is_out_aliased; // whether `out` may share memory with an input
} numpy_call;

typedef struct {
    uintptr_t begin, end;
} address_range;

static address_range get_address_range(PyArrayObject *array) {
    uintptr_t data = (uintptr_t)PyArray_BYTES(array);
    address_range range = {data, data + PyArray_ITEMSIZE(array)};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        if (!PyArray_DIM(array, axis)) return (address_range){0};
        intptr_t stride = PyArray_STRIDE(array, axis);
        *(stride < 0 ? &range.begin : &range.end) +=
            (uintptr_t)(PyArray_DIM(array, axis) - 1) * stride;
    }
    return range;
}

static bool may_share_memory(PyArrayObject *a, PyArrayObject *b) {
    address_range first = get_address_range(a), second = get_address_range(b);
    return first.begin < second.end && second.begin < first.end;
}

static bool has_broadcast_axis(PyArrayObject *array) {
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (!PyArray_STRIDE(array, axis)) return true;
    return false;
}

// `object` is an ndarray.
static bool create_view(numpy_call *call, PyObject *object, fx_array *view) {
    *view = fx_py_get_array_view((uintptr_t)object);
    return fx_py_copy_axes(&call->base, view);
}

// A borrowed reference to `value` as an ndarray of `kind`. The common cases skip Python.
static PyObject *convert_array(fx_py_call *call, PyObject *value, const char *name,
                               fx_py_array_kind kind) {
    static const char *const converters[] = {
        [FX_PY_FLOATS] = "as_float_array", [FX_PY_MASK] = "as_mask",       [FX_PY_BIAS] = "as_bias",
        [FX_PY_INTEGERS] = "as_integers",  [FX_PY_INDICES] = "as_indices",
    };
    if (PyArray_CheckExact(value)) {
        PyArrayObject *array = (PyArrayObject *)value;
        switch (kind) {
        case FX_PY_FLOATS:
        case FX_PY_BIAS:
            if (fx_py_is_float_array(array)) return value;
            break;
        case FX_PY_MASK:
            if (PyArray_ISBOOL(array)) return value;
            break;
        case FX_PY_INTEGERS:
        case FX_PY_INDICES:
            if (PyArray_ISSIGNED(array) && !has_broadcast_axis(array))
                return fx_py_retain(
                    call, PyArray_CastToType(array, PyArray_DescrFromType(NPY_INT64), false));
            break;
        }
    }
    return fx_py_retain(call,
                        PyObject_CallMethod(fx_py_converters, converters[kind], "Os", value, name));
}

static bool read_array(fx_py_call *base, PyObject *value, const char *name, fx_py_array_kind kind,
                       fx_array *view) {
    numpy_call *call = (numpy_call *)base;
    PyObject *array = convert_array(base, value, name, kind);
    if (!array) return false;
    if (view == &base->params.q) call->q = (PyArrayObject *)array;
    if (call->out && PyArray_Check(call->out))
        call->is_out_aliased |=
            may_share_memory((PyArrayObject *)call->out, (PyArrayObject *)array);
    return create_view(call, array, view);
}

static bool raise_error(const fx_error *error) {
    PyErr_SetString(error->kind == FX_TYPE_ERROR ? PyExc_TypeError : PyExc_ValueError,
                    error->message);
    return false;
}

static bool check_out(numpy_call *call, const fx_shape *shape) {
    PyArrayObject *out = (PyArrayObject *)call->out;
    if (PyArray_Check(call->out)) {
        fx_array view = fx_py_get_array_view((uintptr_t)out);
        fx_error error;
        if (!fx_validate_result_shape(&view, "out", shape, &error)) return raise_error(&error);
        if (view.type == call->base.params.q.type && fx_py_is_plain_output(out)) return true;
    }
    return fx_py_retain(&call->base,
                        PyObject_CallMethod(fx_py_converters, "check_out", "OO", out, call->q));
}

// Result allocation. Each function returns a borrowed reference, and fills `view`.

static PyObject *retain_result(numpy_call *call, PyObject *array, fx_array *view) {
    return fx_py_retain(&call->base, array) && create_view(call, array, view) ? array : NULL;
}

static PyObject *allocate_contiguous(numpy_call *call, const intptr_t *sizes, int ndim,
                                     fx_type type, fx_array *view) {
    Py_INCREF((PyObject *)fx_py_dtypes[type]);
    return retain_result(call, PyArray_Empty(ndim, sizes, fx_py_dtypes[type], false), view);
}

// The array that the kernel writes: the argument `out` if possible, or one in q's memory order.
static PyObject *prepare_out(numpy_call *call, const fx_shape *shape) {
    fx_attention_params *params = &call->base.params;
    if (call->out && !call->is_out_aliased && PyArray_ISBEHAVED((PyArrayObject *)call->out))
        return create_view(call, call->out, &params->out) ? call->out : NULL;
    if (PyArray_IS_C_CONTIGUOUS(call->q))
        return allocate_contiguous(call, shape->sizes, shape->ndim, params->q.type, &params->out);
    PyObject *array = PyObject_CallMethod(fx_py_converters, "allocate_like_query", "ON", call->q,
                                          fx_py_create_tuple(shape->sizes, shape->ndim));
    return retain_result(call, array, &params->out);
}

static PyObject *allocate_per_row(numpy_call *call, const fx_shape *out_shape, fx_type type,
                                  fx_array *view) {
    return allocate_contiguous(call, out_shape->sizes, out_shape->ndim - 1, type, view);
}

// `result` is the array with the fewest axes that the kernel would write.
static bool run_unless_empty(numpy_call *call, PyObject *result) {
    return !PyArray_SIZE((PyArrayObject *)result) || fx_py_run_kernel(&call->base, fx_attention);
}

// (out, row_max, lse - row_max), with `out` in the compute type.
static PyObject *compute_partial_result(numpy_call *call, const fx_shape *shape) {
    fx_attention_params *params = &call->base.params;
    bool is_float64 = params->q.type == FX_FLOAT64 || params->k.type == FX_FLOAT64 ||
                      params->v.type == FX_FLOAT64;
    PyObject *out, *row_max, *lse;
    if (!(out = allocate_contiguous(call, shape->sizes, shape->ndim,
                                    is_float64 ? FX_FLOAT64 : FX_FLOAT32, &params->out)) ||
        !(row_max = allocate_per_row(call, shape, FX_FLOAT64, &params->row_max)) ||
        !(lse = allocate_per_row(call, shape, FX_FLOAT64, &params->lse)) ||
        !run_unless_empty(call, lse))
        return NULL;
    return PyTuple_Pack(3, out, row_max, lse);
}

// out, or (out, lse).
static PyObject *compute_result(numpy_call *call, const fx_shape *shape) {
    fx_attention_params *params = &call->base.params;
    if (call->out && !check_out(call, shape)) return NULL;
    PyObject *out = prepare_out(call, shape), *lse = NULL;
    if (!out) return NULL;
    fx_type lse_type = fx_get_lse_type(params);
    if (params->return_lse && !(lse = allocate_per_row(call, shape, lse_type, &params->lse)))
        return NULL;
    if (!run_unless_empty(call, lse ? lse : out)) return NULL;
    if (call->out && out != call->out) {
        if (PyObject_SetItem(call->out, Py_Ellipsis, out) < 0) return NULL;
        out = call->out;
    }
    return lse ? PyTuple_Pack(2, out, lse) : Py_NewRef(out);
}

// attend_arrays(batch_layout: int, arguments: dict), where `arguments` includes q, k and v.
PyObject *fx_py_attend_arrays(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    static PyObject *out_name;
    if (!out_name && !(out_name = PyUnicode_InternFromString("out"))) return NULL;
    PyObject *out = PyDict_GetItem(args[1], out_name), *result = NULL;
    numpy_call call = {
        .base = {.params.batch_layout = PyLong_AsLong(args[0]), .read_array = read_array},
        .out = out == Py_None ? NULL : out};
    if (fx_py_read_arguments(&call.base, args[1])) {
        fx_shape shape;
        fx_error error;
        if (!fx_validate_attention(&call.base.params, &shape, &error)) raise_error(&error);
        else if (call.base.params.return_partial) result = compute_partial_result(&call, &shape);
        else result = compute_result(&call, &shape);
    }
    Py_XDECREF(call.base.references);
    return result;
}

static PyObject *allocate_gradient(fx_py_call *call, fx_array *view) {
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef((PyObject *)fx_py_dtypes[view->type]);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, view->ndim, view->shape,
                                           view->strides, NULL, 0, NULL);
    if (array) view->data = PyArray_BYTES((PyArrayObject *)array);
    return array;
}

// differentiate_arrays(batch_layout: int, arguments: dict) -> (dq, dk, dv, dbias, dsinks), where
// `arguments` includes dout, q, k, v, out and lse.
PyObject *fx_py_differentiate_arrays(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    numpy_call call = {
        .base = {.params.batch_layout = PyLong_AsLong(args[0]), .read_array = read_array}};
    fx_attention_params *params = &call.base.params;
    PyObject *result = NULL;
    if (fx_py_read_backward_arguments(&call.base, args[1])) {
        fx_shape shape;
        fx_error error;
        if (fx_validate_attention(params, &shape, &error) &&
            fx_validate_backward_inputs(params, &shape, &error))
            result = fx_py_compute_gradients(&call.base, allocate_gradient);
        else raise_error(&error);
    }
    Py_XDECREF(call.base.references);
    return result;
}

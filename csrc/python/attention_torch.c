// Attention's PyTorch front end. It reads tensors through DLPack, so it does not link PyTorch.
// A call that it cannot run is declined without an exception, and PyTorch computes or rejects it.
#include "attention_backward.h"
#include "base/dtype.h"
#include "dlpack.h"
#include "glue.h"

static struct {
    const dlpack_exchange_api *dlpack;
    PyObject *empty_like, *new_empty, *new_empty_strided, *is_neg; // each takes a tensor first
    PyObject *dtypes[FX_TYPE_COUNT];
    PyObject *dtype_keyword; // ("dtype",)
} torch_api;

typedef struct {
    fx_py_call base;
    PyObject *q;
} torch_call;

// As in PyTorch, the first query's position is 0 by default.
#define INITIAL_CALL                                                                               \
    {                                                                                              \
        .base = {.params.has_q_offset = true, .read_array = read_tensor}                           \
    }

static bool import_dtypes(PyObject *torch) {
    return (torch_api.dtypes[FX_FLOAT16] = PyObject_GetAttrString(torch, "float16")) &&
           (torch_api.dtypes[FX_BFLOAT16] = PyObject_GetAttrString(torch, "bfloat16")) &&
           (torch_api.dtypes[FX_FLOAT32] = PyObject_GetAttrString(torch, "float32")) &&
           (torch_api.dtypes[FX_FLOAT64] = PyObject_GetAttrString(torch, "float64")) &&
           (torch_api.dtype_keyword = Py_BuildValue("(s)", "dtype"));
}

// import_torch_api(torch). Call it before the other entry points.
PyObject *fx_py_import_torch_api(PyObject *self, PyObject *torch) {
    PyObject *tensor_class = PyObject_GetAttrString(torch, "Tensor"), *capsule = NULL;
    bool is_imported =
        tensor_class && (torch_api.empty_like = PyObject_GetAttrString(torch, "empty_like")) &&
        (torch_api.new_empty = PyObject_GetAttrString(tensor_class, "new_empty")) &&
        (torch_api.new_empty_strided = PyObject_GetAttrString(tensor_class, "new_empty_strided")) &&
        import_dtypes(torch) &&
        (torch_api.is_neg = PyObject_GetAttrString(tensor_class, "is_neg")) &&
        (capsule = PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__")) &&
        (torch_api.dlpack = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    Py_XDECREF(tensor_class);
    Py_XDECREF(capsule);
    if (!is_imported) return NULL;
    if (torch_api.dlpack->major_version != DLPACK_MAJOR_VERSION || !torch_api.dlpack->view_tensor)
        return PyErr_Format(PyExc_ImportError,
                            "fastexp.torch needs PyTorch's DLPack %d exchange API",
                            DLPACK_MAJOR_VERSION);
    return Py_NewRef(Py_None);
}

// Reading tensors

// FX_TYPE_COUNT if it is none of the float types.
static fx_type get_float_type(const dlpack_tensor *tensor) {
    if (tensor->type_code == DLPACK_BFLOAT && tensor->type_bits == 16) return FX_BFLOAT16;
    if (tensor->type_code != DLPACK_FLOAT) return FX_TYPE_COUNT;
    switch (tensor->type_bits) {
    case 16: return FX_FLOAT16;
    case 32: return FX_FLOAT32;
    case 64: return FX_FLOAT64;
    default: return FX_TYPE_COUNT;
    }
}

// Declines a tensor that is empty, is not of `kind`, or has no strided CPU memory.
static bool create_view(fx_py_call *call, PyObject *object, fx_py_array_kind kind, fx_array *view) {
    dlpack_tensor tensor;
    if (torch_api.dlpack->view_tensor(object, &tensor)) {
        PyErr_Clear(); // sparse, nested, or without storage
        return false;
    }
    fx_type type = get_float_type(&tensor);
    bool is_of_kind = kind == FX_PY_MASK
                          ? tensor.type_code == DLPACK_BOOL
                          : (kind == FX_PY_FLOATS || kind == FX_PY_BIAS) && type != FX_TYPE_COUNT;
    if (!is_of_kind || !tensor.data || tensor.device_type != DLPACK_CPU ||
        tensor.ndim > FX_MAX_NDIM)
        return false;
    *view = (fx_array){.data = (char *)tensor.data + tensor.byte_offset,
                       .type = type,
                       .ndim = tensor.ndim,
                       .shape = (const intptr_t *)tensor.shape,
                       .strides = (const intptr_t *)tensor.strides};
    intptr_t *axes = fx_py_copy_axes(call, view);
    if (!axes) return false;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (!axes[axis]) return false;
        axes[view->ndim + axis] *= tensor.type_bits / 8;
    }
    return true;
}

// `value` is a torch.Tensor.
static bool read_tensor(fx_py_call *call, PyObject *value, const char *name, fx_py_array_kind kind,
                        fx_array *view) {
    if (view == &call->params.q) ((torch_call *)call)->q = value;
    if (!create_view(call, value, kind, view)) return false;
    // DLPack ignores the flag of a lazily negated tensor.
    PyObject *is_negated = PyObject_Vectorcall(torch_api.is_neg, &value, 1, NULL);
    bool is_plain = is_negated == Py_False;
    Py_XDECREF(is_negated);
    return is_plain;
}

// PyTorch's semantics

static int64_t count_heads(const fx_array *array) { return fx_get_axis_size(array, 3); }

// Broadcasts a head axis that is missing or of size 1 to `heads`. `array` has at least two axes.
static bool expand_heads(fx_py_call *call, fx_array *array, int64_t heads) {
    if (count_heads(array) != 1 || heads == 1) return true;
    int ndim = (int)fx_max(array->ndim, 3), added = ndim - array->ndim;
    intptr_t *shape = fx_py_allocate_words(call, 2 * ndim);
    if (!shape) return false;
    intptr_t *strides = shape + ndim;
    memcpy(shape + added, array->shape, array->ndim * sizeof *shape);
    memcpy(strides + added, array->strides, array->ndim * sizeof *strides);
    shape[ndim - 3] = heads;
    strides[ndim - 3] = 0;
    array->ndim = ndim;
    array->shape = shape;
    array->strides = strides;
    return true;
}

// PyTorch needs one type, broadcasts the head axis too, and groups heads only with `enable_gqa`.
static bool adapt_operands(fx_py_call *call, bool enable_gqa) {
    fx_array *q = &call->params.q, *k = &call->params.k, *v = &call->params.v;
    if (q->type != k->type || q->type != v->type) return false;
    if (fx_min(q->ndim, fx_min(k->ndim, v->ndim)) < 2 + enable_gqa) return false;
    int64_t kv_heads = fx_max(count_heads(k), count_heads(v));
    if (!expand_heads(call, k, kv_heads) || !expand_heads(call, v, kv_heads)) return false;
    return enable_gqa ||
           (expand_heads(call, q, kv_heads) && (kv_heads == 1 || kv_heads == count_heads(q)));
}

static bool has_unit_stride(const fx_array *array) {
    return array->strides[array->ndim - 1] == fx_get_type_size(array->type);
}

// Whether PyTorch would run its flash kernel, which keeps the query's layout. The operands are not
// yet adapted. `select_layout` in fastexp/torch/_shapes.py is the same rule for symbolic sizes.
static bool is_flash_compatible(const fx_attention_params *params, bool enable_gqa) {
    const fx_array *q = &params->q, *k = &params->k, *v = &params->v;
    const fx_array *mask = params->mask.data ? &params->mask : &params->bias;
    int ndim = q->ndim;
    if ((ndim != 3 && ndim != 4) || k->ndim != ndim || !fx_has_shape(v, k->shape, ndim))
        return false;
    if (ndim == 4 && mask->data && mask->ndim != 2 && mask->ndim != 4) return false;
    if (ndim == 4 && q->shape[0] != k->shape[0]) return false;
    return (enable_gqa || count_heads(k) == 1 || count_heads(k) == count_heads(q)) &&
           has_unit_stride(q) && has_unit_stride(k) && has_unit_stride(v);
}

// Results

// Whether `array` has exactly the strides of a new tensor of `shape`.
static bool is_contiguous_as(const fx_array *array, const fx_shape *shape) {
    if (!fx_has_shape(array, shape->sizes, shape->ndim)) return false;
    intptr_t stride = fx_get_type_size(array->type);
    for (int axis = array->ndim - 1; axis >= 0; stride *= array->shape[axis--])
        if (array->strides[axis] != stride) return false;
    return true;
}

// A new tensor of q's type. `q` is the view before adapt_operands, and `layout` is resolved.
static PyObject *allocate_result(torch_call *call, const fx_array *q, fx_shape *shape,
                                 fx_result_layout layout) {
    if (layout == FX_RESULT_HEADS_LAST) {
        intptr_t *sizes = shape->sizes + shape->ndim - 3, heads = sizes[0];
        sizes[0] = sizes[1];
        sizes[1] = heads;
    }
    // empty_like is the cheaper call, since it parses no shape.
    if (layout == FX_RESULT_LIKE_QUERY || is_contiguous_as(q, shape))
        return PyObject_Vectorcall(torch_api.empty_like, &call->q, 1, NULL);
    PyObject *sizes = fx_py_create_tuple(shape->sizes, shape->ndim);
    if (!sizes) return NULL;
    PyObject *result =
        PyObject_Vectorcall(torch_api.new_empty, (PyObject *[]){call->q, sizes}, 2, NULL);
    Py_DECREF(sizes);
    return result;
}

// An fx_py_gradient_allocator, which serves the lse too.
static PyObject *allocate_strided(fx_py_call *call, fx_array *view) {
    intptr_t element_strides[FX_MAX_NDIM];
    for (int axis = 0; axis < view->ndim; axis++)
        element_strides[axis] = view->strides[axis] / fx_get_type_size(view->type);
    PyObject *sizes = fx_py_create_tuple(view->shape, view->ndim), *tensor = NULL;
    PyObject *strides = sizes ? fx_py_create_tuple(element_strides, view->ndim) : NULL;
    if (strides) {
        PyObject *args[] = {((torch_call *)call)->q, sizes, strides, torch_api.dtypes[view->type]};
        tensor = PyObject_Vectorcall(torch_api.new_empty_strided, args, 3, torch_api.dtype_keyword);
    }
    Py_XDECREF(sizes);
    Py_XDECREF(strides);
    if (tensor && !create_view(call, tensor, FX_PY_FLOATS, view)) Py_CLEAR(tensor);
    return tensor;
}

// Steals `out`, and returns (out, lse) with a new contiguous lse, which call->params.lse views.
static PyObject *add_lse(fx_py_call *call, PyObject *out) {
    fx_attention_params *params = &call->params;
    fx_array *lse = &params->lse;
    intptr_t strides[FX_MAX_NDIM];
    *lse =
        (fx_array){NULL, fx_get_lse_type(params), params->out.ndim - 1, params->out.shape, strides};
    intptr_t stride = fx_get_type_size(lse->type);
    for (int axis = lse->ndim - 1; axis >= 0; stride *= lse->shape[axis--]) strides[axis] = stride;
    PyObject *tensor = allocate_strided(call, lse);
    PyObject *results = tensor ? PyTuple_Pack(2, out, tensor) : NULL;
    Py_DECREF(out);
    Py_XDECREF(tensor);
    return results;
}

// The result tensor, which call->base.params.out then views; or NULL.
static PyObject *prepare_call(torch_call *call, PyObject *arguments, bool enable_gqa,
                              fx_result_layout layout) {
    fx_py_call *base = &call->base;
    fx_attention_params *params = &base->params;
    if (!fx_py_read_arguments(base, arguments)) return NULL;
    if (layout == FX_RESULT_LIKE_PYTORCH)
        layout =
            is_flash_compatible(params, enable_gqa) ? FX_RESULT_LIKE_QUERY : FX_RESULT_CONTIGUOUS;
    const fx_array q = params->q;
    fx_shape shape;
    fx_error error;
    if (!adapt_operands(base, enable_gqa) || !fx_validate_attention(params, &shape, &error))
        return NULL;
    PyObject *result = allocate_result(call, &q, &shape, layout);
    if (result &&
        !(create_view(base, result, FX_PY_FLOATS, &params->out) &&
          (layout != FX_RESULT_HEADS_LAST || fx_py_swap_axes(base, &params->out, shape.ndim - 3))))
        Py_CLEAR(result);
    return result;
}

// Entry points

// `args` is (gomp_parallel, thread_count), the parameters of fx_set_thread_team.
static void use_thread_team(PyObject *const *args) {
    fx_set_thread_team((uintptr_t)PyLong_AsVoidPtr(args[0]), (int)PyLong_AsLong(args[1]));
}

// Returns `result`, or None if the call was declined.
static PyObject *finish_call(torch_call *call, PyObject *result) {
    fx_set_thread_team(0, 0);
    Py_XDECREF(call->base.references);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

// attend_tensors(arguments: dict, enable_gqa: bool, layout: int, gomp_parallel: int,
//                thread_count: int) -> Tensor | (Tensor, Tensor) with return_lse | None
// `arguments` includes q, k and v. FX_RESULT_HEADS_LAST needs enable_gqa, and FX_RESULT_LIKE_QUERY
// a result of q's shape.
PyObject *fx_py_attend_tensors(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    torch_call call = INITIAL_CALL;
    PyObject *result = prepare_call(&call, args[0], args[1] == Py_True, PyLong_AsLong(args[2]));
    if (result && call.base.params.return_lse) result = add_lse(&call.base, result);
    use_thread_team(args + 3);
    if (result && !fx_py_run_kernel(&call.base, fx_attention)) Py_CLEAR(result);
    return finish_call(&call, result);
}

// differentiate_tensors(arguments: dict, enable_gqa: bool, gomp_parallel: int, thread_count: int)
//     -> (dq, dk, dv, dbias, dsinks) | None
// `arguments` includes dout, q, k, v, out and lse. The caller sums dq, dk and dv over the heads
// that adapt_operands has broadcast.
PyObject *fx_py_differentiate_tensors(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    torch_call call = INITIAL_CALL;
    fx_attention_params *params = &call.base.params;
    fx_shape shape;
    fx_error error;
    bool is_valid = fx_py_read_backward_arguments(&call.base, args[0]) &&
                    adapt_operands(&call.base, args[1] == Py_True) &&
                    fx_validate_attention(params, &shape, &error) &&
                    fx_validate_backward_inputs(params, &shape, &error);
    use_thread_team(args + 2);
    return finish_call(&call,
                       is_valid ? fx_py_compute_gradients(&call.base, allocate_strided) : NULL);
}

// The storage of an attention call, and its entry into the kernel.
#include "attention_call.h"

#include "base/half.h"
#include "builtin.h"
#include "glue.h"

PyObject *fx_py_retain(fx_py_call *call, PyObject *object) {
    if (!object) return NULL;
    if (!call->references) call->references = PyList_New(0);
    bool is_retained = call->references && PyList_Append(call->references, object) == 0;
    Py_DECREF(object);
    return is_retained ? object : NULL;
}

void *fx_py_allocate_words(fx_py_call *call, size_t count) {
    if (count <= FX_LENGTH(call->arena) - call->arena_used) {
        call->arena_used += count;
        return call->arena + call->arena_used - count;
    }
    if (count > PY_SSIZE_T_MAX / sizeof(intptr_t)) return PyErr_NoMemory();
    PyObject *buffer =
        fx_py_retain(call, PyByteArray_FromStringAndSize(NULL, count * sizeof(intptr_t)));
    return buffer ? PyByteArray_AsString(buffer) : NULL;
}

intptr_t *fx_py_copy_axes(fx_py_call *call, fx_array *array) {
    int ndim = array->ndim;
    intptr_t *axes = fx_py_allocate_words(call, 2 * ndim);
    if (!axes) return NULL;
    for (int axis = 0; axis < ndim; axis++) {
        axes[axis] = array->shape[axis];
        axes[ndim + axis] = array->strides[axis];
    }
    array->shape = axes;
    array->strides = axes + ndim;
    return axes;
}

bool fx_py_swap_axes(fx_py_call *call, fx_array *array, int axis) {
    const fx_array original = *array;
    intptr_t *axes = fx_py_copy_axes(call, array);
    if (!axes) return false;
    for (int i = 0; i < 2; i++) {
        axes[axis + i] = original.shape[axis + 1 - i];
        axes[array->ndim + axis + i] = original.strides[axis + 1 - i];
    }
    return true;
}

PyObject *fx_py_create_tuple(const intptr_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromSsize_t(values[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

// Points `values` at a contiguous float64 copy of the 1-D `array`, if that is present.
static bool widen_vector(fx_py_call *call, const fx_array *array, const double **values) {
    if (!array->data) return true;
    double *copy = fx_py_allocate_words(call, array->shape[0]);
    if (!copy) return false;
    for (intptr_t i = 0; i < array->shape[0]; i++) {
        const void *element = array->data + i * array->strides[0];
        copy[i] = array->type == FX_FLOAT64   ? *(const double *)element
                  : array->type == FX_FLOAT32 ? *(const float *)element
                  : array->type == FX_FLOAT16 ? fx_from_f16(*(const uint16_t *)element)
                                              : fx_from_bf16(*(const uint16_t *)element);
    }
    *values = copy;
    return true;
}

// Turns packed arrays from (rows, heads, ...) into (heads, rows, ...).
static bool move_heads_first(fx_py_call *call) {
    fx_attention_params *params = &call->params;
    fx_array *arrays[] = {&params->q,       &params->k,    &params->v,  &params->out, &params->lse,
                          &params->row_max, &params->dout, &params->dq, &params->dk,  &params->dv};
    for (int i = 0; i < FX_LENGTH(arrays); i++)
        if (arrays[i]->data && !fx_py_swap_axes(call, arrays[i], 0)) return false;
    return true;
}

bool fx_py_run_kernel(fx_py_call *call, fx_status (*kernel)(const fx_attention_params *)) {
    fx_attention_params *params = &call->params;
    if (!widen_vector(call, &params->alibi_slopes_array, &params->alibi_slopes) ||
        !widen_vector(call, &params->sinks_array, &params->sinks) ||
        (params->batch_layout == FX_BATCH_PACKED && !move_heads_first(call)))
        return false;

    PyThreadState *thread = PyEval_SaveThread();
    fx_status status = kernel(params);
    PyEval_RestoreThread(thread);
    if (status == FX_OK || status == FX_DECLINED) return status == FX_OK;
    PyObject *exception =
        PyObject_CallMethod(fx_py_converters, "create_exception", "is", status, "attention");
    if (exception) PyErr_SetRaisedException(exception);
    return false;
}

bool fx_py_add_attention(uintptr_t dict, uintptr_t converters) {
    static PyMethodDef functions[] = {
        {"attend_arrays", (PyCFunction)(void (*)(void))fx_py_attend_arrays, METH_FASTCALL, NULL},
        {"differentiate_arrays", (PyCFunction)(void (*)(void))fx_py_differentiate_arrays,
         METH_FASTCALL, NULL},
        {"attend_tensors", (PyCFunction)(void (*)(void))fx_py_attend_tensors, METH_FASTCALL, NULL},
        {"differentiate_tensors", (PyCFunction)(void (*)(void))fx_py_differentiate_tensors,
         METH_FASTCALL, NULL},
        {"import_torch_api", fx_py_import_torch_api, METH_O, NULL},
    };
    PyGILState_STATE gil = PyGILState_Ensure();
    fx_py_converters = Py_NewRef((PyObject *)converters);
    bool is_added = fx_py_index_arguments();
    for (int i = 0; is_added && i < FX_LENGTH(functions); i++)
        is_added = fx_py_add_builtin(dict, &functions[i]);
    if (!is_added) PyErr_Print();
    PyGILState_Release(gil);
    return is_added;
}

// One attention call from Python. A front end (numpy or PyTorch) takes these steps:
//
//   fx_py_read_arguments -> fx_validate_attention -> allocate the results -> fx_py_run_kernel
//
// Every function needs the GIL. Unless stated otherwise, false or NULL means that an exception is
// set, or that the front end's read_array declined an argument.
#pragma once

#include <Python.h>

#include "attention/validate.h"

typedef enum {
    FX_PY_FLOATS,
    FX_PY_MASK,
    FX_PY_BIAS,
    FX_PY_INTEGERS,
    FX_PY_INDICES,
} fx_py_array_kind; // see the fx_*_arg types in params.h

typedef struct fx_py_call fx_py_call;
struct fx_py_call {
    fx_attention_params params;
    // The front end's conversion of the argument `name` to an array.
    bool (*read_array)(fx_py_call *call, PyObject *value, const char *name, fx_py_array_kind kind,
                       fx_array *array);
    PyObject *references; // a list of temporaries, or NULL; the front end releases it
    size_t arena_used;    // in words
    intptr_t arena[128];
};

// fastexp._attention.arguments, whose functions convert the less common argument types.
extern PyObject *fx_py_converters;

// Builds the index of argument names. Call it once, before fx_py_read_arguments.
bool fx_py_index_arguments(void);

// Fills call->params from a dict of the public argument names. It skips `out`.
bool fx_py_read_arguments(fx_py_call *call, PyObject *arguments);

// Steals `object`, which may be NULL, and keeps it alive until the call ends. Returns it.
PyObject *fx_py_retain(fx_py_call *call, PyObject *object);

// `count` 8-byte words that last until the call ends.
void *fx_py_allocate_words(fx_py_call *call, size_t count);

// Points `array` at a private copy of its shape and strides, which another thread could otherwise
// change while the GIL is released. Returns the copy: the shape, followed by the strides.
intptr_t *fx_py_copy_axes(fx_py_call *call, fx_array *array);

// Exchanges `axis` and `axis + 1` in the view `array`.
bool fx_py_swap_axes(fx_py_call *call, fx_array *array, int axis);

PyObject *fx_py_create_tuple(const intptr_t *values, int count);

// Runs `kernel` without the GIL. call->params is validated, and has its results. If the kernel
// returns FX_DECLINED, the result is false and no exception is set.
bool fx_py_run_kernel(fx_py_call *call, fx_status (*kernel)(const fx_attention_params *));

// The front ends, which are METH_FASTCALL functions.
PyObject *fx_py_attend_arrays(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *fx_py_differentiate_arrays(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *fx_py_attend_tensors(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *fx_py_differentiate_tensors(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *fx_py_import_torch_api(PyObject *self, PyObject *torch);

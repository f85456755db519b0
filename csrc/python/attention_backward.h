// One backward call from Python. A front end (numpy or PyTorch) takes these steps:
//
//   fx_py_read_backward_arguments -> fx_validate_attention -> fx_validate_backward_inputs
//   -> fx_py_compute_gradients
//
// The conventions are those of attention_call.h.
#pragma once

#include "attention_call.h"

// Returns a new, uninitialized array with the type, shape and strides of `view`, and sets
// view->data. The strides are in bytes, and are those of a contiguous array with permuted axes.
typedef PyObject *fx_py_gradient_allocator(fx_py_call *call, fx_array *view);

// fx_py_read_arguments for a dict that also has `dout`, `out` and `lse`, and may have
// `return_dbias`.
bool fx_py_read_backward_arguments(fx_py_call *call, PyObject *arguments);

// A new tuple (dq, dk, dv, dbias, dsinks), with None for a gradient that is absent or not
// requested. Each has the shape and type of its input's view in call->params, even along an axis
// of stride 0. Its last axis is contiguous, and the others have that view's memory order.
PyObject *fx_py_compute_gradients(fx_py_call *call, fx_py_gradient_allocator *allocate);

// What Python calls besides fastexp.h; cffi reads this file too. An object crosses as its id(),
// which costs far less than asking it for a pointer and strides. The caller keeps it alive.
#pragma once

#include "attention/params.h"
#include "fastexp.h"
#include "testing.h"

// Imports numpy's C API. Call it first.
bool fx_py_import_numpy_api(uintptr_t bfloat16_dtype);

// Makes a signal handler's exception interrupt a long call, and stores it in list[0].
void fx_py_watch_signals(unsigned long main_thread, uintptr_t list);

// Sets dict[name] to the ufunc of that name in elementwise/functions.def. False on failure.
bool fx_py_add_ufunc(uintptr_t dict, const char *name, const char *doc);

// Puts the builtin try_normalize(function, x, axis, out) in a dict. It returns softmax's or
// log_softmax's result, or None if an argument needs the checks and conversions in Python.
bool fx_py_add_reductions(uintptr_t dict);

// fx_reduce for softmax or log_softmax. It declines arrays that it can't use as they are. `out`
// must be writable.
fx_status fx_py_normalize(fx_reduction function, uint64_t axes, uintptr_t x, uintptr_t out);

fx_status fx_py_logsumexp(uint64_t axes, uintptr_t a, uintptr_t b, uintptr_t out, uintptr_t signs);

// Puts the front ends of attention_call.h in a dict, by name. They are builtin functions,
// since a cffi call would cost more than a small call's work. `converters` is the module
// fastexp._attention.arguments.
bool fx_py_add_attention(uintptr_t dict, uintptr_t converters);

// The memory layout of a result tensor.
typedef enum {
    FX_RESULT_CONTIGUOUS,
    FX_RESULT_LIKE_QUERY,
    FX_RESULT_HEADS_LAST,   // contiguous, of shape (..., queries, heads, columns)
    FX_RESULT_LIKE_PYTORCH, // whichever of the first two PyTorch's function would return
} fx_result_layout;

// The table of attention's arguments, which generate_module.py derives from fx_attention_params.
#pragma once

#include "attention_call.h"

// Converts `value`, the argument `name`, and stores it in `member`.
typedef bool fx_py_reader(fx_py_call *call, PyObject *value, const char *name, void *member);

fx_py_reader fx_py_read_operand, fx_py_read_floats, fx_py_read_mask, fx_py_read_bias,
    fx_py_read_integers, fx_py_read_indices, fx_py_read_number, fx_py_read_flag, fx_py_read_seed;

typedef struct {
    const char *name; // NULL ends a table
    fx_py_reader *read;
    size_t offset;          // of the member in fx_attention_params, in bytes
    size_t presence_offset; // of the member has_<name>, or 0
} fx_py_argument;

extern const fx_py_argument fx_py_member_arguments[];

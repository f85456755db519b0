// Fills fx_attention_params from Python's arguments, by name. Only types are checked here.
#include "attention_arguments.h"

PyObject *fx_py_converters;
static PyObject *arguments_by_name; // str -> the address of an fx_py_argument

// A borrowed reference to converter(value, name).
static PyObject *convert(fx_py_call *call, const char *converter, PyObject *value,
                         const char *name) {
    return fx_py_retain(call, PyObject_CallMethod(fx_py_converters, converter, "Os", value, name));
}

static bool is_string(PyObject *value, const char *text) {
    return PyUnicode_Check(value) && PyUnicode_CompareWithASCIIString(value, text) == 0;
}

// Readers for the argument types of params.h

#define DEFINE_ARRAY_READER(reader, kind)                                                          \
    bool reader(fx_py_call *call, PyObject *value, const char *name, void *member) {               \
        return call->read_array(call, value, name, kind, member);                                  \
    }

DEFINE_ARRAY_READER(fx_py_read_operand, FX_PY_FLOATS)
DEFINE_ARRAY_READER(fx_py_read_floats, FX_PY_FLOATS)
DEFINE_ARRAY_READER(fx_py_read_mask, FX_PY_MASK)
DEFINE_ARRAY_READER(fx_py_read_bias, FX_PY_BIAS)
DEFINE_ARRAY_READER(fx_py_read_integers, FX_PY_INTEGERS)
DEFINE_ARRAY_READER(fx_py_read_indices, FX_PY_INDICES)

bool fx_py_read_number(fx_py_call *call, PyObject *value, const char *name, void *member) {
    if (!PyFloat_CheckExact(value) && !(value = convert(call, "as_number", value, name)))
        return false;
    *(double *)member = PyFloat_AsDouble(value);
    return true;
}

bool fx_py_read_flag(fx_py_call *call, PyObject *value, const char *name, void *member) {
    if (!PyBool_Check(value) && !(value = convert(call, "as_flag", value, name))) return false;
    *(bool *)member = value == Py_True;
    return true;
}

bool fx_py_read_seed(fx_py_call *call, PyObject *value, const char *name, void *member) {
    if (!(value = convert(call, "as_seed", value, name))) return false;
    *(uint64_t *)member = PyLong_AsUnsignedLongLongMask(value);
    return true;
}

// Readers for the arguments that are not one member

static bool read_window(fx_py_call *call, PyObject *value, const char *name, void *unused) {
    PyObject *sides =
        fx_py_retain(call, PyObject_CallMethod(fx_py_converters, "as_window", "(O)", value));
    if (!sides) return false;
    call->params.window_left = PyLong_AsLongLong(PyTuple_GetItem(sides, 0));
    call->params.window_right = PyLong_AsLongLong(PyTuple_GetItem(sides, 1));
    return true;
}

static bool read_q_offset(fx_py_call *call, PyObject *value, const char *name, void *unused) {
    if (PyUnicode_Check(value)) {
        call->params.queries_at_end = is_string(value, "end");
        if (!call->params.queries_at_end)
            PyErr_Format(PyExc_ValueError, "q_offset must be integers or \"end\", not %R", value);
        return call->params.queries_at_end;
    }
    if (PyLong_CheckExact(value)) {
        int has_overflowed;
        call->params.q_offset = PyLong_AsLongLongAndOverflow(value, &has_overflowed);
        if (!has_overflowed) return true;
    }
    return fx_py_read_integers(call, value, name, &call->params.q_offsets);
}

static bool read_precision(fx_py_call *call, PyObject *value, const char *name, void *unused) {
    if (is_string(value, "full") || (call->params.fast = is_string(value, "fast"))) return true;
    PyErr_Format(PyExc_ValueError, "precision must be \"full\" or \"fast\", not %R", value);
    return false;
}

static bool skip_argument(fx_py_call *call, PyObject *value, const char *name, void *unused) {
    return true;
}

#define OFFSET(member) offsetof(fx_attention_params, member)

static const fx_py_argument special_arguments[] = {
    {"k_pages", fx_py_read_operand, OFFSET(k), 0},
    {"v_pages", fx_py_read_operand, OFFSET(v), 0},
    {"dout", fx_py_read_operand, OFFSET(dout), 0},
    {"lse", fx_py_read_operand, OFFSET(lse), 0},
    {"window", read_window, 0, OFFSET(has_window)},
    {"q_offset", read_q_offset, 0, OFFSET(has_q_offset)},
    {"precision", read_precision, 0, 0},
    {"out", skip_argument, 0, 0},
    {0},
};

// Lookup

static bool index_table(const fx_py_argument *argument) {
    for (; argument->name; argument++) {
        PyObject *address = PyLong_FromVoidPtr((void *)argument);
        bool is_added =
            address && PyDict_SetItemString(arguments_by_name, argument->name, address) == 0;
        Py_XDECREF(address);
        if (!is_added) return false;
    }
    return true;
}

bool fx_py_index_arguments(void) {
    arguments_by_name = PyDict_New();
    return arguments_by_name && index_table(fx_py_member_arguments) &&
           index_table(special_arguments);
}

// Whether None means that the argument is absent. The other readers reject it.
static bool is_nullable(const fx_py_argument *argument) {
    return argument->read != fx_py_read_operand && argument->read != fx_py_read_flag &&
           argument->read != read_precision;
}

bool fx_py_read_arguments(fx_py_call *call, PyObject *arguments) {
    char *params = (char *)&call->params;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(arguments, &position, &name, &value);) {
        PyObject *address = PyDict_GetItem(arguments_by_name, name);
        if (!address) {
            PyErr_Format(PyExc_TypeError, "attention got an unexpected keyword argument %R", name);
            return false;
        }
        const fx_py_argument *argument = PyLong_AsVoidPtr(address);
        if (value == Py_None && is_nullable(argument)) continue;
        if (!argument->read(call, value, argument->name, params + argument->offset)) return false;
        if (argument->presence_offset) *(bool *)(params + argument->presence_offset) = true;
    }
    return true;
}

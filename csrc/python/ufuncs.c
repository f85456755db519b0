// Registers the elementwise kernels as numpy ufuncs.
#include "ufuncs.h"

#include <float.h>

#include "base/dtype.h"
#include "elementwise/functions.h"

static PyObject *ufuncs[FX_FUNCTION_COUNT];

static PyArray_DTypeMeta *get_dtype_class(fx_type type) { return NPY_DTYPE(fx_py_dtypes[type]); }

fx_function fx_py_get_function(PyObject *ufunc) {
    fx_function function = 0;
    while (ufuncs[function] != ufunc) function++;
    return function;
}

// numpy reads the calling thread's floating-point flags after the loop, and applies np.errstate.
static void run_kernel(fx_function function, fx_type in, fx_type out, char *const *data,
                       const npy_intp *count, const npy_intp *strides) {
    fx_range_errors errors =
        fx_map(function, in, data[0], strides[0], out, data[1], strides[1], count[0]);
    volatile double huge = DBL_MAX, tiny = DBL_MIN;
    if (errors & FX_OVERFLOW) huge *= huge;
    if (errors & FX_UNDERFLOW) tiny *= tiny;
}

static int run_strided_loop(PyArrayMethod_Context *context, char *const *data,
                            const npy_intp *count, const npy_intp *strides, NpyAuxData *unused) {
    run_kernel(fx_py_get_function(context->caller), fx_py_get_type(context->descriptors[0]),
               fx_py_get_type(context->descriptors[1]), data, count, strides);
    return 0;
}

fx_type fx_py_get_result_type(PyArray_DTypeMeta *input_class) {
    if (input_class == &PyArray_PyFloatDType || input_class == &PyArray_PyLongDType)
        return FX_FLOAT64;
    PyArray_Descr *dtype =
        input_class ? (void *)PyObject_CallNoArgs((PyObject *)input_class) : NULL;
    if (!dtype) {
        PyErr_Clear();
        return FX_TYPE_COUNT;
    }
    fx_type type = fx_py_get_type(dtype);
    if (PyDataType_ISINTEGER(dtype) || PyDataType_ISBOOL(dtype)) {
        npy_intp size = PyDataType_ELSIZE(dtype);
        type = size == 1 ? FX_FLOAT16 : size == 2 ? FX_FLOAT32 : FX_FLOAT64;
    }
    Py_DECREF(dtype);
    return type;
}

// Chooses a loop as numpy's functions do, except that an input is never narrowed.
static int promote_dtypes(PyObject *ufunc, PyArray_DTypeMeta *const operand_classes[],
                          PyArray_DTypeMeta *const signature[],
                          PyArray_DTypeMeta *promoted_classes[]) {
    PyArray_DTypeMeta *in = operand_classes[0], *out = signature[1];
    fx_type type = fx_py_get_result_type(in);
    if (type == FX_TYPE_COUNT) {
        PyErr_Format(PyExc_TypeError, "%s: x must be real, of float64 or a narrower type, not %R",
                     ((PyUFuncObject *)ufunc)->name, in ? (PyObject *)in : Py_None);
        return -1;
    }
    if (!out) in = out = get_dtype_class(type);
    else if (out == get_dtype_class(type) || type == FX_FLOAT64) in = get_dtype_class(type);
    else if (out == get_dtype_class(FX_FLOAT16) || out == get_dtype_class(FX_BFLOAT16))
        in = get_dtype_class(FX_FLOAT32);
    else in = out;
    promoted_classes[0] =
        (PyArray_DTypeMeta *)Py_NewRef((PyObject *)(signature[0] ? signature[0] : in));
    promoted_classes[1] = (PyArray_DTypeMeta *)Py_NewRef((PyObject *)out);
    return 0;
}

static bool add_loop(PyObject *ufunc, fx_function function, fx_type in, fx_type out) {
    PyArrayMethod_Spec spec = {
        .name = "fastexp",
        .nin = 1,
        .nout = 1,
        .casting = NPY_NO_CASTING,
        .flags = fx_reports_range_errors(function) ? 0 : NPY_METH_NO_FLOATINGPOINT_ERRORS,
        .dtypes = (PyArray_DTypeMeta *[]){get_dtype_class(in), get_dtype_class(out)},
        .slots = (PyType_Slot[]){{NPY_METH_strided_loop, (void *)run_strided_loop}, {0, NULL}},
    };
    return PyUFunc_AddLoopFromSpec(ufunc, &spec) == 0;
}

static bool add_promoter(PyObject *ufunc, PyObject *input_class) {
    PyObject *pattern = PyTuple_Pack(2, input_class, Py_None);
    PyObject *capsule = PyCapsule_New((void *)promote_dtypes, "numpy._ufunc_promoter", NULL);
    bool added = pattern && capsule && PyUFunc_AddPromoter(ufunc, pattern, capsule) == 0;
    Py_XDECREF(pattern);
    Py_XDECREF(capsule);
    return added;
}

typedef struct {
    fx_function function;
    fx_type type;
} legacy_loop_data;

static void run_legacy_loop(char **data, const npy_intp *count, const npy_intp *strides,
                            void *loop_data) {
    const legacy_loop_data *kernel = loop_data;
    run_kernel(kernel->function, kernel->type, kernel->type, data, count, strides);
}

// `ufunc.types` lists only the legacy table, which holds only numpy's own types. It is filled after
// construction, so that numpy dispatches to the loops of add_loop.
static void fill_legacy_table(PyUFuncObject *ufunc, fx_function function) {
    enum { LOOP_COUNT = 3 };
    static const fx_type types[LOOP_COUNT] = {FX_FLOAT16, FX_FLOAT32, FX_FLOAT64};
    static char type_numbers[2 * LOOP_COUNT];
    static PyUFuncGenericFunction loops[LOOP_COUNT];
    static legacy_loop_data kernels[FX_FUNCTION_COUNT][LOOP_COUNT];
    static void *loop_data[FX_FUNCTION_COUNT][LOOP_COUNT];
    for (int i = 0; i < LOOP_COUNT; i++) {
        type_numbers[2 * i] = type_numbers[2 * i + 1] = (char)fx_py_dtypes[types[i]]->type_num;
        loops[i] = run_legacy_loop;
        kernels[function][i] = (legacy_loop_data){function, types[i]};
        loop_data[function][i] = &kernels[function][i];
    }
    ufunc->ntypes = LOOP_COUNT;
    ufunc->types = type_numbers;
    ufunc->functions = loops;
    ufunc->data = loop_data[function];
}

static PyObject *create_ufunc(fx_function function, const char *name, const char *doc) {
    PyObject *ufunc = PyUFunc_FromFuncAndData(NULL, NULL, NULL, 0, 1, 1, PyUFunc_None, strdup(name),
                                              strdup(doc), 0);
    if (!ufunc || !add_promoter(ufunc, Py_None)) return NULL;
    for (fx_type in = 0; in < FX_TYPE_COUNT; in++) {
        for (fx_type out = 0; out < FX_TYPE_COUNT; out++) {
            bool has_loop = in == out || fx_get_type_size(out) < fx_get_type_size(in);
            if (has_loop && !add_loop(ufunc, function, in, out)) return NULL;
        }
    }
    fill_legacy_table((PyUFuncObject *)ufunc, function);
    return fx_py_wrap_call(ufunc) ? ufunc : NULL;
}

bool fx_py_add_ufunc(uintptr_t dict, const char *name, const char *doc) {
    fx_function function = fx_find_function(name);
    if (function < 0) return false;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!ufuncs[function]) ufuncs[function] = create_ufunc(function, name, doc);
    bool added =
        ufuncs[function] && PyDict_SetItemString((PyObject *)dict, name, ufuncs[function]) == 0;
    if (!added) PyErr_Print();
    PyGILState_Release(gil);
    return added;
}

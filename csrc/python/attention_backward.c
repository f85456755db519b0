// The part of a backward call that the front ends share: it allocates the gradients, runs the
// kernel, and rounds them to their inputs' types.
#include "attention_backward.h"

#include <stdlib.h>

#include "attention_arguments.h"
#include "base/half.h"
#include "runtime/thread_pool.h"

enum { DQ, DK, DV, DBIAS, DSINKS, GRADIENT_COUNT };

typedef struct {
    fx_array input;  // absent if the gradient is not computed
    fx_array view;   // contiguous in some order of the axes
    PyObject *array; // owns the memory of `view`
    int64_t element_count;
} gradient_buffer;

bool fx_py_read_backward_arguments(fx_py_call *call, PyObject *arguments) {
    PyObject *out = PyDict_GetItemString(arguments, "out");
    return fx_py_read_arguments(call, arguments) &&
           fx_py_read_operand(call, out ? out : Py_None, "out", &call->params.out);
}

// Allocation

static bool has_memory_order(const fx_array *array, int axis) {
    return array->shape[axis] > 1 && array->strides[axis];
}

// The axes from outermost to innermost in memory. The last axis, broadcast axes and axes of length
// 1 keep their indices.
static void sort_axes(const fx_array *array, int *order) {
    for (int i = 0; i < array->ndim; i++) {
        order[i] = i;
        if (i == array->ndim - 1 || !has_memory_order(array, i)) continue;
        for (int slot = i, j = i - 1; j >= 0; j--) {
            if (!has_memory_order(array, j)) continue;
            if (llabs(array->strides[order[j]]) >= llabs(array->strides[i])) break;
            order[slot] = order[j];
            order[slot = j] = i;
        }
    }
}

// Sets the buffer's view and array to uninitialized memory of `type`.
static bool allocate_buffer(fx_py_call *call, fx_py_gradient_allocator *allocate, fx_type type,
                            gradient_buffer *buffer) {
    const fx_array *input = &buffer->input;
    intptr_t *strides = fx_py_allocate_words(call, input->ndim);
    if (!strides) return false;
    int order[FX_MAX_NDIM];
    sort_axes(input, order);
    intptr_t stride = fx_get_type_size(type);
    buffer->element_count = 1;
    for (int i = input->ndim - 1; i >= 0; i--) {
        const intptr_t size = input->shape[order[i]];
        strides[order[i]] = stride;
        if (__builtin_mul_overflow(stride, fx_max(size, 1), &stride)) return PyErr_NoMemory();
        buffer->element_count *= size;
    }
    buffer->view = (fx_array){NULL, type, input->ndim, input->shape, strides};
    buffer->array = allocate(call, &buffer->view);
    return buffer->array;
}

// Passes over a whole buffer

typedef struct {
    const fx_array *to, *from; // `from` is NULL to store zeros
    int64_t element_count;
} fill_pass;

static void round_elements(fx_type to_type, void *to, fx_type from_type, const void *from,
                           int64_t count) {
    const float *floats = from;
    uint16_t *halves = to;
    if (from_type == FX_FLOAT32 && to_type == FX_BFLOAT16)
        for (int64_t i = 0; i < count; i++) halves[i] = fx_to_bf16(floats[i]);
    else if (from_type == FX_FLOAT32 && to_type == FX_FLOAT16)
        for (int64_t i = 0; i < count; i++) halves[i] = fx_to_f16(floats[i]);
    else
        for (int64_t i = 0; i < count; i++)
            fx_store_rounded(to_type, (char *)to + i * fx_get_type_size(to_type),
                             from_type == FX_FLOAT32 ? floats[i] : ((const double *)from)[i]);
}

static void fill_items(fx_job *job, int64_t begin, int64_t end, int worker) {
    const fill_pass *pass = job->context;
    const int64_t first = begin * FX_MAP_ITEM_ELEMENTS;
    const int64_t count = fx_min(end * FX_MAP_ITEM_ELEMENTS, pass->element_count) - first;
    const int size = fx_get_type_size(pass->to->type);
    char *to = pass->to->data + first * size;
    if (!pass->from) memset(to, 0, count * size);
    else
        round_elements(pass->to->type, to, pass->from->type,
                       pass->from->data + first * fx_get_type_size(pass->from->type), count);
}

// Fills `buffer` with the rounded elements of `from`, which has its layout, or with zeros.
static void fill_buffer(const gradient_buffer *buffer, const fx_array *from) {
    const int64_t count = buffer->element_count;
    if (!count) return;
    fx_job job = {
        .run = fill_items,
        .context = &(fill_pass){&buffer->view, from, count},
        .item_count = (count - 1) / FX_MAP_ITEM_ELEMENTS + 1,
        .max_chunk = FX_MAP_CHUNK_ITEMS,
        .thread_count =
            fx_choose_thread_count(count, FX_MAP_ELEMENTS_PER_THREAD, fx_get_num_threads()),
    };
    PyThreadState *thread = count > FX_MAP_ELEMENTS_PER_THREAD ? PyEval_SaveThread() : NULL;
    fx_parallel_for(&job);
    if (thread) PyEval_RestoreThread(thread);
}

// The steps of a call

// A gradient that is a sum over all queries is accumulated in float64.
static fx_type get_accumulator_type(const fx_attention_params *params, int index,
                                    fx_type compute_type) {
    bool is_summed_over_queries =
        index == DSINKS || (index == DBIAS && fx_get_axis_size(&params->bias, 2) == 1);
    return is_summed_over_queries ? FX_FLOAT64 : compute_type;
}

static bool is_empty(const fx_array *array) {
    for (int axis = 0; axis < array->ndim; axis++)
        if (!array->shape[axis]) return true;
    return false;
}

// False without an exception if the kernel declines `compute_type`.
static bool accumulate_gradients(fx_py_call *call, fx_py_gradient_allocator *allocate,
                                 fx_type compute_type, gradient_buffer *buffers) {
    fx_attention_params *params = &call->params;
    fx_array *members[] = {&params->dq, &params->dk, &params->dv, &params->dbias, &params->dsinks};
    for (int i = 0; i < GRADIENT_COUNT; i++) Py_CLEAR(buffers[i].array);
    for (int i = 0; i < GRADIENT_COUNT; i++) {
        if (!buffers[i].input.data) continue;
        fx_type type = get_accumulator_type(params, i, compute_type);
        if (!allocate_buffer(call, allocate, type, &buffers[i])) return false;
        fill_buffer(&buffers[i], NULL);
        *members[i] = buffers[i].view;
    }
    return is_empty(&params->out) || is_empty(&params->v) ||
           fx_py_run_kernel(call, fx_attention_backward);
}

// Replaces the buffer with one of its input's type.
static bool round_gradient(fx_py_call *call, fx_py_gradient_allocator *allocate,
                           gradient_buffer *buffer) {
    if (!buffer->array || buffer->view.type == buffer->input.type) return true;
    const gradient_buffer accumulator = *buffer;
    buffer->array = NULL;
    bool is_allocated = allocate_buffer(call, allocate, buffer->input.type, buffer);
    if (is_allocated) fill_buffer(buffer, &accumulator.view);
    Py_DECREF(accumulator.array);
    return is_allocated;
}

PyObject *fx_py_compute_gradients(fx_py_call *call, fx_py_gradient_allocator *allocate) {
    const fx_attention_params validated = call->params;
    gradient_buffer buffers[GRADIENT_COUNT] = {
        [DQ].input = validated.q,
        [DK].input = validated.k,
        [DV].input = validated.v,
        [DBIAS].input = validated.return_dbias ? validated.bias : (fx_array){0},
        [DSINKS].input = validated.sinks_array,
    };
    bool is_computed =
        accumulate_gradients(call, allocate, fx_get_attention_compute_type(&validated), buffers);
    if (!is_computed && !PyErr_Occurred()) {
        call->params = validated; // fx_py_run_kernel has swapped a packed batch's axes
        is_computed = accumulate_gradients(call, allocate, FX_FLOAT64, buffers);
    }
    for (int i = 0; is_computed && i < GRADIENT_COUNT; i++)
        is_computed = round_gradient(call, allocate, &buffers[i]);
    PyObject *gradients = is_computed ? PyTuple_New(GRADIENT_COUNT) : NULL;
    for (int i = 0; i < GRADIENT_COUNT; i++) {
        if (gradients)
            PyTuple_SetItem(gradients, i, Py_NewRef(buffers[i].array ? buffers[i].array : Py_None));
        Py_XDECREF(buffers[i].array);
    }
    return gradients;
}

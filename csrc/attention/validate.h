// Validation of attention's arguments, for every caller.
#pragma once

#include "params.h"

enum { FX_MAX_NDIM = 64 };

typedef struct {
    int ndim;
    intptr_t sizes[FX_MAX_NDIM];
} fx_shape;

typedef struct {
    enum { FX_VALUE_ERROR, FX_TYPE_ERROR } kind;
    char message[512]; // names the argument and the cause
} fx_error;

// `axis` counts from the end, where 1 is the last. A missing axis has size 1.
static inline int64_t fx_get_axis_size(const fx_array *array, int axis) {
    return axis <= array->ndim ? array->shape[array->ndim - axis] : 1;
}

static inline bool fx_has_shape(const fx_array *array, const intptr_t *sizes, int ndim) {
    bool is_equal = array->ndim == ndim;
    for (int axis = 0; is_equal && axis < ndim; axis++)
        is_equal = array->shape[axis] == sizes[axis];
    return is_equal;
}

static inline fx_type fx_get_lse_type(const fx_attention_params *params) {
    return params->q.type == FX_FLOAT64 ? FX_FLOAT64 : FX_FLOAT32;
}

// Checks the arguments in `params`, resolves their defaults in place, and computes the shape of
// `out`. The lse has that shape without its last axis. Returns false, with `error` set, if an
// argument is invalid.
//
// q, k and v are present, and each array has its member's element type and at most FX_MAX_NDIM
// axes. Only the integer arrays' elements are read. The results need not exist yet.
bool fx_validate_attention(fx_attention_params *params, fx_shape *out_shape, fx_error *error);

// Checks that `array`, the argument `name`, has the shape `expected` of a result.
bool fx_validate_result_shape(const fx_array *array, const char *name, const fx_shape *expected,
                              fx_error *error);

// Checks that `dout`, `out` and `lse`, which are present, have the shapes and types of the forward
// call's results. `params` has passed fx_validate_attention, which gave `out_shape`.
bool fx_validate_backward_inputs(const fx_attention_params *params, const fx_shape *out_shape,
                                 fx_error *error);

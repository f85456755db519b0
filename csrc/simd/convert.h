// Converts between storage types and the compute type, `real`.
#pragma once

#include "vec.h"

// Whether v_load_as and v_store_as take this type.
FX_INLINE bool is_vector_type(fx_type type) {
    return type == REAL_TYPE || (FX_BITS == 32 && (type == FX_FLOAT16 || type == FX_BFLOAT16));
}

FX_INLINE void require_vector_type(fx_type type) {
    if (!is_vector_type(type)) FX_TRAP();
}

// Loads 0 < count <= lanes elements, and zeroes the other lanes. Requires is_vector_type(type).
FX_INLINE vec v_load_as(fx_type type, const void *from, int count) {
#if FX_BITS == 32
    if (type == FX_FLOAT16) return v_load_f16(from, count);
    if (type == FX_BFLOAT16) return v_load_bf16(from, count);
#endif
    if (type != REAL_TYPE) FX_TRAP();
    return v_load_partial(from, count);
}

// Rounds and stores the first 0 < count <= lanes lanes. Requires is_vector_type(type).
FX_INLINE void v_store_as(fx_type type, void *to, vec x, int count) {
    if (type == REAL_TYPE) v_store_partial(to, x, count);
#if FX_BITS == 32
    else if (type == FX_FLOAT16) v_store_f16(to, x, count);
    else if (type == FX_BFLOAT16) v_store_bf16(to, x, count);
#endif
    else FX_TRAP();
}

// Calls an inline function with `type` as a constant first argument, so that it is specialized.
// Requires is_vector_type(type).
#if FX_BITS == 32
#define DISPATCH_VECTOR_TYPE(type, function, ...)                                                  \
    (require_vector_type(type), (type) == FX_FLOAT32   ? function(FX_FLOAT32, __VA_ARGS__)         \
                                : (type) == FX_FLOAT16 ? function(FX_FLOAT16, __VA_ARGS__)         \
                                                       : function(FX_BFLOAT16, __VA_ARGS__))
#else
#define DISPATCH_VECTOR_TYPE(type, function, ...)                                                  \
    (require_vector_type(type), function(REAL_TYPE, __VA_ARGS__))
#endif

// Loads one element of any storage type, or of the compute type. A finite float64 stays finite.
FX_INLINE real load_real(fx_type type, const void *from) {
    if (type == REAL_TYPE) return *(const real *)from;
    switch (type) {
    case FX_FLOAT32: return *(const float *)from;
    case FX_FLOAT16: return fx_from_f16(*(const uint16_t *)from);
    case FX_BFLOAT16: return fx_from_bf16(*(const uint16_t *)from);
    case FX_FLOAT64: {
        double x = *(const double *)from;
        return (real)(fabs(x) > REAL_MAX && fabs(x) < INFINITY ? copysign(REAL_MAX, x) : x);
    }
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}

// Stores one element of any storage type.
FX_INLINE void store_real(fx_type type, void *to, real x) {
    if (type == FX_FLOAT32) *(float *)to = (float)x; // not through double, which would round twice
    else fx_store_rounded(type, to, (double)x);
}

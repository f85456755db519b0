// Overflow and underflow, decided from values. The hardware's flags are unusable: the kernels raise
// them for infinite and tiny inputs too, and most conversions to 16 bits raise none.
#pragma once

#include <float.h>
#include <math.h>

#include "base/dtype.h"

typedef struct {
    double min_normal;
    double overflow_threshold; // the least magnitude that rounds to infinity
} fx_normal_range;

FX_INLINE fx_normal_range fx_get_normal_range(fx_type type) {
    switch (type) {
    case FX_FLOAT16: return (fx_normal_range){0x1p-14, 65520};
    case FX_BFLOAT16: return (fx_normal_range){FLT_MIN, 0x1.ffp127};
    case FX_FLOAT32: return (fx_normal_range){FLT_MIN, 0x1.ffffffp127};
    case FX_FLOAT64: return (fx_normal_range){DBL_MIN, INFINITY};
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}

// The errors in rounding `result` to a type of that range. The exact result is finite and not 0.
FX_INLINE fx_range_errors fx_classify_result(fx_normal_range range, double result) {
    return (fabs(result) >= range.overflow_threshold ? FX_OVERFLOW : 0) |
           (fabs(result) < range.min_normal ? FX_UNDERFLOW : 0);
}

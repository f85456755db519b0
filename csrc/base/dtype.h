// Storage types, in which operands are held, and the compute types that kernels convert them to.
#pragma once

#include "compiler.h"

// A compute type only: no operand is stored in it.
#define FX_LONG_DOUBLE ((fx_type)(FX_TYPE_COUNT + 1))

// In bytes.
FX_INLINE int fx_get_type_size(fx_type type) {
    switch (type) {
    case FX_FLOAT32: return 4;
    case FX_FLOAT64: return 8;
    case FX_FLOAT16:
    case FX_BFLOAT16: return 2;
    case FX_TYPE_COUNT: break;
    }
    if (type != FX_LONG_DOUBLE) FX_TRAP();
    return sizeof(long double);
}

// The narrowest compute type that holds every value of `storage_type`.
FX_INLINE fx_type fx_get_compute_type(fx_type storage_type) {
    switch (storage_type) {
    case FX_FLOAT16:
    case FX_BFLOAT16:
    case FX_FLOAT32: return FX_FLOAT32;
    case FX_FLOAT64: return FX_FLOAT64;
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}

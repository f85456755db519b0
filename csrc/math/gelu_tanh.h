// gelu's tanh form: x (1 + tanh(u)) / 2, with u = sqrt(2 / pi) (x + 0.044715 x^3).
// It is computed as x / (1 + exp(-2u)), which does not cancel for negative x.
#pragma once

#include "silu.h"

// `type` is the storage type whose accuracy is required. in_fast_range requires |x| < 9.
FX_INLINE vec v_gelu_tanh(fx_type type, bool in_fast_range, vec x) {
    vec slope = v_fma(v_mul(x, x), v_set(-GELU_TANH_CUBIC), v_set(-GELU_TANH_LINEAR));
    return v_logistic_gate(type, in_fast_range, x, v_mul(slope, x));
}

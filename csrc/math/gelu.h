// gelu(x) = x Phi(x), where Phi is the normal distribution function.
//
// With y = -|x| this is max(x, 0) + y Phi(y). One rational function gives log(Phi(y)) over the
// whole range, so the negative tail keeps its relative accuracy and there is no second formula.
#pragma once

#include "exp2.h"

// `type` is the storage type whose accuracy is required. in_fast_range requires |x| < 12.
FX_INLINE vec v_gelu(fx_type type, bool in_fast_range, vec x) {
    const real underflow = FX_BITS == 32 ? -15 : -39;
    vec y = v_max(v_set(underflow), v_or(x, v_set_bits(REAL_SIGN_BIT)));
    vec log_phi = v_div(V_POLYNOMIAL(y, LOG_PHI_NUMERATOR), V_POLYNOMIAL(y, LOG_PHI_DENOMINATOR));
    FX_UNROLL
    for (int i = FX_LENGTH(LOG_PHI_SERIES) - 1; i >= 0; i--)
        log_phi = v_fma(log_phi, y, v_set(LOG_PHI_SERIES[i]));
    // The bound on y keeps log_phi within EXP_CLAMP.
    vec phi = type == REAL_TYPE && !in_fast_range ? extend_exp_range(compute_accurate_exp, log_phi)
                                                  : v_exp_for(type, in_fast_range, log_phi);
    return v_fma(y, phi, v_max(v_set(-0.0f), x));
}

// tanh within 4 ULP, exactly odd, and at most 1 in magnitude.
//
// x = n ln(2) / 2 + r. With s = 2^n, tanh(n ln(2) / 2) is (s - 1) / (s + 1), and the addition
// theorem combines it with t = tanh(r) in one division. Near 0, n is 0 and the result is t itself.
#pragma once

#include "coefficients.h"

FX_INLINE vec v_tanh(vec x) {
#if FX_BITS == 128
    return tanhl(x);
#endif
    const real saturation_limit = FX_BITS == 32 ? 10 : 20,
               rounder = REAL_ROUNDER + REAL_EXPONENT_BIAS;
    vec clamped = v_clamp(x, -saturation_limit, saturation_limit);
    vec biased = v_fma(clamped, v_set(2 * LOG2_E), v_set(rounder));
    // One part of ln(2) is enough: tanh flattens faster than the error grows.
    vec r = v_fma(v_sub(biased, v_set(rounder)), v_set(-LN2_HIGH / 2), clamped);
    vec square = v_mul(r, r);
    vec t = v_fma(v_mul(V_POLYNOMIAL(square, TANH_POLYNOMIAL), square), r, r);
    vec s = v_shift_left(biased, REAL_MANTISSA_BITS);
    vec s_minus_1 = v_sub(s, v_set(1)), s_plus_1 = v_add(s, v_set(1));
    vec result = v_div(v_fma(t, s_plus_1, s_minus_1), v_fma(t, s_minus_1, s_plus_1));
    return v_or(result, v_and(x, v_set_bits(REAL_SIGN_BIT))); // for -0
}

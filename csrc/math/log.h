// The natural logarithm, for the reductions' sums.
//
// x = 2^k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2), and log(1 + f) = 2 atanh(f / (2 + f)).
#pragma once

#include "coefficients.h"

// log(x + error), where `error` is the rounding error of x. That keeps it accurate for x near 1.
FX_INLINE vec v_log(vec x, vec error) {
    const real_bits implicit_bit = (real_bits)1 << REAL_MANTISSA_BITS;
    const vec one = v_set(1), subnormal_scale = v_set((real)implicit_bit);
    vmask is_subnormal = v_less(x, v_set_bits(implicit_bit));
    vec normal = v_select(is_subnormal, v_mul(x, subnormal_scale), x);
    vec mantissa = v_or(v_and(normal, v_set_bits(implicit_bit - 1)), one);
    vec k = v_sub(v_or(v_shift_right(normal, REAL_MANTISSA_BITS), subnormal_scale),
                  v_set((real)implicit_bit + REAL_EXPONENT_BIAS));
    k = v_select(is_subnormal, v_sub(k, v_set(REAL_MANTISSA_BITS)), k);
    vmask is_above_sqrt2 = v_less(v_set((real)M_SQRT2), mantissa);
    k = v_select(is_above_sqrt2, v_add(k, one), k);

    vec f = v_sub(v_select(is_above_sqrt2, v_mul(mantissa, v_set(0.5f)), mantissa), one);
    vec z = v_div(f, v_add(f, v_set(2))), square = v_mul(z, z);
    vec correction = v_sub(v_mul(V_POLYNOMIAL(square, ATANH_SERIES), square), f);
    vec low_part = v_fma(z, correction, v_fma(k, v_set(LN2_LOW), v_div(error, x)));
    vec result = v_fma(k, v_set(LN2_HIGH), v_add(f, low_part));

    result = v_select(v_less(x, v_set(INFINITY)), result, x);
    vec nonpositive_result = v_select(v_equal(x, v_zero()), v_set(-INFINITY), v_set(NAN));
    return v_select(v_less(v_zero(), x), result, nonpositive_result);
}

// The accurate exp: float32 within 1.5 ULP and float64 within 1 ULP, over the whole range.
//
// x = n ln(2) + r, with ln(2) in two parts so that r is nearly exact, and exp(x) = 2^n exp(r).
#pragma once

#include "coefficients.h"

// exp is 0 or infinite well before this, and 2^(n / 2) is still a normal number.
#define EXP_CLAMP (FX_BITS == 32 ? 128 : 1024)

// exp is infinite here, and half of it is finite.
#define EXP_OVERFLOW_CLAMP (FX_BITS == 32 ? 89 : 710)

// Within this of 0, exp is a normal number and v_exp_normal gives v_exp's bits with no range check.
#define EXP_NORMAL_LIMIT (FX_BITS == 32 ? 87 : 708)

FX_INLINE vec reduce_exp_argument(vec x, vec n) {
    return v_fma(n, v_set(-LN2_LOW), v_fma(n, v_set(-LN2_HIGH), x));
}

// An offset is an integer to subtract from n. With integer operations, both are held in a float's
// exponent field.
#if V_HAS_INTEGER_OPS
FX_INLINE vec create_offset(real_bits k) { return v_set_bits(k << REAL_MANTISSA_BITS); }
FX_INLINE vec subtract_offset(vec n, const vec *offset) {
    return offset ? v_sub_bits(n, *offset) : n;
}
#else
FX_INLINE vec create_offset(real_bits k) { return v_set((real)k); }
FX_INLINE vec subtract_offset(vec n, const vec *offset) { return offset ? v_sub(n, *offset) : n; }
#endif

// exp(x) / 2^offset with no range check. `offset` is NULL for 0. Except with scalef, the result
// must be normal. Neither `offset` nor may_be_nan changes the result's mantissa. Without
// may_be_nan, NaN gives an arbitrary value.
typedef vec exp_function(vec x, const vec *offset, bool may_be_nan);

// An exp_function that evaluates a polynomial of r. An approximate one needs one part of ln(2).
FX_INLINE vec compute_polynomial_exp(vec x, const vec *offset, bool may_be_nan, bool is_approximate,
                                     const real *coefficients, int coefficient_count) {
#if V_HAS_INTEGER_OPS
    const bool adds_exponent = !may_be_nan;
#else
    const bool adds_exponent = false;
#endif
    const vec rounder = v_set(REAL_ROUNDER + (adds_exponent ? 0 : REAL_EXPONENT_BIAS));
    vec biased = v_fma(x, v_set(LOG2_E), rounder), n = v_sub(biased, rounder);
    vec r = is_approximate ? v_fma(n, v_set(-LN2_HIGH), x) : reduce_exp_argument(x, n);
    vec mantissa = v_polynomial(r, coefficients, coefficient_count);
#if V_HAS_INTEGER_OPS
    vec exponent = subtract_offset(v_shift_left(biased, REAL_MANTISSA_BITS), offset);
    return adds_exponent ? v_add_bits(mantissa, exponent) : v_mul(mantissa, exponent);
#else
    return v_mul(mantissa, v_shift_left(subtract_offset(biased, offset), REAL_MANTISSA_BITS));
#endif
}

// compute_accurate_exp is an exp_function.
#if V_HAS_SCALEF

// n is a multiple of 1/16, and a table in registers gives 2 to its fraction.
FX_INLINE vec compute_accurate_exp(vec x, const vec *offset, bool may_be_nan) {
    vec index = v_fma(x, v_set(LOG2_E), v_set(REAL_ROUNDER / 16));
    vec n = v_sub(index, v_set(REAL_ROUNDER / 16));
    vec r = reduce_exp_argument(x, n);
    vec slope = v_fma(V_POLYNOMIAL(r, EXP_TABLE_POLYNOMIAL), r, v_set(1));
#if FX_BITS == 32
    vec correction = v_mul(slope, r);
#else
    vec correction = v_fma(slope, r, v_lookup(EXP_TABLE_ERROR, index));
#endif
    vec entry = v_lookup(EXP_TABLE, index);
    return v_scalef(v_fma(entry, correction, entry), subtract_offset(n, offset));
}

#elif V_HAS_FEXPA

// n is a multiple of 1/64, and FEXPA gives 2^n. In float64 it is a multiple of 1/32: one odd entry
// of FEXPA's table is 0.497 ULP off, which leaves too little for the other roundings.
FX_INLINE vec compute_accurate_exp(vec x, const vec *offset, bool may_be_nan) {
    const real rounder = FX_BITS == 32 ? FEXPA_ROUNDER : REAL_ROUNDER / 32;
    vec rounded = v_fma(x, v_set(LOG2_E), v_set(rounder));
    vec n = v_sub(rounded, v_set(rounder));
    vec biased = FX_BITS == 32 ? rounded : v_add(n, v_set(FEXPA_ROUNDER));
    vec r = reduce_exp_argument(x, n);
    vec correction = v_fma(v_mul(r, r), V_POLYNOMIAL(r, EXP_FEXPA_POLYNOMIAL), r);
    vec entry = v_fexpa(subtract_offset(biased, offset));
    return v_fma(entry, correction, entry);
}

#elif V_HAS_INTEGER_OPS && FX_BITS == 32

// n is a multiple of 1/4. Its bits, added to a table entry, give 2^n without a multiplication.
FX_INLINE vec compute_accurate_exp(vec x, const vec *offset, bool may_be_nan) {
    vec index = v_fma(x, v_set(LOG2_E), v_set(REAL_ROUNDER / 4));
    vec r = reduce_exp_argument(x, v_sub(index, v_set(REAL_ROUNDER / 4)));
    vec power = v_add_bits(v_lookup4(EXP_QUARTER_TABLE, index),
                           v_shift_left(index, REAL_MANTISSA_BITS - 2));
    power = subtract_offset(power, offset);
    return v_fma(power, v_mul(V_POLYNOMIAL(r, EXP_QUARTER_POLYNOMIAL), r), power);
}

#else

FX_INLINE vec compute_accurate_exp(vec x, const vec *offset, bool may_be_nan) {
    return compute_polynomial_exp(x, offset, may_be_nan, false, EXP_POLYNOMIAL,
                                  FX_LENGTH(EXP_POLYNOMIAL));
}

#endif

// `function` for x in [-EXP_CLAMP, EXP_OVERFLOW_CLAMP] or NaN, with overflow and gradual underflow.
FX_INLINE vec extend_exp_range(exp_function *function, vec x) {
#if V_HAS_SCALEF
    return function(x, NULL, true);
#elif V_HAS_INTEGER_OPS
    // A product that underflows takes a microcode assist, so an addition does the rounding. With
    // y = exp(x) 2^(k - 1) and c = 2^(k - bias), the result's bits are those of y + max(y, c) minus
    // those of c. For x < 0, k is large enough that y is normal. Otherwise k and c are 0, and the
    // sum overflows where exp does.
    vec c = v_and(v_less(x, v_zero()), create_offset(EXP_CLAMP / 2));
    vec offset = v_sub_bits(create_offset(1), c);
    vec y = function(x, &offset, true);
    return v_sub_bits(v_add(y, v_max(y, c)), c);
#else
    // 2^n may be out of range. Scaling in two steps gives the same bits where it is not.
    const vec rounder = v_set(REAL_ROUNDER + REAL_EXPONENT_BIAS);
    vec biased_half = v_fma(x, v_set(LOG2_E / 2), rounder), half = v_sub(biased_half, rounder);
    return v_mul(function(x, &half, true), v_shift_left(biased_half, REAL_MANTISSA_BITS));
#endif
}

FX_INLINE vec clamp_exp_argument(vec x) { return v_clamp(x, -EXP_CLAMP, EXP_OVERFLOW_CLAMP); }

FX_INLINE vec v_exp_normal(vec x) { return compute_accurate_exp(x, NULL, true); }

FX_INLINE vec v_exp(vec x) {
#if !V_HAS_SCALEF
    if (!FX_UNLIKELY(v_any(v_less(v_set(EXP_NORMAL_LIMIT), v_abs(x))))) return v_exp_normal(x);
#endif
    return extend_exp_range(compute_accurate_exp, clamp_exp_argument(x));
}

// v_exp for x <= 0, NaN or +inf. scalef turns the NaN that +inf leads to back into +inf.
FX_INLINE vec v_exp_shifted(vec x) {
#if V_HAS_SCALEF
    return extend_exp_range(compute_accurate_exp, v_max(v_set(-EXP_CLAMP), x));
#else
    return v_exp(x);
#endif
}

// The approximate float32 exponentials, and the choice of an exponential for each storage type.
// They are exactly 1 at 0. Rounding t = x log2(e) first costs up to 60 ULP, whatever the degree.
#pragma once

#include "exp.h"
#if V_HAS_INTEGER_OPS && FX_BITS == 32
#include "simd/integer.h"
#endif

#if FX_BITS == 32

// 2^(x * factor) for x <= 0 < factor, and 0 below the normal range: subnormal probabilities would
// slow the next GEMM. The relative error is 1.1e-4 if is_approximate, and otherwise 2e-7.
FX_INLINE vec v_exp2_nonpositive(vec x, real factor, bool is_approximate) {
#if V_HAS_FEXPA
    vec t = v_mul(x, v_set(factor));
    vec biased = v_add(t, v_set(FEXPA_ROUNDER));
    vec f = v_sub(t, v_sub(biased, v_set(FEXPA_ROUNDER))), slope = v_set(LN2_HIGH);
    if (!is_approximate) slope = v_fma(f, v_set(LN2_HIGH * LN2_HIGH / 2), slope);
    vec entry = v_fexpa(biased);
    return v_select(v_less(t, v_set(-126)), v_zero(), v_fma(entry, v_mul(f, slope), entry));
#elif V_HAS_SCALEF
    vec t = v_mul(x, v_set(factor)), f = v_fraction(t);
    return v_scalef_or_zero(
        is_approximate ? V_POLYNOMIAL(f, EXP2_CUBIC) : V_POLYNOMIAL(f, EXP2_QUINTIC), t, -126);
#else
    const vec rounder = v_set(REAL_ROUNDER + REAL_EXPONENT_BIAS);
    x = v_max(v_set(-REAL_EXPONENT_BIAS / factor), x);
    vec biased = v_fma(x, v_set(factor), rounder);
    vec f = v_fma(x, v_set(factor), v_sub(rounder, biased));
    vec mantissa = is_approximate ? V_POLYNOMIAL(f, EXP2_CENTERED_CUBIC)
                                  : V_POLYNOMIAL(f, EXP2_CENTERED_QUINTIC);
    return v_mul(mantissa, v_shift_left(biased, REAL_MANTISSA_BITS));
#endif
}

// An exp_function within 1.1e-4.
FX_INLINE vec compute_approximate_exp(vec x, const vec *offset, bool may_be_nan) {
#if V_HAS_FEXPA
    // root^2 (1 + r). FEXPA's root is always normal, and the last product overflows or underflows.
    vec biased = v_fma(x, v_set(LOG2_E / 2), v_set(FEXPA_ROUNDER));
    vec r = v_fma(v_sub(biased, v_set(FEXPA_ROUNDER)), v_set(-2 * LN2_HIGH), x);
    vec root = v_fexpa(biased);
    return v_mul(v_fma(root, r, root), offset ? v_fexpa(v_sub(biased, *offset)) : root);
#elif V_HAS_SCALEF
    vec t = v_mul(x, v_set(LOG2_E));
    return v_scalef(V_POLYNOMIAL(v_fraction(t), EXP2_CUBIC), subtract_offset(t, offset));
#elif V_HAS_INTEGER_OPS
    // t in fixed point has the layout of a float: floor(t) in the exponent, and the fraction f in
    // the mantissa. Adding the bits of a cubic turns 1 + f into 2^f.
    vec t = v_round_to_int32(v_mul(x, v_set(LOG2_E * 0x1p23f)));
    vec correction = V_POLYNOMIAL(v_convert_int32(v_and(t, v_set_bits(0x7fffff))), EXP2_BITS_CUBIC);
    vec result = v_add_bits(subtract_offset(t, offset), correction);
    return may_be_nan ? v_fma(x, v_zero(), result) : result;
#else
    return compute_polynomial_exp(x, offset, may_be_nan, true, EXP_CUBIC, FX_LENGTH(EXP_CUBIC));
#endif
}

// compute_approximate_exp for any x, with no branch.
FX_INLINE vec v_exp_approximate(vec x) {
#if V_HAS_SCALEF
    return compute_approximate_exp(x, NULL, true);
#elif V_HAS_FEXPA
    return compute_approximate_exp(clamp_exp_argument(x), NULL, true);
#else
    return extend_exp_range(compute_approximate_exp, clamp_exp_argument(x));
#endif
}

#endif

// Whether the approximate exp is within 1 ULP once rounded to `type`.
FX_INLINE bool can_use_approximate_exp(fx_type type) { return FX_BITS == 32 && type != REAL_TYPE; }

// The fastest exp_function that is accurate enough for `type`.
FX_INLINE vec compute_exp_for(fx_type type, vec x, const vec *offset, bool may_be_nan) {
#if FX_BITS == 32
    if (can_use_approximate_exp(type)) return compute_approximate_exp(x, offset, may_be_nan);
#endif
    return compute_accurate_exp(x, offset, may_be_nan);
}

// The same over the whole range of `type`, with no branch. in_fast_range requires |x| <=
// EXP_NORMAL_LIMIT.
FX_INLINE vec v_exp_for(fx_type type, bool in_fast_range, vec x) {
    if (in_fast_range) return compute_exp_for(type, x, NULL, false);
#if !V_HAS_SCALEF
    // float16 overflows and underflows well within float32's normal range.
    if (type == FX_FLOAT16)
        return compute_exp_for(type, v_clamp(x, -EXP_NORMAL_LIMIT, EXP_NORMAL_LIMIT), NULL, true);
#endif
#if FX_BITS == 32
    if (can_use_approximate_exp(type)) return v_exp_approximate(x);
#endif
    return extend_exp_range(compute_accurate_exp, clamp_exp_argument(x));
}

// Whether in_fast_range saves v_exp_for more than the check of the range costs.
FX_INLINE bool has_exp_fast_range(fx_type type) {
#if V_HAS_SCALEF
    return false;
#elif V_HAS_FEXPA
    return !can_use_approximate_exp(type);
#else
    return true;
#endif
}

// The bound on |x| for in_fast_range, or 0 if it saves nothing.
FX_INLINE real get_exp_fast_range(fx_type type) {
    return has_exp_fast_range(type) ? EXP_NORMAL_LIMIT : 0;
}

// The type whose accuracy the ufunc fexp_u20 has. float64 has no approximate exp.
#define FEXP_ACCURACY_TYPE (FX_BITS == 32 ? FX_BFLOAT16 : REAL_TYPE)

// The ufunc fexp_u20, which may flush subnormal results to 0.
FX_INLINE vec v_fexp_u20(bool in_fast_range, vec x) {
#if V_HAS_INTEGER_OPS && FX_BITS == 32
    if (!in_fast_range) {
        const real low = -87.335f, high = 128 * LN2_HIGH; // `high` gives the bits of infinity
        vec result = compute_approximate_exp(v_clamp(x, low, high), NULL, true);
        return v_select(v_less(x, v_set(low)), v_zero(), result);
    }
#endif
    return v_exp_for(FEXP_ACCURACY_TYPE, in_fast_range, x);
}

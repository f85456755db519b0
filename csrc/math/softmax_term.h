// A term of a softmax's sum: TERM_SCALE exp(x) for x <= 0, with no branch.
//
// The scale keeps the term normal wherever exp(x) is subnormal. Below that range x is clamped to
// where the exponent field is 0, so that a masked logit gives exactly 0 at no extra cost.
#pragma once

#include "exp.h"

// v_softmax_term(0) is exactly TERM_SCALE. NaN gives NaN, and +inf gives NaN or +inf.
#if V_HAS_SCALEF

#define TERM_SCALE ((real)1)
FX_INLINE vec v_softmax_term(vec x) { return v_exp_shifted(x); }

#else

#define TERM_SCALE ((real)(FX_BITS == 32 ? 0x1p32 : 0x1p64))
enum { TERM_EXPONENT_BIAS = REAL_EXPONENT_BIAS + FX_BITS };

// x = n ln(2) + r, where n is a multiple of 2^-TERM_FRACTION_BITS.
#if V_HAS_FEXPA
#define TERM_FRACTION_BITS 6
#elif defined(v_permute)
#define TERM_FRACTION_BITS 3
#else
#define TERM_FRACTION_BITS 0
#endif

// 2^n TERM_SCALE. The low bits of `biased` hold n + TERM_EXPONENT_BIAS in fixed point.
FX_INLINE vec compute_term_power(vec biased) {
#if V_HAS_FEXPA
    return v_fexpa(biased);
#else
    vec power = v_shift_left(biased, REAL_MANTISSA_BITS - TERM_FRACTION_BITS);
#ifdef v_permute
    power = v_xor(power, v_permute(v_load((const real *)TERM_TABLE_BITS), biased));
#endif
    return power;
#endif
}

// (exp(r) - 1) / r. A long polynomial runs as two chains in r^2, which halves its latency.
FX_INLINE vec compute_term_slope(vec r) {
#define COEFFICIENTS FX_JOIN(TERM_POLYNOMIAL_, TERM_FRACTION_BITS)
    const int count = FX_LENGTH(COEFFICIENTS);
    if (count < 7 || count % 2 == 0) return V_POLYNOMIAL(r, COEFFICIENTS);
    vec square = v_mul(r, r), even = v_set(COEFFICIENTS[count - 1]),
        odd = v_set(COEFFICIENTS[count - 2]);
    FX_UNROLL
    for (int i = count - 3; i > 0; i -= 2) {
        even = v_fma(even, square, v_set(COEFFICIENTS[i]));
        odd = v_fma(odd, square, v_set(COEFFICIENTS[i - 1]));
    }
    return v_fma(v_fma(even, r, odd), r, v_set(COEFFICIENTS[0]));
#undef COEFFICIENTS
}

FX_INLINE vec v_softmax_term(vec x) {
    const vec rounder = v_set(REAL_ROUNDER / (1 << TERM_FRACTION_BITS) + TERM_EXPONENT_BIAS);
    x = v_max(v_set(-TERM_EXPONENT_BIAS * LN2_HIGH), x);
    vec biased = v_fma(x, v_set(LOG2_E), rounder), n = v_sub(biased, rounder);
    vec r = v_fma(n, v_set(-LN2_HIGH), x);
    // In float32, LN2_LOW contributes 0.023 |x| epsilons. Rounding x - max contributes 0.5 |x|.
    if (FX_BITS == 64) r = v_fma(n, v_set(-LN2_LOW), r);
    return v_mul(v_fma(compute_term_slope(r), r, v_set(1)), compute_term_power(biased));
}

#endif

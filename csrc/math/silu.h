// silu(x) = x / (1 + exp(-x)), within 4 ULP.
#pragma once

#include "exp2.h"

// x / (1 + exp(w)), where w is large only for negative x. The result will be rounded to `type`.
// in_fast_range requires |w| <= EXP_NORMAL_LIMIT.
FX_INLINE vec v_logistic_gate(fx_type type, bool in_fast_range, vec x, vec w) {
    if (in_fast_range) return v_div(x, v_add(v_set(1), compute_exp_for(type, w, NULL, false)));
    // Beyond zero_limit the result is subnormal, and a division that underflows is slow.
    const real zero_limit = FX_BITS == 32 ? 92 : 715;
    x = v_select(v_less(v_set(zero_limit), w), v_set(-0.0f), x);
    // exp(w) overflows before that, so for large w both operands of the division are divided by
    // 2^offset. A NaN propagates through x.
    vmask is_large = v_less(v_set(EXP_NORMAL_LIMIT), w);
    vec offset = v_select(is_large, create_offset(16), v_zero());
    vec scale = v_select(is_large, v_set(0x1p-16f), v_set(1));
    vec exp_w = compute_exp_for(type, v_clamp(w, -EXP_NORMAL_LIMIT, zero_limit), &offset, false);
    return v_div(v_mul(x, scale), v_add(scale, exp_w));
}

FX_INLINE vec v_silu(fx_type type, bool in_fast_range, vec x) {
    return v_logistic_gate(type, in_fast_range, x, v_sub(v_zero(), x));
}

// sigmoid(x) = 1 / (1 + exp(-x)), within 4 ULP. A subnormal result may be 0.
#pragma once

#include "exp2.h"

// `type` is the storage type whose accuracy is required. in_fast_range requires |x| <=
// EXP_NORMAL_LIMIT.
FX_INLINE vec v_sigmoid(fx_type type, bool in_fast_range, vec x) {
    vec w = v_sub(v_zero(), x), one = v_set(1);
    if (in_fast_range || !has_exp_fast_range(type))
        return v_div(one, v_add(one, v_exp_for(type, in_fast_range, w)));
    // Beyond zero_limit the result is subnormal, and a division that underflows is slow.
    const real zero_limit = FX_BITS == 32 ? 87.34f : 708.4f;
    vec exp_w = compute_exp_for(type, v_clamp(w, -EXP_NORMAL_LIMIT, zero_limit), NULL, true);
    return v_div(v_select(v_less(v_set(zero_limit), w), v_zero(), one), v_add(one, exp_w));
}

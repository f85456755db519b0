// Integer operations on the bits of a `vec`, for the x86 back ends that have an int16 GEMM.
#pragma once

#include "vec.h"

// Adds the dot product of each lane's two int16 in `a` and `b` to its int32 in `accumulator`.
// As intrinsics, GCC copies the accumulator to another register around each one.
FX_INLINE vec v_dot_int16(vec accumulator, vec a, vec b) {
#if V_LANES == 16 && defined(FX_EMULATED)
    accumulator = (vec)_mm512_dpwssd_epi32((__m512i)accumulator, (__m512i)a, (__m512i)b);
#elif V_LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(accumulator) : "v"(a), "v"(b));
#else
    vec products = (vec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("vpaddd %1, %0, %0" : "+x"(accumulator) : "x"(products));
#endif
    return accumulator;
}

// Converts each lane's int32 to float32.
FX_INLINE vec v_convert_int32(vec x) {
#if V_LANES == 16
    return _mm512_cvtepi32_ps((__m512i)x);
#else
    return _mm256_cvtepi32_ps((__m256i)x);
#endif
}

// The low 16 bits of each lane of `low` and of `high`, as that lane's low and high halves.
FX_INLINE vec v_pack_low_halves(vec low, vec high) {
#if V_LANES == 16
    return v_or(v_and(low, v_set_bits(0xffff)), v_shift_left(high, 16));
#else
    return (vec)_mm256_blend_epi16((__m256i)low, (__m256i)v_shift_left(high, 16), 0xaa);
#endif
}

// v_max of non-negative floats. On AVX2 it compares their bits, which leaves the multipliers free.
FX_INLINE vec v_max_nonnegative(vec a, vec b) {
#if V_LANES == 16
    return v_max(a, b);
#else
    return (vec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#endif
}

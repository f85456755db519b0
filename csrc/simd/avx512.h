// AVX-512 F, DQ, BW and VL.
#pragma once

#include <immintrin.h>

#if FX_BITS == 32
typedef __m512 vec;
typedef __mmask16 vmask;
#define OP(name) _mm512_##name##_ps
#define COMPARE _mm512_cmp_ps_mask
#define TEST_BITS _mm512_test_epi32_mask
#define SHUFFLE_128 _mm512_shuffle_f32x4
#else
typedef __m512d vec;
typedef __mmask8 vmask;
#define OP(name) _mm512_##name##_pd
#define COMPARE _mm512_cmp_pd_mask
#define TEST_BITS _mm512_test_epi64_mask
#define SHUFFLE_128 _mm512_shuffle_f64x2
#endif

#define V_LANES (512 / FX_BITS)
#define V_REGISTERS 32
#define V_INTERLEAVE (FX_BITS == 32 ? 8 : 4)

#include "x86.h"

FX_INLINE vmask v_less(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
FX_INLINE vmask v_equal(vec a, vec b) { return COMPARE(a, b, _CMP_EQ_OQ); }
FX_INLINE vmask v_test_bits(vec a, vec b) { return TEST_BITS((__m512i)a, (__m512i)b); }
FX_INLINE vec v_select(vmask mask, vec if_true, vec if_false) {
    return OP(mask_blend)(mask, if_false, if_true);
}
FX_INLINE bool v_any(vmask mask) { return mask; }

#define v_permute v_permute
FX_INLINE vec v_permute(vec x, vec index) { return OP(permutexvar)((__m512i)index, x); }

FX_INLINE real fold_lanes(vec x, vec (*combine)(vec, vec)) {
    x = combine(x, SHUFFLE_128(x, x, 0x4e));
    x = combine(x, SHUFFLE_128(x, x, 0xb1));
    x = combine(x, (vec)_mm512_permute_ps((__m512)x, 0x4e));
    if (FX_BITS == 32) x = combine(x, (vec)_mm512_permute_ps((__m512)x, 0xb1));
    return x[0];
}

FX_INLINE vmask create_lane_mask(int count) { return (vmask)((1u << count) - 1); }
FX_INLINE bool is_constant_full_count(int count) {
    return __builtin_constant_p(count) && count == V_LANES;
}

FX_INLINE vec v_load_partial(const real *from, int count) {
    return is_constant_full_count(count) ? v_load(from)
                                         : OP(maskz_loadu)(create_lane_mask(count), from);
}

FX_INLINE void v_store_partial(real *to, vec x, int count) {
    if (is_constant_full_count(count)) v_store(to, x);
    else OP(mask_storeu)(to, create_lane_mask(count), x);
}

#define V_HAS_SCALEF 1

// x - floor(x), and 0 for an infinity.
FX_INLINE vec v_fraction(vec x) { return OP(reduce)(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }

// x * 2^floor(power), with overflow and gradual underflow.
FX_INLINE vec v_scalef(vec x, vec power) { return OP(scalef)(x, power); }

// The same, but 0 where power < min_power.
FX_INLINE vec v_scalef_or_zero(vec x, vec power, real min_power) {
    return OP(maskz_scalef)(COMPARE(power, v_set(min_power), _CMP_NLT_UQ), x, power);
}

// Lane i is table[index[i] & 15], where `index` holds integer bits.
FX_INLINE vec v_lookup(const real table[16], vec index) {
#if FX_BITS == 32
    return v_permute(v_load(table), index);
#else
    return _mm512_permutex2var_pd(v_load(table), (__m512i)index, v_load(table + 8));
#endif
}

#if FX_BITS == 32
#define v_swap_lanes(x, distance)                                                                  \
    v_permute(                                                                                     \
        x, (vec)((lane_bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} ^ (distance)))

FX_INLINE __m256i load_halves(const uint16_t *from, int count) {
    if (is_constant_full_count(count)) return _mm256_loadu_si256((const __m256i_u *)from);
    return _mm256_maskz_loadu_epi16(create_lane_mask(count), from);
}

FX_INLINE void store_halves(uint16_t *to, __m256i halves, int count) {
    if (is_constant_full_count(count)) _mm256_storeu_si256((__m256i_u *)to, halves);
    else _mm256_mask_storeu_epi16(to, create_lane_mask(count), halves);
}

FX_INLINE vec v_load_f16(const uint16_t *from, int count) {
    return _mm512_cvtph_ps(load_halves(from, count));
}

FX_INLINE void v_store_f16(uint16_t *to, vec x, int count) {
    store_halves(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), count);
}

// One permutation moves 16-bit values to or from the high halves of the lanes.
FX_INLINE vec v_load_bf16(const uint16_t *from, int count) {
    const lane_bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(lane << 16),
                                               _mm512_castsi256_si512(load_halves(from, count)));
}

FX_INLINE void v_store_bf16(uint16_t *to, vec x, int count) {
    const lane_bits lane = {0, 1, 2, 3, 4, 5, 6, 7};
    vec rounded = v_select(v_equal(x, x), round_to_bf16(x), v_set(NAN));
    __m512i odd_halves = (__m512i)(lane * 0x40004 + 0x30001);
    store_halves(to, _mm512_castsi512_si256(_mm512_permutexvar_epi16(odd_halves, (__m512i)rounded)),
                 count);
}

#define v_store_sums v_store_sums
FX_INLINE void v_store_sums(real *to, vec a, vec b, vec c, vec d) {
    vec quads = sum_quads(a, b, c, d);
    __m256 half = _mm256_add_ps(_mm512_castps512_ps256(quads), _mm512_extractf32x8_ps(quads, 1));
    _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1)));
}
#endif

FX_INLINE void v_transpose(vec rows[V_LANES]) {
    enum { STEP = V_LANES / 4 };
    transpose_within_128(rows);
    FX_UNROLL
    for (vec *r = rows; r < rows + STEP; r++) {
        vec even = SHUFFLE_128(r[0], r[STEP], 0x88), odd = SHUFFLE_128(r[0], r[STEP], 0xdd);
        vec next_even = SHUFFLE_128(r[2 * STEP], r[3 * STEP], 0x88);
        vec next_odd = SHUFFLE_128(r[2 * STEP], r[3 * STEP], 0xdd);
        r[0] = SHUFFLE_128(even, next_even, 0x88), r[STEP] = SHUFFLE_128(odd, next_odd, 0x88);
        r[2 * STEP] = SHUFFLE_128(even, next_even, 0xdd);
        r[3 * STEP] = SHUFFLE_128(odd, next_odd, 0xdd);
    }
}

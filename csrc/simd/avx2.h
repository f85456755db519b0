// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#if FX_BITS == 32
typedef __m256 vec;
#define OP(name) _mm256_##name##_ps
#else
typedef __m256d vec;
#define OP(name) _mm256_##name##_pd
#endif
typedef vec vmask;

#define V_LANES (256 / FX_BITS)
#define V_REGISTERS 16
#define V_INTERLEAVE 4

#include "x86.h"

#define v_load_once v_load_once
FX_INLINE vec v_load_once(const real *from) {
    vec x = v_load(from);
    __asm__("" : "+x"(x));
    return x;
}

FX_INLINE vmask v_less(vec a, vec b) { return OP(cmp)(a, b, _CMP_LT_OQ); }
FX_INLINE vmask v_equal(vec a, vec b) { return OP(cmp)(a, b, _CMP_EQ_OQ); }
FX_INLINE vmask v_test_bits(vec a, vec b) { return (vec)((lane_bits)v_and(a, b) != 0); }
FX_INLINE vec v_select(vmask mask, vec if_true, vec if_false) {
    return OP(blendv)(if_false, if_true, mask);
}
FX_INLINE bool v_any(vmask mask) { return OP(movemask)(mask); }
#define v_all_less(a, b) (!v_any(OP(cmp)(a, b, _CMP_NLT_UQ)))

// Integer operations run on more execution ports than multiplications and float maxima do.
#define V_HAS_INTEGER_OPS 1

// The sum and difference of the lanes as unsigned integers.
FX_INLINE vec v_add_bits(vec a, vec b) { return (vec)((lane_bits)a + (lane_bits)b); }
FX_INLINE vec v_sub_bits(vec a, vec b) { return (vec)((lane_bits)a - (lane_bits)b); }

// The maximum of each 16 bits, as unsigned integers.
FX_INLINE vec v_max_uint16(vec a, vec b) { return (vec)_mm256_max_epu16((__m256i)a, (__m256i)b); }

// The maximum of each 32 bits, as signed and as unsigned integers.
FX_INLINE vec v_max_int32(vec a, vec b) { return (vec)_mm256_max_epi32((__m256i)a, (__m256i)b); }
FX_INLINE vec v_max_uint32(vec a, vec b) { return (vec)_mm256_max_epu32((__m256i)a, (__m256i)b); }

#if FX_BITS == 32
// The bits of the nearest int32, ties to even. Requires |x| < 2^31.
FX_INLINE vec v_round_to_int32(vec x) { return (vec)_mm256_cvtps_epi32(x); }

// Lane i has the bits table[index[i] & 3], where `index` holds integer bits.
FX_INLINE vec v_lookup4(const real_bits table[4], vec index) {
    lane_bits entries = {table[0], table[1], table[2], table[3],
                         table[0], table[1], table[2], table[3]};
    return _mm256_permutevar_ps((vec)entries, (__m256i)index);
}
#endif

FX_INLINE __m256i create_lane_mask(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (FX_BITS / 32)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

FX_INLINE vec v_load_partial(const real *from, int count) {
    return count == V_LANES ? v_load(from) : OP(maskload)(from, create_lane_mask(count));
}

// Masked stores are microcoded on AMD.
FX_INLINE void v_store_partial(real *to, vec x, int count) {
    if (count == V_LANES) v_store(to, x);
    else fx_copy_short(to, &x, count * sizeof(real));
}

#if FX_BITS == 32
#define v_swap_lanes(x, distance)                                                                  \
    v_permute(x, (vec)((lane_bits){0, 1, 2, 3, 4, 5, 6, 7} ^ (distance)))
#define v_permute v_permute
FX_INLINE vec v_permute(vec x, vec index) { return _mm256_permutevar8x32_ps(x, (__m256i)index); }

FX_INLINE __m128i load_halves(const uint16_t *from, int count) {
    if (count == V_LANES) return _mm_loadu_si128((const __m128i_u *)from);
    __m128i halves = _mm_setzero_si128();
    fx_copy_short(&halves, from, count * 2);
    return halves;
}

FX_INLINE void store_halves(uint16_t *to, __m128i halves, int count) {
    if (count == V_LANES) _mm_storeu_si128((__m128i_u *)to, halves);
    else fx_copy_short(to, &halves, count * 2);
}

FX_INLINE vec v_load_f16(const uint16_t *from, int count) {
    return _mm256_cvtph_ps(load_halves(from, count));
}

FX_INLINE void v_store_f16(uint16_t *to, vec x, int count) {
    store_halves(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), count);
}

FX_INLINE vec v_load_bf16(const uint16_t *from, int count) {
    return v_shift_left((vec)_mm256_cvtepu16_epi32(load_halves(from, count)), 16);
}

FX_INLINE void v_store_bf16(uint16_t *to, vec x, int count) {
    vec rounded = v_or(round_to_bf16(x), _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    __m256i low = _mm256_srli_epi32((__m256i)rounded, 16);
    store_halves(
        to, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)), count);
}

#define v_store_sums v_store_sums
FX_INLINE void v_store_sums(real *to, vec a, vec b, vec c, vec d) {
    vec quads = sum_quads(a, b, c, d);
    _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(quads), _mm256_extractf128_ps(quads, 1)));
}
#endif

FX_INLINE real fold_lanes(vec x, vec (*combine)(vec, vec)) {
    x = combine(x, OP(permute2f128)(x, x, 1));
    x = combine(x, (vec)_mm256_permute_ps((__m256)x, 0x4e));
    if (FX_BITS == 32) x = combine(x, (vec)_mm256_permute_ps((__m256)x, 0xb1));
    return x[0];
}

FX_INLINE void v_transpose(vec rows[V_LANES]) {
    transpose_within_128(rows);
    FX_UNROLL
    for (int i = 0; i < V_LANES / 2; i++) {
        vec top = rows[i], bottom = rows[i + V_LANES / 2];
        rows[i] = OP(permute2f128)(top, bottom, 0x20);
        rows[i + V_LANES / 2] = OP(permute2f128)(top, bottom, 0x31);
    }
}

// The AVX-512 intrinsics that SIMDe lacks, or models differently from the hardware.
// To add one, declare it here, define it in avx512_model.c, and redefine its name below.
#pragma once

#include <stdint.h>

typedef union {
    __m512 ps;
    __m512d pd;
    __m512i si;
    __m256 ps_half[2];
    __m256d pd_half[2];
    __m256i si_half[2];
    __m128 ps_quarter[4];
    float f32[16];
    double f64[8];
    uint32_t u32[16];
    uint16_t u16[32];
} model_vector;

__m512 model_fmadd_ps(__m512 a, __m512 b, __m512 c);
__m512d model_fmadd_pd(__m512d a, __m512d b, __m512d c);
__m512i model_dpwssd_epi32(__m512i sum, __m512i a, __m512i b);
__m512 model_cvtepi32_ps(__m512i x);
__m512 model_cvtph_ps(__m256i x);
__m512 model_permute_ps(__m512 x, int control);
__m512 model_shuffle_ps(__m512 a, __m512 b, int control);
__m512 model_shuffle_f32x4(__m512 a, __m512 b, int control);
model_vector model_load_masked(__mmask16 mask, const void *from, int lane_size);
void model_store_masked(void *to, __mmask16 mask, model_vector x, int lane_size);
void model_stream_ps(void *to, __m512 x);
__m512 model_maskz_scalef_ps(__mmask16 mask, __m512 x, __m512 power);
__m512d model_maskz_scalef_pd(__mmask8 mask, __m512d x, __m512d power);
__m512 model_reduce_ps(__m512 x, int control);
__m512d model_reduce_pd(__m512d x, int control);
__m512 model_dpbf16_ps(__m512 sum, __m512i a, __m512i b);
__m512i model_cvtne2ps_pbh(__m512 high, __m512 low);

// A macro, since `predicate` must be an immediate.
#define MODEL_COMPARE(type, half_lanes, a, b, predicate)                                           \
    ({                                                                                             \
        model_vector a_ = {.type = (a)}, b_ = {.type = (b)};                                       \
        int low_ = _mm256_movemask_##type(                                                         \
            _mm256_cmp_##type(a_.type##_half[0], b_.type##_half[0], predicate));                   \
        int high_ = _mm256_movemask_##type(                                                        \
            _mm256_cmp_##type(a_.type##_half[1], b_.type##_half[1], predicate));                   \
        (__mmask16)(low_ | high_ << half_lanes);                                                   \
    })

// Two AVX2 instructions each. SIMDe does not guarantee a fused FMA or a quiet comparison.
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps model_fmadd_ps
#undef _mm512_fmadd_pd
#define _mm512_fmadd_pd model_fmadd_pd
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 model_dpwssd_epi32
#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps model_cvtepi32_ps
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps model_cvtph_ps
#undef _mm512_cmp_ps_mask
#define _mm512_cmp_ps_mask(a, b, predicate) MODEL_COMPARE(ps, 8, a, b, predicate)
#undef _mm512_cmp_pd_mask
#define _mm512_cmp_pd_mask(a, b, predicate) MODEL_COMPARE(pd, 4, a, b, predicate)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode)                                                                   \
    ({                                                                                             \
        model_vector x_ = {.ps = (x)};                                                             \
        _mm256_set_m128i(_mm256_cvtps_ph(x_.ps_half[1], mode),                                     \
                         _mm256_cvtps_ph(x_.ps_half[0], mode));                                    \
    })

// Lane movement.
#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(x, index) ((model_vector){.ps = (x)}.ps_half[(index) & 1])
#undef _mm512_permute_ps
#define _mm512_permute_ps model_permute_ps
#undef _mm512_shuffle_ps
#define _mm512_shuffle_ps model_shuffle_ps
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 model_shuffle_f32x4
#undef _mm512_shuffle_f64x2
#define _mm512_shuffle_f64x2(a, b, control)                                                        \
    ((__m512d)model_shuffle_f32x4((__m512)(a), (__m512)(b), control))

// Memory. A masked-off lane is not accessed, and a misaligned streaming store traps.
#undef _mm512_maskz_loadu_ps
#define _mm512_maskz_loadu_ps(mask, from) model_load_masked(mask, from, 4).ps
#undef _mm512_maskz_loadu_pd
#define _mm512_maskz_loadu_pd(mask, from) model_load_masked((__mmask8)(mask), from, 8).pd
#undef _mm256_maskz_loadu_epi16
#define _mm256_maskz_loadu_epi16(mask, from) model_load_masked(mask, from, 2).si_half[0]
#undef _mm512_mask_storeu_ps
#define _mm512_mask_storeu_ps(to, mask, x)                                                         \
    model_store_masked(to, mask, (model_vector){.ps = (x)}, 4)
#undef _mm512_mask_storeu_pd
#define _mm512_mask_storeu_pd(to, mask, x)                                                         \
    model_store_masked(to, (__mmask8)(mask), (model_vector){.pd = (x)}, 8)
#undef _mm256_mask_storeu_epi16
#define _mm256_mask_storeu_epi16(to, mask, x)                                                      \
    model_store_masked(to, mask, (model_vector){.si_half = {(x)}}, 2)
#undef _mm512_stream_ps
#define _mm512_stream_ps model_stream_ps
#undef _mm512_stream_pd
#define _mm512_stream_pd(to, x) model_stream_ps(to, (__m512)(x))

// Intel's pseudocode, with its special cases and its effect on MXCSR.
#undef _mm512_maskz_scalef_ps
#define _mm512_maskz_scalef_ps model_maskz_scalef_ps
#undef _mm512_maskz_scalef_pd
#define _mm512_maskz_scalef_pd model_maskz_scalef_pd
#undef _mm512_scalef_ps
#define _mm512_scalef_ps(x, power) model_maskz_scalef_ps(0xffff, x, power)
#undef _mm512_scalef_pd
#define _mm512_scalef_pd(x, power) model_maskz_scalef_pd(0xff, x, power)
#undef _mm512_reduce_ps
#define _mm512_reduce_ps model_reduce_ps
#undef _mm512_reduce_pd
#define _mm512_reduce_pd model_reduce_pd
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps(sum, a, b) model_dpbf16_ps(sum, (__m512i)(a), (__m512i)(b))
#undef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh(high, low) ((__m512bh)model_cvtne2ps_pbh(high, low))

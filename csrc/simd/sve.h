// SVE, at any vector length.
#pragma once

#include <arm_sve.h>

#if FX_BITS == 32
typedef svfloat32_t vec;
typedef svuint32_t lane_bits;
#define REALS(name) name##_f32
#define BITS(name) name##_u32
#define MASK(name) name##_b32
#define COUNT_LANES "cntw"
#else
typedef svfloat64_t vec;
typedef svuint64_t lane_bits;
#define REALS(name) name##_f64
#define BITS(name) name##_u64
#define MASK(name) name##_b64
#define COUNT_LANES "cntd"
#endif
typedef svbool_t vmask;

#define V_MAX_LANES (2048 / FX_BITS)
#define V_REGISTERS 32

#define ALL_LANES MASK(svptrue)()

FX_INLINE lane_bits bits_of(vec x) { return BITS(svreinterpret)(x); }
FX_INLINE vec from_bits(lane_bits bits) { return REALS(svreinterpret)(bits); }
FX_INLINE vmask create_lane_mask(int count) { return MASK(svwhilelt)(0, count); }

// Not svcntw(): GCC 12 crashes when it reasons about ranges of that symbolic value.
FX_INLINE int v_lanes(void) {
    int64_t lanes;
    __asm__(COUNT_LANES " %0" : "=r"(lanes));
    if (lanes < 128 / FX_BITS || lanes > V_MAX_LANES) __builtin_unreachable();
    return (int)lanes;
}

FX_INLINE vec v_set(real x) { return REALS(svdup)(x); }
FX_INLINE vec v_set_bits(real_bits bits) { return from_bits(BITS(svdup)(bits)); }

FX_INLINE vec v_load(const real *from) { return svld1(ALL_LANES, from); }
FX_INLINE void v_store(real *to, vec x) { svst1(ALL_LANES, to, x); }
FX_INLINE vec v_load_partial(const real *from, int count) {
    return svld1(create_lane_mask(count), from);
}
FX_INLINE void v_store_partial(real *to, vec x, int count) {
    svst1(create_lane_mask(count), to, x);
}

// LD1R broadcasts for free, but takes no index register. Given one, GCC loads and then duplicates.
#define v_load_scalar v_load_scalar
FX_INLINE real v_load_scalar(const void *from) {
    __asm__("" : "+r"(from));
    return *(const real *)from;
}

// Lane i goes to to[i * stride].
FX_INLINE void v_store_strided(real *to, int stride, vec x) {
    svst1_scatter_index(ALL_LANES, to, BITS(svindex)(0, stride), x);
}

FX_INLINE vec v_add(vec a, vec b) { return svadd_x(ALL_LANES, a, b); }
FX_INLINE vec v_sub(vec a, vec b) { return svsub_x(ALL_LANES, a, b); }
FX_INLINE vec v_mul(vec a, vec b) { return svmul_x(ALL_LANES, a, b); }
FX_INLINE vec v_div(vec a, vec b) { return svdiv_x(ALL_LANES, a, b); }
FX_INLINE vec v_min(vec a, vec b) { return svmin_x(ALL_LANES, b, a); }
FX_INLINE vec v_max(vec a, vec b) { return svmax_x(ALL_LANES, b, a); }
FX_INLINE vec v_fma(vec a, vec b, vec c) { return svmla_x(ALL_LANES, c, a, b); }
FX_INLINE vec v_floor(vec x) { return svrintm_x(ALL_LANES, x); }

#define v_abs v_abs
FX_INLINE vec v_abs(vec x) { return svabs_x(ALL_LANES, x); }

FX_INLINE vec v_and(vec a, vec b) { return from_bits(svand_x(ALL_LANES, bits_of(a), bits_of(b))); }
FX_INLINE vec v_or(vec a, vec b) { return from_bits(svorr_x(ALL_LANES, bits_of(a), bits_of(b))); }
FX_INLINE vec v_xor(vec a, vec b) { return from_bits(sveor_x(ALL_LANES, bits_of(a), bits_of(b))); }
FX_INLINE vec v_shift_left(vec x, int bit_count) {
    return from_bits(svlsl_x(ALL_LANES, bits_of(x), (real_bits)bit_count));
}
FX_INLINE vec v_shift_right(vec x, int bit_count) {
    return from_bits(svlsr_x(ALL_LANES, bits_of(x), (real_bits)bit_count));
}

FX_INLINE vmask v_less(vec a, vec b) { return svcmplt(ALL_LANES, a, b); }
FX_INLINE vmask v_equal(vec a, vec b) { return svcmpeq(ALL_LANES, a, b); }
FX_INLINE vmask v_test_bits(vec a, vec b) { return svcmpne(ALL_LANES, bits_of(v_and(a, b)), 0); }
FX_INLINE vec v_select(vmask mask, vec if_true, vec if_false) {
    return svsel(mask, if_true, if_false);
}
FX_INLINE bool v_any(vmask mask) { return svptest_any(ALL_LANES, mask); }
#define v_all_less(a, b) (!v_any(svnot_z(ALL_LANES, v_less(a, b))))

FX_INLINE real v_reduce_sum(vec x) { return svaddv(ALL_LANES, x); }
FX_INLINE real v_reduce_max(vec x) { return svmaxv(ALL_LANES, x); }

#define V_HAS_FEXPA 1

// Adding this rounds to a multiple of 1/64, and leaves it in the low bits as v_fexpa requires.
#define FEXPA_ROUNDER (REAL_ROUNDER / 64 + REAL_EXPONENT_BIAS)

// 2^n, correctly rounded, from n + FEXPA_ROUNDER. It must be a normal number.
FX_INLINE vec v_fexpa(vec biased) { return svexpa(bits_of(biased)); }

#if FX_BITS == 32
FX_INLINE vec v_load_f16(const uint16_t *from, int count) {
    return svcvt_f32_x(ALL_LANES, svreinterpret_f16(svld1uh_u32(create_lane_mask(count), from)));
}

FX_INLINE void v_store_f16(uint16_t *to, vec x, int count) {
    svst1h(create_lane_mask(count), to, svreinterpret_u32(svcvt_f16_x(ALL_LANES, x)));
}

FX_INLINE vec v_load_bf16(const uint16_t *from, int count) {
    return v_shift_left(from_bits(svld1uh_u32(create_lane_mask(count), from)), 16);
}

FX_INLINE void v_store_bf16(uint16_t *to, vec x, int count) {
    lane_bits bits = bits_of(v_select(svcmpuo(ALL_LANES, x, x), v_set(NAN), x));
    lane_bits odd = svand_x(ALL_LANES, svlsr_x(ALL_LANES, bits, 16), 1);
    lane_bits rounded = svadd_x(ALL_LANES, svadd_x(ALL_LANES, bits, 0x7fff), odd);
    svst1h(create_lane_mask(count), to, svlsr_x(ALL_LANES, rounded, 16));
}
#endif

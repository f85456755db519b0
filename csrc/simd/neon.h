// NEON, as every AArch64 CPU has it.
#pragma once

#include <arm_neon.h>

#if FX_BITS == 32
typedef float32x4_t vec;
typedef uint32x4_t vmask;
#define OP(name) name##q_f32
#define SPLAT vdupq_n_f32
#else
typedef float64x2_t vec;
typedef uint64x2_t vmask;
#define OP(name) name##q_f64
#define SPLAT vdupq_n_f64
#endif

#define V_LANES (128 / FX_BITS)
#define V_MAX_LANES V_LANES
#define V_REGISTERS 32

FX_INLINE int v_lanes(void) { return V_LANES; }
FX_INLINE vec v_set(real x) { return SPLAT(x); }
FX_INLINE vec v_set_bits(real_bits bits) { return (vec)((vmask){0} + bits); }
FX_INLINE vec v_load(const real *from) { return OP(vld1)(from); }
FX_INLINE void v_store(real *to, vec x) { OP(vst1)(to, x); }

// FMLA takes a scalar register as it is. Without the barrier, Clang spends a vector slot on LD1R.
#define v_load_scalar v_load_scalar
FX_INLINE real v_load_scalar(const void *from) {
    real x = *(const real *)from;
    __asm__("" : "+w"(x));
    return x;
}

FX_INLINE vec v_add(vec a, vec b) { return a + b; }
FX_INLINE vec v_sub(vec a, vec b) { return a - b; }
FX_INLINE vec v_mul(vec a, vec b) { return a * b; }
FX_INLINE vec v_div(vec a, vec b) { return a / b; }
FX_INLINE vec v_min(vec a, vec b) { return OP(vmin)(a, b); }
FX_INLINE vec v_max(vec a, vec b) { return OP(vmax)(a, b); }
FX_INLINE vec v_fma(vec a, vec b, vec c) { return OP(vfma)(c, a, b); }
FX_INLINE vec v_floor(vec x) { return OP(vrndm)(x); }

#define v_abs v_abs
FX_INLINE vec v_abs(vec x) { return OP(vabs)(x); }

FX_INLINE vec v_and(vec a, vec b) { return (vec)((vmask)a & (vmask)b); }
FX_INLINE vec v_or(vec a, vec b) { return (vec)((vmask)a | (vmask)b); }
FX_INLINE vec v_xor(vec a, vec b) { return (vec)((vmask)a ^ (vmask)b); }
FX_INLINE vec v_shift_left(vec x, int bit_count) { return (vec)((vmask)x << bit_count); }
FX_INLINE vec v_shift_right(vec x, int bit_count) { return (vec)((vmask)x >> bit_count); }

FX_INLINE vmask v_less(vec a, vec b) { return OP(vclt)(a, b); }
FX_INLINE vmask v_equal(vec a, vec b) { return OP(vceq)(a, b); }
FX_INLINE vmask v_test_bits(vec a, vec b) { return (vmask)(((vmask)a & (vmask)b) != 0); }
FX_INLINE vec v_select(vmask mask, vec if_true, vec if_false) {
    return OP(vbsl)(mask, if_true, if_false);
}

// One pairwise step is cheaper than a reduction over all lanes.
FX_INLINE bool v_any(vmask mask) {
    return ((uint64x2_t)vpmaxq_u32((uint32x4_t)mask, (uint32x4_t)mask))[0];
}
#define v_all_less(a, b) (!v_any(~v_less(a, b)))

FX_INLINE real v_reduce_sum(vec x) { return OP(vaddv)(x); }
FX_INLINE real v_reduce_max(vec x) { return OP(vmaxv)(x); }

// There are no masked loads or stores, so a partial vector moves a lane at a time.
#define COPY_FIRST_LANES(to, from, count)                                                          \
    FX_UNROLL                                                                                      \
    for (int lane = 0; lane < V_LANES - 1; lane++)                                                 \
        if (lane == 0 || lane < (count)) (to)[lane] = (from)[lane]

FX_INLINE vec v_load_partial(const real *from, int count) {
    if (count == V_LANES) return v_load(from);
    vec x = v_set(0);
    COPY_FIRST_LANES(x, from, count);
    return x;
}

FX_INLINE void v_store_partial(real *to, vec x, int count) {
    if (count == V_LANES) {
        v_store(to, x);
    } else {
        COPY_FIRST_LANES(to, x, count);
    }
}

#if FX_BITS == 32
FX_INLINE uint16x4_t load_halves(const uint16_t *from, int count) {
    if (count == V_LANES) return vld1_u16(from);
    uint16x4_t halves = vdup_n_u16(0);
    COPY_FIRST_LANES(halves, from, count);
    return halves;
}

FX_INLINE void store_halves(uint16_t *to, uint16x4_t halves, int count) {
    if (count == V_LANES) {
        vst1_u16(to, halves);
    } else {
        COPY_FIRST_LANES(to, halves, count);
    }
}

FX_INLINE vec v_load_f16(const uint16_t *from, int count) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from, count)));
}

FX_INLINE void v_store_f16(uint16_t *to, vec x, int count) {
    store_halves(to, vreinterpret_u16_f16(vcvt_f16_f32(x)), count);
}

FX_INLINE vec v_load_bf16(const uint16_t *from, int count) {
    return (vec)vshll_n_u16(load_halves(from, count), 16);
}

FX_INLINE void v_store_bf16(uint16_t *to, vec x, int count) {
    vmask bits = (vmask)v_select(v_equal(x, x), x, v_set(NAN));
    vmask minus_odd = vtstq_u32(bits, vdupq_n_u32(0x10000));
    store_halves(to, vaddhn_u32(bits - minus_odd, vdupq_n_u32(0x7fff)), count);
}

#define v_store_sums v_store_sums
FX_INLINE void v_store_sums(real *to, vec a, vec b, vec c, vec d) {
    v_store(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}
#endif

#define v_nonzero_bytes v_nonzero_bytes
FX_INLINE uint32_t v_nonzero_bytes(const uint8_t *bytes) {
    const uint8x16_t bit_values = (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    uint8x16_t low = vld1q_u8(bytes), high = vld1q_u8(bytes + 16);
    uint8x16_t bits = vpaddq_u8(vtstq_u8(low, low) & bit_values, vtstq_u8(high, high) & bit_values);
    bits = vpaddq_u8(bits, bits);
    return ((uint32x4_t)vpaddq_u8(bits, bits))[0];
}

// Interleaving the top half of the rows with the bottom half, log2(lanes) times, transposes them.
FX_INLINE void v_transpose(vec rows[V_LANES]) {
    FX_UNROLL
    for (int width = 1; width < V_LANES; width *= 2) {
        vec interleaved[V_LANES];
        FX_UNROLL
        for (int i = 0; i < V_LANES / 2; i++) {
            interleaved[2 * i] = OP(vzip1)(rows[i], rows[i + V_LANES / 2]);
            interleaved[2 * i + 1] = OP(vzip2)(rows[i], rows[i + V_LANES / 2]);
        }
        FX_UNROLL
        for (int i = 0; i < V_LANES; i++) rows[i] = interleaved[i];
    }
}

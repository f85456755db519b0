// One lane of plain C, for any CPU.
#pragma once

typedef real vec;
typedef bool vmask;

#define V_LANES 1
#define V_MAX_LANES 1
#define V_REGISTERS 16

typedef union {
    real value;
    real_bits bits;
} lane;

// x87 leaves a long double's padding undefined, so only its low 64 bits count.
FX_INLINE real_bits bits_of(vec x) { return (uint64_t)(lane){.value = x}.bits; }

FX_INLINE int v_lanes(void) { return 1; }
FX_INLINE vec v_set(real x) { return x; }
FX_INLINE vec v_set_bits(real_bits bits) { return (lane){.bits = bits}.value; }

FX_INLINE vec v_load(const real *from) { return *from; }
FX_INLINE void v_store(real *to, vec x) { *to = x; }
FX_INLINE vec v_load_partial(const real *from, int count) { return *from; }
FX_INLINE void v_store_partial(real *to, vec x, int count) { *to = x; }

FX_INLINE vec v_add(vec a, vec b) { return a + b; }
FX_INLINE vec v_sub(vec a, vec b) { return a - b; }
FX_INLINE vec v_mul(vec a, vec b) { return a * b; }
FX_INLINE vec v_div(vec a, vec b) { return a / b; }
FX_INLINE vec v_min(vec a, vec b) { return a < b ? a : b; }
FX_INLINE vec v_max(vec a, vec b) { return a > b ? a : b; }

#define v_mul_add v_mul_add
FX_INLINE vec v_mul_add(vec a, vec b, vec c) { return a * b + c; }

#if FX_BITS == 32
// The product is exact in float64, and fmaf is very slow on a CPU without FMA.
FX_INLINE vec v_fma(vec a, vec b, vec c) { return (float)((double)a * b + c); }
FX_INLINE vec v_floor(vec x) { return floorf(x); }

FX_INLINE vec v_load_f16(const uint16_t *from, int count) { return fx_from_f16(*from); }
FX_INLINE vec v_load_bf16(const uint16_t *from, int count) { return fx_from_bf16(*from); }
FX_INLINE void v_store_f16(uint16_t *to, vec x, int count) { *to = fx_to_f16(x); }
FX_INLINE void v_store_bf16(uint16_t *to, vec x, int count) { *to = fx_to_bf16(x); }
#elif FX_BITS == 128
#define v_abs fabsl
#define v_fma v_mul_add
#define v_floor floorl
#else
FX_INLINE vec v_fma(vec a, vec b, vec c) { return fma(a, b, c); }
FX_INLINE vec v_floor(vec x) { return floor(x); }
#endif

FX_INLINE vec v_and(vec a, vec b) { return v_set_bits(bits_of(a) & bits_of(b)); }
FX_INLINE vec v_or(vec a, vec b) { return v_set_bits(bits_of(a) | bits_of(b)); }
FX_INLINE vec v_xor(vec a, vec b) { return v_set_bits(bits_of(a) ^ bits_of(b)); }
FX_INLINE vec v_shift_left(vec x, int bit_count) { return v_set_bits(bits_of(x) << bit_count); }
FX_INLINE vec v_shift_right(vec x, int bit_count) { return v_set_bits(bits_of(x) >> bit_count); }

FX_INLINE vmask v_less(vec a, vec b) { return a < b; }
FX_INLINE vmask v_equal(vec a, vec b) { return a == b; }
FX_INLINE vmask v_test_bits(vec a, vec b) { return bits_of(a) & bits_of(b); }
FX_INLINE vec v_select(vmask mask, vec if_true, vec if_false) { return mask ? if_true : if_false; }
FX_INLINE bool v_any(vmask mask) { return mask; }

FX_INLINE real v_reduce_sum(vec x) { return x; }
FX_INLINE real v_reduce_max(vec x) { return x; }
FX_INLINE void v_transpose(vec rows[1]) {}

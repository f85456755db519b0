// The vector layer: kernels are written once over these names, and compiled once for each
// instruction set (FX_SIMD_HEADER) and precision (FX_BITS).
//
// Kernels obey SVE's constraints. The lane count is a run-time value, so portable code has no
// arrays, structs or sizeof of vectors. A partial load or store accesses only its first `count`
// elements.
//
// Each instruction set defines:
//   vec, vmask             a vector of `real`, and the result of a comparison
//   V_MAX_LANES, v_lanes   an upper bound for buffers, and the true count
//   V_LANES                the count again, only where it is a constant
//   V_REGISTERS            how many vector registers there are
//   v_set, v_set_bits      one value in every lane
//   v_load, v_store        whole vectors, at any alignment
//   v_load_partial, v_store_partial          0 < count <= lanes; the other lanes load as 0
//   v_load_f16, v_store_f16, v_load_bf16, v_store_bf16    the same, for float32 lanes only
//   v_add, v_sub, v_mul, v_div, v_floor
//   v_fma(a, b, c)         a * b + c, rounded once
//   v_min(a, b), v_max(a, b)           NaN if b is NaN; either operand if only a is
//   v_and, v_or, v_xor, v_shift_left, v_shift_right   on the bits of each lane
//   v_less, v_equal        false for NaN
//   v_test_bits(a, b)     true where a & b is not 0
//   v_select(mask, if_true, if_false), v_any
//   v_reduce_sum, v_reduce_max       over the lanes
//   v_transpose(vec[V_LANES]), or v_store_strided(to, stride, x) where V_LANES is undefined
// It may define v_permute(x, index), whose lane i is x[index[i] % lanes] for integer `index`.
// With V_HAS_INTEGER_OPS it defines the integer operations in avx2.h, and vmask is vec.
// It may also replace the defaults below, by defining their names as macros.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/half.h"
#include "base/strided_copy.h"

#if FX_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#define REAL_TYPE FX_FLOAT32
#define REAL_MAX 0x1.fffffep127f
#define REAL_MANTISSA_BITS 23
#define REAL_EXPONENT_BIAS 127
#elif FX_BITS == 128 // scalar only, for attention rows that overflow float64
typedef long double real;
typedef unsigned __int128 real_bits;
#define REAL_TYPE FX_LONG_DOUBLE
#define REAL_MAX __LDBL_MAX__
#define REAL_MANTISSA_BITS (__LDBL_MANT_DIG__ - 1)
#define REAL_EXPONENT_BIAS 16383
#else
typedef double real;
typedef uint64_t real_bits;
#define REAL_TYPE FX_FLOAT64
#define REAL_MAX 0x1.fffffffffffffp1023
#define REAL_MANTISSA_BITS 52
#define REAL_EXPONENT_BIAS 1023
#endif

#define REAL_SIGN_BIT ((real_bits)1 << (FX_BITS - 1))

// Adding this rounds to an integer, and leaves it in the low bits.
#define REAL_ROUNDER ((real)((real_bits)3 << (REAL_MANTISSA_BITS - 1)))

// The name of an exported object in this compilation: fx_kernels_avx2_32, for example.
#define FX_SYMBOL(name) FX_JOIN(fx_##name##_, FX_UNIT)

#include FX_SIMD_HEADER

FX_INLINE vec v_zero(void) { return v_set(0); }
FX_INLINE int round_up_to_lanes(int count) { return (int)fx_round_up(count, v_lanes()); }

// v_load for a vector with several uses, which the compiler must not load again for each.
#ifndef v_load_once
#define v_load_once v_load
#endif

// Lane i gets lane i ^ distance, for a power of two under the lane count.
#ifndef v_swap_lanes
FX_INLINE vec v_swap_lanes(vec x, int distance) {
    real lanes[V_MAX_LANES], swapped[V_MAX_LANES];
    v_store(lanes, x);
    for (int i = 0; i < v_lanes(); i++) swapped[i] = lanes[i ^ distance];
    return v_load(swapped);
}
#endif

#ifndef v_abs
FX_INLINE vec v_abs(vec x) { return v_and(x, v_set_bits(~REAL_SIGN_BIT)); }
#endif

// a * b + c, fused only where that is fast.
#ifndef v_mul_add
FX_INLINE vec v_mul_add(vec a, vec b, vec c) { return v_fma(a, b, c); }
#endif

// Loads a value that v_set will broadcast for a multiply-add.
#ifndef v_load_scalar
FX_INLINE real v_load_scalar(const void *from) {
    real x;
    memcpy(&x, from, sizeof x);
    return x;
}
#endif

// Stores the four sums over lanes.
#ifndef v_store_sums
FX_INLINE void v_store_sums(real *to, vec a, vec b, vec c, vec d) {
    to[0] = v_reduce_sum(a), to[1] = v_reduce_sum(b), to[2] = v_reduce_sum(c),
    to[3] = v_reduce_sum(d);
}
#endif

// Sums a lanes x width matrix into its first row, adding the upper half to the lower at each step.
FX_INLINE void v_fold_rows(real *sums, int width) {
    FX_UNROLL
    for (int row_count = v_lanes(); row_count > 1; row_count = (row_count + 1) / 2) {
        const real *upper = sums + (row_count + 1) / 2 * width;
        for (int i = 0; i < row_count / 2 * width; i++) sums[i] += upper[i];
    }
}

// The sum over lanes, in that same order.
#ifndef v_fold
FX_INLINE real v_fold(vec x) {
    real sums[V_MAX_LANES];
    v_store(sums, x);
    v_fold_rows(sums, 1);
    return sums[0];
}
#endif

// Bit i says whether bytes[i] is not 0, for 32 bytes.
#ifndef v_nonzero_bytes
FX_INLINE uint32_t v_nonzero_bytes(const uint8_t *bytes) {
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
    uint32_t bits = 0;
    for (int i = 0; i < 32; i += 8) {
        uint64_t word;
        memcpy(&word, bytes + i, 8);
        uint64_t high_bits = (((word & low_bits) + low_bits) | word) & ~low_bits;
        bits |= (uint32_t)(high_bits * 0x0002040810204081 >> 56) << i;
    }
    return bits;
}
#endif

// A store to an aligned address that bypasses the caches, and the fence that must follow the last
// one.
#ifndef v_stream
FX_INLINE void v_stream(real *to, vec x) { v_store(to, x); }
FX_INLINE void v_stream_fence(void) {}
#endif

// How many independent vectors a long computation should work on at once.
#ifndef V_INTERLEAVE
#define V_INTERLEAVE 2
#endif

// False if any lane is NaN.
#ifndef v_all_less
FX_INLINE bool v_all_less(vec a, vec b) {
    return !v_any(v_equal(v_select(v_less(a, b), v_zero(), v_set(1)), v_set(1)));
}
#endif

// Propagates NaN.
FX_INLINE vec v_clamp(vec x, real low, real high) {
    return v_min(v_set(high), v_max(v_set(low), x));
}

// The coefficients run from the constant term up.
FX_INLINE vec v_polynomial(vec x, const real *coefficients, int count) {
    vec sum = v_set(coefficients[count - 1]);
    FX_UNROLL
    for (int i = count - 2; i >= 0; i--) sum = v_fma(sum, x, v_set(coefficients[i]));
    return sum;
}
#define V_POLYNOMIAL(x, coefficients) v_polynomial(x, coefficients, FX_LENGTH(coefficients))

// What AVX2 and AVX-512 share. OP(add) names the intrinsic for the width and precision being
// compiled.
#pragma once

#define V_MAX_LANES V_LANES

FX_INLINE int v_lanes(void) { return V_LANES; }
FX_INLINE vec v_set(real x) { return OP(set1)(x); }
FX_INLINE vec v_load(const real *from) { return OP(loadu)(from); }
FX_INLINE void v_store(real *to, vec x) { OP(storeu)(to, x); }

FX_INLINE vec v_add(vec a, vec b) { return OP(add)(a, b); }
FX_INLINE vec v_sub(vec a, vec b) { return OP(sub)(a, b); }
FX_INLINE vec v_mul(vec a, vec b) { return OP(mul)(a, b); }
FX_INLINE vec v_div(vec a, vec b) { return OP(div)(a, b); }
FX_INLINE vec v_min(vec a, vec b) { return OP(min)(a, b); }
FX_INLINE vec v_max(vec a, vec b) { return OP(max)(a, b); }
FX_INLINE vec v_fma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
FX_INLINE vec v_floor(vec x) { return OP(floor)(x); }
FX_INLINE vec v_and(vec a, vec b) { return OP (and)(a, b); }
FX_INLINE vec v_or(vec a, vec b) { return OP(or)(a, b); }
FX_INLINE vec v_xor(vec a, vec b) { return OP(xor)(a, b); }

typedef real_bits lane_bits __attribute__((vector_size(sizeof(vec))));

FX_INLINE vec v_set_bits(real_bits bits) { return (vec)((lane_bits){0} + bits); }
FX_INLINE vec v_shift_left(vec x, int bit_count) { return (vec)((lane_bits)x << bit_count); }
FX_INLINE vec v_shift_right(vec x, int bit_count) { return (vec)((lane_bits)x >> bit_count); }

// Defined for each width. It combines the upper half with the lower at each step.
FX_INLINE real fold_lanes(vec x, vec (*combine)(vec, vec));
FX_INLINE real v_reduce_sum(vec x) { return fold_lanes(x, v_add); }
FX_INLINE real v_reduce_max(vec x) { return fold_lanes(x, v_max); }
#define v_fold v_reduce_sum

#define v_stream v_stream
FX_INLINE void v_stream(real *to, vec x) { OP(stream)(to, x); }
FX_INLINE void v_stream_fence(void) { _mm_sfence(); }

#define v_nonzero_bytes v_nonzero_bytes
FX_INLINE uint32_t v_nonzero_bytes(const uint8_t *bytes) {
    __m256i loaded = _mm256_loadu_si256((const __m256i_u *)bytes);
    return ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(loaded, _mm256_setzero_si256()));
}

#if FX_BITS == 32
// Rounds to the nearest bfloat16, ties to even, into the high half of each lane. x must not be NaN.
FX_INLINE vec round_to_bf16(vec x) {
    lane_bits bits = (lane_bits)x;
    return (vec)(bits + 0x7fff + (bits >> 16 & 1));
}

// Rounds two vectors to bfloat16, into the halves of each lane. A NaN's low 16 bits must be 0.
#define v_pack_bf16 v_pack_bf16
FX_INLINE vec v_pack_bf16(vec low, vec high) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vec))));
#if V_LANES == 8
    // GCC finds neither the blends nor the signed comparison.
    halves high_halves =
        (halves)_mm256_blend_epi16((__m256i)high, (__m256i)v_shift_right(low, 16), 0x55);
    halves low_halves =
        (halves)_mm256_blend_epi16((__m256i)v_shift_left(high, 16), (__m256i)low, 0x55);
    __m256i excess = (__m256i)((low_halves | (high_halves & 1)) ^ 0x8000);
    return (vec)(high_halves - (halves)_mm256_cmpgt_epi16(excess, _mm256_setzero_si256()));
#else
    halves high_halves = (halves)(((lane_bits)high & 0xffff0000) | (lane_bits)low >> 16);
    halves low_halves = (halves)((lane_bits)high << 16 | ((lane_bits)low & 0xffff));
    return (vec)(high_halves - (halves)((low_halves | (high_halves & 1)) > 0x8000));
#endif
}

// Lane i of every 128 bits gets the sum of those 128 bits in the i-th argument.
FX_INLINE vec sum_quads(vec a, vec b, vec c, vec d) {
    vec ab = v_add(OP(unpacklo)(a, b), OP(unpackhi)(a, b));
    vec cd = v_add(OP(unpacklo)(c, d), OP(unpackhi)(c, d));
    return v_add(OP(shuffle)(ab, cd, 0x44), OP(shuffle)(ab, cd, 0xee));
}
#endif

// Transposes the small squares that lie within each 128 bits of consecutive rows.
FX_INLINE void transpose_within_128(vec rows[V_LANES]) {
    FX_UNROLL
    for (vec *r = rows; r < rows + V_LANES; r += 128 / FX_BITS) {
        vec low = OP(unpacklo)(r[0], r[1]), high = OP(unpackhi)(r[0], r[1]);
#if FX_BITS == 32
        vec next_low = OP(unpacklo)(r[2], r[3]), next_high = OP(unpackhi)(r[2], r[3]);
        r[0] = OP(shuffle)(low, next_low, 0x44), r[1] = OP(shuffle)(low, next_low, 0xee);
        r[2] = OP(shuffle)(high, next_high, 0x44), r[3] = OP(shuffle)(high, next_high, 0xee);
#else
        r[0] = low, r[1] = high;
#endif
    }
}

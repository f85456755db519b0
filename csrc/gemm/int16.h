// GEMM by 16-bit integer products, which x86 runs at up to twice FMA's rate.
//
// Every source row has its own quantization scale, so no row affects another, and nothing is
// clipped. A row that cannot be quantized gets a scale that is not finite.
#pragma once

#include "microkernel.h"
#include "pack.h"
#include "simd/integer.h"

#define GEMM_KR 2
#define GEMM_SOURCE_TYPE FX_ANY_VECTOR_TYPE
#define GEMM_IS_QUANTIZED true

// No integer exceeds INT16_LIMIT. Rows of gemm_pack_a and gemm_pack_b have at most these norms, so
// by Cauchy-Schwarz no dot product exceeds 2^31.
#define INT16_LIMIT 32700.0f
#define A_NORM_LIMIT INT16_LIMIT
#define B_NORM_LIMIT 65400.0f
// A transposed A has at most this magnitude, and the B that meets it at most this sum over k. Their
// product is under 2^31.
#define A_TRANSPOSED_LIMIT 12000.0f
#define B_SUM_LIMIT 178000.0f

#define gemm_microkernel(...)                                                                      \
    run_outer_product_microkernel(v_dot_int16, v_convert_int32, false, __VA_ARGS__)

// For a row whose squares left float32's range: 0 if it is all zeros, NaN if it is not finite, and
// otherwise infinity.
FX_NOINLINE real get_out_of_range_scale(fx_type type, const char *row, int size) {
    real scale = 0;
    for (int i = 0; i < size; i++) {
        real x = load_real(type, row + i * fx_get_type_size(type));
        if (!isfinite(x)) return NAN;
        if (x != 0) scale = INFINITY;
    }
    return scale;
}

// Stores four rows' sums of squares, and their largest magnitudes unless `max_abs` is NULL.
FX_INLINE void measure_rows(fx_type type, const char *const rows[4], int size, real *squared_norms,
                            real *max_abs) {
    vec sums[4] = {0}, maxima[4] = {0};
#define MEASURE(count)                                                                             \
    FX_UNROLL                                                                                      \
    for (int j = 0; j < 4; j++) {                                                                  \
        const vec x = v_load_as(type, rows[j] + i * fx_get_type_size(type), count);                \
        sums[j] = v_fma(x, x, sums[j]), maxima[j] = v_max_nonnegative(maxima[j], v_abs(x));        \
    }
    ptrdiff_t i = 0;
    for (; i + V_LANES <= size; i += V_LANES) MEASURE(V_LANES)
    if (i < size) MEASURE(size - (int)i)
#undef MEASURE
    v_store_sums(squared_norms, sums[0], sums[1], sums[2], sums[3]);
    FX_UNROLL
    for (int j = 0; j < 4; j++)
        if (max_abs) max_abs[j] = v_reduce_max(maxima[j]);
}

// Sets `scales` and their reciprocals, the `multipliers`, so that each row's integers have at most
// the norm `norm_limit`, which may be infinite, and the magnitude `abs_limit`.
FX_INLINE void compute_scales(fx_type type, const char *const *rows, int begin, int end, int size,
                              real norm_limit, real abs_limit, real *squared_norms, real *scales,
                              real *multipliers) {
    const bool needs_max = abs_limit < norm_limit;
    for (int i = begin; i < end; i += 4) {
        const char *const four_rows[4] = {rows[i], rows[fx_min(i + 1, end - 1)],
                                          rows[fx_min(i + 2, end - 1)],
                                          rows[fx_min(i + 3, end - 1)]};
        measure_rows(type, four_rows, size, squared_norms + i, needs_max ? multipliers + i : NULL);
    }
    int any_out_of_range = 0;
    for (int i = begin; i < end; i++) {
        any_out_of_range |= !(squared_norms[i] > 0x1p-80f) | !(squared_norms[i] < 0x1p80f);
        real by_norm = norm_limit < INFINITY ? sqrtf(squared_norms[i]) / norm_limit : 0;
        real by_max = needs_max ? multipliers[i] / abs_limit : 0;
        scales[i] = by_max > by_norm ? by_max : by_norm;
    }
    // A power of two leaves the 8 bits of all but the smallest bfloat16 values unrounded.
    for (int i = begin; type == FX_BFLOAT16 && norm_limit < INFINITY && i < end; i++)
        scales[i] = fx_bits_to_float((fx_float_to_bits(scales[i]) + 0x7fffff) & 0x7f800000);
    for (int i = begin; any_out_of_range && i < end; i++)
        if (!(squared_norms[i] > 0x1p-80f && squared_norms[i] < 0x1p80f))
            scales[i] = get_out_of_range_scale(type, rows[i], size);
    for (int i = begin; i < end; i++) multipliers[i] = 1 / (scales[i] + 0x1p-120f);
}

FX_INLINE vec quantize_pair(vec low, vec low_multiplier, vec high, vec high_multiplier) {
    low = v_fma(low, low_multiplier, v_set(REAL_ROUNDER));
    high = v_fma(high, high_multiplier, v_set(REAL_ROUNDER));
    return v_pack_low_halves(low, high);
}

// Writes row i at to + i * round_up_to_lanes(k groups). To avoid shuffles, a value shares its k
// group with the one half a row further on.
FX_INLINE void quantize_rows(fx_type type, const char *const *rows, int begin, int end, int size,
                             real norm_limit, real *squared_norms, real *scales, real *to) {
    const int group_count = (size + 1) / 2, high_count = size - group_count;
    const int type_size = fx_get_type_size(type), stride = round_up_to_lanes(group_count);
    real multipliers[GEMM_MAX_ROWS];
    compute_scales(type, rows, begin, end, size, norm_limit, INT16_LIMIT, squared_norms, scales,
                   multipliers);
    to += begin * stride;
    for (int row = begin; row < end; row++, to += stride) {
        const char *low = rows[row], *high = low + group_count * type_size;
        const vec multiplier = v_set(multipliers[row]);
        ptrdiff_t i = 0;
        for (; i + V_LANES <= high_count; i += V_LANES)
            v_store(to + i,
                    quantize_pair(v_load_as(type, low + i * type_size, V_LANES), multiplier,
                                  v_load_as(type, high + i * type_size, V_LANES), multiplier));
        if (i < group_count) {
            vec high_tail =
                i < high_count ? v_load_as(type, high + i * type_size, high_count - i) : v_zero();
            v_store(to + i, quantize_pair(v_load_as(type, low + i * type_size, group_count - i),
                                          multiplier, high_tail, multiplier));
        }
    }
}

FX_NOINLINE void gemm_pack_a(gemm_packed_a *packed, const row_list *source, int begin, int end,
                             int size, bool is_reused) {
    real squared_norms[GEMM_MAX_ROWS];
    end = (int)fx_round_up(end, GEMM_MR);
    DISPATCH_VECTOR_TYPE(source->type, quantize_rows, source->rows, begin, end, size, A_NORM_LIMIT,
                         squared_norms, packed->scales, packed->buffer);
    for (int m = begin; m < end; m += GEMM_MR) assign_panel_buffer(packed, m, (size + 1) / 2);
}

FX_INLINE vec load_quantized_k_groups(fx_type type, const char *const *rows,
                                      const real *multipliers, int k, int column, int count) {
    const ptrdiff_t offset = column * fx_get_type_size(type);
    return quantize_pair(v_load_as(type, rows[k] + offset, count), v_set(multipliers[k]),
                         v_load_as(type, rows[k + 1] + offset, count), v_set(multipliers[k + 1]));
}

FX_INLINE void quantize_transposed(fx_type type, gemm_packed_a_transposed *packed,
                                   const char *const *rows, int begin, int end, int size) {
    real squared_norms[GEMM_MAX_K], multipliers[GEMM_MAX_K];
    compute_scales(type, rows, begin, end, size, INFINITY, A_TRANSPOSED_LIMIT, squared_norms,
                   packed->scales, multipliers);
    for (int k = end; k % GEMM_MR; k++) packed->scales[k] = multipliers[k] = 0;
    pack_column_panels(type, load_quantized_k_groups, GEMM_KR, packed, rows, multipliers, begin,
                       end, size);
}

// The scales run along k, so the B that meets this A takes them on: see gemm_quantize_b.
FX_NOINLINE void gemm_pack_a_transposed(gemm_packed_a_transposed *packed, const row_list *source,
                                        int begin, int end, int size, bool is_reused) {
    DISPATCH_VECTOR_TYPE(source->type, quantize_transposed, packed, source->rows, begin, end, size);
}

FX_NOINLINE void gemm_pack_b(gemm_packed_b *packed, const row_list *source, int row_count, int size,
                             real *scratch) {
    const int group_count = (size + 1) / 2;
    DISPATCH_VECTOR_TYPE(source->type, quantize_rows, source->rows, 0, row_count, size,
                         B_NORM_LIMIT, packed->squared_norms, packed->scales, scratch);
    for (int n = row_count; n < packed->ldb; n++) packed->scales[n] = packed->squared_norms[n] = 0;
    const char *rows[GEMM_MAX_NR];
    for (int n = 0; n < row_count; n++)
        rows[n] = (const char *)(scratch + n * round_up_to_lanes(group_count));
    transpose_rows(REAL_TYPE, rows, row_count, group_count, packed->data, packed->ldb);
}

// A computed B stays in reals until gemm_quantize_b.
#define gemm_store_b store_real_pair
FX_INLINE void gemm_finish_b(int k, real *b, int ldb, int lane_count) {}

FX_INLINE vec load_scaled(bool may_be_infinite, const real *from, real scale) {
    vec x = v_load(from), scaled = v_mul(x, v_set(scale));
    return may_be_infinite && isinf(scale) ? v_select(v_equal(x, v_zero()), x, scaled) : scaled;
}

#define SCALED(k) load_scaled(may_be_infinite, b + (k) * stride, a_scales[k])

// The `sum` and `max` of one vector of lanes of a non-negative B, whose row k is first multiplied
// by a_scales[k]. That row is at b + k * stride, for k in [begin, end), whole multiples of 4.
FX_INLINE void gemm_measure_b(bool may_be_infinite, const real *b, int stride, int begin, int end,
                              const real *a_scales, vec *sum, vec *max) {
    *sum = *max = v_zero();
    for (ptrdiff_t k = begin; k < end; k += 4) {
        vec b0 = SCALED(k), b1 = SCALED(k + 1), b2 = SCALED(k + 2), b3 = SCALED(k + 3);
        *sum = v_add(*sum, v_add(v_add(b0, b1), v_add(b2, b3)));
        *max = v_max_nonnegative(
            *max, v_max_nonnegative(v_max_nonnegative(b0, b1), v_max_nonnegative(b2, b3)));
    }
}

FX_INLINE vec gemm_get_b_scale(vec sum, vec max) {
    return v_max(v_mul(v_max(v_set(0x1p-100f), max), v_set(1 / INT16_LIMIT)),
                 v_mul(sum, v_set(1 / B_SUM_LIMIT)));
}

// Quantizes those lanes in place. `multiplier` is the reciprocal of their scale.
FX_INLINE void gemm_quantize_b(bool may_be_infinite, real *b, int stride, int begin, int end,
                               const real *a_scales, vec multiplier) {
    for (ptrdiff_t k = begin; k < end; k += 4) {
        const vec first = quantize_pair(SCALED(k), multiplier, SCALED(k + 1), multiplier);
        const vec second = quantize_pair(SCALED(k + 2), multiplier, SCALED(k + 3), multiplier);
        v_store(b + k * stride, first), v_store(b + (k + 2) * stride, second);
    }
}
#undef SCALED

// Merges the statistics of each row's chunks. Each lane holds one row.
//
// Afterwards a chunk's RESIDUAL_SUM holds its normalizer: softmax's factor, or what log_softmax
// subtracts after SHIFT. With several chunks, softmax has another factor in MAX_COUNT. For
// logsumexp, the first chunk's RESIDUAL_SUM holds the result and its MAX_COUNT the sign.
#pragma once

#include "math/exp.h"
#include "math/log.h"
#include "math/softmax_term.h"
#include "tile.h"
#include "wide_range.h"

// Knuth's two-sum: returns a + b. `error` receives its rounding error, or 0 if it is not finite.
FX_INLINE vec two_sum(vec a, vec b, vec *error) {
    vec sum = v_add(a, b), from_b = v_sub(sum, a);
    vec rounding_error = v_add(v_sub(a, v_sub(sum, from_b)), v_sub(b, from_b));
    *error = v_select(v_equal(rounding_error, rounding_error), rounding_error, v_zero());
    return sum;
}

// Merges the chunks of `count` <= lanes rows, from `row` on. `shift` must hold the first chunk's.
// Each chunk's RESIDUAL_SUM receives exp(its SHIFT - the row's shift).
FX_INLINE void merge_chunks(const reduction_tile *tile, int64_t row, int count, vec *shift,
                            vec *max_count, vec *residual_sum) {
#define FIELD(field) v_load_partial(get_statistic(tile, chunk, field) + row, count)
    const int64_t chunk_count = tile->plan->chunk_count;
    for (int64_t chunk = 1; chunk < chunk_count; chunk++) *shift = v_max(*shift, FIELD(SHIFT));
    vec max_count_error = v_zero(), residual_error = v_zero();
    *max_count = *residual_sum = v_zero();
    for (int64_t chunk = 0; chunk < chunk_count; chunk++) {
        vec scale = v_exp(v_sub(FIELD(SHIFT), *shift));
        vmask is_below_max = v_less(scale, v_set(1));
        vec maxima = tile->plan->function == FX_SOFTMAX ? v_zero() : FIELD(MAX_COUNT);
        vec chunk_max_count = v_select(is_below_max, v_zero(), maxima);
        vec chunk_residual =
            v_mul(scale, v_add(FIELD(RESIDUAL_SUM), v_select(is_below_max, maxima, v_zero())));
        *max_count = two_sum(*max_count, v_add(chunk_max_count, max_count_error), &max_count_error);
        *residual_sum =
            two_sum(*residual_sum, v_add(chunk_residual, residual_error), &residual_error);
        v_store_partial(get_statistic(tile, chunk, RESIDUAL_SUM) + row, scale, count);
    }
#undef FIELD
}

FX_INLINE vec get_sign(vec x) {
    return v_select(v_less(x, v_zero()), v_set(-1), v_select(v_less(v_zero(), x), v_set(1), x));
}

// Recomputes each row whose weighted sum is NaN, or whose sum or result is small enough for
// underflow to matter.
FX_INLINE void recompute_out_of_range_rows(const reduction_tile *tile, int64_t first_row, int count,
                                           vec shift, vec sum, vec log_sum) {
    const real min_sum = compute_min_accurate_sum(tile->plan->row_length);
    vec magnitude = v_abs(sum), result_bound = v_add(v_abs(shift), v_abs(log_sum));
    magnitude = v_select(v_less(result_bound, magnitude), result_bound, magnitude);
    // With the lowest shift every exponential is 0 or 1, so that nothing underflows.
    magnitude = v_add(magnitude, v_select(v_equal(shift, v_set(-REAL_MAX)), v_set(1), v_zero()));
    if (v_all_less(v_set(min_sum), magnitude)) return;
    real magnitudes[V_MAX_LANES];
    v_store(magnitudes, magnitude);
    for (int64_t row = first_row; row < first_row + count; row++)
        if (!(min_sum < magnitudes[row - first_row]))
            compute_wide_range_row(tile, row, get_statistic(tile, 0, RESIDUAL_SUM) + row,
                                   get_statistic(tile, 0, MAX_COUNT) + row);
}

FX_INLINE void merge_rows(const reduction_tile *tile, int64_t row, int count) {
    const fx_reduction function = tile->plan->function;
    const int64_t chunk_count = tile->plan->chunk_count;
    real *first_max_count = get_statistic(tile, 0, MAX_COUNT) + row,
         *first_residual = get_statistic(tile, 0, RESIDUAL_SUM) + row;
    vec shift = v_load_partial(get_statistic(tile, 0, SHIFT) + row, count);
    vec max_count = v_load_partial(first_max_count, count),
        residual_sum = v_load_partial(first_residual, count);
    if (chunk_count > 1) merge_chunks(tile, row, count, &shift, &max_count, &residual_sum);

    if (function == FX_SOFTMAX) {
        // An infinite sum makes the whole row NaN, as in scipy.
        vec sum = v_add(residual_sum, v_sub(residual_sum, residual_sum));
        for (int64_t chunk = 0; chunk < chunk_count; chunk++) {
            real *normalizer = get_statistic(tile, chunk, RESIDUAL_SUM) + row;
            vec scale = chunk_count > 1 ? v_load_partial(normalizer, count) : v_set(1);
            vec factor = v_div(scale, sum), inverse_scale = v_set(1 / TERM_SCALE);
            if (TERM_SCALE != 1 && chunk_count > 1) {
                // Where factor / TERM_SCALE would be subnormal, prescale_terms removes the scale.
                vec limit =
                    v_mul(v_set_bits((real_bits)1 << REAL_MANTISSA_BITS), v_set(TERM_SCALE));
                vmask is_tiny = v_less(v_select(v_equal(factor, v_zero()), limit, factor), limit);
                v_store_partial(get_statistic(tile, chunk, MAX_COUNT) + row,
                                v_select(is_tiny, inverse_scale, v_set(1)), count);
                inverse_scale = v_select(is_tiny, v_set(1), inverse_scale);
            }
            v_store_partial(normalizer, v_mul(factor, inverse_scale), count);
        }
        return;
    }

    vec error, sum = two_sum(max_count, residual_sum, &error);
    if (tile->data[FX_SIGNS]) {
        vec sign = get_sign(sum);
        v_store_partial(first_max_count, sign, count);
        sum = v_abs(sum), error = v_mul(error, sign);
    }
    vec log_sum = v_log(sum, error);
    if (function == FX_LOGSUMEXP) {
        v_store_partial(first_residual, v_add(shift, log_sum), count);
        if (tile->data[FX_WEIGHTS])
            recompute_out_of_range_rows(tile, row, count, shift, sum, log_sum);
        return;
    }
    for (int64_t chunk = 0; chunk < chunk_count; chunk++) {
        v_store_partial(get_statistic(tile, chunk, SHIFT) + row, shift, count);
        v_store_partial(get_statistic(tile, chunk, RESIDUAL_SUM) + row, log_sum, count);
    }
}

static void merge_statistics(const reduction_tile *tile) {
    const int lanes = v_lanes();
    int64_t row = 0;
    for (; row + lanes <= tile->row_count; row += lanes) merge_rows(tile, row, lanes);
    if (lanes > 1 && row + 1 == tile->row_count) merge_rows(tile, row, 1); // a constant is faster
    else if (row < tile->row_count) merge_rows(tile, row, (int)(tile->row_count - row));
    if (tile->plan->function != FX_LOGSUMEXP) return;
    store_row_values(tile, FX_OUTPUT, get_statistic(tile, 0, RESIDUAL_SUM));
    if (tile->data[FX_SIGNS]) store_row_values(tile, FX_SIGNS, get_statistic(tile, 0, MAX_COUNT));
}

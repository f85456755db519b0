// Sums one chunk of each row of a tile, and stores the sums as statistics.
#pragma once

#include "panel_sum.h"
#include "wide_range.h"

// Sets x to -inf where the weight is 0, even if x is NaN, and to NaN where the weight is too large.
static void mask_by_weights(const reduction_tile *tile) {
    const int width = get_rows_per_panel(tile);
    const int64_t count = (tile->end - tile->begin) * width;
    for (int64_t panel = 0; panel * width < tile->row_count; panel++) {
        real *x = get_element_address(tile, tile->x, panel, tile->begin);
        const real *weights = get_element_address(tile, tile->weights, panel, tile->begin);
        FX_UNROLL_BY(2)
        for (int64_t i = 0; i < count; i += v_lanes()) {
            vec weight = v_load(weights + i), logit = flag_large_weights(v_load(x + i), weight);
            v_store(x + i, v_select(v_equal(weight, v_zero()), v_set(-INFINITY), logit));
        }
    }
}

// Removes TERM_SCALE from the sums of `count` rows, and stores them as statistics.
FX_INLINE void store_sums(sum_kind kind, real *max_counts, real *residual_sums, int count,
                          vec max_sum, vec residual_sum) {
    v_store_partial(residual_sums, v_mul(residual_sum, v_set(1 / TERM_SCALE)), count);
    if (kind != STORE_TERMS)
        v_store_partial(max_counts, v_mul(max_sum, v_set(1 / TERM_SCALE)), count);
}

// The sums over lanes of `count` <= lanes vectors, one in each lane, in v_fold's order.
FX_INLINE vec fold_vectors(const real *vectors, int count) {
    const int lanes = v_lanes();
    FX_ALIGNED real transposed[V_MAX_LANES * V_MAX_LANES];
    transpose_square(transposed, lanes, lanes, lanes, vectors, lanes, count);
    v_fold_rows(transposed, lanes);
    return v_load(transposed);
}

// store_sums from each row's partial sums. Folding several rows at once keeps the latency of
// horizontal sums out of the exp loop.
FX_NOINLINE void fold_and_store_sums(sum_kind kind, real *max_counts, real *residual_sums,
                                     int count, const real *max_partials,
                                     const real *residual_partials) {
    store_sums(kind, max_counts, residual_sums, count,
               kind == STORE_TERMS ? v_zero() : fold_vectors(max_partials, count),
               fold_vectors(residual_partials, count));
}

// The term of +inf may be NaN. This sets the sum to +inf in each row that has +inf and no NaN.
FX_NOINLINE void count_infinite_logits(const reduction_tile *tile, int64_t index, int64_t length) {
    const int width = get_rows_per_panel(tile);
    const int64_t chunk = index / get_chunk_length();
    for (int64_t row = 0; row < tile->row_count; row++) {
        const real *x = get_element_address(tile, tile->x, row / width, index) + row % width;
        real nonfinite_sum = 0;
        for (int64_t i = 0; i < length; i++) {
            real logit;
            v_store_partial(&logit, load_logits(x + i * width, 1), 1);
            if (!(logit < INFINITY)) nonfinite_sum += logit;
        }
        if (nonfinite_sum != INFINITY) continue;
        get_statistic(tile, chunk, MAX_COUNT)[row] = INFINITY;
        get_statistic(tile, chunk, RESIDUAL_SUM)[row] = 0;
    }
}

FX_INLINE void sum_chunk_as(bool rows_in_lanes, sum_kind kind, bool is_deferred,
                            const reduction_tile *tile, const reduction_tile *previous,
                            int64_t index, int64_t length, bool are_sums_stored) {
    const int lanes = v_lanes(), width = rows_in_lanes ? lanes : 1;
    const bool is_long = tile->plan->row_length > FX_REDUCE_SHORT_ROW_VECTORS * lanes;
    const int64_t chunk = index / get_chunk_length(), row_count = tile->row_count;
    const int64_t x_pitch = tile->x.pitch, weights_pitch = tile->weights.pitch,
                  result_pitch = tile->result.pitch;
    const real *shifts = get_statistic(tile, chunk, SHIFT);
    real *max_counts = get_statistic(tile, chunk, MAX_COUNT),
         *residual_sums = get_statistic(tile, chunk, RESIDUAL_SUM);
    chunk_data data = {.x = get_element_address(tile, tile->x, 0, index),
                       .weights = get_element_address(tile, tile->weights, 0, index),
                       .terms = get_element_address(tile, tile->result, 0, index),
                       .read = create_input_stream(tile, index, length),
                       .write = create_output_stream(tile, index)};
    const real *deferred_shifts = NULL, *deferred_normalizers = NULL;
    if (is_deferred) {
        data.is_deferred = true;
        data.read.step = data.write.step = sizeof(real); // as before, but now a constant
        data.deferred_result = get_element_address(previous, previous->result, 0, index);
        data.deferred_source = get_element_address(previous, previous->x, 0, index);
        deferred_shifts = get_statistic(previous, chunk, SHIFT);
        deferred_normalizers = get_statistic(previous, chunk, RESIDUAL_SUM);
    }
    const bool is_fold_batched = lanes > 1 && 2 * row_count >= lanes;
    FX_ALIGNED real max_partials[V_MAX_LANES * V_MAX_LANES],
        residual_partials[V_MAX_LANES * V_MAX_LANES];
    int batch_size = 0;
    bool may_have_infinity = false;
    for (int64_t row = 0; row < row_count; row += width) {
        vec shift = rows_in_lanes ? v_load(shifts + row) : v_set(shifts[row]), max_sum,
            residual_sum;
        if (is_deferred)
            data.deferred_shift = deferred_shifts[row],
            data.deferred_normalizer = deferred_normalizers[row];
        if (kind == STORE_TERMS) data.deferred_source = data.deferred_result;
        else if (kind != APPLY_WEIGHTS)
            may_have_infinity |=
                rows_in_lanes ? v_any(v_equal(shift, v_set(REAL_MAX))) : shifts[row] == REAL_MAX;
        if (rows_in_lanes && is_long) {
            sum_interleaved_rows(kind, data, length, shift, &max_sum, &residual_sum);
        } else {
            sum_range(rows_in_lanes, kind, data, length * width, shift, &max_sum, &residual_sum);
            finish_split(kind, &max_sum, &residual_sum);
        }
        if (are_sums_stored && !rows_in_lanes && is_fold_batched) {
            if (kind != STORE_TERMS) v_store(max_partials + batch_size * lanes, max_sum);
            v_store(residual_partials + batch_size * lanes, residual_sum);
            if (++batch_size == lanes || row + 1 == row_count) {
                const int64_t first = row + 1 - batch_size;
                fold_and_store_sums(kind, max_counts + first, residual_sums + first, batch_size,
                                    kind == STORE_TERMS ? NULL : max_partials, residual_partials);
                batch_size = 0;
            }
        } else if (are_sums_stored) {
            if (!rows_in_lanes)
                max_sum = v_set(v_fold(max_sum)), residual_sum = v_set(v_fold(residual_sum));
            store_sums(kind, max_counts + row, residual_sums + row, width, max_sum, residual_sum);
        }
        data.x += x_pitch, data.weights += weights_pitch, data.terms += result_pitch;
        data.read.first += data.read.pitch, data.write.first += data.write.pitch;
        if (is_deferred) data.deferred_source += x_pitch, data.deferred_result += result_pitch;
    }
    if (FX_UNLIKELY(may_have_infinity)) count_infinite_logits(tile, index, length);
}

// Sums elements [index, index + length) of each row, which must be one chunk whose SHIFT is set.
// Without `are_sums_stored`, it only recomputes the terms.
FX_NOINLINE FX_INTERLEAVE void sum_chunk(const reduction_tile *tile, int64_t index, int64_t length,
                                         bool are_sums_stored) {
#define ARGUMENTS(kind) kind, false, tile, NULL, index, length, are_sums_stored
    if (tile->plan->function == FX_SOFTMAX)
        DISPATCH_LANE_AXIS(tile, sum_chunk_as, ARGUMENTS(STORE_TERMS));
    else if (tile->data[FX_WEIGHTS])
        DISPATCH_LANE_AXIS(tile, sum_chunk_as, ARGUMENTS(APPLY_WEIGHTS));
    else if (tile->plan->are_logits_copied) sum_chunk_as(false, ARGUMENTS(STORE_LOGITS));
    else DISPATCH_LANE_AXIS(tile, sum_chunk_as, ARGUMENTS(COUNT_MAXIMA));
#undef ARGUMENTS
}

// sum_chunk, which also writes the same chunk of `previous`. The tiles must have equal row counts.
FX_NOINLINE FX_INTERLEAVE void sum_and_write_chunk(const reduction_tile *tile,
                                                   const reduction_tile *previous, int64_t index,
                                                   int64_t length) {
    prescale_terms(previous, index, length);
    if (tile->plan->function == FX_SOFTMAX)
        sum_chunk_as(false, STORE_TERMS, true, tile, previous, index, length, true);
    else sum_chunk_as(false, COUNT_MAXIMA, true, tile, previous, index, length, true);
}

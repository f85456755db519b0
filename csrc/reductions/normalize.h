// Computes the results of softmax and log_softmax from the merged statistics.
#pragma once

#include "logits.h"
#include "math/softmax_term.h"

// The results of `count` <= lanes elements. For softmax, `from` holds terms and `normalizer` is a
// factor. For log_softmax, they are logits and the logarithm of the sum.
FX_INLINE vec normalize_vector(fx_reduction function, const real *from, int count, vec shift,
                               vec normalizer) {
    if (function == FX_SOFTMAX) return v_mul(v_load_partial(from, count), normalizer);
    return v_sub(v_sub(load_logits(from, count), shift), normalizer);
}

// Normalizes `count` elements into an array of `type`. `from` may equal `to`. The first and last
// vectors overlap the aligned ones between them: a partial store would stall the next row's first
// load.
FX_INLINE void normalize_range(fx_type type, fx_reduction function, bool rows_in_lanes, void *to,
                               const real *from, int64_t count, vec shift, vec normalizer) {
    const int lanes = v_lanes();
#define RESULT(i, count) normalize_vector(function, from + (i), count, shift, normalizer)
#define STORE(i, result, count)                                                                    \
    v_store_as(type, (char *)to + (i) * fx_get_type_size(type), result, count)
    if (!rows_in_lanes && count < lanes) {
        STORE(0, RESULT(0, (int)count), (int)count);
        return;
    }
    vec first = RESULT(0, lanes), last = RESULT(count - lanes, lanes);
    int64_t i = rows_in_lanes || type != REAL_TYPE ? lanes : count_until_aligned(to);
    for (; i + 4 * lanes < count; i += 4 * lanes) {
        FX_UNROLL
        for (int j = 0; j < 4; j++) STORE(i + j * lanes, RESULT(i + j * lanes, lanes), lanes);
    }
    for (; i + lanes < count; i += lanes) STORE(i, RESULT(i, lanes), lanes);
    STORE(0, first, lanes);
    STORE(count - lanes, last, lanes);
#undef RESULT
#undef STORE
}

// Applies the first of softmax's two factors, which is 1 unless the chunk is far below its row's
// maximum.
FX_INLINE void prescale_terms(const reduction_tile *tile, int64_t index, int64_t length) {
    if (TERM_SCALE == 1 || tile->plan->function != FX_SOFTMAX || tile->plan->chunk_count == 1)
        return;
    const int width = get_rows_per_panel(tile);
    const real *factors = get_statistic(tile, index / get_chunk_length(), MAX_COUNT);
    for (int64_t panel = 0, row = 0; row < tile->row_count; panel++, row += width) {
        vec factor = width > 1 ? v_load(factors + row) : v_set(factors[row]);
        if (!FX_UNLIKELY(v_any(v_equal(factor, v_set(1 / TERM_SCALE))))) continue;
        real *terms = get_element_address(tile, tile->result, panel, index);
        normalize_range(REAL_TYPE, FX_SOFTMAX, width > 1, terms, terms, length * width, v_zero(),
                        factor);
    }
}

FX_INLINE panel_view get_normalizer_source(const reduction_tile *tile) {
    bool is_result = tile->plan->function == FX_SOFTMAX || tile->plan->are_logits_copied;
    return is_result ? tile->result : tile->x;
}

FX_INLINE void normalize_chunk(bool rows_in_lanes, fx_reduction function,
                               const reduction_tile *tile, int64_t index, int64_t length) {
    const int width = rows_in_lanes ? v_lanes() : 1;
    const int64_t chunk = index / get_chunk_length(), row_count = tile->row_count;
    const real *shifts = get_statistic(tile, chunk, SHIFT),
               *normalizers = get_statistic(tile, chunk, RESIDUAL_SUM);
    const panel_view source = get_normalizer_source(tile);
    const int64_t pitch = tile->result.pitch;
    real *to = get_element_address(tile, tile->result, 0, index);
    const real *from = get_element_address(tile, source, 0, index);
    for (int64_t row = 0; row < row_count; row += width, to += pitch, from += source.pitch)
        normalize_range(REAL_TYPE, function, rows_in_lanes, to, from, length * width,
                        rows_in_lanes ? v_load(shifts + row) : v_set(shifts[row]),
                        rows_in_lanes ? v_load(normalizers + row) : v_set(normalizers[row]));
}

// normalize_chunk for a plan with is_store_fused: it converts the results and stores them in the
// output, in address order.
FX_INLINE void store_chunk(fx_type type, fx_reduction function, const reduction_tile *tile,
                           int64_t index, int64_t length) {
    const int lanes = v_lanes();
    const int64_t chunk = index / get_chunk_length(), row_count = tile->row_count;
    const real *shifts = get_statistic(tile, chunk, SHIFT),
               *normalizers = get_statistic(tile, chunk, RESIDUAL_SUM);
    const ptrdiff_t row_stride = tile->plan->kept->strides[FX_OUTPUT],
                    element_stride = tile->plan->reduced->strides[FX_OUTPUT];
    const panel_view source = get_normalizer_source(tile);
    const real *from = get_element_address(tile, source, 0, index);
    char *to = tile->data[FX_OUTPUT] + index * element_stride;
    if (!tile->plan->rows_in_lanes) {
        for (int64_t row = 0; row < row_count; row++, to += row_stride, from += source.pitch)
            normalize_range(type, function, false, to, from, length, v_set(shifts[row]),
                            v_set(normalizers[row]));
        return;
    }
#define STORE(count)                                                                               \
    v_store_as(                                                                                    \
        type, to + row * fx_get_type_size(type),                                                   \
        normalize_vector(function, panel, lanes, v_load(shifts + row), v_load(normalizers + row)), \
        count)
    for (int64_t i = 0; i < length; i++, to += element_stride, from += lanes) {
        const real *panel = from;
        int64_t row = 0;
        for (; row + lanes <= row_count; row += lanes, panel += source.pitch) STORE(lanes);
        if (row < row_count) STORE((int)(row_count - row));
    }
#undef STORE
}

FX_INLINE void write_chunk(fx_reduction function, const reduction_tile *tile, int64_t index,
                           int64_t length) {
    prescale_terms(tile, index, length);
    if (tile->plan->is_store_fused)
        DISPATCH_VECTOR_TYPE(tile->plan->types[FX_OUTPUT], store_chunk, function, tile, index,
                             length);
    else DISPATCH_LANE_AXIS(tile, normalize_chunk, function, tile, index, length);
}

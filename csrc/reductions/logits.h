// Loads a tile's logits, and finds each chunk's maximum.
#pragma once

#include "tile.h"

// The other lanes of `x` are replaced by `fill`.
FX_INLINE vec keep_lanes(vec x, int begin, int end, real fill) {
    static const real LANE_INDICES[64] = {
        0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
        22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43,
        44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63};
    const vec indices = v_load(LANE_INDICES);
    if (begin > 0) x = v_select(v_less(indices, v_set((real)begin)), v_set(fill), x);
    if (end < v_lanes()) x = v_select(v_less(indices, v_set((real)end)), x, v_set(fill));
    return x;
}

// Every stage reads logits through this function. It loads `count` <= lanes elements, and the other
// lanes are -inf, whose exponential is 0.
FX_INLINE vec load_logits(const real *from, int count) {
    if (count == v_lanes()) return v_load(from);
    return keep_lanes(v_load_partial(from, count), 0, count, -INFINITY);
}

// The maximum of `count` elements, per lane. Unless rows_in_lanes, loads may overlap.
FX_INLINE vec compute_lane_max(bool rows_in_lanes, const real *x, int64_t count) {
    const int lanes = v_lanes();
#define LOAD(i) load_logits(x + (i), lanes)
    if (count < 4 * lanes) {
        if (!rows_in_lanes && count < lanes) return load_logits(x, (int)count);
        vec lane_max = LOAD(count - lanes);
        for (int64_t i = 0; i + lanes < count; i += lanes) lane_max = v_max(lane_max, LOAD(i));
        return lane_max;
    }
    vec a = LOAD(count - 4 * lanes), b = LOAD(count - 3 * lanes);
    vec c = LOAD(count - 2 * lanes), d = LOAD(count - lanes);
    int64_t i = 0;
    if (!rows_in_lanes && count >= FX_REDUCE_ALIGN_MIN_VECTORS * lanes)
        a = v_max(a, LOAD(0)), i = count_until_aligned(x);
    for (; i + 4 * lanes < count; i += 4 * lanes) {
        a = v_max(a, LOAD(i)), b = v_max(b, LOAD(i + lanes));
        c = v_max(c, LOAD(i + 2 * lanes)), d = v_max(d, LOAD(i + 3 * lanes));
    }
#undef LOAD
    return v_max(v_max(a, b), v_max(c, d));
}

// The shifts are finite, so that a row of -inf has the sum 0, and not NaN.
FX_INLINE void find_shifts(bool rows_in_lanes, const reduction_tile *tile, int64_t index,
                           int64_t length) {
    const int width = rows_in_lanes ? v_lanes() : 1;
    const int64_t row_count = tile->row_count, pitch = tile->x.pitch;
    real *shifts = get_statistic(tile, index / get_chunk_length(), SHIFT);
    const real *x = get_element_address(tile, tile->x, 0, index);
    for (int64_t row = 0; row < row_count; row += width, x += pitch) {
        vec lane_max =
            v_clamp(compute_lane_max(rows_in_lanes, x, length * width), -REAL_MAX, REAL_MAX);
        if (rows_in_lanes) v_store(shifts + row, lane_max);
        else shifts[row] = v_reduce_max(lane_max);
    }
}

// The exp loops: they sum the terms of one chunk of one panel.
//
// A long row has `lanes` partial sums, which v_fold adds pairwise. They start with the elements
// after the last whole vector, aligned to the chunk's end. Then element i goes to partial sum
// i % lanes, four at a time. A short row has one sum. Both panel layouts follow that order.
#pragma once

#include "normalize.h"
#include "prefetch_stream.h"

typedef enum {
    STORE_TERMS,   // store the exponentials; RESIDUAL_SUM is the whole sum
    COUNT_MAXIMA,  // sum MAX_COUNT separately, for a logarithm
    STORE_LOGITS,  // the same, and copy x to the output
    APPLY_WEIGHTS, // the same, with weights
} sum_kind;

typedef struct {
    const real *x, *weights;
    real *terms;
    // The previous tile's chunk, whose write stage runs in this one's loop.
    bool is_deferred;
    const real *deferred_source;
    real *deferred_result, deferred_shift, deferred_normalizer;
    prefetch_stream read, write; // issued during the compute-bound exp loop
} chunk_data;

FX_INLINE vec compute_term(chunk_data chunk, int64_t i, int count, vec shift) {
    return v_softmax_term(v_sub(load_logits(chunk.x + i, count), shift));
}

// Stores what the write stage needs of the `count` elements at offset i.
FX_INLINE void store_term(sum_kind kind, chunk_data chunk, int64_t i, int count, vec term) {
    if (kind == STORE_TERMS) v_store_partial(chunk.terms + i, term, count);
    if (kind == STORE_LOGITS)
        v_store_partial(chunk.terms + i, load_logits(chunk.x + i, count), count);
}

// Returns the part of `term` for the residual sum. `max_sum` accumulates the rest: with weights,
// the terms at the maximum, and otherwise only the largest term, which takes no comparison.
FX_INLINE vec split_term(sum_kind kind, chunk_data chunk, int64_t i, int count, vec term,
                         vec *max_sum) {
    if (kind == STORE_TERMS) return term;
    if (kind != APPLY_WEIGHTS) {
        vec smaller = v_min(*max_sum, term);
        *max_sum = v_max(*max_sum, term);
        return smaller;
    }
    vmask is_below_max = v_less(term, v_set(TERM_SCALE));
    term = v_mul(term, v_load_partial(chunk.weights + i, count));
    *max_sum = v_add(*max_sum, v_select(is_below_max, v_zero(), term));
    return v_select(is_below_max, term, v_zero());
}

// Moves a lane's largest term to the residual sum, unless it is the chunk's maximum.
FX_INLINE void finish_split(sum_kind kind, vec *max_sum, vec *residual_sum) {
    if (kind == STORE_TERMS || kind == APPLY_WEIGHTS) return;
    vec smaller = v_select(v_less(*max_sum, v_set(TERM_SCALE)), *max_sum, v_zero());
    *max_sum = v_sub(*max_sum, smaller), *residual_sum = v_add(*residual_sum, smaller);
}

FX_INLINE void prefetch_streams(bool rows_in_lanes, chunk_data chunk, int64_t i, int64_t stride,
                                int vectors) {
    const int lanes = v_lanes();
    FX_UNROLL
    for (int j = 0; V_MAX_LANES > 1 && j < vectors; j++) {
        if (!rows_in_lanes && j * lanes * sizeof(real) % FX_CACHE_LINE) continue;
        int64_t index = (uint64_t)(i + j * stride) / (rows_in_lanes ? lanes : 1);
        __builtin_prefetch((const void *)(chunk.read.first + index * chunk.read.step));
        __builtin_prefetch((const void *)(chunk.write.first + index * chunk.write.step), 1);
    }
}

FX_INLINE vec compute_deferred_result(sum_kind kind, chunk_data chunk, int64_t i, int count) {
    return normalize_vector(kind == STORE_TERMS ? FX_SOFTMAX : FX_LOG_SOFTMAX,
                            chunk.deferred_source + i, count, v_set(chunk.deferred_shift),
                            v_set(chunk.deferred_normalizer));
}

// Runs between the loads of x and the stores of terms. Tiles are often a multiple of 4 KB apart, so
// in another order a load would follow a store with the same low address bits, and stall.
FX_INLINE void write_deferred(int vector_count, sum_kind kind, chunk_data chunk, int64_t i) {
    if (!chunk.is_deferred) return;
    FX_UNROLL
    for (int j = 0; j < vector_count; j++, i += v_lanes())
        v_store(chunk.deferred_result + i, compute_deferred_result(kind, chunk, i, v_lanes()));
}

// The macros below add the vectors at offsets i + j * stride to *max_sum and *residual_sum. All the
// loads come first, so that the exponentials can be interleaved.
#define COMPUTE_TERM(j) vec e##j = compute_term(chunk, i + j * stride, v_lanes(), shift);
#define SPLIT_TERM(j)                                                                              \
    store_term(kind, chunk, i + j * stride, v_lanes(), e##j);                                      \
    e##j = split_term(kind, chunk, i + j * stride, v_lanes(), e##j, max_sum);
#define ADD_FOUR(a, b, c, d)                                                                       \
    SPLIT_TERM(a)                                                                                  \
    SPLIT_TERM(b)                                                                                  \
    SPLIT_TERM(c)                                                                                  \
    SPLIT_TERM(d) *residual_sum = v_add(*residual_sum, v_add(v_add(e##a, e##b), v_add(e##c, e##d)));

// `vector_count` is 1, 4 or 8.
FX_INLINE void add_vectors(int vector_count, bool rows_in_lanes, sum_kind kind, chunk_data chunk,
                           int64_t i, int64_t stride, vec shift, vec *max_sum, vec *residual_sum) {
    prefetch_streams(rows_in_lanes, chunk, i, stride, vector_count);
    COMPUTE_TERM(0)
    if (vector_count == 1) {
        write_deferred(vector_count, kind, chunk, i);
        SPLIT_TERM(0)
        *residual_sum = v_add(*residual_sum, e0);
        return;
    }
    COMPUTE_TERM(1) COMPUTE_TERM(2) COMPUTE_TERM(3) if (vector_count == 4) {
        write_deferred(vector_count, kind, chunk, i);
        ADD_FOUR(0, 1, 2, 3)
        return;
    }
    COMPUTE_TERM(4)
    COMPUTE_TERM(5) COMPUTE_TERM(6) COMPUTE_TERM(7) write_deferred(vector_count, kind, chunk, i);
    ADD_FOUR(0, 1, 2, 3)
    ADD_FOUR(4, 5, 6, 7)
}
#undef COMPUTE_TERM
#undef SPLIT_TERM
#undef ADD_FOUR

// Sums `count` consecutive elements, per lane.
FX_INLINE void sum_range(bool rows_in_lanes, sum_kind kind, chunk_data chunk, int64_t count,
                         vec shift, vec *max_sum, vec *residual_sum) {
    const int lanes = v_lanes(), tail_length = rows_in_lanes ? 0 : (int)((uint64_t)count % lanes);
    *max_sum = *residual_sum = v_zero();
    if (!rows_in_lanes && FX_UNLIKELY(count < lanes)) {
        vec term = compute_term(chunk, 0, tail_length, shift);
        store_term(kind, chunk, 0, tail_length, term);
        *residual_sum = split_term(kind, chunk, 0, tail_length, term, max_sum);
        if (chunk.is_deferred)
            v_store_partial(chunk.deferred_result,
                            compute_deferred_result(kind, chunk, 0, tail_length), tail_length);
        return;
    }
    // The last vector overlaps the one before. It is loaded first and stored last, since the output
    // may be the input.
    const int64_t last = count - lanes;
    vec last_term = v_zero(), last_result = v_zero();
    if (tail_length) {
        last_term = compute_term(chunk, last, lanes, shift);
        vec tail = keep_lanes(last_term, lanes - tail_length, lanes, 0);
        *residual_sum = split_term(kind, chunk, last, lanes, tail, max_sum);
        if (chunk.is_deferred) last_result = compute_deferred_result(kind, chunk, last, lanes);
    }
    int64_t i = 0;
#define ADD_VECTORS(vector_count)                                                                  \
    for (; i + vector_count * lanes <= count; i += vector_count * lanes) {                         \
        add_vectors(vector_count, rows_in_lanes, kind, chunk, i, lanes, shift, max_sum,            \
                    residual_sum);                                                                 \
    }
    if (V_INTERLEAVE >= 8) ADD_VECTORS(8)
    ADD_VECTORS(4)
    ADD_VECTORS(1)
#undef ADD_VECTORS
    if (tail_length) {
        store_term(kind, chunk, last, lanes, last_term);
        if (chunk.is_deferred) v_store(chunk.deferred_result + last, last_result);
    }
}

// Sums `length` elements of a panel with one long row in each lane, in sum_range's order.
FX_INLINE void sum_interleaved_rows(sum_kind kind, chunk_data chunk, int64_t length, vec shift,
                                    vec *max_sum, vec *residual_sum) {
    const int lanes = v_lanes(), tail_length = (int)((uint64_t)length % lanes);
    FX_ALIGNED real max_sums[V_MAX_LANES * V_MAX_LANES], residual_sums[V_MAX_LANES * V_MAX_LANES];
    for (int i = 0; i < lanes * lanes; i += lanes)
        v_store(max_sums + i, v_zero()), v_store(residual_sums + i, v_zero());
#define UPDATE_SUMS(begin, end, update)                                                            \
    for (int j = begin; j < (end); j++) {                                                          \
        *max_sum = v_load(max_sums + j * lanes),                                                   \
        *residual_sum = v_load(residual_sums + j * lanes);                                         \
        update;                                                                                    \
        if (kind != STORE_TERMS) v_store(max_sums + j * lanes, *max_sum);                          \
        v_store(residual_sums + j * lanes, *residual_sum);                                         \
    }
#define ADD_VECTORS(vector_count, first, begin, end)                                               \
    UPDATE_SUMS(begin, end,                                                                        \
                add_vectors(vector_count, true, kind, chunk, (first + j) * lanes, lanes * lanes,   \
                            shift, max_sum, residual_sum))
    const int end_sum = (int)fx_min(length, lanes);
    ADD_VECTORS(1, length - end_sum, end_sum - tail_length, end_sum)
    int64_t i = 0;
    for (; V_INTERLEAVE >= 8 && i + 8 * lanes <= length; i += 8 * lanes) ADD_VECTORS(8, i, 0, lanes)
    for (; i + 4 * lanes <= length; i += 4 * lanes) ADD_VECTORS(4, i, 0, lanes)
    for (; i + lanes <= length; i += lanes) ADD_VECTORS(1, i, 0, lanes)
    UPDATE_SUMS(0, lanes, finish_split(kind, max_sum, residual_sum))
#undef ADD_VECTORS
#undef UPDATE_SUMS
    if (kind != STORE_TERMS) v_fold_rows(max_sums, lanes), *max_sum = v_load(max_sums);
    v_fold_rows(residual_sums, lanes), *residual_sum = v_load(residual_sums);
}

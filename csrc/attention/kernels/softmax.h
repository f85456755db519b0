// The online softmax: turns a block's scores into probabilities, relative to the running maximum.
#pragma once

#include "math/exp2.h"
#include "tile.h"

// exp(difference * scale), for difference <= 0 < scale.
FX_INLINE vec compute_probability(vec difference, double scale, bool use_approximate_exp) {
#if FX_BITS == 32
    return v_exp2_nonpositive(difference, (real)(scale * M_LOG2E), use_approximate_exp);
#elif FX_BITS == 64
    // A NaN can hide a row's maximum, and a positive difference would raise the overflow flag.
    return v_exp(v_mul(v_min(v_zero(), difference), v_set(scale)));
#else
    return expl(difference * scale);
#endif
}

#define FOR_EACH_PAIR(X) X(0) X(1) X(2) X(3)

// Replaces `pair_count` pairs of vectors of scores, `stride` apart, and adds them to the sums.
FX_INLINE void store_probabilities(bool use_approximate_exp, int pair_count, real *scores,
                                   int stride, vec row_max, double scale, vec *even_sum,
                                   vec *odd_sum) {
#define PROBABILITY(i)                                                                             \
    compute_probability(v_sub(v_load(scores + (i) * stride), row_max), scale, use_approximate_exp)
#define COMPUTE_PAIR(i)                                                                            \
    const vec even##i = i < pair_count ? PROBABILITY(2 * i) : row_max;                             \
    const vec odd##i = i < pair_count ? PROBABILITY(2 * i + 1) : row_max;
#define STORE_PAIR(i)                                                                              \
    if (i < pair_count) {                                                                          \
        gemm_store_b(scores + 2 * i * stride, scores + (2 * i + 1) * stride, even##i, odd##i);     \
        *even_sum = v_add(*even_sum, even##i), *odd_sum = v_add(*odd_sum, odd##i);                 \
    }
    FOR_EACH_PAIR(COMPUTE_PAIR)
    FOR_EACH_PAIR(STORE_PAIR)
#undef STORE_PAIR
#undef COMPUTE_PAIR
#undef PROBABILITY
}

// Updates row_max and row_sum, sets the block's rescale_factor, and replaces its scores with
// probabilities as gemm_store_b stores them. Every lane of a row must have the same block_max.
// An exp is one long dependency chain, so `pair_count` pairs of vectors, a constant that divides
// the block's range, are interleaved.
FX_INLINE void update_online_softmax(bool use_approximate_exp, int pair_count, int keys_per_vector,
                                     score_block *block, query_tile *tile, double scale) {
    const int stride = keys_per_vector * tile->scores_per_key;
    for (int lane = 0; lane < tile->lane_count; lane += v_lanes()) {
        const vec previous_max = v_load(tile->row_max + lane);
        const vec row_max = v_max(v_load(block->block_max + lane), previous_max);
        // The first block's difference, times a scale over 1, would raise the overflow flag.
        const vec max_change = v_max(v_set(-REAL_MAX * 0x1p-32f), v_sub(previous_max, row_max));
        const vec rescale_factor = compute_probability(max_change, scale, false);
        v_store(tile->row_max + lane, row_max);
        v_store(block->rescale_factor + lane, rescale_factor);

        // Each block is summed from 0, which keeps long rows accurate.
        vec even_sum = v_zero(), odd_sum = v_zero();
        real *scores = block->scores + block->begin * tile->scores_per_key + lane;
        int remaining = block->end - block->begin;
        // The accurate exp's longer chain needs four pairs to fill the pipelines.
        if (pair_count == 2 && !use_approximate_exp)
            for (; remaining >= 8 * keys_per_vector;
                 remaining -= 8 * keys_per_vector, scores += 8 * stride)
                store_probabilities(false, 4, scores, stride, row_max, scale, &even_sum, &odd_sum);
        for (; remaining > 0;
             remaining -= 2 * pair_count * keys_per_vector, scores += 2 * pair_count * stride)
            store_probabilities(use_approximate_exp, pair_count, scores, stride, row_max, scale,
                                &even_sum, &odd_sum);
        v_store(tile->row_sum + lane,
                v_mul_add(v_load(tile->row_sum + lane), rescale_factor, v_add(even_sum, odd_sum)));
    }
}

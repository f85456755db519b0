// Error control for the int16 GEMM: it finds the products that quantization would make too coarse,
// which refinement.h then computes in float32.
//
// The decision for a score depends only on its query and key, and that for a row's PV product only
// on the keys that the row sees.
#pragma once

#include "kv_loader.h"
#include "mask.h"

// The largest allowed standard deviation of a scaled score's error, with precision="fast".
#define MAX_FAST_SCORE_ERROR 7e-4f
// The same for a bfloat16 result. Rounding its probability to bfloat16 would err by 1.7e-3.
#define MAX_BFLOAT16_SCORE_ERROR 1.15e-3f
// The largest allowed ratio of a value row's max_abs, weighted by its probability, to the mean
// magnitude of V's smallest column. Rounding V errs by 40 / A_TRANSPOSED_LIMIT / sqrt(12) of that.
#define MAX_VALUE_RANGE 40.0f
// A row with a larger score is nearly one-hot, so no averaging would hide the rounding of V.
#define MAX_QUANTIZED_ROW_MAX 256.0f

enum { MAX_SAMPLE_KEYS = 64 };

// One tile's error bounds, per lane.
typedef struct {
    // A score is coarse unless its key's scale is under this. NaN if q has no finite scale.
    FX_ALIGNED real key_scale_limit[MAX_LANES];
    real min_key_scale_limit, max_key_scale_limit; // of the rows
    FX_ALIGNED real value_scale_limit[MAX_LANES];
    FX_ALIGNED real value_scale_sum[MAX_LANES]; // weighted by the probabilities
} tile_error_state;

typedef struct {
    int count;
    int64_t keys[MAX_SAMPLE_KEYS];
} key_sample;

// The previous row's sample of V, which the next row often shares. Zero it for each work tile.
typedef struct {
    key_range range;
    const char *mask, *bias;
    key_sample sample;
    real min_column_mean;
} sample_cache;

typedef struct {
    sample_cache samples;
    real max_key_scale; // of the block; NaN if any is
    bool has_nonfinite_value_scale;
    // For each lane of the block.
    FX_ALIGNED real probability_scales[MAX_LANES], probability_multipliers[MAX_LANES];
    FX_ALIGNED real is_pv_coarse[MAX_LANES]; // 1 or 0
} quantization_state;

#if GEMM_IS_QUANTIZED
// A row's probabilities share a scale, as do a key's values, so PV's error is not relative to each
// term. A column that is small where the row attends would lose its accuracy.
FX_INLINE bool should_quantize_values(const fx_problem *problem) { return problem->params->fast; }

FX_INLINE bool is_key_hidden(const query_tile *tile, const fx_work_tile *work, int row,
                             int64_t key) {
    const fx_problem *problem = work->problem;
    return (work->sequence->mask && !tile->mask_rows[row][key * problem->mask.column]) ||
           (work->sequence->bias && is_hidden_by_bias(tile->bias_rows[row], &problem->bias, key));
}

// Most of a row's range, with ends so aligned that neighboring rows share it and its sample.
FX_INLINE key_range get_sample_range(key_range range) {
    const int64_t length = range.end - range.begin;
    const int64_t alignment = length < 16 ? 1 : (int64_t)1 << (61 - __builtin_clzll(length));
    return (key_range){(range.begin + alignment - 1) & -alignment, range.end & -alignment};
}

// The first visible key in each of up to MAX_SAMPLE_KEYS equal parts of `range`.
static void sample_visible_keys(key_sample *sample, const query_tile *tile,
                                const fx_work_tile *work, int row, key_range range) {
    const int64_t stride = fx_divide_up(range.end - range.begin, MAX_SAMPLE_KEYS) | 1;
    sample->count = 0;
    for (int64_t key = range.begin, end; key < range.end; key = end) {
        end = fx_min(key + stride, range.end);
        while (key < end && is_key_hidden(tile, work, row, key)) key++;
        if (key < end) sample->keys[sample->count++] = key;
    }
}

FX_INLINE real find_min_column_sum(fx_type type, const char *const *rows, int row_count, int size) {
    vec negated_min = v_set(-INFINITY);
    for (int column = 0; column < size; column += 4 * V_LANES) {
        vec sums[4] = {0};
        for (int row = 0; row < row_count; row++) {
            FX_UNROLL
            for (int i = 0; i < 4; i++) {
                // The last vectors overlap their predecessors; size is at least V_LANES.
                const ptrdiff_t offset =
                    fx_min(column + i * V_LANES, size - V_LANES) * fx_get_type_size(type);
                sums[i] = v_sub(sums[i], v_abs(v_load_as(type, rows[row] + offset, V_LANES)));
            }
        }
        negated_min = v_max(negated_min, v_max(v_max(sums[0], sums[1]), v_max(sums[2], sums[3])));
    }
    return -v_reduce_max(negated_min);
}

// The mean magnitude of V's smallest column over the sampled keys, or 0 without any.
static real find_min_column_mean(const key_sample *sample, const fx_work_tile *work,
                                 char *staging) {
    const kv_operand values = get_values(work);
    row_list list;
    list.type = values.layout->type;
    for (int64_t i = 0, run_length; i < sample->count; i++)
        list.rows[i] = locate_row(&values, sample->keys[i], 0, &run_length);
    stage_rows(&list, 0, sample->count, values.size, values.size, values.layout->column, staging);
    return DISPATCH_VECTOR_TYPE(list.type, find_min_column_sum, list.rows, sample->count,
                                values.size) /
           (real)fx_max(sample->count, 1);
}

// The row's range must not be empty.
FX_INLINE real get_min_column_mean(sample_cache *cache, const query_tile *tile,
                                   const fx_work_tile *work, int row, char *staging) {
    const key_range range = get_sample_range(get_row_range(tile, row));
    const char *mask = work->sequence->mask ? tile->mask_rows[row] : NULL;
    const char *bias = work->sequence->bias ? tile->bias_rows[row] : NULL;
    if (range.begin != cache->range.begin || range.end != cache->range.end || mask != cache->mask ||
        bias != cache->bias) {
        key_sample sample;
        sample_visible_keys(&sample, tile, work, row, range);
        if (sample.count != cache->sample.count ||
            memcmp(sample.keys, cache->sample.keys, sample.count * sizeof *sample.keys)) {
            cache->min_column_mean = find_min_column_mean(&sample, work, staging);
            cache->sample = sample;
        }
        cache->range = range, cache->mask = mask, cache->bias = bias;
    }
    return cache->min_column_mean;
}

// Follows the packing of the tile's queries. `staging` holds MAX_SAMPLE_KEYS rows of V.
static void set_error_bounds(quantization_state *state, tile_error_state *errors,
                             const query_tile *tile, const fx_work_tile *work, char *staging) {
    const fx_attention_params *params = work->problem->params;
    const real max_error = (params->fast ? MAX_FAST_SCORE_ERROR : MAX_BFLOAT16_SCORE_ERROR) /
                           (real)fabs(params->scale);
    for (int lane = 0; lane < tile->lane_count; lane++) {
        // Rounding errors are uniform, with variance 1/12. K's meet q, and q's meet K's integers.
        const real step = tile->q.scales[lane] * A_NORM_LIMIT;
        const real limit = max_error / sqrtf((tile->q.squared_norms[lane] + step * step) / 12);
        errors->key_scale_limit[lane] = (limit < REAL_MAX ? limit : REAL_MAX) + step * 0;
        errors->value_scale_sum[lane] = 0;
        errors->value_scale_limit[lane] = INFINITY;
    }
    real min_limit = REAL_MAX, max_limit = 0;
    for (int row = 0; row < tile->row_count; row++) {
        const real limit = errors->key_scale_limit[row] > 0 ? errors->key_scale_limit[row] : 0;
        min_limit = limit < min_limit ? limit : min_limit;
        max_limit = limit > max_limit ? limit : max_limit;
    }
    // Unused lanes must not keep the scores of a panel that the int16 GEMM skips.
    for (int lane = tile->row_count; lane < tile->lane_count; lane++)
        errors->key_scale_limit[lane] = 0;
    errors->min_key_scale_limit = min_limit, errors->max_key_scale_limit = max_limit;
    if (!should_quantize_values(work->problem)) return;
    for (int row = 0; row < tile->row_count; row++)
        if (tile->key_begin[row] < tile->key_end[row])
            errors->value_scale_limit[row] =
                MAX_VALUE_RANGE / A_TRANSPOSED_LIMIT *
                get_min_column_mean(&state->samples, tile, work, row, staging);
}

// Scales are not negative, so their bits order them, and NaN comes last.
FX_INLINE real find_max_scale(const real *scales, int begin, int end) {
    uint32_t max_bits = 0;
    for (int i = begin; i < end; i++)
        max_bits = fx_float_to_bits(scales[i]) > max_bits ? fx_float_to_bits(scales[i]) : max_bits;
    return fx_bits_to_float(max_bits);
}

FX_INLINE bool is_any_score_coarse(const tile_error_state *errors, real max_key_scale) {
    return !(max_key_scale < errors->min_key_scale_limit);
}

// For the MR keys that have `key_scales`.
FX_INLINE bool is_any_score_accurate(const tile_error_state *errors, const real *key_scales) {
    bool is_accurate = false;
    for (int i = 0; i < GEMM_MR; i++) is_accurate |= key_scales[i] < errors->max_key_scale_limit;
    return is_accurate;
}

// Chooses the scales of the block's probabilities, and finds the rows that V's rounding would
// dominate. Returns their count. A row that reads an infinite scale gets a NaN row_sum.
FX_NOINLINE int measure_probabilities(quantization_state *state, tile_error_state *errors,
                                      const score_block *block, query_tile *tile,
                                      const real *value_scales, real deferred_scale) {
    bool is_any_coarse = false;
    for (int lane = 0; lane < tile->lane_count; lane += V_LANES) {
        vec sum, max;
#define MEASURE(may_be_infinite)                                                                   \
    gemm_measure_b(may_be_infinite, block->scores + lane, tile->scores_per_key, block->begin,      \
                   block->end, value_scales, &sum, &max)
        if (state->has_nonfinite_value_scale) MEASURE(true);
        else MEASURE(false);
#undef MEASURE
        const vec scale = gemm_get_b_scale(sum, max);
        v_store(state->probability_scales + lane, scale);
        v_store(state->probability_multipliers + lane, v_div(v_set(1), scale));

        const vec limit = v_load(errors->value_scale_limit + lane);
        const vec row_sum = v_load(tile->row_sum + lane);
        const vec previous_sum =
            v_mul(v_load(errors->value_scale_sum + lane), v_load(block->rescale_factor + lane));
        const vec total = v_add(previous_sum, sum);
        const vec row_max = v_load(tile->row_max + lane);
        vec flag = v_select(v_less(limit, max), v_set(1), v_zero());
        flag = v_select(v_less(v_mul(limit, row_sum), total), v_set(1), flag);
        flag = v_select(v_less(v_set(MAX_QUANTIZED_ROW_MAX / deferred_scale), row_max), v_set(1),
                        flag);
        const vmask is_coarse = v_less(v_zero(), flag);
        is_any_coarse |= v_any(is_coarse);
        v_store(state->is_pv_coarse + lane, flag);
        v_store(errors->value_scale_sum + lane, v_select(is_coarse, previous_sum, total));
        v_store(tile->row_sum + lane, v_select(v_equal(sum, v_set(INFINITY)), v_set(NAN), row_sum));
    }
    int coarse_count = 0;
    for (int row = 0; is_any_coarse && row < tile->row_count; row++)
        coarse_count += state->is_pv_coarse[row] != 0;
    return coarse_count;
}

FX_NOINLINE void quantize_probabilities(const quantization_state *state, score_block *block,
                                        const query_tile *tile, const real *value_scales) {
    for (int lane = 0; lane < tile->lane_count; lane += V_LANES) {
#define QUANTIZE(may_be_infinite)                                                                  \
    gemm_quantize_b(may_be_infinite, block->scores + lane, tile->scores_per_key, block->begin,     \
                    block->end, value_scales, v_load(state->probability_multipliers + lane))
        if (state->has_nonfinite_value_scale) QUANTIZE(true);
        else QUANTIZE(false);
#undef QUANTIZE
    }
}
#endif

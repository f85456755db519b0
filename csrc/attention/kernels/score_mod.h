// Turns q.k into final scores: scale, softcap, ALiBi, bias and mask, in that order.
#pragma once

#include "gemm/pack.h"
#include "kv_loader.h"
#include "math/tanh.h"

// One block of the bias.
typedef struct {
    real *values; // in the scores' layout
    char *staging;
} bias_block;

FX_INLINE bias_block allocate_bias_block(fx_arena *arena) {
    real *values =
        fx_allocate_from_arena(arena, (BLOCK_KEYS + V_MAX_LANES) * MAX_LANES * sizeof(real));
    return (bias_block){values, allocate_staging(arena, MAX_LANES, BLOCK_KEYS)};
}

// Keys past the tile's last are masked, and keep whatever the buffer holds.
FX_NOINLINE void load_bias_block(const bias_block *bias, const score_block *block,
                                 const query_tile *tile, const fx_layout *layout) {
    const int key_count =
        (int)fx_min(block->end, tile->key_range_union.end - block->first_key) - block->begin;
    row_list list;
    list.type = layout->type;
    for (int row = 0; row < tile->row_count; row++)
        list.rows[row] = tile->bias_rows[row] + (block->first_key + block->begin) * layout->column;
    stage_rows(&list, 0, tile->row_count, key_count, key_count, layout->column, bias->staging);
    transpose_rows(list.type, list.rows, tile->row_count, key_count,
                   bias->values + block->begin * tile->scores_per_key, tile->scores_per_key);
}

typedef struct {
    bool scale, softcap, alibi, bias, mask;
} score_mods;

FX_INLINE score_mods get_score_mods(const score_block *block, const fx_work_tile *work) {
    const fx_attention_params *params = work->problem->params;
    return (score_mods){.scale = work->problem->modifies_scores,
                        .softcap = params->softcap,
                        .alibi = params->alibi_slopes,
                        .bias = work->sequence->bias,
                        .mask = block->needs_mask};
}

// Modifies the block's scores in place, and sets its block_max. `bias` is in the scores' layout.
// Constant `mods` and `keys_per_vector` leave a loop with no branches.
FX_INLINE void apply_score_mods(score_mods mods, int keys_per_vector, score_block *block,
                                const query_tile *tile, const real *bias,
                                const fx_attention_params *params) {
    const int scores_per_key = tile->scores_per_key, end = block->end;
    const vec hidden = v_set(-INFINITY), softcap = v_set((real)params->softcap);
    const vec scale = v_set((real)(mods.softcap ? params->scale / params->softcap : params->scale));
    // Fused, the product cannot overflow before a bias cancels it.
    const bool fuses_scale = mods.bias && !mods.softcap && !mods.alibi;

    for (int first_lane = 0; first_lane < tile->lane_count; first_lane += v_lanes()) {
        // Each lane's bit within a word, and its query's and key's offsets from the block's start.
        real_bits lane_bits[V_MAX_LANES];
        real query_offsets[V_MAX_LANES], key_offsets[V_MAX_LANES];
        for (int lane = 0; lane < v_lanes(); lane++) {
            const int key = keys_per_vector > 1 ? lane >> __builtin_ctz(scores_per_key) : 0;
            lane_bits[lane] = (real_bits)1 << key;
            if (mods.alibi)
                query_offsets[lane] = (real)(tile->position[first_lane + lane] - block->first_key);
            key_offsets[lane] = (real)(block->begin + key);
        }
        const vec query_offset = mods.alibi ? v_load(query_offsets) : v_zero();
        const vec slope = mods.alibi ? v_load(tile->negated_alibi_slope + first_lane) : v_zero();
        vec key_offset = v_load(key_offsets), block_max = hidden;

        for (int key = block->begin; key < end;) {
            const vec word = v_load((const real *)block->visible[key / WORD_KEYS] + first_lane);
            vec bit = v_shift_left(v_load((const real *)lane_bits), key % WORD_KEYS);
            const int word_end = (int)fx_min(end, (key | (WORD_KEYS - 1)) + 1);
            ptrdiff_t index = key * scores_per_key + first_lane;
            FX_UNROLL_BY(4)
            for (; key < word_end;
                 key += keys_per_vector, index += keys_per_vector * scores_per_key) {
                vec score = v_load(block->scores + index);
                if (mods.scale && !fuses_scale) score = v_mul(score, scale);
                if (mods.softcap) score = v_mul(v_tanh(score), softcap);
                if (mods.alibi) {
                    score = v_mul_add(v_abs(v_sub(query_offset, key_offset)), slope, score);
                    key_offset = v_add(key_offset, v_set((real)keys_per_vector));
                }
                if (mods.bias) {
                    const vec term = v_load(bias + index);
                    score = fuses_scale ? v_fma(score, scale, term) : v_add(score, term);
                    score = v_select(v_equal(term, hidden), hidden, score);
                }
                if (mods.mask) {
                    score = v_select(v_test_bits(word, bit), score, hidden);
                    bit = v_shift_left(bit, keys_per_vector);
                }
                v_store(block->scores + index, score);
                block_max = v_max(block_max, score);
            }
        }
        v_store(block->block_max + first_lane, block_max);
    }
}

FX_INLINE void clear_block_max(score_block *block, int lane_count) {
    for (int lane = 0; lane < lane_count; lane += v_lanes())
        v_store(block->block_max + lane, v_set(-INFINITY));
}

// Raises block_max to the scores of the block's keys before `end`, a multiple of 4.
FX_INLINE void raise_block_max(score_block *block, int lane_count, int end) {
    for (int lane = 0; lane < lane_count; lane += v_lanes()) {
        vec max = v_load(block->block_max + lane);
        for (int key = block->begin; key < end; key += 4) {
#define SCORE(i) v_load(block->scores + (key + i) * lane_count + lane)
            max = v_max(max, v_max(v_max(SCORE(0), SCORE(1)), v_max(SCORE(2), SCORE(3))));
#undef SCORE
        }
        v_store(block->block_max + lane, max);
    }
}

// Masking alone. It skips the leading keys that every row sees, as before a causal diagonal.
FX_INLINE void mask_prefill_scores(score_block *block, const query_tile *tile,
                                   const fx_work_tile *work) {
    const key_range common = tile->key_range_intersection;
    const int begin = block->begin;
    if (!work->sequence->mask && common.begin <= block->first_key + begin)
        block->begin = (int)fx_clamp(common.end - block->first_key, begin, block->end) & -4;
    apply_score_mods((score_mods){.mask = true}, 1, block, tile, NULL, work->problem->params);
    const int first_masked_key = block->begin;
    block->begin = begin;
    raise_block_max(block, tile->lane_count, first_masked_key);
}

// apply_score_mods for one key to a vector, with a specialized loop for each common option alone.
FX_NOINLINE void modify_prefill_scores(score_block *block, const query_tile *tile,
                                       const fx_work_tile *work, const bias_block *bias) {
    const score_mods mods = get_score_mods(block, work);
    if (mods.bias) load_bias_block(bias, block, tile, &work->problem->bias);
#define APPLY(...)                                                                                 \
    apply_score_mods(__VA_ARGS__, 1, block, tile, bias->values, work->problem->params)
#define IS_ONLY(option) !memcmp(&mods, &(score_mods){.scale = true, .option = true}, sizeof mods)
    if (FX_BITS > 32) APPLY(mods);
    else if (!mods.scale) mask_prefill_scores(block, tile, work);
    else if (IS_ONLY(bias)) APPLY((score_mods){.scale = true, .bias = true});
    else if (IS_ONLY(alibi)) APPLY((score_mods){.scale = true, .alibi = true});
    else APPLY(mods);
#undef IS_ONLY
#undef APPLY
}

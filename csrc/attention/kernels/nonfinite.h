// Scores that overflowed, and values that are infinite or NaN.
//
// In the PV GEMM a probability of 0 would spread such a value to every row. So it is replaced by 0
// there, summed apart for the rows that see it, and added to their partial results.
#pragma once

#include "kv_loader.h"
#include "mask.h"

// Returns the checksum of the unmodified scores. In the decode layout, it also sets block_max.
FX_INLINE vec scan_scores(score_block *block, const query_tile *tile) {
    vec sum = v_zero(), max = v_set(-INFINITY);
    for (int i = block->begin * tile->scores_per_key; i < block->end * tile->scores_per_key;
         i += 2 * v_lanes()) {
        const vec first = v_load(block->scores + i), second = v_load(block->scores + i + v_lanes());
        sum = v_add(sum, v_add(first, second)), max = v_max(max, v_max(first, second));
    }
    v_store(block->block_max, max);
    return sum;
}

// A q.k that overflowed to infinity may have a finite true value. As NaN, it makes the rows that
// see it non-finite, and those are recomputed with a wider exponent range. `checksum` is a sum in
// which each of the block's q.k appears.
FX_INLINE void mark_overflowed_scores(score_block *block, const query_tile *tile, vec checksum) {
    if (!FX_UNLIKELY(!v_all_less(v_abs(checksum), v_set(INFINITY)))) return;
    for (int i = block->begin * tile->scores_per_key; i < block->end * tile->scores_per_key;
         i += v_lanes()) {
        const vec score = v_load(block->scores + i);
        v_store(block->scores + i, v_mul_add(score, v_zero(), score));
    }
}

typedef struct {
    uint32_t words[BLOCK_WORDS];
} key_set;

// Buffers hold rows of `stride` reals, with 0 in place of each finite value.
typedef struct {
    int stride, max_tile_rows;
    key_set keys;      // of the block, whose value rows are not finite
    real *key_values;  // a row for each of those keys
    key_set last_keys; // those that the last row saw, which the next row often shares
    real *last_sum;    // of their rows
    bool *row_has_sum; // for each row of each tile
    real *row_sums;
} nonfinite_state;

FX_INLINE void allocate_nonfinite_state(nonfinite_state *state, fx_arena *arena, int value_size,
                                        int tile_count, int max_tile_rows) {
    const int stride = round_up_to_lanes(value_size), row_count = tile_count * max_tile_rows;
    bool *row_has_sum = fx_allocate_from_arena(arena, row_count);
    real *rows = (real *)allocate_staging(arena, BLOCK_KEYS + 1 + row_count, stride);
    if (!state) return;
    state->stride = stride, state->max_tile_rows = max_tile_rows, state->row_has_sum = row_has_sum;
    state->key_values = rows, state->last_sum = rows + BLOCK_KEYS * stride;
    state->row_sums = state->last_sum + stride;
}

FX_INLINE void clear_nonfinite_sums(nonfinite_state *state, int tile_count) {
    memset(state->row_has_sum, false, tile_count * state->max_tile_rows);
}

FX_INLINE vmask v_is_finite(vec x) { return v_less(v_abs(x), v_set(INFINITY)); }

FX_INLINE bool is_finite_row(fx_type type, const char *row, int size) {
    const int lanes = v_lanes(), type_size = fx_get_type_size(type);
    vec sum = v_zero();
    int i = 0;
    for (; i + lanes <= size; i += lanes)
        sum = v_add(sum, v_mul(v_load_as(type, row + i * type_size, lanes), v_zero()));
    if (i < size) sum = v_add(sum, v_mul(v_load_as(type, row + i * type_size, size - i), v_zero()));
    return v_all_less(sum, v_set(1));
}

FX_INLINE void remove_nonfinite_values_as(fx_type type, nonfinite_state *state, kv_block *kv,
                                          int size) {
    const int lanes = v_lanes(), type_size = fx_get_type_size(type);
    char *staging = kv->value_staging;
    for (int key = kv->begin; key < kv->end; key++, staging += size * type_size) {
        const char *row = kv->values.rows[key];
        if (is_finite_row(type, row, size)) continue;
#define SEPARATE(count)                                                                            \
    {                                                                                              \
        const vec x = v_load_as(type, row + i * type_size, count);                                 \
        const vec nonfinite = v_select(v_is_finite(x), v_zero(), x);                               \
        v_store_as(type, staging + i * type_size, v_select(v_is_finite(x), x, v_zero()), count);   \
        v_store(state->key_values + key * state->stride + i, nonfinite);                           \
    }
        int i = 0;
        for (; i + lanes <= size; i += lanes) SEPARATE(lanes)
        if (i < size) SEPARATE(size - i)
#undef SEPARATE
        kv->values.rows[key] = staging;
        state->keys.words[key / WORD_KEYS] |= 1u << key % WORD_KEYS;
    }
}

// Replaces each non-finite row of the block's V with a finite copy in the staging buffer.
FX_NOINLINE void remove_nonfinite_values(nonfinite_state *state, kv_block *kv, int size) {
    state->keys = state->last_keys = (key_set){0};
    memset(state->last_sum, 0, state->stride * sizeof(real));
    DISPATCH_VECTOR_TYPE(kv->values.type, remove_nonfinite_values_as, state, kv, size);
}

FX_INLINE void add_row(real *to, const real *from, int size) {
    for (int i = 0; i < size; i += v_lanes())
        v_store(to + i, v_add(v_load(to + i), v_load(from + i)));
}

// The row's visible keys among `keys`. A visible key's score may be -inf too, so the scores cannot
// tell. `bias` has their layout, or is NULL.
FX_INLINE key_set select_visible_keys(key_set keys, const score_block *block,
                                      const query_tile *tile, const real *bias, int row) {
    for (int word = 0; word < BLOCK_WORDS; word++) {
        const int first = word * WORD_KEYS;
        uint32_t bits = keys.words[word] & get_bit_range(block->begin - first, block->end - first);
        if (bits && block->needs_mask) bits &= (uint32_t)block->visible[word][row];
        for (uint32_t rest = bits; bias && rest; rest &= rest - 1)
            if (bias[(first + __builtin_ctz(rest)) * tile->scores_per_key + row] == -INFINITY)
                bits &= ~(rest & -rest);
        keys.words[word] = bits;
    }
    return keys;
}

// Adds the block's removed values to the sums of the rows that see them.
FX_NOINLINE void accumulate_nonfinite_values(nonfinite_state *state, const score_block *block,
                                             query_tile *tile, int tile_index, const real *bias) {
    const int stride = state->stride;
    for (int row = 0; row < tile->row_count; row++) {
        const key_set keys = select_visible_keys(state->keys, block, tile, bias, row);
        uint32_t any_key = 0, dropped_keys = 0;
        for (int word = 0; word < BLOCK_WORDS; word++)
            any_key |= keys.words[word],
                dropped_keys |= state->last_keys.words[word] & ~keys.words[word];
        if (!any_key) continue;
        if (GEMM_IS_QUANTIZED) { // its error bounds assume finite values
            tile->row_sum[row] = NAN;
            continue;
        }
        if (dropped_keys) {
            state->last_keys = (key_set){0};
            memset(state->last_sum, 0, stride * sizeof(real));
        }
        for (int word = 0; word < BLOCK_WORDS; word++)
            for (uint32_t rest = keys.words[word] & ~state->last_keys.words[word]; rest;
                 rest &= rest - 1)
                add_row(state->last_sum,
                        state->key_values + (word * WORD_KEYS + __builtin_ctz(rest)) * stride,
                        stride);
        state->last_keys = keys;

        const int index = tile_index * state->max_tile_rows + row;
        real *sum = state->row_sums + index * stride;
        if (state->row_has_sum[index]) add_row(sum, state->last_sum, stride);
        else memcpy(sum, state->last_sum, stride * sizeof(real));
        state->row_has_sum[index] = true;
    }
}

// Adds those sums to a tile's finished partial results, which are `length` reals apart.
FX_NOINLINE void add_nonfinite_sums(const nonfinite_state *state, const query_tile *tile,
                                    int tile_index, int size, real *partials, int length) {
    for (int row = 0; row < tile->row_count; row++, partials += length) {
        const int index = tile_index * state->max_tile_rows + row;
        if (!state->row_has_sum[index]) continue;
        // A row that has also overflowed stays unmarked, so that it is recomputed.
        partials[length + FX_HAS_NONFINITE_VALUES] =
            is_finite_row(REAL_TYPE, (const char *)partials, size);
        for (int i = 0; i < size; i++) partials[i] += state->row_sums[index * state->stride + i];
    }
}

// Further keys cannot change such a tile.
FX_INLINE bool are_all_rows_nan(const query_tile *tile) {
    int row = 0;
    while (row < tile->row_count && isnan(tile->row_sum[row])) row++;
    return row == tile->row_count;
}

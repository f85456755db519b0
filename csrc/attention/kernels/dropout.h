// Dropout on a block of probabilities, in the prefill layout. The mask is never stored.
#pragma once

#include "math/dropout_hash.h"
#include "tile.h"

// The halves of each lane's row hash.
typedef struct {
    FX_ALIGNED uint32_t low[MAX_LANES];
    FX_ALIGNED uint32_t high[MAX_LANES];
} dropout_rows;

// For the tile that starts at the work's `first_row`.
FX_INLINE void hash_dropout_rows(dropout_rows *rows, const query_tile *tile,
                                 const fx_work_tile *work, int first_row) {
    fx_row_cursor cursor = fx_seek_row(work, first_row);
    for (int lane = 0; lane < tile->lane_count; lane++, fx_advance_row(&cursor)) {
        const uint64_t hash =
            hash_dropout_row(work->problem->params->dropout_seed, work->sequence->batch_index,
                             cursor.head, cursor.query);
        rows->low[lane] = (uint32_t)hash, rows->high[lane] = (uint32_t)(hash >> 32);
    }
}

// The factor of a score is 0 if it is dropped, and otherwise 1 / (1 - dropout_p). If `multiplies`,
// a constant, this multiplies `values` by the factors; otherwise it stores them there. `values` has
// the scores' layout.
FX_INLINE void apply_dropout(bool multiplies, real *restrict values,
                             const dropout_rows *restrict rows, const score_block *block,
                             int lane_count, const fx_attention_params *params) {
    const real scale = params->dropout_p < 1 ? (real)(1 / (1 - params->dropout_p)) : 0;
    const int32_t threshold = get_dropout_threshold(params->dropout_p);
    const uint32_t salt = get_dropout_key_salt(params->dropout_seed, block->first_key);
    const int begin = block->begin, end = block->end;
    uint32_t key_hashes[BLOCK_KEYS];
    for (int key = begin; key < end; key++)
        key_hashes[key] = hash_dropout_key(salt, (uint32_t)block->first_key + key);

    for (int first = 0; first < lane_count; first += v_lanes()) {
        const uint32_t *low = rows->low + first, *high = rows->high + first;
        for (ptrdiff_t key = begin; key < end; key++) {
            real *to = values + key * lane_count + first;
            FX_UNROLL_BY(1) // so that this is the loop that the compiler vectorizes
            for (int lane = 0; lane < v_lanes(); lane++) {
                const real factor =
                    hash_dropout_score(low[lane], high[lane], key_hashes[key]) > threshold ? scale
                                                                                           : 0;
                to[lane] = multiplies ? to[lane] * factor : factor;
            }
        }
    }
}

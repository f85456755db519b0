// A tile's prologue and epilogue: its per-row state before the first block and after the last.
#pragma once

#include "kv_loader.h"
#include "mask.h"

// Initializes the tile of `row_count` rows from the work's `first_row` on. `queries` receives their
// rows of q, in a form that the GEMM layer can read; `staging` holds any copies.
FX_INLINE void begin_tile(query_tile *tile, const fx_work_tile *work, int first_row, int row_count,
                          int scores_per_key, row_list *queries, char *staging) {
    const fx_problem *problem = work->problem;
    const fx_sequence *sequence = work->sequence;
    const double *slopes = problem->params->alibi_slopes;
    tile->row_count = row_count;
    tile->scores_per_key = scores_per_key;
    tile->lane_count = (int)fx_max(scores_per_key, v_lanes());
    tile->keys_per_vector =
        scores_per_key < v_lanes() ? v_lanes() >> __builtin_ctz(scores_per_key) : 1;
    tile->has_output = false;

    const fx_layout q = problem->q;
    queries->type = q.type;
    fx_row_cursor cursor = fx_seek_row(work, first_row);
    for (int row = 0; row < row_count; row++, fx_advance_row(&cursor)) {
        queries->rows[row] = sequence->q + fx_get_row_offset(&q, &cursor);
        tile->position[row] = sequence->q_offset + cursor.query;
    }
    if (sequence->mask || sequence->bias || slopes) {
        cursor = fx_seek_row(work, first_row);
        for (int row = 0; row < row_count; row++, fx_advance_row(&cursor)) {
            if (sequence->mask)
                tile->mask_rows[row] = sequence->mask + fx_get_row_offset(&problem->mask, &cursor);
            if (sequence->bias)
                tile->bias_rows[row] = sequence->bias + fx_get_row_offset(&problem->bias, &cursor);
            if (slopes) tile->negated_alibi_slope[row] = (real)-slopes[cursor.head];
        }
    }
    for (int lane = row_count; slopes && lane < tile->lane_count; lane++) {
        const int source = lane < scores_per_key ? 0 : lane - scores_per_key;
        tile->position[lane] = tile->position[source];
        tile->negated_alibi_slope[lane] = tile->negated_alibi_slope[source];
    }
    // A finite initial maximum keeps -inf minus -inf out of the softmax.
    for (int lane = 0; lane < tile->lane_count; lane += v_lanes()) {
        v_store(tile->row_max + lane, v_set(-REAL_MAX));
        v_store(tile->row_sum + lane, v_zero());
    }
    compute_key_ranges(tile, work);
    stage_rows(queries, 0, row_count, problem->head_size, gemm_get_source_size(problem->head_size),
               q.column, staging);
}

// Stores row_max and row_sum in the tile's partial results, which are `length` reals apart, and
// zeros the outputs of a tile that saw no block.
FX_INLINE void end_tile(const query_tile *tile, bool detects_overflow, real *partials, int length) {
    if (!tile->has_output) memset(partials, 0, tile->row_count * length * sizeof(real));
    for (int row = 0; row < tile->row_count; row++, partials += length) {
        real row_sum = tile->row_sum[row];
        for (int lane = row + tile->scores_per_key; lane < tile->lane_count;
             lane += tile->scores_per_key)
            row_sum += tile->row_sum[lane];
        // A row that sees keys has a positive sum, unless its scores all overflowed.
        if (detects_overflow && row_sum == 0 && tile->key_begin[row] < tile->key_end[row])
            row_sum = NAN;
        partials[length + FX_HAS_NONFINITE_VALUES] = 0;
        partials[length + FX_ROW_MAX] = tile->row_max[row];
        partials[length + FX_ROW_SUM] = row_sum;
    }
}

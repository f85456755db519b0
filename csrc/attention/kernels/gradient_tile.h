// A backward tile's prologue and epilogue: packing q and dout, the rows' statistics, and dq.
#pragma once

#include "attention/backward.h"
#include "dropout.h"
#include "nonfinite.h"
#include "query_loader.h"

// A probability is exp((score - base.row_max) * deferred_scale) * normalizer.
typedef struct {
    query_tile base; // its output accumulator holds dq
    int first_row;   // in the group
    gemm_packed_b dout;
    FX_ALIGNED real normalizer[MAX_LANES];
    FX_ALIGNED real delta[MAX_LANES]; // dout . out
    bool needs_renormalizing[MAX_LANES], any_needs_renormalizing;
    double sink_probabilities[MAX_LANES]; // of the renormalized rows
    // A row that sees keys has a NaN lse, or a non-finite out or dout. Its non-finite gradients are
    // then no sign of overflow.
    bool is_nonfinite[MAX_LANES], any_nonfinite;
    dropout_rows dropout;
} gradient_tile;

// The columns in the panel that starts at `column`, of rows that have `size` columns in whole
// vectors. Two panels of two vectors are faster than one of three and one of one.
FX_INLINE int get_panel_width(int column, int size) {
    const int remaining = size - column;
    return remaining == 4 * v_lanes() ? 2 * v_lanes() : (int)fx_min(remaining, gemm_get_nr());
}

// A group's rows of q or dout as a GEMM's B, with k along the rows. The panel that starts at
// `column` is at data + column * max_rows, and its rows are get_panel_width() apart.
typedef struct {
    real *data;
    int size, max_rows; // size is whole vectors
} row_panels;

// `source` is NULL for a row of zeros.
FX_INLINE void store_panel_row(const row_panels *panels, int row, const real *source) {
    for (int column = 0, width; column < panels->size; column += width) {
        width = get_panel_width(column, panels->size);
        real *to = panels->data + column * panels->max_rows + row * width;
        for (int i = 0; i < width; i += v_lanes())
            v_store(to + i, source ? v_load(source + column + i) : v_zero());
    }
}

// Buffers that a tile's prologue may overwrite.
typedef struct {
    char *first_staging, *second_staging; // each for a tile of the longer rows
    real *first_row, *second_row;
} tile_scratch;

// Lists and stages the tile's rows of an operand that has value_size columns.
FX_INLINE void load_output_rows(row_list *list, const gradient_tile *tile, const fx_work_tile *work,
                                const char *base, const fx_layout *layout, char *staging) {
    const int size = work->problem->value_size;
    fx_row_cursor cursor = fx_seek_row(work, tile->first_row);
    list->type = layout->type;
    for (int row = 0; row < tile->base.row_count; row++, fx_advance_row(&cursor))
        list->rows[row] = base + fx_get_row_offset(layout, &cursor);
    stage_rows(list, 0, tile->base.row_count, size, size, layout->column, staging);
}

// Sets row_max and the normalizer from the lse, or else flags the row.
FX_INLINE void load_row_statistics(gradient_tile *tile, const fx_work_tile *work) {
    query_tile *base = &tile->base;
    const double scale = work->problem->deferred_scale;
    tile->any_needs_renormalizing = false;
    fx_row_cursor cursor = fx_seek_row(work, tile->first_row);
    for (int row = 0; row < base->row_count; row++, fx_advance_row(&cursor)) {
        const double lse = fx_load_lse(work, &cursor);
        const bool is_empty = base->key_begin[row] >= base->key_end[row];
        tile->any_needs_renormalizing |= tile->needs_renormalizing[row] =
            fabs(lse) > FX_MAX_RELIABLE_LSE && !is_empty;
        tile->is_nonfinite[row] = isnan(lse) && !is_empty;
        base->row_max[row] = is_empty || tile->needs_renormalizing[row] ? 0 : (real)(lse / scale);
        // exp of the tiny amount that rounding took from row_max.
        tile->normalizer[row] = is_empty ? 0 : (real)(1 + (base->row_max[row] * scale - lse));
    }
    for (int lane = base->row_count; lane < base->lane_count; lane++)
        base->row_max[lane] = tile->normalizer[lane] = tile->delta[lane] = 0;
}

// A row of zeros stands in for a non-finite one, whose product with a hidden score's 0 would be
// NaN. Returns whether the row is finite.
FX_INLINE bool pack_finite_row(const row_panels *panels, int row, const real *source) {
    const bool is_finite = is_finite_row(REAL_TYPE, (const char *)source, panels->size);
    store_panel_row(panels, row, is_finite ? source : NULL);
    return is_finite;
}

FX_NOINLINE void begin_gradient_tile(gradient_tile *tile, const fx_backward_work *work,
                                     int first_row, const row_panels *q_panels,
                                     const row_panels *dout_panels, const tile_scratch *scratch) {
    const fx_work_tile *rows = &work->tile;
    const fx_problem *problem = rows->problem;
    query_tile *base = &tile->base;
    const int row_count = (int)fx_min(rows->tile_rows, rows->row_count - first_row);
    tile->first_row = first_row;
    tile->any_nonfinite = false;
    row_list list, outputs;
    begin_tile(base, rows, first_row, row_count, round_up_to_lanes(row_count), &list,
               scratch->first_staging);
    load_row_statistics(tile, rows);
    if (problem->params->dropout_p) hash_dropout_rows(&tile->dropout, base, rows, first_row);

    base->q.ldb = tile->dout.ldb = base->lane_count;
    gemm_pack_b(&base->q, &list, row_count, problem->head_size, NULL);
    for (int row = 0; row < row_count; row++) {
        widen_row(list.type, list.rows[row], problem->head_size, scratch->first_row);
        pack_finite_row(q_panels, first_row + row, scratch->first_row);
    }

    load_output_rows(&list, tile, rows, work->gradients->dout, &problem->dout,
                     scratch->first_staging);
    load_output_rows(&outputs, tile, rows, rows->sequence->out, &problem->out,
                     scratch->second_staging);
    gemm_pack_b(&tile->dout, &list, row_count, problem->value_size, NULL);
    for (int row = 0; row < row_count; row++) {
        widen_row(list.type, list.rows[row], problem->value_size, scratch->first_row);
        widen_row(outputs.type, outputs.rows[row], problem->value_size, scratch->second_row);
        const bool sees_keys = base->key_begin[row] < base->key_end[row];
        const bool has_finite_dout =
            pack_finite_row(dout_panels, first_row + row, scratch->first_row);
        vec sum = v_zero();
        for (int i = 0; i < dout_panels->size; i += v_lanes())
            sum = v_mul_add(v_load(scratch->first_row + i), v_load(scratch->second_row + i), sum);
        tile->delta[row] = sees_keys ? v_reduce_sum(sum) : 0;
        if (!isfinite(tile->delta[row]))
            tile->is_nonfinite[row] |=
                !has_finite_dout ||
                !is_finite_row(REAL_TYPE, (const char *)scratch->second_row, dout_panels->size);
        tile->any_nonfinite |= tile->is_nonfinite[row];
    }
}

// to += factor * from, for `size` columns; `from` is padded to whole vectors. Returns `checksum`,
// made NaN in the lanes where a finite `to` stops being finite.
FX_INLINE vec add_scaled_row(real *to, const real *from, real factor, int size, vec checksum) {
#define ADD(count)                                                                                 \
    {                                                                                              \
        const vec previous = v_load_partial(to + i, count);                                        \
        const vec sum = v_mul_add(v_load_partial(from + i, count), v_set(factor), previous);       \
        const vmask was_finite = v_equal(v_sub(previous, previous), v_zero());                     \
        v_store_partial(to + i, sum, count);                                                       \
        checksum = v_add(checksum, v_select(was_finite, v_sub(sum, sum), v_zero()));               \
    }
    int i = 0;
    for (; i + v_lanes() <= size; i += v_lanes()) ADD(v_lanes())
    if (i < size) ADD(size - i)
#undef ADD
    return checksum;
}

// Adds the tile's dq to the array. `buffer` holds a tile of rows. Returns a checksum as above.
FX_NOINLINE real add_query_gradients(const gradient_tile *tile, const fx_backward_work *work,
                                     real *buffer) {
    const fx_problem *problem = work->tile.problem;
    const query_tile *base = &tile->base;
    if (!base->has_output) return 0;
    const int stride = round_up_to_lanes(problem->head_size);
    transpose_to_rows(base->output_accumulator, base->lane_count, base->row_count,
                      problem->head_size, buffer, stride);
    vec checksum = v_zero();
    fx_row_cursor cursor = fx_seek_row(&work->tile, tile->first_row);
    for (int row = 0; row < base->row_count; row++, fx_advance_row(&cursor)) {
        const vec updated = add_scaled_row(
            (real *)(work->gradients->dq + fx_get_row_offset(&problem->dq, &cursor)),
            buffer + row * stride, (real)problem->params->scale, problem->head_size, checksum);
        if (!tile->is_nonfinite[row]) checksum = updated;
    }
    return v_reduce_sum(checksum);
}

// Column `column` of a row of dout.
FX_INLINE real get_dout(const gradient_tile *tile, int row, int column) {
    return tile->dout.data[column * tile->dout.ldb + row];
}

FX_INLINE bool has_zero_dout(const gradient_tile *tile, int row, int value_size) {
    for (int column = 0; column < value_size; column++)
        if (get_dout(tile, row, column) != 0) return false;
    return true;
}

// A sink's gradient is minus its probability times delta.
FX_NOINLINE void add_sink_gradients(const gradient_tile *tile, const fx_backward_work *work) {
    fx_row_cursor cursor = fx_seek_row(&work->tile, tile->first_row);
    for (int row = 0; row < tile->base.row_count; row++, fx_advance_row(&cursor)) {
        if (tile->delta[row] == 0) continue;
        const double sink = work->tile.problem->params->sinks[cursor.head];
        const double probability = tile->needs_renormalizing[row]
                                       ? tile->sink_probabilities[row]
                                       : exp(sink - fx_load_lse(&work->tile, &cursor));
        work->sink_gradients[cursor.head - cursor.first_head] -= probability * tile->delta[row];
    }
}

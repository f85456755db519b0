// One tile of a reduction: its addresses, and its copies to and from scratch.
#pragma once

#include "pack.h"
#include "reductions/plan.h"

typedef struct {
    real *first;
    int64_t pitch; // elements between consecutive panels
} panel_view;

typedef struct {
    const fx_reduction_plan *plan;
    char *data[FX_OPERAND_COUNT]; // the first element of the first row
    int64_t row_count;
    int64_t begin, end; // the range of element indices within each row
    panel_view x, weights, result;
    real *statistics;
} reduction_tile;

// A chunk's statistics. Its sum is exp(SHIFT) (MAX_COUNT + RESIDUAL_SUM), where SHIFT is its
// maximum, clamped to be finite, and MAX_COUNT counts elements that equal it: at least one, and the
// residual has the rest. Summing the
// residual separately keeps its precision when it is far below 1.
enum { SHIFT, MAX_COUNT, RESIDUAL_SUM };

// An array of that statistic, indexed by the row within the tile.
FX_INLINE real *get_statistic(const reduction_tile *tile, int64_t chunk, int field) {
    return tile->statistics + (chunk * FX_STATISTIC_COUNT + field) * tile->plan->rows_per_group;
}

FX_INLINE int get_chunk_length(void) { return FX_REDUCE_CHUNK_VECTORS * v_lanes(); }
FX_INLINE int get_rows_per_panel(const reduction_tile *tile) {
    return tile->plan->rows_in_lanes ? v_lanes() : 1;
}

// Calls an inline function with the plan's rows_in_lanes as a constant first argument.
#define DISPATCH_LANE_AXIS(tile, function, ...)                                                    \
    ((tile)->plan->rows_in_lanes ? function(true, __VA_ARGS__) : function(false, __VA_ARGS__))

// The element count from `address` to the next vector boundary, in [1, lanes].
FX_INLINE int count_until_aligned(const real *address) {
    return v_lanes() - (int)((uintptr_t)address / sizeof(real) % v_lanes());
}

// The address of element `index` of a panel. Requires tile->begin <= index < tile->end.
FX_INLINE real *get_element_address(const reduction_tile *tile, panel_view panels, int64_t panel,
                                    int64_t index) {
    return panels.first + panel * panels.pitch + (index - tile->begin) * get_rows_per_panel(tile);
}

// The operand's byte offset for a flat `index` over `count` axes, innermost first.
FX_INLINE ptrdiff_t compute_offset(int64_t index, const fx_axis *axes, int count, int operand) {
    ptrdiff_t offset = 0;
    for (int i = 0; i < count && index; index /= axes[i++].size)
        offset += index % axes[i].size * axes[i].strides[operand];
    return offset;
}

FX_INLINE panel_view get_direct_view(const reduction_tile *tile, int operand) {
    return (panel_view){(real *)tile->data[operand] + tile->begin,
                        tile->plan->kept->strides[operand] / (ptrdiff_t)sizeof(real)};
}

// Requires group < group_count and tile_index < tiles_per_row. `scratch` has worker_bytes.
FX_INLINE reduction_tile locate_tile(const fx_reduction_plan *plan, int64_t group,
                                     int64_t tile_index, char *scratch) {
    int64_t outer = 0, row = group * plan->rows_per_group;
    if (plan->kept_count > 1) {
        int64_t inner_group_count = fx_divide_up(plan->kept->size, plan->rows_per_group);
        outer = group / inner_group_count, row = group % inner_group_count * plan->rows_per_group;
    }
    reduction_tile tile;
    tile.plan = plan;
    tile.row_count = fx_min(plan->rows_per_group, plan->kept->size - row);
    tile.begin = tile_index * plan->tile_length;
    tile.end = fx_min(tile.begin + plan->tile_length, plan->row_length);
    for (int i = 0; i < FX_OPERAND_COUNT; i++) {
        tile.data[i] = !plan->data[i]
                           ? NULL
                           : plan->data[i] + row * plan->kept->strides[i] +
                                 compute_offset(outer, plan->kept + 1, plan->kept_count - 1, i);
    }
    panel_view scratch_panels = {(real *)scratch, plan->pitch};
    tile.x = plan->is_input_direct ? get_direct_view(&tile, FX_INPUT) : scratch_panels;
    tile.result = plan->is_output_direct ? get_direct_view(&tile, FX_OUTPUT) : scratch_panels;
    tile.weights = (panel_view){(real *)(scratch + plan->tile_bytes), plan->pitch};
    tile.statistics =
        (real *)(plan->tiles_per_row > 1 ? plan->shared_statistics + group * plan->statistics_bytes
                                         : scratch + plan->worker_bytes - plan->statistics_bytes);
    return tile;
}

// Copies FX_OUTPUT from `panels`, or another operand into them, one range of the innermost reduced
// axis at a time.
static void copy_tile(const reduction_tile *tile, int operand, panel_view panels) {
    const fx_reduction_plan *plan = tile->plan;
    const fx_axis *inner_axis = plan->reduced;
    const ptrdiff_t row_stride = plan->kept->strides[operand],
                    element_stride = inner_axis->strides[operand];
    for (int64_t index = tile->begin, count; index < tile->end; index += count) {
        count = fx_min(tile->end - index,
                       inner_axis->size -
                           (index < inner_axis->size ? index : index % inner_axis->size));
        copy_params matrix = {.rows = tile->row_count,
                              .columns = count,
                              .type = plan->types[operand],
                              .array =
                                  tile->data[operand] +
                                  compute_offset(index, inner_axis, plan->reduced_count, operand),
                              .row_stride = row_stride,
                              .column_stride = element_stride,
                              .scratch = get_element_address(tile, panels, 0, index),
                              .row_pitch = panels.pitch,
                              .vector_pitch = v_lanes(),
                              .stream = plan->use_streaming_stores && plan->reduced_count == 1};
        if (plan->rows_in_lanes) {
            matrix.rows = count, matrix.columns = tile->row_count;
            matrix.row_stride = element_stride, matrix.column_stride = row_stride;
            matrix.row_pitch = v_lanes(), matrix.vector_pitch = panels.pitch;
        } else if (tile->row_count == 1 && count == inner_axis->size && plan->reduced_count > 1) {
            // The complete inner ranges of a single row also form a matrix.
            matrix.rows = fx_min((tile->end - index) / count,
                                 inner_axis[1].size - index / count % inner_axis[1].size);
            matrix.row_stride = inner_axis[1].strides[operand], matrix.row_pitch = count;
            matrix.is_dense = true;
            count *= matrix.rows;
        }
        copy_block(operand == FX_OUTPUT, &matrix);
    }
}

// Stores one of `values` per row. They are read in whole vectors.
static void store_row_values(const reduction_tile *tile, int operand, real *values) {
    copy_rows(true, &(copy_params){.rows = 1,
                                   .columns = tile->row_count,
                                   .type = tile->plan->types[operand],
                                   .array = tile->data[operand],
                                   .column_stride = tile->plan->kept->strides[operand],
                                   .scratch = values,
                                   .vector_pitch = v_lanes()});
}

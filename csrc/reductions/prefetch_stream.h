// The addresses that a tile prefetches: the next tile's input, and its own output.
#pragma once

#include "tile.h"

// One address per element of each panel. They are integers, since they may pass the array's end.
typedef struct {
    uintptr_t first;
    ptrdiff_t step, pitch; // bytes to the next element, and to the next panel
} prefetch_stream;

// The operand's addresses from element `index` on, `row_offset` rows after the tile's first.
FX_INLINE prefetch_stream create_prefetch_stream(const reduction_tile *tile, int operand,
                                                 int64_t index, int64_t row_offset) {
    const fx_reduction_plan *plan = tile->plan;
    const ptrdiff_t row_stride = plan->kept->strides[operand], size = plan->element_bytes[operand];
    prefetch_stream stream = {(uintptr_t)tile->data[operand] + row_offset * row_stride,
                              plan->reduced->strides[operand],
                              row_stride * get_rows_per_panel(tile)};
    // Contiguous rows are prefetched in address order, whatever the panel layout.
    if (plan->rows_in_lanes && stream.step == size && row_stride == plan->row_length * size)
        stream.step *= v_lanes();
    stream.first += index * stream.step;
    return stream;
}

// Repeats one cached address, so that the loop needs no branch.
FX_INLINE prefetch_stream create_idle_stream(const reduction_tile *tile) {
    return (prefetch_stream){(uintptr_t)tile, 0, 0};
}

FX_INLINE prefetch_stream create_input_stream(const reduction_tile *tile, int64_t index,
                                              int64_t length) {
    if (tile->plan->reduced_count > 1) return create_idle_stream(tile);
    bool has_whole_rows =
        tile->plan->tiles_per_row == 1 && (tile->row_count > 1 || tile->plan->chunk_count == 1);
    if (has_whole_rows) return create_prefetch_stream(tile, FX_INPUT, index, tile->row_count);
    return create_prefetch_stream(
        tile, FX_INPUT, index + (tile->plan->is_input_direct ? length : tile->end - tile->begin),
        0);
}

FX_INLINE prefetch_stream create_output_stream(const reduction_tile *tile, int64_t index) {
    const fx_reduction_plan *plan = tile->plan;
    // A direct output is written during the exp loop, so the prefetch must run ahead of the stores.
    if (plan->is_output_direct)
        return create_prefetch_stream(tile, FX_OUTPUT,
                                      index + FX_REDUCE_PREFETCH_VECTORS * v_lanes(), 0);
    if (plan->function == FX_LOGSUMEXP || plan->reduced_count > 1 || plan->tiles_per_row > 1)
        return create_idle_stream(tile);
    return create_prefetch_stream(tile, FX_OUTPUT, index, 0);
}

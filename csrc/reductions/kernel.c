// softmax, log_softmax and logsumexp on one tile.
#include "chunk_sum.h"
#include "memory_order.h"
#include "merge.h"

static void load_inputs(const reduction_tile *tile) {
    if (!tile->plan->is_input_direct) copy_tile(tile, FX_INPUT, tile->x);
    if (!tile->data[FX_WEIGHTS]) return;
    copy_tile(tile, FX_WEIGHTS, tile->weights);
    mask_by_weights(tile);
}

// Also runs the write stage of `previous`, unless that is NULL.
static void sum_tile(const reduction_tile *tile, const reduction_tile *previous) {
    load_inputs(tile);
    for (int64_t index = tile->begin; index < tile->end; index += get_chunk_length()) {
        int64_t length = fx_min(get_chunk_length(), tile->end - index);
        DISPATCH_LANE_AXIS(tile, find_shifts, tile, index, length);
        if (previous) sum_and_write_chunk(tile, previous, index, length);
        else sum_chunk(tile, index, length, true);
    }
}

// `is_scratch_stale` says that other tiles have overwritten the scratch since sum_tile.
static void write_results(const reduction_tile *tile, bool is_scratch_stale) {
    const fx_reduction_plan *plan = tile->plan;
    if (plan->line_axis) {
        write_in_memory_order(tile);
        return;
    }
    bool is_softmax = plan->function == FX_SOFTMAX;
    if (is_softmax ? plan->is_output_direct : plan->are_logits_copied) is_scratch_stale = false;
    if (is_scratch_stale) load_inputs(tile);
    for (int64_t index = tile->begin; index < tile->end; index += get_chunk_length()) {
        int64_t length = fx_min(get_chunk_length(), tile->end - index);
        if (is_softmax && is_scratch_stale) sum_chunk(tile, index, length, false);
        if (is_softmax) write_chunk(FX_SOFTMAX, tile, index, length);
        else write_chunk(FX_LOG_SOFTMAX, tile, index, length);
    }
    if (!plan->is_output_direct && !plan->is_store_fused) copy_tile(tile, FX_OUTPUT, tile->result);
}

// Runs every stage of groups [begin, end), with each write stage inside the next group's sum stage.
static void run_deferred(const fx_reduction_plan *plan, int64_t begin, int64_t end, char *scratch) {
    reduction_tile tiles[2], *previous = NULL;
    for (int64_t group = begin; group < end; group++) {
        reduction_tile *tile = &tiles[group & 1];
        *tile = locate_tile(plan, group, 0, scratch);
        tile->statistics -= (group & 1) * plan->statistics_bytes / sizeof(real);
        if (previous && previous->row_count != tile->row_count) {
            write_results(previous, false);
            previous = NULL;
        }
        sum_tile(tile, previous);
        merge_statistics(tile);
        previous = tile;
    }
    if (previous) write_results(previous, false);
}

static void run_stages(const fx_reduction_plan *plan, int stages, int64_t begin, int64_t end,
                       char *scratch) {
    if (plan->is_write_deferred) {
        run_deferred(plan, begin, end, scratch);
        return;
    }
    bool is_partial_row = plan->tiles_per_row > 1 && stages != FX_STAGE_MERGE;
    for (int64_t item = begin; item < end; item++) {
        reduction_tile tile = locate_tile(plan, is_partial_row ? item / plan->tiles_per_row : item,
                                          is_partial_row ? item % plan->tiles_per_row : 0, scratch);
        if (stages & FX_STAGE_SUM) sum_tile(&tile, NULL);
        if (stages & FX_STAGE_MERGE) merge_statistics(&tile);
        if (stages & FX_STAGE_WRITE) write_results(&tile, is_partial_row);
    }
    if (plan->use_streaming_stores) v_stream_fence();
}

static int get_lane_count(void) { return v_lanes(); }

const fx_reduction_kernel FX_SYMBOL(reduction) = {.get_lane_count = get_lane_count,
                                                  .run = run_stages};

#include "plan.h"

#include <stdlib.h>

#include "runtime/thread_pool.h"
#include "runtime/tuning.h"

// In bytes. A broadcast axis counts as the outermost.
static size_t get_input_stride(const fx_axis *axis) {
    return axis->strides[FX_INPUT] ? (size_t)llabs(axis->strides[FX_INPUT]) : SIZE_MAX;
}

static void swap_axes(fx_axis *a, fx_axis *b) {
    fx_axis first = *a;
    *a = *b, *b = first;
}

static void sort_by_input_stride(fx_axis *axes, int count) {
    for (int i = 1; i < count; i++)
        for (int j = i; j > 0 && get_input_stride(axes + j) < get_input_stride(axes + j - 1); j--)
            swap_axes(axes + j, axes + j - 1);
}

// Merges each axis into the next inner one where every operand's strides allow. Returns the new
// count, which is at least 1.
static int coalesce_axes(fx_axis *axes, int count) {
    if (count == 0) axes[0] = (fx_axis){.size = 1};
    int last = 0;
    for (int i = 1; i < count; i++) {
        bool is_mergeable = true;
        for (int operand = 0; operand < FX_OPERAND_COUNT; operand++)
            is_mergeable &=
                axes[i].strides[operand] == axes[last].strides[operand] * axes[last].size;
        if (is_mergeable) axes[last].size *= axes[i].size;
        else axes[++last] = axes[i];
    }
    return last + 1;
}

// Fills plan->reduced in C order, and plan->kept by increasing input stride.
static void sort_axes(fx_reduction_plan *plan, uint64_t axes, const fx_array *operands) {
    const fx_array *x = &operands[FX_INPUT];
    int kept = 0, reduced = 0, reduced_axes_seen = 0;
    for (int i = x->ndim - 1; i >= 0; i--) {
        bool is_reduced = axes >> i & 1;
        fx_axis axis = {.size = x->shape[i]};
        for (int operand = 0; operand < FX_OPERAND_COUNT; operand++) {
            const fx_array *array = &operands[operand];
            int missing_axis_count = x->ndim - array->ndim;
            if (!array->data || (is_reduced && (missing_axis_count || array->shape[i] == 1)))
                continue;
            axis.strides[operand] =
                array->strides[missing_axis_count ? i - missing_axis_count + reduced_axes_seen : i];
        }
        reduced_axes_seen += is_reduced;
        if (axis.size == 1) continue;
        if (is_reduced) plan->reduced[reduced++] = axis;
        else plan->kept[kept++] = axis;
    }
    sort_by_input_stride(plan->kept, kept);
    plan->kept_count = coalesce_axes(plan->kept, kept);
    plan->reduced_count = coalesce_axes(plan->reduced, reduced);
}

static int64_t count_elements(const fx_axis *axes, int count) {
    int64_t size = 1;
    for (int i = 0; i < count; i++) size *= axes[i].size;
    return size;
}

static void choose_lane_axis(fx_reduction_plan *plan, int lanes) {
    fx_axis *kept = plan->kept, *inner_reduced = plan->reduced;
    bool is_short = plan->row_length <= FX_REDUCE_SHORT_ROW_VECTORS * lanes;
    if (is_short && 2 * kept->size < lanes) { // too few rows to fill a vector
        for (int i = 1; i < plan->kept_count; i++)
            if (kept[i].size > kept->size) swap_axes(kept, kept + i);
    }
    plan->rows_in_lanes = is_short || (2 * kept->size >= lanes &&
                                       (get_input_stride(kept) < get_input_stride(inner_reduced) ||
                                        inner_reduced->size < FX_REDUCE_MIN_INNER_ELEMENTS));
}

// Whether each row of `operand` is contiguous along the lanes and has the compute type.
static bool is_operand_direct(const fx_reduction_plan *plan, int operand) {
    return !plan->rows_in_lanes && plan->reduced_count == 1 && !plan->data[FX_WEIGHTS] &&
           plan->types[operand] == plan->compute_type &&
           plan->reduced->strides[operand] == fx_get_type_size(plan->compute_type);
}

static void choose_tile_shape(fx_reduction_plan *plan, int lanes, int real_size,
                              int64_t row_count) {
    const int64_t l1_tile_bytes = fx_caches.l1_bytes * FX_REDUCE_TILE_L1_PERCENT / 100;
    const int64_t l2_tile_bytes =
        fx_min(fx_caches.l2_bytes * FX_REDUCE_TILE_L2_PERCENT / 100, FX_REDUCE_MAX_TILE_BYTES);
    int64_t length = plan->row_length, chunk_length = FX_REDUCE_CHUNK_VECTORS * lanes,
            inner_row_count = plan->kept->size;
    int64_t outer_count = row_count / inner_row_count,
            rows_per_panel = plan->rows_in_lanes ? lanes : 1;
    bool are_rows_interleaved = get_input_stride(plan->kept) < get_input_stride(plan->reduced);

    // For data beyond the caches, short contiguous ranges cost more than a tile that exceeds L2.
    int tile_scale =
        are_rows_interleaved && row_count * length > FX_REDUCE_STREAM_BYTES / 2 / real_size
            ? FX_REDUCE_UNCACHED_TILE_SCALE
            : 1;

    // A tile can be twice as large with rows in lanes, where input and output share one scratch
    // tile, and with direct operands, which need none.
    const bool is_direct = is_operand_direct(plan, FX_INPUT) &&
                           (plan->function == FX_LOGSUMEXP ||
                            (is_operand_direct(plan, FX_OUTPUT) &&
                             row_count * length <= FX_REDUCE_STREAM_BYTES / real_size));
    int64_t group_rows =
        (plan->rows_in_lanes || is_direct ? 2 : 1) * l1_tile_bytes / real_size / length;
    if (are_rows_interleaved) {
        // Half as large for cached data, so that the prefetched input and output fit beside it.
        int64_t max_cached_rows =
            l2_tile_bytes / (tile_scale > 1 ? 1 : 2) / real_size / fx_min(length, chunk_length);
        group_rows = fx_max(group_rows, fx_clamp(max_cached_rows, 2 * tile_scale * lanes,
                                                 FX_REDUCE_CONTIGUOUS_BYTES / real_size));
    }
    int64_t group_count =
        fx_divide_up(inner_row_count, fx_round_up(fx_max(group_rows, 1), rows_per_panel));
    if (length <= chunk_length && outer_count < plan->thread_count)
        group_count = fx_round_up(group_count, plan->thread_count);
    plan->rows_per_group = fx_round_up(fx_divide_up(inner_row_count, group_count), rows_per_panel);
    plan->group_count = outer_count * fx_divide_up(inner_row_count, plan->rows_per_group);

    plan->chunk_count = fx_divide_up(length, chunk_length);
    bool is_row_too_long =
        length > tile_scale * FX_REDUCE_MAX_TILE_BYTES / real_size / plan->rows_per_group;
    bool has_too_few_groups =
        plan->group_count < 2 * plan->thread_count && plan->group_count % plan->thread_count;
    plan->tile_length = length;
    if (is_row_too_long || has_too_few_groups) {
        // Only a tile that passes through scratch gains from fitting in L1.
        int64_t bytes = plan->reduced_count > 1 || is_direct ? l2_tile_bytes : 2 * l1_tile_bytes;
        // A transpose needs enough inner ranges to use the cache lines that it loads.
        if (plan->reduced_count > 1 && !plan->rows_in_lanes &&
            get_input_stride(plan->reduced + 1) < get_input_stride(plan->reduced))
            bytes = fx_clamp(fx_min(plan->reduced->size, FX_REDUCE_MAX_TILE_BYTES) *
                                 FX_REDUCE_TRANSPOSE_SIDE * real_size,
                             l2_tile_bytes / 2, FX_REDUCE_MAX_TILE_BYTES);
        int64_t tile_count =
            fx_divide_up(length, fx_max(bytes / real_size / plan->rows_per_group, 1));
        int64_t target_length = fx_divide_up(length, fx_round_up(tile_count, plan->thread_count));
        plan->tile_length = fx_min(length, fx_round_up(target_length, chunk_length));
    }
    plan->tiles_per_row = fx_divide_up(length, plan->tile_length);
}

static void choose_access_modes(fx_reduction_plan *plan) {
    const fx_type compute_type = plan->compute_type;
    bool is_row_major = !plan->rows_in_lanes && plan->reduced_count == 1;
    plan->is_input_direct = is_operand_direct(plan, FX_INPUT);
    plan->is_output_direct = is_operand_direct(plan, FX_OUTPUT) && plan->function != FX_LOGSUMEXP &&
                             !plan->use_streaming_stores;
    const fx_type output_type = plan->types[FX_OUTPUT];
    const fx_axis *lane_axis = plan->rows_in_lanes ? plan->kept : plan->reduced;
    plan->is_store_fused =
        !plan->is_output_direct && plan->reduced_count == 1 &&
        lane_axis->strides[FX_OUTPUT] == plan->element_bytes[FX_OUTPUT] &&
        fx_get_compute_type(output_type) == compute_type &&
        !(plan->use_streaming_stores && is_row_major && output_type == compute_type);
}

static void choose_line_axis(fx_reduction_plan *plan, int lanes) {
    const fx_type type = plan->types[FX_INPUT];
    plan->line_axis = 0;
    if (plan->function != FX_SOFTMAX || plan->tiles_per_row == 1 || plan->rows_in_lanes ||
        type != plan->types[FX_OUTPUT])
        return;
    for (int i = 1; i < plan->reduced_count; i++) {
        const fx_axis *axis = plan->reduced + i;
        const int64_t step = count_elements(plan->reduced, i);
        if (axis->strides[FX_INPUT] == fx_get_type_size(type) &&
            axis->strides[FX_OUTPUT] == fx_get_type_size(type) && axis->size >= lanes &&
            step >= FX_REDUCE_MIN_LINES)
            plan->line_axis = i, plan->line_step = step;
    }
}

static void partition_scratch(fx_reduction_plan *plan, int lanes, int real_size) {
    // One vector of padding absorbs whole-vector stores at a panel's end, and spreads the panels
    // over the cache's sets.
    plan->pitch =
        (plan->rows_in_lanes ? plan->tile_length * lanes : fx_round_up(plan->tile_length, lanes)) +
        lanes;
    int64_t panel_count = plan->rows_per_group / (plan->rows_in_lanes ? lanes : 1);
    bool needs_tile =
        !plan->is_input_direct || (!plan->is_output_direct && plan->function != FX_LOGSUMEXP);
    plan->tile_bytes =
        needs_tile ? fx_round_up(panel_count * plan->pitch * real_size, FX_CACHE_LINE) : 0;
    // The last statistic is read in whole vectors.
    int64_t statistic_count = plan->chunk_count * FX_STATISTIC_COUNT * plan->rows_per_group + lanes;
    plan->statistics_bytes = fx_round_up(statistic_count * real_size, FX_CACHE_LINE);
    plan->worker_bytes = plan->tile_bytes * (plan->data[FX_WEIGHTS] ? 2 : 1) +
                         (plan->tiles_per_row == 1 ? plan->statistics_bytes : 0) +
                         (plan->is_write_deferred ? plan->statistics_bytes : 0);
}

fx_type fx_select_compute_type(const fx_array operands[FX_OPERAND_COUNT]) {
    for (int i = 0; i < FX_OPERAND_COUNT; i++)
        if (operands[i].data && fx_get_compute_type(operands[i].type) == FX_FLOAT64)
            return FX_FLOAT64;
    return FX_FLOAT32;
}

void fx_plan_reduction(fx_reduction_plan *plan, fx_reduction function, uint64_t axes,
                       const fx_array operands[FX_OPERAND_COUNT], int lanes) {
    plan->function = function;
    for (int i = 0; i < FX_OPERAND_COUNT; i++) {
        plan->data[i] = operands[i].data;
        plan->types[i] = operands[i].type;
        plan->element_bytes[i] = operands[i].data ? fx_get_type_size(operands[i].type) : 0;
    }
    sort_axes(plan, axes, operands);
    plan->row_length = count_elements(plan->reduced, plan->reduced_count);
    int64_t row_count = count_elements(plan->kept, plan->kept_count),
            elements = row_count * plan->row_length;
    plan->thread_count = fx_choose_thread_count((double)elements, FX_REDUCE_ELEMENTS_PER_THREAD,
                                                fx_get_num_threads());

    plan->compute_type = fx_select_compute_type(operands);
    const int real_size = fx_get_type_size(plan->compute_type);
    choose_lane_axis(plan, lanes);
    choose_tile_shape(plan, lanes, real_size, row_count);

    // With one tile per row, prefetching the output during exp is faster than streaming stores.
    plan->use_streaming_stores =
        plan->tiles_per_row > 1 &&
        elements > FX_REDUCE_STREAM_BYTES / plan->element_bytes[FX_OUTPUT] &&
        plan->data[FX_INPUT] != plan->data[FX_OUTPUT];
    choose_access_modes(plan);
    plan->is_write_deferred = plan->is_input_direct && plan->is_output_direct &&
                              plan->tiles_per_row == 1 && plan->group_count > plan->thread_count;
    plan->are_logits_copied =
        function == FX_LOG_SOFTMAX && plan->is_output_direct && !plan->is_write_deferred;
    choose_line_axis(plan, lanes);
    partition_scratch(plan, lanes, real_size);
}

void fx_plan_write_stage(fx_reduction_plan *plan) {
    if (plan->function != FX_LOG_SOFTMAX || plan->reduced_count == 1) return;
    sort_by_input_stride(plan->reduced, plan->reduced_count);
    plan->reduced_count = coalesce_axes(plan->reduced, plan->reduced_count);
    choose_access_modes(plan);
}

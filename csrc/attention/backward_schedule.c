// Divides the backward pass into row groups, and those into work items.
#include <math.h>
#include <stdlib.h>

#include "backward.h"
#include "runtime/tuning.h"
#include "validate.h"

// Whether several sequences or KV heads add to one element of `gradient`.
static bool is_shared(const fx_array *gradient, const fx_problem *problem) {
    const fx_array *out = &problem->params->out;
    for (int axis = 3; gradient->data && axis <= out->ndim; axis++) {
        const int64_t size = axis == 3 ? problem->kv_head_count : fx_get_axis_size(out, axis);
        if (size > 1 &&
            (fx_get_axis_size(gradient, axis) == 1 || !gradient->strides[gradient->ndim - axis]))
            return true;
    }
    return false;
}

static int choose_group_tiles(const fx_problem *problem, int tile_rows) {
    // A row keeps q and dout in two layouts, dq, and a block of probabilities and their gradients.
    const int64_t row_bytes =
        (3 * problem->head_size + 2 * problem->value_size + 2 * FX_MAX_BLOCK_KEYS) *
        fx_get_type_size(problem->compute_type);
    const int64_t rows = fx_min(FX_BACKWARD_GROUP_BYTES / row_bytes, FX_BACKWARD_GROUP_ROWS);
    return (int)fx_clamp(rows / tile_rows, 1, FX_MAX_GROUP_TILES);
}

// In multiply-adds, for one KV head.
static double estimate_head_cost(const fx_problem *problem, const fx_sequence *sequence) {
    const int64_t row_count = sequence->query_count * problem->query_heads_per_kv_head;
    return (double)fx_max(row_count, FX_MEMORY_BOUND_ROWS) *
               (double)(sequence->key_count + FX_TILE_SETUP_KEYS) *
               (3 * problem->head_size + 2 * problem->value_size + 2 * FX_SOFTMAX_COST) +
           FX_TILE_SETUP_COST;
}

static bool has_unreliable_lse(const fx_problem *problem, const fx_sequence *sequence) {
    const int64_t row_count = sequence->query_count * problem->query_heads_per_kv_head;
    fx_work_tile head = {.problem = problem, .sequence = sequence};
    for (; head.kv_head < problem->kv_head_count; head.kv_head++) {
        fx_row_cursor cursor = fx_seek_row(&head, 0);
        for (int64_t row = 0; row < row_count; row++, fx_advance_row(&cursor))
            if (fabs(fx_load_lse(&head, &cursor)) > FX_MAX_RELIABLE_LSE) return true;
    }
    return false;
}

// Splits the keys of a sequence whose rows alone give too few groups. A shared gradient would make
// each split wait for the whole of the previous one, and renormalizing a row or recomputing its
// delta takes all its keys.
static void split_keys(fx_backward_plan *plan, const fx_backward_schedule *schedule) {
    const int64_t key_count = fx_max(plan->sequence.key_count, 1);
    const int64_t row_groups = fx_max(plan->groups_per_split * schedule->problem->kv_head_count, 1);
    const int64_t max_splits = schedule->shares_gradients || schedule->problem->recomputes_delta
                                   ? 1
                                   : fx_divide_up(FX_SPLIT_WORK_ITEMS, row_groups);
    int64_t split_count = fx_clamp(key_count / FX_BACKWARD_SPLIT_KEYS, 1, max_splits);
    if (split_count > 1 && has_unreliable_lse(schedule->problem, &plan->sequence)) split_count = 1;
    plan->split_keys = fx_round_up(fx_divide_up(key_count, split_count), FX_MAX_BLOCK_KEYS);
    plan->group_count = plan->sequence.query_count
                            ? plan->groups_per_split * fx_divide_up(key_count, plan->split_keys)
                            : 0;
}

// Returns the batch's cost.
static double plan_sequences(fx_backward_schedule *schedule, int64_t first_index,
                             int64_t remaining_count) {
    const fx_problem *problem = schedule->problem;
    const int max_rows = schedule->group_tiles * schedule->kernel->get_max_tile_rows();
    const int alignment = schedule->kernel->get_row_alignment();
    double total_cost = 0;
    schedule->group_count = schedule->sequence_count = 0;
    while (schedule->sequence_count < fx_min(remaining_count, FX_BATCH_SEQUENCES) &&
           schedule->group_count < FX_BACKWARD_BATCH_GROUPS) {
        const int64_t index = first_index + schedule->sequence_count;
        fx_backward_plan *plan = &schedule->plans[schedule->sequence_count++];
        fx_describe_sequence(&plan->sequence, problem->params, index);
        plan->gradients = fx_describe_gradients(problem->params, index);
        const int64_t row_count =
            fx_max(plan->sequence.query_count * problem->query_heads_per_kv_head, 1);
        plan->group_rows =
            (int)fx_round_up(fx_divide_up(row_count, fx_divide_up(row_count, max_rows)), alignment);
        plan->groups_per_split = fx_divide_up(row_count, plan->group_rows);
        split_keys(plan, schedule);
        plan->first_group = schedule->group_count;
        schedule->group_count += problem->kv_head_count * plan->group_count;
        total_cost += estimate_head_cost(problem, &plan->sequence) * (double)problem->kv_head_count;
    }
    return total_cost;
}

static void assign_work_items(fx_backward_schedule *schedule, double remaining_cost) {
    const fx_problem *problem = schedule->problem;
    const int thread_count = schedule->thread_count;
    // A chunk runs in order, so a thread that needed its last group would wait for all of it.
    bool can_wait = schedule->shares_gradients;
    schedule->work_item_count = 0;
    for (int i = 0; i < schedule->sequence_count; i++) {
        fx_backward_plan *plan = &schedule->plans[i];
        const int64_t head_count = problem->kv_head_count;
        // A head stays whole while the work after it can occupy the other threads.
        const double head_cost = estimate_head_cost(problem, &plan->sequence);
        const double spare_heads = round(remaining_cost / head_cost) - (thread_count - 1);
        remaining_cost -= head_cost * (double)head_count;
        plan->head_item_count = plan->group_count == 1 || thread_count == 1 ? head_count
                                : schedule->shares_gradients
                                    ? 0
                                    : (int64_t)fmin(fmax(spare_heads, 0), (double)head_count);
        can_wait |= plan->head_item_count < head_count;
        plan->first_work_item = schedule->work_item_count;
        schedule->work_item_count +=
            plan->head_item_count + (head_count - plan->head_item_count) * plan->group_count;
    }
    schedule->max_chunk = can_wait && thread_count > 1 ? 1 : FX_BACKWARD_CHUNK_HEADS;
    schedule->thread_count = (int)fx_clamp(schedule->work_item_count, 1, thread_count);
}

fx_status fx_for_each_backward_schedule(const fx_attention_params *params, int max_threads,
                                        fx_status (*consume)(const fx_backward_schedule *, void *),
                                        void *context) {
    const int64_t count = fx_count_sequences(params);
    if (!count) return FX_OK;
    const fx_problem problem = fx_describe_problem(params);
    const fx_attention_kernel *kernel =
        fx_select_backward_kernel(fx_get_active_backend(), &problem);
    fx_backward_schedule schedule = {
        .problem = &problem,
        .kernel = kernel,
        .plans = malloc(fx_min(count, FX_BATCH_SEQUENCES) * sizeof(fx_backward_plan)),
        .group_tiles = choose_group_tiles(&problem, kernel->get_max_tile_rows()),
        .shares_gradients = is_shared(&params->dq, &problem) || is_shared(&params->dk, &problem) ||
                            is_shared(&params->dv, &problem) || is_shared(&params->dbias, &problem),
    };
    fx_status status = schedule.plans ? FX_OK : FX_OUT_OF_MEMORY;
    for (int64_t first = 0; first < count && status == FX_OK; first += schedule.sequence_count) {
        const double cost = plan_sequences(&schedule, first, count - first);
        schedule.thread_count =
            fx_choose_thread_count(cost, FX_ATTENTION_COST_PER_THREAD, max_threads);
        assign_work_items(&schedule, cost);
        status = consume(&schedule, context);
    }
    free(schedule.plans);
    return status;
}

fx_group_range fx_locate_backward_item(const fx_backward_schedule *schedule, int64_t work_item) {
    const fx_backward_plan *plan = schedule->plans;
    for (int count = schedule->sequence_count; count > 1; count -= count / 2)
        if (plan[count / 2].first_work_item <= work_item) plan += count / 2;
    const int64_t index = work_item - plan->first_work_item;
    if (index < plan->head_item_count) return (fx_group_range){plan, index, 0, plan->group_count};
    const int64_t group_item = index - plan->head_item_count,
                  group = group_item % plan->group_count;
    return (fx_group_range){plan, plan->head_item_count + group_item / plan->group_count, group,
                            group + 1};
}

fx_work_tile fx_get_group_rows(const fx_backward_schedule *schedule, const fx_backward_plan *plan,
                               int64_t kv_head, int64_t group) {
    const fx_problem *problem = schedule->problem;
    const int64_t first_row =
        (plan->groups_per_split - 1 - group % plan->groups_per_split) * plan->group_rows;
    const int64_t key_begin = group / plan->groups_per_split * plan->split_keys;
    const int64_t row_count = plan->sequence.query_count * problem->query_heads_per_kv_head;
    return (fx_work_tile){.problem = problem,
                          .sequence = &plan->sequence,
                          .kv_head = kv_head,
                          .first_row = first_row,
                          .row_count = (int)fx_min(plan->group_rows, row_count - first_row),
                          .tile_rows = schedule->kernel->get_max_tile_rows(),
                          .key_begin = key_begin,
                          .key_end =
                              fx_min(key_begin + plan->split_keys, plan->sequence.key_count)};
}

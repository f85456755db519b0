#include "schedule.h"

#include <math.h>
#include <stdlib.h>

#include "runtime/tuning.h"

// Chooses the kernel, tiles and splits, from the sequence's own sizes.
static void plan_sequence(fx_sequence_plan *plan, const fx_problem *problem,
                          const fx_backend *backend) {
    const fx_attention_params *params = problem->params;
    const fx_sequence *sequence = &plan->sequence;
    plan->row_count = sequence->query_count * problem->query_heads_per_kv_head;
    plan->kernel = fx_select_kernel(backend, problem, plan->row_count, sequence->key_count);
    plan->tile_rows = plan->kernel->get_max_tile_rows();
    plan->tile_count = fx_divide_up(plan->row_count, plan->tile_rows);

    const int64_t first_visible =
        fx_clamp(sequence->q_offset - params->window_left, 0, sequence->key_count);
    plan->key_begin = first_visible / FX_MAX_BLOCK_KEYS * FX_MAX_BLOCK_KEYS;
    plan->key_end = fx_clamp(sequence->q_offset + sequence->query_count + params->window_right,
                             first_visible, sequence->key_count);
    const int64_t key_count = plan->split_keys = plan->key_end - plan->key_begin;

    int64_t split_count = plan->kernel->pass == FX_DECODE ? key_count / FX_DECODE_SPLIT_KEYS
                                                          : key_count / FX_PREFILL_SPLIT_KEYS;
    plan->split_count = 1;
    if (split_count > 1 && key_count / 4 >= sequence->query_count && plan->tile_count) {
        split_count = fx_clamp(FX_SPLIT_WORK_ITEMS / plan->tile_count, 1, split_count);
        plan->split_keys = fx_round_up(fx_divide_up(key_count, split_count), FX_MAX_BLOCK_KEYS);
        plan->split_count = (int)fx_divide_up(key_count, plan->split_keys);
    }

    const int64_t rows = fx_max(fx_min(plan->row_count, plan->tile_rows), FX_MEMORY_BOUND_ROWS);
    plan->tile_cost = (double)rows * (double)(key_count + FX_TILE_SETUP_KEYS) *
                          (problem->head_size + problem->value_size + FX_SOFTMAX_COST) +
                      FX_TILE_SETUP_COST;
}

static bool has_same_sizes(const fx_sequence *a, const fx_sequence *b) {
    return a->query_count == b->query_count && a->key_count == b->key_count &&
           a->q_offset == b->q_offset;
}

// Shorter tiles are a little slower. They pay where they need no more tiles, so that the last one
// is fuller, or where the last round of tiles would leave many threads idle.
static void consider_shorter_tiles(fx_sequence_plan *plan, double head_count, int thread_count) {
    if (plan->row_count <= plan->tile_rows) return;
    const int short_rows = plan->tile_rows - plan->kernel->get_row_alignment();
    if (!short_rows) return;
    const int64_t short_count = fx_divide_up(plan->row_count, short_rows);
    const double rounds =
        ceil(head_count * (double)plan->tile_count * plan->split_count / thread_count);
    const double short_rounds =
        ceil(head_count * (double)short_count * plan->split_count / thread_count);
    const bool is_slower =
        short_rounds * short_rows * FX_SHORT_TILE_COST_PERCENT > rounds * plan->tile_rows * 100;
    if (short_count > plan->tile_count && (rounds > FX_SHORT_TILE_MAX_ROUNDS || is_slower)) return;
    plan->tile_cost *= (double)short_rows / plan->tile_rows;
    plan->tile_rows = short_rows;
    plan->tile_count = short_count;
}

static int compare_descending_cost(const void *a, const void *b) {
    const double first = ((const fx_sequence_plan *)a)->tile_cost;
    const double second = ((const fx_sequence_plan *)b)->tile_cost;
    return (first < second) - (first > second);
}

// Reading interleaved heads one at a time wastes most of what the hardware prefetches.
static bool are_heads_interleaved(const fx_problem *problem, ptrdiff_t head_stride,
                                  ptrdiff_t row_stride) {
    return problem->kv_head_count > 1 && llabs(head_stride) < llabs(row_stride);
}

// Numbers the work items, and lays out the shared memory. `total_cost` is the batch's.
static void assign_work_items(fx_schedule *schedule, double total_cost) {
    const fx_problem *problem = schedule->problem;
    const int thread_count = schedule->thread_count;
    const bool are_keys_interleaved = are_heads_interleaved(
        problem, problem->k.head,
        schedule->sequences->sequence.pages ? problem->k_page_stride : problem->k.row);
    schedule->work_item_count = schedule->shared_size = 0;
    for (int i = 0; i < schedule->sequence_count; i++) {
        fx_sequence_plan *plan = &schedule->sequences[i];
        const bool has_few_work_items =
            thread_count > 1 &&
            plan->tile_cost * FX_WORK_ITEMS_PER_THREAD * thread_count > total_cost;
        // As work items, the splits of all the heads are read together.
        const bool shares_key_pages = are_keys_interleaved && plan->kernel->pass == FX_DECODE;
        plan->parallel_split_kv = plan->split_count > 1 && (has_few_work_items || shares_key_pages);
        consider_shorter_tiles(plan, (double)problem->kv_head_count * schedule->sequence_count,
                               thread_count);
        plan->first_work_item = schedule->work_item_count;
        plan->shared_offset = schedule->shared_size;
        const int64_t tile_count = problem->kv_head_count * plan->tile_count;
        schedule->work_item_count += tile_count * (plan->parallel_split_kv ? plan->split_count : 1);
        if (plan->parallel_split_kv)
            schedule->shared_size += fx_get_shared_partials_size(problem, plan) +
                                     fx_round_up(tile_count * sizeof(atomic_int), FX_CACHE_LINE);
    }
}

// Sets the sizes of tile groups, and of the chunks of work items that a thread fetches.
static void choose_granularity(fx_schedule *schedule) {
    const fx_problem *problem = schedule->problem;
    const fx_sequence_plan *first = schedule->sequences, *longest = first;
    for (const fx_sequence_plan *plan = first; plan < first + schedule->sequence_count; plan++)
        if (plan->tile_count > longest->tile_count) longest = plan;
    const int64_t max_tiles = fx_max(longest->tile_count, 1);
    const int64_t tile_bytes =
        longest->kernel->get_max_tile_rows() *
        (fx_get_partial_size(longest->kernel, problem) + problem->head_size * sizeof(float));
    const int64_t cached_tiles = fx_caches.l2_bytes * FX_TILE_GROUP_L2_PERCENT / 100 / tile_bytes;
    schedule->group_tiles =
        (int)fx_min(fx_clamp(cached_tiles, FX_MIN_GROUP_TILES, FX_MAX_GROUP_TILES), max_tiles);

    // max_chunk is whole heads where they are small, and covers at least
    // FX_ATTENTION_COST_PER_CHUNK.
    const int64_t chunk =
        max_tiles <= 2 * schedule->group_tiles ? max_tiles : schedule->group_tiles;
    const double item_cost = first->tile_cost / (first->parallel_split_kv ? first->split_count : 1);
    schedule->max_chunk =
        chunk * (1 + (int64_t)(FX_ATTENTION_COST_PER_CHUNK / (item_cost * (double)chunk)));
}

// Schedules as many sequences from `first_index` on as fit in a batch.
static void schedule_batch(fx_schedule *schedule, const fx_backend *backend, int64_t first_index,
                           int64_t remaining_count, int max_threads) {
    const fx_problem *problem = schedule->problem;
    fx_sequence_plan *plans = schedule->sequences;
    double total_keys = 0, total_cost = 0;
    bool is_sorted = true;
    int count = 0;
    for (; count < fx_min(remaining_count, FX_BATCH_SEQUENCES) && total_keys < FX_BATCH_KEYS;
         count++) {
        fx_sequence_plan *plan = &plans[count];
        fx_describe_sequence(&plan->sequence, problem->params, first_index + count);
        if (count && has_same_sizes(&plan->sequence, &plan[-1].sequence))
            memcpy(&plan->kernel, &plan[-1].kernel,
                   sizeof *plan - offsetof(fx_sequence_plan, kernel));
        else plan_sequence(plan, problem, backend);
        total_keys += (double)plan->sequence.key_count * (double)problem->kv_head_count;
        total_cost += plan->tile_cost * (double)plan->tile_count * (double)problem->kv_head_count;
        is_sorted &= !count || plan->tile_cost <= plan[-1].tile_cost;
    }
    schedule->sequence_count = count;
    schedule->thread_count =
        fx_choose_thread_count(total_cost, FX_ATTENTION_COST_PER_THREAD, max_threads);
    if (!is_sorted && schedule->thread_count > 1)
        qsort(plans, count, sizeof *plans, compare_descending_cost);
    assign_work_items(schedule, total_cost);
    schedule->thread_count = (int)fx_clamp(schedule->work_item_count, 1, schedule->thread_count);
    choose_granularity(schedule);
}

fx_status fx_for_each_schedule(const fx_attention_params *params, int max_threads,
                               fx_status (*consume)(const fx_schedule *, void *), void *context) {
    const int64_t count = fx_count_sequences(params);
    if (!count) return FX_OK;
    const fx_problem problem = fx_describe_problem(params);
    const fx_backend *backend = fx_get_active_backend();
    fx_schedule schedule = {
        .problem = &problem,
        .sequences = malloc(fx_min(count, FX_BATCH_SEQUENCES) * sizeof(fx_sequence_plan)),
        .are_query_heads_interleaved =
            are_heads_interleaved(&problem, problem.q.head, problem.q.row),
    };
    fx_status status = schedule.sequences ? FX_OK : FX_OUT_OF_MEMORY;
    for (int64_t first = 0; first < count && status == FX_OK; first += schedule.sequence_count) {
        schedule_batch(&schedule, backend, first, count - first, max_threads);
        status = consume(&schedule, context);
    }
    free(schedule.sequences);
    return status;
}

// Returns the quotient, and leaves the remainder in `dividend`.
static int64_t divide_in_place(int64_t *dividend, int64_t divisor) {
    const int64_t quotient = *dividend < divisor ? 0 : *dividend / divisor;
    *dividend -= quotient * divisor;
    return quotient;
}

FX_INLINE fx_tile_group find_group_in_sequence(const fx_schedule *schedule,
                                               const fx_sequence_plan *plan, int64_t begin,
                                               int64_t end) {
    const int64_t head_count = schedule->problem->kv_head_count;
    int64_t band = plan->tile_count, index = begin - plan->first_work_item;
    if (schedule->are_query_heads_interleaved &&
        plan->key_end - plan->key_begin <= FX_QUERY_BOUND_KEYS)
        band = schedule->group_tiles;
    const int split = (int)divide_in_place(&index, head_count * plan->tile_count);
    const int64_t band_end = plan->tile_count - divide_in_place(&index, head_count * band) * band;
    band = fx_min(band, band_end);
    const int64_t head = divide_in_place(&index, band);
    int64_t count = fx_min(end - begin, band - index);
    if (count > schedule->group_tiles)
        count = fx_divide_up(count, fx_divide_up(count, schedule->group_tiles));
    return (fx_tile_group){plan, head, band_end - index - count, (int)count, split};
}

fx_tile_group fx_find_tile_group(const fx_schedule *schedule, int64_t begin, int64_t end) {
    int low = 0;
    for (int high = schedule->sequence_count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (schedule->sequences[middle].first_work_item <= begin) low = middle;
        else high = middle;
    }
    return find_group_in_sequence(schedule, &schedule->sequences[low], begin, end);
}

fx_tile_group fx_find_next_tile_group(const fx_schedule *schedule, const fx_tile_group *previous,
                                      int64_t begin, int64_t end) {
    const fx_sequence_plan *plan = previous->plan;
    if (plan->tile_count == 1 && previous->kv_head + 1 < schedule->problem->kv_head_count)
        return (fx_tile_group){plan, previous->kv_head + 1, 0, 1, previous->split};
    while (plan + 1 < schedule->sequences + schedule->sequence_count &&
           plan[1].first_work_item <= begin)
        plan++;
    return find_group_in_sequence(schedule, plan, begin, end);
}

fx_work_tile fx_get_work_tile(const fx_schedule *schedule, const fx_tile_group *group) {
    const fx_sequence_plan *plan = group->plan;
    const int64_t first_row = group->first_tile * plan->tile_rows;
    return (fx_work_tile){
        .problem = schedule->problem,
        .sequence = &plan->sequence,
        .kv_head = group->kv_head,
        .first_row = first_row,
        .row_count = (int)fx_min(group->tile_count * plan->tile_rows, plan->row_count - first_row),
        .tile_rows = plan->tile_rows,
        .key_begin = plan->key_begin,
        .key_end = plan->key_end,
    };
}

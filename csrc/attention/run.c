// The forward pass: runs each schedule's kernels, merges splits, and recomputes non-finite rows.
#include <fenv.h>

#include "runtime/scratch.h"
#include "schedule.h"

// One schedule's scratch memory: the shared part, then one private part for each thread.
typedef struct {
    const fx_schedule *schedule;
    char *shared;
    size_t workspace_size, tile_partials_size, private_size;
    // Once one tile has met them, all later ones isolate them at once. That changes no bit.
    atomic_bool has_nonfinite_values;
} scratch_layout;

typedef struct {
    fx_job *job;
    int index;
    const fx_schedule *schedule;
    char *shared, *workspace;
    char *tile_partials, *group_partials;
    atomic_bool *has_nonfinite_values;
    // What the workspace is partitioned for.
    const fx_attention_kernel *kernel;
    int tile_count;
} worker_state;

FX_INLINE void run_kernel(worker_state *worker, const fx_attention_kernel *kernel,
                          const fx_work_tile *work, int max_tile_count) {
    if (kernel != worker->kernel || max_tile_count != worker->tile_count)
        kernel->partition_workspace(worker->workspace, work->problem, max_tile_count);
    worker->kernel = kernel, worker->tile_count = max_tile_count;
    kernel->run(work, worker->workspace, worker->job, worker->index);
}

static void run_split(worker_state *worker, const fx_sequence_plan *plan, fx_work_tile work,
                      int split) {
    fx_work_tile current = fx_select_split(work, plan, split);
    const fx_work_tile next = fx_select_split(work, plan, split + 1);
    if (!plan->parallel_split_kv && split + 1 < plan->split_count) current.next = &next;
    run_kernel(worker, plan->kernel, &current, worker->schedule->group_tiles);
}

// Leaves the merged partial results in worker->group_partials.
static void run_all_splits(worker_state *worker, const fx_sequence_plan *plan, fx_work_tile work) {
    const fx_attention_kernel *kernel = plan->kernel;
    const size_t tile_size = work.tile_rows * fx_get_partial_size(kernel, work.problem);
    for (int split = 0; split < plan->split_count && !worker->job->is_stopped; split++) {
        run_split(worker, plan, work, split);
        for (int i = 0; i * work.tile_rows < work.row_count; i++) {
            char *partials = worker->group_partials + i * tile_size;
            const fx_work_tile tile = fx_select_tile(work, i);
            kernel->read_partials(worker->workspace, i, split ? worker->tile_partials : partials);
            if (split) kernel->combine->merge(&tile, partials, worker->tile_partials);
        }
    }
}

// Recomputes one tile's pending rows with a fallback kernel, whose tiles may be shorter.
static void run_fallback(worker_state *worker, const fx_attention_kernel *kernel, fx_work_tile work,
                         fx_pending_rows *pending) {
    fx_count_kernel_run(kernel);
    pending->any_pending = pending->any_value_failure = false;
    work.tile_rows = kernel->get_max_tile_rows();
    for (int i = 0; i * work.tile_rows < work.row_count; i++) {
        const fx_work_tile tile = fx_select_tile(work, i);
        bool *is_pending = pending->is_pending + i * work.tile_rows;
        if (!memchr(is_pending, true, tile.row_count)) continue;
        fx_pending_rows tile_pending;
        memcpy(tile_pending.is_pending, is_pending, tile.row_count);
        run_kernel(worker, kernel, &tile, 1);
        kernel->read_partials(worker->workspace, 0, worker->tile_partials);
        kernel->combine->write_output(&tile, worker->tile_partials, &tile_pending);
        memcpy(is_pending, tile_pending.is_pending, tile.row_count);
        pending->any_pending |= tile_pending.any_pending;
        pending->any_value_failure |= tile_pending.any_value_failure;
    }
}

static void run_fallbacks(worker_state *worker, const fx_attention_kernel *kernel,
                          fx_work_tile tile, fx_pending_rows *pending);

// The overflow flag covers a whole tile, whose height depends on the thread count.
static void run_row_fallbacks(worker_state *worker, const fx_attention_kernel *kernel,
                              fx_work_tile tile, const fx_pending_rows *pending) {
    const int row_count = tile.row_count;
    tile.row_count = 1;
    for (int row = 0; row < row_count; row++, tile.first_row++)
        if (pending->is_pending[row] && !fx_should_stop(worker->job, worker->index))
            run_fallbacks(worker, kernel, tile, &(fx_pending_rows){{true}, .any_pending = true});
}

// Recomputes a tile's pending rows with ever more precision and range.
static void run_fallbacks(worker_state *worker, const fx_attention_kernel *kernel,
                          fx_work_tile tile, fx_pending_rows *pending) {
    tile.isolate_nonfinite = *worker->has_nonfinite_values;
    fenv_t saved_environment;
    fegetenv(&saved_environment);
    if (kernel->compute_type == FX_FLOAT32) kernel = kernel->fallback;
    while (kernel && pending->any_pending) {
        fesetenv(FE_DFL_ENV);
        const fx_pending_rows previous = *pending;
        tile.allows_infinite_scores = kernel->compute_type != FX_FLOAT32;
        run_fallback(worker, kernel, tile, pending);
        if (pending->any_value_failure && !tile.isolate_nonfinite) {
            *worker->has_nonfinite_values = tile.isolate_nonfinite = true;
            *pending = previous;
            continue;
        }
        if (kernel->compute_type == FX_FLOAT64) {
            if (!fetestexcept(FE_OVERFLOW)) break;
            *pending = previous;
            if (tile.row_count > 1) {
                run_row_fallbacks(worker, kernel, tile, pending);
                break;
            }
        }
        kernel = kernel->fallback;
    }
    fesetenv(&saved_environment);
}

// 0 * NaN is NaN, so a hidden value can corrupt a row, and a sum can overflow where the result
// would not. Both are rare, and handling them afterwards keeps the main loops free of checks.
FX_NOINLINE void recompute_nonfinite_rows(worker_state *worker, const fx_sequence_plan *plan,
                                          fx_work_tile work, fx_pending_rows pending[]) {
    const int tile_count = fx_count_tiles(&work);
    bool any_value_failure = false;
    for (int i = 0; i < tile_count; i++)
        any_value_failure |= pending[i].any_pending && pending[i].any_value_failure;
    // Another thread may have run one of the parallel splits without isolation.
    if (any_value_failure && (!work.isolate_nonfinite || plan->parallel_split_kv)) {
        *worker->has_nonfinite_values = work.isolate_nonfinite = true;
        run_all_splits(worker, plan, work);
        const size_t tile_size = work.tile_rows * fx_get_partial_size(plan->kernel, work.problem);
        for (int i = 0; i < tile_count; i++) {
            const fx_work_tile tile = fx_select_tile(work, i);
            if (pending[i].any_pending)
                plan->kernel->combine->write_output(&tile, worker->group_partials + i * tile_size,
                                                    &pending[i]);
        }
    }
    for (int i = 0; i < tile_count; i++)
        if (pending[i].any_pending && !fx_should_stop(worker->job, worker->index))
            run_fallbacks(worker, plan->kernel, fx_select_tile(work, i), &pending[i]);
}

// Stores one split's partial results of a tile. The thread that stores the last one merges them,
// and gets the result; the others get NULL.
static char *merge_parallel_splits(worker_state *worker, const fx_tile_group *group,
                                   const fx_work_tile *tile, int tile_index) {
    const fx_sequence_plan *plan = group->plan;
    const size_t partial_size = fx_get_partial_size(plan->kernel, tile->problem);
    const size_t split_size = tile->row_count * partial_size;
    char *shared = worker->shared + plan->shared_offset;
    atomic_int *finished_splits =
        (atomic_int *)(shared + fx_get_shared_partials_size(tile->problem, plan)) +
        tile->kv_head * plan->tile_count + group->first_tile + tile_index;
    char *partials = shared + (tile->kv_head * plan->row_count + tile->first_row) *
                                  plan->split_count * partial_size;
    plan->kernel->read_partials(worker->workspace, tile_index,
                                partials + group->split * split_size);
    if (++*finished_splits < plan->split_count) return NULL;
    for (int split = 1; split < plan->split_count; split++)
        plan->kernel->combine->merge(tile, partials, partials + split * split_size);
    return partials;
}

static void run_tile_group(worker_state *worker, const fx_tile_group *group,
                           const fx_work_tile *next) {
    const fx_sequence_plan *plan = group->plan;
    const fx_attention_kernel *kernel = plan->kernel;
    fx_work_tile work = fx_get_work_tile(worker->schedule, group);
    work.next = next;
    work.isolate_nonfinite =
        atomic_load_explicit(worker->has_nonfinite_values, memory_order_relaxed);
    const bool has_serial_splits = plan->split_count > 1 && !plan->parallel_split_kv;
    if (has_serial_splits) run_all_splits(worker, plan, work);
    else run_split(worker, plan, work, group->split);

    fx_pending_rows pending[FX_MAX_GROUP_TILES];
    bool any_pending = false;
    for (int i = 0; i < group->tile_count; i++) {
        const fx_work_tile tile = fx_select_tile(work, i);
        char *partials = worker->group_partials;
        if (has_serial_splits)
            partials += i * work.tile_rows * fx_get_partial_size(kernel, work.problem);
        else if (plan->parallel_split_kv) partials = merge_parallel_splits(worker, group, &tile, i);
        else kernel->read_partials(worker->workspace, i, partials);
        pending[i].any_pending = false;
        if (!partials) continue;
        memset(pending[i].is_pending, true, tile.row_count);
        kernel->combine->write_output(&tile, partials, &pending[i]);
        any_pending |= pending[i].any_pending;
    }

    // Recomputing overwrites the workspace, so it waits until every tile has been read.
    if (FX_UNLIKELY(any_pending)) recompute_nonfinite_rows(worker, plan, work, pending);
}

static void run_work_items(fx_job *job, int64_t begin, int64_t end, int worker_index) {
    scratch_layout *layout = job->context;
    const fx_schedule *schedule = layout->schedule;
    char *workspace = layout->shared + schedule->shared_size + worker_index * layout->private_size;
    worker_state worker = {
        .job = job,
        .index = worker_index,
        .schedule = schedule,
        .shared = layout->shared,
        .workspace = workspace,
        .has_nonfinite_values = &layout->has_nonfinite_values,
        .tile_partials = workspace + layout->workspace_size,
        .group_partials = workspace + layout->workspace_size + layout->tile_partials_size,
    };
    fx_tile_group group = fx_find_tile_group(schedule, begin, end);
    while ((begin += group.tile_count) < end && !job->is_stopped) {
        const fx_tile_group next_group = fx_find_next_tile_group(schedule, &group, begin, end);
        const fx_work_tile next = fx_select_split(fx_get_work_tile(schedule, &next_group),
                                                  next_group.plan, next_group.split);
        run_tile_group(&worker, &group, &next);
        group = next_group;
    }
    if (!job->is_stopped) run_tile_group(&worker, &group, NULL);
}

// Makes room for a kernel with `tile_count` tiles, and for its fallbacks with one.
static void reserve_scratch(scratch_layout *layout, const fx_attention_kernel *kernel,
                            int tile_count) {
    const fx_problem *problem = layout->schedule->problem;
    for (; kernel; kernel = kernel->fallback, tile_count = 1) {
        layout->workspace_size =
            fx_max(layout->workspace_size, kernel->partition_workspace(NULL, problem, tile_count));
        layout->tile_partials_size =
            fx_max(layout->tile_partials_size,
                   kernel->get_max_tile_rows() * fx_get_partial_size(kernel, problem));
    }
}

static fx_status run_schedule(const fx_schedule *schedule, void *next_poll_ns) {
    const fx_sequence_plan *first = schedule->sequences, *end = first + schedule->sequence_count;
    scratch_layout layout = {.schedule = schedule};
    for (const fx_sequence_plan *plan = first; plan < end; plan++) {
        if (plan > first && plan->kernel == plan[-1].kernel) continue;
        fx_count_kernel_run(plan->kernel);
        reserve_scratch(&layout, plan->kernel, schedule->group_tiles);
    }
    layout.private_size =
        layout.workspace_size + (1 + schedule->group_tiles) * layout.tile_partials_size;
    layout.shared =
        fx_acquire_scratch(schedule->shared_size + schedule->thread_count * layout.private_size);
    if (!layout.shared) return FX_OUT_OF_MEMORY;
    for (const fx_sequence_plan *plan = first; plan < end; plan++)
        if (plan->parallel_split_kv)
            memset(layout.shared + plan->shared_offset +
                       fx_get_shared_partials_size(schedule->problem, plan),
                   0, schedule->problem->kv_head_count * plan->tile_count * sizeof(atomic_int));

    fx_job job = {.run = run_work_items,
                  .context = &layout,
                  .item_count = schedule->work_item_count,
                  .max_chunk = schedule->max_chunk,
                  .thread_count = schedule->thread_count,
                  .interruptible = true,
                  .next_poll_ns = *(int64_t *)next_poll_ns};
    const fx_status status = fx_parallel_for(&job);
    *(int64_t *)next_poll_ns = job.next_poll_ns;
    fx_release_scratch(layout.shared);
    return status;
}

fx_status fx_attention(const fx_attention_params *params) {
    int64_t next_poll_ns = 0;
    return fx_for_each_schedule(params, fx_get_num_threads(), run_schedule, &next_poll_ns);
}

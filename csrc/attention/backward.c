// The backward pass: runs each schedule's row groups, in the order that their sums need.
#include "backward.h"

#include <sched.h>

#include "runtime/arena.h"
#include "runtime/float_mode.h"

typedef struct {
    const fx_backward_schedule *schedule;
    fx_backward_state state;
    double *sink_gradients; // for each group, one for each query head of its KV head
    char *workspaces;
    size_t workspace_size;
    int64_t *first_unfinished; // for each worker, a lower bound on the unfinished groups
} backward_job;

bool fx_wait_for_groups(const fx_backward_state *state, fx_group_indices *groups, int64_t progress,
                        fx_job *job, int worker) {
    for (int64_t group = groups->begin; group < groups->end; group++) {
        int64_t current;
        // Work items are claimed in order, so a thread is already running that group.
        while ((current = atomic_load_explicit(&state->progress[group], memory_order_acquire)) <=
               progress) {
            if (fx_should_stop(job, worker)) return false;
            sched_yield();
        }
        if (current == FX_GROUP_DONE && group == groups->begin) groups->begin++;
    }
    return true;
}

// For group `group` of its KV head. The groups before `first_unfinished` need no waiting for.
static void find_conflicts(fx_backward_work *work, const fx_backward_schedule *schedule,
                           const fx_backward_plan *plan, int64_t group, int64_t first_unfinished) {
    const fx_problem *problem = schedule->problem;
    const int64_t index = work->group_index, per_split = plan->groups_per_split;
    if (schedule->shares_gradients) {
        work->key_conflicts = work->query_conflicts = (fx_group_indices){first_unfinished, index};
        return;
    }
    work->key_conflicts = (fx_group_indices){index - group % per_split, index};
    // A dbias that is broadcast over the keys has the same elements in every split.
    if (plan->gradients.dbias && !problem->dbias.column) work->key_conflicts.begin = index - group;
    if (group >= per_split) // the same rows, against the previous split
        work->query_conflicts = (fx_group_indices){index - per_split, index - per_split + 1};
}

// `next` is the work item that this thread runs afterwards, or NULL.
static void run_groups(fx_job *job, int worker, fx_group_range range, const fx_group_range *next) {
    backward_job *context = job->context;
    const fx_backward_schedule *schedule = context->schedule;
    const fx_backward_plan *plan = range.plan;
    const int64_t head_group = plan->first_group + range.kv_head * plan->group_count;
    for (int64_t group = range.begin; group < range.end && !job->is_stopped; group++) {
        const int64_t index = head_group + group;
        fx_backward_work work = {
            .tile = fx_get_group_rows(schedule, plan, range.kv_head, group),
            .gradients = &plan->gradients,
            .state = &context->state,
            .group_index = index,
        };
        find_conflicts(&work, schedule, plan, group, context->first_unfinished[worker]);
        if (context->sink_gradients)
            work.sink_gradients =
                context->sink_gradients + index * schedule->problem->query_heads_per_kv_head;
        fx_work_tile next_tile;
        const fx_group_range following =
            group + 1 < range.end || !next
                ? (fx_group_range){plan, range.kv_head, group + 1, range.end}
                : *next;
        if (following.begin < following.end) {
            next_tile =
                fx_get_group_rows(schedule, following.plan, following.kv_head, following.begin);
            work.tile.next = &next_tile;
            work.next_dout = following.plan->gradients.dout;
        }
        if (!context->state.needs_float64)
            schedule->kernel->run(
                &work.tile, context->workspaces + worker * context->workspace_size, job, worker);
        fx_publish_progress(&work, FX_GROUP_DONE);
        if (schedule->shares_gradients)
            context->first_unfinished[worker] =
                fx_max(work.key_conflicts.begin, work.query_conflicts.begin);
    }
}

static void run_work_items(fx_job *job, int64_t begin, int64_t end, int worker) {
    const backward_job *context = job->context;
    const fx_backward_schedule *schedule = context->schedule;
    schedule->kernel->partition_workspace(context->workspaces + worker * context->workspace_size,
                                          schedule->problem, schedule->group_tiles);
    fx_group_range range = fx_locate_backward_item(schedule, begin);
    while (++begin < end) {
        const fx_group_range next = fx_locate_backward_item(schedule, begin);
        run_groups(job, worker, range, &next);
        range = next;
    }
    run_groups(job, worker, range, NULL);
}

// In the groups' order.
static void add_sink_gradients(const fx_backward_schedule *schedule, const double *terms) {
    const fx_problem *problem = schedule->problem;
    const fx_array *dsinks = &problem->params->dsinks;
    const int64_t heads = problem->query_heads_per_kv_head;
    const fx_float_mode mode = fx_enter_default_mode();
    for (int i = 0; i < schedule->sequence_count; i++)
        for (int64_t kv_head = 0; kv_head < problem->kv_head_count; kv_head++)
            for (int64_t term = 0; term < schedule->plans[i].group_count * heads; term++)
                *(double *)(dsinks->data + (kv_head * heads + term % heads) * dsinks->strides[0]) +=
                    *terms++;
    fx_restore_mode(mode);
}

// Returns the size of the arrays that must start as zeros, which come first.
static size_t partition_scratch(backward_job *context, fx_arena *arena) {
    const fx_backward_schedule *schedule = context->schedule;
    const fx_problem *problem = schedule->problem;
    const int64_t sink_count =
        problem->params->dsinks.data ? schedule->group_count * problem->query_heads_per_kv_head : 0;
    const size_t zeroed_size =
        (schedule->group_count + schedule->thread_count + sink_count) * sizeof(int64_t);
    int64_t *words = fx_allocate_from_arena(arena, zeroed_size);
    context->workspaces =
        fx_allocate_from_arena(arena, schedule->thread_count * context->workspace_size);
    if (!words) return zeroed_size;
    context->state.progress = (_Atomic int64_t *)words;
    context->first_unfinished = words + schedule->group_count;
    if (sink_count)
        context->sink_gradients = (double *)(context->first_unfinished + schedule->thread_count);
    return zeroed_size;
}

static fx_status run_schedule(const fx_backward_schedule *schedule, void *next_poll_ns) {
    fx_count_kernel_run(schedule->kernel);
    backward_job context = {
        .schedule = schedule,
        .workspace_size =
            schedule->kernel->partition_workspace(NULL, schedule->problem, schedule->group_tiles),
    };
    fx_arena arena = {0};
    partition_scratch(&context, &arena);
    arena = (fx_arena){.base = fx_acquire_scratch(arena.used_bytes)};
    if (!arena.base) return FX_OUT_OF_MEMORY;
    const size_t zeroed_size = partition_scratch(&context, &arena);
    memset(arena.base, 0, zeroed_size);

    fx_job job = {.run = run_work_items,
                  .context = &context,
                  .item_count = schedule->work_item_count,
                  .max_chunk = schedule->max_chunk,
                  .thread_count = schedule->thread_count,
                  .interruptible = true,
                  .next_poll_ns = *(int64_t *)next_poll_ns};
    fx_status status = fx_parallel_for(&job);
    *(int64_t *)next_poll_ns = job.next_poll_ns;
    if (status == FX_OK && context.sink_gradients)
        add_sink_gradients(schedule, context.sink_gradients);
    if (status == FX_OK && context.state.needs_float64) status = FX_DECLINED;
    fx_release_scratch(arena.base);
    return status;
}

fx_status fx_attention_backward(const fx_attention_params *params) {
    int64_t next_poll_ns = 0;
    return fx_for_each_backward_schedule(params, fx_get_num_threads(), run_schedule, &next_poll_ns);
}

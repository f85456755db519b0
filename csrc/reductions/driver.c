// Plans a reduction, allocates its scratch and distributes its stages over the thread pool.
#include "plan.h"
#include "runtime/float_mode.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"
#include "runtime/tuning.h"

typedef struct {
    fx_reduction_plan plan;
    const fx_reduction_kernel *kernel;
    char *scratch;
    int stages;
    fx_status status;
} reduction_call;

static void run_range(const reduction_call *call, int64_t begin, int64_t end, int worker) {
    char *scratch = call->scratch + worker * call->plan.worker_bytes;
    call->kernel->run(&call->plan, call->stages, begin, end, scratch);
}

static void run_items(fx_job *job, int64_t begin, int64_t end, int worker) {
    run_range(job->context, begin, end, worker);
}

static void run_stages(reduction_call *call, int stages, int64_t item_count) {
    const fx_reduction_plan *plan = &call->plan;
    if (call->status != FX_OK) return;
    call->stages = stages;
    // logsumexp's output is small, so memory does not bound the run time on a broadcast input.
    bool is_long = plan->function == FX_LOGSUMEXP &&
                   (double)plan->row_length * plan->group_count * plan->rows_per_group >
                       FX_REDUCE_INTERRUPTIBLE_ELEMENTS;
    if (plan->thread_count > 1 || is_long) {
        call->status = fx_parallel_for(
            &(fx_job){.run = run_items,
                      .context = call,
                      .item_count = item_count,
                      .max_chunk = fx_divide_up(FX_REDUCE_ELEMENTS_PER_FETCH,
                                                plan->tile_length * plan->rows_per_group),
                      .thread_count = plan->thread_count,
                      .interruptible = is_long});
    } else {
        fx_float_mode mode = fx_enter_default_mode();
        run_range(call, 0, item_count, 0);
        fx_restore_mode(mode);
    }
}

// logsumexp has none: its merge stage stores the result.
static int get_write_stage(fx_reduction function) {
    switch (function) {
    case FX_SOFTMAX:
    case FX_LOG_SOFTMAX: return FX_STAGE_WRITE;
    case FX_LOGSUMEXP: return 0;
    }
    FX_TRAP();
}

fx_status fx_reduce(fx_reduction function, uint64_t axes, const fx_array *x,
                    const fx_array *weights, const fx_array *out, const fx_array *signs) {
    for (int i = 0; i < x->ndim; i++)
        if (x->shape[i] == 0) return FX_OK;

    const int write_stage = get_write_stage(function);
    reduction_call call;
    fx_reduction_plan *plan = &call.plan;
    call.status = FX_OK;
    const fx_array operands[] = {*x, *weights, *out, *signs};
    call.kernel =
        fx_get_kernels(fx_get_active_backend(), fx_select_compute_type(operands))->reduction;
    fx_plan_reduction(plan, function, axes, operands, call.kernel->get_lane_count());

    _Alignas(FX_CACHE_LINE) char stack_scratch[FX_REDUCE_STACK_BYTES];
    size_t private_bytes = plan->thread_count * plan->worker_bytes;
    size_t bytes =
        private_bytes + (plan->tiles_per_row > 1 ? plan->group_count * plan->statistics_bytes : 0);
    call.scratch = bytes <= sizeof stack_scratch ? stack_scratch : fx_acquire_scratch(bytes);
    if (!call.scratch) return FX_OUT_OF_MEMORY;
    plan->shared_statistics = call.scratch + private_bytes;

    if (plan->tiles_per_row == 1) {
        run_stages(&call, FX_STAGE_SUM | FX_STAGE_MERGE | write_stage, plan->group_count);
    } else {
        run_stages(&call, FX_STAGE_SUM, plan->group_count * plan->tiles_per_row);
        run_stages(&call, FX_STAGE_MERGE, plan->group_count);
        fx_plan_write_stage(plan);
        if (write_stage) run_stages(&call, write_stage, plan->group_count * plan->tiles_per_row);
    }
    if (call.scratch != stack_scratch) fx_release_scratch(call.scratch);
    return call.status;
}

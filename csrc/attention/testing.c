// Attention's hooks for tests and benchmarks.
#include "testing.h"

#include "backward.h"
#include "schedule.h"

typedef struct {
    fx_task *tasks;
    int64_t count, capacity, chunk_index;
} task_list;

static void append_task(task_list *list, fx_work_tile work) {
    if (list->count < list->capacity)
        list->tasks[list->count] = (fx_task){list->chunk_index, work.first_row, work.row_count,
                                             work.key_begin, work.key_end};
    list->count++;
}

static fx_status append_tasks(const fx_schedule *schedule, void *context) {
    task_list *list = context;
    for (int64_t begin = 0; begin < schedule->work_item_count; list->chunk_index++) {
        const int64_t end = begin + fx_get_chunk_size(schedule->work_item_count - begin,
                                                      schedule->max_chunk, schedule->thread_count);
        for (fx_tile_group group; begin < end; begin += group.tile_count) {
            group = fx_find_tile_group(schedule, begin, end);
            fx_work_tile work = fx_get_work_tile(schedule, &group);
            if (group.plan->parallel_split_kv)
                work = fx_select_split(work, group.plan, group.split);
            append_task(list, work);
        }
    }
    return FX_OK;
}

int64_t fx_list_tasks(const fx_attention_params *params, int thread_count, fx_task *tasks,
                      int64_t capacity) {
    task_list list = {.tasks = tasks, .capacity = capacity};
    return fx_for_each_schedule(params, thread_count, append_tasks, &list) == FX_OK ? list.count
                                                                                    : -1;
}

static fx_status append_backward_tasks(const fx_backward_schedule *schedule, void *context) {
    task_list *list = context;
    for (int64_t item = 0; item < schedule->work_item_count; list->chunk_index++) {
        const int64_t end = item + fx_get_chunk_size(schedule->work_item_count - item,
                                                     schedule->max_chunk, schedule->thread_count);
        for (; item < end; item++) {
            const fx_group_range range = fx_locate_backward_item(schedule, item);
            for (int64_t group = range.begin; group < range.end; group++)
                append_task(list, fx_get_group_rows(schedule, range.plan, range.kv_head, group));
        }
    }
    return FX_OK;
}

int64_t fx_list_backward_tasks(const fx_attention_params *params, int thread_count, fx_task *tasks,
                               int64_t capacity) {
    task_list list = {.tasks = tasks, .capacity = capacity};
    return fx_for_each_backward_schedule(params, thread_count, append_backward_tasks, &list) ==
                   FX_OK
               ? list.count
               : -1;
}

const char *fx_describe_attention_kernel(int index, int64_t *run_count) {
    const fx_attention_kernel *kernel = fx_get_active_backend()->attention[index].kernel;
    if (kernel) *run_count = *kernel->run_count;
    return kernel ? kernel->name : NULL;
}

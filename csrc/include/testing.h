// Hooks for tests and benchmarks, which cffi reads too. They are no part of the API.
#pragma once

#include "attention/params.h"

// Rows of one KV head against a range of keys. A thread fetches a whole chunk of them at once.
typedef struct {
    int64_t chunk_index, first_row, row_count, key_begin, key_end;
} fx_task;

// For benchmarks: the tasks that `thread_count` threads would take, in order. It reads only the
// shapes. Returns their count, which may exceed `capacity`, or -1 without memory.
int64_t fx_list_tasks(const fx_attention_params *params, int thread_count, fx_task *tasks,
                      int64_t capacity);

// The same for the backward pass. A task is one row group.
int64_t fx_list_backward_tasks(const fx_attention_params *params, int thread_count, fx_task *tasks,
                               int64_t capacity);

// For benchmarks: makes 16-bit attention use the accurate exp.
void fx_force_accurate_exp(bool is_forced);

// The name of the active back end's attention kernel in registry row `index`, and how often it has
// been scheduled. NULL for the row after the last.
const char *fx_describe_attention_kernel(int index, int64_t *run_count);

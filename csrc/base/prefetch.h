// A queue of memory ranges to prefetch. Compute loops drain it a few cache lines at a time, so that
// memory latency overlaps with arithmetic.
#pragma once

#include "compiler.h"

enum {
    MAX_PREFETCH_RUNS = 96,
    MAX_BURST_LINES = 16, // after a longer burst, demand loads stall on Zen 5
};

typedef enum { PREFETCH_TO_L1, PREFETCH_TO_L2 } prefetch_level;

// Evenly spaced rows. Addresses are integers, since a row's last line may pass the array's end.
typedef struct {
    uintptr_t start;
    ptrdiff_t stride;
    int64_t row_count, row_bytes;
} prefetch_run;

typedef struct {
    uintptr_t address, row_end; // the remainder of the current row
    int run_index, run_count;
    int64_t line_count;
    int lines_per_step;
    prefetch_run runs[MAX_PREFETCH_RUNS];
} prefetch_queue;

FX_INLINE void clear_prefetch_queue(prefetch_queue *queue) {
    queue->address = queue->row_end = 0;
    queue->run_index = queue->run_count = queue->lines_per_step = 0;
    queue->line_count = 0;
}

// `stride` is in bytes. A full queue drops the run.
FX_INLINE void enqueue_prefetch(prefetch_queue *queue, const char *start, ptrdiff_t stride,
                                int64_t row_count, int64_t row_bytes) {
    if (queue->run_count == MAX_PREFETCH_RUNS || row_count <= 0 || row_bytes <= 0) return;
    if (stride == row_bytes) row_bytes *= row_count;
    if (stride == 0 || row_bytes == stride * row_count) row_count = 1;
    queue->runs[queue->run_count++] =
        (prefetch_run){(uintptr_t)start, stride, row_count, row_bytes};
    queue->line_count +=
        row_count * fx_divide_up(row_bytes + (uintptr_t)start % FX_CACHE_LINE, FX_CACHE_LINE);
}

// Sets the rate at which `step_count` steps drain the queue.
FX_INLINE void set_prefetch_rate(prefetch_queue *queue, int step_count) {
    queue->lines_per_step =
        queue->line_count ? (int)fx_divide_up(queue->line_count, fx_max(step_count, 1)) : 0;
}

FX_INLINE void prefetch_address(uintptr_t address, prefetch_level level) {
    if (level == PREFETCH_TO_L1) __builtin_prefetch((void *)address, 0, 3);
    else __builtin_prefetch((void *)address, 0, 2);
}

FX_INLINE void prefetch_lines(prefetch_queue *queue, int line_count, prefetch_level level) {
    uintptr_t address = queue->address, row_end = queue->row_end;
    if (address + line_count * FX_CACHE_LINE <= row_end) {
        FX_UNROLL_BY(4)
        for (int i = 0; i < line_count; i++) prefetch_address(address + i * FX_CACHE_LINE, level);
        queue->address = address + line_count * FX_CACHE_LINE;
        return;
    }
    FX_UNROLL_BY(1)
    for (; line_count > 0; line_count--, address += FX_CACHE_LINE) {
        if (address >= row_end) {
            if (queue->run_index == queue->run_count) {
                queue->lines_per_step = 0;
                break;
            }
            prefetch_run *run = &queue->runs[queue->run_index];
            address = run->start & -(uintptr_t)FX_CACHE_LINE;
            row_end = run->start + run->row_bytes;
            run->start += run->stride;
            queue->run_index += --run->row_count == 0;
        }
        prefetch_address(address, level);
    }
    queue->address = address, queue->row_end = row_end;
}

// Prefetches one step's lines, or `max_lines` of them.
FX_INLINE void prefetch_step(prefetch_queue *queue, int max_lines, prefetch_level level) {
    if (queue->lines_per_step)
        prefetch_lines(queue, (int)fx_min(queue->lines_per_step, max_lines), level);
}
